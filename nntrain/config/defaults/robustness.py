"""The defaults that protect a table's model from skewed features, outliers and extrapolation. See docs/defaults.md."""

import logging
from dataclasses import replace

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.heads import LinearSpec
from nntrain.data.disk_dataset import concatenate_datasets
from nntrain.dataset import Array, Dataset, InputSpec, gather_rows, iter_weighted_targets
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.layers.base import get_sample_size
from nntrain.layers.ridge import MAX_DESIGN_COLUMNS, fit_line, select_one_hot_columns
from nntrain.preprocessing.outliers import find_target_outliers
from nntrain.stored_format import Settings

log = logging.getLogger("nntrain")

MIN_ROWS_PER_LINEAR_FEATURE = 1.5  # with fewer, a member's line interpolates its training rows


def choose_robustness_settings(config: Config, splits: DataSplits) -> Settings:
    """Return the default `distance_aware`, `linear_path` and `max_residual` of the `model` block."""
    inputs = splits.encoder.input_spec
    targets = splits.encoder.targets
    is_log = config.data.target_transform == "log"  # the exponential would amplify any extrapolation
    if inputs.outlier_limits is None or is_log:
        return {}
    settings: Settings = {"distance_aware": True}
    specs = config.model.resolve_architecture(targets).head_specs
    max_feature_count = min(len(splits.train) / MIN_ROWS_PER_LINEAR_FEATURE, MAX_DESIGN_COLUMNS)
    can_fit_line = inputs.shape[0] <= max_feature_count
    activations = [spec.activation if isinstance(spec, LinearSpec) else None for spec in specs]
    is_linear = [
        activation == "identity" or spec.uses_moments for spec, activation in zip(specs, activations, strict=True)
    ]
    if "relu" in activations:
        return settings
    if any(is_linear):
        rows = concatenate_datasets(splits.train, splits.validation) if splits.validation else splits.train
        settings["linear_path"] = can_fit_line
        settings["max_residual"] = _choose_max_residual(
            rows, inputs, np.resize(is_linear, len(targets.names)), can_fit_line
        )
    elif any(spec.type in ("student_t", "quantile") for spec in specs):
        settings["linear_path"] = can_fit_line and not _has_target_outliers(splits.train)
    return settings


def _has_target_outliers(dataset: Dataset) -> bool:
    """Return whether a target of `dataset` would dominate the least-squares fit of the linear path."""
    targets = np.concatenate([encoded for encoded, _ in iter_weighted_targets(dataset)])
    return bool(find_dominant_rows(np.nan_to_num(targets)).any())


def _choose_max_residual(dataset: Dataset, inputs: InputSpec, is_linear: Array, can_fit_line: bool) -> float | None:
    """Return a residual between those of the inlier and the outlier targets, or None if no outlier is unexplained.

    `is_linear` is the mask of the targets to consider. A missing target counts as the mean.
    """
    targets = np.nan_to_num(np.concatenate([encoded[:, is_linear] for encoded, _ in iter_weighted_targets(dataset)]))
    is_outlier = find_target_outliers(targets)
    if not is_outlier.any():
        return None
    magnitudes = np.abs(targets).max(1)
    if can_fit_line:  # a rare category or a large feature may account for the outliers
        stride = 1 + len(dataset) // get_sample_size(inputs.shape[0])
        indices = np.flatnonzero(is_outlier | (np.arange(len(dataset)) % stride == 0))
        rows = replace(gather_rows(dataset, indices), targets=targets[indices])
        line = fit_line(rows, inputs, select_one_hot_columns(inputs, len(indices)))
        relative_residuals = np.abs(line.residuals).max(1)[is_outlier[indices]] / magnitudes[is_outlier]
        if is_outlier.sum() > 1 and relative_residuals.max() < 0.5:
            return None
    log.info("%s row(s) have an outlier as their target; they are scored, but not trained on", is_outlier.sum())
    largest_inlier = magnitudes[~is_outlier].max()
    return float(f"{min(10 * largest_inlier, np.sqrt(largest_inlier * magnitudes[is_outlier].min())):.2g}")
