"""run.json: the provenance and status of a run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from nntrain import __version__
from nntrain.errors import DivergedError, WriteError
from nntrain.runs.run_directory import RunDirectory
from nntrain.stored_format import FORMAT_VERSION, RunRecord, RunStatus

_RECORDED_LIBRARIES = ("numpy", "llvmlite", "h5py", "pyarrow", "pydantic")


@contextmanager
def record_run(directory: RunDirectory, details: RunRecord) -> Iterator[None]:
    """Write run.json in `directory` with `details` and the status "running", and update the status on exit."""
    record: RunRecord = {
        "status": "running",
        "started": directory.read_record().get("started", _format_current_time()),
        "ended": None,
        "command": sys.argv,
        "versions": _get_versions(),
        "first_format": directory.first_format_version,
        **details,
    }
    directory.write_record(record)
    try:
        yield
    except BaseException as error:
        with suppress(WriteError):  # a full disk must not mask the original error
            directory.write_record(
                {**record, "status": _get_status(error), "ended": _format_current_time(), "message": str(error)}
            )
        raise
    directory.write_record({**record, "status": "finished", "ended": _format_current_time()})


def has_usable_progress(error: BaseException) -> bool:
    """Return whether a fit that ends with `error` should save its progress: it diverged, or a signal stopped it."""
    return _get_status(error) != "failed"


def _get_status(error: BaseException) -> RunStatus:
    if isinstance(error, DivergedError):
        return "diverged"
    return "failed" if isinstance(error, Exception) else "stopped"


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _get_versions() -> dict[str, str | int]:
    """Return the versions of the libraries that are imported. Looking up the others would slow a small fit."""
    libraries = {name: sys.modules[name].__version__ for name in _RECORDED_LIBRARIES if name in sys.modules}
    return {"nntrain": __version__, "format": FORMAT_VERSION, "python": sys.version.split()[0], **libraries}
