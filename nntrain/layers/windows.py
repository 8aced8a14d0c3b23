"""The windows that convolution and pooling layers read, in either of a tile's two layouts."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.host import LANES
from nntrain.engine.ops.window import PADDING_INDEX, Window, gather_pixels, get_window_indices, list_pointwise_indices
from nntrain.layers.base import Shape
from nntrain.layers.tile import Tile


def flatten_pixels(images: Array) -> Array:
    """Return a view of `images` with one row per channel."""
    return images.reshape(len(images), -1)


@contextmanager
def record_windows(
    tile: Tile, inputs: Array, input_shape: Shape, window: Window, clamp: bool = False
) -> Iterator[tuple[Array, Array]]:
    """Yield (source, indices), where vector source[channel, indices[tap, i]] is a tap of output vector i.

    With an example in each lane, `source` is `inputs`. With `tile.has_pixel_lanes`, the taps of neighboring outputs
    are not aligned to vectors, so they are gathered into a scratch buffer that is valid inside the `with` block.
    """
    source = flatten_pixels(inputs)
    indices = get_window_indices(window, *input_shape[1:], clamp)
    if not tile.has_pixel_lanes:
        yield source, _expand_to_vectors(indices, tile.width // LANES)
    elif window.is_pointwise:
        yield source, list_pointwise_indices(source.shape[1] // LANES)
    else:
        # The last pixel fills the remaining lanes, so a single output is broadcast.
        indices = np.pad(indices, ((0, 0), (0, -indices.shape[1] % LANES)), "edge")
        with tile.pool.borrow((len(source), indices.size), tile.dtype) as taps:
            tile.record(gather_pixels, source, indices.ravel(), taps)
            yield taps, list_pointwise_indices(indices.size // LANES).reshape(len(indices), -1)


def _expand_to_vectors(indices: Array, vectors_per_pixel: int) -> Array:
    if vectors_per_pixel == 1:
        return indices
    pixels = indices[..., None]
    vectors = np.where(pixels == PADDING_INDEX, pixels, pixels * vectors_per_pixel + np.arange(vectors_per_pixel))
    return vectors.reshape(len(indices), -1).astype(indices.dtype)
