from pathlib import Path

import numpy as np
import pytest

from tests.commands import PENGUINS, run_cli, write_csv
from tests.networks import (
    BINARY_TARGETS,
    CLASS_TARGETS,
    TABULAR_INPUT,
    build_network,
    build_trainer,
    collect_history,
    make_random_dataset,
)


def apply_rosenblatt_rule(weights, inputs, labels, epochs):
    """Update the (units, inputs) `weights` in place, one example at a time.

    With one unit per class, a misclassified example is added to the weights of its true class, and subtracted from
    those of the highest-scoring wrong class.
    """
    for _ in range(epochs):
        for x, label in zip(inputs, labels, strict=True):
            scores = weights @ x
            if len(weights) == 1:
                sign = 2 * label - 1
                if sign * scores[0] <= 0:
                    weights += sign * x
            else:
                wrong_class = np.where(np.arange(len(scores)) == label, -np.inf, scores).argmax()
                if scores[wrong_class] >= scores[label]:
                    weights[label] += x
                    weights[wrong_class] -= x


@pytest.mark.parametrize("targets", [BINARY_TARGETS, CLASS_TARGETS])
def test_sgd_with_batch_size_one_matches_rosenblatt_rule(targets):
    net = build_network([], TABULAR_INPUT, targets, output="perceptron")
    net.set_parameter_vector(np.zeros_like(net.get_parameter_vector()))
    dataset = make_random_dataset(TABULAR_INPUT, targets)
    training = {"epochs": 3, "batch_size": 1, "sampling": "in_order"}
    collect_history(build_trainer(net, dataset, optimizer={"type": "sgd", "learning_rate": 1.0}, training=training))

    one_hot_columns = [
        dataset.category_codes[:, [index]] == np.arange(cardinality)
        for index, cardinality in enumerate(TABULAR_INPUT.cardinalities)
    ]
    inputs = np.hstack([dataset.numeric, *one_hot_columns, np.ones((len(dataset), 1))])
    expected = np.zeros((net.head.logit_count, inputs.shape[1]))
    apply_rosenblatt_rule(expected, inputs, dataset.targets[:, 0].astype(int), epochs=3)
    state = net.state_dict()
    np.testing.assert_allclose(np.column_stack([state["output.weight"], state["output.bias"]]), expected, atol=1e-12)


@pytest.mark.usefixtures("working_directory")
def test_perceptron_fits_linearly_separable_classes_and_predicts_no_probabilities():
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 300))
    has_margin = abs(x + 2 * y - 0.3) > 0.1
    sides = np.where(x + 2 * y > 0.3, "up", "down")
    write_csv("separable.csv", x=x[has_margin], y=y[has_margin], side=sides[has_margin])
    data_overrides = ["data.train=separable.csv", "data.target=side", "data.validation=0", "data.test=0"]
    fit_result = run_cli("fit", "p.yaml", *data_overrides, "model={output: perceptron}", "--json")
    expected = {"accuracy": 1, "loss": 0, "log_loss": None, "calibration_error": None}
    metrics = fit_result.parse_json()["train"]
    assert {name: metrics[name] for name in expected} == expected
    assert "warning" not in fit_result.err

    assert list(run_cli("predict", "p.yaml", "separable.csv").parse_csv()[0]) == ["prediction"]
    sampling_result = run_cli("predict", "p.yaml", "separable.csv", "--samples", 2)
    assert sampling_result.exit_code == 2
    assert "--samples 2: sampling requires probabilities" in sampling_result.err


@pytest.mark.usefixtures("working_directory")
def test_perceptron_monitors_accuracy_and_is_reproduced_by_resolved_config():
    metrics = run_cli("fit", "p.yaml", "model={output: perceptron}", "--json").parse_json()
    assert metrics["test"]["accuracy"] > 0.9
    assert "validation_accuracy" in Path("runs/p/config.yaml").read_text()
    assert run_cli("fit", "runs/p/config.yaml", "--out", "repeated", "--json").parse_json()["test"] == metrics["test"]
    assert run_cli("inspect", "repeated", PENGUINS).exit_code == 0
    assert run_cli("gradcheck", "runs/p/config.yaml").exit_code == 0


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(("key", "value"), [("ensemble", "2"), ("calibrate", "true")])
def test_perceptron_rejects_settings_that_require_probabilities(key, value):
    result = run_cli("fit", "p.yaml", "model.output=perceptron", f"model.{key}={value}")
    assert result.exit_code == 2
    assert f"model.{key}: `{key}` requires probabilities" in result.err
