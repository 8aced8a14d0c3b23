"""A data-parallel gradient descent step.

Each thread runs the forward and backward passes on its part of the batch, and then updates its slice of the weights.
The gradient of a large dense layer is divided by units instead: see `sharding`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.engine.buffers import ALIGNMENT, allocate_aligned_zeros, get_partition
from nntrain.engine.language import Scalars
from nntrain.engine.tape import Placeholder
from nntrain.engine.thread_group import ThreadGroup
from nntrain.layers.parameters import Parameter
from nntrain.layers.tile import Tile
from nntrain.network.batch_loader import STEP, BatchLoader
from nntrain.network.executor import Executor, choose_thread_count
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.optimizers.first_order import COEFFICIENT_COUNT, Optimizer
from nntrain.optimizers.updates import (
    add_lazy_squared_norm,
    apply_dense_update,
    apply_lazy_update,
    compute_clip_factor,
    compute_squared_norm,
)
from nntrain.stored_format import TrainStepState
from nntrain.training.sharding import ShardedGradient, select_sharded_layers

MIN_BATCH_NORM_MOMENTUM = 0.1
MIN_BATCH_NORM_CAPACITY = 3  # with a batch size of 2, `BatchSampler` adds an odd row to another batch
FLOAT64S_PER_CACHE_LINE = 8


def decay_batch_norm_momentum(momentum: Scalars) -> None:
    """Advance `momentum[0]` along the sequence 1, 1/2, 1/3, ..., down to `MIN_BATCH_NORM_MOMENTUM`.

    The running statistics therefore start as cumulative averages, which do not depend on their initial values.
    """
    momentum[0] = max(momentum[0] / (1 + momentum[0]), MIN_BATCH_NORM_MOMENTUM)


@dataclass(frozen=True)
class UpdateSettings:
    """The hyperparameters of a weight update. Both mappings are keyed by parameter name."""

    optimizer: Optimizer
    clip_norm: float | None = None
    weight_decays: Mapping[str, float] = field(default_factory=dict)
    learning_rate_multipliers: Mapping[str, float] = field(default_factory=dict)

    def get_hyperparameters(self, parameter: Parameter) -> tuple[float, float]:
        """Return the weight decay and the learning rate multiplier of `parameter`."""
        return self.weight_decays.get(parameter.name, 0), self.learning_rate_multipliers.get(parameter.name, 1)


class TrainStep:
    """Records the forward pass, the backward pass and the weight update, for `executor` to replay on each batch.

    `loss_sums[thread, 0]` accumulates the loss of the rows that `thread` has processed.
    """

    def __init__(
        self, network: Network, loss: Loss, settings: UpdateSettings, batch_size: int, max_threads: int
    ) -> None:
        self.network = network
        self.loss = loss
        self.settings = settings
        if network.uses_batch_statistics:
            batch_size = max(batch_size, MIN_BATCH_NORM_CAPACITY)
        thread_count = choose_thread_count(network, batch_size, max_threads)
        # Clipping needs the whole gradient before the first update, and tangent propagation has two backward passes.
        can_shard = not (settings.clip_norm or loss.tangents)
        sharded_layers = select_sharded_layers(network, batch_size) if can_shard else []
        self.executor = Executor(
            network,
            batch_size,
            thread_count,
            self._record_gradient,
            self._record_update,
            training=True,
            needs_single_round=bool(sharded_layers),
        )
        self._sharded_gradients = {
            layer.weight: ShardedGradient(layer, self.executor.tiling, batch_size, network.dtype)
            for layer in sharded_layers
        }
        self.executor.momentum[0] = 1
        self.moments = allocate_aligned_zeros(
            (len(settings.optimizer.moment_names), network.trainable_size), network.dtype
        )
        # Each thread's accumulator has its own cache line, to avoid false sharing.
        self.loss_sums = allocate_aligned_zeros((thread_count, FLOAT64S_PER_CACHE_LINE), np.float64)
        self._squared_norms = allocate_aligned_zeros((thread_count, FLOAT64S_PER_CACHE_LINE), np.float64)
        self._coefficients = Placeholder(network.dtype, 2)

    def load_batches(
        self, dataset: ArrayDataset, boundaries: Array, learning_rates: Array, completed_steps: int, rng_key: int
    ) -> None:
        """Prepare one step per batch: step i uses `learning_rates[i]` and rows `boundaries[i]:boundaries[i + 1]`."""
        self.executor.load_batches(dataset, boundaries, self.loss.get_sample_weights(dataset), rng_key)
        step_numbers = np.arange(completed_steps + 1.0, completed_steps + len(boundaries))
        columns = self.settings.optimizer.compute_coefficients(learning_rates, step_numbers)
        coefficients = np.zeros((len(learning_rates), COEFFICIENT_COUNT), self.network.dtype)
        for column_index, values in columns.items():
            coefficients[:, column_index] = values
        self._coefficients.bind(coefficients)

    def state_dict(self) -> TrainStepState:
        named_moments = zip(self.settings.optimizer.moment_names, self.moments, strict=True)
        return {
            "moments": {name: self.network.gather_trainable(moment) for name, moment in named_moments},
            "errors": self.loss_sums[:, 0].copy(),
            "blend": float(self.executor.momentum[0]),
        }

    def load_state_dict(self, state: TrainStepState) -> None:
        """Restore `state`, which may have been saved with a different thread count."""
        for name, moment in zip(self.settings.optimizer.moment_names, self.moments, strict=True):
            moment[self.network.storage_indices] = state["moments"][name]
        self.executor.momentum[0] = state["blend"]
        stored_loss_sums = state["errors"]
        thread_indices = np.arange(len(stored_loss_sums)) % len(self.loss_sums)
        self.loss_sums[:] = 0
        np.add.at(self.loss_sums[:, 0], thread_indices, stored_loss_sums)

    def _record_gradient(self, tile: Tile, loader: BatchLoader) -> None:
        for weight, gradient in self._sharded_gradients.items():
            tile.deferred_factors[weight] = gradient.get_tile_factors(tile.index)
        self.loss.record_backpropagation(self.network, tile, loader, self.loss_sums[tile.thread])

    def _record_update(self, thread_group: ThreadGroup, thread: int) -> None:
        """Record gradient clipping and the update, for the slices of the weights and the table rows of `thread`."""
        tape = thread_group.tapes[thread]
        gradients = self.executor.gradients
        is_shared = len(thread_group.tapes) > 1
        clip_factor = np.ones(1, self.network.dtype)

        def get_update_arguments(parameter: Parameter, span: slice, values: Array, scale: Array) -> tuple[object, ...]:
            return (
                self.settings.optimizer.update_rule,
                self.network.storage[span],
                values,
                self.moments[:, span],
                *self.settings.get_hyperparameters(parameter),
                self._coefficients,
                self.executor.cursors[thread, STEP:],
                scale,
            )

        thread_group.record_barrier(tape)
        if self.settings.clip_norm:
            self._record_clip_factor(thread_group, thread, clip_factor)
        for weight, gradient in self._sharded_gradients.items():
            for block in gradient.record_blocks(tape, thread):
                tape.record(apply_dense_update, *get_update_arguments(weight, *block), is_shared)
        for parameter, span in self._iter_dense_spans(thread):
            arguments = get_update_arguments(parameter, span, gradients[:, span], clip_factor)
            tape.record(apply_dense_update, *arguments, is_shared)
        for table in self.network.lazy_tables:
            arguments = get_update_arguments(table, table.span, gradients[:, table.span], clip_factor)
            tape.record(apply_lazy_update, *arguments, thread, *self.executor.touched_rows[table])
        if self.network.uses_batch_statistics and thread == 0:
            tape.record(decay_batch_norm_momentum, self.executor.momentum)
        thread_group.record_barrier(tape)

    def _record_clip_factor(self, thread_group: ThreadGroup, thread: int, clip_factor: Array) -> None:
        tape = thread_group.tapes[thread]
        gradients = self.executor.gradients
        tables = self.network.lazy_tables
        squared_norm = self._squared_norms[thread]
        span = self._get_thread_span(0, tables[0].offset if tables else self.network.trainable_size, thread)
        tape.record(compute_squared_norm, gradients[:, span], squared_norm)
        for table in tables:
            touched_rows = self.executor.touched_rows[table]
            tape.record(add_lazy_squared_norm, gradients[:, table.span], squared_norm, thread, *touched_rows)
        thread_group.record_barrier(tape)
        tape.record(compute_clip_factor, self._squared_norms, self.settings.clip_norm, clip_factor)

    def _iter_dense_spans(self, thread: int) -> Iterator[tuple[Parameter, slice]]:
        """Yield the first parameter and the slice of `thread` for each run of parameters that are updated alike."""

        def get_key(parameter: Parameter) -> tuple[float, float] | None:
            return None if parameter in self._sharded_gradients else self.settings.get_hyperparameters(parameter)

        parameters = [parameter for parameter in self.network.parameters if parameter not in self.network.lazy_tables]
        for key, group in groupby(parameters, get_key):
            run = list(group)
            if key is not None:
                yield run[0], self._get_thread_span(run[0].offset, run[-1].span.stop, thread)

    def _get_thread_span(self, start: int, stop: int, thread: int) -> slice:
        blocks = get_partition((stop - start) // ALIGNMENT, self.executor.tiling.thread_count, thread)
        return slice(start + blocks.start * ALIGNMENT, start + blocks.stop * ALIGNMENT)
