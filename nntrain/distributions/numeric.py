"""The base class of distributions over numeric targets."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.base import ComponentMixture
from nntrain.distributions.functions import (
    broadcast_rows,
    drop_broadcast_rows,
    logsumexp,
    sample_categorical,
    sample_uniform_rows,
)

if TYPE_CHECKING:
    from nntrain.heads.targets import NumericTargets

CRPS_CORE_WIDTH = 0.3  # in standard deviations; beyond it, the quadrature points spread out exponentially
CRPS_TAIL_WIDTH = 8.0


@dataclass(frozen=True, eq=False)
class NumericMixture(ComponentMixture):
    """A mixture whose components have independent targets. A single network may predict only one component.

    A subclass adds its parameters as (rows, components, targets) fields in encoded units, and implements the three
    abstract methods. The other methods are derived from them for an affine target encoding, and may be overridden
    by closed forms. Results are in the original target units unless documented otherwise.
    """

    targets: NumericTargets

    @abstractmethod
    def get_encoded_moments(self) -> tuple[Array, Array]:
        """Return the (rows, components, targets) means and standard deviations, in encoded units."""

    @abstractmethod
    def compute_component_log_density(self, encoded: Array) -> Array:
        """Return the (rows, components, targets) log densities at the (rows, 1, targets) `encoded` values."""

    @abstractmethod
    def compute_component_cdf(self, encoded: Array) -> Array:
        """Return the (rows, components, targets) cumulative probabilities at (rows, 1, targets) `encoded` values."""

    def calibrate(self, factor: float | Array) -> Self:
        """Return `self`. A subclass with a scale parameter overrides this to multiply the scale by `factor`."""
        return self

    def compute_log_density(self, encoded: Array) -> Array:
        return logsumexp(self.log_weights + self.compute_component_log_density(encoded[:, None]).sum(2))

    def compute_log_likelihood(self, encoded: Array) -> Array:
        return self.compute_log_density(encoded) - self.targets.compute_log_jacobian(encoded)

    def compute_cdf(self, encoded: Array) -> Array:
        """Return the (rows, targets) marginal cumulative probabilities at the `encoded` values."""
        return self.average_components(self.compute_component_cdf(encoded[:, None]))

    def compute_decoded_cdf(self, values: Array) -> Array:
        """Return the CDF at (rows, targets) `values` in the original target units. They may be outside the support."""
        cdf = self.compute_cdf(self.targets.encode(values))
        is_below_support = self.targets.find_invalid_values(values)
        return cdf if is_below_support is None else np.where(is_below_support, 0.0, cdf)

    def compute_decoded_density(self, values: Array) -> Array:
        """Return the marginal densities at (rows, targets) `values`. Both are in the original target units."""
        log_densities = self.compute_component_log_density(self.targets.encode(values)[:, None])
        return self.average_components(np.exp(log_densities)) / self.targets.scale

    def decode_values(self, encoded: Array) -> Array:
        """Return the `encoded` targets in the original units."""
        return self.targets.decode(encoded)

    def compute_pit(self, encoded: Array) -> Array:
        """Return the (rows, targets) probability integral transform of the `encoded` values.

        A value lies in the central prediction interval of probability p if its transform is within p / 2 of 0.5.
        """
        return self.compute_cdf(encoded)

    def average_components(self, values: Array) -> Array:
        """Return the (rows, targets) weighted mean of (rows, components, targets) `values`."""
        if values.shape[1] == 1:
            return values[:, 0]
        return np.einsum("nk,nkd->nd", self._weights, values)

    def fold_members(self, log_weights: Array) -> Self:
        """Return the mixture of the members with `log_weights`, whose single components are stacked along the rows."""
        arrays = self._get_arrays()
        shape = len(self) // len(log_weights), len(log_weights), -1
        folded: dict[str, Any] = {name: array.reshape(shape, order="F") for name, array in arrays.items()}
        folded["log_weights"] = broadcast_rows(log_weights[None], shape[0])
        return replace(self, **folded)

    def get_components(self) -> tuple[Array, Array, Array]:
        """Return the (rows, components) weights, and the (rows, components, targets) means and standard deviations."""
        means, stds = self.get_encoded_moments()
        return np.exp(self.log_weights), means * self.targets.scale + self.targets.shift, stds * self.targets.scale

    @cached_property
    def encoded_mean(self) -> Array:
        """The (rows, targets) mean in encoded units."""
        return self.average_components(self.get_encoded_moments()[0])

    def compute_mean(self) -> Array:
        """Return the (rows, targets) mean."""
        return self.targets.decode(self.encoded_mean)

    def compute_std(self) -> Array:
        """Return the (rows, targets) standard deviation, which includes the variance between components."""
        return self._combine_stds(*self.get_encoded_moments(), self.encoded_mean) * self.targets.scale

    def compute_quantile(self, level: float) -> Array:
        """Return the (rows, targets) marginal quantiles, for 0 < `level` < 1."""
        return self._invert_cdf(np.full((len(self), len(self.targets.names)), level))

    def compute_coverage(self, encoded: Array, coverage: float) -> Array:
        """Return whether the probability integral transform of each `encoded` value is within `coverage` / 2 of 0.5.

        For a value with a point mass, the result is the probability of that event when the tie is broken at random.
        """
        return np.abs(self.compute_cdf(encoded) - 0.5) <= coverage / 2

    def is_in_interval(self, encoded: Array, coverage: float) -> Array:
        """Return whether each `encoded` value lies in the central prediction interval of probability `coverage`."""
        return self.compute_coverage(encoded, coverage)

    def sample(self, count: int, seed: int, first_row: int = 0) -> Array:
        target_count = len(self.targets.names)
        uniforms = sample_uniform_rows(seed, first_row, (len(self), count, 1 + target_count))
        rows = np.repeat(np.arange(len(self)), count)
        components = sample_categorical(self.log_weights, uniforms[:, :, 0]).ravel()
        drawn: dict[str, Any] = {name: array[rows, components][:, None] for name, array in self._get_arrays().items()}
        drawn["log_weights"] = np.zeros((len(rows), 1))
        distribution = replace(self, **drawn)
        return distribution._invert_cdf(uniforms[:, :, 1:].reshape(-1, target_count)).reshape(-1, count, target_count)

    def compute_crps(self, encoded: Array) -> Array:
        """Return the (rows, targets) continuous ranked probability score, the integral of (CDF(x) - [x >= y])^2."""
        from nntrain.distributions.numerical import integrate_crps

        mean = self.compute_mean()
        width = CRPS_CORE_WIDTH * self.compute_std()
        observed = np.arcsinh((self.targets.decode(encoded) - mean) / width)
        limit = np.arcsinh(CRPS_TAIL_WIDTH / CRPS_CORE_WIDTH)

        def transform(t: Array) -> tuple[Array, Array]:
            return mean + width * np.sinh(t), width * np.cosh(t)

        start, stop = np.minimum(observed, -limit), np.maximum(observed, limit)
        return integrate_crps(self.compute_decoded_cdf, transform, start, observed, stop)

    @cached_property
    def _weights(self) -> Array:
        """The (rows, components) weights, or (1, components) if they are broadcast over the rows."""
        return np.exp(drop_broadcast_rows(self.log_weights))

    def _combine_stds(self, means: Array, stds: Array, mean: Array) -> Array:
        """Apply the law of total variance to components with these `means` and `stds`, whose mixture has `mean`."""
        if means.shape[1] == 1:
            return stds[:, 0]
        between = self.average_components((means - mean[:, None]) ** 2)
        return np.sqrt(between + self.average_components(drop_broadcast_rows(stds) ** 2))

    def _invert_cdf(self, levels: Array) -> Array:
        """Return the quantiles at the (rows, targets) `levels`."""
        from nntrain.distributions.numerical import find_continuous_quantiles

        mean = self.compute_mean()
        std = self.compute_std()
        return find_continuous_quantiles(self, levels, lambda z: (mean + std * z, std))
