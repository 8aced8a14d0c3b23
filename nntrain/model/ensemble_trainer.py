"""The training of all networks of one fit.

A single network is an ensemble of one. Each member trains `restarts` networks and keeps the best. With `refit`, one
more network per member then trains on all rows. A portfolio first trains a few members of every candidate, and then
the other members of the selected candidates.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched
from statistics import median
from time import monotonic
from typing import TYPE_CHECKING, NotRequired, TypedDict

from nntrain.config.data_splits import DataSplits
from nntrain.config.member import MemberConfig
from nntrain.config.resolved import ResolvedConfig
from nntrain.model.held_out import HeldOutRows, select_fold_logits
from nntrain.model.member_trainer import MemberTrainer
from nntrain.model.scheduler import RoundRobinScheduler
from nntrain.model.validation_logits import MAX_LOGITS, MAX_ROWS, MAX_SMALL_SPLIT_ROWS, ValidationLogitHistory
from nntrain.rng import make_rng
from nntrain.stored_format import CandidateSummary, Cutoff, EnsembleTrainerState, HistoryRow, Weights

if TYPE_CHECKING:
    from nntrain.model.portfolio import PortfolioSelection

MIN_THREADED_EPOCH_MACS = 2_000_000  # below this, Python overhead dominates and threads contend for the GIL


class MemberSummary(TypedDict):
    member: int  # the number of the network in the history
    epochs: int
    best_epoch: int
    ending: str | None


class TrainingSummary(TypedDict):
    """The keys of metrics.json that describe training. The counts are medians over the members."""

    epochs: int
    best_epoch: int
    ending: str | None
    members: NotRequired[list[MemberSummary]]
    portfolio: NotRequired[list[CandidateSummary]]


class EnsembleTrainer:
    """Trains all networks of `config` on `splits`.

    The members are initialized by cycling through `initial_weights`. `flush_history` passes each new history row to
    `log_row`.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        splits: DataSplits,
        initial_weights: Sequence[Weights] = (),
        log_row: Callable[[HistoryRow], None] = lambda row: None,
    ) -> None:
        self.config = config
        self.splits = splits
        self.initial_weights = list(initial_weights)
        self.is_resumed = False
        self.seconds = 0.0  # spent in `iter_steps`
        self._log_row = log_row
        self._pending_rows: deque[HistoryRow] = deque()
        self._scheduler = RoundRobinScheduler([], 1)
        self.held_out = HeldOutRows(config, splits)
        portfolio = config.model.portfolio
        self._first_fold_count = portfolio.screening_members if portfolio else config.model.ensemble
        self.is_screening = self._first_fold_count < config.model.ensemble
        self.network_count = count_networks(config)
        self.member_trainers: list[MemberTrainer] = []
        self.refit_trainers: list[MemberTrainer] = []
        self._selection: PortfolioSelection | None = None
        self.active_trainers: Sequence[MemberTrainer] = self._add_members(
            lambda member: member.fold_index < self._first_fold_count
        )

    @property
    def stage(self) -> str | None:
        """The display name of the stage that `active_trainers` belong to, unless it is the main one."""
        if self.active_trainers[0] in self.refit_trainers:
            return "refit"
        return "screening" if self.is_screening else None

    @property
    def has_numbered_history(self) -> bool:
        """Whether the history has a `member` column, which identifies the network of each row."""
        return self.network_count > 1 or bool(self.config.model.refit)

    @property
    def all_trainers(self) -> list[MemberTrainer]:
        """The member and refit trainers, ordered by the `member` column of the history."""
        return [*self.member_trainers, *self.refit_trainers]

    def iter_steps(self, trainers: Sequence[MemberTrainer]) -> Generator[None]:
        """Run `trainers` to completion, yielding at least every 50 ms. Closing the generator stops training."""
        tasks = [trainer.iter_steps(self.make_row_logger(trainer)) for trainer in trainers]
        epoch_mac_count = len(self.splits.train) * max(trainer.network.mac_count for trainer in trainers)
        threads = count_stage_threads(epoch_mac_count, self.config.threads)
        self.active_trainers = trainers
        costs = [trainer.network.mac_count * trainer.trainer.max_epochs for trainer in trainers]
        self._scheduler = RoundRobinScheduler(tasks, threads, costs)
        start = monotonic() - self.seconds
        with closing(self._scheduler.iter_steps()) as steps:
            for _ in steps:
                self.seconds = monotonic() - start
                yield

    def make_row_logger(self, trainer: MemberTrainer) -> Callable[[HistoryRow], None]:
        """Return a thread-safe function that queues a history row of `trainer` for `flush_history`."""
        if not self.has_numbered_history:
            return self._pending_rows.append
        return partial(_append_numbered_row, self._pending_rows, self.all_trainers.index(trainer) + 1)

    def pause(self) -> None:
        """Block until every network is between steps, and flush the history. Advance `iter_steps` to resume."""
        self._scheduler.pause()
        self.flush_history()

    def flush_history(self) -> None:
        while self._pending_rows:
            self._log_row(self._pending_rows.popleft())

    def select_best_restarts(self) -> list[MemberTrainer]:
        """Return the restart of each member that has the best monitored metric."""
        by_member = batched(self.member_trainers, self.config.model.restarts, strict=True)
        return [min(restarts, key=lambda trainer: trainer.best_score) for restarts in by_member]

    def select_members(self) -> list[MemberTrainer]:
        """Return the trainers of the model's members: the best restarts, in a portfolio of the weighted candidates."""
        trainers = self.select_best_restarts()
        selection = self.get_selection()
        return [trainer for trainer in trainers if not selection or trainer.config.candidate in selection.weights]

    def get_selection(self) -> PortfolioSelection | None:
        """Return the selection among the candidates of a portfolio that has finished training, or else None."""
        if self._selection is None and self.config.model.portfolio and self._has_finished():
            self._selection = self.held_out.select_candidates(self.select_best_restarts())
        return self._selection

    def prepare_selected_candidates(self, names: Sequence[str] | None = None) -> list[MemberTrainer]:
        """End the screening of a portfolio, and return trainers for the remaining members of the selected `names`."""
        selected = names or self.held_out.select_candidates(self.select_best_restarts()).weights
        self.is_screening = False
        return self._add_members(
            lambda member: member.fold_index >= self._first_fold_count and member.candidate in selected
        )

    def prepare_refit(self) -> list[MemberTrainer]:
        """Return trainers that refit on all rows with the same schedule, up to `_choose_refit_epochs`.

        A fine-tuned backbone keeps its best weights, and one epoch refits the layers after it.
        """
        if self.refit_trainers:
            return self.refit_trainers
        splits = self.splits
        all_rows = self.held_out.refit_rows
        members = self.select_members()
        for best in members:
            epochs = self._choose_refit_epochs(
                [trainer for trainer in members if trainer.config.candidate == best.config.candidate]
            )
            config = replace(best.config, early_stopping=None, cutoff=None)
            is_fine_tuned = bool(config.backbone) and not config.trains_on_features
            weights = best.trainer.get_best_weights() if is_fine_tuned else self._get_initial_weights(best.member_index)
            refit = MemberTrainer(best.member_index, config, splits.encoder, all_rows, None, weights)
            refit.trainer.max_epochs = 1 if is_fine_tuned else epochs
            self.refit_trainers.append(refit)
            self._apply_cutoffs([refit])
        return self.refit_trainers

    def summarize_training(self, trainers: Sequence[MemberTrainer] | None = None) -> TrainingSummary:
        """Summarize `trainers`, by default those of the model's members."""
        members: list[MemberSummary] = [
            {
                "member": self.member_trainers.index(best) + 1,
                "epochs": best.trainer.epoch,
                "best_epoch": best.trainer.best_epoch,
                "ending": best.trainer.stop_reason,
            }
            for best in trainers or self.select_members()
        ]
        epochs = math.ceil(median(member["epochs"] for member in members))
        summary: TrainingSummary = {
            "epochs": epochs,
            "best_epoch": math.ceil(median(member["best_epoch"] for member in members)),
            "ending": min(members, key=lambda member: abs(member["epochs"] - epochs))["ending"],
        }
        if self.has_numbered_history:
            summary["members"] = members
        if selection := self.get_selection():
            summary["portfolio"] = selection.candidate_summaries
        return summary

    def state_dict(self) -> EnsembleTrainerState:
        # Initial weights are needed again for a refit, for the rest of a portfolio, or to estimate the noise.
        trains_again = self.config.model.refit or self.is_screening or not self.member_trainers[0].validation
        later_configs = [
            trainer.config for trainer in self.member_trainers if trainer.config.fold_index >= self._first_fold_count
        ]
        has_fold_logits = self.held_out.fold_indices is not None and self._has_finished()
        state: EnsembleTrainerState = {
            "learners": [trainer.state_dict() for trainer in self.member_trainers],
            "refits": [trainer.state_dict() for trainer in self.refit_trainers],
            "starts": self.initial_weights if trains_again else [],
            "fold_logits": select_fold_logits(self.select_members()) if has_fold_logits else [],
            "selected": list(dict.fromkeys(str(config.candidate) for config in later_configs)),
        }
        if self.held_out.reduced_max_selected:
            state["max_selected"] = self.held_out.reduced_max_selected
        return state

    def load_state_dict(self, state: EnsembleTrainerState) -> None:
        self.is_resumed = True
        self.initial_weights = state["starts"]
        self.held_out.reduced_max_selected = state.get("max_selected", self.held_out.reduced_max_selected)
        if state["selected"]:
            self.prepare_selected_candidates(state["selected"])
        for trainer, trainer_state in zip(self.member_trainers, state["learners"], strict=True):
            trainer.initial_weights = self._get_initial_weights(trainer.member_index)
            trainer.load_state_dict(trainer_state)
        if state["refits"] and self._has_finished():  # if epochs were added, the stored refit is obsolete
            for trainer, trainer_state in zip(self.prepare_refit(), state["refits"], strict=True):
                trainer.load_state_dict(trainer_state)

    def _choose_refit_epochs(self, trainers: Sequence[MemberTrainer]) -> int:
        """Return the median best epoch of `trainers`, or their median last epoch if the latest rows have shifted.

        A new level or class in the latest rows makes an early epoch the best, but the refit has to learn those rows.
        """
        summary = self.summarize_training(trainers)
        is_time_refit = self.splits.spec.encoder_rows == "train_and_validation"
        has_shifted = is_time_refit and trainers[0].has_shifted_validation()
        return summary["epochs"] if has_shifted else summary["best_epoch"]

    def _has_finished(self) -> bool:
        return not self.is_screening and all(trainer.trainer.stop_reason for trainer in self.member_trainers)

    def _add_members(self, is_included: Callable[[MemberConfig], bool]) -> list[MemberTrainer]:
        """Append trainers for the included members of `config` to `member_trainers`, and return them."""
        indices = [index for index, member in enumerate(self.config.members) if is_included(member)]
        trainers = [trainer for index in indices for trainer in self._build_restarts(index)]
        for trainer in trainers:
            self.config.check_consistency(trainer.network.head)
            self._add_logit_history(trainer)
        self.member_trainers = self.member_trainers + trainers
        self._apply_cutoffs(trainers)
        return trainers

    def _apply_cutoffs(self, trainers: Sequence[MemberTrainer]) -> None:
        """Set the `training.cutoffs` of `trainers`, which are the last of `all_trainers`."""
        cutoffs = self.config.settings.training.cutoffs
        first_number = len(self.all_trainers) - len(trainers) + 1
        for spec in cutoffs.networks if cutoffs else ():
            if 0 <= spec.member - first_number < len(trainers):
                trainers[spec.member - first_number].set_cutoff(Cutoff(epochs=spec.epochs, steps=spec.steps))

    def _build_restarts(self, member_index: int) -> list[MemberTrainer]:
        train, validation = self.held_out.split_rows(self.config.members[member_index].fold_index)
        encoder = self.splits.encoder
        weights = self._get_initial_weights(member_index)
        configs = [self._derive_config(member_index, restart) for restart in range(self.config.model.restarts)]
        return [
            MemberTrainer(member_index, config, encoder, train, validation, weights, self.network_count)
            for config in configs
        ]

    def _derive_config(self, member_index: int, restart: int) -> MemberConfig:
        """Return the config of `restart` of member `member_index`, with its own seed and thread count.

        The thread count determines the order of floating-point summation.
        """
        config = self.config.members[member_index]
        seed = config.seed
        if member_index or restart:
            seed = int(make_rng(config.seed, "members", member_index, restart).integers(1 << 63))
        return replace(config, seed=seed, threads=max(1, self.config.threads // self.network_count))

    def _get_initial_weights(self, member_index: int) -> Weights | None:
        return self.initial_weights[member_index % len(self.initial_weights)] if self.initial_weights else None

    def _add_logit_history(self, member_trainer: MemberTrainer) -> None:
        """Log the validation logits of `member_trainer` if a few rows provide both its best epoch and its metrics."""
        trainer = member_trainer.trainer
        validation = self.splits.validation
        row_count = len(validation or self.splits.train)
        if self.held_out.fold_indices is not None:
            is_biased = not validation and row_count <= MAX_ROWS
        else:
            is_biased = self.config.model.small_sample_correction and 1 < row_count <= MAX_SMALL_SPLIT_ROWS
        selects_epoch = trainer.early_stopping is not None and trainer.monitored_metric.startswith("validation_")
        fits_in_memory = row_count * trainer.network.head.logit_count <= MAX_LOGITS
        if is_biased and selects_epoch and fits_in_memory and trainer.validator:
            member_trainer.logit_history = ValidationLogitHistory(trainer, trainer.validator)


def count_stage_threads(epoch_mac_count: int, max_threads: int) -> int:
    """Return the size of the thread pool for networks whose largest forward pass of an epoch is `epoch_mac_count`."""
    return 1 if epoch_mac_count < MIN_THREADED_EPOCH_MACS else max_threads


def count_networks(config: ResolvedConfig) -> int:
    """Return the largest number of networks that `config` can train before a refit."""
    model = config.model
    member_count = len(config.members)
    if portfolio := model.portfolio:
        dropped_count = max(len(portfolio.candidates) - portfolio.max_selected, 0)
        member_count -= dropped_count * max(model.ensemble - portfolio.screening_members, 0)
    return member_count * model.restarts


def _append_numbered_row(rows: deque[HistoryRow], number: int, row: HistoryRow) -> None:
    rows.append(row | {"member": number})
