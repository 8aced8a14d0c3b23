"""Bilinear upsampling, as one matrix product along each axis."""

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.ops.matmul import record_matmul
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.tile import Tile


def build_interpolation_matrix(length: int, factor: int) -> Array:
    """Return the (length * factor, length) weights of linear interpolation between the centers of pixels."""
    positions = ((np.arange(length * factor) + 0.5) / factor - 0.5).clip(0, length - 1)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(length)), 0)


class Upsample(Layer):
    """Multiplies the height and the width of an image by `factor`."""

    def __init__(self, input_shape: Shape, factor: int) -> None:
        channel_count, height, width = input_shape
        self.shape = (channel_count, height * factor, width * factor)
        self.vertical = build_interpolation_matrix(height, factor)
        self.horizontal = build_interpolation_matrix(width, factor)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs[channel] = vertical @ inputs[channel] @ horizontal^T."""
        outputs = tile.allocate_outputs(*self.shape)
        _record_resampling(tile, self.vertical, inputs, self.horizontal, outputs)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:
                _record_resampling(tile, self.vertical.T, d_outputs, self.horizontal.T, d_inputs)

        return outputs, backward


def _record_resampling(tile: Tile, vertical: Array, images: Array, horizontal: Array, out: Array) -> None:
    vertical = vertical.astype(tile.dtype)
    horizontal = horizontal.astype(tile.dtype)
    resized_rows = tile.allocate_buffer(images.shape[1], len(horizontal))
    for image, out_image in zip(images, out, strict=True):
        for row, resized_row in zip(image, resized_rows, strict=True):
            record_matmul(tile.tape, horizontal, row, resized_row)
        record_matmul(tile.tape, vertical, resized_rows.reshape(len(image), -1), out_image.reshape(len(vertical), -1))
