"""The gradients of a convolution that max pooling follows, which skip the outputs that the pooling discarded.

Only one output of each pooling window has a gradient, and a ReLU sets many of those to zero. That output differs
between examples, so the images are transposed: each example is one row of (y, x, channel) elements, in which a patch is
one contiguous run for each row of the kernel. patches[y, start, c] is vector c of run y of the patch at `start`, and
filters[f, y, c] has the same layout. Element k of d_pooled[f] belongs to the patch at starts[f, k], and is nonzero if
bit k of masks[f] is set.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.buffers import BufferPool, get_row_stride, round_up
from nntrain.engine.host import LANES, count_vector_registers
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Vectors,
    allocate_registers,
    cast_like,
    count_trailing_zeros,
    transpose,
)
from nntrain.engine.ops.elementwise import fill_zeros
from nntrain.engine.ops.sparse_matmul import MASK_BITS, compute_nonzero_masks
from nntrain.engine.ops.window import PADDING_INDEX, Window, gather_pixels
from nntrain.engine.tape import Tape

OPERAND_REGISTERS = 2
BLOCK_OVERHEAD_VECTORS = 2  # the cost of locating a patch, in multiply-adds


def transpose_images(images: Vectors, indices: Scalars, rows: Vectors) -> None:
    """Set rows[lane, i] to that lane of images[indices[i]], or to 0 for `PADDING_INDEX`."""
    for j in range(rows.shape[1]):
        square = allocate_registers(rows, LANES, 1)
        for lane in range(LANES):
            index = indices[j * LANES + lane]
            if index != PADDING_INDEX:
                square[lane, 0] = images[index]
        transpose(square)
        for lane in range(LANES):
            rows[lane, j] = square[lane, 0]


def restore_images(rows: Vectors, indices: Scalars, images: Vectors) -> None:
    """Invert `transpose_images`."""
    for j in range(rows.shape[1]):
        square = allocate_registers(rows, LANES, 1)
        for lane in range(LANES):
            square[lane, 0] = rows[lane, j]
        transpose(square)
        for lane in range(LANES):
            index = indices[j * LANES + lane]
            if index != PADDING_INDEX:
                images[index] = square[lane, 0]


def locate_patches(
    argmax: Vectors, pool_width: int, step_y: int, step_x: int, window_starts: Vectors, starts: Vectors
) -> None:
    """Compute starts = window_starts + y * step_y + x * step_x, where (y, x) = divmod(argmax, pool_width)."""
    for f in range(len(argmax)):
        for i in range(argmax.shape[1]):
            tap = cast_like(starts, argmax[f, i])
            y = cast_like(starts, (argmax[f, i] + 0.5) * (1 / pool_width))
            starts[f, i] = window_starts[i] + y * (step_y - pool_width * step_x) + tap * step_x


def accumulate_patches(
    d_pooled: Scalars,
    masks: Scalars,
    starts: Scalars,
    patches: Vectors,
    d_filters: Vectors,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute d_filters[f] += sum over k of d_pooled[f, k] * patches[:, starts[f, k]]."""
    for word in range(masks.shape[1]):
        for y in range(0, d_filters.shape[1], block_height):
            for j in range(0, d_filters.shape[2], block_width):
                for f in range(len(d_filters)):
                    mask = masks[f, word]
                    sums = allocate_registers(d_filters, block_height, block_width)
                    for r in range(block_height):
                        for c in range(block_width):
                            sums[r, c] = d_filters[f, y + r, j + c]
                    while mask:
                        k = word * MASK_BITS + count_trailing_zeros(mask)
                        mask &= mask - 1  # clears the lowest set bit
                        for r in range(block_height):
                            for c in range(block_width):
                                sums[r, c] += d_pooled[f, k] * patches[y + r, starts[f, k], j + c]
                    for r in range(block_height):
                        for c in range(block_width):
                            d_filters[f, y + r, j + c] = sums[r, c]


def scatter_filters(
    d_pooled: Scalars,
    masks: Scalars,
    starts: Scalars,
    d_patches: Vectors,
    filters: Vectors,
    block_height: Constexpr,
    block_width: Constexpr,
) -> None:
    """Compute d_patches[:, starts[f, k]] += d_pooled[f, k] * filters[f] for each f and k."""
    for word in range(masks.shape[1]):
        for y in range(0, filters.shape[1], block_height):
            for j in range(0, filters.shape[2], block_width):
                for f in range(len(filters)):
                    mask = masks[f, word]
                    weights = allocate_registers(filters, block_height, block_width)
                    for r in range(block_height):
                        for c in range(block_width):
                            weights[r, c] = filters[f, y + r, j + c]
                    while mask:
                        k = word * MASK_BITS + count_trailing_zeros(mask)
                        mask &= mask - 1
                        gradient = d_pooled[f, k]
                        start = starts[f, k]
                        for r in range(block_height):
                            for c in range(block_width):
                                d_patches[y + r, start, j + c] += gradient * weights[r, c]


def add_gathered(source: Scalars, indices: Scalars, accumulate: Scalars, out: Scalars) -> None:
    """Compute out[row, i] (+)= source[row, indices[i]]."""
    should_accumulate = accumulate[0]
    for row in range(len(out)):
        for i in range(len(indices)):
            out[row, i] = out[row, i] + source[row, indices[i]] if should_accumulate else source[row, indices[i]]


def _choose_block_shape(run_count: int, vector_count: int, itemsize: int) -> tuple[int, int]:
    """Return the (runs, vectors) of the register blocks that cover a patch at minimum cost."""
    max_size = count_vector_registers(itemsize) - OPERAND_REGISTERS

    def estimate_cost(shape: tuple[int, int]) -> int:
        height, width = shape
        return run_count // height * ceil_div(vector_count, width) * (height * width + BLOCK_OVERHEAD_VECTORS)

    shapes = product((1, run_count), range(1, max_size + 1))
    return min(((height, width) for height, width in shapes if height * width <= max_size), key=estimate_cost)


class RowLayout:
    """The transposed, padded images of a convolution by `window`, with `pixel_size` elements for each pixel."""

    def __init__(self, images: Array, window: Window, pixel_size: int) -> None:
        channel_count, height, width, _ = images.shape
        kernel_height, kernel_width = window.size
        top, left, bottom, right = window.paddings
        self.window = window
        self.pixel_size = pixel_size
        self.line_size = (left + width + right) * pixel_size
        vector_count = ceil_div(kernel_width * pixel_size, LANES)
        self.block_shape = _choose_block_shape(kernel_height, vector_count, images.itemsize)
        self.run_size = round_up(vector_count, self.block_shape[1]) * LANES

        pixels = np.arange(channel_count * height * width, dtype=np.int32).reshape(channel_count, height, width)
        paddings = ((top, bottom), (left, right), (0, pixel_size - channel_count))
        indices = np.pad(pixels.transpose(1, 2, 0), paddings, constant_values=PADDING_INDEX).ravel()
        # The vectors of the last run extend beyond the image.
        self.row_size = get_row_stride(len(indices) + self.run_size)
        self.image_indices = np.pad(indices, (0, self.row_size - len(indices)), constant_values=PADDING_INDEX)

        channel, y, x = np.indices((channel_count, kernel_height, kernel_width), np.int32).reshape(3, -1)
        self.weight_indices = y * self.run_size + x * pixel_size + channel  # in a row of filters

    def view_patches(self, rows: Array) -> Array:
        """Return the (runs, starts, run_size) view of the (LANES, row_size) `rows`."""
        run_count = self.window.size[0]
        start_count = rows.size - (run_count - 1) * self.line_size - self.run_size + 1
        strides = (self.line_size * rows.itemsize, rows.itemsize, rows.itemsize)
        return as_strided(rows, (run_count, start_count, self.run_size), strides)


class PooledGradientOp:
    """Records the gradients of a convolution by `window`, given the gradient `d_pooled` of its max pooling.

    `inputs` is (channels, height, width, LANES). `argmax` and `d_pooled` are (filters, height, width, LANES), where
    `argmax` has the tap of each maximum in the unpadded `pool_window`. Weights are as in `Conv2dOp`.
    """

    def __init__(self, inputs: Array, window: Window, argmax: Array, pool_window: Window, pool: BufferPool) -> None:
        self.inputs = inputs
        self.window = window
        self.argmax = argmax
        self.pool_window = pool_window
        self.pool = pool

    def record_weight_gradient(self, tape: Tape, d_pooled: Array, d_weight: Array, accumulate: Array) -> None:
        layout = RowLayout(self.inputs, self.window, len(self.inputs))
        with self._record_operands(tape, layout, d_pooled) as (operands, rows, d_filters):
            tape.record(transpose_images, self.inputs.ravel(), layout.image_indices, rows)
            tape.record(fill_zeros, d_filters.ravel())
            tape.record(accumulate_patches, *operands, layout.view_patches(rows), d_filters, *layout.block_shape)
            tape.record(add_gathered, d_filters.reshape(len(d_weight), -1), layout.weight_indices, accumulate, d_weight)

    def record_input_gradient(self, tape: Tape, weight: Array, d_pooled: Array, d_inputs: Array) -> None:
        # Unaligned stores are slow, so each pixel is padded to whole vectors.
        layout = RowLayout(self.inputs, self.window, round_up(len(self.inputs), LANES))
        with self._record_operands(tape, layout, d_pooled) as (operands, d_rows, filters):
            indices = np.full(filters[0].size, PADDING_INDEX, np.int32)
            indices[layout.weight_indices] = np.arange(len(layout.weight_indices))
            tape.record(gather_pixels, weight, indices, filters.reshape(len(weight), -1))
            tape.record(fill_zeros, d_rows.ravel())
            tape.record(scatter_filters, *operands, layout.view_patches(d_rows), filters, *layout.block_shape)
            tape.record(restore_images, d_rows, layout.image_indices, d_inputs.ravel())

    @contextmanager
    def _record_operands(
        self, tape: Tape, layout: RowLayout, d_pooled: Array
    ) -> Iterator[tuple[tuple[Array, Array, Array], Array, Array]]:
        """Record and yield (d_pooled, masks, starts), with scratch buffers for the rows and filters."""
        filter_count, height, width, _ = self.argmax.shape
        step_y, step_x = np.multiply(self.window.stride, (layout.line_size, layout.pixel_size))
        pool_stride_y, pool_stride_x = self.pool_window.stride
        y, x, lane = np.indices((height, width, LANES)).reshape(3, -1)
        window_starts = (lane * layout.row_size + y * pool_stride_y * step_y + x * pool_stride_x * step_x).astype(
            np.uint32
        )
        with (
            self.pool.borrow(d_pooled.shape, np.uint32) as starts,
            self.pool.borrow((filter_count, ceil_div(d_pooled.shape[1], MASK_BITS)), np.int64) as masks,
            self.pool.borrow((LANES, layout.row_size), d_pooled.dtype) as rows,
            self.pool.borrow((filter_count, self.window.size[0], layout.run_size), d_pooled.dtype) as filters,
        ):
            argmax = self.argmax.reshape(d_pooled.shape)
            tape.record(locate_patches, argmax, self.pool_window.size[1], step_y, step_x, window_starts, starts)
            tape.record(compute_nonzero_masks, d_pooled, masks)
            yield (d_pooled, masks, starts), rows, filters
