"""A mixture of diagonal Gaussians, in closed form."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.functions import (
    broadcast_rows,
    drop_broadcast_rows,
    log_softmax,
    sample_categorical,
    sample_uniform_rows,
    to_column_major,
    zero_missing_targets,
)
from nntrain.distributions.normal import LOG_SQRT_TWO_PI, normal_cdf, normal_pdf
from nntrain.distributions.numeric import NumericMixture
from nntrain.distributions.solvers import find_mixture_mode, find_mixture_quantile

if TYPE_CHECKING:
    from nntrain.heads.targets import NumericTargets

MIN_NOISE_STD = 1e-12  # keeps the density of a perfect fit finite
ZERO_TOLERANCE = 1e-9  # in standard deviations


@dataclass(frozen=True, eq=False)
class GaussianMixture(NumericMixture):
    """Gaussian components in encoded units. They are log-normal in the original target units if `targets.log` is set.

    With `non_negative`, quantiles and samples are clipped at zero. The mean is not adjusted for that clipping.
    """

    means: Array  # (rows, components, targets)
    stds: Array  # (rows, components, targets)
    non_negative: bool = False

    @classmethod
    def from_means(cls, means: Array, noise: Array, targets: NumericTargets, non_negative: bool = False) -> Self:
        """Build a single-component mixture from (rows, targets) `means` and the standard deviations `noise`.

        `noise` has the shape (targets,) or (rows, targets).
        """
        means = to_column_major(means)
        stds = np.maximum(noise, MIN_NOISE_STD, out=np.empty_like(means))
        return cls(np.zeros((len(means), 1)), targets, means[:, None], stds[:, None], non_negative)

    def get_marginals(self) -> list[Self]:
        return [
            replace(self, targets=targets, means=self.means[:, :, index, None], stds=self.stds[:, :, index, None])
            for index, targets in enumerate(self.targets.by_target)
        ]

    def get_encoded_moments(self) -> tuple[Array, Array]:
        return self.means, self.stds

    def compute_component_log_density(self, encoded: Array) -> Array:
        deviations = (encoded - self.means) / self.stds
        log_densities = -0.5 * deviations**2 - np.log(drop_broadcast_rows(self.stds)) - LOG_SQRT_TWO_PI
        return zero_missing_targets(log_densities, encoded)

    def compute_component_cdf(self, encoded: Array) -> Array:
        return normal_cdf((encoded - self.means) / self.stds)

    def compute_decoded_cdf(self, values: Array) -> Array:
        cdf = super().compute_decoded_cdf(values)
        return np.where(values < 0, 0.0, cdf) if self.non_negative else cdf

    def compute_pit(self, encoded: Array) -> Array:
        """Return the probability integral transform of `encoded`.

        With `non_negative`, the CDF jumps at zero, so a zero target maps to min(CDF(0), 0.5).
        """
        cdf = self.compute_cdf(encoded)
        if not self.non_negative:
            return cdf
        is_zero = self.targets.decode(encoded) <= ZERO_TOLERANCE * self.compute_std()
        return np.where(is_zero, np.minimum(cdf, 0.5), cdf)

    def calibrate(self, factor: float | Array) -> Self:
        """Multiply the standard deviation of every component by `factor`."""
        stds = drop_broadcast_rows(self.stds) * factor
        return replace(self, stds=stds if len(stds) == len(self) else broadcast_rows(stds, len(self)))

    def get_components(self) -> tuple[Array, Array, Array]:
        means, stds = self._get_unscaled_parameters()
        if self.targets.log:
            means = np.exp(means + stds**2 / 2)
            stds = means * np.sqrt(np.expm1(stds**2))
        return np.exp(self.log_weights), means, stds

    def compute_mean(self) -> Array:
        if not self.targets.log:
            return self._clip_to_support(self.targets.decode(self.encoded_mean))
        _, means, _ = self.get_components()
        return self.average_components(means)

    def compute_std(self) -> Array:
        if not self.targets.log:
            return super().compute_std()
        _, means, stds = self.get_components()
        return self._combine_stds(means, stds, self.average_components(means))

    def compute_mode(self) -> Array:
        """Return the (rows, targets) mode of the joint density."""
        log_weights = self.log_weights
        means = self.means
        if self.targets.log:
            # The factor 1/y of a log-normal density shifts each component down by its variance, and reweights it.
            scale = self.targets.scale
            log_weights = log_softmax(log_weights + ((self.stds * scale) ** 2 / 2 - means * scale).sum(2))
            means = means - self.stds**2 * scale
        return self._clip_to_support(self.targets.decode(find_mixture_mode(log_weights, means, self.stds)))

    def compute_quantile(self, level: float) -> Array:
        weights = np.broadcast_to(self._weights, self.log_weights.shape)
        return self._clip_to_support(self.targets.decode(find_mixture_quantile(weights, self.means, self.stds, level)))

    def is_in_interval(self, encoded: Array, coverage: float) -> Array:
        if not self.non_negative:
            return super().is_in_interval(encoded, coverage)
        # The point mass at zero spans many quantiles, and decoding may round a target of zero.
        tolerance = ZERO_TOLERANCE * self.compute_std()
        values = self.targets.decode(encoded)
        low = self.compute_quantile((1 - coverage) / 2) - tolerance
        high = self.compute_quantile((1 + coverage) / 2) + tolerance
        return (low <= values) & (values <= high)

    def sample(self, count: int, seed: int, first_row: int = 0) -> Array:
        uniforms = sample_uniform_rows(seed, first_row, (len(self), count, 1 + 2 * self.means.shape[2]))
        drawn = np.arange(len(self))[:, None], sample_categorical(self.log_weights, uniforms[:, :, 0])
        # Unlike NumPy's normal sampler, the Box-Muller transform consumes a fixed number of uniforms.
        normals = np.sqrt(-2 * np.log1p(-uniforms[:, :, 1::2])) * np.cos(2 * np.pi * uniforms[:, :, 2::2])
        return self._clip_to_support(self.targets.decode(self.means[drawn] + self.stds[drawn] * normals))

    def compute_crps(self, encoded: Array) -> Array:
        """Return the (rows, targets) CRPS E|Y - y| - E|Y - Y'| / 2 at the `encoded` targets y, for i.i.d. Y and Y'."""
        compute_distance = _compute_log_normal_distance if self.targets.log else _compute_normal_distance
        means, stds = self._get_unscaled_parameters()
        weights = self._weights[:, :, None]
        values = encoded * self.targets.scale + self.targets.shift
        score = self.average_components(compute_distance(means, stds, values[:, None], np.zeros(1)))
        for component in range(means.shape[1]):
            preceding = np.s_[:, : component + 1]
            current = np.s_[:, component, None]
            distances = compute_distance(means[preceding], stds[preceding], means[current], stds[current])
            pairs = weights[preceding] * weights[current] * distances
            score = score - pairs.sum(1) + pairs[:, component] / 2
        return score

    def _get_unscaled_parameters(self) -> tuple[Array, Array]:
        """Return the means and standard deviations in the original target units, or in log units if `targets.log`."""
        return self.means * self.targets.scale + self.targets.shift, self.stds * self.targets.scale

    def _clip_to_support(self, values: Array) -> Array:
        return np.maximum(values, 0) if self.non_negative else values


def _compute_normal_distance(mean: Array, std: Array, other_mean: Array, other_std: Array) -> Array:
    """Return E|X - X'| for independent X ~ N(mean, std^2) and X' ~ N(other_mean, other_std^2)."""
    difference_std = np.hypot(std, other_std)
    z = (mean - other_mean) / difference_std
    return difference_std * (z * (2 * normal_cdf(z) - 1) + 2 * normal_pdf(z))


def _compute_log_normal_distance(mean: Array, std: Array, other_mean: Array, other_std: Array) -> Array:
    """Return E|exp X - exp X'| for independent X ~ N(mean, std^2) and X' ~ N(other_mean, other_std^2)."""
    difference_std = np.hypot(std, other_std)

    def compute_partial_expectation_term(first_mean: Array, variance: Array, second_mean: Array) -> Array:
        z = (first_mean - second_mean + variance) / difference_std
        return np.exp(first_mean + variance / 2) * (2 * normal_cdf(z) - 1)

    first_term = compute_partial_expectation_term(mean, std**2, other_mean)
    second_term = compute_partial_expectation_term(other_mean, other_std**2, mean)
    return first_term + second_term
