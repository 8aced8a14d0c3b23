"""Tapes: recorded kernel calls, encoded as the 64-bit words that the compiled loop in `thread_group` replays.

A call is encoded as the kernel's address, the offset of the next call, the offset to jump by if the kernel returns
true, and the argument frame. In the frame, an array is its address, shape and strides; any other argument is one word.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nntrain.dataset import Array
from nntrain.engine.host import LANES
from nntrain.engine.language import Constexpr, Scalars, Strided, Vectors
from nntrain.engine.loader import ArgumentSpec, ArraySpec, load_kernel

type Kernel = Callable[..., Any]

# The indices of the fields that follow the kernel's address in an encoded call.
NEXT_INDEX = 1
JUMP_INDEX = 2
FRAME_INDEX = 3

# One-word opcodes, which are stored instead of a kernel's address.
BARRIER_OPCODE = 0
END_OPCODE = 1

ENTRY_POINT_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Placeholder:
    """A kernel argument whose array is bound after recording, so that one tape can run on different arrays."""

    def __init__(self, dtype: DTypeLike, ndim: int) -> None:
        self.dtype = np.dtype(dtype)
        self.ndim = ndim
        self.array = np.zeros((0,) * ndim, dtype)
        self._frame_slices: list[tuple[Any, Array]] = []

    def bind(self, array: Array) -> None:
        """Make every finalized tape that uses this placeholder operate on `array`."""
        if array is self.array:
            return
        if array.dtype != self.dtype or array.ndim != self.ndim:
            raise TypeError(
                f"placeholder expects dtype={self.dtype} and ndim={self.ndim}, "
                f"but `array` has dtype={array.dtype} and ndim={array.ndim}"
            )
        if self._frame_slices and array.shape == self.array.shape and array.strides == self.array.strides:
            address = _get_address(array)
            for _, words in self._frame_slices:
                words[0] = address
        else:
            for view, words in self._frame_slices:
                words[:] = _encode_array(view, array)
        self.array = array

    def attach_frame(self, view: Any, frame: Array) -> None:
        """Encode the bound array as `view` at the start of `frame`, and update those words on each later `bind`."""
        words = frame[: 1 + 2 * self.ndim]
        words[:] = _encode_array(view, self.array)
        self._frame_slices.append((view, words))


class Tape:
    """A sequence of encoded kernel calls."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self._placeholders: list[tuple[Placeholder, Any, int]] = []  # (placeholder, view, index in `words`)
        self._arguments: list[tuple[Any, ...]] = []  # These references keep the recorded buffers allocated.

    def record(self, kernel: Kernel, *arguments: Any) -> None:
        """Append the call `kernel(*arguments)`, loading or compiling the kernel if necessary."""
        start = len(self.words)
        self.words += [0] * FRAME_INDEX
        specs = []
        for view, argument in zip(_get_parameter_views(kernel), arguments, strict=True):
            if isinstance(argument, Placeholder):
                self._placeholders.append((argument, view, len(self.words)))
                argument = argument.array
            spec, words = _encode_argument(view, argument)
            specs.append(spec)
            self.words += words
        self.words[start] = load_kernel(kernel, tuple(specs))
        self.words[start + NEXT_INDEX] = self.words[start + JUMP_INDEX] = len(self.words) - start
        self._arguments.append(arguments)

    @contextmanager
    def repeat_while(self, kernel: Kernel, *arguments: Any) -> Iterator[None]:
        """Record a do-while loop: the calls in the `with` block repeat while `kernel(*arguments)` returns true."""
        body_start = len(self.words)
        yield
        condition_start = len(self.words)
        self.record(kernel, *arguments)
        self.words[condition_start + JUMP_INDEX] = body_start - condition_start

    def extend(self, other: Tape) -> None:
        """Append all calls of the tape `other`."""
        offset = len(self.words)
        self._placeholders += [(placeholder, view, offset + index) for placeholder, view, index in other._placeholders]
        self.words += other.words
        self._arguments += other._arguments

    def finalize(self) -> Array:
        """Return the words as an int64 array that `Placeholder.bind` updates. It is valid for this tape's lifetime."""
        words = np.array(self.words, np.int64)
        for placeholder, view, index in self._placeholders:
            placeholder.attach_frame(view, words[index:])
        return words


def prepare_call(kernel: Kernel, *arguments: Any) -> Callable[[], int]:
    """Return a function that runs `kernel(*arguments)` on the calling thread, with the GIL released.

    The function returns the kernel's result. The caller must keep the arrays in `arguments` allocated.
    """
    specs = []
    frame = []
    for view, argument in zip(_get_parameter_views(kernel), arguments, strict=True):
        spec, words = _encode_argument(view, argument)
        specs.append(spec)
        frame += words
    return partial(ENTRY_POINT_TYPE(load_kernel(kernel, tuple(specs))), struct.pack(f"{len(frame)}q", *frame))


def call_kernel(kernel: Kernel, *arguments: Any) -> int:
    """Run `kernel(*arguments)` once, and return its result."""
    return prepare_call(kernel, *arguments)()


@cache
def _get_parameter_views(kernel: Kernel) -> list[Any]:
    return [view for name, view in kernel.__annotations__.items() if name != "return"]


def _encode_argument(view: Any, argument: Any) -> tuple[ArgumentSpec, list[int]]:
    """Return the compile-time type and the frame words of `argument`, for a parameter annotated with `view`."""
    if view in (Vectors, Scalars, Strided):
        return ArraySpec(view.__name__, argument.dtype, argument.ndim), _encode_array(view, argument)
    if view is Constexpr:
        return (argument if callable(argument) else int(argument)), [0]
    if view is float:
        return float, [*struct.unpack("q", struct.pack("d", argument))]
    return int, [int(argument)]


def _encode_array(view: Any, array: Array) -> list[int]:
    """Return the address, shape and byte strides of `array`. For `Vectors`, the last axis is sized in vectors."""
    *outer_shape, length = array.shape
    if view is not Strided and array.size and length > 1 and array.strides[-1] != array.itemsize:
        raise ValueError(
            f"the last axis of a {view.__name__} argument must be contiguous, "
            f"but the array has strides {array.strides} and itemsize {array.itemsize}"
        )
    if view is Vectors:
        length, remainder = divmod(length, LANES)
        if remainder:
            raise ValueError(
                f"the last axis of a Vectors argument must be a multiple of LANES={LANES}, "
                f"but the array has shape {array.shape}"
            )
    return [_get_address(array), *outer_shape, length, *array.strides]


def _get_address(array: Array) -> int:
    """Return the data pointer of `array`, through the faster buffer protocol if `array` supports it."""
    if array.flags.carray and array.size:  # `from_buffer` requires a writable, C-contiguous, non-empty buffer.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    return array.__array_interface__["data"][0]
