from copy import replace

import numpy as np
import pytest
from pydantic import TypeAdapter

from nntrain.config.layer_base import ActivationName
from nntrain.config.layers import LayerSpec
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.inspection.gradient_check import check_gradients
from nntrain.layers import activations
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective, Predictor
from tests import oracles
from tests.networks import (
    CLASS_TARGETS,
    IMAGE_INPUT,
    LAYER_CASES,
    TABULAR_INPUT,
    build_network,
    initialize_network,
    make_conv_spec,
    make_dense_spec,
    make_random_dataset,
)

parametrize_layer_cases = pytest.mark.parametrize(("input_spec", "layers"), LAYER_CASES.values(), ids=LAYER_CASES)


def disable_dropout(layer):
    """Return a copy of the config `layer` with every dropout probability set to 0, including in nested layers."""
    layer = layer | {key: 0.0 for key in ("dropout", "rate", "column_dropout") if key in layer}
    if "layers" in layer:
        layer["layers"] = [disable_dropout(child) for child in layer["layers"]]
    return layer


def build_initial_weights(layers):
    return initialize_network(layers, IMAGE_INPUT, CLASS_TARGETS, "float32", 1).state_dict()


def test_layer_cases_cover_every_layer_type():
    layer_types = TypeAdapter(LayerSpec).json_schema()["discriminator"]["mapping"]
    assert {layer["type"] for _, layers in LAYER_CASES.values() for layer in layers} == set(layer_types)


def test_every_activation_name_has_a_kernel_and_an_oracle():
    names = set(ActivationName.__args__)
    assert names == {"identity", *activations.ACTIVATIONS}
    assert names == set(oracles.ACTIVATIONS)


@parametrize_layer_cases
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_logits_match_oracle(input_spec, layers, dtype, tolerance, threads):
    net = build_network(layers, input_spec, dtype=dtype)
    dataset = make_random_dataset(input_spec, row_count=171, dtype=dtype).take(np.arange(3, 170))
    expected = oracles.compute_logits(layers, net.state_dict(), oracles.compute_network_inputs(dataset, input_spec))
    actual = Predictor(net, threads)(dataset)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


@parametrize_layer_cases
def test_gradients_match_finite_differences(input_spec, layers):
    checks = check_gradients(build_network(layers, input_spec), make_random_dataset(input_spec), Loss())
    assert max(check.error for check in checks) < 1e-6, checks


@parametrize_layer_cases
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-7)])
def test_gradients_match_oracle_over_many_tiles(input_spec, layers, dtype, tolerance, threads):
    """Compare directional derivatives with sample weights. The oracle cannot reproduce dropout masks."""
    layers = [disable_dropout(layer) for layer in layers]
    float64_net = build_network(layers, input_spec)
    dataset = make_random_dataset(input_spec, row_count=139, weighted=True)
    weights = float64_net.get_parameter_vector()
    x = oracles.compute_network_inputs(dataset, input_spec)
    loss, gradient = Objective(build_network(layers, input_spec, dtype=dtype), dataset, threads=threads)(weights)

    def compute_oracle_loss(vector):
        float64_net.set_parameter_vector(vector)
        logits = oracles.compute_logits(layers, float64_net.state_dict(), x, training=True)
        return np.mean(dataset.weights * oracles.compute_losses({"type": "softmax"}, logits, dataset.targets))

    assert loss == pytest.approx(compute_oracle_loss(weights), rel=tolerance)
    step_size = 1e-8
    for direction in np.random.default_rng(0).standard_normal((2, len(weights))):
        step = step_size * direction
        expected = (compute_oracle_loss(weights + step) - compute_oracle_loss(weights - step)) / (2 * step_size)
        assert gradient @ direction == pytest.approx(expected, abs=10 * tolerance * np.linalg.norm(gradient))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_pixels_are_scaled_per_channel(dtype):
    input_spec = replace(IMAGE_INPUT, shift=np.array([10.0, 100, 200]), scale=np.array([30.0, 60, 90]))
    dataset = make_random_dataset(input_spec)
    dataset = replace(dataset, numeric=np.random.default_rng(0).integers(0, 256, dataset.numeric.shape).astype(dtype))
    net = build_network([make_conv_spec()], input_spec)
    expected = oracles.compute_logits(
        [make_conv_spec()], net.state_dict(), oracles.compute_network_inputs(dataset, input_spec)
    )
    np.testing.assert_allclose(Predictor(net)(dataset), expected, atol=1e-11)


def test_max_pool_routes_gradient_to_one_element_on_ties():
    """On a constant image all elements of a window tie. A bias shifts them all, so its gradient must count once."""
    dataset = make_random_dataset(IMAGE_INPUT)
    dataset = replace(dataset, numeric=np.ones_like(dataset.numeric))
    net = build_network([make_conv_spec(activation="tanh"), {"type": "max_pool", "size": 3, "stride": 2}], IMAGE_INPUT)
    objective = Objective(net, dataset)
    weights = net.get_parameter_vector()
    step = np.zeros_like(weights)
    step[net.get_parameter_slices()["layers.0.bias"]] = 1e-6
    upper_loss, _ = objective(weights + step)
    lower_loss, _ = objective(weights - step)
    _, gradient = objective(weights)
    assert gradient @ step == pytest.approx((upper_loss - lower_loss) / 2, rel=1e-6)
    assert all(check.passed for check in check_gradients(net, dataset, Loss()))


def test_relu_propagates_nan():
    net = build_network([make_dense_spec()])
    weights = net.get_parameter_vector()
    weights[0] = np.nan
    net.set_parameter_vector(weights)
    assert np.isnan(Predictor(net)(make_random_dataset())).all()


@pytest.mark.parametrize(
    ("init", "expected_variance"),
    [
        ("lecun", 1 / 27),
        ("he", 2 / 27),
        ("glorot", 2 / (27 + 3600)),
        ("normal", 1),
        ({"type": "normal", "std": 0.2}, 0.04),
    ],
)
def test_initializer_gives_expected_weight_variance_and_zero_bias(init, expected_variance):
    state = build_initial_weights([make_conv_spec(400, init=init)])
    assert state["layers.0.weight"].var() == pytest.approx(expected_variance, rel=0.05)
    assert not state["layers.0.bias"].any()


def test_explicit_filter_and_constant_initializer_set_exact_weights():
    edge_filter = [[1, 0, -1], [2, 0, -2]]
    layers = [
        make_conv_spec(1, [2, 3], weights=[edge_filter]),
        make_dense_spec(init={"type": "constant", "value": 0.5}),
    ]
    state = build_initial_weights(layers)
    assert state["layers.0.weight"].tolist() == [[edge_filter] * 3]
    assert (state["layers.1.weight"] == 0.5).all()


def test_lenet_parameter_count_matches_published_value():
    pool = {"type": "max_pool"}
    layers = [
        make_conv_spec(6, 5, padding="same"),
        pool,
        make_conv_spec(16, 5),
        pool,
        make_dense_spec(120),
        make_dense_spec(84),
    ]
    digit_targets = replace(CLASS_TARGETS, classes=(tuple("0123456789"),))
    assert build_network(layers, InputSpec((28, 28, 1)), digit_targets).parameter_count == 61_706


@pytest.mark.parametrize(
    ("input_spec", "layers", "message"),
    [
        (
            IMAGE_INPUT,
            [make_conv_spec(size=6), make_conv_spec(size=5)],
            "model.layers.1: a 5x5 kernel does not fit a 4x6 input; add padding",
        ),
        (
            IMAGE_INPUT,
            [{"type": "residual", "layers": [{"type": "max_pool", "size": 10}]}],
            "layers.0.layers.0: a 10x10",
        ),
        (TABULAR_INPUT, [make_conv_spec()], "model.layers.0: this layer requires an image"),
        (
            IMAGE_INPUT,
            [make_conv_spec(weights=[[[1.0]]])],
            r"model.layers.0.weights: .* shape \(1, 1, 1\); .* \(5, 3, 3\)",
        ),
        (TABULAR_INPUT, [make_dense_spec(10**6), make_dense_spec(10**6)], "model.layers: training 1,000,.* GB"),
    ],
)
def test_invalid_layer_shape_or_size_raises_config_error(input_spec, layers, message):
    with pytest.raises(ConfigError, match=message):
        build_network(layers, input_spec)


def test_gradients_of_wide_3x3_convolutions_match_finite_differences():
    """The 3x3 layers are large enough for Winograd's algorithm, and the pooling discards a row of the last one."""
    input_spec = InputSpec((13, 12, 1))
    layers = [make_conv_spec(64, 1), make_conv_spec(65, padding=1), make_conv_spec(33), {"type": "max_pool"}]
    net = build_network(layers, input_spec)
    dataset = make_random_dataset(input_spec, row_count=3)
    expected = oracles.compute_logits(layers, net.state_dict(), oracles.compute_network_inputs(dataset, input_spec))
    np.testing.assert_allclose(Predictor(net)(dataset), expected, atol=1e-12)
    assert max(check.error for check in check_gradients(net, dataset, Loss())) < 1e-6
