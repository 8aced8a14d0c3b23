"""The linear head: least squares, with Gaussian noise that is estimated after training."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.dataset import Array, Dataset, compute_target_moments
from nntrain.distributions.functions import broadcast_rows, to_column_major, zero_missing_targets
from nntrain.distributions.gaussian import MIN_NOISE_STD, GaussianMixture
from nntrain.engine.language import Scalars, Vectors, is_number, splat, where
from nntrain.heads.base import Head
from nntrain.heads.columns import Columns, RowColumnBuilder
from nntrain.heads.laplace import LaplaceSupport
from nntrain.heads.logits import CanonicalLink, MonotoneLogits
from nntrain.heads.onnx import OnnxComponents
from nntrain.heads.regression import RegressionHead
from nntrain.heads.targets import NumericTargets
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.export.graph import Value


def compute_squared_error(
    logits: Vectors,
    gate_inputs: Vectors,
    gate_threshold: float,
    max_residual: float,
    targets: Vectors,
    target_weights: Scalars,
    losses: Vectors,
    d_logits: Vectors,
) -> None:
    """E = sum(weight min(|y - t|, max_residual)^2) / 2.

    y is the logit, or 0 if its gate input is at most `gate_threshold`. A missing target, which is NaN, is omitted.
    """
    for n in range(len(losses)):
        loss = splat(logits, 0)
        for unit in range(len(logits)):
            is_inactive = gate_inputs[unit, n] <= gate_threshold
            residual = where(is_inactive, 0, logits[unit, n]) - targets[unit, n]
            residual = where(is_number(targets[unit, n]), residual, 0)
            is_truncated = abs(residual) > max_residual
            residual = where(is_truncated, max_residual, residual)
            loss += 0.5 * target_weights[unit] * residual * residual
            d_logits[unit, n] = where(is_inactive | is_truncated, 0, target_weights[unit] * residual)
        losses[n] = loss


class LinearHead(LaplaceSupport, RegressionHead[GaussianMixture]):
    """A regression head with a squared error loss. If `non_negative` is set, a ReLU is applied to the logits."""

    title = "linear output"
    needs_noise = True
    supports_linear_path = True
    max_residual: float = np.inf

    def __init__(self, targets: NumericTargets, non_negative: bool = False) -> None:
        super().__init__(targets, len(targets.names))
        self.non_negative = non_negative
        self.target_weights = np.ones(self.logit_count)

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        threshold = 0.0 if self.non_negative else np.nan  # no value compares at or below NaN, not even -inf
        gate_inputs = tile.get_gate_input(self, logits)
        weights = self.target_weights
        tile.record(
            compute_squared_error, logits, gate_inputs, threshold, self.max_residual, targets, weights, losses, d_logits
        )

    @property
    def canonical_link(self) -> CanonicalLink | None:
        return None if self.non_negative else CanonicalLink(np.asarray, lambda logits: (logits**2 / 2, logits))

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        """If `non_negative`, set `bias` to the mean target and shrink `weight`, as an inactive ReLU has no gradient."""
        if self.non_negative:
            bias[:] = np.nan_to_num(compute_target_moments(dataset)[0])
            weight *= 0.1

    def get_monotone_logits(self) -> MonotoneLogits:
        return MonotoneLogits(range(self.logit_count), ignores_calibration=not self.targets.log)

    def compute_means(self, logits: Array) -> Array:
        return np.maximum(logits, 0) if self.non_negative else logits

    def decode_noise(self, noise: Array) -> Array:
        return noise * self.targets.scale

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> GaussianMixture:
        if noise is None:
            noise = np.ones(self.logit_count)
        return GaussianMixture.from_means(self.compute_means(logits), noise, self.targets, self.non_negative)

    def can_share_ensemble_pass(self, other: Head) -> bool:
        return isinstance(other, LinearHead) and other.non_negative == self.non_negative

    def mix_ensemble(self, values: Array, noises: Sequence[Array | None], weights: Array) -> GaussianMixture:
        """Return a mixture with one Gaussian per member. `weights` and `noises` are broadcast over the rows."""
        row_count = len(values)
        logits = values.reshape((row_count, len(weights), self.logit_count), order="F")
        stds = np.empty((1, *logits.shape[1:]))
        stds[0] = [np.ones(self.logit_count) if noise is None else noise for noise in noises]
        return GaussianMixture(
            broadcast_rows(np.log(weights)[None], row_count),
            self.targets,
            to_column_major(self.compute_means(logits)),
            broadcast_rows(np.maximum(stds, MIN_NOISE_STD), row_count),
            self.non_negative,
        )

    def record_row_columns(
        self, tile: Tile, values: Array, noises: Sequence[Array | None], calibration: float | Array | None
    ) -> RowColumnBuilder | None:
        """Support one member and one target, if the mean is affine in the logit and the `std` is thus constant."""
        if values.size > tile.width or self.non_negative or self.targets.log:
            return None
        distribution = self.predict_distribution(np.zeros((1, 1)), noises[0])
        [std] = distribution.calibrate(1.0 if calibration is None else calibration).compute_std()
        scale = self.targets.scale.item()
        shift = self.targets.shift.item()

        def build_columns(threshold: float | None) -> Columns:
            return {"prediction": np.array([values.item(0) * scale + shift]), "std": std.copy()}

        return build_columns

    def compute_losses(self, distribution: GaussianMixture, encoded: Array) -> Array:
        residuals = zero_missing_targets(distribution.encoded_mean - encoded, encoded)
        return np.square(np.minimum(np.abs(residuals), self.max_residual)).sum(1) / 2

    def iter_curvature_roots(self, logits: Array, encoded: Array) -> Iterator[Array]:
        derivatives = logits > 0 if self.non_negative else np.ones_like(logits)
        units = np.arange(self.logit_count)
        for unit in units:
            yield zero_missing_targets(derivatives * (units == unit), encoded)

    def get_curvature_weight(self, root_index: int) -> float:
        return self.target_weights[root_index]

    def set_target_weights(self, weights: Array) -> None:
        self.target_weights[:] = weights

    def add_logit_variance(self, logits: Any, noise: Any, variances: Any) -> tuple[Any, Any]:
        return logits, (noise * noise + variances) ** 0.5

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        means = logits.apply_operator("Relu") if self.non_negative else logits
        return OnnxComponents.from_single(means, noise.apply_operator("Max", MIN_NOISE_STD))
