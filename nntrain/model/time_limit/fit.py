"""Fits a model in memory within a time limit, for an estimator, a fold or a trial."""

from collections.abc import Sequence

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.model.callbacks import Callback
from nntrain.model.fit import fit_model
from nntrain.model.model import Model
from nntrain.model.time_limit.deadline import Deadline
from nntrain.model.time_limit.planner import TimeLimitPlanner


def fit_before_deadline(
    user_config: Config,
    splits: DataSplits,
    deadline: Deadline,
    callbacks: Sequence[Callback] = (),
    skip_refit: bool = False,
) -> tuple[Model, Config]:
    """Plan and fit `user_config`, and return the model with the resolved settings that repeat it."""
    planner = TimeLimitPlanner(splits, deadline)
    config = planner.plan_config(user_config)
    guard = planner.build_guard(config)
    model = fit_model(config, splits, [*callbacks, guard], skip_refit=skip_refit)
    return model, guard.executed_settings
