"""Sentinel dates, such as 9999-12-31 for "no end date", which would dominate the scale of a column's trend."""

from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array, find_unique
from nntrain.io.dates import SECONDS_PER_DAY

MAX_SENTINEL_DATES = 3  # at each end of a column
MIN_GAP_DAYS = 3652
MIN_GAP_FRACTION = 0.25  # of the range of the ordinary dates

_FIRST_PLAUSIBLE_DAY, _LAST_PLAUSIBLE_DAY = np.array(["1754-01-01", "2199-12-30"], "M8[D]").astype(int).tolist()
_MAX_DAY = 1e10
# The first and last days of the usual sentinels: the implausible years, and the turns of 1900, 1970 and 2100.
_SENTINEL_DAY_RANGES = [
    (-_MAX_DAY, _FIRST_PLAUSIBLE_DAY - 1),
    *((day - 2, day) for day in np.array(["1900", "1970", "2100"], "M8[D]").astype(int).tolist()),
    (_LAST_PLAUSIBLE_DAY + 1, _MAX_DAY),
]

type TimeRange = tuple[float, float]
"""The start and the exclusive end of an interval, in seconds since 1970."""


class Sentinel(NamedTuple):
    """Dates at or beyond `seconds` are encoded as `replacement`, a day past the ordinary dates, and an indicator."""

    seconds: float
    replacement: float

    @property
    def direction(self) -> int:
        """1 for a sentinel after the ordinary dates, and -1 for one before them."""
        return 1 if self.seconds > self.replacement else -1

    @property
    def threshold(self) -> float:
        """The time beyond which, in `direction`, a date is this sentinel. The margin allows for times and offsets."""
        plausible_limit = SECONDS_PER_DAY * (_LAST_PLAUSIBLE_DAY if self.direction > 0 else _FIRST_PLAUSIBLE_DAY)
        threshold = self.seconds - 2 * self.direction * SECONDS_PER_DAY
        is_limit_between = (plausible_limit - self.replacement) * (threshold - plausible_limit) > 0
        return plausible_limit if is_limit_between else threshold

    def match_values(self, seconds: Array) -> Array:
        return self.direction * (seconds - self.threshold) > 0


def replace_sentinels(seconds: Array, sentinels: tuple[Sentinel, ...]) -> Array:
    for sentinel in sentinels:
        seconds = np.where(sentinel.match_values(seconds), sentinel.replacement, seconds)
    return seconds


def find_sentinels(seconds: Array) -> tuple[Sentinel, ...]:
    """Return the sentinels of the training values `seconds`: at most one before and one after the ordinary dates.

    A sentinel is in an implausible year or at the turn of a year, and a wide gap separates it from the ordinary dates.
    """
    extremes = np.array([np.fmin.reduce(seconds), np.fmax.reduce(seconds)]) // SECONDS_PER_DAY
    if np.isnan(extremes).any() or not (_is_implausible(extremes) | _is_turn_of_year(extremes)).any():
        return ()
    days = find_unique(np.floor(seconds[~np.isnan(seconds)] / SECONDS_PER_DAY))
    is_candidate = _is_implausible(days)
    if _is_turn_of_year(days).mean() <= 0.5:  # in annual data, every date is at the turn of a year
        is_candidate |= _is_turn_of_year(days)
    if is_candidate.all():
        return ()
    min_gap = max(MIN_GAP_DAYS, MIN_GAP_FRACTION * np.ptp(days[~is_candidate]))
    sentinels = (_find_outermost(days[::step], is_candidate[::step], min_gap) for step in (1, -1))
    return tuple(filter(None, sentinels))


def find_unseen_sentinel_ranges(trend: Array, sentinels: tuple[Sentinel, ...]) -> tuple[TimeRange, ...]:
    """Return the ranges of usual sentinels that are far from the training `trend` and match none of its `sentinels`."""
    first, last = np.fmin.reduce(trend), np.fmax.reduce(trend)
    min_gap = max(MIN_GAP_DAYS * SECONDS_PER_DAY, MIN_GAP_FRACTION * (last - first))
    ranges = [(start * SECONDS_PER_DAY, (end + 1) * SECONDS_PER_DAY) for start, end in _SENTINEL_DAY_RANGES]
    return tuple(
        (start, end)
        for start, end in ranges
        if max(start - last, first - end) > min_gap
        and not any(sentinel.match_values(np.array([start, end])).any() for sentinel in sentinels)
    )


def _find_outermost(days: Array, is_candidate: Array, min_gap: float) -> Sentinel | None:
    """Return a sentinel for the leading candidates of the distinct, sorted `days`, if a gap over `min_gap` follows."""
    for count in range(min(MAX_SENTINEL_DATES, int(is_candidate.argmin())), 0, -1):
        sentinel_day, ordinary_day = days[count - 1], days[count]
        if abs(sentinel_day - ordinary_day) > min_gap:
            replacement_day = ordinary_day + np.sign(sentinel_day - ordinary_day)
            return Sentinel(float(sentinel_day * SECONDS_PER_DAY), float(replacement_day * SECONDS_PER_DAY))
    return None


def _is_implausible(days: Array) -> Array:
    return (days < _FIRST_PLAUSIBLE_DAY) | (days > _LAST_PLAUSIBLE_DAY)


def _is_turn_of_year(days: Array) -> Array:
    """Return whether each of `days` is December 30 or 31, or January 1."""
    earlier_years, later_years = ((days + shift).astype(np.int64).astype("M8[D]").astype("M8[Y]") for shift in (-1, 2))
    return earlier_years != later_years
