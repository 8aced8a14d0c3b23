"""The disk cache of decoded images."""

import os
import shutil
import tempfile
import weakref
from typing import Any

import numpy as np

from nntrain.dataset import Array, LazyArray
from nntrain.errors import WriteError


class DiskArray(LazyArray):
    """An array in an anonymous temporary file, which the OS deletes even after a crash. Threads can share it.

    Rows are copied with `preadv`, because the pages of a memory map would count as resident memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        try:
            self._file = _AnonymousFile()
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        except OSError as error:
            raise _make_write_error(error.strerror) from None
        if self.nbytes > free_bytes:
            raise _make_write_error(f"they require {self.nbytes / 1e9:,.1f} GB, but {free_bytes / 1e9:,.1f} GB is free")

    def __setitem__(self, first_row: int, rows: Array) -> None:
        """Write `rows`, which are one row or consecutive rows, from the index `first_row`."""
        remaining = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8)
        offset = first_row * self.row_bytes
        try:
            while len(remaining):
                written_count = os.pwrite(self._file.descriptor, remaining.data, offset)
                remaining = remaining[written_count:]
                offset += written_count
        except OSError as error:
            raise _make_write_error(error.strerror) from None

    def append_rows(self, rows: Array) -> None:
        self[len(self)] = rows
        self.shape = (len(self) + len(rows), *self.shape[1:])

    def read_rows(self, rows: Array) -> Array:
        """Return a copy of `rows`, with one system call for each run of consecutive indices."""
        array = np.empty((len(rows), *self.shape[1:]), self.dtype)
        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        for start, run in zip(run_starts, np.split(array, run_starts)[1:], strict=True):
            os.preadv(self._file.descriptor, [run.data], int(rows[start]) * self.row_bytes)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the rows as a NumPy array, because another process cannot open the file."""
        return np.asarray, (np.asarray(self),)


class _AnonymousFile:
    """A temporary file that is closed when the last array that shares it is collected."""

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.descriptor = file.fileno()
        weakref.finalize(self, file.close)


def _make_write_error(cause: str | None) -> WriteError:
    return WriteError(
        f"cannot cache the decoded images in the temporary directory {tempfile.gettempdir()}: {cause}",
        hint="set TMPDIR to a directory with enough free disk space, or reduce data.size",
    )
