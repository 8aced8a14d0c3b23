"""Measures the speed of a network on this machine, by training a temporary copy on the real rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import batched, cycle, islice
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.concurrency import ThreadPool
from nntrain.config.data_splits import DataSplits
from nntrain.config.member import MemberConfig
from nntrain.config.optimizer import FullBatchSpec
from nntrain.config.resolved import ResolvedConfig
from nntrain.dataset import Array, Dataset, LazyDataset, sample_dataset
from nntrain.distributions.base import mix_distributions
from nntrain.errors import DivergedError
from nntrain.heads.base import Head
from nntrain.model.ensemble_trainer import count_networks, count_stage_threads
from nntrain.model.held_out import HeldOutRows
from nntrain.model.time_limit.deadline import Deadline
from nntrain.network.network import Network
from nntrain.network.passes import Predictor
from nntrain.training.events import EpochEnd
from nntrain.training.trainer import Trainer

TOTAL_PROBE_FRACTION = 0.05  # of the time limit; further architectures are estimated from their size
PROBE_FRACTION = 0.01  # for one architecture
MAX_PROBE_SECONDS = 2.0
TRAINING_PASSES = 4  # the cost of a training step that was not measured, in forward passes
UPDATE_MACS_PER_WEIGHT = 10  # the cost of the optimizer's step
PREDICTION_MACS = 5e8  # of the rows whose prediction is timed
MIN_PREDICTION_ROWS = 16  # for each thread
MAX_PREDICTION_ROWS = 2000
MAX_LAZY_PREDICTION_ROWS = 128
MAX_SCORED_LOGITS = 32_000
SCORED_MEMBERS = 8
COVERAGE_METRIC = "coverage_90"


class Throughput(NamedTuple):
    """The costs of one network. Those of a row are in core-seconds: the duration times the network's thread count."""

    setup_seconds: float  # to build and initialize the network
    train_row_seconds: float  # including that row's part of the validation
    predict_row_seconds: float


class ScoringCost(NamedTuple):
    """The seconds for one row and one member. A Tweedie distribution takes 100 times as long as a Gaussian."""

    coverage_seconds: float = 0.0
    metric_seconds: float = 0.0  # of all metrics


class NetworkSize(NamedTuple):
    mac_count: int  # of one row's forward pass
    parameter_count: int
    byte_count: int
    train_mac_count: float  # of one row's part of a step
    feature_count: int  # the outputs of the backbone, or 0


class ThroughputProbe:
    """Measures each distinct architecture and batch size once. It has no effect on the networks of the fit."""

    def __init__(self, splits: DataSplits, deadline: Deadline) -> None:
        self.splits = splits
        self.deadline = deadline
        self._remaining_seconds = TOTAL_PROBE_FRACTION * deadline.limit
        self._throughputs: dict[str, Throughput] = {}
        self._sizes: dict[str, NetworkSize] = {}
        self._predictions: tuple[Head, Array, Array] | None = None  # with the logits and the targets of a sample

    @cached_property
    def scoring_cost(self) -> ScoringCost:
        """The cost of the predictive distributions of numeric targets. `get_throughputs` must have been called."""
        assert self._predictions
        head, logits, encoded = self._predictions
        if COVERAGE_METRIC not in head.metric_names:
            return ScoringCost()

        def time_metrics(names: Sequence[str] | None, row_count: int) -> float:
            members = [head.predict_distribution(logits[:row_count])] * SCORED_MEMBERS
            mixture = mix_distributions(members, np.ones(SCORED_MEMBERS))
            start = self.deadline.elapsed_seconds
            head.create_evaluator(names).update(mixture, encoded[:row_count], None)
            return (self.deadline.elapsed_seconds - start) / row_count / SCORED_MEMBERS

        time_metrics(None, 1)  # loads the kernels
        row_count = min(len(logits), ceil_div(MAX_SCORED_LOGITS, SCORED_MEMBERS * head.logit_count))
        return ScoringCost(time_metrics([COVERAGE_METRIC], row_count), time_metrics(None, row_count))

    def get_size(self, member: MemberConfig) -> NetworkSize:
        key = _make_key(member)
        if key not in self._sizes:
            encoder = self.splits.encoder
            network = member.architecture.build_network(encoder.input_spec, encoder.targets, member.training.dtype)
            batch_size = member.training.get_batch_size(len(self.splits.train))
            update_mac_count = UPDATE_MACS_PER_WEIGHT * network.parameter_count / batch_size
            train_mac_count = TRAINING_PASSES * network.mac_count + update_mac_count
            self._sizes[key] = NetworkSize(
                max(network.mac_count, 1),
                network.parameter_count,
                network.storage.nbytes,
                train_mac_count,
                network.blocks[0].shape[0] if member.backbone else 0,
            )
        return self._sizes[key]

    def count_concurrent_networks(self, config: ResolvedConfig, candidates: Sequence[MemberConfig]) -> int:
        """Return the number of networks of `config` that this process trains at a time."""
        epoch_mac_count = len(self.splits.train) * max(self.get_size(member).mac_count for member in candidates)
        return min(count_stage_threads(epoch_mac_count, config.threads), count_networks(config))

    def get_throughputs(self, config: ResolvedConfig, candidates: Sequence[MemberConfig]) -> list[Throughput]:
        """Return the throughput of each of `candidates`, while as many networks run as in the fit of `config`."""
        new_members = {key: member for member in candidates if (key := _make_key(member)) not in self._throughputs}
        concurrency = self.count_concurrent_networks(config, candidates)
        for batch in batched(new_members.values(), concurrency, strict=False):
            if self._throughputs and (self._remaining_seconds <= 0 or batch[0].trains_on_features):
                break
            seconds = min(PROBE_FRACTION * self.deadline.limit, MAX_PROBE_SECONDS)
            seconds = min(seconds, self._remaining_seconds * concurrency / len(new_members) / 2)
            self._measure_batch(config, list(islice(cycle(batch), concurrency)), seconds)
        return [self._throughputs.get(_make_key(member)) or self._extrapolate(member) for member in candidates]

    def _measure_batch(self, config: ResolvedConfig, members: Sequence[MemberConfig], seconds: float) -> None:
        start = self.deadline.elapsed_seconds
        rows = HeldOutRows(config, self.splits).split_rows(0)
        threads = max(1, config.threads // count_networks(config))
        encoder = self.splits.encoder
        networks = [member.build_network(encoder.input_spec, encoder.targets, rows[0]) for member in members]
        setup_seconds = (self.deadline.elapsed_seconds - start) / len(members)

        def measure_network(member: MemberConfig, network: Network) -> Throughput:
            row_seconds = self._time_rows(replace(member, threads=threads), network, *rows, seconds)
            return Throughput(setup_seconds, *row_seconds)

        with ThreadPool(len(members)) as pool:
            throughputs = pool.map(measure_network, members, networks)
            self._throughputs.update(zip(map(_make_key, members), throughputs, strict=True))
        self._remaining_seconds -= self.deadline.elapsed_seconds - start

    def _time_rows(
        self, member: MemberConfig, network: Network, train: Dataset, validation: Dataset | None, seconds: float
    ) -> tuple[float, float]:
        """Return the core-seconds to train `network` on a row and to predict one, from about `seconds` of training."""
        predict_seconds = self._time_prediction(network, train, member.threads)
        validation_seconds = predict_seconds * len(validation or ())
        epoch_seconds = TRAINING_PASSES * predict_seconds * len(train) + validation_seconds
        is_full_batch = isinstance(member.optimizer, FullBatchSpec)
        step_fraction = 1 if is_full_batch else member.training.get_batch_size(len(train)) / len(train)
        can_afford_steps = 2 * step_fraction * epoch_seconds <= max(self._remaining_seconds, seconds)
        if can_afford_steps and not member.trains_on_features and not member.regularizer.uses_evidence:
            trainer = replace(member, early_stopping=None).build_trainer(network, train, validation)
            trainer.max_epochs = max(trainer.max_epochs, 3)
            epoch_seconds = self._time_epoch(trainer, validation_seconds, seconds) or epoch_seconds
        return member.threads * epoch_seconds / len(train), member.threads * predict_seconds

    def _time_prediction(self, network: Network, train: Dataset, threads: int) -> float:
        """Return the seconds per row of a forward pass. The first call, which records the tape, is not timed."""
        max_row_count = MAX_LAZY_PREDICTION_ROWS if isinstance(train, LazyDataset) else MAX_PREDICTION_ROWS
        row_count = min(int(PREDICTION_MACS / max(network.mac_count, 1)), max_row_count)
        rows = sample_dataset(train, max(row_count, MIN_PREDICTION_ROWS * threads))
        predictor = Predictor(network, threads)
        assert rows.targets is not None
        self._predictions = network.head, predictor(rows), rows.targets[rows.row_indices]
        start = self.deadline.elapsed_seconds
        predictor(rows)
        return (self.deadline.elapsed_seconds - start) / len(rows)

    def _time_epoch(self, trainer: Trainer, validation_seconds: float, seconds: float) -> float | None:
        """Return the duration of an epoch, from about `seconds` of training, or None if `trainer` stops too early.

        Timing starts at the first event, because the first step records the tapes.
        """
        events: list[tuple[float, float]] = []  # (completed epochs, time)
        epoch_ends: list[tuple[float, float]] = []
        with suppress(DivergedError):
            for event in trainer.run_epochs():
                now = self.deadline.elapsed_seconds
                events.append((trainer.epoch + (0 if isinstance(event, EpochEnd) else float(event.fraction)), now))
                if isinstance(event, EpochEnd):
                    epoch_ends.append(events[-1])
                if len(events) > 1 and now - events[0][1] >= seconds:
                    break
        if len(events) < 2:
            return None
        (first_epoch, first_time), *_, (last_epoch, last_time) = epoch_ends if len(epoch_ends) > 1 else events
        return (last_time - first_time) / (last_epoch - first_epoch) + (0 if epoch_ends else validation_seconds)

    def _extrapolate(self, member: MemberConfig) -> Throughput:
        """Return the mean of the measured throughputs, each scaled to the size of `member`."""
        size = self.get_size(member)
        scaled = [
            (
                measured.setup_seconds,
                measured.train_row_seconds * size.train_mac_count / self._sizes[key].train_mac_count,
                measured.predict_row_seconds * size.mac_count / self._sizes[key].mac_count,
            )
            for key, measured in self._throughputs.items()
        ]
        return Throughput(*map(fmean, zip(*scaled, strict=True)))


def _make_key(member: MemberConfig) -> str:
    """Return the settings of `member` that determine its speed and that can differ within one plan."""
    return repr(
        (member.architecture.layers, member.optimizer.type, member.training.batch_size, member.trains_on_features)
    )
