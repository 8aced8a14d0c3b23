"""Lowering of the operators, casts and reductions on SIMD vectors."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nntrain.engine import language
from nntrain.engine.host import LANES
from nntrain.engine.lowering.numba_types import ArrayType, VectorType
from nntrain.engine.lowering.registry import (
    INT32,
    INT64,
    CallSite,
    get_first_vector_type,
    get_int64_type,
    get_intrinsic_suffix,
    make_index_vector,
    register_operation,
)

MASK_TYPE = VectorType(types.boolean)
BINARY_SIGNATURES = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
# For each operator, the `IRBuilder` methods for floats and for unsigned integers. An empty name means unsupported.
ARITHMETIC_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", ""),
    "and": ("", "and_"),
    "or": ("", "or_"),
    "xor": ("", "xor"),
    "rshift": ("", "lshr"),
}
COMPARISON_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _cast_operands(site: CallSite) -> tuple[ir.Value, ir.Value]:
    """Return both operands of the binary operator at `site`, cast to the type of the first vector operand."""
    vector_type = get_first_vector_type(*site.argument_types)
    return site.cast_argument(0, vector_type), site.cast_argument(1, vector_type)


def _has_float_operands(site: CallSite) -> bool:
    return isinstance(get_first_vector_type(*site.argument_types).dtype, types.Float)


def _register_arithmetic(operation: Any, float_instruction: str, integer_instruction: str) -> None:
    @register_operation(operation, get_first_vector_type, *BINARY_SIGNATURES)
    def emit_arithmetic(site: CallSite) -> ir.Value:
        x, y = _cast_operands(site)
        if _has_float_operands(site):
            # FMA contraction is the only fast-math flag, so NaN semantics and the summation order are preserved.
            return getattr(site.builder, float_instruction)(x, y, flags=("contract",))
        return getattr(site.builder, integer_instruction)(x, y)


def _register_comparison(operation: Any, symbol: str) -> None:
    @register_operation(operation, lambda *_: MASK_TYPE, *BINARY_SIGNATURES)
    def emit_comparison(site: CallSite) -> ir.Value:
        x, y = _cast_operands(site)
        if not _has_float_operands(site):
            return site.builder.icmp_unsigned(symbol, x, y)
        if symbol == "!=":  # This is the only comparison that is true for NaN.
            return site.builder.fcmp_unordered(symbol, x, y)
        return site.builder.fcmp_ordered(symbol, x, y)


def _register_unary_intrinsic(operation: Any, name: str, *signatures: tuple[type]) -> None:
    @register_operation(operation, lambda argument_type: argument_type, *signatures)
    def emit_intrinsic(site: CallSite) -> ir.Value:
        (x,) = site.arguments
        return site.call_function(f"llvm.{name}.{get_intrinsic_suffix(x.type)}", x.type, x)


for _name, _instructions in ARITHMETIC_INSTRUCTIONS.items():
    _register_arithmetic(getattr(operator, f"__{_name}__"), *_instructions)
    _register_arithmetic(getattr(operator, f"__i{_name}__"), *_instructions)
for _name, _symbol in COMPARISON_SYMBOLS.items():
    _register_comparison(getattr(operator, _name), _symbol)
_register_unary_intrinsic(abs, "fabs", (VectorType,))
_register_unary_intrinsic(language.sqrt, "sqrt", (VectorType,), (types.Float,))
_register_unary_intrinsic(language.floor, "floor", (VectorType,))


@register_operation(operator.neg, get_first_vector_type, (VectorType,))
def _emit_negation(site: CallSite) -> ir.Value:
    return site.builder.fneg(site.arguments[0])


@register_operation(
    language.where,
    lambda _, *branch_types: get_first_vector_type(*branch_types),
    *((VectorType, *signature) for signature in BINARY_SIGNATURES),
)
def _emit_where(site: CallSite) -> ir.Value:
    if_true = site.cast_argument(1, site.result_type)
    if_false = site.cast_argument(2, site.result_type)
    return site.builder.select(site.arguments[0], if_true, if_false)


@register_operation(
    language.splat, lambda like, _: VectorType(like.dtype), (ArrayType, types.Number), (VectorType, types.Number)
)
def _emit_splat(site: CallSite) -> ir.Value:
    return site.cast_argument(1, site.result_type)


@register_operation(
    language.cast_like, lambda like, _: VectorType(like.dtype), (ArrayType, VectorType), (VectorType, VectorType)
)
def _emit_cast_like(site: CallSite) -> ir.Value:
    builder = site.builder
    source, target = site.argument_types[1].dtype, site.result_type.dtype
    if source == target:
        return site.arguments[1]
    if not isinstance(target, types.Float):
        cast = builder.fptosi
    elif isinstance(source, types.Float):
        cast = builder.fpext if source.bitwidth < target.bitwidth else builder.fptrunc
    else:
        cast = builder.sitofp if source.signed else builder.uitofp
    return cast(site.arguments[1], site.context.get_value_type(site.result_type))


@register_operation(language.to_bitmask, get_int64_type, (VectorType,))
def _emit_to_bitmask(site: CallSite) -> ir.Value:
    return site.builder.zext(site.builder.bitcast(site.arguments[0], ir.IntType(LANES)), INT64)


@register_operation(language.count_trailing_zeros, get_int64_type, (types.Integer,))
def _emit_count_trailing_zeros(site: CallSite) -> ir.Value:
    is_zero_poison = cgutils.true_bit
    return site.builder.cttz(site.cast_argument(0), is_zero_poison)


@register_operation(language.reduce_sum, lambda vector: vector.dtype, (VectorType,))
def _emit_reduce_sum(site: CallSite) -> ir.Value:
    """Emit a tree reduction that repeatedly adds the upper half of the vector to the lower half."""
    builder = site.builder
    (vector,) = site.arguments
    half = LANES // 2
    while half:
        low = builder.shuffle_vector(vector, vector, make_index_vector(range(half)))
        high = builder.shuffle_vector(vector, vector, make_index_vector(range(half, 2 * half)))
        vector = builder.fadd(low, high)
        half //= 2
    return builder.extract_element(vector, INT32(0))
