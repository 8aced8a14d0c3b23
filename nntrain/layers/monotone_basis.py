"""The basis functions of a monotone constraint. Each is monotone after rounding too, not only in exact arithmetic."""

import numpy as np

from nntrain.dataset import Array, find_unique
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vectors, cast_like, exp, splat, sqrt, where
from nntrain.engine.ops.matmul import record_matmul
from nntrain.layers.base import Backward, Layer
from nntrain.layers.embeddings import compute_knots
from nntrain.layers.parameters import Parameter, make_constant_initializer
from nntrain.layers.ridge import ASINH_SCALE
from nntrain.layers.scale import scale_rows
from nntrain.layers.tile import Tile

RAMP_HEIGHT = 0.25
DEFAULT_KNOT_LIMIT = 3
UNIFORM_KNOT_FRACTION = 0.25  # quantiles alone would leave a single bin for a long tail


class InputMask(Layer):
    """Replaces the inputs at `indices` with 0."""

    in_place = True

    def __init__(self, input_count: int, indices: Array) -> None:
        self.shape = (input_count,)
        self.factors = np.ones(input_count)
        self.factors[indices] = 0

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        factors = self.factors.astype(tile.dtype)
        outputs = tile.allocate_buffer(*self.shape)
        tile.record(scale_rows, inputs, factors, outputs)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:
                tile.record(scale_rows, d_outputs, factors, d_inputs)

        return outputs, backward


class SignedSelection(Layer):
    """outputs = signs * inputs[indices]."""

    def __init__(self, indices: Array, signs: Array) -> None:
        self.shape = (len(indices),)
        self.indices = indices
        self.signs = signs

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        matrix = (self.signs[:, None] * (self.indices[:, None] == np.arange(len(inputs)))).astype(tile.dtype)
        outputs = tile.allocate_buffer(*self.shape)
        record_matmul(tile.tape, matrix, inputs, outputs)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:
                record_matmul(tile.tape, matrix.T, d_outputs, d_inputs)

        return outputs, backward


def compute_sinh(inputs: Vectors, float64_vector: Vectors, outputs: Vectors) -> None:
    """Compute a sinh(inputs / a) with a = ASINH_SCALE. A float32 exponential could reorder adjacent `inputs`."""
    for i in range(len(inputs)):
        growth = exp(cast_like(float64_vector, inputs[i]) * (1 / ASINH_SCALE))
        outputs[i] = cast_like(outputs, (growth - 1 / growth) * (ASINH_SCALE / 2))


def backpropagate_sinh(outputs: Vectors, d_outputs: Vectors, d_inputs: Vectors) -> None:
    for i in range(len(outputs)):
        d_inputs[i] = sqrt(1 + outputs[i] * outputs[i] * ASINH_SCALE**-2) * d_outputs[i]


class Sinh(Layer):
    """Inverts the compression of `data.scaling: asinh`."""

    def __init__(self, feature_count: int) -> None:
        self.shape = (feature_count,)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        outputs = tile.allocate_buffer(*self.shape)
        tile.record(compute_sinh, inputs.ravel(), allocate_aligned_zeros((LANES,), np.float64), outputs.ravel())

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:
                tile.record(backpropagate_sinh, outputs.ravel(), d_outputs.ravel(), d_inputs.ravel())

        return outputs, backward


def compute_ramps(inputs: Vectors, gate_inputs: Vectors, knots: Scalars, centers: Scalars, ramps: Vectors) -> None:
    """ramps[i, k] rises by RAMP_HEIGHT between knots k and k + 1 of input i, and is 0 at centers[i]."""
    for i in range(len(inputs)):
        for k in range(ramps.shape[1]):
            low = knots[i, k]
            high = knots[i, k + 1]
            origin = min(max(centers[i], low), high)
            slope = RAMP_HEIGHT / (high - low) if high > low else 0.0
            for n in range(inputs.shape[1]):
                gate = gate_inputs[i, n]
                ramps[i, k, n] = (where(gate < low, low, where(gate >= high, high, inputs[i, n])) - origin) * slope


def backpropagate_ramps(gate_inputs: Vectors, knots: Scalars, d_ramps: Vectors, d_inputs: Vectors) -> None:
    """Compute d_inputs, with the derivative from the right at a knot."""
    for i in range(len(d_inputs)):
        for n in range(d_inputs.shape[1]):
            gate = gate_inputs[i, n]
            d_input = splat(d_inputs, 0)
            for k in range(d_ramps.shape[1]):
                low = knots[i, k]
                high = knots[i, k + 1]
                slope = RAMP_HEIGHT / (high - low) if high > low else 0.0
                d_input += where((gate >= low) & (gate < high), d_ramps[i, k, n] * slope, 0)
            d_inputs[i, n] = d_input


class Ramps(Layer):
    """Maps each input to `bin_count` ramps. The inputs may depend on weights, unlike those of a `NumericEmbedding`."""

    def __init__(self, name: str, input_count: int, bin_count: int) -> None:
        self.bin_count = bin_count
        self.shape = (input_count * bin_count,)
        uniform_knots = make_constant_initializer(np.linspace(-DEFAULT_KNOT_LIMIT, DEFAULT_KNOT_LIMIT, bin_count + 1))
        self.knots = Parameter(f"{name}.knots", (input_count, bin_count + 1), "statistic", uniform_knots)
        self.center = Parameter(f"{name}.center", (input_count,), "statistic", make_constant_initializer(0))
        self.parameters = [self.knots, self.center]

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        knots = tile.get_value(self.knots)
        gate_inputs = tile.get_gate_input(self, inputs)
        ramps = tile.allocate_buffer(len(inputs), self.bin_count)
        tile.record(compute_ramps, inputs, gate_inputs, knots, tile.get_value(self.center), ramps)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:
                tile.record(backpropagate_ramps, gate_inputs, knots, d_outputs.reshape(ramps.shape), d_inputs)

        return ramps.reshape(-1, tile.width), backward


def choose_knots(values: Array, bin_count: int) -> Array:
    """Return `bin_count` + 1 knots for `values`: each distinct value if they are few, or else mostly quantiles."""
    distinct = find_unique(values).astype(float)
    if len(distinct) > bin_count + 1:
        uniform_count = round(len(distinct) * UNIFORM_KNOT_FRACTION / (1 - UNIFORM_KNOT_FRACTION))
        distinct = np.append(distinct, np.linspace(distinct[0], distinct[-1], uniform_count))
    return compute_knots(distinct, bin_count)
