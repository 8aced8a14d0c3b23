"""Samples hyperparameters with Optuna. Each call rebuilds the study from the trials, so it has no state to store."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nntrain.errors import ConfigError
from nntrain.rng import make_rng
from nntrain.search.search_space import Point, SearchSpace
from nntrain.search.trial import Trial, to_minimized_score

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
except ImportError:
    raise ConfigError(
        "sampling trials requires Optuna, from the extra nntrain[search]",
        ("sweep", "trials"),
        hint="run `pip install optuna`, or use a grid of lists",
    ) from None

MIN_RANDOM_TRIALS = 4
MAX_RANDOM_TRIALS = 10
MAX_RESAMPLING_ATTEMPTS = 50  # to find a point that no trial has used
SIGNIFICANT_DIGITS = 3  # more would only make the best config harder to read

type Distributions = dict[str, BaseDistribution]


def sample_point(space: SearchSpace, trials: Sequence[Trial], metric: str, seed: int, trial_number: int) -> Point:
    """Return the point of trial `trial_number`: random at first, and then from a tree-structured Parzen estimator.

    `trials` includes the running trials.
    """
    distributions = {key: _make_distribution(space, key) for key in space.dimensions}
    sampler_seed = int(make_rng(seed, "sweep", trial_number).integers(1 << 31))
    random_trial_count = min(MAX_RANDOM_TRIALS, max(MIN_RANDOM_TRIALS, space.trial_count // 4))
    used_points = [trial.point for trial in trials]
    with _suppress_optuna_messages():
        sampler = optuna.samplers.TPESampler(n_startup_trials=random_trial_count, seed=sampler_seed, constant_liar=True)
        study = optuna.create_study(sampler=sampler)
        study.add_trials([_to_optuna_trial(trial, distributions, metric) for trial in trials])
        point = _sample_rounded_point(study, distributions)
        study.sampler = optuna.samplers.RandomSampler(sampler_seed)
        for _ in range(MAX_RESAMPLING_ATTEMPTS):
            if point not in used_points:
                break
            point = _sample_rounded_point(study, distributions)
    return point


@contextmanager
def _suppress_optuna_messages() -> Iterator[None]:
    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(previous_verbosity)


def _make_distribution(space: SearchSpace, key: str) -> BaseDistribution:
    dimension = space.dimensions[key]
    if isinstance(dimension, list):
        return CategoricalDistribution(range(len(dimension)))
    if key in space.integer_keys:
        return IntDistribution(int(dimension.low), int(dimension.high), dimension.log)
    return FloatDistribution(dimension.low, dimension.high, dimension.log)


def _to_optuna_trial(trial: Trial, distributions: Distributions, metric: str) -> optuna.trial.FrozenTrial:
    """Convert `trial`. A diverged or failed trial becomes a pruned trial without any score, which ranks last."""
    state = optuna.trial.TrialState.PRUNED
    value = None
    intermediate_values = {}
    match trial.status:
        case "running":
            state = optuna.trial.TrialState.RUNNING
        case "finished":
            state = optuna.trial.TrialState.COMPLETE
            value = to_minimized_score(metric, trial.score)
        case "pruned":
            intermediate_values = {
                step: to_minimized_score(metric, score) for step, score in enumerate(trial.learning_curve)
            }
    return optuna.trial.create_trial(
        state=state,
        value=value,
        params=trial.point,
        distributions=distributions,
        intermediate_values=intermediate_values,
    )


def _sample_rounded_point(study: optuna.Study, distributions: Distributions) -> Point:
    """Sample a point, and round each float to `SIGNIFICANT_DIGITS` unless that leaves its range."""
    point = dict(study.ask(distributions).params)
    for key, distribution in distributions.items():
        if isinstance(distribution, FloatDistribution):
            rounded = float(f"{point[key]:.{SIGNIFICANT_DIGITS}g}")
            if distribution.low <= rounded <= distribution.high:
                point[key] = rounded
    return point
