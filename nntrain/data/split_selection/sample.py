"""A sample of the distinct rows of a table, and the correlation between pairs of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from nntrain.data.duplicates import count_repeats, hash_rows
from nntrain.dataset import Array
from nntrain.preprocessing.digit_strings import split_words
from nntrain.rng import make_rng

MAX_FEATURES = 50
MAX_TARGET_COLUMNS = 10
MIN_Z_SCORE = 3.2
MIN_CORRELATION = 0.1
WINSORIZED_FRACTION = 0.01
MAX_PROBED_COLUMNS = 4  # a few columns usually prove that no row is a duplicate

type ColumnKind = Literal["number", "category", "date", "other"]
type Pairs = tuple[Array, Array]
"""The row indices of the first and of the second element of each pair."""


class SampledColumn(NamedTuple):
    name: str
    kind: ColumnKind
    values: Array  # float64 numbers, seconds or category codes, with NaN for a missing value
    is_input: bool
    is_deselected: bool = False  # whether it must not become an input, such as an ignored column
    has_serial_codes: bool = False  # whether the labels are such as "P001"
    has_period_labels: bool = False  # whether `values` are the numbers of labels such as "Mar"

    @property
    def normalized_name(self) -> str:
        """The words of `name` in snake_case."""
        return split_words(self.name).replace(" ", "_")

    @property
    def is_discrete(self) -> bool:
        """Whether the values are category codes or integers."""
        return self.kind in ("number", "category") and not (self.values > np.floor(self.values)).any()


@dataclass(frozen=True, eq=False)
class RowSample:
    """The `columns` and the (rows, targets) `targets` of some rows of a table, in file order."""

    columns: Sequence[SampledColumn]
    targets: Array
    is_classification: bool

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: Array) -> RowSample:
        columns = [column._replace(values=column.values[indices]) for column in self.columns]
        return replace(self, columns=columns, targets=self.targets[indices])

    def drop_duplicates(self) -> RowSample:
        """Return the first copy of each row. Excluded columns without a repeated value are not compared."""
        compared = [column.values for column in self.columns if column.is_input or count_repeats(column.values)]
        matrices = [self.targets, *(values[:, None] for values in compared)]
        if not count_repeats(hash_rows(matrices[:MAX_PROBED_COLUMNS], np.arange(len(self)))):
            return self
        hashes = hash_rows(matrices, np.arange(len(self)))
        return self.take(np.sort(np.unique(hashes, return_index=True)[1]))

    @cached_property
    def response(self) -> Array:
        """The standardized numeric targets, or centered indicators of the labels or of the most frequent classes."""
        targets = self.targets[:, :MAX_TARGET_COLUMNS]
        if not self.is_classification or targets.dtype.kind == "f":  # classes beside numbers are floats
            return standardize(targets)
        if targets.shape[1] == 1:
            targets = targets == np.argsort(-np.bincount(targets[:, 0]), kind="stable")[:MAX_TARGET_COLUMNS]
        is_observed = targets >= 0
        return np.where(is_observed, targets - (targets * is_observed).sum(0) / np.maximum(is_observed.sum(0), 1), 0.0)

    def get_inputs(self, kind: ColumnKind) -> list[SampledColumn]:
        """Return up to `MAX_FEATURES` inputs of the type `kind`."""
        return [column for column in self.columns if column.is_input and column.kind == kind][:MAX_FEATURES]

    @cached_property
    def numeric_inputs(self) -> Array:
        """The standardized (rows, inputs) values of `get_inputs("number")`."""
        values = [column.values for column in self.get_inputs("number")]
        return np.ascontiguousarray(standardize(np.reshape(values, (len(values), len(self))).T), np.float32)


def standardize(values: Array) -> Array:
    """Winsorize the (rows, columns) `values`, and scale each column to zero mean and unit variance. NaN becomes 0."""
    is_present = np.isfinite(values)
    counts = np.maximum(is_present.sum(axis=0), 1)
    tail_counts = np.minimum(np.ceil(WINSORIZED_FRACTION * counts).astype(int), (counts - 1) // 2)
    bounds = np.take_along_axis(np.sort(values, axis=0), np.array([tail_counts, counts - 1 - tail_counts]), axis=0)
    clipped = np.where(is_present, np.clip(values, *bounds), 0.0)
    clipped /= np.maximum(np.abs(clipped).max(axis=0), np.finfo(float).tiny)  # so that squares do not overflow
    centered = np.where(is_present, clipped - clipped.sum(axis=0) / counts, 0.0)
    return centered / np.maximum(np.sqrt((centered**2).sum(axis=0) / counts), 1e-12)


def count_distinct(values: Array) -> int:
    """Return the number of distinct `values` other than NaN."""
    return int(np.count_nonzero(~np.isnan(values))) - count_repeats(values)


def sort_rows(values: Array) -> Array:
    """Return the indices of the non-missing `values` in ascending order. Ties are shuffled, as a file may be sorted."""
    shuffled = make_rng(0, "split").permutation(np.flatnonzero(~np.isnan(values)))
    return shuffled[np.argsort(values[shuffled], kind="stable")]


def pair_within_keys(order: Array, keys: Array) -> Pairs:
    """Pair each row of `order` with the next row of `order` that has the same value of `keys`."""
    order = order[np.argsort(keys[order], kind="stable")]
    has_same_key = keys[order[:-1]] == keys[order[1:]]
    return order[:-1][has_same_key], order[1:][has_same_key]


def correlate_pairs(values: Array, pairs: Pairs) -> float:
    """Return the correlation of the (rows, columns) `values` within `pairs`, or 0 if it is weak or not significant.

    The z-score is self-normalized, so that a few pairs of outliers or of a rare class are not significant.
    """
    first, second = (values[rows] for rows in pairs)
    if not len(first):
        return 0.0
    mean = (first.mean(axis=0) + second.mean(axis=0)) / 2
    first = first - mean
    second = second - mean
    products = (first * second).sum(axis=1)
    total_variance = ((first**2).sum() + (second**2).sum()) / 2
    if total_variance < 1e-12 * len(first) or products.sum() <= MIN_Z_SCORE * np.sqrt((products**2).sum()):
        return 0.0
    correlation = float(products.sum() / total_variance)
    return correlation if correlation >= MIN_CORRELATION else 0.0
