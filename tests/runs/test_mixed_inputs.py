"""Tables with an image column beside other columns."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nntrain
from nntrain.config.data import DataSpec
from nntrain.config.loading import load_document
from nntrain.errors import DataError
from nntrain.export.model import to_onnx
from nntrain.inspection.feature_importance import compute_feature_importance
from nntrain.runs.fit import FitRequest, fit_run
from nntrain.runs.load import reload_splits
from tests.commands import assert_error, run_cli, write_csv
from tests.data.test_image_cache import enable_disk_cache
from tests.export.runtime import run_onnx_model
from tests.images import CONV_LAYERS, write_image
from tests.runs.test_resume import PeriodicInterruptCallback
from tests.splits import build_splits

ROW_COUNT = 300
NOISE_STD = 0.1


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with train.csv and test.csv, whose target depends on the photo, on `x` and on `kind`."""
    directory = tmp_path_factory.mktemp("mixed")
    rng = np.random.default_rng(0)
    for split, row_count in (("train", ROW_COUNT), ("test", 60)):
        brightness, x, unused = rng.uniform(0, 1, (3, row_count))
        kinds = rng.choice(["a", "b", "c"], row_count)
        paths = [f"{split}/{row}.png" for row in range(row_count)]
        for path, value in zip(paths, brightness, strict=True):
            write_image(directory / path, value, rng)
        y = 3 * brightness + np.cos(2 * np.pi * x) + (kinds == "b") + rng.normal(0, NOISE_STD, row_count)
        write_csv(directory / f"{split}.csv", x=x, photo=paths, kind=kinds, unused=unused, y=y)
    config = {
        "data": {"train": "train.csv", "test": "test.csv", "target": "y"},
        "training": {"threads": 1, "epochs": 3},
    }
    (directory / "config.yaml").write_text(json.dumps(config))
    return directory


@pytest.fixture(autouse=True)
def change_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


@pytest.fixture(scope="module")
def model(directory):
    return nntrain.fit(directory / "config.yaml", ["training.epochs=40"], out=directory / "run")


def test_default_uses_the_image_and_the_columns(model):
    assert model.metrics["test"]["rmse"] < 0.4  # omitting any of the three inputs gives at least 0.47
    importances, _ = compute_feature_importance(model, reload_splits(model).test)
    assert [entry.name for entry in sorted(importances, key=lambda entry: -entry.effect)] == [
        "photo",
        "x",
        "kind",
        "unused",
    ]


def test_onnx_graph_matches_predictions(model):
    feed = {
        "pixels": np.array([Image.open(f"test/{row}.png") for row in range(2)]),
        "x": np.array([[0.2], [np.nan]]),
        "kind": np.array([["b"], ["new"]], object),
        "unused": np.array([[0.5], [0.7]]),
    }
    rows = {name: values[:, 0] for name, values in feed.items() if name != "pixels"}
    expected = nntrain.load("run").predict(rows | {"photo": ["test/0.png", "test/1.png"]})["prediction"]
    np.testing.assert_allclose(run_onnx_model(to_onnx(model), feed)["prediction"].ravel(), expected, rtol=1e-4)


def test_prediction_requires_every_input_but_accepts_an_empty_image_cell(model, caplog):
    row = {"x": [0.2], "kind": ["a"], "unused": [0.5]}
    assert np.isfinite(model.predict(row | {"photo": [""]})["prediction"]).all()
    assert "1 row(s) have no image in 'photo', and are read as gray images" in caplog.text
    with pytest.raises(DataError, match="has no column 'photo'"):
        model.predict(row)
    with pytest.raises(DataError, match="the model requires 'photo', 'x', 'kind', 'unused'"):
        model.predict("test/0.png")


def test_report_shows_importance_and_files(model):
    assert run_cli("report", "run").exit_code == 0
    page = Path("run/report.html").read_text()
    assert 'id="feature-importance"' in page
    assert ">train/" in page


def test_rows_without_an_image_are_kept_and_split_independently():
    paths = [f"train/{row}.png" if row % 20 else "" for row in range(100)]
    write_csv("sparse.csv", photo=paths, x=np.sin(range(100)), y=np.cos(range(100)))
    splits = build_splits(DataSpec(train=Path("sparse.csv"), target="y"))
    assert len(splits.train) + len(splits.validation) == 100
    assert splits.description == "at random"
    assert (splits.train.numeric[20] == 128).all()


def test_subject_column_is_detected_as_the_group():
    subjects = np.arange(ROW_COUNT) % 60
    labels = np.random.default_rng(0).choice(["ill", "well"], 60)[subjects]
    write_csv("subjects.csv", photo=[f"train/{row}.png" for row in range(ROW_COUNT)], patient_id=subjects, y=labels)
    splits = build_splits(DataSpec(train=Path("subjects.csv"), target="y"))
    assert (splits.spec.group, splits.encoder.schema.required_names) == ("patient_id", ["photo"])


def test_interrupted_cached_fit_matches_fit_in_memory(monkeypatch):
    overrides = ["augmentation.shift=1", "training.batch_size=16"]
    nntrain.fit("config.yaml", overrides, out="memory")
    enable_disk_cache(monkeypatch)
    request = FitRequest(load_document("config.yaml", overrides), Path("interrupted"), resume=True)
    with pytest.raises(KeyboardInterrupt):
        fit_run(request, [callback := PeriodicInterruptCallback(period=20)])
    assert callback.has_interrupted_mid_epoch
    nntrain.fit("config.yaml", overrides, out="interrupted", resume=True)
    resumed, expected = (nntrain.load(run).primary_member.network.storage for run in ("interrupted", "memory"))
    assert np.array_equal(resumed, expected)


def test_omitted_columns_layer_precedes_the_first_dense_layer():
    layers = [*CONV_LAYERS, {"type": "dense", "units": 4}]
    network = nntrain.fit("config.yaml", {"model.layers": layers}, out="implicit").primary_member.network
    assert [block.name for block in network.blocks] == ["layers.0", "layers.1", "columns", "layers.2", "output"]
    assert network.blocks[2].shape == (3 * 6 * 6 + 5,)


def test_columns_layer_requires_other_columns():
    result = run_cli("fit", "config.yaml", "data.inputs=[photo]", "model.layers=[{type: columns}]")
    assert_error(result, 2, "requires an image column beside other inputs")


def test_warm_start_reuses_the_column_scaling_and_all_weights(model):
    overrides = ["data.train=test.csv", "data.test=0", "optimizer.learning_rate=1e-9", "training.epochs=1"]
    tuned = nntrain.fit("config.yaml", overrides, out="tuned", init_from="run")
    assert np.array_equal(tuned.encoder.column_scaler.shift, model.encoder.column_scaler.shift)
    assert tuned.evaluate("test.csv")["rmse"] < 0.5


@pytest.mark.parametrize("command", [["cv", "config.yaml", "--folds", 2, "--jobs", 1], ["gradcheck", "config.yaml"]])
def test_commands_accept_mixed_inputs(command):
    result = run_cli(*command, "model.layers=[{type: conv, filters: 2, size: 3}]")
    assert result.exit_code == 0, result.err


def test_default_uses_a_text_column_beside_the_image():
    rng = np.random.default_rng(1)
    paths = [f"train/{row}.png" for row in range(ROW_COUNT)]
    is_bright = np.array([np.mean(Image.open(path)) > 125 for path in paths])
    conditions = rng.choice(["broken", "excellent"], ROW_COUNT)
    words = ["the", "item", "was", "very", "old", "red", "box", "from", "my", "shop", "today", "and"]
    notes = [" ".join([*rng.choice(words, 4), condition, *rng.choice(words, 4)]) for condition in conditions]
    write_csv("notes.csv", photo=paths, note=notes, y=np.char.add(conditions, is_bright.astype(str)))
    overrides = ["data.train=notes.csv", "data.test=0", "training.epochs=40"]
    model = nntrain.fit("config.yaml", overrides, out="notes")
    assert model.metrics["validation"]["accuracy"] > 0.85  # either input alone allows about 0.5
    assert nntrain.load("notes").evaluate("notes.csv")["accuracy"] > 0.85
    importances, _ = compute_feature_importance(model, reload_splits(model).validation)
    assert [entry.name for entry in importances if entry.variance_fraction > 0.2] == ["photo", "note"]
