"""3x3 convolution by Winograd's algorithm F(4x4, 3x3), which needs a quarter of the multiplications.

A 4x4 block of outputs is A^T [(G g G^T) * (B^T d B)] A, for the filter g and the 6x6 block of inputs d. Summed over
channels, the elementwise product is one matrix product for each of the 36 points of a block. Both gradients are
adjoints of that expression. The rounding error exceeds that of a direct convolution: see docs/contributing.md.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.buffers import (
    ALIGNMENT,
    BufferPool,
    allocate_aligned_zeros,
    divide_evenly,
    get_row_stride,
    round_up,
)
from nntrain.engine.host import LANES
from nntrain.engine.language import Constexpr, Scalars, Vectors, allocate_registers, inline, prefetch, transpose
from nntrain.engine.ops.elementwise import copy_transposed, fill_zeros, load_transposed_block
from nntrain.engine.ops.matmul import choose_block_shape
from nntrain.engine.ops.window import Window, get_window_indices, pad_indices
from nntrain.engine.ops.winograd_transforms import (
    FILTER_SIDE,
    INPUT_SIDE,
    OUTPUT_SIDE,
    POINT_COUNT,
    multiply_by_a,
    multiply_by_a_transposed,
    multiply_by_b,
    multiply_by_b_transposed,
    multiply_by_g,
    multiply_by_g_transposed,
    restore_blocks,
    transform_blocks,
)
from nntrain.engine.tape import Tape

type Transform = Callable[[Vectors, int, int], None]

TAP_COUNT = FILTER_SIDE**2
VECTORS_PER_CACHE_LINE = ALIGNMENT // LANES  # in float32
# Filters and blocks are processed in chunks, so that their points stay in cache.
MAX_CHUNK_BLOCKS = 18
MAX_CHUNK_KERNELS = 128 * 128  # filters times channels
MIN_CHUNK_FILTERS = 64  # each chunk of filters transforms the images again
# The costs of a transform, in multiply-adds of vectors.
BLOCK_TRANSFORM_COST = 420
KERNEL_TRANSFORM_COST = 70


def is_winograd_faster(window: Window, input_shape: tuple[int, ...], filter_count: int) -> bool:
    """Return whether `WinogradConv2dOp` supports `window`, and costs less than a direct convolution."""
    if window.size != (FILTER_SIDE, FILTER_SIDE) or window.stride != (1, 1):
        return False
    channel_count = input_shape[0]
    kernel_count = channel_count * filter_count
    output_size = window.get_output_size(input_shape)
    block_cost = POINT_COUNT * kernel_count + BLOCK_TRANSFORM_COST * (channel_count + filter_count)
    cost = _count_blocks(output_size) * block_cost + KERNEL_TRANSFORM_COST * kernel_count
    return cost < math.prod(output_size) * TAP_COUNT * kernel_count


def _count_blocks(output_size: tuple[int, ...]) -> int:
    return math.prod(ceil_div(length, OUTPUT_SIDE) for length in output_size)


@inline
def prefetch_rows(matrices: Vectors, point: int, start: int, count: int, step: int) -> None:
    for row in range(start, min(start + count, matrices.shape[1])):
        for column in range(0, matrices.shape[2], step):
            prefetch(matrices, (point, row, column))


def multiply_points(
    a: Scalars,
    b: Vectors,
    out: Vectors,
    is_a_transposed: Constexpr,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute out[point] = a[point] @ b[point], or a[point]^T @ b[point], for each point."""
    last_row = out.shape[1] - 1
    block_count = (last_row // block_height + 1) * (out.shape[2] // block_width)
    a_step = (a.shape[1] - 1) // block_count + 1
    b_step = (b.shape[1] - 1) // block_count + 1
    for point in range(POINT_COUNT):
        block = 0
        for j in range(0, out.shape[2], block_width):
            for i in range(0, out.shape[1], block_height):
                prefetch_rows(a, point + 1, block * a_step, a_step, ALIGNMENT)
                prefetch_rows(b, point + 1, block * b_step, b_step, VECTORS_PER_CACHE_LINE)
                block += 1
                sums = allocate_registers(out, block_height, block_width)
                for r in range(block_height):
                    prefetch(out, (point, i + r, j))
                    prefetch(out, (point, i + r, j + block_width - 1))
                for k in range(b.shape[1]):
                    for r in range(block_height):
                        row = min(i + r, last_row)
                        scalar = a[point, k, row] if is_a_transposed else a[point, row, k]
                        for c in range(block_width):
                            sums[r, c] += scalar * b[point, k, j + c]
                for r in range(block_height):
                    for c in range(block_width):
                        out[point, min(i + r, last_row), j + c] = sums[r, c]


def correlate_points(
    a: Scalars,
    b: Vectors,
    panel: Vectors,
    out: Vectors,
    accumulate: int,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute out[point] (+)= a[point] @ b[point]^T for each point. `panel` is scratch for a part of b[point]^T."""
    last_row = out.shape[1] - 1
    last_b_row = b.shape[1] - 1
    block_count = (last_row // block_height + 1) * (out.shape[2] // block_width)
    a_step = (a.shape[1] - 1) // block_count + 1
    b_step = last_b_row // block_count + 1
    for point in range(POINT_COUNT):
        block = 0
        for j in range(0, out.shape[2], block_width):
            for c in range(block_width):
                for n in range(b.shape[2]):
                    square = allocate_registers(out, LANES, 1)
                    for lane in range(LANES):
                        square[lane, 0] = b[point, min((j + c) * LANES + lane, last_b_row), n]
                    transpose(square)
                    for lane in range(LANES):
                        panel[(n * LANES + lane) * block_width + c] = square[lane, 0]
            for i in range(0, out.shape[1], block_height):
                prefetch_rows(a, point + 1, block * a_step, a_step, ALIGNMENT)
                prefetch_rows(b, point + 1, block * b_step, b_step, VECTORS_PER_CACHE_LINE)
                block += 1
                sums = allocate_registers(out, block_height, block_width)
                for r in range(block_height):
                    prefetch(out, (point, i + r, j))
                    prefetch(out, (point, i + r, j + block_width - 1))
                for k in range(a.shape[2]):
                    for r in range(block_height):
                        for c in range(block_width):
                            sums[r, c] += a[point, min(i + r, last_row), k] * panel[k * block_width + c]
                for r in range(block_height):
                    if i + r <= last_row:
                        for c in range(block_width):
                            index = (point, i + r, j + c)
                            out[index] = out[index] + sums[r, c] if accumulate else sums[r, c]


def add_transposed(source: Vectors, accumulate: Scalars, out: Vectors) -> None:
    """Compute out (+)= source^T, and pad the last vector of each row of `out` with zeros."""
    should_accumulate = accumulate[0]
    for i in range(0, len(out), LANES):
        for j in range(0, len(source), LANES):
            block = allocate_registers(out, LANES, 1)
            load_transposed_block(source, j, i // LANES, block)
            for lane in range(LANES):
                if i + lane < len(out):
                    index = (i + lane, j // LANES)
                    out[index] = out[index] + block[lane, 0] if should_accumulate else block[lane, 0]


class Blocks(NamedTuple):
    """The (blocks, pixels per block) index tables of the inputs and the outputs of consecutive blocks."""

    inputs: Array
    outputs: Array


@lru_cache(maxsize=64)
def _list_chunks(window: Window, height: int, width: int, multiple: int) -> list[Blocks]:
    """Divide the blocks of an image into chunks. Blocks of padding fill the last one to a `multiple` of blocks."""
    output_height, output_width = window.get_output_size((1, height, width))
    excess_y, excess_x = -output_height % OUTPUT_SIDE, -output_width % OUTPUT_SIDE
    stride = (OUTPUT_SIDE, OUTPUT_SIDE)
    bottom, right = window.padding_after
    input_window = Window(
        (INPUT_SIDE, INPUT_SIDE), stride, window.padding_before, (bottom + excess_y, right + excess_x)
    )
    output_window = Window(stride, stride, (0, 0), (excess_y, excess_x))
    inputs, outputs = (
        pad_indices(indices, multiple).T.copy()
        for indices in (
            get_window_indices(input_window, height, width),
            get_window_indices(output_window, output_height, output_width),
        )
    )
    size = divide_evenly(len(inputs) // multiple, MAX_CHUNK_BLOCKS // multiple) * multiple
    return [Blocks(inputs[i : i + size], outputs[i : i + size]) for i in range(0, len(inputs), size)]


class WinogradConv2dOp:
    """A `Conv2dOp` for a 3x3 `window` with a stride of 1, on the (channels, height, width, LANES) `inputs`.

    The points of the filters are (channels, filters) matrices, with a filter in each lane.
    """

    def __init__(self, inputs: Array, window: Window, pool: BufferPool) -> None:
        self.inputs = inputs.reshape(len(inputs), -1)
        self.geometry = (window, *inputs.shape[1:3])
        self.pool = pool
        self.block_count = _count_blocks(window.get_output_size(inputs.shape[:3]))

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        """Record outputs = max(A^T [sum over channels of (G weight G^T) * (B^T inputs B)] A + bias, lower_bound)."""
        for filters in self._split_filters(len(weight)):
            out = outputs[filters]
            block_shape = choose_block_shape(len(out), self.block_count, out.itemsize)
            with self._record_filter_points(tape, weight[filters]) as filter_points:
                for blocks in _list_chunks(*self.geometry, block_shape[1]):
                    with (
                        self._record_input_points(tape, blocks) as input_points,
                        self._borrow_points(len(out), len(blocks.outputs)) as points,
                    ):
                        tape.record(multiply_points, filter_points, input_points, points, True, *block_shape)
                        arguments = (points, blocks.outputs, out, False, bias[filters], lower_bound)
                        tape.record(restore_blocks, multiply_by_a_transposed, OUTPUT_SIDE, *arguments)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        """Record d_inputs = sum over blocks of B [sum over filters of (G weight G^T) * (A d_outputs A^T)] B^T."""
        tape.record(fill_zeros, d_inputs.ravel())
        block_shape = choose_block_shape(len(d_inputs), self.block_count, d_inputs.itemsize)
        for filters in self._split_filters(len(weight)):
            with self._record_filter_points(tape, weight[filters]) as filter_points:
                for blocks in _list_chunks(*self.geometry, block_shape[1]):
                    with (
                        self._record_output_points(tape, d_outputs[filters], blocks) as d_points,
                        self._borrow_points(len(d_inputs), len(blocks.inputs)) as points,
                    ):
                        tape.record(multiply_points, filter_points, d_points, points, False, *block_shape)
                        _record_restore(tape, multiply_by_b, points, blocks.inputs, d_inputs, accumulate=True)

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        """Record d_weight (+)= G^T [sum over blocks of (A d_outputs A^T) * (B^T inputs B)] G."""
        channel_count = len(self.inputs)
        for filters in self._split_filters(len(d_weight)):
            d_filters = d_weight[filters]
            vector_count = ceil_div(len(d_filters), LANES)
            block_height, block_width = choose_block_shape(channel_count, vector_count, d_weight.itemsize)
            with self._borrow_points(channel_count, round_up(vector_count, block_width)) as points:
                for index, blocks in enumerate(_list_chunks(*self.geometry, 1)):
                    with (
                        self._record_input_points(tape, blocks) as input_points,
                        self._record_output_points(tape, d_outputs[filters], blocks) as d_points,
                        self.pool.borrow((d_points.shape[2] * block_width * LANES,), d_weight.dtype) as panel,
                    ):
                        arguments = (input_points, d_points, panel, points, index > 0)
                        tape.record(correlate_points, *arguments, block_height, block_width)
                with self._borrow_taps(len(d_filters)) as (d_transposed, d_taps, indices):
                    _record_restore(tape, multiply_by_g_transposed, points, indices, d_taps, accumulate=False)
                    tape.record(add_transposed, d_transposed, accumulate, d_filters)

    def _split_filters(self, filter_count: int) -> list[slice]:
        max_count = max(MAX_CHUNK_KERNELS // len(self.inputs), MIN_CHUNK_FILTERS)
        count = round_up(divide_evenly(filter_count, max_count), ALIGNMENT)
        return [slice(start, start + count) for start in range(0, filter_count, count)]

    @contextmanager
    def _record_filter_points(self, tape: Tape, weight: Array) -> Iterator[Array]:
        with self._borrow_taps(len(weight)) as (transposed, taps, indices):
            tape.record(copy_transposed, weight, transposed)
            with self._record_points(tape, multiply_by_g, taps, indices) as points:
                yield points

    def _record_input_points(self, tape: Tape, blocks: Blocks) -> AbstractContextManager[Array]:
        return self._record_points(tape, multiply_by_b_transposed, self.inputs, blocks.inputs)

    def _record_output_points(self, tape: Tape, d_outputs: Array, blocks: Blocks) -> AbstractContextManager[Array]:
        return self._record_points(tape, multiply_by_a, d_outputs, blocks.outputs)

    @contextmanager
    def _record_points(self, tape: Tape, transform: Transform, images: Array, indices: Array) -> Iterator[Array]:
        with self._borrow_points(len(images), len(indices)) as points:
            tape.record(transform_blocks, transform, math.isqrt(indices.shape[1]), images, indices, points)
            yield points

    @contextmanager
    def _borrow_points(self, channel_count: int, vector_count: int) -> Iterator[Array]:
        """Yield a (points, channels, `vector_count` * LANES) buffer whose strides spread it over all cache sets."""
        row_stride = get_row_stride(vector_count * LANES)
        size = channel_count * row_stride
        with self.pool.borrow((POINT_COUNT, (size // ALIGNMENT | 1) * ALIGNMENT), self.inputs.dtype) as buffer:
            yield buffer[:, :size].reshape(POINT_COUNT, channel_count, -1, copy=False)[..., : vector_count * LANES]

    @contextmanager
    def _borrow_taps(self, filter_count: int) -> Iterator[tuple[Array, Array, Array]]:
        """Yield a (channels * taps, filters) buffer, its view as images, and the table of their 3x3 blocks."""
        row_stride = get_row_stride(filter_count)
        vector_indices = np.arange(ceil_div(filter_count, LANES))
        indices = (vector_indices[:, None] + np.arange(TAP_COUNT) * (row_stride // LANES)).astype(np.int32)
        with self.pool.borrow((len(self.inputs) * TAP_COUNT, row_stride), self.inputs.dtype) as buffer:
            yield buffer, buffer.reshape(len(self.inputs), -1), indices


def _record_restore(
    tape: Tape, transform: Transform, points: Array, indices: Array, images: Array, accumulate: bool
) -> None:
    zero_bias = allocate_aligned_zeros((len(images),), images.dtype)
    side = math.isqrt(indices.shape[1])
    tape.record(restore_blocks, transform, side, points, indices, images, accumulate, zero_bias, -math.inf)
