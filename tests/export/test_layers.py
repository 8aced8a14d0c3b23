import numpy as np
import pytest

from nntrain.dataset import InputSpec
from nntrain.export.graph import Graph, collect_dependencies
from nntrain.export.layers import (
    ACTIVATION_TRANSLATORS,
    LAYER_TRANSLATORS,
    EncodedInputs,
    add_parameter_constants,
    translate_network,
)
from nntrain.layers.activations import ACTIVATIONS
from nntrain.network.passes import Predictor
from tests.export.runtime import run_onnx_model
from tests.networks import (
    LAYER_CASES,
    MONOTONE_DIRECTIONS,
    build_linear_path_network,
    build_network,
    make_random_dataset,
)
from tests.tiny_backbones import build_backbone_network


def build_onnx_inputs(input_spec, dataset):
    """Return the channels-first images or numeric features, and then the codes of each categorical column."""
    numeric = dataset.numeric.reshape(-1, *input_spec.shape)
    arrays = {"numeric": numeric.transpose(0, 3, 1, 2) if numeric.ndim == 4 else numeric}
    return arrays | {f"codes{i}": codes[:, None].astype(np.int64) for i, codes in enumerate(dataset.category_codes.T)}


def test_every_layer_type_and_activation_has_translator(tmp_path):
    networks = [build_network(layer_specs, input_spec) for input_spec, layer_specs in LAYER_CASES.values()]
    networks.append(build_linear_path_network(monotone=MONOTONE_DIRECTIONS))
    networks.append(build_backbone_network(tmp_path, "resnet18", upsample=2)[0])
    assert {type(layer) for net in networks for layer in net.body.iter_layers()} == LAYER_TRANSLATORS.keys()
    assert ACTIVATIONS.keys() == ACTIVATION_TRANSLATORS.keys()


@pytest.mark.parametrize("case", LAYER_CASES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_onnx_logits_match_engine_logits(case, dtype):
    input_spec, layer_specs = LAYER_CASES[case]
    assert_onnx_logits_match(build_network(layer_specs, input_spec, dtype=dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_onnx_linear_path_matches_engine(dtype):
    assert_onnx_logits_match(build_linear_path_network(dtype))


def compute_onnx_logits(net, dataset):
    graph = Graph()
    input_spec = net.input_spec
    arrays = build_onnx_inputs(input_spec, dataset)
    if input_spec.columns:
        arrays = build_onnx_inputs(input_spec.columns, dataset.drop_image()) | {"image": arrays["numeric"]}
    numeric, *codes = (graph.add_input(name, array.dtype, array.shape[1:]) for name, array in arrays.items())
    image = codes.pop() if input_spec.columns else None
    logits = translate_network(net, EncodedInputs(numeric, codes, image=image), add_parameter_constants(graph, net))
    proto = graph.to_proto({"logits": (logits, net.body.shape)}, {})
    return run_onnx_model(proto, arrays)["logits"]


def assert_onnx_logits_match(net):
    dataset = make_random_dataset(net.input_spec, dtype=net.dtype)
    actual = compute_onnx_logits(net, dataset)
    tolerance = 1e-12 if net.dtype == np.float64 and not net.is_spatial else 3e-5
    np.testing.assert_allclose(actual, Predictor(net)(dataset), rtol=tolerance, atol=tolerance)


def test_embedded_category_is_gathered_without_a_one_hot_encoding():
    net = build_network([{"type": "embedding"}], InputSpec((0,), cardinalities=(1000,)))
    graph = Graph()
    inputs = EncodedInputs(None, [graph.add_input("codes", np.int64, [1])])
    logits = translate_network(net, inputs, add_parameter_constants(graph, net))
    operators = {value.operator for value in collect_dependencies([logits])}
    assert "Gather" in operators
    assert "Equal" not in operators
