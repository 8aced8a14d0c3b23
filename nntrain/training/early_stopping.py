"""Early stopping: retains the weights of the best epoch, and ends training when the monitored metric plateaus."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nntrain.dataset import Array
from nntrain.metrics.base import is_higher_better
from nntrain.stored_format import EarlyStoppingState

LOG_EVIDENCE = "log_evidence"


def get_minimized_score(row: Mapping[str, float | None], column: str) -> float:
    """Return `row[column]`, negated if higher values are better. A missing or non-finite value becomes infinity."""
    value = row[column]
    if value is None or not math.isfinite(value):
        return math.inf
    if column == LOG_EVIDENCE or is_higher_better(column.removeprefix("validation_")):
        return -value
    return value


@dataclass
class EarlyStopping:
    """Tracks the minimized score of `monitored_metric`, and stops after `patience` epochs without improvement.

    Any decrease of the score updates `best_epoch`. Only a decrease of more than `min_delta` below `reference_score`
    resets `epochs_without_improvement`.
    """

    monitored_metric: str
    patience: int
    min_delta: float = 0.0
    train_weight: float = 0.0
    best_score: float = math.inf
    best_epoch: int = 0  # 0 until a score is finite
    reference_score: float = math.inf
    epochs_without_improvement: int = 0
    best_storage: Array | None = None

    @property
    def should_stop(self) -> bool:
        return self.epochs_without_improvement >= self.patience

    def compute_score(self, row: Mapping[str, float | None]) -> float:
        """Return (1 - train_weight) * the minimized score of `monitored_metric` + train_weight * train_loss."""
        score = get_minimized_score(row, self.monitored_metric)
        if not self.train_weight:
            return score
        return (1 - self.train_weight) * score + self.train_weight * get_minimized_score(row, "train_loss")

    def observe_score(self, epoch: int, score: float, storage: Array) -> None:
        """Record the `score` of `epoch`, and copy the network's `storage` if the score is the lowest so far."""
        if score < self.best_score:
            self.best_score = score
            self.best_epoch = epoch
            self.best_storage = storage.copy()
        if score < self.reference_score - self.min_delta:
            self.reference_score = score
            self.epochs_without_improvement = 0
        elif self.best_epoch > 0:  # epochs before the metric is first defined do not count toward `patience`
            self.epochs_without_improvement += 1

    def state_dict(self) -> EarlyStoppingState:
        """Return the scores and counters. `Trainer` stores `best_storage` separately, by parameter name."""
        return {
            "best": self.best_score,
            "best_epoch": self.best_epoch,
            "mark": self.reference_score,
            "waited": self.epochs_without_improvement,
        }

    def load_state_dict(self, state: EarlyStoppingState) -> None:
        self.best_score = state["best"]
        self.best_epoch = state["best_epoch"]
        self.reference_score = state["mark"]
        self.epochs_without_improvement = state["waited"]
