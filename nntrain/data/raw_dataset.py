"""Training data that is parsed, but not yet split or encoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nntrain.data.duplicates import MAX_SAMPLED_COLUMNS, RowChunk, drop_varying_column, find_originals, link_equal_texts
from nntrain.data.split_selection.choice import SplitChoice
from nntrain.data.splits import SplitKeys, combine_keys
from nntrain.dataset import Array, LazyArray, select_from_mask
from nntrain.heads.targets import find_missing_targets
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import read_tables
from nntrain.preprocessing.chunk_parsers import iter_chunk_parsers
from nntrain.preprocessing.column_matching import match_columns
from nntrain.preprocessing.column_summary import EXCLUDED, ColumnSummary
from nntrain.preprocessing.schema import RawInputs, Schema
from nntrain.preprocessing.targets import get_task
from nntrain.preprocessing.task_inference import CLASSIFICATION
from nntrain.stored_format import DataHashes

MAX_STRATA = 64  # of several targets; with more, most combinations are too rare to stratify


@dataclass(frozen=True, eq=False)
class DiskInputs:
    """Inputs that do not fit in memory. Each iteration reads them from `path` again."""

    path: Path
    schema: Schema
    options: ReadOptions

    def iter_chunks(self) -> Iterator[RawInputs]:
        names = self.schema.required_names
        tables = read_tables(self.path, replace(self.options, required_columns=names), names)
        matched_tables = (match_columns(self.schema, table, self.options, with_targets=False) for table in tables)
        return map(self.schema.parse_inputs, iter_chunk_parsers(self.schema, matched_tables, self.options))


@dataclass(frozen=True, eq=False)
class RawDataset:
    """The rows of a file that `row_mask` selects. The arrays cover the whole file, so that subsets can share them."""

    origin: str
    schema: Schema
    inputs: RawInputs | DiskInputs
    targets: Array  # (rows, targets) class indices or unscaled numbers
    row_mask: Array
    weights: Array | None = None
    groups: Array | None = None
    times: Array | None = None  # NaN for a row without a time
    originals: Array | None = None  # the index of each row's first copy, if any row has a copy
    split_choice: SplitChoice = field(default_factory=SplitChoice)
    column_summaries: list[ColumnSummary] = field(default_factory=list)
    hashes: DataHashes = field(default_factory=dict)
    log_exposures: Array | None = None  # (rows, 1)
    has_one_hot_targets: bool = False  # whether the file stores the classes one-hot encoded
    column_inputs: RawInputs | None = None  # the table columns beside an image, whose pixels are `inputs`
    image_names: Array | None = None  # the name of each row's image file
    file_originals: Array | None = None  # the first row that lists each row's image file, or -1 for no distinct file

    def __len__(self) -> int:
        return int(np.count_nonzero(self.row_mask))

    @property
    def task(self) -> str | dict[str, str]:
        """The task of all targets if they have the same, and otherwise that of each by name."""
        return self.get_task_setting(self.schema.target_names)

    def get_task_setting(self, names: Sequence[str]) -> str | dict[str, str]:
        """Return `task`, with the targets spelled as in `names` if there is one for each."""
        tasks = [get_task([column]) for column in self.schema.targets]
        if len(set(tasks)) == 1:
            return tasks[0]
        return dict(zip(names if len(names) == len(tasks) else self.schema.target_names, tasks, strict=True))

    @property
    def shape(self) -> tuple[int, ...] | None:
        """(height, width, channels) for images and signals, and None for tabular data."""
        return self.schema.shape

    @property
    def has_disk_cache(self) -> bool:
        return isinstance(self.inputs, RawInputs) and isinstance(self.inputs.numeric, LazyArray)

    @property
    def excluded_columns(self) -> list[str]:
        return [summary.name for summary in self.column_summaries if summary.kind == EXCLUDED]

    @property
    def row_indices(self) -> Array:
        """The index of each row in the file."""
        return np.flatnonzero(self.row_mask)

    @cached_property
    def split_keys(self) -> SplitKeys:
        strata = self._compute_strata()
        keys = SplitKeys(len(self.row_mask), strata, self.groups, self.times, self.originals)
        return combine_keys(keys if self.row_mask.all() else keys.take(self.row_mask))

    def drop_image(self) -> RawDataset:
        """Return the table columns of these rows."""
        assert self.column_inputs is not None
        return replace(self, schema=self.schema.drop_image(), inputs=self.column_inputs, column_inputs=None)

    def drop_columns(self) -> RawDataset:
        """Return the images of these rows."""
        return replace(self, schema=replace(self.schema, columns=()), column_inputs=None)

    def describe_split(self) -> str:
        """Return how the rows are split, and why."""
        copy_count = 0 if self.originals is None else np.count_nonzero(self.originals != np.arange(len(self.originals)))
        return self.split_choice.describe(int(copy_count))

    def link_duplicates(self) -> RawDataset:
        """Return a copy with `originals`, so that each row is split together with its copies."""
        if self.file_originals is not None:
            return self._link_image_files(self.file_originals)
        if isinstance(self.inputs, DiskInputs):
            originals = find_originals(self._iter_row_chunks, is_streamed=True)
        else:
            [chunk] = self._iter_row_chunks()
            if 1 < len(self.schema.columns) <= MAX_SAMPLED_COLUMNS:
                chunk = drop_varying_column(chunk, self._compute_column_indices())
            originals = find_originals(lambda: [chunk])
        if self.schema.text_columns and self.times is None:  # a text may recur in the future
            text_keys = np.concatenate([_hash_texts(chunk) for chunk in self.inputs.iter_chunks()])
            linked = link_equal_texts(
                np.arange(len(self)) if originals is None else originals, text_keys[self.row_mask]
            )
            originals = None if np.array_equal(linked, np.arange(len(self))) else linked
        if originals is None:
            return self
        file_originals = np.arange(len(self.row_mask))
        file_originals[self.row_mask] = self.row_indices[originals]
        return replace(self, originals=file_originals)

    def _link_image_files(self, file_originals: Array) -> RawDataset:
        """Link the rows that list one file or have equal pixels, whatever their other columns are."""
        rows = np.arange(len(self.row_mask))
        has_file = file_originals >= 0
        originals = np.where(has_file, file_originals, rows)
        images = replace(self.drop_columns(), row_mask=self.row_mask & has_file, file_originals=None)
        if len(images) and (pixel_originals := images.link_duplicates().originals) is not None:
            originals = pixel_originals[originals]
        if self.column_inputs is not None and self.column_inputs.texts and self.times is None:
            originals = link_equal_texts(originals, _hash_texts(self.column_inputs))
        return self if np.array_equal(originals, rows) else replace(self, originals=originals)

    def _iter_row_chunks(self) -> Iterator[RowChunk]:
        code_by_label: dict[str, int] = {}  # each chunk has its own codes
        for chunk in self.inputs.iter_chunks():
            label_codes = np.empty((len(chunk.labels), len(chunk)), np.int32)
            for codes, labels in zip(label_codes, chunk.labels, strict=True):
                shared_codes = [code_by_label.setdefault(label, len(code_by_label)) for label in labels.names]
                np.take(np.array(shared_codes, np.int32), labels.codes, out=codes)
            rows = slice(chunk.first_row, chunk.first_row + len(chunk))
            inputs = [chunk.numeric, label_codes.T]
            if chunk.texts:
                inputs.append(_hash_texts(chunk))
            yield RowChunk(inputs, self.targets[rows], np.flatnonzero(self.row_mask[rows]))

    def _compute_column_indices(self) -> Array:
        """Return the index in `schema.columns` of each numeric feature, categorical column and text column."""
        columns = list(enumerate(self.schema.columns))
        numeric = [index for index, column in columns for _ in column.numeric_feature_names]
        categorical = [index for index, column in columns if column.is_categorical]
        return np.array(numeric + categorical + [index for index, column in columns if column.is_text])

    def _compute_strata(self) -> Array | None:
        """Return each row's class index or, for several targets, a code for its classes and for the targets it lacks.

        The code includes as many targets as `MAX_STRATA` allows. It is None for numeric targets that every row has.
        """
        if len(self.schema.targets) == 1:
            return self.targets[:, 0] if self.task == CLASSIFICATION else None
        strata = np.zeros(len(self.targets), np.int32)
        stratum_count = 1
        for column, values in zip(self.schema.targets, self.targets.T, strict=True):
            is_missing = find_missing_targets(values) & self.row_mask
            class_count = len(column.categories) or 1
            level_count = class_count + bool(is_missing.any())
            if stratum_count == 1 or stratum_count * level_count <= MAX_STRATA:
                classes = np.fmax(values, 0) if column.categories else 0
                strata += stratum_count * np.where(is_missing, class_count, classes).astype(np.int32)
                stratum_count *= level_count
        return strata if stratum_count > 1 else None

    def take(self, indices: Array) -> RawDataset:
        """Return the subset at `indices`: ascending integers below `len(self)`, or a mask of that length."""
        return replace(self, row_mask=select_from_mask(self.row_mask, indices))


def _hash_texts(inputs: RawInputs) -> Array:
    """Return the (rows, text columns) keys of `inputs.texts`."""
    from nntrain.preprocessing.column_types.text import hash_texts

    return np.column_stack([hash_texts(texts) for texts in inputs.texts])
