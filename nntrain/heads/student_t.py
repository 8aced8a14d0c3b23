"""The Student-t head, for real targets with heavy-tailed noise."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.distributions.functions import to_column_major
from nntrain.distributions.normal import LOG_SQRT_TWO_PI
from nntrain.distributions.numeric import NumericMixture
from nntrain.distributions.special import (
    compute_divergence,
    compute_incomplete_beta,
    compute_stirling_error,
    evaluate_elementwise,
)
from nntrain.engine.language import Scalars, Vector, Vectors, exp, inline, log, splat, where
from nntrain.heads.base import Head
from nntrain.heads.log_link import INITIAL_WEIGHT_SCALE, MAX_LOGIT
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.onnx import OnnxComponents
from nntrain.heads.regression import RegressionHead
from nntrain.heads.targets import NumericTargets
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.export.graph import Value

MIN_DEGREES = 2.05  # above 2, the variance is finite
MAX_DEGREES = 1e7  # of a CDF, which then differs from the normal CDF by less than 1e-7
INITIAL_DEGREES = 5.0


@inline
def compute_log1p(x: Vector) -> Vector:
    """Return log(1 + x), without cancellation near x = 0."""
    return where(x < 0.03, x - compute_divergence(splat(x, 1), 1 + x), log(1 + x))


@inline
def compute_log_density(z: Vector, degrees: Vector) -> tuple[Vector, Vector]:
    """Return the log density of the standard t distribution at `z`, and its derivative by `degrees`."""
    half = 0.5 * degrees
    upper_error, d_upper_error = compute_stirling_error(half + 0.5)
    lower_error, d_lower_error = compute_stirling_error(half)
    log_ratio = compute_log1p(1 / degrees)
    log_kernel = compute_log1p(z * z / degrees)
    log_constant = half * log_ratio - 0.5 + upper_error - lower_error - LOG_SQRT_TWO_PI
    d_log_constant = log_ratio - 1 / (degrees + 1) + d_upper_error - d_lower_error
    d_exponent = log_kernel - (1 + 1 / degrees) * z * z / (degrees + z * z)
    return log_constant - (half + 0.5) * log_kernel, 0.5 * (d_log_constant - d_exponent)


def compute_student_t_loss(
    logits: Vectors, targets: Vectors, min_scale: float, min_degrees: float, losses: Vectors, d_logits: Vectors
) -> None:
    """E = sum(log s - log density(z)), with z = (t - location) / s and the weight w = (degrees + 1) / (degrees + z^2).

    dE/dlocation = -w z / s
    dE/ds = (1 - w z^2) / s
    `logits` has the shape (2 or 3, targets, examples). Without the third entry, degrees = `min_degrees`.
    """
    for n in range(len(losses)):
        loss = splat(losses, 0)
        for target in range(len(targets)):
            excess_scale = exp(logits[1, target, n])
            excess_degrees = exp(logits[2, target, n]) if len(logits) > 2 else splat(losses, 0)
            scale = min_scale + excess_scale
            degrees = min_degrees + excess_degrees
            z = (targets[target, n] - logits[0, target, n]) / scale
            log_density, d_degrees = compute_log_density(z, degrees)
            weighted_z = z * ((degrees + 1) / (degrees + z * z))
            loss += log(scale) - log_density
            d_logits[0, target, n] = -weighted_z / scale
            d_logits[1, target, n] = (1 - weighted_z * z) * (excess_scale / scale)
            if len(logits) > 2:
                d_logits[2, target, n] = -d_degrees * excess_degrees
        losses[n] = loss


def evaluate_student_t_log_density(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are z and the degrees of freedom."""
    for n in range(len(out)):
        out[n] = compute_log_density(arguments[0, n], arguments[1, n])[0]


def evaluate_student_t_cdf(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are z and the degrees of freedom. A tail has I_p(degrees / 2, 1 / 2) / 2."""
    for n in range(len(out)):
        z, degrees = arguments[0, n], arguments[1, n]
        total = degrees + z * z
        tail = 0.5 * compute_incomplete_beta(0.5 * degrees, splat(z, 0.5), degrees / total, z * z / total)
        out[n] = where(z < 0, tail, 1 - tail)


@dataclass(frozen=True, eq=False)
class StudentTMixture(NumericMixture):
    locations: Array  # (rows, components, targets)
    scales: Array  # (rows, components, targets)
    degrees: Array  # (rows, components, targets)

    def get_encoded_moments(self) -> tuple[Array, Array]:
        return self.locations, self.scales * np.sqrt(self.degrees / (self.degrees - 2))

    def compute_component_log_density(self, encoded: Array) -> Array:
        z = (encoded - self.locations) / self.scales
        return evaluate_elementwise(evaluate_student_t_log_density, z, self.degrees) - np.log(self.scales)

    def compute_component_cdf(self, encoded: Array) -> Array:
        z = (encoded - self.locations) / self.scales
        return evaluate_elementwise(evaluate_student_t_cdf, z, np.minimum(self.degrees, MAX_DEGREES))

    def calibrate(self, factor: float | Array) -> Self:
        return replace(self, scales=self.scales * factor)


class StudentTHead(RegressionHead[StudentTMixture]):
    """The logits are the locations, the log scales and, unless `degrees` is given, the logs of the degrees of freedom.

    The degrees of freedom never depend on the inputs, and with `has_constant_scale` the scales do not either.
    """

    title = "Student-t output"
    supports_linear_path = True

    def __init__(
        self, targets: NumericTargets, degrees: float | None, min_scale: float, has_constant_scale: bool = True
    ) -> None:
        target_count = len(targets.names)
        self.layout = 2 if degrees else 3, target_count
        super().__init__(targets, self.layout[0] * target_count)
        self.min_scale = min_scale  # in encoded units
        self.min_degrees = degrees or MIN_DEGREES
        self.constant_logits = range(target_count if has_constant_scale else 2 * target_count, self.logit_count)

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        shape = (*self.layout, -1)
        tile.record(
            compute_student_t_loss,
            logits.reshape(shape),
            targets,
            self.min_scale,
            self.min_degrees,
            losses,
            d_logits.reshape(shape),
        )

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        weight[self.layout[1] :] *= INITIAL_WEIGHT_SCALE
        weight[list(self.constant_logits)] = 0
        bias.reshape(self.layout)[2:] = np.log(INITIAL_DEGREES - MIN_DEGREES)

    def get_monotone_logits(self) -> MonotoneLogits:
        return self.describe_locations_first()

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> StudentTMixture:
        locations, *others = np.split(to_column_major(logits)[:, None], self.layout[0], axis=2)
        excess_scales, *excess_degrees = np.exp(np.minimum(others, MAX_LOGIT))
        degrees = sum(excess_degrees, np.full_like(locations, self.min_degrees))
        return StudentTMixture(
            np.zeros((len(logits), 1)), self.targets, locations, self.min_scale + excess_scales, degrees
        )

    def can_share_ensemble_pass(self, other: Head) -> bool:
        if not isinstance(other, StudentTHead):
            return False
        return (other.layout, other.min_scale, other.min_degrees) == (self.layout, self.min_scale, self.min_degrees)

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        locations = logits.slice_columns(0, self.layout[1])
        excess = logits.apply_operator("Min", MAX_LOGIT).apply_operator("Exp").reshape_rows(*self.layout)
        degrees: Any = excess.gather(2) + self.min_degrees if self.layout[0] > 2 else self.min_degrees
        return OnnxComponents.from_single(
            locations, (excess.gather(1) + self.min_scale) * (degrees / (degrees - 2)) ** 0.5
        )
