"""Dropout of whole input columns, so that a network cannot rely on a chance pattern in a few of them."""

from nntrain.dataset import Array
from nntrain.engine.language import Scalars, Vectors, where
from nntrain.engine.random import sample_uniform
from nntrain.layers.dropout import Dropout
from nntrain.layers.tile import Tile


def apply_column_dropout(
    inputs: Vectors, columns: Scalars, rng_keys: Vectors, salt: int, rate: float, outputs: Vectors
) -> None:
    """Apply inverted dropout with one mask for all units that have the same entry in `columns`."""
    scale = 1 / (1 - rate)
    for unit in range(len(inputs)):
        for n in range(len(rng_keys)):
            is_dropped = sample_uniform(inputs, rng_keys[n], salt + columns[unit]) < rate
            outputs[unit, n] = where(is_dropped, 0, scale * inputs[unit, n])


class ColumnDropout(Dropout):
    """Drops all units of a column together. `columns` has the column index of each unit."""

    def __init__(self, name: str, columns: Array, rate: float) -> None:
        super().__init__(name, columns.shape, rate)
        self.columns = columns

    def _record_mask(self, tile: Tile, source: Array, out: Array) -> None:
        tile.record(apply_column_dropout, source, self.columns, tile.rng_keys, self.salt, self.rate, out)
