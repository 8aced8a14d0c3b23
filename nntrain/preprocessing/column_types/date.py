"""Columns of dates or times of day, parsed to wall-clock seconds and encoded as a linear trend and cyclic features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.io import dates
from nntrain.io.cells import TextColumn, to_labels
from nntrain.io.number_affixes import is_numeric_string
from nntrain.patterns import compile_lazily, contains_digit
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.base import Column, ParsedColumn, find_degeneracy, format_summary_detail
from nntrain.preprocessing.dates.centuries import center_century
from nntrain.preprocessing.dates.parsing import DateFormat, parse_timestamps
from nntrain.preprocessing.dates.sentinels import (
    Sentinel,
    TimeRange,
    find_sentinels,
    find_unseen_sentinel_ranges,
    replace_sentinels,
)
from nntrain.preprocessing.dates.timestamps import Clock, Timestamps
from nntrain.preprocessing.parser import ColumnParser
from nntrain.stored_format import ColumnState

if TYPE_CHECKING:
    from nntrain.export.graph import Graph, Value

TREND = "trend"
DAILY_CYCLE = "day"
DATE_COMPONENTS = (TREND, "year", "week")
TIME_OF_DAY_COMPONENTS = (DAILY_CYCLE,)
MIN_VALID_FRACTION = 0.8
_DECODING_TOLERANCE_SECONDS = 1800
_PROBE_COUNT = 13  # cells that are tested before the whole sample
PERIOD_SECONDS = {
    "year": 365.2425 * dates.SECONDS_PER_DAY,
    "week": 7 * dates.SECONDS_PER_DAY,
    DAILY_CYCLE: dates.SECONDS_PER_DAY,
}

_DATE_NAME_PATTERN = compile_lazily(r"(?i:(^|[\W_])(date|datum)|(?<!per)(?<!per[\W_])day$)|[a-z]Date")


@dataclass(frozen=True)
class DateColumn(Column[Array]):
    """A column with one feature for the "trend" in `components`, a sine and a cosine for each cycle, and an indicator
    for each of `sentinels`.

    `date_order` is None if the training cells parse identically in day-first and month-first order. A two-digit year is
    in the 100 years from `century_start`, which is None if the training dates span more than that. A date in
    `missing_ranges` is missing, because it is a sentinel for which the model has no indicator.
    """

    date_order: str | None = None
    components: tuple[str, ...] = ()
    century_start: int | None = None
    clock: Clock = field(default_factory=Clock)
    sentinels: tuple[Sentinel, ...] = ()
    missing_ranges: tuple[TimeRange, ...] = ()

    kind: ClassVar[str] = "date"

    @property
    def is_time_of_day(self) -> bool:
        return self.components == TIME_OF_DAY_COMPONENTS

    @classmethod
    def infer_from_cells(cls, parser: ColumnParser, name: str) -> Self | None:
        """Return a date column if at least `MIN_VALID_FRACTION` of the sampled cells of `name` are dates or times.

        Parsing reports the other cells as errors.
        """
        cells = parser.table.columns[name]
        if not isinstance(cells, TextColumn):
            if cells.dtype.kind == "m":
                return cls(name, components=TIME_OF_DAY_COMPONENTS)
            return cls(name) if cells.dtype.kind == "M" else None
        sample = parser.sample_cells(cells)
        probes = filter(contains_digit, sample[:_PROBE_COUNT])
        if not any(dates.parse_time(cell) is not None or dates.is_date_string(cell) for cell in probes):
            return None
        if dates.is_short_month(sample[0]) and dates.are_days_without_year(cells.labels.names):
            return None
        time_count = sum(dates.parse_time(cell) is not None for cell in sample)
        date_cells = list(filter(dates.is_date_string, sample))
        # Serial numbers, and dates such as 20240131, are dates only beside other spellings.
        date_count = 0 if all(map(is_numeric_string, date_cells)) else len(date_cells)
        if max(time_count, date_count) < MIN_VALID_FRACTION * len(sample):
            return None
        return cls(name, components=TIME_OF_DAY_COMPONENTS if time_count > date_count else ())

    @classmethod
    def should_override(cls, parser: ColumnParser, inferred: Column) -> bool:
        """Return whether `inferred.name` matches `_DATE_NAME_PATTERN` and all values are dates, such as 20240131."""
        if not inferred.is_numeric or not _DATE_NAME_PATTERN.search(inferred.name):
            return False
        cells = parser.table.columns[inferred.name]
        prefix = cells[np.arange(min(len(cells), 100))]
        return all(
            dates.is_date_string(cell)
            for subset in (prefix, cells)
            for cell in parser.drop_missing_cells(to_labels(subset).names)
        ) and parser.drop_missing_cells(to_labels(cells).names) != ["0"]

    def find_candidate_orders(self, parser: ColumnParser) -> list[str]:
        """Return the date orders in which the column of `parser.table` is valid, or [] if they need no detection."""
        if parser.options.date_order or self.date_order == dates.YEAR_FIRST:
            return []
        is_text = isinstance(parser.table.columns[self.name], TextColumn)
        return parser.get_date_text(self.name).candidate_orders if is_text else []

    def parse_values(self, parser: ColumnParser) -> Array:
        timestamps, _ = self._parse_timestamps(parser)
        clock = Clock(parser.options.time_zone) if parser.options.time_zone else self.clock
        if (row := clock.find_inconvertible_row(timestamps)) is not None:
            reason = (
                "is in UTC, but the training times are local times with several offsets; "
                "set data.time_zone to their zone, such as Europe/Berlin"
            )
            raise parser.table.make_cell_error(self.name, row, reason)
        ranges = [*self.missing_ranges, *_parse_date_markers(parser.options.missing)]
        return _mask_missing_dates(clock.convert_timestamps(timestamps), ranges)

    def parse_training_values(self, parser: ColumnParser, is_explicit: bool) -> ParsedColumn:
        options = parser.options
        timestamps, date_format = self._parse_timestamps(parser)
        clock = Clock(options.time_zone) if options.time_zone else Clock.from_timestamps(timestamps)
        seconds = _mask_missing_dates(clock.convert_timestamps(timestamps), _parse_date_markers(options.missing))
        if self.is_time_of_day:
            return ParsedColumn(replace(self, clock=clock), seconds, find_degeneracy(seconds))
        detect_sentinels = options.sentinel_dates == "flag"
        sentinels = find_sentinels(seconds) if detect_sentinels else ()
        trend = replace_sentinels(seconds, sentinels)
        has_times = np.nansum(trend - np.floor(trend / dates.SECONDS_PER_DAY) * dates.SECONDS_PER_DAY) != 0
        column = replace(
            self,
            date_order=date_format.order,
            components=(*DATE_COMPONENTS, DAILY_CYCLE) if has_times else DATE_COMPONENTS,
            century_start=date_format.century_start or _center_century_on(trend),
            clock=clock,
            sentinels=sentinels,
            missing_ranges=find_unseen_sentinel_ranges(trend, sentinels) if detect_sentinels else (),
        )
        return ParsedColumn(column, seconds, find_degeneracy(seconds))

    def _parse_timestamps(self, parser: ColumnParser) -> tuple[Timestamps, DateFormat]:
        return parse_timestamps(parser, self.name, DateFormat(self.date_order, self.century_start), self.is_time_of_day)

    @property
    def _feature_suffixes(self) -> list[str]:
        suffixes = []
        for component in self.components:
            suffixes += [TREND] if component == TREND else [f"{component} sin", f"{component} cos"]
        return suffixes + ["far future" if sentinel.direction > 0 else "far past" for sentinel in self.sentinels]

    @property
    def numeric_feature_names(self) -> list[str]:
        return [f"{self.name} ({suffix})" for suffix in self._feature_suffixes]

    @property
    def cyclic_mask(self) -> list[bool]:
        """True for all features but the trend, because the 0/1 indicator of a sentinel needs no scaling either."""
        return [suffix != TREND for suffix in self._feature_suffixes]

    def compute_numeric_features(self, values: Array) -> list[Array]:
        """The trend is the seconds. A cycle is the sine and cosine of 2 pi (seconds mod period) / period."""
        seconds = replace_sentinels(values, self.sentinels)
        features = []
        for component in self.components:
            if component == TREND:
                features.append(seconds)
                continue
            cycles = seconds / PERIOD_SECONDS[component]
            # Within one period float32 is accurate to 1e-7, and its sine is several times faster than float64's.
            angle = ((cycles - np.floor(cycles)) * (2 * np.pi)).astype(np.float32)
            features += [np.sin(angle), np.cos(angle)]
        return features + [sentinel.match_values(values) for sentinel in self.sentinels]

    def state_dict(self) -> ColumnState:
        state = super().state_dict()
        if self.date_order:
            state["date_order"] = self.date_order
        if self.components:
            state["parts"] = list(self.components)
        if self.century_start:
            state["century_start"] = self.century_start
        if self.clock.time_zone:
            state["time_zone"] = self.clock.time_zone
        if self.clock.utc_offsets:
            state["utc_offsets"] = list(self.clock.utc_offsets)
        if self.sentinels:
            state["sentinels"] = [list(sentinel) for sentinel in self.sentinels]
        if self.missing_ranges:
            state["missing_ranges"] = [list(time_range) for time_range in self.missing_ranges]
        return state

    @classmethod
    def from_state_dict(cls, state: ColumnState) -> Self:
        return cls(
            name=state["name"],
            date_order=state.get("date_order"),
            components=tuple(state.get("parts", ())),
            century_start=state.get("century_start"),
            clock=Clock(state.get("time_zone"), tuple(state.get("utc_offsets", ()))),
            sentinels=tuple(Sentinel(*pair) for pair in state.get("sentinels", ())),
            missing_ranges=tuple((start, end) for start, end in state.get("missing_ranges", ())),
        )

    def summarize(self, values: Array) -> ColumnSummary:
        details = [self.date_order.replace("_", " ")] if self.date_order else []
        details += [f"sentinel {_format_seconds(sentinel.seconds, 'D')}" for sentinel in self.sentinels]
        detail = format_summary_detail(details, np.count_nonzero(np.isnan(values)))
        return ColumnSummary(self.name, "time of day" if self.is_time_of_day else self.kind, detail)

    def format_values(self, decoded: Array, tolerance: float) -> list[str]:
        """Format `decoded` as dates. Return "" for NaN, and for a time of day, whose sine feature is not invertible."""
        return [self._format_date(value) if self.is_continuous and np.isfinite(value) else "" for value in decoded]

    def _format_date(self, seconds: float) -> str:
        for sentinel in self.sentinels:
            if abs(seconds - sentinel.replacement) <= _DECODING_TOLERANCE_SECONDS:
                return _format_seconds(sentinel.seconds, "D")
        return _format_seconds(seconds, "m" if DAILY_CYCLE in self.components else "D")

    @property
    def is_continuous(self) -> bool:
        return TREND in self.components

    def to_axis_values(self, decoded: Array) -> Array:
        return (1000 * decoded).astype("datetime64[ms]")

    def build_onnx_features(self, graph: Graph, input_name: str, missing_markers: Sequence[str]) -> list[Value]:
        seconds = graph.add_input(input_name, np.float64, [1])
        for start, end in (*self.missing_ranges, *_parse_date_markers(missing_markers)):
            is_after_start = seconds.apply_predicate("GreaterOrEqual", start)
            is_missing = is_after_start.apply_predicate("And", seconds.apply_predicate("Less", end))
            seconds = seconds.masked_fill(is_missing, np.nan)
        indicators = []
        for sentinel in self.sentinels:
            is_sentinel = ((seconds - sentinel.threshold) * sentinel.direction).apply_predicate("Greater", 0)
            seconds = seconds.masked_fill(is_sentinel, sentinel.replacement)
            indicators.append(is_sentinel.cast(np.float64))
        features = []
        for component in self.components:
            if component == TREND:
                features.append(seconds)
                continue
            period = PERIOD_SECONDS[component]
            angle = (seconds.apply_operator("Mod", period, fmod=1) * (2 * np.pi / period)).cast(np.float32)
            zero_or_nan = seconds * 0  # propagates a missing date, regardless of the runtime's result for sin(NaN)
            features += [angle.apply_operator(operator).cast(np.float64) + zero_or_nan for operator in ("Sin", "Cos")]
        return features + indicators


def _format_seconds(seconds: float, unit: str) -> str:
    """Format `seconds` since 1970, rounded to the `unit` "D" for a day or "m" for a minute."""
    unit_count = round(seconds / (60 if unit == "m" else dates.SECONDS_PER_DAY))
    return str(np.array(unit_count).astype(f"M8[{unit}]")).replace("T", " ")


def _center_century_on(seconds: Array) -> int | None:
    """Return the start of the 100 years that are centered on `seconds`, or None if there are no such years."""
    extremes = np.array([np.fmin.reduce(seconds), np.fmax.reduce(seconds)])
    if np.isnan(extremes).any():
        return None
    first_year, last_year = (1970 + extremes.astype(np.int64).astype("M8[s]").astype("M8[Y]").astype(int)).tolist()
    return center_century(first_year, last_year)


def _parse_date_markers(markers: Sequence[str]) -> list[TimeRange]:
    """Return a range of one second for each missing-value marker that is a date in only one way, and no number."""
    ranges = []
    for date_text, time in map(dates.split_datetime, markers):
        midnights = {dates.parse_date(date_text, order) for order in (dates.DAY_FIRST, dates.MONTH_FIRST)}
        candidates = [midnight for midnight in midnights if midnight is not None]
        if len(candidates) == 1 and not date_text.isdigit():
            start = candidates[0] + time.seconds
            ranges.append((start, start + 1))
    return ranges


def _mask_missing_dates(seconds: Array, ranges: Sequence[TimeRange]) -> Array:
    """Return `seconds` with NaN for each value in one of `ranges`."""
    for start, end in ranges:
        if (is_missing := (seconds >= start) & (seconds < end)).any():
            seconds = np.where(is_missing, np.nan, seconds)
    return seconds
