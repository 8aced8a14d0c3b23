"""The evidence that a row aggregates a block of other rows, as a log-likelihood ratio."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nntrain.dataset import Array
from nntrain.io.arrow import make_string_scalar, to_numpy
from nntrain.io.cells import Cells, TextColumn
from nntrain.patterns import compile_lazily

_AGGREGATED_COLUMN_FRACTION = 0.7  # the assumed fraction of the numbers in a total row that are aggregates
_OUT_OF_RANGE_PROBABILITY = 0.05  # that a data row far exceeds every row of a block
_MIN_RANGE_ROW_COUNT = 5
_MAX_DECIMALS = 9
_SAMPLE_ROW_COUNT = 2000
_DECIMAL_COMMA_PATTERN = compile_lazily(r",(?:\d\d?|\d{4,})(?!\d)|\.\d{3}[,.]\d")
_AMOUNT_PATTERN = compile_lazily(
    r"(?:[A-Z]{1,3}\W|\W){0,4}\d(?:[\d.,'\s\u2019]*|[\d.]*[eE][+-]?\d+)(?:\W{0,3}|\s\S{1,8})"
)

_AGGREGATORS: dict[str, Callable[[Array], Array]] = {
    "sum": lambda block: np.nansum(block, 0),
    "mean": lambda block: np.nanmean(block, 0),
    "median": lambda block: np.nanmedian(block, 0),
    "min": lambda block: np.nanmin(block, 0),
    "max": lambda block: np.nanmax(block, 0),
    "std": lambda block: np.nanstd(block, 0, ddof=1),
    "count": lambda block: np.isfinite(block).sum(0),
}


def is_amount(cell: str) -> bool:
    """Return whether `cell` is a number, optionally with a currency, a unit or parentheses."""
    return _AMOUNT_PATTERN.fullmatch(cell) is not None


def parse_amounts(cells: Cells) -> Array:
    """Return the numbers in `cells` without their units, and NaN for any other cell.

    Unlike the column types, this never fails, because labels may be among the numbers.
    """
    if not isinstance(cells, TextColumn):
        return cells.astype(float)
    sample = cells.sample
    if all(re.fullmatch(r"[\d.eE+-]+", cell) for cell in sample):
        with suppress(pa.ArrowInvalid):
            return to_numpy(cells.arrow.cast(pa.float64()), np.float64)
    text = pc.replace_substring_regex(cells.arrow, r"^\s*[(\x{2212}]", "-")
    if any(map(_DECIMAL_COMMA_PATTERN.search, sample)):
        text = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    text = pc.replace_substring_regex(text, r"(\d[eE]\+?)|[^\d.-]", r"\1")
    is_number = pc.match_substring_regex(text, r"^-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$")
    return to_numpy(pc.if_else(is_number, text, make_string_scalar("nan")).cast(pa.float64()), np.float64)


def _compute_resolution(values: Array) -> Array:
    """Return the unit of the last decimal digit of each of `values`: 0.01 for 1.25, and 1 for 300 or NaN."""
    scaled = values[..., None] * 10.0 ** np.arange(_MAX_DECIMALS)
    has_more_digits = np.abs(scaled - scaled.round()) > 1e-12 * np.abs(scaled)
    return 10.0 ** -has_more_digits.sum(-1)


class AggregateTest:
    """Compares rows of `values`, of shape (rows, columns) with NaN for a missing value, with blocks of its rows."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._sample = values[:: math.ceil(len(values) / _SAMPLE_ROW_COUNT)]
        self._counts = np.maximum(np.isfinite(self._sample).sum(0), 1)
        sorted_sample = np.sort(self._sample, axis=0)
        columns = np.arange(values.shape[1])
        low, self._medians, high = (sorted_sample[(self._counts * q).astype(int), columns] for q in (0.25, 0.5, 0.75))
        self._scales = high - low
        self._resolutions = np.sort(_compute_resolution(self._sample[:100]), axis=0)[min(len(values), 100) // 10]

    def compute_evidence(self, row_index: int, block: Array, statistics: Sequence[str]) -> float:
        """Return the log-likelihood ratio of row `row_index` being an aggregate of `block`, against being data.

        Each column may hold any of `statistics`, but at least one must hold the first, or the result is -inf.
        """
        row = self.values[row_index]
        rounding = 0.5 * np.minimum(_compute_resolution(row), self._resolutions) + 1e-9 * np.abs(row)
        # A spreadsheet displays rounded terms, and adds the exact ones.
        sum_rounding = rounding + np.where(self._resolutions < 1, self._resolutions * math.sqrt(len(block)), 0)
        tolerances = sum_rounding if statistics[0] == "sum" else rounding
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column of `block` may be all NaN
            matches = [np.abs(_AGGREGATORS[statistics[0]](block) - row) <= tolerances]
            if not (matches[0] & (row != 0)).any():
                return -math.inf
            matches += [np.abs(_AGGREGATORS[statistic](block) - row) <= rounding for statistic in statistics[1:]]
            is_varying = np.nanmax(block, 0) > np.nanmin(block, 0)
        is_match = np.any(matches, axis=0)
        # Data rows also have zeros, and repeat the value of a column that is constant within the block.
        is_trivial_match = is_match & ((row == 0) | ((row == block[0]) & ~is_varying & (len(block) > 1)))
        is_informative = np.isfinite(row) & ~is_trivial_match
        if not (matches[0] & is_informative).any():
            return -math.inf
        chance = self._estimate_match_probability(row, np.where(matches[0], tolerances, rounding))
        if len(block) >= _MIN_RANGE_ROW_COUNT:
            chance[np.abs(row) > 1.5 * np.fmax.reduce(np.abs(block))] *= _OUT_OF_RANGE_PROBABILITY
        ratios = np.where(is_match, _AGGREGATED_COLUMN_FRACTION / chance, 1 - _AGGREGATED_COLUMN_FRACTION)
        return float(np.log(ratios[is_informative]).sum())

    def _estimate_match_probability(self, row: Array, tolerances: Array) -> Array:
        """Return, for each column, the probability that a data row is within `tolerances` of `row`."""
        frequencies = ((np.abs(self._sample - row) <= tolerances).sum(0) - 1) / self._counts
        densities = 2 * tolerances / (self._scales + np.abs(row - self._medians) + tolerances + 1e-300)
        return np.clip(np.maximum(frequencies, densities), 1e-9, 1)
