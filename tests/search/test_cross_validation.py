import csv
import json
from pathlib import Path

import numpy as np
import pytest

from nntrain.config.config import Config
from nntrain.config.data_splits import load_training_rows
from nntrain.config.loading import load_document
from nntrain.search.cross_validation import compute_mean_and_standard_error
from nntrain.search.folds import Fold, prepare_fold
from tests.commands import PENGUINS, run_cli, write_csv, write_linear_data

pytestmark = pytest.mark.usefixtures("working_directory")


def run_cv(*arguments):
    return run_cli("cv", "p.yaml", "data.test=0", "--jobs", 1, "--json", *arguments).parse_json()


def read_columns(path="runs/p-cv/predictions.csv"):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def test_stratified_folds_predict_each_row_once():
    result = run_cv("--folds", 4)
    predictions = read_columns()
    assert result == json.loads(Path("runs/p-cv/metrics.json").read_text())
    assert predictions["row"].astype(int).tolist() == list(range(1, 345))
    assert predictions["target"].tolist() == read_columns(PENGUINS)["species"].tolist()
    assert len(result["folds"]) == 4
    for number, metrics in enumerate(result["folds"], 1):
        fold_mask = predictions["fold"] == str(number)
        targets = predictions["target"][fold_mask]
        assert np.unique(targets, return_counts=True)[1].tolist() == [38, 17, 31]
        assert metrics["accuracy"] == pytest.approx(np.mean(targets == predictions["prediction"][fold_mask]))


def test_mean_and_standard_error_skip_undefined_metrics():
    fold_metrics = [{"a": 1, "b": None}, {"a": 3, "b": 2}, {"a": None, "b": None}]
    mean, standard_error = compute_mean_and_standard_error(fold_metrics)
    assert mean == {"a": 2, "b": 2}
    assert standard_error == {"a": pytest.approx(1), "b": None}


def test_regression_predictions_use_original_units_and_row_numbers():
    overrides = ["data.target=bill_depth_mm", "data.target_transform=log", "optimizer.learning_rate=0.03"]
    result = run_cv(*overrides, "--folds", 2)
    predictions = read_columns()
    expected_targets = read_columns(PENGUINS)["bill_depth_mm"][predictions["row"].astype(int) - 1].astype(float)
    assert len(expected_targets) == 342
    assert predictions["target"].astype(float).tolist() == expected_targets.tolist()
    residuals = predictions["prediction"].astype(float) - expected_targets
    assert np.sqrt(np.mean(residuals**2)) == pytest.approx(result["mean"]["rmse"], rel=0.02)
    assert residuals.std() < 1.1


def test_each_group_is_assigned_to_one_fold():
    write_csv("groups.csv", patient=np.arange(120) // 6, x=np.sin(np.arange(120)), y=np.cos(np.arange(120)))
    run_cv("data.train=groups.csv", "data.target=y", "data.group=patient")
    folds_by_group = read_columns()["fold"].reshape(-1, 6)
    assert (folds_by_group == folds_by_group[:, :1]).all()
    assert len(np.unique(folds_by_group)) == 5


def test_time_series_folds_exclude_earliest_span_from_predictions():
    write_linear_data()
    run_cv("data.train=line.csv", "data.target=y", "data.time=x", "data.inputs=x", "--folds", 3)
    predictions = read_columns()
    times = read_columns("line.csv")["x"].astype(float)[predictions["row"].astype(int) - 1]
    assert predictions["fold"][times.argsort()].tolist() == ["1"] * 50 + ["2"] * 50 + ["3"] * 50


def test_held_out_rows_do_not_leak_into_splits_or_encoder():
    config = load_document("p.yaml", ["data.test=0", "data.target=y", "data.train=t.csv"]).validate(Config)
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    encoder_states = []
    for _ in range(2):
        write_csv("t.csv", x=x, y=y)
        _, splits, held_out = prepare_fold(load_training_rows(config.data), Fold(config, 0, 5))
        encoder_states.append(splits.encoder.state_dict())
        assert {*splits.train.row_indices, *splits.validation.row_indices}.isdisjoint(held_out.row_indices)
        x[held_out.row_indices] = 1e3
        y[held_out.row_indices] = 1e3
    np.testing.assert_equal(*encoder_states)


@pytest.mark.parametrize(("test_split", "expected_row_count"), [("0.25", 258), ("missing.csv", 344)])
def test_test_split_is_excluded_from_folds(test_split, expected_row_count):
    result = run_cv(f"data.test={test_split}", "--folds", 2)
    assert sum(metrics["rows"] for metrics in result["folds"]) == expected_row_count


def test_accuracy_is_chance_on_random_labels():
    rng = np.random.default_rng(0)
    inputs = {f"x{index}": rng.normal(size=500) for index in range(20)}
    write_csv("noise.csv", **inputs, y=rng.choice(["a", "b"], 500))
    mean = run_cv("data.train=noise.csv", "data.target=y", "model.layers.0.units=64", "model.ensemble=2")["mean"]
    assert mean["accuracy"] == pytest.approx(0.5, abs=0.06)
    assert mean["log_loss"] > 0.68


def test_parallel_member_training_is_bit_identical_to_serial():
    arguments = ["model.ensemble=3", "model.refit=true", "model.calibrate=true", "--folds", 3]
    serial = run_cv(*arguments, "--out", "serial")
    parallel = run_cv(*arguments, "--jobs", 2, "--out", "parallel")
    assert serial["folds"] == parallel["folds"]
    assert Path("serial/predictions.csv").read_bytes() == Path("parallel/predictions.csv").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--folds", 1], 2, "--folds"),
        (["--folds", 400], 2, "--folds 400: the data has too few rows"),
        (["model.output=linear"], 3, "species"),
        (["data.target=bill_depth_mm", "optimizer={type: sgd, learning_rate: 1e6}"], 4, "diverged"),
    ],
)
def test_error_has_expected_exit_code_and_message(arguments, exit_code, message):
    result = run_cli("cv", "p.yaml", "--jobs", 1, *arguments)
    assert result.exit_code == exit_code
    assert message in result.err


def test_output_directory_is_rejected_by_eval_and_fit_resume():
    result = run_cli("cv", "p.yaml", "--jobs", 1, "--folds", 2)
    assert "standard error" in result.out
    assert "fold 2/2" in result.err
    assert "contains no model" in run_cli("eval", "runs/p-cv").err
    assert "contains a cv run, not a fit run" in run_cli("fit", "p.yaml", "--out", "runs/p-cv", "--resume").err
