"""The linear path: its forward and backward passes, and the ridge regression that initializes it."""

from copy import replace

import numpy as np
import pytest

from nntrain.dataset import InputSpec
from nntrain.inspection.gradient_check import check_gradients
from nntrain.layers.ridge import compress_features, fit_line
from nntrain.network.gradients import InputGradients
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective, Predictor
from tests import oracles
from tests.networks import (
    LINEAR_PATH_LAYERS,
    NUMERIC_TARGETS,
    build_linear_path_network,
    make_dataset,
    make_random_dataset,
)


def fit_slopes(features, targets, weights=None):
    dataset = replace(make_dataset(compress_features(features), targets), weights=weights)
    feature_count = features.shape[1]
    return fit_line(dataset, InputSpec((feature_count,), outlier_limits=np.full(feature_count, 30.0)), []).weight[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_logits_match_oracle(dtype, tolerance, threads):
    net = build_linear_path_network(dtype)
    dataset = make_random_dataset(targets=NUMERIC_TARGETS, dtype=dtype)
    state = net.state_dict()
    x = oracles.compute_network_inputs(dataset, net.input_spec)
    path_inputs = np.hstack([x[:, :19], np.zeros((len(x), 5)), x[:, -2:]])
    expanded = np.where(np.abs(path_inputs) > 1.5, 0, 2 * np.sinh(path_inputs / 2))
    expected = expanded @ state["output.linear_path_weight"].T + state["output.linear_path_bias"]
    expected += state["output.residual_std"] * oracles.compute_logits(LINEAR_PATH_LAYERS, state, x)
    np.testing.assert_allclose(Predictor(net, threads)(dataset), expected, atol=tolerance)


@pytest.mark.parametrize("max_residual", [None, 1.0])
def test_weight_gradients_match_finite_differences(max_residual):
    net = build_linear_path_network(max_residual=max_residual)
    checks = check_gradients(net, make_random_dataset(targets=NUMERIC_TARGETS), Loss())
    assert max(check.error for check in checks) < 1e-6, checks


def test_input_gradients_match_finite_differences():
    net = build_linear_path_network()
    dataset = make_random_dataset(targets=NUMERIC_TARGETS)
    step = 1e-7 * np.random.default_rng(1).normal(size=dataset.numeric.shape)
    above, below = (Predictor(net)(replace(dataset, numeric=dataset.numeric + offset)) for offset in (step, -step))
    gradients = InputGradients(net)(dataset, np.ones((len(dataset), 2)))[:, :19]
    np.testing.assert_allclose((gradients * step).sum(1), (above - below).sum(1) / 2, rtol=1e-5)


def test_residual_above_max_residual_has_a_constant_loss_and_no_gradient():
    net = build_linear_path_network(max_residual=3.0)
    dataset = make_random_dataset(targets=NUMERIC_TARGETS)
    loss, gradient = Objective(net, replace(dataset, targets=dataset.targets + 1e6))(net.get_parameter_vector())
    assert loss == pytest.approx(9)
    assert not gradient.any()


@pytest.mark.parametrize("seed", range(3))
def test_line_recovers_the_slope_of_a_skewed_feature_and_ignores_zero_weights(seed):
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.lognormal(0, 2, 500), rng.normal(size=500)])
    weights = np.arange(500) % 5 > 0
    targets = np.where(weights, features @ [3, -2] + rng.normal(0, 0.1, 500), 1e4)
    np.testing.assert_allclose(fit_slopes(features, targets, weights.astype(float)), [3, -2], atol=0.02)


@pytest.mark.parametrize("compute_effect", [np.log, np.tanh, np.zeros_like])
def test_skewed_feature_without_a_linear_effect_has_no_slope(compute_effect):
    rng = np.random.default_rng(0)
    features = np.column_stack([rng.lognormal(0, 2, 500), rng.normal(size=500)])
    slopes = fit_slopes(features, compute_effect(features[:, 0]) + features[:, 1] + rng.normal(0, 0.1, 500))
    assert slopes[0] == 0
    assert slopes[1] == pytest.approx(1, abs=0.1)
