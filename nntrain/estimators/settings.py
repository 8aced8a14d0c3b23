"""Converts the parameters of an estimator to the settings of a config."""

import os
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from nntrain.config.document import ConfigDocument
from nntrain.config.loading import convert_to_yaml_types, load_document
from nntrain.errors import ConfigError
from nntrain.resources import get_core_count

SEED_COUNT = 2**32  # of the seeds that are drawn from a generator

# The parameters whose value is that of a config key. `optimizer` precedes the keys inside its block.
CONFIG_KEY_BY_PARAMETER = {
    "output": "model.output",
    "threshold": "model.threshold",
    "ensemble": "model.ensemble",
    "optimizer": "optimizer.type",
    "learning_rate": "optimizer.learning_rate",
    "weight_decay": "regularizer.weight_decay",
    "epochs": "training.epochs",
    "batch_size": "training.batch_size",
    "time_limit": "training.time_limit",
    "validation_fraction": "data.validation",
}


def build_document(parameters: Mapping[str, Any]) -> ConfigDocument:
    """Return the settings in `parameters["config"]`, overridden by each of the other `parameters` that is not None."""
    document = _load_config(parameters["config"])
    for name, key, value in _iter_overrides(parameters, document):
        document.set_value(key, convert_to_yaml_types(value, (key,)), f"parameter {name}")
    return document


def _load_config(config: Any) -> ConfigDocument:
    """Load `config`: None, the path of a YAML file, or a mapping whose top-level keys may be dotted."""
    if not isinstance(config, Mapping):
        return load_document({} if config is None else config)
    overrides = {key: value for key, value in config.items() if "." in str(key)}
    return load_document({key: value for key, value in config.items() if key not in overrides}, overrides)


def _iter_overrides(parameters: Mapping[str, Any], document: ConfigDocument) -> Iterator[tuple[str, str, Any]]:
    """Yield the parameter name, the dotted config key and the value of each setting that `parameters` specify."""
    for name, key in CONFIG_KEY_BY_PARAMETER.items():
        if parameters.get(name) is not None:
            yield name, key, parameters[name]
    if (layers := _build_layers(parameters)) is not None:
        yield "hidden_layer_sizes", "model.layers", layers
    match parameters["early_stopping"]:
        case None:
            pass
        case False | np.False_:
            yield "early_stopping", "early_stopping", None
        case True | np.True_:
            yield "early_stopping", "early_stopping", document.values.get("early_stopping") or {}
        case value:
            raise ConfigError(f"early_stopping must be True, False or None, not {value!r}")
    if (thread_count := _choose_thread_count(parameters["n_jobs"], document)) is not None:
        yield "n_jobs", "training.threads", thread_count
    if (random_state := parameters["random_state"]) is not None:
        is_generator = isinstance(random_state, np.random.RandomState | np.random.Generator)
        yield "random_state", "seed", int(random_state.random() * SEED_COUNT) if is_generator else random_state


def _build_layers(parameters: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Return `model.layers` for `hidden_layer_sizes`, `activation` and `dropout`, or None for the default layers."""
    sizes = parameters["hidden_layer_sizes"]
    options = {name: parameters[name] for name in ("activation", "dropout") if parameters[name] is not None}
    if sizes is None:
        for name in options:
            raise ConfigError(
                f"{name} applies to the layers of hidden_layer_sizes, which is None",
                hint=f"set hidden_layer_sizes, such as (128, 128), or set {name} to None",
            )
        return None
    return [{"type": "dense", "units": units, **options} for units in (sizes if np.iterable(sizes) else [sizes])]


def _choose_thread_count(n_jobs: Any, document: ConfigDocument) -> Any:
    """Return `training.threads` for `n_jobs`, where -1 is all cores, or None to leave that key unchanged.

    By default, OMP_NUM_THREADS is the limit. joblib sets it in its workers, so that they share the cores.
    """
    if n_jobs is not None:
        return max(1, get_core_count() + 1 + int(n_jobs)) if isinstance(n_jobs, Integral) and n_jobs < 0 else n_jobs
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and 0 < int(limit) < get_core_count() and get_setting(document, "training", "threads") is None:
        return int(limit)
    return None


def get_setting(document: ConfigDocument, block_name: str, name: str) -> Any:
    """Return the unvalidated value of the key `name` in the block `block_name`, or None if it is not set."""
    block = document.values.get(block_name)
    return block.get(name) if isinstance(block, dict) else None
