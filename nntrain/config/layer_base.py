"""The base classes of the specs of hidden layers."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nntrain.config.base import Spec
from nntrain.config.initializers import WeightedSpec
from nntrain.dataset import InputSpec
from nntrain.layers.activations import ACTIVATIONS, Activation
from nntrain.layers.base import Layer, Sequential, Shape
from nntrain.layers.batch_norm import BatchNorm
from nntrain.layers.dropout import Dropout

ActivationName = Literal["identity", "sigmoid", "tanh", "relu", "leaky_relu", "prelu", "elu", "swish"]
UnitCount = Annotated[int, Field(ge=1, le=1_000_000)]
Probability = Annotated[float, Field(ge=0, lt=1)]


class HiddenSpec(Spec):
    """Base class of the entries of `model.layers`."""

    type: str

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        """Return the primitive layers of this spec, whose parameter names start with `name`."""
        raise NotImplementedError

    def build_input_sublayers(self, name: str, input_shape: Shape, input_spec: InputSpec) -> list[Layer]:
        """Return the primitive layers of this spec when it is the first layer, which may depend on `input_spec`."""
        return self.build_sublayers(name, input_shape)

    def format_title(self) -> str:
        """Return the description of this layer in the model summary."""
        return self.type

    def with_defaults(self) -> Self:
        """Return this spec after resolving the defaults that depend on other settings."""
        return self

    def build(self, name: str, input_shape: Shape, input_spec: InputSpec | None = None) -> Sequential:
        """Build the layer. `input_spec` is passed only to the first layer of the network."""
        spec = self.with_defaults()
        if input_spec:
            sublayers = spec.build_input_sublayers(name, input_shape, input_spec)
        else:
            sublayers = spec.build_sublayers(name, input_shape)
        block = Sequential(sublayers, name, self.format_title())
        if getattr(self, "frozen", False):  # a spec without parameters has no such field
            for parameter in block.collect_parameters():
                parameter.frozen = True
        return block


class LinearBlockSpec(WeightedSpec, HiddenSpec):
    """Base class of the layers that apply a linear map, then batch normalization, an activation and dropout."""

    activation: ActivationName = "relu"
    """The activation function."""
    coefficient: float | None = Field(None, ge=0)
    """The negative slope of leaky_relu (0.01), the initial negative slope of prelu (0.25), or the alpha of elu (1)."""
    batch_norm: bool | Literal["frozen_statistics"] = False
    """Apply batch normalization before the activation. It replaces the bias. frozen_statistics normalizes by the stored
    mean and variance in training too, as when fine-tuning."""
    dropout: Probability = 0.0
    """The dropout probability of each unit during training."""

    @model_validator(mode="after")
    def _check_coefficient(self) -> Self:
        parametric_names = [name for name, function in ACTIVATIONS.items() if function.coefficient is not None]
        if self.coefficient is not None and self.activation not in parametric_names:
            raise ValueError(
                f"the activation {self.activation!r} has no coefficient; "
                f"remove `coefficient`, or use one of: {', '.join(parametric_names)}"
            )
        return self

    def format_title(self) -> str:
        labels = [self.type]
        if self.batch_norm:
            labels.append("batch norm")
        labels.append(self.activation)
        if self.dropout:
            labels.append(f"dropout {self.dropout}")
        if self.frozen:
            labels.append("frozen")
        return ", ".join(labels)

    def with_defaults(self) -> Self:
        function = ACTIVATIONS.get(self.activation)
        coefficient = function.coefficient if function and self.coefficient is None else self.coefficient
        init = self.init or (function.initializer if function else "lecun")
        return self.model_copy(update={"init": init, "coefficient": coefficient})

    def _build_linear_block(self, name: str, linear_layer: Layer) -> list[Layer]:
        """Return `linear_layer` followed by the enabled batch normalization, activation and dropout layers."""
        layers = [linear_layer]
        shape = linear_layer.shape
        if self.batch_norm:
            layers.append(BatchNorm(name, shape, has_frozen_statistics=self.batch_norm == "frozen_statistics"))
        if self.activation != "identity":
            layers.append(Activation(name, shape, self.activation, self.coefficient))
        if self.dropout:
            layers.append(Dropout(name, shape, self.dropout))
        return layers
