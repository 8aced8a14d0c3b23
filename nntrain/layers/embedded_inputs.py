"""The layers of a `SplitNetwork` that read slices of its embedded row."""

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.engine.ops.matmul import record_matmul
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.category_gates import apply_gates
from nntrain.layers.parameters import Parameter, make_constant_initializer
from nntrain.layers.scale import scale_rows
from nntrain.layers.squeeze_excitation import scale_channels
from nntrain.layers.tile import Tile


class EmbeddedInput(Layer):
    """Ignores its inputs, and outputs a slice of the embedded row. `sources` has the encoded feature of each unit."""

    def __init__(self, shape: Shape, sources: Array) -> None:
        self.shape = shape
        self.sources = sources
        # Backpropagation stops at the first layer with a trainable parameter.
        self.parameters = [Parameter("embedded", shape, "other", make_constant_initializer(0))]

    def bind_buffers(self, values: Array, d_values: Array) -> None:
        """Set the (units, width) buffers of the tile that is recorded next."""
        self.values = values
        self.d_values = d_values

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        d_values = self.d_values
        return self.values.reshape(*self.shape, -1), lambda d_outputs, _: record_copy(tile, d_outputs, d_values)


class AddedInput(EmbeddedInput):
    """outputs = factors * inputs + matrix @ (a slice of the embedded row) + bias."""

    def __init__(self, sources: Array, matrix: Array, factors: Array | float = 1, bias: Array | float = 0) -> None:
        super().__init__((len(matrix),), sources)
        self.arrays = matrix, np.broadcast_to(factors, self.shape), np.broadcast_to(bias, self.shape)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        matrix, factors, bias = (np.array(array, tile.dtype, order="C") for array in self.arrays)
        d_values = self.d_values
        scaled, outputs = tile.allocate_buffer(2, *self.shape)
        tile.record(scale_rows, inputs, factors, scaled)
        record_matmul(tile.tape, matrix, self.values, outputs, bias)
        tile.record(add_scaled, outputs.ravel(), scaled.ravel(), 1.0, outputs.ravel())

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            record_matmul(tile.tape, matrix.T, d_outputs, d_values)
            if d_inputs is not None:
                tile.record(scale_rows, d_outputs, factors, d_inputs)

        return outputs, backward


class GatedInput(Layer):
    """outputs = inputs + (1 + sum(offsets)) * text, as in `CategoryGates`. Both children ignore the inputs."""

    def __init__(self, text: AddedInput, offsets: EmbeddedInput) -> None:
        self.shape = text.shape
        self.children = [text, offsets]

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        (text, text_backward), (offsets, offsets_backward) = (child.forward(tile, inputs) for child in self.children)
        outputs = tile.allocate_buffer(*self.shape)
        tile.record(apply_gates, text, offsets, outputs)
        tile.record(add_scaled, inputs.ravel(), outputs.ravel(), 1.0, outputs.ravel())

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            d_text = tile.allocate_buffer(*self.shape)
            tile.record(apply_gates, d_outputs, offsets, d_text)
            text_backward(d_text, None)
            d_offsets = tile.allocate_buffer(len(offsets), *self.shape)
            for d_column in d_offsets:
                tile.record(scale_channels, text[:, None], d_outputs, 0, d_column[:, None])
            offsets_backward(d_offsets, None)
            if d_inputs is not None:
                record_copy(tile, d_outputs, d_inputs)

        return outputs, backward


def record_copy(tile: Tile, source: Array, out: Array) -> None:
    tile.record(add_scaled, source.ravel(), source.ravel(), 0.0, out.ravel())
