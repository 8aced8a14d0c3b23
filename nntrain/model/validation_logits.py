"""Unbiased metrics for a small fold on which a member also selects its best epoch.

Selecting the best epoch on a small fold biases its metrics optimistically: they exceed chance level even on pure noise.
Each fold is therefore evaluated with its member's logits at the epoch that was best on the other folds. A small
validation split is partitioned for the same purpose.
"""

import math
from collections.abc import Sequence

import numpy as np

from nntrain.dataset import Array
from nntrain.stored_format import ValidationLogitState
from nntrain.training.early_stopping import get_minimized_score
from nntrain.training.trainer import Trainer
from nntrain.training.validation import Validator

MAX_ROWS = 5000  # in all folds; the bias of the log loss is about 4 / rows, which is negligible beyond this
MAX_LOGITS = 100_000  # in all folds, for one snapshot
SNAPSHOT_EPOCH_RATIO = 1.1  # between consecutive snapshots, so that 2,000 epochs have about 60
MAX_SMALL_SPLIT_ROWS = 50  # a larger validation split is scored with the final model, as `eval` would score it
MAX_PARTITIONS = 5


def make_cross_fitting_masks(row_count: int) -> list[Array]:
    """Return the row mask of each of up to `MAX_PARTITIONS` interleaved partitions of `row_count` rows."""
    partitions = np.arange(row_count) % MAX_PARTITIONS
    return [partitions == index for index in range(min(MAX_PARTITIONS, row_count))]


class ValidationLogitHistory:
    """Snapshots of a network's validation logits and of its monitored score, for which lower is better."""

    def __init__(self, trainer: Trainer, validator: Validator) -> None:
        self.trainer = trainer
        self.validator = validator
        self.logits: list[Array] = []
        self.scores: list[float] = []
        self.latest_score = math.inf
        self.next_snapshot_epoch = 1

    def record_epoch(self, score: float) -> None:
        self.latest_score = score
        if self.trainer.epoch >= self.next_snapshot_epoch:
            self.logits.append(self.validator.predict_all_logits())
            self.scores.append(score)
            self.next_snapshot_epoch = math.ceil(self.trainer.epoch * SNAPSHOT_EPOCH_RATIO)

    def select_logits(self, others: Sequence[ValidationLogitHistory]) -> Array | None:
        """Return the logits of the snapshot at which the mean score of `others` is best, or None if none is finite.

        A shorter history is padded with its latest score and logits.
        """
        length = 1 + max(len(history.scores) for history in (self, *others))
        curves = [history.scores + [history.latest_score] * (length - len(history.scores)) for history in others]
        finite_curves = [curve for curve in curves if all(map(math.isfinite, curve))]
        if not finite_curves:
            return None
        best_index = int(np.mean(finite_curves, 0).argmin())
        return self.logits[best_index] if best_index < len(self.logits) else self.validator.predict_all_logits()

    def cross_fit_logits(self) -> Array:
        """Return the logits of each partition of the validation rows, from the snapshot that is best on the others."""
        snapshots = [self.validator.predict_all_logits(), *reversed(self.logits)]  # a tie selects the latest
        metric = self.trainer.monitored_metric
        logits = snapshots[0].copy()
        for mask in make_cross_fitting_masks(len(logits)):
            rows = (self.validator.score_logits(snapshot, ~mask) for snapshot in snapshots)
            scores = [get_minimized_score(row, metric) for row in rows]
            logits[mask] = snapshots[np.argmin(scores)][mask]
        return logits

    def state_dict(self) -> ValidationLogitState:
        return {
            "scores": self.scores,
            "latest_score": self.latest_score,
            "next_mark": self.next_snapshot_epoch,
            "logits": np.array(self.logits),
        }

    def load_state_dict(self, state: ValidationLogitState) -> None:
        self.scores = list(state["scores"])
        self.latest_score = state["latest_score"]
        self.next_snapshot_epoch = state["next_mark"]
        self.logits = list(state["logits"])
