"""The type of predicted labels in Python."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import nntrain
from tests.commands import run_cli, write_csv

pytestmark = pytest.mark.usefixtures("working_directory")
X = np.tile([-1.0, 1.0], 10) + np.linspace(0, 0.1, 20)


def fit_classifier(train, **data):
    config = {"data": {"train": train, "task": "classification", "validation": 0, **data}, "model": {"layers": []}}
    return nntrain.fit(config, out="run")


def assert_labels_equal(actual, expected):
    assert [(label, type(label)) for label in actual.tolist()] == [(label, type(label)) for label in expected]


@pytest.mark.parametrize("labels", [[-1, 7], [False, True], [0.0, 2.5], ["0", "1"], [2**63, 2**63 + 1]], ids=str)
@pytest.mark.parametrize(
    "make_data",
    [
        lambda y: {"x": X, "target": y},
        lambda y: (X[:, None], np.array(y)),
        lambda y: pd.DataFrame({"x": X, "target": pd.Categorical(y)}),
        lambda y: pa.table({"x": X, "target": np.array(y)}),
    ],
    ids=["lists", "arrays", "categorical", "arrow"],
)
def test_labels_keep_their_type(labels, make_data):
    model = fit_classifier(make_data(labels * 10), target="target")
    assert_labels_equal(model.predict(X[:2, None])["prediction"], labels)


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "string"])
def test_nullable_labels_keep_their_type(dtype):
    labels = pd.array([0, 1] * 9 + [None] * 2, "Int64").astype(dtype)
    model = fit_classifier(pd.DataFrame({"x": X, "y": labels}), target="y")
    assert_labels_equal(model.predict({"x": X[:2]})["prediction"], labels[:2].tolist())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "1"], [0, 1]),
        (["FALSE", "TRUE"], [False, True]),
        (["0.5", "1.0"], [0.5, 1.0]),
        (["01", "2"], ["01", "2"]),
    ],
)
def test_labels_of_a_text_file_are_typed_if_their_spelling_allows_it(cells, expected):
    write_csv("train.csv", x=X, y=cells * 10)
    assert_labels_equal(fit_classifier("train.csv", target="y").predict({"x": X[:2]})["prediction"], expected)
    lines = run_cli("predict", "run", "train.csv", "--format", "jsonl").out.splitlines()
    assert [json.loads(line)["prediction"] for line in lines[:2]] == cells


def test_multi_label_samples_keep_their_dtypes_after_saving_and_pickling():
    targets = {"flag": X > 0, "count": np.where(X > 0, 5, 3), "level": np.where(X > 0, 0.1, 0.2).astype(np.float32)}
    model = fit_classifier({"x": X, **targets}, target=list(targets))
    for restored in (nntrain.load("run"), pickle.loads(pickle.dumps(model))):
        columns = restored.predict({"x": X}, samples=1)
        for name, expected in targets.items():
            assert np.array_equal(columns[f"{name}_prediction"], expected)
            assert columns[f"{name}_sample_1"].dtype == expected.dtype


def test_streamed_boolean_labels_keep_their_type(monkeypatch):
    monkeypatch.setattr("nntrain.io.sources.should_load_into_memory", lambda byte_count: False)
    pd.DataFrame({"x": X, "y": X > 0}).to_parquet(Path("train.parquet"))
    assert fit_classifier("train.parquet", target="y").predict({"x": 1.0})["prediction"].dtype == bool
