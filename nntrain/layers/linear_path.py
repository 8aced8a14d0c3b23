"""A linear model in parallel with a network, so that the network learns only what a line cannot."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, InputSpec, sample_dataset, select_target_rows
from nntrain.engine.language import Scalars, Vectors, exp, expm1, where
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.engine.ops.matmul import record_matmul
from nntrain.layers.base import Backward, Layer, Sequential, get_sample_size
from nntrain.layers.embeddings import find_embedding_tables, get_category_widths
from nntrain.layers.parameters import Parameter, make_constant_initializer
from nntrain.layers.ridge import ASINH_SCALE, fit_line, select_one_hot_columns
from nntrain.layers.scale import scale_rows
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.heads.targets import Targets

MIN_RESIDUAL_STD = 1e-3  # a smaller factor on the gradients would bring them near Adam's epsilon


def expand_inputs(inputs: Vectors, limits: Scalars, expanded: Vectors) -> None:
    """Compute expanded = a sinh(inputs / a) with a = ASINH_SCALE, or 0 where |inputs[i]| > limits[i]."""
    for i in range(len(inputs)):
        for n in range(inputs.shape[1]):
            x = inputs[i, n]
            growth = expm1(abs(x) * (1 / ASINH_SCALE))
            magnitude = where(abs(x) > limits[i], 0, (growth + growth / (growth + 1)) * (ASINH_SCALE / 2))
            expanded[i, n] = where(x < 0, -magnitude, magnitude)


def backpropagate_expansion(inputs: Vectors, limits: Scalars, d_expanded: Vectors, d_inputs: Vectors) -> None:
    """Add cosh(inputs / ASINH_SCALE) * d_expanded to `d_inputs`, except where |inputs[i]| > limits[i]."""
    for i in range(len(inputs)):
        for n in range(inputs.shape[1]):
            magnitude = abs(inputs[i, n])
            growth = exp(magnitude * (1 / ASINH_SCALE))
            d_inputs[i, n] += where(magnitude > limits[i], 0, (growth + 1 / growth) * 0.5 * d_expanded[i, n])


class LinearPath(Sequential):
    """outputs = weight @ expand(inputs) + bias + residual_std * layers(inputs), for inputs with asinh scaling.

    The three parameters come from a ridge regression and are not trained: one step of gradient descent would move the
    prediction for a large input too far. The regression omits rows whose target exceeds `max_target` in magnitude.
    `target_units` maps the index of each target that has a line to its output unit. By default all targets have one.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        input_spec: InputSpec,
        max_target: float,
        target_units: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(layers)
        assert input_spec.outlier_limits is not None
        self.input_spec = input_spec
        tables = find_embedding_tables(self.iter_layers())
        *offsets, input_count = accumulate(get_category_widths(input_spec, tables), initial=input_spec.shape[0])
        self.one_hot_offsets = {column: offset for column, offset in enumerate(offsets) if column not in tables}
        self.max_target = max_target
        self.target_units = target_units
        self.limits = np.full(input_count, -1.0)  # a negative limit excludes the inputs of an embedded column
        self.limits[: input_spec.shape[0]] = input_spec.outlier_limits
        for column, offset in self.one_hot_offsets.items():
            self.limits[offset : offset + input_spec.cardinalities[column]] = 1
        zeros = make_constant_initializer(0)
        self.weight = Parameter("output.linear_path_weight", (*self.shape, input_count), "statistic", zeros)
        self.bias = Parameter("output.linear_path_bias", self.shape, "statistic", zeros)
        self.residual_std = Parameter("output.residual_std", self.shape, "statistic", make_constant_initializer(1))
        self.parameters = [self.weight, self.bias, self.residual_std]

    @property
    def mac_count(self) -> int:
        return self.weight.size

    def initialize_from_data(self, storage: Array, dataset: Dataset, targets: Targets) -> None:
        rows = sample_dataset(dataset, get_sample_size(len(self.limits)))
        assert rows.targets is not None
        if self.target_units is None and not np.isnan(rows.targets).any():
            self._fit_units(storage, rows, slice(None))
            return
        for target, unit in (self.target_units or dict(enumerate(range(self.shape[0])))).items():
            if observed_rows := select_target_rows(rows, target):
                self._fit_units(storage, observed_rows, slice(unit, unit + 1))

    def _fit_units(self, storage: Array, rows: ArrayDataset, units: slice) -> None:
        """Fit the line of the output `units` to `rows`, which have one target for each."""
        spec = self.input_spec
        assert rows.targets is not None
        rows = rows.take(np.flatnonzero((np.abs(rows.targets[rows.row_indices]) <= self.max_target).all(1))) or rows
        columns = [column for column in select_one_hot_columns(spec, len(rows)) if column in self.one_hot_offsets]
        line = fit_line(rows, spec, columns)
        one_hot_indices = [self.one_hot_offsets[column] + np.arange(spec.cardinalities[column]) for column in columns]
        self.weight.view(storage)[units, np.concatenate([np.arange(spec.shape[0]), *one_hot_indices])] = line.weight
        self.bias.view(storage)[units] = line.bias
        self.residual_std.view(storage)[units] = np.maximum(line.residuals.std(0), MIN_RESIDUAL_STD)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        limits = self.limits.astype(tile.dtype)
        weight = tile.get_value(self.weight)
        residual_std = tile.get_value(self.residual_std)
        residuals, residual_backward = super().forward(tile, inputs)
        expanded = tile.allocate_buffer(len(inputs))
        line = tile.allocate_buffer(*self.shape)
        outputs = tile.allocate_buffer(*self.shape)
        tile.record(expand_inputs, inputs, limits, expanded)
        record_matmul(tile.tape, weight, expanded, line, tile.get_value(self.bias))
        tile.record(scale_rows, residuals, residual_std, outputs)
        tile.record(add_scaled, outputs.ravel(), line.ravel(), 1.0, outputs.ravel())

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            """Backpropagate residual_std * d_outputs through the layers, and weight^T @ d_outputs through the line."""
            d_residuals = tile.allocate_buffer(*self.shape)
            tile.record(scale_rows, d_outputs, residual_std, d_residuals)
            residual_backward(d_residuals, d_inputs)
            if d_inputs is not None:
                d_expanded = tile.allocate_buffer(len(inputs))
                record_matmul(tile.tape, weight.T, d_outputs, d_expanded)
                tile.record(backpropagate_expansion, inputs, limits, d_expanded, d_inputs)

        return outputs, backward
