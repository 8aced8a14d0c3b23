"""Convert a pydantic ValidationError to a ConfigError with a key, a message and a hint."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nntrain.errors import ConfigError, Key, format_key

type ErrorsByKey = dict[Key, list[ErrorDetails]]

_LIST = "a list, such as [a, b]"
_MAPPING = "a mapping of `key: value` lines"
# The description of the expected type, for each pydantic error type that reports a type mismatch.
_EXPECTED_TYPES = {
    "bool_type": "true or false",
    "dict_type": _MAPPING,
    "finite_number": "a finite number",
    "float_type": "a number",
    "int_type": "an integer",
    "list_type": _LIST,
    "model_attributes_type": _MAPPING,
    "model_type": _MAPPING,
    "none_required": "null",
    "path_type": "a path",
    "string_type": "a string",
    "tuple_type": _LIST,
}
_MAX_QUOTED_LENGTH = 60


def group_errors_by_key(validation_error: ValidationError, values: Any) -> ErrorsByKey:
    """Group the errors in `validation_error` by their key in `values`.

    A union reports one error per member, so a key is dropped if one of its descendants also has an error.
    """
    errors_by_key: ErrorsByKey = {}
    for error in validation_error.errors(include_url=False):
        errors_by_key.setdefault(_get_error_key(error, values), []).append(error)
    ancestor_keys = {key[:length] for key in errors_by_key for length in range(len(key))}
    return {key: errors for key, errors in errors_by_key.items() if key not in ancestor_keys}


def is_type_mismatch(errors: list[ErrorDetails]) -> bool:
    return all(error["type"] in _EXPECTED_TYPES for error in errors)


def build_config_error(errors_by_key: ErrorsByKey, root_spec: type[BaseModel], values: Any) -> ConfigError:
    """Return a ConfigError for the first invalid key in `values`.

    An unknown key takes precedence, because a misspelled key also causes a missing-key error.
    """
    key = min(errors_by_key, key=lambda key: errors_by_key[key][0]["type"] != "extra_forbidden")
    errors = errors_by_key[key]
    error = next((error for error in errors if error["type"] not in _EXPECTED_TYPES), errors[0])
    expected_types = [_EXPECTED_TYPES[error["type"]] for error in errors if error["type"] in _EXPECTED_TYPES]
    context = error.get("ctx", {})
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            return ConfigError("unknown key", key, hint=_get_unknown_key_hint(key, root_spec, values))
        case "missing":
            return ConfigError("this setting is required", key, hint="add it to the config")
        case "union_tag_invalid":
            return _build_invalid_choice_error(context["tag"], context["expected_tags"], (*key, "type"))
        case "union_tag_not_found" if isinstance(value, dict):
            type_names = [name for spec in _find_specs_at(key, root_spec, values) for name in _get_type_names(spec)]
            return ConfigError("the key `type` is required", key, hint=f"set it to one of: {', '.join(type_names)}")
        case "union_tag_not_found":
            return ConfigError(f"should be a mapping such as {{type: ...}}, not {_format_value(value)}", key)
        case "literal_error" if expected_types:
            expected = " or ".join([*expected_types, context["expected"].replace("'", "")])
            return ConfigError(f"should be {expected}, not {_format_value(value)}", key)
        case "literal_error":
            return _build_invalid_choice_error(value, context["expected"], key)
        case "value_error" | "assertion_error":
            return ConfigError(str(context["error"]), key)
        case error_type if error_type in _EXPECTED_TYPES:
            expected = " or ".join(dict.fromkeys(expected_types))
            hint = _get_type_mismatch_hint(value, expected_types)
            return ConfigError(f"should be {expected}, not {_format_value(value)}", key, hint=hint)
    constraint = re.sub(r"^(Input|Value|List|String) ", "", error["msg"])
    return ConfigError(f"{constraint}, not {_format_value(value)}", key)


def _get_error_key(error: ErrorDetails, values: Any) -> Key:
    """Return the key of `error` in `values`: pydantic's `loc` without the union tags that pydantic inserts."""
    key: list[str | int] = []
    node = values
    has_skipped_tag = False
    for depth, segment in enumerate(error["loc"], 1):
        is_last = depth == len(error["loc"])
        if isinstance(node, dict) and node.get("type") == segment and not has_skipped_tag and not is_last:
            has_skipped_tag = True  # {type: momentum, momentum: 2} is reported at momentum.momentum
        elif _has_entry(node, segment):
            key.append(segment)
            node = node[segment]
            has_skipped_tag = False
        elif is_last and error["type"] == "missing":
            key.append(segment)
    return tuple(key)


def _has_entry(node: Any, segment: str | int) -> bool:
    if isinstance(node, list):
        return isinstance(segment, int) and segment < len(node)
    return isinstance(node, dict) and segment in node


def _format_value(value: Any) -> str:
    """Return a short description of the offending `value` for an error message."""
    match value:
        case dict():
            return "a mapping"
        case list():
            return "a list" if value else "an empty list"
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case str():
            return repr(value[:_MAX_QUOTED_LENGTH])
    return str(value)


def _get_type_mismatch_hint(value: Any, expected_types: list[str]) -> str | None:
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d[\d,_ ]*(\.\d*)?([eE][-+]?\d+)?", value):
        return "write a number without quotes or thousands separators, and with a decimal point"
    if isinstance(value, str) and re.match(r"\w+[:=]", value):
        return "write `key: value`, with a space after the colon"
    if value is None:
        return "set a value, or remove the key"
    if _LIST in expected_types:
        return "enclose the value in square brackets"
    return None


def _build_invalid_choice_error(value: Any, quoted_choices: str, key: Key) -> ConfigError:
    """Return the error for a `value` that is not in `quoted_choices`, which has pydantic's form "'a', 'b' or 'c'"."""
    choices = re.findall(r"'([^']*)'", quoted_choices) or [quoted_choices]
    if close_matches := get_close_matches(str(value).lower(), choices, 1):
        hint = f"did you mean {close_matches[0]}? The choices are: {', '.join(choices)}"
    else:
        hint = f"choose one of: {', '.join(choices)}"
    return ConfigError(f"{_format_value(value)} is not a valid choice", key, hint=hint)


def _get_unknown_key_hint(key: Key, root_spec: type[BaseModel], values: Any) -> str:
    """Return the most likely fix for the unknown `key`: a syntax correction, a similar key, or the valid keys."""
    name = str(key[-1])
    if not name.isprintable():
        return f"{name!a} contains a non-printable character, so retype the key and its indentation"
    if re.match(r"\w+:\S", name):
        return "insert a space after the colon"
    if "." in name:
        return "dotted keys are valid only in overrides, so in a file indent each segment under its parent"
    if name.isdigit():
        return "write numbers with a decimal point, because a comma separates entries"
    parent_specs = _find_specs_at(key[:-1], root_spec, values)
    valid_names = list(dict.fromkeys(field_name for spec in parent_specs for field_name in spec.model_fields))
    keys_with_same_name = [
        f"{section}.{name}" for section, field in root_spec.model_fields.items() if _has_field(field.annotation, name)
    ]
    if len(key) > 1 and name in root_spec.model_fields:
        keys_with_same_name.append(f"{name}, at the top level")
    if close_matches := get_close_matches(name.lower(), valid_names, 1, cutoff=0.8 if keys_with_same_name else 0.6):
        return f"did you mean {close_matches[0]}?"
    if keys_with_same_name and keys_with_same_name[0] != format_key(key):
        return f"did you mean {keys_with_same_name[0]}?"
    return f"the valid keys are: {', '.join(valid_names)}"


def _has_field(annotation: Any, name: str) -> bool:
    return any(name in spec.model_fields for spec in _iter_specs(annotation))


def _iter_specs(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield each spec class in `annotation`, including those nested in unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_specs(argument)


def _get_type_names(spec: type[BaseModel]) -> list[str]:
    """Return the values that the `type` field of `spec` accepts."""
    return _collect_literal_strings(spec.model_fields["type"].annotation) if "type" in spec.model_fields else []


def _collect_literal_strings(annotation: Any) -> list[str]:
    """Return the string values of every Literal in `annotation`."""
    if isinstance(annotation, str):
        return [annotation]
    return [literal for argument in get_args(annotation) for literal in _collect_literal_strings(argument)]


def _find_specs_at(key: Key, root_spec: type[BaseModel], values: Any) -> list[type[BaseModel]]:
    """Return the candidate spec classes of the mapping at `key`, narrowed by each `type` on its path in `values`."""
    specs = [root_spec]
    node = values
    for segment in key:
        node = node[segment] if _has_entry(node, segment) else None
        if isinstance(segment, str):
            fields = [spec.model_fields[segment] for spec in specs if segment in spec.model_fields]
            if fields:
                specs = [spec for field in fields for spec in _iter_specs(field.annotation)]
        if isinstance(node, dict):
            specs = [spec for spec in specs if node.get("type") in _get_type_names(spec)] or specs
    return specs
