"""Generate config.md from the JSON Schema of the config specs. Run it with `make reference`."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from nntrain.config.base import TYPE_SHORTHAND_KEYS
from nntrain.config.config import Config
from nntrain.config.json_schema import flatten_union, get_definition_name, get_enum_values

PAGE_PATH = Path(__file__).with_name("config.md")
SCHEMA = Config.model_json_schema()
DEFINITIONS = SCHEMA["$defs"]
PREAMBLE = """\
<!-- Generated from the docstrings in nntrain/config/ by `make reference`. -->
# Config keys

Only `data.train` and, for a table, `data.target` are required. A default of `null` means disabled, or chosen as the
key's description says. The defaults here apply to the settings that you write: [automatic defaults](defaults.md) fill
in a missing `model.layers`, `optimizer.type` or `training` key. `nntrain fit --dry-run` prints the resolved config.
[Commands](commands.md#configs-and-overrides) has the syntax of files and overrides."""
SCALAR_TYPE_LABELS = {"string": "string", "boolean": "`true`, `false`"}


class KeyRow(NamedTuple):
    """Holds the Markdown cells that document one config key."""

    key: str
    value: str
    default: str
    description: str


def render_page():
    """Return the Markdown text of config.md."""
    sections = [("The top level", [SCHEMA])]
    section_titles = {}
    _collect_sections(SCHEMA, "", sections, section_titles)
    paragraphs = [PREAMBLE]
    for title, specs in sections:
        paragraphs += [f"## {title}", *_render_type_paragraphs(title, specs), _render_key_table(specs, section_titles)]
    return "\n\n".join(paragraphs) + "\n"


def _collect_sections(spec, key_prefix, sections, section_titles):
    """Append a (title, specs) pair to `sections` for each mapping nested in `spec`.

    Each definition is documented once, under a key of the outermost mapping that references it. `section_titles`
    records that key.
    """
    names_by_key = {}
    for key, node in spec["properties"].items():
        names_by_key[key] = [name for name in _iter_definition_names(node) if name not in section_titles]
        section_titles |= dict.fromkeys(names_by_key[key], key_prefix + key)
    for key, names in names_by_key.items():
        title = key_prefix + key
        if names:
            sections.append((title, [DEFINITIONS[name] for name in names]))
        child_prefix = f"{title}.N." if key == "layers" else f"{title}."
        for name in names:
            _collect_sections(DEFINITIONS[name], child_prefix, sections, section_titles)


def _iter_definition_names(node):
    """Yield the name of each definition that `node` references, directly or in a union, list or mapping."""
    for member in flatten_union(node):
        if name := get_definition_name(member):
            yield name
        elif isinstance(child := member.get("items") or member.get("additionalProperties"), dict):
            yield from _iter_definition_names(child)


def _get_type_names(spec):
    return get_enum_values(spec["properties"]["type"])


def _render_type_paragraphs(title, specs):
    """Return the paragraphs that list the `type` values of `specs`, or an empty result for a single spec."""
    if len(specs) == 1:
        return []
    rows = [[_format_literals(_get_type_names(spec)), _format_description(spec)] for spec in specs]
    table = _render_table(["`type`", "Description"], rows)
    key = title.rpartition(".")[2]
    if key not in TYPE_SHORTHAND_KEYS:
        return [table]
    type_name = _get_type_names(specs[0])[0]
    return [f"`{key}: {type_name}` is short for `{key}: {{type: {type_name}}}`.", table]


def _render_key_table(specs, section_titles):
    """Return one table of the keys of all `specs`. A key that is identical in several specs has a single row."""
    specs_by_row = {}
    for spec in specs:
        for key, node in spec["properties"].items():
            if key != "type":
                default = "required" if key in spec.get("required", ()) else _format_default(node)
                row = KeyRow(f"`{key}`", _format_type(node, section_titles), default, _format_description(node))
                specs_by_row.setdefault(row, []).append(spec)
    if len(specs) == 1:
        return _render_table(["Key", "Value", "Default", "Description"], specs_by_row)
    key_order = [row.key for row in specs_by_row]
    rows = []
    for row in sorted(specs_by_row, key=lambda row: key_order.index(row.key)):
        type_names = [name for spec in specs_by_row[row] for name in _get_type_names(spec)]
        applies_to = "all" if specs_by_row[row] == specs else ", ".join(type_names)
        rows.append([row.key, applies_to, row.value, row.default, row.description])
    return _render_table(["Key", "Applies to", "Value", "Default", "Description"], rows)


def _format_type(node, section_titles):
    """Return the non-null types that `node` accepts, separated by semicolons."""
    members = [member for member in flatten_union(node) if member.get("type") != "null"]
    return "; ".join(dict.fromkeys(_format_union_member(member, section_titles) for member in members))


def _format_union_member(node, section_titles):
    if name := get_definition_name(node):
        return f"[mapping](#{section_titles[name].replace('.', '').lower()})"
    if values := get_enum_values(node):
        return _format_literals(values)
    match node.get("type"):
        case "array" if node["items"].get("type") == "array":
            return "nested lists"
        case "array":
            return f"list of {_parenthesize_union(_format_type(node['items'], section_titles))}"
        case "object":
            return f"name: {_parenthesize_union(_format_type(node['additionalProperties'], section_titles))}"
        case "integer" | "number" as type_name:
            return type_name + _format_bounds(node)
        case type_name:
            return node.get("format") or SCALAR_TYPE_LABELS.get(type_name, "any value")


def _parenthesize_union(type_text):
    return f"({type_text})" if "; " in type_text else type_text


def _format_bounds(node):
    """Return the range of the numeric `node` as an interval or a lower bound, or "" if it has no lower bound."""
    minimum = node.get("minimum", node.get("exclusiveMinimum"))
    maximum = node.get("maximum", node.get("exclusiveMaximum"))
    if minimum is None:
        return ""
    if maximum is None:
        operator = "≥" if "minimum" in node else ">"
        return f" {operator} {_format_number(minimum)}"
    left_bracket = "[" if "minimum" in node else "("
    right_bracket = "]" if "maximum" in node else ")"
    return f" in {left_bracket}{_format_number(minimum)}, {_format_number(maximum)}{right_bracket}"


def _format_number(value):
    """Return `value` as 2^n if it is a large power of two, and otherwise in `g` format with an unpadded exponent."""
    if value >= 2**24 and value == 2 ** (exponent := int(value).bit_length() - 1):
        return f"2^{exponent}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:g}")


def _format_default(node):
    value = node.get("default", [] if node.get("type") == "array" else {})
    if isinstance(value, float):
        return f"`{_format_number(value)}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _format_description(node):
    """Return the docstring of `node` as a table cell, with YAML examples as code. A missing docstring is an error."""
    if "description" not in node:
        raise ValueError(f"{node.get('title', node)} has no docstring; add one in nntrain/config/")
    text = re.sub(r"\{.*?\}|\[[^]]*\"[^]]*\]", r"`\g<0>`", " ".join(node["description"].split()))
    return text.replace("|", r"\|")


def _format_literals(values):
    return ", ".join(f"`{value}`" for value in values)


def _render_table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
