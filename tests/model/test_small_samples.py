"""Calibration and validation metrics when few rows are held out, or one of them is an outlier."""

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.distributions.outliers import find_dominant_rows
from nntrain.runs.history import read_history
from tests.random_tables import fit_table, make_noise_table, make_table

pytestmark = pytest.mark.usefixtures("working_directory")


def make_random_labels(row_count, seed):
    return make_noise_table(row_count, seed) | {"y": np.array(["no", "yes"])[np.arange(row_count) % 2]}


def test_twelve_separable_rows_do_not_give_certain_probabilities():
    x = np.linspace(2, 3, 12) * np.resize([-1, 1], 12)
    table = {"x": x, "y": np.where(x > 0, "yes", "no")}

    def compute_confidence(**settings):
        model = fit_table(table, epochs=30, ensemble=6, calibrate=True, **settings)
        return model.predict({"x": [2.5]})["probability_yes"][0]

    assert compute_confidence(small_sample_correction=False) > 0.999
    assert 0.8 < compute_confidence() < 0.99


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("compute_target", [lambda x, noise: x[0] + noise, lambda x, noise: x[0] > 0])
def test_calibration_on_few_rows_never_sharpens(compute_target, seed):
    table = make_table(12 + 24 * seed, compute_target, seed, input_count=1)
    assert fit_table(table, epochs=3, layers=[], ensemble=5, calibrate=True).calibration >= 1


def test_tuned_threshold_shows_no_skill_on_random_labels():
    def compute_mean_accuracy(**settings):
        settings |= {"layers": [], "ensemble": 5, "threshold": "accuracy"}
        models = [fit_table(make_random_labels(20, seed), epochs=1, **settings) for seed in range(8)]
        return np.mean([model.metrics["validation"]["accuracy"] for model in models])

    assert compute_mean_accuracy(small_sample_correction=False) > 0.58
    assert compute_mean_accuracy() < 0.53


def test_early_stopping_on_small_validation_split_shows_no_skill_on_random_labels():
    def fit_random_labels(seed):
        config = {
            "seed": seed,
            "data": {"train": make_random_labels(30, seed), "target": "y"},
            "model": {"layers": []},
            "optimizer": {"type": "sgd", "learning_rate": 5.0},
            "training": {"epochs": 10, "batch_size": 2},
            "early_stopping": {"metric": "accuracy", "patience": 10},
        }
        model = nntrain.fit(config)
        return model.metrics["validation"]["accuracy"], max(
            read_history(model.run / "history.csv")["validation_accuracy"]
        )

    reported, selected = np.mean([fit_random_labels(seed) for seed in range(12)], 0)
    assert selected > 0.65
    assert reported < 0.56


@pytest.mark.parametrize("settings", [{}, {"ensemble": 5}, {"ensemble": 5, "calibrate": True}])
def test_outlier_in_validation_rows_widens_no_interval_and_is_reported(settings, caplog):
    def compute_target(x, noise):
        return x[0] + 0.3 * noise

    validation = make_table(200, compute_target, seed=1, input_count=1)
    validation["y"][7] = 99999
    pd.DataFrame(validation).to_csv("validation.csv", index=False)
    table = make_table(300, compute_target, input_count=1)
    model = fit_table(table, data={"validation": "validation.csv"}, early_stopping=False, layers=[], **settings)
    assert model.predict({"x0": [0.0]})["std"][0] == pytest.approx(0.3, rel=0.2)
    assert model.metrics["validation"]["rmse"] == pytest.approx(99999 / 200**0.5, rel=0.001)
    assert "99999 in row 8 (validation split)" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"ensemble": 2}, {"calibrate": "likelihood"}])
def test_outlier_widens_intervals_without_robust_noise(settings):
    validation = make_table(200, lambda x, noise: x[0] + noise, seed=1, input_count=1)
    validation["y"][7] = 99999
    pd.DataFrame(validation).to_csv("validation.csv", index=False)
    table = make_table(300, lambda x, noise: x[0] + noise, input_count=1)
    model = fit_table(table, data={"validation": "validation.csv"}, layers=[], robust_noise=False, **settings)
    assert model.predict({"x0": [0.0]})["std"][0] == pytest.approx(99999 / 200**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("deviations", "expected"),
    [
        ([1, -2, 1, 3, -500, 2], [4]),
        ([1, -2, 900, 3, 90_000, 2], [2, 4]),
        ([1, 2, 4, 8, 16, 32], []),
        ([0, 0, 0, 0, 0, 7], []),
        ([1, 2, 500], []),
    ],
)
def test_only_isolated_deviations_are_dominant(deviations, expected):
    assert np.flatnonzero(find_dominant_rows(np.array(deviations, float)[:, None])).tolist() == expected


def test_evidence_intervals_match_student_t_intervals_of_linear_regression():
    table = make_table(10, lambda x, noise: 20 * x[0] + noise, input_count=1)
    config = {
        "data": {"train": table, "target": "y"},
        "model": {"layers": []},
        "regularizer": {"weight_decay": "evidence"},
    }
    columns = nntrain.fit(config).predict({"x0": [2.0]}, quantiles=[0.95])
    design = np.column_stack([np.ones(10), table["x0"]])
    residual_square_sum = np.linalg.lstsq(design, table["y"])[1][0]
    leverage = np.array([1, 2]) @ np.linalg.solve(design.T @ design, [1, 2])
    expected = 1.8595 * np.sqrt(residual_square_sum / 8 * (1 + leverage))  # the 95% quantile of t(8)
    assert columns["q0.95"][0] - columns["prediction"][0] == pytest.approx(expected, rel=0.02)
