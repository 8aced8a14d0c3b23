"""`DateText`, a column of dates as text, whose date order and century are properties of the whole column."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.io import dates
from nntrain.io.cells import NUMERIC_MISSING_MARKERS, Cells, EncodedLabels, TextColumn, encode_labels, to_labels
from nntrain.preprocessing.dates.timestamps import Timestamps, cast_iso_timestamps

ARROW_CAST_ROW_THRESHOLD = 1000

_MISSING_DATE = "0000-00-00"
_EPOCH_DATE = "1970-01-01"
_INVALID_DATE = "invalid"
_MIN_DAY_COUNT = 20  # the number of distinct values from which a field looks like the day of the month


class _CellParts(NamedTuple):
    """The date text and the time of each distinct cell, and each row's index into those cells."""

    row_codes: Array
    date_labels: EncodedLabels
    times: list[dates.TimeOfDay]


class DateText:
    """The `cells` of a column, each split into a date text and a time. Markers in `missing` become NaN.

    With `is_time_of_day`, the cells are times, and their date is 1970-01-01.
    """

    def __init__(self, cells: Cells, missing: Collection[str] = (), is_time_of_day: bool = False) -> None:
        self.cells = cells
        self.missing = missing
        self.is_time_of_day = is_time_of_day

    @cached_property
    def iso_timestamps(self) -> Timestamps | None:
        """The values if the column is long and every cell is in ISO 8601 format, or else None."""
        if isinstance(self.cells, TextColumn) and len(self.cells) > ARROW_CAST_ROW_THRESHOLD:
            return cast_iso_timestamps(self.cells.arrow)
        return None

    def _split_cell(self, cell: str) -> tuple[str, dates.TimeOfDay]:
        if cell in NUMERIC_MISSING_MARKERS or cell in self.missing:
            return _MISSING_DATE, dates.MIDNIGHT
        if not self.is_time_of_day:
            return dates.split_datetime(cell)
        time = dates.parse_time(cell)
        return (_EPOCH_DATE, time) if time else (_INVALID_DATE, dates.MIDNIGHT)

    @cached_property
    def _parts(self) -> _CellParts:
        labels = to_labels(self.cells)
        parts = [self._split_cell(cell) for cell in labels.names]
        return _CellParts(labels.codes, encode_labels([text for text, _ in parts]), [time for _, time in parts])

    @property
    def date_texts(self) -> Sequence[str]:
        """The distinct date texts, in order of first occurrence."""
        return self._parts.date_labels.names

    def find_first_row(self, date_text: str) -> int:
        date_codes = self._parts.date_labels.codes[self._parts.row_codes]
        return int((date_codes == self.date_texts.index(date_text)).argmax())

    def find_invalid_dates(self, order: str, century_start: int = dates.POSIX_CENTURY_START) -> list[str]:
        return [text for text in self.date_texts if dates.parse_date(text, order, century_start) is None]

    @cached_property
    def swappable_dates(self) -> list[str]:
        """The date texts whose fields differ between day-first and month-first order."""
        return [] if self.iso_timestamps else list(filter(_depends_on_order, self.date_texts))

    @cached_property
    def candidate_orders(self) -> list[str]:
        """Those of day-first and month-first order in which all `swappable_dates` are valid, or [] without any."""
        orders = (dates.DAY_FIRST, dates.MONTH_FIRST) if self.swappable_dates else ()
        return [
            order for order in orders if all(dates.parse_date(text, order) is not None for text in self.swappable_dates)
        ]

    @cached_property
    def short_dates(self) -> list[str]:
        """The date texts that year-first order applies to."""
        return [text for text in self.date_texts if text != _MISSING_DATE and dates.is_short_date(text)]

    @property
    def may_be_year_first(self) -> bool:
        """Whether every cell is valid in year-first order, and the last field varies more than a year would."""
        if not self.short_dates or self.find_invalid_dates(dates.YEAR_FIRST):
            return False
        fields = list(filter(None, (dates.find_date_fields(text, dates.YEAR_FIRST) for text in self.short_dates)))
        first_values = {int(first) for first, _, _ in fields}
        last_values = {int(last) for _, _, last in fields}
        is_last_wider = max(last_values, default=0) - min(last_values, default=0) >= _MIN_DAY_COUNT
        return is_last_wider and len(last_values) > len(first_values)

    def find_years(self, order: str) -> dict[str, str]:
        """Return each distinct year as it is written, with a date text that has it."""
        return {fields[0]: text for text in self.date_texts if (fields := dates.find_date_fields(text, order))}

    def parse_timestamps(self, order: str, century_start: int) -> Timestamps:
        """Return the values. `find_invalid_dates` must be empty for `order` and `century_start`."""
        row_codes, date_labels, times = self._parts
        midnights = np.array([dates.parse_date(text, order, century_start) for text in date_labels.names], float)
        seconds = (midnights[date_labels.codes] + [time.seconds for time in times])[row_codes]
        if all(math.isnan(time.utc_offset) for time in times):
            return Timestamps(seconds)
        return Timestamps(seconds, np.array([time.utc_offset for time in times])[row_codes])


def _depends_on_order(date_text: str) -> bool:
    fields = dates.find_date_fields(date_text, dates.DAY_FIRST)
    if fields == dates.find_date_fields(date_text, dates.MONTH_FIRST):
        return False
    return fields is not None and int(fields[1]) != int(fields[2])
