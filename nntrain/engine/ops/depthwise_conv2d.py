"""Depthwise convolution, in which each channel has its own filter.

Kernels take images as (channels, vectors) arrays, and windows as the (taps, columns) tables of `window.py`. Each
channel is first copied to `plane`, after one zero vector, so that reading the padding needs no branch.
"""

import math
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import BufferPool, allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vectors, allocate_registers, inline, maximum, reduce_sum, splat
from nntrain.engine.ops.window import PADDING_INDEX, invert_window_indices, pad_indices
from nntrain.engine.tape import Tape

# The number of independent sums, which hides the latency of a multiply-add.
COLUMN_BLOCK = 7  # divides the feature maps of a 224 x 224 image
TAP_BLOCK = 9


@inline
def load_plane(images: Vectors, channel: int, plane: Vectors) -> None:
    """Set plane[index - PADDING_INDEX] = images[channel, index], and to 0 for `PADDING_INDEX`."""
    plane[0] = 0
    for index in range(images.shape[1]):
        plane[index - PADDING_INDEX] = images[channel, index]


def convolve_channels(
    weight: Scalars, bias: Scalars, source: Vectors, indices: Scalars, plane: Vectors, lower_bound: float, out: Vectors
) -> None:
    """Compute out[c, i] = max(sum_tap(weight[c, tap] * source[c, indices[tap, i]]) + bias[c], lower_bound)."""
    bound = splat(out, lower_bound)
    for channel in range(len(source)):
        load_plane(source, channel, plane)
        for start in range(0, indices.shape[1], COLUMN_BLOCK):
            sums = allocate_registers(out, COLUMN_BLOCK, 1)
            for tap in range(len(indices)):
                for i in range(COLUMN_BLOCK):
                    sums[i, 0] += weight[channel, tap] * plane[indices[tap, start + i] - PADDING_INDEX]
            for i in range(COLUMN_BLOCK):
                if start + i < out.shape[1]:
                    out[channel, start + i] = maximum(sums[i, 0] + bias[channel], bound)


def correlate_channels(
    d_outputs: Vectors, source: Vectors, transposed_indices: Scalars, plane: Vectors, out: Scalars, accumulate: Scalars
) -> None:
    """Compute out[c, tap] (+)= sum_i(d_outputs[c, i] * source[c, transposed_indices[i, tap]])."""
    for channel in range(len(source)):
        load_plane(source, channel, plane)
        for start in range(0, transposed_indices.shape[1], TAP_BLOCK):
            sums = allocate_registers(source, TAP_BLOCK, 1)
            for i in range(len(transposed_indices)):
                for tap in range(TAP_BLOCK):
                    sums[tap, 0] += d_outputs[channel, i] * plane[transposed_indices[i, start + tap] - PADDING_INDEX]
            for tap in range(TAP_BLOCK):
                if start + tap < out.shape[1]:
                    previous = out[channel, start + tap] if accumulate[0] else 0
                    out[channel, start + tap] = previous + reduce_sum(sums[tap, 0])


class DepthwiseConv2dOp(NamedTuple):
    """A `Conv2dOp` on the windows `indices` of `inputs`, with one filter per channel."""

    inputs: Array
    indices: Array
    pool: BufferPool

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        self._record_convolution(tape, weight, bias, self.inputs, self.indices, outputs, lower_bound)

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        indices = np.ascontiguousarray(pad_indices(self.indices.T, TAP_BLOCK))
        with self.pool.borrow(_get_plane_shape(self.inputs), d_outputs.dtype) as plane:
            d_taps = d_weight[:, : len(self.indices)]
            tape.record(correlate_channels, d_outputs, self.inputs, indices, plane, d_taps, accumulate)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        inverse_indices = invert_window_indices(self.indices, d_inputs.shape[1] // LANES)
        zero_bias = allocate_aligned_zeros((len(weight),), weight.dtype)
        self._record_convolution(tape, weight, zero_bias, d_outputs, inverse_indices, d_inputs, -math.inf)

    def _record_convolution(
        self, tape: Tape, weight: Array, bias: Array, source: Array, indices: Array, out: Array, lower_bound: float
    ) -> None:
        with self.pool.borrow(_get_plane_shape(source), source.dtype) as plane:
            padded_indices = pad_indices(indices, COLUMN_BLOCK)
            tape.record(convolve_channels, weight, bias, source, padded_indices, plane, lower_bound, out)


def _get_plane_shape(images: Array) -> tuple[int]:
    return (LANES + images.shape[1],)
