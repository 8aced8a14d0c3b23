"""Trains the networks of one fit as the jobs of an executor, one stage at a time."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from nntrain.config.data_splits import DataSplits
from nntrain.config.member import MemberConfig
from nntrain.config.resolved import ResolvedConfig
from nntrain.dataset import ArrayDataset, LazyDataset
from nntrain.model.ensemble_trainer import EnsembleTrainer, count_networks
from nntrain.model.held_out import HeldOutRows
from nntrain.model.member_trainer import MemberTrainer
from nntrain.model.time_limit.deadline import Deadline
from nntrain.model.time_limit.guard import DeadlineGuard, cut_off_networks, get_iteration_seconds
from nntrain.model.validation_logits import ValidationLogitHistory
from nntrain.search.executors.base import CancellationCallback, Job, JobExecutor, SharedData
from nntrain.stored_format import HistoryRow, MemberTrainerState


class FitInputs(NamedTuple):
    config: ResolvedConfig
    splits: DataSplits


class NetworkTask(NamedTuple):
    """What a worker requires to continue one network from its `state`."""

    member_index: int
    config: MemberConfig
    state: MemberTrainerState
    max_epochs: int
    is_refit: bool
    timeout_seconds: float


class NetworkResult(NamedTuple):
    state: MemberTrainerState
    rows: list[HistoryRow]


class RemoteNetworkTrainer:
    """Implements `runs.plan.Workers` with `executor`. A network's result does not depend on where it trains."""

    def __init__(self, executor: JobExecutor) -> None:
        self.executor = executor
        self._data: SharedData[FitInputs] | None = None

    def configure_workers(self, splits: DataSplits, threads_per_network: int = 1) -> int:
        is_streamed = not isinstance(splits.train, ArrayDataset | LazyDataset)
        self.executor.configure_jobs(threads_per_network, is_streamed, isinstance(splits.train, LazyDataset))
        return self.executor.count_slots()

    def train_networks(
        self,
        guard: DeadlineGuard | None,
        trainer: EnsembleTrainer,
        networks: Sequence[MemberTrainer],
        on_poll: Callable[[], None],
    ) -> None:
        config = trainer.config
        if self._data is None:
            self._data = SharedData(FitInputs(config, trainer.splits))
            self.configure_workers(trainer.splits, max(1, config.threads // count_networks(config)))
        data = self._data
        unfinished = (network for network in networks if not network.trainer.stop_reason)
        queue = deque(sorted(unfinished, key=_estimate_work, reverse=True))
        start_time = monotonic() - trainer.seconds
        trainer.active_trainers = networks

        def create_next_job() -> Job[NetworkResult] | None:
            if not queue:
                return None
            timeout = guard.remaining_stage_seconds * self._get_time_fraction(queue) if guard else math.inf
            network = queue.popleft()
            task = NetworkTask(
                network.member_index,
                network.config,
                network.state_dict(),
                network.trainer.max_epochs,
                network in trainer.refit_trainers,
                timeout,
            )
            return Job(train_network, data, (task,), partial(_load_result, trainer, network))

        def poll_progress() -> None:
            trainer.seconds = monotonic() - start_time
            on_poll()

        if guard:
            guard.delegate_stage()
        self.executor.run_jobs(create_next_job, poll_progress)

    def _get_time_fraction(self, queue: Sequence[MemberTrainer]) -> float:
        """Return the part of the stage's remaining time that the first network of `queue` may use."""
        slot_count = self.executor.count_slots()
        if len(queue) <= slot_count:
            return 1.0
        return min(1.0, slot_count * _estimate_work(queue[0]) / sum(map(_estimate_work, queue)))


def train_network(inputs: FitInputs, task: NetworkTask, callbacks: Sequence[CancellationCallback]) -> NetworkResult:
    """Train the network of `task` to its end, or until its timeout."""
    config, splits = inputs
    deadline = Deadline(task.timeout_seconds)
    network = _build_network(config, splits, task)
    rows: list[HistoryRow] = []
    for _ in network.iter_steps(rows.append):
        for callback in callbacks:
            callback.raise_if_cancelled()
        if deadline.remaining_seconds <= get_iteration_seconds([network]):
            cut_off_networks([network])
    return NetworkResult(network.state_dict(), rows)


def _build_network(config: ResolvedConfig, splits: DataSplits, task: NetworkTask) -> MemberTrainer:
    held_out = HeldOutRows(config, splits)
    train, validation = (held_out.refit_rows, None) if task.is_refit else held_out.split_rows(task.config.fold_index)
    network = MemberTrainer(task.member_index, task.config, splits.encoder, train, validation)
    network.trainer.max_epochs = task.max_epochs
    if task.state["trail"] and (validator := network.trainer.validator):
        network.logit_history = ValidationLogitHistory(network.trainer, validator)
    network.load_state_dict(task.state)
    return network


def _load_result(trainer: EnsembleTrainer, network: MemberTrainer, result: NetworkResult) -> None:
    network.load_state_dict(result.state)
    log_row = trainer.make_row_logger(network)
    for row in result.rows:
        log_row(row)


def _estimate_work(network: MemberTrainer) -> float:
    return max(network.network.mac_count, 1) * (network.trainer.max_epochs - network.trainer.epoch)
