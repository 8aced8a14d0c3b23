"""The headline metrics, and the table of all metrics by split."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from markupsafe import Markup

from nntrain.formatting import format_number, truncate_text
from nntrain.inspection.bias_variance import get_baseline_metrics
from nntrain.metrics.base import POSITIVE_CLASS_METRICS, flatten_metrics, split_metric_name
from nntrain.metrics.class_balance import choose_leading_metrics
from nntrain.model.model import Model
from nntrain.report.markup import Section, render_table, render_tag, render_user_text
from nntrain.report.report_data import ReportData
from nntrain.runs.load import ESTIMATED_METRICS_NOTE
from nntrain.runs.results import SPLIT_NAMES

METRIC_DESCRIPTIONS = {
    "accuracy": "Fraction of rows classified correctly",
    "label_accuracy": "Fraction of labels predicted correctly",
    "log_loss": "Cross-entropy; 0 is perfect",
    "macro_f1": "F1 score, with all classes weighted equally",
    "roc_auc": "Area under the ROC curve; 0.5 is chance",
    "average_precision": "Area under the precision-recall curve",
    "precision": "Fraction of the predicted positives that are positive",
    "recall": "Fraction of the positives that are predicted",
    "calibration_error": "Difference between confidence and accuracy",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
    "r2": "Fraction of the variance explained",
    "deviance": "Mean deviance of the predicted mean; 0 is perfect",
    "pinball_loss": "Mean pinball loss of the quantiles; 0 is perfect",
    "nll": "Negative log-likelihood; lower is better",
    "crps": "Continuous ranked probability score; 0 is perfect",
    "coverage_90": "Fraction of rows in their 90% prediction interval",
    "loss": "Training objective, without regularization",
}
PERCENTAGE_METRICS = ("accuracy", "label_accuracy", "coverage_90")
MAX_SHOWN_TARGETS = 8


class MetricTile(NamedTuple):
    name: str
    value: str
    note: str


def render_headline_tiles(data: ReportData) -> Markup | None:
    """Render the headline metrics of `data` on the test split, or else on the validation or the training split."""
    split = next((split for split in reversed(SPLIT_NAMES) if data.metrics.get(split)), None)
    if data.model is None or split is None:
        return None
    metrics = flatten_metrics(data.metrics[split])
    headline_metrics = choose_leading_metrics(data.metrics[split]) or data.model.head.report.headline_metrics
    names = [name for name in headline_metrics if metrics.get(name) is not None]
    tiles = []
    for name in names:
        target, _ = split_metric_name(name)
        rows = data.describe_scored_rows(split, metrics[f"{target}.rows"] if target else None)
        note = f"on {rows}"
        if name in POSITIVE_CLASS_METRICS and (labels := data.model.head.class_labels):
            note = f"of “{truncate_text(labels[data.model.head.positive_index], 16)}”, {note}"
        tiles.append(MetricTile(name, format_metric(name, metrics[name]), note))
    return render_tiles(tiles)


def build_metrics_section(data: ReportData, model: Model) -> Section | None:
    columns = {split: data.metrics[split] for split in SPLIT_NAMES if data.metrics.get(split)}
    if not columns:
        return None
    row_counts = [metrics["rows"] for metrics in columns.values()]
    notes = []
    if data.has_out_of_fold_metrics:
        notes.append("Validation is out of fold.")
    elif model.validation_metrics and not model.spec.refit:
        notes.append("Validation is cross-fitted. The plots show the final model, which was tuned on those rows.")
    if model.has_estimated_metrics:
        notes.append(f"Note that {ESTIMATED_METRICS_NOTE}.")
    if "baseline" in data.metrics:
        scored_split = "validation" if "validation_baseline" in data.metrics else "train"
        columns["baseline"] = get_baseline_metrics(data.metrics)
        row_counts.append(data.metrics[scored_split]["rows"])
        notes.append(
            f"The baseline always predicts {model.head.baseline_description}, "
            f"and is scored on the same rows as the {scored_split} column."
        )
    rows: list[list[Any]] = [["rows", *row_counts]]
    flat_columns = [flatten_metrics(metrics) for metrics in columns.values()]
    for name in sort_metric_names([name for name in flat_columns[0] if name != "rows"]):
        cells = [format_metric(name, metrics[name]) if name in metrics else "" for metrics in flat_columns]
        rows.append([render_metric_name(name), *cells])
    return Section("Metrics", " ".join(notes), render_table(["", *columns], rows))


def sort_metric_names(names: Collection[str]) -> list[str]:
    """Sort `names` by target, and then in the order of `METRIC_DESCRIPTIONS`. Keep `MAX_SHOWN_TARGETS` targets."""
    order = ["rows", *METRIC_DESCRIPTIONS]
    keys = {name: split_metric_name(name) for name in names}
    targets = list(dict.fromkeys(["", *(target for target, _ in keys.values())]))[: 1 + MAX_SHOWN_TARGETS]
    ranks = {
        name: (targets.index(target), order.index(metric) if metric in order else len(order))
        for name, (target, metric) in keys.items()
        if target in targets
    }
    return sorted(ranks, key=ranks.__getitem__)


def format_metric(name: str, value: float | None) -> str:
    is_percentage = split_metric_name(name)[1] in PERCENTAGE_METRICS and value is not None
    return f"{value:.1%}" if is_percentage else format_number(value)


def render_metric_name(name: str) -> list[Markup]:
    target, metric = split_metric_name(name)
    description = render_tag("small", METRIC_DESCRIPTIONS.get(metric), class_="metric-description")
    return [render_tag("span", [render_user_text(target, 24), "."] if target else None, metric), description]


def render_tiles(tiles: Iterable[MetricTile]) -> Markup:
    elements = (
        render_tag("div", render_tag("span", tile.name), render_tag("b", tile.value), render_tag("small", tile.note))
        for tile in tiles
    )
    return render_tag("div", elements, class_="tiles")
