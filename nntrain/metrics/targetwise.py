"""The metrics of several targets, each of which is scored on the rows that have it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.metrics.base import (
    POSITIVE_CLASS_METRICS,
    TARGETS,
    Chunk,
    LossFunction,
    Metric,
    MetricAccumulator,
    make_mean_metric,
    split_metric_name,
)
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.heads.base import Head

_MULTI_LABEL_SOURCES = {"label_accuracy": "accuracy", "macro_f1": "confusion"}
"""The metric of each label from which a multi-label metric is computed, if their names differ."""
_CLASS_DEPENDENT_METRICS = ("roc_auc", *POSITIVE_CLASS_METRICS)
"""The metrics that are undefined for a target that lacks a class in the scored rows. Their mean omits that target."""


@dataclass(eq=False)
class TargetwiseChunk(Chunk[Any]):
    threshold: float | None

    def sum_correct_rows(self) -> Array:
        """Sum the weights of the rows in which every observed class is predicted correctly."""
        is_correct = np.ones(len(self.encoded), bool)
        for rows, marginal, values in self.distribution.iter_observed_targets(self.encoded):
            is_correct[rows] &= marginal.predict_classes(self.threshold) == values[:, 0]
        return self.weights @ is_correct


class TargetwiseMetrics(MetricAccumulator[TargetwiseChunk]):
    """Accumulates `names` for the single-target `heads`. A target that is NaN in a row is missing.

    Those in `metrics` are joint, over the observed targets of each row. "mass.rmse" is a metric of one target, and
    "targets" has all metrics of all targets. Any other name is the mean over the targets that have rows.
    """

    metrics: ClassVar[Mapping[str, Metric]] = {
        "loss": make_mean_metric(TargetwiseChunk.sum_losses),
        "nll": make_mean_metric(TargetwiseChunk.sum_negative_log_likelihoods),
        "accuracy": make_mean_metric(TargetwiseChunk.sum_correct_rows),
    }

    def __init__(
        self, names: Iterable[str], compute_losses: LossFunction, heads: Iterable[Head], threshold: float | None
    ) -> None:
        super().__init__(names, compute_losses)
        self.threshold = threshold
        heads = list(heads)
        self._sources = _MULTI_LABEL_SOURCES if all(len(head.class_labels) == 2 for head in heads) else {}
        self._accumulators = {head.targets.names[0]: head.create_accumulator(self._list_names(head)) for head in heads}
        self._by_target: dict[str, Metrics] = {}

    def _list_names(self, head: Head) -> Iterable[str]:
        """Return the metrics of `head` that `names` require."""
        if TARGETS in self.names:
            return head.metric_names
        required = {}
        for target, name in map(split_metric_name, self.names):
            if target == head.targets.names[0]:
                required[name] = True
            elif not target and name not in self.metrics:
                required[self._sources.get(name, name)] = True
        return required

    def create_chunk(self, distribution: Any, encoded: Array, weights: Array) -> TargetwiseChunk:
        return TargetwiseChunk(distribution, encoded, weights, self.compute_losses, self.threshold)

    def accumulate_chunk(self, chunk: TargetwiseChunk) -> None:
        super().accumulate_chunk(chunk)
        if not any(accumulator.names for accumulator in self._accumulators.values()):
            return
        observed = chunk.distribution.iter_observed_targets(chunk.encoded)
        for accumulator, (rows, marginal, values) in zip(self._accumulators.values(), observed, strict=True):
            accumulator.threshold = self.threshold
            accumulator.update(marginal, values, chunk.weights[rows])

    def merge(self, other: Self) -> None:
        super().merge(other)
        for target, accumulator in self._accumulators.items():
            accumulator.merge(other._accumulators[target])

    def compute_metrics(self) -> Metrics:
        self._by_target = {target: accumulator.compute_metrics() for target, accumulator in self._accumulators.items()}
        return super().compute_metrics()

    def compute_metric(self, name: str) -> Any:
        if name in self.metrics:
            return super().compute_metric(name)
        if name == TARGETS:
            return self._by_target
        if name == "confusion":
            return [metrics[name] or [[0, 0], [0, 0]] for metrics in self._by_target.values()]
        target, name = split_metric_name(name)
        scored = [target] if target else [key for key, value in self._accumulators.items() if value.total_weight]
        source = name if target else self._sources.get(name, name)
        values = [self._by_target[key][source] for key in scored]
        if source == "confusion":
            values = [_compute_positive_f1(confusion) for confusion in values]
        if name in _CLASS_DEPENDENT_METRICS:
            values = [value for value in values if value is not None]
        return np.mean(values) if values and None not in values else math.nan


def _compute_positive_f1(confusion: list[list[float]]) -> float:
    (_, false_positives), (false_negatives, true_positives) = confusion
    return 2 * true_positives / (2 * true_positives + false_positives + false_negatives or 1)
