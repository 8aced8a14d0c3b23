"""The spellings of dates and times of day, parsed one cell at a time."""

import math
import re
from collections.abc import Iterable
from datetime import date
from functools import lru_cache
from typing import NamedTuple

from nntrain.patterns import compile_lazily

SECONDS_PER_DAY = 86_400.0
DAY_FIRST = "day_first"
MONTH_FIRST = "month_first"
YEAR_FIRST = "year_first"  # applies only to dates such as 24-01-31
POSIX_CENTURY_START = 1969

_MONTH_NAMES = "january february march april may june july august september october november december"
MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_TIME_PATTERN = compile_lazily(
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?\s?(?:(?P<meridiem>[ap])\.? ?m\.?)? ?"
    r"(?P<utc>z|utc|gmt)?(?:(?P<offset_sign>[+-])(?P<offset_hours>\d\d?)(?::?(?P<offset_minutes>\d\d))?)?"
    r"(?: ?[a-z]{1,3}[sde]t| utc)?"  # a zone abbreviation such as CEST, which does not identify an offset
    r"(?:\[[a-z_/-]+\])?"
)
_DOTTED_TIME_PATTERN = compile_lazily(r"\d\d\.\d\d\.\d\d")
_DATETIME_PATTERN = compile_lazily(
    r"(?P<date>.+?)(?:,? +(?:at )?|(?<=\d)t|(?<=\d{4}):)(?P<time>\d\d?:\d\d.*|\d\d\.\d\d\.\d\d)"
)
# Layouts that are rewritten for `_DATETIME_PATTERN`: C's ctime, ISO 8601's basic format, and an hour without minutes.
_DATETIME_REWRITES = [
    (compile_lazily(r"([a-z]{3} [a-z]{3}) +(\d\d?) (\d\d:\d\d:\d\d(?: \S+)?) (\d{4})"), r"\1 \2 \4 \3"),
    (compile_lazily(r"(\d{8})t(\d\d)(\d\d)(\d\d.*)"), r"\1 \2:\3:\4"),
    (compile_lazily(r"(.+ \d\d?) ?([ap]m)"), r"\1:00 \2"),
]
_SERIAL_DATE_PATTERN = compile_lazily(r"[2-5]\d{4}(?:[.,]\d+)?")  # spreadsheet serial dates from 1954 to 2064
_UNIX_EPOCH_SERIAL_DATE = 25_569
_MAX_DATE_LENGTH = 49
# Databases write a missing date as zeros, and a spreadsheet shows the serial date 0 as January 0, 1900.
_ZERO_DATE_PATTERN = compile_lazily(
    r"0+|(?=.*00)0+[-/.]0+[-/.]0+|0+[-/.]0?1[-/.](?:19)?00|0?1[-/.]0+[-/.](?:19)?00|1900[-/.]01[-/.]00"
)
_SHORT_DATE_PATTERN = compile_lazily(r"(?P<year>\d\d)([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)")
_SHORT_MONTH_PATTERN = compile_lazily(r"(?P<month>[a-z]{3,9})(?:-| ?')(?P<year>\d\d)", re.IGNORECASE)
_ISO_WEEK_PATTERN = compile_lazily(r"(?P<year>(?:19|20)\d\d)-?w(?P<week>\d\d)(?:-?(?P<weekday>\d))?")
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_SWAPPABLE_PATTERN = compile_lazily(_WEEKDAY + r"(?P<day>\d\d?)([-/])(?P<month>\d\d?)\2" + _YEAR)
_DATE_PATTERNS = [
    compile_lazily(pattern)
    for pattern in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        _SWAPPABLE_PATTERN.pattern,
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
        _WEEKDAY + r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[ /-]?(?P<month>[a-z]{3,9})[.,]?[ /-]?" + _YEAR,
        _WEEKDAY + r"(?P<month>[a-z]{3,9})\.?[ -](?:(?P<day>\d\d?)(?:st|nd|rd|th)?,? )?(?P<year>\d{4})",
        _WEEKDAY + r"(?P<month>[a-z]{3,9})\.?[ /-](?P<day>\d\d?)(?:, |[/-])" + _YEAR,
        r"(?P<year>\d{4})[ /-](?P<month>[a-z]{3,9})[ /-](?P<day>\d\d?)",
        r"(?P<year>\d{4})[年년] ?(?P<month>\d\d?)[月월] ?(?P<day>\d\d?)[日일]",
        _SHORT_MONTH_PATTERN.pattern,
        _ISO_WEEK_PATTERN.pattern,
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)",
        r"(?P<year>(?:19|20)\d\d|[29]999)(?P<month>\d\d)(?P<day>\d\d)",
    )
]


class TimeOfDay(NamedTuple):
    """The wall-clock `seconds` since midnight, and the `utc_offset` in seconds, which is NaN if it is not written."""

    seconds: float
    utc_offset: float = math.nan


MIDNIGHT = TimeOfDay(0.0)


@lru_cache(maxsize=1 << 17)
def parse_time(cell: str) -> TimeOfDay | None:
    """Parse `cell` as a time of day, or return None if it is not one."""
    match = _TIME_PATTERN.fullmatch(cell.replace(".", ":") if _DOTTED_TIME_PATTERN.fullmatch(cell) else cell.lower())
    if match is None:
        return None
    hour = int(match["hour"])
    minute = int(match["minute"])
    second = float((match["second"] or "0").replace(",", "."))
    meridiem = match["meridiem"]
    if hour > (12 if meridiem else 24) or minute > 59 or second >= 61:
        return None
    if meridiem:
        hour = hour % 12 + (12 if meridiem == "p" else 0)
    utc_offset = 0.0 if match["utc"] else math.nan
    if match["offset_sign"]:
        utc_offset = 3600 * int(match["offset_hours"]) + 60 * int(match["offset_minutes"] or 0)
        if match["offset_sign"] == "-":
            utc_offset = -utc_offset
    return TimeOfDay(3600 * hour + 60 * minute + second, utc_offset)


def split_datetime(cell: str) -> tuple[str, TimeOfDay]:
    """Split `cell` into its lowercase date text and its time. Without a valid time, the whole cell is the date text."""
    cell = cell.lower()
    if (match := _DATETIME_PATTERN.fullmatch(cell)) and (time := parse_time(match["time"])):
        return match["date"], time
    for pattern, template in _DATETIME_REWRITES:
        if (match := pattern.fullmatch(cell)) and _DATETIME_PATTERN.fullmatch(rewritten := match.expand(template)):
            return split_datetime(rewritten)
    return cell, MIDNIGHT


@lru_cache(maxsize=1 << 16)
def _match_date(date_text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(date_text) for pattern in _DATE_PATTERNS)), None)


def is_short_date(date_text: str) -> bool:
    """Return whether `date_text` is three numbers of which the first may be a two-digit year, as in 24-01-31."""
    return _SHORT_DATE_PATTERN.fullmatch(date_text) is not None


def is_short_month(cell: str) -> bool:
    """Return whether `cell` is a word and two digits, which is how a spreadsheet shows a month: Jan-24."""
    return _SHORT_MONTH_PATTERN.fullmatch(cell) is not None


def are_days_without_year(cells: Iterable[str]) -> bool:
    """Return whether the numbers in `cells` such as Jan-24 span the days of a month, so that they are not years."""
    numbers = [int(cell[-2:]) for cell in cells if is_short_month(cell)]
    return 1 <= min(numbers) <= 10 and 28 <= max(numbers) <= 31


def find_date_fields(date_text: str, order: str) -> tuple[str, str, str] | None:
    """Return the year, month and day of `date_text` in `order` as written, or None for another spelling or zeros."""
    match = (order == YEAR_FIRST and _SHORT_DATE_PATTERN.fullmatch(date_text)) or _match_date(date_text)
    if not match or _ZERO_DATE_PATTERN.fullmatch(date_text):
        return None
    if match.re.pattern == _ISO_WEEK_PATTERN.pattern:
        return _convert_iso_week(match)
    year, month, day = match["year"], match["month"], match.groupdict().get("day") or "1"
    if match.re.pattern != _SWAPPABLE_PATTERN.pattern or order == DAY_FIRST:
        return year, month, day
    return (year, day, month) if order == MONTH_FIRST else None


def _convert_iso_week(match: re.Match[str]) -> tuple[str, str, str] | None:
    try:
        day = date.fromisocalendar(int(match["year"]), int(match["week"]), int(match["weekday"] or 1))
    except ValueError:
        return None
    return str(day.year), str(day.month), str(day.day)


def expand_year(year: int, century_start: int) -> int:
    """Return the year from `century_start` to `century_start + 99` that has the last two digits of `year`."""
    return century_start + (year - century_start) % 100


@lru_cache(maxsize=1 << 17)
def parse_date(date_text: str, order: str, century_start: int = POSIX_CENTURY_START) -> float | None:
    """Return the seconds from 1970 to `date_text`, NaN for a date of zeros, or None if it is invalid in `order`."""
    fields = find_date_fields(date_text, order)
    if fields is None:
        if _SERIAL_DATE_PATTERN.fullmatch(date_text):
            return float(round((float(date_text.replace(",", ".")) - _UNIX_EPOCH_SERIAL_DATE) * SECONDS_PER_DAY))
        return math.nan if _ZERO_DATE_PATTERN.fullmatch(date_text) else None
    year, month, day = fields
    year_number = expand_year(int(year), century_start) if len(year) == 2 else int(year)
    month_number = int(month) if month.isdigit() else MONTH_NUMBERS.get(month, 0)
    try:
        return (date(year_number, month_number, int(day)) - date(1970, 1, 1)).days * SECONDS_PER_DAY
    except ValueError:
        return None


def is_date_string(cell: str) -> bool:
    """Return whether `cell` is a date, with an optional time, in any date order."""
    if len(cell) > _MAX_DATE_LENGTH:
        return False
    date_text, _ = split_datetime(cell)
    return any(parse_date(date_text, order) is not None for order in (DAY_FIRST, MONTH_FIRST, YEAR_FIRST))
