"""The base class of regression heads."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array, Dataset, compute_target_moments, iter_weighted_targets
from nntrain.distributions.gaussian import GaussianMixture
from nntrain.distributions.numeric import NumericMixture
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.heads.base import Head
from nntrain.heads.calibration import CalibrationMethod, HeldOutPredictions, fit_coverage_factor, fit_likelihood_factor
from nntrain.heads.columns import ColumnOptions, Columns, name_component_columns, name_sample_columns
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.targets import NumericTargets
from nntrain.metrics.error_measures import ErrorMeasure, Rmse
from nntrain.metrics.regression import RegressionMetrics
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.export.graph import Value
    from nntrain.heads.onnx import OnnxComponents, OnnxOutputs
    from nntrain.heads.report import RegressionReportSupport


class RegressionHead[D: NumericMixture](Head[NumericTargets, D]):
    metric_names: tuple[str, ...] = ("rows", "loss", "rmse", "mae", "r2", "nll", "crps", "coverage_90")
    logged_metrics = ("loss", "rmse")
    primary_metric = "rmse"
    baseline_description = "the mean"
    onnx_output_names: tuple[str, ...] = ("prediction", "std")

    def describe_locations_first(self) -> MonotoneLogits:
        """Return the `MonotoneLogits` of a head whose first logits alone determine the predictions, one each."""
        target_count = len(self.targets.names)
        return MonotoneLogits(range(target_count), range(target_count, self.logit_count), ignores_calibration=True)

    def build_target_columns(self, distribution: D, options: ColumnOptions, samples: Array | None) -> list[Columns]:
        columns = {"prediction": distribution.compute_mean(), "std": distribution.compute_std()}
        for level in options.quantiles:
            columns[name_quantile_column(level)] = distribution.compute_quantile(level)
        if samples is not None:
            columns |= name_sample_columns(samples)
        columns |= self.build_extra_columns(distribution)
        if options.components:
            weights, means, stds = distribution.get_components()
            target_weights = np.broadcast_to(weights[:, :, None], means.shape)
            columns |= name_component_columns({"weight": target_weights, "mean": means, "std": stds})
        target_count = len(self.targets.names)
        return [{name: values[:, target] for name, values in columns.items()} for target in range(target_count)]

    def build_extra_columns(self, distribution: D) -> Columns:
        """Return the head-specific (rows, targets) columns that `predict` writes for `distribution`."""
        return {}

    @property
    def density_dimension(self) -> int:
        return len(self.targets.names)

    def create_accumulator(self, names: Iterable[str], threshold: float | None = None) -> RegressionMetrics:
        return RegressionMetrics(names, self.compute_losses)

    def compute_baseline_metrics(self, train: Dataset, scored: Dataset) -> Metrics:
        """Return the metrics on `scored` of a Gaussian with the target mean and standard deviation of `train`."""
        mean, mean_square = compute_target_moments(train)
        baseline = GaussianMixture.from_means(mean[None], np.sqrt(np.maximum(mean_square - mean**2, 0)), self.targets)
        accumulator = self.create_evaluator(("rmse", "mae", "nll"))
        for encoded, weights in iter_weighted_targets(scored):
            accumulator.update(baseline.take(np.zeros(len(encoded), np.intp)), encoded, weights)
        return accumulator.compute_metrics()

    def choose_error_measure(self, baseline: Metrics, has_best_error: bool) -> ErrorMeasure:
        return Rmse()

    def fit_calibration(self, predictions: HeldOutPredictions, method: CalibrationMethod) -> float:
        """Return the factor for `predictions`. With `robust_noise`, residuals that would dominate it are excluded."""
        is_outlier = find_dominant_rows(predictions.encoded - predictions.distribution.encoded_mean)
        if self.robust_noise and is_outlier.any():
            predictions = predictions.take(np.flatnonzero(~is_outlier))
        return self.fit_coverage_factor(predictions) if method == "coverage" else fit_likelihood_factor(predictions)

    def fit_coverage_factor(self, predictions: HeldOutPredictions) -> float:
        """Return the factor at which the 90% prediction intervals cover 90% of the rows of `predictions`."""
        return fit_coverage_factor(predictions)

    @property
    def output_names(self) -> list[str]:
        return list(self.targets.names)

    @property
    def output_scales(self) -> Array:
        """The standard deviation of each of several targets, or 1 for a single target."""
        return np.ones(1) if len(self.targets.names) == 1 else self.targets.stds

    def compute_outputs(self, distribution: D) -> Array:
        return distribution.compute_mean()

    @property
    def report(self) -> RegressionReportSupport:
        from nntrain.heads.report import RegressionReportSupport

        return RegressionReportSupport(self)

    def calibrate_onnx_stds(self, means: Value, stds: Value, factor: Value) -> Value:
        """Build the components' `stds` after `Distribution.calibrate`. `means` and `stds` are decoded."""
        return stds * factor

    def build_onnx_outputs(self, mixed: OnnxComponents, calibration: Value, threshold: float | None) -> OnnxOutputs:
        """Build the mean and the standard deviation of the mixture."""
        targets = self.targets
        means = mixed.centers * targets.scale + targets.shift
        stds = self.calibrate_onnx_stds(means, mixed.stds * targets.scale, calibration)
        variances = stds * stds
        if targets.log:
            means = (means + variances / 2).apply_operator("Exp")
            variances = means * means * (variances.apply_operator("Exp") - 1)
        deviations = means - mixed.average_components(means, keep_axis=True)
        mean = mixed.average_components(means)
        std = mixed.average_components(variances + deviations * deviations).apply_operator("Sqrt")
        shape = [len(targets.names)] if len(targets.names) > 1 else []
        return {"prediction": (mean.reshape_rows(*shape), shape), "std": (std.reshape_rows(*shape), shape)}


def name_quantile_column(level: float) -> str:
    return f"q{np.format_float_positional(level)}"
