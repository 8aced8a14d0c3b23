"""Selects the 100-year window of a column's two-digit years, from its values only and never from today's date."""

from collections.abc import Collection
from itertools import pairwise

from nntrain.io.dates import expand_year
from nntrain.patterns import compile_lazily

_LAST_RECENT_YEAR = 29  # a column that ends by this year is in the 2000s
_LAST_FUTURE_YEAR = 49  # so is one that starts by `_LAST_RECENT_YEAR` and ends by this year
_LAST_POSSIBLE_YEAR = 68  # a later year is in the 1900s
_ANCHOR_YEARS = range(1901, 2099)  # excludes sentinels
_BIRTH_NAME_PATTERN = compile_lazily(r"(?i)birth|(^|[\W_])(born|dob)($|[\W_])")


def center_century(first_year: int, last_year: int) -> int | None:
    """Return the start of the 100 years that are centered on `first_year` to `last_year`, or None if none fit."""
    unused_count = 99 - (last_year - first_year)
    return first_year - unused_count // 2 if unused_count >= 0 else None


def infer_century_start(written_years: Collection[str], column_name: str) -> int | None:
    """Return the start of the window for the distinct two- and four-digit `written_years`, or None if it is ambiguous.

    On the circle of the years modulo 100, the column starts after the widest gap. It is in the century of its
    four-digit years, if it has any.
    """
    anchors = [int(year) for year in written_years if int(year) in _ANCHOR_YEARS]
    years = sorted({int(year) for year in written_years if len(year) == 2} | {year % 100 for year in anchors})
    gaps = sorted((end - start, end % 100) for start, end in pairwise([*years, years[0] + 100]))
    widest_gap, first = gaps[-1]
    last = first + 100 - widest_gap
    if anchors:
        first_year = expand_year(first, sorted(anchors)[(len(anchors) - 1) // 2] - 99)
    else:
        is_gap_distinct = widest_gap > 50 or widest_gap >= 2 * gaps[-2][0]
        century = _infer_century(first, last, column_name) if is_gap_distinct else None
        if century is None:
            return None
        first_year = century + first
    return center_century(first_year, first_year + last - first)


def _infer_century(first: int, last: int, column_name: str) -> int | None:
    """Return the century of `first` for a column of the years `first` to `last`, or None. `last` may exceed 99."""
    if last >= 100:
        return 1900 if last - 100 <= _LAST_FUTURE_YEAR else None
    if last <= _LAST_RECENT_YEAR:
        return 2000
    if first > _LAST_RECENT_YEAR or last > _LAST_POSSIBLE_YEAR or _BIRTH_NAME_PATTERN.search(column_name):
        return 1900
    return 2000 if last <= _LAST_FUTURE_YEAR else None
