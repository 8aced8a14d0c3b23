"""Activation functions and their derivatives.

Each function takes the input `x`, the mask `is_nonpositive` (gate input <= 0, see `Tile.get_gate_input`) and a
coefficient `alpha`. Each derivative also takes the output `y`. Selecting on x <= 0 instead of x > 0 propagates NaN, so
that a ReLU cannot mask divergence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Strided,
    Vector,
    Vectors,
    exp,
    expm1,
    inline,
    reduce_sum,
    sigmoid,
    splat,
    tanh,
    where,
)
from nntrain.engine.ops.elementwise import multiply_arrays
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.dropout import Dropout, apply_dropout_in_place
from nntrain.layers.parameters import Parameter, make_constant_initializer
from nntrain.layers.tile import Tile, accumulate_gradient


@inline
def compute_sigmoid(x: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return sigmoid(x)


@inline
def compute_sigmoid_derivative(x: Vector, y: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return y * (1 - y)


@inline
def compute_tanh(x: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return tanh(x)


@inline
def compute_tanh_derivative(x: Vector, y: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return 1 - y * y


@inline
def compute_leaky_relu(x: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return where(is_nonpositive, alpha * x, x)


@inline
def compute_leaky_relu_derivative(x: Vector, y: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return where(is_nonpositive, alpha, 1)


@inline
def compute_elu(x: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return where(is_nonpositive, alpha * expm1(x), x)


@inline
def compute_elu_derivative(x: Vector, y: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return where(is_nonpositive, alpha * exp(x), 1)


@inline
def compute_swish(x: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    return x * sigmoid(x)


@inline
def compute_swish_derivative(x: Vector, y: Vector, is_nonpositive: Vector, alpha: Vector) -> Vector:
    gate = sigmoid(x)
    return gate + y * (1 - gate)


class ActivationFunction(NamedTuple):
    value: Callable[..., Vector]
    derivative: Callable[..., Vector]
    initializer: str  # the variance scaling rule that preserves the variance of activations across layers
    coefficient: float | None = None  # the default `alpha`, or None if `alpha` is not configurable
    has_trainable_coefficient: bool = False  # `alpha` is a parameter, with one value per unit or channel
    is_monotonic: bool = True
    has_costly_derivative: bool = False  # it evaluates the exponential of the value again


ACTIVATIONS = {
    "sigmoid": ActivationFunction(compute_sigmoid, compute_sigmoid_derivative, "glorot"),
    "tanh": ActivationFunction(compute_tanh, compute_tanh_derivative, "glorot"),
    "relu": ActivationFunction(compute_leaky_relu, compute_leaky_relu_derivative, "he"),  # alpha = 0
    "leaky_relu": ActivationFunction(compute_leaky_relu, compute_leaky_relu_derivative, "he", coefficient=0.01),
    "prelu": ActivationFunction(
        compute_leaky_relu,
        compute_leaky_relu_derivative,
        "he",
        coefficient=0.25,
        has_trainable_coefficient=True,
        is_monotonic=False,  # a trained `alpha` can be negative
    ),
    "elu": ActivationFunction(compute_elu, compute_elu_derivative, "he", coefficient=1.0),
    "swish": ActivationFunction(
        compute_swish, compute_swish_derivative, "he", is_monotonic=False, has_costly_derivative=True
    ),
}


def apply_activation(
    function: Constexpr, inputs: Vectors, gate_inputs: Vectors, alphas: Strided, outputs: Vectors
) -> None:
    for unit in range(len(inputs)):
        alpha = splat(inputs, alphas[unit])
        for n in range(inputs.shape[1]):
            outputs[unit, n] = function(inputs[unit, n], gate_inputs[unit, n] <= 0, alpha)


def backpropagate_activation(
    derivative: Constexpr,
    inputs: Vectors,
    gate_inputs: Vectors,
    alphas: Strided,
    outputs: Vectors,
    d_outputs: Vectors,
    d_inputs: Vectors,
) -> None:
    """Compute d_inputs = derivative(inputs) * d_outputs."""
    for unit in range(len(inputs)):
        alpha = splat(inputs, alphas[unit])
        for n in range(inputs.shape[1]):
            dy_dx = derivative(inputs[unit, n], outputs[unit, n], gate_inputs[unit, n] <= 0, alpha)
            d_inputs[unit, n] = dy_dx * d_outputs[unit, n]


def apply_activation_with_derivative(
    function: Constexpr,
    derivative: Constexpr,
    inputs: Vectors,
    gate_inputs: Vectors,
    alpha: float,
    outputs: Vectors,
    derivatives: Vectors,
) -> None:
    """Compute the values and the derivatives of one-dimensional `inputs`, which share common subexpressions."""
    alphas = splat(inputs, alpha)
    for i in range(len(inputs)):
        is_nonpositive = gate_inputs[i] <= 0
        y = function(inputs[i], is_nonpositive, alphas)
        derivatives[i] = derivative(inputs[i], y, is_nonpositive, alphas)
        outputs[i] = y


def compute_alpha_gradient(
    inputs: Vectors, gate_inputs: Vectors, d_outputs: Vectors, d_alphas: Scalars, accumulate: Scalars
) -> None:
    """Compute the PReLU gradient d_alphas[unit] (+)= sum(d_outputs[unit] * min(inputs[unit], 0))."""
    for unit in range(len(inputs)):
        lane_sums = splat(inputs, 0)
        for n in range(inputs.shape[1]):
            lane_sums += where(gate_inputs[unit, n] <= 0, inputs[unit, n] * d_outputs[unit, n], 0)
        accumulate_gradient(d_alphas, unit, reduce_sum(lane_sums), accumulate)


class Activation(Layer):
    """Applies the elementwise function `ACTIVATIONS[kind]`. `coefficient` overrides the default `alpha`."""

    in_place = True

    def __init__(self, name: str, shape: Shape, kind: str, coefficient: float | None = None) -> None:
        self.name = name
        self.shape = shape
        self.kind = kind
        self.function = ACTIVATIONS[kind]
        if coefficient is None:
            coefficient = self.function.coefficient
        self.coefficient = 0.0 if coefficient is None else coefficient
        self.alpha: Parameter | None = None
        if self.function.has_trainable_coefficient:
            self.alpha = Parameter(f"{name}.slope", shape[:1], "other", make_constant_initializer(self.coefficient))
            self.parameters = [self.alpha]

    def fuse_with(self, successor: Layer, tile: Tile) -> Layer | None:
        if isinstance(successor, Dropout) and self._can_store_derivatives(tile):
            return StoredDerivativeActivation(self, successor)
        return None

    def _can_store_derivatives(self, tile: Tile) -> bool:
        """The derivatives of an image would take too much memory."""
        return tile.training and len(self.shape) == 1 and not self.alpha

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record outputs = function(inputs, alpha)."""
        if self.function.has_costly_derivative and self._can_store_derivatives(tile):
            return StoredDerivativeActivation(self).forward(tile, inputs)
        outputs = tile.allocate_outputs(*self.shape)
        alphas = tile.get_value(self.alpha) if self.alpha else np.full(1, self.coefficient, inputs.dtype)
        x = inputs.reshape(len(alphas), -1)  # one row per alpha
        y = outputs.reshape(x.shape)
        gate_inputs = tile.get_gate_input(self, inputs).reshape(x.shape)
        tile.record(apply_activation, self.function.value, x, gate_inputs, alphas, y)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            d_y = d_outputs.reshape(x.shape)
            if self.alpha:
                tile.record(compute_alpha_gradient, x, gate_inputs, d_y, tile.get_gradient(self.alpha), tile.accumulate)
            if d_inputs is not None:
                d_x = d_inputs.reshape(x.shape)
                tile.record(backpropagate_activation, self.function.derivative, x, gate_inputs, alphas, y, d_y, d_x)

        return outputs, backward


class StoredDerivativeActivation(Layer):
    """An `activation` and an optional `dropout` in training. The forward pass stores the derivative of both."""

    in_place = True

    def __init__(self, activation: Activation, dropout: Dropout | None = None) -> None:
        self.activation = activation
        self.dropout = dropout
        self.shape = activation.shape

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        function = self.activation.function
        outputs = tile.allocate_buffer(*self.shape)
        derivatives = tile.allocate_buffer(*self.shape)
        tile.record(
            apply_activation_with_derivative,
            function.value,
            function.derivative,
            inputs.ravel(),
            tile.get_gate_input(self.activation, inputs).ravel(),
            self.activation.coefficient,
            outputs.ravel(),
            derivatives.ravel(),
        )
        if dropout := self.dropout:
            tile.record(apply_dropout_in_place, outputs, derivatives, tile.rng_keys, dropout.salt, dropout.rate)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:
                tile.record(multiply_arrays, derivatives.ravel(), d_outputs.ravel(), d_inputs.ravel())

        return outputs, backward
