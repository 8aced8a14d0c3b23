"""Tests that need a subprocess: signals, pipes, terminals, resource limits and imports."""

import os
import pty
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from nntrain.io.archive import load_archive
from nntrain.runs.history import read_history
from nntrain.runs.run_directory import RunDirectory
from tests.commands import PENGUINS, assert_error, read_run_outputs, run_cli, spawn_cli, wait_for_file

pytestmark = pytest.mark.usefixtures("working_directory")
LONG_FIT = ["fit", "p.yaml", "early_stopping=null", "training.epochs=1000000", "training.checkpoint_seconds=0.02"]
SHOW_CURSOR = "\x1b[?25h"
HIDE_CURSOR = "\x1b[?25l"
ALLOCATOR_PROBE_SCRIPT = """
import sys
import threading
from nntrain.cli import app

def print_process_state():
    print(threading.active_count(), sorted({"numpy", "pyarrow"} & sys.modules.keys()))

app.limit_allocator_arenas = print_process_state
app.run_and_exit()
"""


@contextmanager
def start_long_fit():
    """Yield a `fit` subprocess that has written its first checkpoint, and kill it on exit."""
    with spawn_cli(*LONG_FIT) as process:
        try:
            wait_for_file("runs/p/model.h5", process)
            yield process
        finally:
            process.kill()


def collect_imported_modules(*arguments):
    _, stderr = spawn_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).communicate()
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines()}


@pytest.mark.parametrize(
    ("signal_number", "exit_code", "signal_name"), [(signal.SIGINT, 130, "Ctrl-C"), (signal.SIGTERM, 143, "SIGTERM")]
)
def test_signal_saves_checkpoint_and_sets_exit_code(signal_number, exit_code, signal_name):
    with start_long_fit() as process:
        process.send_signal(signal_number)
        stdout, stderr = process.communicate()
    assert process.returncode == exit_code
    assert stdout == ""
    assert f"Interrupted by {signal_name}. A checkpoint was saved; rerun the command with --resume" in stderr
    assert "Traceback" not in stderr
    directory = RunDirectory(Path("runs/p"))
    assert directory.read_record()["status"] == "stopped"
    checkpoint_epoch = load_archive(directory.checkpoint, "checkpoint")["learners"][0]["epoch"]
    assert checkpoint_epoch == read_history(directory.history)["epoch"][-1]
    eval_result = run_cli("eval", "p.yaml")
    assert eval_result.exit_code == 0
    assert "best model so far" in eval_result.err


def test_run_directory_lock_rejects_concurrent_fit_and_is_released_on_kill():
    with start_long_fit():
        assert_error(run_cli(*LONG_FIT), 5, "locked by another run")
        assert_error(run_cli(*LONG_FIT, "--resume"), 5, "locked by another run")
        assert run_cli("predict", "p.yaml", PENGUINS).exit_code == 0
    assert run_cli("fit", "p.yaml").exit_code == 0


def test_resume_after_sigkill_is_bit_exact():
    arguments = ["fit", "p.yaml", "training.epochs=1500", "model.layers.0.dropout=0.2", "early_stopping.patience=1500"]
    with spawn_cli(*arguments, "training.checkpoint_seconds=0") as process:
        wait_for_file("runs/p/model.h5", process)
        process.kill()
    assert "Resuming after epoch" in run_cli(*arguments, "--resume").err
    run_cli(*arguments, "--out", "uninterrupted")
    assert read_run_outputs("runs/p") == read_run_outputs("uninterrupted")


def test_resume_after_write_failure_is_bit_exact():
    arguments = ["fit", "p.yaml", "optimizer.type=adam", "early_stopping=null"]
    run_cli(*arguments)
    max_file_bytes = os.path.getsize("runs/p/checkpoint.h5") + 2000

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # the limit would truncate .pyc files
    process = spawn_cli(*arguments, "training.epochs=400", "--resume", preexec_fn=limit_file_size, env=environment)
    _, stderr = process.communicate()
    assert process.returncode == 5
    assert "cannot write: File too large" in stderr
    assert run_cli("eval", "p.yaml").exit_code == 0
    assert run_cli(*arguments, "training.epochs=400", "--resume").exit_code == 0
    run_cli(*arguments, "training.epochs=400", "--out", "uninterrupted")
    assert read_run_outputs("runs/p") == read_run_outputs("uninterrupted")


@pytest.mark.parametrize("arguments", [["fit", "p.yaml"], ["predict", "p.yaml", PENGUINS]])
def test_broken_pipe_is_not_an_error(arguments):
    run_cli("fit", "p.yaml")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = spawn_cli(*arguments, stdout=write_descriptor, stderr=write_descriptor)
    os.close(write_descriptor)
    assert process.wait() == 0
    assert RunDirectory(Path("runs/p")).read_record()["status"] == "finished"


def test_closed_standard_input_is_read_as_empty():
    run_cli("fit", "p.yaml")
    process = spawn_cli("predict", "p.yaml", "-", preexec_fn=lambda: os.close(0))
    _, stderr = process.communicate()
    assert process.returncode == 3
    assert "standard input is empty" in stderr
    assert "Traceback" not in stderr


@pytest.mark.parametrize("descriptor", [1, 2], ids=["stdout", "stderr"])
def test_closed_output_stream_is_replaced_by_null_device(descriptor):
    run_cli("fit", "p.yaml")
    process = spawn_cli("predict", "p.yaml", PENGUINS, preexec_fn=lambda: os.close(descriptor))
    _, stderr = process.communicate()
    assert process.returncode == 0
    assert "Traceback" not in stderr


def test_terminal_shows_live_display_and_loss_curve_and_restores_cursor():
    script = "from nntrain.cli import main, progress; progress.LiveDisplay.initial_delay_seconds = 0; main()"
    master_descriptor, slave_descriptor = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-c", script, "fit", "p.yaml"]
    process = subprocess.Popen(command, stdout=slave_descriptor, stderr=slave_descriptor, env=environment)
    os.close(slave_descriptor)
    output = b""
    with suppress(OSError), open(master_descriptor, "rb", buffering=0) as stream:  # reading raises EIO at the end
        while chunk := stream.read(4096):
            output += chunk
    assert process.wait() == 0
    live_text, _, final_text = output.decode().rpartition(SHOW_CURSOR)
    assert "epoch 1/20" in live_text
    assert "best epoch" in live_text
    assert HIDE_CURSOR in live_text
    assert HIDE_CURSOR not in final_text
    assert "▲ best epoch" in final_text


def test_entry_point_limits_allocator_arenas_before_threads_and_heavy_imports():
    command = [sys.executable, "-c", ALLOCATOR_PROBE_SCRIPT, "fit", "p.yaml", "--dry-run"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.splitlines()[0] == "1 []"


def test_help_does_not_import_numpy():
    modules = collect_imported_modules("--help")
    assert "typer" in modules
    assert "numpy" not in modules


def test_small_fit_and_predict_do_not_import_heavy_libraries():
    heavy_modules = {"numba", "scipy", "pandas", "matplotlib", "PIL", "rich"}
    for arguments, forbidden_modules in [
        (["fit", "p.yaml"], heavy_modules),
        (["predict", "p.yaml", PENGUINS], heavy_modules | {"numpy.random"}),
    ]:
        run_cli(*arguments)  # populates the kernel cache
        modules = collect_imported_modules(*arguments)
        assert "h5py" in modules
        assert not modules & forbidden_modules
