"""`FitPlan`: the data splits, resolved config and initial state of a new, warm-started or resumed fit."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from nntrain.config.config import Config
from nntrain.config.data import SPLIT_KEYS
from nntrain.config.data_splits import DataSplits, load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.resolved import ResolvedConfig, dump_settings
from nntrain.model.loading import load_model
from nntrain.model.model import Model
from nntrain.model.warm_start import (
    SourcePreprocessing,
    adapt_to_source,
    choose_pixel_scaling,
    select_initial_weights,
    use_source_backbone,
)
from nntrain.preprocessing.encoder import Encoder
from nntrain.runs.resume import dump_user_settings, resolve_resumed_config, restore_first_choices
from nntrain.runs.run_directory import RunDirectory, find_model
from nntrain.stored_format import BestTrialState, CheckpointState, EnsembleTrainerState, Settings, Weights

if TYPE_CHECKING:
    from nntrain.model.ensemble_trainer import EnsembleTrainer
    from nntrain.model.member_trainer import MemberTrainer
    from nntrain.model.time_limit.guard import DeadlineGuard

log = logging.getLogger("nntrain")


class Workers(Protocol):
    """Trains the networks of a fit in other processes."""

    def configure_workers(self, splits: DataSplits) -> int:
        """Prepare to train on `splits`, and return the number of networks that can train at a time."""

    def train_networks(
        self,
        guard: DeadlineGuard | None,
        trainer: EnsembleTrainer,
        networks: Sequence[MemberTrainer],
        on_poll: Callable[[], None],
    ) -> None:
        """Train `networks` within the time that `guard` has left for their stage."""


class Planner:
    """Reads the data and resolves the config of a fit that has no time limit."""

    def load_splits(self, config: Config, source: Any, source_encoder: Encoder | None = None) -> DataSplits:
        return load_splits(config, source, source_encoder)

    def resolve_config(
        self, config: Config, splits: DataSplits, adapt: Callable[[ResolvedConfig], ResolvedConfig] | None = None
    ) -> ResolvedConfig:
        resolved = resolve_config(config, splits)
        return adapt(resolved) if adapt else resolved

    def build_guard(self, config: ResolvedConfig, splits: DataSplits) -> DeadlineGuard | None:
        return None


@dataclass(eq=False)
class FitPlan:
    config: ResolvedConfig
    splits: DataSplits
    user_config: Config | None = None  # of a new run, before defaults are resolved
    initial_weights: list[Weights] = field(default_factory=list)
    source_preprocessing: SourcePreprocessing = field(default_factory=SourcePreprocessing)
    checkpoint: CheckpointState | None = None  # of the run that this fit resumes
    trial_state: BestTrialState | None = None  # of the sweep trial whose networks this fit reuses
    guard: DeadlineGuard | None = None  # with a time limit
    workers: Workers | None = None

    @property
    def trainer_state(self) -> EnsembleTrainerState | None:
        return self.checkpoint or self.trial_state

    @cached_property
    def settings(self) -> Settings:
        """The contents of config.yaml."""
        return dump_settings(self.config.settings)

    @cached_property
    def first_settings(self) -> Settings:
        """The resolved config with which the run first started."""
        return self.checkpoint["first_config"] if self.checkpoint else self.config.settings.model_dump(mode="json")

    @cached_property
    def user_settings(self) -> Settings | None:
        """The explicitly set settings with which the run first started."""
        if self.checkpoint:
            return self.checkpoint["given"]
        return dump_user_settings(self.user_config) if self.user_config else None


def plan_fit(
    user_config: Config,
    source: Any = None,
    init_from: Path | None = None,
    checkpoint: CheckpointState | None = None,
    *,
    start_time: float | None = None,
    workers: Workers | None = None,
) -> FitPlan:
    """Read the data and resolve `user_config`. `source`, such as a data frame, replaces the training file.

    With a `checkpoint`, `init_from` is not read. training.time_limit counts from the monotonic `start_time`.
    """
    planner = Planner()
    if limit := user_config.training.time_limit:
        from nntrain.runs.timed_plan import TimedPlanner

        planner = TimedPlanner(limit, start_time, workers)
    if checkpoint:
        plan = _plan_resume(planner, user_config, source, checkpoint)
    elif init_from:
        plan = _plan_warm_start(planner, user_config, source, init_from)
    else:
        splits = planner.load_splits(user_config, source)
        plan = FitPlan(planner.resolve_config(user_config, splits), splits, user_config)
    if user_config.data.exposure and not checkpoint:
        from nntrain.config.exposure import apply_head_supports

        plan.splits = apply_head_supports(plan.splits, plan.config)
    return replace(plan, guard=planner.build_guard(plan.config, plan.splits), workers=workers)


def _plan_warm_start(planner: Planner, user_config: Config, source: Any, init_from: Path) -> FitPlan:
    model_path = find_model(init_from)
    model = load_model(model_path)
    preprocessing = SourcePreprocessing.from_encoder(model.encoder, user_config)
    adapted_config = use_source_backbone(preprocessing.apply_to_config(user_config), model)
    splits = planner.load_splits(adapted_config, source, model.encoder)
    preprocessing.pixel_scaling = choose_pixel_scaling(model.encoder, splits.encoder, adapted_config)
    splits = preprocessing.apply_to_splits(splits)
    adapt = partial(adapt_to_source, user_config=user_config, source=model, splits=splits)
    config = planner.resolve_config(adapted_config, splits, adapt)
    initial_weights = select_initial_weights(model, config, splits, str(init_from))
    _warn_about_split_leakage(RunDirectory(model_path.parent), model, config, splits)
    return FitPlan(config, splits, user_config, initial_weights, preprocessing)


def _plan_resume(planner: Planner, user_config: Config, source: Any, checkpoint: CheckpointState) -> FitPlan:
    preprocessing = SourcePreprocessing.from_state_dict(checkpoint["borrowed"])
    adapted_config = preprocessing.apply_to_config(restore_first_choices(user_config, checkpoint))
    splits = preprocessing.apply_to_splits(planner.load_splits(adapted_config, source, preprocessing.table_encoder))
    config = resolve_resumed_config(adapted_config, splits, checkpoint)
    return FitPlan(config, splits, source_preprocessing=preprocessing, checkpoint=checkpoint)


def _warn_about_split_leakage(
    directory: RunDirectory, model: Model, config: ResolvedConfig, splits: DataSplits
) -> None:
    """Warn if this fit holds out rows on which `model` was trained, because it splits the same file differently."""
    record = directory.read_record()
    if "split" not in record or record.get("hashes", {}).get("train") != splits.hashes["train"]:
        return
    data_settings = config.settings.data.model_dump(mode="json")
    source_settings = directory.migrate_settings({"data": record["split"]["data"]})["data"]
    has_other_split = any(data_settings[key] != source_settings.get(key) for key in ("validation", "test", *SPLIT_KEYS))
    fold_count = config.model.folds
    has_other_folds = fold_count != model.spec.folds or (fold_count and config.model.ensemble != model.spec.ensemble)
    if has_other_split or has_other_folds or config.seed != model.seed:
        log.warning(
            "%s was trained on a different split of this file, so held-out metrics may be optimistically biased; "
            "keep its seed, data.validation, data.test, data.split and model.ensemble",
            directory.path,
        )
