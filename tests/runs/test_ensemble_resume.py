"""An interrupted ensemble must resume with bit-identical results, like a single network."""

import signal
from pathlib import Path

import pytest

import nntrain
from nntrain.config.loading import load_document
from nntrain.model.callbacks import Callback
from nntrain.runs.fit import FitRequest, fit_run
from nntrain.runs.history import read_history
from tests.commands import PENGUINS, read_run_outputs, run_cli, spawn_cli, wait_for_file

pytestmark = pytest.mark.usefixtures("working_directory")
ENSEMBLE_OVERRIDES = [
    "model.ensemble=3",
    "model.calibrate=true",
    "model.layers.0={type: dense, units: 512, dropout: 0.2}",
    "data.test=0",
]
MAX_INTERRUPTS = 8


class InterruptCallback(Callback):
    """Raises KeyboardInterrupt after `step_count` steps."""

    def __init__(self, step_count):
        self.remaining_steps = step_count

    def on_step(self, trainer):
        self.remaining_steps -= 1
        if not self.remaining_steps:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("thread_count", "step_count"), [(1, 37), (2, 1)])
def test_repeatedly_interrupted_ensemble_matches_uninterrupted_run(thread_count, step_count):
    nntrain.fit("p.yaml", [*ENSEMBLE_OVERRIDES, "model.ensemble=2"], out="source")
    overrides = [*ENSEMBLE_OVERRIDES, "model.restarts=2", "model.refit=true", f"training.threads={thread_count}"]
    nntrain.fit("p.yaml", overrides, out="uninterrupted", init_from="source")
    request = FitRequest(load_document("p.yaml", overrides), resume=True, init_from=Path("source"))
    interrupt_count = 0
    while not Path("runs/p/metrics.json").exists():
        try:
            fit_run(request, [InterruptCallback(step_count)] if interrupt_count < MAX_INTERRUPTS else [])
        except KeyboardInterrupt:
            interrupt_count += 1
    assert interrupt_count > 0
    assert read_run_outputs("runs/p") == read_run_outputs("uninterrupted")


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_ensemble_stopped_by_signal_predicts_and_resumes_bit_for_bit(signal_number, exit_code):
    overrides = [*ENSEMBLE_OVERRIDES, "training.epochs=200", "early_stopping.patience=200", "training.threads=2"]
    process = spawn_cli("fit", "p.yaml", *overrides, "training.checkpoint_seconds=0.02")
    wait_for_file("runs/p/model.h5", process)
    process.send_signal(signal_number)
    process.communicate()
    assert process.returncode == exit_code
    assert len(nntrain.load("runs/p").predict(PENGUINS)["prediction"]) == 344
    assert 0 < run_cli("eval", "runs/p", "--json").parse_json()["rows"] < 344
    assert run_cli("fit", "p.yaml", *overrides, "--resume").exit_code == 0
    assert run_cli("fit", "p.yaml", *overrides, "--out", "uninterrupted").exit_code == 0
    assert read_run_outputs("runs/p") == read_run_outputs("uninterrupted")


def test_resuming_with_more_epochs_discards_stored_refit():
    overrides = ["model.refit=true", "optimizer.type=adam", "early_stopping.patience=30"]
    nntrain.fit("p.yaml", overrides)
    nntrain.fit("p.yaml", [*overrides, "training.epochs=30"], resume=True)
    nntrain.fit("p.yaml", [*overrides, "training.epochs=30"], out="uninterrupted")
    assert read_run_outputs("runs/p") == read_run_outputs("uninterrupted")
    assert read_history(Path("runs/p/history.csv"))["member"] == [1] * 30 + [2] * 30


def test_diverging_member_stops_run():
    diverging_overrides = ["data.target=bill_depth_mm", "optimizer={type: sgd, learning_rate: 1e6}"]
    result = run_cli("fit", "p.yaml", *ENSEMBLE_OVERRIDES, "training.threads=2", *diverging_overrides)
    assert result.exit_code == 4
    assert "diverged" in result.err
