"""The sliding-window geometry of convolution and pooling, and the index tables through which kernels read windows."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.language import Scalars, Vector, Vectors, inline, splat

type Pair = tuple[int, int]
"""A (y, x) pair."""

PADDING_INDEX = -1
MAX_CACHED_TABLES = 256


class Window(NamedTuple):
    """A kernel size, stride and padding, each as a (y, x) pair. Padding adds zeros, and negative padding crops."""

    size: Pair
    stride: Pair
    padding_before: Pair = (0, 0)
    padding_after: Pair = (0, 0)

    @property
    def paddings(self) -> tuple[int, int, int, int]:
        """The padding at the top, left, bottom and right."""
        return *self.padding_before, *self.padding_after

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel depends on only the input pixel at the same position."""
        return self == POINTWISE

    def get_output_size(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the output (height, width) for a (channels, height, width) `input_shape`."""
        axes = zip(input_shape[1:], self.size, self.stride, self.padding_before, self.padding_after, strict=True)
        return tuple((before + length + after - size) // stride + 1 for length, size, stride, before, after in axes)


POINTWISE = Window((1, 1), (1, 1))


def compute_same_padding(input_shape: tuple[int, ...], size: Pair, stride: Pair) -> Window:
    """Return a window with ceil(length / `stride`) outputs per axis. An odd total padding adds a trailing pixel."""
    total_y, total_x = (
        max((ceil_div(length, axis_stride) - 1) * axis_stride + axis_size - length, 0)
        for length, axis_size, axis_stride in zip(input_shape[1:], size, stride, strict=True)
    )
    top, left = total_y // 2, total_x // 2
    return Window(size, stride, padding_before=(top, left), padding_after=(total_y - top, total_x - left))


@lru_cache(MAX_CACHED_TABLES)
def get_window_indices(window: Window, height: int, width: int, clamp: bool = False) -> Array:
    """Return the (taps, output pixels) table of the input pixel that each tap of each window reads.

    A tap in the padding has `PADDING_INDEX`, or with `clamp` the index of the nearest pixel.
    """
    output_size = window.get_output_size((1, height, width))
    y, x = (
        np.arange(size, dtype=np.int32)[:, None] + np.arange(count, dtype=np.int32) * stride - padding
        for size, count, stride, padding in zip(
            window.size, output_size, window.stride, window.padding_before, strict=True
        )
    )
    y = y[:, None, :, None]
    x = x[None, :, None, :]
    indices = y.clip(0, height - 1) * width + x.clip(0, width - 1)
    if not clamp:
        indices[(y < 0) | (y >= height) | (x < 0) | (x >= width)] = PADDING_INDEX
    return indices.reshape(window.size[0] * window.size[1], -1)


def invert_window_indices(indices: Array, pixel_count: int) -> Array:
    """Return the (taps, `pixel_count`) table of the window whose tap reads each input pixel, or `PADDING_INDEX`."""
    inverse = np.full((len(indices), pixel_count), PADDING_INDEX, np.int32)
    taps, windows = np.nonzero(indices != PADDING_INDEX)
    inverse[taps, indices[taps, windows]] = windows
    return inverse


def list_pointwise_indices(column_count: int) -> Array:
    """Return the table of `column_count` windows that each read the input at their own position."""
    return np.arange(column_count, dtype=np.int32)[None]


def pad_indices(indices: Array, multiple: int) -> Array:
    """Return `indices` with columns of `PADDING_INDEX` appended, up to a `multiple` of columns."""
    return np.pad(indices, ((0, 0), (0, -indices.shape[1] % multiple)), constant_values=PADDING_INDEX)


@inline
def load_tap(images: Vectors, channel: int, index: int) -> Vector:
    return images[channel, index] if index != PADDING_INDEX else splat(images, 0)


def gather_pixels(images: Scalars, indices: Scalars, out: Scalars) -> None:
    """Set out[channel, i] = images[channel, indices[i]], or 0 for `PADDING_INDEX`."""
    for channel in range(len(images)):
        for i in range(len(indices)):
            out[channel, i] = images[channel, indices[i]] if indices[i] != PADDING_INDEX else 0
