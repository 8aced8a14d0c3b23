"""The section on classification: confusion counts, ROC and precision-recall curves, and the reliability diagram.

The confusion counts are stored with the run's metrics, so they cover all rows and do not require the data.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from markupsafe import Markup

from nntrain.dataset import Array
from nntrain.distributions.discrete import DiscreteDistribution
from nntrain.heads.thresholds import DEFAULT_THRESHOLD, ThresholdCurve
from nntrain.metrics.confusion import summarize_confusion
from nntrain.model.model import Model
from nntrain.report.markup import Section, render_chart, render_grid
from nntrain.report.plots.evaluation import plot_precision_recall_curves, plot_reliability_diagram, plot_roc_curves
from nntrain.report.plots.style import HALF_WIDTH_SIZE, THIRD_WIDTH_SIZE
from nntrain.report.report_data import ReportData, SplitSample
from nntrain.report.sections.confusion import (
    render_confusion_matrix,
    render_label_counts,
    render_lowest_recalls,
    render_top_confusions,
)
from nntrain.report.sections.thresholds import render_threshold_figures

SECTION_TITLE = "Classification"
# The maximum number of classes whose confusion matrix fits in each width.
MAX_THIRD_WIDTH_CLASSES = 4
MAX_HALF_WIDTH_CLASSES = 10
MAX_FULL_WIDTH_CLASSES = 30
MAX_CURVES = 6


class BinaryProblems(NamedTuple):
    """The one-vs-rest problems of a sample."""

    probabilities: Array  # (rows, problems)
    outcomes: Array  # (rows, problems) booleans
    weights: Array  # (rows,)


def build_classes_section(data: ReportData, model: Model) -> Section | None:
    """Build the classification section of a `model` with one target of mutually exclusive classes."""
    split = _choose_split(data)
    if split is None:
        return None
    confusion = data.metrics[split]["confusion"]
    summary = summarize_confusion(confusion)
    labels = model.head.class_labels
    is_compact = len(labels) <= MAX_THIRD_WIDTH_CLASSES
    charts = []
    if data.evaluation_sample:
        charts = _render_class_charts(data.evaluation_sample, THIRD_WIDTH_SIZE if is_compact else HALF_WIDTH_SIZE)
    subtitle = _describe_rows(data, split)
    if is_compact:
        content: list[Markup | None] = [
            render_grid([render_confusion_matrix(np.array(confusion), labels), *charts], "three-columns")
        ]
        if len(labels) == 2 and (sample := data.threshold_sample or data.evaluation_sample):
            content.append(render_threshold_figures(sample))
        return Section(SECTION_TITLE, subtitle, content)
    if len(labels) <= MAX_HALF_WIDTH_CLASSES:
        tables = render_grid(
            [render_confusion_matrix(np.array(confusion), labels), render_top_confusions(summary, labels)]
        )
    elif len(labels) <= MAX_FULL_WIDTH_CLASSES:
        tables = render_confusion_matrix(np.array(confusion), labels)
    else:
        tables = render_grid([render_top_confusions(summary, labels), render_lowest_recalls(summary, labels)])
    return Section(SECTION_TITLE, subtitle, [tables, render_grid(charts)])


def build_multi_label_section(data: ReportData, model: Model) -> Section | None:
    """Build the classification section of a `model` with several binary targets."""
    split = _choose_split(data)
    if split is None:
        return None
    names = model.targets.names
    table = render_label_counts(np.array(data.metrics[split]["confusion"]), names, model.head.report.target_labels)
    charts = []
    if data.evaluation_sample:
        problems = _get_binary_problems(data.evaluation_sample)
        charts.append(_render_roc_chart(problems, names, THIRD_WIDTH_SIZE))
        charts.append(_render_precision_recall_chart(problems, names, model.threshold))
        if model.head.is_probabilistic:
            axis_labels = "probability of a label", "observed frequency"
            charts.append(_render_reliability_chart(problems, *axis_labels, THIRD_WIDTH_SIZE))
    return Section(SECTION_TITLE, _describe_rows(data, split), [table, render_grid(charts, "three-columns")])


def _choose_split(data: ReportData) -> str | None:
    """Return the split whose confusion counts are shown, or None if the run has no metrics."""
    return next((split for split in ("validation", "test", "train") if data.metrics.get(split)), None)


def _describe_rows(data: ReportData, split: str) -> str:
    sample = data.evaluation_sample
    scored_rows = data.describe_scored_rows(split)
    if sample is None:
        return f"{scored_rows}."
    if sample.split == split and len(sample.dataset) == data.metrics[split]["rows"]:
        return f"{sample.describe_predictions()}.{sample.optimistic_bias_note}"
    return f"{scored_rows}; the curves use {sample.describe_predictions()}.{sample.optimistic_bias_note}"


def _get_binary_problems(sample: SplitSample) -> BinaryProblems:
    distribution = cast(DiscreteDistribution, sample.distribution)
    positive_index = sample.model.head.positive_index
    return BinaryProblems(*distribution.get_binary_problems(sample.encoded_targets, positive_index), sample.weights)


def _render_class_charts(sample: SplitSample, size: tuple[float, float]) -> list[Markup | None]:
    head = sample.model.head
    problems = _get_binary_problems(sample)
    is_binary = len(head.class_labels) == 2
    labels = [head.class_labels[head.positive_index]] if is_binary else head.class_labels
    roc_chart = _render_roc_chart(problems, labels, size)
    if not head.is_probabilistic:
        return [roc_chart]
    if is_binary:
        return [
            roc_chart,
            _render_reliability_chart(problems, f"probability of {labels[0]}", "observed frequency", size),
        ]
    top_classes = problems.probabilities.argmax(1, keepdims=True)
    top_class_problem = BinaryProblems(
        np.take_along_axis(problems.probabilities, top_classes, 1),
        np.take_along_axis(problems.outcomes, top_classes, 1),
        problems.weights,
    )
    return [roc_chart, _render_reliability_chart(top_class_problem, "confidence", "accuracy", size)]


def _choose_shown_problems(problems: BinaryProblems) -> tuple[Array, str]:
    """Return the indices of the `MAX_CURVES` least confident `problems` with both outcomes, and a phrase for them."""
    probabilities, outcomes, weights = problems
    positive_weights = weights @ outcomes
    defined = np.flatnonzero((positive_weights > 0) & (weights @ ~outcomes > 0))
    mean_errors = (weights @ (outcomes * (1 - probabilities)))[defined] / positive_weights[defined]
    shown = np.sort(defined[np.argsort(-mean_errors, kind="stable")[:MAX_CURVES]])
    return shown, "each class" if len(shown) == len(defined) else f"the {len(shown)} least confident classes"


def _render_precision_recall_chart(
    problems: BinaryProblems, labels: Sequence[str], threshold: float | None
) -> Markup | None:
    probabilities, outcomes, weights = problems
    shown, _ = _choose_shown_problems(problems)
    if not len(shown):
        return None
    curves = {
        labels[index]: ThresholdCurve.from_probabilities(probabilities[:, index], outcomes[:, index], weights)
        for index in shown
    }
    plot = partial(plot_precision_recall_curves, curves=curves, threshold=threshold or DEFAULT_THRESHOLD)
    return render_chart("Precision-recall curves", "The dots mark the model's threshold.", plot, THIRD_WIDTH_SIZE)


def _render_roc_chart(problems: BinaryProblems, labels: Sequence[str], size: tuple[float, float]) -> Markup | None:
    probabilities, outcomes, weights = problems
    shown, selection = _choose_shown_problems(problems)
    if not len(shown):
        return None
    caption = f"One-vs-rest for {selection}, over all thresholds. The top left corner is perfect."
    curves = {labels[index]: (probabilities[:, index], outcomes[:, index]) for index in shown}
    return render_chart("ROC curves", caption, partial(plot_roc_curves, problems=curves, weights=weights), size)


def _render_reliability_chart(
    problems: BinaryProblems, x_label: str, y_label: str, size: tuple[float, float]
) -> Markup:
    """Render one diagram that pools all `problems`."""
    plot = partial(
        plot_reliability_diagram,
        probabilities=np.nan_to_num(problems.probabilities.ravel()),
        outcomes=problems.outcomes.ravel(),
        weights=np.repeat(problems.weights, problems.probabilities.shape[1]),
        x_label=x_label,
        y_label=y_label,
    )
    caption = "Calibrated probabilities lie on the diagonal. The bars are 90% confidence intervals."
    return render_chart("Reliability diagram", caption, plot, size)
