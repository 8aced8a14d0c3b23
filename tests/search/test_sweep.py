import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.commands import PENGUINS, read_run_outputs, run_cli, spawn_cli, wait_for_file

pytestmark = pytest.mark.usefixtures("working_directory")
GRID = "sweep.space={optimizer.learning_rate: [1e-4, 3e-2], model.layers.0.units: [2, 9]}"
RANGES = (
    "sweep.space={optimizer.learning_rate: {low: 1e-5, high: 0.1, log: true}, model.layers.0.units: {low: 2, high: 9}}"
)


def run_sweep(*arguments):
    return run_cli("sweep", "p.yaml", "--jobs", 1, "--json", *arguments)


def get_deterministic_results(summary):
    """Return the trials of `summary` without their durations, and the number of the best trial."""
    return [trial | {"seconds": None} for trial in summary["trials"]], summary["best"]


def read_saved_summary():
    return json.loads(Path("runs/p-sweep/sweep.json").read_text())


@pytest.mark.parametrize("overrides", [[], ["model.ensemble=3", "model.refit=true"]])
def test_grid_search_writes_best_run_that_its_config_reproduces(overrides):
    summary = run_sweep(GRID, *overrides).parse_json()
    trials = summary["trials"]
    assert [list(trial["settings"].values()) for trial in trials] == [[1e-4, 2], [1e-4, 9], [3e-2, 2], [3e-2, 9]]
    best = min(trials, key=lambda trial: trial["score"])
    assert summary == read_saved_summary()
    assert summary["best"] == best["trial"]
    assert len(Path("runs/p-sweep/trials.csv").read_text().splitlines()) == 5
    reproduced = run_cli("fit", "runs/p-sweep/config.yaml", "--out", "reproduced", "--json").parse_json()
    assert read_run_outputs("reproduced")[:2] == read_run_outputs("runs/p-sweep/best")[:2]
    assert reproduced["validation"] == best["validation"]
    assert run_cli("eval", "runs/p-sweep", "--json").parse_json() == reproduced["test"]


def test_grid_search_results_are_independent_of_job_count():
    serial = run_sweep(GRID).parse_json()
    parallel = run_sweep(GRID, "--jobs", 2).parse_json()
    assert get_deterministic_results(serial) == get_deterministic_results(parallel)


def test_sweep_does_not_open_test_file():
    assert run_sweep(GRID, "data.test=test.csv").exit_code == 0
    assert json.loads(Path("runs/p-sweep/best/metrics.json").read_text())["test"] is None
    Path("test.csv").write_bytes(PENGUINS.read_bytes())
    assert run_cli("eval", "runs/p-sweep/best", "--json").parse_json()["rows"] == 344


def test_sampler_respects_bounds_prunes_trials_and_converges():
    trials = run_sweep(RANGES, "sweep.trials=20").parse_json()["trials"]
    learning_rates = [trial["settings"]["optimizer.learning_rate"] for trial in trials]
    unit_counts = [trial["settings"]["model.layers.0.units"] for trial in trials]
    assert len(set(zip(learning_rates, unit_counts, strict=True))) == 20
    assert all(1e-5 <= learning_rate <= 0.1 for learning_rate in learning_rates)
    assert {type(unit_count) for unit_count in unit_counts} == {int}
    assert all(2 <= unit_count <= 9 for unit_count in unit_counts)
    pruned_trials = [trial for trial in trials if trial["state"] == "pruned"]
    assert {trial["score"] for trial in pruned_trials} == {None}
    assert max(trial["epochs"] for trial in pruned_trials) < 20
    assert sorted(learning_rates[10:])[5] > 5e-3


def test_sampler_restores_optuna_verbosity():
    import optuna

    optuna.logging.set_verbosity(optuna.logging.INFO)
    assert run_sweep(RANGES, "sweep.trials=1").exit_code == 0
    assert optuna.logging.get_verbosity() == optuna.logging.INFO


def test_resumed_search_matches_uninterrupted_search():
    partial = run_sweep(RANGES, "sweep.trials=6").parse_json()
    resumed = run_sweep(RANGES, "sweep.trials=9", "--resume").parse_json()
    uninterrupted = run_sweep(RANGES, "sweep.trials=9", "--out", "uninterrupted").parse_json()
    assert resumed["trials"][:6] == partial["trials"]
    assert get_deterministic_results(resumed) == get_deterministic_results(uninterrupted)


def test_best_trial_maximizes_higher_is_better_metric():
    summary = run_sweep(GRID, "sweep.metric=macro_f1").parse_json()
    scores = [trial["validation"]["macro_f1"] for trial in summary["trials"]]
    assert summary["higher_is_better"]
    assert scores[summary["best"] - 1] == max(scores)
    assert max(scores) > min(scores)


def test_sweep_continues_after_failed_and_diverged_trials():
    overrides = ["data.target=bill_depth_mm", "optimizer.type=sgd", "model.layers.0.batch_norm=true"]
    result = run_sweep(*overrides, "sweep.space={optimizer.learning_rate: [1e9, 0.01], training.batch_size: [1, 16]}")
    assert [trial["state"] for trial in result.parse_json()["trials"]] == ["failed", "diverged", "failed", "finished"]
    assert "batch norm requires a batch size" in result.err
    result = run_sweep(*overrides, "sweep.space={optimizer.learning_rate: [1e9]}")
    assert result.exit_code == 4
    assert "no trial finished" in result.err


def test_ensembles_of_different_sizes_share_validation_split():
    trials = run_sweep("sweep.space={model.ensemble: [1, 3], data.scaling: [standard, none]}").parse_json()["trials"]
    assert {trial["validation"]["rows"] for trial in trials} == {69}
    assert len({trial["score"] for trial in trials}) == 4


@pytest.mark.parametrize(
    ("signal_number", "send_signal", "exit_code"),
    [(signal.SIGINT, os.killpg, 130), (signal.SIGTERM, os.kill, 143), (signal.SIGKILL, os.kill, -9)],
)
def test_interrupted_sweep_resumes_without_repeating_trials(signal_number, send_signal, exit_code):
    arguments = [f"sweep.space={{model.layers.0.units: {list(range(2, 12))}}}", "training.epochs=250"]
    process = spawn_cli("sweep", "p.yaml", *arguments, "--jobs", 2, process_group=0)
    wait_for_file("runs/p-sweep/sweep.json", process)
    send_signal(process.pid, signal_number)
    _, stderr = process.communicate()  # returns only after the workers, which inherit the pipes, have exited too
    assert process.returncode == exit_code
    assert "Traceback" not in stderr
    saved_trials = read_saved_summary()["trials"]
    assert 0 < len(saved_trials) < 10
    assert Path("runs/p-sweep/best").exists() == (signal_number != signal.SIGKILL)
    all_trials = run_sweep(*arguments, "--resume").parse_json()["trials"]
    assert [trial["trial"] for trial in all_trials] == list(range(1, 11))
    assert all(trial in all_trials for trial in saved_trials)


def test_resume_rejects_changed_settings():
    assert run_sweep(GRID).exit_code == 0
    for override in ("training.epochs=5", "sweep.space.model.layers.0.units=[2, 7]"):
        result = run_sweep(GRID, override, "--resume")
        assert result.exit_code == 2
        assert "cannot resume" in result.err
    assert len(read_saved_summary()["trials"]) == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "has no search space"),
        (["sweep.space={optimizer.learning_rte: [0.1]}"], "did you mean learning_rate"),
        (["sweep.space={model.layers.0.units: [4, 0]}"], "model.layers.0.units"),
        (["sweep.space={model.layers.5.units: [4]}"], "a list of length 1"),
        ([RANGES], "set sweep.trials"),
        (["sweep.space={regularizer.weight_decay: {low: 0, high: 1, log: true}}"], "requires a positive `low`"),
        (["sweep.space={data.test: [0.1, 0.2]}"], "data.test cannot be swept"),
        (["sweep.space={seed: [1, 2]}"], "the seed selects the test rows"),
        ([GRID, "data.validation=0"], "requires validation rows"),
        ([GRID, "sweep.metric=test_accuracy"], "not a validation metric"),
        (
            ["data.target=bill_depth_mm", "sweep={metric: loss, space: {data.target_transform: [none, log]}}"],
            "'loss' is not comparable between trials",
        ),
        (
            ["data.validation=0", "model.bagging=true", "sweep.space={model.ensemble: [2, 5]}"],
            "validated on different rows",
        ),
    ],
)
def test_invalid_sweep_is_rejected_before_writing_files(overrides, message):
    result = run_sweep(*overrides)
    assert result.exit_code == 2
    assert message in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("library", "module", "arguments", "extra"),
    [
        ("optuna", "sampler", [RANGES, "sweep.trials=3"], "search"),
        ("distributed", "executors.dask", [GRID, "--scheduler", ""], "cluster"),
    ],
)
def test_missing_extra_is_reported_but_not_required_by_local_grid(monkeypatch, library, module, arguments, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"nntrain.search.{module}", raising=False)
    result = run_sweep(*arguments)
    assert result.exit_code == 2
    assert f"nntrain[{extra}]" in result.err
    assert run_sweep(GRID).exit_code == 0


def test_progress_is_live_table_in_terminal(monkeypatch):
    monkeypatch.setattr("nntrain.cli.terminal.is_terminal", lambda stream: True)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = run_cli("sweep", "p.yaml", GRID, "--jobs", 1)
    assert "0 of 4 trials" in result.err
    assert "running" in result.err
    assert result.out.count("finished") == 4


def test_fit_ignores_sweep_block():
    assert "sweep" not in run_cli("fit", "p.yaml", GRID, "--dry-run", "--json").parse_json()["config"]


@pytest.mark.parametrize(
    "space",
    ["model.layers: [null, []]", "optimizer.type: [adam, lbfgs]", "regularizer.weight_decay: [0.1, evidence]"],
)
def test_keys_that_change_default_bagging_share_validation_split(space):
    Path("p.yaml").write_text(f"data: {{train: {PENGUINS}, target: species}}\ntraining: {{epochs: 2}}")
    trials = run_sweep(f"sweep.space={{{space}}}").parse_json()["trials"]
    assert [trial["validation"]["rows"] for trial in trials] == [69, 69]


def test_data_error_fails_only_its_trial():
    trials = run_sweep("sweep.space={data.columns.island: [number, category]}").parse_json()["trials"]
    assert [trial["state"] for trial in trials] == ["failed", "finished"]
    assert "not a number" in trials[0]["message"]
