"""The section with the learning curves."""

from functools import partial

import numpy as np

from nntrain.report.markup import Section, render_chart, render_grid
from nntrain.report.plots.curves import MAX_MEMBER_CURVES, Curve, plot_curves, plot_learning_curves
from nntrain.report.report_data import ReportData
from nntrain.report.sections.metrics import METRIC_DESCRIPTIONS

MAX_METRIC_CHARTS = 3


def build_training_section(data: ReportData) -> Section | None:
    history = data.history
    if not history.get("epoch"):
        return None
    best_epoch = data.metrics.get("best_epoch") if data.config and data.config.early_stopping else None
    plot_metric = partial(plot_learning_curves, history=history, best_epoch=best_epoch)
    caption = "The training loss is the mean over each epoch's steps, with any dropout and augmentation active."
    charts = [render_chart("Loss", caption, plot_metric)]
    for name in _find_validation_metrics(history)[:MAX_METRIC_CHARTS]:
        caption = f"{METRIC_DESCRIPTIONS.get(name, name)}."
        charts.append(render_chart(f"Validation {name}", caption, partial(plot_metric, metric=name)))
    if "log_evidence" in history and "member" not in history:
        curve = Curve(np.array(history["epoch"]), np.array(history["log_evidence"]))
        plot_evidence = partial(plot_curves, series={"train": [curve]}, y_label="log evidence")
        caption = "The marginal likelihood of the training rows under each epoch's prior."
        charts.append(render_chart("Evidence", caption, plot_evidence))
    return Section("Training", _describe_training(data), render_grid(charts))


def _find_validation_metrics(history: dict[str, list[float]]) -> list[str]:
    """Return the names of the validation metrics in `history`, other than the loss, that have a finite value."""
    return [
        column.removeprefix("validation_")
        for column, values in history.items()
        if column.startswith("validation_") and column != "validation_loss" and np.isfinite(values).any()
    ]


def _describe_training(data: ReportData) -> str:
    member_count = len(set(data.history.get("member", ())))
    noun = "networks, including those refitted on all rows" if data.config and data.config.model.refit else "members"
    if member_count > MAX_MEMBER_CURVES:
        return f"A thin line for each of {MAX_MEMBER_CURVES} of the {member_count:,} {noun}, and their mean."
    if member_count > 1:
        return f"A thin line for each of the {member_count} {noun}, and their mean."
    stop_reason = data.metrics.get("ending")
    return f"Training stopped because {stop_reason}." if stop_reason else ""
