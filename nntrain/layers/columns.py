"""The layer that joins the features of an image with those of the other columns of its table."""

import math

from nntrain.dataset import Array
from nntrain.engine.ops.elementwise import copy_array
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.tile import Tile


class Columns(Layer):
    """outputs = concatenate(flatten(inputs), branch(columns)), where the columns are `Tile.column_inputs`.

    Without a `branch`, the `column_count` encoded features are appended unchanged.
    """

    reads_columns = True

    def __init__(self, input_shape: Shape, column_count: int, branch: Layer | None) -> None:
        self.image_feature_count = math.prod(input_shape)
        self.branch = branch
        self.children = [branch] if branch else []
        self.shape = (self.image_feature_count + (branch.shape[0] if branch else column_count),)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        boundary = self.image_feature_count
        columns = tile.column_inputs
        assert columns is not None
        branch_backward = None
        if self.branch:
            columns, branch_backward = self.branch.forward(tile, columns)
        outputs = tile.allocate_buffer(*self.shape)
        _record_copy(tile, inputs, outputs[:boundary])
        _record_copy(tile, columns, outputs[boundary:])

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if branch_backward:
                branch_backward(d_outputs[boundary:], None)
            if d_inputs is not None:
                _record_copy(tile, d_outputs[:boundary], d_inputs)

        return outputs, backward


def _record_copy(tile: Tile, source: Array, out: Array) -> None:
    tile.record(copy_array, source.reshape(1, 1, -1), out.reshape(1, 1, -1))
