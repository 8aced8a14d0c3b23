"""Discovery of the part files of a Parquet directory, without importing pyarrow."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from nntrain.io.image_directories import has_image_suffix, walk_files

_SAMPLED_FILE_COUNT = 100
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def is_parquet_directory(path: Path) -> bool:
    """Return whether `path` is a directory whose first files include more Parquet files than images."""
    if not path.is_dir():
        return False
    files = list(islice(_iter_data_files(path), _SAMPLED_FILE_COUNT))
    return sum(map(_is_parquet_file, files)) > sum(map(has_image_suffix, files))


def list_parquet_parts(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the Parquet files under `directory` in the order in which pyarrow reads them, and the other files."""
    parts: list[Path] = []
    other_files: list[Path] = []
    for file in sorted(_iter_data_files(directory), key=str):
        (parts if _is_parquet_file(file) else other_files).append(file)
    return parts, other_files


def _iter_data_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, except the metadata of its writer, such as `_SUCCESS` and `_temporary`."""
    depth = len(directory.parts)
    for file in walk_files(directory):
        if not any(name.startswith("_") and "=" not in name for name in file.parts[depth:]):
            yield file


def _is_parquet_file(file: Path) -> bool:
    """Return whether `file` has a Parquet suffix, or no suffix and the magic number, as Hive's part files do."""
    if file.suffix:
        return file.suffix.lower() in _PARQUET_SUFFIXES
    try:
        with file.open("rb") as stream:
            return stream.read(4) == b"PAR1"
    except OSError:
        return False
