"""The choice of a threshold for a required precision or recall, on simulated predictions."""

import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score

from nntrain.heads.thresholds import ThresholdCurve, choose_threshold


def simulate_predictions(row_count, seed, slope=2.5, offset=-4.0):
    """Return calibrated probabilities, and outcomes that are drawn from them."""
    rng = np.random.default_rng(seed)
    probabilities = 1 / (1 + np.exp(-slope * rng.normal(size=row_count) - offset))
    return probabilities, rng.random(row_count) < probabilities


@pytest.mark.parametrize(("metric", "required"), [("precision", 0.8), ("recall", 0.9)])
def test_mean_metric_on_new_rows_is_close_to_the_requirement(metric, required):
    population = ThresholdCurve.from_probabilities(*simulate_predictions(100_000, seed=1000), np.ones(100_000))
    values = population.precisions if metric == "precision" else population.recalls
    choices = [
        choose_threshold(*simulate_predictions(600, seed), np.ones(600), metric, required) for seed in range(300)
    ]
    scores = [values[population.find_index(choice.threshold)] for choice in choices]
    assert required - 0.015 < np.mean(scores) < required + 0.03


@pytest.mark.parametrize(("metric", "compute_score"), [("precision", precision_score), ("recall", recall_score)])
def test_requirement_holds_with_sample_weights_of_any_scale(metric, compute_score):
    probabilities, is_positive = simulate_predictions(3000, seed=0)
    weights = np.where(is_positive, 1.0, 3.0)
    choice = choose_threshold(probabilities, is_positive, weights, metric, 0.7)
    assert 0.7 <= compute_score(is_positive, probabilities >= choice.threshold, sample_weight=weights) < 0.78
    assert choose_threshold(probabilities, is_positive, weights / 1024, metric, 0.7) == choice


def test_weak_model_rarely_confirms_a_high_precision():
    samples = (simulate_predictions(1000, seed, slope=0.5, offset=-1.0) for seed in range(100))
    choices = [choose_threshold(*sample, np.ones(1000), "precision", 0.8) for sample in samples]
    assert sum(choice.shortfall is None for choice in choices) <= 10


def test_unconfirmed_recall_predicts_every_held_out_positive():
    probabilities = np.array([0.1, 0.2, 0.4, 0.6, 0.9])
    choice = choose_threshold(probabilities, np.array([0, 0, 1, 0, 1], bool), np.ones(5), "recall", 0.9)
    assert choice.threshold == pytest.approx(0.3)
    assert "recall 1 on 2 positive(s)" in choice.shortfall


def test_single_class_keeps_the_default_threshold():
    choice = choose_threshold(np.array([0.1, 0.2]), np.zeros(2, bool), np.ones(2), "precision", 0.8)
    assert choice == (0.5, "they have only one class")
