"""Specs of optimizers and learning rate schedules."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from nntrain.config.base import Spec, expand_type_shorthand
from nntrain.optimizers import schedules
from nntrain.optimizers.first_order import SGD, Adam, Momentum, Optimizer
from nntrain.optimizers.full_batch import FullBatchOptimizer
from nntrain.optimizers.schedules import ReduceOnPlateau, Schedule

Beta = Annotated[float, Field(ge=0, lt=1)]
DecayFactor = Annotated[float, Field(gt=0, le=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
IterationCount = Annotated[int, Field(ge=1, le=20)]


class WarmupSpec(Spec):
    """The learning rate increases linearly during warmup, and is then constant."""

    type: Literal["warmup"]
    warmup: float = Field(1.0, ge=0)
    """The number of epochs over which the learning rate increases from 0."""

    def build(self, learning_rate: float, epochs: int) -> Schedule:
        return Schedule(learning_rate, warmup=self.warmup)


class DecayScheduleSpec(Spec):
    """Base class of the schedules that decay the learning rate after an optional warmup."""

    type: str
    warmup: float = Field(0.0, ge=0)
    """The number of warmup epochs, over which the learning rate increases from 0 before it decays."""


class StepSpec(DecayScheduleSpec):
    """Step decay reduces the learning rate at fixed intervals."""

    type: Literal["step"]
    every: int = Field(30, ge=1)
    """The number of epochs between reductions."""
    factor: DecayFactor = 0.1
    """The factor by which each reduction multiplies the learning rate."""

    def build(self, learning_rate: float, epochs: int) -> Schedule:
        return Schedule(learning_rate, schedules.make_step_decay(self.every, self.factor), self.warmup)


class CosineSpec(DecayScheduleSpec):
    """Cosine annealing decays the learning rate along a half cosine until the last epoch."""

    type: Literal["cosine"]
    final: float = Field(0.0, ge=0, le=1)
    """The learning rate at the last epoch, as a fraction of learning_rate."""

    def build(self, learning_rate: float, epochs: int) -> Schedule:
        return Schedule(learning_rate, schedules.make_cosine_decay(self.warmup, epochs, self.final), self.warmup)


class PlateauSpec(DecayScheduleSpec):
    """The learning rate is reduced when the monitored metric stops improving."""

    type: Literal["plateau"]
    patience: int = Field(5, ge=1)
    """The number of epochs without improvement before a reduction. The monitored metric is that of early stopping, or
    else the loss."""
    factor: DecayFactor = 0.5
    """The factor by which each reduction multiplies the learning rate."""

    def build(self, learning_rate: float, epochs: int) -> Schedule:
        return Schedule(learning_rate, warmup=self.warmup, plateau=ReduceOnPlateau(self.patience, self.factor))


ScheduleSpec = Annotated[WarmupSpec | StepSpec | CosineSpec | PlateauSpec, Field(discriminator="type")]


class FirstOrderSpec(Spec):
    """Base class of the first-order optimizers, which have a learning rate and train on minibatches."""

    type: str
    learning_rate: PositiveFloat
    schedule: ScheduleSpec | None = None
    """The learning rate schedule. By default the learning rate is constant."""
    clip_norm: PositiveFloat | None = None
    """Gradient clipping: the maximum L2 norm of the gradient, applied before weight decay is added."""
    rate_factors: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """Learning rate multipliers for parameter arrays, by glob pattern: {"*.bias": 0.1}."""

    @field_validator("schedule", mode="before")
    @classmethod
    def _expand_schedule_shorthand(cls, schedule: Any) -> Any:
        return expand_type_shorthand(schedule)

    def build(self) -> Optimizer:
        raise NotImplementedError

    def build_schedule(self, epochs: int) -> Schedule:
        return self.schedule.build(self.learning_rate, epochs) if self.schedule else Schedule(self.learning_rate)


class SgdSpec(FirstOrderSpec):
    """Stochastic gradient descent (SGD) without momentum."""

    type: Literal["sgd"]
    learning_rate: PositiveFloat = 0.01
    """The learning rate, which multiplies the gradient."""

    def build(self) -> Optimizer:
        return SGD()


class MomentumSpec(FirstOrderSpec):
    """SGD with momentum, which steps along an exponential moving average of the gradients."""

    type: Literal["momentum"]
    learning_rate: PositiveFloat = 0.1
    """The learning rate, which multiplies the moving average. The equivalent learning rate in PyTorch is
    learning_rate x (1 - momentum)."""
    momentum: Beta = 0.9
    """The decay rate of the exponential moving average of the gradients."""
    nesterov: bool = False
    """Use Nesterov momentum."""

    def build(self) -> Optimizer:
        return Momentum(self.momentum, self.nesterov)


class BaseAdamSpec(FirstOrderSpec):
    """Base class of the optimizers that have Adam's moving averages."""

    beta1: Beta = 0.9
    """The decay rate of the first moment estimate, the moving average of the gradients."""
    beta2: Beta = 0.999
    """The decay rate of the second moment estimate, the moving average of the squared gradients."""
    epsilon: float = Field(1e-8, ge=1e-30)
    """The term added to the square root of the second moment, for numerical stability."""

    def build(self) -> Optimizer:
        return Adam(self.beta1, self.beta2, self.epsilon, decoupled=has_decoupled_decay(self))


class AdamSpec(BaseAdamSpec):
    """Adam. adam adds decay x weight to the gradient (an L2 penalty). adamw uses decoupled weight decay, which shrinks
    the weights by learning rate x decay."""

    type: Literal["adam", "adamw"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    """The learning rate, which is approximately the maximum change of a weight in one step."""


class MuonSpec(BaseAdamSpec):
    """Muon orthogonalizes the update of each hidden layer's weight matrix, and uses adamw for the other parameters."""

    type: Literal["muon"]
    learning_rate: PositiveFloat = 5e-3
    """The learning rate of adamw. The root mean square of a matrix's update is 0.2 x learning_rate."""
    iterations: IterationCount = 3
    """The number of Newton-Schulz iterations, each of which costs three matrix products for each layer and step."""


class FullBatchSpec(Spec):
    """Base class of the optimizers that have no learning rate. An epoch is one iteration on all training rows."""

    type: str
    tolerance: float = Field(1e-10, ge=0, lt=1)
    """The convergence tolerance. Training stops when the maximum absolute gradient entry, or the relative decrease of
    the loss, does not exceed it."""
    after: Annotated[SgdSpec | MomentumSpec | AdamSpec | MuonSpec, Field(discriminator="type")] | None = None
    """A first-order optimizer, such as adam, to run before the full-batch optimizer."""
    after_epochs: int = Field(100, ge=1)
    """The number of epochs, out of training.epochs, for which the `after` optimizer runs."""

    @field_validator("after", mode="before")
    @classmethod
    def _expand_after_shorthand(cls, optimizer: Any) -> Any:
        return expand_type_shorthand(optimizer)

    @model_validator(mode="before")
    @classmethod
    def _reject_first_order_settings(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        for name in settings:
            if name != "type" and name in FirstOrderSpec.model_fields:
                raise ValueError(
                    f"{settings.get('type')} computes its step size and does not accept `{name}`; remove `{name}`"
                )
        return settings

    def build(self, dtype: np.dtype) -> FullBatchOptimizer:
        raise NotImplementedError


class LbfgsSpec(FullBatchSpec):
    """Full-batch limited-memory BFGS (L-BFGS)."""

    type: Literal["lbfgs"]
    memory: int = Field(20, ge=1, le=1000)
    """The history size: the number of past updates that approximate the inverse Hessian. Each update takes 16 bytes per
    parameter."""

    def build(self, dtype: np.dtype) -> FullBatchOptimizer:
        from nntrain.optimizers.lbfgs import LBFGS

        return LBFGS(self.memory, self.tolerance, float(np.finfo(dtype).eps))


class ConjugateSpec(FullBatchSpec):
    """Full-batch conjugate gradients. cg uses a line search, and scg (Møller's scaled conjugate gradients) does not."""

    type: Literal["cg", "scg"]

    def build(self, dtype: np.dtype) -> FullBatchOptimizer:
        from nntrain.optimizers.conjugate_gradient import ConjugateGradients, ScaledConjugateGradients

        optimizer_class = ConjugateGradients if self.type == "cg" else ScaledConjugateGradients
        return optimizer_class(self.tolerance, float(np.finfo(dtype).eps))


def has_decoupled_decay(optimizer: FirstOrderSpec | FullBatchSpec) -> bool:
    """Return whether weight decay shrinks the weights directly, instead of being a term of the objective."""
    return optimizer.type in ("adamw", "muon")


def _get_optimizer_type(optimizer: Any) -> Any:
    """Return the union tag of `optimizer`. A mapping without `type` configures the default optimizer, Adam."""
    return optimizer.get("type", "adam") if isinstance(optimizer, dict) else getattr(optimizer, "type", None)


OptimizerSpec = Annotated[
    Annotated[SgdSpec, Tag("sgd")]
    | Annotated[MomentumSpec, Tag("momentum")]
    | Annotated[AdamSpec, Tag("adam")]
    | Annotated[AdamSpec, Tag("adamw")]
    | Annotated[MuonSpec, Tag("muon")]
    | Annotated[LbfgsSpec, Tag("lbfgs")]
    | Annotated[ConjugateSpec, Tag("cg")]
    | Annotated[ConjugateSpec, Tag("scg")],
    Discriminator(_get_optimizer_type),
]
