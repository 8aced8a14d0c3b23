"""Batch normalization, per unit of a dense layer or per channel of an image.

Kernels take activations as (channels, positions, examples) arrays, or with the last two axes flattened.
"""

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import Scalars, Vectors, reduce_sum, splat, sqrt
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.parameters import Parameter, make_constant_initializer
from nntrain.layers.tile import Tile, accumulate_gradient

EPSILON = 1e-5

# Each pass reduces two sums per channel over the batch. They are stored at SUMS_PER_CHANNEL * channel + offset.
SUMS_PER_CHANNEL = 2
SUM_X, SUM_X_SQUARED = range(SUMS_PER_CHANNEL)  # forward offsets; the element count follows the last channel
SUM_DY, SUM_DY_XHAT = range(SUMS_PER_CHANNEL)  # backward offsets


def compute_moment_sums(inputs: Vectors, valid_mask: Vectors, sums: Scalars) -> None:
    """Write sum(x) and sum(x^2) of each channel to `sums`, followed by the element count.

    The inputs are shifted by a pivot near their mean before summation, to avoid catastrophic cancellation.
    """
    count = 0.0
    for n in range(len(valid_mask)):
        count += reduce_sum(valid_mask[n]) * inputs.shape[1]
    sums[len(sums) - 1] = count
    for channel in range(len(inputs)):
        lane_sums = splat(inputs, 0)
        lane_square_sums = splat(inputs, 0)
        pivot = float(reduce_sum(inputs[channel, 0, 0]) / reduce_sum(splat(inputs, 1)))
        for position in range(inputs.shape[1]):
            for n in range(len(valid_mask)):
                shifted = (inputs[channel, position, n] - pivot) * valid_mask[n]
                lane_sums += shifted
                lane_square_sums += shifted * shifted
        base = SUMS_PER_CHANNEL * channel
        # The float literals promote the shifted sum to float64.
        sums[base + SUM_X] = 0.0 + reduce_sum(lane_sums) + count * pivot
        sums[base + SUM_X_SQUARED] = (
            reduce_sum(lane_square_sums) + (2.0 * reduce_sum(lane_sums) + count * pivot) * pivot
        )


def update_running_stats(
    batch_sums: Scalars, running_mean: Scalars, running_variance: Scalars, momentum: Scalars
) -> None:
    """Set running = (1 - momentum[0]) * running + momentum[0] * batch statistic, with the biased variance."""
    count = batch_sums[len(batch_sums) - 1]
    for channel in range(len(running_mean)):
        base = SUMS_PER_CHANNEL * channel
        batch_mean = batch_sums[base + SUM_X] / count
        batch_variance = abs(batch_sums[base + SUM_X_SQUARED] / count - batch_mean * batch_mean)
        running_mean[channel] = (1 - momentum[0]) * running_mean[channel] + momentum[0] * batch_mean
        running_variance[channel] = (1 - momentum[0]) * running_variance[channel] + momentum[0] * batch_variance


def normalize_channels(
    inputs: Vectors, mean: Scalars, variance: Scalars, scale: Scalars, shift: Scalars, outputs: Vectors
) -> None:
    """Compute outputs = scale * (inputs - mean) / sqrt(variance + EPSILON) + shift for each channel."""
    for channel in range(len(inputs)):
        channel_mean = mean[channel]
        gain = scale[channel] / sqrt(variance[channel] + EPSILON)
        channel_shift = shift[channel]
        for i in range(inputs.shape[1]):
            outputs[channel, i] = (inputs[channel, i] - channel_mean) * gain + channel_shift


def compute_gradient_sums(
    inputs: Vectors,
    mean: Scalars,
    variance: Scalars,
    d_outputs: Vectors,
    d_scale: Scalars,
    d_shift: Scalars,
    accumulate: Scalars,
    sums: Scalars,
) -> None:
    """Write sum(dy) and sum(dy * xhat) of each channel to `sums`, and accumulate them in `d_shift` and `d_scale`."""
    for channel in range(len(inputs)):
        lane_sums = splat(inputs, 0)
        lane_product_sums = splat(inputs, 0)
        for i in range(inputs.shape[1]):
            lane_sums += d_outputs[channel, i]
            lane_product_sums += d_outputs[channel, i] * (inputs[channel, i] - mean[channel])
        base = SUMS_PER_CHANNEL * channel
        sums[base + SUM_DY] = reduce_sum(lane_sums)
        sums[base + SUM_DY_XHAT] = reduce_sum(lane_product_sums) / sqrt(variance[channel] + EPSILON)
        accumulate_gradient(d_shift, channel, sums[base + SUM_DY], accumulate)
        accumulate_gradient(d_scale, channel, sums[base + SUM_DY_XHAT], accumulate)


def backpropagate_batch_norm(
    inputs: Vectors,
    mean: Scalars,
    variance: Scalars,
    scale: Scalars,
    gradient_sums: Scalars,
    count: Scalars,
    valid_mask: Vectors,
    d_outputs: Vectors,
    d_inputs: Vectors,
) -> None:
    """Compute d_inputs = scale * (dy - mean(dy) - xhat * mean(dy * xhat)) / sqrt(variance + EPSILON)."""
    for channel in range(len(inputs)):
        inverse_std = 1 / sqrt(variance[channel] + EPSILON)
        channel_mean = mean[channel]
        gain = scale[channel] * inverse_std
        base = SUMS_PER_CHANNEL * channel
        mean_dy = gradient_sums[base + SUM_DY] / count[0]
        projection = gradient_sums[base + SUM_DY_XHAT] / count[0] * inverse_std
        for position in range(inputs.shape[1]):
            for n in range(len(valid_mask)):
                correction = (mean_dy + (inputs[channel, position, n] - channel_mean) * projection) * valid_mask[n]
                d_inputs[channel, position, n] = (d_outputs[channel, position, n] - correction) * gain


class BatchNorm(Layer):
    """Normalizes by the batch statistics in training, and by the running `mean` and `variance` in inference.

    With `has_frozen_statistics`, training uses the running statistics too, and does not update them.
    """

    in_place = True

    def __init__(self, name: str, shape: Shape, has_frozen_statistics: bool = False) -> None:
        self.shape = shape
        self.has_frozen_statistics = has_frozen_statistics
        self.scale = Parameter(f"{name}.scale", shape[:1], "other", make_constant_initializer(1))
        self.shift = Parameter(f"{name}.shift", shape[:1], "other", make_constant_initializer(0))
        self.mean = Parameter(f"{name}.mean", shape[:1], "statistic", make_constant_initializer(0))
        self.variance = Parameter(f"{name}.variance", shape[:1], "statistic", make_constant_initializer(1))
        self.parameters = [self.scale, self.shift, self.mean, self.variance]

    @property
    def uses_batch_statistics(self) -> bool:  # type: ignore[override]
        return self.scale.trainable and not self.has_frozen_statistics  # a frozen layer has frozen statistics

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = scale * xhat + shift, where xhat = (inputs - mean) / sqrt(variance + EPSILON)."""
        channel_count = self.shape[0]
        shape_2d = (channel_count, -1)
        shape_3d = (channel_count, -1, tile.width)
        use_batch_statistics = tile.training and self.uses_batch_statistics
        if use_batch_statistics:
            mean, variance, count = self._record_batch_statistics(tile, inputs.reshape(shape_3d))
        else:
            mean = tile.get_value(self.mean)
            variance = tile.get_value(self.variance)
            count = np.ones(1)
        scale = tile.get_value(self.scale)
        shift = tile.get_value(self.shift)
        outputs = tile.allocate_outputs(*self.shape)
        x = inputs.reshape(shape_2d)
        tile.record(normalize_channels, x, mean, variance, scale, shift, outputs.reshape(shape_2d))

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            d_scale = tile.get_gradient(self.scale)
            d_shift = tile.get_gradient(self.shift)
            arguments = (x, mean, variance, d_outputs.reshape(shape_2d), d_scale, d_shift, tile.accumulate)
            sum_count = SUMS_PER_CHANNEL * channel_count
            if use_batch_statistics:
                gradient_sums = tile.record_batch_sum(sum_count, compute_gradient_sums, *arguments)
            else:
                # Running statistics do not depend on the inputs, so the sums do not contribute to `d_inputs`.
                tile.record(compute_gradient_sums, *arguments, np.zeros(sum_count))
                gradient_sums = np.zeros(sum_count)
            if d_inputs is not None:
                tile.record(
                    backpropagate_batch_norm,
                    inputs.reshape(shape_3d),
                    mean,
                    variance,
                    scale,
                    gradient_sums,
                    count,
                    tile.valid_mask,
                    d_outputs.reshape(shape_3d),
                    d_inputs.reshape(shape_3d),
                )

        return outputs, backward

    def _record_batch_statistics(self, tile: Tile, inputs: Array) -> tuple[Array, Array, Array]:
        """Record the statistics of `inputs` and the running update. Return the mean, variance and element count."""
        sums = tile.record_batch_sum(SUMS_PER_CHANNEL * len(inputs) + 1, compute_moment_sums, inputs, tile.valid_mask)
        running_mean = tile.get_value(self.mean)
        running_variance = tile.get_value(self.variance)
        if tile.momentum is not None:
            tile.record(update_running_stats, sums, running_mean, running_variance, tile.momentum)
        mean = np.zeros_like(running_mean)
        variance = np.zeros_like(running_variance)
        tile.record(update_running_stats, sums, mean, variance, np.ones(1))  # momentum 1 yields the batch statistics
        return mean, variance, sums[-1:]
