"""LLVM IR generation for the kernel language. Importing this package registers every primitive with Numba."""

from nntrain.engine.lowering import arrays, system, transcendental, vectors

__all__ = ["arrays", "system", "transcendental", "vectors"]
