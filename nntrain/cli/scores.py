"""Formats metrics and config values for terminal tables."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nntrain.cli import terminal
from nntrain.formatting import truncate_text

if TYPE_CHECKING:
    from nntrain.model.model import Model

MAX_CONFUSION_MATRIX_CLASSES = 12
MAX_LISTED_CONFUSIONS = 5
MAX_LISTED_TARGETS = 8
MAX_SETTING_WIDTH = 60


def format_metrics_table(metrics_by_title: Mapping[str, Mapping[str, Any] | None]) -> str:
    """Return a table with a column for each non-empty entry of `metrics_by_title`, and a row per scalar metric.

    If the classes of any column are imbalanced, the metrics that suit them precede accuracy. The metrics of each
    of the first `MAX_LISTED_TARGETS` of several targets follow, under names such as "mass.rmse".
    """
    from nntrain.metrics.base import TARGETS, flatten_metrics, split_metric_name
    from nntrain.metrics.class_balance import choose_leading_metrics

    columns = {title: metrics for title, metrics in metrics_by_title.items() if metrics}
    flat_columns = [flatten_metrics(metrics) for metrics in columns.values()]
    leading = [name for metrics in columns.values() for name in choose_leading_metrics(metrics)]
    metric_names = [name for name in dict.fromkeys(["rows", *leading, *flat_columns[0]]) if name in flat_columns[0]]
    targets = ["", *(next(iter(columns.values())).get(TARGETS) or ())]
    rows: list[list[Any]] = [["", *columns]]
    for target in targets[: 1 + MAX_LISTED_TARGETS]:
        if target:
            rows.append([""] * len(rows[0]))
        names = (name for name in metric_names if split_metric_name(name)[0] == target)
        rows += [[name, *(metrics.get(name) for metrics in flat_columns)] for name in names]
    table = terminal.format_table(rows)
    omitted_count = len(targets) - 1 - MAX_LISTED_TARGETS
    return f"{table}\n\n--json has the metrics of {omitted_count:,} more target(s)." if omitted_count > 0 else table


def format_decision_rule(model: Model) -> str | None:
    """Return a sentence with the positive classes and the threshold of `model`, or None without a binary target."""
    positive_classes = model.head.positive_classes
    if not positive_classes:
        return None
    if len(model.targets.names) == 1:
        text = f"The positive class is {model.head.class_labels[model.head.positive_index]!r}"
    else:
        pairs = [f"{name} = {label!r}" for name, label in positive_classes.items()]
        omitted = ", ..." if len(pairs) > MAX_LISTED_TARGETS else ""
        text = f"The positive classes are {', '.join(pairs[:MAX_LISTED_TARGETS])}{omitted}"
    if model.threshold is None:
        return f"{text}."
    return f"{text}, and the decision threshold is a probability of {model.threshold:.4g}."


def apply_threshold_option(model: Model, threshold: float | None) -> Model:
    """Return `model` with the `threshold` of `--threshold`, and log the class to which it refers."""
    model = model.with_threshold(threshold)
    if threshold is not None:
        terminal.logger.info(format_decision_rule(model))
    return model


def format_setting(value: Any) -> str:
    """Format the config `value` as inline YAML of at most `MAX_SETTING_WIDTH` columns, or None as a dash."""
    from nntrain.config.yaml_io import dump_inline

    return "-" if value is None else truncate_text(dump_inline(value), MAX_SETTING_WIDTH)


def format_confusion_matrix(confusion: Any, labels: Sequence[str], prefix: str = "") -> str:
    """Format `confusion` as a matrix, or only its largest off-diagonal entries if there are many `labels`.

    `prefix` precedes the first heading.
    """
    if len(labels) <= MAX_CONFUSION_MATRIX_CLASSES:
        rows = [[label, *counts] for label, counts in zip(labels, confusion, strict=True)]
        return terminal.format_table([[f"{prefix}true \\ predicted", *labels], *rows])
    from nntrain.metrics.confusion import summarize_confusion

    top_confusions = summarize_confusion(confusion)["top_confusions"][:MAX_LISTED_CONFUSIONS]
    if not top_confusions:
        return f"{prefix}No misclassified rows."
    rows = [[labels[true], labels[predicted], count] for true, predicted, count in top_confusions]
    return terminal.format_table([[f"{prefix}true", "predicted", "rows"], *rows], left_aligned_count=2)
