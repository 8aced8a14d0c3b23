"""Atomic file replacement: if the process is killed, the path has either its previous or its complete new contents."""

import errno
import json
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, BinaryIO

from nntrain.errors import WriteError

PARTIAL_SUFFIX = ".partial"
KERNEL_ENOTSUPP = 524  # internal to Linux, but some cluster file systems return it
# The errors with which network and FUSE mounts reject an optional operation.
UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, KERNEL_ENOTSUPP}
_pending_writes: ContextVar[list[_PendingWrite] | None] = ContextVar("pending_writes", default=None)


@contextmanager
def translate_write_errors(path: Path | str) -> Iterator[None]:
    """Re-raise any `OSError` except `BrokenPipeError` as a `WriteError` that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise WriteError(
            f"{path}: cannot write: {cause}", hint="check the path, its permissions and the free disk space"
        ) from None


def resolve_missing_parents(path: Path) -> Path:
    """Resolve an output `path` such as `missing/../train.csv`, which exists only once its parents are created."""
    return Path(os.path.realpath(path)) if ".." in path.parts and not os.path.exists(path.parent) else path


@contextmanager
def _ignore_unsupported_operation() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that is synced to disk and renamed to `path` if the block succeeds.

    If `path` is a device or a named pipe, it is opened directly and never replaced.
    """
    with translate_write_errors(path):
        mode = _get_file_mode(path)
        if mode is not None and not stat.S_ISREG(mode):
            with path.open("wb") as file:
                yield file
            return
        write = _PendingWrite(path)
        try:
            if mode is not None:
                with _ignore_unsupported_operation():
                    os.fchmod(write.file.fileno(), mode)  # preserve the permissions of the replaced file
            yield write.file
            start_writeback(write.file)
        except BaseException:
            write.discard_file()
            raise
    if (batch := _pending_writes.get()) is None:
        _commit_writes([write])
    else:
        batch.append(write)


@contextmanager
def batch_writes() -> Iterator[None]:
    """Defer every `atomic_write` in the block until it exits, then sync all files and rename them in order.

    The files are written back concurrently, so the disk latency is incurred once.
    """
    batch: list[_PendingWrite] = []
    token = _pending_writes.set(batch)
    try:
        yield
    finally:
        _pending_writes.reset(token)
        _commit_writes(batch)


def start_writeback(file: IO[bytes], byte_count: int | None = None) -> None:
    """Flush `file`, and start the asynchronous writeback of its last `byte_count` bytes, by default of all.

    `POSIX_FADV_DONTNEED` triggers the writeback on Linux. A later sync then has less to wait for.
    """
    file.flush()
    with suppress(AttributeError, OSError):
        start = 0 if byte_count is None else file.tell() - byte_count
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


class _PendingWrite:
    """A temporary file for the new contents of `path`, in the same directory as `resolved_path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.resolved_path = os.path.realpath(path) if os.path.islink(path) else path
        directory, name = os.path.split(self.resolved_path)
        self.temporary_path = os.path.join(directory, f".{name[:50]}.{os.getpid()}{PARTIAL_SUFFIX}")
        self.file = open(self.temporary_path, "wb")  # noqa: SIM115

    def discard_file(self) -> None:
        with suppress(OSError):
            os.unlink(self.temporary_path)
        with suppress(OSError):
            self.file.close()


def _commit_writes(writes: list[_PendingWrite]) -> None:
    """Sync all `writes`, then rename them in order. On failure, delete the remaining temporary files."""
    try:
        for write in writes:
            with translate_write_errors(write.path), write.file, _ignore_unsupported_operation():
                os.fsync(write.file.fileno())
        for write in writes:
            with translate_write_errors(write.path):
                os.replace(write.temporary_path, write.resolved_path)
    except BaseException:
        for write in writes:
            write.discard_file()
        raise


def _get_file_mode(path: Path) -> int | None:
    """Return the `st_mode` of `path`, or None if `path` does not exist."""
    try:
        return os.stat(path).st_mode
    except FileNotFoundError:
        return None


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode())


def to_json(value: Any) -> str:
    """Serialize `value` as strict JSON, with null for NaN and infinity."""
    return json.dumps(_replace_non_finite(value), indent=2, allow_nan=False) + "\n"


def _replace_non_finite(value: Any) -> Any:
    """Return `value` with arrays converted to lists and non-finite floats replaced by None, recursively."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
