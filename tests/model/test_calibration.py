"""Temperature scaling, prediction intervals and decision thresholds."""

import numpy as np
import pytest

import nntrain
from nntrain.export.model import to_onnx
from nntrain.model.out_of_fold import MemberFold, OutOfFoldPredictions
from nntrain.model.validation_logits import ValidationLogitHistory
from tests.commands import PENGUINS, run_cli
from tests.export.runtime import run_onnx_model
from tests.random_tables import WIDE_LAYERS, fit_table, make_noise_table, make_table

pytestmark = pytest.mark.usefixtures("working_directory")


def test_temperature_scaling_halves_calibration_error_and_preserves_accuracy():
    def compute_target(x, noise):
        return np.where(x[0] + noise > 0, "yes", "no")

    config = {
        "data": {"train": make_table(600, compute_target), "target": "y"},
        "model": {"layers": WIDE_LAYERS},
        "early_stopping": None,
        "training": {"epochs": 60},
    }
    test_table = make_table(2000, compute_target, seed=1)
    uncalibrated = nntrain.fit(config, {"model.calibrate": False}).evaluate(test_table)
    calibrated = nntrain.fit(config, {"model.calibrate": True}).evaluate(test_table)
    assert calibrated["accuracy"] == uncalibrated["accuracy"]
    assert calibrated["calibration_error"] < uncalibrated["calibration_error"] / 2


def test_log_transformed_target_is_predicted_in_original_units():
    def compute_target(x, noise):
        return 1000 * np.exp(x[0] + 0.3 * noise)

    table = make_table(600, compute_target, input_count=1)
    model = fit_table(table, epochs=20, data={"target_transform": "log"}, ensemble=3, calibrate=True)
    columns = model.predict({"x0": [0.0]}, quantiles=[0.05, 0.95])
    expected = {"prediction": 1046, "std": 321, "q0.05": 610, "q0.95": 1638}
    assert {name: columns[name][0] for name in expected} == pytest.approx(expected, rel=0.12)
    test_table = make_table(3000, compute_target, seed=1, input_count=1)
    assert model.evaluate(test_table)["coverage_90"] == pytest.approx(0.9, abs=0.03)


def compute_heteroscedastic_target(x, noise):
    return x[0] + 0.3 * np.exp(0.4 * x[0]) * noise


def measure_coverage_by_third(model, table):
    """Return the fraction of `table` between the 5% and the 95% quantile, in each third of the rows by prediction."""
    columns = model.predict(table, quantiles=[0.05, 0.95])
    is_covered = (columns["q0.05"] <= table["y"]) & (table["y"] <= columns["q0.95"])
    return [is_covered[rows].mean() for rows in np.array_split(np.argsort(columns["prediction"]), 3)]


def test_conditional_calibration_covers_each_third_and_preserves_the_mean():
    table = make_table(3000, compute_heteroscedastic_target, input_count=1)
    test_table = make_table(6000, compute_heteroscedastic_target, seed=1, input_count=1)
    constant, conditional = (
        nntrain.load(fit_table(table, epochs=4, ensemble=5, calibrate=True, conditional_calibration=is_enabled).run)
        for is_enabled in (False, True)
    )
    assert np.ptp(measure_coverage_by_third(constant, test_table)) > 0.15
    np.testing.assert_allclose(measure_coverage_by_third(conditional, test_table), 0.9, atol=0.04)
    np.testing.assert_array_equal(*(model.predict(test_table)["prediction"] for model in (constant, conditional)))
    for metric in ("nll", "crps"):
        assert conditional.evaluate(test_table)[metric] < constant.evaluate(test_table)[metric]
    stds = conditional.predict({"x0": np.array([-2.0, 2.0])})["std"]
    assert conditional.predict(np.array([[2.0]]))["std"] == pytest.approx(stds[1])
    assert conditional.predict(np.full((100_000, 1), 2.0))["std"][0] == pytest.approx(stds[1], rel=1e-5)
    assert stds[1] > 2 * stds[0]


def test_onnx_applies_the_calibration_curve_of_each_numeric_target():
    table = make_table(600, compute_heteroscedastic_target, input_count=1)
    table |= {"sign": np.where(table["y"] > 0, "yes", "no"), "negated": -table["y"]}
    data = {"target": ["sign", "y", "negated"]}
    model = fit_table(table, epochs=4, data=data, ensemble=5, calibrate=True, conditional_calibration=True)
    inputs = np.linspace(-2, 2, 21)
    expected = model.predict({"x0": inputs})
    assert expected["y_std"][-1] > 1.5 * expected["y_std"][0]
    actual = run_onnx_model(to_onnx(model), {"x0": inputs[:, None]})
    for name in ("y_std", "negated_std"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4)
    np.testing.assert_allclose(actual["sign_probabilities"][:, 1], expected["sign_probability_yes"], atol=1e-5)


def test_default_intervals_do_not_depend_on_the_learned_scales_of_other_epochs(monkeypatch):
    select_logits = ValidationLogitHistory.select_logits
    monkeypatch.setattr(ValidationLogitHistory, "select_logits", lambda *arguments: select_logits(*arguments) - [0, 1])
    table = make_table(450, compute_heteroscedastic_target, input_count=2)
    model = nntrain.fit({"data": {"train": table, "target": "y"}, "training": {"epochs": 30}})
    test_table = make_table(3000, compute_heteroscedastic_target, seed=1, input_count=2)
    assert model.evaluate(test_table)["coverage_90"] == pytest.approx(0.9, abs=0.03)
    np.testing.assert_allclose(measure_coverage_by_third(model, test_table), 0.9, atol=0.06)


def test_decomposed_calibration_removes_twice_the_variance_between_members():
    """A quarter of the unit error variance is independent between 5 members, of which 1 - 1/5 is averaged out."""
    table = make_noise_table(6000)
    model = fit_table(table, epochs=1, output={"type": "linear", "moments": {"std": 1}})
    dataset = next(model.read_batches(table, {}, with_targets=True)).dataset
    rng = np.random.default_rng(1)
    shared_means = dataset.targets + rng.normal(0, 0.75**0.5, (len(dataset), 1))
    folds = []
    for fold in range(5):
        indices = np.flatnonzero(np.isin(np.arange(len(dataset)) % 10, [2 * fold, 2 * fold + 1, (2 * fold + 2) % 10]))
        means = shared_means[indices] + rng.normal(0, 0.5, (len(indices), 1))
        folds.append(MemberFold(model.members[0], indices, np.hstack([means, np.zeros_like(means)])))
    ratio = OutOfFoldPredictions(model, dataset, folds).decompose_calibration(1.0)
    assert ratio**2 == pytest.approx(1 - 2 * 0.25 * (1 - 1 / 5), abs=0.03)


@pytest.mark.parametrize("member_count", [1, 5])
def test_balanced_accuracy_threshold_gives_high_recall_of_rare_class(member_count):
    def compute_target(x, noise):
        return np.where(x[0] + noise > 2, "yes", "no")

    model = fit_table(make_table(1500, compute_target), epochs=8, ensemble=member_count, threshold="balanced_accuracy")
    test_table = make_table(2000, compute_target, seed=1)
    columns = nntrain.load(model.run).predict(test_table)
    is_predicted_positive = columns["prediction"] == "yes"
    assert 0.01 < model.threshold < 0.3
    np.testing.assert_array_equal(is_predicted_positive, columns["probability_yes"] >= model.threshold)
    assert is_predicted_positive[test_table["y"] == "yes"].mean() > 0.6
    assert model.evaluate(test_table)["accuracy"] == pytest.approx(np.mean(columns["prediction"] == test_table["y"]))


def test_fixed_threshold_requires_no_validation_split():
    overrides = {"data.target": "sex", "data.missing": ["NA"], "data.validation": 0, "model.threshold": 0.9}
    columns = nntrain.fit("p.yaml", overrides).predict(PENGUINS)
    np.testing.assert_array_equal(columns["prediction"] == "male", columns["probability_male"] >= 0.9)


def test_fit_reports_threshold_with_its_positive_class():
    result = run_cli("fit", "p.yaml", "data.target=sex", "data.missing=[NA]", "model.threshold=0.3")
    assert "The positive class is 'male', and the decision threshold is a probability of 0.3." in result.err
