"""A hyperparameter sweep: ranks trials by a validation metric, and writes the best one as an ordinary run."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.resolved import ResolvedConfig
from nntrain.config.yaml_io import dump_yaml
from nntrain.dataset import ArrayDataset, LazyDataset
from nntrain.errors import ConfigError, DataError, DivergedError, NntrainError
from nntrain.heads.base import Head
from nntrain.io.atomic_write import write_text
from nntrain.metrics.base import split_metric_name
from nntrain.runs.fit import FitRequest, execute_fit, validate_request
from nntrain.runs.plan import FitPlan
from nntrain.runs.record import record_run
from nntrain.runs.run_directory import RunDirectory
from nntrain.search.executors.base import Job, JobExecutor, SharedData
from nntrain.search.pruning import MedianPruner
from nntrain.search.search_space import Point, SearchSpace
from nntrain.search.split_cache import SplitCache
from nntrain.search.trial import Trial, get_logged_metric
from nntrain.search.trial_job import TrialResult, run_trial
from nntrain.search.trial_store import TrialStore
from nntrain.stored_format import Settings, SweepOrigin

log = logging.getLogger("nntrain")

_KEYS_THAT_CHANGE_LOSS = ("data.target_transform", "model", "model.output", "model.output.type")

type ProgressHandler = Callable[[TrialStore], None]


def run_sweep(request: FitRequest, executor: JobExecutor, on_progress: ProgressHandler) -> TrialStore:
    """Run or resume the sweep of `request` on `executor`. `on_progress` is called several times a second."""
    with request.document.locate_errors():
        user_config, directory = validate_request(request, "sweep")
        sweep = Sweep(SearchSpace(request.document, user_config), user_config, directory)
        executor.configure_jobs(user_config.training.threads or 1, sweep.is_streamed, sweep.has_disk_cache)
        is_resuming = request.resume and directory.is_run()
        with directory.lock(keep_previous=is_resuming):
            if is_resuming:
                sweep.store.load_checkpoint()
            with record_run(directory, {"kind": "sweep", "hashes": sweep.store.origin["hashes"]}):
                sweep.run_trials(executor, on_progress)
    return sweep.store


class Sweep:
    """Creates the trials of `space`, and records their results in `store`. The constructor writes no file."""

    def __init__(self, space: SearchSpace, user_config: Config, directory: RunDirectory) -> None:
        self.space = space
        self.seed = user_config.seed
        self.is_pruning_enabled = bool(space.spec.trials) if space.spec.prune is None else space.spec.prune
        self._split_cache = SplitCache()
        base_config = space.build_config({})
        splits = self._split_cache.get_splits(base_config).value
        self.has_disk_cache = isinstance(splits.train, LazyDataset)
        self.is_streamed = not isinstance(splits.train, ArrayDataset | LazyDataset)
        self.metric = _resolve_metric(space, _build_head(base_config, splits))
        _check_has_validation_rows(resolve_config(base_config, splits), splits)
        origin: SweepOrigin = {"config": _dump_origin_settings(user_config, space), "hashes": splits.hashes}
        self.store = TrialStore(directory, self.metric, list(space.dimensions), space.trial_count, origin)
        self._trial_numbers = iter(range(1, space.trial_count + 1))
        self._choose_point = self._make_point_sampler()

    def run_trials(self, executor: JobExecutor, on_progress: ProgressHandler) -> None:
        """Run the remaining trials, and write the best run. On any exception, first save the completed trials."""
        store = self.store
        try:
            executor.run_jobs(self._create_next_job, partial(self._report_progress, on_progress))
            on_progress(store)
        except BaseException as error:
            store.save_files()
            log.info(f"{len(store.completed_trials):,} trials are saved: rerun the command with --resume to continue.")
            executor.shutdown()
            is_stopped_by_signal = not isinstance(error, Exception)
            if is_stopped_by_signal and store.best_trial and not self._requires_refit(store.best_trial):
                self._write_best_run(store.best_trial)
            raise
        store.save_files()
        if not store.best_trial:
            raise _make_no_finished_trial_error(store.completed_trials)
        self._write_best_run(store.best_trial)

    def _report_progress(self, on_progress: ProgressHandler) -> None:
        on_progress(self.store)
        self.store.save_files_if_due()

    def _make_point_sampler(self) -> Callable[[int], Point]:
        """Return a function from a trial number to its point. A grid search does not import Optuna."""
        if self.space.is_grid:
            return lambda number: self.space.get_grid_point(number - 1)
        from nntrain.search.sampler import sample_point

        return lambda number: sample_point(self.space, self.store.all_trials, self.metric, self.seed, number)

    def _create_next_job(self) -> Job[TrialResult] | None:
        """Return the job of the next trial, after recording any trials with an invalid config as failed."""
        for number in self._trial_numbers:
            if number in self.store.trials:
                continue
            point = self._choose_point(number)
            trial = Trial(number, point, self.space.get_settings(point))
            try:
                user_config, config, splits = self._prepare_trial(trial)
            except (ConfigError, DataError) as error:
                self.store.add_result(replace(trial, status="failed", error_message=str(error)))
                continue
            pruner = MedianPruner.from_trials(self.metric, self.store.all_trials if self.is_pruning_enabled else [])
            best = self.store.best_trial
            arguments = (
                user_config if user_config.training.time_limit else config,
                trial,
                pruner,
                best.score if best else None,
            )
            self.store.trials[number] = trial
            return Job(run_trial, splits, arguments, lambda result: self.store.add_result(result.trial, result.state))
        return None

    def _prepare_trial(self, trial: Trial) -> tuple[Config, ResolvedConfig, SharedData[DataSplits]]:
        """Return the config of `trial`, which logs the sweep's metric, its resolved form, and its splits."""
        config = self.space.build_config(trial.settings)
        splits = self._split_cache.get_splits(config)
        logged_metrics = [*_build_head(config, splits.value).logged_metrics, *config.training.metrics]
        if get_logged_metric(self.metric) not in logged_metrics:
            config = config.with_training(metrics=[*config.training.metrics, self.metric])
        resolved = resolve_config(config, splits.value)
        _check_has_validation_rows(resolved, splits.value)
        return config, resolved, splits

    def _requires_refit(self, trial: Trial) -> bool:
        _, config, _ = self._prepare_trial(trial)
        return bool(config.model.refit)

    def _write_best_run(self, best: Trial) -> None:
        """Write the run directory best/ from the state of the trial `best`. Only model.refit requires training."""
        directory = RunDirectory(self.store.directory.best)
        record = directory.read_record()
        holds_same_trial = record.get("trial") == best.number
        if holds_same_trial and record.get("status") == "finished":
            return
        _, config, splits = self._prepare_trial(best)
        if (state := self.store.best_state) and "settings" in state:
            planned = Config.model_validate(state["settings"]).model_copy(update={"data": config.settings.data})
            config = ResolvedConfig.from_settings(planned, splits.value.encoder.targets)
        plan = FitPlan(config, splits.value, trial_state=self.store.best_state)
        write_text(self.store.directory.config, dump_yaml(plan.settings))
        with directory.lock(keep_previous=holds_same_trial):
            execute_fit(plan, directory, is_locked=True, trial=best.number)


def _build_head(config: Config, splits: DataSplits) -> Head:
    targets = splits.encoder.targets
    return config.model.resolve_architecture(targets).build_head(targets)


def _resolve_metric(space: SearchSpace, head: Head) -> str:
    """Return sweep.metric, or by default the primary metric of `head`."""
    error_key = ("sweep", "metric")
    metric = (space.spec.metric or head.primary_metric).removeprefix("validation_")
    if metric not in head.scalar_metric_names:
        hint = f"choose one of: {', '.join(head.scalar_metric_names)}"
        raise ConfigError(f"{space.spec.metric!r} is not a validation metric of this task", error_key, hint=hint)
    if (
        split_metric_name(metric)[1] == "loss" and head.density_dimension
    ):  # the loss of a density depends on the units of the targets
        for key in space.dimensions:
            if key in _KEYS_THAT_CHANGE_LOSS or key.startswith(("model.outputs", "model.loss_weights")):
                message = f"'loss' is not comparable between trials, because the swept key {key} changes its definition"
                raise ConfigError(message, error_key, hint="choose rmse or nll")
    return metric


def _check_has_validation_rows(config: ResolvedConfig, splits: DataSplits) -> None:
    if not splits.validation and not config.model.bagging:
        raise ConfigError(
            "a sweep requires validation rows to score its trials, but the validation split is empty",
            ("data", "validation"),
            hint="set it to a fraction or a file",
        )


def _dump_origin_settings(user_config: Config, space: SearchSpace) -> Settings:
    """Return the settings of `user_config` that must be unchanged on resume, including the key order of `space`."""
    settings = user_config.model_dump(mode="json", exclude={"sweep": {"trials"}, "training": {"threads"}})
    settings["sweep"] |= {"keys": list(space.dimensions), "kind": "grid" if space.is_grid else "search"}
    return settings


def _make_no_finished_trial_error(trials: list[Trial]) -> NntrainError:
    """Return an error with the message of the first diverged trial in `trials`, or else of the first trial."""
    diverged_trials = [trial for trial in trials if trial.status == "diverged"]
    error_class = DivergedError if diverged_trials else ConfigError
    first_trial = (diverged_trials or trials)[0]
    return error_class(f"no trial finished. Trial {first_trial.number}: {first_trial.error_message}")
