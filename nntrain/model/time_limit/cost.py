"""Estimates the duration of a fit, if no network stops early, from the throughput of its networks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.photos import HEAD_EPOCHS
from nntrain.config.member import MemberConfig
from nntrain.config.resolved import ResolvedConfig
from nntrain.model.ensemble_trainer import count_networks
from nntrain.model.out_of_fold import MAX_CALIBRATION_LOGITS
from nntrain.model.time_limit.throughput import TRAINING_PASSES, NetworkSize, Throughput, ThroughputProbe
from nntrain.uncertainty.residual_noise import MAX_NOISE_FOLDS, MIN_HELD_OUT_ROWS, MIN_ROWS_PER_PARAMETER

# The work after training. The constants are upper estimates from a machine with 2 cores.
EXIT_SECONDS = 0.15
NETWORK_SECONDS = 0.015  # to copy a network and to record the tapes that evaluate it
HELD_OUT_PASSES = 2.5  # for the calibration and out_of_fold.csv, and often for the selection or a last validation
OUTPUT_SECONDS = 4e-7  # for one row and logit: the calibration, the metrics and out_of_fold.csv
ROW_SECONDS = 2e-6
SAVE_SECONDS_PER_BYTE = 2e-8  # of the weights, for the checkpoint and the model
POSTERIOR_PASSES = 20  # the Laplace approximation, in forward passes
HEAD_FIT_SECONDS_PER_MAC = 1.2e-10  # the closed-form fit of a head, relative to the Gram matrix of its features
COVERAGE_EVALUATIONS = 30  # of each held-out row, in the searches for the calibration factors
SAFETY_FACTOR = 1.25


class NetworkCost(NamedTuple):
    """The core-seconds of one network of a candidate."""

    fixed: float  # the backbone's forward passes that even the shortest fit requires
    training: float  # all its epochs


@dataclass(frozen=True)
class FitCost:
    """The durations of the parts of a fit, in seconds."""

    networks: Mapping[str | None, NetworkCost]  # by candidate
    core_count: int  # that the networks use together
    setup: float
    first_stage: float  # the screening, or all members
    selected_candidate: float  # the expected cost of its members after the screening
    selected_count: int
    refit_ratio: float  # the duration of model.refit, relative to the training of its members
    noise_ratio: float  # likewise, for the networks that estimate the noise
    mandatory: float  # the part of the first stage that no cutoff can omit
    completion: float  # from the end of training to the exit

    @property
    def training(self) -> float:
        members = self.first_stage + self.selected_count * self.selected_candidate
        return members * (1 + self.refit_ratio + self.noise_ratio)

    @property
    def overhead(self) -> float:
        return self.setup + self.completion


def estimate_cost(config: ResolvedConfig, probe: ThroughputProbe, worker_count: int | None = None) -> FitCost:
    """Return the cost of `config`, whose networks run in this process, or as `worker_count` concurrent jobs."""
    model = config.model
    splits = probe.splits
    candidates = [member for member in config.members if member.fold_index == 0]
    throughputs = probe.get_throughputs(config, candidates)
    train_count, held_out_count = _count_member_rows(config, splits)
    networks = {
        member.candidate: _estimate_network(member, throughput, probe, train_count, held_out_count)
        for member, throughput in zip(candidates, throughputs, strict=True)
    }
    network_count = count_networks(config)
    threads = max(1, config.threads // network_count)
    concurrency = min(worker_count or probe.count_concurrent_networks(config, candidates), network_count)

    def estimate_stage(costs: Sequence[float]) -> float:
        return max(sum(costs) / concurrency, max(costs, default=0.0)) / threads

    portfolio = model.portfolio
    first_count = min(portfolio.screening_members, model.ensemble) if portfolio else model.ensemble
    selected_count = min(portfolio.max_selected, len(candidates)) if portfolio else 1
    totals = [sum(cost) for cost in networks.values()]
    *cheaper_totals, max_total = sorted(totals)  # the plan must allow for the selection of the costliest candidate
    selected_totals = [max_total, *(fmean(cheaper_totals) for _ in range(selected_count - 1))]
    later_totals = selected_totals * (model.ensemble - first_count) * model.restarts
    first_stage = estimate_stage(totals * first_count * model.restarts)
    mandatory = estimate_stage([cost.fixed for cost in networks.values()] * first_count * model.restarts)
    completion = _estimate_completion(config, probe, candidates, throughputs, selected_count * model.ensemble)
    refit_ratio = 0.0
    if model.refit and not candidates[0].backbone:  # that of a backbone is a forward pass, which `completion` has
        refit_ratio = (1 + len(splits.validation or ()) / train_count) / model.restarts
    return FitCost(
        networks,
        concurrency * threads,
        network_count * fmean(throughput.setup_seconds for throughput in throughputs),
        first_stage,
        estimate_stage(later_totals) / selected_count,
        selected_count,
        refit_ratio,
        0.0 if held_out_count else _count_noise_fits(candidates[0], probe) * concurrency / network_count,
        mandatory,
        completion,
    )


def _count_member_rows(config: ResolvedConfig, splits: DataSplits) -> tuple[int, int]:
    """Return the number of rows that one member trains on, and the number that it holds out."""
    if fold_count := config.model.folds:
        held_out_count = math.ceil(len(splits.train) / fold_count)
        return len(splits.train) - held_out_count, held_out_count
    return len(splits.train), len(splits.validation or ())


def _estimate_network(
    member: MemberConfig, speed: Throughput, probe: ThroughputProbe, train_count: int, held_out_count: int
) -> NetworkCost:
    epoch = speed.train_row_seconds * train_count
    if not member.backbone:
        return NetworkCost(0.0, member.epochs * epoch)
    head_epoch = speed.predict_row_seconds * (train_count + held_out_count)
    head_epoch += member.threads * _estimate_head_fit(probe.get_size(member), train_count)
    if member.trains_on_features:
        return NetworkCost(head_epoch, 0.0)
    head_epoch_count = HEAD_EPOCHS if member.epochs > HEAD_EPOCHS else 1
    return NetworkCost(head_epoch, (head_epoch_count - 1) * head_epoch + (member.epochs - head_epoch_count) * epoch)


def _estimate_head_fit(size: NetworkSize, row_count: int) -> float:
    """Return the seconds to fit a head to a backbone's features of `row_count` rows, or 0 without a backbone."""
    smaller, larger = sorted((row_count, size.feature_count))
    return HEAD_FIT_SECONDS_PER_MAC * smaller**2 * larger


def _estimate_completion(
    config: ResolvedConfig,
    probe: ThroughputProbe,
    candidates: Sequence[MemberConfig],
    throughputs: Sequence[Throughput],
    member_count: int,
) -> float:
    """Return the seconds to calibrate a model of `member_count` members, to score it and to write its files."""
    splits = probe.splits
    member = candidates[0]
    network_count = count_networks(config)
    row_count = sum(map(len, splits.datasets.values()))
    _, held_out_count = _count_member_rows(config, splits)
    if (cutoffs := config.settings.training.cutoffs) and cutoffs.scored_rows:
        row_count -= max(len(splits.train) - cutoffs.scored_rows, 0)
    predicted_count: float
    if member.trains_on_features:  # the features of the other rows are cached
        predicted_count = len(splits.test or ())
    elif member.backbone:  # likewise, after one pass with the final weights
        predicted_count = member_count * (row_count + held_out_count)
    else:
        passes = POSTERIOR_PASSES * TRAINING_PASSES if member.regularizer.uses_evidence else 1
        predicted_count = passes * member_count * row_count + HELD_OUT_PASSES * network_count * held_out_count
    predict_seconds = fmean(throughput.predict_row_seconds for throughput in throughputs) / config.threads
    byte_count = fmean(probe.get_size(candidate).byte_count for candidate in candidates)
    out_of_fold_count = min(config.model.ensemble * held_out_count, len(splits.train)) if config.model.folds else 0
    output_count = (row_count + out_of_fold_count) * splits.encoder.targets.output_count
    calibrated_count = min(out_of_fold_count or held_out_count, MAX_CALIBRATION_LOGITS)
    held_out_member_count = member_count / config.model.ensemble if config.model.folds else member_count
    scoring = probe.scoring_cost
    scoring_seconds = (
        scoring.metric_seconds * (member_count * row_count + held_out_member_count * out_of_fold_count)
        + scoring.coverage_seconds * COVERAGE_EVALUATIONS * held_out_member_count * calibrated_count
    )
    refit_count = member_count if config.model.refit else 0
    return EXIT_SECONDS + SAFETY_FACTOR * (
        refit_count * _estimate_head_fit(probe.get_size(member), row_count)
        + predicted_count * predict_seconds
        + scoring_seconds
        + (len(splits.train) + out_of_fold_count) * ROW_SECONDS
        + output_count * OUTPUT_SECONDS * (1 + member_count / 10)
        + network_count * (NETWORK_SECONDS + byte_count * SAVE_SECONDS_PER_BYTE)
    )


def _count_noise_fits(member: MemberConfig, probe: ThroughputProbe) -> int:
    """Return an upper bound on the networks that estimate the noise of `member`, which has no validation rows."""
    splits = probe.splits
    architecture = member.architecture
    allows_refits = all(spec.allows_noise_refits for spec in architecture.head_specs)
    if member.regularizer.uses_evidence or not (
        allows_refits and architecture.build_head(splits.encoder.targets).needs_noise
    ):
        return 0
    if splits.split_keys.units is not None:
        return MAX_NOISE_FOLDS
    if len(splits.train) >= MIN_ROWS_PER_PARAMETER * probe.get_size(member).parameter_count:
        return 0
    return min(MAX_NOISE_FOLDS, math.ceil(MIN_HELD_OUT_ROWS * MAX_NOISE_FOLDS / len(splits.train)))
