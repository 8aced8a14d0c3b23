"""Load a config from a file or a dict, apply overrides, and make its paths absolute."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nntrain.config.base import Spec
from nntrain.config.data import PATH_KEYS, READ_OPTION_KEYS, DataSpec
from nntrain.config.document import ConfigDocument
from nntrain.config.model import NO_BACKBONE
from nntrain.config.yaml_io import MAX_DEPTH, read_yaml
from nntrain.errors import ConfigError, Key, format_key

DEFAULT_CONFIG_PATH = Path("config.yaml")
_MALFORMED_FRACTION = re.compile(r"[\d.,/ ]+%?|no|none|off", re.IGNORECASE)
_HUB_NAME_PATTERN = r"\w[\w.-]*/\w[\w.-]*"

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
Overrides = Sequence[str] | Mapping[str, Any]


def load_document(source: ConfigSource, overrides: Overrides = ()) -> ConfigDocument:
    """Return the unvalidated settings of `source`, with `overrides` applied.

    A `source` of None means config.yaml. If that file does not exist, `overrides` alone define the config.
    """
    if isinstance(source, Mapping):
        document = ConfigDocument(convert_to_yaml_types(source, ()))
    elif source is None and not DEFAULT_CONFIG_PATH.exists():
        if not overrides:
            raise ConfigError(
                "there is no config.yaml in the working directory",
                hint="pass the path of a config, or generate one with `nntrain init`",
            )
        document = ConfigDocument()
    elif not isinstance(source, str | os.PathLike | None):
        raise ConfigError(
            f"a config must be a path or a dict, not a {type(source).__name__}",
            hint="pass in-memory data as data.train in a dict",
        )
    else:
        path = Path(source or DEFAULT_CONFIG_PATH)
        document = ConfigDocument.from_file(read_yaml(path), path)
        _resolve_paths(document, path.parent)
    _apply_overrides(document, overrides)
    _resolve_paths(document, Path())
    return document


def _apply_overrides(document: ConfigDocument, overrides: Overrides) -> None:
    if isinstance(overrides, Mapping):
        for dotted_key, value in overrides.items():
            document.set_value(dotted_key, convert_to_yaml_types(value, (dotted_key,)))
    else:
        for assignment in overrides:
            document.apply_override(assignment)


class _DataOnlyConfig(Spec):
    data: DataSpec


def load_read_options(overrides: Overrides) -> dict[str, Any]:
    """Validate `overrides`, which may set only read options, and return them as the `options` of `read_batches`."""
    if not overrides:
        return {}
    document = ConfigDocument()
    _apply_overrides(document, overrides)
    data_settings = document.values.get("data")
    if len(document.values) > 1 or not isinstance(data_settings, dict) or data_settings.keys() - set(READ_OPTION_KEYS):
        allowed_keys = ", ".join(f"data.{name}" for name in READ_OPTION_KEYS)
        raise ConfigError(
            f"{shlex.join(overrides)}: only read options can be overridden here", hint=f"use one of: {allowed_keys}"
        )
    data_settings["train"] = "-"  # a placeholder for the required key
    return document.validate(_DataOnlyConfig).data.get_read_options()


def make_absolute_path(path: Path) -> str:
    """Return `path` as a normalized absolute path, resolving symbolic links in all but its last component."""
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))


def _resolve_paths(document: ConfigDocument, base_directory: Path) -> None:
    _resolve_data_paths(document, base_directory)
    _resolve_backbone_directory(document, base_directory)


def _resolve_backbone_directory(document: ConfigDocument, base_directory: Path) -> None:
    """Make model.backbone absolute, in place, unless it is none, or a hub name that is not also a path."""
    model_settings = document.values.get("model")
    value = model_settings.get("backbone") if isinstance(model_settings, dict) else None
    if not isinstance(value, str) or value.lower() in ("", NO_BACKBONE) or "\0" in value:
        return
    path = base_directory.absolute() / os.path.expanduser(value)
    if os.path.exists(path) or not re.fullmatch(_HUB_NAME_PATTERN, value):
        document.values["model"]["backbone"] = make_absolute_path(path)


def _resolve_data_paths(document: ConfigDocument, base_directory: Path) -> None:
    """Make each data path of `document` absolute, in place. A relative path is relative to `base_directory`."""
    data_settings = document.values.get("data")
    if not isinstance(data_settings, dict):
        return
    for name in PATH_KEYS:
        value = data_settings.get(name)
        if not isinstance(value, str) or value in ("", "-"):
            continue
        error_prefix = f"{document.get_location(('data', name))}: data.{name}"
        if "\0" in value:
            raise ConfigError(
                f"{error_prefix}: the path {value!r} contains a NUL character", hint="remove the character"
            )
        path = base_directory.absolute() / os.path.expanduser(value)
        if name != "train" and _MALFORMED_FRACTION.fullmatch(value) and not os.path.exists(path):
            raise ConfigError(
                f"{error_prefix}: {value!r} is neither an existing file nor a fraction",
                hint="write a fraction as 0.2, unquoted, or 0 for no split",
            )
        data_settings[name] = make_absolute_path(path)


def convert_to_yaml_types(value: Any, key: Key) -> Any:
    """Return a deep copy of `value` in the types that the YAML parser produces. In-memory data.train is not copied."""
    if key in (("data", "train"), ("data.train",)) and not isinstance(value, os.PathLike):
        return value
    if format_key(key) in ("data.validation", "data.test") and getattr(value, "ndim", 0) > 0:
        raise ConfigError(
            f"only data.train accepts in-memory data, but the value is of type {type(value).__name__}",
            key,
            hint="pass a fraction or a path, or call evaluate after training",
        )
    if len(key) > MAX_DEPTH:
        raise ConfigError(f"the nesting depth exceeds the limit of {MAX_DEPTH} levels", key[:3])
    if isinstance(value, Mapping):
        return {str(name): convert_to_yaml_types(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_yaml_types(item, (*key, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_numpy_scalar = getattr(value, "shape", None) == ()
    return value.item() if is_numpy_scalar else value
