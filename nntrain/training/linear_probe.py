"""Fits an output layer to fixed features in closed form: a ridge regression, whose scores are then calibrated.

With more features than rows, a ridge regression on one-hot classes is more accurate than a logistic regression, which
stops learning once the classes are separated. It also has exact leave-one-out predictions, which select the penalty
and calibrate the scores without validation rows. Copies and rows of one group are left out together.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from nntrain.dataset import NO_GROUP, Array
from nntrain.heads.logits import CanonicalLink
from nntrain.optimizers.lbfgs import LBFGS

RELATIVE_PENALTIES = np.geomspace(1e-2, 1e3, 11)  # as multiples of the mean squared norm of a centered row
CHUNK_COUNT = 16  # avoids a temporary array of the size of the features
MIN_LEVERAGE_GAP = 1e-6
MAX_GROUP_ROWS = 500  # the cost per row of leaving out a group grows with its size
MAX_CALIBRATION_ITERATIONS = 100
CALIBRATION_TOLERANCE = 1e-6
LBFGS_HISTORY_SIZE = 10


class RidgeFit(NamedTuple):
    weight: Array  # (outputs, features)
    bias: Array  # (outputs,)
    held_out_scores: Array  # (rows, outputs) the prediction for each row by the fit to the rows outside its group


class LinearProbe(NamedTuple):
    weight: Array  # (logits, features)
    bias: Array  # (logits,)
    scale: float  # of the ridge regression's scores


def fit_linear_probe(
    features: Array,
    targets: Array,
    weights: Array,
    link: CanonicalLink,
    fixed_scale: float | None = None,
    groups: Array | None = None,
    overwrite_features: bool = False,
) -> LinearProbe:
    """Return the map from `features` to logits for the encoded `targets` with sample `weights` and `groups`.

    Features that were trained on these rows make the leave-one-out predictions too good, and so the scale too large.
    Pass the `fixed_scale` of the fit before that training. `overwrite_features` saves a copy of `features`.
    """
    statistics = link.encode_targets(targets)
    is_known = ~np.isnan(statistics)
    statistics = np.nan_to_num(statistics)
    known_weights = np.maximum(weights @ is_known, np.finfo(float).tiny)
    means = weights @ statistics / known_weights
    deviations = is_known * (statistics - means)
    # A missing target counts as the mean, so the other deviations are enlarged to keep the fit unbiased.
    ridge = fit_ridge(features, deviations * weights.sum() / known_weights, weights, groups, overwrite_features)
    # One pseudo-observation of the mean bounds the scale if the scores separate the classes.
    smoothed = means + deviations * len(features) / (len(features) + 1)
    scale, offsets = _calibrate_scores(ridge.held_out_scores, smoothed, is_known * weights[:, None], link, fixed_scale)
    return LinearProbe(scale * ridge.weight, scale * ridge.bias + offsets, scale)


def fit_ridge(
    features: Array, targets: Array, weights: Array, groups: Array | None = None, overwrite_features: bool = False
) -> RidgeFit:
    """Return the weighted ridge regression with an intercept whose penalty has the least held-out error."""
    fractions = weights / weights.sum()
    roots = np.sqrt(fractions)[:, None]
    feature_means = fractions.astype(features.dtype) @ features
    target_means = fractions @ targets
    x = np.subtract(features, feature_means, out=features if overwrite_features else None)
    x *= roots.astype(x.dtype)
    y = (targets - target_means) * roots
    # Decompose the smaller Gram matrix. Either way, x x^T = components components^T, with orthogonal columns.
    is_wide = x.shape[1] > len(x)
    gram = x @ x.T if is_wide else x.T @ x
    eigenvalues, eigenvectors = eigh(gram.T, overwrite_a=True, driver="evd")  # NumPy's would convert it to float64
    eigenvalues = np.maximum(eigenvalues, 0)
    components = eigenvectors * np.sqrt(eigenvalues) if is_wide else _multiply_in_place(x, eigenvectors)
    projections = components.T @ y.astype(x.dtype)
    inverses = 1 / (eigenvalues + RELATIVE_PENALTIES[:, None] * ((eigenvalues.sum() or 1.0) / len(x)))
    inverses = inverses.astype(x.dtype)
    leverages = np.vstack([np.square(rows) @ inverses.T for rows in np.array_split(components, CHUNK_COUNT)])
    leverages += fractions[:, None]
    group_rows = [] if groups is None else _list_group_rows(groups)

    def compute_held_out_residuals(index: int) -> Array:
        """Solve (I - H) held_out = residuals for each group's block H of the hat matrix, or each row's leverage."""
        residuals = y - components @ (inverses[index, :, None] * projections)
        held_out = residuals / np.maximum(1 - leverages[:, index, None], MIN_LEVERAGE_GAP)
        for rows in group_rows:
            hat = components[rows] * inverses[index] @ components[rows].T + roots[rows] * roots[rows].T
            held_out[rows] = np.linalg.solve((1 + MIN_LEVERAGE_GAP) * np.eye(len(rows)) - hat, residuals[rows])
        return held_out

    best = min(range(len(inverses)), key=lambda index: np.square(compute_held_out_residuals(index)).sum())
    if is_wide:
        weight = (eigenvectors @ (inverses[best, :, None] * (eigenvectors.T @ y))).T.astype(x.dtype) @ x
    else:
        weight = (eigenvectors @ (inverses[best, :, None] * projections)).T
    held_out_scores = targets - compute_held_out_residuals(best) / np.where(roots > 0, roots, np.inf)
    return RidgeFit(weight, target_means - weight @ feature_means, held_out_scores)


def _multiply_in_place(matrix: Array, square: Array) -> Array:
    """Overwrite `matrix` with matrix @ square, and return it."""
    for rows in np.array_split(matrix, CHUNK_COUNT):
        rows[:] = rows @ square
    return matrix


def _list_group_rows(groups: Array) -> list[Array]:
    """Return the row indices of each group of several rows, except those above `MAX_GROUP_ROWS` or half of all rows."""
    order = np.argsort(groups, stable=True)
    order = order[groups[order] != NO_GROUP]
    max_row_count = min(MAX_GROUP_ROWS, len(groups) // 2)
    return [
        rows for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if 1 < len(rows) <= max_row_count
    ]


def _calibrate_scores(
    scores: Array, statistics: Array, weights: Array, link: CanonicalLink, fixed_scale: float | None
) -> tuple[float, Array]:
    """Return the positive scale and the offsets of the logits scale * `scores` + offsets with the least loss."""
    weights = weights / (weights.sum(0).max() or 1.0)

    def compute_loss(vector: Array) -> tuple[float, Array]:
        scaled = np.exp(vector[0]) * scores
        logits = scaled + vector[1:]
        log_partition, expectations = link.compute_log_partition(logits)
        loss = (weights[:, : log_partition.shape[1]] * log_partition).sum() - (weights * statistics * logits).sum()
        d_logits = weights * (expectations - statistics)
        return float(loss), np.append(0.0 if fixed_scale else (d_logits * scaled).sum(), d_logits.sum(0))

    optimizer = LBFGS(LBFGS_HISTORY_SIZE, CALIBRATION_TOLERANCE)
    with np.errstate(all="ignore"):  # a line search rejects a step that overflows
        optimizer.initialize_state(compute_loss, np.append(np.log(fixed_scale or 1.0), np.zeros(scores.shape[1])))
        for _ in range(MAX_CALIBRATION_ITERATIONS):
            if optimizer.step(compute_loss):
                break
    return float(np.exp(optimizer.point.weights[0])), optimizer.point.weights[1:]
