"""Inverted dropout, with an independent mask for each unit and example. In inference it is the identity."""

import zlib

from nntrain.dataset import Array
from nntrain.engine.language import Vector, Vectors, inline, splat, where
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.engine.random import sample_uniform
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.tile import Tile


@inline
def sample_dropout_factor(like: Vectors, keys: Vector, counter: int, rate: float) -> Vector:
    """Return 0 with probability `rate`, and otherwise 1 / (1 - rate)."""
    return where(sample_uniform(like, keys, counter) < rate, 0, splat(like, 1 / (1 - rate)))


def apply_dropout(inputs: Vectors, rng_keys: Vectors, salt: int, rate: float, outputs: Vectors) -> None:
    for unit in range(len(inputs)):
        for n in range(len(rng_keys)):
            outputs[unit, n] = inputs[unit, n] * sample_dropout_factor(inputs, rng_keys[n], salt + unit, rate)


def apply_dropout_in_place(values: Vectors, derivatives: Vectors, rng_keys: Vectors, salt: int, rate: float) -> None:
    """Multiply `values` and `derivatives` by the same factors, which are those of `apply_dropout`."""
    for unit in range(len(values)):
        for n in range(len(rng_keys)):
            factor = sample_dropout_factor(values, rng_keys[n], salt + unit, rate)
            values[unit, n] *= factor
            derivatives[unit, n] *= factor


class Dropout(Layer):
    """Drops units with probability `rate`. The hash of `name` seeds the masks, so layers are independent."""

    in_place = True
    is_stochastic = True

    def __init__(self, name: str, shape: Shape, rate: float) -> None:
        self.shape = shape
        self.rate = rate
        self.salt = zlib.crc32(name.encode())

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = mask * inputs / (1 - rate)."""
        outputs = inputs
        if tile.training:
            outputs = tile.allocate_buffer(*self.shape)
            self._record_mask(tile, inputs, outputs)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            """Record d_inputs = mask * d_outputs / (1 - rate). The same RNG keys regenerate the forward mask."""
            if d_inputs is None:
                return
            if tile.training:
                self._record_mask(tile, d_outputs, d_inputs)
            elif d_inputs is not d_outputs:
                tile.record(add_scaled, d_outputs.ravel(), d_outputs.ravel(), 0.0, d_inputs.ravel())  # a copy

        return outputs, backward

    def _record_mask(self, tile: Tile, source: Array, out: Array) -> None:
        shape_2d = (-1, tile.width)
        tile.record(apply_dropout, source.reshape(shape_2d), tile.rng_keys, self.salt, self.rate, out.reshape(shape_2d))
