"""Limited-memory BFGS: a quasi-Newton method that approximates the inverse Hessian from the most recent steps."""

import math
from functools import partial

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import ALIGNMENT, allocate_aligned_zeros, round_up
from nntrain.engine.language import Scalars, Vectors, inline, reduce_sum, splat
from nntrain.engine.thread_group import ThreadGroup
from nntrain.optimizers.full_batch import (
    DEFAULT_TOLERANCE,
    FLOAT64_EPSILON,
    FullBatchOptimizer,
    ObjectiveFunction,
    Point,
    dot,
)
from nntrain.optimizers.line_search import find_wolfe_step
from nntrain.stored_format import LBFGSState

# Unlike the strong Wolfe condition, the weak one can be satisfied across a non-differentiable point of a ReLU.
WEAK_WOLFE_BOUNDS = (-0.9, math.inf)
MIN_INITIAL_SCALE = 1e-12


class LBFGS(FullBatchOptimizer[LBFGSState]):
    """L-BFGS with ring buffers of the last `history_size` curvature pairs.

    Each pair is a row s of `weight_deltas` and a row y of `gradient_deltas`, and `curvatures` holds s.y. `pair_count`
    and `initial_scale`, the diagonal of the initial inverse Hessian, are one-element arrays that the kernel reads.
    """

    def __init__(
        self, history_size: int = 20, tolerance: float = DEFAULT_TOLERANCE, precision: float = FLOAT64_EPSILON
    ) -> None:
        super().__init__(tolerance, precision)
        self.history_size = history_size

    def state_dict(self) -> LBFGSState:
        return {
            **self._get_base_state(),
            "moves": np.array(self.weight_deltas),
            "changes": np.array(self.gradient_deltas),
            "curvatures": np.array(self.curvatures),
            "pairs": np.array(self.pair_count),
            "scale": np.array(self.initial_scale),
        }

    def load_state_dict(self, state: LBFGSState) -> None:
        self._load_base_state(state)
        self.history_size = len(state["curvatures"])
        self._reset_history()
        # Copy in place, because the tape holds the addresses of these buffers.
        self.weight_deltas[:] = state["moves"]
        self.gradient_deltas[:] = state["changes"]
        self.curvatures[:] = state["curvatures"]
        self.pair_count[:] = state["pairs"]
        self.initial_scale[:] = state["scale"]

    def _reset_history(self) -> None:
        weight_count = len(self.point.weights)
        padded_count = round_up(weight_count, ALIGNMENT)
        gradient_norm = math.sqrt(dot(self.point.gradient, self.point.gradient))
        self.weight_deltas, self.gradient_deltas = allocate_aligned_zeros(
            (2, self.history_size, padded_count), np.float64
        )
        self.curvatures = np.zeros(self.history_size)
        self.pair_count = np.zeros(1, np.int64)
        self.initial_scale = np.array([1 / max(1.0, gradient_norm)])
        alphas = np.zeros(self.history_size)
        padded_direction = allocate_aligned_zeros((padded_count,), np.float64)
        self._direction = padded_direction[:weight_count]
        self._two_loop_recursion = ThreadGroup(1)
        self._two_loop_recursion.tapes[0].record(
            apply_inverse_hessian,
            self.weight_deltas,
            self.gradient_deltas,
            self.curvatures,
            self.pair_count,
            self.initial_scale,
            alphas,
            padded_direction,
        )

    def _find_next_point(self, objective: ObjectiveFunction) -> Point | None:
        np.negative(self.point.gradient, out=self._direction)
        self._two_loop_recursion.run_tapes()
        trial = find_wolfe_step(
            partial(self._evaluate_point, objective),
            self.point,
            self._direction,
            initial_step_length=1.0,
            rounding_error=self._rounding_error,
            derivative_bounds=WEAK_WOLFE_BOUNDS,
        )
        if trial is None:
            return None
        self.step_length = trial.step_length
        self._store_pair(trial.point.weights - self.point.weights, trial.point.gradient - self.point.gradient)
        return trial.point

    def _store_pair(self, weight_delta: Array, gradient_delta: Array) -> None:
        """Append the pair (`weight_delta`, `gradient_delta`), unless it would make the inverse Hessian indefinite."""
        curvature = dot(weight_delta, gradient_delta)
        squared_norm = dot(gradient_delta, gradient_delta)
        if not curvature > MIN_INITIAL_SCALE * squared_norm > 0:
            return
        slot = int(self.pair_count[0]) % self.history_size
        weight_count = len(weight_delta)
        self.weight_deltas[slot, :weight_count] = weight_delta
        self.gradient_deltas[slot, :weight_count] = gradient_delta
        self.curvatures[slot] = curvature
        self.initial_scale[0] = curvature / squared_norm
        self.pair_count[0] += 1


def apply_inverse_hessian(
    weight_deltas: Vectors,
    gradient_deltas: Vectors,
    curvatures: Scalars,
    pair_count: Scalars,
    initial_scale: Scalars,
    alphas: Scalars,
    direction: Vectors,
) -> None:
    """Multiply `direction` in place by the approximate inverse Hessian, using Nocedal's two-loop recursion.

    `alphas` is scratch space with one element for each slot of the ring buffers.
    """
    history_size = len(weight_deltas)
    oldest_pair = max(0, pair_count[0] - history_size)
    for pair in range(pair_count[0] - 1, oldest_pair - 1, -1):
        slot = pair % history_size
        alphas[slot] = _compute_row_dot(weight_deltas, slot, direction) / curvatures[slot]
        _add_scaled_row(gradient_deltas, slot, -alphas[slot], direction)
    for i in range(len(direction)):
        direction[i] *= initial_scale[0]
    for pair in range(oldest_pair, pair_count[0]):
        slot = pair % history_size
        beta = _compute_row_dot(gradient_deltas, slot, direction) / curvatures[slot]
        _add_scaled_row(weight_deltas, slot, alphas[slot] - beta, direction)


@inline
def _compute_row_dot(matrix: Vectors, row: int, vector: Vectors) -> float:
    lane_sums = splat(vector, 0)
    for i in range(len(vector)):
        lane_sums += matrix[row, i] * vector[i]
    return reduce_sum(lane_sums)


@inline
def _add_scaled_row(matrix: Vectors, row: int, factor: float, vector: Vectors) -> None:
    for i in range(len(vector)):
        vector[i] += factor * matrix[row, i]
