"""Plots of the function that a model of one or two inputs has learned, with its data.

Each plot takes `datasets`, which maps legend labels to the plotted rows, and `target_index`.
"""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nntrain.dataset import Array, ArrayDataset
from nntrain.distributions.base import Distribution
from nntrain.distributions.discrete import Categorical, DiscreteDistribution
from nntrain.distributions.numeric import NumericMixture
from nntrain.formatting import truncate_text
from nntrain.heads.report import RegressionReportSupport
from nntrain.model.model import Model
from nntrain.report.plots.style import (
    BLUE,
    COLORS,
    GRAY,
    ORANGE,
    SEQUENTIAL_COLORMAP,
    TEXT_COLOR,
    add_legend,
    plot_points,
    set_axis_labels,
)

CURVE_RESOLUTION = 300
DENSITY_RESOLUTION = 160
MESH_RESOLUTION = 150
MODE_MESH_RESOLUTION = 100
MAX_DENSITY_ROWS = 80
MAX_MESH_VALUES = 1 << 22  # points x classes
GRID_MARGIN = 0.04  # as a fraction of the range of the data

type Datasets = Mapping[str, ArrayDataset]


def count_plottable_inputs(model: Model) -> int:
    """Return the number of input columns of `model` if all of them are continuous, or else 0."""
    schema = model.encoder.schema
    if schema.shape or not all(column.is_continuous for column in schema.columns):
        return 0
    return len(schema.columns)


def plot_regression_curve(axes: Axes, model: Model, datasets: Datasets, target_index: int = 0) -> None:
    """Plot the predictive mean of `target_index` against one input, with the 90% prediction interval or the density.

    The last of `datasets` is highlighted.
    """
    inputs = [model.encoder.decode_column(dataset, 0) for dataset in datasets.values()]
    targets = [decode_targets(model, dataset)[:, target_index] for dataset in datasets.values()]
    grid = _make_grid(np.concatenate(inputs), CURVE_RESOLUTION)
    distribution = cast(NumericMixture, predict_from_columns(model, grid))
    means = distribution.compute_mean()[:, target_index]
    column = model.encoder.columns[0]
    x = column.to_axis_values(grid)
    handles: list[Artist]
    if model.head.report.plots_density:
        edges = _make_grid(np.concatenate(targets), DENSITY_RESOLUTION)
        density = _compute_relative_density(distribution, edges, target_index)
        axes.pcolormesh(x, (edges[1:] + edges[:-1]) / 2, density, cmap=SEQUENTIAL_COLORMAP, vmax=1.5, rasterized=True)
        axes.set_ylim(edges[0], edges[-1])
        handles = [*axes.plot(x, means, color=TEXT_COLOR, linewidth=1), Patch(color=SEQUENTIAL_COLORMAP(0.5))]
        labels = ["mean", "density"]
    else:
        support = cast(RegressionReportSupport, model.head.report)
        low, high = (distribution.compute_quantile(level)[:, target_index] for level in support.interval_levels)
        band = axes.fill_between(x, low, high, color=BLUE, alpha=0.16, linewidth=0)
        handles = [*axes.plot(x, means, color=BLUE, zorder=3), band]
        labels = [support.center_name, f"{support.interval_name} interval"]
    colors = [GRAY] * (len(datasets) - 1) + [ORANGE]
    total_count = sum(map(len, inputs))
    for input_values, target_values, color in zip(inputs, targets, colors, strict=True):
        plot_points(axes, column.to_axis_values(input_values), target_values, color, total_count)
    axes.set_xlim(x[0], x[-1])
    set_axis_labels(axes, column.name, model.targets.names[target_index])
    add_legend(axes, [*handles, *map(_make_marker_handle, colors)], [*labels, *datasets])


def plot_probability_curves(axes: Axes, model: Model, datasets: Datasets, target_index: int = 0) -> None:
    """Plot each class's probability against one input, above a rug plot of each class's rows."""
    inputs, true_classes = _concatenate_datasets(model, datasets, target_index)
    grid = _make_grid(inputs[0], CURVE_RESOLUTION)
    labels = model.head.report.target_labels[target_index][: len(COLORS)]
    probabilities = _get_marginal(predict_from_columns(model, grid), target_index).compute_probabilities()
    if not model.head.is_probabilistic:
        probabilities = probabilities.round()
    column = model.encoder.columns[0]
    handles = axes.plot(column.to_axis_values(grid), probabilities[:, : len(labels)])
    for class_index, color in enumerate(COLORS[: len(labels)]):
        x = column.to_axis_values(inputs[0][true_classes == class_index])
        plot_points(axes, x, np.full(len(x), -0.05 - 0.04 * class_index), color, marker="|", lw=0.8, s=24)
    axes.set_yticks(np.linspace(0, 1, 5))
    set_axis_labels(axes, column.name, "probability" if model.head.is_probabilistic else "decision")
    add_legend(axes, handles, labels)


def plot_decision_regions(axes: Axes, model: Model, datasets: Datasets, target_index: int = 0) -> None:
    """Plot the predicted class over the plane of two inputs, with an opacity that increases with the confidence."""
    inputs, true_classes = _concatenate_datasets(model, datasets, target_index)
    labels = model.head.report.target_labels[target_index]
    class_count = len(labels)
    resolution = min(MESH_RESOLUTION, int((MAX_MESH_VALUES / class_count) ** 0.5))
    x, y, distribution = _predict_on_mesh(model, inputs, resolution)
    marginal = _get_marginal(distribution, target_index)
    probabilities = marginal.compute_probabilities().reshape(len(y), len(x), class_count)
    positive_index = model.head.positive_index
    predicted_classes = marginal.predict_classes(model.threshold, positive_index).reshape(len(y), len(x))
    if model.head.is_probabilistic:
        confidence = (probabilities.max(2) - 1 / class_count) / (1 - 1 / class_count)
    else:
        confidence = np.full(predicted_classes.shape, 0.7)
    palette = np.array([to_rgb(color) for color in COLORS])
    opacity = 0.04 + 0.22 * confidence[..., None]
    mesh_colors = 1 - opacity * (1 - palette[predicted_classes % len(palette)])
    axes.pcolormesh(x, y, np.nan_to_num(mesh_colors, nan=1).clip(0, 1), rasterized=True)
    if class_count == 2:
        _plot_decision_boundary(axes, x, y, probabilities[..., positive_index] - (model.threshold or 0.5))
    elif class_count <= len(COLORS):
        for class_index in range(class_count):
            margins = probabilities[..., class_index] - np.delete(probabilities, class_index, 2).max(2)
            _plot_decision_boundary(axes, x, y, margins)
    point_colors = palette[true_classes.astype(int) % len(palette)]
    _plot_input_points(axes, model, inputs, point_colors, alpha=0.9)
    if class_count <= len(COLORS):
        add_legend(axes, [_make_marker_handle(color) for color in COLORS[:class_count]], labels)


def plot_mean_surface(axes: Axes, model: Model, datasets: Datasets, target_index: int = 0) -> None:
    """Plot the mean or the mode of a target over the plane of two inputs, and the true values on its color scale."""
    inputs, targets = _concatenate_datasets(model, datasets, target_index)
    resolution = MODE_MESH_RESOLUTION if model.head.report.plots_density else MESH_RESOLUTION
    x, y, distribution = _predict_on_mesh(model, inputs, resolution)
    values = compute_point_predictions(model, distribution)[:, target_index].reshape(len(y), len(x))
    mesh = axes.pcolormesh(x, y, values, cmap="viridis", vmin=targets.min(), vmax=targets.max(), rasterized=True)
    _plot_input_points(axes, model, inputs, mesh.to_rgba(targets), alpha=1, lw=0.3, edgecolors="white")
    label = truncate_text(model.targets.names[target_index], 34)
    axes.figure.colorbar(mesh, ax=axes, label=label, aspect=30).outline.set_visible(False)


def plot_row_densities(axes: Axes, distribution: NumericMixture, true_values: Array, target_index: int) -> None:
    """Plot the densities of up to `MAX_DENSITY_ROWS` rows side by side, by ascending mean, with their `true_values`."""
    order = np.argsort(distribution.compute_mean()[:, target_index], kind="stable")
    rows = order[np.linspace(0, len(order) - 1, min(len(order), MAX_DENSITY_ROWS)).astype(int)]
    edges = _make_grid(true_values[rows], DENSITY_RESOLUTION)
    density = _compute_relative_density(distribution.take(rows), edges, target_index)
    axes.pcolormesh(np.arange(len(rows) + 1), edges, density, cmap=SEQUENTIAL_COLORMAP, vmax=1.5, rasterized=True)
    plot_points(axes, np.arange(len(rows)) + 0.5, true_values[rows], ORANGE, s=6, alpha=1)
    axes.set_xticks([])
    set_axis_labels(axes, "rows, by predicted mean", truncate_text(distribution.targets.names[target_index], 24))


def compute_point_predictions(model: Model, distribution: Any) -> Array:
    """Return the (rows, targets) modes of `distribution` if it can be multimodal, and otherwise its means."""
    return distribution.compute_mode() if model.head.report.plots_density else distribution.compute_mean()


def predict_from_columns(model: Model, *columns: Array) -> Distribution:
    """Return the predictive distribution for `columns`, one array per input in original units (dates in seconds)."""
    encoder = model.encoder
    row_count = len(columns[0])
    raw_inputs = encoder.schema.assemble_inputs(columns, row_count)
    numeric = encoder.encode_numeric(raw_inputs, "the plot")
    dataset = ArrayDataset(numeric, encoder.encode_categories(raw_inputs), None, None, np.arange(row_count))
    return model.predict_distribution(dataset)


def decode_targets(model: Model, dataset: ArrayDataset) -> Array:
    """Return the (rows, targets) targets of `dataset` in the original units, or as class indices."""
    assert dataset.targets is not None
    return model.targets.decode(dataset.targets[dataset.row_indices])


def _get_marginal(distribution: Distribution, target_index: int) -> Categorical:
    return cast(DiscreteDistribution, distribution).get_marginals()[target_index]


def _concatenate_datasets(model: Model, datasets: Datasets, target_index: int) -> tuple[Array, Array]:
    """Return the decoded (columns, rows) inputs and the (rows,) values of one target, over all `datasets`."""
    column_indices = range(len(model.encoder.columns))
    inputs = [
        [model.encoder.decode_column(dataset, index) for index in column_indices] for dataset in datasets.values()
    ]
    targets = [decode_targets(model, dataset)[:, target_index] for dataset in datasets.values()]
    return np.hstack(inputs), np.concatenate(targets)


def _make_grid(values: Array, point_count: int) -> Array:
    """Return `point_count` evenly spaced points over the range of the finite `values`, plus a margin."""
    finite = values[np.isfinite(values)]
    if not len(finite):
        finite = np.zeros(1)
    margin = GRID_MARGIN * np.ptp(finite) or GRID_MARGIN * abs(finite[0]) or 1.0
    return np.linspace(finite.min() - margin, finite.max() + margin, point_count)


def _compute_relative_density(distribution: NumericMixture, edges: Array, target_index: int) -> Array:
    """Return the (bins, rows) probabilities between `edges`, divided by each row's maximum.

    Without that normalization, the rows with a narrow distribution would dominate the color scale.
    """
    shape = len(distribution), len(distribution.targets.names)
    cdf = [distribution.compute_decoded_cdf(np.full(shape, edge))[:, target_index] for edge in edges]
    probabilities = np.diff(cdf, axis=0).clip(0)
    return probabilities / np.maximum(probabilities.max(0), 1e-3)


def _predict_on_mesh(model: Model, inputs: Array, resolution: int) -> tuple[Array, Array, Distribution]:
    """Return the x and y axis values of a mesh that covers the (2, rows) `inputs`, and its row-major predictions."""
    x, y = (_make_grid(values, resolution) for values in inputs)
    distribution = predict_from_columns(model, np.tile(x, resolution), np.repeat(y, resolution))
    x_column, y_column = model.encoder.columns
    return x_column.to_axis_values(x), y_column.to_axis_values(y), distribution


def _plot_decision_boundary(axes: Axes, x: Array, y: Array, margins: Array) -> None:
    if margins.min() < 0 < margins.max():
        axes.contour(x, y, margins, levels=[0], colors=GRAY, linewidths=0.8)


def _plot_input_points(axes: Axes, model: Model, inputs: Array, colors: Array, **options: Any) -> None:
    x_column, y_column = model.encoder.columns
    plot_points(
        axes, x_column.to_axis_values(inputs[0]), y_column.to_axis_values(inputs[1]), colors, zorder=3, **options
    )
    set_axis_labels(axes, x_column.name, y_column.name)


def _make_marker_handle(color: str) -> Line2D:
    return Line2D([], [], color=color, marker="o", markersize=4, linestyle="")
