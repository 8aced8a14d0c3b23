"""The section that shows where in an image the network looked."""

from dataclasses import replace

import numpy as np
from markupsafe import Markup
from matplotlib.colors import to_rgb
from PIL import Image

from nntrain.dataset import Array
from nntrain.formatting import truncate_text
from nntrain.model.model import Model
from nntrain.report.markup import Section, render_tag
from nntrain.report.plots.images import downsample_image, normalize_image, to_rgb_or_grayscale
from nntrain.report.plots.style import ORANGE
from nntrain.report.report_data import ReportData
from nntrain.report.sections.largest_errors import (
    SIGNAL_VIEW_BOX,
    render_png,
    render_prediction_cells,
    render_signal_line,
    render_source,
    render_thumbnail,
)
from nntrain.report.target_view import select_target
from nntrain.rng import sample_indices

SAMPLED_IMAGE_COUNT = 8
ERROR_IMAGE_COUNT = 4
MAX_OPACITY = 0.8
BACKGROUND_BRIGHTNESS = 0.65


def build_saliency_section(data: ReportData, model: Model) -> Section | None:
    """Show sampled images, and those with the largest errors, beside their saliency maps for the first target."""
    image_shape = model.encoder.schema.shape
    names = model.targets.names
    sample = (select_target(data, model, 0)[0] if len(names) > 1 else data).evaluation_sample
    if not image_shape or sample is None:
        return None
    from nntrain.inspection.saliency import compute_saliency_maps  # imports SciPy

    # The maps are those of the whole model, so the captions must not have out-of-fold predictions.
    sample = replace(sample, out_of_fold=None, split="train") if sample.out_of_fold else sample
    errors = sample.model.head.report.compute_row_errors(sample.distribution, sample.encoded_targets)
    worst, others = np.split(np.argsort(-np.nan_to_num(errors, nan=np.inf), kind="stable"), [ERROR_IMAGE_COUNT])
    rows = np.append(np.sort(others)[sample_indices(len(others), SAMPLED_IMAGE_COUNT)], worst)
    dataset = sample.dataset.take(rows)
    items = []
    for row, image_row, saliency in zip(rows, dataset.row_indices, compute_saliency_maps(model, dataset), strict=True):
        image = dataset.numeric[image_row].reshape(image_shape)
        _, true_value, prediction, _ = render_prediction_cells(sample, row)
        if image_shape[0] == 1:
            figures = [_render_signal_overlay(image, saliency[0])]
        else:
            figures = [render_thumbnail(image), _render_image_overlay(image, saliency)]
        caption = [render_tag("b", true_value), render_tag("span", "predicted ", prediction)]
        items.append(render_tag("li", render_tag("div", figures), caption, render_source(sample, row)))
    subject = (
        "the evidence for the predicted class" if sample.model.head.class_labels else "what changes the prediction"
    )
    target = f" of {truncate_text(names[0], 36)}" if len(names) > 1 else ""
    subtitle = f"Orange marks {subject}{target}. The last {len(worst)} examples have the largest errors among "
    return Section(
        "Saliency maps", f"{subtitle}{sample.describe_rows()}.", render_tag("ol", items, class_="images saliency")
    )


def _render_image_overlay(image: Array, saliency: Array) -> Markup:
    """Render the (height, width, channels) `image` in gray, colored in proportion to `saliency`."""
    gray = normalize_image(downsample_image(image.mean(2)))
    resized = Image.fromarray(saliency.astype(np.float32)).resize(gray.shape[::-1], Image.Resampling.BILINEAR)
    opacity = MAX_OPACITY * np.asarray(resized)[:, :, None]
    colors = (1 - opacity) * BACKGROUND_BRIGHTNESS * gray[:, :, None] + opacity * np.array(to_rgb(ORANGE))
    return render_png(colors, "saliency map")


def _render_signal_overlay(signal: Array, saliency: Array) -> Markup:
    """Render the (1, length, channels) `signal` as a line, above an area whose height is `saliency`."""
    points = " ".join(
        f"{x:.1f},{60 - 55 * y:.1f}" for x, y in zip(np.linspace(0, 100, len(saliency)), saliency, strict=True)
    )
    area = render_tag("polygon", points=f"0,60 {points} 100,60", fill=ORANGE, fill_opacity="0.5", stroke="none")
    line = render_signal_line(normalize_image(downsample_image(to_rgb_or_grayscale(signal)))[0])
    return render_tag("svg", area, line, viewBox=SIGNAL_VIEW_BOX)
