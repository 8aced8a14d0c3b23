"""Ends each stage of a fit in time if it is slower than its plan, and records the cutoffs that repeat the result."""

import logging
from collections.abc import Iterable, Sequence
from statistics import fmean

from nntrain.config.config import Config
from nntrain.config.optimizer import FullBatchSpec
from nntrain.config.training import CutoffsSpec, NetworkCutoffSpec
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.member_trainer import MemberTrainer
from nntrain.model.time_limit.cost import FitCost
from nntrain.model.time_limit.deadline import Deadline
from nntrain.training.cutoffs import find_earliest_cutoff

log = logging.getLogger("nntrain")

MAX_INTERIM_FRACTION = 0.1
MIN_COMPLETED_FRACTION = 0.85  # of their schedules, which the selected candidates must be expected to complete


class DeadlineGuard(Callback):
    """Gives each stage the time until `deadline` that the later parts of `cost` do not require."""

    executed_settings: Config  # once training has ended

    def __init__(self, deadline: Deadline, cost: FitCost) -> None:
        self.deadline = deadline
        self.cost = cost
        self._networks: Sequence[MemberTrainer] = ()  # of the current stage, until they are cut off
        self._stage_start = 0.0
        self._stage_end = 0.0
        self._initial_work = 0.0

    @property
    def remaining_stage_seconds(self) -> float:
        return self._stage_end - self.deadline.elapsed_seconds

    @property
    def allows_interim_model(self) -> bool:
        """Whether the calibration of an interim model would take only a small part of the remaining time."""
        return self.cost.completion <= MAX_INTERIM_FRACTION * self.deadline.remaining_seconds

    def on_stage_start(self, trainer: EnsembleTrainer, networks: Sequence[MemberTrainer]) -> None:
        self._networks = networks
        self._initial_work = self._estimate_completed_work(networks)
        self._stage_start = self.deadline.elapsed_seconds
        seconds = self.deadline.remaining_seconds - self.cost.completion
        if not trainer.refit_trainers:
            seconds = self._get_member_seconds(trainer)
        if trainer.is_screening:  # at least one candidate must be able to train its other members
            seconds *= self.cost.first_stage / (self.cost.first_stage + self.cost.selected_candidate or 1)
        self._stage_end = self._stage_start + seconds

    def delegate_stage(self) -> None:
        """Leave the cutoffs of the current stage to the jobs that train its networks."""
        self._networks = ()

    def on_step(self, trainer: EnsembleTrainer) -> None:
        if self._networks and self.remaining_stage_seconds <= get_iteration_seconds(self._networks):
            trainer.pause()
            cut_off_networks(self._networks)
            self._networks = ()

    def on_screening_end(self, trainer: EnsembleTrainer) -> None:
        """Select fewer candidates if, at the speed of the screening, their other members would not end in time."""
        screened = trainer.member_trainers
        work = self._estimate_completed_work(screened) - self._initial_work
        seconds_per_work = (self.deadline.elapsed_seconds - self._stage_start) / work if work else 0.0
        seconds_per_work = seconds_per_work or 1 / self.cost.core_count
        model = trainer.config.model
        assert model.portfolio
        later_count = (model.ensemble - model.portfolio.screening_members) * model.restarts

        def estimate_seconds(name: str) -> float:
            networks = [network for network in screened if network.config.candidate == name]
            fraction = fmean(1.0 if network.trainer.is_cut_off else _get_progress(network) for network in networks)
            return later_count * fraction * sum(self.cost.networks[name]) * seconds_per_work

        available = self._get_member_seconds(trainer) / MIN_COMPLETED_FRACTION

        def is_affordable(names: Iterable[str]) -> bool:
            return sum(map(estimate_seconds, names)) <= available

        by_cost = sorted(model.portfolio.candidates, key=estimate_seconds)
        max_count = min(trainer.held_out.reduced_max_selected or model.portfolio.max_selected, len(by_cost))
        if max_count == 1 or is_affordable(by_cost[-max_count:]):
            return
        count = 1
        if is_affordable(by_cost[:2]):  # it depends on the selection, which takes a pass over the held-out rows
            selection = trainer.held_out.select_candidates(trainer.select_best_restarts())
            counts = range(max_count, 1, -1)
            count = next((count for count in counts if is_affordable(selection.select_weights(count))), 1)
            if count == max_count:
                return
        log.info(f"Time limit: selecting at most {count} of the candidates instead of {max_count}")
        trainer.held_out.reduced_max_selected = count

    def on_train_end(self, trainer: EnsembleTrainer) -> None:
        self.executed_settings = record_cutoffs(trainer)
        if count := sum(network.trainer.is_cut_off for network in trainer.all_trainers):
            log.info(f"Time limit: {count} of {len(trainer.all_trainers)} networks stopped before their last epoch")

    def _get_member_seconds(self, trainer: EnsembleTrainer) -> float:
        """Return the remaining time for members, each of which adds to the time of the refit and the noise fits."""
        cost = self.cost
        ratio = cost.refit_ratio + cost.noise_ratio
        completed_seconds = 0.0 if trainer.is_screening else trainer.seconds
        return (self.deadline.remaining_seconds - cost.completion - ratio * completed_seconds) / (1 + ratio)

    def _estimate_completed_work(self, networks: Iterable[MemberTrainer]) -> float:
        """Return the planned core-seconds of the epochs that `networks` have completed."""
        return sum(_get_progress(network) * sum(self.cost.networks[network.config.candidate]) for network in networks)


def cut_off_networks(networks: Iterable[MemberTrainer]) -> None:
    """Stop each unfinished one of `networks`, which are between steps, as soon as it has usable weights."""
    for network in networks:
        trainer = network.trainer
        if not trainer.stop_reason:
            cutoff = find_earliest_cutoff(trainer, network.epoch_fraction > 0, network.config.backbone is not None)
            if cutoff["steps"] or cutoff["epochs"] < trainer.max_epochs:
                network.set_cutoff(cutoff)


def get_iteration_seconds(networks: Iterable[MemberTrainer]) -> float:
    """Return the longest latest iteration of the full-batch optimizers of `networks`. It cannot be interrupted."""
    full_batch = (network for network in networks if isinstance(network.config.optimizer, FullBatchSpec))
    rows = (network.last_row for network in full_batch if network.trainer.epoch > 1)  # the first may compile kernels
    return max((row["seconds"] or 0.0 for row in rows), default=0.0)


def record_cutoffs(trainer: EnsembleTrainer) -> Config:
    """Return the settings of `trainer` with the `training.cutoffs` that repeat its result."""
    networks = [
        NetworkCutoffSpec(member=number, **network.config.cutoff)
        for number, network in enumerate(trainer.all_trainers, 1)
        if network.config.cutoff
    ]
    settings = trainer.config.settings
    if not networks and not trainer.held_out.reduced_max_selected:
        return settings
    changes = {"networks": networks, "max_selected": trainer.held_out.reduced_max_selected}
    return settings.with_training(cutoffs=(settings.training.cutoffs or CutoffsSpec()).model_copy(update=changes))


def _get_progress(network: MemberTrainer) -> float:
    """Return the completed fraction of the planned epochs of `network`."""
    return (network.trainer.epoch + network.epoch_fraction) / network.config.epochs
