"""`weight_decay: evidence` from the command line and from the Python API."""

from pathlib import Path

import numpy as np
import pytest

import nntrain
from tests.commands import read_run_outputs, run_cli, write_csv, write_linear_data

pytestmark = pytest.mark.usefixtures("working_directory")

EVIDENCE = "regularizer.weight_decay=evidence"


def test_fit_has_no_validation_split_and_reports_the_evidence():
    metrics = run_cli("fit", "p.yaml", EVIDENCE, "--json").parse_json()
    assert metrics["validation"] is None
    assert metrics["test"]["log_loss"] < 0.08
    assert [layer["name"] for layer in metrics["evidence"]["layers"]] == ["layers.0", "output"]
    assert run_cli("inspect", "runs/p/model.h5", "--json").parse_json()["evidence"] == metrics["evidence"]
    assert run_cli("eval", "p.yaml", "--json").parse_json() == metrics["test"]
    assert "effective parameters" in run_cli("fit", "runs/p/config.yaml", "--out", "repeated").out
    assert read_run_outputs("repeated") == read_run_outputs("runs/p")


def test_gradcheck_accepts_evidence_weight_decay():
    result = run_cli("gradcheck", "p.yaml", EVIDENCE)
    assert result.exit_code == 0, result.err
    assert "output.weight" in result.out


def test_diagnosis_with_excess_capacity_has_no_recommendations():
    write_linear_data("noisy.csv", row_count=60, slope=0.5)
    overrides = ["data={train: noisy.csv, target: y}", EVIDENCE, "model.layers.0.activation=tanh"]
    diagnosis = run_cli("fit", "p.yaml", *overrides, "--json").parse_json()["diagnosis"]
    assert "excess capacity" in diagnosis["headline"]
    assert diagnosis["advice"] == []


def test_early_stopping_monitors_the_evidence_even_with_a_validation_split():
    metrics = run_cli("fit", "p.yaml", EVIDENCE, "data.validation=0.2", "training.epochs=40", "--json").parse_json()
    assert metrics["validation"]["rows"] > 0
    assert "evidence" in metrics["ending"]


def test_predictive_std_is_in_original_units_and_grows_under_extrapolation():
    write_linear_data(row_count=40, slope=1000.0)
    config = {"data": {"train": "line.csv", "target": "y"}, "regularizer": {"weight_decay": "evidence"}}
    noise = nntrain.fit(config, {"model.layers": []}, out="run").metrics["evidence"]["noise"]["y"]
    interpolated_std, extrapolated_std = nntrain.load("run").predict({"x": [0.0, 30.0]})["std"]
    assert noise == pytest.approx(0.1, rel=0.25)
    assert noise < interpolated_std < 1.05 * noise
    assert extrapolated_std > 5 * noise


def test_relevance_ranks_input_columns_by_name():
    rng = np.random.default_rng(0)
    x = rng.normal(size=90)
    noise = rng.normal(size=90)
    kind = rng.choice(list("abc"), 90)
    write_csv("table.csv", noise=noise, kind=kind, x=x, y=2 * x + (kind == "b") + rng.normal(0, 0.2, 90))
    config = {
        "data": {"train": "table.csv", "target": "y"},
        "regularizer": {"weight_decay": "evidence", "relevance": True},
    }
    relevances = {group["name"]: group["relevance"] for group in nntrain.fit(config).metrics["evidence"]["inputs"]}
    assert list(relevances) == ["x", "kind", "noise"]
    assert relevances["x"] == 1
    assert relevances["noise"] < relevances["kind"] / 2


def test_resuming_with_more_epochs_matches_an_uninterrupted_run():
    result = run_cli("fit", "p.yaml", EVIDENCE, "model.ensemble=2", "training.epochs=6", "--out", "uninterrupted")
    assert result.exit_code == 0, result.err
    for epochs in (2, 6):
        run_cli("fit", "p.yaml", EVIDENCE, "model.ensemble=2", f"training.epochs={epochs}", "--resume")
    assert read_run_outputs("runs/p") == read_run_outputs("uninterrupted")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.type=adam"], "requires convergence to a minimum"),
        (["model.layers.0.units=3000"], "the limit is 10,000,000"),
        (["model.layers.0.batch_norm=true"], "batch norm makes the loss invariant"),
        (["model.layers.0.dropout=0.1"], "requires a deterministic loss, but dropout is random"),
        (["data.target=bill_depth_mm", "model.output=mixture"], "linear, sigmoid or softmax"),
        (["regularizer.bias_decay=0.1"], "estimates every decay"),
        (["regularizer.relevance=true", "model.layers.0.frozen=true"], "a trainable dense first layer"),
        (["data.validation=0.2", "model.refit=true"], "model.refit is redundant"),
        (["regularizer.weight_decay=0.1", "regularizer.relevance=true"], "requires weight_decay to be 'evidence'"),
        (["regularizer.weight_decay=0.1", "early_stopping.metric=log_evidence"], "computed only by the evidence"),
        (["regularizer.weight_decay=evidenc"], "evidence"),
    ],
)
def test_conflicting_settings_are_rejected_before_training(overrides, message):
    result = run_cli("fit", "p.yaml", EVIDENCE, *overrides)
    assert result.exit_code == 2
    assert message in result.err
    assert not Path("runs").exists()
