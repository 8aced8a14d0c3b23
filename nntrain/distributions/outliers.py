"""Finds the few deviations, such as that of a target of 99999, that would dominate a mean square."""

import numpy as np

from nntrain.dataset import Array

MIN_GAP_RATIO = 10
MIN_ROWS = 5  # with fewer, Gaussian deviations have such a gap too often
MAX_OUTLIER_FRACTION = 0.01
MAX_SMALL_SAMPLE_OUTLIERS = 3


def find_dominant_rows(deviations: Array) -> Array:
    """Return the mask of the few rows of (rows, targets) `deviations` above a gap of `MIN_GAP_RATIO` in magnitude."""
    row_count = len(deviations)
    if row_count < MIN_ROWS:
        return np.zeros(row_count, bool)
    magnitudes = np.fmax(np.abs(deviations), 0)  # 0 for the NaN of a missing target
    max_count = max(min(MAX_SMALL_SAMPLE_OUTLIERS, row_count // 3), int(MAX_OUTLIER_FRACTION * row_count))
    start = row_count - max_count - 1
    tail = np.sort(np.partition(magnitudes, start, axis=0)[start:], axis=0)
    is_gap = (tail[1:] > MIN_GAP_RATIO * tail[:-1]) & (tail[:-1] > 0)
    return (magnitudes >= np.where(is_gap, tail[1:], np.inf).min(0)).any(1)
