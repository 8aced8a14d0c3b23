"""Pillow's bilinear resampling of 8-bit images as a SIMD kernel. The pixels are identical, in less time."""

import threading
from functools import lru_cache

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import allocate_aligned_zeros, get_row_stride, round_up
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vectors, allocate_registers, cast_like, load_masked, splat, transpose
from nntrain.engine.tape import call_kernel

type Box = tuple[float, float, float, float]  # left, top, right, bottom

PRECISION_BITS = 22  # of the fixed-point weights


def resample_transposed(
    source: Scalars, channel_count: int, starts: Scalars, weights: Scalars, columns: Vectors, out: Vectors
) -> None:
    """Compute out[(x, c), y] = round(sum_k weights[x, k] * source[y, (starts[x] + k, c)]) for the channels c.

    `columns` is a int32 scratch buffer for one transposed block of `LANES` rows, and `out` is float32.
    """
    for n in range(out.shape[1]):
        for start in range(0, source.shape[1], LANES):
            block = allocate_registers(columns, LANES, 1)
            for lane in range(LANES):
                pixels = load_masked(source, min(n * LANES + lane, len(source) - 1), start)
                block[lane, 0] = cast_like(columns, cast_like(out, pixels))
            transpose(block)
            for lane in range(LANES):
                columns[start + lane] = block[lane, 0]
        for x in range(len(starts)):
            for channel in range(channel_count):
                total = splat(columns, 1 << (PRECISION_BITS - 1))
                for k in range(weights.shape[1]):
                    total += columns[(starts[x] + k) * channel_count + channel] * weights[x, k]
                out[x * channel_count + channel, n] = cast_like(out, total >> PRECISION_BITS)


def resample_vertically(source: Scalars, starts: Scalars, weights: Scalars, like: Vectors, out: Vectors) -> None:
    """Compute out[y] = round(sum_k weights[y, k] * source[starts[y] + k]), in the int32 dtype of `like`."""
    for y in range(len(starts)):
        for n in range(out.shape[1]):
            total = splat(like, 1 << (PRECISION_BITS - 1))
            for k in range(min(weights.shape[1], len(source) - starts[y])):
                total += cast_like(like, cast_like(out, load_masked(source, starts[y] + k, n * LANES))) * weights[y, k]
            out[y, n] = cast_like(out, total >> PRECISION_BITS)


class Resampler(threading.local):
    """Holds the buffers of one thread. Page faults in new buffers would cost more than the resampling."""

    def __init__(self) -> None:
        self._buffers = [np.empty(0, np.float32)] * 2  # the passes alternate between them
        self._columns = np.empty(0, np.int32)

    def resample_box(self, pixels: Array, size: tuple[int, int], box: Box) -> Array:
        """Return the `box` of the (height, width, channels) uint8 `pixels`, resampled to `size` as (height, width)."""
        height, width = size
        left, top, right, bottom = box
        source_height, source_width, channel_count = pixels.shape
        rows = pixels.reshape(source_height, -1)
        # Each pass rounds, so their order must be that of Pillow.
        if source_height - height > max(0, 2 * (source_width - width)):
            rows = self._resample_columns(rows, top, bottom, height)
            rows = self._transpose(self._resample_rows(rows, channel_count, left, right, width))
        else:
            transposed = self._resample_rows(rows, channel_count, left, right, width)
            rows = self._resample_rows(transposed, 1, top, bottom, height)
        return rows.astype(np.uint8).reshape(height, width, channel_count)

    def _transpose(self, rows: Array) -> Array:
        """Return the transpose of `rows`, which resampling to the same length copies faster than NumPy."""
        return self._resample_rows(rows, 1, 0, rows.shape[1], rows.shape[1])

    def _resample_rows(self, rows: Array, channel_count: int, start: float, stop: float, length: int) -> Array:
        """Resample the pixels from `start` to `stop` of each of `rows` to `length` pixels, and return the transpose."""
        starts, weights = _compute_weights(rows.shape[1] // channel_count, start, stop, length)
        self._columns = _reserve(self._columns, LANES * (rows.shape[1] + LANES + weights.shape[1] * channel_count))
        out = self._acquire_buffer(length * channel_count, len(rows))
        call_kernel(resample_transposed, rows, channel_count, starts, weights, self._columns, out)
        return out[:, : len(rows)]

    def _resample_columns(self, rows: Array, start: float, stop: float, length: int) -> Array:
        """Resample the `rows` from `start` to `stop` to `length` rows."""
        out = self._acquire_buffer(length, rows.shape[1])
        call_kernel(resample_vertically, rows, *_compute_weights(len(rows), start, stop, length), self._columns, out)
        return out[:, : rows.shape[1]]

    def _acquire_buffer(self, row_count: int, length: int) -> Array:
        """Return `row_count` rows of `length` elements, padded to whole vectors, that the last pass did not write."""
        size = row_count * get_row_stride(length)
        self._buffers = [_reserve(self._buffers[1], size), self._buffers[0]]
        return self._buffers[0][:size].reshape(row_count, -1)[:, : round_up(length, LANES)]


def _reserve(buffer: Array, size: int) -> Array:
    """Return `buffer`, or a new one if it has fewer than `size` elements."""
    return buffer if len(buffer) >= size else allocate_aligned_zeros((size,), buffer.dtype)


@lru_cache(maxsize=1024)
def _compute_weights(source_length: int, start: float, stop: float, length: int) -> tuple[Array, Array]:
    """Return the first source index and the weights of a triangle filter for each of `length` output pixels.

    The operations round as in Pillow, whose box has single precision.
    """
    scale = float(np.float32(stop) - np.float32(start)) / length
    radius = max(scale, 1.0)
    centers = float(np.float32(start)) + (np.arange(length)[:, None] + 0.5) * scale
    starts = np.maximum((centers - radius + 0.5).astype(int), 0)
    stops = np.minimum((centers + radius + 0.5).astype(int), source_length)
    indices = starts + np.arange((stops - starts).max())
    weights = np.maximum(1 - np.abs((indices - centers + 0.5) * (1 / radius)), 0) * (indices < stops)
    weights /= weights.cumsum(1)[:, -1:]
    return starts.ravel(), (0.5 + weights * (1 << PRECISION_BITS)).astype(np.int32)
