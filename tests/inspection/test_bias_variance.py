"""The bias-variance diagnosis from training, validation and baseline errors."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nntrain.heads.linear import LinearHead
from nntrain.heads.mixture import GaussianMixtureHead
from nntrain.heads.softmax import SoftmaxHead
from nntrain.inspection.bias_variance import Diagnosis
from nntrain.metrics.error_measures import ErrorRate, LogLoss, Nll, Rmse
from tests.networks import CLASS_TARGETS, NUMERIC_TARGETS


def diagnose_error_rates(train, validation, best_error=None, row_count=10_000, baseline=0.5, **capacity_flags):
    run_metrics = {
        "train": {"accuracy": 1 - train, "rows": 10_000},
        "validation": None if validation is None else {"accuracy": 1 - validation, "rows": row_count},
        "baseline": {"accuracy": 1 - baseline},
    }
    return Diagnosis.from_metrics(ErrorRate(), run_metrics, best_error, **capacity_flags)


def diagnose_rmses(train, validation, best_error, scale=1.0):
    run_metrics = {
        "train": {"rmse": train * scale, "mae": 0.8 * train * scale, "rows": 2000},
        "validation": {"rmse": validation * scale, "mae": 0.8 * validation * scale, "rows": 500},
        "baseline": {"rmse": scale},
    }
    return Diagnosis.from_metrics(Rmse(), run_metrics, best_error * scale)


@pytest.mark.parametrize("best_error", [None, 0.0])
@pytest.mark.parametrize(
    ("train", "validation", "verdict"),
    [(0.01, 0.11, "variance"), (0.15, 0.16, "bias"), (0.15, 0.30, "both"), (0.005, 0.01, "neither")],
)
def test_diagnosis_identifies_each_combination_of_bias_and_variance(train, validation, verdict, best_error):
    assert diagnose_error_rates(train, validation, best_error).verdict == verdict


def test_best_error_distinguishes_noise_from_bias():
    assert "noise" in diagnose_error_rates(0.15, 0.16).format_headline()
    assert diagnose_error_rates(0.15, 0.16, best_error=0.14).verdict == "neither"
    assert diagnose_error_rates(0.15, 0.30, best_error=0.14).verdict == "variance"
    assert diagnose_error_rates(0.15, 0.16, best_error=0.02).format_headline() == "high bias"


def test_generalization_gap_is_not_variance_when_validation_error_equals_best_error():
    assert diagnose_error_rates(0.0, 0.15, best_error=0.15).verdict == "neither"


def test_error_far_above_best_error_is_bias_even_when_small_relative_to_baseline():
    assert diagnose_rmses(0.05, 0.05, best_error=0.01).verdict == "bias"


def test_overfitting_after_the_best_epoch_changes_bias_to_variance():
    assert diagnose_error_rates(0.19, 0.20, best_error=0.05).verdict == "bias"
    assert diagnose_error_rates(0.19, 0.20, best_error=0.05, has_overfitted=True).verdict == "variance"


def test_error_after_a_plateau_is_noise_unless_best_error_is_lower():
    assert diagnose_error_rates(0.19, 0.20, has_plateaued=True).verdict == "neither"
    assert diagnose_error_rates(0.19, 0.20, best_error=0.05, has_plateaued=True).verdict == "bias"


@pytest.mark.parametrize("validation", [0.0, 0.1])
def test_diagnosis_is_unclear_with_ten_validation_rows(validation):
    diagnosis = diagnose_error_rates(0.01, validation, row_count=10)
    assert diagnosis.verdict == "unclear"
    assert "10 validation rows are too few" in diagnosis.format_headline()


def test_only_bias_is_diagnosed_without_validation_rows():
    headline = diagnose_error_rates(0.3, None, best_error=0.01).format_headline()
    assert headline == "high bias; no validation rows to estimate variance"
    assert diagnose_error_rates(0.0, None).verdict == "unclear"


def test_false_positive_rate_of_high_variance_is_below_five_percent():
    error_rates = np.random.default_rng(0).binomial(60, 0.1, 400) / 60
    diagnoses = [diagnose_error_rates(0.1, error_rate, 0.1, row_count=60) for error_rate in error_rates]
    assert np.mean([diagnosis.has_high_variance for diagnosis in diagnoses]) < 0.05


RMSES = st.floats(0.01, 1.5)


@given(train=RMSES, validation=RMSES, best_error=RMSES, exponent=st.integers(-60, 60))
def test_diagnosis_is_invariant_to_the_scale_of_the_target(train, validation, best_error, exponent):
    expected = diagnose_rmses(train, validation, best_error).verdict
    assert diagnose_rmses(train, validation, best_error, 2.0**exponent).verdict == expected


@pytest.mark.parametrize(
    ("head", "baseline", "has_best_error", "measure_type"),
    [
        (SoftmaxHead(CLASS_TARGETS), {"accuracy": 0.6}, False, ErrorRate),
        (SoftmaxHead(CLASS_TARGETS), {"accuracy": 0.99}, False, LogLoss),
        (SoftmaxHead(CLASS_TARGETS), {"accuracy": 0.99}, True, ErrorRate),
        (LinearHead(NUMERIC_TARGETS), {"rmse": 1.0}, False, Rmse),
        (GaussianMixtureHead(NUMERIC_TARGETS, 3, False, 0.01), {"rmse": 1.0}, False, Nll),
    ],
)
def test_error_measure_depends_on_head_and_class_imbalance(head, baseline, has_best_error, measure_type):
    assert isinstance(head.choose_error_measure(baseline, has_best_error), measure_type)


def test_additive_scale_of_nll_is_proportional_to_the_variance():
    measure = Nll(target_count=2)
    assert measure.to_additive_scale(2 * math.log(3)) / measure.to_additive_scale(0) == pytest.approx(9)


def test_constant_target_has_no_diagnosis():
    assert diagnose_error_rates(0.0, 0.0, baseline=0.0) is None
