"""Temperature scaling, the scale of prediction intervals, and the decision threshold."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from nntrain.distributions.discrete import Categorical
from nntrain.distributions.gaussian import GaussianMixture
from nntrain.heads.calibration import (
    HeldOutPredictions,
    fit_calibration_curve,
    fit_coverage_factor,
    fit_likelihood_factor,
)
from nntrain.heads.targets import NumericTargets
from nntrain.heads.thresholds import choose_threshold

SCALAR_TARGET = NumericTargets(("y",), np.zeros(1), np.ones(1))


def make_class_predictions(row_count, logit_count, temperature, seed=0, logit_offset=0.0):
    """Return predictions whose logits are `temperature` times the logits that generated the targets."""
    logits = 2 * np.random.default_rng(seed).normal(size=(row_count, logit_count)) + logit_offset
    targets = Categorical.from_logits(logits).sample(1, seed)[:, 0].astype(float)
    return HeldOutPredictions(Categorical.from_logits(logits * temperature), targets, np.ones(row_count))


def make_numeric_predictions(residuals, weights=None):
    """Return standard normal predictions of targets that equal `residuals`."""
    distribution = GaussianMixture.from_means(np.zeros((len(residuals), 1)), np.ones(1), SCALAR_TARGET)
    return HeldOutPredictions(distribution, residuals[:, None], np.ones(len(residuals)) if weights is None else weights)


@pytest.mark.parametrize("temperature", [0.2, 1, 8])
@pytest.mark.parametrize("logit_count", [1, 4])
def test_likelihood_factor_recovers_the_true_temperature(logit_count, temperature):
    predictions = make_class_predictions(8000, logit_count, temperature)
    assert fit_likelihood_factor(predictions) == pytest.approx(temperature, rel=0.06)


def test_prior_bounds_the_temperature_when_few_rows_are_all_classified_correctly():
    predictions = HeldOutPredictions(Categorical.from_logits(np.full((20, 1), 3.0)), np.ones((20, 1)), np.ones(20))
    assert 0.5 < fit_likelihood_factor(predictions) < 1


def test_coverage_factor_matches_the_quantile_and_likelihood_factor_the_std_of_heavy_tailed_residuals():
    residuals = 5 * np.random.default_rng(0).standard_t(3, 20_000)
    predictions = make_numeric_predictions(residuals)
    assert fit_likelihood_factor(predictions) == pytest.approx(residuals.std(), rel=0.01)
    assert fit_coverage_factor(predictions) == pytest.approx(5 * 2.353 / 1.645, rel=0.03)


def fit_curve(means, residuals, weights=None):
    """Return the curve for standard normal predictions around `means`, whose targets differ by `residuals`."""
    distribution = GaussianMixture.from_means(means[:, None], np.ones(1), SCALAR_TARGET)
    predictions = make_numeric_predictions(means + residuals, weights)._replace(distribution=distribution)
    return fit_calibration_curve(predictions, fit_coverage_factor(predictions), fit_coverage_factor)


def test_calibration_curve_recovers_the_noise_of_the_rows_that_have_a_weight():
    rng = np.random.default_rng(0)
    means = rng.uniform(-3, 3, 12_000)
    weights = np.arange(len(means)) % 2.0
    curve = fit_curve(means, np.exp(np.where(weights, 0.2, -1) * means) * rng.normal(size=len(means)), weights)
    np.testing.assert_allclose(curve.knots, [-2, 0, 2], atol=0.1)
    np.testing.assert_allclose(np.diff(curve.log_factors), 0.4, atol=0.07)


@pytest.mark.parametrize(("row_count", "mean_std"), [(140, 1), (3000, 1e-6)])
def test_there_is_no_calibration_curve_for_few_rows_or_constant_predictions(row_count, mean_std):
    means, residuals = np.random.default_rng(0).normal(size=(2, row_count))
    assert fit_curve(mean_std * means, residuals * np.exp(means)) is None


def test_coverage_factor_does_not_collapse_when_component_means_span_the_interval():
    targets = np.random.default_rng(0).normal(size=(500, 1))
    shape = (500, 40, 1)
    means = np.broadcast_to(np.linspace(-2.5, 2.5, 40)[:, None], shape)
    log_weights = np.full(shape[:2], -np.log(40))
    mixture = GaussianMixture(log_weights, targets=SCALAR_TARGET, means=means, stds=np.full(shape, 0.2))
    assert fit_coverage_factor(HeldOutPredictions(mixture, targets, np.ones(500))) > 0.3


@pytest.mark.parametrize("fit_factor", [fit_likelihood_factor, fit_coverage_factor])
def test_factor_ignores_rows_with_zero_weight(fit_factor):
    residuals = np.random.default_rng(0).normal(size=4000) * np.repeat([1, 30], 2000)
    predictions = make_numeric_predictions(residuals, np.repeat([1.0, 0.0], 2000))
    assert fit_factor(predictions) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("metric_name", "compute_score"),
    [
        ("accuracy", metrics.accuracy_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        ("f1", metrics.f1_score),
        ("macro_f1", partial(metrics.f1_score, average="macro")),
    ],
)
def test_chosen_threshold_maximizes_the_metric(metric_name, compute_score):
    predictions = make_class_predictions(60, 1, 1, logit_offset=-2)
    targets = predictions.encoded[:, 0]
    distribution = predictions.distribution
    thresholds = [*distribution.compute_probabilities()[:, 1], 1]
    best_score = max(compute_score(targets, distribution.predict_classes(threshold)) for threshold in thresholds)
    choice = choose_threshold(
        distribution.compute_probabilities()[:, 1], targets == 1, predictions.weights, metric_name
    )
    predicted_classes = distribution.predict_classes(choice.threshold)
    assert compute_score(targets, predicted_classes) == pytest.approx(best_score)


def test_coverage_factor_is_one_for_a_distribution_without_a_scale(monkeypatch):
    monkeypatch.setattr(GaussianMixture, "calibrate", lambda self, factor: self)
    assert fit_coverage_factor(make_numeric_predictions(np.linspace(-5, 5, 100))) == 1
