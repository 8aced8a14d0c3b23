"""The Tweedie head, for amounts with exact zeros: variance = dispersion * mean^power, with 1 < power < 2.

An amount is the sum of a Poisson number of gamma-distributed claims, whose `shape` is (2 - power) / (power - 1).
`rate` is the expected number of claims, and `x` is the amount in units of the claims' scale.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.non_negative import NonNegativeMixture
from nntrain.distributions.normal import LOG_SQRT_TWO_PI
from nntrain.distributions.special import (
    TINY,
    compute_divergence,
    compute_incomplete_gamma,
    compute_log_poisson,
    compute_stirling_error,
    evaluate_elementwise,
)
from nntrain.engine.language import (
    Scalars,
    Vector,
    Vectors,
    exp,
    floor,
    inline,
    log,
    maximum,
    minimum,
    splat,
    sqrt,
    to_bitmask,
    where,
)
from nntrain.heads.gamma import evaluate_gamma_cdf
from nntrain.heads.log_link import LogLinkHead
from nntrain.heads.targets import NumericTargets
from nntrain.layers.tile import Tile

MAX_TERMS = 500  # on each side of the largest term
MIN_TERM = 1e-12  # relative to the largest term
MIN_TAIL_EXPONENT = 25  # if the terms have decayed by e^-25 at 0 claims, a subsample of them has the same mean
MAX_LOG_TERM = 80.0  # rounding errors of a term must not overflow float32
MAX_SHORT_SERIES_EXPONENT = 30  # the log of the largest term of a short series, which must not overflow float32
SHORT_SERIES_LENGTH = 100  # with the smallest shape, the terms fall under MIN_TERM at 80 claims


def get_claim_shape(power: float) -> float:
    return (2 - power) / (power - 1)


@cache
def tabulate_series(shape: float) -> Array:
    """Return log c_1, and then c_j / c_(j-1) from j = 2, where c_j = shape^(j shape) / (j! Gamma(j shape))."""
    counts = range(1, SHORT_SERIES_LENGTH + 1)
    logs = [j * shape * math.log(shape) - math.lgamma(j + 1) - math.lgamma(j * shape) for j in counts]
    return np.array([logs[0], *np.exp(np.diff(logs))])


@inline
def choose_stride(center: Vector, shape: Vector, tail_exponent: Vector) -> Vector:
    """Return the stride over claim counts. It is below the width of the terms, which makes its error under 1e-10."""
    return where(tail_exponent > MIN_TAIL_EXPONENT, maximum(floor(0.9 * sqrt(center / (1 + shape))), 1), 1)


@inline
def compute_log_term(count: Vector, center: Vector, shape: Vector) -> Vector:
    """Return the part of the joint log density of `count` claims and the amount that depends on `count`."""
    stirling_errors = compute_stirling_error(count)[0] + compute_stirling_error(count * shape)[0]
    return -((1 + shape) * compute_divergence(count, center) + stirling_errors)


@inline
def sum_short_series(log_base: Vector, coefficients: Scalars, is_active: Vector) -> tuple[Vector, Vector]:
    """Return log sum_j c_j base^j and the mean of j under those terms, for the `coefficients` of `tabulate_series`."""
    base = where(is_active, exp(log_base), 0)
    term = total = count_total = splat(base, 1)
    for index in range(1, len(coefficients)):
        term = term * (base * coefficients[index])
        total = total + term
        count_total = count_total + term * (index + 1)
        is_active = term > MIN_TERM * total
        if not to_bitmask(is_active):
            break
        base = where(is_active, base, 0)
    return log(total) + log_base + coefficients[0], count_total / total


@inline
def sum_long_series(center: Vector, shape: Vector, is_used: Vector) -> tuple[Vector, Vector]:
    """Sum outward from the largest term at `center`. Return the log of the sum, and the mean of count - `center`."""
    stride = choose_stride(center, shape, center * (1 + shape))
    first_count = maximum(floor(center + 0.5), 1)
    first_log_term = compute_log_term(first_count, center, shape)
    total = splat(center, 1)
    offset_total = first_count - center
    for direction in (-1, 1):
        count = first_count
        is_active = is_used
        for _ in range(MAX_TERMS):
            count = count + direction * stride
            is_active = is_active & (count >= 1)
            if not to_bitmask(is_active):
                break
            log_term = compute_log_term(maximum(count, 1), center, shape) - first_log_term
            term = where(is_active, exp(minimum(log_term, MAX_LOG_TERM)), 0)
            total = total + term
            offset_total = offset_total + term * (count - center)
            is_active = term > MIN_TERM
    return first_log_term + log(total * stride * sqrt(shape)) - 2 * LOG_SQRT_TWO_PI, offset_total / total


@inline
def compute_log_density(
    value: Vector, rate: Vector, x: Vector, shape: Vector, coefficients: Scalars
) -> tuple[Vector, Vector]:
    """Return the log density at `value`, or the log probability of 0, and its derivative by log(dispersion).

    The density is a series over the number of claims, whose largest term is near `center`. The derivative is
    rate + x - (1 + shape) E[claims | value]. For a large `center` those terms cancel, and deviances replace them.
    """
    is_positive = value > 0
    log_base = log(rate) + shape * log(x / shape)
    center = maximum(exp(log_base / (1 + shape)), TINY)
    is_long = is_positive & (center * (1 + shape) > MAX_SHORT_SERIES_EXPONENT)
    log_series, mean_count = sum_short_series(log_base, coefficients, is_positive ^ is_long)
    log_series = log_series - (rate + x)
    derivative = rate + x - (1 + shape) * mean_count
    if to_bitmask(is_long):
        scaled_deviance = compute_divergence(center, rate) + compute_divergence(center * shape, x)
        log_sum, mean_offset = sum_long_series(center, shape, is_long)
        log_series = where(is_long, log_sum - scaled_deviance, log_series)
        derivative = where(is_long, scaled_deviance - (1 + shape) * mean_offset, derivative)
    return where(is_positive, log_series - log(value), -rate), where(is_positive, derivative, rate)


def compute_tweedie_loss(
    log_means: Vectors,
    log_dispersions: Vectors,
    targets: Vectors,
    power: float,
    coefficients: Scalars,
    losses: Vectors,
    d_logits: Vectors,
) -> None:
    """E = -sum(log density), and dE/dlog(mean) = (mean - t) mean^(1 - power) / dispersion."""
    shape = splat(losses, (2 - power) / (power - 1))
    for n in range(len(losses)):
        loss = splat(losses, 0)
        for target in range(len(targets)):
            log_mean = log_means[target, n]
            rate = exp((2 - power) * log_mean - log_dispersions[target, n]) / (2 - power)
            x = targets[target, n] * exp((1 - power) * log_mean - log_dispersions[target, n]) / (power - 1)
            log_density, d_log_dispersion = compute_log_density(targets[target, n], rate, x, shape, coefficients)
            loss -= log_density
            d_logits[target, n] = (2 - power) * rate - (power - 1) * x
            d_logits[len(targets) + target, n] = -d_log_dispersion
        losses[n] = loss


def evaluate_tweedie_log_density(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are the value, and the rate, the scale and the shape of the claims. See `tabulate_series`."""
    for n in range(len(out)):
        value = arguments[0, n]
        out[n] = compute_log_density(value, arguments[1, n], value / arguments[2, n], arguments[3, n], coefficients)[0]


def evaluate_tweedie_cdf(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """CDF = e^-rate + sum_j Poisson(j; rate) P(j shape, x), for the arguments of `evaluate_tweedie_log_density`."""
    for n in range(len(out)):
        rate, shape = arguments[1, n], arguments[3, n]
        x = arguments[0, n] / arguments[2, n]
        stride = choose_stride(rate, shape, rate)
        total = splat(x, 0)
        for direction in (-1, 1):
            count = floor(rate) + where(splat(x, direction) > 0, stride, 0)
            is_active = x > 0
            for _ in range(MAX_TERMS):
                is_active = is_active & (count >= 1)
                if not to_bitmask(is_active):
                    break
                weight = where(is_active, stride * exp(compute_log_poisson(count, rate)), 0)
                term = weight * compute_incomplete_gamma(count * shape, where(is_active, x, 0), coefficients)
                total = total + term
                is_active = (term if direction > 0 else weight) > MIN_TERM
                count = count + direction * stride
        out[n] = minimum(exp(-rate) + total, 1)


@dataclass(frozen=True, eq=False)
class TweedieMixture(NonNegativeMixture):
    def evaluate_log_density(self, values: Array) -> Array:
        coefficients = tabulate_series(get_claim_shape(self.power))
        return evaluate_elementwise(evaluate_tweedie_log_density, values, *self._claims, coefficients=coefficients)

    def evaluate_cdf(self, values: Array) -> Array:
        return evaluate_elementwise(evaluate_tweedie_cdf, values, *self._claims)

    def compute_point_masses(self, values: Array) -> Array:
        return np.where(values == 0, self.average_components(np.exp(-self._claims[0])), 0.0)

    @cached_property
    def _claims(self) -> tuple[Array, Array, float]:
        """The rate, the scale and the shape of the claims."""
        shape = get_claim_shape(self.power)
        scales = (self.power - 1) * self.stds**2 / self.means
        return self.means / (shape * scales), scales, shape

    @cached_property
    def _positive_part(self) -> tuple[Array, Array, Array, Array]:
        """The probability of a positive amount, and the shift, mean and std of a gamma with its first three moments."""
        rates, scales, shape = self._claims
        zero_masses = np.exp(-rates)
        probabilities = -np.expm1(-rates)
        means = self.means / probabilities
        gaps = zero_masses * means  # between the conditional and the unconditional mean
        variances = self.stds**2 / probabilities - gaps * means
        cumulants = (shape + 2) * scales * self.stds**2
        third_moments = (cumulants + zero_masses * self.means**3) / probabilities - gaps * (3 * variances + gaps**2)
        gamma_means = 2 * variances * (variances / third_moments)
        return probabilities, means - gamma_means, gamma_means, np.sqrt(variances)

    def _compute_quadrature_cdf(self, values: Array) -> Array:
        """Replace the series over the positive amounts by a shifted gamma distribution."""
        probabilities, shifts, means, stds = self._positive_part
        survival = 1 - evaluate_elementwise(evaluate_gamma_cdf, values[:, None] - shifts, means, stds)
        return 1 - self.average_components(probabilities * survival)


class TweedieHead(LogLinkHead):
    title = "Tweedie output"

    def __init__(self, targets: NumericTargets, power: float, has_constant_dispersion: bool = True) -> None:
        super().__init__(targets, has_constant_dispersion)
        self.power = power

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        coefficients = tabulate_series(get_claim_shape(self.power)).astype(tile.dtype)
        tile.record(
            compute_tweedie_loss, *self.split_logits(logits), targets, self.power, coefficients, losses, d_logits
        )

    def compute_variances(self, means: Any, dispersions: Any) -> Any:
        return dispersions * means**self.power

    def build_distribution(self, log_weights: Array, means: Array, stds: Array) -> TweedieMixture:
        return TweedieMixture(log_weights, self.targets, means, stds, self.power)
