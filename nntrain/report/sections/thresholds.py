"""The precision-recall curve and the table of decision thresholds of a binary target."""

from functools import partial
from typing import Any, cast

import numpy as np
from markupsafe import Markup

from nntrain.distributions.discrete import DiscreteDistribution
from nntrain.formatting import truncate_text
from nntrain.heads.thresholds import DEFAULT_THRESHOLD, ThresholdCurve
from nntrain.report.markup import render_chart, render_figure, render_grid, render_table, render_tag
from nntrain.report.plots.evaluation import plot_precision_recall_curves
from nntrain.report.report_data import SplitSample

ROUND_THRESHOLDS = (0.1, 0.2, 0.3, DEFAULT_THRESHOLD, 0.7, 0.9)
RECALL_LEVELS = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95)  # for a rare class, their thresholds are far below the round ones
MIN_LOG_ODDS_GAP = 0.2  # between two rows of the table
TABLE_HEADER = ("threshold", "precision", "recall", "F1", "predicted positive")


def render_threshold_figures(sample: SplitSample) -> Markup | None:
    """Render the curve and the table for the predictions of `sample`, or return None if it lacks a class."""
    model = sample.model
    head = model.head
    distribution = cast(DiscreteDistribution, sample.distribution)
    probabilities, outcomes = distribution.get_binary_problems(sample.encoded_targets, head.positive_index)
    curve = ThresholdCurve.from_probabilities(np.nan_to_num(probabilities[:, 0]), outcomes[:, 0], sample.weights)
    if not curve.has_both_classes:
        return None
    label = truncate_text(head.class_labels[head.positive_index], 24)
    current = DEFAULT_THRESHOLD if model.threshold is None else model.threshold
    caption = (
        f"The positive class is “{label}”, with a frequency of {curve.positive_rate:.1%}, which is the dashed line. "
        "The dot marks the model's threshold."
    )
    plot = partial(plot_precision_recall_curves, curves={label: curve}, threshold=current)
    chart = render_chart("Precision-recall curve", caption, plot)
    return render_grid([chart, _render_threshold_table(curve, current, sample) if head.is_probabilistic else None])


def _render_threshold_table(curve: ThresholdCurve, current: float, sample: SplitSample) -> Markup:
    rows = []
    for threshold in _choose_listed_thresholds(curve, current):
        index = curve.find_index(threshold)
        precision = curve.precisions[index]
        recall = curve.recalls[index]
        f1 = 2 * precision * recall / (precision + recall) if recall else 0.0
        fractions = (precision, recall, f1, curve.predicted_fractions[index])
        texts = [f"{threshold:.4g}", *("-" if np.isnan(value) else f"{value:.1%}" for value in fractions)]
        cells: list[Any] = [[render_tag("b", text)] for text in texts] if threshold == current else texts
        rows.append(cells)
    rows_text = sample.describe_rows(len(sample.dataset)) + (", out of fold" if sample.out_of_fold else "")
    caption = f"--threshold applies any of these without retraining. The model's is bold. Measured on {rows_text}."
    return render_figure("Decision thresholds", caption, render_table(TABLE_HEADER, rows, 0, css_class="compact"))


def _choose_listed_thresholds(curve: ThresholdCurve, current: float) -> list[float]:
    """Return `current`, and the thresholds of `ROUND_THRESHOLDS` and `RECALL_LEVELS` that differ enough, ascending."""
    by_recall = (curve.thresholds[np.flatnonzero(curve.recalls >= level)[-1]] for level in RECALL_LEVELS)
    listed = [current]
    for candidate in (*ROUND_THRESHOLDS, *(float(f"{threshold:.2g}") for threshold in by_recall)):
        if 0 < candidate < 1 and curve.recalls[curve.find_index(candidate)] > 0:
            with np.errstate(divide="ignore"):
                log_odds = np.log([candidate, *listed]) - np.log1p(np.negative([candidate, *listed]))
            if np.abs(log_odds[1:] - log_odds[0]).min() >= MIN_LOG_ODDS_GAP:
                listed.append(candidate)
    return sorted(listed)
