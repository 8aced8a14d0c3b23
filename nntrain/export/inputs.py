"""The encoder as an ONNX subgraph, from raw columns or pixels to scaled features and category codes."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from nntrain.export.graph import Graph, Value, concatenate_values
from nntrain.export.layers import EncodedInputs
from nntrain.io.cells import MISSING_MARKERS
from nntrain.io.table import quote_text
from nntrain.layers.ridge import ASINH_SCALE
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.number import build_onnx_missing_mask
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.parser import parse_numeric_markers
from nntrain.preprocessing.scaler import MAX_SCALED_VALUE, SMOOTH_CLIP, Scaler
from nntrain.preprocessing.schema import Schema
from nntrain.preprocessing.spellings import build_spelling_codes

logger = logging.getLogger("nntrain")


def get_input_names(schema: Schema, output_names: Collection[str]) -> list[str]:
    """Return the names of the ONNX graph inputs for `schema`.

    ONNX inputs and outputs share one namespace, so a column whose name is in `output_names` has the suffix "_input".
    """
    if schema.has_mixed_inputs:
        return ["pixels", *get_input_names(schema.drop_image(), [*output_names, "pixels"])]
    if schema.shape:
        return ["pixels"]
    if _has_array_input(schema):
        return ["inputs"]
    reserved_names = {*schema.input_names, *output_names}
    return [choose_input_name(name, reserved_names) if name in output_names else name for name in schema.input_names]


def choose_input_name(column_name: str, reserved_names: Collection[str]) -> str:
    """Return `column_name`, with as many suffixes "_input" as make it differ from `reserved_names`."""
    name = column_name
    while name in reserved_names:
        name += "_input"
    if name != column_name:
        message = "column %s has the name of an ONNX output, so its input is named %s"
        logger.warning(message, quote_text(column_name), quote_text(name))
    return name


def build_encoder_graph(graph: Graph, encoder: Encoder, names: list[str]) -> EncodedInputs:
    """Declare the inputs `names` in `graph`, and encode them."""
    schema = encoder.schema
    if schema.has_mixed_inputs:
        image = _encode_pixels(graph, encoder, names[0])
        return build_encoder_graph(graph, encoder.table_encoder, names[1:])._replace(image=image)
    if schema.shape:
        return EncodedInputs(_encode_pixels(graph, encoder, names[0]))
    if _has_array_input(schema):
        array = graph.add_input(names[0], np.float64, [len(schema.columns)])
        for sentinel, column_mask in schema.sentinel_masks.items():
            array = build_onnx_missing_mask(array, [sentinel], column_mask)
        scaled = _scale_features(build_onnx_missing_mask(array, schema.missing), encoder.scaler)
        return EncodedInputs(scaled.cast(encoder.dtype))
    numeric_features = []
    category_codes = []
    for name, column in zip(names, schema.columns, strict=True):
        features = column.build_onnx_features(graph, name, schema.missing)
        if column.is_categorical:
            category_codes += features
        else:
            numeric_features += features
    if not numeric_features:
        return EncodedInputs(None, category_codes)
    scaled = _scale_features(concatenate_values(numeric_features), encoder.scaler)
    return EncodedInputs(scaled.cast(encoder.dtype), category_codes)


def build_input_metadata(schema: Schema, names: list[str]) -> dict[str, Any]:
    """Return the accepted spellings of each category of the inputs `names`, and the missing-value markers."""
    spellings: dict[str, dict[str, list[str]]] = {}
    column_names = names[1:] if schema.has_mixed_inputs else names
    for name, column in zip(column_names, schema.columns, strict=False):  # an array has one name, and no categories
        if isinstance(column, CategoryColumn):
            spellings[name] = {category: [] for category in column.categories}
            for spelling, code in build_spelling_codes(column.vocabulary, schema.missing).items():
                spellings[name][column.categories[code]].append(spelling)
    missing = {
        "numbers": list(dict.fromkeys(map(repr, [np.nan, *parse_numeric_markers(schema.missing)]))),
        "strings": sorted(MISSING_MARKERS.union(schema.missing)),
    }
    return {"categories": spellings, "missing": missing}


def _has_array_input(schema: Schema) -> bool:
    """Return whether `schema` describes array data. Unlike in a table, its targets are not in `file_columns`."""
    return schema.target_names[0] not in schema.file_columns


def _encode_pixels(graph: Graph, encoder: Encoder, name: str) -> Value:
    schema = encoder.schema
    scaler = encoder.scaler
    assert schema.shape
    if schema.bit_depth:
        pixels = graph.add_input(name, f"uint{schema.bit_depth}", schema.shape)
    else:
        pixels = build_onnx_missing_mask(graph.add_input(name, np.float64, schema.shape), schema.missing)
        pixels = pixels.masked_fill(pixels.apply_predicate("IsNaN"), scaler.fill_value)
    return ((pixels.cast(encoder.dtype) - scaler.shift) / scaler.scale).apply_operator("Transpose", perm=[0, 3, 1, 2])


def _scale_features(features: Value, scaler: Scaler) -> Value:
    """Return the scaled `features` followed by the missing-value indicators: `Scaler.transform` in ONNX."""
    is_missing = features.apply_predicate("IsNaN")
    scaled = (features.masked_fill(is_missing, scaler.fill_value) - scaler.shift) / scaler.scale
    scaled = scaled.apply_operator("Clip", -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
    if scaler.clip:
        scaled /= (1 + scaled * scaled / SMOOTH_CLIP**2).apply_operator("Sqrt")
    if scaler.outlier_limit is not None:  # few runtimes implement Asinh in float64
        magnitudes = scaled.apply_operator("Abs") / ASINH_SCALE
        logarithms = (magnitudes + (magnitudes * magnitudes + 1).apply_operator("Sqrt")).apply_operator("Log")
        scaled = scaled.apply_operator("Sign") * logarithms * ASINH_SCALE
    if not len(scaler.indicator_indices):
        return scaled
    return concatenate_values([scaled, is_missing.cast(np.float64).gather(scaler.indicator_indices)])
