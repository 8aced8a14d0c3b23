from pathlib import Path

import numpy as np
import pytest

import nntrain
from tests.commands import read_run_outputs, run_cli, write_csv

pytestmark = pytest.mark.usefixtures("working_directory")
NO_UPDATES = ["optimizer={type: sgd, learning_rate: 1e-30}", "training.epochs=1", "model.ensemble=1"]
SHORT_FIT = ["training.epochs=3", "model.ensemble=1"]
DENSE_LAYERS = "model.layers=[{type: dropout, rate: 0.1}, {type: dense, units: 6}]"


def make_sales_table(row_count, seed, min_value=0, town_count=60):
    rng = np.random.default_rng(seed)
    size = rng.uniform(min_value, 10, row_count)
    age = rng.uniform(min_value, 50, row_count)
    town_indices = np.arange(row_count) % town_count
    return {
        "size": size,
        "town": [f"t{index}" for index in town_indices],
        "age": age,
        "kind": rng.choice(list("ab"), row_count),
        "sales": size**2 + age + town_indices + rng.normal(size=row_count),
    }


def make_shifted_table():
    """Return a small table whose numeric ranges and categories are subsets of the defaults of `make_sales_table`."""
    return make_sales_table(80, seed=1, min_value=6, town_count=20)


def fit_sales(name, table, overrides, **fit_options):
    """Write `table` to <name>.csv, and fit it into the run directory `name`."""
    write_csv(f"{name}.csv", **table)
    return nntrain.fit({"data": {"train": f"{name}.csv", "target": "sales"}}, overrides, out=name, **fit_options)


@pytest.mark.parametrize("layer_overrides", [[], [DENSE_LAYERS]], ids=["automatic", "dense"])
@pytest.mark.parametrize("has_new_inputs", [False, True], ids=["same inputs", "new inputs"])
def test_warm_start_preserves_predictions_for_other_rows_and_reordered_columns(layer_overrides, has_new_inputs):
    source_table = make_sales_table(400, seed=0)
    source_table["age"][::7] = np.nan
    fit_sales("source", source_table, [*layer_overrides, *SHORT_FIT])
    table = dict(reversed(make_shifted_table().items()))
    if has_new_inputs:
        table = {"floor": np.linspace(0.5, 9.5, 80), **table, "town": ["a new town", *table["town"][1:]]}
    fit_sales("tuned", table, [*layer_overrides, *NO_UPDATES], init_from="source")
    expected = nntrain.load("source").predict(table)["prediction"]
    np.testing.assert_allclose(nntrain.load("tuned").predict(table)["prediction"], expected, rtol=1e-4)


def test_warm_started_run_reproduces_test_metrics_and_resumes_without_source_model():
    fit_sales("source", make_sales_table(400, seed=0), SHORT_FIT)
    overrides = [*SHORT_FIT, "data.test=0.2"]
    metrics = fit_sales("tuned", make_shifted_table(), overrides, init_from="source").metrics
    assert run_cli("eval", "tuned", "--json").parse_json()["rmse"] == pytest.approx(metrics["test"]["rmse"])

    expected_results = read_run_outputs("tuned")
    Path("source/model.h5").unlink()
    fit_sales("tuned", make_shifted_table(), overrides, resume=True)
    assert read_run_outputs("tuned") == expected_results


@pytest.mark.parametrize(("seed", "should_warn"), [(0, False), (1, True)])
def test_warm_start_warns_of_leakage_only_if_split_differs_from_source(seed, should_warn):
    nntrain.fit("p.yaml", {"training.epochs": 1})
    result = run_cli("fit", "p.yaml", f"seed={seed}", "--init-from", "runs/p", "--dry-run")
    assert result.exit_code == 0
    assert ("held-out metrics may be optimistically biased" in result.err) == should_warn
