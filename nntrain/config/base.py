"""The base class of config specs: unknown keys are errors, and numeric fields reject NaN, infinity and booleans."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, ConfigDict

# Keys whose mapping may be abbreviated to its type name, as in `optimizer: adam`.
TYPE_SHORTHAND_KEYS = ("optimizer", "after", "schedule", "output")


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True, defer_build=True)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> dict[str, Any]:
        """Return the JSON Schema of `cls`, with each field's docstring as its description."""
        # pydantic's `use_attribute_docstrings` parses the source when a class is defined, and cannot be deferred
        # until a schema is generated. It adds about 47 ms to the start-up of every command that loads a config.
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema)["properties"]
        for spec_class in reversed(cls.__mro__[: cls.__mro__.index(Spec)]):
            for name, docstring in _parse_field_docstrings(spec_class).items():
                if name in properties:
                    properties[name]["description"] = docstring
        return schema


def _parse_field_docstrings(spec_class: type) -> dict[str, str]:
    """Return the docstring of each annotated attribute in the body of `spec_class`, by attribute name."""
    class_node: Any = ast.parse(inspect.getsource(spec_class)).body[0]
    return {
        ast.unparse(statement.target): inspect.cleandoc(ast.literal_eval(next_statement.value))
        for statement, next_statement in pairwise(class_node.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr)
    }


def expand_type_shorthand(value: Any) -> Any:
    """Expand a string `value` to `{"type": value}`, so that `output: softmax` means `output: {type: softmax}`."""
    return {"type": value} if isinstance(value, str) else value
