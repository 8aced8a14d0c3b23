"""Special functions inside kernels, for the losses and the distributions of counts, amounts and Student's t.

Log densities are written with `compute_divergence` and `compute_stirling_error` instead of log-gamma functions, whose
large terms would cancel in float32. scipy.special is not used: kernels cannot call it, and it is not vectorized.
"""

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.normal import LOG_SQRT_TWO_PI, compute_cdf_and_pdf, fit_mills_ratio_polynomial
from nntrain.engine.buffers import round_up
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vector, exp, inline, log, maximum, minimum, splat, sqrt, to_bitmask, where
from nntrain.engine.tape import Kernel, call_kernel

TINY = 1e-30  # replaces an argument of 0, and is a normal number in float32
TOLERANCE = 1e-15
MAX_TERMS = 5000
STIRLING_SHIFT = 8  # from this argument on, Stirling's series has an error under 1e-14
MIN_ASYMPTOTIC_SHAPE = 20  # from this shape on, Temme's expansion has an error under 1e-8


def evaluate_elementwise(kernel: Kernel, *arrays: Array | float, coefficients: Array | None = None) -> Array:
    """Return the result of `kernel(arguments, coefficients, out)` for each element of the broadcast `arrays`.

    arguments[i] is the flattened arrays[i], and `coefficients` default to those that `compute_cdf_and_pdf` requires.
    """
    broadcast = np.broadcast(*arrays)
    buffer = np.empty((len(arrays) + 1, round_up(broadcast.size, LANES)))
    buffer[:, broadcast.size :] = 1
    *arguments, out = (row[: broadcast.size].reshape(broadcast.shape, order="F") for row in buffer)
    for argument, array in zip(arguments, arrays, strict=True):
        argument[...] = array
    call_kernel(kernel, buffer[:-1], fit_mills_ratio_polynomial() if coefficients is None else coefficients, buffer[-1])
    return out.copy("F")


@inline
def compute_divergence(x: Vector, mean: Vector) -> Vector:
    """Return x log(x / mean) + mean - x, which is half the Poisson deviance, for positive `x` and `mean`."""
    excess = (mean - x) / x
    series = splat(x, 0)
    for i in range(9):
        series = 1 / (10 - i) - excess * series
    return where(abs(excess) < 0.03, x * excess * excess * series, mean - x - x * log(mean / x))


@inline
def compute_stirling_error(x: Vector) -> tuple[Vector, Vector]:
    """Return log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2 and its derivative, for positive `x`."""
    is_small = x < STIRLING_SHIFT
    z = where(is_small, x + STIRLING_SHIFT, x)
    r = 1 / z
    s = r * r
    error = r * (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s * (1 / 1188 - s * (691 / 360360))))))
    derivative = -s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s * (1 / 132 - s * (691 / 32760))))))
    if not to_bitmask(is_small):
        return error, derivative
    # Gamma(x + n) = Gamma(x + 1) * product, where product = (x + 1) ... (x + n - 1).
    product = splat(x, 1)
    d_product = splat(x, 0)
    for i in range(1, STIRLING_SHIFT):
        d_product = d_product * (x + i) + product
        product = product * (x + i)
    z_ratio = log(z / x)
    z_power = z * z * z * z * z * z * z  # z^(n - 1)
    shifted_error = error + (x + 0.5) * z_ratio + log(z_power / product) - STIRLING_SHIFT
    shifted_derivative = derivative + z_ratio - 0.5 * (r + 1 / x) - d_product / product
    return where(is_small, shifted_error, error), where(is_small, shifted_derivative, derivative)


@inline
def compute_log_poisson(x: Vector, mean: Vector) -> Vector:
    """Return log(mean^x e^-mean / Gamma(x + 1)), for real `x` >= 0."""
    positive = maximum(x, TINY)
    value = compute_divergence(positive, mean) + compute_stirling_error(positive)[0] + 0.5 * log(positive)
    return where(x > 0, -(value + LOG_SQRT_TWO_PI), -mean)


@inline
def compute_log_binomial(a: Vector, b: Vector, p: Vector, q: Vector) -> Vector:
    """Return log(Gamma(a + b + 1) / (Gamma(a + 1) Gamma(b + 1)) p^a q^b), where p + q = 1."""
    total = a + b
    return compute_log_poisson(a, total * p) + compute_log_poisson(b, total * q) - compute_log_poisson(total, total)


@inline
def compute_incomplete_gamma(shape: Vector, x: Vector, coefficients: Scalars) -> Vector:
    """Return the regularized lower incomplete gamma function P(`shape`, `x`), with the `coefficients` of Phi."""
    is_large = shape >= MIN_ASYMPTOTIC_SHAPE
    probability = splat(x, 0)
    if to_bitmask(is_large):
        probability = _expand_incomplete_gamma(shape, x, coefficients)
    if to_bitmask(is_large) != (1 << LANES) - 1:
        probability = where(is_large, probability, _sum_incomplete_gamma(shape, where(is_large, 0, x)))
    return where(x <= 0, 0, minimum(maximum(probability, 0), 1))


@inline
def _sum_incomplete_gamma(shape: Vector, x: Vector) -> Vector:
    """P = x^shape e^-x / Gamma(shape + 1) * sum_n x^n / ((shape + 1) ... (shape + n))."""
    is_saturated = x > 2 * shape + 40  # 1 - P < 1e-15
    x = where(is_saturated, 0, x)
    term = total = splat(x, 1)
    for n in range(1, MAX_TERMS, 4):  # four terms share one division and one convergence test
        last = shape + (n + 3)
        last_two = (shape + (n + 2)) * last
        last_three = (shape + (n + 1)) * last_two
        factor = x / ((shape + n) * last_three)
        total = total + term * (factor * (last_three + x * (last_two + x * (last + x))))
        term = term * (factor * x * x * x)
        is_active = term > TOLERANCE * total
        if not to_bitmask(is_active):
            break
        term = where(is_active, term, 0)
    return where(is_saturated, 1, total * exp(compute_log_poisson(shape, x)))


@inline
def _expand_incomplete_gamma(shape: Vector, x: Vector, coefficients: Scalars) -> Vector:
    """Temme's expansion: P = Phi(z) - phi(z) / sqrt(shape) * sum_k c_k(eta) / shape^k, with z = eta sqrt(shape)."""
    z = sqrt(2 * compute_divergence(shape, x))
    z = where(x < shape, -z, z)
    inverse_root = 1 / sqrt(shape)
    eta = minimum(maximum(z * inverse_root, -2), 2)
    c0 = 1 / 864 + eta * (1 / 2835 + eta * (-139 / 777600 + eta * (1 / 25515)))
    c0 = -1 / 3 + eta * (1 / 12 + eta * (-2 / 135 + eta * c0))
    c1 = -1 / 540 + eta * (-1 / 288 + eta * (1 / 378 + eta * (-77 / 77760 + eta * (1 / 4860))))
    c2 = 25 / 6048 + eta * (-139 / 51840 + eta * (1 / 1296))
    inverse_shape = inverse_root * inverse_root
    cdf, pdf = compute_cdf_and_pdf(z, coefficients)
    return cdf - pdf * inverse_root * (c0 + inverse_shape * (c1 + inverse_shape * c2))


@inline
def compute_incomplete_beta(a: Vector, b: Vector, p: Vector, q: Vector) -> Vector:
    """Return the regularized incomplete beta function I_p(`a`, `b`), where `q` = 1 - `p`, by a continued fraction."""
    is_mirrored = p * (a + b + 2) > a + 1  # the fraction of 1 - I_q(b, a) then converges faster
    a, b = where(is_mirrored, b, a), where(is_mirrored, a, b)
    p, q = where(is_mirrored, q, p), where(is_mirrored, p, q)
    c = splat(p, 1)  # Lentz's ratios of consecutive numerators and denominators
    fraction = d = 1 / (1 - (a + b) * p / (a + 1))
    is_active = p > 0
    for m in range(1, MAX_TERMS):
        even = m * (b - m) * p / ((a + (2 * m - 1)) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * p / ((a + 2 * m) * (a + (2 * m + 1)))
        even_d = 1 / (1 + even * d)
        even_c = 1 + even / c
        d = 1 / (1 + odd * even_d)
        c = 1 + odd / even_c
        fraction = where(is_active, fraction * even_d * even_c * d * c, fraction)
        is_active = is_active & (abs(d * c - 1) > 1e-12)
        if not to_bitmask(is_active):
            break
    probability = where(p <= 0, 0, fraction * exp(compute_log_binomial(a, b, p, q)) * b / (a + b))
    return where(is_mirrored, 1 - probability, probability)
