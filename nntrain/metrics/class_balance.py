"""Detects, from the `confusion` metric, the cases in which accuracy is misleading."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nntrain.metrics.base import POSITIVE_CLASS_METRICS
from nntrain.metrics.confusion import ConfusionSummary, summarize_confusion

MAX_BALANCED_MAJORITY = 0.85  # the fraction of rows in the most frequent class
IMBALANCE_METRICS = ("macro_f1", "roc_auc", "log_loss")


def choose_leading_metrics(metrics: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the metrics that replace accuracy if one class dominates the true or predicted classes of `metrics`."""
    for summary in _summarize_targets(metrics):
        if max(summary["true"]) > MAX_BALANCED_MAJORITY * sum(summary["true"]) or _find_only_class(summary) is not None:
            return POSITIVE_CLASS_METRICS if "average_precision" in metrics else IMBALANCE_METRICS
    return ()


def get_single_class_warning(
    metrics: Mapping[str, Any],
    rows_text: str,
    names: Sequence[str] = (),
    labels: Sequence[Sequence[str]] = (),
    positive_index: int | None = None,
) -> str | None:
    """Return a warning if `metrics` show that all rows of a target got the same class, and otherwise None.

    `rows_text` describes the rows. `names` and `labels`, if known, have an entry for each target.
    `positive_index` defaults to the rarer of two classes.
    """
    summaries = _summarize_targets(metrics)
    for target, summary in enumerate(summaries):
        only_class = _find_only_class(summary)
        if only_class is None:
            continue
        prediction = f" ({names[target]} = {labels[target][only_class]!r})" if labels else ""
        if len(summary["true"]) == 2:
            if positive_index is None:
                positive_index = int(np.argmin(summary["true"]))
            threshold = _format_probability(summary["true"][positive_index] / sum(summary["true"]))
            hint = f"pass --threshold {threshold}, the frequency of the positive class, to predict, eval or export"
            if positive_index == 1:  # a number in the config refers to the second class by default
                hint += f", or train with model.threshold={threshold}"
        else:
            hint = "train with training.class_weights=balanced"
        return (
            f"this model predicts one class only{prediction} for {rows_text}, so its accuracy is merely the frequency "
            f"of that class. To predict the other classes too, {hint}"
        )
    return None


def _summarize_targets(metrics: Mapping[str, Any]) -> list[ConfusionSummary]:
    confusion = metrics.get("confusion")
    if not confusion:
        return []
    is_multi_label = np.ndim(confusion) == 3
    return [summarize_confusion(matrix) for matrix in (confusion if is_multi_label else [confusion])]


def _find_only_class(summary: ConfusionSummary) -> int | None:
    """Return the index of the only predicted class if there are several true classes, and otherwise None."""
    predicted = np.flatnonzero(summary["predicted"])
    return int(predicted[0]) if len(predicted) == 1 and np.count_nonzero(summary["true"]) > 1 else None


def _format_probability(probability: float) -> str:
    """Format `probability` with enough digits that it rounds to neither 0 nor 1."""
    decimals = 1 - int(np.floor(np.log10(min(probability, 1 - probability))))
    return f"{probability:.{decimals}f}"
