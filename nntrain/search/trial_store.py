"""The trials of a sweep, and their files: checkpoint.h5, sweep.json and trials.csv."""

import logging
from time import monotonic
from typing import Any, TypedDict

import numpy as np

from nntrain.config.config import Config
from nntrain.config.yaml_io import dump_inline
from nntrain.dataset import Array
from nntrain.io.archive import load_archive, save_archive
from nntrain.io.atomic_write import atomic_write, to_json, write_text
from nntrain.io.table_writer import write_table
from nntrain.metrics.base import flatten_metrics, is_higher_better
from nntrain.runs.resume import check_unchanged
from nntrain.runs.run_directory import RunDirectory
from nntrain.search.trial import Trial, TrialSummary, to_minimized_score
from nntrain.stored_format import BestTrialState, Settings, SweepOrigin, SweepState

log = logging.getLogger("nntrain")

MAX_SAVE_TIME_FRACTION = 0.05
MAX_SAVE_INTERVAL_SECONDS = 60


class SweepSummary(TypedDict):
    """The output of `sweep --json`, and the contents of sweep.json."""

    run: str
    metric: str
    higher_is_better: bool
    keys: list[str]
    best: int | None
    trials: list[TrialSummary]


class TrialStore:
    """Holds the running and completed `trials`, by number, out of `trial_count` in all.

    `origin` has the config and the data hashes, which must be unchanged when the sweep resumes.
    """

    def __init__(
        self, directory: RunDirectory, metric: str, swept_keys: list[str], trial_count: int, origin: SweepOrigin
    ) -> None:
        self.directory = directory
        self.metric = metric
        self.swept_keys = swept_keys
        self.trial_count = trial_count
        self.origin = origin
        self.trials: dict[int, Trial] = {}
        self.best_state: BestTrialState | None = None
        self._has_unsaved_trials = False
        self._next_save_time = 0.0

    @property
    def all_trials(self) -> list[Trial]:
        return [self.trials[number] for number in sorted(self.trials)]

    @property
    def completed_trials(self) -> list[Trial]:
        return [trial for trial in self.all_trials if trial.status != "running"]

    @property
    def ranked_trials(self) -> list[Trial]:
        """The completed trials, best first. Ties are broken by the validation loss, and then by the trial number."""
        return sorted(self.completed_trials, key=self._get_sort_key)

    @property
    def best_trial(self) -> Trial | None:
        return min(self.completed_trials, key=self._get_sort_key) if self.best_state else None

    def add_result(self, trial: Trial, state: BestTrialState | None = None) -> None:
        """Record the completed `trial`, and keep its `state` if it is the best so far."""
        best = self.best_trial
        if state and (best is None or self._get_sort_key(trial) < self._get_sort_key(best)):
            self.best_state = state
        self.trials[trial.number] = trial
        self._has_unsaved_trials = True

    def to_summary(self) -> SweepSummary:
        best = self.best_trial
        return {
            "run": str(self.directory.path),
            "metric": self.metric,
            "higher_is_better": is_higher_better(self.metric),
            "keys": self.swept_keys,
            "best": best.number if best else None,
            "trials": [trial.to_summary() for trial in self.completed_trials],
        }

    def state_dict(self) -> SweepState:
        trials = [trial.state_dict() for trial in self.completed_trials]
        return {"origin": self.origin, "trials": trials, "winner": self.best_state}

    def load_state_dict(self, state: SweepState) -> None:
        """Restore the completed trials, or raise ConfigError if the config or the data differs from that of `state`."""
        origin = state["origin"]
        first_settings = _add_omitted_keys(origin["config"])
        check_unchanged(first_settings, self.origin["config"], origin["hashes"], self.origin["hashes"])
        self.trials = {trial.number: trial for trial in map(Trial.from_state_dict, state["trials"])}
        self.best_state = state["winner"]
        if any(trial.has_estimated_metrics for trial in self.trials.values()):
            log.warning(
                "the stored trials have extrapolated errors, which are lower than the measured errors of new trials; "
                "for an unbiased ranking, rerun the sweep without --resume"
            )

    def load_checkpoint(self) -> None:
        if self.directory.checkpoint.exists():
            self.load_state_dict(load_archive(self.directory.checkpoint, "sweep"))
            log.info(f"Resuming after {len(self.trials):,} of {self.trial_count:,} trials")

    def save_files(self) -> None:
        """Write checkpoint.h5, sweep.json and trials.csv. Resuming reads only the first, so they may be out of sync."""
        save_archive(self.directory.checkpoint, "sweep", self.state_dict())
        write_text(self.directory.path / "sweep.json", to_json(self.to_summary()))
        if self.completed_trials:
            with atomic_write(self.directory.path / "trials.csv") as file:
                write_table(file, [self._build_csv_columns()])
        self._has_unsaved_trials = False

    def save_files_if_due(self) -> None:
        """Save new results, at intervals that keep saving below `MAX_SAVE_TIME_FRACTION` of the wall time."""
        start_time = monotonic()
        if self._has_unsaved_trials and start_time >= self._next_save_time:
            self.save_files()
            end_time = monotonic()
            interval = min((end_time - start_time) / MAX_SAVE_TIME_FRACTION, MAX_SAVE_INTERVAL_SECONDS)
            self._next_save_time = end_time + interval

    def _get_sort_key(self, trial: Trial) -> tuple[float, float, float, int]:
        loss = (trial.validation_metrics or {}).get("loss")
        score_when_pruned = trial.learning_curve[-1] if trial.status == "pruned" else None
        return (
            to_minimized_score(self.metric, trial.score),
            to_minimized_score("loss", loss),
            to_minimized_score(self.metric, score_when_pruned),
            trial.number,
        )

    def _build_csv_columns(self) -> dict[str, Array]:
        trials = self.completed_trials
        best = self.best_trial
        best_metrics = best.validation_metrics if best else None
        columns: dict[str, list[Any]] = {
            "trial": [trial.number for trial in trials],
            "state": [trial.status for trial in trials],
            "score": [trial.score for trial in trials],
        }
        for key in self.swept_keys:
            columns[key] = [trial.settings[key] for trial in trials]
        flat_metrics = [flatten_metrics(trial.validation_metrics or {}) for trial in trials]
        for name in flatten_metrics(best_metrics or {}):
            columns[f"validation_{name}"] = [metrics.get(name) for metrics in flat_metrics]
        columns["epochs"] = [trial.epochs for trial in trials]
        columns["seconds"] = [trial.seconds for trial in trials]
        return {name: _to_column_array(values) for name, values in columns.items()}


def _to_column_array(values: list[Any]) -> Array:
    """Return a float array if all `values` are numbers or None, or else an array of their YAML texts."""
    if all(value is None or type(value) in (int, float) for value in values):
        return np.array(values, float)
    return np.array([value if isinstance(value, str) else dump_inline(value) for value in values], object)


def _add_omitted_keys(settings: Settings) -> Settings:
    """Return the stored `settings` of a sweep with the default of each key that an earlier version did not have."""
    config = Config.model_validate(settings | {"sweep": None})
    return config.model_dump(mode="json", exclude={"training": {"threads"}}) | {"sweep": settings["sweep"]}
