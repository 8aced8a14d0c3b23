"""Compares the numeric statistics of new rows with their training histograms."""

from functools import cached_property

import numpy as np

from nntrain.formatting import format_number
from nntrain.io.table import quote_text
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.drift.histograms import count_in_bins, get_medians, prepend_non_modal_values, sort_statistics
from nntrain.preprocessing.drift.psi import SHIFT_THRESHOLD, compute_psi, count_histograms
from nntrain.preprocessing.drift.sample import RowSample
from nntrain.preprocessing.drift.statistics import EXPOSURE, NON_MODAL_VALUE, VALUE
from nntrain.stored_format import InputSummary

SIGNIFICANT_DIGITS = 6  # of a float32 feature

type Median = float | str | None
"""A number, a formatted date, or None if every value is missing."""


class StatisticShifts:
    """The `psi` and the histogram `counts` of each statistic of `sample`, against `summary`.

    The non-modal values of sparse columns are additional `statistics`, before those of `sample`.
    `missing_counts` has the number of imputed values by feature name, in all rows that `sample` has seen.
    """

    def __init__(self, summary: InputSummary, sample: RowSample, missing_counts: dict[str, int]) -> None:
        self.summary = summary
        self.row_statistics = sample.statistics
        statistics = sample.statistics.statistics
        modal_indices = summary["modal_indices"]
        self.statistics = [statistics[index]._replace(name=NON_MODAL_VALUE) for index in modal_indices] + statistics
        values = sample.get_rows().numeric
        missing_fractions = {name: count / sample.seen_row_count for name, count in missing_counts.items()}
        self.row_statistics.mark_imputed_values(values, missing_fractions)
        self.values = prepend_non_modal_values(values, modal_indices, summary["modes"])
        self.training_counts = summary["counts"][: len(self.statistics)]
        self.counts = count_in_bins(self.values, summary["edges"][: len(self.statistics)])
        histograms = np.array([self.training_counts, self.counts])
        self.primary_indices: dict[str, int] = {}  # of the one statistic of each column that counts missing values
        for index, statistic in enumerate(statistics, len(modal_indices)):
            self.primary_indices.setdefault(statistic.column, index)
        is_secondary = np.ones(len(self.statistics), bool)
        is_secondary[list(self.primary_indices.values())] = False
        histograms[:, is_secondary, -1] = 0
        if summary["time_columns"]:  # time always advances, so only its missing values are compared
            is_time = np.array([statistic.column in summary["time_columns"] for statistic in self.statistics], bool)
            histograms[:, is_time, 0] = histograms[:, is_time, :-1].sum(axis=2)
            histograms[:, is_time, 1:-1] = 0
        self.psi = compute_psi(histograms[0], histograms[1], count_histograms(summary))

    @cached_property
    def _medians(self) -> list[float]:
        return get_medians(sort_statistics(self.values)).tolist()

    @cached_property
    def _date_columns(self) -> dict[str, DateColumn]:
        return {column.name: column for column in self.row_statistics.columns if isinstance(column, DateColumn)}

    def decode_medians(self, index: int) -> tuple[Median, Median]:
        """Return the training median and the new median of the statistic at `index`. A date is a string."""
        statistic = self.statistics[index]

        def decode_median(median: float) -> Median:
            if np.isnan(median):
                return None
            value = self.row_statistics.decode_value(statistic, median)
            if statistic.name in (VALUE, NON_MODAL_VALUE) and (column := self._date_columns.get(statistic.column)):
                return column.format_values(np.array([value]), 0)[0]
            return float(f"{value:.{SIGNIFICANT_DIGITS}g}")

        return decode_median(float(self.summary["medians"][index])), decode_median(self._medians[index])

    def describe_shifted_numbers(self) -> list[str]:
        """Return a description of each number column whose PSI reaches `SHIFT_THRESHOLD`, worst first."""
        psi = self.psi.corrected
        descriptions: dict[str, str] = {}
        for index in sorted(np.flatnonzero(psi >= SHIFT_THRESHOLD).tolist(), key=lambda index: -psi[index]):
            name, statistic_name, _ = self.statistics[index]
            if name not in self._date_columns and name not in descriptions:
                change = describe_medians(statistic_name, *self.decode_medians(index))
                descriptions[name] = f"{quote_text(name)} (PSI {psi[index]:.2f}, {change})"
        return list(descriptions.values())


def describe_medians(statistic_name: str, training_median: Median, median: Median) -> str:
    label = "median" if statistic_name in (VALUE, EXPOSURE) else f"median {statistic_name}"
    texts = [value if isinstance(value, str) else format_number(value) for value in (training_median, median)]
    return f"{label} {' -> '.join(texts)}"
