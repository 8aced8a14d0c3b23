"""Register-blocked matrix multiplication, for dense layers and, through `Matrix`, for convolutions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.buffers import split_evenly
from nntrain.engine.host import LANES, REGISTER_COUNT, count_vector_registers
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Strided,
    Vector,
    Vectors,
    allocate_registers,
    inline,
    prefetch,
    prefetch_for_write,
    reduce_sum,
    splat,
)
from nntrain.engine.tape import Tape

# Constant values for `accumulate`, the one-element buffer that selects `out += result` or `out = result`.
OVERWRITE = np.zeros(1, np.int64)
ACCUMULATE = np.ones(1, np.int64)
NO_OFFSETS = np.zeros(0, np.int64)

MAX_PANEL_BYTES = 288 * 1024  # every row block rereads the same panel of `b`, so the panel must stay in cache
MAX_CACHED_OUTPUT_BYTES = 256 * 1024  # a larger `out` is unlikely to be in the core's cache, and is prefetched
BLOCK_WIDTHS = (1, 2, 3, 4)  # in SIMD vectors
MIN_BLOCK_HEIGHT = 4  # applies to blocks wider than one vector
MAX_BLOCK_HEIGHT = 8
LOAD_COST = 0.25  # the cost of loading one operand, relative to one multiply-add
PARTITION_COST = 0.5  # the cost of reading one element of `a` for another partition, in the same unit
SHOULD_PREFETCH_ROWS = REGISTER_COUNT > 16  # with 16 registers, a block has too few multiply-adds to hide a prefetch


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix of SIMD vectors whose element (i, j) is vector row_offsets[i] + column_offsets[j] of `buffer`.

    Both offset arrays are ascending. Elements may overlap, so the im2col matrix of an image needs no copy.
    """

    buffer: Array
    row_offsets: Array
    column_offsets: Array

    def __post_init__(self) -> None:
        min_offset = min(self.row_offsets[0], self.column_offsets[0])
        max_offset = self.row_offsets[-1] + self.column_offsets[-1]
        vector_count = len(self.buffer) // LANES
        if min_offset < 0 or max_offset >= vector_count:
            raise ValueError(
                f"matrix offsets {min_offset} to {max_offset} are outside the buffer of {vector_count} vectors"
            )

    @property
    def shape(self) -> tuple[int, int]:
        """The (row count, SIMD vectors per row) of the matrix."""
        return len(self.row_offsets), len(self.column_offsets)

    def get_offset_view(self, transposed: bool = False) -> Array:
        """Return a view with element (i, j) at [row_offsets[i], column_offsets[j]], or the reverse if `transposed`.

        A loop over the last axis of the view does not have to add the two offsets.
        """
        outer, inner = self.row_offsets, self.column_offsets
        if transposed:
            outer, inner = inner, outer
        itemsize = self.buffer.itemsize
        return as_strided(self.buffer, (outer[-1] + 1, (inner[-1] + 1) * LANES), (LANES * itemsize, itemsize))

    @staticmethod
    def from_array(array: Array | Matrix) -> Matrix:
        """Wrap a two-dimensional `array` without copying. Its row stride may exceed its width."""
        if isinstance(array, Matrix):
            return array
        height, width = array.shape
        row_stride = array.strides[0] // array.itemsize
        if width % LANES or row_stride % LANES or array.strides[1] != array.itemsize:
            raise ValueError(
                f"array rows must be contiguous, with a width and a stride divisible by {LANES}; "
                f"got shape {array.shape} and strides {array.strides}"
            )
        buffer = as_strided(array, ((height - 1) * row_stride + width,), (array.itemsize,))
        return Matrix(buffer, np.arange(height) * (row_stride // LANES), np.arange(width // LANES))


@inline
def get_offset(offsets: Scalars, index: int, has_offsets: Constexpr) -> int:
    return offsets[index] if has_offsets else index


@inline
def load_operand(
    b: Vectors, row_offsets: Scalars, column_offsets: Scalars, row: int, column: int, has_offsets: Constexpr
) -> Vector:
    return b[column_offsets[column], row_offsets[row]] if has_offsets else b[row, column]


def gemm(
    a: Strided,
    b: Vectors,
    b_row_offsets: Scalars,
    b_column_offsets: Scalars,
    bias: Strided,
    out: Vectors,
    out_row_offsets: Scalars,
    out_column_offsets: Scalars,
    accumulate: Scalars,
    prefetch_output: int,
    column_count: int,
    panel_width: int,
    has_offsets: Constexpr,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute out (+)= a @ b + bias, with `block_height` x `block_width` accumulators held in registers.

    Each row block of `a` stays in the L1 cache while it multiplies a panel of `panel_width` vectors of `b`. With
    `has_offsets`, `b` and `out` are the offset views of a `Matrix`. Otherwise the offsets are ignored.
    """
    last_row = len(a) - 1
    should_accumulate = accumulate[0]
    for panel_start in range(0, column_count, panel_width):
        for i in range(0, len(a), block_height):
            for j in range(panel_start, min(panel_start + panel_width, column_count), block_width):
                sums = allocate_registers(out, block_height, block_width)
                for r in range(block_height):
                    for c in range(block_width):
                        sums[r, c] = splat(out, bias[min(i + r, last_row)])
                if prefetch_output:
                    for r in range(block_height):
                        row = get_offset(out_row_offsets, min(i + r, last_row), has_offsets)
                        for c in range(block_width):
                            prefetch_for_write(out, (row, get_offset(out_column_offsets, j + c, has_offsets)))
                for k in range(a.shape[1]):
                    if SHOULD_PREFETCH_ROWS:  # The hardware prefetcher does not predict the jump to later row blocks.
                        prefetch(a, (i + 2 * block_height + k % MAX_BLOCK_HEIGHT, k))
                    for r in range(block_height):
                        for c in range(block_width):
                            operand = load_operand(b, b_row_offsets, b_column_offsets, k, j + c, has_offsets)
                            sums[r, c] += a[min(i + r, last_row), k] * operand
                if should_accumulate:
                    for r in range(block_height):
                        if i + r <= last_row:
                            row = get_offset(out_row_offsets, i + r, has_offsets)
                            for c in range(block_width):
                                out[row, get_offset(out_column_offsets, j + c, has_offsets)] += sums[r, c]
                else:
                    for r in range(block_height):  # The rows beyond `last_row` repeat it, and store the same values.
                        row = get_offset(out_row_offsets, min(i + r, last_row), has_offsets)
                        for c in range(block_width):
                            out[row, get_offset(out_column_offsets, j + c, has_offsets)] = sums[r, c]


def gemm_transposed(
    a: Vectors,
    b: Vectors,
    b_row_offsets: Scalars,
    b_column_offsets: Scalars,
    out: Scalars,
    accumulate: Scalars,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute out (+)= a @ b^T, where `a` and `b` are both vectorized along the inner dimension."""
    last_a_row = len(a) - 1
    last_b_row = len(b_row_offsets) - 1
    should_accumulate = accumulate[0]
    for i in range(0, len(a), block_height):
        for j in range(0, len(b_row_offsets), block_width):
            sums = allocate_registers(a, block_height, block_width)
            for k in range(len(b_column_offsets)):
                for r in range(block_height):
                    for c in range(block_width):
                        a_vector = a[min(i + r, last_a_row), k]
                        b_vector = b[b_row_offsets[min(j + c, last_b_row)], b_column_offsets[k]]
                        sums[r, c] += a_vector * b_vector
            for r in range(block_height):
                for c in range(block_width):
                    if i + r <= last_a_row and j + c <= last_b_row:
                        out[i + r, j + c] = reduce_sum(sums[r, c]) + (out[i + r, j + c] if should_accumulate else 0)


class ColumnPartition(NamedTuple):
    """A range of output columns, and the shape of the register blocks that compute it."""

    columns: slice
    block_height: int
    block_width: int


@cache
def get_block_shapes(itemsize: int, min_height: int = MIN_BLOCK_HEIGHT) -> dict[int, int]:
    """Map each usable block width to the block height at which accumulators and operands fill the SIMD registers."""
    register_count = count_vector_registers(itemsize)
    heights = {width: min((register_count - width - 1) // width, MAX_BLOCK_HEIGHT) for width in BLOCK_WIDTHS}
    return {width: height for width, height in heights.items() if width == 1 or height >= min_height}


def _estimate_cost(row_count: int, column_count: int, block_height: int, block_width: int) -> float:
    """Return the multiply-adds per inner index, including the padding of partial blocks, plus the cost of loads."""
    block_count = ceil_div(row_count, block_height) * ceil_div(column_count, block_width)
    return block_count * (block_height * block_width + (block_height + block_width) * LOAD_COST)


def choose_block_shape(row_count: int, column_count: int, itemsize: int) -> tuple[int, int]:
    """Return the (height, width) of the register blocks that cover a matrix of vectors at minimum cost."""
    shapes = [(height, width) for width, height in get_block_shapes(itemsize).items()]
    return min(shapes, key=lambda shape: _estimate_cost(row_count, column_count, *shape))


@cache
def _partition_columns(row_count: int, column_count: int, itemsize: int) -> list[ColumnPartition]:
    """Partition `column_count` columns into blocks of at most two widths, at minimum cost."""
    heights = get_block_shapes(itemsize, min(row_count, MIN_BLOCK_HEIGHT))

    def iter_candidates() -> Iterator[list[ColumnPartition]]:
        for width, other_width in product(heights, repeat=2):
            for boundary in range(column_count, 0, -other_width)[:width]:
                if boundary % width == 0:
                    first = ColumnPartition(slice(0, boundary), heights[width], width)
                    second = ColumnPartition(slice(boundary, column_count), heights[other_width], other_width)
                    yield [first, second] if boundary < column_count else [first]

    def estimate_total_cost(partitions: list[ColumnPartition]) -> float:
        return sum(
            _estimate_cost(row_count, columns.stop - columns.start, height, width) + PARTITION_COST * row_count
            for columns, height, width in partitions
        )

    return min(iter_candidates(), key=estimate_total_cost)


def record_matmul(
    tape: Tape,
    a: Array,
    b: Array | Matrix,
    out: Array | Matrix,
    bias: Array | None = None,
    accumulate: Array = OVERWRITE,
    is_output_shared: bool = False,
) -> None:
    """Record out (+)= a @ b + bias. `a` may have any strides, and `bias` has one value per row of `out`.

    Set `is_output_shared` if other threads read `out`, which evicts `out` from the cache of this thread's core.
    """
    has_offsets = isinstance(b, Matrix) or isinstance(out, Matrix)
    if has_offsets:
        b = Matrix.from_array(b)
        out = Matrix.from_array(out)
    row_count, inner_size = a.shape
    if b.shape[0] != inner_size or out.shape != (row_count, b.shape[1]):
        raise ValueError(f"matmul shape mismatch: a.shape={a.shape}, b.shape={b.shape}, out.shape={out.shape}")
    column_count = b.shape[1] if has_offsets else ceil_div(b.shape[1], LANES)
    zero_bias = np.broadcast_to(a.dtype.type(0), row_count)
    prefetch_output = is_output_shared or row_count * column_count * LANES * a.itemsize > MAX_CACHED_OUTPUT_BYTES
    for columns, block_height, block_width in _partition_columns(row_count, column_count, a.itemsize):
        block_row_bytes = block_width * LANES * a.itemsize
        for inner in split_evenly(inner_size, MAX_PANEL_BYTES // block_row_bytes):
            # A `Matrix` is much larger than `a`, so it is better to keep one column of its blocks in the L1 cache.
            panel_blocks = 1 if has_offsets else MAX_PANEL_BYTES // (block_row_bytes * (inner.stop - inner.start))
            tape.record(
                gemm,
                a[:, inner],
                *_select_block(b, inner, columns, transposed=True),
                zero_bias if bias is None or inner.start else bias,
                *_select_block(out, slice(None), columns),
                ACCUMULATE if inner.start else accumulate,
                prefetch_output,
                columns.stop - columns.start,
                panel_blocks * block_width,
                has_offsets,
                block_height,
                block_width,
            )


def _select_block(
    matrix: Array | Matrix, rows: slice, columns: slice, transposed: bool = False
) -> tuple[Array, Array, Array]:
    """Return the view, the row offsets and the column offsets for `gemm`. `columns` is in SIMD vectors."""
    if isinstance(matrix, Matrix):
        return matrix.get_offset_view(transposed), matrix.row_offsets[rows], matrix.column_offsets[columns]
    return matrix[rows, columns.start * LANES : columns.stop * LANES], NO_OFFSETS, NO_OFFSETS


def record_matmul_transposed(tape: Tape, a: Array, b: Matrix, out: Array, accumulate: Array) -> None:
    """Record out (+)= a @ b^T. Each element needs a horizontal sum, which a long inner dimension amortizes."""
    b_row_count, b_vector_count = b.shape
    b_shape = (b_row_count, b_vector_count * LANES)
    if out.shape != (len(a), b_row_count) or a.shape[1] != b_vector_count * LANES:
        raise ValueError(f"a @ b.T shape mismatch: a.shape={a.shape}, b.shape={b_shape}, out.shape={out.shape}")
    block_shapes = [
        shape for width, height in get_block_shapes(a.itemsize).items() for shape in ((width, height), (height, width))
    ]
    block_shape = min(block_shapes, key=lambda shape: _estimate_cost(len(a), b_row_count, *shape))
    tape.record(gemm_transposed, a, b.get_offset_view(), b.row_offsets, b.column_offsets, out, accumulate, *block_shape)
