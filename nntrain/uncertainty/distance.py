"""Lowers the confidence of a prediction with the distance of its row from the range of the training rows.

Ensemble members tend to agree with each other far from the data, so their mixture alone is overconfident there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, InputSpec, copy_rows, sample_dataset
from nntrain.distributions.base import Distribution
from nntrain.stored_format import TrainingRangeState

MAX_RARE_OUTLIER_FRACTION = 0.01  # more frequent outliers, such as a code for missing values, are learned
MARGIN_PER_FEATURE_AND_ROW = 2  # new rows from the same distribution often fall this far outside a small sample
MAX_DISTANCE = 30
NONLINEARITY_GROWTH = 12
MAX_PROBED_FEATURES = 100
PROBE_ROW_COUNT = 8
PROBE_POINT_COUNT = 8


class TrainingRange(NamedTuple):
    """The bounds of each encoded numeric feature, and the `rates` at which the uncertainty grows beyond them.

    factor = 1 + max_i(rates[i] (e^d_i - 1)), where d_i is the distance of feature i from the range, in its widths.
    The exponential undoes the logarithmic compression of asinh scaling.

    A temperature alone would raise the probability of a rare class to 1 / classes. With `prior_logits`, the result of
    `Distribution.compute_prior_logits` for the training rows, logits become prior + (logits - prior) / factor instead.
    """

    low: Array
    high: Array
    rates: Array
    prior_logits: Sequence[list[float]] = ()

    @classmethod
    def from_dataset(cls, dataset: Dataset, input_spec: InputSpec) -> Self:
        """Return the range of `dataset` without its rare outliers, with rates of 1."""
        limits = np.inf if input_spec.outlier_limits is None else input_spec.outlier_limits
        lows = []
        highs = []
        outlier_counts = np.zeros(input_spec.shape, int)
        for chunk in dataset.iter_chunks():
            for rows in np.array_split(chunk.row_indices, 1 + len(chunk) * len(outlier_counts) // (1 << 20)):
                features = chunk.numeric[rows]
                is_outlier = np.abs(features) > limits
                inliers = np.where(is_outlier, 0, features) if is_outlier.any() else features
                outlier_counts += is_outlier.sum(0)
                lows.append([features.min(0, initial=np.inf), inliers.min(0, initial=np.inf)])
                highs.append([features.max(0, initial=-np.inf), inliers.max(0, initial=-np.inf)])
        are_frequent = outlier_counts > max(1, MAX_RARE_OUTLIER_FRACTION * len(dataset))
        low = np.where(are_frequent, *np.min(lows, axis=0)).astype(float)
        high = np.where(are_frequent, *np.max(highs, axis=0)).astype(float)
        margin = min(MARGIN_PER_FEATURE_AND_ROW * len(low) / len(dataset), 1) * np.where(high > low, high - low, 1)
        return cls(low - margin, high + margin, np.ones(len(low)))

    def calibrate_rows(self, distribution: Distribution, dataset: ArrayDataset, factor: float | Array) -> Distribution:
        """Return the `distribution` for `dataset`, calibrated by `factor` and by the distance of each row."""
        distance_factors = self.compute_factors(dataset)
        distribution = distribution.calibrate(factor * distance_factors)
        if not self.prior_logits or isinstance(distance_factors, float):
            return distribution
        return distribution.add_prior_logits(self.prior_logits, 1 - 1 / distance_factors[:, 0])

    def compute_factors(self, dataset: ArrayDataset) -> Array | float:
        """Return the (rows, 1, 1) factors for `Distribution.calibrate`, or 1 if all of `dataset` is in the range."""
        features = dataset.numeric.take(dataset.row_indices, axis=0)
        is_outside = (features < self.low) | (features > self.high)
        if not is_outside.any():
            return 1.0
        rows = np.flatnonzero(is_outside.any(1))
        distances = np.maximum(np.maximum(self.low - features[rows], features[rows] - self.high), 0)
        distances /= self.high - self.low
        factors = np.ones((len(dataset), 1, 1))
        factors[rows, 0, 0] += (self.rates * np.expm1(np.minimum(distances, MAX_DISTANCE))).max(1)
        return factors

    def fit_rates(
        self, dataset: Dataset, predict: Callable[[ArrayDataset], Array], expand: Callable[[Array], Array]
    ) -> Self:
        """Raise the rate of each feature on which `predict` depends nonlinearly, since only a line extends safely.

        `predict` returns (rows, targets) means in units of the noise. `expand` makes encoded values proportional to
        the original ones. Each feature is varied between its extremes in a sample of `dataset`.
        """
        feature_count = len(self.low)
        if not 0 < feature_count <= MAX_PROBED_FEATURES:
            return self
        sample = sample_dataset(dataset, 1000)
        inliers = np.clip(sample.numeric, self.low, self.high)
        points = np.linspace(inliers.min(0), inliers.max(0), PROBE_POINT_COUNT, axis=1)
        base_rows = np.linspace(0, len(sample) - 1, PROBE_ROW_COUNT).astype(int)
        rows = np.tile(base_rows, feature_count * PROBE_POINT_COUNT)
        numeric = inliers[rows].astype(sample.numeric.dtype).reshape(*points.shape, PROBE_ROW_COUNT, feature_count)
        numeric[np.arange(feature_count), :, :, np.arange(feature_count)] = points[:, :, None]
        probes = replace(copy_rows(sample.take(rows)), numeric=numeric.reshape(len(rows), -1))
        curves = predict(probes).reshape(*points.shape, -1)
        lines = np.stack([np.ones_like(points), expand(points)], axis=2)
        deviations = curves - lines @ np.linalg.pinv(lines) @ curves
        return self._replace(rates=1 + NONLINEARITY_GROWTH * np.sqrt(np.square(deviations).mean((1, 2))))

    def state_dict(self) -> TrainingRangeState:
        return {"low": self.low, "high": self.high, "rates": self.rates, "prior_logits": list(self.prior_logits)}

    @classmethod
    def from_state_dict(cls, state: TrainingRangeState) -> Self:
        return cls(state["low"], state["high"], state["rates"], state["prior_logits"])
