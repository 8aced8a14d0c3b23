"""Tables of confusion counts. `counts` has the shape (true classes, predicted classes), both in `labels` order."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from nntrain.dataset import Array
from nntrain.formatting import format_number, get_display_width
from nntrain.metrics.confusion import ConfusionSummary
from nntrain.report.markup import (
    render_bar,
    render_figure,
    render_scrollable_table,
    render_table,
    render_tag,
    render_user_text,
)

MAX_LISTED_CLASSES = 12
MAX_LISTED_TARGETS = 24
MAX_LABEL_WIDTH = 18
MAX_HORIZONTAL_HEADER_WIDTH = 30  # with wider labels in total, the column headings are vertical
MIN_CLASSES_FOR_DENSE_LAYOUT = 15
DIAGONAL_RGB = (37, 99, 168)
OFF_DIAGONAL_RGB = (221, 107, 32)


def render_confusion_matrix(counts: Array, labels: Sequence[str]) -> Markup:
    header_cells = [render_tag("th", render_user_text(label, MAX_LABEL_WIDTH)) for label in labels]
    header = render_tag("tr", render_tag("td"), header_cells, render_tag("th", "recall", class_="recall"))
    rows = []
    for true_class, row_counts in enumerate(counts):
        support = row_counts.sum()
        fractions = row_counts / (support or 1)
        cells = [
            _render_matrix_cell(count, fractions[predicted_class], is_diagonal=predicted_class == true_class)
            for predicted_class, count in enumerate(row_counts.tolist())
        ]
        recall = f"{fractions[true_class]:.0%}" if support else "-"
        rows.append(render_tag("tr", header_cells[true_class], cells, render_tag("td", recall, class_="recall")))
    widths = [min(get_display_width(label), MAX_LABEL_WIDTH) for label in labels]
    css_classes = ["matrix"]
    if sum(widths) + max(widths) > MAX_HORIZONTAL_HEADER_WIDTH and max(widths) > 3:
        css_classes.append("vertical-labels")
    if len(labels) >= MIN_CLASSES_FOR_DENSE_LAYOUT:
        css_classes.append("dense")
    table = render_scrollable_table(header, rows, " ".join(css_classes))
    return render_figure("Confusion matrix", "Rows are true classes, and columns are predicted classes.", table)


def _render_matrix_cell(count: float, fraction: float, is_diagonal: bool) -> Markup:
    """Render `count` with an opacity proportional to `fraction`, or to its square root unless `is_diagonal`."""
    if not count:
        return render_tag("td", "\N{MIDDLE DOT}", class_="zero")
    opacity = 0.9 * float(fraction if is_diagonal else fraction**0.5)
    red, green, blue = DIAGONAL_RGB if is_diagonal else OFF_DIAGONAL_RGB
    style = f"background:rgba({red}, {green}, {blue}, {round(opacity, 2)})"
    return render_tag("td", format_number(count), style=style, class_="dark" if is_diagonal and opacity > 0.6 else None)


def render_top_confusions(summary: ConfusionSummary, labels: Sequence[str]) -> Markup:
    rows = [
        [render_user_text(labels[true], 22), render_user_text(labels[predicted], 22), count]
        for true, predicted, count in summary["top_confusions"][: min(MAX_LISTED_CLASSES, len(labels))]
    ]
    if rows:
        content = render_table(["true", "predicted", "rows"], rows, text_column_count=2)
    else:
        content = render_tag("p", "No row is misclassified.")
    return render_figure("Most frequent confusions", None, content)


def render_lowest_recalls(summary: ConfusionSummary, labels: Sequence[str]) -> Markup:
    classes = np.flatnonzero(summary["true"])
    supports = np.take(summary["true"], classes)
    recalls = np.take(summary["correct"], classes) / supports
    rows = []
    for index in np.lexsort((-supports, recalls))[:MAX_LISTED_CLASSES]:
        label = render_user_text(labels[classes[index]], 22)
        rows.append([label, render_bar(recalls[index]), f"{recalls[index]:.0%}", supports[index].item()])
    table = render_table(["class", "", "recall", "rows"], rows, text_column_count=2, css_class="bars")
    caption = "Recall is the fraction of a class's rows that are classified correctly."
    return render_figure("Classes with the lowest recall", caption, table)


def render_label_counts(counts: Array, names: Sequence[str], target_labels: Sequence[Sequence[str]]) -> Markup:
    """Render the (targets, 2, 2) `counts` of the binary targets `names`, whose second label is the positive class."""
    error_counts = counts[:, 0, 1] + counts[:, 1, 0]
    rows = []
    for index in np.argsort(-error_counts, kind="stable")[:MAX_LISTED_TARGETS]:
        label = [render_user_text(names[index], 24), " = ", render_user_text(target_labels[index][1], 12)]
        (true_negatives, false_positives), (false_negatives, true_positives) = counts[index].tolist()
        rows.append([label, true_positives, false_negatives, false_positives, true_negatives])
    table = render_table(["label", "true positives", "false negatives", "false positives", "true negatives"], rows)
    return render_figure("Confusion counts by label", "The labels with the most errors come first.", table)
