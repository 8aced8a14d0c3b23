"""Classification metrics.

With several labels, `accuracy` is the subset accuracy, `nll` is joint, and the others are means over the labels.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.discrete import Categorical, DiscreteDistribution
from nntrain.metrics.base import Chunk, LossFunction, Metric, MetricAccumulator, make_mean_metric
from nntrain.metrics.confusion import ConfusionAccumulator, sum_by_class
from nntrain.metrics.curves import CurveAccumulator, CurveScores, compute_defined_mean
from nntrain.stored_format import Metrics

CONFIDENCE_BINS = 15


@dataclass(eq=False)
class ClassificationChunk(Chunk[DiscreteDistribution]):
    """A `Chunk` of a classifier, in which `encoded` contains integer class indices."""

    threshold: float | None
    positive_index: int

    @cached_property
    def marginals(self) -> list[Categorical]:
        return self.distribution.get_marginals()

    @cached_property
    def predicted_classes(self) -> Array:
        return np.array(
            [marginal.predict_classes(self.threshold, self.positive_index) for marginal in self.marginals]
        ).T

    @property
    def class_count(self) -> int:
        """The number of classes of each target."""
        return self.marginals[0].log_probabilities.shape[1]

    def sum_log_losses(self) -> Array:
        log_probabilities = [
            marginal.compute_log_density(self.encoded[:, target, None])
            for target, marginal in enumerate(self.marginals)
        ]
        return -(np.array(log_probabilities) @ self.weights)

    def sum_correct_rows(self) -> Array:
        return self.weights @ (self.predicted_classes == self.encoded).all(1)

    def sum_correct_labels(self) -> Array:
        return self.weights @ (self.predicted_classes == self.encoded)

    def sum_class_totals(self) -> Array:
        """Return the (3, targets, classes) weights of the true, the predicted and the correct rows of each class."""
        by_target = zip(self.encoded.T, self.predicted_classes.T, strict=True)
        return np.stack([sum_by_class(*classes, self.weights, self.class_count) for classes in by_target], 1)

    def sum_positive_totals(self) -> Array:
        """Return the (3, targets) `sum_class_totals` of the positive class."""
        is_positive = self.encoded == self.positive_index
        is_predicted = self.predicted_classes == self.positive_index
        return np.array([self.weights @ mask for mask in (is_positive, is_predicted, is_positive & is_predicted)])

    def sum_overconfidence(self) -> Array:
        """Return the (targets, CONFIDENCE_BINS) weighted sums of confidence minus accuracy in each confidence bin."""
        sums = []
        for marginal, true_classes in zip(self.marginals, self.encoded.T, strict=True):
            confidence = np.exp(marginal.log_probabilities.max(1))
            bins = np.fmin(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(np.intp)
            is_correct = marginal.predict_classes() == true_classes
            sums.append(np.bincount(bins, self.weights * (confidence - is_correct), CONFIDENCE_BINS))
        return np.array(sums)


def _compute_macro_f1(total_weight: float, class_totals: Array) -> float:
    """Return the mean F1 over the true or predicted classes, or over the positive classes if multi-label."""
    true, predicted, correct = class_totals
    true_or_predicted = true + predicted
    scores = 2 * correct / np.where(true_or_predicted > 0, true_or_predicted, 1)
    return (scores[true_or_predicted > 0] if len(scores) == 1 else scores[:, 1]).mean()


def _compute_precision(total_weight: float, positive_totals: Array) -> float:
    """Return the mean precision of the targets. It is 0 for a target that has positives, but predicts none."""
    true, predicted, correct = positive_totals
    return compute_defined_mean(correct / np.where(predicted > 0, predicted, true))


def _compute_recall(total_weight: float, positive_totals: Array) -> float:
    true, _, correct = positive_totals
    return compute_defined_mean(correct / true)


def _compute_calibration_error(total_weight: float, overconfidence: Array) -> float:
    return np.abs(overconfidence).sum(1).mean() / total_weight


class ClassificationMetrics(MetricAccumulator[ClassificationChunk]):
    """Accumulates classification metrics with the binary decision `threshold`. Metrics in `undefined` are None.

    `positive_index` is the index of the positive one of two classes.
    """

    metrics: ClassVar[Mapping[str, Metric]] = {
        "loss": make_mean_metric(ClassificationChunk.sum_losses),
        "accuracy": make_mean_metric(ClassificationChunk.sum_correct_rows),
        "label_accuracy": make_mean_metric(ClassificationChunk.sum_correct_labels),
        "log_loss": make_mean_metric(ClassificationChunk.sum_log_losses),
        "nll": make_mean_metric(ClassificationChunk.sum_negative_log_likelihoods),
        "macro_f1": Metric(_compute_macro_f1, (ClassificationChunk.sum_class_totals,)),
        "precision": Metric(_compute_precision, (ClassificationChunk.sum_positive_totals,)),
        "recall": Metric(_compute_recall, (ClassificationChunk.sum_positive_totals,)),
        "calibration_error": Metric(_compute_calibration_error, (ClassificationChunk.sum_overconfidence,)),
    }

    def __init__(
        self,
        names: Iterable[str],
        compute_losses: LossFunction,
        threshold: float | None = None,
        undefined: Collection[str] = (),
        positive_index: int = 1,
    ) -> None:
        super().__init__(names, compute_losses)
        self.threshold = threshold
        self.undefined = undefined
        self.positive_index = positive_index
        self._has_curves = not set(self.names).isdisjoint(CurveScores._fields)
        self._curves = CurveAccumulator()
        self._curve_scores: dict[str, float] = {}
        self._confusions: list[ConfusionAccumulator] = []  # one for each target

    def create_chunk(self, distribution: DiscreteDistribution, encoded: Array, weights: Array) -> ClassificationChunk:
        return ClassificationChunk(
            distribution, encoded.astype(np.intp), weights, self.compute_losses, self.threshold, self.positive_index
        )

    def accumulate_chunk(self, chunk: ClassificationChunk) -> None:
        super().accumulate_chunk(chunk)
        if self._has_curves:
            problems = chunk.distribution.get_binary_problems(chunk.encoded, self.positive_index)
            self._curves.update(*problems, chunk.weights)
        if "confusion" in self.names:
            self._confusions = self._confusions or [ConfusionAccumulator(chunk.class_count) for _ in chunk.marginals]
            for target, confusion in enumerate(self._confusions):
                confusion.update(chunk.encoded[:, target], chunk.predicted_classes[:, target], chunk.weights)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._curves.merge(other._curves)
        self._confusions = self._confusions or [ConfusionAccumulator(part.class_count) for part in other._confusions]
        for confusion, other_confusion in zip(self._confusions, other._confusions, strict=False):
            confusion.merge(other_confusion)

    def compute_metrics(self) -> Metrics:
        if self._has_curves:
            with np.errstate(all="ignore"):
                self._curve_scores = self._curves.compute_means()._asdict()
        return super().compute_metrics()

    def compute_metric(self, name: str) -> Any:
        if name in self.undefined:
            return math.nan
        if name == "confusion":
            by_target = [confusion.to_json() for confusion in self._confusions]
            return by_target[0] if len(by_target) == 1 else by_target
        return self._curve_scores[name] if name in self._curve_scores else super().compute_metric(name)
