"""Plots of predictions against true values: ROC and precision-recall curves, reliability diagrams and residuals."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nntrain.dataset import Array
from nntrain.formatting import truncate_text
from nntrain.heads.thresholds import ThresholdCurve
from nntrain.metrics.curves import compute_roc_curve
from nntrain.report.plots.style import (
    BLUE,
    LIGHT_GRAY,
    ORANGE,
    add_legend,
    format_unit_square,
    plot_points,
    plot_reference_line,
    set_axis_labels,
    set_log_scale,
)

MAX_CURVE_POINTS = 300
RELIABILITY_BIN_COUNT = 10
Z_SCORE_90 = 1.645  # of a two-sided 90% interval


def plot_roc_curves(axes: Axes, problems: Mapping[str, tuple[Array, Array]], weights: Array) -> None:
    """Plot a curve for each of `problems`, which maps a class label to (rows,) probabilities and boolean outcomes."""
    handles = []
    for probabilities, is_positive in problems.values():
        false_positive_rates, true_positive_rates = compute_roc_curve(probabilities, is_positive, weights)
        path_lengths = false_positive_rates + true_positive_rates
        indices = np.searchsorted(path_lengths, np.linspace(0, 2, MAX_CURVE_POINTS))
        indices = np.unique(indices.clip(max=len(path_lengths) - 1))
        handles += axes.plot(false_positive_rates[indices], true_positive_rates[indices])
    format_unit_square(axes, "false positive rate", "true positive rate")
    add_legend(axes, handles, list(problems), loc="lower right", frameon=True, edgecolor="none", framealpha=0.85)


def plot_precision_recall_curves(axes: Axes, curves: Mapping[str, ThresholdCurve], threshold: float) -> None:
    """Plot each of `curves`, by class label, with a dot at `threshold`. A single curve gets its chance level too."""
    handles = []
    for curve in curves.values():
        precisions = curve.precisions
        recalls = curve.recalls
        steps = np.flatnonzero(np.diff(recalls))[::-1]  # the highest threshold of each recall
        steps = steps[np.unique(np.linspace(0, len(steps) - 1, MAX_CURVE_POINTS).round().astype(int))]
        [line] = axes.step(np.append(0, recalls[steps]), precisions[np.append(steps[0], steps)], where="pre")
        handles.append(line)
        index = curve.find_index(threshold)
        color = ORANGE if len(curves) == 1 else line.get_color()
        axes.scatter(recalls[index], precisions[index], s=46, color=color, edgecolor="white", zorder=3, clip_on=False)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    set_axis_labels(axes, "recall", "precision")
    if len(curves) == 1:
        plot_reference_line(axes, (0, 1), (curve.positive_rate, curve.positive_rate))
    else:
        add_legend(axes, handles, list(curves), loc="lower left", frameon=True, edgecolor="none", framealpha=0.85)


def plot_reliability_diagram(
    axes: Axes, probabilities: Array, outcomes: Array, weights: Array, x_label: str, y_label: str
) -> None:
    """Plot the frequency of the boolean `outcomes` in bins of `probabilities`, with a 90% Wilson interval for each."""
    bins = np.minimum(probabilities * RELIABILITY_BIN_COUNT, RELIABILITY_BIN_COUNT - 1).astype(int)
    bin_weights = np.bincount(bins, weights, RELIABILITY_BIN_COUNT)
    is_occupied = bin_weights > 0

    def average_by_bin(values: Array) -> Array:
        return np.bincount(bins, weights * values, RELIABILITY_BIN_COUNT)[is_occupied] / bin_weights[is_occupied]

    mean_probabilities = average_by_bin(probabilities)
    frequencies = average_by_bin(outcomes)
    effective_counts = bin_weights[is_occupied] / average_by_bin(weights)  # sum(w)^2 / sum(w^2)
    shrinkage = Z_SCORE_90**2 / effective_counts
    centers = (frequencies + shrinkage / 2) / (1 + shrinkage)
    half_widths = np.sqrt(shrinkage * frequencies * (1 - frequencies) + shrinkage**2 / 4) / (1 + shrinkage)
    axes.vlines(mean_probabilities, centers - half_widths, centers + half_widths, color=BLUE, alpha=0.3, linewidth=2.5)
    sizes = 14 + 60 * np.sqrt(effective_counts / effective_counts.sum())
    axes.scatter(mean_probabilities, frequencies, s=sizes, color=BLUE, linewidth=0, zorder=3, clip_on=False)
    format_unit_square(axes, x_label, y_label)


def plot_true_vs_predicted(
    axes: Axes, predictions: Array, true_values: Array, target_name: str, is_log_scale: bool = False
) -> None:
    plot_points(axes, predictions, true_values)
    set_axis_labels(axes, f"predicted {truncate_text(target_name, 20)}", f"true {truncate_text(target_name, 24)}")
    limits = [min(predictions.min(), true_values.min()), max(predictions.max(), true_values.max())]
    plot_reference_line(axes, limits, limits)
    if is_log_scale:
        set_log_scale(axes.xaxis)
        set_log_scale(axes.yaxis)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))


def plot_residuals(axes: Axes, predictions: Array, true_values: Array, target_name: str) -> None:
    plot_points(axes, predictions, true_values - predictions)
    plot_reference_line(axes, (predictions.min(), predictions.max()), (0, 0))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    set_axis_labels(axes, f"predicted {truncate_text(target_name, 20)}", "true \N{MINUS SIGN} predicted")


def plot_coverage(axes: Axes, pit_values: Array, weights: Array) -> None:
    """Plot the observed against the nominal coverage of central prediction intervals.

    `pit_values` are the (rows,) probability integral transforms of the true values. At each level, the band contains
    the observed coverage of a calibrated model with a probability of 90%.
    """
    levels = np.linspace(0, 1, 51)
    coverages = (2 * np.abs(pit_values - 0.5) <= levels[:, None]) @ weights / weights.sum()
    half_widths = Z_SCORE_90 * np.sqrt(levels * (1 - levels) * (weights**2).sum()) / weights.sum()
    axes.fill_between(levels, levels - half_widths, levels + half_widths, color=LIGHT_GRAY, alpha=0.25, linewidth=0)
    axes.plot(levels, coverages)
    format_unit_square(axes, "nominal coverage", "observed coverage")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
