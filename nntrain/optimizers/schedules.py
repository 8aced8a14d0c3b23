"""Learning-rate schedules. Time is measured in completed epochs, and may be fractional."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from nntrain.dataset import Array
from nntrain.stored_format import PlateauState

type DecayFunction = Callable[[Array], Array]
"""Maps times, in epochs, to multipliers of the learning rate."""

MIN_DECAY_EPOCHS = 1e-9


def make_step_decay(interval: float, factor: float) -> DecayFunction:
    """Return a decay that multiplies the learning rate by `factor` every `interval` epochs."""
    return lambda epochs: factor ** (epochs // interval)


def make_cosine_decay(start_epoch: float, end_epoch: float, final_multiplier: float) -> DecayFunction:
    """Return a cosine annealing decay from 1 at `start_epoch` to `final_multiplier` at `end_epoch`."""
    decay_epochs = max(end_epoch - start_epoch, MIN_DECAY_EPOCHS)

    def compute_multipliers(epochs: Array) -> Array:
        progress = np.clip((epochs - start_epoch) / decay_epochs, 0, 1)
        return final_multiplier + (1 - final_multiplier) * (1 + np.cos(np.pi * progress)) / 2

    return compute_multipliers


@dataclass
class ReduceOnPlateau:
    """Scales the learning-rate `multiplier` by `factor` whenever the score has not improved for `patience` epochs."""

    patience: int
    factor: float
    best_score: float = math.inf
    epochs_without_improvement: int = 0
    multiplier: float = 1.0

    def observe_score(self, score: float) -> None:
        """Record the `score` of an epoch. Lower is better."""
        if score < self.best_score:
            self.best_score = score
            self.epochs_without_improvement = 0
        else:
            self.epochs_without_improvement += 1
        if self.epochs_without_improvement >= self.patience:
            self.epochs_without_improvement = 0
            self.multiplier *= self.factor

    def state_dict(self) -> PlateauState:
        return {
            "patience": self.patience,
            "factor": self.factor,
            "best": self.best_score,
            "waited": self.epochs_without_improvement,
            "level": self.multiplier,
        }

    @classmethod
    def from_state_dict(cls, state: PlateauState) -> Self:
        return cls(
            patience=state["patience"],
            factor=state["factor"],
            best_score=state["best"],
            epochs_without_improvement=state["waited"],
            multiplier=state["level"],
        )


@dataclass
class Schedule:
    """The base `learning_rate`, scaled by `decay`, by `plateau` and by a linear warmup."""

    learning_rate: float
    decay: DecayFunction = field(default=np.ones_like)
    warmup: float = 0  # in epochs
    plateau: ReduceOnPlateau | None = None

    def compute_rates(self, boundaries: Array) -> Array:
        """Return the learning rate of each step. Step i runs from epoch `boundaries[i]` to `boundaries[i + 1]`."""
        plateau_multiplier = self.plateau.multiplier if self.plateau else 1.0
        learning_rates = self.learning_rate * plateau_multiplier * self.decay(boundaries[:-1])
        if boundaries[0] < self.warmup:
            return learning_rates * np.minimum(boundaries[1:] / self.warmup, 1)
        return learning_rates
