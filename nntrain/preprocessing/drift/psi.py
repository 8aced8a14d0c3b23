"""The population stability index (PSI) of two histograms, corrected for sampling noise."""

import math
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.stored_format import InputSummary

SHIFT_THRESHOLD = 0.25  # the conventional PSI of a major shift
FALSE_ALARM_RATE = 0.01  # the probability that any histogram of unshifted rows has a positive PSI
EMPTY_BIN_COUNT = 0.5
MIN_BIN_COUNT = 10  # expected in the smaller sample; rarer categories are grouped
MIN_SURGE_RATIO = 3  # a rare category that became this many times as frequent is not grouped


class Psi(NamedTuple):
    corrected: Array
    uncorrected: Array


def count_histograms(summary: InputSummary) -> int:
    return len(summary["counts"]) + len(summary["category_counts"]) + len(summary["word_counts"])


def compute_psi(reference: Array, observed: Array, test_count: int = 1, max_degrees: float = math.inf) -> Psi:
    """Compare the (histograms, bins) counts `observed` with `reference`.

    PSI = sum((p - q) log(p / q)), over the fractions p and q of each bin. For samples of sizes n and m from one
    distribution, its expectation is (bins - 1) (1 / n + 1 / m), which `corrected` subtracts. `corrected` is 0 unless a
    G-test rejects equal distributions, with a Bonferroni correction for `test_count` tests. For counts that are
    correlated, the test assumes at most `max_degrees` degrees of freedom.
    """
    counts = np.array([reference, observed], float)
    sizes = np.maximum(counts.sum(axis=2, keepdims=True), 1)
    fractions = counts / sizes
    pooled = counts.sum(axis=0) / sizes.sum(axis=0)
    q, p = np.where(counts > 0, fractions, np.minimum(EMPTY_BIN_COUNT / sizes, fractions[::-1]))
    uncorrected = ((p - q) * _compute_log_ratio(p, q)).sum(axis=1)
    degrees = np.maximum(np.count_nonzero(pooled, axis=1) - 1, 1)
    g_statistics = 2 * (counts * _compute_log_ratio(fractions, pooled)).sum(axis=(0, 2))
    g_statistics /= 1 + (degrees + 2) / (6 * sizes.min(axis=(0, 2)))  # Williams' correction for small samples
    p_values = _compute_chi_square_tail(g_statistics / degrees, np.minimum(degrees, max_degrees))
    unbiased = np.maximum(uncorrected - degrees * (1 / sizes).sum(axis=(0, 2)), 0)
    return Psi(np.where(p_values < FALSE_ALARM_RATE / test_count, unbiased, 0), uncorrected)


def _compute_log_ratio(numerator: Array, denominator: Array) -> Array:
    """Return log(`numerator` / `denominator`), or 0 where `numerator` is 0."""
    return np.log(np.divide(numerator, denominator, out=np.ones_like(numerator), where=numerator > 0))


def _compute_chi_square_tail(ratios: Array, degrees: Array) -> Array:
    """Return P(chi-square / `degrees` > `ratios`) by the Wilson-Hilferty approximation, which needs no SciPy import."""
    variances = 2 / (9 * degrees)
    scores = (np.cbrt(ratios) - 1 + variances) / np.sqrt(2 * variances)
    return np.array([math.erfc(score) / 2 for score in scores.tolist()])


def estimate_held_out_counts(counts: Array) -> Array:
    """Return the leave-one-out form of the training `counts`, whose first entry is for unknown categories.

    The only row of a category would be unknown to a model of the other rows (the Good-Turing estimate).
    """
    held_out = np.where(counts == 1, 0, counts)
    held_out[0] = counts.sum() - held_out[1:].sum()
    return held_out


def bin_categories(training_counts: Array, observed: Array) -> tuple[Array, Array]:
    """Return the reference and observed histograms of a categorical column. Index 0 counts unknown categories."""
    reference = estimate_held_out_counts(training_counts)
    is_known = training_counts > 0
    is_known[0] = False
    known_reference, known_observed = group_rare_bins(reference[is_known], observed[is_known])
    return np.append(reference[0], known_reference), np.append(observed[~is_known].sum(), known_observed)


def group_rare_bins(reference: Array, observed: Array) -> tuple[Array, Array]:
    """Merge rare bins of the histograms `reference` and `observed`, so that each has about `MIN_BIN_COUNT` rows.

    Rare bins are merged in index order. An order by frequency would add up their sampling errors.
    """
    reference_size = max(reference.sum(), 1)
    observed_size = max(observed.sum(), 1)
    expected = (reference + observed) * (min(reference_size, observed_size) / (reference_size + observed_size))
    has_surged = observed >= np.maximum(MIN_BIN_COUNT, MIN_SURGE_RATIO * reference * (observed_size / reference_size))
    is_rare = (expected < MIN_BIN_COUNT) & ~has_surged
    groups = (np.cumsum(expected[is_rare]) // MIN_BIN_COUNT).astype(int)

    def merge_counts(counts: Array) -> Array:
        return np.append(counts[~is_rare], np.bincount(groups, counts[is_rare]))

    return merge_counts(reference), merge_counts(observed)
