"""A convolution, a batch normalization by its running statistics, and a ReLU, computed in one pass over the images.

With gain = scale / sqrt(variance + EPSILON), the first two are one convolution with W' = gain * W and
b' = shift - gain * mean. The chain rule through W' and b' gives the gradients of W, scale and shift, so neither the
convolution's outputs nor the normalized values are stored.
"""

import math
from typing import TYPE_CHECKING

from nntrain.dataset import Array
from nntrain.engine.buffers import allocate_aligned_zeros, get_row_stride
from nntrain.engine.language import Scalars, Vectors, reduce_sum, splat, sqrt, where
from nntrain.engine.ops.elementwise import fill_zeros
from nntrain.engine.ops.matmul import OVERWRITE
from nntrain.layers.activations import Activation
from nntrain.layers.base import Backward, Layer
from nntrain.layers.batch_norm import EPSILON, BatchNorm
from nntrain.layers.dense import compute_bias_gradient
from nntrain.layers.feature_tap import FeatureTap, compute_rms_factor
from nntrain.layers.tile import Tile, accumulate_gradient
from nntrain.layers.windows import flatten_pixels

if TYPE_CHECKING:
    from nntrain.layers.convolution import Convolution


def fold_parameters(
    weight: Vectors,
    scale: Scalars,
    shift: Scalars,
    mean: Scalars,
    variance: Scalars,
    folded_weight: Vectors,
    folded_bias: Scalars,
) -> None:
    for unit in range(len(weight)):
        gain = scale[unit] / sqrt(variance[unit] + EPSILON)
        folded_bias[unit] = shift[unit] - gain * mean[unit]
        for i in range(weight.shape[1]):
            folded_weight[unit, i] = gain * weight[unit, i]


def unfold_gradients(
    weight: Vectors,
    scale: Scalars,
    mean: Scalars,
    variance: Scalars,
    d_folded_weight: Vectors,
    d_folded_bias: Scalars,
    d_weight: Vectors,
    d_scale: Scalars,
    d_shift: Scalars,
    accumulate: Scalars,
) -> None:
    """Compute dW = gain * dW', d_shift = db' and d_scale = (W . dW' - mean * db') / sqrt(variance + EPSILON)."""
    should_accumulate = accumulate[0]
    for unit in range(len(weight)):
        inverse_std = 1 / sqrt(variance[unit] + EPSILON)
        gain = scale[unit] * inverse_std
        lane_sums = splat(weight, 0)
        for i in range(weight.shape[1]):
            lane_sums += weight[unit, i] * d_folded_weight[unit, i]
            gradient = gain * d_folded_weight[unit, i]
            d_weight[unit, i] = d_weight[unit, i] + gradient if should_accumulate else gradient
        d_gain = reduce_sum(lane_sums) - mean[unit] * d_folded_bias[unit]
        accumulate_gradient(d_scale, unit, d_gain * inverse_std, accumulate)
        accumulate_gradient(d_shift, unit, d_folded_bias[unit], accumulate)


def apply_gate(gate_inputs: Vectors, values: Vectors, out: Vectors, sums: Scalars) -> None:
    """Set `out` to `values`, or to 0 where `gate_inputs` <= 0, and write the sum of each channel to `sums`.

    With one parameter for `values` and `out`, LLVM would emit masked stores, which are slow on AMD processors.
    """
    for channel in range(len(values)):
        lane_sums = splat(values, 0)
        for i in range(values.shape[1]):
            value = where(gate_inputs[channel, i] <= 0, 0, values[channel, i])
            out[channel, i] = value
            lane_sums += value
        sums[channel] = reduce_sum(lane_sums)


def backpropagate_tapped_gate(
    gate_inputs: Vectors, outputs: Vectors, features: Vectors, d_features: Vectors, d_outputs: Vectors, sums: Scalars
) -> None:
    """Compute `backpropagate_rms` and then `apply_gate`, in one pass over `d_outputs`."""
    for channel in range(len(outputs)):
        factor = compute_rms_factor(outputs, features, d_features, channel)
        lane_sums = splat(outputs, 0)
        for i in range(outputs.shape[1]):
            value = where(gate_inputs[channel, i] <= 0, 0, d_outputs[channel, i] + factor * outputs[channel, i])
            d_outputs[channel, i] = value
            lane_sums += value
        sums[channel] = reduce_sum(lane_sums)


class FoldedConvolution(Layer):
    """Computes the bias-free `convolution`, `batch_norm` by its running statistics, and `relu` and `tap` if set."""

    def __init__(
        self,
        convolution: Convolution,
        batch_norm: BatchNorm,
        relu: Activation | None = None,
        tap: FeatureTap | None = None,
    ) -> None:
        self.convolution = convolution
        self.batch_norm = batch_norm
        self.relu = relu
        self.tap = tap
        self.children = [convolution, batch_norm]
        self.shape = convolution.shape

    def fuse_with(self, successor: Layer, tile: Tile) -> Layer | None:
        if isinstance(successor, Activation) and successor.kind == "relu" and not self.relu:
            return FoldedConvolution(self.convolution, self.batch_norm, successor)
        if isinstance(successor, FeatureTap) and self.relu and not self.tap:
            return FoldedConvolution(self.convolution, self.batch_norm, self.relu, successor)
        return None

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = max(W' @ patches + b', 0), or without `relu`, W' @ patches + b'."""
        batch_norm = self.batch_norm
        weight = tile.get_value(self.convolution.weight, padded=True)
        scale, shift, mean, variance = map(tile.get_value, batch_norm.parameters)
        scratch_shape = (len(weight), get_row_stride(weight.shape[1]))
        allocate = tile.pool.acquire if tile.is_forward_only else allocate_aligned_zeros
        folded_weight = allocate(scratch_shape, tile.dtype)[:, : weight.shape[1]]
        folded_bias, channel_sums = (allocate_aligned_zeros(scale.shape, tile.dtype) for _ in range(2))
        tile.record(fold_parameters, weight, scale, shift, mean, variance, folded_weight, folded_bias)

        outputs = tile.allocate_outputs(*self.shape)
        y = flatten_pixels(outputs)
        # The outputs of a ReLU are nonpositive exactly where its inputs are, so they serve as the gate inputs.
        gate_inputs = tile.get_gate_input(self.relu, y) if self.relu else None
        with self.convolution.select_op(tile, inputs, has_relu=bool(self.relu)) as op:
            op.record_forward(tile.tape, folded_weight, folded_bias, y, 0.0 if gate_inputs is y else -math.inf)
        if gate_inputs is y:
            tile.rectified_buffers.append(outputs)
        elif gate_inputs is not None:
            tile.record(apply_gate, gate_inputs, y, y, channel_sums)
        if self.tap:
            self.tap.forward(tile, outputs)
        tile.pool.release(folded_weight)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            d_y = flatten_pixels(d_outputs)
            if gate_inputs is None:
                tile.record(compute_bias_gradient, d_y, channel_sums, OVERWRITE)
            elif self.tap:
                tile.record(backpropagate_tapped_gate, gate_inputs, y, *self.tap.get_features(tile), d_y, channel_sums)
            else:
                tile.record(apply_gate, gate_inputs, d_y, d_y, channel_sums)
            if self.convolution.weight.trainable:
                with tile.pool.borrow(scratch_shape, tile.dtype) as scratch:
                    tile.record(fill_zeros, scratch.ravel())  # an op need not write the padding of a row
                    d_folded = scratch[:, : weight.shape[1]]
                    op.record_weight_gradient(tile.tape, d_y, d_folded, OVERWRITE)
                    parameters = (self.convolution.weight, batch_norm.scale, batch_norm.shift)
                    gradients = (tile.get_gradient(parameter, padded=True) for parameter in parameters)
                    arguments = (weight, scale, mean, variance, d_folded, channel_sums, *gradients)
                    tile.record(unfold_gradients, *arguments, tile.accumulate)
            if d_inputs is not None:
                op.record_input_gradient(tile.tape, folded_weight, d_y, flatten_pixels(d_inputs))

        return outputs, backward
