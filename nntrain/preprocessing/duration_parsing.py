"""Converts a column of durations, typed or text, to numbers in one unit, and distinguishes it from times of day."""

import numpy as np

from nntrain.dataset import Array
from nntrain.io.dates import parse_time
from nntrain.io.durations import SECONDS_PER_UNIT, parse_duration
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.digit_strings import has_few_levels, split_words
from nntrain.preprocessing.parser import ColumnParser

STORED_UNIT = "stored"
"""The `data.duration_unit` that keeps the integers of a typed column, whatever their resolution."""

_DURATION_WORD_PATTERN = compile_lazily(
    r"\b(duration|elapsed|length|runtime|laptime|downtime|uptime|pace|lap|split|wait|waiting|spent|taken|delay|worked|"
    r"hours|hrs|minutes|mins|seconds|secs|(run|race|chip|net|gun|play|talk|hold|handle|travel|total) time)\b"
)
_HOURS_WORD_PATTERN = compile_lazily(r"\b(hours|hrs|hh? mm$)\b")
_PLAIN_NUMBER_PATTERN = compile_lazily(r"[+-]?\d+(?:\.\d+)?")


def choose_duration_unit(name: str) -> str:
    """Return the default unit for the durations of the training column `name`."""
    return "hours" if _HOURS_WORD_PATTERN.search(split_words(name)) else "seconds"


def convert_timedeltas(cells: Array, unit: str) -> Array:
    """Return the timedelta64 `cells` as floats in `unit`, with NaN for NaT."""
    if unit == STORED_UNIT:
        return np.where(np.isnat(cells), np.nan, cells.view(np.int64))
    return cells / np.timedelta64(1, "s") / SECONDS_PER_UNIT[unit]


def contains_durations(cells: list[str]) -> bool:
    return any(parse_duration(cell) is not None for cell in cells)


def parse_duration_text(parser: ColumnParser, name: str, unit: str) -> tuple[Array, Array]:
    """Return the text column `name` as numbers in `unit` (NaN if missing), and the indices of its invalid rows.

    A plain number is already in `unit`.
    """
    labels = parser.get_text(name).labels
    unit_seconds = SECONDS_PER_UNIT[unit]
    is_hours_first = unit_seconds >= SECONDS_PER_UNIT["hours"]

    def parse_label(label: str) -> float:
        if _PLAIN_NUMBER_PATTERN.fullmatch(label):
            return float(label)
        seconds = parse_duration(label, is_hours_first)
        return np.inf if seconds is None else seconds / unit_seconds

    numbers = {label: parse_label(label) for label in parser.drop_missing_cells(labels.names)}
    values = np.array([numbers.get(label, np.nan) for label in labels.names])[labels.codes]
    return values, np.flatnonzero(np.isinf(values))


def is_duration_text(parser: ColumnParser, name: str) -> bool:
    """Return whether the training column `name` holds durations, as opposed to times of day or a few labels."""
    cells = parser.get_text(name)
    if not contains_durations(parser.sample_cells(cells)):
        return False
    labels = parser.drop_missing_cells(cells.labels.names)
    clock_labels = [label for label in labels if ":" in label]
    if not clock_labels:  # beside "1h 30m", the unit of a plain number is unknown
        is_valid = all(label == "0" or parse_duration(label) is not None for label in labels)
        return is_valid and not has_few_levels(len(labels), len(cells))
    times = [parse_time(label) for label in clock_labels]
    if None not in times and 2 * len(times) > len(labels) and not _DURATION_WORD_PATTERN.search(split_words(name)):
        hours = [time.seconds / SECONDS_PER_UNIT["hours"] for time in times if time]
        if min(hours) >= 4 or max(hours) >= 12:  # times of day are rarely confined to the night and the morning
            return False
    return all(_PLAIN_NUMBER_PATTERN.fullmatch(label) or parse_duration(label) is not None for label in labels)
