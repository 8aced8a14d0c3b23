"""Embeddings for tabular data: piecewise-linear functions of numeric features, and vectors for categories.

A dense layer is slow to learn a function that changes sharply with one feature, which a decision tree fits with one
split. A piecewise-linear embedding with knots at the feature's quantiles has the same resolution.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.dataset import Array, Dataset, InputSpec, find_unique, sample_dataset
from nntrain.engine.ops.elementwise import copy_array
from nntrain.engine.ops.lookup import accumulate_table_gradient, add_table_rows, clear_touched_rows
from nntrain.engine.ops.piecewise_linear import PiecewiseLinearOp
from nntrain.layers.base import Backward, Layer, Shape, get_sample_size
from nntrain.layers.parameters import EmbeddingTable, Parameter, make_constant_initializer, make_normal_initializer
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.heads.targets import Targets

MIN_BIN_WIDTH = 1e-6  # as a fraction of the feature's range; a narrower bin would only resolve rounding errors
DEFAULT_KNOT_LIMIT = 3  # without training data, knots are evenly spaced over this many standard deviations
SOLE_INPUT_STD = 0.01  # of the initial category embeddings, if the network has no other inputs


def compute_knots(values: Array, bin_count: int) -> Array:
    """Return `bin_count` + 1 knots at quantiles of the distinct `values`, so a frequent value takes only one knot.

    If there are too few distinct values, the last knot is repeated.
    """
    distinct = find_unique(values).astype(float)
    knots = distinct[np.linspace(0, len(distinct) - 1, bin_count + 1).round().astype(int)]
    knots = knots[np.diff(knots, prepend=-np.inf) > MIN_BIN_WIDTH * (knots[-1] - knots[0])]
    return np.concatenate([knots, np.full(bin_count + 1 - len(knots), knots[-1])])


class NumericEmbedding(Layer):
    """Appends `unit_count` piecewise-linear functions of each of the first `numeric_count` inputs to the inputs.

    The functions are initialized to 0 and constrained to be 0 at the median. Rows at the median, which are the
    majority in a sparse column, therefore add no noise to the gradients of the bins of rare values.
    """

    def __init__(self, name: str, input_shape: Shape, numeric_count: int, bin_count: int, unit_count: int) -> None:
        self.numeric_count = numeric_count
        self.bins = bin_count
        self.units = unit_count
        self.shape = (input_shape[0] + numeric_count * unit_count,)
        zeros = make_constant_initializer(0)
        uniform_knots = make_constant_initializer(np.linspace(-DEFAULT_KNOT_LIMIT, DEFAULT_KNOT_LIMIT, bin_count + 1))
        self.weight = Parameter(f"{name}.numbers.weight", (numeric_count * unit_count, bin_count), "weight", zeros)
        self.knots = Parameter(f"{name}.numbers.knots", (numeric_count, bin_count + 1), "statistic", uniform_knots)
        self.center = Parameter(f"{name}.numbers.centre", (numeric_count,), "statistic", zeros)
        self.parameters = [self.weight, self.knots, self.center]

    @property
    def mac_count(self) -> int:
        return self.weight.size

    def initialize_from_data(self, storage: Array, dataset: Dataset, targets: Targets) -> None:
        """Set the knots to quantiles, and the center to the median, of each feature in `dataset`."""
        features = sample_dataset(dataset, get_sample_size(self.numeric_count)).numeric
        sorted_columns = np.sort(features.T)
        self.knots.view(storage)[:] = [compute_knots(column, self.bins) for column in sorted_columns]
        self.center.view(storage)[:] = sorted_columns[:, len(features) // 2]

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record embedding[i] = W[i] @ ramps(inputs[i]) for each feature i, where W[i] is (units, bins).

        Ramp k rises by 1 between knots k and k + 1, is constant elsewhere, and is 0 at the center.
        """
        input_count = len(inputs)
        weight = tile.get_value(self.weight, padded=True)
        functions = PiecewiseLinearOp(inputs[: self.numeric_count], tile.get_value(self.knots), weight)
        outputs = tile.allocate_buffer(*self.shape)
        _record_copy(tile, inputs, outputs[:input_count])
        functions.record_forward(tile.tape, tile.get_value(self.center), outputs[input_count:])

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            d_embeddings = d_outputs[input_count:]
            d_weight = tile.get_gradient(self.weight, padded=True)
            functions.record_weight_gradient(tile.tape, d_embeddings, d_weight, tile.accumulate)
            if d_inputs is not None:
                _record_copy(tile, d_outputs[:input_count], d_inputs)
                functions.record_feature_gradient(tile.tape, d_embeddings, d_inputs[: self.numeric_count])

        return outputs, backward


class Lookup(NamedTuple):
    """The embedding `table` of one `column` of `Tile.category_codes`, and the features that its vectors occupy."""

    column: int
    table: EmbeddingTable
    features: slice


class CategoryEmbedding(Layer):
    """Looks up a vector of `unit_count` values for each of the categorical `columns`.

    Those columns are never one-hot encoded. The inputs have `unit_count` zeros in place of each, to which the layer
    adds the vector, so the gradient of those inputs is the gradient of the vector. An unseen category adds nothing.

    The vectors are initialized to 0, unless they are the only inputs: a ReLU layer has no gradient if all are 0.
    """

    def __init__(
        self, name: str, input_spec: InputSpec, columns: Sequence[int], unit_count: int, is_lazy: bool
    ) -> None:
        has_other_inputs = input_spec.shape[0] > 0 or len(columns) < len(input_spec.cardinalities)
        initializer = make_constant_initializer(0) if has_other_inputs else make_normal_initializer(SOLE_INPUT_STD)
        self.lookups: list[Lookup] = []
        feature_count = input_spec.shape[0]
        for column, cardinality in enumerate(input_spec.cardinalities):
            if column in columns:
                table_name = f"{name}.categories.{len(self.lookups)}.weight"
                table = EmbeddingTable(table_name, (unit_count, cardinality), "weight", initializer, is_lazy=is_lazy)
                self.lookups.append(Lookup(column, table, slice(feature_count, feature_count + unit_count)))
                feature_count += unit_count
            else:
                feature_count += cardinality
        self.parameters = [lookup.table for lookup in self.lookups]
        self.reads_category_codes = bool(self.lookups)
        self.shape = (feature_count,)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        outputs = tile.allocate_buffer(*self.shape)
        _record_copy(tile, inputs, outputs)
        for column, table, features in self.lookups:
            tile.record(add_table_rows, tile.get_value(table).T, tile.category_codes[column], outputs[features])

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            for column, table, features in self.lookups:
                if table.trainable:
                    d_table = tile.get_gradient(table).T
                    touched = (tile.thread, *tile.touched_rows[table])
                    codes = tile.category_codes[column]
                    tile.record(clear_touched_rows, d_table, tile.accumulate, *touched)
                    tile.record(
                        accumulate_table_gradient, d_outputs[features], codes, tile.valid_mask, d_table, *touched
                    )
            if d_inputs is not None:
                _record_copy(tile, d_outputs, d_inputs)

        return outputs, backward


def find_embedding_tables(layers: Iterable[Layer]) -> dict[int, EmbeddingTable]:
    """Map each categorical column that one of `layers` embeds to its table."""
    lookups = (lookup for layer in layers if isinstance(layer, CategoryEmbedding) for lookup in layer.lookups)
    return {lookup.column: lookup.table for lookup in lookups}


def get_category_widths(input_spec: InputSpec, tables: Mapping[int, EmbeddingTable]) -> tuple[int, ...]:
    """Return the input count of each categorical column: the dimension of its entry in `tables`, or its cardinality."""
    return tuple(
        tables[column].shape[0] if column in tables else cardinality
        for column, cardinality in enumerate(input_spec.cardinalities)
    )


def _record_copy(tile: Tile, source: Array, out: Array) -> None:
    tile.record(copy_array, source.reshape(1, 1, -1), out.reshape(1, 1, -1))
