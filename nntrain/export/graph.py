"""Builds an ONNX graph by tracing operations on symbolic tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from nntrain import __version__
from nntrain.dataset import Array

PRODUCER_NAME = "nntrain"
# The IR and opset versions date from 2022, so that deployed runtimes support them.
IR_VERSION = 8
OPSET_VERSIONS = {"": 17, "ai.onnx.ml": 2}
FILE_SIGNATURE = onnx.ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER_NAME).SerializeToString()
"""The first bytes of every exported file."""


@dataclass(eq=False, repr=False)
class Value:
    """A symbolic tensor: a graph input, the constant `array`, or the output of `operator` applied to `operands`.

    Axis 0 is the batch axis.
    """

    graph: Graph
    name: str
    dtype: np.dtype
    operator: str = ""
    operands: Sequence[Value] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    array: Array | None = None

    __array_ufunc__ = None  # makes NumPy defer `array * value` to `Value.__rmul__`

    def apply_operator(self, operator: str, *others: Any, dtype: DTypeLike | None = None, **attributes: Any) -> Value:
        """Add the node `operator(self, *others)`, whose output has `dtype`, by default that of `self`.

        Numbers and arrays in `others` become constants with the dtype of `self`.
        """
        operands = [self, *(self.convert_operand(other) for other in others)]
        return self.graph.add_node(operator, operands, dtype or self.dtype, attributes)

    def convert_operand(self, operand: Any) -> Value:
        """Return `operand` if it is a `Value`, or else a constant with the dtype of `self`."""
        return operand if isinstance(operand, Value) else self.graph.add_constant(operand, self.dtype)

    def __add__(self, other: Any) -> Value:
        return self.apply_operator("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.apply_operator("Sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self.convert_operand(other) - self

    def __mul__(self, other: Any) -> Value:
        return self.apply_operator("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.apply_operator("Div", other)

    def __pow__(self, exponent: float) -> Value:
        return self.apply_operator("Sqrt") if exponent == 0.5 else self.apply_operator("Pow", exponent)

    __radd__ = __add__
    __rmul__ = __mul__

    def apply_predicate(self, operator: str, *others: Any) -> Value:
        """Apply an `operator` with a boolean output, such as Equal or IsNaN."""
        return self.apply_operator(operator, *others, dtype=bool)

    def apply_with_indices(self, operator: str, *index_lists: Any, **attributes: Any) -> Value:
        """Apply an `operator` whose other operands, `index_lists`, are int64 axes, sizes or indices."""
        return self.apply_operator(
            operator, *(self.graph.add_constant(indices, np.int64) for indices in index_lists), **attributes
        )

    def masked_fill(self, mask: Value, fill_value: Any) -> Value:
        """Return `fill_value` where `mask` is true, and `self` elsewhere."""
        return mask.apply_operator("Where", self.convert_operand(fill_value), self, dtype=self.dtype)

    def cast(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else self.apply_operator("Cast", dtype=dtype, to=_to_element_type(dtype))

    def reshape_rows(self, *row_shape: int) -> Value:
        """Reshape to (-1, *row_shape)."""
        return self.apply_with_indices("Reshape", [-1, *row_shape])

    def gather(self, indices: Any, axis: int = 1) -> Value:
        return self.apply_with_indices("Gather", indices, axis=axis)

    def slice_columns(self, start: int, stop: int) -> Value:
        """Return self[:, start:stop]."""
        return self.apply_with_indices("Slice", [start], [stop], [1])

    def unsqueeze(self, axis: int) -> Value:
        """Insert an axis of length 1 at `axis`."""
        return self.apply_with_indices("Unsqueeze", [axis])

    def reduce_sum(self, axis: int = 1, keepdims: bool = False) -> Value:
        return self.apply_with_indices("ReduceSum", [axis], keepdims=int(keepdims))


def concatenate_values(values: Sequence[Value], axis: int = 1) -> Value:
    """Concatenate `values` along `axis`."""
    return values[0] if len(values) == 1 else values[0].apply_operator("Concat", *values[1:], axis=axis)


def collect_dependencies(outputs: Sequence[Value]) -> list[Value]:
    """Return `outputs` and all nodes and constants that they depend on, in topological order."""
    values = outputs[0].graph.values
    reachable = set(outputs)
    for value in reversed(values):
        if value in reachable:
            reachable.update(value.operands)
    return [value for value in values if value in reachable]


class Graph:
    """The traced nodes and constants in topological order. Their generated names avoid `reserved_names`."""

    def __init__(self, reserved_names: Collection[str] = ()) -> None:
        self.values: list[Value] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self._reserved_names = set(reserved_names)

    def add_input(self, name: str, dtype: DTypeLike, row_shape: Sequence[int]) -> Value:
        """Declare the graph input `name`, of shape (N, *row_shape)."""
        self.inputs.append(_make_value_info(name, dtype, row_shape))
        return Value(self, name, np.dtype(dtype))

    def add_constant(self, array: Any, dtype: DTypeLike) -> Value:
        value = Value(self, self._generate_name("constant"), np.dtype(dtype), array=np.asarray(array, dtype))
        self.values.append(value)
        return value

    def add_node(
        self, operator: str, operands: Sequence[Value], dtype: DTypeLike, attributes: Mapping[str, Any]
    ) -> Value:
        value = Value(self, self._generate_name(operator), np.dtype(dtype), operator, operands, attributes)
        self.values.append(value)
        return value

    def _generate_name(self, prefix: str) -> str:
        name = f"{prefix}/{len(self.values)}"
        while name in self._reserved_names:
            name += "_"
        return name

    def to_proto(
        self, outputs: Mapping[str, tuple[Value, Sequence[int]]], metadata: Mapping[str, str]
    ) -> onnx.ModelProto:
        """Return the ONNX model without dead nodes. `outputs` maps each name to its value and the shape of one row."""
        proto = onnx.ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER_NAME, producer_version=__version__)
        proto.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in OPSET_VERSIONS.items())
        helper.set_model_props(proto, dict(metadata))
        graph = proto.graph
        graph.name = PRODUCER_NAME
        graph.input.extend(self.inputs)
        for value in collect_dependencies([output for output, _ in outputs.values()]):
            if value.array is None:
                operand_names = [operand.name for operand in value.operands]
                graph.node.append(helper.make_node(value.operator, operand_names, [value.name], **value.attributes))
            else:
                graph.initializer.append(numpy_helper.from_array(value.array, value.name))
        for name, (value, row_shape) in outputs.items():
            graph.node.append(helper.make_node("Identity", [value.name], [name]))
            graph.output.append(_make_value_info(name, value.dtype, row_shape))
        return proto


def _to_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_value_info(name: str, dtype: DTypeLike, row_shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _to_element_type(dtype), ["N", *row_shape])
