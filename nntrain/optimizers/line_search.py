"""A line search that finds a step length satisfying the Wolfe conditions by cubic interpolation.

SciPy's line search takes 0.3 s to import, and fails when the decrease of the loss is below float32 rounding error. In
that case this implementation relies on the directional derivative, as the Hager-Zhang line search does.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from nntrain.dataset import Array
from nntrain.optimizers.full_batch import Point, dot

SUFFICIENT_DECREASE = 1e-4  # c1 in the Armijo condition
MAX_TRIAL_COUNT = 25
MIN_RELATIVE_BRACKET_WIDTH = 1e-3


class TrialStep(NamedTuple):
    """The `point` at `step_length` along the search direction, and the directional `derivative` at that point."""

    step_length: float
    derivative: float
    point: Point


def find_wolfe_step(
    evaluate_point: Callable[[Array], Point],
    start: Point,
    direction: Array,
    initial_step_length: float,
    rounding_error: float,
    derivative_bounds: tuple[float, float],
) -> TrialStep | None:
    """Search from `start` along `direction` for a step that satisfies the Wolfe conditions.

    The loss must decrease sufficiently, up to `rounding_error`, and the directional derivative divided by its magnitude
    at `start` must lie within `derivative_bounds`. If no trial satisfies both, return the trial with the lowest loss,
    or None if no trial improved on `start`.
    """
    origin = TrialStep(0.0, dot(start.gradient, direction), start)
    if not origin.derivative < 0:
        return None
    min_ratio, max_ratio = derivative_bounds
    low = previous_low = origin
    high: TrialStep | None = None  # once set, `low` and `high` bracket a minimum
    step_length = initial_step_length
    for _ in range(MAX_TRIAL_COUNT):
        point = evaluate_point(start.weights + step_length * direction)
        trial = TrialStep(step_length, dot(point.gradient, direction), point)
        armijo_bound = start.loss + SUFFICIENT_DECREASE * step_length * origin.derivative
        max_loss = min(armijo_bound, low.point.loss) + rounding_error
        if not (point.loss <= max_loss and math.isfinite(point.loss + trial.derivative)):
            high = trial
        elif min_ratio <= trial.derivative / -origin.derivative <= max_ratio:
            return trial
        else:
            if trial.derivative * (trial.step_length - low.step_length) > 0:
                high = low
            previous_low = low
            low = trial
        if high is None:
            estimate = _find_cubic_minimum(previous_low, low, rounding_error)
            step_length = _clip_estimate(estimate, 1.5 * step_length, 10 * step_length, default=4 * step_length)
        elif abs(high.step_length - low.step_length) > MIN_RELATIVE_BRACKET_WIDTH * low.step_length:
            step_length = _interpolate_step_length(low, high, rounding_error)
        else:  # a non-differentiable point, where the derivative jumps across `derivative_bounds`
            break
    return low if low.point.loss < start.loss else None


def _interpolate_step_length(low: TrialStep, high: TrialStep, rounding_error: float) -> float:
    """Return the next step length between `low` and `high`, with a margin from both so that the bracket shrinks."""
    width = high.step_length - low.step_length
    near_low = low.step_length + 0.05 * width
    if not math.isfinite(high.point.loss + high.derivative):
        return near_low
    midpoint = low.step_length + 0.5 * width
    near_high = low.step_length + 0.9 * width
    estimate = _find_cubic_minimum(low, high, rounding_error)
    return _clip_estimate(estimate, min(near_low, near_high), max(near_low, near_high), default=midpoint)


def _clip_estimate(estimate: float | None, lower_bound: float, upper_bound: float, default: float) -> float:
    """Return `estimate` clipped to [`lower_bound`, `upper_bound`], or `default` if it is None or not finite."""
    if estimate is None or not math.isfinite(estimate):
        return default
    return min(max(estimate, lower_bound), upper_bound)


def _find_cubic_minimum(first: TrialStep, second: TrialStep, rounding_error: float) -> float | None:
    """Return the step length that minimizes the cubic Hermite interpolant of `first` and `second`, if one exists."""
    width = second.step_length - first.step_length
    loss_change = second.point.loss - first.point.loss
    if abs(loss_change) > 10 * rounding_error:
        mean_derivative = loss_change / width
    else:  # `loss_change` is mostly rounding error, so fit a quadratic to the two derivatives alone
        mean_derivative = (first.derivative + second.derivative) / 2
    d1 = first.derivative + second.derivative - 3 * mean_derivative
    discriminant = d1 * d1 - first.derivative * second.derivative
    if not discriminant >= 0:
        return None
    d2 = math.copysign(math.sqrt(discriminant), width)
    denominator = second.derivative - first.derivative + 2 * d2
    if denominator == 0:
        return None
    return second.step_length - width * (second.derivative + d2 - d1) / denominator
