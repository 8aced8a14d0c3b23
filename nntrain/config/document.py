"""Unvalidated settings, with the source location of each: a line of a file, or an override."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nntrain.config.base import TYPE_SHORTHAND_KEYS, expand_type_shorthand
from nntrain.config.error_messages import build_config_error, group_errors_by_key, is_type_mismatch
from nntrain.config.yaml_io import MAX_DEPTH, ParsedYaml, parse_yaml
from nntrain.errors import ConfigError, Key, format_key

OVERRIDE_LOCATION = "override"
_USER_KEYED_MAPPINGS = {
    ("data", "columns"),
    ("data", "task"),
    ("model", "loss_weights"),
    ("sweep", "space"),
}  # their keys may contain dots
_MAX_INDEX_DIGITS = 9
_MAX_EXACT_INTEGER = 2**53  # in a float64


class LocatedConfigError(ConfigError):
    """A config error whose `message` already starts with the source location and the key."""

    def format_cause(self) -> str:
        return self.message


@dataclass
class ConfigDocument:
    """Holds unvalidated `values`, the `locations` of their keys, and the `source_texts` of non-string scalars."""

    values: dict[str, Any] = field(default_factory=dict)
    locations: dict[Key, str] = field(default_factory=dict)
    source_texts: dict[Key, str] = field(default_factory=dict)
    path: Path | None = None

    @classmethod
    def from_file(cls, parsed: ParsedYaml, path: Path) -> ConfigDocument:
        if not isinstance(parsed.value, dict | None):
            raise ConfigError(
                f"{path}:1: the top level of a config must be a mapping of `key: value` lines",
                hint="generate a config with `nntrain init`",
            )
        locations = {key: f"{path}:{line_number}" for key, line_number in parsed.line_numbers.items()}
        return cls(parsed.value or {}, locations | {(): str(path)}, parsed.source_texts, path)

    def apply_override(self, assignment: str) -> None:
        """Apply an `assignment` of the form `dotted.key=value`, parsing the value as YAML."""
        dotted_key, separator, text = assignment.partition("=")
        if not separator or not all(dotted_key.split(".")):
            raise ConfigError(f"{assignment!r} is not an override", hint="write KEY=VALUE, such as training.epochs=50")
        # A single punctuation character is a literal string, not YAML syntax: data.separator=, or data.separator='|'
        if len(text) == 1 and not text.isalnum() and text != "~":
            parsed = ParsedYaml(text)
        else:
            parsed = parse_yaml(text, lambda line_number: f"{OVERRIDE_LOCATION}: {dotted_key}")
        key = self.set_value(dotted_key, parsed.value)
        self.source_texts |= {key + subkey: source_text for subkey, source_text in parsed.source_texts.items()}

    def set_value(self, dotted_key: str, value: Any, location: str = OVERRIDE_LOCATION) -> Key:
        """Set `dotted_key` to `value`, creating missing parent mappings, and return the parsed key.

        A list index equal to the length of the list appends an item.
        """
        segments = dotted_key.split(".")
        if tuple(segments[:2]) in _USER_KEYED_MAPPINGS and len(segments) > 3:
            segments[2:] = [".".join(segments[2:])]
        if len(segments) > MAX_DEPTH:
            raise ConfigError(
                f"{location}: the dotted key has {len(segments)} segments, which exceeds the limit of {MAX_DEPTH}"
            )
        container: Any = self.values
        key: Key = ()
        for segment in segments:
            if key:
                container = self._get_or_create_container(container, key, location)
            key += (_ensure_entry(container, segment, key, f"{location}: {dotted_key}"),)
        container[key[-1]] = value
        self.locations = _drop_subtree(self.locations, key) | {key: location}
        self.source_texts = _drop_subtree(self.source_texts, key)
        return key

    def _get_or_create_container(self, parent: Any, key: Key, location: str) -> Any:
        """Return `parent[key[-1]]`, after replacing a null or a type shorthand with a mapping."""
        name = key[-1]
        if parent[name] is None:
            parent[name] = {}
            self.locations[key] = location
        if name in TYPE_SHORTHAND_KEYS or key[:-1] == ("model", "outputs"):
            parent[name] = expand_type_shorthand(parent[name])
        return parent[name]

    def get_location(self, key: Key) -> str | None:
        """Return the source location of `key`, or of its nearest ancestor that has a location."""
        for length in range(len(key), -1, -1):
            if key[:length] in self.locations:
                return self.locations[key[:length]]
        return None

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Prefix any ConfigError that has a key with the source location of that key."""
        try:
            yield
        except ConfigError as error:
            location = self.get_location(error.key)
            if isinstance(error, LocatedConfigError) or not error.key or location is None:
                raise
            raise LocatedConfigError(f"{location}: {error.format_cause()}", error.key, hint=error.hint) from None

    def validate[SpecT: BaseModel](self, spec_class: type[SpecT]) -> SpecT:
        """Validate `values` as `spec_class`, coercing in place each scalar whose YAML type differs from its field's."""
        with self.locate_errors():
            while True:
                try:
                    return spec_class.model_validate(self.values)
                except ValidationError as error:
                    errors_by_key = group_errors_by_key(error, self.values)
                coerced_keys = [key for key, errors in errors_by_key.items() if self._coerce_scalar(key, errors)]
                if not coerced_keys:
                    raise build_config_error(errors_by_key, spec_class, self.values)

    def _coerce_scalar(self, key: Key, errors: list[ErrorDetails]) -> bool:
        """Convert the scalar at `key` to the type that `errors` expect, and return whether the value changed.

        YAML infers types without the schema: it parses the label `01` as an integer, and `1e3` epochs as a float.
        """
        if not key or not is_type_mismatch(errors):
            return False
        parent: Any = self.values
        for segment in key[:-1]:
            parent = parent[segment]
        name = key[-1]
        value = parent[name]
        error_types = {error["type"] for error in errors}
        is_exact_integer = isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_INTEGER
        is_explicit_null = value is None and bool(self.source_texts.get(key))
        if "int_type" in error_types and is_exact_integer:
            parent[name] = int(value)
        elif "string_type" in error_types and (isinstance(value, int | float) or is_explicit_null):
            parent[name] = self.source_texts.get(key, str(value))
        elif "model_type" in error_types and value is None:
            parent[name] = {}  # a mapping whose lines are all commented out
        return parent[name] is not value


def _drop_subtree(entries: dict[Key, str], root_key: Key) -> dict[Key, str]:
    """Return `entries` without `root_key` and its descendants."""
    return {key: text for key, text in entries.items() if key[: len(root_key)] != root_key}


def _ensure_entry(container: Any, segment: str, container_key: Key, error_prefix: str) -> str | int:
    """Return the dict key or list index that `segment` names in `container`, adding a null entry if it is absent."""
    name = format_key(container_key)
    is_index = segment.isascii() and segment.isdigit() and len(segment) <= _MAX_INDEX_DIGITS
    if isinstance(container, dict):
        if is_index and not container and container_key not in _USER_KEYED_MAPPINGS:
            raise ConfigError(
                f"{error_prefix}: the config has no list at {name}", hint=f"set the entire list, as in {name}=[...]"
            )
        container.setdefault(segment, None)
        return segment
    if not isinstance(container, list):
        raise ConfigError(f"{error_prefix}: {name} is a scalar and has no key {segment!r}", hint=f"set {name} itself")
    if not is_index or int(segment) > len(container):
        raise ConfigError(
            f"{error_prefix}: {segment!r} is not a valid index into {name}, a list of length {len(container)}",
            hint=f"use a zero-based index, or {len(container)} to append",
        )
    index = int(segment)
    if index == len(container):
        container.append(None)
    return index
