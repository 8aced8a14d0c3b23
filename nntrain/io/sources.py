"""The entry point for reading a file, a directory, standard input or a Python object as tables.

The format of a file is detected from its magic number.
"""

import hashlib
import io
import os
import sys
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nntrain.dataset import Array, LazyArray
from nntrain.errors import DataError
from nntrain.io.binary_formats import translate_read_errors
from nntrain.io.cells import TextColumn
from nntrain.io.dataframe import from_arrays, from_python
from nntrain.io.idx import is_idx, read_idx
from nntrain.io.images import ImageBatch, is_image_source, read_images, stream_images
from nntrain.io.limits import check_text_memory, should_load_into_memory
from nntrain.io.parquet_parts import is_parquet_directory
from nntrain.io.read_options import ReadOptions
from nntrain.io.table import Table

FILE_COLUMN = "file"
_FORMAT_BY_MAGIC = {
    b"PAR1": "parquet",
    b"\x89HDF": "hdf5",
    b"\x93NUM": "numpy",
    b"PK\3\4": "zip",
    b"\xd0\xcf\x11\xe0": "workbook",
}
_MIN_BACKGROUND_HASH_BYTES = 1 << 20  # hashing fewer bytes is faster than starting a thread


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def read_tables(
    source: Any, options: ReadOptions, expected_names: Sequence[str], labeled: bool = True
) -> Iterator[Table]:
    """Yield the rows of `source` as at least one table, in chunks if its format can be streamed.

    `expected_names` are used for header detection. With `labeled`, images outside the class directories are skipped.
    """
    if not is_path(source):
        return iter([from_python(source)])
    return _read_path(source, options, expected_names, labeled, load_all=False)


def read_table(source: Any, options: ReadOptions, expected_names: Sequence[str]) -> Table:
    """Return all rows of `source`, or only the first chunk of a Parquet or HDF5 file that does not fit in memory."""
    if not is_path(source):
        return from_python(source)
    for table in _read_path(source, options, expected_names, labeled=True, load_all=True):
        if table.file_row_count:
            return table
    return replace(table, stored_columns={})  # frees the unconverted copy


def get_image_names(table: Table) -> Array | None:
    """Return the file name of each row of `table`, if its rows were read from image files."""
    return (
        np.array(table.columns[FILE_COLUMN], object)
        if table.array is not None and FILE_COLUMN in table.columns
        else None
    )


def hash_in_background(source: Any) -> Callable[[], str] | None:
    """Start hashing the file `source` on a thread, and return a function that waits for the SHA-256 hex digest.

    Return None if `source` is not a single regular file. IDX images have a second file, for the labels.
    """
    if not is_path(source) or not os.path.isfile(source) or is_idx(Path(source)):
        return None
    digest = hashlib.sha256()

    def hash_file() -> None:
        with suppress(OSError), open(source, "rb") as file:  # the reader reports an unreadable file
            hashlib.file_digest(file, lambda: digest)

    if os.path.getsize(source) < _MIN_BACKGROUND_HASH_BYTES:
        hash_file()
        return digest.hexdigest
    thread = threading.Thread(target=hash_file, daemon=True)
    thread.start()

    def wait_for_digest() -> str:
        thread.join()
        return digest.hexdigest()

    return wait_for_digest


def hash_arrays(arrays: Iterable[Any]) -> str:
    """Return the SHA-256 hex digest of `arrays`, for sources that are not one file: images and in-memory data."""
    digest = hashlib.sha256()
    for array in arrays:
        for chunk in array.iter_chunks() if isinstance(array, LazyArray) else [array]:
            digest.update(np.ravel(chunk, order="K").data)
    return digest.hexdigest()


def _is_stdin(path: Path) -> bool:
    return str(path) == "-"


@contextmanager
def _open_source(path: Path) -> Iterator[tuple[Any, str]]:
    """Yield a binary stream for `path` and the name of its format. A pipe is buffered unless it contains text."""
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) if _is_stdin(path) else path.open("rb") as stream:
            file_format = _FORMAT_BY_MAGIC.get(stream.peek(4)[:4], "text")
            if file_format == "parquet" and stream.peek(5)[4:5] >= b" " and path.suffix != ".parquet":
                file_format = "text"  # the name of the first column starts with PAR1
            if file_format == "text" or stream.seekable():
                yield stream, file_format
            else:
                yield io.BytesIO(stream.read()), file_format
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}", hint="check the path") from None


def _read_path(
    source: Any, options: ReadOptions, expected_names: Sequence[str], labeled: bool, load_all: bool
) -> Iterator[Table]:
    """Dispatch `source` to the reader for its format. `load_all` means that the caller keeps all rows in memory."""
    path = Path(source)
    origin = "standard input" if _is_stdin(path) else str(source)

    def should_load_all(byte_count: int) -> bool:
        # Training reads a streamed file several times, which is impossible for a pipe.
        return load_all and (
            should_load_into_memory(byte_count) or _is_stdin(path) or not (path.is_file() or path.is_dir())
        )

    if not _is_stdin(path) and is_parquet_directory(path):
        from nntrain.io.parquet_directory import read_parquet_directory

        yield from read_parquet_directory(path, origin, should_load_all, options.required_columns)
        return
    if not _is_stdin(path) and path.exists() and (is_image_source(path) or is_idx(path)):
        for batch in _iter_image_batches(path, options, labeled, load_all):
            yield _build_image_table(origin, batch)
        return
    with _open_source(path) as (file, file_format):
        if file_format == "zip":
            file_format = _detect_zip_format(file, origin)
        match file_format:
            case "text":
                from nntrain.io.csv_reader import read_delimited

                if load_all:
                    check_text_memory(os.fstat(file.fileno()).st_size, origin)
                yield from read_delimited(file, origin, options, expected_names, load_all)
            case "workbook":
                from nntrain.io.excel import read_workbook

                with translate_read_errors(origin, "a workbook"):
                    yield read_workbook(file, origin, options, expected_names)
            case "parquet":
                from nntrain.io.parquet import read_parquet

                yield from read_parquet(file, origin, should_load_all, options.required_columns)
            case "numpy":
                from nntrain.io.arrays import read_numpy

                yield read_numpy(file, origin)
            case "hdf5":
                from nntrain.io.arrays import read_hdf5

                yield from read_hdf5(file, origin, should_load_all)


def _detect_zip_format(file: Any, origin: str) -> str:
    with translate_read_errors(origin, "an .xlsx or .npz file"):
        names = zipfile.ZipFile(file).namelist()
    if any(name.endswith(".npy") for name in names):
        return "numpy"
    if any(name.startswith("xl/") or name == "content.xml" for name in names):
        return "workbook"
    raise DataError(
        f"{origin} is a zip archive, but not an .xlsx, .ods or .npz file",
        hint="extract it, and specify the extracted file or directory",
    )


def _iter_image_batches(path: Path, options: ReadOptions, labeled: bool, load_all: bool) -> Iterator[ImageBatch]:
    size = (options.size[0], options.size[1]) if options.size else None
    if is_idx(path):
        yield read_idx(path)
    elif size and options.channels and not load_all:
        yield from stream_images(path, size, options.channels, options.depth or 8, options.resize, labeled)
    else:
        yield read_images(path, size, options.channels, options.depth, options.resize, options.choose_large_size)


def _build_image_table(origin: str, batch: ImageBatch) -> Table:
    table = from_arrays(origin, batch.pixels, batch.labels)
    if (names := batch.names) is not None:
        table.columns[FILE_COLUMN] = TextColumn(names.tolist())
        table.locate_row = lambda row_index: f"image {names[row_index]}"
    return table
