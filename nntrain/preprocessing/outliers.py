"""Separates isolated outliers, such as a typo or the code 999999999, from the tail of a distribution.

For a tail that decays like a power law, k log(d_k / d_k+1) is exponentially distributed with the tail index as its
mean, where d_k is the k-th largest distance from the median. A gap far beyond that mean does not belong to the tail.
"""

from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.outliers import find_dominant_rows

TAIL_SIZE = 48  # the number of distinct distances from which the tail index is estimated
MIN_ROWS_PER_TAIL_VALUE = 4  # the ratios of distances near the median would inflate the tail index
MAX_DISTINCT_OUTLIERS = 16
MAX_DISTINCT_CODES = 3  # more distinct outliers than this must not outnumber the distinct inliers
GAP_IN_TAIL_INDICES = 8  # a tail has such a gap with a probability of exp(-8)
TARGET_GAP_IN_TAIL_INDICES = 6  # omitting a valid target costs far less than training on a wrong one
MIN_GAP_RATIO = 5
PRIOR_TAIL_INDICES = (0.5, 0.5, 0.5, 0.5)  # pseudo-observations, for a column with few distinct values
MIN_LIMIT_RATIO = 100  # without outliers, the limit is at least this multiple of the largest distance
MAX_LOG_RATIO = 30


class InlierRange(NamedTuple):
    """The (columns,) `radius` is the largest distance of an inlier. A distance above `limit` is that of an outlier."""

    radius: Array
    limit: Array


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def find_inlier_range(distances: Array, gap_in_tail_indices: float = GAP_IN_TAIL_INDICES) -> InlierRange:
    """Find the outliers in the (columns, rows) absolute `distances` from each column's median. NaN is ignored."""
    tail = _select_largest_distinct(np.nan_to_num(distances))
    log_ratios = np.where(tail[:, 1:] > 0, np.log(tail[:, :-1] / tail[:, 1:]), np.nan)
    # The median of an exponential distribution is log(2) times its mean.
    estimates = (log_ratios * np.arange(1, TAIL_SIZE) / np.log(2))[:, : distances.shape[1] // MIN_ROWS_PER_TAIL_VALUE]
    tail_indices = _compute_row_medians(np.hstack([estimates, np.tile(PRIOR_TAIL_INDICES, (len(tail), 1))]))
    max_ratio = np.exp(np.minimum(gap_in_tail_indices * tail_indices, MAX_LOG_RATIO))
    is_gap = log_ratios[:, :MAX_DISTINCT_OUTLIERS] > np.log(np.maximum(max_ratio, MIN_GAP_RATIO))[:, None]
    ranks = np.arange(1, MAX_DISTINCT_OUTLIERS + 1)
    max_counts = np.maximum(np.count_nonzero(tail, axis=1) // 2, MAX_DISTINCT_CODES)
    outlier_counts = np.where(is_gap & (ranks <= max_counts[:, None]), ranks, 0).max(1)
    columns = np.arange(len(tail))
    radius = tail[columns, outlier_counts]
    gap_center = np.where(outlier_counts > 0, np.sqrt(radius) * np.sqrt(tail[columns, outlier_counts - 1]), np.inf)
    return InlierRange(radius, np.minimum(gap_center, radius * np.maximum(max_ratio, MIN_LIMIT_RATIO)))


@np.errstate(over="ignore")
def find_target_outliers(values: Array) -> Array:
    """Return a mask of the few rows of (rows, targets) `values` whose outlier would dominate a mean square."""
    distances = np.abs(values - _compute_row_medians(values.T))
    is_dominant = find_dominant_rows(distances)
    if not is_dominant.any():
        return is_dominant
    return is_dominant & (distances > find_inlier_range(distances.T, TARGET_GAP_IN_TAIL_INDICES).limit).any(1)


def _select_largest_distinct(values: Array) -> Array:
    """Return the `TAIL_SIZE` largest distinct entries of each row of `values`, descending and padded with zeros."""
    tail = np.zeros((len(values), TAIL_SIZE))
    descending = np.sort(values, axis=1)[:, ::-1]
    is_first = np.ones(descending.shape, bool)
    is_first[:, 1:] = descending[:, 1:] != descending[:, :-1]
    ranks = is_first.cumsum(1, dtype=np.int32)
    rows, indices = np.nonzero(is_first & (ranks <= TAIL_SIZE))
    tail[rows, ranks[rows, indices] - 1] = descending[rows, indices]
    return tail


def _compute_row_medians(values: Array) -> Array:
    """Return the lower median of each row of `values`, ignoring NaN."""
    middle_indices = (np.count_nonzero(~np.isnan(values), axis=1) - 1) // 2
    return np.sort(values, axis=1)[np.arange(len(values)), middle_indices]
