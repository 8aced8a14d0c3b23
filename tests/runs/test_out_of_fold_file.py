from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.commands import run_cli
from tests.random_tables import make_table

pytestmark = pytest.mark.usefixtures("working_directory")

SETTINGS = ["data.train=rows.csv", "model.layers=[]", "training.epochs=3", "training.threads=1", "model.ensemble=5"]


@pytest.fixture
def table(working_directory):
    table = pd.DataFrame(make_table(150, lambda x, noise: 1000 + x[0] + noise, input_count=2))
    table["count"] = (table["y"] % 5).astype(int)
    table["kind"] = np.where(table["x1"] > 0, "=up", "down")
    table.loc[3, "y"] = None
    table.to_csv("rows.csv", index=False)
    return table


def read_out_of_fold():
    return pd.read_csv("run/out_of_fold.csv")


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.target=y", "data.test=0.2"],
        ["data.target=y", "model.output={type: quantile, levels: [0.1, 0.9]}"],
        ["data.target=count", "model.output=poisson"],
        ["data.target=[y, kind]"],
    ],
)
def test_file_has_the_columns_of_cv_and_reproduces_the_validation_error(table, overrides):
    metrics = run_cli("fit", *SETTINGS, *overrides, "--out", "run", "--json").parse_json()["validation"]
    assert run_cli("cv", *SETTINGS, *overrides, "model.ensemble=1", "--folds", 2, "--jobs", 1, "--out", "cv").out
    held_out = read_out_of_fold()
    assert list(held_out) == list(pd.read_csv("cv/predictions.csv"))
    assert len(held_out) == metrics["rows"]
    assert sorted(set(held_out["fold"])) == [1, 2, 3, 4, 5]
    prefix = "y_" if "targets" in metrics else ""
    true_values = held_out[f"{prefix}target"]
    column = "count" if "data.target=count" in overrides else "y"
    np.testing.assert_array_equal(true_values, table[column][held_out["row"] - 1])
    expected = metrics["targets"]["y"] if prefix else metrics
    assert (true_values - held_out[f"{prefix}prediction"]).abs().mean() == pytest.approx(expected["mae"])


def test_blocks_write_the_same_rows_as_one_pass(table, monkeypatch):
    arguments = ["fit", *SETTINGS, "data.target=kind", "model.ensemble=3", "--out", "run"]
    run_cli(*arguments)
    expected = read_out_of_fold()
    monkeypatch.setattr("nntrain.runs.load.MAX_BLOCK_LOGITS", 60)
    run_cli(*arguments)
    pd.testing.assert_frame_equal(read_out_of_fold(), expected)
    assert set(expected["target"]) == {"'=up", "down"}
    assert set(expected["fold"]) == {1, 2, 3}


def test_run_without_bagging_has_no_file(table):
    assert run_cli("fit", *SETTINGS, "data.target=y", "data.validation=0.2", "--out", "run").exit_code == 0
    assert not Path("run/out_of_fold.csv").exists()
