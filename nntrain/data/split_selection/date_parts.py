"""Finds the columns that together hold a date, such as `year`, `month` and `day`."""

from collections.abc import Sequence
from itertools import takewhile

from nntrain.data.split_selection.sample import SampledColumn
from nntrain.patterns import compile_lazily

# The subdivisions of a year, in order of preference. A day may continue with the hour and the minute.
_CALENDARS = (("month", "day"), ("day_of_year",), ("week",), ("quarter",))
_UNIT_PATTERNS = {
    "day_of_year": "day_?of_?year|doy|yday",
    "day": "day_?of_?month|day|dy|dd",
    "week": "week_?of_?year|week(_?(no|num|number))?|wk",
    "year": "year|yr|yyyy|yy",
    "quarter": "quarter|qtr",
    "month": "month|mnth|mon|mo|mm",
    "hour": "hour|hr|hh",
    "minute": "minute",
}
_UNIT_NAME = compile_lazily(
    "(^|_)(" + "|".join(f"(?P<{unit}>{pattern})" for unit, pattern in _UNIT_PATTERNS.items()) + ")(_|$)"
)


def parse_date_part_name(column: SampledColumn) -> tuple[str, str] | None:
    """Return the rest of the name of `column` and its calendar unit, such as ("sale", "month") for `SaleMonth`."""
    name = column.normalized_name
    if not (match := _UNIT_NAME.search(name)):
        return None
    return name[: match.start()] + name[match.end() :], next(unit for unit in _UNIT_PATTERNS if match[unit])


def find_date_parts(columns: Sequence[SampledColumn]) -> list[list[SampledColumn]]:
    """Return each list of `columns` that has a year and its subdivisions, with names that differ only in the unit."""
    parts_by_stem: dict[str, dict[str, SampledColumn]] = {}
    for column in columns:
        if (column.kind == "number" or column.has_period_labels) and (parsed := parse_date_part_name(column)):
            stem, unit = parsed
            parts_by_stem.setdefault(stem, {})[unit] = column
    dates = []
    for parts in parts_by_stem.values():
        calendar = next((units for units in _CALENDARS if units[0] in parts), None)
        if calendar and "year" in parts:
            has_days = calendar[-1].startswith("day")
            units = ("year", *calendar, *(("hour", "minute") if has_days else ()))
            dates.append([parts[unit] for unit in takewhile(parts.__contains__, units)])
    return dates
