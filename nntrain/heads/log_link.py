"""The base class of the heads for counts and amounts. Without hidden layers, each is a generalized linear model."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.distributions.functions import to_column_major
from nntrain.distributions.non_negative import MAX_WIDENED_RATIO, NonNegativeMixture
from nntrain.heads.base import Head
from nntrain.heads.calibration import HeldOutPredictions, fit_coverage_factor, fit_likelihood_factor
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.onnx import OnnxComponents
from nntrain.heads.regression import RegressionHead
from nntrain.heads.targets import NumericTargets
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.export.graph import Value

INITIAL_WEIGHT_SCALE = 0.1  # of the last layer, so that the first predictions are near the mean target
MAX_LOGIT = 80.0  # about where the kernels' exp saturates in float32
MIN_TARGET_SUM = 1e-9  # replaces the sum of targets that are all 0
MIN_INITIAL_VARIANCE_RATIO = 1e-4  # to the squared mean
MAX_MASS_FOR_COVERAGE = 0.3  # with larger point masses, the coverage barely depends on the calibration factor


class LogLinkHead(RegressionHead[NonNegativeMixture]):
    """The logits are the log of each target's mean, and then of its dispersion. The targets are not scaled.

    With `has_constant_dispersion`, the dispersion does not depend on the inputs.
    """

    metric_names = (*RegressionHead.metric_names, "deviance")
    logged_metrics = ("loss", "deviance")
    primary_metric = "deviance"
    has_dispersion: ClassVar[bool] = True
    power: float
    """The variance power of the deviance."""

    def __init__(self, targets: NumericTargets, has_constant_dispersion: bool = True) -> None:
        target_count = len(targets.names)
        super().__init__(targets, 2 * target_count if self.has_dispersion else target_count)
        self.exposure_logits = range(target_count)
        if has_constant_dispersion:
            self.constant_logits = range(target_count, self.logit_count)

    @abstractmethod
    def compute_variances(self, means: Any, dispersions: Any) -> Any:
        """Return the variances for arrays or ONNX values. They must be affine in `dispersions`, the exp of logits."""

    @abstractmethod
    def build_distribution(self, log_weights: Array, means: Array, stds: Array) -> NonNegativeMixture:
        """Return the mixture with these (rows, components, targets) moments, in the original target units."""

    def split_logits(self, logits: Array) -> tuple[Array, Array]:
        """Return the rows of a tile's `logits` for the means, and those for the dispersions."""
        return logits[: len(self.targets.names)], logits[len(self.targets.names) :]

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        """Start at the constant rate and dispersion that match the moments of `dataset`."""
        weight *= INITIAL_WEIGHT_SCALE
        weight[list(self.constant_logits)] = 0
        bias[:] = self._fit_constant_logits(dataset)

    def get_monotone_logits(self) -> MonotoneLogits:
        return self.describe_locations_first()

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> NonNegativeMixture:
        parameters = np.exp(np.clip(to_column_major(logits), -MAX_LOGIT, MAX_LOGIT))[:, None]
        means, dispersions = np.split(parameters, [len(self.targets.names)], axis=2)
        stds = np.sqrt(self.compute_variances(means, dispersions))
        return self.build_distribution(np.zeros((len(logits), 1)), means, stds)

    def can_share_ensemble_pass(self, other: Head) -> bool:
        return isinstance(other, type(self)) and other.power == self.power

    def compute_baseline_metrics(self, train: Dataset, scored: Dataset) -> Metrics:
        """Return the metrics on `scored` of the constant rate and dispersion that match the moments of `train`."""
        logits = self._fit_constant_logits(train)
        has_exposure = np.isin(np.arange(self.logit_count), self.exposure_logits)
        accumulator = self.create_accumulator(("rmse", "mae", "nll", "deviance"))
        for values, weights, exposures in _iter_rows(scored):
            accumulator.update(self.predict_distribution(logits + np.log(exposures) * has_exposure), values, weights)
        return accumulator.compute_metrics()

    def fit_coverage_factor(self, predictions: HeldOutPredictions) -> float:
        """Use the likelihood if the targets have large point masses. A very wide distribution has its mass near 0."""
        distribution = predictions.distribution
        if (
            distribution.compute_point_masses(distribution.decode_values(predictions.encoded)).mean()
            > MAX_MASS_FOR_COVERAGE
        ):
            return fit_likelihood_factor(predictions)
        return fit_coverage_factor(predictions, is_monotonic=False)

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        parameters = logits.apply_operator("Clip", -MAX_LOGIT, MAX_LOGIT).apply_operator("Exp")
        means = parameters.slice_columns(0, len(self.targets.names))
        dispersions = parameters.slice_columns(len(self.targets.names), self.logit_count)
        return OnnxComponents.from_single(means, self.compute_variances(means, dispersions) ** 0.5)

    def calibrate_onnx_stds(self, means: Value, stds: Value, factor: Value) -> Value:
        return (stds * factor).apply_operator("Min", means.apply_operator("Max", stds) * MAX_WIDENED_RATIO)

    def _fit_constant_logits(self, dataset: Dataset) -> Array:
        totals = sum(weights @ np.hstack([values, exposures]) for values, weights, exposures in _iter_rows(dataset))
        *target_sums, exposure_sum = np.asarray(totals)
        rates = np.array([target_sum or MIN_TARGET_SUM for target_sum in target_sums]) / (exposure_sum or 1)
        if not self.has_dispersion:
            return np.log(rates)
        excess = np.zeros(len(rates))
        variance_per_dispersion = np.zeros(len(rates))
        for values, weights, exposures in _iter_rows(dataset):
            means = rates * exposures
            min_variances = self.compute_variances(means, 0.0)
            excess += weights @ ((values - means) ** 2 - min_variances)
            variance_per_dispersion += weights @ (self.compute_variances(means, 1.0) - min_variances)
        min_dispersions = MIN_INITIAL_VARIANCE_RATIO * rates**2 / self.compute_variances(rates, 1.0)
        dispersions = excess / np.where(variance_per_dispersion > 0, variance_per_dispersion, np.inf)
        return np.log([*rates, *np.maximum(dispersions, min_dispersions)])


def _iter_rows(dataset: Dataset) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the (rows, targets) targets, the (rows,) sample weights and the (rows, 1) exposures of `dataset`."""
    for chunk in dataset.iter_chunks():
        assert chunk.targets is not None
        rows = chunk.row_indices
        weights = np.ones(len(rows)) if chunk.weights is None else chunk.weights[rows]
        exposures = np.ones((len(rows), 1)) if chunk.log_exposures is None else np.exp(chunk.log_exposures[rows])
        yield chunk.targets[rows], weights, exposures
