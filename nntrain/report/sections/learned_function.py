"""The sections with a model's learned function of one or two inputs, or with its filters and feature maps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset
from nntrain.formatting import format_shape
from nntrain.heads.report import FunctionView
from nntrain.model.model import Model
from nntrain.network.network import Network
from nntrain.report.markup import Section, render_chart, render_grid, render_user_text
from nntrain.report.plots import fits, images
from nntrain.report.plots.style import HALF_WIDTH_SIZE
from nntrain.report.report_data import ReportData
from nntrain.report.sections.feature_importance import FeatureRanking

MAX_POINTS_PER_SPLIT = 1500
MAX_PLOTTED_TARGETS = 4
MAX_FILTERS = 32
MAX_FEATURE_MAPS = 17
SINGLE_CHART_SIZE = (5.6, 3.7)
CHART_WIDTH = HALF_WIDTH_SIZE[0]
MAX_GRID_HEIGHT = 6  # inches


class FunctionPlot(NamedTuple):
    plot: Callable[..., None]
    title: str
    caption: str


FUNCTION_PLOTS: dict[FunctionView, FunctionPlot] = {
    "regression_curve": FunctionPlot(
        fits.plot_regression_curve,
        "Regression curve",
        "The predicted mean, and the prediction interval for 90% of new rows.",
    ),
    "mean_surface": FunctionPlot(
        fits.plot_mean_surface, "Regression surface", "The predicted mean. Each point has the color of its true value."
    ),
    "probability_curves": FunctionPlot(
        fits.plot_probability_curves, "Class probabilities", "The ticks below the curves mark the rows of each class."
    ),
    "decision_regions": FunctionPlot(
        fits.plot_decision_regions,
        "Decision regions",
        "Paler at lower confidence. Each point has the color of its true class.",
    ),
}


def build_function_section(data: ReportData, model: Model) -> Section | None:
    """Return the section that plots the prediction of `model` against its inputs, or None if no view applies."""
    train = data.train_sample
    evaluation = data.evaluation_sample
    view = model.head.report.function_views.get(fits.count_plottable_inputs(model))
    if train is None or evaluation is None or view is None:
        return None
    samples = [train]
    if evaluation.split != "train" and evaluation.out_of_fold is None:
        samples.append(evaluation)
    datasets = {sample.split: sample.subsample_rows(MAX_POINTS_PER_SPLIT) for sample in samples}
    plot, title, caption = FUNCTION_PLOTS[view]
    if view == "regression_curve" and model.head.report.plots_density:
        caption = "The predictive density at each input, darkest at its peak. The mean can lie between the modes."
    if view == "mean_surface" and model.head.report.plots_density:
        caption = "The mode of the predictive density. Each point has the color of its true value."
    if not model.head.is_probabilistic:
        title = "Decisions"
        caption = "This model predicts no probabilities. Each row has the color of its true class."
    plot_target = partial(plot, model=model, datasets=datasets)
    names = model.targets.names[:MAX_PLOTTED_TARGETS]
    if len(names) == 1:
        content = render_grid([render_chart(title, caption, plot_target, SINGLE_CHART_SIZE)], "single")
    else:
        content = render_grid(
            render_chart(render_user_text(name), caption, partial(plot_target, target_index=index))
            for index, name in enumerate(names)
        )
    plotted_rows = " and ".join(sample.describe_rows(MAX_POINTS_PER_SPLIT) for sample in samples)
    return Section("Learned function", f"With {plotted_rows}.", content)


def build_features_section(data: ReportData, model: Model, ranking: FeatureRanking | None) -> Section | None:
    """Return the section with the filters, pixel importance (`ranking`) and feature maps of `model`."""
    input_shape = model.encoder.schema.shape
    if not input_shape:
        return None
    network = model.primary_member.network
    notes = []
    if len(model.members) > 1:
        notes.append(f"Weights and feature maps are those of member {model.member_weights.argmax() + 1}.")
    charts = [_render_filters(network)]
    if ranking and not model.encoder.schema.has_mixed_inputs:
        charts.append(_render_importance_map(ranking, input_shape))
    if data.evaluation_sample and network.is_spatial:
        charts += _render_feature_maps(network, data.evaluation_sample.subsample_rows(1))
        notes.append("Each grid of feature maps starts with its input.")
    return Section("Learned features", " ".join(notes), render_grid(charts)) if any(charts) else None


def _render_importance_map(ranking: FeatureRanking, input_shape: tuple[int, ...]) -> Markup:
    effects = np.sqrt(np.square(ranking.effects).reshape(input_shape).sum(2))
    caption = f"How much the prediction changes as each position varies, over {ranking.rows_description}."
    if len(effects) > 1:
        caption += " Darker is more important."
    plot = partial(images.plot_image_grid, images=effects[None], column_count=1)
    return render_chart("Feature importance by position", caption, plot, (CHART_WIDTH, 2.0))


def _render_filters(network: Network) -> Markup | None:
    filters = images.get_first_filters(network)
    if filters is None:
        return None
    shown = filters[:MAX_FILTERS]
    caption = f"{_describe_selection(len(shown), len(filters), 'The first')}, each scaled to its own range."
    is_signal = filters.shape[1] == 1
    is_rgb = filters.ndim == 4
    if not is_signal:
        caption += " Gray is zero." if is_rgb else " Orange is positive, and blue is negative."
    title = "Filters of the first layer" if network.is_spatial else "Weights of the first layer's units"
    return _render_image_grid(title, caption, shown, signed=True)


def _render_feature_maps(network: Network, example: ArrayDataset) -> list[Markup]:
    """Render the outputs of the first and the last spatial layer with parameters, for the one row of `example`."""
    blocks = images.list_learned_blocks(network)
    layer_indices = [index for index, block in blocks.items() if len(block.shape) == 3]
    input_image = images.to_rgb_or_grayscale(example.numeric[example.row_indices[0]].reshape(network.input_spec.shape))
    charts = []
    for layer_index in sorted({*layer_indices[:1], *layer_indices[-1:]}):
        maps = images.compute_feature_maps(network, layer_index, example)[0]
        channels = np.sort(np.argsort(-maps.std((1, 2)), kind="stable")[:MAX_FEATURE_MAPS])
        selection = _describe_selection(len(channels), len(maps), "The highest-variance")
        caption = f"{selection}, each {format_shape(maps.shape[1:])}. Darker is a higher activation."
        title = f"Feature maps of {blocks[layer_index].name}"
        charts.append(_render_image_grid(title, caption, maps[channels], input_image=input_image))
    return charts


def _render_image_grid(
    title: str, caption: str, grid_images: Array, signed: bool = False, input_image: Array | None = None
) -> Markup:
    cell_count = len(grid_images) if input_image is None else len(grid_images) + 1
    column_count = _choose_column_count(cell_count, is_signal=grid_images.shape[1] == 1)
    cell_width = CHART_WIDTH / ((1 + images.CELL_GAP) * column_count)
    row_height = (images.get_cell_aspect_ratio(grid_images) + images.CELL_GAP) * cell_width
    height = min(ceil_div(cell_count, column_count) * row_height, MAX_GRID_HEIGHT)
    plot = partial(
        images.plot_image_grid, images=grid_images, column_count=column_count, is_signed=signed, input_image=input_image
    )
    return render_chart(title, caption, plot, (CHART_WIDTH, height + 0.05))


def _choose_column_count(cell_count: int, is_signal: bool) -> int:
    """Return a number of columns, from 4 to 8, that fills the rows of a grid of `cell_count` cells evenly."""
    if is_signal:
        max_column_count = 4
    elif cell_count <= 10:
        max_column_count = 5
    elif cell_count <= 18:
        max_column_count = 6
    else:
        max_column_count = 8
    row_count = ceil_div(cell_count, max_column_count)
    return max(4, ceil_div(cell_count, row_count))


def _describe_selection(shown_count: int, total_count: int, criterion: str) -> str:
    return f"All {total_count:,}" if shown_count == total_count else f"{criterion} {shown_count} of {total_count:,}"
