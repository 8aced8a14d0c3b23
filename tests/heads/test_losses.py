import numpy as np
import pytest

from nntrain.errors import ConfigError
from nntrain.inspection.gradient_check import check_gradients
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective, Predictor
from tests import oracles
from tests.networks import (
    BINARY_TARGETS,
    CLASS_TARGETS,
    LABEL_TARGETS,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_network,
    make_dense_spec,
    make_random_dataset,
)

parametrize_heads = pytest.mark.parametrize(
    ("output", "targets"),
    [
        ({"type": "linear"}, NUMERIC_TARGETS),
        ({"type": "linear", "activation": "relu"}, NUMERIC_TARGETS),
        ({"type": "sigmoid"}, BINARY_TARGETS),
        ({"type": "sigmoid"}, LABEL_TARGETS),
        ({"type": "softmax"}, BINARY_TARGETS),
        ({"type": "softmax"}, CLASS_TARGETS),
        ({"type": "perceptron"}, BINARY_TARGETS),
        ({"type": "perceptron"}, CLASS_TARGETS),
    ],
)


@parametrize_heads
@pytest.mark.parametrize("weight_scale", [1, 300])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_loss_matches_oracle_for_small_and_large_logits(output, targets, weight_scale, dtype, tolerance, threads):
    net = build_network([], TABULAR_INPUT, targets, dtype, output=output)
    dataset = make_random_dataset(TABULAR_INPUT, targets, 83, weighted=True)
    loss, gradient = Objective(net, dataset, threads=threads)(weight_scale * net.get_parameter_vector())
    expected_losses = oracles.compute_losses(output, Predictor(net)(dataset).astype(float), dataset.targets)
    assert loss == pytest.approx(np.mean(dataset.weights * expected_losses), rel=tolerance)
    assert np.isfinite(gradient).all()


@parametrize_heads
def test_gradients_match_finite_differences(output, targets):
    net = build_network([make_dense_spec(activation="tanh")], TABULAR_INPUT, targets, output=output)
    checks = check_gradients(net, make_random_dataset(TABULAR_INPUT, targets, weighted=True), Loss())
    assert {check.passed for check in checks} == {True}


@pytest.mark.parametrize(
    ("output", "targets", "message"),
    [
        ("linear", CLASS_TARGETS, "requires numeric targets, but 'y' has 5 classes; set it to 'softmax'"),
        ("sigmoid", CLASS_TARGETS, "requires targets with 2 classes, but 'y' has 5 classes; set it to 'softmax'"),
    ],
)
def test_head_rejects_incompatible_targets(output, targets, message):
    with pytest.raises(ConfigError, match=f"model.output: '{output}' {message}"):
        build_network([], TABULAR_INPUT, targets, output=output)
