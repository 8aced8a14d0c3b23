"""The contents of a cross-validation's page. `results` is the contents of its metrics.json."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from nntrain.heads.report import MAX_HEADLINE_TARGETS
from nntrain.metrics.base import flatten_metrics
from nntrain.metrics.class_balance import choose_leading_metrics
from nntrain.report.markup import Section, render_table
from nntrain.report.sections.metrics import (
    MetricTile,
    format_metric,
    render_metric_name,
    render_tiles,
    sort_metric_names,
)

MAX_LISTED_FOLDS = 10
# A cross-validation stores no model, so there is no head to name its headline metrics.
HEADLINE_METRICS = ("accuracy", "log_loss", "roc_auc", "rmse", "r2", "coverage_90")


def render_mean_tiles(results: Mapping[str, Any]) -> Markup:
    mean, standard_error = (flatten_metrics(results[key]) for key in ("mean", "standard_error"))
    names = [name for name in choose_leading_metrics(results["mean"]) or HEADLINE_METRICS if name in mean]
    target_names = [name for name in mean if name.endswith((".accuracy", ".rmse"))]
    tiles = [
        MetricTile(name, format_metric(name, mean[name]), f"standard error {format_metric(name, standard_error[name])}")
        for name in names or target_names[:MAX_HEADLINE_TARGETS]
    ]
    return render_tiles(tiles)


def build_folds_section(results: Mapping[str, Any]) -> Section:
    folds = results["folds"][:MAX_LISTED_FOLDS]
    columns = [flatten_metrics(metrics) for metrics in (results["mean"], results["standard_error"], *folds)]
    rows: list[list[Any]] = [["rows", "", "", *(fold["rows"] for fold in folds)]]
    for name in sort_metric_names([name for name in columns[0] if name != "rows"]):
        rows.append([render_metric_name(name), *(format_metric(name, metrics.get(name)) for metrics in columns)])
    header = ["", "mean", "standard error", *(f"fold {index + 1}" for index in range(len(folds)))]
    subtitle = "Each fold is scored by a model that was not trained on it."
    return Section("Folds", subtitle, render_table(header, rows, css_class="shaded-after-3"))
