"""Grids of images: examples, filters and feature maps. An image of height 1 is a signal, and is plotted as a line."""

import math
from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset
from nntrain.layers.backbone import ADAPTER_NAME, BACKBONE_NAME
from nntrain.layers.base import Layer, Sequential
from nntrain.layers.tile import Tile
from nntrain.network.network import Network, get_input_shape
from nntrain.network.passes import Predictor
from nntrain.report.plots.style import BLUE, DIVERGING_COLORMAP, GRID_COLOR, SEQUENTIAL_COLORMAP, TEXT_COLOR

MAX_IMAGE_SIDE = 96
MAX_SIGNAL_POINTS = 200
# In units of a cell's width.
CELL_GAP = 0.1
GRID_PADDING = 0.02


def plot_image_grid(
    axes: Axes, images: Array, column_count: int = 8, is_signed: bool = False, input_image: Array | None = None
) -> None:
    """Plot a grid of (count, height, width) or RGB (count, height, width, 3) `images`, each scaled to its own range.

    With `is_signed`, the colormap is centered on zero: negative values are blue, and positive ones orange. An
    `input_image` occupies the first cell, in grayscale unless it is RGB.
    """
    cells = list(images) if input_image is None else [input_image, *images]
    height = get_cell_aspect_ratio(images)
    colormap = DIVERGING_COLORMAP if is_signed else SEQUENTIAL_COLORMAP
    for index, image in enumerate(cells):
        row, column = divmod(index, column_count)
        left = column * (1 + CELL_GAP)
        top = row * (height + CELL_GAP)
        is_input = image is input_image
        values = normalize_image(downsample_image(image), is_signed and not is_input)
        if len(values) == 1:
            x = left + np.linspace(0, 1, values.shape[1])
            axes.plot(x, top + height * (0.95 - 0.9 * values[0]), TEXT_COLOR if is_input else BLUE, linewidth=0.9)
        else:
            extent = (left, left + 1, top + height, top)
            axes.imshow(values, cmap=colormaps["gray"] if is_input else colormap, vmin=0, vmax=1, extent=extent)
        border_x = left + np.array([0, 1, 1, 0, 0])
        border_y = top + height * np.array([0, 0, 1, 1, 0])
        axes.plot(border_x, border_y, GRID_COLOR, linewidth=0.8)
    right = column_count * (1 + CELL_GAP) - CELL_GAP
    bottom = ceil_div(len(cells), column_count) * (height + CELL_GAP) - CELL_GAP
    axes.set(xlim=(-GRID_PADDING, right + GRID_PADDING), ylim=(bottom + GRID_PADDING, -GRID_PADDING), aspect="equal")
    axes.set_axis_off()


def get_cell_aspect_ratio(images: Array) -> float:
    """Return the height divided by the width of a grid cell for the (count, height, width, ...) `images`."""
    height, width = images.shape[1:3]
    return 0.6 if height == 1 else min(max(height / width, 0.25), 3.0)


def downsample_image(image: Array) -> Array:
    max_side = MAX_SIGNAL_POINTS if len(image) == 1 else MAX_IMAGE_SIDE
    stride = ceil_div(max(image.shape[:2]), max_side)
    return image[::stride, ::stride]


def normalize_image(image: Array, signed: bool = False) -> Array:
    """Scale `image` to the range 0 to 1. With `signed`, zero maps to 0.5."""
    image = np.nan_to_num(image.astype(float), posinf=0, neginf=0)
    high = np.abs(image).max() if signed else image.max()
    low = -high if signed else image.min()
    if high > low:
        return (image - low) / (high - low)
    return np.full(image.shape, 0.5 if signed else 0.0)


def to_rgb_or_grayscale(images: Array) -> Array:
    """Return (..., height, width, channels) `images` unchanged if they are RGB, or else the mean of their channels."""
    height, _, channel_count = images.shape[-3:]
    return images if channel_count == 3 and height > 1 else images.mean(-1)


def get_first_filters(network: Network) -> Array | None:
    """Return the first-layer weights of `network` as images: one per convolution filter or dense unit.

    Return None if the weights do not have the shape of the input, as for a dense layer after pooling.
    """
    input_shape = get_input_shape(network.input_spec)
    parameters = (
        parameter for block in list_learned_blocks(network).values() for parameter in block.collect_parameters()
    )
    weight = next((parameter for parameter in parameters if parameter.role == "weight"), None)
    if weight is None or (len(weight.shape) == 2 and weight.shape[1] != math.prod(input_shape)):
        return None
    values = weight.view(network.storage)
    filter_shape = weight.shape[1:] if len(weight.shape) == 4 else input_shape
    return to_rgb_or_grayscale(np.moveaxis(values.reshape(len(values), *filter_shape), 1, -1))


def list_learned_blocks(network: Network) -> dict[int, Sequential]:
    """Return the blocks of `network` that have learned parameters, by their index for `compute_feature_maps`."""
    return {
        index: block
        for index, block in enumerate(_expand_backbone(network))
        if isinstance(block, Sequential) and block.name != ADAPTER_NAME and block.collect_parameters()
    }


def compute_feature_maps(network: Network, layer_index: int, dataset: ArrayDataset) -> Array:
    """Return the (rows, channels, height, width) output of the block `layer_index` for the rows of `dataset`."""
    layers = Sequential(_expand_backbone(network)[: layer_index + 1])

    def record_outputs(tile: Tile, inputs: Array) -> Array:
        if network.blocks[0].name == BACKBONE_NAME:  # its taps write to this buffer
            tile = replace(tile, features=tile.allocate_buffer(2, *network.blocks[0].shape))
        return layers.forward(tile, inputs)[0]

    return Predictor(network, record_outputs=record_outputs)(dataset).reshape(len(dataset), *layers.shape)


def _expand_backbone(network: Network) -> list[Layer]:
    """Return the blocks of `network`, or those of its backbone, after which no layer has an image."""
    if network.blocks[0].name != BACKBONE_NAME:
        return list(network.blocks)
    *upsampling, trunk, _ = network.blocks[0].children
    return [*upsampling, *trunk.children]
