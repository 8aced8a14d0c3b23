"""Remaps the input weights of a tabular model to different input columns, matching features by name."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from nntrain.errors import ConfigError
from nntrain.layers.category_gates import CategoryGates
from nntrain.layers.dense import Dense
from nntrain.layers.embeddings import CategoryEmbedding, NumericEmbedding
from nntrain.layers.linear_path import LinearPath
from nntrain.layers.target_encoding import TargetEncoding
from nntrain.network.network import Network
from nntrain.preprocessing.encoder import Encoder
from nntrain.stored_format import Weights


class InputAxis(NamedTuple):
    """The parameter `name` has a slice along `axis` for each of `features`. Parameters of one `group` share slices."""

    name: str
    group: str
    axis: int
    features: list[Hashable]


def remap_input_weights(
    sources: Sequence[Network], source_encoder: Encoder, network: Network, encoder: Encoder
) -> list[Weights]:
    """Return the weights of each of `sources`, reordered for `network`, whose inputs come from `encoder`."""
    has_same_ngrams = _list_ngrams(encoder) == _list_ngrams(source_encoder)
    if encoder.feature_names == source_encoder.feature_names and has_same_ngrams:
        return [source.state_dict() for source in sources]
    new_axes = list(_iter_input_axes(network, encoder))
    initial_weights = network.state_dict()
    return [_remap_weights(source, source_encoder, new_axes, initial_weights) for source in sources]


def _remap_weights(source: Network, encoder: Encoder, new_axes: list[InputAxis], initial_weights: Weights) -> Weights:
    """Return the weights of `source`, remapped to `new_axes`. A feature missing from `encoder` gets zero weights."""
    weights = source.state_dict()
    slices = {
        (axis.group, feature): values
        for axis in _iter_input_axes(source, encoder)
        if axis.name in weights
        for feature, values in zip(axis.features, weights.pop(axis.name).swapaxes(0, axis.axis), strict=True)
    }
    for axis in new_axes:
        initial = initial_weights[axis.name]
        remapped = np.zeros_like(initial) if axis.name.endswith("weight") else initial.copy()
        by_feature = remapped.swapaxes(0, axis.axis)
        for index, feature in enumerate(axis.features):
            values = slices.get((axis.group, feature))
            if values is not None and values.shape == by_feature.shape[1:]:
                by_feature[index] = values
                weights[axis.name] = remapped
    return weights


def _list_ngrams(encoder: Encoder) -> list[Hashable]:
    """Return the (column name, hash) pair of each n-gram of the text columns of `encoder`."""
    columns = encoder.schema.text_columns
    return [(column.name, ngram) for column in columns for ngram in column.vocabulary.hashes.tolist()]


def _iter_input_axes(network: Network, encoder: Encoder) -> Iterator[InputAxis]:
    """Yield an `InputAxis` for each parameter of `network` up to and including the first `Dense` weight.

    Features are (column name, feature name) pairs from `encoder`.
    """
    column_names = [encoder.columns[index].name for index in encoder.feature_column_indices]
    features: list[Any] = list(zip(column_names, encoder.feature_names, strict=True))
    numeric_names = {index: name for name, index in network.input_spec.number_indices.items()}
    category_names = list(network.input_spec.category_indices)
    for gates in (layer for layer in network.body.iter_layers() if isinstance(layer, CategoryGates)):
        bounds = pairwise(accumulate(network.input_spec.cardinalities, initial=network.input_spec.shape[0]))
        for table, (start, stop) in zip(gates.tables, bounds, strict=True):
            yield InputAxis(table.name, "text gates", 1, features[start:stop])
    for column, table in network.embedding_tables.items():
        start = network.input_spec.shape[0] + sum(network.category_widths[:column])
        one_hot = slice(start, start + table.entry_count)
        yield InputAxis(table.name, "categories", 1, features[one_hot])
        column_name, _ = features[start]
        features[one_hot] = [(column_name, unit) for unit in range(table.shape[0])]
    if network.text_table:
        yield InputAxis(network.text_table.name, network.text_table.name, 1, _list_ngrams(encoder))
    if isinstance(path := network.trunk, LinearPath):
        yield InputAxis(path.weight.name, path.weight.name, 1, features)
    for layer in (layer for block in network.blocks for layer in block.children):
        if isinstance(layer, Dense):
            yield InputAxis(layer.weight.name, layer.weight.name, 1, features)
            return
        if isinstance(layer, CategoryEmbedding):
            continue
        if isinstance(layer, NumericEmbedding):
            numeric_features = features[: layer.numeric_count]
            embedded_features: list[Any] = [
                (feature, unit) for feature in numeric_features for unit in range(layer.units)
            ]
            yield InputAxis(layer.weight.name, layer.weight.name, 0, embedded_features)
            for parameter in (layer.knots, layer.center):
                yield InputAxis(parameter.name, parameter.name, 0, numeric_features)
            features = features + embedded_features
        elif isinstance(layer, TargetEncoding):
            names = [
                numeric_names[index] if is_numeric else category_names[index] for index, is_numeric in layer.columns
            ]
            features = features + [(names[a], names[b], unit) for a, b in layer.pairs for unit in range(layer.width)]
        elif layer.children:
            raise ConfigError(
                "--init-from: a residual first layer in model.layers requires the same inputs as the source model",
                hint="set data.inputs to the input columns of the source model",
            )
        else:
            for parameter in layer.parameters:
                yield InputAxis(parameter.name, parameter.name, 0, features)
