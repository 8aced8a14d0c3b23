"""Training with a first-order optimizer, at any batch size from one example to the whole dataset."""

import math
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset, Dataset, LazyDataset, copy_rows
from nntrain.engine.ops.shuffle import shuffle_in_place
from nntrain.engine.random import GOLDEN_RATIO_32
from nntrain.errors import ConfigError
from nntrain.optimizers.schedules import ReduceOnPlateau, Schedule
from nntrain.rng import make_rng
from nntrain.stored_format import MinibatchMethodState
from nntrain.training.train_step import TrainStep

SLICE_SECONDS = 0.05  # the target duration of a time slice: the steps between two progress events

# Conservative estimates, in multiply-accumulate operations, from which the first time slice is sized.
MIN_MACS_PER_SECOND = 2e9
STEP_OVERHEAD_MACS = 1e4


class BatchSampler(NamedTuple):
    """Orders the rows of an epoch and splits them into batches.

    `equal_sizes` balances the batch sizes for batch norm, whose statistics would be noisy in a small last batch.
    """

    batch_size: int
    sampling: Literal["shuffled", "in_order", "with_replacement"] = "shuffled"
    equal_sizes: bool = False

    def get_boundaries(self, row_count: int) -> Array:
        """Return the start offset of each batch, followed by `row_count`."""
        batch_count = ceil_div(row_count, self.batch_size)
        if self.equal_sizes:
            batch_count = max(min(batch_count, row_count // 2), 1)
            return np.arange(batch_count + 1) * row_count // batch_count
        return np.minimum(np.arange(batch_count + 1) * self.batch_size, row_count)

    def iter_chunks(self, dataset: Dataset, rng: np.random.Generator) -> Iterator[ArrayDataset]:
        """Yield the in-memory chunks of `dataset`, each with its rows ordered according to `sampling`."""
        for chunk in dataset.iter_chunks(None if self.sampling == "in_order" else rng):
            if self.batch_size >= len(dataset) > len(chunk):
                raise ConfigError(
                    f"a full batch of {len(dataset):,} rows does not fit in memory",
                    ("training", "batch_size"),
                    hint="set a smaller training.batch_size, or use the optimizer 'lbfgs'",
                )
            if self.sampling == "with_replacement":
                yield replace(chunk, row_indices=rng.choice(chunk.row_indices, len(chunk)))
            else:
                yield chunk

    def iter_lazy_chunks(self, dataset: LazyDataset, rng: np.random.Generator) -> Iterator[tuple[ArrayDataset, Array]]:
        """Yield the batches that `dataset` would have in memory, in chunks of whole batches with their boundaries."""
        [rows] = self.iter_chunks(dataset.rows, rng)
        boundaries = self.get_boundaries(len(rows))
        batch_count = max(1, dataset.chunk_row_count // self.batch_size)
        for first_batch in range(0, len(boundaries) - 1, batch_count):
            chunk_boundaries = boundaries[first_batch : first_batch + batch_count + 1]
            start = chunk_boundaries[0]
            yield copy_rows(rows.take(np.arange(start, chunk_boundaries[-1]))), chunk_boundaries - start


class MinibatchMethod:
    """A `TrainingMethod` that runs `train_step` on each batch of `dataset`.

    The row order and the dropout masks of an epoch are derived from `seed`, so resuming needs only the step counts.
    """

    stop_reason: str | None = None

    def __init__(
        self, train_step: TrainStep, dataset: Dataset, sampler: BatchSampler, schedule: Schedule, seed: int
    ) -> None:
        self.train_step = train_step
        self.dataset = dataset
        self.sampler = sampler
        self.schedule = schedule
        self.seed = seed
        self.learning_rate: float | None = schedule.learning_rate
        self.steps_before_epoch = 0
        self.steps_into_epoch = 0
        self.max_steps = sys.maxsize  # in all epochs; reaching it ends the current epoch
        macs_per_step = train_step.network.mac_count * sampler.batch_size + STEP_OVERHEAD_MACS
        self._steps_per_slice = max(1, int(SLICE_SECONDS * MIN_MACS_PER_SECOND / macs_per_step))

    def run_epoch(self, completed_epochs: int) -> Generator[float, None, float]:
        row_count = len(self.dataset)
        shuffle_rng = make_rng(self.seed, "shuffle", completed_epochs)
        rng_key = self._make_rng_key(completed_epochs)
        row_offset = step_offset = 0  # of the current chunk within the epoch
        for chunk, boundaries in self._iter_epoch_chunks(shuffle_rng):
            step_count = len(boundaries) - 1
            learning_rates = self.schedule.compute_rates(completed_epochs + (row_offset + boundaries) / row_count)
            # A lazy dataset continues the keys of `derive_rng_keys`, so that it trains exactly as in memory.
            key_offset = step_offset * GOLDEN_RATIO_32 if isinstance(self.dataset, LazyDataset) else row_offset
            self.train_step.load_batches(
                chunk, boundaries, learning_rates, self.steps_before_epoch + step_offset, rng_key + key_offset
            )
            while (start_step := self.steps_into_epoch - step_offset) < step_count:
                remaining_steps = self.max_steps - self.steps_before_epoch - self.steps_into_epoch
                if remaining_steps <= 0:
                    self.learning_rate = float(learning_rates[start_step])
                    return self._end_epoch(int(row_offset + boundaries[start_step]))
                stop_step = self._run_time_slice(start_step, min(step_count, start_step + remaining_steps))
                if not math.isfinite(self.train_step.loss_sums.sum()):
                    return math.nan
                completed_rows = row_offset + boundaries[stop_step]
                if completed_rows < row_count:
                    yield completed_rows / row_count
            row_offset += len(chunk)
            step_offset += step_count
            self.learning_rate = float(learning_rates[-1])
        return self._end_epoch(row_count)

    def observe_score(self, score: float) -> None:
        if self.schedule.plateau:
            self.schedule.plateau.observe_score(score)

    def state_dict(self) -> MinibatchMethodState:
        plateau = self.schedule.plateau
        return {
            "steps": self.steps_before_epoch,
            "steps_into_epoch": self.steps_into_epoch,
            "plateau": plateau.state_dict() if plateau else None,
            **self.train_step.state_dict(),
        }

    def load_state_dict(self, state: MinibatchMethodState) -> None:
        self.steps_before_epoch = state["steps"]
        self.steps_into_epoch = state["steps_into_epoch"]
        self.schedule.plateau = ReduceOnPlateau.from_state_dict(state["plateau"]) if state["plateau"] else None
        self.train_step.load_state_dict(state)

    def _end_epoch(self, row_count: int) -> float:
        """Reset the counters of an epoch that trained on `row_count` rows, and return its mean loss."""
        mean_loss = float(self.train_step.loss_sums.sum()) / max(row_count, 1)
        self.train_step.loss_sums[:] = 0
        self.steps_before_epoch += self.steps_into_epoch
        self.steps_into_epoch = 0
        return mean_loss

    def _make_rng_key(self, completed_epochs: int) -> int:
        """Return the epoch's 32-bit key for dropout and augmentation, or 0 if training uses neither."""
        if self.train_step.network.is_stochastic or self.train_step.loss.is_stochastic:
            return int(make_rng(self.seed, "masks", completed_epochs).integers(1 << 32))
        return 0

    def _iter_epoch_chunks(self, rng: np.random.Generator) -> Iterator[tuple[ArrayDataset, Array]]:
        """Yield each chunk of one epoch with its batch boundaries."""
        if isinstance(self.dataset, LazyDataset):
            return self.sampler.iter_lazy_chunks(self.dataset, rng)
        return ((chunk, self.sampler.get_boundaries(len(chunk))) for chunk in self._get_epoch_chunks(rng))

    def _get_epoch_chunks(self, rng: np.random.Generator) -> Iterable[ArrayDataset]:
        """Return the chunks of one epoch, with their rows in training order.

        An in-memory dataset is shuffled in one reused buffer. Allocating a buffer in each epoch, on varying threads,
        would fragment the heap.
        """
        if not isinstance(self.dataset, ArrayDataset) or self.sampler.sampling != "shuffled":
            return self.sampler.iter_chunks(self.dataset, rng)
        self._shuffle_buffer[:] = self.dataset.row_indices
        shuffle_in_place(self._shuffle_buffer, rng)
        return [replace(self.dataset, row_indices=self._shuffle_buffer)]

    @cached_property
    def _shuffle_buffer(self) -> Array:
        return np.empty(len(self.dataset), np.int64)

    def _run_time_slice(self, start_step: int, step_count: int) -> int:
        """Run the chunk's steps from `start_step` for about `SLICE_SECONDS`, and return the index of the next step.

        The slice boundaries depend on timing, but do not affect the result.
        """
        stop_step = min(start_step + self._steps_per_slice, step_count)
        start_time = time.perf_counter()
        self.train_step.executor.run_batches(start_step, stop_step)
        elapsed_seconds = time.perf_counter() - start_time
        self._steps_per_slice = max(1, int((stop_step - start_step) * SLICE_SECONDS / elapsed_seconds))
        self.steps_into_epoch += stop_step - start_step
        return stop_step
