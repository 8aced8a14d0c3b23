"""Translates each layer and activation to ONNX operators, in inference mode and with the batch on axis 0."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nntrain.export import monotone
from nntrain.export.graph import Graph, Value, concatenate_values
from nntrain.export.target_encoding import build_target_encoding
from nntrain.layers import feature_tap
from nntrain.layers.activations import Activation
from nntrain.layers.adjusted_logits import AdjustedLogits
from nntrain.layers.backbone import FeatureScaler, Trunk
from nntrain.layers.base import Layer, Sequential
from nntrain.layers.batch_norm import EPSILON, BatchNorm
from nntrain.layers.column_dropout import ColumnDropout
from nntrain.layers.columns import Columns
from nntrain.layers.convolution import Convolution
from nntrain.layers.dense import Dense
from nntrain.layers.dropout import Dropout
from nntrain.layers.embeddings import CategoryEmbedding, NumericEmbedding
from nntrain.layers.feature_tap import FeatureTap
from nntrain.layers.linear_path import LinearPath
from nntrain.layers.monotone import Monotone
from nntrain.layers.monotone_basis import InputMask, Ramps, SignedSelection, Sinh
from nntrain.layers.parameters import Parameter
from nntrain.layers.pooling import Pool
from nntrain.layers.residual import Residual
from nntrain.layers.ridge import ASINH_SCALE
from nntrain.layers.scale import Scale
from nntrain.layers.squeeze_excitation import SqueezeExcitation
from nntrain.layers.target_encoding import TargetEncoding
from nntrain.layers.upsample import Upsample
from nntrain.network.network import Network

type ParameterConstants = dict[Parameter | Layer, Value]
"""The value of each parameter, and the additional inputs or outputs of a layer: the table columns of `Columns`, the
category codes of `TargetEncoding`, and the features of a `FeatureTap`."""


class EncodedInputs(NamedTuple):
    numeric: Value | None  # (N, features) or (N, channels, height, width)
    category_codes: Sequence[Value] = ()  # (N, 1) int64 for each categorical column; -1 for an unseen category
    image: Value | None = None  # (N, channels, height, width), if the other fields are the table columns beside it
    log_exposures: Value | None = None  # (N, 1)


def add_parameter_constants(graph: Graph, network: Network) -> ParameterConstants:
    """Add each parameter and running statistic of `network` to `graph` as a constant."""
    return {
        network.named_parameters[name]: graph.add_constant(array, network.dtype)
        for name, array in network.state_dict().items()
        if name in network.named_parameters
    }


def translate_network(network: Network, inputs: EncodedInputs, constants: ParameterConstants) -> Value:
    """Add the forward pass of `network` to the graph of `inputs`, and return the logits.

    Each categorical column is looked up in its embedding table if it has one, and is otherwise one-hot encoded.
    """
    features = [inputs.numeric] if inputs.numeric else []
    for column, codes in enumerate(inputs.category_codes):
        if table := network.embedding_tables.get(column):
            vectors = constants[table].apply_operator("Gather", codes.reshape_rows(), axis=1)
            features.append(vectors.apply_operator("Transpose").masked_fill(codes.apply_predicate("Less", 0), 0))
        else:
            one_hot = codes.apply_predicate("Equal", np.arange(network.category_widths[column]))
            features.append(one_hot.cast(network.dtype))
    columns = concatenate_values(features)
    column_inputs = {layer: columns for layer in network.body.children if layer.reads_columns}
    if inputs.category_codes:
        column_inputs |= dict.fromkeys(network.buffered_layers, concatenate_values(inputs.category_codes))
    logits = translate_layer(network.trunk, inputs.image or columns, constants | column_inputs)
    if not isinstance(network.body, AdjustedLogits):
        return logits
    units = np.arange(network.head.logit_count)
    if inputs.log_exposures:
        logits += inputs.log_exposures.cast(network.dtype) * np.isin(units, network.body.exposure_logits)
    is_constant = logits.graph.add_constant(np.isin(units, network.body.constant_logits), bool)
    return logits.masked_fill(is_constant, constants[network.body.bias])


def translate_layer(layer: Layer, inputs: Value, constants: ParameterConstants) -> Value:
    """Add the forward pass of `layer` to the graph of `inputs`, and return its output."""
    return LAYER_TRANSLATORS[type(layer)](layer, inputs, constants)


def _translate_sequential(layer: Sequential, inputs: Value, constants: ParameterConstants) -> Value:
    for child in layer.children:
        inputs = translate_layer(child, inputs, constants)
    return inputs


def _translate_linear_path(layer: LinearPath, inputs: Value, constants: ParameterConstants) -> Value:
    """Expand the inputs in float64, in which the difference of exponentials is precise near 0."""
    is_outlier = inputs.apply_operator("Abs").apply_predicate("Greater", layer.limits)
    growth = (inputs.masked_fill(is_outlier, 0).cast(np.float64) / ASINH_SCALE).apply_operator("Exp")
    expanded = ((growth - growth.apply_operator("Reciprocal")) * (ASINH_SCALE / 2)).cast(inputs.dtype)
    line = expanded.apply_operator("Gemm", constants[layer.weight], constants[layer.bias], transB=1)
    return line + _translate_sequential(layer, inputs, constants) * constants[layer.residual_std]


def _translate_monotone(layer: Monotone, inputs: Value, constants: ParameterConstants) -> Value:
    return monotone.build_logits(layer, inputs, partial(translate_layer, constants=constants))


def _translate_dense(layer: Dense, inputs: Value, constants: ParameterConstants) -> Value:
    weight_and_bias = [constants[parameter] for parameter in layer.parameters]
    return inputs.apply_operator("Flatten").apply_operator("Gemm", *weight_and_bias, transB=1)


def _translate_convolution(layer: Convolution, inputs: Value, constants: ParameterConstants) -> Value:
    """Convolve in float32, because runtimes implement neither convolution nor pooling in float64."""
    window = layer.window
    images = inputs.cast(np.float32)
    pads = list(window.paddings)
    if min(pads) < 0:  # negative padding crops, which Pad supports and Conv does not
        images = images.apply_with_indices("Pad", [0, 0, *window.padding_before, 0, 0, *window.padding_after])
        pads = [0, 0, 0, 0]
    weight_and_bias = [constants[parameter].cast(np.float32) for parameter in layer.parameters]
    outputs = images.apply_operator("Conv", *weight_and_bias, strides=window.stride, pads=pads, group=layer.group_count)
    return outputs.cast(inputs.dtype)


def _translate_pool(layer: Pool, inputs: Value, constants: ParameterConstants) -> Value:
    window = layer.window
    operator = "MaxPool" if layer.is_max else "AveragePool"
    options: dict[str, Any] = {} if layer.is_max else {"count_include_pad": 1}
    pooled = inputs.cast(np.float32).apply_operator(
        operator, kernel_shape=window.size, strides=window.stride, pads=window.paddings, **options
    )
    return pooled.cast(inputs.dtype).reshape_rows(*layer.shape)


def _translate_batch_norm(layer: BatchNorm, inputs: Value, constants: ParameterConstants) -> Value:
    scale, shift, mean, variance = (_broadcast_channels(constants[parameter], layer) for parameter in layer.parameters)
    return (inputs - mean) * (scale / (variance + EPSILON).apply_operator("Sqrt")) + shift


def _translate_activation(layer: Activation, inputs: Value, constants: ParameterConstants) -> Value:
    alpha = _broadcast_channels(constants[layer.parameters[0]], layer) if layer.parameters else layer.coefficient
    return ACTIVATION_TRANSLATORS[layer.kind](inputs, alpha)


def _translate_dropout(layer: Dropout, inputs: Value, constants: ParameterConstants) -> Value:
    return inputs


def _translate_residual(layer: Residual, inputs: Value, constants: ParameterConstants) -> Value:
    shortcut = translate_layer(layer.shortcut, inputs, constants) if layer.shortcut else inputs
    return translate_layer(layer.branch, inputs, constants) + shortcut


def _translate_squeeze_excitation(layer: SqueezeExcitation, inputs: Value, constants: ParameterConstants) -> Value:
    return inputs * translate_layer(layer.excitation, inputs, constants).reshape_rows(layer.shape[0], 1, 1)


def _translate_columns(layer: Columns, inputs: Value, constants: ParameterConstants) -> Value:
    columns = translate_layer(layer.branch, constants[layer], constants) if layer.branch else constants[layer]
    return concatenate_values([inputs.reshape_rows(layer.image_feature_count), columns])


def _translate_trunk(layer: Trunk, inputs: Value, constants: ParameterConstants) -> Value:
    last_features = _translate_sequential(layer, inputs, constants)
    return concatenate_values([*(constants.pop(tap) for tap in layer.taps), last_features])


def _translate_feature_tap(layer: FeatureTap, inputs: Value, constants: ParameterConstants) -> Value:
    mean_squares = (inputs * inputs).apply_operator("ReduceMean", axes=[2, 3], keepdims=0)
    constants[layer] = (mean_squares + feature_tap.EPSILON).apply_operator("Sqrt")
    return inputs


def _translate_upsample(layer: Upsample, inputs: Value, constants: ParameterConstants) -> Value:
    vertical = inputs.graph.add_constant(layer.vertical, inputs.dtype)
    return vertical.apply_operator("MatMul", inputs.apply_operator("MatMul", layer.horizontal.T))


def _translate_scale(layer: Scale, inputs: Value, constants: ParameterConstants) -> Value:
    return inputs * _broadcast_channels(constants[layer.factor], layer)


def _translate_category_embedding(layer: CategoryEmbedding, inputs: Value, constants: ParameterConstants) -> Value:
    return inputs  # `translate_network` has looked up the vectors


def _translate_numeric_embedding(layer: NumericEmbedding, inputs: Value, constants: ParameterConstants) -> Value:
    """Embed all features with one batched MatMul: (features, N, bins) encodings by (features, bins, units) weights."""
    knots = np.asarray(constants[layer.knots].array)
    centers = np.asarray(constants[layer.center].array)
    lower_edges = knots[:, None, :-1]
    upper_edges = knots[:, None, 1:]
    inverse_widths = 1 / np.where(upper_edges > lower_edges, upper_edges - lower_edges, np.inf)
    features = inputs.slice_columns(0, layer.numeric_count).apply_operator("Transpose").unsqueeze(2)
    clipped = features.apply_operator("Max", lower_edges).apply_operator("Min", upper_edges)
    encodings = (clipped - np.clip(centers[:, None, None], lower_edges, upper_edges)) * inverse_widths
    weight = constants[layer.weight].reshape_rows(layer.units, layer.bins).apply_operator("Transpose", perm=[0, 2, 1])
    embeddings = encodings.apply_operator("MatMul", weight).apply_operator("Transpose", perm=[1, 0, 2])
    return concatenate_values([inputs, embeddings.reshape_rows(layer.numeric_count * layer.units)])


def _translate_target_encoding(layer: TargetEncoding, inputs: Value, constants: ParameterConstants) -> Value:
    return concatenate_values([inputs, build_target_encoding(layer, inputs, constants.get(layer))])


def _broadcast_channels(vector: Value, layer: Layer) -> Value:
    """Reshape the (channels,) `vector` to (channels, 1, 1) if the output of `layer` is an image."""
    return vector.reshape_rows(1, 1) if len(layer.shape) == 3 else vector


def _build_leaky_relu(x: Value, alpha: Value | float) -> Value:
    return x.masked_fill(x.apply_predicate("LessOrEqual", 0), x * alpha)


def _build_elu(x: Value, alpha: Value | float) -> Value:
    return x.masked_fill(x.apply_predicate("LessOrEqual", 0), (x.apply_operator("Exp") - 1) * alpha)


LAYER_TRANSLATORS: dict[type[Layer], Callable[[Any, Value, ParameterConstants], Value]] = {
    Sequential: _translate_sequential,
    LinearPath: _translate_linear_path,
    Monotone: _translate_monotone,
    InputMask: monotone.translate_input_mask,
    SignedSelection: monotone.translate_selection,
    Sinh: monotone.translate_sinh,
    Ramps: monotone.translate_ramps,
    Dense: _translate_dense,
    Convolution: _translate_convolution,
    Pool: _translate_pool,
    BatchNorm: _translate_batch_norm,
    Activation: _translate_activation,
    Dropout: _translate_dropout,
    ColumnDropout: _translate_dropout,
    TargetEncoding: _translate_target_encoding,
    Residual: _translate_residual,
    SqueezeExcitation: _translate_squeeze_excitation,
    Trunk: _translate_trunk,
    FeatureTap: _translate_feature_tap,
    FeatureScaler: _translate_batch_norm,
    Upsample: _translate_upsample,
    Scale: _translate_scale,
    Columns: _translate_columns,
    CategoryEmbedding: _translate_category_embedding,
    NumericEmbedding: _translate_numeric_embedding,
}

# Few runtimes implement the LeakyRelu, PRelu and Elu operators in float64, so these are built from Where.
ACTIVATION_TRANSLATORS: dict[str, Callable[[Value, Value | float], Value]] = {
    "sigmoid": lambda x, alpha: x.apply_operator("Sigmoid"),
    "tanh": lambda x, alpha: x.apply_operator("Tanh"),
    "relu": lambda x, alpha: x.apply_operator("Relu"),
    "leaky_relu": _build_leaky_relu,
    "prelu": _build_leaky_relu,
    "elu": _build_elu,
    "swish": lambda x, alpha: x * x.apply_operator("Sigmoid"),
}
