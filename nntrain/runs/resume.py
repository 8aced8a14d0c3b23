"""Checks that a config and its data match a checkpoint, and resolves the config to resume with."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nntrain.config.config import Config
from nntrain.config.data import PATH_KEYS
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.resolved import ResolvedConfig
from nntrain.config.yaml_io import dump_inline
from nntrain.errors import ConfigError, DataError, Key
from nntrain.stored_format import FILE_PLACEHOLDER, CheckpointState, DataHashes, Settings

log = logging.getLogger("nntrain")

MUTABLE_TRAINING_KEYS = ("epochs", "threads", "checkpoint_seconds", "time_limit", "cutoffs")
MAX_VALUE_LENGTH = 80  # in an error message
_HINT = "revert the change, or omit --resume to start a new run"


def dump_user_settings(config: Config) -> Settings:
    """Return the explicitly set settings of `config`, without file paths and other keys that may change on resume."""
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"sweep", "diagnosis"})
    settings["data"] |= {key: FILE_PLACEHOLDER for key in PATH_KEYS if isinstance(getattr(config.data, key), Path)}
    if _is_backbone_directory(config.model.backbone):
        settings["model"]["backbone"] = FILE_PLACEHOLDER
    training = {key: value for key, value in settings.get("training", {}).items() if key not in MUTABLE_TRAINING_KEYS}
    return settings | {"training": training}


def restore_first_choices(user_config: Config, checkpoint: CheckpointState) -> Config:
    """Return the first resolved config in `checkpoint` if `user_config` is unchanged, and otherwise `user_config`.

    This preserves the run's defaults, which may differ from those of this version.
    """
    if dump_user_settings(user_config) != checkpoint["given"]:
        return user_config
    first = _load_first_config(checkpoint)
    file_keys = [key for key in PATH_KEYS if isinstance(getattr(first.data, key), Path)]
    # The classes of a file are inferred again. Those of a directory distinguish class directories from splits.
    class_keys = [] if user_config.data.train.is_dir() else ["classes"]
    first = first.with_data(**{key: getattr(user_config.data, key) for key in (*file_keys, *class_keys)})
    if _is_backbone_directory(user_config.model.backbone):
        first = first.with_model(backbone=user_config.model.backbone)
    first = first.with_training(**{key: getattr(user_config.training, key) for key in MUTABLE_TRAINING_KEYS})
    return first.model_copy(update={"diagnosis": user_config.diagnosis})


def resolve_resumed_config(user_config: Config, splits: DataSplits, checkpoint: CheckpointState) -> ResolvedConfig:
    """Resolve `user_config` with the first epoch count in `checkpoint`, so that derived defaults do not change.

    An example is `early_stopping.patience`. The new values of `MUTABLE_TRAINING_KEYS` are applied afterwards.
    """
    first = _load_first_config(checkpoint).model_dump(mode="json")
    edits = _iter_differences(checkpoint["given"] or {}, dump_user_settings(user_config))
    edited_blocks = [str(key[0]) for key, _, _ in edits]
    first = {name: first.get(name) for name in edited_blocks} | first  # so that an error names an edited block first
    first_training = {key: first["training"][key] for key in MUTABLE_TRAINING_KEYS}
    settings = resolve_config(user_config.with_training(**first_training), splits).settings
    check_unchanged(first, settings.model_dump(mode="json"), checkpoint["hashes"], splits.hashes)
    previous = checkpoint["training"]
    epochs = user_config.training.epochs or previous["epochs"]
    threads = user_config.training.threads or previous["threads"]
    if epochs < previous["epochs"]:
        message = f"cannot resume a run of {previous['epochs']} epochs with {epochs}; set at least {previous['epochs']}"
        raise ConfigError(message, ("training", "epochs"))
    if epochs > previous["epochs"] and any("cutoff" in state for state in checkpoint["learners"]):
        message = "cannot add epochs to a run that a time limit stopped; omit --resume, and use --init-from"
        raise ConfigError(message, ("training", "epochs"))
    if threads != previous["threads"]:
        log.warning(
            "training.threads was %s and is now %s, so results will differ from an uninterrupted run by rounding error",
            previous["threads"],
            threads,
        )
    checkpoint_seconds = user_config.training.checkpoint_seconds
    settings = settings.with_training(epochs=epochs, threads=threads, checkpoint_seconds=checkpoint_seconds)
    config = ResolvedConfig.from_settings(settings, splits.encoder.targets)
    if (backbone := config.members[0].backbone) and backbone.files.digest != checkpoint.get("backbone_hash"):
        message = f"cannot resume: {backbone.files.path} differs from the checkpoint's (SHA-256 mismatch); {_HINT}"
        raise ConfigError(message, ("model", "backbone"))
    return config


def check_unchanged(first: Settings, current: Settings, first_hashes: DataHashes, hashes: DataHashes) -> None:
    """Raise ConfigError if `current` differs from `first`, or `hashes` from `first_hashes`. File paths may differ."""
    for name, digest in hashes.items():
        if first_hashes.get(name, digest) != digest:
            message = f"cannot resume: the data differs from the checkpoint's (SHA-256 mismatch); {_HINT}"
            raise ConfigError(message, ("data", name))
    for key, old, new in _iter_differences(first, current):
        is_moved_file = key[0] == "data" and key[1] in PATH_KEYS and isinstance(old, str) and isinstance(new, str)
        is_moved_backbone = key == ("model", "backbone") and all(map(_is_backbone_directory, (old, new)))
        is_unrecorded = key == ("data", "positive_class") and old is None  # it does not affect an earlier run's weights
        if not (is_moved_file or is_moved_backbone or is_unrecorded) and key[0] != "diagnosis":
            message = f"cannot resume: the value was {_format_value(old)} and is now {_format_value(new)}; {_HINT}"
            raise ConfigError(message, key)


def _is_backbone_directory(backbone: str | None) -> bool:
    return backbone is not None and Path(backbone).is_absolute()


def _load_first_config(checkpoint: CheckpointState) -> Config:
    """Return the validated first config of `checkpoint`, with defaults for the keys that were added since."""
    try:
        return Config.model_validate(checkpoint["first_config"])
    except KeyError, ValueError:
        message = "--resume: the config in checkpoint.h5 has settings that this version of nntrain does not support"
        raise DataError(message, hint="upgrade nntrain") from None


def _iter_differences(old: Any, new: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """Yield (key, old value, new value) for each leaf at which the nested settings `old` and `new` differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        names = ["type"] if old.get("type") != new.get("type") else old | new
        for name in names:
            yield from _iter_differences(old.get(name), new.get(name), (*key, name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from _iter_differences(old_item, new_item, (*key, index))
    elif old != new:
        yield key, old, new


def _format_value(value: Any) -> str:
    text = dump_inline(value)
    if len(text) < MAX_VALUE_LENGTH:
        return text
    return f"a list of {len(value)} items" if isinstance(value, list) else f"{text[: MAX_VALUE_LENGTH - 4]} ..."
