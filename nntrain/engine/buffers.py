"""Aligned buffers for kernels, and the size arithmetic of their layouts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array

CACHE_LINE_BYTES = 64
ALIGNMENT = 16
"""Rows are padded to a multiple of this many elements. Every host's `LANES` divides it, so layouts are portable."""


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def get_partition(count: int, partition_count: int, index: int) -> slice:
    """Return slice `index` of the `partition_count` slices of `range(count)`, whose lengths differ by at most 1."""
    return slice(count * index // partition_count, count * (index + 1) // partition_count)


def split_evenly(count: int, max_length: int) -> list[slice]:
    """Partition `range(count)` into the fewest slices of at most `max_length`, with lengths differing by at most 1."""
    slice_count = ceil_div(count, max_length)
    return [get_partition(count, slice_count, index) for index in range(slice_count)]


def divide_evenly(count: int, max_length: int) -> int:
    """Return the smallest length that divides `count` into as few parts as `max_length` does."""
    return ceil_div(count, ceil_div(count, max_length))


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros of `shape` that occupy whole cache lines, which aligns vectors and prevents false sharing."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    allocation = np.zeros(round_up(byte_count, CACHE_LINE_BYTES) + CACHE_LINE_BYTES, np.uint8)
    offset = -allocation.ctypes.data % CACHE_LINE_BYTES
    return allocation[offset : offset + byte_count].view(dtype).reshape(shape)


def get_row_stride(length: int) -> int:
    """Return the padded stride, in elements, of a row of `length` elements.

    A stride that is a multiple of 8 cache lines would map a column to few cache sets, so the line count is made odd.
    """
    line_count = ceil_div(length, ALIGNMENT)
    if line_count % 8 == 0:
        line_count += 1
    return line_count * ALIGNMENT


class BufferPool:
    """Reuses the memory of buffers whose last use has been recorded, which keeps a tape's working set small.

    A tape runs in the order of recording, so a call that is recorded after a `release` may overwrite that buffer.
    """

    def __init__(self) -> None:
        self._free_blocks: list[Array] = []  # the most recently released, and so the most likely in cache, is last
        self._acquired_blocks: dict[int, Array] = {}  # by address

    def acquire(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an aligned array of `shape` with undefined contents."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        fitting = [index for index, block in enumerate(self._free_blocks) if len(block) >= byte_count]
        block = self._free_blocks.pop(fitting[-1]) if fitting else allocate_aligned_zeros((byte_count,), np.uint8)
        self._acquired_blocks[block.ctypes.data] = block
        return block[:byte_count].view(dtype).reshape(shape)

    def release(self, buffer: Array) -> None:
        """Make the memory of `buffer` available to `acquire`. A buffer from another allocator is ignored."""
        if self._acquired_blocks and (block := self._acquired_blocks.pop(buffer.ctypes.data, None)) is not None:
            self._free_blocks.append(block)

    @contextmanager
    def borrow(self, shape: tuple[int, ...], dtype: DTypeLike) -> Iterator[Array]:
        """Acquire a scratch buffer for the calls that are recorded in the `with` block."""
        buffer = self.acquire(shape, dtype)
        yield buffer
        self.release(buffer)

    @contextmanager
    def borrow_matrix(self, shape: tuple[int, ...], dtype: DTypeLike) -> Iterator[Array]:
        """Borrow a matrix of `shape`, with its rows padded to a multiple of `ALIGNMENT` and `get_row_stride` apart."""
        row_count, length = shape
        with self.borrow((row_count, get_row_stride(length)), dtype) as buffer:
            yield buffer[:, : round_up(length, ALIGNMENT)]
