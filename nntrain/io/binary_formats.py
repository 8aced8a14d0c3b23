"""Chunk size computation and exception translation for the readers of binary formats."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from nntrain.errors import DataError

CHUNK_BYTES = 16 << 20


def compute_chunk_row_count(row_count: int, byte_count: int) -> int:
    """Return the number of rows per chunk for a file whose `row_count` rows occupy `byte_count` bytes in memory."""
    return max(1, CHUNK_BYTES * row_count // byte_count)


@contextmanager
def translate_read_errors(origin: str, format_name: str) -> Iterator[None]:
    """Re-raise a reader library's exception as a `DataError` that names the file `origin` and `format_name`."""
    try:
        yield
    except (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{origin} cannot be read as {format_name} ({error})", hint="copy or export the file again"
        ) from None
