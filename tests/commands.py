"""Helpers that run the command line in tests, and write small data files for it."""

import csv
import io
import json
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nntrain.cli.app import run_command_line
from nntrain.runs.history import read_history

ROOT = Path(__file__).parents[1]
PENGUINS = ROOT / "data" / "penguins.csv"
POLL_INTERVAL_SECONDS = 0.005
CONFIG = f"""\
data:
  train: {json.dumps(str(PENGUINS))}
  target: species
  test: 0.2
model:
  layers:
    - {{type: dense, units: 8}}
training:
  epochs: 20
"""


class CommandResult(NamedTuple):
    """The exit code of a command, and its captured standard output and standard error."""

    exit_code: int
    out: str
    err: str

    def parse_json(self):
        """Assert that the command succeeded, and parse its output as JSON."""
        assert self.exit_code == 0, self.err
        return json.loads(self.out)

    def parse_csv(self):
        """Assert that the command succeeded, and parse its CSV output into one dict per row."""
        assert self.exit_code == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out)))


def run_cli(*arguments) -> CommandResult:
    """Run `nntrain` with `arguments` in this process."""
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8")
    stderr = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with redirect_stdout(stdout), redirect_stderr(stderr):
        exit_code = run_command_line([str(argument) for argument in arguments])
    return CommandResult(exit_code, *(stream.detach().getvalue().decode() for stream in (stdout, stderr)))


def assert_error(result: CommandResult, exit_code, message):
    """Assert that `result` has the expected `exit_code`, and that its standard error contains `message`."""
    assert result.exit_code == exit_code, result.err
    assert message in result.err, result.err


def spawn_cli(*arguments, **popen_options):
    """Start `nntrain` with `arguments` in a subprocess. Its output goes to text pipes by default."""
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "nntrain", *map(str, arguments)], **defaults | popen_options)


def wait_for_file(path, process):
    """Block until `path` exists, and fail if `process` exits first."""
    while not Path(path).exists():
        assert process.poll() is None, process.communicate()
        time.sleep(POLL_INTERVAL_SECONDS)


def write_csv(path, **columns):
    """Write `columns` to the CSV file `path`."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def write_linear_data(path="line.csv", row_count=200, slope=2.0):
    """Write a CSV file with y = `slope` * x + Gaussian noise of standard deviation 0.1."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, row_count)
    write_csv(path, x=x, y=slope * x + rng.normal(0, 0.1, row_count))


def read_run_outputs(run_directory):
    """Return the model bytes, history and metrics of `run_directory`, without its timings and its path."""
    history = read_history(Path(run_directory, "history.csv"))
    del history["seconds"]
    metrics = json.loads(Path(run_directory, "metrics.json").read_text()) | {"run": None}
    return Path(run_directory, "model.h5").read_bytes(), repr(history), metrics
