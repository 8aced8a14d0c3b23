"""Specs of the `regularizer` section: weight decay, the evidence framework and tangent propagation."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nntrain.config.augmentation import TangentSpec
from nntrain.config.base import Spec
from nntrain.errors import ConfigError, Key
from nntrain.layers.parameters import Parameter
from nntrain.network.network import Network

NonNegativeFloat = Annotated[float, Field(ge=0)]


class GroupSpec(Spec):
    arrays: list[str] = Field(min_length=1)
    """The names or glob patterns of the parameter arrays in the group: [layers.0.weight, "*.slope"]."""
    weight_decay: NonNegativeFloat
    """The weight decay coefficient of the group."""


class RegularizerSpec(Spec):
    weight_decay: NonNegativeFloat | Literal["evidence"] = 0.0
    """The coefficient lambda of the L2 penalty (lambda / 2) sum(w^2) on the weights. Biases, batch normalization
    parameters and PReLU slopes are excluded. evidence estimates each layer's lambda, and the noise level, by maximizing
    the marginal likelihood of the training data."""
    relevance: bool = False
    """Automatic relevance determination (ARD): with weight_decay set to evidence, estimate a separate lambda for each
    input, which identifies the relevant inputs."""
    bias_decay: NonNegativeFloat = 0.0
    """The weight decay coefficient of the biases."""
    layers: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Per-layer weight decay coefficients, by layer index: {0: 1e-3, output: 0}."""
    groups: dict[str, GroupSpec] = Field(default_factory=dict)
    """Named parameter groups, each with its own weight decay. They override weight_decay, bias_decay and layers."""
    tangent_propagation: TangentSpec | None = None
    """Penalize the derivative of the outputs with respect to small transformations of the input image."""

    @property
    def uses_evidence(self) -> bool:
        """Whether the evidence framework estimates the weight decay."""
        return self.weight_decay == "evidence"

    @model_validator(mode="after")
    def _check_evidence_settings(self) -> Self:
        if self.relevance and not self.uses_evidence:
            raise ValueError(
                f"`relevance` requires weight_decay to be 'evidence', not {self.weight_decay}; "
                "set weight_decay to evidence, or remove `relevance`"
            )
        explicit_decays = {"bias_decay": self.bias_decay, "layers": self.layers, "groups": self.groups}
        for name, value in explicit_decays.items():
            if self.uses_evidence and value:
                raise ValueError(
                    f"`{name}` conflicts with weight_decay 'evidence', which estimates every decay; remove `{name}`"
                )
        return self

    def build(self, network: Network) -> dict[str, float]:
        """Return the weight decay of each parameter of `network`, by name. With `uses_evidence`, all are 0."""
        weight_decay = 0.0 if self.weight_decay == "evidence" else self.weight_decay
        decay_by_role = {"weight": weight_decay, "bias": self.bias_decay}
        decays = {parameter.name: decay_by_role.get(parameter.role, 0.0) for parameter in network.parameters}
        for layer, decay in self.layers.items():
            pattern = "output.*weight" if layer == "output" else f"layers.{layer}.*weight"
            for parameter in find_parameters(network, pattern, ("regularizer", "layers", layer)):
                decays[parameter.name] = decay
        for name, group in self.groups.items():
            for pattern in group.arrays:
                for parameter in find_parameters(network, pattern, ("regularizer", "groups", name, "arrays")):
                    decays[parameter.name] = group.weight_decay
        return decays


def select_matching_patterns(network: Network, values: dict[str, float]) -> dict[str, float]:
    """Return the entries of `values` whose key is a glob pattern that matches a parameter of `network`."""
    names = network.named_parameters
    return {pattern: value for pattern, value in values.items() if any(fnmatchcase(name, pattern) for name in names)}


def find_parameters(network: Network, pattern: str, key: Key) -> list[Parameter]:
    """Return the parameters of `network` whose names match the glob `pattern`, excluding running statistics.

    If no parameter matches, raise a ConfigError for the setting `key`.
    """
    parameters = [parameter for parameter in network.named_parameters.values() if parameter.role != "statistic"]
    if matches := [parameter for parameter in parameters if fnmatchcase(parameter.name, pattern)]:
        return matches
    names = ", ".join(parameter.name for parameter in parameters)
    raise ConfigError(f"no parameter array matches {pattern!r}", key, hint=f"the arrays are: {names}")
