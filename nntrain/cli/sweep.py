"""The `sweep` command: hyperparameter search."""

import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import ConfigArguments, JobsOption, JsonOption, SchedulerOption, split_arguments
from nntrain.cli.scores import format_setting
from nntrain.formatting import format_number

if TYPE_CHECKING:
    from nntrain.cli.job_progress import JobProgress
    from nntrain.search.trial import Trial
    from nntrain.search.trial_store import TrialStore

MAX_LIVE_BEST_TRIALS = 8
MAX_LIVE_RUNNING_TRIALS = 4
MAX_RESULT_TRIALS = 30


def run_command(
    arguments: ConfigArguments = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="The output directory, by default runs/<config name>-sweep."),
    ] = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the sweep in the output directory, skipping completed trials.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Search the hyperparameters in a config's sweep block, and keep the best run."""
    from nntrain.search.executors.factory import create_executor

    paths, overrides = split_arguments(arguments, "CONFIG")
    with create_executor(jobs, scheduler) as executor:  # the workers start during the slow imports below
        from nntrain.cli.job_progress import JobProgress
        from nntrain.config.loading import load_document
        from nntrain.runs.fit import FitRequest
        from nntrain.search.sweep import run_sweep

        request = FitRequest(load_document(paths[0], overrides), output_directory, resume)
        with JobProgress() as progress:
            store = run_sweep(request, executor, partial(_show_progress, progress))
    if json:
        terminal.print_json(store.to_summary())
    else:
        terminal.print_result(_format_trial_table(store, store.ranked_trials[:MAX_RESULT_TRIALS]), has_heading=True)
    _log_outcome(store)


def _show_progress(progress: JobProgress, store: TrialStore) -> None:
    def format_table() -> str:
        best_trials = store.ranked_trials[:MAX_LIVE_BEST_TRIALS]
        running_trials = [trial for trial in store.all_trials if trial.status == "running"][:MAX_LIVE_RUNNING_TRIALS]
        position = f"{len(store.completed_trials):,} of {store.trial_count:,} trials"
        heading = f"{position}  {progress.format_elapsed_time()}  {_format_status_counts(store)}"
        return f"{heading}\n{_format_trial_table(store, best_trials + running_trials)}"

    def format_line(number: int) -> str:
        trial = store.trials[number]
        outcome = f"{store.metric} {format_number(trial.score)}" if trial.status == "finished" else trial.status
        return f"trial {number}/{store.trial_count}  {outcome}  {_format_overrides(trial)}"

    progress.update_display((trial.number for trial in store.completed_trials), format_line, format_table)


def _log_outcome(store: TrialStore) -> None:
    failed_trials = [trial for trial in store.completed_trials if trial.status == "failed"]
    if failed_trials:
        first = failed_trials[0]
        terminal.logger.warning(f"{len(failed_trials):,} trial(s) failed. Trial {first.number}: {first.error_message}")
    best = store.best_trial
    assert best
    terminal.logger.info(f"{_format_status_counts(store)}. The best is trial {best.number}: {_format_overrides(best)}")
    terminal.logger.info(f"Its run is {store.directory.best}, and its config {store.directory.config}")


def _format_status_counts(store: TrialStore) -> str:
    counts = Counter(trial.status for trial in store.ranked_trials)
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def _format_overrides(trial: Trial) -> str:
    """Return the settings of `trial` as shell-quoted KEY=VALUE arguments."""
    from nntrain.config.yaml_io import dump_inline

    return shlex.join(f"{key}={dump_inline(value)}" for key, value in trial.settings.items())


def _format_trial_table(store: TrialStore, trials: Sequence[Trial]) -> str:
    header = ["trial", "state", store.metric, *store.swept_keys, "epochs"]
    rows = [
        [str(trial.number), trial.status, trial.score, *map(format_setting, trial.settings.values()), trial.epochs]
        for trial in trials
    ]
    return terminal.format_table([header, *rows], left_aligned_count=2)
