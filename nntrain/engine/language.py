"""The kernel language: the subset of Python that Numba compiles, plus SIMD vectors of `LANES` elements.

A kernel is a plain function whose annotations declare the view of each argument. This module does not import Numba:
the primitives are only declarations, and the `lowering` package generates their LLVM IR when a kernel is compiled.

Vectors support the arithmetic, comparison and bitwise operators. A scalar operand is cast to the dtype of the vector
operand, so one kernel supports float32 and float64. Indices must be non-negative, and are bounds-checked only when
NNTRAIN_CHECK_BOUNDS=1.
"""

from collections.abc import Callable
from typing import Any, Protocol

type Vector = Any


class _ArrayView(Protocol):
    shape: tuple[int, ...]

    def __len__(self) -> int: ...
    def __getitem__(self, index: int | tuple[int, ...]) -> Any: ...
    def __setitem__(self, index: int | tuple[int, ...], value: Any) -> None: ...


class Vectors(_ArrayView, Protocol):
    """An array whose last axis is contiguous, and is sized and indexed in vectors of `LANES` elements."""


class Scalars(_ArrayView, Protocol):
    """An array of scalars whose last axis is contiguous."""


class Strided(_ArrayView, Protocol):
    """An array of scalars with arbitrary strides, such as a transposed or broadcast view."""


type Constexpr = Any
"""A compile-time constant: an integer or an `@inline` function. Each value compiles a separate specialization."""

INLINE_FUNCTIONS: list[Callable[..., Any]] = []

SPIN, YIELD, SLEEP = range(3)
"""The strategies of `backoff`."""


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` so that kernels can call it. Every call is inlined."""
    INLINE_FUNCTIONS.append(function)
    return function


def primitive(declaration: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `declaration` as an operation that `lowering` implements, and that only kernels can call."""
    return declaration


@primitive
def where(condition: Vector, if_true: Vector | float, if_false: Vector | float) -> Vector:
    """Select `if_true` in the lanes where `condition` is true, and `if_false` in the other lanes."""


@primitive
def splat(like: Vectors | Vector, value: float) -> Vector:
    """Broadcast `value` to every lane of a vector with the dtype of `like`."""


@primitive
def cast_like(like: Vectors | Vector, vector: Vector) -> Vector:
    """Cast `vector` to the dtype of `like`. A cast to an integer dtype truncates toward zero."""


@primitive
def reduce_sum(vector: Vector) -> Any:
    """Return the sum of the lanes of `vector`, added in a deterministic order."""


@primitive
def to_bitmask(condition: Vector) -> Any:
    """Return an integer whose bit i is lane i of `condition`."""


@primitive
def count_trailing_zeros(word: int) -> Any:
    """Return the index of the least significant set bit of `word`, which must be nonzero."""


@primitive
def allocate_registers(like: Vectors, row_count: Constexpr, column_count: Constexpr) -> Any:
    """Return a local (row_count, column_count) array of zero vectors with the dtype of `like`.

    The array stays in registers if every loop over it has a constant trip count.
    """


@primitive
def transpose(block: Vectors) -> None:
    """Transpose in place the LANES x LANES `block` that `allocate_registers(like, LANES, 1)` returned."""


@primitive
def load_masked(array: Scalars, row: int, start: int) -> Vector:
    """Load `array[row, start : start + LANES]`, with zeros in the lanes past the end of the row."""


@primitive
def gather(array: Vectors, index: tuple[int, int, int], row_offsets: Vector) -> Vector:
    """Load each lane i from lane i of `array[a, b + row_offsets[i], c]`, where `index` is (a, b, c).

    `row_offsets` is a floating-point vector with integer values.
    """


@primitive
def prefetch(array: _ArrayView, index: int | tuple[int, ...]) -> None:
    """Prefetch `array[index]` into the CPU cache. `index` may be out of bounds."""


@primitive
def prefetch_for_write(array: _ArrayView, index: int | tuple[int, ...]) -> None:
    """Prefetch `array[index]` with write intent, which also invalidates its cache line on other cores."""


@primitive
def sqrt(x: Vector) -> Vector:
    """Return the square root of `x`, which may also be a scalar."""


@primitive
def floor(x: Vector) -> Vector:
    """Round `x` toward negative infinity."""


@primitive
def exp(x: Vector) -> Vector:
    """Return e^x, saturating just below overflow."""


@primitive
def expm1(x: Vector) -> Vector:
    """Return e^x - 1, without cancellation near x = 0."""


@primitive
def log(x: Vector) -> Vector:
    """Return the natural logarithm of `x`, which must be positive."""


@primitive
def sin_turns(turns: Vector) -> Vector:
    """Return sin(2 pi turns)."""


@primitive
def atomic_add(array: Scalars, index: int, value: int) -> Any:
    """Atomically add `value` to the integer `array[index]`, and return the previous value."""


@primitive
def atomic_max(array: Scalars, index: int | tuple[int, ...], value: int) -> Any:
    """Atomically set the integer `array[index]` to max(array[index], value), and return the previous value."""


@primitive
def atomic_read(array: Scalars, index: int | tuple[int, ...]) -> Any:
    """Load the integer `array[index]` with acquire ordering, so the earlier stores of its last writer are visible."""


@primitive
def backoff(strategy: Constexpr) -> None:
    """Back off by `strategy`: `SPIN` pauses the core, `YIELD` yields to the scheduler, `SLEEP` suspends the thread."""


@primitive
def call_indirect(words: Scalars, address_index: int, frame_index: int) -> Any:
    """Call the kernel at the address `words[address_index]` with the arguments that start at `words[frame_index]`."""


@primitive
def set_float_mode(mode: int) -> Any:
    """Set the x86 MXCSR register to `mode`, and return the previous value. This is a no-op on other processors."""


@inline
def maximum(x: Vector, y: Vector) -> Vector:
    """Return the elementwise maximum of `x` and `y`. A NaN in `x` propagates."""
    return where(x < y, y, x)


@inline
def minimum(x: Vector, y: Vector) -> Vector:
    """Return the elementwise minimum of `x` and `y`. A NaN in `x` propagates."""
    return where(x > y, y, x)


@inline
def is_number(x: Vector) -> Vector:
    """Return whether each lane of `x` is not NaN."""
    return abs(x) >= 0


@inline
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@inline
def softplus(x: Vector) -> Vector:
    """Return log(1 + e^x), without overflow."""
    return maximum(x, 0) + log(1 + exp(-abs(x)))


@inline
def tanh(x: Vector) -> Vector:
    exp_minus_one = expm1(-2 * abs(x))
    magnitude = -exp_minus_one / (exp_minus_one + 2)
    return where(x < 0, -magnitude, magnitude)
