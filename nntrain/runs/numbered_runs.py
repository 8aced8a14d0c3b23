"""Runs in directories that no later fit renames: `<name>.<n>`, with `<name>` as a symbolic link to the latest one."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nntrain.errors import WriteError
from nntrain.io.atomic_write import PARTIAL_SUFFIX, translate_write_errors
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.runs.fit import FitRequest, FitResult, fit_run, validate_request
from nntrain.runs.run_directory import RUNS_DIRECTORY, RunDirectory

log = logging.getLogger("nntrain")


def fit_numbered_run(request: FitRequest) -> FitResult:
    """Fit `request`, which has no output directory, in a new numbered directory, or resume the latest run."""
    with request.document.locate_errors(), _lock_directory(RUNS_DIRECTORY):
        _, default = validate_request(request)
    latest = RunDirectory(default.path.absolute())
    if request.resume and latest.is_run():
        return fit_run(request._replace(output_directory=latest.path.resolve()))
    with translate_write_errors(default.path):
        latest.path.parent.mkdir(parents=True, exist_ok=True)
        path = latest.create_numbered_directory()
    try:
        return fit_run(request._replace(output_directory=path), [_LinkCallback(latest, path)])
    finally:
        with suppress(OSError):  # it is empty only if the request was invalid
            path.rmdir()


class _LinkCallback(Callback):
    """Makes `latest` a link to its sibling `path` when training starts. A run that is in `latest` itself is renamed."""

    def __init__(self, latest: RunDirectory, path: Path) -> None:
        self.latest = latest
        self.path = path

    def on_fit_start(self, trainer: EnsembleTrainer) -> None:
        link = self.latest.path
        try:
            with _lock_directory(link.parent):
                if link.is_dir() and not link.is_symlink():
                    with self.latest.lock(keep_previous=False):
                        pass  # the lock renames the run, and leaves an empty directory
                    link.rmdir()
                temporary_link = self.path / f".link{PARTIAL_SUFFIX}"
                temporary_link.symlink_to(self.path.name)
                temporary_link.replace(link)
        except (OSError, WriteError) as error:
            log.warning("%s does not refer to the latest run, %s (%s)", link, self.path, error)


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    """Wait for an exclusive lock on the directory `path`, if it exists and its file system supports locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may keep the descriptor open
        yield
