"""Detection of target leakage: inputs that determine the target, and so bias the metrics optimistically."""

import logging

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.heads.targets import find_missing_targets
from nntrain.io.table import format_names, quote_text
from nntrain.preprocessing.schema import RawInputs, Schema
from nntrain.preprocessing.targets import get_task
from nntrain.preprocessing.task_inference import CLASSIFICATION

logger = logging.getLogger("nntrain")

MIN_ROWS = 30
MAX_SAMPLED_ROWS = 2000
MAX_COLUMNS = 1000
MAX_TARGETS = 10
MAX_LINEAR_TERMS = 100
MIN_MINORITY_ROWS = 10
PROBED_ROWS = 64  # the classes overlap in so few rows of most columns, which rules those columns out


def warn_about_leakage(origin: str, schema: Schema, raw_inputs: RawInputs, targets: Array, row_mask: Array) -> None:
    """Log a warning for each of `targets` that is an exact function of `raw_inputs` on a sample of `row_mask`.

    A single input column and images are not checked, because they are expected to determine the target.
    """
    row_indices = np.flatnonzero(row_mask)
    is_image = schema.shape and not schema.has_mixed_inputs
    if is_image or not 2 <= len(schema.required_names) <= MAX_COLUMNS or len(row_indices) < MIN_ROWS:
        return
    row_indices = row_indices[:: ceil_div(len(row_indices), MAX_SAMPLED_ROWS)]
    features = raw_inputs.numeric[row_indices]
    is_complete = np.isfinite(features).all(axis=0)
    features = features.compress(is_complete, axis=1)
    feature_names = np.array(schema.numeric_feature_names, object)[is_complete]
    for target_column, values in zip(schema.targets[:MAX_TARGETS], targets[row_indices].T, strict=False):
        is_observed = ~find_missing_targets(values)
        target = values[is_observed]
        if len(target) < MIN_ROWS or target.min() == target.max():
            continue
        leaking_names = [
            column.name
            for column, labels in zip(schema.categorical_columns, raw_inputs.labels, strict=True)
            if _is_determined_by_category(labels.codes[row_indices[is_observed]], target)
        ]
        if get_task([target_column]) == CLASSIFICATION:
            leaking_names += list(feature_names[_find_separating_features(features[is_observed], target)])
        else:
            leaking_names += list(
                feature_names[_find_determining_features(features[is_observed].astype(float), target.astype(float))]
            )
        if leaking_names:
            logger.warning(
                "%s: possible leakage: the target %s is an exact function of %s. If such a column is not available at "
                "prediction time, add it to data.ignore",
                origin,
                quote_text(target_column.name),
                format_names(leaking_names),
            )


def _is_determined_by_category(codes: Array, target: Array) -> bool:
    """Return whether rows with equal `codes` always have equal `target`, and at least half the rows repeat a code."""
    order = np.argsort(codes, kind="stable")
    is_repeat = np.diff(codes[order]) == 0
    return 2 * int(np.count_nonzero(is_repeat)) >= len(codes) and not np.diff(target[order])[is_repeat].any()


def _find_separating_features(features: Array, class_indices: Array) -> Array:
    """Return a mask of the columns of (rows, features) `features` in which the classes have disjoint ranges."""
    is_separating = np.zeros(features.shape[1], bool)
    if len(class_indices) - np.bincount(class_indices.astype(int)).max() >= MIN_MINORITY_ROWS:
        candidates = _have_disjoint_ranges(features[:PROBED_ROWS], class_indices[:PROBED_ROWS])
        is_separating[candidates] = _have_disjoint_ranges(features[:, candidates], class_indices)
    return is_separating


def _have_disjoint_ranges(features: Array, class_indices: Array) -> Array:
    order = np.argsort(class_indices, kind="stable")
    class_starts = np.flatnonzero(np.diff(class_indices[order], prepend=-1))
    sorted_features = features[order]
    minima = np.sort(np.minimum.reduceat(sorted_features, class_starts), axis=0)
    maxima = np.sort(np.maximum.reduceat(sorted_features, class_starts), axis=0)
    return np.logical_and.reduce(maxima[:-1] < minima[1:])


@np.errstate(all="ignore")
def _find_determining_features(features: Array, target: Array) -> Array:
    """Return a mask of the `features` that are monotonic in `target`, or else of the terms of an exact linear fit."""
    is_target_increase = np.diff(np.sort(target)) > 0
    differences = np.diff(features[np.argsort(target, kind="stable")], axis=0)[is_target_increase]
    is_monotonic = (
        ((differences != 0).mean(axis=0) > 0.9)
        & ((differences >= 0).all(axis=0) | (differences <= 0).all(axis=0))
        & (np.count_nonzero(is_target_increase) > 10)
    )
    row_count, feature_count = features.shape
    if is_monotonic.any() or not 0 < feature_count <= min(MAX_LINEAR_TERMS, row_count // 3):
        return is_monotonic
    design = np.nan_to_num((features - features.mean(axis=0)) / features.std(axis=0), posinf=0, neginf=0)
    target = np.nan_to_num((target - target.mean()) / target.std())
    coefficients = np.linalg.solve(design.T @ design + 1e-9 * row_count * np.eye(feature_count), design.T @ target)
    return (np.abs(coefficients) > 1e-3) & (np.std(target - design @ coefficients) < 1e-4)
