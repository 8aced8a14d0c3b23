"""Specs of weight initializers."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from nntrain.config.base import Spec
from nntrain.layers import parameters


class NormalSpec(Spec):
    """Weights are sampled from a normal distribution with mean 0."""

    type: Literal["normal"]
    std: float = Field(1.0, gt=0)
    """The standard deviation of the weights."""


class ConstantSpec(Spec):
    """Every weight is initialized to the same value."""

    type: Literal["constant"]
    value: float = 0.0
    """The initial value of every weight."""


InitSpec = (
    Literal["lecun", "he", "glorot", "normal", "zeros"]
    | Annotated[NormalSpec | ConstantSpec, Field(discriminator="type")]
)


def build_initializer(init: InitSpec) -> parameters.Initializer:
    if isinstance(init, NormalSpec):
        return parameters.make_normal_initializer(init.std)
    if isinstance(init, ConstantSpec):
        return parameters.make_constant_initializer(init.value)
    if init == "normal":
        return parameters.make_normal_initializer(1.0)
    if init == "zeros":
        return parameters.make_constant_initializer(0.0)
    return parameters.make_variance_scaling_initializer(init)


class WeightedSpec(Spec):
    """Base class of the hidden and output layers that have a weight matrix."""

    init: InitSpec | None = None
    """The weight initializer: normal with variance 1/fan_in (lecun), 2/fan_in (he) or 2/(fan_in + fan_out) (glorot),
    or {type: normal, std: S} or {type: constant, value: V}. The default depends on the activation. Biases are
    initialized to 0."""
    frozen: bool = False
    """Exclude this layer's parameters from training."""

    @field_validator("init", mode="before")
    @classmethod
    def _reject_ambiguous_xavier(cls, init: Any) -> Any:
        if isinstance(init, str) and init.lower() == "xavier":
            raise ValueError(
                f"{init!r} is ambiguous, because its definitions differ; "
                "use lecun for variance 1/fan_in, or glorot for 2/(fan_in + fan_out)"
            )
        return init
