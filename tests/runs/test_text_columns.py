"""The commands on a table with text columns."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import nntrain
from nntrain.config.loading import load_document
from nntrain.data.inference_data import read_dataset
from nntrain.inspection.feature_importance import compute_feature_importance
from nntrain.runs.fit import FitRequest, fit_run
from tests.commands import assert_error, read_run_outputs, run_cli, write_csv
from tests.runs.test_resume import PeriodicInterruptCallback
from tests.texts import make_messages, make_personal_columns

MARKUP = "<b>=1+1</b>"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory whose `topic` depends on the text, and whose `price` depends mostly on `x`."""
    directory = tmp_path_factory.mktemp("text")
    for seed, (split, row_count) in enumerate([("train", 400), ("test", 100)]):
        rng = np.random.default_rng(seed)
        topics = rng.integers(0, 4, row_count)
        x = rng.normal(size=row_count)
        messages = [f"{message} {MARKUP}" for message in make_messages(topics, seed=seed)]
        messages[3] = ""
        price = 5 * x + topics + rng.normal(0, 0.1, row_count)
        columns = {"x": x, "message": messages, "name": make_personal_columns(rng, row_count)["name"]}
        write_csv(directory / f"{split}.csv", **columns, topic=np.array(list("abcd"))[topics], price=price)
    data = {"train": "train.csv", "test": "test.csv", "target": "topic", "ignore": ["price"]}
    config = {"data": data, "model": {"ensemble": 2}, "training": {"threads": 1, "epochs": 10}}
    (directory / "config.yaml").write_text(json.dumps(config))
    return directory


@pytest.fixture(autouse=True)
def change_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


@pytest.fixture(scope="module")
def model(directory):
    return nntrain.fit(directory / "config.yaml", out=directory / "run")


def test_default_learns_the_text_and_its_config_repeats_the_run(model, tmp_path):
    assert model.metrics["test"]["accuracy"] > 0.9
    assert model.encoder.schema.input_names == ["x", "message"]
    nntrain.fit("run/config.yaml", out=tmp_path / "repeat")
    assert read_run_outputs(tmp_path / "repeat") == read_run_outputs("run")


def test_text_is_a_linear_term_beside_stronger_inputs(tmp_path):
    overrides = ["data.target=price", "data.ignore=[topic]", "training.epochs=40"]
    model = nntrain.fit("config.yaml", overrides, out=tmp_path / "run")
    assert model.spec.text_layer == "output"
    assert model.metrics["test"]["rmse"] < 0.8  # 1.1 without the text


def test_predictions_agree_between_a_file_a_row_and_a_pickle(model):
    rows = run_cli("predict", "run", "test.csv", "--keep", "message", "--keep", "x").parse_csv()
    for row in rows[:5]:
        inputs = {"message": row["message"].upper() or None, "x": float(row["x"])}
        probability = pickle.loads(pickle.dumps(model)).predict(inputs)["probability_a"]
        assert probability == pytest.approx(float(row["probability_a"]), abs=1e-5)


def test_unknown_script_is_predicted_with_a_warning(model, tmp_path):
    write_csv(tmp_path / "new.csv", x=[0.5], message=["совсем другой язык и другие слова"])
    result = run_cli("predict", "run", tmp_path / "new.csv")
    assert len(result.parse_csv()) == 1
    assert "no n-gram that was seen in training" in result.err


def test_report_shows_escaped_texts_and_importance_has_one_entry_per_column(model, tmp_path):
    assert run_cli("report", "run", "-o", tmp_path / "report.html").exit_code == 0
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;=1+1&lt;/b&gt;" in page
    assert MARKUP not in page
    importances, _ = compute_feature_importance(model, read_dataset(model.encoder, Path("test.csv"), {})[0])
    assert {entry.name: round(entry.variance_fraction) for entry in importances} == {"message": 1, "x": 0}


def test_export_names_the_text_column(model, tmp_path):
    assert_error(run_cli("export", "run", "-o", tmp_path / "model.onnx"), 2, "text column 'message' cannot be exported")


def test_resumed_run_equals_uninterrupted_run(model, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit_run(FitRequest(load_document("config.yaml", []), tmp_path / "run"), [PeriodicInterruptCallback(period=5)])
    nntrain.fit("config.yaml", out=tmp_path / "run", resume=True)
    assert read_run_outputs(tmp_path / "run") == read_run_outputs("run")


def test_warm_start_keeps_the_weights_of_each_ngram(model, tmp_path):
    for index, overrides in enumerate([["data.max_ngrams=500"], ["data.columns={name: text}"]]):
        arguments = ["--init-from", "run", "training.epochs=1", "optimizer.learning_rate=1e-9", *overrides]
        assert run_cli("fit", "config.yaml", *arguments, "--out", tmp_path / str(index)).exit_code == 0
        assert nntrain.load(tmp_path / str(index)).metrics["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("override", ["model.layers=[]", "model.layers=[{type: dense, units: 8}]"])
def test_explicit_layers_read_the_text(tmp_path, override):
    model = nntrain.fit("config.yaml", [override, "model.ensemble=1", "training.epochs=20"], out=tmp_path / "run")
    assert model.metrics["test"]["accuracy"] > 0.9


def test_full_batch_optimizer_has_no_ngram_dropout():
    result = run_cli("fit", "config.yaml", "optimizer=lbfgs", "--dry-run")
    assert "ngram_dropout: 0.0" in result.out
    result = run_cli("fit", "config.yaml", "optimizer=lbfgs", "model.ngram_dropout=0.5", "--dry-run")
    assert_error(result, 2, "model.ngram_dropout")


def test_gradcheck_and_cross_validation_pass():
    small = ["model.layers=[{type: dense, units: 4}]", "model.ngram_dropout=0.5", "model.ensemble=1"]
    result = run_cli("gradcheck", "config.yaml", *small)
    assert result.exit_code == 0, result.err
    assert "layers.0.text_weight" in result.out
    assert run_cli("cv", "config.yaml", *small, "--folds", 2, "--jobs", 1, "--out", "cv").exit_code == 0
    assert Path("cv/predictions.csv").exists()
