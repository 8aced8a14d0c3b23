"""A convolution of few channels with max pooling in registers, so that the convolution's outputs are never stored."""

import math

from nntrain.dataset import Array
from nntrain.engine.host import count_vector_registers
from nntrain.engine.language import Constexpr, Scalars, Vectors, allocate_registers, splat, where
from nntrain.engine.ops.conv2d import ImplicitConv2dOp
from nntrain.engine.ops.window import Window, get_window_indices
from nntrain.engine.ops.winograd_conv2d import is_winograd_faster
from nntrain.engine.tape import Tape

POOL_TAPS = 4
MAX_CHANNELS = 16  # the patches of more channels evict each other from the L1 cache, unless they are packed


def is_fused_pooling_faster(
    window: Window, input_shape: tuple[int, ...], filter_count: int, pool_window: Window
) -> bool:
    """Return whether `record_pooled_convolution` supports `pool_window`, and is faster than two passes."""
    is_supported = math.prod(pool_window.size) == POOL_TAPS and input_shape[0] <= MAX_CHANNELS
    return is_supported and not is_winograd_faster(window, input_shape, filter_count)


def convolve_and_pool(
    weight: Scalars,
    bias: Scalars,
    patches: Vectors,
    row_offsets: Scalars,
    tap_offsets: Scalars,
    outputs: Vectors,
    argmax: Vectors,
    is_argmax_fixed: Constexpr,
    block_height: Constexpr,
) -> None:
    """Set outputs[:, i] to the first maximum over taps of weight @ patches[tap_offsets[tap, i], row_offsets] + bias."""
    last_filter = len(weight) - 1
    for first_filter in range(0, len(weight), block_height):
        for i in range(outputs.shape[1]):
            sums = allocate_registers(outputs, block_height, POOL_TAPS)
            for k in range(len(row_offsets)):
                for tap in range(POOL_TAPS):
                    for r in range(block_height):
                        f = min(first_filter + r, last_filter)
                        sums[r, tap] += weight[f, k] * patches[tap_offsets[tap, i], row_offsets[k]]
            for r in range(block_height):
                f = min(first_filter + r, last_filter)
                value = sums[r, 0]
                max_tap = splat(outputs, 0)
                for tap in range(1, POOL_TAPS):
                    is_discarded = argmax[f, i] != tap if is_argmax_fixed else sums[r, tap] <= value
                    value = where(is_discarded, value, sums[r, tap])
                    max_tap = where(is_discarded, max_tap, tap)
                outputs[f, i] = value + bias[f]
                argmax[f, i] = max_tap


def record_pooled_convolution(
    tape: Tape,
    inputs: Array,
    window: Window,
    pool_window: Window,
    weight: Array,
    bias: Array,
    outputs: Array,
    argmax: Array,
    is_argmax_fixed: bool,
) -> None:
    """Record the convolution of the (channels, height, width, LANES) `inputs` by `window`, and its max pooling.

    `argmax` receives the tap of `pool_window` that each output is, or with `is_argmax_fixed`, selects that tap.
    """
    patches = ImplicitConv2dOp(tape, inputs, window).patches
    tap_offsets = patches.column_offsets[get_window_indices(pool_window, *window.get_output_size(inputs.shape[:3]))]
    # Each filter of a block has a register for each tap and one for its weight. The block has one for the inputs.
    block_height = max((count_vector_registers(inputs.itemsize) - 1) // (POOL_TAPS + 1), 1)
    operands = (weight, bias, patches.get_offset_view(transposed=True), patches.row_offsets, tap_offsets)
    tape.record(convolve_and_pool, *operands, outputs, argmax, is_argmax_fixed, block_height)
