"""The hyperparameter search space of a sweep, and the config of each point in it."""

import logging
import math
from contextlib import suppress
from copy import deepcopy
from typing import Any

from nntrain.config.config import Config
from nntrain.config.data import SPLIT_KEYS
from nntrain.config.document import ConfigDocument
from nntrain.config.sweep import MAX_TRIALS, RangeSpec
from nntrain.errors import ConfigError
from nntrain.search.job_config import pin_thread_count
from nntrain.stored_format import Settings

log = logging.getLogger("nntrain")

type Point = dict[str, Any]
"""For each dotted key, an index into its list or a value in its range."""

SHARED_VALIDATION_FRACTION = 0.2
_ROW_SELECTION_KEYS = ("train", "validation", "test", "weights", *SPLIT_KEYS)
_TARGET_KEYS = ("target", "task", "classes", "relabel")
_ROW_PARSING_KEYS = ("header", "sheet", "missing")
_FIXED_DATA_KEYS = frozenset({*_ROW_SELECTION_KEYS, *_TARGET_KEYS, *_ROW_PARSING_KEYS})
_EXAMPLE_BLOCK = "sweep: {space: {optimizer.learning_rate: [0.001, 0.003, 0.01]}}"


class SearchSpace:
    """Validates the `sweep` block of `user_config`, and rejects any key or value with which no trial could run."""

    def __init__(self, document: ConfigDocument, user_config: Config) -> None:
        if user_config.sweep is None:
            raise ConfigError(
                "the config has no search space", ("sweep",), hint=f"add a block such as {_EXAMPLE_BLOCK}"
            )
        self.spec = user_config.sweep
        self.dimensions = self.spec.space
        self._document = deepcopy(document)
        del self._document.values["sweep"]
        self.integer_keys = {key for key in self.dimensions if self._is_integer_range(key)}
        for key in self.dimensions:
            _check_key_is_sweepable(key, user_config)
            self._build_example_configs(key)
        self._ensure_shared_validation_split()
        self.point_count = math.prod(
            len(dimension) if isinstance(dimension, list) else math.inf for dimension in self.dimensions.values()
        )
        if not self.spec.trials:
            self._check_grid_size()
        self.trial_count = int(min(self.spec.trials or self.point_count, self.point_count))

    @property
    def is_grid(self) -> bool:
        return self.trial_count == self.point_count

    def get_grid_point(self, index: int) -> Point:
        """Return the grid point at `index`, in row-major order: the last key changes fastest."""
        point = {}
        for key, values in reversed(self.dimensions.items()):
            assert isinstance(values, list)
            index, point[key] = divmod(index, len(values))
        return point

    def get_settings(self, point: Point) -> Settings:
        """Return the value of each dotted key at `point`."""
        return {
            key: dimension[point[key]] if isinstance(dimension, list) else point[key]
            for key, dimension in self.dimensions.items()
        }

    def build_config(self, overrides: Settings) -> Config:
        """Return the validated config of a trial, with the values of `overrides` set at their dotted keys."""
        document = deepcopy(self._document)
        for key, value in overrides.items():
            location = self._document.get_location(("sweep", "space", key)) or "the config"
            document.set_value(key, deepcopy(value), f"{location}: sweep.space")
        return pin_thread_count(document.validate(Config))

    def _check_grid_size(self) -> None:
        if self.point_count <= MAX_TRIALS:
            return
        if self.point_count == math.inf:
            cause = "a grid search requires lists, but the search space has a range"
        else:
            cause = f"the grid has {self.point_count:,} combinations"
        hint = f"set sweep.trials, or use lists with at most {MAX_TRIALS:,} combinations"
        raise ConfigError(cause, ("sweep", "space"), hint=hint)

    def _ensure_shared_validation_split(self) -> None:
        """Set a default data.validation if the trials would otherwise be scored on different rows."""
        user_validation = self._document.values.get("data", {}).get("validation")
        if user_validation or not any(map(self._is_split_dependent_on, self.dimensions)):
            return
        if user_validation is not None:
            raise ConfigError(
                f"with the value {user_validation}, the trials would be validated on different rows",
                ("data", "validation"),
                hint=f"set it to a fraction, such as {SHARED_VALIDATION_FRACTION}, or to a file",
            )
        log.info(
            "The trials would be validated on different rows, so all use data.validation=%s", SHARED_VALIDATION_FRACTION
        )
        self._document.set_value("data.validation", SHARED_VALIDATION_FRACTION)

    def _is_split_dependent_on(self, key: str) -> bool:
        """Return whether the swept `key` changes the validation split.

        `model.layers`, `optimizer` and `regularizer.weight_decay` can each disable bagging.
        """
        split_settings = {
            (config.requested_bagging, config.model.ensemble, config.model.folds, config.data.validation)
            for config in self._build_example_configs(key)
        }
        return len(split_settings) > 1

    def _build_example_configs(self, key: str) -> list[Config]:
        return [self._build_config_with_value(key, value) for value in self._get_example_values(key)]

    def _build_config_with_value(self, key: str, value: Any) -> Config:
        """Return a valid config in which `key` is `value`, or raise ConfigError.

        A value may depend on another swept key, as a momentum depends on the optimizer type. So the first and the last
        values of the other keys are tried too.
        """
        try:
            return self.build_config({key: value})
        except ConfigError:
            for index in (0, -1):
                other_values = {name: self._get_example_values(name)[index] for name in self.dimensions}
                with suppress(ConfigError):
                    return self.build_config(other_values | {key: value})
            raise

    def _get_example_values(self, key: str) -> list[Any]:
        """Return the values of the swept `key`: all items of a list, or the bounds of a range."""
        dimension = self.dimensions[key]
        return dimension if isinstance(dimension, list) else [dimension.low, dimension.high]

    def _is_integer_range(self, key: str) -> bool:
        """Return whether `key` has a range with integer bounds, and its setting rejects a fractional value."""
        bounds = self.dimensions[key]
        if not isinstance(bounds, RangeSpec) or not bounds.low.is_integer() or not bounds.high.is_integer():
            return False
        return not self._is_valid_value(key, bounds.low + 0.5) and self._is_valid_value(key, bounds.low)

    def _is_valid_value(self, key: str, value: Any) -> bool:
        try:
            self.build_config({key: value})
        except ConfigError:
            return False
        return True


def _check_key_is_sweepable(key: str, user_config: Config) -> None:
    error_key = ("sweep", "space", key)
    block, *nested_names = key.split(".")
    selects_rows = block == "data" and (not nested_names or nested_names[0] in _FIXED_DATA_KEYS)
    if block == "sweep" or selects_rows:
        raise ConfigError(
            f"{key} cannot be swept, because all trials must be scored by the same metric on the same rows",
            error_key,
            hint="set it outside sweep.space",
        )
    test_split = user_config.data.test
    if key == "seed" and isinstance(test_split, float) and test_split:
        raise ConfigError(
            f"the seed selects the test rows of data.test={test_split}, so they would leak into other trials' training",
            error_key,
            hint="set data.test to a file, or use model.restarts",
        )
