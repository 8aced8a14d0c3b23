"""Inference on a table of image paths, with a model that was trained on such a table or on image files."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nntrain.dataset import Array, ArrayDataset, copy_rows
from nntrain.errors import DataError
from nntrain.io.cells import to_labels
from nntrain.io.image_directories import has_image_paths
from nntrain.io.image_paths import ImagePaths, UndecodedImages, get_base_directory
from nntrain.io.read_options import ReadOptions
from nntrain.io.table import Table, format_names, quote_text
from nntrain.preprocessing.column_matching import match_columns
from nntrain.preprocessing.schema import Schema

logger = logging.getLogger("nntrain")


class ImageTableReader:
    """Adds the images to the encoded columns of each chunk of the table `source`."""

    def __init__(self, schema: Schema, source: Any, options: ReadOptions, with_targets: bool) -> None:
        self.schema = schema
        self.options = options
        self.with_targets = with_targets
        self._directory = get_base_directory(source)
        self._name = schema.image_column or ""  # of the image column in `source`
        self._empty_count = 0
        self._row_count = 0

    def match_columns(self, table: Table) -> Table:
        """Return `table` with the names of the model's columns. Without other inputs, any names are accepted."""
        schema = self.schema
        if schema.columns:
            return match_columns(schema, table, self.options, self.with_targets)
        self._name = self._find_image_column(table)
        table.check_unique_names([self._name])
        columns = dict(table.columns)
        for name in schema.target_names if self.with_targets else ():
            columns[name] = table.columns[table.find_column(name) or self._find_target_column(table, name)]
        return replace(table, columns=columns)

    def _find_image_column(self, table: Table) -> str:
        if self.schema.image_column and (name := table.find_column(self.schema.image_column)):
            return name
        names = [self._name] if self._name in table.columns else []  # as in the previous chunk
        names = names or [name for name, cells in table.columns.items() if has_image_paths(cells)]
        if len(names) == 1:
            return names[0]
        if self.schema.image_column:
            raise DataError(table.describe_missing_columns([self.schema.image_column]))
        found = f"the image columns {format_names(names)}" if names else "no column of image paths"
        raise DataError(
            f"{table.origin} is a table, but the model expects images of shape {self.schema.shape}, and it has {found}",
            hint="pass image files, or a table with one column of their paths",
        )

    def _find_target_column(self, table: Table, name: str) -> str:
        """Return the only column of `table` that can be the target `name` of a directory or a headerless table."""
        schema = self.schema
        names = [other for other in table.columns if other != self._name]
        if len(names) > 1:
            classes = {*schema.targets[0].categories, *schema.relabel}
            names = [other for other in names if classes.intersection(to_labels(table.columns[other]).names)]
        is_unnamed = not schema.image_column or not table.has_header or schema.has_generated_names
        if is_unnamed and len(names) == len(schema.targets) == 1:
            return names[0]
        raise DataError(table.describe_missing_columns([name]))

    def iter_decoded_chunks(self, table: Table, dataset: ArrayDataset) -> Iterator[tuple[ArrayDataset, Array, Array]]:
        """Yield `dataset`, the encoded columns of `table`, with its images, in at least one chunk.

        Each chunk comes with the index in `table` of each selected row, and the image cell of each row of its arrays.
        """
        paths = ImagePaths(table, self._name, self._directory, self.options)
        rows = dataset.row_indices
        empty_rows = rows[~paths.is_present[rows]]
        self._empty_count += len(empty_rows)
        if self.schema.columns:
            dataset = replace(dataset, column_features=dataset.numeric)
        elif self.with_targets:
            rows = rows[paths.is_present[rows]]
        elif len(empty_rows):
            raise DataError(
                f"{paths.describe_cell(empty_rows[0])}: the cell is empty, and the image is the model's only input",
                hint="add a path, or remove the row",
            )
        self._row_count += len(rows)
        is_selected = np.isin(np.arange(len(table)), rows)
        pixels: Any = UndecodedImages(paths.resolve_files(is_selected), self.options)
        names = np.array(paths.cells.tolist(), object)
        for start in range(0, max(len(table), 1), pixels.chunk_row_count):
            chunk_rows = np.arange(start, min(start + pixels.chunk_row_count, len(table)))
            chunk = copy_rows(replace(dataset, numeric=pixels, row_indices=chunk_rows))
            selection = np.flatnonzero(is_selected[chunk_rows])
            yield chunk.take(selection), chunk_rows[selection], names[chunk_rows]

    def check_empty_cells(self, origin: str) -> None:
        """Log a warning about the empty image cells of `origin`, or raise a `DataError` if they leave no row."""
        if not self._empty_count:
            return
        name = quote_text(self._name)
        if not self._row_count:
            raise DataError(f"{origin} has no labeled row with an image in {name}, so no metric can be computed")
        treatment = "read as gray images" if self.schema.columns else "skipped"
        logger.warning(
            "%s: %s row(s) have no image in %s, and are %s", origin, f"{self._empty_count:,}", name, treatment
        )
