"""Convolution of images that exceed the cache, as matrix products with packed panels of the im2col matrix.

A panel is a part of that matrix that fits the L2 cache. It is copied into contiguous memory in the order in which the
micro-kernel reads it, which also applies the padding and the stride, and avoids conflicts between cache sets.

Kernels take images as (channels, vectors) arrays, and windows as the (taps, columns) tables of `window.py`. Row k of
the im2col matrix is tap rows[k, TAP] of channel rows[k, CHANNEL].
"""

import math
from typing import NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.buffers import BufferPool, allocate_aligned_zeros, divide_evenly
from nntrain.engine.host import LANES
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Vectors,
    allocate_registers,
    inline,
    maximum,
    prefetch,
    splat,
    transpose,
)
from nntrain.engine.ops.elementwise import copy_transposed, fill_zeros
from nntrain.engine.ops.matmul import choose_block_shape
from nntrain.engine.ops.window import PADDING_INDEX, list_pointwise_indices, load_tap, pad_indices
from nntrain.engine.tape import Tape

CHANNEL, TAP = range(2)
MIN_PACKED_FILTERS = 32  # with fewer, packing a value costs more than it saves in the products with it
PANEL_BYTES = 192 * 1024
MAX_PANEL_DEPTH = 320  # along the inner dimension of a product
PREFETCH_CHANNELS = 2


@inline
def multiply_block(
    a: Scalars,
    row: int,
    start: int,
    depth: int,
    panel: Vectors,
    block: int,
    sums: Vectors,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Add a[row : row + block_height, start : start + depth] @ panel[block, :depth] to `sums`."""
    last_row = len(a) - 1
    for k in range(depth):
        for r in range(block_height):
            for c in range(block_width):
                sums[r, c] += a[min(row + r, last_row), start + k] * panel[block, k * block_width + c]


def multiply_patches(
    weight: Scalars,
    bias: Scalars,
    source: Vectors,
    source_rows: Scalars,
    source_indices: Scalars,
    panel: Vectors,
    out: Vectors,
    out_rows: Scalars,
    out_indices: Scalars,
    accumulate: int,
    lower_bound: float,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute im2col(out) (+)= max(weight @ im2col(source) + bias, lower_bound).

    Without `accumulate`, the windows `out_indices` must be pointwise.
    """
    column_count = source_indices.shape[1]
    panel_width = len(panel) * block_width
    panel_depth = panel.shape[1] // block_width
    for first_column in range(0, column_count, panel_width):
        block_count = min(panel_width, column_count - first_column) // block_width
        for start in range(0, len(source_rows), panel_depth):
            depth = min(panel_depth, len(source_rows) - start)
            for k in range(depth):
                channel = source_rows[start + k, CHANNEL]
                tap = source_rows[start + k, TAP]
                for block in range(block_count):
                    for c in range(block_width):
                        index = source_indices[tap, first_column + block * block_width + c]
                        prefetch(source, (channel + PREFETCH_CHANNELS, index))
                        panel[block, k * block_width + c] = load_tap(source, channel, index)
            should_accumulate = accumulate or start > 0
            bound = splat(out, lower_bound if start + depth == len(source_rows) else -math.inf)
            for i in range(0, len(weight), block_height):
                for block in range(block_count):
                    sums = allocate_registers(out, block_height, block_width)
                    multiply_block(weight, i, start, depth, panel, block, sums, block_height, block_width)
                    column = first_column + block * block_width
                    is_full_block = i + block_height <= len(weight) and column + block_width <= out.shape[1]
                    if is_full_block and not should_accumulate:
                        for r in range(block_height):
                            addend = splat(out, bias[i + r])
                            for c in range(block_width):
                                out[i + r, column + c] = maximum(sums[r, c] + addend, bound)
                        continue
                    for r in range(block_height):
                        if i + r < len(weight):
                            channel = out_rows[i + r, CHANNEL]
                            tap = out_rows[i + r, TAP]
                            for c in range(block_width):
                                index = out_indices[tap, column + c]
                                if index != PADDING_INDEX:
                                    addend = out[channel, index] if should_accumulate else splat(out, bias[i + r])
                                    out[channel, index] = maximum(sums[r, c] + addend, bound)


def multiply_transposed_patches(
    a: Scalars,
    source: Vectors,
    source_rows: Scalars,
    source_indices: Scalars,
    panel: Vectors,
    out: Vectors,
    accumulate: Scalars,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute out (+)= a @ im2col(source)^T. `source_rows` has a row for each element of a row of `out`."""
    column_count = source_indices.shape[1]
    panel_width = len(panel) * block_width
    panel_columns = panel.shape[1] // (block_width * LANES)
    for first_column in range(0, column_count, panel_columns):
        depth = min(panel_columns, column_count - first_column)
        first_lane = first_column * LANES
        should_accumulate = accumulate[0] or first_column > 0
        for start in range(0, out.shape[1], panel_width):
            width = min(panel_width, out.shape[1] - start)
            for j in range(width):
                block = j // block_width
                offset = j % block_width
                for lane in range(LANES):
                    channel = source_rows[(start + j) * LANES + lane, CHANNEL]
                    tap = source_rows[(start + j) * LANES + lane, TAP]
                    for column in range(depth):
                        index = source_indices[tap, first_column + column]
                        prefetch(source, (channel + PREFETCH_CHANNELS, index))
                        panel[block, (column * LANES + lane) * block_width + offset] = load_tap(source, channel, index)
                for column in range(depth):
                    square = allocate_registers(out, LANES, 1)
                    for lane in range(LANES):
                        square[lane, 0] = panel[block, (column * LANES + lane) * block_width + offset]
                    transpose(square)
                    for lane in range(LANES):
                        panel[block, (column * LANES + lane) * block_width + offset] = square[lane, 0]
            for i in range(0, len(a), block_height):
                for j in range(0, width, block_width):
                    sums = allocate_registers(out, block_height, block_width)
                    block = j // block_width
                    multiply_block(a, i, first_lane, depth * LANES, panel, block, sums, block_height, block_width)
                    for r in range(block_height):
                        for c in range(block_width):
                            if i + r < len(a) and j + c < width:
                                index = (i + r, start + j + c)
                                out[index] = out[index] + sums[r, c] if should_accumulate else sums[r, c]


class PackedConv2dOp(NamedTuple):
    """A `Conv2dOp` on the windows `indices` of `inputs`."""

    inputs: Array
    indices: Array
    pool: BufferPool

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        self._record_product(tape, weight, bias, self.inputs, self.indices, outputs, self._identity, False, lower_bound)

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        inputs = self.inputs
        tap_count, column_count = self.indices.shape
        vector_count = d_weight.shape[1] // LANES
        block_height, block_width = choose_block_shape(len(d_weight), vector_count, inputs.itemsize)
        if block_width == 1 and vector_count % 2 == 0:  # the same sums, from fewer loads
            block_height //= 2
            block_width = 2
        # The padding of a row of `d_weight` reads an additional tap, which is always zero.
        indices = np.pad(self.indices, ((0, 1), (0, 0)), constant_values=PADDING_INDEX)
        rows = np.full((d_weight.shape[1], 2), (0, tap_count), np.int32)
        rows[: len(inputs) * tap_count] = _list_rows(len(inputs), tap_count)
        depth = divide_evenly(column_count, max(MAX_PANEL_DEPTH // LANES, 1)) * LANES
        shape = _get_panel_shape(depth, vector_count, block_width, inputs.itemsize)
        with self.pool.borrow(shape, inputs.dtype) as panel:
            arguments = (d_outputs, inputs, rows, indices, panel, d_weight, accumulate)
            tape.record(multiply_transposed_patches, *arguments, block_height, block_width)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        row_count = len(d_inputs) * len(self.indices)
        is_pointwise = d_inputs.shape[1] == d_outputs.shape[1] and np.array_equal(self.indices, self._identity)
        if not is_pointwise:
            tape.record(fill_zeros, d_inputs.ravel())
        zero_bias = allocate_aligned_zeros((row_count,), weight.dtype)
        with self.pool.borrow_matrix((row_count, len(weight)), weight.dtype) as transposed:
            tape.record(copy_transposed, weight, transposed)
            self._record_product(
                tape, transposed, zero_bias, d_outputs, self._identity, d_inputs, self.indices, not is_pointwise
            )

    @property
    def _identity(self) -> Array:
        """The table of a pointwise window over the outputs."""
        return list_pointwise_indices(self.indices.shape[1])

    def _record_product(
        self,
        tape: Tape,
        weight: Array,
        bias: Array,
        source: Array,
        source_indices: Array,
        out: Array,
        out_indices: Array,
        accumulate: bool,
        lower_bound: float = -math.inf,
    ) -> None:
        column_count = source_indices.shape[1]
        block_height, block_width = choose_block_shape(len(weight), column_count, source.itemsize)
        source_rows = _list_rows(len(source), len(source_indices))
        depth = divide_evenly(len(source_rows), MAX_PANEL_DEPTH)
        with self.pool.borrow(_get_panel_shape(depth, column_count, block_width, source.itemsize), out.dtype) as panel:
            tape.record(
                multiply_patches,
                weight,
                bias,
                source,
                source_rows,
                pad_indices(source_indices, block_width),
                panel,
                out,
                _list_rows(len(out), len(out_indices)),
                pad_indices(out_indices, block_width),
                accumulate,
                lower_bound,
                block_height,
                block_width,
            )


def _list_rows(channel_count: int, tap_count: int) -> Array:
    """Return the (channel, tap) pair of each row of an im2col matrix."""
    return np.stack(np.divmod(np.arange(channel_count * tap_count, dtype=np.int32), tap_count), axis=1)


def _get_panel_shape(depth: int, vector_count: int, block_width: int, itemsize: int) -> tuple[int, int]:
    """Return the (blocks, elements) shape of a panel of a matrix with `depth` rows of `vector_count` vectors."""
    block_size = depth * block_width * LANES
    max_block_count = max(PANEL_BYTES // (block_size * itemsize), 1)
    return divide_evenly(ceil_div(vector_count, block_width), max_block_count), block_size
