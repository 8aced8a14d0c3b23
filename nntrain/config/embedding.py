"""The spec of the embedding layer of a table."""

from typing import Literal

import numpy as np
from pydantic import Field

from nntrain.config.base import Spec
from nntrain.config.layer_base import HiddenSpec, Probability
from nntrain.dataset import Array, InputSpec
from nntrain.errors import ConfigError
from nntrain.io.table import format_names
from nntrain.layers.base import Layer, Shape
from nntrain.layers.column_dropout import ColumnDropout
from nntrain.layers.embeddings import CategoryEmbedding, NumericEmbedding, find_embedding_tables, get_category_widths
from nntrain.layers.target_encoding import EncodedColumn, TargetEncoding

MAX_TARGET_ENCODED_COLUMNS = 32


class TargetEncodingSpec(Spec):
    """The mean target and the frequency of a row's category, from the other training rows."""

    columns: list[str] = Field(min_length=1, max_length=MAX_TARGET_ENCODED_COLUMNS)
    """The encoded columns. Each distinct value of a number column, such as an integer code, is a category."""
    pairs: bool = True
    """Whether each pair of `columns` is encoded too."""
    units: int = Field(1, ge=1, le=64)
    """The number of means for each column or pair: those of the first targets, or of the most frequent classes."""

    def build(self, name: str, input_shape: Shape, input_spec: InputSpec) -> Layer:
        available = {column: EncodedColumn(index, True) for column, index in input_spec.number_indices.items()}
        available |= {column: EncodedColumn(index, False) for column, index in input_spec.category_indices.items()}
        for column in self.columns:
            if column not in available:
                raise ConfigError(
                    f"{column!r} is not a categorical or number input",
                    ("target_encoding", "columns"),
                    hint=f"choose from {format_names(list(available))}",
                )
        return TargetEncoding(name, input_shape, [available[column] for column in self.columns], self.pairs, self.units)


class EmbeddingSpec(HiddenSpec):
    """Piecewise linear embeddings of a table's numeric features, and embedding vectors for its high-cardinality
    categorical features. It must be the first layer."""

    type: Literal["embedding"]
    bins: int = Field(32, ge=0, le=1024)
    """The number of quantile bins in the piecewise linear embedding of a numeric feature. 0 disables numeric
    embeddings."""
    units: int = Field(4, ge=1, le=1024)
    """The embedding dimension of each numeric feature. The embeddings are concatenated with the inputs."""
    most_one_hot: int = Field(50, ge=0)
    """The maximum cardinality for one-hot encoding. A categorical feature with more categories is embedded instead."""
    category_units: int = Field(8, ge=1, le=1024)
    """The embedding dimension of each embedded categorical feature."""
    lazy_update: bool = False
    """Update only the vectors of the categories in each batch, so that the cost of a step does not depend on the
    cardinality. The other vectors get no momentum and no weight decay in that step. Full-batch optimizers ignore it."""
    target_encoding: TargetEncodingSpec | None = None
    """Cross-fitted target and frequency encoding of some columns, which is appended to the inputs."""
    column_dropout: Probability = 0.0
    """The probability with which each column of a row is dropped during training, together with its embedding."""
    frozen: bool = False
    """Exclude this layer's parameters from training."""

    def build_sublayers(self, name: str, input_shape: Shape) -> list[Layer]:
        raise ConfigError("an embedding must be the first layer in model.layers", hint="move it to index 0")

    def build_input_sublayers(self, name: str, input_shape: Shape, input_spec: InputSpec) -> list[Layer]:
        if len(input_spec.shape) != 1:
            raise ConfigError(
                f"an embedding requires tabular data, not images or signals of shape {input_spec.shape}",
                hint="remove this layer",
            )
        numeric_count = input_spec.shape[0]
        columns = [column for column, count in enumerate(input_spec.cardinalities) if count > self.most_one_hot]
        categorical = CategoryEmbedding(name, input_spec, columns, self.category_units, self.lazy_update)
        layers: list[Layer] = [categorical]
        if self.bins and numeric_count:
            numeric = NumericEmbedding(name, categorical.shape, numeric_count, self.bins, self.units)
            layers = [categorical, numeric] if columns else [numeric]
        if self.target_encoding:
            layers.append(self.target_encoding.build(f"{name}.target_encoding", layers[-1].shape, input_spec))
        if self.column_dropout:
            layers.append(ColumnDropout(name, _group_units_by_column(layers, input_spec), self.column_dropout))
        return layers

    def format_title(self) -> str:
        labels: list[str] = [self.type]
        if self.target_encoding:
            labels.append("target encoding")
        if self.column_dropout:
            labels.append(f"column dropout {self.column_dropout}")
        return ", ".join(labels)


def _group_units_by_column(layers: list[Layer], input_spec: InputSpec) -> Array:
    """Return the index of the column from which each output unit of `layers` is computed.

    Each numeric feature counts as a column, and so does each key of a target encoding.
    """
    widths = [1] * input_spec.shape[0] + list(get_category_widths(input_spec, find_embedding_tables(layers)))
    columns = np.arange(len(widths)).repeat(widths)
    for layer in layers:
        if isinstance(layer, NumericEmbedding):
            columns = np.append(columns, np.arange(layer.numeric_count).repeat(layer.units))
        elif isinstance(layer, TargetEncoding):
            columns = np.append(columns, len(widths) + np.arange(len(layer.pairs)).repeat(layer.width))
    return columns
