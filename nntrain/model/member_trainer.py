"""The training of one network of an ensemble."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.config.member import MemberConfig
from nntrain.dataset import Dataset, LazyDataset, sample_dataset
from nntrain.errors import DivergedError
from nntrain.model.member import Member
from nntrain.model.validation_logits import ValidationLogitHistory
from nntrain.network.network import Network
from nntrain.network.passes import Predictor
from nntrain.preprocessing.encoder import Encoder
from nntrain.stored_format import Cutoff, HistoryRow, MemberTrainerState, Weights
from nntrain.training.early_stopping import get_minimized_score
from nntrain.training.events import EpochEnd, EpochProgress
from nntrain.training.trainer import Trainer

if TYPE_CHECKING:
    from nntrain.model.head_training import HeadTrainer

MAX_SHIFT_ROWS = 5000
MAX_SHIFT_LOGITS = 1 << 20
MAX_SHIFT_LAZY_ROWS = 500


class MemberTrainer:
    """Trains one restart of the member `member_index`. `config` contains this network's seed and thread count."""

    def __init__(
        self,
        member_index: int,
        config: MemberConfig,
        encoder: Encoder,
        train: Dataset,
        validation: Dataset | None,
        initial_weights: Weights | None = None,
        network_count: int = 1,
    ) -> None:
        self.member_index = member_index
        self.config = config
        self.train = train
        self.validation = validation
        self.initial_weights = initial_weights
        self.network = config.build_network(encoder.input_spec, encoder.targets, train, network_count)
        if initial_weights:
            self.network.load_matching_weights(initial_weights)
        self._has_warm_backbone = bool(initial_weights) and config.trains_on_features
        self._head_trainer: HeadTrainer | None = None
        self.trainer = self._build_trainer()
        self.logit_history: ValidationLogitHistory | None = None
        self.last_row: HistoryRow = {}
        self.epoch_fraction = 0.0  # the completed fraction of the current epoch
        if config.cutoff:
            self.set_cutoff(config.cutoff)

    @property
    def has_started(self) -> bool:
        """Whether any weights have been updated. With a backbone, the first epoch is mostly feature extraction."""
        return bool(self.trainer.epoch or (self.epoch_fraction and not self.config.backbone))

    @property
    def has_usable_weights(self) -> bool:
        """Whether training has started, and the best weights are finite."""
        return self.has_started and all(np.isfinite(array).all() for array in self.trainer.get_best_weights().values())

    @property
    def best_score(self) -> float:
        """The monitored metric of the weights that `copy_best_network` returns, signed so that lower is better."""
        if self.trainer.early_stopping:
            return self.trainer.early_stopping.best_score
        return get_minimized_score(self.last_row, self.trainer.monitored_metric) if self.last_row else math.inf

    def iter_steps(self, log_row: Callable[[HistoryRow], None]) -> Iterator[None]:
        """Train to completion, passing each history row to `log_row` and yielding when `state_dict` is consistent."""
        if self._head_trainer:
            for _ in self._head_trainer.iter_extraction():
                yield
        for event in self._iter_events():
            if isinstance(event, EpochEnd):
                self.last_row = event.row
                self.epoch_fraction = 0.0
                log_row(event.row)
                if self.logit_history:
                    self.logit_history.record_epoch(self.trainer.compute_score(event.row))
            else:
                self.epoch_fraction = event.fraction
            yield

    def set_cutoff(self, cutoff: Cutoff) -> None:
        """End training at `cutoff`. The network must be between steps."""
        from nntrain.training.cutoffs import apply_cutoff

        self.config = replace(self.config, cutoff=cutoff)
        apply_cutoff(self.trainer, cutoff)

    def copy_best_network(self) -> Network:
        """Return a copy of `network` with the best weights so far. The training state is not modified."""
        copy = self.config.architecture.build_network(self.network.input_spec, self.network.targets, self.network.dtype)
        if self._head_trainer:
            copy.storage[:] = self.network.storage
        copy.load_matching_weights(self.trainer.get_best_weights())
        return copy

    def create_member(self, threads: int) -> Member:
        """Return a member with the best weights so far, without its noise or posterior."""
        config = self.config
        network = self.copy_best_network()
        return Member(config.architecture, network, threads=threads, reuses_features=True, candidate=config.candidate)

    def has_shifted_validation(self) -> bool:
        """Return whether the loss of the best weights is more than twice as high on `validation` as on `train`."""
        if not self.validation:
            return False
        predictor = Predictor(self.copy_best_network(), self.config.threads)
        head = self.network.head
        max_row_count = min(MAX_SHIFT_ROWS, ceil_div(MAX_SHIFT_LOGITS, head.logit_count))

        def compute_mean_loss(dataset: Dataset) -> float:
            is_lazy = isinstance(dataset, LazyDataset)
            rows = sample_dataset(dataset, min(max_row_count, MAX_SHIFT_LAZY_ROWS) if is_lazy else max_row_count)
            assert rows.targets is not None
            return float(head.compute_losses(head.predict_distribution(predictor(rows)), rows.targets).mean())

        train_loss = compute_mean_loss(self.train)
        return compute_mean_loss(self.validation) - train_loss > abs(train_loss)  # a log density can be negative

    def state_dict(self) -> MemberTrainerState:
        state: MemberTrainerState = {
            **self.trainer.state_dict(),
            "row": self.last_row,
            "fraction": self.epoch_fraction,
            "trail": self.logit_history.state_dict() if self.logit_history else None,
        }
        if self._has_warm_backbone:  # `trainer` has only the other layers
            state["frozen_network"] = self.network.state_dict()
        if self.config.cutoff:
            state["cutoff"] = self.config.cutoff
        return state

    def load_state_dict(self, state: MemberTrainerState) -> None:
        self.trainer.load_state_dict(state)
        if "frozen_network" in state:
            self._has_warm_backbone = True
            self.network.load_state_dict(state["frozen_network"])
        if "cutoff" in state:
            self.set_cutoff(state["cutoff"])
        self.last_row = state["row"]
        self.epoch_fraction = state["fraction"]
        if self.logit_history and state["trail"]:
            self.logit_history.load_state_dict(state["trail"])

    def _iter_events(self) -> Iterator[EpochProgress | EpochEnd]:
        """Yield the events of `trainer`. A candidate of a portfolio that diverges stops at its best weights."""
        try:
            yield from self.trainer.run_epochs()
        except DivergedError:
            early_stopping = self.trainer.early_stopping
            if self.config.candidate is None or not early_stopping or early_stopping.best_storage is None:
                raise
            self.network.storage[:] = early_stopping.best_storage
            early_stopping.epochs_without_improvement = early_stopping.patience

    def _build_trainer(self) -> Trainer:
        arguments = (self.network, self.train, self.validation)
        if not self.config.backbone:
            return self.config.build_trainer(*arguments)
        from nntrain.model.head_training import HeadTrainer, build_fine_tuning_trainer

        if not self.config.trains_on_features:
            return build_fine_tuning_trainer(self.config, *arguments)
        self._head_trainer = HeadTrainer(self.config, *arguments)
        return self._head_trainer.trainer
