"""The run directory: its files, its lock, and the renaming of a previous run."""

import errno
import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from nntrain.errors import DataError, WriteError
from nntrain.io.atomic_write import PARTIAL_SUFFIX, UNSUPPORTED_ERRNOS, to_json, translate_write_errors, write_text
from nntrain.io.migration import migrate_settings
from nntrain.stored_format import FORMAT_VERSION, RunKind, RunRecord, Settings

log = logging.getLogger("nntrain")
RUNS_DIRECTORY = Path("runs")
_LOCK_FILE = ".lock"
_IGNORED_FILES = {_LOCK_FILE, ".DS_Store"}


def get_default_directory(config_path: Path) -> Path:
    """Return runs/<stem of `config_path`>. For a config.yaml, the name of its parent directory is used instead."""
    name = Path(os.path.abspath(config_path)).parent.name if config_path.stem == "config" else config_path.stem
    return RUNS_DIRECTORY / (name if name.strip(".") else "run")


def find_model(run: Path) -> Path:
    """Return the model path of `run`: a run directory, model file, or config file, which resolves to its latest run."""
    if run.suffix.lower() in (".yaml", ".yml") and not run.is_dir():
        run = _find_config_run(run)
    if not os.path.exists(run):
        raise DataError(f"{run}: no such run", hint="pass a run directory, a model.h5 or a config file")
    if not run.is_dir():
        return run
    directory = RunDirectory(run)
    if directory.model.exists():
        return directory.model
    if directory.kind == "sweep" and directory.best.exists():
        return find_model(directory.best)
    if directory.kind != "fit":
        hint = (
            "resume it with `nntrain sweep --resume`" if directory.kind == "sweep" else "train one with `nntrain fit`"
        )
        raise DataError(f"{run}: this {directory.kind} run contains no model", hint=hint)
    if not directory.is_run() and directory.contains_files():
        raise DataError(
            f"{run}: not a run directory, as it has no model.h5", hint="pass the directory that `nntrain fit` wrote"
        )
    if directory.read_record().get("status") == "diverged":
        raise DataError(
            f"{run}: this run contains no model, because training diverged",
            hint="lower optimizer.learning_rate, and rerun `nntrain fit`",
        )
    raise DataError(
        f"{run}: this run contains no model yet", hint="wait for training to save one, or run `nntrain fit --resume`"
    )


def _find_config_run(config_path: Path) -> Path:
    if config_path.name == "config.yaml" and RunDirectory(config_path.parent).is_run():
        return config_path.parent
    path = get_default_directory(config_path)
    if not RunDirectory(path).is_run():
        raise DataError(
            f"{config_path}: there is no run in {path}", hint="train one with `nntrain fit`, or pass a run directory"
        )
    return path


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.model = path / "model.h5"
        self.checkpoint = path / "checkpoint.h5"
        self.history = path / "history.csv"
        self.metrics = path / "metrics.json"
        self.out_of_fold = path / "out_of_fold.csv"  # only of a bagged run
        self.record_file = path / "run.json"
        self.best = path / "best"  # the run of a sweep's best trial
        self._lock_failure: str | None = None  # the error message of `flock`, if the file system does not support it
        self.files = (self.config, self.model, self.checkpoint, self.history, self.metrics, self.record_file)

    def read_record(self) -> RunRecord:
        """Return the contents of run.json, or an empty dict if it is missing, invalid or not written by nntrain."""
        with suppress(OSError, ValueError, RecursionError):
            match record := json.loads(self.record_file.read_bytes()):
                case {"versions": {"nntrain": _}}:
                    return cast(RunRecord, record)
        return {}

    def write_record(self, record: RunRecord) -> None:
        """Write `record` to run.json, which is written first and marks the directory as a run."""
        write_text(self.record_file, to_json(record))

    @property
    def kind(self) -> RunKind:
        """The command that wrote the directory."""
        return self.read_record().get("kind", "fit")

    @property
    def first_format_version(self) -> int:
        """The format version in which the run started. A resumed run keeps the defaults of that version."""
        record = self.read_record()
        return record.get("first_format", int(record.get("versions", {}).get("format", FORMAT_VERSION)))

    def migrate_settings(self, settings: Settings) -> Settings:
        """Return the config `settings` of this run, with the defaults of `first_format_version` made explicit."""
        return migrate_settings(settings, self.first_format_version)

    def is_run(self) -> bool:
        return bool(self.read_record())

    def contains_files(self) -> bool:
        return any(name not in _IGNORED_FILES and not _is_partial_file(name) for name in os.listdir(self.path))

    def check_usable(self) -> None:
        """Raise WriteError if `path` exists and is neither an empty directory nor a run directory."""
        with translate_write_errors(self.path):
            if self._is_link_to_numbered_run():
                return
            if os.path.lexists(self.path) and (not self.path.is_dir() or (self.contains_files() and not self.is_run())):
                raise WriteError(f"{self.path}: the path exists and is not a run", hint="pass a new directory to --out")

    @contextmanager
    def lock(self, keep_previous: bool) -> Iterator[None]:
        """Lock the directory. Unless `keep_previous` is set, a run in it is renamed to the next free <name>.<n>."""
        self.check_usable()
        with translate_write_errors(self.path):
            if not keep_previous and self._is_link_to_numbered_run():
                self.path.unlink()
            descriptor = self._acquire_lock()
        try:
            with translate_write_errors(self.path):
                for name in filter(_is_partial_file, os.listdir(self.path)):
                    (self.path / name).unlink()
                if not keep_previous and self.is_run():
                    self._rename_previous_run()
                    previous_descriptor = descriptor
                    descriptor = self._acquire_lock()
                    os.close(previous_descriptor)
            if self._lock_failure:
                log.warning(
                    "%s: the file system does not support flock (%s), so a concurrent run in it would not be detected",
                    self.path,
                    self._lock_failure,
                )
            yield
        finally:
            with suppress(OSError):
                if self._is_current_lock_file(descriptor):
                    (self.path / _LOCK_FILE).unlink()
            os.close(descriptor)

    def create_numbered_directory(self) -> Path:
        """Create and return the first free `<name>.<n>` beside `path`. Concurrent calls return different paths."""
        number = 1
        while True:
            candidate = self.path.with_name(f"{self.path.name}.{number}")
            with suppress(FileExistsError):
                candidate.mkdir()
                return candidate
            number += 1

    def _is_link_to_numbered_run(self) -> bool:
        """Return whether `path` is the link to `<name>.<n>` that `nntrain.fit` creates. Its target may be deleted."""
        pattern = rf"{re.escape(self.path.name)}\.\d+"
        return self.path.is_symlink() and re.fullmatch(pattern, os.readlink(self.path)) is not None

    def _acquire_lock(self) -> int:
        """Return the lock file's descriptor. The OS releases the lock on process exit, so it cannot become stale."""
        while True:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                raise WriteError(
                    f"{self.path}: the directory is locked by another run",
                    hint="wait for that run to finish, or pass a different --out",
                ) from None
            except OSError as error:
                if error.errno not in {errno.ENOLCK, *UNSUPPORTED_ERRNOS}:
                    os.close(descriptor)
                    raise
                self._lock_failure = error.strerror
                return descriptor
            with suppress(FileNotFoundError):  # the previous owner may have removed the file meanwhile
                if self._is_current_lock_file(descriptor):
                    return descriptor
            os.close(descriptor)

    def _is_current_lock_file(self, descriptor: int) -> bool:
        return os.path.samestat(os.fstat(descriptor), (self.path / _LOCK_FILE).stat())

    def _rename_previous_run(self) -> None:
        path = self.path.resolve()
        if Path.cwd().is_relative_to(path):
            raise WriteError(
                f"{self.path}: cannot rename the previous run, which contains the working directory",
                hint="pass a different --out",
            )
        new_path = RunDirectory(path).create_numbered_directory()
        path.rename(new_path)
        (new_path / _LOCK_FILE).unlink()
        log.info("The previous run moved to %s", new_path if self.path.is_absolute() else os.path.relpath(new_path))


def _is_partial_file(name: str) -> bool:
    return name.startswith(".") and name.endswith(PARTIAL_SUFFIX)
