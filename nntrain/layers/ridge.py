"""Fits the linear path of a network: a ridge regression on the features before their asinh compression."""

from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array, ArrayDataset, InputSpec

ASINH_SCALE = 2.0  # `data.scaling: asinh` computes ASINH_SCALE * asinh(z / ASINH_SCALE), which is near z for |z| < 2
MAX_ONE_HOT_CATEGORIES = 50
MIN_ROWS_PER_CATEGORY = 10
MAX_DESIGN_COLUMNS = 1000
MAX_SKEWED_CORRELATION = 0.995  # between a feature and its compressed version
MAX_HEAVY_TAILED_CORRELATION = 0.95
MIN_HEAVY_TAILED_T_SQUARED = 9
T_SQUARED_MARGIN = 4  # in favor of the line, for a feature that is skewed but not heavy-tailed
RELATIVE_PENALTIES = np.logspace(-9, 2, 34)  # times the row count
MIN_NORM = 1e-12


class Line(NamedTuple):
    """predictions = `weight` @ (expanded features, one-hot categories) + `bias`, with (rows, targets) `residuals`."""

    weight: Array
    bias: Array
    residuals: Array


def compress_features(values: Array) -> Array:
    return ASINH_SCALE * np.arcsinh(values / ASINH_SCALE)


def expand_features(values: Array) -> Array:
    """Invert `compress_features`."""
    return ASINH_SCALE * np.sinh(values / ASINH_SCALE)


def select_one_hot_columns(input_spec: InputSpec, row_count: int) -> list[int]:
    """Return the indices of the categorical columns that have few enough categories to be part of the line."""
    max_cardinality = min(MAX_ONE_HOT_CATEGORIES, row_count // MIN_ROWS_PER_CATEGORY)
    design_widths = input_spec.shape[0] + np.cumsum(input_spec.cardinalities, dtype=int)
    return [
        column
        for column, cardinality in enumerate(input_spec.cardinalities)
        if cardinality <= max_cardinality and design_widths[column] <= MAX_DESIGN_COLUMNS
    ]


def build_design(rows: ArrayDataset, input_spec: InputSpec, one_hot_columns: list[int]) -> tuple[Array, Array]:
    """Return the (rows, inputs) matrix to which `Line.weight` applies, and its numeric features before expansion."""
    assert input_spec.outlier_limits is not None
    compressed = rows.numeric[rows.row_indices].astype(float)
    compressed[np.abs(compressed) > input_spec.outlier_limits] = 0
    one_hot = [
        rows.category_codes[rows.row_indices, column, None] == np.arange(input_spec.cardinalities[column])
        for column in one_hot_columns
    ]
    return expand_features(np.hstack([compressed, *one_hot])), compressed


def fit_line(rows: ArrayDataset, input_spec: InputSpec, one_hot_columns: list[int]) -> Line:
    """Regress the targets of `rows` on their expanded features, with outliers at 0, and on `one_hot_columns`.

    A line through a saturating effect of a skewed feature would overshoot far out in the tail. Such a feature loses its
    coefficient if the compressed feature, which hidden layers can use, explains more. With a heavy tail, it also loses
    a coefficient that is not significant.
    """
    assert rows.targets is not None
    indices = rows.row_indices
    targets = rows.targets[indices]
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights[indices]
    design, compressed = build_design(rows, input_spec, one_hot_columns)
    width = design.shape[1]
    correlations = _correlate_columns(design[:, : compressed.shape[1]], compressed)
    skewed = np.flatnonzero(correlations < MAX_SKEWED_CORRELATION)
    regression = _RidgeRegression(np.hstack([design, compressed[:, skewed]]), targets, weights)
    is_used = np.ones(width + len(skewed), bool)
    if len(skewed):
        _, t_squared = regression.solve(is_used)
        is_linear = t_squared[skewed] > np.where(
            correlations[skewed] < MAX_HEAVY_TAILED_CORRELATION,
            np.maximum(t_squared[width:], MIN_HEAVY_TAILED_T_SQUARED),
            t_squared[width:] - T_SQUARED_MARGIN,
        )
        is_used[skewed] = is_linear
        is_used[width:] = ~is_linear
    weight = regression.solve(is_used)[0][:width]
    residuals = targets - design @ weight
    bias = regression.row_fractions @ residuals
    return Line(weight.T, bias, residuals - bias)


def _correlate_columns(first: Array, second: Array) -> Array:
    """Return the correlation of each column of `first` with the same column of `second`, or 1 if it is constant."""
    first = first - first.mean(0)
    second = second - second.mean(0)
    norms = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    return ((first * second).sum(0) + MIN_NORM) / (norms + MIN_NORM)


class _RidgeRegression:
    """The normal equations for standardized columns of `design`. Generalized cross-validation selects the penalty."""

    def __init__(self, design: Array, targets: Array, weights: Array) -> None:
        self.row_fractions = weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
        self.row_count = 1 / np.square(self.row_fractions).sum()  # the effective sample size
        roots = np.sqrt(self.row_fractions)[:, None]
        design = (design - self.row_fractions @ design) * roots
        targets = (targets - self.row_fractions @ targets) * roots
        norms = np.linalg.norm(design, axis=0)
        self.inverse_norms = 1 / np.where(norms > MIN_NORM, norms, np.inf)
        design *= self.inverse_norms
        self.gram = design.T @ design
        self.moments = design.T @ targets
        self.target_variance = np.square(targets).sum()

    def solve(self, is_used: Array) -> tuple[Array, Array]:
        """Return the (columns, targets) coefficients and their (columns,) t^2 statistics, or 0 outside `is_used`."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.gram[np.ix_(is_used, is_used)])
        eigenvalues = np.maximum(eigenvalues, 0)
        projections = eigenvectors.T @ self.moments[is_used]
        inverses = 1 / (eigenvalues + RELATIVE_PENALTIES[:, None])
        explained = (inverses * (2 - eigenvalues * inverses)) @ np.square(projections).sum(1)
        errors = np.maximum(self.target_variance - explained, MIN_NORM)
        free_fractions = np.maximum(1 - (1 + inverses @ eigenvalues) / self.row_count, MIN_NORM)
        best = np.argmin(errors / free_fractions**2)
        coefficients = np.zeros(self.moments.shape)
        coefficients[is_used] = eigenvectors @ (inverses[best, :, None] * projections)
        variances = np.full(len(is_used), np.inf)
        noise_variance = errors[best] / free_fractions[best]
        variances[is_used] = np.square(eigenvectors) @ inverses[best] * noise_variance / self.row_count
        return coefficients * self.inverse_norms[:, None], np.square(coefficients).sum(1) / variances
