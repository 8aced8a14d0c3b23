"""Lowering of the primitives that replay a tape: atomics, backoff, indirect calls and the floating-point mode."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nntrain.engine import language
from nntrain.engine.host import IS_X86
from nntrain.engine.lowering.arrays import INDEXING_SIGNATURES, get_element_pointer, unpack_index
from nntrain.engine.lowering.numba_types import ArrayType
from nntrain.engine.lowering.registry import INT32, INT64, CallSite, get_int64_type, get_none_type, register_operation

SLEEP_MICROSECONDS = 50


@register_operation(language.atomic_add, get_int64_type, (ArrayType, types.Integer, types.Integer))
def _emit_atomic_add(site: CallSite) -> ir.Value:
    pointer = get_element_pointer(site, unpack_index(site))
    return site.builder.atomic_rmw("add", pointer, site.cast_argument(2), "acq_rel")


@register_operation(
    language.atomic_max, get_int64_type, *((*signature, types.Integer) for signature in INDEXING_SIGNATURES)
)
def _emit_atomic_max(site: CallSite) -> ir.Value:
    pointer = get_element_pointer(site, unpack_index(site))
    return site.builder.atomic_rmw("max", pointer, site.cast_argument(2), "acq_rel")


@register_operation(language.atomic_read, get_int64_type, *INDEXING_SIGNATURES)
def _emit_atomic_read(site: CallSite) -> ir.Value:
    return site.builder.load_atomic(get_element_pointer(site, unpack_index(site)), "acquire", align=8)


@register_operation(language.backoff, get_none_type, (types.IntegerLiteral,))
def _emit_backoff(site: CallSite) -> None:
    match site.argument_types[0].literal_value:
        case language.SPIN if IS_X86:
            site.call_function("llvm.x86.sse2.pause", ir.VoidType())
        case language.YIELD:
            site.call_function("sched_yield", INT32)
        case language.SLEEP:
            site.call_function("usleep", INT32, INT32(SLEEP_MICROSECONDS))


@register_operation(language.call_indirect, get_int64_type, (ArrayType, types.Integer, types.Integer))
def _emit_call_indirect(site: CallSite) -> ir.Value:
    entry_point_type = ir.FunctionType(INT64, [INT64.as_pointer()]).as_pointer()
    address = site.builder.load(get_element_pointer(site, [site.cast_argument(1)]))
    entry_point = site.builder.inttoptr(address, entry_point_type)
    return site.builder.call(entry_point, [get_element_pointer(site, [site.cast_argument(2)])])


@register_operation(language.set_float_mode, get_int64_type, (types.Integer,))
def _emit_set_float_mode(site: CallSite) -> ir.Value:
    if not IS_X86:
        return INT64(0)
    mode_pointer = cgutils.alloca_once(site.builder, INT32)
    site.call_function("llvm.x86.sse.stmxcsr", ir.VoidType(), mode_pointer)
    previous_mode = site.builder.load(mode_pointer)
    site.builder.store(site.cast_argument(0, types.int32), mode_pointer)
    site.call_function("llvm.x86.sse.ldmxcsr", ir.VoidType(), mode_pointer)
    return site.builder.zext(previous_mode, INT64)
