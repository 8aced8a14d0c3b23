"""Conversions between NumPy and Arrow through raw buffers, because pyarrow's conversion functions import pandas."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from nntrain.dataset import Array

type ArrowArray = Any  # a pyarrow Array or ChunkedArray


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """A column with the Arrow type and the nulls of its source, so that `--keep` copies it without loss."""

    values: ArrowArray

    def __getitem__(self, row_indices: Array) -> StoredColumn:
        return StoredColumn(self.values.take(from_numpy(row_indices)))

    def tolist(self) -> list[Any]:
        return self.values.to_pylist()


def get_nonempty_chunks(column: ArrowArray) -> list[ArrowArray]:
    return [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]


def to_numpy(column: ArrowArray, dtype: Any) -> Array:
    """Convert `column`, which has no nulls and an Arrow type that matches `dtype`. The result may share its memory."""
    if dtype is bool:
        return to_numpy(column.cast(pa.uint8()), np.uint8).view(bool)
    item_size = np.dtype(dtype).itemsize
    arrays = [
        np.frombuffer(chunk.buffers()[1], dtype, count=len(chunk), offset=chunk.offset * item_size)
        for chunk in get_nonempty_chunks(column)
    ]
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, dtype), *arrays])


def from_numpy(values: Array) -> ArrowArray:
    if values.dtype == bool:
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def from_strings(strings: Sequence[str]) -> ArrowArray:
    encoded = [string.encode(errors="replace") for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def make_string_scalar(string: str) -> Any:
    return from_strings([string])[0]


def iter_string_bytes(column: ArrowArray) -> Iterator[Array]:
    """Yield the concatenated UTF-8 bytes of each chunk of the string `column`, as a non-empty uint8 array."""
    for chunk in get_nonempty_chunks(column):
        _, offset_buffer, data_buffer = chunk.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, count=len(chunk) + 1, offset=chunk.offset * 4)
        if offsets[-1] > offsets[0]:
            yield np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]]


def compute_blank_mask(column: ArrowArray) -> Array:
    """Return a mask of the cells of the string `column` that contain only whitespace."""
    import pyarrow.compute as pc

    return to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column)), np.int32) == 0
