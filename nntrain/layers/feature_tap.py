"""Pools an intermediate activation of a backbone into features. Kernels take images as (channels, vectors) arrays.

The last layer of a backbone has discarded what its pretraining task did not need, such as color and texture. A linear
head on features from many depths transfers better (Evci et al., 2022).
"""

import math

from nntrain.dataset import Array
from nntrain.engine.host import LANES
from nntrain.engine.language import (
    Scalars,
    Vector,
    Vectors,
    allocate_registers,
    inline,
    load_masked,
    reduce_sum,
    splat,
    sqrt,
)
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.tile import Tile
from nntrain.layers.windows import flatten_pixels

EPSILON = 1e-6  # makes the root mean square differentiable for a channel of zeros
SUM_COUNT = 4  # independent sums hide the latency of a multiply-add


def compute_rms(inputs: Vectors, features: Vectors) -> None:
    """Compute features[channel] = sqrt(mean(inputs[channel]^2) + EPSILON), for one example in each lane."""
    for channel in range(len(inputs)):
        sums = allocate_registers(inputs, SUM_COUNT, 1)
        for start in range(0, inputs.shape[1], SUM_COUNT):
            for i in range(SUM_COUNT):
                if start + i < inputs.shape[1]:
                    sums[i, 0] += inputs[channel, start + i] * inputs[channel, start + i]
        for i in range(1, SUM_COUNT):
            sums[0, 0] += sums[i, 0]
        features[channel, 0] = sqrt(sums[0, 0] / inputs.shape[1] + EPSILON)


def compute_single_image_rms(inputs: Scalars, features: Vectors) -> None:
    """Compute `compute_rms` for the (channels, pixels) `inputs`, and broadcast it to every lane."""
    for channel in range(len(inputs)):
        lane_sums = splat(features, 0)
        for start in range(0, inputs.shape[1], LANES):
            pixels = load_masked(inputs, channel, start)
            lane_sums += pixels * pixels
        features[channel, 0] = sqrt(reduce_sum(lane_sums) / inputs.shape[1] + EPSILON)


@inline
def compute_rms_factor(inputs: Vectors, features: Vectors, d_features: Vectors, channel: int) -> Vector:
    """Return d_features / (pixel count * features), which times inputs[channel] is their gradient."""
    return d_features[channel, 0] / (features[channel, 0] * inputs.shape[1])


def backpropagate_rms(
    inputs: Vectors, features: Vectors, d_features: Vectors, d_outputs: Vectors, d_inputs: Vectors
) -> None:
    """Compute d_inputs = d_outputs + d_features * inputs / (pixel count * features)."""
    for channel in range(len(inputs)):
        factor = compute_rms_factor(inputs, features, d_features, channel)
        for i in range(inputs.shape[1]):
            d_inputs[channel, i] = d_outputs[channel, i] + factor * inputs[channel, i]


class FeatureTap(Layer):
    """The identity, which also writes the root mean square of each channel to the `rows` of `Tile.features`."""

    in_place = True

    def __init__(self, shape: Shape, first_row: int) -> None:
        self.shape = shape
        self.rows = slice(first_row, first_row + shape[0])

    def get_features(self, tile: Tile) -> Array:
        """Return the (2, channels, width) features of this tap and their gradient."""
        assert tile.features is not None
        assert tile.width == LANES
        return tile.features[:, self.rows]

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        features, d_features = self.get_features(tile)
        x = flatten_pixels(inputs)
        if tile.has_pixel_lanes:
            tile.record(compute_single_image_rms, x[:, : math.prod(self.shape[1:])], features)
        else:
            tile.record(compute_rms, x, features)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:
                d_y = flatten_pixels(d_outputs)
                tile.record(backpropagate_rms, x, features, d_features, d_y, flatten_pixels(d_inputs))

        return inputs, backward
