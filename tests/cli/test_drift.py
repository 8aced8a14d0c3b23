"""`nntrain drift`, `Model.measure_drift`, and the warning of `predict` about shifted columns."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.errors import ConfigError
from nntrain.io.archive import load_archive
from nntrain.preprocessing.drift.sample import SampleLimits
from tests.commands import assert_error, run_cli
from tests.compatibility.assertions import FIXTURES
from tests.images import write_image
from tests.texts import make_messages

START = pd.Timestamp("2020-01-01")


def draw_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "income": rng.lognormal(1, 0.4, row_count),
            "age": np.where(rng.random(row_count) < 0.1, np.nan, rng.integers(18, 80, row_count)),
            "gain": rng.uniform(100, 300, row_count) * (rng.random(row_count) < 0.08),
            "plan": rng.choice(["basic", "plus", "pro"], row_count, p=[0.6, 0.3, 0.1]),
            "shop": [f"s{index}" for index in rng.zipf(1.2, row_count) % 5000],
            "joined": START
            + pd.to_timedelta(rng.integers(0, 900, row_count) * 24 + rng.integers(8, 18, row_count), "h"),
            "note": make_messages(rng.integers(0, 3, row_count), seed=seed),
            "y": rng.normal(size=row_count),
        }
    )


def fit_briefly(train, out, overrides=None, **options):
    """Fit a linear model for one epoch, because the summaries do not depend on the network."""
    config = {"data": {"train": train, "target": "y"}, "model": {"layers": []}, "training": {"epochs": 1}}
    return nntrain.fit(config, overrides or {}, out=out, **options)


def get_shifted_names(report):
    return [name for name, column in report["columns"].items() if column["psi"] >= 0.25]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    overrides = {"data.columns": {"note": "text", "shop": "category"}, "data.scaling": "asinh"}
    return fit_briefly(draw_rows(2000, 0), tmp_path_factory.mktemp("run"), overrides)


@pytest.fixture
def new_rows():
    return draw_rows(400, 1).drop(columns="y")


@pytest.mark.parametrize("seed", range(1, 6))
def test_unshifted_small_file_has_no_drift(model, seed):
    report = model.measure_drift(draw_rows(150, seed))
    assert report["max_psi"] == 0
    shop = report["columns"]["shop"]
    assert shop["new_fraction"] == pytest.approx(shop["expected_new_fraction"], abs=0.12)
    assert shop["expected_new_fraction"] > 0.2


CHANGES = {
    "unit": ("income", "value", lambda rows: rows.income * 2.54),
    "spread": ("age", "value", lambda rows: 49 + (rows.age - 49) / 2),
    "unit of sparse column": ("gain", "non-modal value", lambda rows: rows.gain * 2.54),
    "new missing values": ("income", "value", lambda rows: rows.income.where(rows.index % 5 > 0)),
    "more missing values": ("age", "value", lambda rows: rows.age.where(rows.index % 2 > 0)),
    "renamed category": ("plan", "category", lambda rows: rows.plan.replace("basic", "starter")),
    "swapped categories": ("plan", "category", lambda rows: rows.plan.replace({"basic": "pro", "pro": "basic"})),
    "renamed rare categories": ("shop", "category", lambda rows: "x" + rows.shop),
    "later dates": ("joined", "value", lambda rows: rows.joined + pd.Timedelta(days=400)),
    "time zone": ("joined", "time of day", lambda rows: rows.joined + pd.Timedelta(hours=5)),
    "truncated texts": ("note", "length", lambda rows: rows.note.str[:48]),
    "empty texts": ("note", "length", lambda rows: rows.note.where(rows.index % 2 > 0)),
    "topic": ("note", "word frequencies", lambda rows: make_messages(np.zeros(len(rows), int), seed=5)),
    "language": (
        "note",
        "common n-grams per character",
        lambda rows: make_messages(np.arange(len(rows)) % 3, "cyrillic"),
    ),
}


@pytest.mark.parametrize(("name", "statistic", "change"), CHANGES.values(), ids=CHANGES)
def test_only_the_changed_column_shifts_and_is_listed_first(model, new_rows, name, statistic, change):
    report = model.measure_drift(new_rows.assign(**{name: change(new_rows)}))
    assert get_shifted_names(report) == [name]
    first_name, first = next(iter(report["columns"].items()))
    assert (first_name, first["statistic"], first["psi"]) == (name, statistic, report["max_psi"])


def test_report_has_exact_fractions_and_medians_in_original_units(model, new_rows):
    new_rows.loc[:2, "income"] = np.nan
    new_rows.loc[:3, "plan"] = ["trial", "trial", "gift", None]
    new_rows.loc[:1, "age"] = 999
    report = model.measure_drift(new_rows)
    columns = report["columns"]
    assert set(list(columns)[:3]) >= {"plan", "income"}
    assert columns["plan"]["new_categories"] == {"trial": 2, "gift": 1}
    assert (columns["plan"]["new_fraction"], columns["plan"]["missing_fraction"]) == pytest.approx((3 / 400, 1 / 400))
    assert columns["income"]["missing_fraction"] == 3 / 400
    assert columns["income"]["median"] == pytest.approx(new_rows.income.median(), rel=1e-5)
    assert columns["age"]["missing_fraction"] == new_rows.age.isna().mean()
    assert columns["age"]["out_of_range_fraction"] == 2 / 400
    assert columns["joined"]["median"].startswith(str(new_rows.joined.median().date()))


def test_command_needs_only_the_model_file_and_gates_on_requirements(model, new_rows, working_directory):
    shutil.copy(model.run / "model.h5", "model.h5")
    new_rows.to_csv("same.csv", index=False)
    new_rows.assign(income=new_rows.income * 2.54, plan="\x1b[31m").to_csv("changed.csv", index=False, sep=";")
    result = run_cli("drift", "model.h5", "same.csv", "--require", "max_psi<0.25", "rows>=400", "--json")
    assert (result.parse_json(), result.err) == (model.measure_drift("same.csv"), "")

    result = run_cli(
        "drift", "model.h5", "changed.csv", "data.separator=;", "--require", "max_psi<0.25", "age.psi<0.25"
    )
    assert_error(result, 1, "Requirement not met: max_psi < 0.25")
    assert "age.psi" not in result.err
    _, plan, income, *_ = result.out.splitlines()
    assert "100% new, such as '\\x1b[31m'; 'basic' 61% -> 0%" in plan
    assert "median 2.6" in income
    ignoring = run_cli("drift", "model.h5", "changed.csv", "--require", "max_psi<0.25", "--ignore", "Income", "plan")
    assert ignoring.exit_code == 0


def test_invalid_arguments_and_data_are_errors(model, new_rows, working_directory):
    new_rows.to_csv("new.csv", index=False)
    new_rows[:0].to_csv("empty.csv", index=False)
    new_rows.drop(columns="age").to_csv("narrow.csv", index=False)
    assert_error(run_cli("drift", model.run, "new.csv", "--require", "maxpsi<1"), 2, "did you mean max_psi?")
    assert_error(run_cli("drift", model.run, "new.csv", "--ignore", "y"), 2, "the model has no such input")
    assert_error(run_cli("drift", model.run, "empty.csv"), 3, "has no rows of data")
    assert_error(run_cli("drift", model.run, "narrow.csv"), 3, "'age'")
    with pytest.raises(ConfigError, match="lists every input"):
        model.measure_drift(new_rows, ignore=list(new_rows))


def test_single_row_is_compared_with_a_warning(model, new_rows, caplog):
    assert model.measure_drift(new_rows.iloc[0].to_dict())["max_psi"] == 0
    assert "has only 1 row(s)" in caplog.text


def test_predict_warns_about_changed_units_within_the_training_range(model, new_rows, caplog):
    model.predict(new_rows.assign(joined=new_rows.joined + pd.Timedelta(days=400)))
    assert "distributed differently" not in caplog.text
    changed = new_rows.assign(income=new_rows.income * 1.6, age=new_rows.age / 2, gain=new_rows.gain / 10)
    model.predict(changed)
    assert "far outside" not in caplog.text
    assert "3 column(s) are distributed differently than in training" in caplog.text
    assert f"'income' (PSI {model.measure_drift(changed)['columns']['income']['psi']:.2f}, median 2.6" in caplog.text


def test_streamed_sample_covers_every_part_of_a_file(model, tmp_path, monkeypatch):
    rows = draw_rows(6000, 2).sort_values("income")
    rows.loc[rows.index[-1], "plan"] = "last"
    for index in range(6):
        rows[1000 * index : 1000 * (index + 1)].to_parquet(tmp_path / f"part-{index}.parquet", index=False)
    monkeypatch.setattr("nntrain.preprocessing.drift.report.SAMPLE_LIMITS", SampleLimits(500, 500, 0))
    report = model.measure_drift(tmp_path)
    assert (report["rows"], report["max_psi"]) == (6000, 0)
    assert report["columns"]["plan"]["new_categories"] == {"last": 1}


def test_summary_survives_pickling_and_does_not_grow_with_the_rows(model, new_rows):
    assert pickle.loads(pickle.dumps(model)).measure_drift(new_rows) == model.measure_drift(new_rows)
    assert load_archive(model.run / "model.h5", "model")["input_summary"]["counts"].shape[1] <= 24


def test_refit_summarizes_the_latest_rows_and_time_may_advance(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"day": pd.date_range(START, periods=500), "x": np.arange(500) // 400, "y": rng.normal(size=500)}
    )
    refitted = fit_briefly(rows, tmp_path / "refit", {"data.time": "Day"})
    later = rows.assign(day=rows.day + pd.Timedelta(days=500))
    assert refitted.measure_drift(later)["max_psi"] == 0
    assert get_shifted_names(refitted.measure_drift(later.assign(day=later.day.where(later.x == 0)))) == ["day"]
    held_out = fit_briefly(rows, tmp_path / "held_out", {"data.time": "day", "data.validation": 0.2})
    assert get_shifted_names(held_out.measure_drift(later)) == ["x"]


def test_warm_start_and_its_resumption_summarize_the_new_rows(tmp_path):
    old = draw_rows(500, 0)[["income", "plan", "y"]]
    new = old.assign(income=old.income * 2, plan=old.plan.replace("basic", "starter"))
    fit_briefly(old, tmp_path / "old")
    started = fit_briefly(new, tmp_path / "new", init_from=tmp_path / "old")
    resumed = fit_briefly(new, tmp_path / "new", {"training.epochs": 2}, resume=True)
    assert resumed.measure_drift(new)["max_psi"] == 0
    assert get_shifted_names(resumed.measure_drift(old)) == ["plan", "income"]
    assert resumed.measure_drift(old) == started.measure_drift(old)


def test_stored_model_without_summary_is_an_error_until_it_is_resumed(working_directory):
    data_path = FIXTURES / "format_3" / "rows.csv"
    shutil.copytree(FIXTURES / "format_3" / "numbers", "run")
    assert_error(run_cli("drift", "run", data_path), 3, "with --resume")
    predictions = nntrain.load("run").predict(data_path)["price_prediction"]
    run_cli("fit", "run/config.yaml", f"data.train={data_path}", "--out", "run", "--resume", "--json").parse_json()
    assert run_cli("drift", "run", data_path, "--json").parse_json()["max_psi"] == 0
    np.testing.assert_equal(nntrain.load("run").predict(data_path)["price_prediction"], predictions)


def test_exposure_and_time_of_day_are_compared(tmp_path):
    rng = np.random.default_rng(0)
    times = [f"{hour:02}:30:00" for hour in rng.integers(8, 18, 300)]
    rows = pd.DataFrame({"at": times, "years": rng.uniform(0.1, 1, 300), "y": rng.poisson(2, 300)})
    model = fit_briefly(
        rows, tmp_path, {"data.exposure": "years", "data.task": "regression", "model.output": "poisson"}
    )
    assert model.measure_drift(rows)["max_psi"] == 0
    columns = model.measure_drift(rows.assign(years=rows.years * 12, at=rows["at"].where(rows.index % 2 > 0)))[
        "columns"
    ]
    assert min(column["psi"] for column in columns.values()) > 0.25
    assert columns["years"]["median"] == pytest.approx(12 * rows.years.median(), rel=0.01)
    assert columns["at"]["missing_fraction"] == 0.5


def draw_images(seed):
    rng = np.random.default_rng(seed)
    return (rng.uniform(0, 60, (200, 1, 1, 1)) + rng.uniform(0, [150, 120, 90], (200, 8, 8, 3))).astype(np.uint8)


@pytest.mark.parametrize(
    ("change", "statistics"),
    [
        (lambda images: images + 40, ["brightness"]),
        (lambda images: images[:, :, ::2].repeat(2, axis=2), ["sharpness"]),
        (lambda images: images[..., ::-1], ["red balance", "blue balance"]),
    ],
    ids=["brighter", "upscaled", "BGR"],
)
def test_image_statistics_shift(tmp_path, change, statistics):
    model = fit_briefly((draw_images(0), np.linspace(0, 1, 200)), tmp_path, {"data.target": None})
    assert model.measure_drift(draw_images(1))["max_psi"] == 0
    [column] = model.measure_drift(change(draw_images(1)))["columns"].values()
    assert column["psi"] > 1
    assert column["statistic"] in statistics


def test_image_column_is_compared_beside_the_other_columns(working_directory):
    rng = np.random.default_rng(0)
    for name, max_brightness in (("train", 1), ("dark", 0.2)):
        paths = [f"{name}/{index}.png" for index in range(60)]
        for path in paths:
            write_image(Path(path), rng.uniform(0, max_brightness), rng)
        columns = {"photo": paths, "x": rng.normal(size=60), "kind": ["a", "b"] * 30, "y": rng.normal(size=60)}
        pd.DataFrame(columns).to_csv(f"{name}.csv", index=False)
    fit_briefly("train.csv", "run")
    report = json.loads(run_cli("drift", "run", "dark.csv", "--json").out)
    assert get_shifted_names(report) == ["photo"]
    assert sorted(column["type"] for column in report["columns"].values()) == ["category", "image", "number"]
