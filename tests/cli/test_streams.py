"""Exit codes when standard output or standard error cannot be written."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout

import pytest

from nntrain.cli.app import run_command_line
from tests.commands import spawn_cli

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")


def open_full_device():
    return os.open("/dev/full", os.O_WRONLY)


def open_closed_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    return write_descriptor


@pytest.mark.parametrize("is_terminal", [False, True], ids=["plain", "rich"])
@pytest.mark.parametrize(("buffering", "encoding"), [(-1, "utf-8"), (0, "ascii")])
@pytest.mark.parametrize(
    ("arguments", "redirect", "open_descriptor", "expected"),
    [
        ("--help", redirect_stdout, open_full_device, 5),
        ("fit --help", redirect_stdout, open_full_device, 5),
        ("--version", redirect_stdout, open_full_device, 5),
        ("--help", redirect_stdout, open_closed_pipe, 0),
        ("--version", redirect_stdout, open_closed_pipe, 0),
        ("fti", redirect_stderr, open_full_device, 2),
        ("fti", redirect_stderr, open_closed_pipe, 2),
        ("fit absent.yaml", redirect_stderr, open_full_device, 2),
    ],
)
def test_exit_code_with_unwritable_stream(
    monkeypatch, arguments, redirect, open_descriptor, expected, buffering, encoding, is_terminal
):
    monkeypatch.setattr("nntrain.cli.terminal.is_terminal", lambda _: is_terminal)
    with (
        open(open_descriptor(), "wb", buffering) as file,
        io.TextIOWrapper(file, encoding, write_through=True) as stream,
        redirect(stream),
    ):
        assert run_command_line(arguments.split()) == expected


def test_process_exits_with_write_error_if_both_streams_are_full():
    with open("/dev/full", "w") as device:
        assert spawn_cli("--help", stdout=device, stderr=device).wait() == 5
