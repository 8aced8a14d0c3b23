"""Resolves the cells of a table's image column to local files."""

import math
import os
import re
import unicodedata
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from nntrain.dataset import Array, LazyArray
from nntrain.errors import DataError
from nntrain.io.cells import NUMERIC_MISSING_MARKERS, to_labels
from nntrain.io.image_decoding import ImageFormat
from nntrain.io.image_directories import ImageFile
from nntrain.io.images import decode_images
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import is_path
from nntrain.io.table import Table, quote_text

_FILE_URL_PATTERN = re.compile(r"file:(//(localhost)?)?(?=/)", re.IGNORECASE)
_URL_PATTERN = re.compile(r"[a-z][a-z0-9+.-]+://|data:image/", re.IGNORECASE)
_MAX_PROBED_FILES = 200


def get_base_directory(source: Any) -> Path:
    """Return the directory of the table `source`, or the working directory for a pipe and for in-memory data."""
    if not is_path(source) or str(source).startswith(("/dev/stdin", "/dev/fd/")):
        return Path()
    return Path(source).parent if os.path.isfile(source) or os.path.isdir(source) else Path()


class ImagePaths:
    """The column `name` of `table`, whose relative paths start from `directory`."""

    def __init__(self, table: Table, name: str, directory: Path, options: ReadOptions) -> None:
        self.table = table
        self.name = name
        self.directory = directory
        labels = to_labels(table.columns[name])
        markers = NUMERIC_MISSING_MARKERS.union(options.missing)
        self.cells = labels.rename_labels(["" if label in markers else label for label in labels.names])
        self.is_present = np.array(list(map(bool, self.cells.names)), bool)[self.cells.codes]

    def estimate_existing_fraction(self) -> float:
        """Return the fraction of a sample of the distinct paths that are files."""
        cells = list(filter(None, self.cells.names))
        sample = cells[:: len(cells) // _MAX_PROBED_FILES + 1]
        return sum(self._find_file(cell) is not None for cell in sample) / max(len(sample), 1)

    def resolve_files(self, row_mask: Array) -> list[ImageFile | None]:
        """Return the file of each row, or None for an empty cell and outside `row_mask`. No file is opened."""
        rows = np.flatnonzero(row_mask & self.is_present).tolist()
        cells = self.cells.tolist()
        path_by_cell = {cell: self._find_file(cell) for cell in {cells[row] for row in rows}}
        if unresolved_rows := [row for row in rows if path_by_cell[cells[row]] is None]:
            raise self._make_missing_file_error(unresolved_rows, cells[unresolved_rows[0]])
        files: list[ImageFile | None] = [None] * len(cells)
        for row in rows:
            path = path_by_cell[cells[row]]
            assert path
            files[row] = ImageFile(path, cells[row], None, partial(self.describe_cell, row))
        return files

    def describe_cell(self, row: int) -> str:
        return f"{self.table.origin}: {self.table.describe_row(row)}, column {quote_text(self.name)}"

    def _find_file(self, cell: str) -> Path | None:
        paths = self._list_interpretations(cell)
        return next((path for path in paths if os.path.isfile(path)), None)

    def _list_interpretations(self, cell: str) -> list[Path]:
        """Return the paths that `cell` may denote, most likely first. Cells are in NFC, but a file name may not be."""
        if prefix := _FILE_URL_PATTERN.match(cell):
            cell = unquote(cell[prefix.end() :])
        elif _URL_PATTERN.match(cell):
            return []
        portable = os.path.expanduser(cell.replace("\\", "/"))
        return [
            self.directory / text for text in dict.fromkeys([portable, unicodedata.normalize("NFD", portable), cell])
        ]

    def _make_missing_file_error(self, rows: list[int], cell: str) -> DataError:
        """Return the error for the `rows` without a file, the first of which contains `cell`."""
        location = self.describe_cell(rows[0])
        paths = self._list_interpretations(cell)
        if not paths:
            return DataError(
                f"{location}: {quote_text(cell)} is a URL, and images are read only from local files",
                hint="download the images and list their paths, or add the column to data.ignore",
            )
        cause = "is not a regular file" if os.path.exists(paths[0]) else "does not exist"
        if len(rows) > 1:
            cause += f", and {len(rows) - 1:,} more row(s) have no file"
        return DataError(
            f"{location}: the image {str(paths[0])!r} {cause}",
            hint=f"correct the path, which is absolute or relative to {self.directory.absolute()}, or remove the row",
        )


class UndecodedImages(LazyArray):
    """The flattened pixels of `files` in the format of `options`. Each file is decoded when its row is read."""

    def __init__(self, files: list[ImageFile | None], options: ReadOptions) -> None:
        self._files = files
        self._resize = options.resize
        if not (options.size and options.channels in (1, 3) and options.depth):
            raise DataError("the model was trained on arrays that image files cannot represent", hint="provide arrays")
        self._format = ImageFormat((options.size[0], options.size[1]), options.channels, options.depth)
        super().__init__((len(files), math.prod(self._format.shape)), self._format.dtype)

    def read_rows(self, rows: Array) -> Array:
        pixels = np.empty((len(rows), *self._format.shape), self.dtype)
        decode_images([self._files[row] for row in rows], self._format, self._resize, pixels)
        return pixels.reshape(len(rows), self.shape[1])
