"""The quantile head: quantiles that cannot cross, trained with the pinball loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn, Self

import numpy as np

from nntrain.dataset import Array, Dataset, iter_weighted_targets, sample_dataset
from nntrain.distributions.functions import to_column_major
from nntrain.distributions.numeric import NumericMixture
from nntrain.distributions.numerical import approximate_z_scores
from nntrain.engine.language import Scalars, Vectors, sigmoid, softplus, splat, where
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.heads.calibration import CalibrationMethod, HeldOutPredictions
from nntrain.heads.columns import ColumnOptions, Columns
from nntrain.heads.log_link import INITIAL_WEIGHT_SCALE
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.onnx import OnnxComponents, OnnxOutputs, build_softplus
from nntrain.heads.regression import RegressionHead, name_quantile_column
from nntrain.heads.report import RegressionReportSupport
from nntrain.heads.targets import NumericTargets
from nntrain.layers.base import MAX_SAMPLE_ROWS
from nntrain.layers.tile import Tile
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.export.graph import Value

MEDIAN = 0.5
INITIAL_SPREAD = 0.5  # of the quantiles, as a fraction of those of the standardized targets
MIN_FACTOR = 0.02
MAX_FACTOR = 50.0


def accumulate_gaps(logits: Vectors, lower_count: int, quantiles: Vectors) -> None:
    """Compute (levels, targets, examples) `quantiles`, in the order of `logits`: see `QuantileHead`."""
    for target in range(logits.shape[1]):
        for n in range(logits.shape[2]):
            lower = upper = quantiles[0, target, n] = logits[0, target, n]
            for level in range(1, 1 + lower_count):
                lower = quantiles[level, target, n] = lower - softplus(logits[level, target, n])
            for level in range(1 + lower_count, len(logits)):
                upper = quantiles[level, target, n] = upper + softplus(logits[level, target, n])


def compute_pinball_loss(
    logits: Vectors,
    quantiles: Vectors,
    gate_quantiles: Vectors,
    levels: Scalars,
    lower_count: int,
    targets: Vectors,
    losses: Vectors,
    d_logits: Vectors,
) -> None:
    """E = sum(([t < q] - level) (q - t)) / levels, where `gate_quantiles` decide whether t < q.

    The gradient of a gap is the sum of dE/dq over the quantiles that lie beyond it, times the derivative of softplus.
    """
    for n in range(len(losses)):
        loss = splat(losses, 0)
        for target in range(len(targets)):
            d_lower = d_upper = splat(losses, 0)
            for level in range(len(levels) - 1, -1, -1):
                is_above = targets[target, n] < gate_quantiles[level, target, n]
                d_quantile = (where(is_above, splat(losses, 1), 0) - levels[level]) / len(levels)
                loss += d_quantile * (quantiles[level, target, n] - targets[target, n])
                if level > lower_count:
                    d_upper = d_upper + d_quantile
                    d_logits[level, target, n] = d_upper * sigmoid(logits[level, target, n])
                elif level:
                    d_lower = d_lower + d_quantile
                    d_logits[level, target, n] = -d_lower * sigmoid(logits[level, target, n])
                else:
                    d_logits[0, target, n] = d_quantile + d_lower + d_upper
        losses[n] = loss


@dataclass(frozen=True, eq=False)
class QuantileSet(NumericMixture):
    """The quantiles at `levels`, which start with the median. Those of an ensemble are the means over its members.

    The median stands in for the mean, and half the range of the quantiles for the standard deviation.
    """

    quantiles: Array  # (rows, components, targets, levels) in encoded units
    levels: tuple[float, ...]
    scored_levels: tuple[float, ...]  # the levels of the config, which need not include the median

    def get_encoded_moments(self) -> tuple[Array, Array]:
        return self.quantiles[..., 0], np.ptp(self.quantiles, axis=3) / 2

    def compute_component_log_density(self, encoded: Array) -> NoReturn:
        raise NotImplementedError("quantiles do not define a density")

    def compute_component_cdf(self, encoded: Array) -> NoReturn:
        raise NotImplementedError("quantiles do not define a CDF")

    def calibrate(self, factor: float | Array) -> Self:
        """Multiply the distance of each quantile from the median by `factor`."""
        medians = self.quantiles[..., :1]
        return replace(self, quantiles=medians + (self.quantiles - medians) * np.expand_dims(factor, -1))

    def compute_encoded_quantile(self, level: float) -> Array:
        return self.average_components(self.quantiles[..., self.levels.index(level)])

    def compute_mean(self) -> Array:
        return self.compute_quantile(MEDIAN)

    def compute_quantile(self, level: float) -> Array:
        return self.targets.decode(self.compute_encoded_quantile(level))

    def compute_coverage(self, encoded: Array, coverage: float) -> Array:
        low, high = (self.compute_encoded_quantile(round(0.5 + sign * coverage / 2, 10)) for sign in (-1, 1))
        return (low <= encoded) & (encoded <= high)

    def compute_pinball_loss(self, encoded: Array) -> Array:
        """Return the (rows, targets) mean over `scored_levels` of the pinball loss, in the original target units."""
        values = self.targets.decode(encoded)
        return np.mean([_score_residuals(values - self.compute_quantile(q), q) for q in self.scored_levels], axis=0)


class QuantileReportSupport(RegressionReportSupport):
    headline_metrics = ("pinball_loss", "mae", "coverage_90")
    center_name = "median"
    has_cdf = False

    def __init__(self, head: QuantileHead) -> None:
        super().__init__(head)
        self.interval_levels = min(head.levels), max(head.levels)


class QuantileHead(RegressionHead[QuantileSet]):
    """Each level has one logit per target. The levels are ordered outward: the median, the lower ones, the upper ones.

    The first logit is the median. The softplus of each other logit is the gap to the neighbor nearer to the median.
    """

    title = "quantile output"
    logged_metrics = ("loss", "pinball_loss")
    primary_metric = "pinball_loss"
    baseline_description = "the same quantiles"
    supports_linear_path = True

    def __init__(self, targets: NumericTargets, levels: Sequence[float]) -> None:
        self.scored_levels = tuple(sorted(levels))
        lower = [level for level in reversed(self.scored_levels) if level < MEDIAN]
        self.levels = (MEDIAN, *lower, *(level for level in self.scored_levels if level > MEDIAN))
        self.lower_count = len(lower)
        self.layout = len(self.levels), len(targets.names)
        super().__init__(targets, math.prod(self.layout))
        self.metric_names = ("rows", "loss", "rmse", "mae", "r2", "pinball_loss")
        if {0.05, 0.95} <= set(levels):
            self.metric_names += ("coverage_90",)
        self.onnx_output_names = ("prediction", *map(name_quantile_column, self.scored_levels))
        # quantiles = (median, gaps) @ signs
        offsets = np.array(self.levels) - MEDIAN
        is_beyond = (np.outer(offsets, offsets) > 0) & (np.abs(offsets) >= np.abs(offsets)[:, None])
        self._signs = is_beyond * np.sign(offsets)
        self._signs[0] = 1

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        quantiles = tile.allocate_buffer(*self.layout)
        logits = logits.reshape(quantiles.shape)
        tile.record(accumulate_gaps, logits, self.lower_count, quantiles)
        tile.record(
            compute_pinball_loss,
            logits,
            quantiles,
            tile.get_gate_input(self, quantiles),
            np.array(self.levels),
            self.lower_count,
            targets,
            losses,
            d_logits.reshape(quantiles.shape),
        )

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        """Start with the gaps of a normal distribution."""
        weight[self.layout[1] :] *= INITIAL_WEIGHT_SCALE
        gaps = np.linalg.solve(self._signs.T, INITIAL_SPREAD * approximate_z_scores(np.array(self.levels)))[1:]
        bias.reshape(self.layout)[1:] = np.log(np.expm1(gaps))[:, None]

    def get_monotone_logits(self) -> MonotoneLogits:
        return self.describe_locations_first()

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> QuantileSet:
        medians, *gaps = np.split(to_column_major(logits), len(self.levels), axis=1)
        quantiles = [medians]
        for index, gap in enumerate(np.logaddexp(0, gap_logits) for gap_logits in gaps):
            neighbor = medians if index == self.lower_count else quantiles[-1]
            quantiles.append(neighbor - gap if index < self.lower_count else neighbor + gap)
        return self._build_quantile_set(np.stack(quantiles, axis=-1))

    def can_share_ensemble_pass(self, other: Head) -> bool:
        return isinstance(other, QuantileHead) and other.levels == self.levels

    def check_column_options(self, options: ColumnOptions) -> None:
        super().check_column_options(options)
        for option, is_requested in (("--samples", options.sample_count), ("--components", options.components)):
            if is_requested:
                cause = f"{option}: model.output 'quantile' predicts quantiles, and no full distribution"
                raise ConfigError(cause, hint="omit this option, or train with another model.output")
        for level in options.quantiles:
            if level not in self.levels:
                raise ConfigError(
                    f"--quantiles: the model has only the levels {sorted(self.levels)}, and not {level:g}",
                    hint=f"add {level:g} to model.output.levels, and retrain",
                )

    def build_target_columns(
        self, distribution: QuantileSet, options: ColumnOptions, samples: Array | None
    ) -> list[Columns]:
        columns = {"prediction": distribution.compute_mean()}
        for level in sorted({*self.scored_levels, *options.quantiles}):
            columns[name_quantile_column(level)] = distribution.compute_quantile(level)
        return [{name: values[:, target] for name, values in columns.items()} for target in range(self.layout[1])]

    def compute_losses(self, distribution: QuantileSet, encoded: Array) -> Array:
        losses = [_score_residuals(encoded - distribution.compute_encoded_quantile(q), q) for q in self.levels]
        return np.mean(losses, axis=0).sum(1)

    def compute_log_likelihoods(self, logits: Array, encoded: Array, noise: Array | None = None) -> Array:
        """Return the negative loss, which is the log-likelihood of asymmetric Laplace noise up to a constant."""
        return -self.compute_losses(self.predict_distribution(logits), encoded)

    def compute_baseline_metrics(self, train: Dataset, scored: Dataset) -> Metrics:
        """Return the metrics on `scored` of the target quantiles of `train`."""
        rows = sample_dataset(train, MAX_SAMPLE_ROWS)
        assert rows.targets is not None
        weights = rows.weights if rows.weights is not None and rows.weights.any() else None
        quantiles = np.quantile(rows.targets, self.levels, axis=0, weights=weights, method="inverted_cdf")
        baseline = self._build_quantile_set(quantiles.T[None])
        accumulator = self.create_accumulator(("rmse", "mae", "pinball_loss"))
        for encoded, weights in iter_weighted_targets(scored):
            accumulator.update(baseline.take(np.zeros(len(encoded), np.intp)), encoded, weights)
        return accumulator.compute_metrics()

    def fit_calibration(self, predictions: HeldOutPredictions, method: CalibrationMethod) -> float:
        """Return the factor that minimizes the pinball loss, which is a weighted quantile of residual / distance."""
        distribution, encoded, weights = predictions
        medians = distribution.compute_encoded_quantile(MEDIAN)
        distances = np.array([distribution.compute_encoded_quantile(level) - medians for level in self.levels])
        masses = np.abs(distances) * weights[:, None]
        if not (is_used := masses > 0).any():
            return 1.0
        inner_probabilities = MEDIAN + np.abs(np.array(self.levels) - MEDIAN)
        level = inner_probabilities @ masses.sum((1, 2)) / masses.sum()
        ratios = np.broadcast_to(encoded - medians, distances.shape)[is_used] / distances[is_used]
        factor = np.quantile(ratios, level, weights=masses[is_used], method="inverted_cdf")
        return float(np.clip(factor, MIN_FACTOR, MAX_FACTOR))

    @property
    def report(self) -> QuantileReportSupport:
        return QuantileReportSupport(self)

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        """Return the (N, levels * targets) quantiles as the centers."""
        by_level = logits.reshape_rows(*self.layout)
        is_median = logits.graph.add_constant(np.arange(len(self.levels))[:, None] == 0, bool)
        gaps = build_softplus(by_level).masked_fill(is_median, by_level)
        quantiles = gaps.convert_operand(self._signs.T).apply_operator("MatMul", gaps)
        return OnnxComponents.from_single(quantiles.reshape_rows(self.logit_count))

    def build_onnx_outputs(self, mixed: OnnxComponents, calibration: Value, threshold: float | None) -> OnnxOutputs:
        targets = self.targets
        quantiles = mixed.average_components(mixed.centers).reshape_rows(*self.layout)
        medians = quantiles.gather([0])
        values = (medians + (quantiles - medians) * calibration) * targets.scale + targets.shift
        if targets.log:
            values = values.apply_operator("Exp")
        shape = [len(targets.names)] if len(targets.names) > 1 else []
        return {
            name: (values.gather(self.levels.index(level)).reshape_rows(*shape), shape)
            for name, level in zip(self.onnx_output_names, (MEDIAN, *self.scored_levels), strict=True)
        }

    def _build_quantile_set(self, quantiles: Array) -> QuantileSet:
        log_weights = np.zeros((len(quantiles), 1))
        return QuantileSet(log_weights, self.targets, quantiles[:, None], self.levels, self.scored_levels)


def _score_residuals(residuals: Array, level: float) -> Array:
    """Return the pinball loss of `residuals`, the targets minus their quantiles at `level`."""
    return residuals * (level - (residuals < 0))
