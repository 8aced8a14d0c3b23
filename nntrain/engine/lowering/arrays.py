"""Lowering of indexing and of the other primitives that access memory. The array is always a call's first argument."""

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nntrain.engine import language
from nntrain.engine.host import LANES
from nntrain.engine.loader import CHECK_BOUNDS
from nntrain.engine.lowering.numba_types import ArrayType, VectorType
from nntrain.engine.lowering.registry import (
    INT32,
    INT64,
    CallSite,
    get_int64_type,
    get_intrinsic_suffix,
    get_none_type,
    make_index_vector,
    register_operation,
)

INDEXING_SIGNATURES = (ArrayType, types.Integer), (ArrayType, types.BaseTuple)
PREFETCH_LOCALITY = 3  # The argument of `llvm.prefetch` that keeps the line in every cache level.
PREFETCH_DATA_CACHE = 1


def _get_array_struct(site: CallSite) -> cgutils.Structure:
    return site.context.make_helper(site.builder, site.argument_types[0], site.arguments[0])


def _unpack_shape(site: CallSite) -> list[ir.Value]:
    return cgutils.unpack_tuple(site.builder, _get_array_struct(site).shape)


def unpack_index(site: CallSite) -> list[ir.Value]:
    """Return the second argument of `site`, an integer or a tuple of integers, as one int64 value per axis."""
    index_type = site.argument_types[1]
    if isinstance(index_type, types.Integer):
        return [site.cast_argument(1)]
    components = zip(cgutils.unpack_tuple(site.builder, site.arguments[1]), index_type, strict=True)
    return [site.context.cast(site.builder, value, value_type, types.int64) for value, value_type in components]


def _emit_bounds_check(site: CallSite, index: list[ir.Value]) -> None:
    for axis_index, axis_length in zip(index, _unpack_shape(site), strict=True):
        with cgutils.if_unlikely(site.builder, site.builder.icmp_unsigned(">=", axis_index, axis_length)):
            site.call_function("abort", ir.VoidType())


def get_element_pointer(site: CallSite, index: list[ir.Value], check_bounds: bool = CHECK_BOUNDS) -> ir.Value:
    """Return a pointer to the element at `index` of the array that is the first argument of `site`."""
    builder = site.builder
    array_type = site.argument_types[0]
    array = _get_array_struct(site)
    if check_bounds:
        _emit_bounds_check(site, index)
    strides = cgutils.unpack_tuple(builder, array.strides)
    if array_type.view != "Strided":  # A contiguous last axis has a compile-time stride.
        itemsize = array_type.dtype.bitwidth // 8
        strides[-1] = INT64(itemsize * LANES if array_type.view == "Vectors" else itemsize)
    pointer = array.data
    for axis_index, stride in zip(index, strides, strict=True):
        pointer = builder.gep(pointer, [builder.mul(axis_index, stride)])
    return builder.bitcast(pointer, site.context.get_value_type(array_type.element_type).as_pointer())


@register_operation(len, get_int64_type, (ArrayType,))
def _emit_len(site: CallSite) -> ir.Value:
    return _unpack_shape(site)[0]


@register_operation(operator.getitem, lambda array, _: array.element_type, *INDEXING_SIGNATURES)
def _emit_getitem(site: CallSite) -> ir.Value:
    return site.builder.load(get_element_pointer(site, unpack_index(site)), align=1)


@register_operation(
    operator.setitem,
    get_none_type,
    *((*signature, value_type) for signature in INDEXING_SIGNATURES for value_type in (VectorType, types.Number)),
)
def _emit_setitem(site: CallSite) -> None:
    value = site.cast_argument(2, site.argument_types[0].element_type)
    site.builder.store(value, get_element_pointer(site, unpack_index(site)), align=1)


def _call_prefetch_intrinsic(site: CallSite, for_write: bool) -> None:
    pointer = site.builder.bitcast(get_element_pointer(site, unpack_index(site), check_bounds=False), cgutils.voidptr_t)
    options = INT32(int(for_write)), INT32(PREFETCH_LOCALITY), INT32(PREFETCH_DATA_CACHE)
    site.call_function("llvm.prefetch.p0", ir.VoidType(), pointer, *options)


@register_operation(language.prefetch, get_none_type, *INDEXING_SIGNATURES)
def _emit_prefetch(site: CallSite) -> None:
    _call_prefetch_intrinsic(site, for_write=False)


@register_operation(language.prefetch_for_write, get_none_type, *INDEXING_SIGNATURES)
def _emit_prefetch_for_write(site: CallSite) -> None:
    _call_prefetch_intrinsic(site, for_write=True)


@register_operation(
    language.allocate_registers,
    lambda like, *_: ArrayType("Vectors", like.dtype, 2),
    (ArrayType, types.IntegerLiteral, types.IntegerLiteral),
)
def _emit_allocate_registers(site: CallSite) -> ir.Value:
    builder = site.builder
    row_count, column_count = (literal.literal_value for literal in site.argument_types[1:])
    vector_type = site.context.get_value_type(site.result_type.element_type)
    storage = cgutils.alloca_once(builder, ir.ArrayType(vector_type, row_count * column_count))
    for i in range(row_count * column_count):
        builder.store(vector_type(None), cgutils.gep(builder, storage, 0, i))
    vector_bytes = LANES * site.result_type.dtype.bitwidth // 8
    array = site.context.make_helper(builder, site.result_type)
    array.data = builder.bitcast(storage, cgutils.voidptr_t)
    array.shape = cgutils.pack_array(builder, [INT64(row_count), INT64(column_count)])
    array.strides = cgutils.pack_array(builder, [INT64(column_count * vector_bytes), INT64(vector_bytes)])
    return array._getvalue()


@register_operation(language.transpose, get_none_type, (ArrayType,))
def _emit_transpose(site: CallSite) -> None:
    """Emit log2(LANES) shuffle stages. Each swaps the off-diagonal quadrants of every block of size `2 * span`."""
    pointers = [get_element_pointer(site, [INT64(i), INT64(0)]) for i in range(LANES)]
    rows = [site.builder.load(pointer, align=1) for pointer in pointers]
    for stage in range(LANES.bit_length() - 1):
        span = 1 << stage
        upper_mask = make_index_vector([LANES + i - span if i & span else i for i in range(LANES)])
        lower_mask = make_index_vector([LANES + i if i & span else i + span for i in range(LANES)])
        rows = [
            site.builder.shuffle_vector(rows[i & ~span], rows[i | span], lower_mask if i & span else upper_mask)
            for i in range(LANES)
        ]
    for row, pointer in zip(rows, pointers, strict=True):
        site.builder.store(row, pointer, align=1)


@register_operation(
    language.load_masked, lambda array, *_: VectorType(array.dtype), (ArrayType, types.Integer, types.Integer)
)
def _emit_load_masked(site: CallSite) -> ir.Value:
    """Emit a masked load only at the end of a row, because masked loads are slow without AVX-512."""
    builder = site.builder
    vector_type = site.context.get_value_type(site.result_type)
    row = site.cast_argument(1)
    start = site.cast_argument(2)
    pointer = builder.bitcast(get_element_pointer(site, [row, start]), vector_type.as_pointer())
    remaining_count = builder.trunc(builder.sub(_unpack_shape(site)[1], start), INT32)
    with builder.if_else(builder.icmp_signed(">=", remaining_count, INT32(LANES))) as (if_full, if_partial):
        with if_full:
            full_value = builder.load(pointer, align=1)
            full_block = builder.block
        with if_partial:
            mask = builder.icmp_signed("<", make_index_vector(range(LANES)), site.broadcast_scalar(remaining_count))
            intrinsic = f"llvm.masked.load.{get_intrinsic_suffix(vector_type)}.p0"
            partial_value = site.call_function(intrinsic, vector_type, pointer, INT32(1), mask, vector_type(None))
            partial_block = builder.block
    value = builder.phi(vector_type)
    value.add_incoming(full_value, full_block)
    value.add_incoming(partial_value, partial_block)
    return value


@register_operation(language.gather, lambda array, *_: array.element_type, (ArrayType, types.BaseTuple, VectorType))
def _emit_gather(site: CallSite) -> ir.Value:
    builder = site.builder
    index = unpack_index(site)
    vector_type = site.context.get_value_type(site.result_type)
    row_offsets = builder.fptosi(site.arguments[2], ir.VectorType(INT32, LANES))
    if CHECK_BOUNDS:
        for lane in range(LANES):
            row_offset = builder.sext(builder.extract_element(row_offsets, INT32(lane)), INT64)
            _emit_bounds_check(site, [index[0], builder.add(index[1], row_offset), index[2]])
    row_stride = builder.trunc(builder.extract_value(_get_array_struct(site).strides, 1), INT32)
    itemsize = site.result_type.dtype.bitwidth // 8
    lane_offsets = make_index_vector(range(0, LANES * itemsize, itemsize))
    byte_offsets = builder.add(builder.mul(row_offsets, site.broadcast_scalar(row_stride)), lane_offsets)
    base = builder.bitcast(get_element_pointer(site, index), cgutils.voidptr_t)
    value = vector_type(None)
    for lane in map(INT32, range(LANES)):
        pointer = builder.gep(base, [builder.extract_element(byte_offsets, lane)])
        element = builder.load(builder.bitcast(pointer, vector_type.element.as_pointer()))
        value = builder.insert_element(value, element, lane)
    return value
