"""Passes over a dataset without weight updates: prediction, and the full-batch loss with its gradient."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset, Dataset
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.tape import Placeholder
from nntrain.layers.tile import Tile
from nntrain.network.batch_loader import BatchLoader
from nntrain.network.executor import DEFAULT_TILE_WIDTH, Executor, choose_thread_count
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.resources import get_core_count
from nntrain.rng import make_rng

MAX_BATCH_MACS = 1 << 31  # per call into the engine, so that signals are handled within tens of milliseconds
MAX_BATCH_ROWS = 1 << 16  # keeps the float32 sum of a batch's gradients accurate
BATCH_ROW_MULTIPLE = 1024
# One register block of the GEMM, whose inputs are then contiguous. With 8 lanes, that is 20% faster than 64 rows.
PREDICTION_TILE_WIDTH = 3 * LANES if LANES == 8 else DEFAULT_TILE_WIDTH

# Bounds on a batch with batch normalization, which holds the activations of all its rows in memory.
MIN_BATCH_NORM_ROWS = 64
MAX_BATCH_NORM_ROWS = 4096
MAX_BATCH_NORM_ACTIVATIONS = 1 << 24

THREAD_WAKE_COST = 16  # the cost of waking a thread, as a multiple of the cost of a barrier
MIN_MACS_FOR_THREAD_PER_TILE = 10_000_000  # per row; a single tile then takes far longer than waking a thread
LOSS_SUM_STRIDE = 8  # in float64 words; prevents false sharing between the loss sums of different threads


def compute_batch_boundaries(macs_per_row: int, row_count: int) -> Array:
    """Return boundaries that split `row_count` rows into batches, limited by `MAX_BATCH_MACS` multiply-adds."""
    multiples = max(MAX_BATCH_MACS // macs_per_row // BATCH_ROW_MULTIPLE, 1)
    batch_size = min(MAX_BATCH_ROWS, multiples * BATCH_ROW_MULTIPLE)
    return np.array([*range(0, row_count, batch_size), row_count])


class Predictor:
    """Maps an `ArrayDataset` to a column-major (rows, outputs) array, which by default holds the logits.

    `record_outputs(tile, inputs)` replaces the forward pass with another computation. `pass_count` is the cost of that
    computation, in forward passes of `network`. `record_inputs(loader)` returns the buffer of `inputs`.
    """

    def __init__(
        self,
        network: Network,
        threads: int | None = None,
        record_outputs: Callable[[Tile, Array], Array] | None = None,
        pass_count: int = 1,
        record_inputs: Callable[[BatchLoader], Array] = BatchLoader.load_inputs,
    ) -> None:
        self.network = network
        self.max_threads = threads or get_core_count()
        self.pass_count = pass_count
        self._record_inputs = record_inputs
        self._record_outputs = record_outputs
        self._output = Placeholder(network.dtype, 2)
        self._output_count = 0  # unknown until the first tile is recorded
        self._executors: dict[tuple[int, int], Executor] = {}  # by (batch size, thread count)
        self._planned_row_count = 0

    def __call__(self, dataset: ArrayDataset) -> Array:
        row_count = len(dataset)
        if row_count == 0:
            return np.empty((0, self._output_count or self.network.head.logit_count), self.network.dtype)
        if row_count != self._planned_row_count:
            self._plan_batches(row_count)
        self._executor.load_batches(dataset, self._boundaries)
        outputs = np.empty((row_count, self._output_count), self._output.dtype, order="F")
        self._output.bind(outputs)
        for batch_index in range(len(self._boundaries) - 1):
            self._executor.run_batches(batch_index, batch_index + 1)
        return outputs

    def _plan_batches(self, row_count: int) -> None:
        """Select the executor and the batch boundaries for a dataset of `row_count` rows."""
        amortized_row_count = self.pass_count * row_count // THREAD_WAKE_COST
        if self.network.mac_count > MIN_MACS_FOR_THREAD_PER_TILE:
            amortized_row_count = row_count
        thread_count = choose_thread_count(self.network, amortized_row_count, self.max_threads)
        # The kernels for one row round differently from those for a batch. Only an image gains enough from them.
        if row_count == 1 and self.network.is_spatial and not self.network.is_batch_invariant:
            rows_per_thread = 1
        elif row_count <= LANES:
            rows_per_thread = LANES
        else:
            rows_per_thread = PREDICTION_TILE_WIDTH
        batch_size = rows_per_thread * thread_count
        key = (batch_size, thread_count)
        if key not in self._executors:
            self._executors[key] = Executor(self.network, batch_size, thread_count, self._record_tile)
        self._executor = self._executors[key]
        self._boundaries = compute_batch_boundaries(self.pass_count * self.network.mac_count, row_count)
        self._planned_row_count = row_count

    def _record_tile(self, tile: Tile, loader: BatchLoader) -> None:
        inputs = self._record_inputs(loader)
        if self._record_outputs:
            outputs = self._record_outputs(tile, inputs)
        else:
            outputs, _ = self.network.body.forward(replace(tile, is_forward_only=True), inputs)
        if not self._output_count:
            self._output = Placeholder(outputs.dtype, 2)
            self._output_count = outputs.size // tile.width
        loader.store_outputs(outputs, self._output)


class Objective:
    """Maps a weight vector to the mean loss over `dataset` and its gradient. A call sets the weights of `network`.

    With `training`, every call samples the same dropout masks and transformations. Batch normalization then treats
    `dataset` as one batch or, if `dataset` is too large, as a fixed set of random batches.

    With `freeze_gates`, ReLU masks and max pooling indices are fixed by the weights at construction.
    """

    def __init__(
        self,
        network: Network,
        dataset: Dataset,
        loss: Loss | None = None,
        threads: int | None = None,
        training: bool = True,
        freeze_gates: bool = False,
    ) -> None:
        self.network = network
        self.dataset = dataset
        self.loss = loss or Loss()
        self._uses_batch_statistics = training and network.uses_batch_statistics
        self._batch_size = len(dataset)
        if self._uses_batch_statistics:
            max_rows_in_memory = max(MAX_BATCH_NORM_ACTIVATIONS // network.activation_count, MIN_BATCH_NORM_ROWS)
            self._batch_size = min(len(dataset), MAX_BATCH_NORM_ROWS, max_rows_in_memory)
        self._gate_storage = network.storage.copy() if freeze_gates else None
        thread_count = choose_thread_count(network, self._batch_size // THREAD_WAKE_COST, threads or get_core_count())
        self._loss_sums = allocate_aligned_zeros((thread_count, LOSS_SUM_STRIDE), np.float64)
        self.executor = Executor(network, self._batch_size, thread_count, self._record_tile, training=training)
        self._loaded_batch_sizes: list[int] | None = None  # set if `dataset` is a single chunk, which stays loaded

    def __call__(self, vector: Array) -> tuple[float, Array]:
        self.network.set_parameter_vector(vector)
        self._loss_sums[:] = 0
        gradient = np.zeros(self.network.trainable_size)
        row_count = len(self.dataset)
        for batch_index, batch_size in self._iter_batches():
            self.executor.run_batches(batch_index, batch_index + 1)
            for thread_gradient in self.executor.gradients:
                if batch_size == row_count:
                    gradient += thread_gradient
                else:
                    gradient += np.float64(batch_size / row_count) * thread_gradient
        return float(self._loss_sums.sum()) / row_count, gradient[self.network.storage_indices]

    def update_running_stats(self) -> None:
        """Set the running statistics of batch normalization to the averages over `dataset` at the current weights."""
        if not self._uses_batch_statistics:
            return
        rows_seen = 0
        for batch_index, batch_size in self._iter_batches():
            rows_seen += batch_size
            self.executor.momentum[0] = batch_size / rows_seen
            self.executor.run_batches(batch_index, batch_index + 1)
        self.executor.momentum[0] = 0

    def _iter_batches(self) -> Iterator[tuple[int, int]]:
        """Load each chunk of the dataset into the executor, and yield the index and size of each batch in the chunk."""
        if self._loaded_batch_sizes is not None:
            yield from enumerate(self._loaded_batch_sizes)
            return
        shuffle_rng = make_rng(0, "batch norm") if self._batch_size < len(self.dataset) else None
        for chunk_index, chunk in enumerate(self.dataset.iter_chunks(shuffle_rng)):
            if self._uses_batch_statistics:
                batch_count = ceil_div(len(chunk), self._batch_size)
                boundaries = np.arange(batch_count + 1) * len(chunk) // batch_count
            else:
                boundaries = compute_batch_boundaries(self.network.mac_count, len(chunk))
            self.executor.load_batches(chunk, boundaries, self.loss.get_sample_weights(chunk), rng_key=chunk_index)
            batch_sizes = np.diff(boundaries).tolist()
            if len(chunk) == len(self.dataset):
                self._loaded_batch_sizes = batch_sizes
            yield from enumerate(batch_sizes)

    def _record_tile(self, tile: Tile, loader: BatchLoader) -> None:
        self.loss.record_backpropagation(self.network, tile, loader, self._loss_sums[tile.thread], self._gate_storage)
