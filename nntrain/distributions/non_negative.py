"""The base classes of distributions over amounts and counts."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.numeric import NumericMixture
from nntrain.distributions.numerical import (
    Transform,
    approximate_z_scores,
    find_continuous_quantiles,
    find_integer_quantiles,
    integrate_crps,
)
from nntrain.rng import make_rng

MAX_WIDENED_RATIO = 2.0  # of the mean and the standard deviation. Beyond it, widening moves the quantiles toward 0
MIN_LOG_RATIO = -600.0  # of a quantile to the mean
TAIL_WIDTH = 5  # in standard deviations
MAX_SUMMED_COUNTS = 40
INTEGER_TOLERANCE = 1e-6  # for the rounding error of decoding


@dataclass(frozen=True, eq=False)
class NonNegativeMixture(NumericMixture):
    """Components on [0, inf) that are determined by their moments. They may have point masses.

    A subclass implements `evaluate_log_density` and `evaluate_cdf`. Both the fields and the densities are in the
    original target units, because a point mass has no Jacobian.
    """

    means: Array  # (rows, components, targets)
    stds: Array  # (rows, components, targets)
    power: float  # the variance power of the deviance: 1 for counts, 2 for the gamma distribution

    @abstractmethod
    def evaluate_log_density(self, values: Array) -> Array:
        """Return each component's log density, or log probability of a point mass, at (rows, 1, targets) `values`."""

    @abstractmethod
    def evaluate_cdf(self, values: Array) -> Array:
        """Return each component's CDF at the (rows, 1, targets) `values`, which are not negative."""

    def compute_point_masses(self, values: Array) -> Array:
        """Return the (rows, targets) probabilities of exactly `values`."""
        return np.zeros(values.shape)

    def get_encoded_moments(self) -> tuple[Array, Array]:
        return (self.means - self.targets.shift) / self.targets.scale, self.stds / self.targets.scale

    def compute_mean(self) -> Array:
        return self.average_components(self.means)

    def compute_std(self) -> Array:
        return self._combine_stds(self.means, self.stds, self.compute_mean())

    def decode_values(self, encoded: Array) -> Array:
        return self.targets.decode_amounts(encoded)

    def calibrate(self, factor: float | Array) -> Self:
        """Multiply the standard deviations by `factor`, up to a limit. The means do not change."""
        limit = MAX_WIDENED_RATIO * np.maximum(self.means, self.stds)
        return replace(self, stds=np.minimum(self.stds * factor, limit))

    def compute_component_log_density(self, encoded: Array) -> Array:
        values = self.decode_values(encoded)
        return np.where(values < 0, -np.inf, self.evaluate_log_density(values))

    def compute_component_cdf(self, encoded: Array) -> Array:
        return self._compute_cdf_anywhere(self.decode_values(encoded))

    def compute_log_likelihood(self, encoded: Array) -> Array:
        return self.compute_log_density(encoded)

    def compute_decoded_cdf(self, values: Array) -> Array:
        return self.average_components(self._compute_cdf_anywhere(values[:, None]))

    def compute_decoded_density(self, values: Array) -> Array:
        return self.average_components(np.exp(self.evaluate_log_density(values[:, None])))

    def compute_pit(self, encoded: Array) -> Array:
        """Return the randomized probability integral transform, which is uniform within the jump at a point mass."""
        masses = self.compute_point_masses(self.decode_values(encoded))
        return self.compute_cdf(encoded) - masses * make_rng(0, "inspect").random(masses.shape)

    def compute_coverage(self, encoded: Array, coverage: float) -> Array:
        """Return the probability that the randomized `compute_pit` of `encoded` is within `coverage` / 2 of 0.5."""
        masses = self.compute_point_masses(self.decode_values(encoded))
        upper = self.compute_cdf(encoded) - 0.5
        lower = upper - masses
        is_inside = np.abs(upper) <= coverage / 2
        overlaps = np.clip(upper, -coverage / 2, coverage / 2) - np.clip(lower, -coverage / 2, coverage / 2)
        return np.divide(overlaps, upper - lower, out=is_inside.astype(float), where=upper > lower)

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_deviance(self, encoded: Array) -> Array:
        """Return the (rows, targets) unit deviance of the mean, which is not finite outside the support."""
        values = self.decode_values(encoded)
        mean = self.compute_mean()
        ratios = values / mean
        if self.power == 1:
            return 2 * (np.where(values == 0, 0, values * np.log(ratios)) - values + mean)
        if self.power == 2:
            return 2 * (ratios - 1 - np.log(ratios))
        exponent = 2 - self.power
        return 2 * mean**exponent * ((ratios**exponent / exponent - ratios) / (exponent - 1) + 1 / exponent)

    def compute_crps(self, encoded: Array) -> Array:
        values = self.decode_values(encoded)
        start, stop = self._find_range()
        return self._integrate_crps(values, start, stop) + np.abs(values - np.clip(values, start, stop))

    def _find_range(self) -> tuple[Array, Array]:
        """Return (rows, targets) limits beyond which the square of the tail probability is negligible."""
        mean = self.compute_mean()
        std = self.compute_std()
        return np.maximum(mean - TAIL_WIDTH * std, 0), mean + TAIL_WIDTH * std * (1 + std / mean)

    def _integrate_crps(self, values: Array, start: Array, stop: Array) -> Array:
        """Integrate from `start` to `stop` over the square root of the value, in which a skewed CDF is smoother."""
        limits = np.sqrt([start, np.clip(values, start, stop), stop])
        return integrate_crps(self._compute_quadrature_cdf, lambda root: (root**2, 2 * root), *limits)

    def _compute_quadrature_cdf(self, values: Array) -> Array:
        """Return the CDF at `values`, or a smooth or a faster approximation that has nearly the same CRPS."""
        return self.compute_decoded_cdf(values)

    def _compute_cdf_anywhere(self, values: Array) -> Array:
        return np.where(values < 0, 0.0, self.evaluate_cdf(np.maximum(values, 0)))

    def _make_quantile_transform(self) -> Transform:
        """Return the map from z-scores to the quantiles of a log-normal distribution with the same moments."""
        mean = self.compute_mean()
        log_std = np.sqrt(np.log1p((self.compute_std() / mean) ** 2))

        def transform(z: Array) -> tuple[Array, Array]:
            log_ratios = log_std * (z - log_std / 2)
            values = mean * np.exp(np.maximum(log_ratios, MIN_LOG_RATIO))
            return values, np.where(log_ratios > MIN_LOG_RATIO, values * log_std, 0)

        return transform

    def _invert_cdf(self, levels: Array) -> Array:
        is_zero = self.compute_point_masses(np.zeros(levels.shape)) > levels
        quantiles = find_continuous_quantiles(self, np.where(is_zero, np.nan, levels), self._make_quantile_transform())
        return np.where(is_zero, 0.0, quantiles)


@dataclass(frozen=True, eq=False)
class CountMixture(NonNegativeMixture):
    """Components on the integers from 0. `evaluate_cdf` must interpolate smoothly between integers, from -1/2 on."""

    def decode_values(self, encoded: Array) -> Array:
        values = super().decode_values(encoded)
        integers = np.round(values)
        return np.where(np.abs(values - integers) < INTEGER_TOLERANCE, integers, values)

    def compute_component_log_density(self, encoded: Array) -> Array:
        return np.where(self.decode_values(encoded) % 1 == 0, super().compute_component_log_density(encoded), -np.inf)

    def compute_point_masses(self, values: Array) -> Array:
        return np.where((values >= 0) & (values % 1 == 0), self.compute_decoded_density(np.abs(values)), 0.0)

    def _find_range(self) -> tuple[Array, Array]:
        start, stop = super()._find_range()
        return np.floor(start), np.ceil(stop)

    def _integrate_crps(self, values: Array, start: Array, stop: Array) -> Array:
        """Sum over the first counts, unless the CDF rises in small steps, and integrate over the remaining ones."""
        is_smooth = (self.compute_std() > MAX_SUMMED_COUNTS / 8) & (self.compute_mean() > MAX_SUMMED_COUNTS / 2)
        boundary = np.where(is_smooth, start, np.minimum(start + MAX_SUMMED_COUNTS, stop))
        score = np.zeros(values.shape)
        for offset in range(MAX_SUMMED_COUNTS):
            if not len(rows := np.flatnonzero((start + offset < boundary).any(1))):
                break
            counts = start[rows] + offset
            cdf = self.take(rows).compute_decoded_cdf(counts)
            fraction_below = np.clip(values[rows] - counts, 0, 1)
            terms = fraction_below * cdf**2 + (1 - fraction_below) * (1 - cdf) ** 2
            score[rows] += np.where(counts < boundary[rows], terms, 0)
        if len(rows := np.flatnonzero((boundary < stop).any(1))):
            score[rows] += NonNegativeMixture._integrate_crps(self.take(rows), values[rows], boundary[rows], stop[rows])
        return score

    def _compute_quadrature_cdf(self, values: Array) -> Array:
        return self.average_components(self.evaluate_cdf(values[:, None] - 0.5))

    def _compute_cdf_anywhere(self, values: Array) -> Array:
        return super()._compute_cdf_anywhere(np.floor(values))

    def _invert_cdf(self, levels: Array) -> Array:
        estimates, _ = self._make_quantile_transform()(approximate_z_scores(levels))
        return find_integer_quantiles(self, levels, estimates, self.compute_std() / 16)
