"""Specs of the `sweep` section: the hyperparameter search space, the objective metric and pruning."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from nntrain.config.base import Spec

MAX_TRIALS = 10_000


class RangeSpec(Spec):
    low: float
    """The lower bound, inclusive. An integer setting is sampled as integers."""
    high: float
    """The upper bound, inclusive."""
    log: bool = False
    """Sample on a logarithmic scale, as is usual for learning rates, weight decays and layer sizes."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(
                f"`low` ({self.low:g}) must be less than `high` ({self.high:g}); "
                "for a single value, write a list such as [0.1]"
            )
        if self.log and self.low <= 0:
            raise ValueError(
                f"a logarithmic range requires a positive `low`, not {self.low:g}; use a small value such as 1e-6"
            )
        return self


class SweepSpec(Spec):
    space: dict[str, Annotated[list[Any], Field(min_length=1)] | RangeSpec] = Field(min_length=1)
    """The hyperparameter search space: for each dotted key, a list of values or a range such as
    {low: 1e-4, high: 1e-1, log: true}."""
    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    """The number of trials that Optuna samples. By default, a grid search runs every combination of the lists."""
    metric: str | None = None
    """The validation metric that ranks the trials. By default log_loss for classification, rmse for regression, nll
    for a Gaussian mixture and accuracy for a perceptron."""
    prune: bool | None = None
    """Median pruning: stop a trial that scores worse than the median of the completed trials. By default enabled only
    if `trials` is set."""
