"""Muon, against a reference that applies the Newton-Schulz polynomial to the singular values."""

import numpy as np
import pytest

from nntrain.network.passes import Objective
from tests.networks import (
    IMAGE_INPUT,
    TABULAR_INPUT,
    build_network,
    build_trainer,
    collect_history,
    make_conv_spec,
    make_dense_spec,
    make_random_dataset,
)

LEARNING_RATE = 0.05
WEIGHT_DECAY = 0.1
STEP_COUNT = 3


def compute_muon_direction(momentum, iterations):
    matrix = momentum.reshape(len(momentum), -1)
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    direction = (left * values @ right).reshape(momentum.shape)
    return 0.2 * direction / np.sqrt(np.mean(direction**2))


@pytest.mark.parametrize(
    ("inputs", "layers", "iterations"),
    [
        (TABULAR_INPUT, [make_dense_spec(37, activation="tanh"), make_dense_spec(21, activation="tanh")], 3),
        (IMAGE_INPUT, [make_conv_spec(activation="tanh"), make_dense_spec(activation="tanh")], 2),
    ],
)
def test_updates_match_numpy_reference(inputs, layers, iterations, threads):
    dataset = make_random_dataset(inputs, row_count=91)
    net = build_network(layers, inputs)
    optimizer = {"type": "muon", "learning_rate": LEARNING_RATE, "iterations": iterations}
    config = {
        "optimizer": optimizer | {"rate_factors": {"layers.1.*": 0.5}},
        "training": {"batch_size": "full", "epochs": STEP_COUNT},
        "regularizer": {"weight_decay": WEIGHT_DECAY},
    }
    collect_history(build_trainer(net, dataset, None, threads, **config))

    reference = build_network(layers, inputs)
    boundaries = np.cumsum([parameter.size for parameter in reference.parameters])[:-1]
    weights = reference.get_parameter_vector()
    mean = mean_square = 0
    for step in range(1, STEP_COUNT + 1):
        _, gradient = Objective(reference, dataset)(weights)
        mean = 0.9 * mean + 0.1 * gradient
        mean_square = 0.999 * mean_square + 0.001 * gradient**2
        adam_direction = mean / (1 - 0.9**step) / (np.sqrt(mean_square / (1 - 0.999**step)) + 1e-8)
        parts = (np.split(vector, boundaries) for vector in (weights, mean, adam_direction))
        for parameter, values, momentum, direction in zip(reference.parameters, *parts, strict=True):
            if parameter.name.startswith("layers") and parameter.role == "weight":
                direction = compute_muon_direction(momentum.reshape(parameter.shape), iterations).ravel()
            rate = LEARNING_RATE * (0.5 if parameter.name.startswith("layers.1") else 1)
            values -= rate * (direction + WEIGHT_DECAY * (parameter.role == "weight") * values)
    np.testing.assert_allclose(net.get_parameter_vector(), weights, atol=1e-10)


def test_matrix_without_gradient_is_unchanged():
    net = build_network([make_dense_spec(activation="relu")])
    net.named_parameters["layers.0.bias"].view(net.storage)[:] = -1e3
    before = net.named_parameters["layers.0.weight"].view(net.storage).copy()
    collect_history(build_trainer(net, make_random_dataset(), optimizer={"type": "muon"}, training={"epochs": 2}))
    np.testing.assert_array_equal(net.named_parameters["layers.0.weight"].view(net.storage), before)
