"""The wrapper of a network's body for a head whose logits are not all plain functions of the inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.engine.language import Scalars, Vectors, reduce_sum, splat
from nntrain.layers.base import Backward, Layer
from nntrain.layers.parameters import Parameter
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.heads.targets import Targets


def add_offsets(offsets: Vectors, indices: Scalars, logits: Vectors) -> None:
    for i in range(len(indices)):
        for n in range(len(offsets)):
            logits[indices[i], n] += offsets[n]


def overwrite_with_bias(bias: Scalars, indices: Scalars, logits: Vectors) -> None:
    for i in range(len(indices)):
        for n in range(logits.shape[1]):
            logits[indices[i], n] = splat(logits, bias[indices[i]])


def extract_gradient_sums(indices: Scalars, d_logits: Vectors, sums: Scalars) -> None:
    """Write the sum of each of the rows `indices` of `d_logits` to `sums`, and set those rows to 0."""
    for i in range(len(indices)):
        lane_sums = splat(d_logits, 0)
        for n in range(d_logits.shape[1]):
            lane_sums += d_logits[indices[i], n]
            d_logits[indices[i], n] = 0
        sums[i] = reduce_sum(lane_sums)


def add_gradient_sums(sums: Scalars, indices: Scalars, d_bias: Scalars) -> None:
    for i in range(len(indices)):
        d_bias[indices[i]] += sums[i]


class AdjustedLogits(Layer):
    """Applies `body`, adds the log exposure to its `exposure_logits`, and replaces its `constant_logits`.

    A constant logit, such as the dispersion of a generalized linear model, is its entry of the output layer's `bias`.
    The layer takes the position of `body` in the tree of layers, with the same children and parameters.
    """

    def __init__(
        self, body: Layer, bias: Parameter, constant_logits: Sequence[int], exposure_logits: Sequence[int]
    ) -> None:
        self.shape = body.shape
        self.body = body
        self.children = body.children
        self.parameters = body.parameters
        self.bias = bias
        self.constant_logits = np.array(constant_logits, np.int64)
        self.exposure_logits = np.array(exposure_logits, np.int64)

    @property
    def mac_count(self) -> int:
        return self.body.mac_count

    def initialize_from_data(self, storage: Array, dataset: Dataset, targets: Targets) -> None:
        self.body.initialize_from_data(storage, dataset, targets)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        logits, body_backward = self.body.forward(tile, inputs)
        if len(self.exposure_logits):
            tile.record(add_offsets, tile.log_exposures, self.exposure_logits, logits)
        if not len(self.constant_logits):
            return logits, body_backward
        tile.record(overwrite_with_bias, tile.get_value(self.bias), self.constant_logits, logits)

        def backward(d_logits: Array, d_inputs: Array | None) -> None:
            sums = np.zeros(len(self.constant_logits), tile.dtype)
            tile.record(extract_gradient_sums, self.constant_logits, d_logits, sums)
            body_backward(d_logits, d_inputs)
            tile.record(add_gradient_sums, sums, self.constant_logits, tile.get_gradient(self.bias))

        return logits, backward
