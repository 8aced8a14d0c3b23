"""A trainable scale factor per input, which lets one update amplify or suppress a whole feature."""

from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array, Dataset, sample_dataset
from nntrain.engine.language import Scalars, Vectors, reduce_sum, splat
from nntrain.layers.base import Backward, Layer, Shape, get_sample_size
from nntrain.layers.parameters import Parameter, make_constant_initializer
from nntrain.layers.tile import Tile, accumulate_gradient

if TYPE_CHECKING:
    from nntrain.heads.targets import Targets

EPSILON = 1e-30


def scale_rows(inputs: Vectors, factors: Scalars, outputs: Vectors) -> None:
    for unit in range(len(inputs)):
        for n in range(inputs.shape[1]):
            outputs[unit, n] = factors[unit] * inputs[unit, n]


def compute_factor_gradient(inputs: Vectors, d_outputs: Vectors, d_factors: Scalars, accumulate: Scalars) -> None:
    """Compute d_factors[unit] (+)= sum(inputs[unit] * d_outputs[unit])."""
    for unit in range(len(inputs)):
        lane_sums = splat(inputs, 0)
        for n in range(inputs.shape[1]):
            lane_sums += inputs[unit, n] * d_outputs[unit, n]
        accumulate_gradient(d_factors, unit, reduce_sum(lane_sums), accumulate)


def compute_explained_variance(features: Array, target_values: Array, targets: Targets) -> Array:
    """Return the fraction of the variance of each column of `features` that `target_values` explain.

    For class targets this is the between-class fraction. Otherwise it is the mean squared correlation with the targets.
    """
    centered = features - features.mean(0, float)
    explained_squares = targets.compute_explained_squares(centered, target_values)
    return explained_squares / np.maximum(np.square(centered).sum(0), EPSILON)


class Scale(Layer):
    """Multiplies each unit or channel by a trainable factor, initialized to 1.

    The factors of the first `screened_count` inputs, the numeric features of a table, are instead initialized in
    proportion to their explained variance. Without this univariate screening, a network with thousands of features
    overfits the irrelevant ones before it learns which few are relevant.
    """

    in_place = True

    def __init__(self, name: str, shape: Shape, screened_count: int = 0) -> None:
        self.shape = shape
        self.screened_count = screened_count
        self.factor = Parameter(f"{name}.factor", shape[:1], "other", make_constant_initializer(1))
        self.parameters = [self.factor]

    def initialize_from_data(self, storage: Array, dataset: Dataset, targets: Targets) -> None:
        """Set the first `screened_count` factors to the explained variances, normalized to a root mean square of 1."""
        if self.screened_count:
            sample = sample_dataset(dataset, get_sample_size(self.screened_count))
            assert sample.targets is not None
            scores = compute_explained_variance(sample.numeric, sample.targets, targets) + EPSILON
            self.factor.view(storage)[: self.screened_count] = scores / np.sqrt(np.mean(np.square(scores)))

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = factors * inputs."""
        factors = tile.get_value(self.factor)
        outputs = tile.allocate_buffer(*self.shape)
        x = inputs.reshape(len(factors), -1)
        tile.record(scale_rows, x, factors, outputs.reshape(x.shape))

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            """Record d_factors = sum(inputs * d_outputs) and d_inputs = factors * d_outputs."""
            d_y = d_outputs.reshape(x.shape)
            tile.record(compute_factor_gradient, x, d_y, tile.get_gradient(self.factor), tile.accumulate)
            if d_inputs is not None:
                tile.record(scale_rows, d_y, factors, d_inputs.reshape(x.shape))

        return outputs, backward
