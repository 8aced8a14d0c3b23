"""The base class of classification heads, for one categorical target or several binary labels."""

from collections.abc import Iterable
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.dataset import Array, Dataset, compute_target_moments, iter_weighted_targets
from nntrain.distributions.discrete import BernoulliMixture, Categorical, DiscreteDistribution
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.heads.columns import ColumnOptions, Columns, name_component_columns, name_sample_columns
from nntrain.heads.logits import MonotoneLogits
from nntrain.heads.onnx import OnnxComponents, OnnxOutputs
from nntrain.heads.targets import CategoricalTargets, MultiLabelTargets
from nntrain.metrics.base import POSITIVE_CLASS_METRICS
from nntrain.metrics.class_balance import MAX_BALANCED_MAJORITY, get_single_class_warning
from nntrain.metrics.classification import ClassificationMetrics
from nntrain.metrics.error_measures import ErrorMeasure, ErrorRate, LogLoss
from nntrain.stored_format import Metrics

if TYPE_CHECKING:
    from nntrain.export.graph import Value
    from nntrain.heads.report import ClassificationReportSupport

_SHARED_METRICS = ("rows", "loss", "accuracy", "log_loss", "macro_f1", "roc_auc")
CLASS_METRICS = (*_SHARED_METRICS, "calibration_error", "confusion")
BINARY_METRICS = (*_SHARED_METRICS, *POSITIVE_CLASS_METRICS, "calibration_error", "confusion")
MULTI_LABEL_METRICS = (*BINARY_METRICS, "label_accuracy", "nll")
MIN_BASELINE_COUNT = 1e-12


class ClassificationHead(Head[CategoricalTargets, DiscreteDistribution]):
    logged_metrics = ("loss", "accuracy")
    primary_metric = "log_loss"
    baseline_description = "the class frequencies"
    onnx_output_names = ("prediction", "probabilities")
    uses_temperature = True

    def __init__(self, targets: CategoricalTargets, logit_count: int) -> None:
        super().__init__(targets, logit_count)
        self.is_multi_label = isinstance(targets, MultiLabelTargets)
        self.positive_index = targets.positive_index
        if self.is_multi_label:
            self.metric_names = MULTI_LABEL_METRICS
        else:
            self.metric_names = BINARY_METRICS if len(targets.classes[0]) == 2 else CLASS_METRICS

    def _select_target(self, targets: CategoricalTargets) -> Head:
        head = copy(self)
        ClassificationHead.__init__(head, targets, self.logit_count)
        if head.primary_metric not in head.metric_names:  # the joint nll of several labels
            head.primary_metric = ClassificationHead.primary_metric
        return head

    def get_monotone_logits(self) -> MonotoneLogits | None:
        """Return the log odds of each binary target, or the second logit of a softmax over two classes."""
        if len(self.targets.classes[0]) > 2:
            return None
        return MonotoneLogits(range(self.logit_count) if self.is_multi_label else [self.logit_count - 1])

    def predict_distribution(self, logits: Array, noise: Array | None = None) -> DiscreteDistribution:
        return BernoulliMixture.from_logits(logits) if self.is_multi_label else Categorical.from_logits(logits)

    def check_column_options(self, options: ColumnOptions) -> None:
        if len(options.quantiles):
            raise ConfigError(
                f"--quantiles: the target {self.targets.names[0]!r} is categorical, so it has no quantiles",
                hint="use the probability columns",
            )
        if options.components and not self.is_multi_label:
            raise ConfigError(
                f"--components: the distribution of {self.targets.names[0]!r} is categorical, not a mixture",
                hint="use the probability columns",
            )
        super().check_column_options(options)

    def build_target_columns(
        self, distribution: DiscreteDistribution, options: ColumnOptions, samples: Array | None
    ) -> list[Columns]:
        by_target = []
        for target, marginal in enumerate(distribution.get_marginals()):
            labels = self.targets.classes[target]
            predicted_classes = marginal.predict_classes(options.threshold, self.positive_index)
            columns = {"prediction": self._build_label_column(target, predicted_classes, options)}
            if self.is_probabilistic:
                probabilities = marginal.compute_probabilities()
                columns |= {f"probability_{label}": probabilities[:, index] for index, label in enumerate(labels)}
            if samples is not None:
                for name, indices in name_sample_columns(samples[:, :, target]).items():
                    columns[name] = self._build_label_column(target, indices, options)
            if options.components and isinstance(distribution, BernoulliMixture):
                weights, positives = distribution.get_components()
                parameters = {"weight": weights, f"probability_{labels[1]}": positives[:, :, target]}
                columns |= name_component_columns(parameters)
            by_target.append(columns)
        return by_target

    def _build_label_column(self, target: int, class_indices: Array, options: ColumnOptions) -> Any:
        if options.make_label_column:
            return options.make_label_column(self.targets.classes[target], class_indices)
        return self.targets.typed_classes[target][class_indices]

    def create_accumulator(self, names: Iterable[str], threshold: float | None = None) -> ClassificationMetrics:
        undefined = () if self.is_probabilistic else ("log_loss", "calibration_error")
        return ClassificationMetrics(names, self.compute_losses, threshold, undefined, self.positive_index)

    def diagnose_metrics(self, metrics: Metrics, rows_text: str) -> str | None:
        return get_single_class_warning(
            metrics, rows_text, self.targets.names, self.targets.classes, self.positive_index
        )

    def compute_baseline_metrics(self, train: Dataset, scored: Dataset) -> Metrics:
        """Return the metrics on `scored` of a constant prediction of the class frequencies in `train`."""
        baseline = self._fit_baseline(train)
        names = ("accuracy", "label_accuracy", "log_loss", "nll") if self.is_multi_label else ("accuracy", "log_loss")
        accumulator = self.create_evaluator(names)
        for encoded, weights in iter_weighted_targets(scored):
            if not self.is_multi_label:  # one weighted row replaces all rows of its class
                class_weights = np.bincount(encoded[:, 0].astype(int), weights)
                encoded = np.flatnonzero(class_weights)[:, None]
                weights = class_weights[class_weights > 0]
            accumulator.update(baseline.take(np.zeros(len(encoded), np.intp)), encoded, weights)
        return accumulator.compute_metrics()

    def _fit_baseline(self, train: Dataset) -> DiscreteDistribution:
        if self.is_multi_label:
            rates, _ = compute_target_moments(train)
            odds = (rates + MIN_BASELINE_COUNT) / (1 - rates + MIN_BASELINE_COUNT)
            return BernoulliMixture.from_logits(np.log(odds)[None])
        counts = sum(
            np.bincount(encoded[:, 0].astype(int), weights, len(self.class_labels))
            for encoded, weights in iter_weighted_targets(train)
        )
        return Categorical.from_logits(np.log(np.maximum(counts, MIN_BASELINE_COUNT))[None])

    def choose_error_measure(self, baseline: Metrics, has_best_error: bool) -> ErrorMeasure:
        is_imbalanced = (ErrorRate().get_error(baseline) or 0.0) < 1 - MAX_BALANCED_MAJORITY
        return LogLoss() if is_imbalanced and self.is_probabilistic and not has_best_error else ErrorRate()

    @property
    def class_labels(self) -> tuple[str, ...]:
        return () if self.is_multi_label else self.targets.classes[0]

    @property
    def output_names(self) -> list[str]:
        if self.is_multi_label:
            pairs = zip(self.targets.names, self.targets.classes, strict=True)
            return [f"{name}_probability_{labels[1]}" for name, labels in pairs]
        return [f"probability_{label}" for label in self.class_labels]

    def compute_outputs(self, distribution: DiscreteDistribution) -> Array:
        return distribution.compute_probabilities()

    @property
    def report(self) -> ClassificationReportSupport:
        from nntrain.heads.report import ClassificationReportSupport

        return ClassificationReportSupport(self)

    def build_onnx_components(self, logits: Value, noise: Value) -> OnnxComponents:
        return self._complete_binary_logits(OnnxComponents.from_single(logits), self.logit_count)

    def _complete_binary_logits(self, components: OnnxComponents, center_count: int) -> OnnxComponents:
        """Prepend a zero logit to the `components` of a binary target if `center_count` is 1, for the softmax."""
        if self.is_multi_label or center_count > 1:
            return components
        logits = (components.centers * 0).apply_operator("Concat", components.centers, axis=2)
        return OnnxComponents(components.log_weights, logits, logits)

    def build_onnx_outputs(self, mixed: OnnxComponents, calibration: Value, threshold: float | None) -> OnnxOutputs:
        """Build the predicted labels and the probabilities, with the temperature `calibration`."""
        if self.is_multi_label:
            return self._build_onnx_label_outputs(mixed, calibration, threshold)
        # The temperature applies to the mixture, whose logarithm keeps small probabilities exact.
        terms = mixed.log_weights + mixed.centers.apply_operator("LogSoftmax", axis=2)
        log_probabilities = terms.apply_operator("ReduceLogSumExp", axes=[1], keepdims=0)
        logits = log_probabilities / calibration.reshape_rows(1)
        if mixed.logit_offsets is not None:
            logits += mixed.logit_offsets
        probabilities = logits.apply_operator("Softmax", axis=1)
        if threshold is None:
            indices = probabilities.apply_operator("ArgMax", dtype=np.int64, axis=1, keepdims=0)
        else:
            comparison = "GreaterOrEqual" if self.positive_index else "Less"
            indices = probabilities.gather(self.positive_index).apply_predicate(comparison, threshold).cast(np.int64)
        outputs: OnnxOutputs = {"prediction": (self._gather_onnx_labels(indices), [])}
        if self.is_probabilistic:
            outputs["probabilities"] = probabilities, [len(self.class_labels)]
        return outputs

    def _build_onnx_label_outputs(
        self, mixed: OnnxComponents, temperature: Value, threshold: float | None
    ) -> OnnxOutputs:
        label_count = len(self.targets.names)
        logits = mixed.centers / temperature
        if mixed.logit_offsets is not None:
            logits += mixed.logit_offsets.unsqueeze(1)
        probabilities = mixed.average_components(logits.apply_operator("Sigmoid"))
        if threshold is None:
            is_positive = probabilities.apply_predicate("Greater", 0.5)
        else:
            is_positive = probabilities.apply_predicate("GreaterOrEqual", threshold)
        labels = self._gather_onnx_labels(is_positive.cast(np.int64) + 2 * np.arange(label_count))
        return {"prediction": (labels, [label_count]), "probabilities": (probabilities, [label_count])}

    def _gather_onnx_labels(self, indices: Value) -> Value:
        """Build the lookup of `indices` in the concatenated labels of all targets."""
        labels = [label for target_labels in self.targets.classes for label in target_labels]
        return indices.graph.add_constant(labels, object).apply_operator("Gather", indices)

    @property
    def onnx_metadata(self) -> dict[str, Any]:
        return super().onnx_metadata | {"classes": self.targets.classes}
