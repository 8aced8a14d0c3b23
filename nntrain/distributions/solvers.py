"""Iterative solvers for the quantiles and the mode of a Gaussian mixture, which have no closed form.

Each row occupies one SIMD lane and stops updating when it converges, so its result is independent of the other rows.
Shapes use N rows, K components and D targets. The kernels take the row axis last.
"""

from typing import Any

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.normal import compute_cdf_and_pdf, fit_mills_ratio_polynomial
from nntrain.engine.buffers import round_up
from nntrain.engine.host import LANES
from nntrain.engine.language import (
    Scalars,
    Vector,
    Vectors,
    exp,
    inline,
    maximum,
    minimum,
    reduce_sum,
    splat,
    sqrt,
    where,
)
from nntrain.engine.tape import Kernel
from nntrain.engine.thread_group import ThreadGroup

MAX_ITERATIONS = 200
ITERATE_COUNT = 4
CURRENT, FIRST, SECOND, EXTRAPOLATED = range(ITERATE_COUNT)
"""Indices into `iterates`: the current point, the points after one and two mean-shift steps, and the extrapolation."""


def find_mixture_quantile(weights: Array, means: Array, stds: Array, level: float) -> Array:
    """Return the (N, D) marginal quantiles at `level`, for (N, K) `weights` and (N, K, D) `means` and `stds`."""
    from statistics import NormalDist

    # Only the lower tail of the CDF has full relative precision, so an upper quantile is solved for the negated target.
    sign = -1 if level > 0.5 else 1
    tail_probability = min(level, 1 - level)
    z = NormalDist().inv_cdf(tail_probability)
    row_count, component_count, _ = means.shape
    if component_count == 1:
        return means[:, 0] + sign * z * stds[:, 0]
    mixture = map(_move_rows_to_lanes, (weights, means, stds))
    quantiles = _move_rows_to_lanes(np.empty_like(means[:, 0]))
    _run_kernel(solve_quantiles, *mixture, sign, tail_probability, z, fit_mills_ratio_polynomial(), quantiles)
    return quantiles.T[:row_count]


def find_mixture_mode(log_weights: Array, means: Array, stds: Array) -> Array:
    """Return the (N, D) joint modes, for (N, K) `log_weights` and (N, K, D) `means` and `stds`.

    A local search starts from each component's mean, and the local maximum with the highest density is returned.
    """
    row_count, component_count, target_count = means.shape
    if component_count == 1:
        return means[:, 0]
    log_peaks = log_weights - np.log(stds).sum(2)
    mixture = map(_move_rows_to_lanes, (log_peaks - log_peaks.max(1, keepdims=True), means, stds**-2.0))
    iterates = np.empty((ITERATE_COUNT, target_count, LANES))
    component_densities = np.empty((component_count, LANES))
    modes = _move_rows_to_lanes(means[:, 0].copy())
    _run_kernel(solve_modes, *mixture, iterates, component_densities, modes)
    return modes.T[:row_count]


def _run_kernel(kernel: Kernel, *arguments: Any) -> None:
    """Run `kernel` on a `ThreadGroup`, which, unlike `call_kernel`, flushes denormals to zero."""
    group = ThreadGroup(1)
    group.tapes[0].record(kernel, *arguments)
    group.run_tapes()


def _move_rows_to_lanes(values: Array) -> Array:
    """Return (N, ...) `values` as (..., N), with the last axis contiguous and padded to a multiple of `LANES`.

    The padding repeats the last row. No copy is made if `values` already has that layout.
    """
    row_count = len(values)
    values = np.moveaxis(values, 0, -1)
    if row_count % LANES:
        return values.take(np.arange(round_up(row_count, LANES)), -1, mode="clip")
    return values if values.strides[-1] == values.itemsize else values.copy()


def solve_quantiles(
    weights: Vectors,
    means: Vectors,
    stds: Vectors,
    sign: int,
    level: float,
    level_z: float,
    coefficients: Scalars,
    quantiles: Vectors,
) -> None:
    """Solve P(sign * Y <= x) = level by Halley's method, and write sign * x to `quantiles`.

    `level_z` is the standard normal quantile at `level`. The quantiles of the components bracket the root, and their
    weighted mean is the initial estimate. Bisection replaces a step that leaves the bracket or converges more slowly.
    """
    for target in range(len(quantiles)):
        for n in range(quantiles.shape[1]):
            x = splat(quantiles, 0)
            min_std = stds[0, target, n]
            low = high = sign * means[0, target, n] + level_z * min_std
            for k in range(len(weights)):
                component_quantile = sign * means[k, target, n] + level_z * stds[k, target, n]
                x = x + weights[k, n] * component_quantile
                min_std = minimum(min_std, stds[k, target, n])
                low = minimum(low, component_quantile)
                high = maximum(high, component_quantile)
            step_size = high - low
            for _ in range(MAX_ITERATIONS):
                is_active = step_size > 1e-12 * min_std
                if not reduce_sum(where(is_active, splat(quantiles, 1), 0)):
                    break
                residual = splat(quantiles, -level)
                derivative = splat(quantiles, 0)
                second_derivative = splat(quantiles, 0)
                for k in range(len(weights)):
                    inverse_std = 1 / stds[k, target, n]
                    z = (x - sign * means[k, target, n]) * inverse_std
                    cdf, pdf = compute_cdf_and_pdf(z, coefficients)
                    weighted_pdf = weights[k, n] * pdf * inverse_std
                    residual = residual + weights[k, n] * cdf
                    derivative = derivative + weighted_pdf
                    second_derivative = second_derivative - weighted_pdf * z * inverse_std
                low = where(residual < 0, x, low)
                high = where(residual < 0, high, x)
                halley_x = x - residual / (derivative - 0.5 * residual * (second_derivative / derivative))
                is_accepted = (low <= halley_x) & (halley_x <= high) & (abs(halley_x - x) < 0.5 * step_size)
                next_x = where(is_accepted, halley_x, 0.5 * (low + high))
                next_x = where(is_active & (abs(residual) > 1e-14 * level), next_x, x)
                step_size = abs(next_x - x)
                x = next_x
                # Convergence is cubic, so the step after one below 1e-5 * min_std is negligible.
                step_size = where(is_accepted & (step_size < 1e-5 * min_std), 0, step_size)
            quantiles[target, n] = sign * x


@inline
def apply_mean_shift(
    mixture: tuple[Vectors, ...], n: int, iterates: Vectors, source: int, destination: int, component_densities: Vectors
) -> Vector:
    """Write one mean-shift step from `iterates[source]` to `iterates[destination]`; return the density at the source.

    The new point is the average of the means, weighted by responsibility and precision. Its density is never lower.
    """
    log_peaks, means, precisions = mixture
    density = splat(iterates, 0)
    for k in range(len(component_densities)):
        log_density = log_peaks[k, n]
        for target in range(iterates.shape[1]):
            difference = iterates[source, target, 0] - means[k, target, n]
            log_density -= 0.5 * precisions[k, target, n] * difference * difference
        component_densities[k, 0] = exp(maximum(log_density, -500))
        density += component_densities[k, 0]
    for target in range(iterates.shape[1]):
        weight_sum = splat(iterates, 0)
        weighted_mean_sum = splat(iterates, 0)
        for k in range(len(component_densities)):
            weight = component_densities[k, 0] * precisions[k, target, n]
            weight_sum = weight_sum + weight
            weighted_mean_sum = weighted_mean_sum + weight * means[k, target, n]
        iterates[destination, target, 0] = weighted_mean_sum / weight_sum
    return density


@inline
def extrapolate_iterates(iterates: Vectors) -> None:
    """Write the SQUAREM extrapolation x0 + 2 a r + a^2 v to `iterates[EXTRAPOLATED]`.

    For the iterates x0, x1 and x2: r = x1 - x0, v = x2 - 2 x1 + x0, and the step length is a = |r| / |v|.
    """
    r_squared_norm = splat(iterates, 0)
    v_squared_norm = splat(iterates, 1e-60)
    for target in range(iterates.shape[1]):
        r = iterates[FIRST, target, 0] - iterates[CURRENT, target, 0]
        v = iterates[SECOND, target, 0] - iterates[FIRST, target, 0] - r
        r_squared_norm = r_squared_norm + r * r
        v_squared_norm = v_squared_norm + v * v
    alpha = sqrt(r_squared_norm / v_squared_norm)
    for target in range(iterates.shape[1]):
        x0, x1, x2 = iterates[CURRENT, target, 0], iterates[FIRST, target, 0], iterates[SECOND, target, 0]
        iterates[EXTRAPOLATED, target, 0] = x0 + 2 * alpha * (x1 - x0) + alpha * alpha * (x2 - 2 * x1 + x0)


def solve_modes(
    log_peaks: Vectors,
    means: Vectors,
    precisions: Vectors,
    iterates: Vectors,
    component_densities: Vectors,
    modes: Vectors,
) -> None:
    """Run accelerated mean shift from each component's mean, and write the point of highest density to `modes`.

    Each iteration takes two mean-shift steps, which converge slowly near a flat maximum, and then an extrapolation if
    its density is no lower. `log_peaks` holds the log of each weighted component's peak density, shifted so that the
    maximum is 0. `iterates` and `component_densities` are scratch buffers.
    """
    mixture = log_peaks, means, precisions
    for n in range(modes.shape[1]):
        max_density = splat(modes, 0)
        for k in range(len(component_densities)):
            for target in range(iterates.shape[1]):
                iterates[CURRENT, target, 0] = means[k, target, n]
            active_mask = splat(modes, 1)
            for _ in range(MAX_ITERATIONS):
                density = apply_mean_shift(mixture, n, iterates, CURRENT, FIRST, component_densities)
                if not reduce_sum(active_mask):
                    break
                first_density = apply_mean_shift(mixture, n, iterates, FIRST, SECOND, component_densities)
                extrapolate_iterates(iterates)
                extrapolated_density = apply_mean_shift(
                    mixture, n, iterates, EXTRAPOLATED, EXTRAPOLATED, component_densities
                )
                is_accepted = extrapolated_density >= first_density
                squared_distance = splat(modes, 0)
                for target in range(iterates.shape[1]):
                    next_x = where(is_accepted, iterates[EXTRAPOLATED, target, 0], iterates[SECOND, target, 0])
                    step = next_x - iterates[CURRENT, target, 0]
                    iterates[CURRENT, target, 0] += active_mask * step
                    squared_distance += step * step * precisions[k, target, n]
                active_mask = where(squared_distance > 1e-16, active_mask, 0)
            for target in range(iterates.shape[1]):
                modes[target, n] = where(density <= max_density, modes[target, n], iterates[CURRENT, target, 0])
            max_density = maximum(density, max_density)
