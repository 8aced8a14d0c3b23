"""A signal determines the exit code, even if library code wraps or discards the exception of its handler."""

import ctypes
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pydantic
import pytest

from nntrain.cli import signals
from nntrain.errors import ConfigError, WriteError
from tests.commands import run_cli

TIMEOUT_SECONDS = 20
STARTUP_SCRIPT = """
import signal, sys

class SignalOnImport:
    def find_spec(self, name, *_):
        if name == "typer":
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, SignalOnImport())
from nntrain.cli import main
main()
"""
ARROW_SCRIPT = """
import io, signal
received = []
signal.signal(signal.SIGTERM, lambda *_: received.append("SIGTERM"))
import pyarrow.csv, nntrain.io.csv_parser

def send_signal(row):
    signal.raise_signal(signal.SIGTERM)
    print(received)
    return "skip"

options = pyarrow.csv.ReadOptions(use_threads=False), pyarrow.csv.ParseOptions(invalid_row_handler=send_signal)
pyarrow.csv.read_csv(io.BytesIO(b"a,b\\n1\\n"), *options)
"""


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


def signal_in_pydantic_schema():
    class Field:
        @classmethod
        def __get_pydantic_core_schema__(cls, *_):
            return {"type": "literal", "expected": [SignalOnRepr()]}

    class SignalOnRepr:
        def __repr__(self):
            send_sigterm()

    pydantic.TypeAdapter(Field)


def signal_in_optional_import():
    try:
        send_sigterm()
    except BaseException:
        raise ConfigError("the module is not installed") from None


def signal_in_finalizer():
    class SignalOnDelete:
        def __del__(self):
            send_sigterm()

    SignalOnDelete()


def signal_in_ctypes_callback():
    ctypes.CFUNCTYPE(None)(send_sigterm)()


def signal_in_bare_except():
    with suppress(BaseException):
        send_sigterm()


@pytest.fixture
def run_as_command(monkeypatch):
    """Return a function that runs the command line with a Python function as the command."""

    def run_as_command(function):
        monkeypatch.setattr("nntrain.cli.schema.run_command", function)
        return run_cli("schema")

    return run_as_command


@pytest.mark.parametrize("is_long_running", [False, True])
@pytest.mark.parametrize(
    "send_signal",
    [
        signal_in_pydantic_schema,
        signal_in_optional_import,
        signal_in_finalizer,
        signal_in_ctypes_callback,
        signal_in_bare_except,
    ],
)
def test_wrapped_or_discarded_signal_stops_command(run_as_command, send_signal, is_long_running):
    def run_command():
        send_signal()
        if is_long_running:
            time.sleep(TIMEOUT_SECONDS)
            print("not interrupted")

    assert run_as_command(run_command) == (143, "", "Interrupted by SIGTERM.\n")
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_repeated_sigterm_does_not_abort_cleanup(run_as_command):
    def run_command():
        try:
            send_sigterm()
        finally:
            send_sigterm()
            time.sleep(3 * signals.REDELIVERY_SECONDS)
            print("saved")

    assert run_as_command(run_command)[:2] == (143, "saved\n")


def test_second_sigint_aborts_deferred_block(run_as_command, monkeypatch):
    monkeypatch.setattr(signals, "DEBOUNCE_SECONDS", 0)

    def run_command():
        with signals.defer_signals():
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
                time.sleep(3 * signals.REDELIVERY_SECONDS)
                print("deferred")

    assert run_as_command(run_command)[:2] == (130, "deferred\n")


def test_write_error_after_signal_is_reported(run_as_command):
    def run_command():
        with signals.defer_signals():
            send_sigterm()
            raise WriteError("the disk is full")

    assert run_as_command(run_command) == (5, "", "error: the disk is full\n")


def test_signal_during_first_imports_sets_exit_code():
    process = subprocess.run([sys.executable, "-c", STARTUP_SCRIPT, "--help"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "Interrupted by Ctrl-C.\n")


def test_arrow_csv_reader_keeps_signal_handlers():
    assert subprocess.check_output([sys.executable, "-c", ARROW_SCRIPT], text=True) == "['SIGTERM']\n"
