"""Reads the data and resolves the config of a run with `training.time_limit`."""

from functools import partial
from typing import Any

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits, load_splits
from nntrain.config.resolved import ResolvedConfig
from nntrain.model.time_limit.deadline import Deadline
from nntrain.model.time_limit.guard import DeadlineGuard
from nntrain.model.time_limit.planner import ConfigAdapter, TimeLimitPlanner
from nntrain.preprocessing.encoder import Encoder
from nntrain.runs.plan import Planner, Workers


class TimedPlanner(Planner):
    """Plans a fit that ends `limit` seconds after the monotonic `start_time`."""

    def __init__(self, limit: float, start_time: float | None, workers: Workers | None) -> None:
        self.deadline = Deadline(limit, start_time)
        self.workers = workers
        self._planner: TimeLimitPlanner | None = None

    def load_splits(self, config: Config, source: Any, source_encoder: Encoder | None = None) -> DataSplits:
        return self.deadline.read_data(partial(load_splits, config, source, source_encoder))

    def resolve_config(self, config: Config, splits: DataSplits, adapt: ConfigAdapter | None = None) -> ResolvedConfig:
        return self._get_planner(splits).plan_config(config, adapt)

    def build_guard(self, config: ResolvedConfig, splits: DataSplits) -> DeadlineGuard:
        return self._get_planner(splits).build_guard(config)

    def _get_planner(self, splits: DataSplits) -> TimeLimitPlanner:
        if self._planner is None:
            worker_count = self.workers.configure_workers(splits) if self.workers else None
            self._planner = TimeLimitPlanner(splits, self.deadline, worker_count)
        return self._planner
