"""SIMD scaling of large row-major or column-major matrices, whose results equal those of `scale_features` exactly."""

from nntrain.dataset import Array
from nntrain.engine.host import LANES
from nntrain.engine.language import (
    Constexpr,
    Vectors,
    allocate_registers,
    cast_like,
    prefetch,
    to_bitmask,
    transpose,
)
from nntrain.engine.tape import call_kernel
from nntrain.network.unscaled_predictor import ALL_LANES, INVERSE_SCALE, LOWER_BOUND, SHIFT, UPPER_BOUND

ROW_BLOCKS_PER_PASS = 16  # of a column-major matrix, so that whole cache lines of each column are read together


def scale_blocks(features: Vectors, is_transposed: Constexpr, parameters: Vectors, out: Vectors) -> int:
    """Set out = (features - shift) * inverse_scale, and return whether a value is NaN or outside its bounds.

    `features` has the shape (features, rows) if `is_transposed`, and `out` has (rows, features). Both counts are
    multiples of `LANES`.
    """
    block_count = len(out) // LANES
    blocks_per_pass = ROW_BLOCKS_PER_PASS if is_transposed else 1
    valid_lanes = ALL_LANES
    for first_block in range(0, block_count, blocks_per_pass):
        for n in range(out.shape[1]):
            for row_block in range(first_block, min(first_block + blocks_per_pass, block_count)):
                block = allocate_registers(features, LANES, 1)
                for lane in range(LANES):
                    if is_transposed:
                        prefetch(features, ((n + 1) * LANES + lane, row_block))
                        block[lane, 0] = features[n * LANES + lane, row_block]
                    else:
                        prefetch(features, ((row_block + 1) * LANES + lane, n))
                        block[lane, 0] = features[row_block * LANES + lane, n]
                if is_transposed:
                    transpose(block)
                for lane in range(LANES):
                    values = cast_like(parameters, block[lane, 0])
                    is_valid = (parameters[LOWER_BOUND, n] <= values) & (values <= parameters[UPPER_BOUND, n])
                    valid_lanes &= to_bitmask(is_valid)
                    scaled = (values - parameters[SHIFT, n]) * parameters[INVERSE_SCALE, n]
                    out[row_block * LANES + lane, n] = cast_like(out, scaled)
    return valid_lanes != ALL_LANES


def try_scale_blocks(features: Array, parameters: Array, out: Array) -> bool:
    """Apply `scale_blocks` to the (rows, features) `features`, and return whether `out` is complete.

    It is not if a value is out of bounds, or if `features` is smaller than a block or has no contiguous axis.
    """
    if min(features.shape) < LANES or features.itemsize not in features.strides:
        return False
    is_transposed = features.strides[1] != features.itemsize
    for rows in _cover_with_blocks(features.shape[0]):
        for columns in _cover_with_blocks(features.shape[1]):
            part = features[rows, columns].T if is_transposed else features[rows, columns]
            if call_kernel(scale_blocks, part, is_transposed, parameters[:, columns], out[rows, columns]):
                return False
    return True


def _cover_with_blocks(length: int) -> list[slice]:
    """Return one slice, or two that overlap, whose lengths are multiples of `LANES` and that cover range(length)."""
    remainder = length % LANES
    return [slice(length - remainder), slice(length - LANES, length)] if remainder else [slice(length)]
