"""Registration of an operation's type inference and IR generation with Numba."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from nntrain.engine.host import LANES
from nntrain.engine.lowering.numba_types import VectorType

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


def make_index_vector(indices: Sequence[int]) -> ir.Constant:
    """Return `indices` as a constant int32 vector, such as a shuffle mask."""
    return ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))


def get_intrinsic_suffix(llvm_type: ir.Type) -> str:
    """Return the suffix for `llvm_type` in the name of an overloaded LLVM intrinsic, such as "v8f32"."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return llvm_type.intrinsic_name


@dataclass
class CallSite:
    """One call of an operation in a kernel: its arguments, their Numba types, and the IR builder at that call."""

    context: Any
    builder: ir.IRBuilder
    argument_types: tuple[Any, ...]
    arguments: tuple[ir.Value, ...]
    result_type: Any

    def cast_argument(self, index: int, target_type: types.Type = types.int64) -> ir.Value:
        """Cast argument `index` to `target_type`. A scalar is broadcast if `target_type` is a vector type."""
        source_type = self.argument_types[index]
        if isinstance(target_type, VectorType) and not isinstance(source_type, VectorType):
            return self.broadcast_scalar(self.cast_argument(index, target_type.dtype))
        return self.context.cast(self.builder, self.arguments[index], source_type, target_type)

    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        vector = self.builder.insert_element(undefined, scalar, INT32(0))
        return self.builder.shuffle_vector(vector, undefined, make_index_vector([0] * LANES))

    def call_function(self, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Emit a call of the LLVM intrinsic or libc function `name`."""
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)


type Emitter = Callable[[CallSite], ir.Value | None]


def register_operation(
    operation: Any, infer_result_type: Callable[..., Any], *signatures: tuple[Any, ...]
) -> Callable[[Emitter], Emitter]:
    """Return a decorator that registers a function as the IR emitter of `operation`.

    Each of `signatures` is a tuple of Numba type classes that the arguments may be instances of. `infer_result_type`
    maps the argument types to the result type.
    """

    def infer_type(*argument_types: types.Type) -> Any:
        for signature in signatures:
            if len(signature) == len(argument_types) and all(map(isinstance, argument_types, signature, strict=True)):
                return infer_result_type(*argument_types)
        return None

    # Numba binds the arguments of a call to this signature, and would pack `*argument_types` into one tuple.
    infer_type.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(signatures[0]))]
    )
    type_callable(operation)(lambda _: infer_type)

    def register_emitter(emitter: Emitter) -> Emitter:
        def lower_call(context: Any, builder: ir.IRBuilder, typing: Any, arguments: tuple[ir.Value, ...]) -> ir.Value:
            value = emitter(CallSite(context, builder, typing.args, arguments, typing.return_type))
            return context.get_dummy_value() if value is None else value

        for signature in signatures:
            lower_builtin(operation, *signature)(lower_call)
        return emitter

    return register_emitter


def get_none_type(*_: types.Type) -> types.Type:
    return types.none


def get_int64_type(*_: types.Type) -> types.Type:
    return types.int64


def get_first_vector_type(*argument_types: types.Type) -> VectorType:
    return next(argument_type for argument_type in argument_types if isinstance(argument_type, VectorType))
