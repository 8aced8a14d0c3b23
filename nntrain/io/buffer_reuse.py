"""Buffers for encoding a large array in place, so that the raw and the encoded array are never in memory together."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array


def allocate_releasable(byte_count: int) -> mmap.mmap:
    """Allocate `byte_count` bytes of anonymous memory whose trailing pages `release_tail` can free."""
    buffer = mmap.mmap(-1, max(byte_count, 1), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def _get_base_buffer(array: Array) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base


def reuse_buffer(raw: Array, shape: tuple[int, int], dtype: np.dtype) -> Array:
    """Return an array of `shape` and `dtype` that shares the memory of `raw` if that is safe, or else a new array.

    Sharing requires output rows of no more bytes than those of `raw`, so that in-order writes overwrite no unread row.
    """
    is_row_short_enough = 0 < shape[1] * dtype.itemsize <= raw.shape[1] * raw.itemsize
    if is_row_short_enough and raw.flags.c_contiguous and raw.flags.writeable:
        return np.ndarray(shape, dtype, raw)
    return np.empty(shape, dtype)


def release_tail(array: Array) -> None:
    """Free the pages after the end of `array`, if `array` is the start of a buffer from `allocate_releasable`."""
    buffer = _get_base_buffer(array)
    end = ceil_div(array.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    if isinstance(buffer, mmap.mmap) and end < len(buffer):
        buffer.madvise(mmap.MADV_DONTNEED, end)
