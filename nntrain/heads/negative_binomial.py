"""The negative binomial head, for overdispersed counts: variance = mean + dispersion * mean^2."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.non_negative import CountMixture
from nntrain.distributions.special import (
    compute_divergence,
    compute_incomplete_beta,
    compute_incomplete_gamma,
    compute_log_binomial,
    compute_stirling_error,
    evaluate_elementwise,
)
from nntrain.engine.language import Scalars, Vector, Vectors, exp, inline, log, maximum, splat, to_bitmask, where
from nntrain.heads.log_link import LogLinkHead
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.export.graph import Value

MIN_DISPERSION = 1e-8  # the distribution is then a Poisson distribution
MAX_POISSON_EXCESS = 1e-7  # of the variance over the mean, as a fraction of the mean
MIN_MASS = 1e-15  # the rounding error of a difference of cumulative probabilities


@inline
def compute_log_mass(count: Vector, mean: Vector, size: Vector) -> Vector:
    """Return log(Gamma(count + size) / (Gamma(size) count!) p^size (1 - p)^count), with p = size / (size + mean)."""
    return compute_log_binomial(size, count, size / (size + mean), mean / (size + mean)) + log(size / (size + count))


def compute_negative_binomial_loss(
    log_means: Vectors, log_dispersions: Vectors, targets: Vectors, losses: Vectors, d_logits: Vectors
) -> None:
    """E = -sum(log mass), with the size r = 1 / dispersion.

    dE/dlog(mean) = r (mean - t) / (r + mean)
    dE/dr = digamma(r) - digamma(r + t) + log(1 + mean / r) + (t - mean) / (r + mean)
    """
    for n in range(len(losses)):
        loss = splat(losses, 0)
        for target in range(len(targets)):
            count = targets[target, n]
            mean = exp(log_means[target, n])
            excess = exp(log_dispersions[target, n])
            size = 1 / (MIN_DISPERSION + excess)
            loss -= compute_log_mass(count, mean, size)
            d_size = compute_divergence(size + mean, size + count) / (size + mean) - 0.5 * count / size / (size + count)
            d_size += compute_stirling_error(size)[1] - compute_stirling_error(size + count)[1]
            d_logits[target, n] = (mean - count) * (size / (size + mean))
            d_logits[len(targets) + target, n] = -(d_size * size) * (size * excess)
        losses[n] = loss


@inline
def compute_underdispersed_cdf(count: Vector, mean: Vector, variance: Vector, coefficients: Scalars) -> Vector:
    """Return the CDF of the gamma-count distribution, which is a Poisson distribution if `variance` equals `mean`."""
    precision = maximum(mean / variance, 1)
    return 1 - compute_incomplete_gamma(precision * (count + 0.5) + 0.5, precision * mean, coefficients)


def evaluate_negative_binomial_log_mass(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are the count, the mean and the variance."""
    for n in range(len(out)):
        count, mean, variance = arguments[0, n], arguments[1, n], arguments[2, n]
        log_mass = compute_log_mass(count, mean, mean * mean / maximum(variance - mean, 1e-14 * mean))
        is_underdispersed = variance < mean * (1 - MAX_POISSON_EXCESS)
        if to_bitmask(is_underdispersed):
            below = where(count > 0, compute_underdispersed_cdf(maximum(count - 1, 0), mean, variance, coefficients), 0)
            mass = compute_underdispersed_cdf(count, mean, variance, coefficients) - below
            log_mass = where(is_underdispersed, log(maximum(mass, MIN_MASS)), log_mass)
        out[n] = log_mass


def evaluate_negative_binomial_cdf(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are the count k, the mean and the variance. The CDF is I_p(size, k + 1), p = mean / variance."""
    for n in range(len(out)):
        count, mean, variance = arguments[0, n], arguments[1, n], arguments[2, n]
        is_not_overdispersed = variance < mean * (1 + MAX_POISSON_EXCESS)
        excess = where(is_not_overdispersed, mean, variance - mean)
        cdf = compute_incomplete_beta(mean * mean / excess, count + 1, mean / (mean + excess), excess / (mean + excess))
        if to_bitmask(is_not_overdispersed):
            cdf = where(is_not_overdispersed, compute_underdispersed_cdf(count, mean, variance, coefficients), cdf)
        out[n] = cdf


@dataclass(frozen=True, eq=False)
class NegativeBinomialMixture(CountMixture):
    """A component whose variance is below its mean has Winkelmann's gamma-count distribution instead.

    Only calibration and `moments` produce such a component, for a count that is more predictable than a Poisson count.
    """

    def evaluate_log_density(self, values: Array) -> Array:
        return evaluate_elementwise(evaluate_negative_binomial_log_mass, values, self.means, self.stds**2)

    def evaluate_cdf(self, values: Array) -> Array:
        return evaluate_elementwise(evaluate_negative_binomial_cdf, values, self.means, self.stds**2)

    def calibrate(self, factor: float | Array) -> Self:
        return super().calibrate(factor).apply_min_std()

    def apply_min_std(self) -> Self:
        """Raise each standard deviation to that of a Bernoulli distribution, the smallest for a mean below 1."""
        return replace(self, stds=np.maximum(self.stds, np.sqrt(self.means * np.maximum(1 - self.means, 0))))


class NegativeBinomialHead(LogLinkHead):
    title = "negative binomial output"
    power = 1.0

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        tile.record(compute_negative_binomial_loss, *self.split_logits(logits), targets, losses, d_logits)

    def compute_variances(self, means: Any, dispersions: Any) -> Any:
        return means + (dispersions + MIN_DISPERSION) * means * means

    def build_distribution(self, log_weights: Array, means: Array, stds: Array) -> NegativeBinomialMixture:
        return NegativeBinomialMixture(log_weights, self.targets, means, stds, self.power).apply_min_std()

    def calibrate_onnx_stds(self, means: Value, stds: Value, factor: Value) -> Value:
        min_stds = (means * (1 - means).apply_operator("Max", 0)) ** 0.5
        calibrated = super().calibrate_onnx_stds(means, stds.apply_operator("Max", min_stds), factor)
        return calibrated.apply_operator("Max", min_stds)
