"""The PDF and CDF of the standard normal distribution, for NumPy arrays and inside kernels."""

import math
from functools import cache

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import round_up
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vector, Vectors, exp, inline, minimum, splat, where
from nntrain.engine.tape import call_kernel

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
MAX_ABS_Z = 39.0  # Beyond this z-score, the PDF underflows to 0 in float64.
TERM_COUNT = 24  # The number of coefficients of the polynomial that approximates the Mills ratio.
MAP_CENTER = 5.0  # The z-score that the map (z - MAP_CENTER) / (z + MAP_CENTER), from [0, inf) to [-1, 1), sends to 0.


def normal_pdf(z: Array) -> Array:
    return np.exp(-0.5 * z**2 - LOG_SQRT_TWO_PI)


def normal_cdf(z: Array) -> Array:
    """Return Phi(z), with an absolute error under 3e-16, and 12 significant digits in the far lower tail."""
    # scipy.special.ndtr is not used: kernels cannot call it, and its import adds over 250 ms to a command.
    padded = np.zeros(round_up(z.size, LANES))
    values = padded[: z.size].reshape(z.shape, order="F" if z.flags.fortran else "C")
    values[...] = z
    call_kernel(apply_cdf_in_place, padded, fit_mills_ratio_polynomial())
    return values


def apply_cdf_in_place(values: Vectors, coefficients: Scalars) -> None:
    for i in range(len(values)):
        values[i] = compute_cdf_and_pdf(values[i], coefficients)[0]


@inline
def compute_cdf_and_pdf(z: Vector, coefficients: Scalars) -> tuple[Vector, Vector]:
    """Return Phi(z) and phi(z), using the `coefficients` from `fit_mills_ratio_polynomial`."""
    abs_z = minimum(abs(z), MAX_ABS_Z)
    pdf = exp(-0.5 * abs_z * abs_z - LOG_SQRT_TWO_PI)
    reciprocal = 1 / (abs_z + MAP_CENTER)
    mapped_z = (abs_z - MAP_CENTER) * reciprocal
    polynomial = splat(z, coefficients[0])
    for i in range(1, TERM_COUNT):
        polynomial = polynomial * mapped_z + coefficients[i]
    tail_probability = pdf * polynomial * reciprocal
    return where(z < 0, tail_probability, 1 - tail_probability), pdf


@cache
def fit_mills_ratio_polynomial() -> Array:
    """Return the coefficients, highest degree first, of the polynomial p that interpolates at Chebyshev nodes

    p((z - c) / (z + c)) = (z + c) Phi(-z) / phi(z),  for z >= 0 and c = MAP_CENTER.
    """
    nodes = np.cos(np.pi * np.arange(1, TERM_COUNT + 1) / TERM_COUNT)
    z_scores = MAP_CENTER * (1 + nodes) / (1 - nodes)
    mills_ratios = np.array([_compute_mills_ratio(z) for z in z_scores.tolist()])
    return np.linalg.solve(np.vander(nodes), mills_ratios * (z_scores + MAP_CENTER))


def _compute_mills_ratio(z: float) -> float:
    """Return Phi(-z) / phi(z) for `z` >= 0."""
    if z < 1:
        return math.erfc(z / math.sqrt(2)) * math.exp(z**2 / 2) * math.sqrt(math.pi / 2)
    # The product above loses precision for larger z, so evaluate Laplace's continued fraction.
    denominator = z
    for depth in range(int(400 / z) + 10, 0, -1):
        denominator = z + depth / denominator
    return 1 / denominator
