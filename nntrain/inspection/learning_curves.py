"""Detects instability, incomplete convergence and overfitting in the learning curves of a run's history."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nntrain.dataset import Array

MAX_CURVES = 5  # the number of an ensemble's members that are analyzed
MIN_EPOCHS_FOR_TREND = 10
MIN_ERROR = 1e-9
ERROR_RATE_OFFSET = 0.01  # keeps the logarithm finite if no row is misclassified

# These are differences of logarithms, so 0.1 is a change of about 10%.
MIN_SPIKE = 0.2
MIN_FINAL_DECREASE = 0.03
MIN_DEGRADATION = 0.15
MIN_OVERFIT_TRAIN_DECREASE = 0.1
MIN_OVERFIT_VALIDATION_INCREASE = 0.02


class LearningCurve(NamedTuple):
    """The logarithms of one network's losses and validation error, by epoch.

    `validation_error` is the error that the diagnosis compares. The loss of an increasingly confident classifier can
    rise while its error rate does not.
    """

    train_loss: Array
    validation_loss: Array
    validation_error: Array

    def has_early_minimum(self, patience: int | None) -> bool:
        """Return whether the best epoch precedes the last by `patience` epochs, or by a third of all epochs."""
        epoch_count = len(self.validation_loss)
        if epoch_count < MIN_EPOCHS_FOR_TREND:
            return False
        epochs_since_best = epoch_count - 1 - int(self.validation_loss.argmin())
        return epochs_since_best >= min(patience or epoch_count, epoch_count / 3)

    def is_unstable(self) -> bool:
        """Return whether the training loss rises by more than `MIN_SPIKE` in over 25% of the last half's epochs."""
        is_spike = np.diff(self.train_loss[len(self.train_loss) // 2 :]) > MIN_SPIKE
        return len(is_spike) > 3 and bool(is_spike.mean() > 0.25)

    def is_still_decreasing(self) -> bool:
        """Return whether `train_loss` decreases in its last third, or is shorter than `MIN_EPOCHS_FOR_TREND`."""
        losses = _compute_moving_average(self.train_loss)
        if len(losses) < MIN_EPOCHS_FOR_TREND:
            return True
        return bool(losses[len(losses) * 2 // 3] - losses[-1] > MIN_FINAL_DECREASE)

    def has_degraded(self) -> bool:
        """Return whether the final `validation_error` exceeds its minimum by more than `MIN_DEGRADATION`."""
        errors = _compute_moving_average(self.validation_error)
        return len(errors) > 1 and bool(errors[-1] - errors.min() > MIN_DEGRADATION)

    def has_overfitted(self) -> bool:
        """Return whether, after the best epoch, the training loss decreases while the validation loss increases."""
        train_losses = _compute_moving_average(self.train_loss)
        validation_losses = _compute_moving_average(self.validation_loss)
        if len(train_losses) != len(validation_losses) or len(train_losses) < 2:
            return False
        best_index = validation_losses.argmin()
        # An epoch's training loss is a mean over its steps, so it lags the validation loss by half an epoch.
        train_decrease = train_losses[best_index : best_index + 2].mean() - train_losses[-1]
        validation_increase = validation_losses[-1] - validation_losses[best_index]
        return bool(
            train_decrease > MIN_OVERFIT_TRAIN_DECREASE and validation_increase > MIN_OVERFIT_VALIDATION_INCREASE
        )


def extract_learning_curves(history: Mapping[str, Any], measure_name: str) -> list[LearningCurve]:
    """Return the curves of the first `MAX_CURVES` members in `history`, for the `ErrorMeasure` named `measure_name`."""
    row_count = len(history.get("train_loss", ()))
    member_numbers = np.asarray(history["member"], float) if "member" in history else np.ones(row_count)
    selected_numbers = sorted(set(member_numbers.tolist()))[:MAX_CURVES]
    return [_extract_learning_curve(history, member_numbers == number, measure_name) for number in selected_numbers]


def is_true_for_majority(curves: Sequence[LearningCurve], predicate: Callable[[LearningCurve], bool]) -> bool:
    return 2 * sum(map(predicate, curves)) > len(curves)


def _extract_learning_curve(history: Mapping[str, Any], row_mask: Array, measure_name: str) -> LearningCurve:
    def get_finite_values(column_name: str) -> Array:
        values = np.asarray(history[column_name], float)[row_mask] if column_name in history else np.empty(0)
        return values[np.isfinite(values)]

    def to_log_scale(errors: Array) -> Array:
        if measure_name == "nll":  # a negative log-likelihood is already half the logarithm of a variance
            return 2 * errors
        return np.log(np.maximum(errors, MIN_ERROR))

    train_loss = get_finite_values("train_loss")
    validation_loss = get_finite_values("validation_loss")
    validation_error = validation_loss
    if measure_name == "error":
        validation_error = 1 + ERROR_RATE_OFFSET - get_finite_values("validation_accuracy")
    return LearningCurve(to_log_scale(train_loss), to_log_scale(validation_loss), to_log_scale(validation_error))


def _compute_moving_average(values: Array) -> Array:
    """Average `values` over a window of 5% of their length, so that one noisy epoch has little effect."""
    window_size = 1 + len(values) // 20
    cumulative_sums = np.cumsum(np.append(0, values))
    return (cumulative_sums[window_size:] - cumulative_sums[:-window_size]) / window_size
