"""Runs `fit_model` in a run directory: validates the request, locks the directory, trains and writes the results."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nntrain.config.config import Config
from nntrain.config.data import PATH_KEYS
from nntrain.config.document import ConfigDocument
from nntrain.config.optimizer import has_decoupled_decay
from nntrain.config.resolved import dump_settings
from nntrain.config.yaml_io import dump_yaml
from nntrain.errors import ConfigError, DataError
from nntrain.io.archive import load_archive
from nntrain.io.atomic_write import batch_writes, resolve_missing_parents, to_json, translate_write_errors, write_text
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.fit import fit_model
from nntrain.model.model import Model
from nntrain.runs.checkpoint import CheckpointCallback
from nntrain.runs.history import HistoryCallback, read_history
from nntrain.runs.plan import FitPlan, Workers, plan_fit
from nntrain.runs.record import record_run
from nntrain.runs.results import collect_warnings, compute_run_metrics
from nntrain.runs.run_directory import RunDirectory, get_default_directory
from nntrain.stored_format import CheckpointState, RunKind, RunRecord


class FitRequest(NamedTuple):
    document: ConfigDocument
    output_directory: Path | None = None
    resume: bool = False
    init_from: Path | None = None
    source: Any = None  # in-memory rows, such as a data frame, that replace the training file
    start_time: float | None = None  # a value of `time.monotonic`, from which training.time_limit counts
    workers: Workers | None = None


class FitResult(NamedTuple):
    model: Model
    seconds: float
    warnings: list[str]


def fit_run(request: FitRequest, callbacks: Sequence[Callback] = ()) -> FitResult:
    with request.document.locate_errors():
        user_config, directory = validate_request(request)
        if request.resume and directory.is_run():
            with directory.lock(keep_previous=True):
                plan = _plan_request(request, user_config, _load_checkpoint(directory))
                return execute_fit(plan, directory, callbacks, is_locked=True)
        return execute_fit(_plan_request(request, user_config), directory, callbacks)


def execute_fit(
    plan: FitPlan,
    directory: RunDirectory,
    callbacks: Sequence[Callback] = (),
    is_locked: bool = False,
    trial: int | None = None,
) -> FitResult:
    """Train `plan` and write the run to `directory`. If `is_locked` is false, a previous run in it is renamed.

    `trial` is the number of the sweep trial that the run comes from.
    """
    history = HistoryCallback(
        directory.history,
        contents=plan.checkpoint["history"].tobytes() if plan.checkpoint else b"",
        rows=plan.trial_state["rows"] if plan.trial_state else (),
    )
    with ExitStack() as lock, ExitStack() as record:
        setup = _RunSetup(plan, directory, history, None if is_locked else lock, record, trial)
        checkpoints = CheckpointCallback(plan, directory, history)
        model = fit_model(
            plan.config,
            plan.splits,
            [setup, *callbacks, checkpoints, history, *filter(None, [plan.guard])],
            initial_weights=plan.initial_weights,
            state=plan.trainer_state,
            train_remotely=partial(plan.workers.train_networks, plan.guard) if plan.workers else None,
        )
        with batch_writes():
            model.save(directory.model)
            model.run = directory.path
            metrics = compute_run_metrics(plan, model, read_history(directory.history))
            model.metrics = {"run": str(directory.path), **setup.summary, **metrics}
            write_text(directory.metrics, to_json(model.metrics))
            if model.spec.bagging:
                from nntrain.runs.prediction_files import write_out_of_fold_file

                write_out_of_fold_file(
                    directory.out_of_fold, model, plan.splits, checkpoints.fold_logits, setup.selection
                )
            record.close()  # marks the run as finished
    return FitResult(model, setup.seconds, collect_warnings(model, plan.splits))


def dry_run_fit(request: FitRequest) -> EnsembleTrainer:
    """Validate `request` and build the trainer as `fit_run` does, without training or writing files."""
    with request.document.locate_errors():
        user_config, directory = validate_request(request)
        checkpoint = _load_checkpoint(directory) if request.resume else None
        plan = _plan_request(request, user_config, checkpoint)
        trainer = EnsembleTrainer(plan.config, plan.splits, plan.initial_weights)
        if checkpoint:
            trainer.load_state_dict(checkpoint)
        return trainer


def validate_request(request: FitRequest, kind: RunKind = "fit") -> tuple[Config, RunDirectory]:
    """Return the validated config of `request`, and the output directory for the command `kind`.

    To resume a run, the document of `request` is migrated in place, so that it keeps the defaults of that run.
    """
    config = request.document.validate(Config)
    output_directory = request.output_directory or _choose_output_directory(request.document, config, kind)
    directory = RunDirectory(resolve_missing_parents(output_directory))
    directory.check_usable()
    if request.resume and directory.is_run() and directory.kind != kind:
        raise ConfigError(
            f"--resume: {directory.path} contains a {directory.kind} run, not a {kind} run",
            hint="pass a different directory to --out",
        )
    if request.resume:
        request.document.values = directory.migrate_settings(request.document.values)
        config = request.document.validate(Config)
    for key in PATH_KEYS:
        path = getattr(config.data, key)
        if isinstance(path, Path) and path.is_relative_to(os.path.realpath(directory.path)) and not request.resume:
            message = f"{path} is inside {directory.path}, which a new run would rename; pass a different --out"
            raise ConfigError(message, ("data", key))
    return config, directory


class _RunSetup(Callback):
    """Initializes `directory` only after the networks are built, so that an invalid config renames no previous run.

    It enters the directory's lock into `lock`, unless that is None, and the run's record into `record`.
    """

    def __init__(
        self,
        plan: FitPlan,
        directory: RunDirectory,
        history: HistoryCallback,
        lock: ExitStack | None,
        record: ExitStack,
        trial: int | None,
    ) -> None:
        self.plan = plan
        self.directory = directory
        self.history = history
        self.lock = lock
        self.record = record
        self.trial = trial

    def on_fit_start(self, trainer: EnsembleTrainer) -> None:
        directory = self.directory
        if self.lock is not None:
            self.lock.enter_context(directory.lock(keep_previous=False))
        with batch_writes():
            self.record.enter_context(record_run(directory, self._describe_run()))
            write_text(directory.config, dump_yaml(self.plan.settings))
            self.history.create_file()
        for path in (directory.metrics, directory.out_of_fold):
            with translate_write_errors(path):
                path.unlink(missing_ok=True)

    def on_train_end(self, trainer: EnsembleTrainer) -> None:
        self.summary = trainer.summarize_training()
        self.selection = trainer.get_selection()
        self.seconds = trainer.seconds
        if trainer.held_out.reduced_max_selected or any(network.config.cutoff for network in trainer.all_trainers):
            from nntrain.model.time_limit.guard import record_cutoffs

            write_text(self.directory.config, dump_yaml(dump_settings(record_cutoffs(trainer))))

    def _describe_run(self) -> RunRecord:
        config = self.plan.config
        details: RunRecord = {} if self.trial is None else {"trial": self.trial}
        return {
            **details,
            "threads": config.threads,
            "hashes": self.plan.splits.hashes,
            "split": {"seed": config.seed, "data": self.plan.settings["data"]},
            "objective": {
                "regularizer": {}
                if has_decoupled_decay(config.settings.optimizer)
                else self.plan.settings["regularizer"],
                "class_weights": config.settings.training.class_weights,
            },
        }


def _plan_request(request: FitRequest, user_config: Config, checkpoint: CheckpointState | None = None) -> FitPlan:
    return plan_fit(
        user_config,
        request.source,
        request.init_from,
        checkpoint,
        start_time=request.start_time,
        workers=request.workers,
    )


def _choose_output_directory(document: ConfigDocument, config: Config, kind: RunKind) -> Path:
    train = config.data.train
    data_name = "run" if str(train) == "-" else train.name.partition(".")[0]
    directory = get_default_directory(document.path or Path(data_name))
    return directory if kind == "fit" else directory.with_name(f"{directory.name}-{kind}")


def _load_checkpoint(directory: RunDirectory) -> CheckpointState | None:
    """Return the checkpoint in `directory`, or None if the run was killed before it saved one."""
    if directory.checkpoint.exists():
        return load_archive(directory.checkpoint, "checkpoint")
    if directory.model.exists():
        raise DataError(
            f"{directory.checkpoint} is missing", hint=f"omit --resume, and use --init-from {directory.path}"
        )
    return None
