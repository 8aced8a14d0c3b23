"""Determines from the training and validation errors whether a model has high bias or high variance.

    bias     = training error - best possible error
    variance = validation error - max(training error, best possible error)

Both are computed on the additive scale of the error measure, on which an RMSE is squared. They are significant only if
they exceed a fraction of the constant baseline's error. Variance must also exceed the sampling error.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from nntrain.metrics.error_measures import ErrorMeasure
from nntrain.stored_format import Metrics

type Verdict = Literal["bias", "variance", "both", "neither", "unclear"]

# These are fractions of the baseline's error.
SIGNIFICANT_FRACTION = 0.02
SIGNIFICANT_BIAS_WITHOUT_BEST_ERROR = 0.05
MAX_MILD_VARIANCE = 0.05
MAX_UNDETECTED_VARIANCE = 0.1  # if more variance is within the sampling error, the validation rows are too few

RELATIVE_TOLERANCE = 0.1  # as a fraction of the error that the bias or variance adds to
MIN_RELATIVE_SIZE = 0.25  # bias below this fraction of the variance is not reported, and vice versa
NORMAL_QUANTILE_95 = 1.645


def get_baseline_metrics(run_metrics: Mapping[str, Any]) -> Metrics:
    """Return the baseline's metrics on the rows of the validation metrics, or else on the training rows."""
    return run_metrics.get("validation_baseline") or run_metrics["baseline"]


@dataclass(frozen=True)
class Diagnosis:
    """The errors are in the units of `measure`. The margins are one-sided 95% bounds, on its additive scale.

    Three indicators of sufficient capacity exclude bias:

    - `has_overfitted`: after the best epoch, the training loss kept decreasing while the validation loss increased.
      Early stopping then only limits the variance.
    - `has_plateaued`: a large network stopped improving long before its last epoch. Unless `best_error` is set, the
      remaining error is attributed to noise.
    - `has_excess_capacity`: the evidence framework's effective parameter count is less than half of the total.
      This too applies only if `best_error` is not set.
    """

    measure: ErrorMeasure
    train_error: float
    validation_error: float | None
    best_error: float | None
    train_baseline_error: float  # the scale of all thresholds
    validation_baseline_error: float | None  # the baseline that is reported with the validation error
    validation_row_count: int
    train_margin: float
    validation_margin: float
    has_overfitted: bool
    has_plateaued: bool
    has_excess_capacity: bool

    @classmethod
    def from_metrics(
        cls,
        measure: ErrorMeasure,
        run_metrics: Mapping[str, Any],
        best_error: float | None = None,
        *,
        has_overfitted: bool = False,
        has_plateaued: bool = False,
        has_excess_capacity: bool = False,
    ) -> Self | None:
        """Build from `run_metrics`. Return None if an error is undefined, or if the baseline's error is 0."""
        train_metrics = run_metrics["train"]
        validation_metrics = run_metrics["validation"]
        train_error = measure.get_error(train_metrics)
        train_baseline_error = measure.get_error(run_metrics["baseline"])
        if train_error is None or train_baseline_error is None:
            return None
        if not measure.to_additive_scale(train_baseline_error) > 0:
            return None
        validation_error = validation_baseline_error = None
        validation_row_count = 0
        train_margin = validation_margin = 0.0
        if validation_metrics:
            validation_error = measure.get_error(validation_metrics)
            if validation_error is None:
                return None
            validation_baseline_error = measure.get_error(get_baseline_metrics(run_metrics))
            validation_row_count = validation_metrics["rows"]
            train_margin = _compute_margin(measure, train_metrics, train_error)
            validation_margin = _compute_margin(measure, validation_metrics, validation_error)
        return cls(
            measure,
            train_error,
            validation_error,
            best_error,
            train_baseline_error,
            validation_baseline_error,
            validation_row_count,
            train_margin,
            validation_margin,
            has_overfitted,
            has_plateaued,
            has_excess_capacity,
        )

    @cached_property
    def bias(self) -> float:
        is_noise = self.best_error is None and (self.has_plateaued or self.has_excess_capacity)
        if self.has_overfitted or is_noise:
            return 0.0
        return max(self.measure.to_additive_scale(self.train_error) - self._additive_best_error, 0.0)

    @cached_property
    def variance(self) -> float:
        if self.validation_error is None:
            return 0.0
        return max(self.measure.to_additive_scale(self.validation_error) - self._attainable_error, 0.0)

    @cached_property
    def has_high_bias(self) -> bool:
        if self.best_error is None:
            tolerance = SIGNIFICANT_BIAS_WITHOUT_BEST_ERROR * self._additive_baseline_error
        else:
            tolerance = self._compute_tolerance(self._additive_best_error)
        return self.bias > max(tolerance, MIN_RELATIVE_SIZE * self.variance)

    @cached_property
    def has_high_variance(self) -> bool:
        """Whether the variance is significant. Without `best_error` the bias may be noise, so it is not compared."""
        confirmed_bias = 0.0 if self.best_error is None else self.bias
        sampling_error = math.hypot(self.validation_margin, self.train_margin)
        tolerance = self._compute_tolerance(self._attainable_error)
        return self.variance > max(tolerance, sampling_error, MIN_RELATIVE_SIZE * confirmed_bias)

    @cached_property
    def has_too_few_rows(self) -> bool:
        """Whether the validation rows are too few to exclude high variance."""
        if self.validation_error is None:
            return True
        threshold = max(MAX_UNDETECTED_VARIANCE * self._additive_baseline_error, MIN_RELATIVE_SIZE * self.bias)
        return self.variance + self.validation_margin > threshold and not self.has_high_variance

    @cached_property
    def verdict(self) -> Verdict:
        if self.has_high_variance:
            return "both" if self.has_high_bias else "variance"
        is_bias_measurable = (
            self.validation_error is None or not self.has_too_few_rows or self.bias > self.validation_margin
        )
        if self.has_high_bias and is_bias_measurable:
            return "bias"
        return "unclear" if self.has_too_few_rows else "neither"

    def get_errors(self) -> dict[str, float]:
        """Return the errors that are defined, under their keys in metrics.json."""
        baseline_error = self.validation_baseline_error
        errors = {
            "best": self.best_error,
            "train": self.train_error,
            "validation": self.validation_error,
            "baseline": self.train_baseline_error if baseline_error is None else baseline_error,
        }
        return {name: error for name, error in errors.items() if error is not None}

    def format_comparison(self) -> str:
        errors = ", ".join(f"{name} {self.measure.format_error(error)}" for name, error in self.get_errors().items())
        return f"{self.measure.name}: {errors}"

    def format_headline(self) -> str:
        """Return a one-line summary of `verdict`. Without `best_error`, bias and noise are not distinguished."""
        has_best_error = self.best_error is not None
        if self.validation_error is None:
            limitation = "no validation rows"
        else:
            limitation = f"{self.validation_row_count:,} validation rows are too few"
        match self.verdict:
            case "bias" if self.has_too_few_rows:
                return f"{'high bias' if has_best_error else 'bias or noise'}; {limitation} to estimate variance"
            case "bias":
                return "high bias" if has_best_error else "bias or noise, not variance"
            case "variance":
                is_high = self.variance > MAX_MILD_VARIANCE * self._additive_baseline_error
                return "high variance" if is_high else "mild variance"
            case "both":
                return "high bias and high variance" if has_best_error else "high variance, and perhaps bias"
            case "neither":
                return "no sign of high bias or high variance"
            case "unclear" if self.has_excess_capacity:
                return f"the evidence chose the weight decay, and found excess capacity; {limitation} to verify the fit"
            case "unclear":
                return f"{limitation} to distinguish bias from variance"

    @property
    def _additive_baseline_error(self) -> float:
        return self.measure.to_additive_scale(self.train_baseline_error)

    @property
    def _additive_best_error(self) -> float:
        return 0.0 if self.best_error is None else self.measure.to_additive_scale(self.best_error)

    @property
    def _attainable_error(self) -> float:
        """The lowest additive error that the network has reached in training and that is possible on new rows."""
        if self.has_overfitted and self.best_error is not None:
            return self._additive_best_error
        return max(self.measure.to_additive_scale(self.train_error), self._additive_best_error)

    def _compute_tolerance(self, reference_error: float) -> float:
        """Return the largest insignificant excess over the additive `reference_error`.

        If `best_error` is positive, doubling `reference_error` is always significant.
        """
        min_tolerance = SIGNIFICANT_FRACTION * self._additive_baseline_error
        tolerance = min_tolerance + RELATIVE_TOLERANCE * reference_error
        if not self._additive_best_error:
            return tolerance
        reducible_error = max(self._additive_baseline_error - self._additive_best_error, min_tolerance)
        return min(tolerance, reference_error, reducible_error / 4)


def _compute_margin(measure: ErrorMeasure, metrics: Metrics, error: float) -> float:
    return NORMAL_QUANTILE_95 * measure.estimate_standard_error(metrics, measure.to_additive_scale(error))
