from dataclasses import replace

import numpy as np
import pytest

from nntrain.config.regularizer import RegularizerSpec
from nntrain.dataset import InputSpec
from nntrain.network.passes import Predictor
from nntrain.training.weight_decay import add_l2_penalty, expand_per_weight
from tests.networks import NUMERIC_TARGETS, build_network, make_dense_spec, make_random_dataset


def test_penalty_is_invariant_to_data_scaling_only_with_per_layer_weight_decay():
    """After inputs and targets are rescaled, the equivalent network needs each layer's lambda rescaled separately."""
    input_scale = 3.0
    target_scale = 5.0
    input_spec = InputSpec((4,))
    net = build_network([make_dense_spec(activation="tanh")], input_spec, NUMERIC_TARGETS)
    dataset = make_random_dataset(input_spec, NUMERIC_TARGETS)

    def compute_penalty(hidden_decay, output_decay):
        decays = RegularizerSpec(layers={"0": hidden_decay, "output": output_decay}).build(net)
        objective = add_l2_penalty(lambda weights: (0.0, np.zeros_like(weights)), expand_per_weight(net, decays))
        penalty, _ = objective(net.get_parameter_vector())
        return penalty

    original_outputs = Predictor(net)(dataset).copy()
    per_layer_penalty = compute_penalty(0.2, 0.7)
    uniform_penalty = compute_penalty(0.2, 0.2)
    parameter_scales = {
        "layers.0.weight": 1 / input_scale,
        "layers.0.bias": 1,
        "output.weight": target_scale,
        "output.bias": target_scale,
    }
    net.set_parameter_vector(net.get_parameter_vector() * expand_per_weight(net, parameter_scales))
    scaled_dataset = replace(dataset, numeric=input_scale * dataset.numeric)
    np.testing.assert_allclose(Predictor(net)(scaled_dataset), target_scale * original_outputs)
    assert compute_penalty(input_scale**2 * 0.2, 0.7 / target_scale**2) == pytest.approx(per_layer_penalty)
    assert compute_penalty(0.2, 0.2) != pytest.approx(uniform_penalty, rel=0.1)
