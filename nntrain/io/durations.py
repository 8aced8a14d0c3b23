"""Parsing of elapsed times to seconds: "48:51", "1:02:03", "0 days 00:15:00", "1h 30m" and ISO 8601's "PT15M"."""

import re

from nntrain.patterns import compile_lazily, contains_digit

SECONDS_PER_UNIT = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86_400.0),
    **dict.fromkeys(("w", "week", "weeks"), 604_800.0),
}

_NUMBER = r"\d+(?:\.\d+)?"
_CLOCK_PATTERN = compile_lazily(
    r"(?:(?P<days>[+-]?\d+)(?: days?,? | ?d |\.(?=\d+:\d\d:)))?(?P<sign>[+-]?)"
    r"(?P<first>\d+):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?(?P<fraction>[.,]\d+)?"
)
_TERM_PATTERN = compile_lazily(rf"({_NUMBER}) ?({'|'.join(SECONDS_PER_UNIT)})(?![a-z])\.?,? ?")
_TERMS_PATTERN = compile_lazily(rf"[+-]?(?:{_TERM_PATTERN.pattern})+")
_ISO_PATTERN = compile_lazily(rf"(-?)P((?:{_NUMBER}[WD])*)(?:T((?:{_NUMBER}[HMS])+))?")
_MAX_LENGTH = 60


def parse_duration(cell: str, is_hours_first: bool = False) -> float | None:
    """Return the seconds in `cell`, or None if it is not a duration.

    Two fields are minutes and seconds, or hours and minutes if `is_hours_first` is set or days precede them.
    """
    if len(cell) > _MAX_LENGTH or not contains_digit(cell):
        return None
    if clock := _CLOCK_PATTERN.fullmatch(cell):
        return _convert_clock_fields(clock, is_hours_first)
    if iso := _ISO_PATTERN.fullmatch(cell):
        cell = "".join(iso.groups("")).lower()
    elif not re.search(r"\d[A-Z]", cell):  # "3D" and "5M" are labels or magnitudes
        cell = cell.lower()
    if not _TERMS_PATTERN.fullmatch(cell):
        return None
    seconds = sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in _TERM_PATTERN.findall(cell))
    return -seconds if cell.startswith("-") else seconds


def _convert_clock_fields(clock: re.Match[str], is_hours_first: bool) -> float:
    seconds = float(60 * int(clock["first"]) + int(clock["second"]))
    if clock["third"]:
        seconds = 60 * seconds + int(clock["third"])
    seconds += float((clock["fraction"] or "0").replace(",", "."))
    if not clock["third"] and (is_hours_first or clock["days"]):
        seconds *= 60
    # The sign of the days does not apply to the other fields: "-1 days +23:45:00" is -15 minutes.
    return int(clock["days"] or 0) * SECONDS_PER_UNIT["days"] + (-seconds if clock["sign"] == "-" else seconds)
