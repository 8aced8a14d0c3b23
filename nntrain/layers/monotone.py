"""Monotone constraints: a varying-coefficient model whose coefficients are never negative.

Let x be the constrained inputs, negated if decreasing, and z all other inputs. The hidden layers read only z, so they
may be of any type. With R(x) a basis of non-decreasing ramps, and a, b and c affine in the last hidden layer:

    index = softplus(a(z)) . R(x)
    logit = output(z) + softplus(b(z)) . R(x) + softplus(c(z)) . R(index)

The indices let several constrained inputs interact. Between x and the logit there are only clips, sums in a fixed
order, and products with non-negative factors that are independent of x. Rounding preserves the order in all of them.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.dataset import Array, Dataset, InputSpec, sample_dataset
from nntrain.engine.language import Vectors, sigmoid, softplus
from nntrain.engine.ops.elementwise import add_scaled, fill_zeros
from nntrain.layers.base import Backward, Layer, Sequential, Shape, get_sample_size
from nntrain.layers.dense import Dense
from nntrain.layers.embeddings import find_embedding_tables, get_category_widths
from nntrain.layers.linear_path import LinearPath
from nntrain.layers.monotone_basis import RAMP_HEIGHT, InputMask, Ramps, SignedSelection, Sinh, choose_knots
from nntrain.layers.parameters import make_constant_initializer, make_normal_initializer
from nntrain.layers.ridge import expand_features
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.heads.targets import Targets

TOTAL_BINS = 128  # for all constrained inputs
MIN_BINS = 8  # for each constrained input, including its two tails
MAX_BINS = 32
TAIL_WIDTHS = 10  # a tail extends this many widths of the training range
INDEX_COUNT = 2
INDEX_BINS = 12
INITIAL_INDEX_RISE = 4  # over the range of the inputs, so that the indices cover most of their bins
INITIAL_LOGIT_RISE = 0.5
INITIAL_BIAS_STD = 0.3  # breaks the symmetry between the indices

type SumBackward = Callable[[Array, Array, Array], None]
"""backward(d_outputs, d_hidden, d_basis) records the parameter gradients, and adds to `d_hidden` and `d_basis`."""


class Constraints(NamedTuple):
    """The logits `increasing_logits` are non-decreasing in each of `signs` * inputs[`indices`].

    The `free_logits` depend on those inputs without a constraint, and all other logits are independent of them.
    """

    indices: Array
    signs: Array
    increasing_logits: Sequence[int]
    free_logits: Sequence[int]


def add_terms(coefficients: Vectors, is_rectified: int, basis: Vectors, output: Vectors) -> None:
    """Compute output += sum_k coefficients[k] * basis[k], with the softplus of each coefficient if `is_rectified`."""
    for k in range(len(basis)):
        for n in range(len(output)):
            factor = softplus(coefficients[k, n]) if is_rectified else coefficients[k, n]
            output[n] += factor * basis[k, n]


def backpropagate_terms(
    coefficients: Vectors,
    is_rectified: int,
    basis: Vectors,
    d_output: Vectors,
    d_coefficients: Vectors,
    d_basis: Vectors,
) -> None:
    """Compute the `d_coefficients` of `add_terms`, and add to `d_basis`."""
    for k in range(len(basis)):
        for n in range(len(d_output)):
            factor = coefficients[k, n]
            d_coefficient = basis[k, n] * d_output[n]
            if is_rectified:
                d_coefficient *= sigmoid(factor)
                factor = softplus(factor)
            d_coefficients[k, n] = d_coefficient
            d_basis[k, n] += factor * d_output[n]


def invert_softplus(values: Array | float) -> Array:
    return values + np.log(-np.expm1(-values))


class BasisSum:
    """Adds a combination of `basis_count` functions to each of `rows`, with coefficients from the layer `dense`.

    The first `rectified_count` rows have non-negative coefficients.
    """

    def __init__(
        self, name: str, hidden_shape: Shape, basis_count: int, rectified_rows: Sequence[int], free_rows: Sequence[int]
    ) -> None:
        self.rows = [*rectified_rows, *free_rows]
        self.rectified_count = len(rectified_rows)
        self.basis_count = basis_count
        self.dense = Dense(name, hidden_shape, len(self.rows) * basis_count, make_constant_initializer(0))
        assert self.dense.bias
        self.dense.bias.initializer = make_normal_initializer(INITIAL_BIAS_STD)

    def initialize_coefficients(self, storage: Array, coefficients: Array | float) -> None:
        """Shift the random biases in `storage`, so that the rectified coefficients are near `coefficients`."""
        assert self.dense.bias
        biases = self.dense.bias.view(storage).reshape(len(self.rows), -1)
        biases[: self.rectified_count] += invert_softplus(coefficients)
        biases[self.rectified_count :] = 0

    def record_sum(self, tile: Tile, hidden: Array, basis: Array, outputs: Array) -> SumBackward:
        """Record the addition of the combinations of `basis` to `outputs`."""
        flat_coefficients, dense_backward = self.dense.forward(tile, hidden)
        coefficients = flat_coefficients.reshape(len(self.rows), self.basis_count, -1)
        for index, row in enumerate(self.rows):
            tile.record(add_terms, coefficients[index], index < self.rectified_count, basis, outputs[row])

        def backward(d_outputs: Array, d_hidden: Array, d_basis: Array) -> None:
            d_coefficients = tile.allocate_buffer(len(self.rows), self.basis_count)
            for index, row in enumerate(self.rows):
                arguments = (coefficients[index], index < self.rectified_count, basis)
                tile.record(backpropagate_terms, *arguments, d_outputs[row], d_coefficients[index], d_basis)
            d_dense_inputs = tile.allocate_buffer(len(hidden))
            dense_backward(d_coefficients.reshape(flat_coefficients.shape), d_dense_inputs)
            _record_addition(tile, d_dense_inputs, d_hidden)

        return backward


class Interaction(NamedTuple):
    """The term softplus(c(z)) . R(index) of the logits."""

    index_sum: BasisSum
    ramps: Ramps
    logit_sum: BasisSum

    def record_sum(self, tile: Tile, hidden: Array, basis: Array, logits: Array) -> SumBackward:
        indices = _record_zeros(tile, INDEX_COUNT)
        index_backward = self.index_sum.record_sum(tile, hidden, basis, indices)
        ramps, ramps_backward = self.ramps.forward(tile, indices)
        logit_backward = self.logit_sum.record_sum(tile, hidden, ramps, logits)

        def backward(d_logits: Array, d_hidden: Array, d_basis: Array) -> None:
            d_ramps = _record_zeros(tile, len(ramps))
            d_indices = tile.allocate_buffer(INDEX_COUNT)
            logit_backward(d_logits, d_hidden, d_ramps)
            ramps_backward(d_ramps, d_indices)
            index_backward(d_indices, d_hidden, d_basis)

        return backward


class Monotone(Layer):
    """Applies `layers`, which end with the output block, under `constraints`. See the module's docstring.

    Without hidden layers, the basis is x itself and the coefficients are constants, as in a generalized linear model.
    """

    is_batch_invariant = True

    def __init__(self, layers: Sequence[Layer], input_spec: InputSpec, constraints: Constraints) -> None:
        output_index = max(index for index, layer in enumerate(layers) if isinstance(layer, Dense))
        hidden_layers = layers[:output_index]
        self.output = Sequential(layers[output_index:])  # a text embedding may follow the dense layer
        indices, signs, *logits = constraints
        self.shape = self.output.shape
        self.input_spec = input_spec
        self.constraints = constraints
        self.linear_path: LinearPath | None = None
        category_widths = get_category_widths(input_spec, find_embedding_tables(Sequential(layers).iter_layers()))
        self.hidden = Sequential([InputMask(input_spec.shape[0] + sum(category_widths), indices), *hidden_layers])
        bin_count = min(max(TOTAL_BINS // len(indices), MIN_BINS), MAX_BINS)
        self.ramps = Ramps("monotone.main", len(indices), bin_count) if hidden_layers else None
        self.basis = Sequential([SignedSelection(indices, signs), *filter(None, [self.ramps])])
        self.main_sum = BasisSum("monotone.main", self.hidden.shape, self.basis.shape[0], *logits)
        if not hidden_layers:
            self.main_sum.dense.weight.role = "statistic"  # stays 0
        own_layers: list[Layer] = [self.basis, self.main_sum.dense]
        self.interaction = None
        if hidden_layers and len(indices) > 1:
            index_sum = BasisSum("monotone.index", self.hidden.shape, self.basis.shape[0], range(INDEX_COUNT), ())
            index_ramps = Ramps("monotone.joint", INDEX_COUNT, INDEX_BINS)
            logit_sum = BasisSum("monotone.joint", self.hidden.shape, index_ramps.shape[0], *logits)
            self.interaction = Interaction(index_sum, index_ramps, logit_sum)
            own_layers += [index_sum.dense, index_ramps, logit_sum.dense]
        self.children = [self.hidden, self.output, *own_layers]
        self.extra_block = Sequential(own_layers, "monotone", f"monotone in {len(indices)} column(s)")
        self.extra_block.shape = self.shape
        for parameter in self.extra_block.collect_parameters():
            parameter.frozen = layers[output_index].parameters[0].frozen

    def replace_line_terms(self, linear_path: LinearPath) -> None:
        """Exclude the constrained inputs from `linear_path`, and use its slopes only to initialize the coefficients.

        A line in parallel could have the wrong sign, would return to 0 at an outlier, and would set a minimum slope.
        """
        linear_path.limits[self.constraints.indices] = -1
        self.linear_path = linear_path
        selection, *ramps = self.basis.children
        self.basis.children = [selection, Sinh(selection.shape[0]), *ramps]

    def initialize_from_data(self, storage: Array, dataset: Dataset, targets: Targets) -> None:
        """Set the knots from `dataset`, and the coefficients to the slopes of the linear path plus a small rise."""
        indices, signs, logits, _ = self.constraints
        slopes = np.zeros((len(logits), len(indices), 1))
        if path := self.linear_path:
            line_slopes = path.weight.view(storage)[:, indices] / path.residual_std.view(storage)[:, None]
            slopes[:, :, 0] = np.maximum(signs * line_slopes[list(logits)], 0)
        if not self.ramps:
            self.main_sum.initialize_coefficients(storage, slopes[:, :, 0] + INITIAL_LOGIT_RISE)
            return
        widths = self._fit_knots(self.ramps, storage, dataset)
        bin_count = self.ramps.bin_count
        rises = slopes * widths + INITIAL_LOGIT_RISE / bin_count
        self.main_sum.initialize_coefficients(storage, rises.reshape(len(logits), -1) / RAMP_HEIGHT)
        if self.interaction:
            index_rise = INITIAL_INDEX_RISE / bin_count / np.sqrt(len(indices))
            self.interaction.index_sum.initialize_coefficients(storage, index_rise / RAMP_HEIGHT)
            self.interaction.logit_sum.initialize_coefficients(storage, INITIAL_LOGIT_RISE / INDEX_BINS / RAMP_HEIGHT)

    def _fit_knots(self, ramps: Ramps, storage: Array, dataset: Dataset) -> Array:
        """Set the knots of `ramps` over the inliers of `dataset`, with a tail on each side.

        Return the (inputs, bins) widths over which a line applies. That of a tail towards an outlier is 0.
        """
        indices, signs, *_ = self.constraints
        limits = self.input_spec.outlier_limits
        features = sample_dataset(dataset, get_sample_size(self.input_spec.shape[0])).numeric[:, indices] * signs
        knots = ramps.knots.view(storage)
        has_outliers = np.zeros((len(indices), ramps.bin_count), bool)
        for row, (index, values) in enumerate(zip(indices, features.T, strict=True)):
            is_inlier = np.abs(values) <= (np.inf if limits is None else limits[index])
            inliers = values[is_inlier] if is_inlier.any() else values
            inner = choose_knots(inliers, ramps.bin_count - 2)
            if self.linear_path:
                inner = expand_features(inner)  # whose line is 0 at the default center of 0
            else:
                ramps.center.view(storage)[row] = np.sort(values)[len(values) // 2]
            tail_width = TAIL_WIDTHS * (inner[-1] - inner[0])
            knots[row] = [inner[0] - tail_width, *inner, inner[-1] + tail_width]
            has_outliers[row, [0, -1]] = values.min() < inliers.min(), values.max() > inliers.max()
        return np.where(has_outliers, 0, np.diff(knots))

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        hidden, hidden_backward = self.hidden.forward(tile, inputs)
        basis, basis_backward = self.basis.forward(tile, inputs)
        logits, output_backward = self.output.forward(tile, hidden)
        sum_backwards = [self.main_sum.record_sum(tile, hidden, basis, logits)]
        if self.interaction:
            sum_backwards.append(self.interaction.record_sum(tile, hidden, basis, logits))

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            d_hidden = _record_zeros(tile, len(hidden))
            d_basis = _record_zeros(tile, len(basis))
            for sum_backward in sum_backwards:
                sum_backward(d_outputs, d_hidden, d_basis)
            d_output_inputs = tile.allocate_buffer(len(hidden))
            output_backward(d_outputs, d_output_inputs)
            _record_addition(tile, d_output_inputs, d_hidden)
            hidden_backward(d_hidden, d_inputs)
            if d_inputs is not None:
                d_constrained_inputs = tile.allocate_buffer(len(inputs))
                basis_backward(d_basis, d_constrained_inputs)
                _record_addition(tile, d_constrained_inputs, d_inputs)

        return logits, backward


def _record_zeros(tile: Tile, row_count: int) -> Array:
    """Return a buffer of `row_count` rows that is reset to 0 at every step."""
    buffer = tile.allocate_buffer(row_count)
    tile.record(fill_zeros, buffer.ravel())
    return buffer


def _record_addition(tile: Tile, source: Array, out: Array) -> None:
    tile.record(add_scaled, out.ravel(), source.ravel(), 1.0, out.ravel())
