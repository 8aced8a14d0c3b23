"""The job that trains and scores one trial of a sweep."""

from collections.abc import Sequence
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.resolved import ResolvedConfig, dump_settings
from nntrain.errors import ConfigError, DivergedError
from nntrain.metrics.base import flatten_metrics
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.fit import fit_model
from nntrain.model.model import Model
from nntrain.search.pruning import MedianPruner, PruningCallback, TrialPruned
from nntrain.search.trial import Trial, to_minimized_score
from nntrain.stored_format import BestTrialState, HistoryRow


class TrialResult(NamedTuple):
    trial: Trial
    state: BestTrialState | None = None  # only if the trial can be the best, because the state can be large


class TrialStateCallback(Callback):
    """Collects the history and the trainer of a trial, from which the best run is written without retraining."""

    def __init__(self) -> None:
        self.history: list[HistoryRow] = []
        self.planned_settings: Config | None = None  # of a trial with a time limit

    def on_fit_start(self, trainer: EnsembleTrainer) -> None:
        self.trainer = trainer

    def on_epoch_end(self, row: HistoryRow) -> None:
        self.history.append(row)

    def state_dict(self) -> BestTrialState:
        state: BestTrialState = {**self.trainer.state_dict(), "rows": self.history}
        if self.planned_settings:
            state["settings"] = dump_settings(self.planned_settings)
        return state


def run_trial(
    splits: DataSplits,
    config: ResolvedConfig | Config,
    trial: Trial,
    pruner: MedianPruner,
    best_score: float | None,
    callbacks: Sequence[Callback],
) -> TrialResult:
    """Train `trial` without model.refit, and return its outcome. `best_score` is that of the best trial so far.

    An unresolved `config` has a time limit, for which it is planned on this worker.
    """
    start_time = monotonic()
    metric = pruner.metric
    pruning = PruningCallback(pruner)
    collector = TrialStateCallback()
    state = None
    try:
        all_callbacks = [*callbacks, pruning, collector]
        if isinstance(config, ResolvedConfig):
            model = fit_model(config, splits, all_callbacks, skip_refit=True)
        else:
            from nntrain.model.time_limit.deadline import Deadline
            from nntrain.model.time_limit.fit import fit_before_deadline

            assert config.training.time_limit
            deadline = Deadline(config.training.time_limit)
            model, collector.planned_settings = fit_before_deadline(
                config, splits, deadline, all_callbacks, skip_refit=True
            )
        trial = _score_trial(trial, model, splits, metric, collector.trainer.summarize_training()["epochs"])
    except TrialPruned:
        trial = replace(trial, status="pruned", epochs=pruning.completed_epochs)
    except DivergedError as error:
        trial = replace(trial, status="diverged", error_message=str(error))
    except ConfigError as error:
        trial = replace(trial, status="failed", error_message=str(error))
    if trial.status == "finished" and to_minimized_score(metric, trial.score) <= to_minimized_score(metric, best_score):
        state = collector.state_dict()
    return TrialResult(replace(trial, learning_curve=pruning.learning_curve, seconds=monotonic() - start_time), state)


def _score_trial(trial: Trial, model: Model, splits: DataSplits, metric: str, epochs: int) -> Trial:
    metrics = model.validation_metrics
    if not metrics and splits.validation:
        metrics = model.compute_metrics(splits.validation.iter_chunks())
    assert metrics
    trial = replace(trial, epochs=epochs, validation_metrics=metrics)
    if (score := flatten_metrics(metrics)[metric]) is None:
        return replace(trial, status="failed", error_message=f"the validation {metric} is undefined or not finite")
    return replace(trial, status="finished", score=score)
