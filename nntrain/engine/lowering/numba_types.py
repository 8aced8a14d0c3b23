"""The Numba types of the kernel language, and their data models."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import make_attribute_wrapper, models, register_model

from nntrain.engine.host import LANES


class VectorType(types.Type):
    """A SIMD vector of `LANES` elements of `dtype`."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


class ArrayType(types.Type):
    """An array argument. `view` is the name of its annotation: "Vectors", "Scalars" or "Strided"."""

    def __init__(self, view: str, dtype: types.Type, ndim: int) -> None:
        self.view = view
        self.dtype = dtype
        self.ndim = ndim
        self.element_type = VectorType(dtype) if view == "Vectors" else dtype
        super().__init__(f"{view}({dtype}, {ndim})")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        lane_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_type, LANES))


@register_model(ArrayType)
class ArrayModel(models.StructModel):
    """The layout that `tape` encodes: the address, the shape, and the strides in bytes."""

    def __init__(self, manager: Any, array_type: ArrayType) -> None:
        tuple_type = types.UniTuple(types.int64, array_type.ndim)
        super().__init__(manager, array_type, [("data", types.voidptr), ("shape", tuple_type), ("strides", tuple_type)])


make_attribute_wrapper(ArrayType, "shape", "shape")
