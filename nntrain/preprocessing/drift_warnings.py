"""Warnings about input values that differ from the training data."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array
from nntrain.io.cells import EncodedLabels
from nntrain.io.table import quote_text

if TYPE_CHECKING:
    from nntrain.preprocessing.drift.sample import RowSample, RowSource
    from nntrain.preprocessing.encoder import Encoder
    from nntrain.stored_format import InputSummary

logger = logging.getLogger("nntrain")

MAX_LISTED_COLUMNS = 5
MAX_COUNTED_LABELS = 1000  # the most frequent unseen labels of each column, so that memory use is bounded
MIN_COMPARED_ROWS = 50
MAX_COMPARED_ROWS = 1024
MAX_COMPARED_VALUES = 50_000


class DriftWarnings:
    """Counts unseen, out-of-range and missing values by column over all batches, to log one warning for each cause.

    With the `summary` of the rows that `encoder` was trained on, it also compares a sample of the number columns.
    """

    def __init__(self, encoder: Encoder, summary: InputSummary | None = None) -> None:
        self.encoder = encoder
        self.summary = summary
        self.sample: RowSample | None = None
        self.unseen_counts: dict[str, int] = {}
        self.out_of_range_counts: dict[str, int] = {}
        self.missing_counts: dict[str, int] = {}
        self.unknown_text_counts: dict[str, int] = {}
        self.unseen_labels: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def record_rows(self, dataset: RowSource) -> None:
        """Add the rows of `dataset` to `sample`, which starts at the first batch with `MIN_COMPARED_ROWS` rows."""
        if self.sample is None and self.summary and len(dataset) >= MIN_COMPARED_ROWS:
            from nntrain.preprocessing.drift.sample import RowSample, SampleLimits

            limits = SampleLimits(2 * MIN_COMPARED_ROWS, MAX_COMPARED_ROWS, MAX_COMPARED_VALUES)
            self.sample = RowSample(self.encoder, limits, values_only=True)
        if self.sample:
            self.sample.add_rows(dataset)

    def record_unseen(self, name: str, labels: EncodedLabels, is_unseen: Array) -> None:
        """Count the rows of the column `name` whose label is unseen. `is_unseen` is a mask of `labels.names`."""
        counts = labels.count_occurrences() * is_unseen
        if counts.any():
            self.unseen_counts[name] = self.unseen_counts.get(name, 0) + int(counts.sum())
            label_counts = self.unseen_labels[name]
            label_counts.update({labels.names[code]: int(counts[code]) for code in np.flatnonzero(counts).tolist()})
            if len(label_counts) > MAX_COUNTED_LABELS:
                kept = dict(label_counts.most_common(MAX_COUNTED_LABELS))
                self.unseen_labels[name] = Counter(kept | {"": label_counts[""]})  # "" counts the missing values

    def record_out_of_range(self, names: Sequence[str], mask: Array) -> None:
        """Count the values in the (rows, names) `mask` as outside `Scaler.expected_range`."""
        _add_counts(self.out_of_range_counts, names, mask)

    def record_missing(self, names: Sequence[str], mask: Array) -> None:
        """Count the values in the (rows, names) `mask` as missing in a feature that was complete in training."""
        _add_counts(self.missing_counts, names, mask)

    def record_unknown_texts(self, names: Sequence[str], mask: Array) -> None:
        """Count the texts in the (rows, names) `mask` as having no n-gram of the vocabulary."""
        _add_counts(self.unknown_text_counts, names, mask)

    def log_warnings(self, origin: str) -> None:
        for counts, description in (
            (self.unseen_counts, "have a category unseen in training, and are encoded as zeros"),
            (self.out_of_range_counts, "are far outside the training range, so their predictions are extrapolations"),
            (self.missing_counts, "are missing in columns that had no missing values in training, and are imputed"),
            (self.unknown_text_counts, "have no n-gram that was seen in training, so only their length is used"),
        ):
            if counts:
                cell_count_text = f"{sum(counts.values()):,}"
                logger.warning(
                    "%s: %s cell(s) %s: %s", origin, cell_count_text, description, self._format_counts(counts)
                )
        if self.sample and self.summary:
            from nntrain.preprocessing.drift.shifts import StatisticShifts

            if entries := StatisticShifts(self.summary, self.sample, self.missing_counts).describe_shifted_numbers():
                logger.warning(
                    "%s: %s column(s) are distributed differently than in training, as after a change of unit: %s; "
                    "`nntrain drift` compares every column",
                    origin,
                    f"{len(entries):,}",
                    _join_entries(entries),
                )

    def _format_counts(self, counts: dict[str, int]) -> str:
        entries = []
        for name, count in Counter(counts).most_common():
            entry = f"{count:,} in {quote_text(name)}"
            if counts is self.unseen_counts:
                [(label, _)] = self.unseen_labels[name].most_common(1)
                entry += f" (such as {quote_text(label)})"
            entries.append(entry)
        return _join_entries(entries)


def _join_entries(entries: list[str]) -> str:
    text = ", ".join(entries[:MAX_LISTED_COLUMNS])
    omitted_count = len(entries) - MAX_LISTED_COLUMNS
    return f"{text}, and more in {omitted_count:,} other columns" if omitted_count > 0 else text


def _add_counts(counts: dict[str, int], names: Sequence[str], mask: Array) -> None:
    for index in np.flatnonzero(mask.any(axis=0)).tolist():
        counts[names[index]] = counts.get(names[index], 0) + int(np.count_nonzero(mask[:, index]))
