"""The warning for a model that does not outperform the constant baseline."""

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.runs.load import predict_out_of_fold, reload_splits
from tests.random_tables import WIDE_LAYERS, fit_table, make_noise_table, make_table

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("data", [{}, {"weights": "w"}])
@pytest.mark.parametrize("member_count", [2, 3, 5])
def test_baseline_is_scored_on_the_out_of_fold_rows(member_count, data):
    table = make_noise_table(100)
    weights = np.arange(100) % 4 + 1.0 if data else np.ones(100)
    pd.DataFrame(table | {"w": weights}).to_csv("train.csv", index=False)
    model = fit_table("train.csv", epochs=1, data=data, layers=[], ensemble=member_count, folds=5)
    indices = predict_out_of_fold(model, reload_splits(model)).indices
    squared_errors = (table["y"] - np.average(table["y"], weights=weights)) ** 2
    expected = np.average(squared_errors[indices], weights=weights[indices]) ** 0.5
    assert model.metrics["validation"]["rows"] == len(indices) == 20 * member_count
    assert model.metrics["validation_baseline"]["rmse"] == pytest.approx(expected)
    assert model.metrics["diagnosis"]["errors"]["baseline"] == pytest.approx(expected)


def test_train_baseline_of_refitted_model_includes_validation_rows():
    table = make_noise_table(50)
    model = fit_table(table, epochs=1, layers=[], refit=True)
    assert model.metrics["baseline"]["rmse"] == pytest.approx(table["y"].std())


@pytest.mark.parametrize("settings", [{}, {"ensemble": 5}])
def test_baseline_warning_and_diagnosis_report_same_baseline_error(settings, caplog):
    config = {
        "data": {"train": make_noise_table(100), "target": "y"},
        "model": {"layers": WIDE_LAYERS} | settings,
        "early_stopping": None,
        "training": {"epochs": 50},
    }
    baseline_error = nntrain.fit(config).metrics["diagnosis"]["errors"]["baseline"]
    assert f"against {baseline_error:.4g}." in caplog.text


def test_baseline_warning_for_bernoulli_mixture_reports_nll(caplog):
    table = make_table(200, lambda x, noise: noise > 0) | {"z": np.arange(200) % 2}
    model = fit_table(table, data={"target": ["y", "z"], "validation": 0.3}, output="mixture")
    assert f"against {model.metrics['validation_baseline']['nll']:.4g}." in caplog.text
