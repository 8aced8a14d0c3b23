"""Quantiles and the CRPS of a mixture, computed numerically from its CDF. All values are in the original units."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array

if TYPE_CHECKING:
    from nntrain.distributions.numeric import NumericMixture

MAX_ITERATIONS = 200
MAX_FINAL_NEWTON_STEP = 1e-4  # in standard deviations. The error after the step is about its square
MAX_FINAL_BISECTION_STEP = 1e-7
QUADRATURE_POINTS = 16  # on each side of the observed value

type Transform = Callable[[Array], tuple[Array, Array]]
"""An increasing map from (rows, targets) coordinates to the values of a distribution and their derivatives."""


def approximate_z_scores(levels: Array | float) -> Array:
    """Return Tukey's approximation of the standard normal quantiles at `levels`."""
    return 4.91 * (np.power(levels, 0.14) - np.power(1 - levels, 0.14))


@np.errstate(all="ignore")
def find_continuous_quantiles(distribution: NumericMixture, levels: Array, transform: Transform) -> Array:
    """Solve CDF = `levels` by Newton's method, in the coordinates of `transform`, which resemble z-scores.

    A step at most doubles the distance from 0, and bisection replaces one that leaves the bracket. Each row stops
    updating when it converges, so its result is independent of the other rows. A level of NaN is skipped.
    """
    z = approximate_z_scores(levels)
    low = np.full(z.shape, -np.inf)
    high = np.full(z.shape, np.inf)
    is_active = np.isfinite(z)
    for _ in range(MAX_ITERATIONS):
        if not len(rows := np.flatnonzero(is_active.any(1))):
            break
        values, derivatives = transform(z)
        active = distribution if len(rows) == len(z) else distribution.take(rows)
        shortfalls = np.zeros(z.shape)
        densities = np.ones(z.shape)
        shortfalls[rows] = levels[rows] - active.compute_decoded_cdf(values[rows])
        densities[rows] = active.compute_decoded_density(values[rows])
        low = np.where(shortfalls > 0, z, low)
        high = np.where(shortfalls < 0, z, high)
        step_sizes = np.fmin(np.abs(shortfalls / (densities * derivatives)), np.maximum(np.abs(z), 1))
        proposal = z + np.sign(shortfalls) * step_sizes
        is_accepted = ((low < proposal) & (proposal < high)) | (proposal == z)
        proposal = np.where(is_accepted, proposal, (low + high) / 2)
        has_moved = np.abs(proposal - z) > np.where(is_accepted, MAX_FINAL_NEWTON_STEP, MAX_FINAL_BISECTION_STEP)
        z = np.where(is_active, proposal, z)
        is_active &= has_moved & (derivatives > 0)
    return transform(z)[0]


def find_integer_quantiles(distribution: NumericMixture, levels: Array, estimates: Array, steps: Array) -> Array:
    """Return the smallest integers >= 0 with CDF >= `levels`.

    The search moves away from `estimates` by `steps`, which double, until it has a bracket to bisect.
    """
    values = np.round(estimates)
    steps = np.ceil(steps)
    low = np.full(values.shape, -1.0)
    high = np.where(np.isfinite(values), np.inf, np.nan)
    for _ in range(MAX_ITERATIONS):
        is_active = high - low > 1
        if not len(rows := np.flatnonzero(is_active.any(1))):
            break
        is_below = np.zeros(values.shape, bool)
        is_below[rows] = distribution.take(rows).compute_decoded_cdf(values[rows]) < levels[rows]
        low = np.where(is_active & is_below, values, low)
        high = np.where(is_active & ~is_below, values, high)
        middle = np.floor((low + high) / 2)
        values = np.where(is_below, np.minimum(low + steps, middle), np.maximum(high - steps, middle))
        steps = 2 * steps
    return high


def integrate_crps(
    compute_cdf: Callable[[Array], Array], transform: Transform, start: Array, observed: Array, stop: Array
) -> Array:
    """Integrate (CDF(x) - [x >= y])^2 from `start` to `stop`. They and y, `observed`, are coordinates of `transform`.

    The observed value must lie between the limits.
    """
    score = np.zeros(observed.shape)
    for point, weight in zip(*np.polynomial.legendre.leggauss(QUADRATURE_POINTS), strict=True):
        for indicator, half_width in enumerate([(start - observed) / 2, (stop - observed) / 2]):
            values, derivatives = transform(observed + half_width * (1 + point))
            score += weight * np.abs(half_width) * derivatives * (compute_cdf(values) - indicator) ** 2
    return score
