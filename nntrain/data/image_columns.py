"""The image column of a training table: its detection, and the loading of its files."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nntrain.data.raw_dataset import RawDataset
from nntrain.dataset import Array
from nntrain.errors import ConfigError, DataError
from nntrain.io.image_directories import ImageFile
from nntrain.io.image_paths import ImagePaths, get_base_directory
from nntrain.io.images import load_images
from nntrain.io.read_options import IMAGE_KIND, ColumnRoles, ReadOptions
from nntrain.io.table import Table, format_names, quote_text
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.base import ParsedColumn, format_summary_detail
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.schema import RawInputs
from nntrain.rng import make_rng

logger = logging.getLogger("nntrain")

MIN_EXISTING_FRACTION = 0.5  # with fewer of its files, a column is not inferred to be an image column
MAX_LINKED_FRACTION = 0.25  # a file in more of the rows is a placeholder, whose rows are split independently
MISSING_FILES = "image files that do not exist"


class ImageColumns:
    """The columns `names` of `table`, which `roles` declares as images or whose cells have image suffixes.

    `paths` is the one that is an input, if any.
    """

    def __init__(self, source: Any, table: Table, options: ReadOptions, roles: ColumnRoles, names: list[str]) -> None:
        self._options = options
        self._unresolved: dict[str, ImagePaths] = {}
        resolved = []
        for name in names:
            paths = ImagePaths(table, name, get_base_directory(source), options)
            if name in roles.columns or paths.estimate_existing_fraction() >= MIN_EXISTING_FRACTION:
                resolved.append(paths)
            else:
                self._unresolved[name] = paths
        self.paths = resolved[0] if resolved else None
        if resolved:
            _check_supported(table, roles, [paths.name for paths in resolved])

    def apply_to_roles(self, roles: ColumnRoles) -> ColumnRoles:
        return replace(roles, columns={**roles.columns, self.paths.name: IMAGE_KIND}) if self.paths else roles

    def exclude_file_names(self, candidates: list[ParsedColumn], row_mask: Array) -> list[ParsedColumn]:
        """Return `candidates` without the names of files that do not exist, which often contain the class.

        Names that repeat are still categories. Raise a `DataError` for the missing files if no other input remains.
        """
        updated = []
        excluded_paths = None
        for parsed in candidates:
            paths = self._unresolved.get(parsed.column.name)
            if paths and (not parsed.column.is_categorical or 2 * len(paths.cells.names) > len(paths.cells)):
                excluded_paths = excluded_paths or paths
                parsed = replace(parsed, exclusion_reason=MISSING_FILES)
            updated.append(parsed)
        if excluded_paths and not self.paths and all(parsed.exclusion_reason for parsed in updated):
            excluded_paths.resolve_files(row_mask)
        return updated

    def get_split_candidates(self, candidates: list[ParsedColumn]) -> list[ParsedColumn]:
        """Return `candidates` and a random number per file, which represents the image when the split is detected."""
        if not self.paths:
            return candidates
        cells = self.paths.cells
        values = make_rng(0, "split").random(len(cells.names))[cells.codes]
        return [*candidates, ParsedColumn(NumberColumn(self.paths.name), values)]

    def attach_images(self, dataset: RawDataset) -> RawDataset:
        return _attach_images(dataset, self.paths, self._options) if self.paths else dataset


def _check_supported(table: Table, roles: ColumnRoles, names: list[str]) -> None:
    """Raise an error unless `names` is one image column that can be an input of `table`."""
    key = ("data", "columns")
    if len(names) > 1:
        raise ConfigError(
            f"{format_names(names)} are image columns, but a model has one image input",
            key,
            hint=f"keep one, for example by adding {format_names(names[1:])} to data.ignore",
        )
    name = quote_text(names[0])
    if names[0] in (*roles.targets, roles.weights):
        raise ConfigError(f"{name} is a target or a weight, so it cannot be an image", key, hint="remove its type")
    if roles.shape:
        raise ConfigError(f"the image column {name} has no shape", ("data", "shape"), hint="set data.size instead")
    if table.file_row_count:
        raise DataError(
            f"{table.origin} is too large for memory, which the image column {name} requires",
            hint="save the table without its unused columns, or add the column to data.ignore",
        )


def _attach_images(dataset: RawDataset, paths: ImagePaths, options: ReadOptions) -> RawDataset:
    """Return the table `dataset` with the images of `paths`. Without other inputs, rows need an image."""
    is_only_input = not dataset.schema.columns
    has_image = dataset.row_mask & paths.is_present
    name = quote_text(paths.name)
    if not has_image.any():
        raise DataError(f"{dataset.origin}: no labeled row has an image in {name}", hint="check data.columns")
    empty_count = len(dataset) - int(np.count_nonzero(has_image))
    if empty_count and is_only_input:
        logger.warning("%s: skipped %s row(s) with no image in %s", dataset.origin, f"{empty_count:,}", name)
    files = paths.resolve_files(has_image)
    size = (options.size[0], options.size[1]) if options.size else None
    pixels = load_images(
        Path(dataset.origin), files, size, options.channels, options.depth, options.resize, options.choose_large_size
    )
    _, height, width, channels = pixels.shape
    detail = format_summary_detail([f"{height} x {width}, {channels} channel(s)"], empty_count)
    assert isinstance(dataset.inputs, RawInputs)
    return replace(
        dataset,
        schema=replace(
            dataset.schema, image_column=paths.name, shape=pixels.shape[1:], bit_depth=8 * pixels.dtype.itemsize
        ),
        inputs=RawInputs(pixels.reshape(len(pixels), -1)),
        column_inputs=None if is_only_input else dataset.inputs,
        row_mask=has_image if is_only_input else dataset.row_mask,
        image_names=np.array(paths.cells.tolist(), object),
        file_originals=_link_equal_files(files),
        column_summaries=[ColumnSummary(paths.name, "images", detail), *dataset.column_summaries],
    )


def _link_equal_files(files: list[ImageFile | None]) -> Array:
    """Return the index of the first row with the same file as each row, under any path, or -1 without a file."""
    first_rows: dict[str, int] = {}
    originals = np.full(len(files), -1)
    for row, file in enumerate(files):
        if file:
            originals[row] = first_rows.setdefault(os.path.realpath(file.path), row)
    row_counts = np.bincount(originals + 1)[originals + 1]
    is_placeholder = (originals >= 0) & (row_counts > max(10, MAX_LINKED_FRACTION * len(files)))
    return np.where(is_placeholder, -1, originals)
