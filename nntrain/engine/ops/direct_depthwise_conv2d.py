"""Depthwise convolution of small square kernels, which loads each input once for a whole row of taps.

Each channel is first scattered into `plane`, a zero-padded image of `pitch` vectors per row, so that the taps of
neighboring outputs are at constant offsets. Kernels take images as (channels, pixels) arrays of vectors.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import BufferPool, allocate_aligned_zeros, round_up
from nntrain.engine.host import LANES
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Strided,
    Vectors,
    allocate_registers,
    inline,
    maximum,
    prefetch,
    reduce_sum,
    splat,
)
from nntrain.engine.ops.elementwise import fill_zeros
from nntrain.engine.ops.window import Window
from nntrain.engine.tape import Tape

BLOCK_WIDTHS = (7, 9)  # in pixels; they divide the feature maps of 224 x 224 and of 288 x 288 images
DIRECT_WINDOWS = {Window((k, k), (s, s), (k // 2, k // 2), (k // 2, k // 2)) for k in (3, 5) for s in (1, 2)}


@inline
def scatter_channel(images: Vectors, channel: int, positions: Scalars, plane: Vectors) -> None:
    for i in range(len(positions)):
        plane[positions[i]] = images[channel, i]


def convolve_planes(
    weight: Strided,
    bias: Scalars,
    source: Vectors,
    positions: Scalars,
    plane: Vectors,
    pitch: int,
    out: Vectors,
    width: int,
    lower_bound: float,
    size: Constexpr,
    stride: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute out[c, (y, x)] = sum_ij(weight[c, (i, j)] * plane[stride * y + i, stride * x + j]) + bias[c].

    `out` is `width` pixels wide, and is clamped to `lower_bound`.
    """
    bound = splat(out, lower_bound)
    for channel in range(len(source)):
        scatter_channel(source, channel, positions, plane)
        for y in range(out.shape[1] // width):
            for x in range(0, width, block_width):
                sums = allocate_registers(out, block_width, 1)
                for n in range(block_width):
                    sums[n, 0] = bias[channel]
                for n in range(0, block_width * stride * stride, 2):
                    prefetch(source, (channel + 1, (y * width + x) * stride * stride + n))
                for n in range(0, block_width, 2):
                    prefetch(out, (channel + 1, y * width + x + n))
                for i in range(size):
                    start = (stride * y + i) * pitch + stride * x
                    for column in range((block_width - 1) * stride + size):
                        for j in range(size):
                            offset = column - j
                            if 0 <= offset < block_width * stride and offset % stride == 0:
                                sums[offset // stride, 0] += weight[channel, i * size + j] * plane[start + column]
                for n in range(block_width):
                    if x + n < width:
                        out[channel, y * width + x + n] = maximum(sums[n, 0], bound)


def correlate_planes(
    d_outputs: Vectors,
    width: int,
    source: Vectors,
    positions: Scalars,
    plane: Vectors,
    pitch: int,
    out: Scalars,
    accumulate: Scalars,
    size: Constexpr,
    stride: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute out[c, (i, j)] (+)= sum_yx(d_outputs[c, (y, x)] * plane[stride * y + i, stride * x + j])."""
    for channel in range(len(source)):
        scatter_channel(source, channel, positions, plane)
        for i in range(size):
            sums = allocate_registers(source, 2, size)  # two sets of sums hide the latency of a multiply-add
            for y in range(d_outputs.shape[1] // width):
                for x in range(0, width, block_width):
                    start = (stride * y + i) * pitch + stride * x
                    for n in range(0, block_width * stride * stride, 2 * size):
                        prefetch(source, (channel + 1, (y * width + x) * stride * stride + n + 2 * i))
                    for n in range(block_width):
                        if x + n < width:
                            d_output = d_outputs[channel, y * width + x + n]
                            for j in range(size):
                                sums[n % 2, j] += d_output * plane[start + stride * n + j]
            for j in range(size):
                previous = out[channel, i * size + j] if accumulate[0] else 0
                out[channel, i * size + j] = previous + reduce_sum(sums[0, j] + sums[1, j])


class DirectDepthwiseConv2dOp(NamedTuple):
    """A depthwise `Conv2dOp` of the (channels, height, width, LANES) `inputs`, for a `window` in `DIRECT_WINDOWS`."""

    inputs: Array
    window: Window
    pool: BufferPool

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        _, width = self.window.get_output_size(self.inputs.shape[:3])
        with self._borrow_plane(tape, spacing=1) as plane:
            geometry = (self.window.size[0], self.window.stride[0], _choose_block_width(width))
            tape.record(convolve_planes, weight, bias, self._channels, *plane, outputs, width, lower_bound, *geometry)

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        _, width = self.window.get_output_size(self.inputs.shape[:3])
        with self._borrow_plane(tape, spacing=1) as plane:
            geometry = (self.window.size[0], self.window.stride[0], _choose_block_width(width))
            tape.record(correlate_planes, d_outputs, width, self._channels, *plane, d_weight, accumulate, *geometry)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        """Record the convolution of `d_outputs`, dilated by the stride, with the reversed filters."""
        size = self.window.size[0]
        width = self.inputs.shape[2]
        reversed_weight = weight[:, size * size - 1 :: -1]
        zero_bias = allocate_aligned_zeros((len(weight),), weight.dtype)
        with self._borrow_plane(tape, spacing=self.window.stride[0]) as plane:
            arguments = (d_outputs, *plane, d_inputs, width, -math.inf, size, 1, _choose_block_width(width))
            tape.record(convolve_planes, reversed_weight, zero_bias, *arguments)

    @property
    def _channels(self) -> Array:
        return self.inputs.reshape(len(self.inputs), -1)

    @contextmanager
    def _borrow_plane(self, tape: Tape, spacing: int) -> Iterator[tuple[Array, Array, int]]:
        """Yield (positions, plane, pitch) for an image that occupies every `spacing`-th pixel of a padded input."""
        _, height, width, _ = self.inputs.shape
        padding = self.window.padding_before[0]
        pitch = width + padding  # consecutive rows share their padding
        rows = padding + np.arange(0, height, spacing, dtype=np.int32)
        columns = padding + np.arange(0, width, spacing, dtype=np.int32)
        overrun = padding + max(BLOCK_WIDTHS) * self.window.stride[0]  # of the last block, if that is partial
        vector_count = (height + 2 * padding) * pitch + overrun
        with self.pool.borrow((vector_count * LANES,), self.inputs.dtype) as plane:
            tape.record(fill_zeros, plane)
            yield (rows[:, None] * pitch + columns).ravel(), plane, pitch


def _choose_block_width(width: int) -> int:
    return min(BLOCK_WIDTHS, key=lambda block_width: round_up(width, block_width))
