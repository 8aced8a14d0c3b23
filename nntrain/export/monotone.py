"""Translates the layers of monotone constraints to ONNX.

The basis and its sums are in float64. A runtime may round an exponential differently depending on the row's position
in the batch, and in float32 that would be visible wherever the prediction is constant.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nntrain.export.graph import Value, concatenate_values
from nntrain.layers.base import Layer
from nntrain.layers.monotone import INDEX_COUNT, BasisSum, Monotone
from nntrain.layers.monotone_basis import RAMP_HEIGHT, InputMask, Ramps, SignedSelection, Sinh
from nntrain.layers.ridge import ASINH_SCALE

if TYPE_CHECKING:
    from nntrain.export.layers import ParameterConstants


def build_logits(layer: Monotone, inputs: Value, translate: Callable[[Layer, Value], Value]) -> Value:
    """Return the output of `layer` for `inputs`. `translate` adds the forward pass of a child."""
    hidden = translate(layer.hidden, inputs)
    basis = translate(layer.basis, inputs)

    def build_sum(basis_sum: BasisSum, basis: Value, output_count: int) -> Value:
        return _combine_basis(basis_sum, translate(basis_sum.dense, hidden), basis, output_count)

    logits = translate(layer.output, hidden).cast(np.float64) + build_sum(layer.main_sum, basis, *layer.shape)
    if interaction := layer.interaction:
        index_ramps = translate(interaction.ramps, build_sum(interaction.index_sum, basis, INDEX_COUNT))
        logits += build_sum(interaction.logit_sum, index_ramps, *layer.shape)
    return logits.cast(inputs.dtype)


def _combine_basis(basis_sum: BasisSum, coefficients: Value, basis: Value, output_count: int) -> Value:
    """Return the (N, output_count) values that `basis_sum` adds. Unlike ReduceSum, MatMul sums each row alike."""
    rows = np.array(basis_sum.rows)
    rectified_size = basis_sum.rectified_count * basis_sum.basis_count
    coefficients = coefficients.cast(np.float64)
    factors = [_build_softplus(coefficients.slice_columns(0, rectified_size))]
    if basis_sum.rectified_count < len(rows):
        factors.append(coefficients.slice_columns(rectified_size, *basis_sum.dense.shape))
    terms = concatenate_values(factors).reshape_rows(len(rows), basis_sum.basis_count) * basis.unsqueeze(1)
    sums = terms.reshape_rows(basis_sum.basis_count).apply_operator("MatMul", np.ones((basis_sum.basis_count, 1)))
    return sums.reshape_rows(len(rows)).apply_operator("MatMul", rows[:, None] == np.arange(output_count))


def _build_softplus(x: Value) -> Value:
    """Few runtimes implement Softplus in float64."""
    return x.apply_operator("Relu") + ((0 - x.apply_operator("Abs")).apply_operator("Exp") + 1).apply_operator("Log")


def translate_input_mask(layer: InputMask, inputs: Value, constants: ParameterConstants) -> Value:
    return inputs * layer.factors


def translate_selection(layer: SignedSelection, inputs: Value, constants: ParameterConstants) -> Value:
    return inputs.gather(layer.indices).cast(np.float64) * layer.signs


def translate_sinh(layer: Sinh, inputs: Value, constants: ParameterConstants) -> Value:
    growth = (inputs / ASINH_SCALE).apply_operator("Exp")
    return (growth - growth.apply_operator("Reciprocal")) * (ASINH_SCALE / 2)


def translate_ramps(layer: Ramps, inputs: Value, constants: ParameterConstants) -> Value:
    knots = np.asarray(constants[layer.knots].array, float)
    centers = np.asarray(constants[layer.center].array, float)
    lows = knots[:, :-1]
    highs = knots[:, 1:]
    slopes = RAMP_HEIGHT / np.where(highs > lows, highs - lows, np.inf)
    clipped = inputs.unsqueeze(2).apply_operator("Max", lows).apply_operator("Min", highs)
    return ((clipped - np.clip(centers[:, None], lows, highs)) * slopes).reshape_rows(*layer.shape)
