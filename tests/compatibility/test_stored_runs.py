"""Backward compatibility with stored runs. If a test fails, fix the code: the fixtures are immutable."""

import json
import shutil
from pathlib import Path

import pytest

import nntrain
from tests.compatibility.assertions import FIXTURES, assert_matches
from tests.fixtures.cases import FINISHED_RUNS, SOURCE_RUNS, STOPPED_RUNS, get_data_name
from tests.fixtures.commands import (
    collect_results,
    predict_columns,
    read_columns,
    read_format_version,
    read_json,
    run_command,
)


def find_runs(pattern: str) -> list[Path]:
    return sorted(path.with_name(path.name.partition(".")[0]) for path in FIXTURES.glob(pattern))


FINISHED = find_runs("format_*[0-9]/*.expected.csv")
STOPPED = find_runs("format_*_stopped/*.expected.csv")
CROSS_VALIDATIONS = find_runs("format_*_stopped/cv")


def parametrize_runs(runs: list[Path]):
    return pytest.mark.parametrize("run", runs, ids=lambda run: f"{run.parent.name}-{run.name}")


def get_data_path(run: Path) -> Path:
    return run.parent / (STOPPED_RUNS[run.name].data if run in STOPPED else get_data_name(run.name))


def read_durations(run: Path) -> set[float]:
    """Return the seconds of each epoch or trial of `run`. They change if it is recomputed instead of resumed."""
    name = "trials.csv" if (run / "trials.csv").exists() else "history.csv"
    return set(read_columns(run / name).get("seconds", []))


@pytest.fixture
def run_copy(run, tmp_path, monkeypatch):
    """Copy `run` and its data to a new working directory, and update the data paths recorded in the copy."""
    monkeypatch.chdir(tmp_path)
    for path in run.parent.iterdir():
        if path.is_file() or path.name in ("images", "photos", "backbone"):
            path.copy_into(tmp_path)
    copy = Path(shutil.copytree(run, tmp_path / run.name))
    for path in (*copy.rglob("config.yaml"), *copy.rglob("run.json")):
        record = read_json(path.with_name("run.json"))
        if "split" in record:
            recorded_directory = str(Path(record["split"]["data"]["train"]).parent)
            path.write_text(path.read_text(encoding="utf-8").replace(recorded_directory, str(tmp_path)), "utf-8")
    return copy


def test_current_format_version_has_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / "format_1")
    run_command("fit", *SOURCE_RUNS["table_source"], "--out", tmp_path / "run")
    prefix = f"format_{read_format_version(tmp_path / 'run' / 'model.h5')}"
    hint = "run python -m tests.fixtures.make_runs"
    assert {FIXTURES / prefix / name for name in FINISHED_RUNS} <= set(FINISHED), hint
    assert {FIXTURES / f"{prefix}_stopped" / name for name in STOPPED_RUNS} <= set(STOPPED), hint
    assert (FIXTURES / f"{prefix}_outputs").is_dir(), hint


@parametrize_runs(FINISHED + STOPPED)
def test_stored_run_reproduces_its_predictions(run):
    expected = read_columns(run.with_suffix(".expected.csv"))
    assert_matches(predict_columns(run, get_data_path(run)), expected)
    assert expected.keys() <= nntrain.load(run).predict(get_data_path(run)).keys()


@parametrize_runs(FINISHED)
def test_finished_run_resumes_with_more_epochs(run, run_copy):
    output = run_command("fit", run_copy / "config.yaml", "training.epochs=5", "--out", run_copy, "--resume", "--json")
    assert json.loads(output)["epochs"] == 5
    assert read_durations(run) < read_durations(run_copy)


@parametrize_runs(STOPPED)
def test_stopped_run_resumes_to_the_stored_results(run, run_copy):
    case = STOPPED_RUNS[run.name]
    assert read_json(run_copy / "run.json")["status"] == "stopped"
    run_command(*case.get_arguments(run_copy), "--resume")
    assert read_json(run_copy / "run.json")["status"] == "finished"
    assert_matches(collect_results(case, run_copy), read_json(run.with_suffix(".resumed.json")))
    assert read_durations(run) < read_durations(run_copy)


@parametrize_runs(FINISHED + STOPPED + CROSS_VALIDATIONS)
def test_stored_run_gets_a_report(run, run_copy):
    run_command("report", run_copy, "-o", "report.html")
    assert "</html>" in Path("report.html").read_text(encoding="utf-8")


@parametrize_runs(CROSS_VALIDATIONS)
def test_compare_reads_stored_cross_validation_and_sweep(run):
    output = json.loads(run_command("compare", run, run.with_name("grid_sweep"), "--json"))
    cross_validation, sweep = output["runs"]
    assert_matches(cross_validation["cv"], read_json(run / "metrics.json")["mean"])
    assert_matches(sweep["validation"], read_json(run.with_name("grid_sweep") / "best" / "metrics.json")["validation"])
