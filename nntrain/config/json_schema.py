"""The JSON Schema of the config, extended with the shorthands that the loader accepts, so that editors allow them."""

from typing import Any

from nntrain.config.base import TYPE_SHORTHAND_KEYS
from nntrain.config.config import Config

type SchemaNode = dict[str, Any]

_SCALAR_OR_LIST_KEYS = ("missing", "ignore", "inputs")  # `ignore: year`
_SCALAR_TYPES = ["string", "number", "boolean"]  # the loader coerces names and labels to strings: `classes: [0, 1]`


def build_json_schema() -> SchemaNode:
    schema = Config.model_json_schema()
    definitions = schema["$defs"]
    for spec in (schema, *definitions.values()):
        spec["properties"] = {key: _add_shorthands(key, node, definitions) for key, node in spec["properties"].items()}
    definitions["DataSpec"]["required"].remove("train")  # an override may set data.train
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def flatten_union(node: SchemaNode) -> list[SchemaNode]:
    """Return the members of the union `node`, with nested unions flattened, or `[node]` if it is not a union."""
    members = node.get("anyOf") or node.get("oneOf")
    return [leaf for member in members for leaf in flatten_union(member)] if members else [node]


def get_definition_name(node: SchemaNode) -> str | None:
    """Return the name in `$defs` that `node` references, or None if `node` is not a reference."""
    return node["$ref"].rpartition("/")[2] if "$ref" in node else None


def get_enum_values(node: SchemaNode) -> list[Any]:
    """Return the values in the `const` or `enum` of `node`."""
    return [node["const"]] if "const" in node else node.get("enum", [])


def _add_shorthands(key: str, node: SchemaNode, definitions: SchemaNode) -> SchemaNode:
    """Return the schema `node` of the property `key`, extended with the shorthands that the loader accepts for it."""
    _allow_scalars_as_strings(node)
    shorthand: SchemaNode
    if key == "outputs":
        mapping = flatten_union(node)[0]
        mapping["additionalProperties"] = _add_shorthands("output", mapping["additionalProperties"], definitions)
        return node
    if key in TYPE_SHORTHAND_KEYS:
        specs = [definitions[name] for name in map(get_definition_name, flatten_union(node)) if name]
        shorthand = {"enum": [name for spec in specs for name in get_enum_values(spec["properties"]["type"])]}
    elif key in _SCALAR_OR_LIST_KEYS:
        shorthand = {"type": _SCALAR_TYPES}
    elif (definition_name := get_definition_name(node)) and "required" not in definitions[definition_name]:
        shorthand = {"type": "null"}  # a mapping whose lines are all commented out
    else:
        return node
    annotations = {name: node.pop(name) for name in ("description", "default") if name in node}
    return {"anyOf": [node, shorthand]} | annotations


def _allow_scalars_as_strings(node: SchemaNode) -> None:
    """Make every unconstrained string in `node` also accept numbers and booleans, in place."""
    for member in flatten_union(node):
        if member.get("type") == "string" and not get_enum_values(member) and "format" not in member:
            member["type"] = _SCALAR_TYPES
        for child in (member.get("items"), member.get("additionalProperties")):
            if isinstance(child, dict):
                _allow_scalars_as_strings(child)
