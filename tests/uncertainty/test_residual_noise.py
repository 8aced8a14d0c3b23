"""The noise estimate of a linear output, evaluated by the coverage of its prediction intervals."""

import numpy as np
import pytest
from scipy import stats

import nntrain
from nntrain.uncertainty.residual_noise import estimate_held_out_noise, estimate_noise
from tests.networks import make_dataset


def make_linear_dataset(rng, row_count, input_count):
    inputs = rng.normal(size=(row_count, input_count))
    return make_dataset(inputs, inputs.sum(1) / 3 + rng.normal(size=row_count))


def fit_least_squares(train):
    coefficients, *_ = np.linalg.lstsq(train.numeric[train.row_indices], train.targets[train.row_indices])
    return lambda dataset: dataset.numeric[dataset.row_indices] @ coefficients


@pytest.mark.parametrize(
    ("row_count", "input_count", "has_validation"),
    [(400, 30, False), (60, 20, False), (40, 200, False), (40, 200, True)],
)
def test_prediction_intervals_have_nominal_coverage_at_any_level_of_overfitting(row_count, input_count, has_validation):
    rng = np.random.default_rng(0)
    is_covered = []
    for seed in range(60):
        train, validation, test = (make_linear_dataset(rng, size, input_count) for size in (row_count, 6, 300))
        predict = fit_least_squares(train)
        noise = estimate_noise(
            predict, train, validation if has_validation else None, input_count, fit_least_squares, seed
        )
        is_covered.append(np.abs(test.targets - predict(test)) < stats.norm.ppf(0.95) * noise)
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("row_count", [3, 10, 100])
def test_small_sample_correction_matches_the_student_t_quantile(row_count):
    noise = estimate_held_out_noise([(np.ones((row_count, 1)), np.full(row_count, 7.0))])
    assert noise * stats.norm.ppf(0.95) == pytest.approx(stats.t(row_count).ppf(0.95), rel=0.02)


@pytest.mark.parametrize(
    ("row_count", "parameter_count", "refit_count"), [(2, 9, 0), (100, 11, 10), (1000, 999, 1), (990, 99, 0)]
)
def test_noise_estimate_uses_the_minimum_number_of_refits(row_count, parameter_count, refit_count):
    train = make_linear_dataset(np.random.default_rng(0), row_count, 2)
    refit_sizes = []

    def record_refit(subset):
        refit_sizes.append(len(subset))
        return fit_least_squares(subset)

    assert estimate_noise(fit_least_squares(train), train, None, parameter_count, record_refit, 0) > 0
    assert refit_sizes == [0.9 * row_count] * refit_count
    assert np.isfinite(estimate_noise(fit_least_squares(train), train, None, parameter_count, None, 0))


def test_overfitted_network_has_calibrated_prediction_intervals(tmp_path):
    def make_table(seed, row_count):
        a, b, noise = np.random.default_rng(seed).normal(size=(3, row_count))
        return {"a": a, "b": b, "y": np.sin(a) + b + 0.3 * noise}

    settings = {
        "model": {"layers": [{"type": "dense", "units": 64}]},
        "optimizer": "lbfgs",
        "training": {"epochs": 300},
    }
    coverages = []
    for seed in range(5):  # the coverage from one set of 80 rows varies by about 4 percentage points
        data = {"train": make_table(seed, 80), "target": "y", "validation": 0}
        model = nntrain.fit(settings | {"data": data}, out=tmp_path / "run")
        assert model.metrics["train"]["rmse"] < 0.2  # well below the noise of 0.3
        coverages.append(model.evaluate(make_table(99, 2000))["coverage_90"])
    assert 0.85 < np.mean(coverages) < 0.95


@pytest.mark.parametrize("split_key", ["group", "time"])
def test_noise_refits_hold_out_whole_groups_or_the_latest_rows(split_key, tmp_path):
    def make_table(seed):
        """Return 20 groups (sites), whose inputs identify a per-group target offset that cannot generalize."""
        rng = np.random.default_rng(seed)
        sites = np.repeat(np.arange(20), 10)
        inputs = {f"x{index}": rng.normal(size=20)[sites] for index in range(6)}
        return inputs | {"site": sites, "y": rng.normal(size=20)[sites] + rng.normal(0, 0.05, len(sites))}

    settings = {
        "data": {"train": make_table(0), "target": "y", "validation": 0, split_key: "site", "ignore": ["site"]},
        "model": {"layers": [{"type": "dense", "units": 16}]},
        "optimizer": "lbfgs",
        "training": {"epochs": 100},
    }
    model = nntrain.fit(settings, out=tmp_path / "run")
    assert model.metrics["train"]["rmse"] < 0.2
    assert np.mean([model.evaluate(make_table(seed))["coverage_90"] for seed in range(1, 6)]) > 0.75
