"""Streaming metrics. Each is a function of weighted sums over rows, so a file of any length is scored in chunks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.base import Distribution
from nntrain.stored_format import Metrics

POSITIVE_CLASS_METRICS = ("average_precision", "precision", "recall")
HIGHER_IS_BETTER = frozenset(
    {"accuracy", "label_accuracy", "macro_f1", "roc_auc", *POSITIVE_CLASS_METRICS, "r2", "coverage_90"}
)
TARGETS = "targets"  # with several targets, the key of the metrics of each
SEGMENTS = "segments"  # with `eval --by`, the key of the metrics of each segment
STANDARD_ERROR = "standard_error"
NESTED_KEYS = ("confusion", TARGETS, SEGMENTS, STANDARD_ERROR)

type LossFunction = Callable[[Any, Array], Array]
"""Maps a distribution and its encoded targets to the (rows,) losses that training minimizes."""


def split_metric_name(name: str) -> tuple[str, str]:
    """Split a `name` such as "mass.rmse" into its target and its metric. The target of "rmse" is ""."""
    target, _, metric = name.rpartition(".")
    return target, metric


def is_higher_better(name: str) -> bool:
    return split_metric_name(name)[1] in HIGHER_IS_BETTER


def flatten_metrics(metrics: Mapping[str, Any]) -> Metrics:
    """Return the scalar `metrics`, followed by those of each target under names such as "mass.rmse"."""
    flat = {name: value for name, value in metrics.items() if name not in NESTED_KEYS}
    for target, target_metrics in (metrics.get(TARGETS) or {}).items():
        flat |= {f"{target}.{name}": value for name, value in flatten_metrics(target_metrics).items()}
    return flat


@dataclass(eq=False)
class Chunk[D: Distribution]:
    """The predictions for one chunk of rows. Each `sum_` method returns a weighted sum over the rows."""

    distribution: D
    encoded: Array  # (rows, targets)
    weights: Array  # (rows,)
    compute_losses: LossFunction

    def sum_losses(self) -> Array:
        return self.weights @ self.compute_losses(self.distribution, self.encoded)

    def sum_negative_log_likelihoods(self) -> Array:
        return -(self.weights @ self.distribution.compute_log_likelihood(self.encoded))


class Metric(NamedTuple):
    """A metric whose value is formula(total_weight, *sums), where `sums` are the `statistics` summed over chunks."""

    formula: Callable[..., Any]
    statistics: tuple[Callable[[Any], Array], ...]


def compute_weighted_mean(total_weight: float, sums: Array) -> float:
    """Return `sums` / `total_weight`, averaged over the targets if `sums` has one value per target."""
    return sums.sum() / (sums.size * total_weight)


def make_mean_metric(statistic: Callable[[Any], Array]) -> Metric:
    return Metric(compute_weighted_mean, (statistic,))


class MetricAccumulator[C: Chunk](ABC):
    """Computes the metrics `names` over several chunks. The metric "rows" is the row count."""

    metrics: ClassVar[Mapping[str, Metric]]
    threshold: float | None = None  # the decision threshold of a binary classifier, for the next `update`

    def __init__(self, names: Iterable[str], compute_losses: LossFunction) -> None:
        self.names = tuple(names)
        self.compute_losses = compute_losses
        self._row_count = 0
        self.total_weight = 0.0
        used_metrics = [self.metrics[name] for name in self.names if name in self.metrics]
        self._sums: dict[Any, Any] = {statistic: 0.0 for metric in used_metrics for statistic in metric.statistics}

    @abstractmethod
    def create_chunk(self, distribution: Any, encoded: Array, weights: Array) -> C:
        """Return the `Chunk` of `distribution`, `encoded` and `weights`, on which each statistic is evaluated."""

    def update(self, distribution: Distribution, encoded: Array, weights: Array | None = None) -> None:
        """Accumulate `distribution` for the (rows, targets) `encoded` targets, with optional sample `weights`."""
        if not len(encoded):
            return
        if weights is None:
            weights = np.ones(len(encoded))
        self._row_count += len(encoded)
        self.total_weight += weights.sum()
        chunk = self.create_chunk(distribution, encoded, weights)
        with np.errstate(all="ignore"):
            self.accumulate_chunk(chunk)

    def accumulate_chunk(self, chunk: C) -> None:
        for statistic, total in self._sums.items():
            self._sums[statistic] = total + statistic(chunk)

    def merge(self, other: Self) -> None:
        """Add the rows of `other`, an accumulator of the same metrics."""
        self._row_count += other._row_count
        self.total_weight += other.total_weight
        for statistic, total in other._sums.items():
            self._sums[statistic] = self._sums[statistic] + total

    def compute_metrics(self) -> Metrics:
        """Return the value of each metric in `names`, or None for a metric that is undefined or not finite."""
        with np.errstate(all="ignore"):
            return {name: self._row_count if name == "rows" else self._compute_if_defined(name) for name in self.names}

    def compute_metric(self, name: str) -> Any:
        metric = self.metrics[name]
        return metric.formula(self.total_weight, *(self._sums[statistic] for statistic in metric.statistics))

    def _compute_if_defined(self, name: str) -> Any:
        if not self.total_weight:
            return None
        value = self.compute_metric(name)
        if isinstance(value, list | dict):
            return value
        return float(value) if math.isfinite(value) else None
