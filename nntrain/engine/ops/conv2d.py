"""The interface of a 2-D cross-correlation, and its algorithm for few filters, with an implicit im2col matrix."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.ops.elementwise import clamp_values, copy_array, fill_zeros
from nntrain.engine.ops.matmul import ACCUMULATE, Matrix, record_matmul, record_matmul_transposed
from nntrain.engine.ops.window import Pair, Window
from nntrain.engine.tape import Tape


class Conv2dGradientOp(Protocol):
    """Records the gradients of a convolution of one buffer of input images.

    Outputs and gradients of images are (channels, pixels * examples) arrays. `weight` and `d_weight` are
    (filters, channels per group * taps) arrays whose rows are zero-padded to a multiple of `ALIGNMENT`.
    """

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        """Record d_weight (+)= d_outputs @ im2col(inputs)^T."""

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        """Record d_inputs = col2im(weight^T @ d_outputs), which sums the gradients of overlapping patches."""


class Conv2dOp(Conv2dGradientOp, Protocol):
    """Records a convolution and its gradients."""

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        """Record outputs = max(weight @ im2col(inputs) + bias, lower_bound)."""


class GroupedConv2dOp(NamedTuple):
    """A `Conv2dOp` that applies each of `groups` to an equal part of the channels and the filters."""

    groups: Sequence[Conv2dOp]

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        for group, (group_weight, group_bias, group_outputs) in self._split_arrays(weight, bias, outputs):
            group.record_forward(tape, group_weight, group_bias, group_outputs, lower_bound)

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        for group, (group_d_outputs, group_d_weight) in self._split_arrays(d_outputs, d_weight):
            group.record_weight_gradient(tape, group_d_outputs, group_d_weight, accumulate)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        for group, arrays in self._split_arrays(weight, d_outputs, d_inputs):
            group.record_input_gradient(tape, *arrays)

    def _split_arrays(self, *arrays: Array) -> Iterator[tuple[Conv2dOp, Any]]:
        parts = (np.split(array, len(self.groups)) for array in arrays)
        return zip(self.groups, zip(*parts, strict=True), strict=True)


def get_patch_matrix(images: Array, kernel_size: Pair, stride: Pair) -> Matrix:
    """Return the im2col view of the (channels, height, width, examples) `images`.

    The matrix has one row per (channel, kernel y, kernel x), and one column per (output y, output x, example vector).
    """
    channel_count, height, width, example_count = images.shape
    kernel_height, kernel_width = kernel_size
    stride_y, stride_x = stride
    offsets = np.arange(images.size // LANES).reshape(channel_count, height, width, example_count // LANES)
    row_offsets = offsets[:, :kernel_height, :kernel_width, 0]
    column_offsets = offsets[0, : height - kernel_height + 1 : stride_y, : width - kernel_width + 1 : stride_x]
    return Matrix(images.ravel(), row_offsets.flatten(), column_offsets.flatten())


class ImplicitConv2dOp:
    """A `Conv2dOp` that reads the (channels, height, width, examples) `inputs` through `get_patch_matrix`.

    The constructor records the padding of `inputs` on `tape`.
    """

    def __init__(self, tape: Tape, inputs: Array, window: Window) -> None:
        self.input_shape = inputs.shape
        self.window = window
        padded = inputs
        if any(window.paddings):
            padded = self._allocate_padded(inputs)
            tape.record(copy_array, *self._get_overlap_views(inputs, padded))
        self.patches = get_patch_matrix(padded, window.size, window.stride)
        self.row_count = self.patches.shape[0]

    def record_forward(self, tape: Tape, weight: Array, bias: Array, outputs: Array, lower_bound: float) -> None:
        record_matmul(tape, weight[:, : self.row_count], self.patches, outputs, bias)
        if lower_bound > -math.inf:
            tape.record(clamp_values, outputs.ravel(), lower_bound, outputs.ravel())

    def record_weight_gradient(self, tape: Tape, d_outputs: Array, d_weight: Array, accumulate: Array) -> None:
        record_matmul_transposed(tape, d_outputs, self.patches, d_weight[:, : self.row_count], accumulate)

    def record_input_gradient(self, tape: Tape, weight: Array, d_outputs: Array, d_inputs: Array) -> None:
        paddings = self.window.paddings
        d_inputs = d_inputs.reshape(self.input_shape)
        d_padded = self._allocate_padded(d_inputs) if any(paddings) else d_inputs
        d_patches = get_patch_matrix(d_padded, self.window.size, self.window.stride)
        tape.record(fill_zeros, d_padded.ravel())
        record_matmul(tape, weight[:, : self.row_count].T, d_outputs, d_patches, accumulate=ACCUMULATE)
        if any(paddings):
            if min(paddings) < 0:  # cropped pixels have zero gradient
                tape.record(fill_zeros, d_inputs.ravel())
            d_inputs_view, d_padded_view = self._get_overlap_views(d_inputs, d_padded)
            tape.record(copy_array, d_padded_view, d_inputs_view)

    def _allocate_padded(self, images: Array) -> Array:
        channel_count, height, width, example_count = images.shape
        top, left, bottom, right = self.window.paddings
        return allocate_aligned_zeros(
            (channel_count, top + height + bottom, left + width + right, example_count), images.dtype
        )

    def _get_overlap_views(self, images: Array, padded: Array) -> tuple[Array, Array]:
        """Return views of the pixels that `images` and `padded` have in common."""
        crop_margins = [max(-padding, 0) for padding in self.window.paddings]
        zero_margins = [max(padding, 0) for padding in self.window.paddings]
        return _get_interior_view(images, *crop_margins), _get_interior_view(padded, *zero_margins)


def _get_interior_view(images: Array, top: int, left: int, bottom: int, right: int) -> Array:
    """Return `images` cropped by `top`, `left`, `bottom` and `right`, as (channels, height, width * examples)."""
    _, height, width, _ = images.shape
    interior = images[:, top : height - bottom, left : width - right]
    return interior.reshape(*interior.shape[:2], -1, copy=False)
