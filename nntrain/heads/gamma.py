"""The gamma head, for positive amounts: variance = dispersion * mean^2."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.non_negative import NonNegativeMixture
from nntrain.distributions.special import (
    compute_divergence,
    compute_incomplete_gamma,
    compute_log_poisson,
    compute_stirling_error,
    evaluate_elementwise,
)
from nntrain.engine.language import Scalars, Vector, Vectors, exp, inline, log, splat, where
from nntrain.heads.log_link import LogLinkHead
from nntrain.layers.tile import Tile

MIN_DISPERSION = 1e-10  # keeps the density of a perfect fit finite


@inline
def compute_log_density(value: Vector, mean: Vector, shape: Vector) -> Vector:
    """Return log(x^shape e^-x / (Gamma(shape) value)), with x = shape * value / mean."""
    return compute_log_poisson(shape, shape * (value / mean)) + log(shape) - log(value)


def compute_gamma_loss(
    log_means: Vectors, log_dispersions: Vectors, targets: Vectors, losses: Vectors, d_logits: Vectors
) -> None:
    """E = -sum(log density), with the shape k = 1 / dispersion and the ratio r = t / mean.

    dE/dlog(mean) = k (1 - r)
    dE/dk = r - 1 - log r + digamma(k) - log k
    """
    for n in range(len(losses)):
        loss = splat(losses, 0)
        for target in range(len(targets)):
            mean = exp(log_means[target, n])
            excess = exp(log_dispersions[target, n])
            shape = 1 / (MIN_DISPERSION + excess)
            value = where(targets[target, n] > 0, targets[target, n], mean)  # a masked target is 0
            loss -= compute_log_density(value, mean, shape)
            d_shape = compute_divergence(splat(mean, 1), value / mean) - 0.5 / shape + compute_stirling_error(shape)[1]
            d_logits[target, n] = shape * (1 - value / mean)
            d_logits[len(targets) + target, n] = -(d_shape * shape) * (shape * excess)
        losses[n] = loss


def evaluate_gamma_log_density(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are the value, the mean and the standard deviation."""
    for n in range(len(out)):
        root_shape = arguments[1, n] / arguments[2, n]
        out[n] = compute_log_density(arguments[0, n], arguments[1, n], root_shape * root_shape)


def evaluate_gamma_cdf(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are the value, the mean and the standard deviation."""
    for n in range(len(out)):
        rate = arguments[1, n] / (arguments[2, n] * arguments[2, n])
        out[n] = compute_incomplete_gamma(rate * arguments[1, n], rate * arguments[0, n], coefficients)


@dataclass(frozen=True, eq=False)
class GammaMixture(NonNegativeMixture):
    def evaluate_log_density(self, values: Array) -> Array:
        log_densities = evaluate_elementwise(evaluate_gamma_log_density, values, self.means, self.stds)
        return np.where(values == 0, -np.inf, log_densities)

    def evaluate_cdf(self, values: Array) -> Array:
        return evaluate_elementwise(evaluate_gamma_cdf, values, self.means, self.stds)


class GammaHead(LogLinkHead):
    title = "gamma output"
    power = 2.0

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        tile.record(compute_gamma_loss, *self.split_logits(logits), targets, losses, d_logits)

    def compute_variances(self, means: Any, dispersions: Any) -> Any:
        return (dispersions + MIN_DISPERSION) * means * means

    def build_distribution(self, log_weights: Array, means: Array, stds: Array) -> GammaMixture:
        return GammaMixture(log_weights, self.targets, means, stds, self.power)
