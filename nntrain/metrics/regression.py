"""Regression metrics. With several targets, `nll` is joint and the others are means over the targets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.numeric import NumericMixture
from nntrain.metrics.base import Chunk, LossFunction, Metric, MetricAccumulator, make_mean_metric


@dataclass(eq=False)
class RegressionChunk(Chunk[NumericMixture]):
    origin: Array  # the first row's targets; moments about them avoid cancellation, and are 0 for a constant target

    @cached_property
    def values(self) -> Array:
        return self.distribution.decode_values(self.encoded)

    @cached_property
    def residuals(self) -> Array:
        return self.values - self.distribution.compute_mean()

    def sum_squared_errors(self) -> Array:
        return self.weights @ self.residuals**2

    def sum_absolute_errors(self) -> Array:
        return self.weights @ np.abs(self.residuals)

    def sum_target_moments(self) -> Array:
        centered = self.values - self.origin
        return np.array([self.weights @ centered, self.weights @ centered**2])

    def sum_crps(self) -> Array:
        return self.weights @ self.distribution.compute_crps(self.encoded)

    def sum_deviances(self) -> Array:
        return self.weights @ cast(Any, self.distribution).compute_deviance(self.encoded)

    def sum_pinball_losses(self) -> Array:
        return self.weights @ cast(Any, self.distribution).compute_pinball_loss(self.encoded)

    def sum_covered(self) -> Array:
        """Sum the weights of the rows that lie between the 5% and 95% quantiles, with random tie-breaking."""
        return self.weights @ self.distribution.is_in_interval(self.encoded, 0.9)


def _compute_rmse(total_weight: float, squared_errors: Array) -> float:
    return np.sqrt(squared_errors / total_weight).sum() / squared_errors.size


def _compute_r2(total_weight: float, squared_errors: Array, moments: Array) -> float:
    first_moment, second_moment = moments
    return 1 - (squared_errors / (second_moment - first_moment**2 / total_weight)).mean()


class RegressionMetrics(MetricAccumulator[RegressionChunk]):
    metrics: ClassVar[Mapping[str, Metric]] = {
        "loss": make_mean_metric(RegressionChunk.sum_losses),
        "rmse": Metric(_compute_rmse, (RegressionChunk.sum_squared_errors,)),
        "mae": make_mean_metric(RegressionChunk.sum_absolute_errors),
        "r2": Metric(_compute_r2, (RegressionChunk.sum_squared_errors, RegressionChunk.sum_target_moments)),
        "nll": make_mean_metric(RegressionChunk.sum_negative_log_likelihoods),
        "crps": make_mean_metric(RegressionChunk.sum_crps),
        "coverage_90": make_mean_metric(RegressionChunk.sum_covered),
        "deviance": make_mean_metric(RegressionChunk.sum_deviances),
        "pinball_loss": make_mean_metric(RegressionChunk.sum_pinball_losses),
    }

    def __init__(self, names: Iterable[str], compute_losses: LossFunction) -> None:
        super().__init__(names, compute_losses)
        self._origin: Array | None = None

    def create_chunk(self, distribution: NumericMixture, encoded: Array, weights: Array) -> RegressionChunk:
        if self._origin is None:
            self._origin = distribution.decode_values(encoded[0])
        return RegressionChunk(distribution, encoded, weights, self.compute_losses, self._origin)

    def merge(self, other: Self) -> None:
        """Add the rows of `other`, whose moments are shifted to the origin of this accumulator."""
        if other._origin is None:
            return
        if self._origin is None:
            self._origin = other._origin
        super().merge(other)
        if (moments := other._sums.get(RegressionChunk.sum_target_moments)) is not None:
            shift = other._origin - self._origin
            shift_sum = other.total_weight * shift
            self._sums[RegressionChunk.sum_target_moments] += [shift_sum, shift * (2 * moments[0] + shift_sum)]
