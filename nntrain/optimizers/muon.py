"""Muon (Jordan et al., 2024): the update of a weight matrix is its momentum, with the singular values equalized.

The momentum of a matrix is dominated by a few directions. Orthogonalizing it gives the other directions steps of a
similar size, so that training needs fewer epochs. AdamW maintains the momentum, and updates all other parameters.
"""

import math
from typing import NamedTuple

from nntrain.dataset import Array
from nntrain.engine.buffers import ALIGNMENT, allocate_aligned_zeros, get_row_stride, round_up
from nntrain.engine.language import Scalars, Vectors, inline, reduce_sum, splat, sqrt
from nntrain.engine.ops.elementwise import copy_transposed
from nntrain.engine.ops.matmul import record_matmul
from nntrain.engine.tape import Placeholder, Tape
from nntrain.optimizers.first_order import ADAM_DECOUPLED_DECAY

# Each Newton-Schulz iteration maps a singular value s in [0, 1] to LINEAR s + CUBIC s^3 + QUINTIC s^5.
LINEAR = 3.4445
CUBIC = -4.775
QUINTIC = 2.0315
UPDATE_RMS = 0.2  # relative to the learning rate; it is typical of AdamW, so one learning rate suits both
EPSILON = 1e-15


@inline
def compute_frobenius_norm(matrix: Vectors) -> float:
    squared_norm = 0.0
    for row in range(len(matrix)):
        lane_sums = splat(matrix, 0)
        for i in range(matrix.shape[1]):
            lane_sums += matrix[row, i] * matrix[row, i]
        squared_norm += reduce_sum(lane_sums)
    return sqrt(squared_norm)


def normalize_matrix(matrix: Vectors, out: Vectors) -> None:
    """Divide `matrix` by its Frobenius norm, which bounds its singular values by 1."""
    factor = 1 / (compute_frobenius_norm(matrix) + EPSILON)
    for row in range(len(matrix)):
        for i in range(matrix.shape[1]):
            out[row, i] = factor * matrix[row, i]


def evaluate_polynomial(gram: Scalars, squared_gram: Scalars) -> None:
    """Overwrite `squared_gram` with LINEAR I + CUBIC gram + QUINTIC squared_gram."""
    for row in range(len(gram)):
        for column in range(gram.shape[1]):
            squared_gram[row, column] = CUBIC * gram[row, column] + QUINTIC * squared_gram[row, column]
        squared_gram[row, row] += LINEAR


def apply_normalized_update(
    weights: Vectors,
    direction: Vectors,
    norm: float,
    weight_decay: float,
    rate_multiplier: float,
    coefficients: Scalars,
    step_index: Scalars,
) -> None:
    """Compute weights -= rate (weight_decay weights + `direction` rescaled to the Frobenius `norm`)."""
    rate = rate_multiplier * coefficients[step_index[0], ADAM_DECOUPLED_DECAY]
    decay = rate * weight_decay
    step_size = rate * norm / (compute_frobenius_norm(direction) + EPSILON)
    for row in range(len(weights)):
        for i in range(weights.shape[1]):
            weights[row, i] -= decay * weights[row, i] + step_size * direction[row, i]


class MatrixSettings(NamedTuple):
    column_count: int  # of the weights, without their padding
    iterations: int
    weight_decay: float
    rate_multiplier: float


def record_matrix_update(
    tape: Tape, weights: Array, momentum: Array, settings: MatrixSettings, coefficients: Placeholder, step_index: Array
) -> None:
    """Record one step of `weights`. `coefficients` and `step_index` are the arguments of AdamW's rule."""
    row_count = len(weights)
    column_count, iterations, weight_decay, rate_multiplier = settings
    direction = _allocate_matrix(row_count, column_count, weights)
    tape.record(normalize_matrix, momentum, direction)
    if row_count >= column_count:
        direction = _record_newton_schulz(tape, direction, column_count, iterations)
    else:  # the transpose has the smaller Gram matrix
        transposed = _allocate_matrix(column_count, row_count, weights)
        tape.record(copy_transposed, direction, transposed)
        tape.record(copy_transposed, _record_newton_schulz(tape, transposed, row_count, iterations), direction)
    norm = UPDATE_RMS * math.sqrt(row_count * column_count)
    tape.record(
        apply_normalized_update, weights, direction, norm, weight_decay, rate_multiplier, coefficients, step_index
    )


def _record_newton_schulz(tape: Tape, matrix: Array, column_count: int, iterations: int) -> Array:
    """Record X = X (LINEAR I + CUBIC X^T X + QUINTIC (X^T X)^2) repeatedly, and return the buffer of the last X."""
    product = _allocate_matrix(len(matrix), column_count, matrix)
    gram = _allocate_matrix(column_count, column_count, matrix)
    polynomial = _allocate_matrix(column_count, column_count, matrix)
    for _ in range(iterations):
        record_matmul(tape, matrix[:, :column_count].T, matrix, gram)
        record_matmul(tape, gram[:, :column_count], gram, polynomial)
        tape.record(evaluate_polynomial, gram, polynomial)
        record_matmul(tape, matrix[:, :column_count], polynomial, product)
        matrix, product = product, matrix
    return matrix


def _allocate_matrix(row_count: int, column_count: int, like: Array) -> Array:
    buffer = allocate_aligned_zeros((row_count, get_row_stride(column_count)), like.dtype)
    return buffer[:, : round_up(column_count, ALIGNMENT)]
