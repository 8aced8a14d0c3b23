"""Formats the inferred column types that `fit` and `init` print."""

from collections import Counter
from collections.abc import Sequence

from nntrain.cli import terminal
from nntrain.preprocessing.column_summary import ColumnSummary

MAX_LISTED_COLUMNS = 24


def format_column_summaries(summaries: Sequence[ColumnSummary]) -> list[str]:
    """Format at most `MAX_LISTED_COLUMNS` of `summaries`, one per line, and count the remaining columns by type.

    Numeric columns without a `detail` are omitted first, because their type is the least likely to be wrong.
    """
    indices_by_priority = sorted(
        range(len(summaries)), key=lambda index: (summaries[index].kind == "number", not summaries[index].detail)
    )
    listed = [summaries[index] for index in sorted(indices_by_priority[:MAX_LISTED_COLUMNS])]
    omitted_counts = Counter(summaries[index].kind for index in indices_by_priority[MAX_LISTED_COLUMNS:])
    rows = [(summary.name, summary.kind, summary.detail) for summary in listed]
    lines = terminal.format_table(rows, left_aligned_count=3).splitlines()
    if omitted_counts:
        counts_text = ", ".join(f"{count:,} {kind}" for kind, count in omitted_counts.items())
        lines.append(f"and {omitted_counts.total():,} more: {counts_text}")
    return lines
