"""Chooses the decision threshold of a binary classifier from held-out predictions."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nntrain.dataset import Array

DEFAULT_THRESHOLD = 0.5
MIN_PREDICTED_ROWS = 10  # with fewer, the top rows of a weak model often reach a required precision by chance
Z_SCORE_95 = 1.96


class ThresholdChoice(NamedTuple):
    """A `threshold`, and a description of its held-out metrics if they do not reach the required value."""

    threshold: float
    shortfall: str | None = None


@dataclass(frozen=True)
class ThresholdCurve:
    """The weighted counts at each of the ascending `thresholds`, which lie between the distinct probabilities."""

    probabilities: Array  # distinct and ascending; one fewer than the other arrays, whose last entries predict no row
    true_positives: Array
    false_positives: Array

    @classmethod
    def from_probabilities(cls, probabilities: Array, is_positive: Array, weights: Array) -> Self:
        """Build the curve of the (rows,) `probabilities` of the positive class, with the sample `weights`."""
        distinct, ranks = np.unique(probabilities, return_inverse=True)
        by_rank = np.bincount(2 * ranks + is_positive, weights, 2 * len(distinct)).reshape(-1, 2)
        false_positives, true_positives = np.vstack([by_rank[::-1].cumsum(0)[::-1], np.zeros(2)]).T
        return cls(distinct, true_positives, false_positives)

    @property
    def thresholds(self) -> Array:
        return (np.append(0, self.probabilities) + np.append(self.probabilities, 1)) / 2

    @property
    def precisions(self) -> Array:
        """The precision at each threshold, or NaN where no row is predicted positive."""
        predicted = self.true_positives + self.false_positives
        return self.true_positives / np.where(predicted > 0, predicted, np.nan)

    @property
    def recalls(self) -> Array:
        return self.true_positives / self.true_positives[0]

    @property
    def predicted_fractions(self) -> Array:
        predicted = self.true_positives + self.false_positives
        return predicted / predicted[0]

    @property
    def positive_rate(self) -> float:
        return float(self.precisions[0])

    def find_index(self, threshold: float) -> int:
        """Return the index of the counts that any `threshold` gives."""
        return int(self.probabilities.searchsorted(threshold))

    @property
    def has_both_classes(self) -> bool:
        return bool(self.true_positives[0] and self.false_positives[0])

    def maximize_metric(self, metric: str) -> ThresholdChoice:
        """Return the threshold that maximizes `metric`, breaking ties toward `DEFAULT_THRESHOLD`."""
        if not self.has_both_classes:
            return ThresholdChoice(DEFAULT_THRESHOLD)
        positives = self.true_positives[0]
        negatives = self.false_positives[0]
        true_negatives = negatives - self.false_positives
        misclassified = positives - self.true_positives + self.false_positives
        negative_f1 = 2 * true_negatives / (2 * true_negatives + misclassified)
        positive_f1 = 2 * self.true_positives / (2 * self.true_positives + misclassified)
        scores = {
            "accuracy": -misclassified,
            "balanced_accuracy": true_negatives / negatives + self.true_positives / positives,
            "f1": positive_f1,
            "macro_f1": negative_f1 + positive_f1,
        }[metric]
        best_thresholds = self.thresholds[scores == scores.max()]
        return ThresholdChoice(float(best_thresholds[np.abs(best_thresholds - DEFAULT_THRESHOLD).argmin()]))

    def reach_requirement(self, metric: str, required: float, row_weight: float) -> ThresholdChoice:
        """Return the lowest threshold with the `required` precision, or the highest with the `required` recall.

        The most extreme threshold that passes is optimistically biased, so each is scored with one additional error
        of `row_weight`, as in conformal prediction. If none passes, the result is the one that comes closest.
        """
        correct = self.true_positives / row_weight
        predicted = correct + self.false_positives / row_weight
        if metric == "precision":
            passing = np.flatnonzero(
                (correct >= required * (predicted + 1)) & (predicted.round() >= MIN_PREDICTED_ROWS)
            )
            index = passing[0] if len(passing) else _compute_wilson_lower_bounds(correct, predicted).argmax()
        else:
            passing = np.flatnonzero(correct >= required * (correct[0] + 1))
            index = passing[-1] if len(passing) else np.flatnonzero(correct == correct[0])[-1]
        threshold = float(self.thresholds[index])
        if len(passing):
            return ThresholdChoice(threshold)
        shortfall = (
            f"the closest threshold, {threshold:.4g}, has precision {correct[index] / predicted[index]:.3g} on "
            f"{predicted[index]:,.0f} predicted positive(s), and recall {correct[index] / correct[0]:.3g} on "
            f"{correct[0]:,.0f} positive(s)"
        )
        return ThresholdChoice(threshold, shortfall)


def choose_threshold(
    probabilities: Array, is_positive: Array, weights: Array, metric: str, required: float | None = None
) -> ThresholdChoice:
    """Return the threshold on the (rows,) `probabilities` that maximizes `metric`, or reaches its `required` value."""
    curve = ThresholdCurve.from_probabilities(probabilities, is_positive, weights)
    if required is None:
        return curve.maximize_metric(metric)
    if not curve.has_both_classes:
        return ThresholdChoice(DEFAULT_THRESHOLD, "they have only one class")
    positive_weights = weights[is_positive]
    row_weight = positive_weights @ positive_weights / positive_weights.sum()  # gives Kish's effective sample size
    return curve.reach_requirement(metric, required, row_weight)


def _compute_wilson_lower_bounds(successes: Array, counts: Array) -> Array:
    """Return the lower end of the 95% Wilson interval of each proportion `successes` / `counts`, or 0 for no count."""
    variances = successes * (counts - successes) / np.where(counts > 0, counts, 1)
    margins = Z_SCORE_95 * np.sqrt(variances + Z_SCORE_95**2 / 4)
    return (successes + Z_SCORE_95**2 / 2 - margins) / (counts + Z_SCORE_95**2)
