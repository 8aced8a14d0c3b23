"""The head that learns a target's mean and standard deviation, and predicts the distribution with those moments.

The mean is trained by least squares, so it is right whatever the shape of the noise, and `model.linear_path` applies.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.distributions.functions import to_column_major
from nntrain.distributions.gaussian import MIN_NOISE_STD, GaussianMixture
from nntrain.distributions.numeric import NumericMixture
from nntrain.engine.language import Scalars, Vector, Vectors, exp, inline, log, maximum, minimum, splat, sqrt, where
from nntrain.heads.base import Head
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.onnx import OnnxComponents
from nntrain.heads.regression import RegressionHead
from nntrain.heads.targets import NumericTargets
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.export.graph import Value
    from nntrain.heads.log_link import LogLinkHead


KNEE_FRACTION = 0.25  # of the smaller of the reference standard deviation and the mean target
MIN_LOG_MEAN = -20.0  # relative to the knee; a smaller mean would be lost in the rounding of its encoding
MEAN_OFFSET = 0.05  # as a fraction of the mean target; it keeps the standard deviation positive at a mean of 0
MAX_LOG_STD = 12.0  # relative to the reference
HUBER_Z = 5.0  # beyond this z-score, a residual's effect on the standard deviation grows linearly
STD_LOSS_WEIGHT = 0.2  # relative to the loss of the mean, which has priority in the hidden layers
WEIGHT_EXPONENT = 0.75  # of 1 / std in a row's weight. The likelihood's 2 would abandon rows that are fitted badly
VARYING_ENSEMBLE_GAIN = 1.35  # see `Head.ensemble_gain`
MIN_MEAN_TARGET = 1e-6  # in encoded units
UNBOUNDED_ZERO = -1e15  # of a Gaussian, whose link is then the identity
ZERO, KNEE, INVERSE_MEAN = range(3)
"""The rows of `MomentHead.link`: the encoded 0, the mean below which the link is exponential, and 1 / mean target."""


class NoiseModel(NamedTuple):
    """std = `std` * (mean / mean target)^(`variance_power` / 2) * e^logit, in encoded units.

    Unless `is_varying`, there is no such logit, and the noise that is estimated after training replaces `std`.
    """

    std: float
    variance_power: float
    is_varying: bool


@inline
def compute_mean_loss(logit: Vector, target: Vector, zero: float, knee: float) -> tuple[Vector, Vector]:
    """Return the mean for `logit`, and the loss whose derivative is mean - `target`, up to a constant.

    It is half the squared error above the knee, and proportional to the Poisson deviance below it.
    """
    log_ratio = minimum((logit - zero) / knee - 1, 0)
    upper_residual = maximum(logit, zero + knee) - target
    lower_mean = knee * exp(log_ratio)
    loss = 0.5 * upper_residual * upper_residual + knee * (lower_mean - knee - (target - zero) * log_ratio)
    return where(log_ratio < 0, zero + lower_mean, logit), loss


@inline
def compute_std_loss(residual: Vector, log_std: Vector) -> tuple[Vector, Vector]:
    """Return log_std + c^2 sqrt(1 + z^2 / c^2) and its derivative, for z = residual / std and c = HUBER_Z."""
    z = residual * exp(-log_std)
    root = sqrt(1 + z * z * (1 / (HUBER_Z * HUBER_Z)))
    return log_std + HUBER_Z * HUBER_Z * root, 1 - z * z / root


def compute_moment_loss(
    logits: Vectors,
    gate_logits: Vectors,
    targets: Vectors,
    link: Scalars,
    reference_std: float,
    variance_power: float,
    max_residual: float,
    losses: Vectors,
    d_logits: Vectors,
) -> None:
    """Train each mean by weighted least squares, and each standard deviation on the residuals of the mean.

    The weights, and the residuals of the second loss, come from `gate_logits` and are constants of the gradient. Both
    losses are added as their change from `gate_logits`, which is 0 in training. The reported loss is therefore half the
    squared error, which is comparable between epochs.
    """
    target_count = len(targets)
    for n in range(len(losses)):
        loss = splat(losses, 0)
        for unit in range(target_count):
            target = targets[unit, n]
            zero, knee = link[ZERO, unit], link[KNEE, unit]
            mean, mean_loss = compute_mean_loss(logits[unit, n], target, zero, knee)
            gate_mean, gate_mean_loss = compute_mean_loss(gate_logits[unit, n], target, zero, knee)
            residual = gate_mean - target
            is_truncated = abs(residual) > max_residual
            relative_mean = (maximum(gate_mean - zero, 0) * link[INVERSE_MEAN, unit] + MEAN_OFFSET) / (1 + MEAN_OFFSET)
            log_shape = gate_log_ratio = 0.5 * variance_power * log(relative_mean)
            if len(logits) > target_count:
                gate_log_ratio = log_shape + gate_logits[target_count + unit, n]
            weight = where(is_truncated, 0, exp(-WEIGHT_EXPONENT * gate_log_ratio))
            residual = where(is_truncated, max_residual, residual)
            loss += 0.5 * residual * residual + weight * (mean_loss - gate_mean_loss)
            d_logits[unit, n] = where(is_truncated, 0, weight * (mean - target))
            if len(logits) > target_count:
                log_ratio = log_shape + logits[target_count + unit, n]
                std_loss, d_log_ratio = compute_std_loss(residual / reference_std, log_ratio)
                gate_std_loss, _ = compute_std_loss(residual / reference_std, gate_log_ratio)
                std_weight = STD_LOSS_WEIGHT * reference_std * reference_std * weight * exp(gate_log_ratio)
                loss += std_weight * (std_loss - gate_std_loss)
                d_logits[target_count + unit, n] = std_weight * d_log_ratio
        losses[n] = loss


class MomentHead(RegressionHead[NumericMixture]):
    """The logits are each target's mean and, for a varying noise, the logs of its relative standard deviation.

    The distribution is that of the head `family`, or Gaussian if it is None. A family's mean equals its logit down to a
    knee just above 0, and below the knee it decays exponentially to 0.
    """

    supports_linear_path = True
    max_residual: float = np.inf

    def __init__(self, targets: NumericTargets, noise_model: NoiseModel, family: LogLinkHead | None = None) -> None:
        target_count = len(targets.names)
        super().__init__(targets, 2 * target_count if noise_model.is_varying else target_count)
        self.noise_model = noise_model
        self.family = family
        self.title = family.title if family else "Gaussian output"
        self.needs_noise = not noise_model.is_varying and (family is None or family.has_dispersion)
        self.ensemble_gain = VARYING_ENSEMBLE_GAIN if noise_model.is_varying else 1.0
        self.calibrates_duplicates = family is None or family.power == 2
        zeros = -targets.shift / targets.scale
        mean_targets = np.maximum(-zeros, MIN_MEAN_TARGET)
        self.link = np.array([zeros, KNEE_FRACTION * np.minimum(noise_model.std, mean_targets), 1 / mean_targets])
        if family:
            self.metric_names = family.metric_names
        else:
            self.link[ZERO] = UNBOUNDED_ZERO

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        std, variance_power, _ = self.noise_model
        gate_logits = tile.get_gate_input(self, logits)
        arguments = self.link.astype(tile.dtype), std, variance_power, self.max_residual
        tile.record(compute_moment_loss, logits, gate_logits, targets, *arguments, losses, d_logits)

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        weight[len(self.targets.names) :] = 0

    def get_monotone_logits(self) -> MonotoneLogits:
        return self.describe_locations_first()

    def compute_means(self, logits: Array) -> Array:
        locations = logits[:, : len(self.targets.names)]
        return self._apply_link(locations) + self.link[ZERO] if self.family else locations

    def decode_noise(self, noise: Array) -> Array:
        return noise * self.targets.scale

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> NumericMixture:
        logits = to_column_major(logits)
        target_count = len(self.targets.names)
        means = logits[:, :target_count]
        stds: Any = self.noise_model.std if noise is None else np.maximum(noise, MIN_NOISE_STD)
        if self.noise_model.is_varying:
            stds = stds * np.exp(logits[:, target_count:].clip(-MAX_LOG_STD, MAX_LOG_STD))
        if not self.family:
            return GaussianMixture.from_means(means, stds, self.targets)
        means = self._apply_link(means)
        stds = stds * self._compute_relative_stds(means)
        scale = self.targets.scale
        return self.family.build_distribution(
            np.zeros((len(logits), 1)), (means * scale)[:, None], (stds * scale)[:, None]
        )

    def can_share_ensemble_pass(self, other: Head) -> bool:
        if not isinstance(other, MomentHead) or (other.noise_model, other.title) != (self.noise_model, self.title):
            return False
        return not (self.family and other.family) or self.family.can_share_ensemble_pass(other.family)

    def mix_ensemble(self, values: Array, noises: Sequence[Array | None], weights: Array) -> NumericMixture:
        """Predict the logits of all members at once, and move the member axis to the components."""
        row_count = len(values)
        logits = values.reshape((row_count * len(weights), self.logit_count), order="F")
        noise = np.repeat(np.array(noises), row_count, axis=0) if self.needs_noise else None
        return self.predict_distribution(logits, noise).fold_members(np.log(weights))

    def compute_losses(self, distribution: NumericMixture, encoded: Array) -> Array:
        return np.square(np.minimum(np.abs(distribution.encoded_mean - encoded), self.max_residual)).sum(1) / 2

    def iter_curvature_roots(self, logits: Array, encoded: Array) -> Iterator[Array]:
        """Yield the roots for the unweighted squared error of each mean."""
        for unit in np.eye(len(self.targets.names), self.logit_count):
            yield np.broadcast_to(unit, logits.shape)

    def fit_coverage_factor(self, predictions: HeldOutPredictions) -> float:
        fit_factor = self.family.fit_coverage_factor if self.family else super().fit_coverage_factor
        return fit_factor(predictions)

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        target_count = len(self.targets.names)
        means = logits.slice_columns(0, target_count)
        stds = noise.apply_operator("Max", MIN_NOISE_STD)
        if self.noise_model.is_varying:
            log_ratios = logits.slice_columns(target_count, self.logit_count)
            stds = (
                log_ratios.apply_operator("Clip", -MAX_LOG_STD, MAX_LOG_STD).apply_operator("Exp")
                * self.noise_model.std
            )
        if not self.family:
            return OnnxComponents.from_single(means, stds)
        zeros, knees, _ = self.link
        log_ratios = ((means - zeros) / knees - 1).apply_operator("Clip", MIN_LOG_MEAN, 0)
        amounts = (means - zeros - knees).apply_operator("Relu") + log_ratios.apply_operator("Exp") * knees
        return OnnxComponents.from_single(amounts + zeros, stds * self._compute_relative_stds(amounts))

    def calibrate_onnx_stds(self, means: Value, stds: Value, factor: Value) -> Value:
        return self.family.calibrate_onnx_stds(means, stds, factor) if self.family else stds * factor

    def _apply_link(self, locations: Array) -> Array:
        """Return the positive means for `locations`, in encoded units above the encoding of 0."""
        zeros, knees, _ = self.link
        excess = locations - (zeros + knees)
        return np.maximum(excess, 0) + knees * np.exp((excess / knees).clip(MIN_LOG_MEAN, 0))

    def _compute_relative_stds(self, amounts: Any) -> Any:
        """Return the factor of the standard deviations for the results `amounts` of `_apply_link`."""
        relative_means = (amounts * self.link[INVERSE_MEAN] + MEAN_OFFSET) / (1 + MEAN_OFFSET)
        return relative_means ** (self.noise_model.variance_power / 2)
