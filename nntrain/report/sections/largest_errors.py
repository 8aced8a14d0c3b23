"""The section on the rows with the largest prediction errors, which often reveal errors in the data."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from PIL import Image

from nntrain.dataset import Array
from nntrain.preprocessing.column_types.base import SpecialValue
from nntrain.report.markup import Section, format_count, render_table, render_tag, render_user_text
from nntrain.report.plots.images import downsample_image, normalize_image, to_rgb_or_grayscale
from nntrain.report.report_data import ReportData, SplitSample
from nntrain.report.sections.feature_importance import FeatureRanking

SECTION_TITLE = "Largest errors"
MAX_TABLE_ROWS = 10
MAX_INPUT_COLUMNS = 5
MAX_THUMBNAILS = 24
MAX_LISTED_FILES = 1000
MAX_FILE_NAME_WIDTH = 300
MAX_TEXT_WIDTH = 200
SIGNAL_VIEW_BOX = "0 0 100 60"


def build_largest_errors_section(data: ReportData, ranking: FeatureRanking | None) -> Section | None:
    """Build thumbnails for images, or else a table with the input columns that come first in `ranking`."""
    sample = data.evaluation_sample
    if sample is None:
        return None
    errors = sample.model.head.report.compute_row_errors(sample.distribution, sample.encoded_targets)
    row_order = np.argsort(-np.nan_to_num(errors, nan=np.inf), kind="stable")
    encoder = sample.model.encoder
    if encoder.schema.shape:
        return _build_thumbnail_section(sample, row_order, encoder.schema.shape)
    column_order = ranking.order if ranking else range(len(encoder.columns))
    return _build_table_section(sample, row_order[:MAX_TABLE_ROWS], column_order[:MAX_INPUT_COLUMNS])


def _build_table_section(sample: SplitSample, row_indices: Array, column_indices: Sequence[int]) -> Section:
    """Build the table of `row_indices` and `column_indices`. Inputs are decoded from the network's dtype."""
    model = sample.model
    header = ["row", "true", "predicted", model.head.report.uncertainty_heading]
    if len(model.targets.names) > 1:
        header.insert(1, "worst target")
    rows = []
    for row_index in row_indices:
        target, *prediction_cells = render_prediction_cells(sample, row_index)
        row_number = int(sample.file_row_indices[row_index]) + 1
        rows.append([row_number, *prediction_cells] if target is None else [row_number, target, *prediction_cells])
    css_class = f"shaded-after-{len(header)}"
    dataset = sample.dataset.take(row_indices)
    for column_index in column_indices:
        column = model.encoder.columns[column_index]
        heading = render_user_text(column.name, 20)
        header.append(render_tag("div", heading, class_="free-text") if column.is_text else heading)
        for row, text in zip(rows, model.encoder.format_column(dataset, column_index), strict=True):
            row.append(_render_input_cell(text, column.is_text))
    subtitle = f"Among {sample.describe_predictions()}. Rows are numbered from 1, excluding the header."
    return Section(SECTION_TITLE, subtitle, render_table(header, rows, text_column_count=0, css_class=css_class))


def _render_input_cell(text: str, is_free_text: bool) -> Markup:
    if isinstance(text, SpecialValue):
        return render_tag("em", text)
    if is_free_text:
        return render_tag("div", render_user_text(" ".join(text.split()), MAX_TEXT_WIDTH), class_="free-text")
    return render_user_text(text, 20)


def render_prediction_cells(sample: SplitSample, row_index: int) -> tuple[Markup | None, Markup, Markup, str]:
    """Return the target with the largest error at `row_index`, and its true value, prediction and uncertainty."""
    model = sample.model
    distribution = sample.distribution.take(np.array([row_index]))
    summary = model.head.report.summarize_row(distribution, sample.true_values[row_index], model.threshold)
    names = model.targets.names
    target = render_user_text(names[summary.target_index], 20) if len(names) > 1 else None
    true_value = render_user_text(summary.true_value, 24)
    return target, true_value, render_user_text(summary.prediction, 24), summary.uncertainty


def _build_thumbnail_section(sample: SplitSample, row_order: Array, image_shape: tuple[int, ...]) -> Section:
    """Show the first images in `row_order`. If any row is misclassified, only such rows are shown."""
    model = sample.model
    is_misclassified = model.head.report.find_misclassified(
        sample.distribution, sample.encoded_targets, model.threshold
    )
    title = SECTION_TITLE
    subtitle = f"Among {sample.describe_predictions()}."
    if is_misclassified.any():
        row_order = row_order[is_misclassified[row_order]]
        title = "Misclassified examples"
        subtitle = f"{len(row_order):,} among {sample.describe_predictions()}. The most confident come first."
    items = []
    for row_index in row_order[:MAX_THUMBNAILS]:
        target, true_value, prediction, _ = render_prediction_cells(sample, row_index)
        image = sample.dataset.numeric[sample.dataset.row_indices[row_index]].reshape(image_shape)
        caption = [target, render_tag("b", true_value), render_tag("span", "predicted ", prediction)]
        items.append(render_tag("li", render_thumbnail(image), caption, render_source(sample, row_index)))
    content = [render_tag("ol", items, class_="images")]
    if is_misclassified.any() and sample.image_names is not None and len(row_order) > MAX_THUMBNAILS:
        content.append(_render_file_table(sample, row_order[MAX_THUMBNAILS:MAX_LISTED_FILES]))
    return Section(title, subtitle, content)


def render_source(sample: SplitSample, row_index: int) -> Markup:
    """Render the image file of the row at `row_index`, or else its row number."""
    file_row = sample.file_row_indices[row_index]
    name = "" if sample.image_names is None else sample.image_names[file_row]
    return render_tag("small", render_user_text(name, MAX_FILE_NAME_WIDTH) if name else f"row {file_row + 1:,}")


def _render_file_table(sample: SplitSample, row_indices: Array) -> Markup:
    """Render a collapsed table of the image files, classes and predictions of `row_indices`."""
    rows = [[render_source(sample, index), *render_prediction_cells(sample, index)[1:3]] for index in row_indices]
    table = render_table(["file", "true", "predicted"], rows, text_column_count=3)
    return render_tag("details", render_tag("summary", f"The next {format_count(len(rows), 'image')}"), table)


def render_thumbnail(image: Array) -> Markup:
    """Render a (height, width, channels) `image` as an inline PNG, or as an SVG line if it is a signal."""
    values = normalize_image(downsample_image(to_rgb_or_grayscale(image)))
    if len(values) == 1:
        return render_tag("svg", render_signal_line(values[0]), viewBox=SIGNAL_VIEW_BOX)
    return render_png(values, "input image")


def render_signal_line(values: Array) -> Markup:
    """Render `values`, which are between 0 and 1, as a line in `SIGNAL_VIEW_BOX`."""
    coordinates = zip(np.linspace(0, 100, len(values)), 55 - 50 * values, strict=True)
    return render_tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in coordinates))


def render_png(values: Array, description: str) -> Markup:
    """Render the grayscale or RGB `values`, which are between 0 and 1, as an inline PNG."""
    buffer = io.BytesIO()
    Image.fromarray(np.rint(255 * values).astype(np.uint8)).save(buffer, "PNG")
    payload = base64.b64encode(buffer.getvalue()).decode()
    return render_tag("img", src=f"data:image/png;base64,{payload}", alt=description)
