"""The Gaussian priors of the evidence framework, and the groups of weights that share one precision."""

import math
from typing import NamedTuple, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.layers.dense import Affine
from nntrain.layers.parameters import Parameter
from nntrain.network.network import Network
from nntrain.stored_format import PrecisionsState

OUTPUT_BIAS_PRECISION = 0.01  # a standard deviation of 10 barely constrains the biases, but keeps the evidence finite
DEFAULT_PRECISION = 1.0  # of the other ungrouped parameters, such as PReLU slopes
UNGROUPED = -1


class Precisions(NamedTuple):
    """The hyperparameters of the evidence framework."""

    groups: Array  # alpha, the prior precision of each group of weights
    noise: Array  # beta, the noise precision of each numeric target, or a single 1 for a head without noise
    effective_row_count: float

    @property
    def decay_scale(self) -> float:
        """The ratio alpha / weight decay. The training loss is a mean over rows, divided by the overall beta."""
        return float(self.effective_row_count / np.mean(1 / self.noise))

    def state_dict(self) -> PrecisionsState:
        return {"groups": self.groups, "noise": self.noise, "rows": self.effective_row_count}

    @classmethod
    def from_state_dict(cls, state: PrecisionsState) -> Self:
        return cls(state["groups"], state["noise"], state["rows"])


class Priors(NamedTuple):
    """Assigns each weight to a group with an estimated precision, or assigns it a fixed precision.

    With automatic relevance determination, each of the first `input_group_count` groups holds the first layer's weights
    for one numeric feature or categorical column. The remaining groups are the layers in `layer_names`.
    """

    input_group_count: int
    layer_names: tuple[str, ...]
    group_indices: Array  # (weights,) the index of each weight's group, or UNGROUPED
    fixed_precisions: Array  # (weights,) used only for the ungrouped weights

    @classmethod
    def from_network(cls, network: Network, relevance: bool) -> Self:
        """Group the weights of `network` by layer, and those of the first layer by input if `relevance` is set.

        A hidden layer's biases join its group, because each unconstrained bias would be one effective parameter.
        """
        slices = network.get_parameter_slices()
        weight_count = len(network.storage_indices)
        group_indices = np.full(weight_count, UNGROUPED)
        output_bias = network.output_layer.bias
        input_widths = []
        if relevance:
            input_widths = [1] * math.prod(network.input_spec.shape) + list(network.input_spec.cardinalities)
        layers: list[list[Parameter]] = [[table] for table in network.trainable_tables]
        for layer in network.body.iter_layers():
            if isinstance(layer, Affine) and layer.weight.trainable:
                layers.append([parameter for parameter in layer.parameters if parameter is not output_bias])
        layer_names = []
        for parameters in layers:
            if relevance and parameters is layers[0]:
                weight = parameters.pop(0)
                input_groups = np.repeat(np.arange(len(input_widths)), input_widths)
                group_indices[slices[weight.name]] = np.tile(input_groups, weight.shape[0])
            if parameters:
                layer_names.append(parameters[0].name.removesuffix(".weight"))
            for parameter in parameters:
                group_indices[slices[parameter.name]] = len(input_widths) + len(layer_names) - 1
        fixed_precisions = np.full(weight_count, DEFAULT_PRECISION)
        if output_bias and output_bias.trainable:
            fixed_precisions[slices[output_bias.name]] = OUTPUT_BIAS_PRECISION
        return cls(len(input_widths), tuple(layer_names), group_indices, fixed_precisions)

    @property
    def group_count(self) -> int:
        return self.input_group_count + len(self.layer_names)

    def expand_per_weight(self, group_precisions: Array) -> Array:
        """Convert the (groups,) `group_precisions` to the (weights,) prior precisions."""
        return np.where(self.group_indices == UNGROUPED, self.fixed_precisions, group_precisions[self.group_indices])

    def apply_precisions(self, precisions: Precisions, network: Network) -> Array:
        """Weight the targets of `network` by their noise precisions, and return the (weights,) L2 coefficients."""
        if support := network.head.laplace:
            support.set_target_weights(precisions.noise * precisions.effective_row_count / precisions.decay_scale)
        return self.expand_per_weight(precisions.groups) / precisions.decay_scale

    def sum_by_group(self, values: Array) -> Array:
        """Return the (groups,) sums of the (weights,) `values`, omitting the ungrouped weights."""
        return np.bincount(self.group_indices + 1, values, self.group_count + 1)[1:]
