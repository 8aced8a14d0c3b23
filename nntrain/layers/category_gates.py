"""Fixed random gates that depend on the categories of a row, with which the effect of a text varies by category.

With a gate g = 1 + sum(r[column, category]) for independent random r, the product g * (W @ x) has random features of
the kernel (x . x') (1 + sum(var(r[column]))), where the sum is over the columns in which two rows have one category.
That approximates a weight for each pair of an n-gram and a category, without storing those pairs.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import Vectors
from nntrain.engine.ops.elementwise import fill_zeros
from nntrain.engine.ops.lookup import add_table_rows
from nntrain.layers.base import Backward, Layer
from nntrain.layers.parameters import EmbeddingTable
from nntrain.layers.tile import Tile


def apply_gates(inputs: Vectors, offsets: Vectors, outputs: Vectors) -> None:
    """Compute outputs = inputs * (1 + sum(offsets)), for the (columns, units, examples) `offsets`."""
    for unit in range(len(inputs)):
        for n in range(inputs.shape[1]):
            gate = 1 + offsets[0, unit, n]
            for column in range(1, len(offsets)):
                gate += offsets[column, unit, n]
            outputs[unit, n] = gate * inputs[unit, n]


def sample_signs(magnitude: float, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.choice([-magnitude, magnitude], shape)


class CategoryGates(Layer):
    """Multiplies each unit by 1 plus an offset for each categorical column, which is 0 for an unseen category.

    The sum of the offsets has the standard deviation `std`. The columns share its variance in proportion to the
    logarithms of their `cardinalities`, because a column with few categories mostly repeats the ungated term.
    """

    reads_category_codes = True

    def __init__(self, name: str, unit_count: int, cardinalities: Sequence[int], std: float) -> None:
        self.shape = (unit_count,)
        variances = np.log(np.maximum(cardinalities, 2))
        magnitudes = std * np.sqrt(variances / variances.sum())
        self.tables = [
            EmbeddingTable(
                f"{name}.text_gates.{column}", (unit_count, cardinality), "statistic", partial(sample_signs, magnitude)
            )
            for column, (cardinality, magnitude) in enumerate(zip(cardinalities, magnitudes, strict=True))
        ]
        self.parameters = [*self.tables]

    def record_offsets(self, tile: Tile) -> Array:
        """Record the lookup of `Tile.category_codes`, and return the (columns, units, width) buffer of offsets."""
        offsets = tile.allocate_buffer(len(self.tables), *self.shape)
        tile.record(fill_zeros, offsets.ravel())
        for table, codes, column_offsets in zip(self.tables, tile.category_codes, offsets, strict=True):
            tile.record(add_table_rows, tile.get_value(table).T, codes, column_offsets)
        return offsets

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        offsets = self.record_offsets(tile)
        outputs = tile.allocate_buffer(*self.shape)
        tile.record(apply_gates, inputs, offsets, outputs)
        return outputs, lambda d_outputs, d_inputs: tile.record(apply_gates, d_outputs, offsets, d_inputs)
