"""Splits batches into tiles, assigns the tiles to threads, and records the loops over both."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakMethod

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars
from nntrain.engine.ops.elementwise import sum_partials
from nntrain.engine.ops.lookup import TouchedRows
from nntrain.engine.ops.matmul import ACCUMULATE
from nntrain.engine.tape import Placeholder, Tape
from nntrain.engine.thread_group import ThreadGroup
from nntrain.layers.tile import BatchSums, Tile
from nntrain.network.batch_loader import (
    BATCH_START,
    BATCH_STOP,
    RNG_KEY,
    ROUND_OFFSET,
    STEP,
    STOP_STEP,
    BatchLoader,
    BatchSource,
)
from nntrain.network.network import Network

MIN_MACS_PER_THREAD = 250_000  # per step; with fewer multiply-adds, another thread costs more time than it saves
MAX_GRADIENT_BYTES = 1 << 30  # limits the threads, each of which has its own copy of the gradient
MIN_THREAD_LIMIT = 16  # the limit for a gradient of any size
DEFAULT_TILE_WIDTH = 64  # efficient for every matmul; used by passes without a configured batch size
MAX_TILE_WIDTH = 112
MAX_TILE_ACTIVATIONS = 1 << 22  # a network with more activations per tile uses narrower tiles
TILE_OVERHEAD_LANES = 8  # reading the weights once more costs about as much as this many lanes
CURSOR_STRIDE = 16  # in int64 words; prevents false sharing between the cursors of different threads


def begin_step(cursor: Scalars, boundaries: Scalars, accumulate: Scalars) -> None:
    """Point `cursor` at the first round of the current batch, which overwrites the gradient."""
    cursor[BATCH_START] = boundaries[cursor[STEP]]
    cursor[BATCH_STOP] = boundaries[cursor[STEP] + 1]
    cursor[ROUND_OFFSET] = 0
    accumulate[0] = 0


def advance_round(cursor: Scalars, round_size: int, tile_offset: int, accumulate: Scalars) -> bool:
    """Move `cursor` to the next round of tiles, and return whether the tile at `tile_offset` has any rows left."""
    cursor[ROUND_OFFSET] += round_size
    accumulate[0] = 1
    return cursor[BATCH_START] + cursor[ROUND_OFFSET] + tile_offset < cursor[BATCH_STOP]


def advance_step(cursor: Scalars) -> bool:
    """Move `cursor` to the next batch, and return whether that batch is before the stop index."""
    cursor[STEP] += 1
    return cursor[STEP] < cursor[STOP_STEP]


def choose_thread_count(network: Network, batch_size: int, core_count: int) -> int:
    """Return the largest thread count up to `core_count` with a full SIMD vector and the minimum MACs per thread."""
    step_mac_count = batch_size * network.mac_count
    gradient_bytes = max(network.trainable_size, 1) * network.dtype.itemsize
    thread_limit = max(MIN_THREAD_LIMIT, MAX_GRADIENT_BYTES // gradient_bytes)
    return max(1, min(core_count, thread_limit, batch_size // LANES, step_mac_count // MIN_MACS_PER_THREAD))


class Tiling(NamedTuple):
    """The division of a batch into rounds, in each of which every thread runs `tiles_per_thread` tiles."""

    thread_count: int
    width: int
    tiles_per_thread: int


def choose_tiling(network: Network, batch_size: int, thread_count: int, needs_single_round: bool) -> Tiling:
    """Return the minimum-cost tiling of `batch_size` rows."""
    rows_per_thread = ceil_div(batch_size, thread_count)
    if network.is_spatial:
        max_width = LANES
    else:
        max_width = max(LANES, min(MAX_TILE_WIDTH, MAX_TILE_ACTIVATIONS // network.activation_count))

    def estimate_cost(width: int) -> int:
        """Return the cost per thread, in lanes, of tiles of `width` lanes, including the padding lanes."""
        return ceil_div(rows_per_thread, width) * (width + TILE_OVERHEAD_LANES)

    width = min(range(LANES, max_width + 1, LANES), key=estimate_cost)
    return Tiling(thread_count, width, ceil_div(rows_per_thread, width) if needs_single_round else 1)


class Executor:
    """Runs a recorded computation over batches of up to `batch_size` rows.

    `record_tile(tile, loader)` records the computation for one tile, and `record_step_end(group, thread_index)` records
    the computation of each thread after its last tile of a step. After a step, gradients[t] holds the partial
    gradient of thread t. momentum[0] is the weight of a batch in the running statistics. With `needs_single_round`, and
    for batch norm in training, every tile of a batch has its own buffers.
    """

    def __init__(
        self,
        network: Network,
        batch_size: int,
        thread_count: int,
        record_tile: Callable[[Tile, BatchLoader], None],
        record_step_end: Callable[[ThreadGroup, int], None] | None = None,
        training: bool = False,
        needs_single_round: bool = False,
    ) -> None:
        self.network = network
        self.batch_size = batch_size
        self.training = training
        needs_single_round |= training and network.uses_batch_statistics
        self.tiling = choose_tiling(network, batch_size, thread_count, needs_single_round)
        self.gradients = allocate_aligned_zeros((thread_count, network.trainable_size), network.dtype)
        self.touched_rows = {
            table: TouchedRows.allocate(thread_count, table.entry_count) for table in network.trainable_tables
        }
        self.cursors = allocate_aligned_zeros((thread_count, CURSOR_STRIDE), np.int64)
        self.momentum = np.zeros(1)
        self._record_tile_ref = _make_callback_ref(record_tile)
        self._record_step_end_ref = _make_callback_ref(record_step_end)
        self._boundaries = Placeholder(np.int64, 1)
        self._recordings: dict[np.dtype, tuple[BatchSource, ThreadGroup]] = {}  # by the dtype of the numeric inputs

    def load_batches(
        self, dataset: ArrayDataset, boundaries: Array, sample_weights: Array | None = None, rng_key: int = 0
    ) -> None:
        """Bind `dataset`, where batch i is row_indices[boundaries[i] : boundaries[i + 1]]. `rng_key` seeds the RNG."""
        dtype = dataset.numeric.dtype
        if dtype not in self._recordings:
            source = BatchSource(self.network, dtype)
            self._recordings[dtype] = source, self._record_threads(source)
        source, self._thread_group = self._recordings[dtype]
        source.bind_dataset(dataset, sample_weights)
        self._boundaries.bind(boundaries)
        self.cursors[:, RNG_KEY] = rng_key

    def run_batches(self, start: int = 0, stop: int = 1) -> None:
        """Run one step for each loaded batch in range(start, stop)."""
        self.cursors[:, STEP] = start
        self.cursors[:, STOP_STEP] = stop
        self._thread_group.run_tapes()

    def release_buffers(self) -> None:
        """Free the tapes and their activation buffers. The next `load_batches` records them again."""
        self._recordings.clear()
        self._thread_group = ThreadGroup(0)

    def _record_threads(self, source: BatchSource) -> ThreadGroup:
        """Record, for each thread, a loop over steps around a loop over rounds of tiles."""
        tiling = self.tiling
        tile_count = tiling.thread_count * tiling.tiles_per_thread
        group = ThreadGroup(tiling.thread_count)
        batch_sums = BatchSums(tile_count, tiling.thread_count)
        for thread_index, tape in enumerate(group.tapes):
            cursor = self.cursors[thread_index]
            accumulate = allocate_aligned_zeros((1,), np.int64)
            first_index = thread_index * tiling.tiles_per_thread
            # Only the first tile of a thread may overwrite the thread's gradient.
            tiles = [self._record_tile(source, batch_sums, first_index, thread_index, accumulate)]
            for index in range(first_index + 1, first_index + tiling.tiles_per_thread):
                tiles.append(self._record_tile(source, batch_sums, index, thread_index, ACCUMULATE))
            round_size = tile_count * tiling.width
            with tape.repeat_while(advance_step, cursor):
                tape.record(begin_step, cursor, self._boundaries, accumulate)
                with tape.repeat_while(advance_round, cursor, round_size, first_index * tiling.width, accumulate):
                    _interleave_stages(group, tape, tiles)
                if record_step_end := self._record_step_end_ref():
                    record_step_end(group, thread_index)
        return group

    def _record_tile(
        self, source: BatchSource, batch_sums: BatchSums, index: int, thread_index: int, accumulate: Array
    ) -> Tile:
        width = self.tiling.width
        tile = Tile(
            index=index,
            thread=thread_index,
            width=width,
            max_examples=min(width, self.batch_size),
            training=self.training,
            storage=self.network.storage,
            gradients=self.gradients[thread_index],
            accumulate=accumulate,
            touched_rows=self.touched_rows,
            category_codes=allocate_aligned_zeros((len(self.network.category_widths), width), np.int32),
            token_bags=source.allocate_token_bags(width),
            log_exposures=allocate_aligned_zeros((width,), self.network.dtype),
            valid_mask=allocate_aligned_zeros((width,), self.network.dtype),
            rng_keys=allocate_aligned_zeros((width,), np.uint32),
            momentum=self.momentum if index == 0 else None,
            batch_sums=batch_sums,
            column_inputs=source.allocate_column_inputs(width),
        )
        record_tile = self._record_tile_ref()
        record_tile(tile, BatchLoader(source, tile, self.cursors[thread_index], index * width))
        return tile


def _make_callback_ref(callback: Any) -> Callable[[], Any]:
    """Return a reference to `callback`, which is weak if `callback` is a bound method.

    The method's instance owns the executor, so a strong reference would form a cycle and keep the buffers of both
    allocated until the next garbage collection.
    """
    if isinstance(callback, MethodType):
        return WeakMethod(callback)
    return lambda: callback


def _interleave_stages(group: ThreadGroup, tape: Tape, tiles: list[Tile]) -> None:
    """Append one thread's `tiles` to `tape` stage by stage, with a barrier and a batch reduction between stages."""
    first_tile = tiles[0]
    sums = first_tile.batch_sums
    for stage in range(len(first_tile.stages)):
        if stage > 0:
            group.record_barrier(tape)
            tape.record(sum_partials, sums.partials[stage - 1], sums.totals[stage - 1][first_tile.thread])
        for tile in tiles:
            tape.extend(tile.stages[stage])
