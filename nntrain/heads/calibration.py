"""Fits the temperature and the prediction interval scale to held-out predictions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.rng import sample_indices
from nntrain.stored_format import CalibrationCurveState

type CalibrationMethod = Literal["coverage", "likelihood"]

COVERAGE = 0.9
MIN_ROWS_FOR_COVERAGE = 50  # with fewer, one or two rows would determine the interval
MAX_COVERAGE_OF_MEANS = 0.8  # as a fraction of the required coverage, for components of zero width
LOG_FACTOR_PRIOR_STD = 0.5  # prevents overconfidence when the few held-out rows are all predicted correctly
MAX_LOG_FACTOR = 4.0
LOCAL_LOG_FACTOR_RANGE = np.array([-1.5, 0.5])
FINITE_DIFFERENCE_STEP = 0.02
MAX_NEWTON_STEPS = 20
BISECTION_STEPS = 13
CURVE_BIN_COUNT = 3  # more bins start to separate the values of an integer target, such as a rating
CURVE_PRIOR_ROWS = 50  # a bin's log factor has a variance of about 1 / rows, so this is a prior of 0 +- 0.14
MAX_CURVE_ROWS = 9000  # enough for a standard error of 0.55% in the coverage of a bin
MAX_CURVE_LOG_FACTOR = 0.7
MIN_KNOT_SPACING = 0.01  # in mean absolute residuals. Closer bins differ only by ties and rounding errors


class HeldOutPredictions(NamedTuple):
    distribution: Any  # of the type that the head predicts
    encoded: Array  # (rows, targets)
    weights: Array  # (rows,)

    def calibrate(self, factor: float | Array) -> HeldOutPredictions:
        return self._replace(distribution=self.distribution.calibrate(factor))

    def take(self, indices: Array) -> HeldOutPredictions:
        return HeldOutPredictions(self.distribution.take(indices), self.encoded[indices], self.weights[indices])

    def count_effective_rows(self) -> float:
        """Return Kish's effective sample size."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights)) if self.weights.any() else 0.0


class CalibrationCurve(NamedTuple):
    """A factor on the scale of one numeric target, as a function of its predicted mean.

    Its logarithm is linear between the ascending `knots`, which are encoded means, and constant beyond them.
    """

    knots: Array
    log_factors: Array

    def compute_factors(self, distribution: Any) -> Array:
        """Return the (rows, 1, 1) factors for `distribution.calibrate`."""
        return np.exp(np.interp(distribution.encoded_mean, self.knots, self.log_factors))[:, None]

    def state_dict(self) -> CalibrationCurveState:
        return {"knots": self.knots.tolist(), "log_factors": self.log_factors.tolist()}

    @classmethod
    def from_state_dict(cls, state: CalibrationCurveState) -> Self:
        return cls(np.array(state["knots"], float), np.array(state["log_factors"], float))


def compute_curve_factors(curves: Sequence[CalibrationCurve | None], distribution: Any) -> Array:
    """Return the (rows, 1, targets) factors of `curves`, which has an entry for each target of `distribution`."""
    if len(curves) == 1 and curves[0]:
        return curves[0].compute_factors(distribution)
    ones = np.ones((len(distribution), 1, 1))
    pairs = zip(curves, distribution.get_marginals(), strict=True)
    return np.concatenate([curve.compute_factors(marginal) if curve else ones for curve, marginal in pairs], axis=2)


def fit_calibration_curve(
    predictions: HeldOutPredictions, factor: float, fit_factor: Callable[[HeldOutPredictions], float]
) -> CalibrationCurve | None:
    """Return the curve that corrects `factor`, the result of `fit_factor` for all `predictions` of one target.

    The rows are divided into equal bins by their predicted mean, and the factor of each bin is shrunk toward `factor`.
    The result is None if the rows are too few, or if the means or the factors of the bins do not differ.
    """
    if predictions.count_effective_rows() < CURVE_BIN_COUNT * MIN_ROWS_FOR_COVERAGE:
        return None
    rows = np.flatnonzero(predictions.weights)
    predictions = predictions.take(rows[sample_indices(len(rows), MAX_CURVE_ROWS)])
    means = predictions.distribution.encoded_mean[:, 0]
    bin_indices = np.array_split(np.argsort(means, kind="stable"), CURVE_BIN_COUNT)
    knots = np.array([means[indices[len(indices) // 2]] for indices in bin_indices], float)
    if np.diff(knots).min() <= MIN_KNOT_SPACING * np.abs(predictions.encoded[:, 0] - means).mean():
        return None
    bins = [predictions.take(indices) for indices in bin_indices]
    row_counts = np.array([part.count_effective_rows() for part in bins])
    log_factors = np.log([fit_factor(part) / factor for part in bins]).clip(-MAX_CURVE_LOG_FACTOR, MAX_CURVE_LOG_FACTOR)
    log_factors *= row_counts / (row_counts + CURVE_PRIOR_ROWS)
    return CalibrationCurve(knots, log_factors) if log_factors.any() else None


def fit_likelihood_factor(predictions: HeldOutPredictions, pseudo_count: float = 0.0) -> float:
    """Return the maximum a posteriori calibration factor for `predictions`, by Newton's method on its logarithm.

    For class probabilities, `pseudo_count` adds that many rows with uniformly random labels. As in Platt scaling, this
    limits the confidence when all rows are predicted correctly.

    Every default fit calls this, and importing scipy.optimize would take longer than a small fit.
    """
    if not predictions.weights.any():
        return 1.0
    weights = predictions.weights / predictions.weights.mean()

    def compute_loss(log_factor: float) -> float:
        distribution = predictions.distribution.calibrate(math.exp(log_factor))
        loss = -weights @ distribution.compute_log_density(predictions.encoded)
        if pseudo_count:
            loss -= pseudo_count * sum(marginal.log_probabilities.mean() for marginal in distribution.get_marginals())
        return float(loss) + (log_factor / LOG_FACTOR_PRIOR_STD) ** 2 / 2

    log_factor = 0.0
    h = FINITE_DIFFERENCE_STEP
    for _ in range(MAX_NEWTON_STEPS):
        below, center, above = (compute_loss(log_factor + offset) for offset in (-h, 0, h))
        derivative = (above - below) / (2 * h)
        curvature = (above - 2 * center + below) / h**2
        if not derivative or not math.isfinite(curvature):
            break
        step = derivative / max(curvature, 2 * abs(derivative))
        log_factor -= step
        if abs(step) < h:
            break
    return math.exp(log_factor)


def fit_coverage_factor(predictions: HeldOutPredictions, is_monotonic: bool = True) -> float:
    """Return the scale factor for `predictions` at which 90% prediction intervals have 90% expected coverage.

    For heavy-tailed residuals it is smaller than the result of `fit_likelihood_factor`. Unless the coverage
    `is_monotonic` in the factor, the search is limited to the neighborhood of that result.
    """
    row_count = np.count_nonzero(predictions.weights)
    if row_count < MIN_ROWS_FOR_COVERAGE:
        return fit_likelihood_factor(predictions)
    # A new row is equally likely to take any of row_count + 1 ranks.
    required_weight = COVERAGE * (row_count + 1) / row_count * predictions.weights.sum()
    observed_counts = np.count_nonzero(~np.isnan(predictions.encoded), axis=1)

    def sum_covered_weight(log_factor: float) -> float:
        distribution = predictions.distribution.calibrate(math.exp(log_factor))
        is_covered = distribution.compute_coverage(predictions.encoded, COVERAGE)
        return float(predictions.weights @ (is_covered.sum(1) / observed_counts))

    low = -MAX_LOG_FACTOR
    high = MAX_LOG_FACTOR
    if is_monotonic:
        min_covered_weight = sum_covered_weight(low)
        has_no_scale = min_covered_weight == sum_covered_weight(high)
        if has_no_scale or min_covered_weight > MAX_COVERAGE_OF_MEANS * required_weight:
            return fit_likelihood_factor(predictions)  # if the means alone span the interval, the factor would collapse
    else:
        center = math.log(fit_likelihood_factor(predictions))
        low, high = center + LOCAL_LOG_FACTOR_RANGE
        if sum_covered_weight(low) >= required_weight:
            return math.exp(center)
        if sum_covered_weight(high) < required_weight:
            return math.exp(max(center, high, key=sum_covered_weight))
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if sum_covered_weight(middle) < required_weight:
            low = middle
        else:
            high = middle
    return math.exp(high)
