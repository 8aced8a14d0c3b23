"""Detects sentinel numbers, such as -999 for "not measured", which would otherwise be read as values."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nntrain.dataset import Array, find_unique
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.parser import mask_missing_values

MAX_SENTINEL = -99
MAX_SENTINEL_COUNT = 3  # of one column, such as -999 for "not asked" and -998 for "refused"
MIN_SPACING_RATIO = 10  # of the gap above a sentinel to the median gap between ordinary values, which rejects a grid

_CONVENTIONAL_PATTERN = compile_lazily(r"-(9{2,}(\.9+)?|9{2,}[78]|7{3,}|8{3,}|999\.25|3276[78])")
_ROUND_PATTERN = compile_lazily(r"-([2-9]00|[1-9]0{3,6})")  # not -100, which is a total loss in percent


def detect_sentinels(columns: Sequence[Array] | Array, shared: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """Return the sentinels of each of the number `columns` of a file, whose other columns have the sentinels `shared`.

    A conventional number, such as -999, is a sentinel if it is isolated below the other values of one column. A round
    number, such as -200, must be isolated in two. Either then applies to every column in which it would be isolated,
    so that it is also a missing value in rows that are read later.
    """
    if isinstance(columns, np.ndarray) and np.fmin.reduce(columns, axis=None, initial=0) > MAX_SENTINEL:
        return [()] * len(columns)
    counts = Counter(marker for values in columns for marker in _find_isolated_minima(values))
    found = [marker for marker, count in counts.items() if count > 1 or _CONVENTIONAL_PATTERN.fullmatch(marker)]
    markers = list(dict.fromkeys([*shared, *found]))
    return [_select_isolated_markers(values, markers) if markers else () for values in columns]


def _select_isolated_markers(values: Array, markers: Sequence[str]) -> tuple[str, ...]:
    ordinary = mask_missing_values(values, markers)
    distinct = find_unique(ordinary[np.isfinite(ordinary)])
    return tuple(marker for marker in markers if _is_isolated(float(marker), distinct))


def _find_isolated_minima(values: Array) -> list[str]:
    """Return the lowest distinct `values` that look like sentinels, if a wide gap separates them from the others."""
    minimum = np.fmin.reduce(values, initial=0)
    if minimum > MAX_SENTINEL or not _is_candidate(_format_marker(minimum)):
        return []
    distinct = find_unique(values[np.isfinite(values)])
    markers = list(map(_format_marker, distinct[:MAX_SENTINEL_COUNT]))
    for count in range(len(markers), 0, -1):
        if all(map(_is_candidate, markers[:count])) and _is_isolated(distinct[count - 1], distinct[count:]):
            return markers[:count]
    return []


def _is_candidate(marker: str) -> bool:
    return bool(_CONVENTIONAL_PATTERN.fullmatch(marker) or _ROUND_PATTERN.fullmatch(marker))


def _is_isolated(number: float, ordinary: Array) -> bool:
    """Return whether `number` is far below the ascending, distinct `ordinary` values, or they are never negative."""
    if not len(ordinary):
        return False
    ordinary = ordinary.astype(float)
    gap = ordinary[0] - number
    spacings = np.sort(np.diff(ordinary))
    is_far = gap > ordinary[-1] - ordinary[0]
    is_off_grid = not len(spacings) or gap > MIN_SPACING_RATIO * spacings[len(spacings) // 2]
    is_conventional = bool(_CONVENTIONAL_PATTERN.fullmatch(_format_marker(number)))
    return bool((is_far or ordinary[0] >= 0) and (is_off_grid or is_conventional))


def _format_marker(number: float) -> str:
    """Return `number` without the rounding error of a float32 source."""
    return f"{float(number):.7g}" if number != np.floor(number) else f"{float(number):.0f}"
