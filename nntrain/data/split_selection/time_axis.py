"""Finds the column along which the target is serially dependent, also in a shuffled file or in a panel."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from nntrain.data.duplicates import count_repeats
from nntrain.data.split_selection.date_parts import find_date_parts
from nntrain.data.split_selection.sample import (
    RowSample,
    SampledColumn,
    correlate_pairs,
    count_distinct,
    pair_within_keys,
    sort_rows,
    standardize,
)
from nntrain.data.time_columns import combine_time_parts
from nntrain.dataset import Array
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.column_types.date import PERIOD_SECONDS, DateColumn

MIN_DISTINCT_TIMES = 8
MIN_DATED_FRACTION = 0.5
MAX_CANDIDATES = 5
MAX_SERIES_KEYS = 8
MIN_SERIES_LENGTH = 3
MIN_REGULAR_FRACTION = 0.7  # business days have one longer gap in five
MIN_UNEXPLAINED_FRACTION = 0.2  # of the target's variance; a smaller residual needs `MIN_EXPLAINED_CORRELATION`
MIN_EXPLAINED_CORRELATION = 0.3
TREND_DEGREE = 3
MIN_INPUT_AUTOCORRELATION = 0.8
MIN_WALK_AUTOCORRELATION = 0.7
MIN_WALK_ROWS = 60
MIN_RUNS_PER_CLASS = 5
WALK_GROWTH_RANGE = (1.4, 3.0)  # see `_is_random_walk`

_TIME_NAME = compile_lazily(
    r"(^|_)(timestamp|datetime|date|unix|unixtime|ts)(_|$)|(^|_)(year|created|updated|at)$|^(t|time|timestep|time_step"
    r"|step|tick|epoch|period|yr|yearmonth|year_month|yyyymm|quarter|month|week|day|hour|minute)"
    r"(_?(index|idx|id|no|nr|num|number))?$"
)
_ATTRIBUTE_NAME = compile_lazily(
    r"birth|born|(^|_)(dob|yob|model|vintage)(_|$)|buil[dt]|construct|manufactur|founded|renovat|expir"
)
_CYCLE_LENGTHS = {"quarter": 4, "month": 12, "hour": 24, "day": 31, "week": 53, "minute": 60}


class TimeAxis(NamedTuple):
    """The `times` of the sampled rows, from the columns `names`, or their positions in the file if there is none."""

    names: Sequence[str]
    times: Array
    correlation: float  # of the target between consecutive rows


def find_named_axis(sample: RowSample) -> TimeAxis | None:
    """Return the date or time-named column with the strongest serial dependence of the target, or None."""
    candidates = list(islice(filter(is_time_candidate, sample.columns), MAX_CANDIDATES))
    if not any(column.kind == "date" for column in candidates):
        for parts in find_date_parts(sample.columns)[:MAX_CANDIDATES]:
            seconds = PERIOD_SECONDS["year"] * combine_time_parts([part.values for part in parts])
            date = SampledColumn(parts[0].name, "date", seconds, is_input=False)
            if is_time_candidate(date) and (correlation := _measure_serial_dependence(sample, date)):
                return TimeAxis([part.name for part in parts], seconds, correlation)
    axes = (
        TimeAxis([column.name], column.values, correlation)
        for column in candidates
        if (correlation := _measure_serial_dependence(sample, column))
    )
    return max(axes, key=lambda axis: (not _is_cyclic(axis.names[0], axis.times), axis.correlation), default=None)


def find_unnamed_axis(sample: RowSample, are_columns_named: bool) -> TimeAxis | None:
    """Return a counter among the inputs, or the row order if inputs encode it, along which the target is a walk."""
    if len(sample) < MIN_WALK_ROWS:
        return None
    inputs = [column for column in sample.get_inputs("number") if not np.isnan(column.values).any()]
    counters = (column for column in inputs if _may_be_counter(column, sample.is_classification))
    for column in islice(counters, MAX_CANDIDATES):
        order = np.argsort(column.values)
        if correlation := _measure_walk(sample, order, column.values[order]):
            return TimeAxis([column.name] if are_columns_named else [], column.values, correlation)
    if sample.is_classification or any(_is_monotonic(column.values) for column in inputs):  # sorted, but not by time
        return None
    rows = np.arange(len(sample))
    if (correlation := _measure_walk(sample, rows, rows)) and any(
        correlate_pairs(values[:, None], (rows[:-1], rows[1:])) >= MIN_INPUT_AUTOCORRELATION
        for values in sample.numeric_inputs.T
    ):
        return TimeAxis([], rows.astype(float), correlation)
    return None


def is_time_candidate(column: SampledColumn) -> bool:
    """Return whether `column` may hold the time of an observation. A birth date, for example, is an attribute."""
    name = column.normalized_name
    if _is_continuous_time(column):
        return False
    is_time = column.kind == "date" or (column.kind == "number" and bool(_TIME_NAME.search(name)))
    return is_time and not _ATTRIBUTE_NAME.search(name)


def _is_continuous_time(column: SampledColumn) -> bool:
    """Return whether `column` may be the argument of a curve to fit, which is a time axis only for a random walk."""
    return column.kind == "number" and column.normalized_name in ("t", "time") and not column.is_discrete


def _is_cyclic(name: str, times: Array) -> bool:
    """Return whether `name` denotes a calendar cycle and `times` are within its length, such as months up to 12."""
    return any(name.lower().startswith(unit) and np.nanmax(times) <= length for unit, length in _CYCLE_LENGTHS.items())


def _measure_serial_dependence(sample: RowSample, column: SampledColumn) -> float:
    """Return the largest significant correlation of the target between rows that are consecutive in `column`.

    A smooth trend or season counts only in a regular or chronological series. Elsewhere it is an ordinary effect.
    """
    is_dated = ~np.isnan(column.values)
    if is_dated.mean() < MIN_DATED_FRACTION or count_distinct(column.values) < MIN_DISTINCT_TIMES:
        return 0.0
    times = column.values
    order = sort_rows(times)
    series_keys = list(_iter_series_keys(sample, column))
    if _is_cyclic(column.name, times) and not any(_is_panel(times, keys) for keys in series_keys):
        return 0.0
    features = sample.numeric_inputs[:, [other is not column for other in sample.get_inputs("number")]]
    is_series = _is_regular(times[order]) or (column.kind == "date" and _is_monotonic(times[is_dated]))
    if is_series:
        residuals = [sample.response, _compute_residuals(sample.response, features)]
    else:
        residuals = [_compute_residuals(sample.response, np.hstack([_compute_smooth_features(column), features]))]
    correlations = [correlate_pairs(values, (order[:-1], order[1:])) for values in residuals]
    for keys in series_keys:
        first, second = pair_within_keys(order, keys)
        is_later = times[first] < times[second]
        pairs = first[is_later], second[is_later]
        correlations += [correlate_pairs(_center_by_key(values, keys), pairs) for values in residuals]
    is_explained = np.mean(residuals[0] ** 2) < MIN_UNEXPLAINED_FRACTION * np.mean(sample.response**2)
    return 0.0 if is_explained and max(correlations) < MIN_EXPLAINED_CORRELATION else max(correlations)


def _iter_series_keys(sample: RowSample, time_column: SampledColumn) -> Iterator[Array]:
    """Yield the codes of the discrete columns, and of their combinations, that may identify the series of a panel."""
    candidates = (column for column in sample.columns if column.is_discrete and not is_time_candidate(column))
    all_codes = (_encode(column.values) for column in candidates if column is not time_column)
    max_code = len(sample) // MIN_SERIES_LENGTH
    combined = None
    for codes in islice((codes for codes in all_codes if 0 < codes.max() < max_code), MAX_SERIES_KEYS):
        yield codes
        if combined is None:
            combined = codes
        elif (product := _encode(combined * len(sample) + codes)).max() < max_code:
            combined = product
            yield combined


def _encode(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def _is_panel(times: Array, keys: Array) -> bool:
    """Return whether each series of `keys` has one row for nearly each of `times`."""
    cell_count = (keys.max() + 1) * count_distinct(times)
    return not count_repeats(keys * len(times) + _encode(times)) and len(times) >= MIN_REGULAR_FRACTION * cell_count


def _is_regular(sorted_times: Array) -> bool:
    """Return whether most of the distinct `sorted_times` are evenly spaced, and have the same number of rows."""
    distinct_times, row_counts = np.unique(sorted_times, return_counts=True)
    gaps = np.diff(distinct_times)
    is_even = np.abs(gaps / np.sort(gaps)[len(gaps) // 2] - 1) <= 0.15  # months differ in length
    return bool(min(is_even.mean(), np.bincount(row_counts).max() / len(row_counts)) >= MIN_REGULAR_FRACTION)


def _is_monotonic(values: Array) -> bool:
    steps = np.diff(values, axis=0)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _compute_smooth_features(column: SampledColumn) -> Array:
    """Return the (rows, features) polynomial trend of `column` and, for a date, its calendar cycles."""
    trend = standardize(column.values[:, None])[:, 0]
    features = [trend**power for power in range(1, TREND_DEGREE + 1)]
    if column.kind == "date":
        features += DateColumn(column.name, components=tuple(PERIOD_SECONDS)).compute_numeric_features(column.values)
    return np.nan_to_num(np.array(features).T)


def _compute_residuals(response: Array, features: Array) -> Array:
    """Return the residuals of a linear regression of the centered `response` on `features`."""
    design = features - features.mean(axis=0, dtype=float)
    gram = design.T @ design + 1e-9 * len(design) * np.eye(design.shape[1])
    return response - design @ np.linalg.solve(gram, design.T @ response)


def _center_by_key(values: Array, keys: Array) -> Array:
    sums = np.array([np.bincount(keys, column) for column in values.T]).T
    return values - (sums / np.bincount(keys)[:, None])[keys]


def _may_be_counter(column: SampledColumn, is_classification: bool) -> bool:
    is_sorted_axis = not is_classification and _is_monotonic(column.values)
    return (column.is_discrete or is_sorted_axis or _is_continuous_time(column)) and not count_repeats(column.values)


def _measure_walk(sample: RowSample, order: Array, times: Array) -> float:
    """Return the autocorrelation of the target if its rows in `order` are a random walk at `times`, and otherwise 0.

    Classes must alternate in long runs, which a file that is sorted by class does not.
    """
    correlation = correlate_pairs(sample.response, (order[:-1], order[1:]))
    if correlation < MIN_WALK_AUTOCORRELATION:
        return 0.0
    if sample.is_classification:
        labels = sample.targets[order, 0]
        is_walk = int(np.count_nonzero(np.diff(labels))) >= MIN_RUNS_PER_CLASS * count_distinct(labels)
    else:
        values = sample.response[order, 0]
        is_walk = not _is_monotonic(values) and _is_random_walk(values, times)
    return correlation if is_walk else 0.0


def _is_random_walk(values: Array, times: Array) -> bool:
    """Return whether the error of interpolating `values` grows with the gap as it does for a random walk.

    Doubling the gap doubles the squared error of a walk. The factor is 1 for noise, and 16 for a smooth function. The
    mean is trimmed, to ignore the jumps of a step function.
    """
    errors = []
    for gap in (1, 2, 4):
        before, center, after = slice(None, -2 * gap), slice(gap, -gap), slice(2 * gap, None)
        weights = (times[center] - times[before]) / (times[after] - times[before])
        squared_errors = (values[center] - (1 - weights) * values[before] - weights * values[after]) ** 2
        errors.append(np.sort(squared_errors)[: round(0.9 * len(squared_errors))].mean())
    low, high = WALK_GROWTH_RANGE
    return all(low * smaller < larger < high * smaller for smaller, larger in pairwise(errors))
