"""First-order optimizers, as rules that return the new value of one SIMD vector of weights.

The kernels of `optimizers.updates` inline a rule. Every rule takes the same arguments:

    weight, gradient  the current weights, and their clipped gradient without weight decay
    moments           (len(moment_names), vectors) the optimizer's state, of which the rule updates the column `index`
    coefficients      (COEFFICIENT_COUNT, 1) the step's values of `compute_coefficients`, broadcast to vectors
    weight_decay      the weight decay of the parameter
    multiplier        the learning rate multiplier of the parameter
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import Vector, Vectors, inline, sqrt
from nntrain.engine.tape import Kernel

# Indices into `coefficients`.
STEP_SIZE = 0
MOMENTUM_ONE_MINUS_BETA = 1
MOMENTUM_NESTEROV_WEIGHT = 2
ADAM_EPSILON = 1
ADAM_ONE_MINUS_BETA1 = 2
ADAM_ONE_MINUS_BETA2 = 3
ADAM_COUPLED_DECAY = 4
ADAM_DECOUPLED_DECAY = 5
COEFFICIENT_COUNT = 6

# Rows of `moments`.
FIRST_MOMENT = 0
SECOND_MOMENT = 1

type Coefficients = dict[int, Array | float]
"""The coefficients by index. Each is an array with one value for each step, or a constant."""


class Optimizer(Protocol):
    @property
    def moment_names(self) -> tuple[str, ...]:
        """The names of the rows of `moments`, which are also their keys in a checkpoint."""

    @property
    def update_rule(self) -> Kernel: ...

    def compute_coefficients(self, learning_rates: Array, step_numbers: Array) -> Coefficients:
        """Return the rule's coefficients for the steps with these `learning_rates` and 1-based `step_numbers`."""


@inline
def apply_sgd_update(
    weight: Vector,
    gradient: Vector,
    moments: Vectors,
    index: int,
    coefficients: Vectors,
    weight_decay: float,
    multiplier: float,
) -> Vector:
    return weight - coefficients[STEP_SIZE, 0] * multiplier * (gradient + weight_decay * weight)


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent: w -= learning_rate g."""

    moment_names: ClassVar = ()
    update_rule = staticmethod(apply_sgd_update)

    def compute_coefficients(self, learning_rates: Array, step_numbers: Array) -> Coefficients:
        return {STEP_SIZE: learning_rates}


@inline
def apply_momentum_update(
    weight: Vector,
    gradient: Vector,
    moments: Vectors,
    index: int,
    coefficients: Vectors,
    weight_decay: float,
    multiplier: float,
) -> Vector:
    gradient += weight_decay * weight
    velocity = moments[FIRST_MOMENT, index]
    velocity += coefficients[MOMENTUM_ONE_MINUS_BETA, 0] * (gradient - velocity)
    moments[FIRST_MOMENT, index] = velocity
    direction = velocity + coefficients[MOMENTUM_NESTEROV_WEIGHT, 0] * (gradient - velocity)
    return weight - coefficients[STEP_SIZE, 0] * multiplier * direction


@dataclass(frozen=True)
class Momentum:
    """SGD with momentum: v = beta v + (1 - beta) g, then w -= learning_rate v.

    With `nesterov`, the update is w -= learning_rate (beta v + (1 - beta) g).
    """

    beta: float
    nesterov: bool
    moment_names: ClassVar = ("velocity",)
    update_rule = staticmethod(apply_momentum_update)

    def compute_coefficients(self, learning_rates: Array, step_numbers: Array) -> Coefficients:
        return {
            STEP_SIZE: learning_rates,
            MOMENTUM_ONE_MINUS_BETA: 1 - self.beta,
            MOMENTUM_NESTEROV_WEIGHT: 1 - self.beta if self.nesterov else 0.0,
        }


@inline
def apply_adam_update(
    weight: Vector,
    gradient: Vector,
    moments: Vectors,
    index: int,
    coefficients: Vectors,
    weight_decay: float,
    multiplier: float,
) -> Vector:
    gradient += coefficients[ADAM_COUPLED_DECAY, 0] * weight_decay * weight
    mean = moments[FIRST_MOMENT, index]
    mean_square = moments[SECOND_MOMENT, index]
    mean += coefficients[ADAM_ONE_MINUS_BETA1, 0] * (gradient - mean)
    mean_square += coefficients[ADAM_ONE_MINUS_BETA2, 0] * (gradient * gradient - mean_square)
    moments[FIRST_MOMENT, index] = mean
    moments[SECOND_MOMENT, index] = mean_square
    adaptive_step = coefficients[STEP_SIZE, 0] * multiplier * mean / (sqrt(mean_square) + coefficients[ADAM_EPSILON, 0])
    return weight - (coefficients[ADAM_DECOUPLED_DECAY, 0] * multiplier * weight_decay * weight + adaptive_step)


@dataclass(frozen=True)
class Adam:
    """Adam: w -= learning_rate m / (sqrt(v) + epsilon), with m and v the bias-corrected moving averages of g and g^2.

    With `decoupled` (AdamW), weight decay subtracts learning_rate * weight_decay * w instead of being added to g.
    """

    beta1: float
    beta2: float
    epsilon: float
    decoupled: bool
    moment_names: ClassVar = ("mean", "square")
    update_rule = staticmethod(apply_adam_update)

    def compute_coefficients(self, learning_rates: Array, step_numbers: Array) -> Coefficients:
        """Fold both bias corrections into the step size and epsilon, so that the rule uses the raw moments."""
        bias_correction1 = 1 - self.beta1**step_numbers
        bias_correction2_sqrt = np.sqrt(1 - self.beta2**step_numbers)
        return {
            STEP_SIZE: learning_rates * bias_correction2_sqrt / bias_correction1,
            ADAM_EPSILON: self.epsilon * bias_correction2_sqrt,
            ADAM_ONE_MINUS_BETA1: 1 - self.beta1,
            ADAM_ONE_MINUS_BETA2: 1 - self.beta2,
            ADAM_COUPLED_DECAY: 0.0 if self.decoupled else 1.0,
            ADAM_DECOUPLED_DECAY: learning_rates if self.decoupled else 0.0,
        }
