"""Chooses the settings that a config omits, so that its fit uses the remaining time. See docs/time-limit.md."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.photos import HEAD_EPOCHS
from nntrain.config.defaults.portfolio import TIERS
from nntrain.config.defaults.resolve import resolve_config, select_default_heads
from nntrain.config.optimizer import FirstOrderSpec, FullBatchSpec
from nntrain.config.resolved import ResolvedConfig
from nntrain.config.training import CutoffsSpec
from nntrain.model.time_limit.cost import SAFETY_FACTOR, FitCost, estimate_cost
from nntrain.model.time_limit.deadline import Deadline
from nntrain.model.time_limit.guard import DeadlineGuard
from nntrain.model.time_limit.throughput import ThroughputProbe

log = logging.getLogger("nntrain")

PLANNED_FRACTION = 0.9  # of the time that remains for training; the rest absorbs checkpoints and noise
BUDGETS = [*(2 ** (exponent / 3) for exponent in range(-7, 0)), *(tier.budget for tier in TIERS)]  # from 0.2
MAX_EPOCH_FACTOR = 10  # on the default of training.epochs
MAX_FINE_TUNING_EPOCHS = 40
FROZEN_REDUCTIONS = {"refit": False, "intermediate_features": 0}  # in the order in which they are applied
MIN_EPOCH_FRACTION = 0.25  # below this part of the default epochs, an ensemble has fewer members instead
MAX_MEMBERS = 20
MAX_ENSEMBLE_WEIGHTS = 20_000_000
MAX_SCORING_FRACTION = 0.1  # of the limit
SCORED_ROW_COUNTS = (20_000, 2000)
MIN_PATIENCE = 10
WARMUP_FRACTION = 0.05  # of the epochs, at most

type ConfigAdapter = Callable[[ResolvedConfig], ResolvedConfig]


class TimeLimitPlanner:
    """Plans fits on `splits` that end before `deadline`. `worker_count` is the concurrency of an executor, if any."""

    def __init__(self, splits: DataSplits, deadline: Deadline, worker_count: int | None = None) -> None:
        self.splits = splits
        self.deadline = deadline
        self.worker_count = worker_count
        self.probe = ThroughputProbe(splits, deadline)

    def plan_config(self, user_config: Config, adapt: ConfigAdapter | None = None) -> ResolvedConfig:
        """Return the resolved `user_config` with the largest cost that ends in time. `adapt` is for a warm start."""
        with_heads = select_default_heads(user_config, self.splits)

        @cache
        def resolve(budget: float, **model_settings: int) -> ResolvedConfig:
            resolved = resolve_config(with_heads.with_model(**model_settings), self.splits, budget)
            return self._sample_scored_rows(adapt(resolved) if adapt else resolved)

        config = resolve(1.0)
        if self._should_freeze_backbone(config, user_config):
            config = self._freeze_backbone(user_config, partial(resolve, 1.0))
        elif user_config.has_automatic_ensemble and config.model.ensemble > 1 and not adapt:
            # With other folds, a warm start would hold out rows that its source has learned.
            config = self._choose_portfolio(user_config, resolve) or self._choose_member_count(config, user_config)
        if user_config.training.epochs is None:
            # A low budget shortens the schedules, which can then use the time that the next budget would exceed.
            default_epochs = _get_epochs(resolve(1.0)) if config.model.portfolio else 1
            config = self._choose_epochs(
                config, user_config, max(self._get_max_epochs(config, user_config), default_epochs)
            )
        cost = self.estimate_cost(config)
        hint = "reduce data.size" if self.splits.encoder.schema.shape else "use a smaller model or fewer rows"
        self.deadline.check_feasible(cost.overhead / SAFETY_FACTOR + cost.mandatory, hint)
        log.info(
            f"Time limit: {self.deadline.limit:g} s, of which {self.deadline.elapsed_seconds:.1f} s have passed "
            f"and {cost.completion:.1f} s are reserved for the calibration, the metrics and the files"
        )
        return config

    def build_guard(self, config: ResolvedConfig) -> DeadlineGuard:
        return DeadlineGuard(self.deadline, self.estimate_cost(config))

    def estimate_cost(self, config: ResolvedConfig) -> FitCost:
        return estimate_cost(config, self.probe, self.worker_count)

    def _ends_in_time(self, config: ResolvedConfig) -> bool:
        cost = self.estimate_cost(config)
        return cost.training <= PLANNED_FRACTION * (self.deadline.remaining_seconds - cost.overhead)

    def _find_largest[T](self, values: Sequence[T], build_config: Callable[[T], ResolvedConfig]) -> ResolvedConfig:
        """Return the config of the last of `values` that ends in time, or else of the first. Their costs ascend."""
        get_config = cache(lambda index: build_config(values[index]))
        affordable_count = bisect_left(range(len(values)), True, key=lambda i: not self._ends_in_time(get_config(i)))
        return get_config(max(affordable_count - 1, 0))

    def _sample_scored_rows(self, config: ResolvedConfig) -> ResolvedConfig:
        """Return `config` with train metrics on a sample, if those of all rows would take too much of the limit."""
        if config.settings.training.cutoffs:
            return config
        options = [config]
        for count in SCORED_ROW_COUNTS:
            if count < len(self.splits.train):
                settings = config.settings.with_training(cutoffs=CutoffsSpec(scored_rows=count))
                options.append(ResolvedConfig.from_settings(settings, self.splits.encoder.targets))
        if len(options) == 1:
            return config
        max_seconds = self.estimate_cost(options[-1]).completion + MAX_SCORING_FRACTION * self.deadline.limit
        return next(option for option in options if self.estimate_cost(option).completion <= max_seconds)

    def _choose_portfolio(
        self, user_config: Config, resolve: Callable[[float], ResolvedConfig]
    ) -> ResolvedConfig | None:
        """Return the default portfolio of the highest budget that ends in time, if any. A large table needs over 1."""
        if user_config.model.portfolio or not resolve(BUDGETS[-1]).model.portfolio:
            return None
        config = self._find_largest(BUDGETS, resolve)
        return config if config.model.portfolio and self._ends_in_time(config) else None

    def _should_freeze_backbone(self, config: ResolvedConfig, user_config: Config) -> bool:
        """Return whether the backbone is frozen, or only fine-tuned by default and too slow for one epoch."""
        is_requested = user_config.model.fine_tune or user_config.augmentation or user_config.training.epochs
        if is_requested or not config.members[0].backbone:
            return False
        return not config.model.fine_tune or not self._ends_in_time(
            self._set_epochs(config, user_config, HEAD_EPOCHS + 1)
        )

    def _freeze_backbone(self, user_config: Config, resolve: Callable[..., ResolvedConfig]) -> ResolvedConfig:
        """Return the config with a frozen backbone, and with as few of `FROZEN_REDUCTIONS` as let it end in time."""
        reductions = [item for item in FROZEN_REDUCTIONS.items() if item[0] not in user_config.model.model_fields_set]
        counts = range(len(reductions), -1, -1)
        return self._find_largest(counts, lambda count: resolve(fine_tune=False, **dict(reductions[:count])))

    def _choose_member_count(self, config: ResolvedConfig, user_config: Config) -> ResolvedConfig:
        """Return `config` with more members if it ends in time, or with fewer if it would train them too briefly.

        The default portfolio, of which no budget ends in time, is replaced by identical members.
        """
        if not user_config.model.portfolio:
            config = self._update_model(config, portfolio=None)

        def set_member_count(base: ResolvedConfig, count: int) -> ResolvedConfig:
            return self._update_model(base, ensemble=count)

        default_count = config.model.ensemble
        if self._ends_in_time(config):
            weight_count = sum(self.probe.get_size(member).parameter_count for member in config.members)
            max_count = min(MAX_MEMBERS, default_count * MAX_ENSEMBLE_WEIGHTS // weight_count)
            counts = range(default_count, max(max_count, default_count) + 1, 2)
            return self._find_largest(counts, partial(set_member_count, config))
        min_epochs = user_config.training.epochs or math.ceil(MIN_EPOCH_FRACTION * _get_epochs(config))
        shortened = self._set_epochs(config, user_config, min_epochs)
        chosen = self._find_largest([*range(2, default_count, 2), default_count], partial(set_member_count, shortened))
        return set_member_count(config, chosen.model.ensemble)

    def _update_model(self, config: ResolvedConfig, **settings: object) -> ResolvedConfig:
        return ResolvedConfig.from_settings(config.settings.with_model(**settings), self.splits.encoder.targets)

    def _choose_epochs(self, config: ResolvedConfig, user_config: Config, max_epochs: int) -> ResolvedConfig:
        if isinstance(config.settings.optimizer, FullBatchSpec):  # it has no schedule, so a cutoff loses nothing
            return self._set_epochs(config, user_config, max_epochs)
        member = config.members[0]
        if member.trains_on_features:
            return config
        min_epochs = min(HEAD_EPOCHS + 1, max_epochs) if member.backbone else 1
        return self._find_largest(range(min_epochs, max_epochs + 1), partial(self._set_epochs, config, user_config))

    def _get_max_epochs(self, config: ResolvedConfig, user_config: Config) -> int:
        """Return the longest schedule that is expected to be at least as accurate as the default one."""
        settings = config.settings
        epochs = _get_epochs(config)
        is_image_model = bool(self.splits.encoder.schema.shape)
        has_tuned_schedule = (user_config.has_automatic_ensemble and not is_image_model) or (
            settings.regularizer.uses_evidence
        )
        if has_tuned_schedule or not (settings.early_stopping or settings.augmentation):
            return epochs
        if config.members[0].backbone:
            return max(epochs, min(MAX_EPOCH_FACTOR * epochs, MAX_FINE_TUNING_EPOCHS))
        return MAX_EPOCH_FACTOR * epochs

    def _set_epochs(self, config: ResolvedConfig, user_config: Config, epochs: int) -> ResolvedConfig:
        """Return `config` with `epochs`. The patience and the warmup follow, unless `user_config` sets them."""
        settings = config.settings.with_training(epochs=epochs)
        stopping = settings.early_stopping
        if stopping and stopping.patience and not (user_config.early_stopping and user_config.early_stopping.patience):
            scaled = math.ceil(stopping.patience * epochs / _get_epochs(config))
            stopping = stopping.model_copy(update={"patience": max(scaled, min(stopping.patience, MIN_PATIENCE))})
        optimizer = settings.optimizer
        has_default_schedule = "schedule" not in user_config.optimizer.model_fields_set
        is_shortened = has_default_schedule and epochs < _get_epochs(config)
        if is_shortened and isinstance(optimizer, FirstOrderSpec) and (schedule := optimizer.schedule):
            warmup = min(schedule.warmup, round(WARMUP_FRACTION * epochs, 2))
            optimizer = optimizer.model_copy(update={"schedule": schedule.model_copy(update={"warmup": warmup})})
        settings = settings.model_copy(update={"early_stopping": stopping, "optimizer": optimizer})
        return ResolvedConfig.from_settings(settings, self.splits.encoder.targets)


def _get_epochs(config: ResolvedConfig) -> int:
    """Return training.epochs, which the candidates of a portfolio multiply by their `epoch_factor`."""
    assert config.settings.training.epochs
    return config.settings.training.epochs
