"""The record of one trial of a sweep."""

import math
from dataclasses import dataclass, field
from typing import Self, TypedDict

from nntrain.metrics.base import is_higher_better
from nntrain.search.search_space import Point
from nntrain.stored_format import Metrics, Settings, TrialState, TrialStatus


class TrialSummary(TypedDict):
    """An item of `trials` in sweep.json."""

    trial: int
    settings: Settings
    state: TrialStatus
    score: float | None
    epochs: int | None
    seconds: float | None
    validation: Metrics | None
    estimated: bool
    curve: list[float]
    message: str | None


@dataclass(frozen=True)
class Trial:
    number: int  # one-based
    point: Point
    settings: Settings  # the value of each swept key
    status: TrialStatus = "running"
    score: float | None = None  # the sweep's metric
    epochs: int | None = None
    seconds: float | None = None
    validation_metrics: Metrics | None = None
    has_estimated_metrics: bool = False  # see `ModelState.estimated`
    learning_curve: list[float] = field(default_factory=list)  # the best score so far, at each milestone reached
    error_message: str | None = None

    def to_summary(self) -> TrialSummary:
        return {
            "trial": self.number,
            "settings": self.settings,
            "state": self.status,
            "score": self.score,
            "epochs": self.epochs,
            "seconds": self.seconds,
            "validation": self.validation_metrics,
            "estimated": self.has_estimated_metrics,
            "curve": self.learning_curve,
            "message": self.error_message,
        }

    def state_dict(self) -> TrialState:
        return {**self.to_summary(), "point": self.point}

    @classmethod
    def from_state_dict(cls, state: TrialState) -> Self:
        return cls(
            number=state["trial"],
            point=state["point"],
            settings=state["settings"],
            status=state["state"],
            score=state["score"],
            epochs=state["epochs"],
            seconds=state["seconds"],
            validation_metrics=state["validation"],
            has_estimated_metrics=state["estimated"],
            learning_curve=state["curve"],
            error_message=state["message"],
        )


def to_minimized_score(metric: str, value: float | None) -> float:
    """Return `value`, negated if a higher `metric` is better, or infinity for None. It is its own inverse."""
    if value is None:
        return math.inf
    return -value if is_higher_better(metric) else value


def get_logged_metric(metric: str) -> str:
    """Return the name under which the history logs `metric`. Before calibration, the log loss is the loss."""
    return "loss" if metric == "log_loss" else metric
