"""The area under the ROC curve (AUC) and the average precision, accumulated over batches in bounded memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array

MAX_BUFFERED_VALUES = 1 << 21  # rows x curves that are buffered and sorted. Beyond this, only histograms are kept
TOTAL_BIN_COUNT = 1 << 20  # over the histograms of all curves
MIN_BIN_COUNT = 1024  # in one histogram
LOG_ODDS_SCALE = 8  # half of the bins cover log odds between -LOG_ODDS_SCALE and LOG_ODDS_SCALE


class CurveScores(NamedTuple):
    """The summaries of one curve. `roc_auc` is NaN if a class is absent, and `average_precision` without positives."""

    roc_auc: float
    average_precision: float


class CurveAccumulator:
    """Accumulates one ROC and precision-recall curve for each column of probabilities.

    The scores are exact for up to `MAX_BUFFERED_VALUES` probabilities, and accurate to about 1e-5 for more.
    """

    def __init__(self) -> None:
        self._batches: list[tuple[Array, Array, Array]] = []
        self._buffered_count = 0
        self._histograms: Array | None = None  # (curves, bins, 2) the total weight of negatives and of positives

    def update(self, probabilities: Array, is_positive: Array, weights: Array) -> None:
        """Add a batch of (rows, curves) `probabilities` and `is_positive` flags, with (rows,) sample `weights`."""
        self._batches.append((probabilities, is_positive, weights))
        self._buffered_count += probabilities.size
        if self._buffered_count > MAX_BUFFERED_VALUES:
            self._flush_to_histograms()

    def merge(self, other: CurveAccumulator) -> None:
        """Add the rows of `other`."""
        if other._histograms is not None:
            self._histograms = other._histograms + (0 if self._histograms is None else self._histograms)
        for batch in other._batches:
            self.update(*batch)

    def compute_means(self) -> CurveScores:
        """Return the mean of each score over the curves for which it is defined, or NaN if there are none."""
        if self._histograms is None:
            scores = [_score_rows(*curve) for curve in self._iter_buffered_curves()]
        else:
            self._flush_to_histograms()
            scores = [_score_histogram(histogram) for histogram in self._histograms]
        by_score = np.reshape(scores, (-1, 2)).T
        return CurveScores(*map(compute_defined_mean, by_score))

    def _iter_buffered_curves(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the (rows,) probabilities, positive flags and sample weights of each curve."""
        if not self._batches:
            return
        probabilities, is_positive, weights = map(np.concatenate, zip(*self._batches, strict=True))
        for curve_index in range(probabilities.shape[1]):
            yield probabilities[:, curve_index], is_positive[:, curve_index], weights

    def _flush_to_histograms(self) -> None:
        for probabilities, is_positive, weights in self._batches:
            curve_count = probabilities.shape[1]
            if self._histograms is None:
                self._histograms = np.zeros((curve_count, max(MIN_BIN_COUNT, TOTAL_BIN_COUNT // curve_count), 2))
            bin_count = self._histograms.shape[1]
            # Bins that are uniform in the softsign of the log odds resolve probabilities that are close to 0 or 1.
            log_odds = np.log((probabilities + 1e-300) / np.maximum(1 - probabilities, 1e-17))
            log_odds[np.isnan(log_odds)] = 0
            bin_indices = ((log_odds / (LOG_ODDS_SCALE + np.abs(log_odds)) + 1) * (bin_count / 2)).astype(np.intp)
            cells = 2 * (bin_indices + bin_count * np.arange(curve_count)) + is_positive
            np.add.at(self._histograms.reshape(-1), cells.T.ravel(), np.tile(weights, curve_count))
        self._batches = []
        self._buffered_count = 0


def compute_roc_curve(probabilities: Array, is_positive: Array, weights: Array) -> Array:
    """Return the (2, points) false positive rates and true positive rates, in order of decreasing threshold."""
    histogram = _build_rank_histogram(probabilities, is_positive, weights)
    above_threshold = np.vstack([[0, 0], histogram[::-1].cumsum(0)])
    return (above_threshold / above_threshold[-1]).T


def compute_defined_mean(values: Array) -> float:
    """Return the mean of the `values` that are not NaN, or NaN if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan


def _score_rows(probabilities: Array, is_positive: Array, weights: Array) -> CurveScores:
    """Return the exact scores of one curve. Equal `weights` allow sorting, which is faster than ranking."""
    if not weights.min() == weights.max() > 0:
        return _score_histogram(_build_rank_histogram(probabilities, is_positive, weights))
    negatives = np.sort(probabilities.compress(~is_positive))
    positives = np.sort(probabilities.compress(is_positive))
    if not len(positives):
        return CurveScores(math.nan, math.nan)
    negatives_below = negatives.searchsorted(positives, "left")
    rank_sum = negatives_below.sum() + negatives.searchsorted(positives, "right").sum()
    true_positives = len(positives) - positives.searchsorted(positives, "left")
    precisions = true_positives / (true_positives + len(negatives) - negatives_below)
    return CurveScores(rank_sum / 2 / (len(negatives) * len(positives) or math.nan), precisions.mean())


def _build_rank_histogram(probabilities: Array, is_positive: Array, weights: Array) -> Array:
    """Return a histogram with one bin for each distinct probability, in increasing order."""
    distinct_probabilities, ranks = np.unique(probabilities, return_inverse=True)
    return _build_histogram(ranks, is_positive, weights, len(distinct_probabilities))


def _build_histogram(bin_indices: Array, is_positive: Array, weights: Array, bin_count: int) -> Array:
    """Return the (bin_count, 2) total weights of the negatives and of the positives in each bin."""
    return np.bincount(2 * bin_indices + is_positive, weights, 2 * bin_count).reshape(bin_count, 2)


def _score_histogram(histogram: Array) -> CurveScores:
    """Return the scores of one curve, in which the rows of a bin are tied. In the AUC, a tie counts as 1/2."""
    negatives, positives = histogram.T
    if not positives.any():
        return CurveScores(math.nan, math.nan)
    rank_sum = (positives * (negatives.cumsum() - negatives / 2)).sum()
    is_step = positives > 0
    false_positives, true_positives = histogram[::-1].cumsum(0)[::-1][is_step].T
    precisions = true_positives / (true_positives + false_positives)
    return CurveScores(
        rank_sum / (negatives.sum() * positives.sum() or math.nan), np.average(precisions, weights=positives[is_step])
    )
