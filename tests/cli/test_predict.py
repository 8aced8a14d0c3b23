import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nntrain
from nntrain.io.archive import load_archive, save_archive
from tests.commands import PENGUINS, assert_error, run_cli, spawn_cli, write_csv

pytestmark = pytest.mark.usefixtures("working_directory")


def test_csv_predictions_match_eval_and_round_trip_exactly(penguin_metrics):
    rows = run_cli("predict", "p.yaml", PENGUINS, "--keep", "species", "year").parse_csv()
    assert list(rows[0])[:4] == ["species", "year", "prediction", "probability_Adelie"]
    accuracy = np.mean([row["species"] == row["prediction"] for row in rows])
    assert accuracy == pytest.approx(run_cli("eval", "p.yaml", PENGUINS, "--json").parse_json()["accuracy"])
    expected = nntrain.load("runs/p").predict(PENGUINS)["probability_Gentoo"]
    assert [float(row["probability_Gentoo"]) for row in rows] == expected.tolist()


def test_prediction_intervals_cover_targets_independently_of_batch_size(linear_run, monkeypatch):
    arguments = ["predict", linear_run, "line.csv", "--quantiles", "0.05,0.95", "--samples", "2", "--keep", "y"]
    rows = run_cli(*arguments).parse_csv()
    assert list(rows[0]) == ["y", "prediction", "std", "q0.05", "q0.95", "sample_1", "sample_2"]
    coverage = np.mean([float(row["q0.05"]) < float(row["y"]) < float(row["q0.95"]) for row in rows])
    assert 0.8 < coverage < 0.98
    monkeypatch.setattr("nntrain.model.model.MAX_BATCH_VALUES", 100)
    monkeypatch.setattr("nntrain.model.model.MIN_BATCH_ROWS", 1)
    assert run_cli(*arguments).parse_csv() == rows


def test_model_file_without_run_directory_predicts_from_standard_input(linear_run):
    shutil.move("runs/line/model.h5", "standalone.h5")
    shutil.rmtree("runs")
    process = spawn_cli("predict", "standalone.h5", "-", "--format", "jsonl", stdin=subprocess.PIPE)
    stdout, _ = process.communicate("x\n0.5\n")
    assert json.loads(stdout)["prediction"] == pytest.approx(1, abs=0.1)
    assert run_cli("eval", "standalone.h5", "--json").parse_json()["rows"] == 40  # the stored validation metrics


def test_overrides_set_read_options(linear_run):
    Path("new.csv").write_text("note|x\nä|0,5\nö|-200\n", "cp1252")
    overrides = ["data.encoding=cp1252", "data.separator=|", "data.missing=-200"]
    rows = run_cli("predict", linear_run, "new.csv", *overrides).parse_csv()
    assert [float(row["prediction"]) for row in rows] == pytest.approx([1, 0], abs=0.25)


def test_output_file_is_written_atomically(linear_run):
    assert run_cli("predict", linear_run, "line.csv", "-o", "out/p.jsonl") == (0, "", "")
    original_text = Path("out/p.jsonl").read_text()
    assert len([json.loads(line) for line in original_text.splitlines()]) == 200
    write_csv("invalid.csv", x=[1, "12,5 kg"])
    assert_error(run_cli("predict", linear_run, "invalid.csv", "-o", "out/p.jsonl"), 3, "'12,5 kg'")
    assert [path.read_text() for path in Path("out").iterdir()] == [original_text]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keep", "std"], "--keep std: the name conflicts with a prediction column"),
        (["--quantiles", "5%"], "--quantiles: '5%' is not a list of numbers"),
        (["--quantiles", "5"], "--quantiles: 5 is not between 0 and 1"),
        (["--samples", "1000000000"], "exceeds the limit"),
        (["-o", "new.csv"], "-o new.csv: the output would overwrite"),
        (["-o", "runs/line/history.csv"], "-o runs/line/history.csv: the output would overwrite"),
        (["-o", "p.parquet"], "only CSV or JSON Lines, not .parquet"),
        (["seed=1"], "seed=1: only read options"),
        (["data.target=x"], "data.target=x: only read options"),
        (["data.header=maybe"], "true or false"),
    ],
)
def test_invalid_predict_arguments_raise_config_error(linear_run, arguments, message):
    write_csv("new.csv", x=[0.5], std=[1])
    result = run_cli("predict", linear_run, "new.csv", *arguments)
    assert_error(result, 2, message)
    assert result.out == ""


@pytest.mark.parametrize(
    ("corrupt_state", "cause"),
    [
        (lambda state: state.pop("encoder"), "KeyError: 'encoder'"),
        (lambda state: state["members"].clear(), "must contain at least one member"),
        (lambda state: state["members"][0]["weights"].popitem(), "is missing"),
        (lambda state: state["members"][0].update(noise=np.ones(7)), "broadcast shape (1,7)"),
        (lambda state: state["members"][0]["weights"]["output.bias"].fill(np.nan), "member 0 contain NaN"),
        (
            lambda state: state["members"][0]["architecture"].update(layers=[{"type": "dense", "units": 10**6}] * 3),
            "the memory limit is",
        ),
        (lambda state: state["members"][0]["architecture"].update(layers=[{"type": "unknown"}]), "ValidationError"),
        (lambda state: state["architecture"].update(layers=[{"type": "unknown"}]), "ValidationError"),
        (lambda state: state.update(dtype="object"), "but is 'object'"),
        (lambda state: state.update(calibration="high"), "UFuncTypeError"),
    ],
)
def test_inconsistent_model_file_raises_data_error(linear_run, corrupt_state, cause):
    state = load_archive(Path(linear_run, "model.h5"), "model")
    corrupt_state(state)
    save_archive(Path("corrupt.h5"), "model", state)
    result = run_cli("predict", "corrupt.h5", "line.csv")
    assert_error(result, 3, "corrupt.h5: this version of nntrain cannot load the model")
    assert cause in result.err
