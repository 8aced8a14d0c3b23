"""K-fold cross-validation: the mean and standard error of each metric, and out-of-fold predictions."""

import logging
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data import SPLIT_KEYS
from nntrain.config.data_splits import load_config_rows
from nntrain.config.resolved import dump_settings
from nntrain.config.yaml_io import dump_yaml
from nntrain.data.raw_dataset import DiskInputs, RawDataset
from nntrain.data.splits import SplitKeys, make_split_masks
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.io.atomic_write import atomic_write, to_json, write_text
from nntrain.io.table_writer import write_table
from nntrain.metrics.base import TARGETS
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.runs.fit import FitRequest, validate_request
from nntrain.runs.prediction_files import log_omitted_probabilities, should_omit_probabilities
from nntrain.runs.record import record_run
from nntrain.search.executors.base import Job, JobExecutor, SharedData
from nntrain.search.folds import (
    Fold,
    FoldResult,
    NetworkStates,
    concatenate_columns,
    evaluate_fold,
    prepare_fold,
    train_fold_networks,
)
from nntrain.search.job_config import pin_thread_count
from nntrain.stored_format import Metrics, RunRecord

log = logging.getLogger("nntrain")

MAX_TRAINING_JOBS_PER_FOLD = 16  # each job encodes the fold again
MAX_FOLD_ROWS = 10**8  # folds x rows
PREDICTIONS_FILE = "predictions.csv"

type ProgressHandler = Callable[[Mapping[int, Metrics]], None]
"""Receives the metrics of the completed folds, by fold number, several times a second."""


class CrossValidationResult(TypedDict):
    """The output of `cv --json`, and the contents of metrics.json."""

    run: str
    mean: Metrics
    standard_error: Metrics
    folds: list[Metrics]


def cross_validate(
    request: FitRequest, fold_count: int, executor: JobExecutor, on_progress: ProgressHandler
) -> CrossValidationResult:
    """Fit and evaluate `fold_count` folds on `executor`, and write the results into the output directory."""
    with request.document.locate_errors():
        user_config, directory = validate_request(request, "cv")
        raw = _load_rows_without_test_split(user_config)
        if fold_count * len(raw) > MAX_FOLD_ROWS:
            raise ConfigError(
                f"--folds {fold_count}: folds x rows exceeds the limit of {MAX_FOLD_ROWS:,} for {len(raw):,} rows",
                hint="use 5 or 10 folds",
            )
        config = _make_fold_config(user_config)
        executor.configure_jobs(config.training.threads or 1, isinstance(raw.inputs, DiskInputs), raw.has_disk_cache)
        folds = [Fold(config, index, fold_count) for index in range(fold_count)]
        resolved_settings, network_count, head = _validate_fold(raw, folds[0])
        if backbone := resolved_settings.model.backbone:  # a worker without a connection must not train from scratch
            folds = [fold._replace(config=config.with_model(backbone=backbone)) for fold in folds]
        resolved_settings = resolved_settings.with_data(train=user_config.data.train, test=user_config.data.test)
        log.info(f"{fold_count} {_describe_folds(raw.split_keys)} of {len(raw):,} rows")
        log.info(f"Split: {raw.describe_split()}")
        if (positive_class := resolved_settings.data.positive_class) is not None:
            log.info(f"The positive class is {positive_class!r}.")
        split_data = user_config.data.model_copy(update=resolved_settings.data.model_dump(include=set(SPLIT_KEYS)))
        record: RunRecord = {
            "kind": "cv",
            "hashes": raw.hashes,
            "split": {"seed": user_config.seed, "data": split_data.model_dump(mode="json"), "folds": fold_count},
        }
        settings = dump_settings(resolved_settings)
        if config.training.time_limit:  # one job plans and trains all networks of a fold, so each has its own settings
            settings = user_config.model_dump(mode="json", exclude_unset=True)
            network_count = 1
        with directory.lock(keep_previous=False), record_run(directory, record):
            write_text(directory.config, dump_yaml(settings))
            fold_results = _FoldRunner(raw, folds, network_count).run_folds(executor, on_progress)
            _write_predictions(directory.path / PREDICTIONS_FILE, fold_results)
            fold_metrics = [fold_result.metrics for fold_result in fold_results]
            mean, standard_error = compute_mean_and_standard_error(fold_metrics)
            result: CrossValidationResult = {
                "run": str(directory.path),
                "mean": mean,
                "standard_error": standard_error,
                "folds": fold_metrics,
            }
            write_text(directory.metrics, to_json(result))
    if warning := head.diagnose_metrics(mean, "the held-out rows of all folds"):
        log.warning(warning)
    return result


def compute_mean_and_standard_error(fold_metrics: Sequence[Metrics]) -> tuple[Metrics, Metrics]:
    """Return the mean and the standard error of each metric, over the folds in which that metric is defined.

    Both are None for the `confusion` summary of many classes, whose folds list different confusions.
    """
    mean: Metrics = {}
    standard_error: Metrics = {}
    for name in fold_metrics[0]:
        if name == TARGETS:
            mean[name] = {}
            standard_error[name] = {}
            for target in fold_metrics[0][name]:
                by_fold = [metrics[name][target] for metrics in fold_metrics if metrics[name]]
                mean[name][target], standard_error[name][target] = compute_mean_and_standard_error(by_fold)
            continue
        values = np.array(
            [metrics[name] for metrics in fold_metrics if not isinstance(metrics[name], dict | None)], float
        )
        mean[name] = values.mean(0).tolist() if len(values) else None
        standard_error[name] = (values.std(0, ddof=1) / np.sqrt(len(values))).tolist() if len(values) > 1 else None
    return mean, standard_error


class _FoldRunner:
    """Queues the jobs of `folds`, and collects their results.

    With parallel workers, several jobs train the `network_count` networks of a fold, and a final job evaluates them.
    """

    def __init__(self, raw: RawDataset, folds: Sequence[Fold], network_count: int) -> None:
        self.folds = folds
        self.network_count = network_count
        self._data = SharedData(raw)
        self._queue: deque[Job[Any]] = deque()
        self._job_results: defaultdict[int, list[NetworkStates]] = defaultdict(list)  # by fold number
        self._results: dict[int, FoldResult] = {}  # by fold number

    def run_folds(self, executor: JobExecutor, on_progress: ProgressHandler) -> list[FoldResult]:
        def report_progress() -> None:
            on_progress({number: result.metrics for number, result in self._results.items()})

        jobs_per_fold = 1 if executor.is_serial else min(self.network_count, MAX_TRAINING_JOBS_PER_FOLD)
        for fold in self.folds:
            if jobs_per_fold == 1:
                self._queue.append(self._make_evaluation_job(fold, {}))
            else:
                self._queue.extend(self._make_training_jobs(fold, jobs_per_fold))
        executor.run_jobs(self._pop_job, report_progress)
        report_progress()
        return [self._results[fold.number] for fold in self.folds]

    def _pop_job(self) -> Job[Any] | None:
        return self._queue.popleft() if self._queue else None

    def _make_training_jobs(self, fold: Fold, job_count: int) -> list[Job[NetworkStates]]:
        selections = [slice(first_index, None, job_count) for first_index in range(job_count)]
        on_result = partial(self._add_trained_networks, fold, job_count)
        return [Job(train_fold_networks, self._data, (fold, selection), on_result) for selection in selections]

    def _make_evaluation_job(self, fold: Fold, trained_networks: NetworkStates) -> Job[FoldResult]:
        return Job(evaluate_fold, self._data, (fold, trained_networks), partial(self._add_result, fold))

    def _add_trained_networks(self, fold: Fold, job_count: int, states: NetworkStates) -> None:
        self._job_results[fold.number].append(states)
        if len(self._job_results[fold.number]) == job_count:
            trained_networks = dict(ChainMap(*self._job_results.pop(fold.number)))
            self._queue.appendleft(self._make_evaluation_job(fold, trained_networks))

    def _add_result(self, fold: Fold, result: FoldResult) -> None:
        self._results[fold.number] = result


def _load_rows_without_test_split(config: Config) -> RawDataset:
    raw = load_config_rows(config)
    if isinstance(config.data.test, Path) or not config.data.test:
        return raw
    train_mask, _, test_mask = make_split_masks(raw.split_keys, 0, config.data.test, config.seed)
    log.info(f"The {test_mask.sum():,} test rows are excluded")
    return raw.take(train_mask)


def _make_fold_config(user_config: Config) -> Config:
    """Return `user_config` without file paths. Each fold takes its validation split from its training rows."""
    validation = user_config.data.validation
    if isinstance(validation, Path):
        log.info(
            "data.validation (%s) is not used: each fold takes its validation split from its training rows", validation
        )
        validation = None
    return pin_thread_count(user_config.with_data(train=Path("-"), validation=validation, test=0.0))


def _validate_fold(raw: RawDataset, fold: Fold) -> tuple[Config, int, Head]:
    """Build the networks of `fold`, so that an invalid config fails before anything is written.

    Return the resolved settings, the number of networks and the head.
    """
    config, splits, _ = prepare_fold(raw, fold)
    if should_omit_probabilities(len(raw), splits.encoder.targets):
        log_omitted_probabilities(PREDICTIONS_FILE)
    trainer = EnsembleTrainer(config, splits)
    return config.settings, len(trainer.member_trainers), trainer.member_trainers[0].network.head


def _describe_folds(keys: SplitKeys) -> str:
    if keys.times is not None:
        return "time-ordered folds"
    if keys.groups is not None:
        return "grouped folds"
    return "folds" if keys.strata is None else "stratified folds"


def _write_predictions(path: Path, fold_results: Sequence[FoldResult]) -> None:
    columns = concatenate_columns([result.predictions for result in fold_results])
    row_order = columns["row"].argsort()
    with atomic_write(path) as file:
        write_table(file, [{name: column[row_order] for name, column in columns.items()}])
