"""The head interface of the HTML report: the applicable views, and the ranking and formatting of predictions."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.discrete import DiscreteDistribution
from nntrain.distributions.numeric import NumericMixture
from nntrain.formatting import format_number

if TYPE_CHECKING:
    from nntrain.heads.base import Head

type EvaluationView = Literal["regression", "classes", "multi_label", "label_combinations"]
"""An evaluation section of the report. `EVALUATION_BUILDERS` in report/page.py maps each to its builder."""

type FunctionView = Literal["regression_curve", "mean_surface", "probability_curves", "decision_regions"]
"""A plot of the learned function. `FUNCTION_PLOTS` in report/sections/learned_function.py maps each to its plot."""

MIN_SHOWN_PROBABILITY = 0.001
MAX_HEADLINE_TARGETS = 4
TIE_BREAK_WEIGHT = 1e-9


class RowSummary(NamedTuple):
    """The display text of one row's prediction, for the target with the largest error."""

    target_index: int
    true_value: str
    prediction: str
    uncertainty: str


class ReportSupport[D](ABC):
    """The value of `Head.report`. A head customizes its report by returning a subclass."""

    task_name: ClassVar[str]
    """The display name of the task, such as "classification" in "Image classification"."""
    headline_metrics: tuple[str, ...]
    """The names of the metrics in the report header. A metric that is undefined for a run is omitted."""
    function_views: ClassVar[dict[int, FunctionView]]
    """The plot of the learned function, by the number of input columns."""
    plots_density: ClassVar[bool] = False
    """Whether the plots show the predictive density and its mode, instead of the mean and a prediction interval."""
    joint_views: tuple[EvaluationView, ...] = ()
    """The sections on the dependence between several targets. They support rows that lack a target."""

    def __init__(self, head: Head[Any, Any]) -> None:
        self.head = head

    @property
    @abstractmethod
    def evaluation_views(self) -> tuple[EvaluationView, ...]:
        """The evaluation sections of the report, in display order."""

    @property
    @abstractmethod
    def task_description(self) -> str:
        """The task description in the report's subtitle, such as "3 classes"."""

    @property
    @abstractmethod
    def output_unit(self) -> str:
        """The display text for the unit of feature importance, such as "in the target's units"."""

    @property
    def uncertainty_heading(self) -> str:
        """The column heading of `RowSummary.uncertainty`."""
        return ""

    @property
    def target_labels(self) -> tuple[tuple[str, ...], ...]:
        """The class labels of each target, or () for numeric targets."""
        return ()

    def compute_row_errors(self, distribution: D, encoded: Array) -> Array:
        """Return the (rows,) errors of `distribution` for the `encoded` targets, for ranking. Larger is worse."""
        return self.head.compute_losses(distribution, encoded)

    def summarize_row(self, distribution: D, values: Array, threshold: float | None) -> RowSummary:
        """Describe the `distribution` of a single row, whose decoded true targets are the (targets,) `values`.

        Required if there are `evaluation_views`.
        """
        raise NotImplementedError

    def find_misclassified(self, distribution: D, encoded: Array, threshold: float | None) -> Array:
        """Return the (rows,) mask of rows that `distribution` misclassifies. It is all False for numeric targets."""
        return np.zeros(len(encoded), bool)


class RegressionReportSupport(ReportSupport[NumericMixture]):
    task_name = "regression"
    headline_metrics: tuple[str, ...] = ("rmse", "r2", "coverage_90")
    function_views: ClassVar[dict[int, FunctionView]] = {1: "regression_curve", 2: "mean_surface"}
    evaluation_views = ("regression",)
    task_description = "Regression"
    center_name: ClassVar[str] = "mean"
    """The statistic that the `prediction` column holds."""
    has_cdf: ClassVar[bool] = True
    interval_levels = (0.05, 0.95)

    @property
    def interval_name(self) -> str:
        low, high = self.interval_levels
        return f"{100 * (high - low):g}%"

    @property
    def uncertainty_heading(self) -> str:
        return f"{self.interval_name} prediction interval"

    @property
    def output_unit(self) -> str:
        return "in the target's units" if len(self.head.targets.names) == 1 else "in the targets' standard deviations"

    def compute_row_errors(self, distribution: NumericMixture, encoded: Array) -> Array:
        """Return the absolute error for homoscedastic noise, and otherwise |CDF(`encoded`) - 0.5|."""
        absolute_errors = np.abs(distribution.encoded_mean - encoded).max(1)
        if self.head.needs_noise or not self.has_cdf:
            return absolute_errors
        tail_distances = np.abs(distribution.compute_pit(encoded) - 0.5).max(1)
        return tail_distances + TIE_BREAK_WEIGHT * absolute_errors  # far in a tail, every distance rounds to 0.5

    def summarize_row(self, distribution: NumericMixture, values: Array, threshold: float | None) -> RowSummary:
        means = distribution.compute_mean()[0]
        index = int(np.argmax(np.abs(values - means) / distribution.compute_std()[0]))
        low, high = (format_number(float(distribution.compute_quantile(q)[0, index])) for q in self.interval_levels)
        true_value = format_number(float(values[index]))
        return RowSummary(index, true_value, format_number(float(means[index])), f"{low} to {high}")


class MultimodalReportSupport(RegressionReportSupport):
    """Report support for multimodal densities, whose mean is not representative."""

    headline_metrics = ("nll", "crps", "coverage_90")
    plots_density = True


class CompositeReportSupport(ReportSupport[Any]):
    """Report support for several heads. Each target is shown by itself, with the views of its own head."""

    task_name = "prediction"
    function_views: ClassVar[dict[int, FunctionView]] = {}
    evaluation_views = ()
    output_unit = "as a probability or in a numeric target's standard deviations"

    def __init__(self, head: Head[Any, Any]) -> None:
        super().__init__(head)
        pairs = zip(head.targets.names[:MAX_HEADLINE_TARGETS], head.target_heads, strict=False)
        self.headline_metrics = tuple(f"{name}.{part.report.headline_metrics[0]}" for name, part in pairs)

    @property
    def task_description(self) -> str:
        return f"{len(self.head.targets.names):,} targets"


class ClassificationReportSupport(ReportSupport[DiscreteDistribution]):
    task_name = "classification"
    headline_metrics: tuple[str, ...] = ("accuracy", "log_loss", "roc_auc")
    function_views: ClassVar[dict[int, FunctionView]] = {1: "probability_curves", 2: "decision_regions"}
    output_unit = "as a probability"

    @property
    def evaluation_views(self) -> tuple[EvaluationView, ...]:
        return ("classes",) if self.head.class_labels else ("multi_label",)

    @property
    def task_description(self) -> str:
        if self.head.class_labels:
            return f"{len(self.head.class_labels):,} classes"
        return f"{len(self.head.targets.names):,} labels"

    @property
    def uncertainty_heading(self) -> str:
        return "P(true class)" if self.head.is_probabilistic else ""

    @property
    def target_labels(self) -> tuple[tuple[str, ...], ...]:
        return self.head.targets.classes

    def compute_row_errors(self, distribution: DiscreteDistribution, encoded: Array) -> Array:
        return -distribution.compute_log_density(encoded)

    def summarize_row(self, distribution: DiscreteDistribution, values: Array, threshold: float | None) -> RowSummary:
        marginals = distribution.get_marginals()
        true_classes = values.astype(np.intp)
        true_probabilities = [
            marginal.compute_probabilities()[0, true_class]
            for marginal, true_class in zip(marginals, true_classes, strict=True)
        ]
        index = int(np.argmin(true_probabilities))
        labels = self.target_labels[index]
        predicted_class = marginals[index].predict_classes(threshold, self.head.positive_index)[0]
        uncertainty = _format_probability(true_probabilities[index]) if self.head.is_probabilistic else ""
        return RowSummary(index, labels[true_classes[index]], labels[predicted_class], uncertainty)

    def find_misclassified(self, distribution: DiscreteDistribution, encoded: Array, threshold: float | None) -> Array:
        marginals = distribution.get_marginals()
        predicted = np.stack(
            [marginal.predict_classes(threshold, self.head.positive_index) for marginal in marginals], 1
        )
        return (predicted != encoded).any(1)


class LabelMixtureReportSupport(ClassificationReportSupport):
    """Report support for several labels that depend on each other."""

    headline_metrics = ("nll", "accuracy", "roc_auc")
    joint_views = ("label_combinations",)


def _format_probability(probability: float) -> str:
    return f"under {MIN_SHOWN_PROBABILITY:.1%}" if probability < MIN_SHOWN_PROBABILITY else f"{probability:.1%}"
