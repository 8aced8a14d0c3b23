"""Plots of learning curves, and of a sweep's scores."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nntrain.dataset import Array
from nntrain.formatting import truncate_text
from nntrain.report.plots.style import (
    BLUE,
    COLORS,
    LIGHT_GRAY,
    ORANGE,
    TEXT_COLOR,
    add_legend,
    plot_points,
    set_axis_labels,
    set_log_scale,
)

MAX_CURVE_POINTS = 400
MAX_MARKED_POINTS = 7  # a curve with at most this many points has markers
MAX_MEMBER_CURVES = 12
MAX_CHOICES = 16
MAX_VALUE_TICKS = 6
MAX_UNROTATED_CHARACTERS = 28  # of all tick labels together
# The ratio of the largest to the smallest value above which an axis is logarithmic.
CURVE_LOG_RATIO = 12
SWEEP_LOG_RATIO = 8
EPOCH_LOG_RATIO = 25  # of the last epoch to the marked one
SPLIT_COLORS = {"train": BLUE, "validation": ORANGE}


class Curve(NamedTuple):
    epochs: Array
    values: Array


class EpochMarker(NamedTuple):
    epoch: int
    label: str


def plot_curves(
    axes: Axes,
    series: Mapping[str, Sequence[Curve]],
    y_label: str,
    marker: EpochMarker | None = None,
    colors: Sequence[str] = COLORS,
) -> None:
    """Plot the mean curve of each of `series`, over translucent lines for its curves if it has several.

    An axis is logarithmic if a linear one would compress most of the variation.
    """
    all_curves = [curve for group in series.values() for curve in group]
    last_epoch = max(curve.epochs.max() for curve in all_curves)
    is_log_x = marker is not None and 0 < EPOCH_LOG_RATIO * marker.epoch < last_epoch
    handles = []
    labels = list(series)
    for group, color in zip(series.values(), colors, strict=False):
        if len(group) > 1:
            for curve in group:
                axes.plot(*_downsample_curve(curve, is_log_x), color=color, linewidth=0.7, alpha=0.3)
        mean = _average_curves(group)
        point_style = "o" if len(mean.epochs) <= MAX_MARKED_POINTS else ""
        handles += axes.plot(*_downsample_curve(mean, is_log_x), color=color, marker=point_style, zorder=3)
    if marker:
        handles.append(axes.axvline(marker.epoch, color=TEXT_COLOR, linewidth=0.9, linestyle=(0, (2, 2))))
        labels.append(marker.label)
    if _should_use_log_scale(np.concatenate([curve.values for curve in all_curves]), CURVE_LOG_RATIO):
        set_log_scale(axes.yaxis)
    if is_log_x:
        set_log_scale(axes.xaxis)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    set_axis_labels(axes, "epoch", y_label)
    add_legend(axes, handles, labels)


def plot_learning_curves(
    axes: Axes, history: Mapping[str, Any], metric: str = "loss", best_epoch: int | None = None
) -> None:
    """Plot the training and validation `metric` from the columns of history.csv, with a line for each member."""
    epochs = np.asarray(history["epoch"])
    member_numbers = np.asarray(history.get("member", np.ones(len(epochs))))
    member_masks = [member_numbers == number for number in np.unique(member_numbers)[:MAX_MEMBER_CURVES]]
    series = {}
    for split in SPLIT_COLORS:
        if f"{split}_{metric}" in history:
            values = np.asarray(history[f"{split}_{metric}"])
            series[split] = [Curve(epochs[mask], values[mask]) for mask in member_masks]
    marker = None
    if best_epoch:
        description = "median best" if len(member_masks) > 1 else "best epoch"
        marker = EpochMarker(best_epoch, f"{description} {best_epoch:,}")
    plot_curves(axes, series, metric, marker, [SPLIT_COLORS[split] for split in series])


def plot_hyperparameter_scores(
    axes: Axes, values: Sequence[Any], scores: Array, x_label: str, y_label: str, best_index: int | None = None
) -> None:
    """Plot the trials' `scores` against their hyperparameter `values`, and circle the trial at `best_index`.

    `values` are all numbers or all strings. A trial whose score is NaN is a cross above the axes.
    """
    is_numeric = all(isinstance(value, int | float) for value in values)
    choices = sorted(set(values))
    has_score = np.isfinite(scores)
    if is_numeric:
        x = np.array(values, float)
        if 1 < len(choices) < len(values) and len(choices) <= MAX_CHOICES:
            _plot_median_scores(axes, x[has_score], scores[has_score])
    else:
        if best_index is None:
            choices = choices[:MAX_CHOICES]
        else:
            choices = sorted({*choices[: MAX_CHOICES - 1], values[best_index]})
        x = np.array([choices.index(value) if value in choices else np.nan for value in values])
    plot_points(axes, x[has_score], scores[has_score])
    if not has_score.all():  # an empty, unclipped line would extend the layout to the corner of the figure
        heights = np.full((~has_score).sum(), 1.02)
        transform = axes.get_xaxis_transform()
        axes.plot(x[~has_score], heights, "x", transform=transform, clip_on=False, color=LIGHT_GRAY, markersize=4)
    if best_index is not None:
        best_point = x[best_index], scores[best_index]
        axes.scatter(*best_point, s=90, facecolors="none", edgecolors=ORANGE, linewidths=1.6, zorder=3)
    if _should_use_log_scale(scores, SWEEP_LOG_RATIO):
        set_log_scale(axes.yaxis)
    if is_numeric:
        _format_numeric_axis(axes, choices)
    else:
        _format_categorical_axis(axes, choices)
    set_axis_labels(axes, x_label, y_label)


def plot_optimization_history(
    axes: Axes, trial_numbers: Array, scores: Array, metric: str, higher_is_better: bool
) -> None:
    """Plot `scores` against `trial_numbers`, with the running best score."""
    best_scores = (np.fmax if higher_is_better else np.fmin).accumulate(scores)
    axes.step(trial_numbers, best_scores, where="post", color=ORANGE)
    plot_hyperparameter_scores(axes, trial_numbers.tolist(), scores, "trial", metric)
    axes.set_xscale("linear")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _plot_median_scores(axes: Axes, x: Array, scores: Array) -> None:
    distinct = np.unique(x)
    axes.plot(distinct, [np.median(scores[x == value]) for value in distinct], color=LIGHT_GRAY, linewidth=1)


def _format_numeric_axis(axes: Axes, choices: Sequence[float]) -> None:
    """Select the x scale for the sorted `choices`. Up to `MAX_VALUE_TICKS` well-separated values become the ticks."""
    values = np.array(choices, float)
    if _should_use_log_scale(values, SWEEP_LOG_RATIO) and np.median(values) < (values[0] + values[-1]) / 3:
        set_log_scale(axes.xaxis)
    labels = [f"{choice:g}" for choice in choices]
    if len(labels) > MAX_VALUE_TICKS or any(len(label) > 6 for label in labels):
        return
    positions = axes.xaxis.get_transform().transform(values)
    if len(choices) == 1 or np.diff(positions).min() > np.ptp(positions) / 8:
        axes.set_xticks(choices, labels)


def _format_categorical_axis(axes: Axes, choices: Sequence[str]) -> None:
    labels = [truncate_text(choice, 18) for choice in choices]
    axes.set_xticks(range(len(choices)), labels)
    if sum(map(len, labels)) > MAX_UNROTATED_CHARACTERS:
        for text in axes.get_xticklabels():
            text.set(rotation=30, ha="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, len(choices) - 0.5)


def _should_use_log_scale(values: Array, min_ratio: float) -> bool:
    finite = values[np.isfinite(values)]
    return len(finite) > 0 and 0 < min_ratio * finite.min() < finite.max()


def _average_curves(curves: Sequence[Curve]) -> Curve:
    """Return the mean over the epochs that all `curves` share. A curve without finite values is excluded."""
    curves = [curve for curve in curves if np.isfinite(curve.values).any()] or curves
    length = min(len(curve.epochs) for curve in curves)
    return Curve(curves[0].epochs[:length], np.mean([curve.values[:length] for curve in curves], 0))


def _downsample_curve(curve: Curve, is_log_x: bool) -> Curve:
    """Reduce a long `curve` to its means over at most `MAX_CURVE_POINTS` bins of equal width on the x axis."""
    length = len(curve.epochs)
    if length <= MAX_CURVE_POINTS:
        return curve
    make_grid = np.geomspace if is_log_x else np.linspace
    starts = np.unique(make_grid(1, length, MAX_CURVE_POINTS).astype(int)) - 1
    counts = np.diff(starts, append=length)
    return Curve(np.add.reduceat(curve.epochs, starts) / counts, np.add.reduceat(curve.values, starts) / counts)
