"""Weight gradients of large dense layers that are divided among threads by units, instead of by examples.

Each tile stores the two factors of such a gradient in buffers that span the batch. After the barrier, each thread
multiplies them for its own units, and updates each block of weights while its gradient is in cache. No thread then
writes a copy of the whole gradient, and no partial gradients are summed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import allocate_aligned_zeros, get_partition, get_row_stride, split_evenly
from nntrain.engine.ops.linear import GradientFactors, allocate_matrix
from nntrain.engine.tape import Tape
from nntrain.layers.dense import Dense
from nntrain.layers.parameters import Parameter
from nntrain.network.executor import Tiling
from nntrain.network.network import Network

MIN_SHARDED_WEIGHTS = 30_000  # a smaller gradient stays in cache anyway
MIN_UNITS_PER_EXAMPLE = 4  # with fewer, reading the inputs of all threads costs as much as summing partial gradients
MIN_SINGLE_EXAMPLE_FEATURES = 48  # with one example, every row of weights is a separate kernel call
MIN_BLOCK_UNITS = 32


class GradientBlock(NamedTuple):
    """The gradient of `storage[span]`, which is `scale[0] * values[0]`."""

    span: slice
    values: Array
    scale: Array


def select_sharded_layers(network: Network, batch_size: int) -> list[Dense]:
    """Return the dense layers of `network` whose weight gradient is faster to compute by units."""

    def is_faster(weight: Parameter) -> bool:
        unit_count, feature_count = weight.shape
        if batch_size == 1:
            return feature_count >= MIN_SINGLE_EXAMPLE_FEATURES
        return weight.size >= MIN_SHARDED_WEIGHTS and unit_count >= MIN_UNITS_PER_EXAMPLE * batch_size

    if network.is_spatial:  # Sharding requires a single round, in which every tile would have its own image buffers.
        return []
    dense_layers = [layer for layer in network.body.iter_layers() if isinstance(layer, Dense)]
    return [layer for layer in dense_layers if layer.weight.trainable and is_faster(layer.weight)]


class ShardedGradient:
    """The weight gradient of `layer`, for batches of up to `batch_size` examples in a single round of `tiling`."""

    def __init__(self, layer: Dense, tiling: Tiling, batch_size: int, dtype: np.dtype) -> None:
        self.weight = layer.weight
        self.tiling = tiling
        self.dtype = dtype
        unit_count, feature_count = layer.weight.shape
        lane_count = tiling.thread_count * tiling.tiles_per_thread * tiling.width
        self._row_stride = get_row_stride(feature_count)
        self._factors = GradientFactors(
            allocate_matrix(unit_count, lane_count, dtype),
            allocate_matrix(lane_count, feature_count, dtype),
            batch_size,
            feature_count,
            layer.precedes_relu,
        )

    def get_tile_factors(self, tile_index: int) -> GradientFactors:
        """Return the part of the factors that the tile `tile_index` stores."""
        width = self.tiling.width
        return self._factors.select_lanes(slice(tile_index * width, (tile_index + 1) * width))

    def record_blocks(self, tape: Tape, thread: int) -> Iterator[GradientBlock]:
        """Record and yield the gradient of the units of `thread` in blocks, each of which overwrites the last."""
        factors = self._factors
        units = get_partition(self.weight.shape[0], self.tiling.thread_count, thread)
        if factors.example_count == 1:  # Each row is a multiple of the inputs, and need not be stored.
            inputs = factors.transposed_inputs[:1]
            for unit in range(units.start, units.stop):
                yield GradientBlock(self._get_span(unit, inputs.size), inputs, factors.d_outputs[unit])
            return
        max_height = max(MIN_BLOCK_UNITS, MIN_UNITS_PER_EXAMPLE * factors.example_count)
        buffer = allocate_aligned_zeros((max_height, self._row_stride), self.dtype)
        for block in split_evenly(units.stop - units.start, max_height):
            rows = slice(units.start + block.start, units.start + block.stop)
            gradient = buffer[: rows.stop - rows.start]
            factors.record_product(tape, rows, gradient)
            span = self._get_span(rows.start, gradient.size)
            yield GradientBlock(span, gradient.reshape(1, -1), np.ones(1, self.dtype))

    def _get_span(self, first_unit: int, length: int) -> slice:
        start = self.weight.offset + first_unit * self._row_stride
        return slice(start, start + length)
