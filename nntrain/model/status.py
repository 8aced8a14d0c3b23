"""The progress of a fit, for display."""

from collections.abc import Sequence
from statistics import fmean, median_low

from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.member_trainer import MemberTrainer
from nntrain.stored_format import HistoryRow


class TrainingStatus:
    """Progress statistics, averaged over the active `trainers`. Call `update` after each step."""

    def __init__(self) -> None:
        self.trainers: Sequence[MemberTrainer] = ()
        self.stage: str | None = None
        self.seconds = 0.0
        self._first_progress = 0.0
        self._first_seconds = 0.0

    def update(self, ensemble: EnsembleTrainer) -> None:
        self.seconds = ensemble.seconds
        if ensemble.active_trainers is not self.trainers:  # the speed excludes the first step, which may compile
            self.trainers = ensemble.active_trainers
            self.stage = ensemble.stage
            self._first_progress = self.progress
            self._first_seconds = self.seconds

    @property
    def epochs(self) -> int:
        return max(member.trainer.max_epochs for member in self.trainers)

    @property
    def progress(self) -> float:
        """The mean completed part of `epochs`. Networks that stopped early count only once all have stopped."""
        running = [member for member in self.trainers if not member.trainer.stop_reason] or self.trainers
        epochs = self.epochs
        return fmean(
            (member.trainer.epoch + member.epoch_fraction) * epochs / member.trainer.max_epochs for member in running
        )

    @property
    def best_epoch(self) -> int:
        """The median best epoch of the networks with early stopping, or 0 if there is none."""
        early_stopping_states = [member.trainer.early_stopping for member in self.trainers]
        return median_low([state.best_epoch for state in early_stopping_states if state] or [0])

    @property
    def mean_row(self) -> HistoryRow:
        """The mean of the networks' latest history rows, in the columns that all of them define."""
        rows = [member.last_row for member in self.trainers if member.last_row]
        names = [name for name in rows[0] if all(row.get(name) is not None for row in rows)] if rows else []
        return {name: sum(row[name] for row in rows) / len(rows) for name in names}

    def estimate_remaining_seconds(self) -> float | None:
        """Return the estimated seconds until `epochs` is reached, ignoring early stopping, or None if unknown."""
        progress = self.progress
        if progress <= self._first_progress:
            return None
        seconds_per_epoch = (self.seconds - self._first_seconds) / (progress - self._first_progress)
        return seconds_per_epoch * (self.epochs - progress)
