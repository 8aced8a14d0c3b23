"""Handles failed writes to standard output and standard error, including those of Typer, rich and `warnings`.

A closed pipe is not an error, and neither is an unwritable standard error. Any other failure is a `WriteError`.
"""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO, Any, TextIO

from nntrain.io.atomic_write import translate_write_errors


@contextmanager
def guard_standard_streams() -> Iterator[None]:
    """Replace `sys.stdout` and `sys.stderr` inside the `with` block with streams that never raise `OSError`."""
    stdout: Any = _GuardedStream(sys.stdout, _handle_stdout_errors)
    stderr: Any = _GuardedStream(sys.stderr, _discard_output_on_error)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


@contextmanager
def open_binary_stdout() -> Iterator[IO[bytes]]:
    """Yield standard output. If the reader closes the pipe, as `head` does, the `with` block exits without an error."""
    stream = sys.stdout.wrapped if isinstance(sys.stdout, _GuardedStream) else sys.stdout
    with _handle_stdout_errors(stream):
        yield stream.buffer
        stream.flush()


class _GuardedStream(io.TextIOBase):
    """Writes and flushes text to `wrapped`, with backslash escapes for the characters that it cannot encode."""

    def __init__(self, wrapped: TextIO, handle_errors: Callable[[TextIO], AbstractContextManager[object]]) -> None:
        self.wrapped = wrapped
        self._handle_errors = handle_errors

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.wrapped.encoding or "utf-8"

    def isatty(self) -> bool:
        return self.wrapped.isatty()

    def fileno(self) -> int:
        return self.wrapped.fileno()

    def write(self, text: str) -> int:
        # Typer detects a text stream by writing b"" and "", and discards the exceptions.
        if encoded := str.encode(text, self.encoding, "backslashreplace"):
            with self._handle_errors(self.wrapped):
                self.wrapped.write(encoded.decode(self.encoding))
                self.wrapped.flush()
        return len(text)


@contextmanager
def _handle_stdout_errors(stream: TextIO) -> Iterator[None]:
    with translate_write_errors("standard output"):
        try:
            yield
        except OSError as error:
            _redirect_to_null_device(stream)
            if not isinstance(error, BrokenPipeError):
                raise


@contextmanager
def _discard_output_on_error(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError:
        _redirect_to_null_device(stream)


def _redirect_to_null_device(stream: TextIO) -> None:
    """Redirect the file descriptor of an unwritable `stream`, so that later writes and the flush at exit succeed."""
    with suppress(OSError), open(os.devnull, "w") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())
