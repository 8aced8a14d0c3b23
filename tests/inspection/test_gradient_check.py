from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nntrain.config.regularizer import RegularizerSpec
from nntrain.dataset import InputSpec
from nntrain.engine.language import inline
from nntrain.inspection.gradient_check import check_gradients
from nntrain.layers.activations import ACTIVATIONS
from nntrain.network.loss import Loss
from nntrain.training.weight_decay import add_l2_penalty, expand_per_weight
from tests.networks import CLASS_TARGETS, build_network, initialize_network, make_dense_spec, make_random_dataset


@inline
def compute_incorrect_tanh_derivative(x, y, is_gated, coefficient):
    return 1 - 0.9999 * y * y


def get_failed_names(checks):
    assert checks
    return [check.name for check in checks if not check.passed]


@pytest.mark.parametrize("settings", [{}, {"dropout": 0.3}, {"init": "zeros"}])
def test_incorrect_derivative_fails_only_in_affected_layer(monkeypatch, settings):
    monkeypatch.setitem(ACTIVATIONS, "tanh", ACTIVATIONS["tanh"]._replace(derivative=compute_incorrect_tanh_derivative))
    net = build_network([make_dense_spec(activation="tanh", **settings), make_dense_spec()])
    failed_names = get_failed_names(check_gradients(net, make_random_dataset(), Loss()))
    assert failed_names[:1] == ["layers.0.weight"]
    assert not any(name.startswith(("layers.1", "output")) for name in failed_names)


def test_check_passes_at_non_differentiable_point_of_relu_and_restores_weights():
    input_spec = InputSpec((4,))
    net = initialize_network([make_dense_spec(), make_dense_spec(dropout=0.3)], input_spec, CLASS_TARGETS, "float64", 0)
    dataset = replace(make_random_dataset(input_spec), numeric=np.zeros((37, 4)))
    initial_weights = net.get_parameter_vector()
    assert get_failed_names(check_gradients(net, dataset, Loss())) == []
    np.testing.assert_array_equal(net.get_parameter_vector(), initial_weights)


def test_check_with_class_weights_passes_only_if_penalty_gradient_is_included():
    net = build_network([make_dense_spec(activation="prelu"), make_dense_spec(batch_norm=True)])
    loss = Loss(class_weights=np.arange(1.0, 6))
    groups = {"slopes_and_scales": {"arrays": ["*.slope", "*.scale"], "weight_decay": 0.4}}
    spec = RegularizerSpec.model_validate(
        {"weight_decay": 0.1, "bias_decay": 0.2, "layers": {"1": 0.3}, "groups": groups}
    )
    add_penalty = partial(add_l2_penalty, decays=expand_per_weight(net, spec.build(net)))

    def add_penalty_without_gradient(objective):
        def evaluate_objective(weights):
            penalized_loss, _ = add_penalty(objective)(weights)
            _, unpenalized_gradient = objective(weights)
            return penalized_loss, unpenalized_gradient

        return evaluate_objective

    assert get_failed_names(check_gradients(net, make_random_dataset(), loss, add_penalty)) == []
    assert get_failed_names(check_gradients(net, make_random_dataset(), loss, add_penalty_without_gradient)) != []
