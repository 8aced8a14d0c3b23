"""Periodically saves checkpoint.h5, and the best model so far as model.h5."""

from copy import deepcopy
from time import monotonic

import numpy as np

from nntrain.dataset import Array
from nntrain.io.archive import save_archive
from nntrain.model.assembly import assemble_interim_model
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.runs.history import HistoryCallback
from nntrain.runs.plan import FitPlan
from nntrain.runs.record import has_usable_progress
from nntrain.runs.run_directory import RunDirectory
from nntrain.stored_format import CheckpointState, EnsembleTrainerState

CHECKPOINT_SECONDS = 2.0
MAX_TIME_FRACTION = 0.02  # a large model on a slow disk is saved less often
SAVE_SECONDS_PER_WEIGHT_BYTE = 3e-8  # estimates the first save, which includes the optimizer state and the model


class CheckpointCallback(Callback):
    def __init__(self, plan: FitPlan, directory: RunDirectory, history: HistoryCallback) -> None:
        self.plan = plan
        self.directory = directory
        self.history = history
        self.fold_logits: list[Array | None] = []  # of the latest checkpoint
        self._next_save_time = 0.0
        self._unsaved_initial_state: EnsembleTrainerState | None = None

    def on_fit_start(self, trainer: EnsembleTrainer) -> None:
        if self.plan.checkpoint or trainer.initial_weights:
            self._save_checkpoint(trainer)
        else:  # the config reproduces this state after a kill, so it is saved only if training fails
            self._unsaved_initial_state = deepcopy(trainer.state_dict())
        weight_bytes = sum(member.network.storage.nbytes for member in trainer.member_trainers)
        self._schedule_save(save_seconds=SAVE_SECONDS_PER_WEIGHT_BYTE * weight_bytes)

    def on_step(self, trainer: EnsembleTrainer) -> None:
        if (start := monotonic()) >= self._next_save_time:
            self._save_checkpoint(trainer)
            if not self.plan.guard or self.plan.guard.allows_interim_model:
                self._save_interim_model(trainer)
            self._schedule_save(save_seconds=monotonic() - start)

    def on_interrupt(self, trainer: EnsembleTrainer) -> None:
        self._save_checkpoint(trainer)

    def on_train_end(self, trainer: EnsembleTrainer) -> None:
        self._save_checkpoint(trainer)

    def on_exception(self, trainer: EnsembleTrainer, error: BaseException) -> None:
        if has_usable_progress(error):
            if self._unsaved_initial_state:
                self._write_state(self._unsaved_initial_state, history=b"")
            self._save_interim_model(trainer)

    def _schedule_save(self, save_seconds: float) -> None:
        interval = self.plan.config.settings.training.checkpoint_seconds
        if interval is None:
            interval = max(CHECKPOINT_SECONDS, save_seconds / MAX_TIME_FRACTION)
        self._next_save_time = monotonic() + interval

    def _save_checkpoint(self, trainer: EnsembleTrainer) -> None:
        trainer.pause()
        self._write_state(trainer.state_dict(), self.history.read_bytes())

    def _write_state(self, state: EnsembleTrainerState, history: bytes) -> None:
        plan = self.plan
        checkpoint: CheckpointState = {
            "first_config": plan.first_settings,
            "given": plan.user_settings,
            "training": plan.config.settings.training.model_dump(mode="json"),
            "hashes": plan.splits.hashes,
            "borrowed": plan.source_preprocessing.state_dict(),
            "history": np.frombuffer(history, np.uint8),
            **state,
        }
        if backbone := plan.config.members[0].backbone:
            checkpoint["backbone_hash"] = backbone.files.digest
        save_archive(self.directory.checkpoint, "checkpoint", checkpoint)
        self.fold_logits = state["fold_logits"]
        self._unsaved_initial_state = None

    def _save_interim_model(self, trainer: EnsembleTrainer) -> None:
        with np.errstate(all="ignore"):
            model = assemble_interim_model(trainer)
        if model:
            model.save(self.directory.model)
