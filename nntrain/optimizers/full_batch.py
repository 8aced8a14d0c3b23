"""The base class of full-batch optimizers, which minimize a function of a float64 vector without a learning rate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.stored_format import FullBatchOptimizerState

type ObjectiveFunction = Callable[[Array], tuple[float, Array]]
"""Maps weights to the loss and its float64 gradient. The caller owns the gradient array."""

DEFAULT_TOLERANCE = 1e-10
FLOAT64_EPSILON = 2.0**-52
MAX_STALLED_ITERATIONS = 20
MIN_THREADED_DOT_LENGTH = 10_000  # from this length, OpenBLAS starts threads that busy-wait on the engine's cores


class StopReason(StrEnum):
    """The termination reason of an optimizer. The values are stored in checkpoints and printed in JSON as `ending`."""

    STATIONARY = "the gradient vanished"
    STALLED = "the error stopped falling"
    NO_DESCENT_STEP = "no step downhill lowers the error any further"
    NOT_FINITE = "the error is not finite"


class Point(NamedTuple):
    """A weight vector with the value and the gradient of the objective at that vector."""

    weights: Array
    loss: float
    gradient: Array

    def is_finite(self) -> bool:
        return math.isfinite(self.loss + dot(self.gradient, self.gradient))


def dot(left: Array, right: Array) -> float:
    """Return the dot product of the vectors `left` and `right`, computed on the calling thread."""
    if len(left) < MIN_THREADED_DOT_LENGTH:
        return float(left.dot(right))
    return float(np.einsum("i,i", left, right))


class FullBatchOptimizer[State: FullBatchOptimizerState](ABC):
    """An iterative minimizer whose current iterate is `point`.

    Initialize it or load a state, then call `step` until that returns a `StopReason`. It stops when no gradient
    component exceeds `tolerance`, or when `MAX_STALLED_ITERATIONS` iterations neither reduce the loss by the fraction
    `tolerance` nor halve the gradient. `precision` is the machine epsilon of the objective's arithmetic.
    """

    def __init__(self, tolerance: float = DEFAULT_TOLERANCE, precision: float = FLOAT64_EPSILON) -> None:
        self.tolerance = tolerance
        self.precision = precision

    def initialize_state(self, objective: ObjectiveFunction, weights: Array) -> None:
        """Reset all state and evaluate `objective` at `weights`. Call it again whenever the objective changes."""
        self.evaluation_count = 0
        self.stalled_iterations = 0
        self.step_length = 0.0
        self.best_loss = math.inf
        self.best_gradient_norm = math.inf
        self.point = self._evaluate_point(objective, np.array(weights, np.float64))
        self._reset_history()

    def step(self, objective: ObjectiveFunction) -> StopReason | None:
        """Run one iteration on `objective`; return a `StopReason` or None. The loss never increases beyond rounding."""
        with np.errstate(all="ignore"):
            if self.stalled_iterations == 0 and not self.point.is_finite():
                return StopReason.NOT_FINITE
            if not self.point.gradient.any():
                return StopReason.STATIONARY
            next_point = self._find_next_point(objective)
            if next_point is None:  # the curvature estimate may be wrong, so retry with steepest descent
                self._reset_history()
                next_point = self._find_next_point(objective)
        if next_point is None:
            return StopReason.NO_DESCENT_STEP
        self.point = next_point
        return self._check_convergence()

    @abstractmethod
    def state_dict(self) -> State:
        """Return a copy of the state from which `load_state_dict` resumes with bit-identical results."""

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    @abstractmethod
    def _reset_history(self) -> None:
        """Discard the curvature information, so that the next iteration is a steepest-descent step."""

    @abstractmethod
    def _find_next_point(self, objective: ObjectiveFunction) -> Point | None:
        """Return the next iterate on `objective`, or None if no acceptable step was found."""

    @property
    def _rounding_error(self) -> float:
        """The largest difference between two losses near the current loss that rounding alone can cause."""
        return 4 * self.precision * abs(self.point.loss)

    def _evaluate_point(self, objective: ObjectiveFunction, weights: Array) -> Point:
        self.evaluation_count += 1
        loss, gradient = objective(weights)
        return Point(weights, float(loss), gradient)

    def _check_convergence(self) -> StopReason | None:
        # Near a minimum the loss is constant up to rounding while the gradient still decreases, so both are tracked.
        loss = self.point.loss
        gradient_norm = float(np.abs(self.point.gradient).max())
        self.stalled_iterations += 1
        if loss < self.best_loss - self.tolerance * abs(loss):
            self.best_loss = loss
            self.stalled_iterations = 0
        if gradient_norm < self.best_gradient_norm / 2:
            self.best_gradient_norm = gradient_norm
            self.stalled_iterations = 0
        if gradient_norm <= self.tolerance:
            return StopReason.STATIONARY
        if self.stalled_iterations >= MAX_STALLED_ITERATIONS:
            return StopReason.STALLED
        return None

    def _get_base_state(self) -> FullBatchOptimizerState:
        return {
            "weights": np.array(self.point.weights),
            "error": np.array(self.point.loss),
            "gradient": np.array(self.point.gradient),
            "evaluations": np.array(self.evaluation_count),
            "idle": np.array(self.stalled_iterations),
            "step_length": np.array(self.step_length),
            "lowest_error": np.array(self.best_loss),
            "lowest_gradient": np.array(self.best_gradient_norm),
        }

    def _load_base_state(self, state: FullBatchOptimizerState) -> None:
        self.point = Point(np.array(state["weights"]), float(state["error"]), np.array(state["gradient"]))
        self.evaluation_count = int(state["evaluations"])
        self.stalled_iterations = int(state["idle"])
        self.step_length = float(state["step_length"])
        self.best_loss = float(state["lowest_error"])
        self.best_gradient_norm = float(state["lowest_gradient"])
