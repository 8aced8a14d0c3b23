"""Kernels that clip a gradient and apply an update rule, to a slice of the weights or to some rows of a table.

An update takes a rule of `first_order`, and these arguments:

    weights       (vectors,) a slice of the weights, with a single `weight_decay` and learning rate `multiplier`
    gradients     (threads, vectors) each thread's partial gradient
    moments       (len(moment_names), vectors) the optimizer's state
    coefficients  (steps, COEFFICIENT_COUNT), of which `step_index[0]` is the current row
    scale         element 0, such as the clip factor, multiplies the gradient before weight decay is added

In a lazy update, the arrays span one embedding table, and `rows`, `counts` and `flags` are its `TouchedRows`. Each row
in the batch is processed by exactly one thread.
"""

from nntrain.engine.language import (
    Constexpr,
    Scalars,
    Vector,
    Vectors,
    allocate_registers,
    inline,
    prefetch,
    prefetch_for_write,
    reduce_sum,
    splat,
    sqrt,
)
from nntrain.engine.ops.lookup import is_row_owner
from nntrain.optimizers.first_order import COEFFICIENT_COUNT

PREFETCH_DISTANCE = 32  # in SIMD vectors; weights and gradients are in other cores' caches, which have high latency
SUM_BLOCK_SIZE = 64  # SIMD vectors that are summed in the network's dtype before they are added to a float64 total
PREFETCH_ROWS = 3  # the rows of a lazy update are scattered, so the processor cannot predict them


@inline
def sum_thread_gradients(gradients: Vectors, index: int, lookahead: int) -> Vector:
    prefetch(gradients, (0, index + lookahead))
    gradient = gradients[0, index]
    for thread in range(1, len(gradients)):
        prefetch(gradients, (thread, index + lookahead))
        gradient += gradients[thread, index]
    return gradient


@inline
def sum_squares(gradients: Vectors, start: int, stop: int) -> float:
    lane_sums = splat(gradients, 0)
    for i in range(start, stop):
        gradient = sum_thread_gradients(gradients, i, PREFETCH_DISTANCE)
        lane_sums += gradient * gradient
    return reduce_sum(lane_sums)


def compute_squared_norm(gradients: Vectors, out: Scalars) -> None:
    """Set `out[0]` to the squared L2 norm of the (threads, vectors) `gradients`, summed over threads."""
    out[0] = 0.0
    for start in range(0, gradients.shape[1], SUM_BLOCK_SIZE):
        out[0] += sum_squares(gradients, start, min(start + SUM_BLOCK_SIZE, gradients.shape[1]))


def add_lazy_squared_norm(
    gradients: Vectors, out: Scalars, thread: int, rows: Scalars, counts: Scalars, flags: Scalars
) -> None:
    """Add to `out[0]` the squared L2 norm of the rows of `gradients` that `thread` owns."""
    row_length = gradients.shape[1] // rows.shape[1]
    for i in range(counts[thread, 0]):
        row = rows[thread, i]
        if is_row_owner(thread, row, flags):
            out[0] += sum_squares(gradients, row * row_length, (row + 1) * row_length)


def compute_clip_factor(squared_norms: Scalars, max_norm: float, out: Scalars) -> None:
    """Set `out[0]` to min(1, `max_norm` / |g|), where |g|^2 is the sum of the threads' `squared_norms[:, 0]`."""
    squared_norm = 0.0
    for thread in range(len(squared_norms)):
        squared_norm += squared_norms[thread, 0]
    out[0] = max_norm / sqrt(squared_norm) if squared_norm > max_norm * max_norm else 1.0


@inline
def load_coefficients(coefficients: Scalars, step: int, registers: Vectors) -> None:
    for index in range(COEFFICIENT_COUNT):
        registers[index, 0] = coefficients[step, index]


def apply_dense_update(
    update_rule: Constexpr,
    weights: Vectors,
    gradients: Vectors,
    moments: Vectors,
    weight_decay: float,
    multiplier: float,
    coefficients: Scalars,
    step_index: Scalars,
    scale: Scalars,
    is_shared: Constexpr,
) -> None:
    """Apply `update_rule` to all `weights`. Unless they are shared with other threads, `gradients` has one row."""
    registers = allocate_registers(weights, COEFFICIENT_COUNT, 1)
    load_coefficients(coefficients, step_index[0], registers)
    gradient_scale = scale[0]
    for i in range(len(weights)):
        if is_shared:
            prefetch_for_write(weights, i + PREFETCH_DISTANCE)
        gradient = sum_thread_gradients(gradients, i, PREFETCH_DISTANCE) if is_shared else gradients[0, i]
        weights[i] = update_rule(weights[i], gradient_scale * gradient, moments, i, registers, weight_decay, multiplier)


def apply_lazy_update(
    update_rule: Constexpr,
    weights: Vectors,
    gradients: Vectors,
    moments: Vectors,
    weight_decay: float,
    multiplier: float,
    coefficients: Scalars,
    step_index: Scalars,
    scale: Scalars,
    thread: int,
    rows: Scalars,
    counts: Scalars,
    flags: Scalars,
) -> None:
    """Apply `update_rule` to the rows that `thread` owns. The weights and moments of the other rows do not change."""
    registers = allocate_registers(weights, COEFFICIENT_COUNT, 1)
    load_coefficients(coefficients, step_index[0], registers)
    gradient_scale = scale[0]
    row_length = len(weights) // rows.shape[1]
    for position in range(counts[thread, 0]):
        row = rows[thread, position]
        if is_row_owner(thread, row, flags):
            lookahead = (rows[thread, min(position + PREFETCH_ROWS, counts[thread, 0] - 1)] - row) * row_length
            for i in range(row * row_length, (row + 1) * row_length):
                prefetch_for_write(weights, i + lookahead)
                for moment in range(len(moments)):
                    prefetch_for_write(moments, (moment, i + lookahead))
                gradient = gradient_scale * sum_thread_gradients(gradients, i, lookahead)
                weights[i] = update_rule(weights[i], gradient, moments, i, registers, weight_decay, multiplier)
