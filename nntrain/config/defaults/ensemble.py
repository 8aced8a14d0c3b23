"""The automatic defaults that depend on held-out rows: bagging, folds, calibration and refitting."""

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.data import MAX_VALIDATION_ROWS, needs_refit
from nntrain.config.heads import describe_targets, is_binary
from nntrain.config.model import ModelSpec
from nntrain.data.splits import SplitKeys
from nntrain.dataset import find_unique
from nntrain.errors import ConfigError
from nntrain.heads.targets import Targets
from nntrain.stored_format import Settings

MIN_FOLDS = 5  # with fewer, a member trains on too few rows
MAX_FOLDS = 10  # with more, early stopping has too few validation rows


def is_bagged(user_config: Config, splits: DataSplits) -> bool:
    """Return `user_config.model.bagging` if it is set, or else whether data.validation defaulted to 0 in `splits`."""
    if user_config.model.bagging is not None:
        return user_config.model.bagging
    return user_config.data.validation is None and splits.spec.validation == 0


def choose_ensemble_settings(model: ModelSpec, user_config: Config, splits: DataSplits) -> Settings:
    """Return the resolved `bagging`, `folds`, `calibrate` and `refit` of `model`, which has the defaults applied."""
    user_model = user_config.model
    bagging = is_bagged(user_config, splits)
    has_held_out_rows = bagging or bool(splits.validation)
    _check_threshold(model, splits.encoder.targets)
    if not has_held_out_rows:
        _reject_held_out_settings(user_model)
    if user_model.folds and user_model.bagging is None and not bagging:
        message = f"{user_model.folds} folds require bagging; set model.bagging to true, or remove model.folds"
        raise ConfigError(message, ("model", "folds"))
    refit = model.refit
    if refit is None:
        is_chronological = splits.split_keys.times is not None and not user_config.regularizer.uses_evidence
        refit = is_chronological and needs_refit(user_config.data, splits.spec.validation)
    return {
        "bagging": bagging,
        "folds": _choose_fold_count(model, user_model.folds, splits.split_keys) if bagging else None,
        "calibrate": model.calibrate if has_held_out_rows else False,
        "refit": refit if has_held_out_rows else False,
    }


def choose_train_weight(keys: SplitKeys) -> float | None:
    """Return early_stopping.train_weight: the fraction of new rows that are expected to duplicate a training row.

    No validation row is such a duplicate. The Good-Turing estimate is the fraction of rows that have a copy. If most
    rows have one, the file was probably concatenated with itself, so the weight decreases again.
    """
    if keys.originals is None:
        return None
    copied_fraction = float(np.mean(np.bincount(keys.originals)[keys.originals] > 1))
    return round(min(copied_fraction, 1 - copied_fraction), 2) or None


def _reject_held_out_settings(model: ModelSpec) -> None:
    is_enabled = {
        "calibrate": model.calibrate,
        "portfolio": model.portfolio,
        "refit": model.refit,
        "threshold": model.threshold_objective,
    }
    for name, enabled in is_enabled.items():
        if enabled:
            message = f"`{name}` requires held-out rows; set data.validation to a fraction, or remove model.{name}"
            raise ConfigError(message, ("model", name))


def _choose_fold_count(model: ModelSpec, requested: int | None, keys: SplitKeys) -> int:
    if keys.times is not None:
        cause = "bagging conflicts with a split by time, as a member would be validated on older rows than it trains on"
        hint = "remove model.bagging, or set data.split to random and data.time to null"
        raise ConfigError(cause, ("model", "bagging"), hint=hint)
    unit = "rows" if keys.groups is None else "groups"
    unit_count = keys.row_count if keys.units is None else len(find_unique(keys.units))
    default = max(min(model.ensemble, MAX_FOLDS), MIN_FOLDS, ceil_div(keys.row_count, MAX_VALIDATION_ROWS))
    fold_count = requested or max(2, min(model.folds or default, unit_count))
    if fold_count > unit_count:
        hint = "reduce model.folds" if requested else "set data.validation to 0"
        message = f"{fold_count} folds require at least {fold_count} {unit}, but there are {unit_count}; {hint}"
        raise ConfigError(message, ("model", "folds"))
    return fold_count


def _check_threshold(model: ModelSpec, targets: Targets) -> None:
    key = ("model", "threshold")
    if model.threshold is None:
        return
    binary_count = sum(map(is_binary, targets.by_target))
    if not binary_count:
        raise ConfigError(
            f"a decision threshold requires 2 classes, but {describe_targets(targets.by_target[0])}",
            key,
            hint="remove this setting",
        )
    if (objective := model.threshold_objective) and binary_count > 1:
        cause = f"tuning for {objective[0]!r} requires one target with 2 classes, but there are {binary_count:,}"
        raise ConfigError(cause, key, hint="specify a probability, such as 0.3")
