import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import Ridge

from nntrain.dataset import NO_GROUP
from nntrain.heads.linear import LinearHead
from nntrain.heads.sigmoid import SigmoidHead
from nntrain.training.linear_probe import fit_linear_probe, fit_ridge
from tests.networks import BINARY_TARGETS, NUMERIC_TARGETS


@pytest.mark.parametrize("feature_count", [5, 60], ids=["tall", "wide"])
def test_ridge_and_its_held_out_scores_match_explicit_refits(feature_count, monkeypatch):
    monkeypatch.setattr("nntrain.training.linear_probe.RELATIVE_PENALTIES", np.array([0.3]))
    rng = np.random.default_rng(0)
    x = rng.normal(2, 1, (30, feature_count))
    y = rng.standard_normal((30, 2))
    weights = rng.uniform(0.5, 2, 30)
    centered = x - np.average(x, 0, weights)
    reference = Ridge(0.3 * (weights @ np.square(centered)).sum() / 30)
    fit = fit_ridge(x.copy(), y, weights, overwrite_features=True)
    np.testing.assert_allclose(x @ fit.weight.T + fit.bias, reference.fit(x, y, weights).predict(x), atol=1e-9)
    for row in range(3):
        reference.fit(*(np.delete(array, row, axis=0) for array in (x, y, weights)))
        np.testing.assert_allclose(fit.held_out_scores[row], reference.predict(x[[row]])[0], atol=1e-9)


@pytest.mark.parametrize("feature_count", [5, 60], ids=["tall", "wide"])
def test_held_out_scores_of_groups_match_explicit_refits(feature_count, monkeypatch):
    monkeypatch.setattr("nntrain.training.linear_probe.RELATIVE_PENALTIES", np.array([0.3]))
    rng = np.random.default_rng(0)
    x = rng.normal(2, 1, (30, feature_count))
    y = rng.standard_normal((30, 2))
    weights = rng.uniform(0.5, 2, 30)
    groups = rng.permutation([NO_GROUP] * 10 + [0] * 7 + [1] * 2 + list(range(2, 13)))
    reference = Ridge(0.3 * (weights @ np.square(x - np.average(x, 0, weights))).sum() / 30)
    scores = fit_ridge(x, y, weights, groups).held_out_scores
    for row, group in enumerate(groups):
        is_kept = np.arange(30) != row if group == NO_GROUP else groups != group
        reference.fit(x[is_kept], y[is_kept], weights[is_kept])
        np.testing.assert_allclose(scores[row], reference.predict(x[[row]])[0], atol=1e-4)


def test_probabilities_of_imbalanced_classes_are_calibrated():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4000, 3)).astype(np.float32)
    true_logits = x @ [2, -1, 0] - 3
    y = 1.0 * (rng.random(4000) < expit(true_logits))
    weight, bias, _ = fit_linear_probe(x, y[:, None], np.ones(4000), SigmoidHead(BINARY_TARGETS).canonical_link)
    assert np.abs(expit(x @ weight[0] + bias) - expit(true_logits)).mean() < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_random_labels_get_their_prior_probability_although_they_are_separable(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((200, 500)).astype(np.float32)
    y = 1.0 * (rng.random((100, 1)) < 0.3)
    weight, bias, _ = fit_linear_probe(x[:100], y, np.ones(100), SigmoidHead(BINARY_TARGETS).canonical_link)
    assert np.abs(expit(x[100:] @ weight[0] + bias) - y.mean()).mean() < 0.15


def test_missing_targets_do_not_shrink_the_coefficients():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 2))
    y = np.where(rng.random((3000, 2)) < [0, 0.6], np.nan, x + 1)
    weight, bias, _ = fit_linear_probe(x, y, np.ones(3000), LinearHead(NUMERIC_TARGETS).canonical_link)
    np.testing.assert_allclose(weight, np.eye(2), atol=0.08)
    np.testing.assert_allclose(bias, 1, atol=0.05)


def test_fixed_scale_is_kept_and_the_offset_is_fitted():
    x = np.random.default_rng(0).standard_normal((500, 2))
    y = 1.0 * (x[:, :1] > 1)
    link = SigmoidHead(BINARY_TARGETS).canonical_link
    assert fit_linear_probe(x, y, np.ones(500), link).scale > 20
    weight, bias, scale = fit_linear_probe(x, y, np.ones(500), link, fixed_scale=3.0)
    assert scale == pytest.approx(3)
    assert expit(x @ weight[0] + bias).mean() == pytest.approx(y.mean(), abs=0.005)
