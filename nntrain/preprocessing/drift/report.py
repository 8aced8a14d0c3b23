"""The result of `nntrain drift`: how each input column of new rows differs from the training rows."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.errors import ConfigError, DataError
from nntrain.io.read_options import IMAGE_KIND
from nntrain.io.table import find_by_name, format_names, quote_text
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.drift.psi import (
    Psi,
    bin_categories,
    compute_psi,
    count_histograms,
    estimate_held_out_counts,
    group_rare_bins,
)
from nntrain.preprocessing.drift.sample import RowSample, SampleLimits
from nntrain.preprocessing.drift.shifts import Median, StatisticShifts
from nntrain.preprocessing.drift.statistics import EXPOSURE, VALUE, RowStatistics
from nntrain.preprocessing.drift.summary import count_categories
from nntrain.preprocessing.drift_warnings import DriftWarnings
from nntrain.preprocessing.encoder import Encoder
from nntrain.stored_format import InputSummary

logger = logging.getLogger("nntrain")

SAMPLE_LIMITS = SampleLimits(min_row_count=2000, max_row_count=200_000, max_value_count=4_000_000)
MIN_RELIABLE_ROWS = 100
MAX_LISTED_CATEGORIES = 10
MAX_WORD_DEGREES = 10  # the words of a text are correlated, so their counts vary like those of few categories
CATEGORY = "category"
WORD_FREQUENCIES = "word frequencies"


class CategoryChange(TypedDict):
    category: str
    training_fraction: float
    fraction: float


class ColumnDrift(TypedDict):
    """docs/drift.md describes the keys."""

    type: str
    psi: float
    uncorrected_psi: float
    statistic: str
    training_missing_fraction: float
    missing_fraction: float
    training_median: NotRequired[Median]
    median: NotRequired[Median]
    out_of_range_fraction: NotRequired[float]
    is_time: NotRequired[bool]
    expected_new_fraction: NotRequired[float]
    new_fraction: NotRequired[float]
    new_categories: NotRequired[dict[str, int]]
    largest_change: NotRequired[CategoryChange]


class DriftReport(TypedDict):
    rows: int
    max_psi: float
    max_new_fraction: float
    max_missing_increase: float
    columns: dict[str, ColumnDrift]  # worst first


class DriftMonitor(DriftWarnings):
    """Collects what `DriftWarnings` does, but for every column type, and builds a report instead of warnings."""

    def __init__(self, encoder: Encoder, summary: InputSummary, ignored_names: Sequence[str] = ()) -> None:
        super().__init__(encoder, summary)
        self.schema = encoder.schema
        self.summary: InputSummary = summary
        self.sample: RowSample = RowSample(encoder, SAMPLE_LIMITS)
        self.column_names = _list_compared_columns(self.sample.statistics, ignored_names)

    def log_warnings(self, origin: str) -> None:
        row_count = self.sample.seen_row_count
        if not row_count:
            raise DataError(f"{origin} has no rows of data, so drift cannot be measured")
        if row_count < MIN_RELIABLE_ROWS:
            logger.warning("%s has only %s row(s), so only a large shift exceeds the sampling noise", origin, row_count)

    def build_report(self) -> DriftReport:
        rows = self.sample.get_rows()
        results = self._compare_statistics() | self._compare_categories(rows)
        for column, training_counts in zip(self.schema.text_columns, self.summary["word_counts"], strict=True):
            self._compare_words(results[column.name], column.name, rows, np.array(training_counts))
        names = sorted(self.column_names, key=lambda name: _get_severity(results[name]), reverse=True)
        columns = {name: results[name] for name in names}
        return {
            "rows": self.sample.seen_row_count,
            "max_psi": max(column["psi"] for column in columns.values()),
            "max_new_fraction": max(column.get("new_fraction", 0.0) for column in columns.values()),
            "max_missing_increase": max(map(_get_missing_increase, columns.values())),
            "columns": columns,
        }

    def _compare_statistics(self) -> dict[str, ColumnDrift]:
        """Return the result of each column that is not categorical, from its statistic with the highest PSI."""
        shifts = StatisticShifts(self.summary, self.sample, self.missing_counts)
        indices_by_column = defaultdict(list)
        for index, statistic in enumerate(shifts.statistics):
            indices_by_column[statistic.column].append(index)
        kinds = {column.name: column.kind for column in self.schema.columns}
        row_count = self.sample.seen_row_count
        results: dict[str, ColumnDrift] = {}
        for name, indices in indices_by_column.items():
            primary_index = shifts.primary_indices[name]
            primary = shifts.statistics[primary_index]
            worst = max([primary_index, *indices], key=lambda index: shifts.psi.corrected[index])
            training_median, median = shifts.decode_medians(worst)
            results[name] = {
                "type": NumberColumn.kind if primary.name == EXPOSURE else kinds.get(name, IMAGE_KIND),
                "psi": float(shifts.psi.corrected[worst]),
                "uncorrected_psi": float(shifts.psi.uncorrected[worst]),
                "statistic": shifts.statistics[worst].name,
                "training_missing_fraction": _get_fraction(shifts.training_counts[primary_index], -1),
                "missing_fraction": _get_fraction(shifts.counts[primary_index], -1),
                "training_median": training_median,
                "median": median,
                "is_time": name in self.summary["time_columns"],
            }
            if primary.name == VALUE:
                feature_name = self.schema.numeric_feature_names[primary.feature_index]
                results[name]["out_of_range_fraction"] = self.out_of_range_counts.get(feature_name, 0) / row_count
                if feature_name in self.missing_counts:  # of all rows, as the sample may lack a rare missing value
                    results[name]["missing_fraction"] = self.missing_counts[feature_name] / row_count
        return results

    def _compare_categories(self, rows: ArrayDataset) -> dict[str, ColumnDrift]:
        columns = self.schema.categorical_columns
        all_counts = zip(self.summary["category_counts"], count_categories(self.schema, [rows]), strict=True)
        return {
            column.name: self._compare_category(column, np.array(training_counts), np.array(counts))
            for column, (training_counts, counts) in zip(columns, all_counts, strict=True)
        }

    def _compare_category(self, column: CategoryColumn, training_counts: Array, counts: Array) -> ColumnDrift:
        row_count = self.sample.seen_row_count
        is_time = column.name in self.summary["time_columns"]
        unseen = self.unseen_labels[column.name].copy()
        training_missing_fraction = 0.0
        missing_fraction = unseen.pop("", 0) / row_count
        new_fraction = self.unseen_counts.get(column.name, 0) / row_count - missing_fraction
        if (missing_code := column.vocabulary.exact_codes.get("")) is not None:
            training_missing_fraction = _get_fraction(training_counts, 1 + missing_code)
            missing_fraction = _get_fraction(counts, 1 + missing_code)
        histograms = bin_categories(training_counts, counts)
        if is_time:
            histograms = (
                training_counts.sum() * np.array([1 - training_missing_fraction, training_missing_fraction]),
                counts.sum() * np.array([1 - missing_fraction, missing_fraction]),
            )
        psi = self._compute_psi(*histograms)
        changed = int(np.abs(counts / counts.sum() - training_counts / training_counts.sum())[1:].argmax())
        return {
            "type": column.kind,
            "psi": psi.corrected.item(),
            "uncorrected_psi": psi.uncorrected.item(),
            "statistic": CATEGORY,
            "training_missing_fraction": training_missing_fraction,
            "missing_fraction": missing_fraction,
            "expected_new_fraction": _get_fraction(estimate_held_out_counts(training_counts), 0),
            "new_fraction": new_fraction,
            "new_categories": dict(unseen.most_common(MAX_LISTED_CATEGORIES)),
            "largest_change": {
                "category": column.categories[changed],
                "training_fraction": _get_fraction(training_counts, 1 + changed),
                "fraction": _get_fraction(counts, 1 + changed),
            },
            "is_time": is_time,
        }

    def _compare_words(self, result: ColumnDrift, name: str, rows: ArrayDataset, training_counts: Array) -> None:
        """Update the `result` of the text column `name` if its word frequencies have the highest PSI."""
        from nntrain.preprocessing.drift.text import count_common_words

        histograms = group_rare_bins(training_counts, count_common_words(self.schema, rows, name))
        psi = self._compute_psi(*histograms, MAX_WORD_DEGREES)
        if psi.corrected.item() > result["psi"]:
            result["psi"] = psi.corrected.item()
            result["uncorrected_psi"] = psi.uncorrected.item()
            result["statistic"] = WORD_FREQUENCIES
            del result["training_median"], result["median"]

    def _compute_psi(self, reference: Array, observed: Array, max_degrees: float = np.inf) -> Psi:
        return compute_psi(reference[None], observed[None], count_histograms(self.summary), max_degrees)


def _list_compared_columns(statistics: RowStatistics, ignored_names: Sequence[str] = ()) -> list[str]:
    """Return the names of the columns in a report, which are those of `statistics` except `ignored_names`."""
    all_names = [column.name for column in statistics.columns] + [entry.column for entry in statistics.statistics]
    names = dict(zip(all_names, all_names, strict=True))
    ignored = set()
    for name in ignored_names:
        if (match := find_by_name(names, name)) is None:
            raise ConfigError(
                f"--ignore {quote_text(name)}: the model has no such input",
                hint=f"its inputs are {format_names(names)}",
            )
        ignored.add(match)
    if len(ignored) == len(names):
        raise ConfigError("--ignore lists every input, so no column is compared", hint="list fewer columns")
    return [name for name in names if name not in ignored]


def _get_fraction(counts: Array, index: int) -> float:
    return float(counts[index] / counts.sum())


def _get_missing_increase(column: ColumnDrift) -> float:
    return max(column["missing_fraction"] - column["training_missing_fraction"], 0.0)


def _get_severity(column: ColumnDrift) -> tuple[float, float, float]:
    """Return the sort key of `column`. Without a significant PSI, values that training never had come first."""
    new_fraction = max(column.get("new_fraction", 0) - column.get("expected_new_fraction", 0), 0)
    new_missing_fraction = 0 if column["training_missing_fraction"] else column["missing_fraction"]
    anomalous_fraction = new_fraction + new_missing_fraction + column.get("out_of_range_fraction", 0)
    return column["psi"], anomalous_fraction, column["uncorrected_psi"]
