"""Estimates the noise of a linear output: the standard deviation of its residuals on unseen rows.

Training residuals underestimate the noise, and are zero for a network that interpolates its training rows.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset, Dataset
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.rng import make_rng

type MeanPredictor = Callable[[ArrayDataset], Array]
"""Maps a chunk to its (rows, targets) predicted means, in encoded units."""

type ResidualChunk = tuple[Array, Array]
"""The (rows, targets) residuals and the (rows,) sample weights of a chunk. The residual of a missing target is NaN."""

type Fold = tuple[Array, Array]
"""The sorted indices of the training rows and of the held-out rows."""

MIN_ROWS_PER_PARAMETER = 10  # from this ratio on, overfitting is small enough for Akaike's correction
MIN_HELD_OUT_ROWS = 100  # for a standard error of about 7% in the noise, and 2 or 3 points in 90% coverage
MIN_ROWS_FOR_REFIT = 3
MIN_ROWS_FOR_QUANTILE = 20
MAX_NOISE_FOLDS = 10  # with fewer folds, each refit would train on so few rows that it would overestimate the noise
NORMAL_QUANTILE_95 = 1.6449

log = logging.getLogger("nntrain")


def estimate_noise(
    predict: MeanPredictor,
    train: Dataset,
    validation: Dataset | None,
    parameter_count: int,
    refit: Callable[[Dataset], MeanPredictor] | None,
    seed: int,
    folds: Sequence[Fold] = (),
    skip_outliers: bool = True,
) -> Array:
    """Return the (targets,) standard deviations of the noise, in encoded units.

    `refit` trains a new network with the configuration of `predict` on a subset of `train`. It is called only if
    `validation` has no rows and the network has enough parameters to overfit. If `refit` is None, the estimate for such
    a network is too small.

    The caller passes `folds` for grouped or time-ordered rows. These are always refitted, because even a small network
    can memorize a few groups, and no formula predicts its extrapolation error.
    """
    if validation is not None and len(validation):
        return estimate_held_out_noise(iter_residuals(predict, validation, skip_outliers))
    row_count = len(train)
    should_refit = bool(folds) or row_count < MIN_ROWS_PER_PARAMETER * parameter_count
    if refit is None or not should_refit:  # Akaike's final prediction error
        degrees_of_freedom = min(parameter_count, row_count / 2)
        correction = np.sqrt((row_count + degrees_of_freedom) / (row_count - degrees_of_freedom))
        return estimate_held_out_noise(iter_residuals(predict, train, skip_outliers)) * correction
    if row_count < MIN_ROWS_FOR_REFIT:
        # Fall back to the standard deviation of the encoded targets.
        return np.ones_like(estimate_held_out_noise(iter_residuals(predict, train, skip_outliers)))
    folds = folds or _make_random_folds(row_count, seed)
    log.info(
        "Without validation rows, estimating the noise for prediction intervals requires %s on held-out folds "
        "(model.output.noise_refits=false skips this).",
        "1 more fit" if len(folds) == 1 else f"{len(folds)} more fits",
    )
    chunks: list[ResidualChunk] = []
    for train_indices, held_out_indices in folds:
        chunks.extend(iter_residuals(refit(train.take(train_indices)), train.take(held_out_indices), skip_outliers))
    return _estimate_quantile_noise(chunks)


def iter_residuals(predict: MeanPredictor, dataset: Dataset, skip_outliers: bool) -> Iterator[ResidualChunk]:
    """Yield the residuals of `predict` on each chunk of `dataset`. `skip_outliers` gives dominant ones the weight 0."""
    for chunk in dataset.iter_chunks():
        assert chunk.targets is not None
        weights = np.ones(len(chunk)) if chunk.weights is None else chunk.weights[chunk.row_indices]
        residuals = chunk.targets[chunk.row_indices] - predict(chunk)
        yield residuals, np.where(find_dominant_rows(residuals), 0.0, weights) if skip_outliers else weights


def estimate_held_out_noise(chunks: Iterable[ResidualChunk]) -> Array:
    """Return the weighted root mean square of the residuals in `chunks`, with a small-sample correction."""
    sums = np.zeros((3, 1))
    for values, weights in chunks:
        is_observed = ~np.isnan(values)
        squares = np.where(is_observed, values, 0) ** 2
        sums = sums + np.array([weights @ squares, weights @ is_observed, weights**2 @ is_observed])
    square_sums, weight_sums, squared_weight_sums = sums
    with np.errstate(invalid="ignore"):
        effective_row_counts = weight_sums**2 / squared_weight_sums
        noise = np.sqrt(square_sums / weight_sums) * compute_student_t_factor(effective_row_counts)
    return np.where(weight_sums > 0, noise, 1.0)


def compute_student_t_factor[T: (float, Array)](degrees_of_freedom: T) -> T:
    """Return the approximate ratio of the 95% quantile of Student's t distribution to that of the normal distribution.

    A new residual follows Student's t distribution if the noise is estimated with `degrees_of_freedom`.
    """
    return 1 + 0.93 / degrees_of_freedom + 0.86 / degrees_of_freedom**2


def _estimate_quantile_noise(chunks: Sequence[ResidualChunk]) -> Array:
    """Return the standard deviations, from the residuals in `chunks`, whose 90% intervals cover 90% of new residuals.

    An overfitted network has a few very large residuals, which would dominate the root mean square.
    """
    values, weights = map(np.concatenate, zip(*chunks, strict=True))
    noise = estimate_held_out_noise(chunks)
    for target, residuals in enumerate(values.T):
        rows = np.flatnonzero(~np.isnan(residuals) & (weights > 0))
        if len(rows) < MIN_ROWS_FOR_QUANTILE:
            continue
        # The k-th smallest of m residuals exceeds a new residual with probability k / (m + 1).
        level = 0.9 * (len(rows) + 1) / len(rows) - 0.5 / len(rows)
        quantile = np.quantile(np.abs(residuals[rows]), level, weights=weights[rows], method="inverted_cdf")
        # The lower bound is for a nonnegative output, most of whose residuals can be exactly 0.
        noise[target] = max(quantile / NORMAL_QUANTILE_95, noise[target] / 3)
    return noise


def _make_random_folds(row_count: int, seed: int) -> list[Fold]:
    """Return the fewest folds of `row_count` rows that hold out `MIN_HELD_OUT_ROWS` rows in total, or all folds."""
    partitions = np.array_split(make_rng(seed, "noise").permutation(row_count), min(MAX_NOISE_FOLDS, row_count))
    fold_count = ceil_div(MIN_HELD_OUT_ROWS, len(partitions[0]))
    return [(np.delete(np.arange(row_count), indices), np.sort(indices)) for indices in partitions[:fold_count]]
