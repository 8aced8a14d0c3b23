"""The `nntrain fit` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nntrain import cli
from nntrain.cli import terminal
from nntrain.cli.arguments import ConfigArguments, JsonOption, SchedulerOption, split_arguments

if TYPE_CHECKING:
    from nntrain.runs.plan import Workers


def run_command(
    arguments: ConfigArguments = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="The run directory (default: runs/<config name>).")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume from the run directory's checkpoint, if one exists.")
    ] = False,
    init_from: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Initialize the weights from this run, for fine-tuning.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Validate the config and data, and print the resolved config and the layers."),
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", metavar="N", min=1, max=4096, help="Train N networks at a time, in worker processes."),
    ] = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Suppress progress and informational messages.")] = False,
) -> None:
    """Train a model, and write its run directory."""
    from nntrain.cli.fit_views import print_dry_run, print_fit_result
    from nntrain.cli.progress import ProgressCallback
    from nntrain.config.loading import load_document
    from nntrain.runs.fit import FitRequest, dry_run_fit, fit_run

    if quiet:
        terminal.suppress_info_logs()
    (config_path,), overrides = split_arguments(arguments, "CONFIG")
    document = load_document(config_path, overrides)
    with _start_workers(jobs, scheduler) as workers:
        request = FitRequest(document, output_directory, resume, init_from, None, cli.process_start_time, workers)
        if dry_run:
            print_dry_run(dry_run_fit(request), as_json)
        else:
            print_fit_result(fit_run(request, [ProgressCallback(quiet)]), as_json, quiet)


@contextmanager
def _start_workers(jobs: int | None, scheduler: str | None) -> Iterator[Workers | None]:
    """Yield the workers that --jobs and --scheduler request, or None to train on the threads of this process."""
    if jobs is None and scheduler is None:
        yield None
        return
    from nntrain.search.executors.factory import create_executor
    from nntrain.search.remote_training import RemoteNetworkTrainer

    with create_executor(jobs, scheduler) as executor:
        yield RemoteNetworkTrainer(executor)
