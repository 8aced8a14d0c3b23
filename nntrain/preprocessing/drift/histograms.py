"""Histograms of many statistics at once, with bins at the quantiles of the training rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from nntrain.dataset import Array

QUANTILE_LEVELS = np.array([0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.98])
MIN_TIE_FRACTION = 0.02  # a value that is this frequent has a bin of its own
MIN_NON_MODAL_ROWS = 20
CHUNK_VALUES = 1 << 16


def sort_statistics(values: Array) -> Array:
    """Return the (rows, statistics) `values` with each statistic sorted by itself, and NaN last."""
    ordered = values.copy("F")
    ordered.sort(axis=0)
    return ordered


def choose_edges(ordered: Array) -> Array:
    """Return the ascending (statistics, edges) bin edges for `ordered` from `sort_statistics`, padded with infinity.

    An edge is halfway between two distinct values, so rounding cannot move a frequent value to another bin.
    """
    edges = np.sort(np.concatenate([_choose_chunk_edges(chunk) for _, chunk in _iter_chunks(ordered)]))
    edges[:, 1:][edges[:, 1:] == edges[:, :-1]] = np.inf
    edges.sort()
    return np.ascontiguousarray(edges[:, : np.isfinite(edges).sum(axis=1).max(initial=0)])


def _choose_chunk_edges(ordered: Array) -> Array:
    """Return the edges for the sorted (statistics, rows) values `ordered`, in any order and with duplicates."""
    counts = np.count_nonzero(~np.isnan(ordered), axis=1, keepdims=True)
    statistics = np.arange(len(ordered))[:, None]
    quantiles = ordered[statistics, (QUANTILE_LEVELS * counts).astype(int)]
    starts = _count_in_rows(np.less, ordered, quantiles)
    stops = _count_in_rows(np.less_equal, ordered, quantiles)
    gaps_below = quantiles - ordered[statistics, np.maximum(starts - 1, 0)]
    gaps_above = ordered[statistics, np.minimum(stops, counts - 1)] - quantiles
    outer_gaps = np.maximum(gaps_below, gaps_above)  # for the lowest and the highest value
    outer_gaps = np.where(outer_gaps > 0, outer_gaps, 1e-3 * np.maximum(np.abs(quantiles), 1))
    lower_edges = quantiles - np.where(gaps_below > 0, gaps_below, outer_gaps) / 2
    upper_edges = quantiles + np.where(gaps_above > 0, gaps_above, outer_gaps) / 2
    is_tie = stops - starts > np.maximum(MIN_TIE_FRACTION * counts, 3)
    edges = np.hstack([lower_edges, np.where(is_tie, upper_edges, np.inf)])
    return np.where(np.isnan(edges), np.float32(np.inf), edges)


def count_in_bins(values: Array, edges: Array) -> Array:
    """Return the (statistics, edges + 2) histograms of the (rows, statistics) `values`. The last bin counts NaN."""
    cumulative = np.zeros((len(edges), edges.shape[1] + 3), np.int64)
    cumulative[:, -1] = len(values)
    for indices, chunk in _iter_chunks(values):
        cumulative[indices, 1:-2] = _count_in_rows(np.less, chunk, edges[indices])
        cumulative[indices, -2] = np.count_nonzero(~np.isnan(chunk), axis=1)
    return np.diff(cumulative)


def get_medians(ordered: Array) -> Array:
    """Return the (statistics,) medians of `ordered` from `sort_statistics`, ignoring NaN unless all values are NaN."""
    counts = np.count_nonzero(~np.isnan(ordered), axis=0)
    return ordered[np.array([counts - 1, counts]) // 2, np.arange(len(counts))].mean(axis=0)


def find_modes(ordered: Array) -> tuple[list[int], list[float]]:
    """Return the indices of the sorted statistics that are constant in most but not all rows, and their modes."""
    medians = get_medians(ordered)
    modal_counts = np.count_nonzero(ordered == medians, axis=0)
    other_counts = np.count_nonzero(~np.isnan(ordered), axis=0) - modal_counts
    indices = np.flatnonzero((modal_counts > other_counts) & (other_counts >= MIN_NON_MODAL_ROWS))
    return indices.tolist(), medians[indices].tolist()


def prepend_non_modal_values(values: Array, indices: Sequence[int], modes: Sequence[float]) -> Array:
    """Return `values`, preceded by a copy of the statistics at `indices` with NaN in place of their `modes`.

    A change of unit in a mostly zero column moves too few rows to affect its own histogram.
    """
    if not indices:
        return values
    selected = values[:, indices]
    return np.hstack([np.where(np.isclose(selected, modes, rtol=1e-6, atol=0), np.nan, selected), values])


def _iter_chunks(values: Array) -> Iterator[tuple[slice, Array]]:
    """Yield at least one slice of the statistics of `values`, each with its contiguous (statistics, rows) values."""
    step = max(1, CHUNK_VALUES // len(values))
    for start in range(0, max(values.shape[1], 1), step):
        indices = slice(start, start + step)
        yield indices, np.ascontiguousarray(values[:, indices].T)


def _count_in_rows(compare: np.ufunc, chunk: Array, bounds: Array) -> Array:
    """Return how many of the (statistics, rows) `chunk` satisfy `compare` with each of the (statistics, n) `bounds`."""
    bits = np.packbits(compare(chunk[:, None, :], bounds[:, :, None]), axis=2)  # faster to sum than booleans
    return np.bitwise_count(bits).sum(axis=2, dtype=np.int64)
