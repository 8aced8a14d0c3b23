"""Formats the `segments` of `eval --by` as terminal tables."""

import math
from typing import Any

from nntrain.cli import terminal
from nntrain.cli.scores import MAX_LISTED_TARGETS
from nntrain.formatting import format_number, truncate_text
from nntrain.heads.base import Head
from nntrain.metrics.base import SEGMENTS, STANDARD_ERROR
from nntrain.model.model import Model
from nntrain.model.segments import select_target_metrics
from nntrain.stored_format import Metrics

MAX_LISTED_SEGMENTS = 40
MAX_NAME_WIDTH = 28
MAX_DECIMALS = 6
OVERALL_NAME = "all rows"
BINARY_METRICS = ("average_precision", "precision", "recall")
OTHER_METRICS = ("accuracy", "macro_f1", "rmse", "mae", "r2", "coverage_90")
MAX_LISTED_METRICS = 4


def print_segment_tables(model: Model, metrics: Metrics, column: str) -> None:
    """Print a table of the segments of `column` in `metrics` for each of the first targets of `model`."""
    targets = list(zip(model.targets.names, model.head.target_heads, strict=True))
    for target, head in targets[:MAX_LISTED_TARGETS]:
        segments = {name: select_target_metrics(values, target) for name, values in metrics[SEGMENTS].items()}
        heading = f"{target} by {column}" if len(targets) > 1 else column
        terminal.print_section(_format_segment_table(heading, head, segments, select_target_metrics(metrics, target)))
    legend = "± is one standard error."
    if any(segment["weak"] for segment in metrics[SEGMENTS].values()):
        legend += " A weak segment is significantly worse than all rows in the first metric."
    terminal.print_result(f"\n{legend}")


def _format_segment_table(heading: str, head: Head, segments: dict[str, Metrics], overall: Metrics) -> str:
    """Format the `segments` and the `overall` metrics of `head`. Of many, the weak and the largest are listed."""
    candidates = BINARY_METRICS if len(head.class_labels) == 2 else OTHER_METRICS
    metric_names = [name for name in dict.fromkeys([head.primary_metric, *candidates]) if name in head.metric_names]
    by_priority = sorted(segments, key=lambda name: (not segments[name]["weak"], -segments[name]["rows"]))
    listed_names = set(by_priority[:MAX_LISTED_SEGMENTS])
    listed = [(name, values) for name, values in segments.items() if name in listed_names]
    names, by_row = zip(*listed, (OVERALL_NAME, overall), strict=True)
    columns: list[list[Any]] = [
        [truncate_text(text, MAX_NAME_WIDTH) for text in (heading, *names)],
        ["rows", *(values["rows"] for values in by_row)],
        *([name, *_format_estimates(name, by_row)] for name in metric_names[:MAX_LISTED_METRICS]),
        ["", *("weak" if values.get("weak") else "" for values in by_row)],
    ]
    table = terminal.format_table(list(zip(*columns, strict=True)))
    omitted_count = len(segments) - len(listed)
    return f"{table}\n--json has {omitted_count:,} more segment(s)." if omitted_count else table


def _format_estimates(name: str, by_row: tuple[Metrics, ...]) -> list[str]:
    """Format the metric `name` and its standard error in each of `by_row`, aligned at the ± sign.

    All have as many decimals as give two significant digits of the median standard error.
    """
    values = [metrics[name] for metrics in by_row]
    errors = [metrics[STANDARD_ERROR][name] for metrics in by_row]
    positive_errors = sorted(filter(None, errors)) or [0.01]
    decimals = max(1 - math.floor(math.log10(positive_errors[len(positive_errors) // 2])), 0)

    def format_value(value: float | None) -> str:
        return format_number(value) if value is None or decimals > MAX_DECIMALS else f"{value:,.{decimals}f}"

    suffixes = ["" if error is None else f" ± {format_value(error)}" for error in errors]
    width = max(map(len, suffixes))
    return [format_value(value) + suffix.ljust(width) for value, suffix in zip(values, suffixes, strict=True)]
