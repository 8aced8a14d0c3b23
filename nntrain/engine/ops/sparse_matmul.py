"""Matrix multiplication that skips zeros in the left operand. About 50% of a ReLU's outputs and gradients are zero.

All nonzero terms are kept, so the result differs from `gemm` only in summation order, and in that 0 * infinity is 0.
The sparsity is unstructured, so a register block is at most two rows high and has little register reuse. To
compensate, the right operand is split into panels that fit in the L1 cache.
"""

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.buffers import allocate_aligned_zeros, split_evenly
from nntrain.engine.host import LANES, REGISTER_BYTES, REGISTER_COUNT, count_vector_registers, get_l1_cache_bytes
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Vectors,
    allocate_registers,
    count_trailing_zeros,
    inline,
    prefetch_for_write,
    to_bitmask,
)
from nntrain.engine.ops.elementwise import copy_transposed
from nntrain.engine.ops.matmul import ACCUMULATE, MAX_CACHED_OUTPUT_BYTES, OVERWRITE
from nntrain.engine.tape import Tape

MASK_BITS = 64
VECTORS_PER_MASK = MASK_BITS // LANES
PANEL_CACHE_FRACTION = 0.85  # as a fraction of the L1 cache size
BLOCK_HEIGHT = 2 if REGISTER_COUNT > 16 else 1  # with 16 registers, two rows would each have too few accumulators
MIN_BLOCK_REGISTERS = 5  # per block row; with fewer, each multiply-add stalls on the latency of the previous one
OPERAND_REGISTERS = 3


@inline
def compute_nonzero_mask(a: Vectors, row: int, first_vector: int, vector_count: int) -> int:
    mask = 0
    for n in range(vector_count):
        mask |= to_bitmask(a[row, first_vector + n] != 0) << (n * LANES)
    return mask


def compute_nonzero_masks(a: Vectors, masks: Scalars) -> None:
    """Set bit k of masks[i, word] if a[i, word * MASK_BITS + k] is nonzero or NaN."""
    full_word_count = a.shape[1] // VECTORS_PER_MASK
    remainder = a.shape[1] % VECTORS_PER_MASK
    for word in range(full_word_count):  # a constant trip count unrolls the inner loop
        for i in range(len(a)):
            masks[i, word] = compute_nonzero_mask(a, i, word * VECTORS_PER_MASK, VECTORS_PER_MASK)
    if remainder:
        for i in range(len(a)):
            masks[i, full_word_count] = compute_nonzero_mask(a, i, full_word_count * VECTORS_PER_MASK, remainder)


def sparse_gemm(
    a: Scalars,
    masks: Scalars,
    b: Vectors,
    out: Vectors,
    accumulate: Scalars,
    prefetch_output: int,
    block_width: Constexpr,
) -> None:
    """Compute out (+)= a @ b. A block of two rows takes the nonzero columns of both rows, and then those of each."""
    lower = BLOCK_HEIGHT - 1
    should_accumulate = accumulate[0]
    for i in range(0, len(a), BLOCK_HEIGHT):
        sums = allocate_registers(out, BLOCK_HEIGHT, block_width)
        if prefetch_output:
            for r in range(BLOCK_HEIGHT):
                for c in range(block_width):
                    prefetch_for_write(out, (i + r, c))
        for word in range(masks.shape[1]):
            upper_mask = masks[i, word]
            lower_mask = masks[i + 1, word] if lower else 0
            both = upper_mask & lower_mask
            upper_only = upper_mask & ~lower_mask
            lower_only = lower_mask & ~upper_mask
            while both:
                k = word * MASK_BITS + count_trailing_zeros(both)
                both &= both - 1  # clears the lowest set bit
                for c in range(block_width):
                    sums[0, c] += a[i, k] * b[k, c]
                    sums[lower, c] += a[i + 1, k] * b[k, c]
            while upper_only:
                k = word * MASK_BITS + count_trailing_zeros(upper_only)
                upper_only &= upper_only - 1
                for c in range(block_width):
                    sums[0, c] += a[i, k] * b[k, c]
            while lower_only:
                k = word * MASK_BITS + count_trailing_zeros(lower_only)
                lower_only &= lower_only - 1
                for c in range(block_width):
                    sums[lower, c] += a[i + 1, k] * b[k, c]
        for r in range(BLOCK_HEIGHT):
            if i + r < len(a):
                for c in range(block_width):
                    out[i + r, c] = out[i + r, c] + sums[r, c] if should_accumulate else sums[r, c]


def _get_panel_capacity(itemsize: int) -> int:
    """Return the maximum number of SIMD vectors in a panel."""
    return int(PANEL_CACHE_FRACTION * get_l1_cache_bytes()) // (LANES * itemsize)


def _get_max_block_width(itemsize: int) -> int:
    """Return the maximum block width in vectors, limited by the register count and by the panel capacity."""
    accumulator_count = count_vector_registers(itemsize) - OPERAND_REGISTERS
    return min(accumulator_count // BLOCK_HEIGHT, _get_panel_capacity(itemsize) // MASK_BITS)


def is_sparse_matmul_faster(column_count: int, itemsize: int) -> bool:
    """Return whether `record_sparse_matmul` is faster than `record_matmul` for `column_count` at 50% sparsity."""
    block_row_bytes = min(column_count, _get_max_block_width(itemsize) * LANES) * itemsize
    return ceil_div(block_row_bytes, REGISTER_BYTES) >= MIN_BLOCK_REGISTERS


def record_sparse_matmul(
    tape: Tape, a: Array, b: Array, out: Array, accumulate: Array = OVERWRITE, is_output_shared: bool = False
) -> None:
    """Record out (+)= a @ b, for sizes at which `is_sparse_matmul_faster` is true.

    The row length of `b`, or of the array that `b` is a transposed view of, must be a multiple of `LANES`. The same
    holds for `a` and `out`, whose rows may be padded to that length. The padding of `a` must be zero.
    Set `is_output_shared` if other threads read `out`.
    """
    if len(a) != len(out) or a.shape[1] < len(b) or out.shape[1] < b.shape[1]:
        raise ValueError(f"sparse matmul shape mismatch: a.shape={a.shape}, b.shape={b.shape}, out.shape={out.shape}")
    column_ranges = _split_aligned(b.shape[1], _get_max_block_width(a.itemsize))
    panel_width = max(columns.stop - columns.start for columns in column_ranges)
    max_panel_height = _get_panel_capacity(a.itemsize) // (panel_width // LANES)
    is_b_transposed = b.strides[1] != b.itemsize
    prefetch_output = is_output_shared or out.nbytes > MAX_CACHED_OUTPUT_BYTES
    for inner in _split_aligned(len(b), max_panel_height // LANES):
        a_panel = a[:, inner]
        panel_height = inner.stop - inner.start
        # The extra row of masks stays empty. It pairs with the last row of `a` if the row count is odd.
        masks = allocate_aligned_zeros((len(a) + 1, ceil_div(panel_height, MASK_BITS)), np.int64)
        packed_panel = allocate_aligned_zeros((panel_height, panel_width), a.dtype)
        tape.record(compute_nonzero_masks, a_panel, masks)
        for columns in column_ranges:
            b_panel = b[inner, columns]
            if is_b_transposed:
                tape.record(copy_transposed, b_panel.T, packed_panel)
                b_panel = packed_panel
            out_panel = out[:, columns]
            block_width = out_panel.shape[1] // LANES
            tape.record(sparse_gemm, a_panel, masks, b_panel, out_panel, accumulate, prefetch_output, block_width)
        accumulate = ACCUMULATE


def _split_aligned(length: int, max_vectors: int) -> list[slice]:
    """Cover range(length) with slices of at most `max_vectors` vectors, whose bounds are multiples of `LANES`."""
    vector_ranges = split_evenly(ceil_div(length, LANES), max_vectors)
    return [slice(vectors.start * LANES, vectors.stop * LANES) for vectors in vector_ranges]
