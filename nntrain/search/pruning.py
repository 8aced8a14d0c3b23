"""Median pruning: stops a trial whose learning curve is worse than the median of the finished trials' curves."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, Self

from nntrain.arithmetic import ceil_div
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.search.trial import Trial, get_logged_metric, to_minimized_score
from nntrain.stored_format import HistoryRow
from nntrain.training.early_stopping import get_minimized_score

MILESTONE_COUNT = 10  # trials are compared at each tenth of their epochs
PRUNING_MILESTONES = range(3, 9)  # earlier would penalize low learning rates, and later would save little time
MIN_FINISHED_TRIALS = 5


class TrialPruned(Exception):
    """Terminates the `fit_model` call of a pruned trial."""


class MedianPruner(NamedTuple):
    """Holds the `medians` of the finished trials' minimized `metric` by milestone. If empty, no trial is pruned."""

    metric: str
    medians: Sequence[float] = ()

    @classmethod
    def from_trials(cls, metric: str, trials: Sequence[Trial]) -> Self:
        curves = [trial.learning_curve for trial in trials if trial.status == "finished"]
        if len(curves) < MIN_FINISHED_TRIALS:
            return cls(metric)
        minimized_curves = [[to_minimized_score(metric, score) for score in curve] for curve in curves]
        return cls(metric, [median(scores) for scores in zip(*minimized_curves, strict=True)])

    def should_prune(self, learning_curve: Sequence[float]) -> bool:
        return any(
            milestone in PRUNING_MILESTONES and to_minimized_score(self.metric, score) > median_score
            for milestone, (score, median_score) in enumerate(zip(learning_curve, self.medians, strict=False), 1)
        )


class PruningCallback(Callback):
    """Records `learning_curve`, and raises TrialPruned when `pruner` rejects it.

    The value at a milestone is the mean over all networks of their best score so far, once all have reached it.
    """

    def __init__(self, pruner: MedianPruner) -> None:
        self.pruner = pruner
        self.learning_curve: list[float] = []
        self._history_column = f"validation_{get_logged_metric(pruner.metric)}"
        self._best_scores: list[list[float]] = []  # for each network, the running minimum after each epoch

    @property
    def completed_epochs(self) -> int:
        """The number of epochs that every network has completed."""
        return min(map(len, self._best_scores))

    def on_fit_start(self, trainer: EnsembleTrainer) -> None:
        self._best_scores = [[] for _ in trainer.member_trainers]

    def on_epoch_end(self, row: HistoryRow) -> None:
        if (index := row.get("member", 1) - 1) >= len(self._best_scores):  # after the screening of a portfolio
            return
        best_scores = self._best_scores[index]
        previous_best = best_scores[-1] if best_scores else math.inf
        best_scores.append(min(get_minimized_score(row, self._history_column), previous_best))

    def on_step(self, trainer: EnsembleTrainer) -> None:
        previous_length = len(self.learning_curve)
        self._extend_learning_curve(trainer)
        has_new_milestone = previous_length < len(self.learning_curve) < MILESTONE_COUNT
        if has_new_milestone and self.pruner.should_prune(self.learning_curve):
            raise TrialPruned

    def on_train_end(self, trainer: EnsembleTrainer) -> None:
        self._extend_learning_curve(trainer)

    def _extend_learning_curve(self, ensemble: EnsembleTrainer) -> None:
        for milestone in range(len(self.learning_curve) + 1, MILESTONE_COUNT + 1):
            scores = []
            for member, best_scores in zip(ensemble.member_trainers, self._best_scores, strict=False):
                epoch = ceil_div(member.trainer.max_epochs * milestone, MILESTONE_COUNT)
                if member.trainer.stop_reason:
                    epoch = min(epoch, member.trainer.epoch)
                if len(best_scores) < epoch:
                    return
                scores.append(best_scores[epoch - 1])
            self.learning_curve.append(to_minimized_score(self.pruner.metric, sum(scores) / len(scores)))
