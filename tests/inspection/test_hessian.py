"""Hessians and their eigenvalues, and the per-example gradients and unit saturation that `inspect` also reports."""

import numpy as np
import pytest

from nntrain.dataset import InputSpec
from nntrain.heads.targets import NumericTargets
from nntrain.inspection.hessian import Curvature, Spectrum, classify_point
from nntrain.network.gradients import InputGradients, WeightGradients, measure_saturation
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective, Predictor
from nntrain.uncertainty.laplace.linearization import Linearization
from tests.networks import (
    CLASS_TARGETS,
    IMAGE_INPUT,
    LABEL_TARGETS,
    LAYER_CASES,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_network,
    make_conv_spec,
    make_dataset,
    make_dense_spec,
    make_random_dataset,
)

SCALAR_TARGET = NumericTargets(("y",), shift=np.zeros(1), scale=np.ones(1))


def create_curvature(net, dataset, weight_decay=0.0) -> Curvature:
    return Curvature(net, dataset, Loss(), np.full(len(net.storage_indices), weight_decay))


@pytest.mark.parametrize("case", LAYER_CASES)
def test_per_example_gradients_match_finite_differences(case):
    input_spec, layers = LAYER_CASES[case]
    net = build_network(layers, input_spec)
    dataset = make_random_dataset(input_spec)
    predictor = Predictor(net)
    rng = np.random.default_rng(1)
    weights = net.get_parameter_vector()
    logit_gradients = rng.standard_normal((len(dataset), 5))
    weight_gradients = WeightGradients(net)(dataset, logit_gradients)
    input_gradients = InputGradients(net)(dataset, logit_gradients)[:, : dataset.numeric.shape[1]]
    weight_delta = 1e-8 * rng.standard_normal(weights.shape)
    input_delta = 1e-8 * rng.standard_normal(dataset.numeric.shape)
    expected_change = weight_gradients @ weight_delta + (input_gradients * input_delta).sum(1)

    initial_logits = predictor(dataset)
    net.set_parameter_vector(weights + weight_delta)
    dataset.numeric[:] += input_delta
    actual_change = ((predictor(dataset) - initial_logits) * logit_gradients).sum(1)
    np.testing.assert_allclose(actual_change, expected_change, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize(
    "targets", [NUMERIC_TARGETS, CLASS_TARGETS, LABEL_TARGETS], ids=["regression", "multiclass", "multi-label"]
)
def test_gauss_newton_matrix_equals_hessian_for_linear_model(targets):
    net = build_network([], targets=targets)
    dataset = make_random_dataset(targets=targets, weighted=True)
    gauss_newton = Linearization(net, dataset, Loss()).compute_gauss_newton()
    np.testing.assert_allclose(gauss_newton, create_curvature(net, dataset).compute_hessian(), atol=1e-8)


def test_gauss_newton_matrix_of_mixture_head_equals_empirical_fisher():
    net = build_network([make_dense_spec(3)], targets=NUMERIC_TARGETS, output={"type": "mixture"})
    dataset = make_random_dataset(targets=NUMERIC_TARGETS, row_count=9)
    gradients = np.array(
        [Objective(net, dataset.take(np.array([row])))(net.get_parameter_vector())[1] for row in range(9)]
    )
    gauss_newton = Linearization(net, dataset, Loss()).compute_gauss_newton()
    np.testing.assert_allclose(gauss_newton, gradients.T @ gradients / 9, rtol=1e-5, atol=1e-6)


def test_hessian_is_bounded_at_non_differentiable_point_of_relu():
    net = build_network([make_dense_spec(2)], InputSpec((1,)), SCALAR_TARGET)
    net.load_state_dict(net.state_dict() | {"layers.0.bias": np.zeros(2)})
    assert np.abs(create_curvature(net, make_dataset([0.0, 1.0], [3.0, 1.0])).compute_hessian()).max() < 10


def test_lanczos_estimates_match_exact_extreme_eigenvalues():
    curvature = create_curvature(
        build_network([make_dense_spec(12), make_dense_spec(activation="tanh")]), make_random_dataset(), 0.01
    )
    expected = curvature.compute_spectrum(10_000)
    estimate = curvature.compute_spectrum(60)
    assert expected.is_exact
    assert expected.smallest < 0
    assert not estimate.is_exact
    assert estimate.smallest == pytest.approx(expected.smallest, rel=1e-5)
    assert estimate.largest == pytest.approx(expected.largest, rel=1e-5)


def test_lanczos_handles_breakdown_on_low_rank_hessian():
    curvature = create_curvature(
        build_network([], targets=NUMERIC_TARGETS), make_random_dataset(targets=NUMERIC_TARGETS, row_count=1), 0.5
    )
    expected = curvature.compute_spectrum()
    estimate = curvature.compute_spectrum(30)
    assert not estimate.is_exact
    assert estimate.smallest == pytest.approx(expected.smallest)
    assert estimate.largest == pytest.approx(expected.largest)


@pytest.mark.parametrize(("factor", "should_converge"), [(0.95, True), (1.05, False)])
def test_gradient_descent_converges_only_below_max_learning_rate(factor, should_converge):
    net = build_network([], targets=NUMERIC_TARGETS)
    dataset = make_random_dataset(targets=NUMERIC_TARGETS)
    learning_rate = factor * create_curvature(net, dataset).compute_spectrum().max_learning_rate
    objective = Objective(net, dataset)
    weights = net.get_parameter_vector()
    initial_loss, _ = objective(weights)
    for _ in range(200):
        _, gradient = objective(weights)
        weights = weights - learning_rate * gradient
    final_loss, _ = objective(weights)
    assert (final_loss < initial_loss) == should_converge


def test_zero_weights_are_classified_as_saddle_point():
    x = np.linspace(-1, 1, 20)
    net = build_network([make_dense_spec(3, activation="tanh")], InputSpec((1,)), SCALAR_TARGET)
    dataset = make_dataset(x, x)
    loss, gradient = Objective(net, dataset)(np.zeros_like(net.get_parameter_vector()))
    assert classify_point(loss, np.linalg.norm(gradient), create_curvature(net, dataset).compute_spectrum()) == "saddle"


@pytest.mark.parametrize(
    ("gradient_norm", "smallest_eigenvalue", "expected"),
    [(1e-7, 0.1, "minimum"), (1e-7, -1e-9, "flat minimum"), (0.1, 0.1, "bowl"), (0.1, -0.1, "ridge")],
)
def test_point_is_classified_by_gradient_norm_and_smallest_eigenvalue(gradient_norm, smallest_eigenvalue, expected):
    assert classify_point(0.5, gradient_norm, Spectrum(smallest_eigenvalue, 2.0, True)) == expected


@pytest.mark.parametrize(
    ("input_spec", "layer", "expected_fractions"),
    [
        (TABULAR_INPUT, make_dense_spec(3), [1, 0, 1]),
        (IMAGE_INPUT, make_conv_spec(3), [1, 0, 1]),
        (TABULAR_INPUT, make_dense_spec(3, activation="tanh"), [1, 1, 0]),
    ],
)
def test_saturation_identifies_dead_relu_and_saturated_tanh_units(input_spec, layer, expected_fractions):
    net = build_network([layer], input_spec)
    state = net.state_dict()
    state["layers.0.bias"] = np.array([-9.0, 9.0, -1.0])
    state["layers.0.weight"] /= 99
    net.load_state_dict(state)
    saturations = measure_saturation(net, make_random_dataset(input_spec))
    assert [saturation.fractions.tolist() for saturation in saturations] == [expected_fractions]
