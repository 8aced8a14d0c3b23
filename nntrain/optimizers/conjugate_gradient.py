"""Nonlinear conjugate gradient methods. They store only the previous search direction."""

import math
from functools import partial

import numpy as np

from nntrain.dataset import Array
from nntrain.optimizers.full_batch import FullBatchOptimizer, ObjectiveFunction, Point, dot
from nntrain.optimizers.line_search import find_wolfe_step
from nntrain.stored_format import ConjugateGradientState, ScaledConjugateGradientState

STRONG_WOLFE_BOUNDS = (-0.1, 0.1)  # directions are conjugate only if each line search ends close to its minimum
MAX_REJECTED_STEPS = 20
MIN_DAMPING = 1e-15


class ConjugateGradients(FullBatchOptimizer[ConjugateGradientState]):
    """Polak-Ribière conjugate gradients with a line search along each direction.

    `expected_decrease` is the first-order decrease of the loss in the previous step. Each line search starts at the
    step length that predicts the same decrease.
    """

    def state_dict(self) -> ConjugateGradientState:
        return {
            **self._get_base_state(),
            "direction": np.array(self.direction),
            "expected_fall": np.array(self.expected_decrease),
        }

    def load_state_dict(self, state: ConjugateGradientState) -> None:
        self._load_base_state(state)
        self.direction = np.array(state["direction"])
        self.expected_decrease = float(state["expected_fall"])

    def _reset_history(self) -> None:
        self.direction = -self.point.gradient
        squared_norm = dot(self.direction, self.direction)
        self.expected_decrease = min(squared_norm, math.sqrt(squared_norm))  # limits the first trial step to norm 1

    def _find_next_point(self, objective: ObjectiveFunction) -> Point | None:
        descent_rate = -dot(self.point.gradient, self.direction)
        if not (descent_rate > 0 and self.expected_decrease > 0):
            return None
        trial = find_wolfe_step(
            partial(self._evaluate_point, objective),
            self.point,
            self.direction,
            initial_step_length=self.expected_decrease / descent_rate,
            rounding_error=self._rounding_error,
            derivative_bounds=STRONG_WOLFE_BOUNDS,
        )
        if trial is None:
            return None
        self.step_length = trial.step_length
        self.expected_decrease = trial.step_length * descent_rate
        self.direction = compute_conjugate_direction(self.direction, self.point.gradient, trial.point.gradient)
        return trial.point


class ScaledConjugateGradients(FullBatchOptimizer[ScaledConjugateGradientState]):
    """Møller's scaled conjugate gradients, which minimize a damped quadratic model instead of running a line search.

    Along the direction d, step_length = -g.d / (d.H d + damping d.d). `damping` increases where the model predicts the
    loss poorly.
    """

    def state_dict(self) -> ScaledConjugateGradientState:
        return {**self._get_base_state(), "direction": np.array(self.direction), "damping": np.array(self.damping)}

    def load_state_dict(self, state: ScaledConjugateGradientState) -> None:
        self._load_base_state(state)
        self.direction = np.array(state["direction"])
        self.damping = float(state["damping"])

    def _reset_history(self) -> None:
        self.direction = -self.point.gradient
        self.damping = 1.0

    def _find_next_point(self, objective: ObjectiveFunction) -> Point | None:
        derivative = dot(self.point.gradient, self.direction)
        squared_norm = dot(self.direction, self.direction)
        if not (derivative < 0 < squared_norm):
            return None
        # The magnitude of a negative curvature is still a usable scale for the step.
        curvature = abs(self._estimate_curvature(objective, derivative, squared_norm))
        for _ in range(MAX_REJECTED_STEPS):
            step_length = -derivative / (curvature + self.damping * squared_norm)
            candidate = self._evaluate_point(objective, self.point.weights + step_length * self.direction)
            gain_ratio = self._compute_gain_ratio(candidate, derivative, step_length)
            if gain_ratio > 0.75:
                self.damping = max(self.damping / 4, MIN_DAMPING)
            elif gain_ratio < 0.25:
                self.damping += (curvature / squared_norm + self.damping) * min(1 - gain_ratio, 9)
            if gain_ratio > 0:
                self.step_length = step_length
                self.direction = compute_conjugate_direction(self.direction, self.point.gradient, candidate.gradient)
                return candidate
        return None

    def _estimate_curvature(self, objective: ObjectiveFunction, derivative: float, squared_norm: float) -> float:
        """Estimate d.H d by a forward difference of the gradient, given `derivative` = g.d and `squared_norm` = d.d.

        The finite-difference step is large enough that rounding error does not dominate the difference.
        """
        epsilon = math.sqrt(self.precision * (1 + dot(self.point.weights, self.point.weights)) / squared_norm)
        perturbed = self._evaluate_point(objective, self.point.weights + epsilon * self.direction)
        if not perturbed.is_finite():
            return 0.0
        return (dot(perturbed.gradient, self.direction) - derivative) / epsilon

    def _compute_gain_ratio(self, candidate: Point, derivative: float, step_length: float) -> float:
        """Return the actual decrease of the loss at `candidate`, divided by the decrease that the model predicts.

        A decrease below the rounding error is estimated from the directional derivatives at both ends of the step.
        """
        predicted_decrease = -step_length * derivative / 2
        if not (candidate.is_finite() and predicted_decrease > 0):
            return -math.inf
        decrease = self.point.loss - candidate.loss
        if abs(decrease) < self._rounding_error:
            decrease = -step_length * (derivative + dot(candidate.gradient, self.direction)) / 2
        return decrease / predicted_decrease


def compute_conjugate_direction(direction: Array, previous_gradient: Array, gradient: Array) -> Array:
    """Return beta * `direction` - `gradient`, with the Polak-Ribière beta = g.(g - g_previous) / |g_previous|^2.

    A negative beta is clipped to 0, which restarts the method with steepest descent.
    """
    previous_squared_norm = dot(previous_gradient, previous_gradient)
    beta = 0.0
    if previous_squared_norm:
        beta = max(0.0, dot(gradient, gradient - previous_gradient) / previous_squared_norm)
    return beta * direction - gradient
