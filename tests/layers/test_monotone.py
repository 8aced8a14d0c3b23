"""Monotone constraints on networks with random weights."""

from dataclasses import replace

import numpy as np
import pytest

from nntrain.inspection.gradient_check import check_gradients
from nntrain.network.gradients import InputGradients
from nntrain.network.loss import Loss
from nntrain.network.passes import Predictor
from tests import oracles
from tests.export.test_layers import assert_onnx_logits_match, compute_onnx_logits
from tests.networks import (
    ASINH_INPUT,
    BINARY_TARGETS,
    LABEL_TARGETS,
    LINEAR_PATH_LAYERS,
    MONOTONE_DIRECTIONS,
    NUMERIC_TARGETS,
    build_network,
    make_dense_spec,
    make_random_dataset,
    make_residual_spec,
)

TABLE_LAYERS = [{"type": "embedding", "bins": 7}, {"type": "scale"}, make_dense_spec(activation="swish", dropout=0.1)]
RESIDUAL_LAYERS = [make_residual_spec(make_dense_spec(batch_norm=True, activation="prelu"), make_dense_spec())]
CASES = {
    "linear model": ([], NUMERIC_TARGETS, {}),
    "one column": ([make_dense_spec()], NUMERIC_TARGETS, {"monotone": {"b": "decreasing"}}),
    "table": (TABLE_LAYERS, BINARY_TARGETS, {}),
    "residual": (RESIDUAL_LAYERS, LABEL_TARGETS, {}),
    "softmax": ([make_dense_spec(activation="tanh")], BINARY_TARGETS, {"output": "softmax"}),
    "heteroscedastic": ([make_dense_spec()], NUMERIC_TARGETS, {"output": {"components": 1}}),
    "constant logits": ([make_dense_spec()], NUMERIC_TARGETS, {"output": "student_t"}),
    "quantiles": ([make_dense_spec()], NUMERIC_TARGETS, {"output": "quantile"}),
    "linear path": (LINEAR_PATH_LAYERS, NUMERIC_TARGETS, {"linear_path": True}),
}
parametrize_cases = pytest.mark.parametrize("case", CASES)


def get_directions(case):
    return CASES[case][2].get("monotone", MONOTONE_DIRECTIONS)


def build_case(case, dtype=np.float64):
    layers, targets, model = CASES[case]
    return build_network(layers, ASINH_INPUT, targets, dtype, **model | {"monotone": get_directions(case)})


def make_grid(rng):
    """Return ascending float32 values up to the encoder's limit, with runs of adjacent floats."""
    values = np.concatenate([rng.normal(0, 2, 60), rng.uniform(-69, 69, 15), [-1.5, 0, 1.5]]).astype(np.float32)
    return np.unique((values.view(np.int32)[:, None] + np.arange(5, dtype=np.int32)).view(np.float32))


@parametrize_cases
def test_outputs_are_exactly_monotone_for_random_weights(case):
    rng = np.random.default_rng(0)
    net = build_case(case, np.float32)
    net.set_parameter_vector(rng.normal(0, 0.4, len(net.storage_indices)))
    grid = make_grid(rng)
    rows = np.repeat(np.arange(7), len(grid))
    base = make_random_dataset(ASINH_INPUT, dtype=np.float32)
    roles = net.head.get_monotone_logits()
    independent = np.setdiff1d(np.arange(net.head.logit_count), [*roles.increasing, *roles.free])
    for name, direction in get_directions(case).items():
        numeric = base.numeric[rows]
        numeric[:, ASINH_INPUT.number_indices[name]] = np.tile(grid if direction == "increasing" else -grid, 7)
        dataset = replace(
            base,
            numeric=numeric,
            category_codes=base.category_codes[rows],
            targets=None,
            row_indices=np.arange(len(rows)),
        )
        for logits in (Predictor(net)(dataset), compute_onnx_logits(net, dataset)):
            steps = np.diff(logits.reshape(7, len(grid), -1), axis=1)
            assert steps[:, :, roles.increasing].min() >= 0
            assert steps[:, :, roles.increasing].max() > 0
            assert not steps[:, :, independent].any()


def test_single_row_is_rounded_as_in_a_batch():
    predictor = Predictor(build_case("table", np.float32))
    dataset = make_random_dataset(ASINH_INPUT, dtype=np.float32)
    single_rows = [predictor(dataset.take(np.array([row]))) for row in range(len(dataset))]
    np.testing.assert_array_equal(np.concatenate(single_rows), predictor(dataset))


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("constant logits", "linear path")])
def test_logits_match_oracle(case):
    net = build_case(case)
    dataset = make_random_dataset(ASINH_INPUT)
    signs = {
        ASINH_INPUT.number_indices[name]: 1 if direction == "increasing" else -1
        for name, direction in get_directions(case).items()
    }
    x = oracles.compute_network_inputs(dataset, ASINH_INPUT)
    expected = oracles.compute_monotone_logits(
        CASES[case][0], net.state_dict(), x, signs, net.head.get_monotone_logits()
    )
    np.testing.assert_allclose(Predictor(net)(dataset), expected, atol=1e-11)


@parametrize_cases
def test_gradients_match_finite_differences(case):
    net = build_case(case)
    checks = check_gradients(net, make_random_dataset(ASINH_INPUT, net.targets), Loss())
    assert max(check.error for check in checks) < 1e-6, checks


@pytest.mark.parametrize("case", ["linear model", "heteroscedastic", "linear path"])
def test_input_gradients_match_finite_differences(case):
    net = build_case(case)
    dataset = make_random_dataset(ASINH_INPUT)
    rng = np.random.default_rng(1)
    step = 1e-7 * rng.normal(size=dataset.numeric.shape)
    d_logits = rng.normal(size=(len(dataset), net.head.logit_count))
    after, before = (Predictor(net)(replace(dataset, numeric=dataset.numeric + sign * step)) for sign in (1, -1))
    gradients = InputGradients(net, [])(dataset, d_logits)
    np.testing.assert_allclose((gradients * step).sum(1), ((after - before) * d_logits).sum(1) / 2, atol=1e-12)


@parametrize_cases
def test_onnx_logits_match_engine_logits(case):
    assert_onnx_logits_match(build_case(case))
