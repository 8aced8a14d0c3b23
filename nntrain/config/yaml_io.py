"""Read and write YAML with the 1.2 core schema, duplicate-key detection, size limits and a line number per key.

PyYAML implements YAML 1.1, in which `3e-4` is a string, `no` is false and `010` is 8. This module therefore uses only
PyYAML's parser, and constructs the values from the parser's events.
"""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from nntrain.errors import ConfigError, Key, format_key

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_NODES = 250_000

type LocationFormatter = Callable[[int], str]  # from a line number to the prefix of an error message

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STRING_TAG = "tag:yaml.org,2002:str"
_MERGE_KEY = "<<"
_SCALAR_RESOLVERS: list[tuple[re.Pattern[str], Callable[[str], Any]]] = [
    (re.compile(r"~|null|Null|NULL|"), lambda text: None),
    (re.compile(r"true|True|TRUE|false|False|FALSE"), lambda text: text.lower() == "true"),
    (re.compile(r"[-+]?[0-9]{1,100}"), int),
    (re.compile(r"0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100}"), lambda text: int(text, 0)),
    (re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"), float),
    (re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"), lambda text: float(text.replace(".", ""))),
]


@dataclass
class ParsedYaml:
    """Holds a parsed `value`, the line number of each key, and the source text of each number, boolean and null."""

    value: Any = None
    line_numbers: dict[Key, int] = field(default_factory=dict)
    source_texts: dict[Key, str] = field(default_factory=dict)


def read_yaml(path: Path) -> ParsedYaml:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(
            f"{path}: the config exceeds the size limit of {MAX_BYTES // 2**20} MB",
            hint="check that the path is a config and not a data file",
        )
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}:{line_number}: the config is not valid UTF-8", hint="save it in the UTF-8 encoding"
        ) from None
    return parse_yaml(text, lambda line_number: f"{path}:{line_number}")


def parse_yaml(text: str, format_location: LocationFormatter) -> ParsedYaml:
    """Parse the single document in `text`. `format_location` maps a line number to the prefix of an error message."""
    if invalid_character := yaml.reader.Reader.NON_PRINTABLE.search(text):
        location = format_location(_get_line_number(text, invalid_character.start()))
        raise ConfigError(
            f"{location}: YAML does not allow the character {invalid_character[0]!a}",
            hint="save the config as UTF-8 text",
        )
    try:
        return _DocumentConstructor(yaml.parse(text, _Loader), format_location).construct_document()
    except yaml.MarkedYAMLError as error:
        raise _build_syntax_error(error, text, format_location) from None


def dump_yaml(value: Any) -> str:
    """Serialize `value` to YAML that round-trips through both `parse_yaml` and a YAML 1.1 parser."""
    return yaml.dump(value, Dumper=_Dumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=120)


def dump_inline(value: Any) -> str:
    """Serialize `value` to one line of flow-style YAML, for use after a key or in an override."""
    # A top-level scalar would get a document end marker, so dump a one-item list and remove its brackets.
    text = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]


@lru_cache(1024)
def _resolve_plain_scalar(text: str) -> Any:
    """Return the value of the unquoted scalar `text` under the YAML 1.2 core schema."""
    return next((convert(text) for pattern, convert in _SCALAR_RESOLVERS if pattern.fullmatch(text)), text)


def _get_line_number(text: str, offset: int) -> int:
    """Return the one-based number of the line that contains `text[offset]`."""
    return text.count("\n", 0, offset) + 1


def _build_syntax_error(error: yaml.MarkedYAMLError, text: str, format_location: LocationFormatter) -> ConfigError:
    line_index = error.problem_mark.line if error.problem_mark else 0
    message = f"{format_location(line_index + 1)}: not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != line_index:
        message += f" {error.context} from line {error.context_mark.line + 1}"
    return ConfigError(message, hint=_get_syntax_hint(error, text, line_index))


def _get_syntax_hint(error: yaml.MarkedYAMLError, text: str, line_index: int) -> str:
    """Return the most likely fix for `error`, which occurred on the zero-based line `line_index` of `text`."""
    lines = text.splitlines()
    if line_index < len(lines) and re.match(r" *\t", lines[line_index]):
        return "indent with spaces, not tabs"
    if whitespace := re.search(r"[^\S \t\r\n]|\u200b", text):
        line_number = _get_line_number(text, whitespace.start())
        return f"line {line_number} contains the Unicode whitespace {whitespace[0]!a}, so replace it with a space"
    if re.search("^```", text, re.MULTILINE):
        return "remove the Markdown code fences (```)"
    if _is_escape_error(error, text):
        return "enclose a string that contains backslashes in single quotes"
    return "check the indentation and brackets, and quote any string that contains one of : # , [ ] { } % @"


def _is_escape_error(error: yaml.MarkedYAMLError, text: str) -> bool:
    """Return whether the scanner failed inside a double-quoted scalar of `text`, at or after a backslash."""
    if not isinstance(error, yaml.scanner.ScannerError) or not error.context_mark or not error.problem_mark:
        return False
    token = text[error.context_mark.index : error.problem_mark.index + 1]
    return token.startswith('"') and "\\" in token


class _DocumentConstructor:
    """Constructs a ParsedYaml from parser `events`, enforcing MAX_DEPTH and MAX_NODES."""

    def __init__(self, events: Iterator[Any], format_location: LocationFormatter) -> None:
        self.events = events
        self.format_location = format_location
        self.parsed = ParsedYaml()
        self.anchors: dict[str, tuple[Any, int]] = {}  # the value and node count of each anchor
        self.node_count = 0

    def construct_document(self) -> ParsedYaml:
        """Consume `events`, which may contain at most one non-empty document."""
        for event in self.events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            value = self._construct_node(event, ())
            if value is None:
                continue
            if self.parsed.value is not None:
                raise self._build_error(event, "a second YAML document starts here", "remove the `---` above it")
            self.parsed.value = value
        return self.parsed

    def _build_error(self, event: Any, message: str, hint: str | None = None) -> ConfigError:
        return ConfigError(f"{self.format_location(event.start_mark.line + 1)}: {message}", hint=hint)

    def _count_nodes(self, event: Any, node_count: int) -> None:
        """Add `node_count` to the total, and raise a ConfigError at `event` if the total exceeds MAX_NODES."""
        self.node_count += node_count
        if self.node_count > MAX_NODES:
            raise self._build_error(
                event, f"the config exceeds the limit of {MAX_NODES:,} values after alias expansion"
            )

    def _check_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._build_error(event, f"the nesting depth exceeds the limit of {MAX_DEPTH} levels")

    def _construct_node(self, event: Any, key: Key) -> Any:
        """Return the value at `key` that starts with `event`, consuming the events of its children."""
        self._check_depth(event, len(key))
        self.parsed.line_numbers.setdefault(key, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._expand_alias(event, key)
        if event.tag not in (None, _STRING_TAG):
            raise self._build_error(
                event, f"the YAML tag {event.tag} is not supported", "remove the tag, or quote the string"
            )
        initial_node_count = self.node_count
        self._count_nodes(event, 1)
        if isinstance(event, yaml.ScalarEvent):
            value = self._construct_scalar(event, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._construct_node(item, (*key, index)) for index, item in enumerate(self._iter_child_events())]
        else:
            value = self._construct_mapping(key)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.node_count - initial_node_count)
        return value

    def _iter_child_events(self) -> Iterator[Any]:
        """Yield events until the end of the current collection."""
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _construct_scalar(self, event: Any, key: Key) -> Any:
        value = event.value if event.style or event.tag else _resolve_plain_scalar(event.value)
        if not isinstance(value, str):
            self.parsed.source_texts[key] = event.value
        return value

    def _expand_alias(self, event: Any, key: Key) -> Any:
        """Return a deep copy of the anchored value, so that an override of `key` does not change other keys."""
        if event.anchor not in self.anchors:
            raise self._build_error(
                event, f"the alias *{event.anchor} refers to an undefined anchor", "if it is a string, quote it"
            )
        value, node_count = self.anchors[event.anchor]
        self._count_nodes(event, node_count)
        self._check_depth(event, len(key) + _compute_depth(value))
        return copy.deepcopy(value)

    def _construct_mapping(self, key: Key) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._iter_child_events():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._build_error(event, "a mapping key must be a scalar", "check the brackets, or quote the key")
            child_key = (*key, event.value)
            if event.value in mapping:
                first_line = self.parsed.line_numbers[child_key]
                message = f"{format_key(child_key)}: duplicate key, first defined on line {first_line}"
                raise self._build_error(event, message, "remove one of the definitions")
            start_mark: Any = event.start_mark
            self.parsed.line_numbers[child_key] = start_mark.line + 1
            mapping[event.value] = self._construct_node(next(self.events), child_key)
        return _apply_merge_key(mapping)


def _apply_merge_key(mapping: dict[str, Any]) -> dict[str, Any]:
    """Return `mapping` with `<<: *anchor` merged in. Its own keys take precedence, then those of earlier anchors."""
    merge_value: Any = mapping.get(_MERGE_KEY)
    bases = merge_value if isinstance(merge_value, list) else [merge_value]
    if not all(isinstance(base, dict) for base in bases):
        return mapping
    del mapping[_MERGE_KEY]
    return {name: value for source in (*reversed(bases), mapping) for name, value in source.items()}


def _compute_depth(value: Any) -> int:
    """Return the nesting depth of `value`, which is 0 for a scalar or an empty collection."""
    if not isinstance(value, dict | list):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return max((1 + _compute_depth(child) for child in children), default=0)


class _Dumper(yaml.SafeDumper):
    """Emits no aliases, and quotes every string that YAML 1.2 would resolve to another type.

    The base class is the pure-Python dumper, because libyaml's escapes emoji and fails on the surrogates that
    represent undecodable file names.
    """

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        if not data.isprintable():
            style = '"'
        elif isinstance(_resolve_plain_scalar(data), str):
            style = None
        else:
            style = "'"
        return self.represent_scalar(_STRING_TAG, data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
