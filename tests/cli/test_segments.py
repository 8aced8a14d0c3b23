"""`eval --by`: the segments of each column type, their metrics and their standard errors."""

import contextlib
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nntrain
from tests.commands import assert_error, run_cli

ROW_COUNT = 900
SETTINGS = ["data.train=rows.csv", "data.inputs=[x, region]", "data.split=random", "model.layers=[]"]
SETTINGS += ["optimizer.learning_rate=0.1", "training.epochs=5", "training.threads=1"]


def make_rows():
    """Return a table whose targets are much noisier in the region east."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    region = rng.choice(["north", "south", "east", ""], ROW_COUNT, p=[0.4, 0.3, 0.2, 0.1])
    y = x + rng.normal(size=ROW_COUNT) * np.where(region == "east", 1.5, 0.3)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 91, ROW_COUNT), "D")
    return pd.DataFrame(
        {
            "x": x,
            "region": region,
            "day": days.strftime("%d/%m/%Y"),
            "visits": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.integers(8, 12, ROW_COUNT)),
            "refund": np.where(rng.random(ROW_COUNT) < 0.92, 0, rng.random(ROW_COUNT)),
            "y": np.where(np.arange(ROW_COUNT) % 50 == 7, np.nan, y),
            "kind": np.where(y > 0, "yes", "no"),
        }
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with rows.csv, and a bagged regression in `run`."""
    directory = tmp_path_factory.mktemp("segments")
    with contextlib.chdir(directory):
        make_rows().to_csv("rows.csv", index=False)
        assert run_cli("fit", *SETTINGS, "data.target=y", "model.ensemble=5", "--out", "run").exit_code == 0
    return directory


@pytest.fixture(autouse=True)
def enter_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)
    monkeypatch.setattr("nntrain.model.segments.MAX_GROUPS", 20)  # for speed


def evaluate_by(column, *arguments):
    return run_cli("eval", *(arguments or ("run", "rows.csv")), "--by", column, "--json").parse_json()


def test_segment_metrics_equal_those_of_its_rows_and_errors_match_the_formula(monkeypatch):
    monkeypatch.setattr("nntrain.model.segments.MAX_GROUPS", 100)
    metrics = evaluate_by("region")
    model = nntrain.load("run")
    assert model.evaluate("rows.csv").items() <= metrics.items()
    assert next(iter(metrics["segments"])) == "east"
    for region, rows in make_rows().dropna(subset="y").groupby("region"):
        segment = metrics["segments"][region or "(missing)"]
        expected = model.evaluate(rows)
        assert {name: segment[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        errors = (rows["y"] - model.predict(rows)["prediction"]).abs()
        assert segment["standard_error"]["mae"] == pytest.approx(errors.sem(), rel=0.2)
        assert segment["weak"] == (region == "east")


def test_errors_from_a_sample_are_scaled_to_all_rows(monkeypatch):
    monkeypatch.setattr("nntrain.model.segments.MAX_GROUPS", 50)
    expected = evaluate_by("visits")["standard_error"]
    monkeypatch.setattr("nntrain.model.segments.MAX_SAMPLE_LOGITS", 1)
    assert evaluate_by("visits")["standard_error"]["mae"] == pytest.approx(expected["mae"], rel=0.3)


@pytest.mark.parametrize(
    ("column", "expected_names"),
    [
        ("day", ["2024-01", "2024-02", "2024-03"]),
        ("Visits", ["8", "9", "10", "11", "(missing)"]),
        ("refund", ["<= 0", "> 0"]),
    ],
)
def test_ordered_segments_are_in_order_and_cover_all_rows(column, expected_names):
    metrics = evaluate_by(column)
    assert list(metrics["segments"]) == expected_names
    assert sum(segment["rows"] for segment in metrics["segments"].values()) == metrics["rows"]
    assert not any(segment["weak"] for segment in metrics["segments"].values())


def test_interval_names_describe_the_rows_of_each_decile():
    segments = evaluate_by("x")["segments"]
    assert len(segments) == 10
    x = make_rows().dropna(subset="y")["x"]
    for name, segment in list(segments.items())[1:-1]:
        low, high = map(float, name.strip("(]").split(","))
        assert segment["rows"] == x.between(low, high, inclusive="right").sum()


def test_rare_categories_are_merged(monkeypatch):
    monkeypatch.setattr("nntrain.data.segments.MAX_CATEGORY_SEGMENTS", 2)
    assert set(evaluate_by("region")["segments"]) == {"north", "south", "(other)", "(missing)"}


def test_every_source_gives_the_same_segments():
    def get_errors(metrics):
        return {name: segment["rmse"] for name, segment in metrics["segments"].items()}

    expected = pytest.approx(get_errors(evaluate_by("day")))
    rows = make_rows()
    rows["day"] = pd.to_datetime(rows["day"], dayfirst=True)
    assert get_errors(nntrain.load("run").evaluate(rows, by="day")) == expected
    rows.to_parquet("rows.parquet")
    assert get_errors(evaluate_by("day", "run", "rows.parquet")) == expected
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[Path("rows.csv").read_bytes()], daemon=True).start()
    assert get_errors(evaluate_by("day", "run", "pipe")) == expected


def test_bagged_run_without_data_is_segmented_out_of_fold():
    held_out = pd.read_csv("run/out_of_fold.csv")
    errors = (held_out["target"] - held_out["prediction"]).abs()
    expected = errors.groupby(make_rows()["region"].to_numpy()[held_out["row"] - 1]).mean()
    segments = evaluate_by("region", "run")["segments"]
    assert [segments[region or "(missing)"]["mae"] for region in expected.index] == pytest.approx(list(expected))


def test_each_target_has_a_table_that_marks_the_weak_segment_of_the_test_split():
    fit = run_cli("fit", *SETTINGS, "data.target=[y, kind]", "data.test=0.6", "--out", "two", "--json")
    metrics = evaluate_by("region", "two")
    assert metrics["targets"] == fit.parse_json()["test"]["targets"]
    assert metrics["segments"]["east"]["standard_error"]["targets"]["kind"]["recall"] > 0
    lines = run_cli("eval", "two", "--by", "region").out.splitlines()
    assert [line.split()[0] for line in lines if " by region" in line] == ["y", "kind"]
    assert [line.split()[0] for line in lines if line.endswith("weak")] == ["east", "east"]


def test_label_mixture_scores_each_label_by_its_log_loss():
    rows = make_rows()[:200].assign(is_large=lambda rows: rows["x"] > 0)
    config = {"data": {"train": rows, "target": ["kind", "is_large"], "inputs": ["x"]}, "training": {"epochs": 1}}
    model = nntrain.fit(config | {"model": {"layers": [], "output": "mixture"}}, out="mixture")
    segment = model.evaluate(rows, by="is_large")["segments"]["True"]
    assert segment["standard_error"]["targets"]["kind"]["log_loss"] > 0


def test_unknown_column_is_a_data_error():
    assert_error(run_cli("eval", "run", "rows.csv", "--by", "regoin"), 3, "did you mean 'region'?")
