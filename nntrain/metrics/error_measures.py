"""The error measures of the bias-variance diagnosis. `Head.choose_error_measure` selects one."""

import math
from abc import ABC, abstractmethod

from nntrain.formatting import format_number
from nntrain.stored_format import Metrics


class ErrorMeasure(ABC):
    name: str

    def get_error(self, metrics: Metrics) -> float | None:
        return metrics.get(self.name)

    def to_additive_scale(self, error: float) -> float:
        """Convert `error` to a scale on which bias and variance are additive."""
        return error

    @abstractmethod
    def estimate_standard_error(self, metrics: Metrics, additive_error: float) -> float:
        """Return the standard error of `additive_error` on the rows that `metrics` was computed from."""

    def format_error(self, error: float) -> str:
        return format_number(float(error))


class ErrorRate(ErrorMeasure):
    name = "error"

    def get_error(self, metrics: Metrics) -> float | None:
        accuracy = metrics.get("label_accuracy", metrics["accuracy"])
        return None if accuracy is None else 1 - accuracy

    def estimate_standard_error(self, metrics: Metrics, additive_error: float) -> float:
        """Return the Agresti-Coull standard error, which is positive even if no row is misclassified."""
        adjusted_count = metrics["rows"] + 4
        rate = (additive_error * metrics["rows"] + 2) / adjusted_count
        return math.sqrt(rate * (1 - rate) / adjusted_count)

    def format_error(self, error: float) -> str:
        return f"{error:.2%}" if 0 < error < 0.01 else f"{error:.1%}"


class LogLoss(ErrorMeasure):
    name = "log_loss"

    def estimate_standard_error(self, metrics: Metrics, additive_error: float) -> float:
        """Return the standard error, assuming that a few rows of a rare class each add a loss of about 2."""
        return math.sqrt(2 * additive_error / metrics["rows"])


class Rmse(ErrorMeasure):
    name = "rmse"

    def to_additive_scale(self, error: float) -> float:
        return error * error

    def estimate_standard_error(self, metrics: Metrics, additive_error: float) -> float:
        """Return the standard error, with a kurtosis estimated from rmse / mae: 3 if normal, and 6 if Laplace."""
        ratio = metrics["rmse"] / metrics["mae"] if metrics["mae"] else 1.0
        kurtosis = max(3.0, 3 * (ratio / math.sqrt(math.pi / 2)) ** 6)
        return additive_error * math.sqrt((kurtosis - 1) / metrics["rows"])


class Nll(ErrorMeasure):
    """The negative log-likelihood. Its additive scale is the variance of a normal density with the same value."""

    name = "nll"

    def __init__(self, target_count: int) -> None:
        self.target_count = target_count

    def to_additive_scale(self, error: float) -> float:
        return math.exp(min(2 * error / self.target_count, 700))

    def estimate_standard_error(self, metrics: Metrics, additive_error: float) -> float:
        return additive_error * math.sqrt(2 / (metrics["rows"] * self.target_count))
