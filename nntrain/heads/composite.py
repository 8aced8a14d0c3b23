"""Several heads in one network. Each has one target and a slice of the logits, and the losses are summed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.dataset import Array, Dataset, iter_weighted_targets
from nntrain.distributions.base import mix_distributions
from nntrain.distributions.product import ProductDistribution
from nntrain.engine.language import Vectors, is_number, where
from nntrain.engine.ops.elementwise import fill_zeros
from nntrain.heads.base import Head
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.heads.classification import MULTI_LABEL_METRICS
from nntrain.heads.columns import ColumnOptions, Columns
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.target_dataset import TargetDataset
from nntrain.heads.targets import MultiLabelTargets, NumericTargets, Targets
from nntrain.layers.tile import Tile
from nntrain.metrics.base import TARGETS
from nntrain.metrics.error_measures import ErrorMeasure, Nll, Rmse
from nntrain.metrics.targetwise import TargetwiseMetrics
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.export.graph import Value
    from nntrain.heads.onnx import OnnxOutputs
    from nntrain.heads.report import CompositeReportSupport

PLACEHOLDER_TARGET = 1.0  # a valid class index, count and amount
MAX_TITLE_HEADS = 4


def fill_missing_targets(targets: Vectors, filled: Vectors) -> None:
    """Copy `targets` to `filled`, with `PLACEHOLDER_TARGET` for NaN, so that no head reads a missing value."""
    for target in range(len(targets)):
        for n in range(targets.shape[1]):
            filled[target, n] = where(is_number(targets[target, n]), targets[target, n], PLACEHOLDER_TARGET)


def add_observed_losses(
    targets: Vectors, weight: float, head_losses: Vectors, losses: Vectors, d_logits: Vectors
) -> None:
    """Add `weight` * `head_losses` to `losses`, and multiply `d_logits` by `weight`. Both are 0 for a NaN target."""
    for n in range(len(losses)):
        is_observed = is_number(targets[n])
        losses[n] += where(is_observed, weight * head_losses[n], 0)
        for unit in range(len(d_logits)):
            d_logits[unit, n] = where(is_observed, weight * d_logits[unit, n], 0)


class CompositeHead(Head[Targets, ProductDistribution]):
    """One of `heads` for each of `targets`. It has the metrics that all of them share, and their joint `nll`.

    Noise and calibration factors have one entry per target. A head that has no noise ignores its entry.
    """

    baseline_description = "each target's mean or class frequencies"

    def __init__(self, targets: Targets, heads: Sequence[Head], loss_weights: Sequence[float]) -> None:
        offsets = list(accumulate((head.logit_count for head in heads), initial=0))
        super().__init__(targets, offsets[-1])
        self.heads = heads
        self.loss_weights = loss_weights
        self.logit_slices = [slice(*bounds) for bounds in pairwise(offsets)]
        titles = [head.title.removesuffix(" output") for head in heads]
        self.title = f"{' + '.join(titles) if len(heads) <= MAX_TITLE_HEADS else len(heads)} outputs"
        self.needs_noise = any(head.needs_noise for head in heads)
        starts = list(zip(offsets, heads, strict=False))
        self.constant_logits = [start + unit for start, head in starts for unit in head.constant_logits]
        self.exposure_logits = [start + unit for start, head in starts for unit in head.exposure_logits]
        self.uses_temperature = any(head.uses_temperature for head in heads)
        names = ["rows", *_list_shared_names([head.scalar_metric_names for head in heads])]
        if all(_get_nll_name(head) in head.metric_names for head in heads):
            names.append("nll")
        self.metric_names = tuple(dict.fromkeys(names))
        candidates = [*_list_shared_names([[head.primary_metric] for head in heads]), "nll", "loss"]
        self.primary_metric = next(name for name in candidates if name in names)
        if isinstance(targets, MultiLabelTargets):
            self.metric_names = MULTI_LABEL_METRICS
        self.logged_metrics = tuple(_list_shared_names([head.logged_metrics for head in heads]))
        self.onnx_output_names = (
            *self._list_stacked_output_names(),
            *(f"{head.targets.names[0]}_{name}" for head in heads for name in head.onnx_output_names),
        )

    @property
    def target_heads(self) -> Sequence[Head]:
        return self.heads

    @property
    def independent_heads(self) -> Sequence[Head]:
        return self.heads

    def _iter_slices(self) -> Iterator[tuple[int, Head, slice]]:
        """Yield the index, the head and the slice of the logits of each target."""
        return zip(range(len(self.heads)), self.heads, self.logit_slices, strict=True)

    # Training

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        filled = tile.allocate_buffer(len(targets))
        head_losses = tile.allocate_buffer()
        tile.record(fill_missing_targets, targets, filled)
        tile.record(fill_zeros, losses)
        for index, head, units in self._iter_slices():
            head.record_loss(tile, logits[units], filled[index : index + 1], head_losses, d_logits[units])
            tile.record(
                add_observed_losses, targets[index], self.loss_weights[index], head_losses, losses, d_logits[units]
            )

    def initialize_output_layer(self, weight: Array, bias: Array, dataset: Dataset) -> None:
        for index, head, units in self._iter_slices():
            if rows := TargetDataset(dataset, index):
                head.initialize_output_layer(weight[units], bias[units], rows)

    def get_monotone_logits(self) -> MonotoneLogits | None:
        """Return the logits of all heads. A target with more than two classes has no order, and is not constrained."""
        increasing: list[int] = []
        free: list[int] = []
        ignores_calibration = True
        for _, head, units in self._iter_slices():
            is_unordered = len(head.class_labels) > 2
            roles = MonotoneLogits((), range(head.logit_count), True) if is_unordered else head.get_monotone_logits()
            if roles is None:
                return None
            increasing += [units.start + unit for unit in roles.increasing]
            free += [units.start + unit for unit in roles.free]
            ignores_calibration &= roles.ignores_calibration
        return MonotoneLogits(increasing, free, ignores_calibration) if increasing else None

    def diagnose_logits(self, compute_logits: Callable[[], Array]) -> str | None:
        logits = compute_logits()
        for _, head, units in self._iter_slices():
            if warning := head.diagnose_logits(logits[:, units].copy):
                return f"{head.targets.names[0]!r}: {warning}"
        return None

    # Prediction

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> ProductDistribution:
        marginals = []
        for index, head, units in self._iter_slices():
            head_noise = noise[index : index + 1] if head.needs_noise and noise is not None else None
            marginals.append(head.predict_distribution(logits[:, units], head_noise))
        return ProductDistribution(marginals)

    def compute_means(self, logits: Array) -> Array:
        """Return the (rows, targets) means for `logits`, with NaN for a target whose head has no noise."""
        means = np.full((len(logits), len(self.heads)), np.nan)
        for index, head, units in self._iter_slices():
            if head.needs_noise:
                means[:, index] = head.compute_means(logits[:, units])[:, 0]
        return means

    def can_share_ensemble_pass(self, other: Head) -> bool:
        return isinstance(other, CompositeHead) and all(
            head.can_share_ensemble_pass(other_head) for head, other_head in zip(self.heads, other.heads, strict=True)
        )

    def mix_ensemble(self, values: Array, noises: Sequence[Array | None], weights: Array) -> ProductDistribution:
        logits = values.reshape((len(values), len(weights), self.logit_count), order="F")
        members = [self.predict_distribution(logits[:, member], noise) for member, noise in enumerate(noises)]
        return mix_distributions(members, weights)

    def check_column_options(self, options: ColumnOptions) -> None:
        for head in self.heads:
            head.check_column_options(self._select_options(head, options))

    def build_target_columns(
        self, distribution: ProductDistribution, options: ColumnOptions, samples: Array | None
    ) -> list[Columns]:
        by_target = []
        for index, (head, marginal) in enumerate(zip(self.heads, distribution.marginals, strict=True)):
            head_samples = None
            if samples is not None:
                head_samples = samples[:, :, index : index + 1].astype(np.intp if head.class_labels else float)
            by_target += head.build_target_columns(marginal, self._select_options(head, options), head_samples)
        return by_target

    def _select_options(self, head: Head, options: ColumnOptions) -> ColumnOptions:
        """Return `options` for `head`. Quantiles and components apply to the numeric targets, if there are any."""
        if head.class_labels and not all(other.class_labels for other in self.heads):
            return options._replace(quantiles=(), components=False)
        return options

    # Metrics and calibration

    @property
    def density_dimension(self) -> int:
        return sum(head.density_dimension for head in self.heads)

    def compute_losses(self, distribution: ProductDistribution, encoded: Array) -> Array:
        def compute_weighted_losses(index: int, marginal: Any, values: Array) -> Array:
            return self.loss_weights[index] * self.heads[index].compute_losses(marginal, values)

        return distribution.sum_over_targets(compute_weighted_losses, encoded)

    def create_accumulator(self, names: Iterable[str], threshold: float | None = None) -> TargetwiseMetrics:
        return TargetwiseMetrics(names, self.compute_losses, self.heads, threshold)

    def split_predictions(self, predictions: HeldOutPredictions) -> list[HeldOutPredictions]:
        return [
            HeldOutPredictions(marginal, values, predictions.weights[rows])
            for rows, marginal, values in predictions.distribution.iter_observed_targets(predictions.encoded)
        ]

    def diagnose_metrics(self, metrics: Metrics, rows_text: str) -> str | None:
        warnings = (head.diagnose_metrics(metrics[TARGETS][head.targets.names[0]], rows_text) for head in self.heads)
        return next(filter(None, warnings), None)

    def compute_baseline_metrics(self, train: Dataset, scored: Dataset) -> Metrics:
        """Return the baseline of each target, the means of the metrics that they share, and their joint `nll`."""
        baselines = [
            head.compute_baseline_metrics(TargetDataset(train, index), TargetDataset(scored, index))
            for index, head in enumerate(self.heads)
        ]
        metrics: Metrics = {}
        for name in _list_shared_names(baselines):
            values = [baseline[name] for baseline in baselines]
            if name != "accuracy":  # that of several targets is not a mean
                metrics[name] = None if None in values else float(np.mean(values))
        nlls = [baseline.get(_get_nll_name(head)) for head, baseline in zip(self.heads, baselines, strict=True)]
        metrics["nll"] = None if None in nlls else float(_compute_observed_fractions(scored) @ np.array(nlls))
        return metrics | {TARGETS: dict(zip(self.targets.names, baselines, strict=True))}

    def choose_error_measure(self, baseline: Metrics, has_best_error: bool) -> ErrorMeasure:
        return Rmse() if "rmse" in self.metric_names else Nll(len(self.heads))

    # Inspection

    @property
    def output_names(self) -> list[str]:
        return [
            f"{head.targets.names[0]}_{name}" if head.class_labels else name
            for head in self.heads
            for name in head.output_names
        ]

    @property
    def output_scales(self) -> Array:
        """The standard deviation of each numeric target, and 1 for each probability."""
        scales = [head.targets.stds[0] if isinstance(head.targets, NumericTargets) else 1.0 for head in self.heads]
        return np.repeat(scales, [len(head.output_names) for head in self.heads])

    def compute_outputs(self, distribution: ProductDistribution) -> Array:
        pairs = zip(self.heads, distribution.marginals, strict=True)
        return np.hstack([head.compute_outputs(marginal) for head, marginal in pairs])

    def iter_curvature_roots(self, logits: Array, encoded: Array) -> Iterator[Array]:
        for index, head, units in self._iter_slices():
            values = encoded[:, index : index + 1]
            for head_root in head.iter_curvature_roots(logits[:, units], np.nan_to_num(values, nan=PLACEHOLDER_TARGET)):
                root = np.zeros(logits.shape)
                root[:, units] = np.where(np.isnan(values), 0, head_root * self.loss_weights[index] ** 0.5)
                yield root

    @property
    def report(self) -> CompositeReportSupport:
        from nntrain.heads.report import CompositeReportSupport

        return CompositeReportSupport(self)

    # ONNX

    def build_onnx_components(self, logits: Value, noise: Value) -> Any:
        """Build a list with the components of each head."""
        return [
            head.build_onnx_components(logits.slice_columns(units.start, units.stop), noise.gather([index]))
            for index, head, units in self._iter_slices()
        ]

    def build_onnx_outputs(self, mixed: Any, calibration: Value, threshold: float | None) -> OnnxOutputs:
        """Build the outputs of each head from its entry in the list `mixed`, and in (N or 1, 1, targets) `calibration`.

        If all targets are numeric, the outputs that they share are also stacked, with the shape (N, targets).
        """
        by_target = [
            head.build_onnx_outputs(
                mixed[index], calibration.gather([index], 2), threshold if len(head.class_labels) == 2 else None
            )
            for index, head in enumerate(self.heads)
        ]
        outputs: OnnxOutputs = {}
        for name in self._list_stacked_output_names():
            first, *others = (head_outputs[name][0].reshape_rows(1) for head_outputs in by_target)
            outputs[name] = first.apply_operator("Concat", *others, axis=1), [len(by_target)]
        for target, head_outputs in zip(self.targets.names, by_target, strict=True):
            outputs |= {f"{target}_{name}": output for name, output in head_outputs.items()}
        return outputs

    def _list_stacked_output_names(self) -> list[str]:
        if any(head.class_labels for head in self.heads):
            return []
        return _list_shared_names([("prediction", "std"), *(head.onnx_output_names for head in self.heads)])

    @property
    def onnx_metadata(self) -> dict[str, Any]:
        return super().onnx_metadata | {"classes": [head.class_labels for head in self.heads]}


def _list_shared_names(name_lists: Sequence[Iterable[str]]) -> list[str]:
    """Return the names that are in all `name_lists`, in the order of the first."""
    shared = set.intersection(*map(set, name_lists))
    return [name for name in name_lists[0] if name in shared]


def _get_nll_name(head: Head) -> str:
    return "log_loss" if head.class_labels else "nll"


def _compute_observed_fractions(dataset: Dataset) -> Array:
    """Return the (targets,) weighted fractions of the rows of `dataset` that have each target."""
    sums = [(weights @ ~np.isnan(encoded), weights.sum()) for encoded, weights in iter_weighted_targets(dataset)]
    observed_weights, total_weights = zip(*sums, strict=True)
    return np.sum(observed_weights, 0) / sum(total_weights)
