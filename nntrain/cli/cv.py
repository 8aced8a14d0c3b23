"""The `cv` command: k-fold cross-validation."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import ConfigArguments, JobsOption, JsonOption, SchedulerOption, split_arguments
from nntrain.cli.scores import format_metrics_table
from nntrain.formatting import format_number

if TYPE_CHECKING:
    from nntrain.cli.job_progress import JobProgress
    from nntrain.search.cross_validation import CrossValidationResult
    from nntrain.stored_format import Metrics

MAX_DISPLAYED_FOLDS = 10
_PROGRESS_METRICS = ("accuracy", "log_loss", "rmse", "nll")


def run_command(
    arguments: ConfigArguments = None,
    fold_count: Annotated[int, typer.Option("--folds", metavar="K", min=2, help="The number of folds.")] = 5,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="The output directory, by default runs/<config name>-cv."),
    ] = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    json: JsonOption = False,
) -> None:
    """Cross-validate a config, and write out-of-fold predictions."""
    from nntrain.search.executors.factory import create_executor

    paths, overrides = split_arguments(arguments, "CONFIG")
    with create_executor(jobs, scheduler) as executor:  # the workers start during the slow imports below
        from nntrain.cli.job_progress import JobProgress
        from nntrain.config.loading import load_document
        from nntrain.runs.fit import FitRequest
        from nntrain.search.cross_validation import PREDICTIONS_FILE, cross_validate

        request = FitRequest(load_document(paths[0], overrides), output_directory)
        with JobProgress() as progress:
            result = cross_validate(request, fold_count, executor, partial(_show_progress, progress, fold_count))
    terminal.logger.info("The out-of-fold predictions are in %s", Path(result["run"], PREDICTIONS_FILE))
    if json:
        terminal.print_json(result)
    else:
        terminal.print_result(_format_result_table(result), has_heading=True)


def _format_result_table(result: CrossValidationResult) -> str:
    columns = {"mean": result["mean"] | {"rows": None}, "standard error": result["standard_error"] | {"rows": None}}
    if len(result["folds"]) <= MAX_DISPLAYED_FOLDS:
        columns |= _build_fold_columns(dict(enumerate(result["folds"], 1)))
    return format_metrics_table(columns)


def _show_progress(progress: JobProgress, fold_count: int, metrics_by_fold: Mapping[int, Metrics]) -> None:
    def format_table() -> str:
        heading = f"{len(metrics_by_fold)} of {fold_count} folds  {progress.format_elapsed_time()}"
        table = format_metrics_table(_build_fold_columns(metrics_by_fold)) if metrics_by_fold else ""
        return f"{heading}\n{table}"

    def format_line(number: int) -> str:
        metrics = metrics_by_fold[number]
        fields = [f"{name} {format_number(metrics[name])}" for name in _PROGRESS_METRICS if name in metrics]
        return "  ".join([f"fold {number}/{fold_count}", *fields])

    progress.update_display(metrics_by_fold, format_line, format_table)


def _build_fold_columns(metrics_by_fold: Mapping[int, Metrics]) -> dict[str, Metrics]:
    """Return the last `MAX_DISPLAYED_FOLDS` entries of `metrics_by_fold`, keyed by column title."""
    return {f"fold {number}": metrics_by_fold[number] for number in sorted(metrics_by_fold)[-MAX_DISPLAYED_FOLDS:]}
