"""The positive class, required precision and recall, and `--threshold`, through the commands and the Python API."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, precision_score, recall_score

import nntrain
from nntrain.heads.thresholds import choose_threshold
from tests.commands import assert_error, run_cli
from tests.export.runtime import run_onnx_model
from tests.random_tables import make_table

pytestmark = pytest.mark.usefixtures("working_directory")

SETTINGS = ["data.train=rows.csv", "data.target=y", "model.layers=[]", "optimizer.learning_rate=0.1"]
SETTINGS += ["training.epochs=8", "training.threads=1"]
BAGGING = ["model.ensemble=5", "model.calibrate=true"]


def write_table(rare="fraud", common="legit", noise_scale=0.4, cutoff=1.2):
    columns = make_table(600, lambda x, noise: np.where(x[0] + noise_scale * noise > cutoff, rare, common), 0, 1)
    pd.DataFrame(columns).to_csv("rows.csv", index=False)
    return columns


def fit_run(*overrides):
    return run_cli("fit", *SETTINGS, *overrides, "--out", "run", "--json")


@pytest.mark.parametrize(
    ("rare", "common", "overrides", "expected"),
    [
        ("fraud", "legit", [], "fraud"),
        ("spam", "ham", [], "spam"),
        ("0", "1", [], "1"),
        ("no", "yes", [], "yes"),
        ("no", "Yes", [], "Yes"),
        ("not_paid", "due", [], "due"),
        ("fraud", "legit", ["data.classes=[fraud, legit]"], "legit"),
        ("1", "0", ["data.positive_class=0"], "0"),
        ("fraud", "legit", ["model.threshold=0.3"], "legit"),
        ("fraud", "legit", ["model.threshold=0.3", "data.positive_class=fraud"], "fraud"),
    ],
)
def test_positive_class_is_stated_and_recorded(rare, common, overrides, expected):
    write_table(rare, common)
    result = fit_run("training.epochs=1", *overrides)
    assert result.parse_json()["positive_class"] == expected
    assert f"The positive class is {expected!r}" in result.err
    assert ("set data.positive_class" in result.err) == (overrides == ["model.threshold=0.3"])
    assert run_cli("fit", "run/config.yaml", "--out", "again", "--json").parse_json()["positive_class"] == expected


@pytest.mark.parametrize("rare", ["fraud", "theft"], ids=["first class", "second class"])
def test_threshold_option_means_the_same_in_every_command(rare):
    columns = write_table(rare)
    fit_run()
    result = run_cli("predict", "run", "rows.csv", "--threshold", 0.2)
    assert f"The positive class is {rare!r}" in result.err
    predictions = pd.DataFrame(result.parse_csv())
    probabilities = predictions[f"probability_{rare}"].astype(float)
    labels = predictions["prediction"].tolist()
    assert labels == np.where(probabilities >= 0.2, rare, "legit").tolist()
    metrics = run_cli("eval", "run", "rows.csv", "--threshold", 0.2, "--json").parse_json()
    assert metrics["precision"] == pytest.approx(precision_score(columns["y"], labels, pos_label=rare))
    assert metrics["recall"] == pytest.approx(recall_score(columns["y"], labels, pos_label=rare))
    assert metrics["average_precision"] == pytest.approx(average_precision_score(columns["y"] == rare, probabilities))
    assert run_cli("export", "run", "--threshold", 0.2).exit_code == 0
    assert run_onnx_model(onnx.load("model.onnx"), {"x0": columns["x0"][:, None]})["prediction"].tolist() == labels
    model = nntrain.load("run")
    assert model.predict("rows.csv", threshold=0.2)["prediction"].tolist() == labels
    assert model.evaluate("rows.csv", threshold=0.2) == metrics
    assert model.predict("rows.csv")["prediction"].tolist() != labels


def test_required_recall_holds_out_of_fold_and_another_threshold_is_scored_on_those_rows():
    write_table()
    metrics = fit_run(*BAGGING, "model.threshold={recall: 0.9}").parse_json()
    assert metrics["threshold_shortfall"] is None
    held_out = pd.read_csv("run/out_of_fold.csv")
    assert 0.9 <= recall_score(held_out["target"], held_out["prediction"], pos_label="fraud") < 0.94
    expected = precision_score(held_out["target"] == "fraud", held_out["probability_fraud"] >= 0.6)
    assert run_cli("eval", "run", "--threshold", 0.6, "--json").parse_json()["precision"] == pytest.approx(expected)
    assert run_cli("eval", "run", "--threshold", 0.9, "--require", "recall>=0.9").exit_code == 1
    assert fit_run(*BAGGING, "model.threshold={recall: 0.9}", "--resume").parse_json() == metrics


def test_ensemble_predicts_at_least_as_many_positives_as_the_out_of_fold_threshold():
    write_table(noise_scale=1)
    fit_run(*BAGGING, "model.layers=[{type: dense, units: 32}]", "model.threshold={recall: 0.9}")
    held_out = pd.read_csv("run/out_of_fold.csv")
    probabilities = held_out["probability_fraud"].to_numpy()
    choice = choose_threshold(probabilities, held_out["target"].to_numpy() == "fraud", np.ones(600), "recall", 0.9)
    model = nntrain.load("run")
    assert model.threshold < choice.threshold
    assert (model.predict("rows.csv")["prediction"] == "fraud").sum() >= (probabilities >= choice.threshold).sum()


def test_warm_start_keeps_the_positive_class_when_the_frequencies_change():
    write_table()
    fit_run()
    write_table(cutoff=0)
    result = run_cli("fit", *SETTINGS, "--init-from", "run", "--out", "next", "--json")
    assert result.parse_json()["positive_class"] == "fraud"


def test_unreachable_precision_warns_in_the_fit_and_in_the_report():
    write_table(noise_scale=3, cutoff=3)
    result = fit_run(*BAGGING, "model.threshold={precision: 0.95}")
    assert "closest threshold" in result.parse_json()["threshold_shortfall"]
    assert "do not confirm precision 0.95" in result.err
    assert "do not confirm precision 0.95" in Path(run_cli("report", "run").out.strip()).read_text()


def test_threshold_table_of_a_rare_class_uses_more_rows_than_the_other_plots(monkeypatch):
    write_table()
    (true_positives, _), (false_positives, _) = fit_run(*BAGGING).parse_json()["validation"]["confusion"]
    monkeypatch.setattr("nntrain.report.report_data.MAX_SAMPLE_ROWS", 100)
    html = Path(run_cli("report", "run").out.strip()).read_text()
    assert "Measured on 600 training rows, out of fold" in html
    assert f"<b>0.5</b></td><td><b>{true_positives / (true_positives + false_positives):.1%}</b>" in html


def test_new_metrics_can_be_monitored_and_swept():
    write_table()
    space = 'sweep.space={"model.threshold": [{"recall": 0.3}, {"recall": 0.9}]}'
    overrides = ["early_stopping.metric=average_precision", "sweep.metric=recall", space]
    assert run_cli("sweep", *SETTINGS, *overrides, "--jobs", 1, "--out", "sweep").exit_code == 0
    assert "validation_average_precision" in pd.read_csv("sweep/best/history.csv")
    assert json.loads(Path("sweep/best/metrics.json").read_text())["validation"]["recall"] >= 0.9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.threshold={precision: 0.8, recall: 0.8}"], "model.threshold: set either `precision` or `recall`"),
        (["model.threshold={precision: 80}"], "model.threshold.precision: should be less than 1"),
        (["model.threshold={precison: 0.8}"], "did you mean precision?"),
        (["model.threshold={recall: 0.8}", "data.validation=0"], "requires held-out rows"),
        (["data.positive_class=Fraud"], "the classes are 'fraud', 'legit'"),
        (["data.target=x0", "data.positive_class=1"], "requires a single target with 2 classes"),
    ],
)
def test_invalid_setting_is_a_config_error(overrides, message):
    write_table()
    assert_error(fit_run(*overrides), 2, message)


def test_threshold_option_requires_a_probability_and_two_classes(linear_run):
    assert_error(run_cli("predict", linear_run, "line.csv", "--threshold", 0.3), 2, "a target with 2 classes")
    assert_error(run_cli("eval", linear_run, "--threshold", "nan"), 2, "nan is not a probability")
