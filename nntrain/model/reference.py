"""The reference distribution of explanations: synthetic rows that summarize the training rows without containing any.

The rows are clustered into groups of equal size, and each group becomes one synthetic row. For each numeric feature,
the groups receive the means of its quantile bins, in the rank order of their own means (as in Iman and Conover, 1982).
That preserves the feature's mean exactly, and its distribution and its correlations approximately.
"""

from dataclasses import replace

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, copy_rows, drop_images, gather_rows
from nntrain.layers.base import get_sample_size
from nntrain.preprocessing.encoder import Encoder
from nntrain.rng import sample_indices
from nntrain.stored_format import ReferenceState

MAX_GROUP_COUNT = 32
MIN_GROUP_SIZE = 5
MAX_GROUP_SIZE = 32  # a larger table is sampled for the clustering
MAX_STORED_VALUES = 1 << 16  # a wider table has fewer groups
MAX_SORTED_VALUES = 1 << 17  # sorting more would take a noticeable part of a short fit
POWER_ITERATIONS = 3
MIN_RELATIVE_EIGENVALUE = 1e-6  # smaller ones are rounding errors
CODE_ANGLE = 2.4  # the golden angle, which spreads consecutive category codes over a circle


def summarize_training_rows(encoder: Encoder, dataset: Dataset) -> ReferenceState | None:
    """Return the reference for the training rows `dataset`, or None if `encoder` has no input but an image."""
    if not (encoder.columns or encoder.schema.exposure):
        return None
    rows = _sample_table_rows(encoder, dataset)
    codes = rows.category_codes
    numeric = rows.numeric if rows.log_exposures is None else np.hstack([rows.numeric, rows.log_exposures])
    max_group_count = min(MAX_GROUP_COUNT, len(rows) // MIN_GROUP_SIZE, MAX_STORED_VALUES // (numeric.shape[1] + 1))
    group_count = 1 << (max(max_group_count, 1).bit_length() - 1)
    clustered = sample_indices(len(rows), group_count * min(MAX_GROUP_SIZE, len(rows) // group_count))
    standardized = _standardize_features(numeric[clustered])
    angles = CODE_ANGLE * codes[clustered].astype(np.float32)
    groups = _cluster_rows(np.hstack([standardized, np.cos(angles), np.sin(angles)]), group_count)

    ranks = _restore_covariance(standardized[groups].mean(1), standardized).argsort(0, kind="stable").argsort(0)
    sorted_row_count = max(MAX_SORTED_VALUES // (numeric.shape[1] + 1), len(clustered))
    bin_means = _compute_bin_means(numeric[sample_indices(len(rows), sorted_row_count)], group_count)
    if sorted_row_count < len(rows):
        bin_means += numeric.mean(0, float) - bin_means.mean(0)
    values = np.take_along_axis(bin_means, ranks, 0)
    columns = np.arange(codes.shape[1])
    spec = encoder.input_spec.table_spec
    return {
        "numeric": values[:, : rows.numeric.shape[1]],
        "log_exposures": None if rows.log_exposures is None else values[:, -1:],
        "category_codes": codes[clustered[groups[:, columns % groups.shape[1]]], columns],  # each from another row
        "category_frequencies": [
            np.bincount(column[column >= 0], minlength=cardinality) / len(rows)
            for column, cardinality in zip(codes.T, spec.cardinalities, strict=True)
        ],
        "token_means": None if rows.tokens is None else _compute_token_means(rows, sum(spec.vocabulary_sizes)),
    }


def _sample_table_rows(encoder: Encoder, dataset: Dataset) -> ArrayDataset:
    """Return a copy of a sample of `dataset`, without an image that is not stored in table columns."""
    indices = sample_indices(len(dataset), get_sample_size(len(encoder.schema.numeric_feature_names)))
    if encoder.schema.has_mixed_inputs:
        return copy_rows(drop_images(dataset.take(indices)))
    if encoder.columns:
        return gather_rows(dataset, indices)
    rows = gather_rows(dataset, sample_indices(len(dataset), MAX_GROUP_COUNT * MIN_GROUP_SIZE))
    return replace(rows, numeric=np.empty((len(rows), 0)))


def _standardize_features(values: Array) -> Array:
    centered = (values - values.mean(0, float).astype(values.dtype)).astype(np.float32, copy=False)
    stds = np.sqrt(np.einsum("ij,ij->j", centered, centered, dtype=float) / len(centered))
    return centered / np.maximum(stds, np.finfo(np.float32).tiny).astype(np.float32)


def _cluster_rows(features: Array, group_count: int) -> Array:
    """Return (group_count, rows per group) row indices, from repeated median splits along the principal component."""
    groups = np.arange(len(features))[None]
    while len(groups) < group_count:
        centered = features[groups]
        centered -= centered.mean(1, keepdims=True)
        scores = np.vecdot(centered, centered)[:, :, None]
        for _ in range(POWER_ITERATIONS):
            scores = centered @ (centered.mT @ scores) / centered[0].size  # the divisor prevents an overflow
        groups = np.take_along_axis(groups, scores[:, :, 0].argsort(1, kind="stable"), 1).reshape(2 * len(groups), -1)
    return groups


def _restore_covariance(means: Array, rows: Array) -> Array:
    """Return the matrix nearest to the group `means` whose covariance is proportional to that of the centered `rows`.

    Averaging within groups shrinks the directions in which no split was made. This is an orthogonal Procrustes problem.
    """
    projected = (means @ rows.T @ rows).astype(float)
    eigenvalues, eigenvectors = np.linalg.eigh(projected @ means.T)
    is_significant = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    basis = eigenvectors[:, is_significant]
    return basis / np.sqrt(eigenvalues[is_significant]) @ (basis.T @ projected)


def _compute_bin_means(values: Array, bin_count: int) -> Array:
    """Return the (bin_count, features) means of the quantile bins of `values`. A boundary can divide a row's weight."""
    sorted_values = np.sort(values.T.copy())  # contiguous rows sort twice as fast
    bin_size = len(values) / bin_count
    starts, remainders = np.divmod(np.arange(bin_count) * bin_size, 1)
    indices = starts.astype(int)
    sums = np.add.reduceat(sorted_values, indices, axis=1, dtype=float)
    carried = remainders * sorted_values[:, indices]  # the part of each bin's first value that is in the previous bin
    return ((sums - carried + np.roll(carried, -1, axis=1)) / bin_size).T


def _compute_token_means(rows: ArrayDataset, ngram_count: int) -> Array:
    assert rows.tokens is not None
    tokens = rows.tokens.values
    return (np.bincount(tokens["index"], tokens["weight"], ngram_count) / len(rows)).astype(np.float32)
