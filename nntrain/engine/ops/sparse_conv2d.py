"""Pointwise convolution that skips the zeros of a ReLU, which are about 60% of the activations of a backbone.

A ReLU before the convolution makes its inputs sparse, and one after it the gradient of its outputs. Each nonzero scalar
multiplies a row of a dense panel that fits the L1 cache, so the lanes hold channels instead of examples, and the images
are transposed in chunks. Kernels take images as (channels, vectors) arrays. A kernel cannot reinterpret an array, so it
receives one that it indexes both ways twice, as in `a_vectors` and `a`.
"""

import math
from typing import NamedTuple

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.buffers import ALIGNMENT, BufferPool, allocate_aligned_zeros, divide_evenly
from nntrain.engine.host import LANES, REGISTER_BYTES, count_vector_registers, get_l1_cache_bytes
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Vectors,
    allocate_registers,
    count_trailing_zeros,
    inline,
    maximum,
    prefetch,
    reduce_sum,
    splat,
    to_bitmask,
    transpose,
)
from nntrain.engine.ops.conv2d import Conv2dOp
from nntrain.engine.ops.elementwise import copy_transposed
from nntrain.engine.ops.matmul import OVERWRITE
from nntrain.engine.ops.packed_conv2d import PackedConv2dOp
from nntrain.engine.ops.sparse_matmul import MASK_BITS, OPERAND_REGISTERS, PANEL_CACHE_FRACTION
from nntrain.engine.tape import Tape

MASK_VECTORS = MASK_BITS // LANES
MIN_BLOCK_REGISTERS = 6  # with fewer, each multiply-add stalls on the latency of the previous one
MAX_DENSE_CHANNELS = 512  # keeps the sums of a chunk in the L2 cache
MAX_CHUNK_VECTORS = 112 // LANES
PREFETCH_ROWS = 6
VECTORS_PER_CACHE_LINE = ALIGNMENT // LANES  # in float32


@inline
def prefetch_row(array: Vectors, row: int, start: int, count: int) -> None:
    for n in range(0, count, VECTORS_PER_CACHE_LINE):
        prefetch(array, (row, start + n))


@inline
def find_nonzeros(a_vectors: Vectors, row: int, start: int, count: int) -> int:
    """Return a mask whose bit k is set if element k of a_vectors[row, start : start + count] is nonzero or NaN."""
    prefetch_row(a_vectors, row + PREFETCH_ROWS, start, MASK_VECTORS)
    mask = 0
    for n in range(MASK_VECTORS):
        if n < count:
            mask |= to_bitmask(a_vectors[row, start + n] != 0) << (n * LANES)
    return mask


@inline
def multiply_sparse_rows(
    a_vectors: Vectors,
    a: Scalars,
    row_count: int,
    a_start: int,
    count: int,
    b: Vectors,
    b_row: int,
    b_start: int,
    out: Vectors,
    out_start: int,
    accumulate: bool,
    block_width: Constexpr,
) -> None:
    """Compute one block of out[:, out_start:] (+)= a[:, a_start : a_start + count] @ b[b_row:, b_start:]."""
    next_mask = find_nonzeros(a_vectors, 0, a_start, count)
    for i in range(row_count):
        mask = next_mask  # computed a row ahead, because the branch that ends a row is mispredicted
        next_mask = find_nonzeros(a_vectors, min(i + 1, row_count - 1), a_start, count)
        prefetch_row(out, i + 2, out_start, block_width)
        sums = allocate_registers(out, 1, block_width)
        if accumulate:
            for c in range(block_width):
                sums[0, c] = out[i, out_start + c]
        while mask:
            k = count_trailing_zeros(mask)
            mask &= mask - 1  # clears the lowest set bit
            for c in range(block_width):
                sums[0, c] += a[i, a_start * LANES + k] * b[b_row + k, b_start + c]
        for c in range(block_width):
            out[i, out_start + c] = sums[0, c]


@inline
def pack_transposed(images: Vectors, first_channel: int, width: int, start: int, count: int, out: Vectors) -> None:
    """Transpose images[first_channel : first_channel + width * LANES, start : start + count] into `out`."""
    for j in range(width):
        channel = first_channel + j * LANES
        for n in range(count):
            square = allocate_registers(out, LANES, 1)
            for lane in range(LANES):
                prefetch(images, (channel + LANES + lane, start + n))
                square[lane, 0] = images[channel + lane, start + n]
            transpose(square)
            for lane in range(LANES):
                out[n * LANES + lane, j] = square[lane, 0]


def multiply_sparse_images(
    transposed_weight: Vectors,
    bias: Scalars,
    source: Vectors,
    a_vectors: Vectors,
    a: Scalars,
    sums: Vectors,
    out: Vectors,
    lower_bound: float,
    block_width: Constexpr,
) -> None:
    """Compute out = max(transposed_weight^T @ source + bias, lower_bound) for a sparse `source`.

    `a` and `sums` are scratch buffers for the transposes of a chunk of `source` and of `out`.
    """
    bound = splat(out, lower_bound)
    chunk_size = len(a) // LANES
    for start in range(0, source.shape[1], chunk_size):
        count = min(chunk_size, source.shape[1] - start)
        for k in range(0, len(source), MASK_BITS):
            depth = min(MASK_BITS, len(source) - k) // LANES
            pack_transposed(source, k, depth, start, count, a_vectors)
            for j in range(0, sums.shape[1], block_width):
                multiply_sparse_rows(
                    a_vectors, a, count * LANES, 0, depth, transposed_weight, k, j, sums, j, k > 0, block_width
                )
        for j in range(sums.shape[1]):
            for n in range(count):
                square = allocate_registers(out, LANES, 1)
                for lane in range(LANES):
                    square[lane, 0] = sums[n * LANES + lane, j]
                transpose(square)
                for lane in range(LANES):
                    channel = j * LANES + lane
                    prefetch(out, (channel + LANES, start + n))
                    out[channel, start + n] = maximum(square[lane, 0] + bias[channel], bound)


def correlate_sparse_images(
    a_vectors: Vectors,
    a: Scalars,
    b: Vectors,
    panel: Vectors,
    out: Vectors,
    accumulate: Scalars,
    block_width: Constexpr,
) -> None:
    """Compute out (+)= a @ b^T for a sparse `a`."""
    chunk_size = len(panel) // LANES
    for start in range(0, b.shape[1], chunk_size):
        count = min(chunk_size, b.shape[1] - start)
        should_accumulate = accumulate[0] != 0 or start > 0
        for j in range(0, out.shape[1], block_width):
            pack_transposed(b, j * LANES, block_width, start, count, panel)
            multiply_sparse_rows(
                a_vectors, a, len(a), start, count, panel, 0, 0, out, j, should_accumulate, block_width
            )


def multiply_at_nonzeros(
    pattern: Vectors,
    weight: Vectors,
    source: Vectors,
    panel: Vectors,
    out_vectors: Vectors,
    out: Scalars,
    block_width: Constexpr,
) -> None:
    """Set `out` to weight @ source where `pattern` is nonzero, and to 0 elsewhere."""
    chunk_size = len(panel) // LANES
    for start in range(0, source.shape[1], chunk_size):
        count = min(chunk_size, source.shape[1] - start)
        for j in range(0, weight.shape[1], block_width):
            pack_transposed(source, j * LANES, block_width, start, count, panel)
            next_mask = find_nonzeros(pattern, 0, start, count)
            for i in range(len(out)):
                mask = next_mask
                next_mask = find_nonzeros(pattern, min(i + 1, len(out) - 1), start, count)
                prefetch_row(out_vectors, i + PREFETCH_ROWS, start, MASK_VECTORS)
                prefetch_row(weight, i + 2, j, block_width)
                if j == 0:
                    for n in range(MASK_VECTORS):
                        out_vectors[i, start + min(n, count - 1)] = 0
                row = allocate_registers(weight, 1, block_width)
                for c in range(block_width):
                    row[0, c] = weight[i, j + c]
                while mask:
                    k = count_trailing_zeros(mask)
                    mask &= mask - 1
                    sums = allocate_registers(weight, 1, 2)
                    for c in range(block_width):
                        sums[0, c % 2] += row[0, c] * panel[k, c]
                    out[i, start * LANES + k] += reduce_sum(sums[0, 0] + sums[0, 1])


def choose_block_width(sparse_channels: int, dense_channels: int, itemsize: int) -> int:
    """Return the vectors per register block for images with these channel counts, or 0 if a dense product is faster."""
    if sparse_channels % ALIGNMENT or dense_channels % ALIGNMENT or dense_channels > MAX_DENSE_CHANNELS:
        return 0
    if sparse_channels < 2 * dense_channels:  # the transposes would cost more than the zeros save
        return 0
    vector_bytes = LANES * itemsize
    max_width = min(
        count_vector_registers(itemsize) - OPERAND_REGISTERS,
        int(PANEL_CACHE_FRACTION * get_l1_cache_bytes()) // (MASK_BITS * vector_bytes),
    )
    widths = range(ceil_div(MIN_BLOCK_REGISTERS * REGISTER_BYTES, vector_bytes), max_width + 1)
    return max((width for width in widths if dense_channels // LANES % width == 0), default=0)


class SparseInputsConv2dOp(NamedTuple):
    """A pointwise `Conv2dOp` of `inputs` that are the outputs of a ReLU.

    The input gradient is 0 wherever the input is, as the ReLU would discard it there.
    """

    inputs: Array
    pool: BufferPool
    block_width: int

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        with self.pool.borrow_matrix(weight.T.shape, weight.dtype) as transposed:
            tape.record(copy_transposed, weight, transposed)
            _record_product(tape, self.pool, transposed, bias, self.inputs, outputs, lower_bound, self.block_width)

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        with self.pool.borrow_matrix(d_weight.T.shape, d_weight.dtype) as transposed:
            if accumulate is not OVERWRITE:
                tape.record(copy_transposed, d_weight, transposed)
            _record_correlation(tape, self.pool, self.inputs, d_outputs, transposed, accumulate, self.block_width)
            tape.record(copy_transposed, transposed, d_weight)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        with (
            self.pool.borrow_matrix(weight.T.shape, weight.dtype) as transposed,
            self.pool.borrow(_get_panel_shape(d_outputs, self.block_width), weight.dtype) as panel,
        ):
            tape.record(copy_transposed, weight, transposed)
            arguments = (self.inputs, transposed, d_outputs, panel, d_inputs, d_inputs, self.block_width)
            tape.record(multiply_at_nonzeros, *arguments)


class SparseGradientConv2dOp(NamedTuple):
    """A pointwise `Conv2dOp` that a ReLU follows. Its forward pass is that of `dense`."""

    dense: PackedConv2dOp
    block_width: int

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        self.dense.record_forward(tape, weight, bias, outputs, lower_bound)

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        _record_correlation(tape, self.dense.pool, d_outputs, self.dense.inputs, d_weight, accumulate, self.block_width)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        zero_bias = allocate_aligned_zeros((len(d_inputs),), weight.dtype)
        _record_product(tape, self.dense.pool, weight, zero_bias, d_outputs, d_inputs, -math.inf, self.block_width)


def select_pointwise_op(
    dense: PackedConv2dOp, filter_count: int, has_rectified_inputs: bool, has_rectified_outputs: bool
) -> Conv2dOp:
    """Return the op that skips the most zeros of the pointwise convolution `dense`, or `dense` if that is faster."""
    inputs = dense.inputs
    if has_rectified_inputs and (block_width := choose_block_width(len(inputs), filter_count, inputs.itemsize)):
        return SparseInputsConv2dOp(inputs, dense.pool, block_width)
    if has_rectified_outputs and (block_width := choose_block_width(filter_count, len(inputs), inputs.itemsize)):
        return SparseGradientConv2dOp(dense, block_width)
    return dense


def _get_panel_shape(images: Array, block_width: int) -> tuple[int, int]:
    return divide_evenly(images.shape[1] // LANES, MASK_VECTORS) * LANES, block_width * LANES


def _record_correlation(
    tape: Tape, pool: BufferPool, a: Array, b: Array, out: Array, accumulate: Array, block_width: int
) -> None:
    with pool.borrow(_get_panel_shape(b, block_width), out.dtype) as panel:
        tape.record(correlate_sparse_images, a, a, b, panel, out, accumulate, block_width)


def _record_product(
    tape: Tape,
    pool: BufferPool,
    transposed_weight: Array,
    bias: Array,
    source: Array,
    out: Array,
    lower_bound: float,
    block_width: int,
) -> None:
    row_count = divide_evenly(source.shape[1] // LANES, MAX_CHUNK_VECTORS) * LANES
    with (
        pool.borrow((row_count, MASK_BITS), out.dtype) as a,
        pool.borrow_matrix((row_count, len(out)), out.dtype) as sums,
    ):
        tape.record(multiply_sparse_images, transposed_weight, bias, source, a, a, sums, out, lower_bound, block_width)
