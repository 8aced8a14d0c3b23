"""Parameters, their layout in one flat storage vector, and their initializers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import ALIGNMENT, get_row_stride, round_up

type Initializer = Callable[[np.random.Generator, tuple[int, ...]], Array]
type Role = Literal["weight", "bias", "other", "statistic"]


@dataclass(eq=False)
class Parameter:
    """A named array at `offset` in a flat storage vector.

    `role` selects the weight decay that applies. A "statistic" is estimated or sampled instead of being trained.
    """

    name: str
    shape: tuple[int, ...]
    role: Role
    initializer: Initializer
    frozen: bool = False
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def trainable(self) -> bool:
        return not self.frozen and self.role != "statistic"

    @property
    def span(self) -> slice:
        """The slice of the storage vector that holds the parameter, with each row zero-padded for SIMD alignment."""
        row_count = self.shape[0] if len(self.shape) > 1 else 1
        return slice(self.offset, self.offset + row_count * get_row_stride(self.size // row_count))

    def view(self, storage: Array, padded: bool = False) -> Array:
        """Return the parameter's view of `storage`: a vector, or a matrix with one row per unit or filter.

        With `padded`, matrix rows include their zero padding up to a multiple of `ALIGNMENT`.
        """
        if len(self.shape) == 1:
            return storage[self.span][: self.size]
        column_count = self.size // self.shape[0]
        if padded:
            column_count = round_up(column_count, ALIGNMENT)
        return storage[self.span].reshape(self.shape[0], -1)[:, :column_count]


@dataclass(eq=False)
class EmbeddingTable(Parameter):
    """A (units, entries) matrix that is stored transposed, so that the vector of each entry is one contiguous row."""

    is_lazy: bool = False  # a first-order optimizer updates only the rows that occur in the batch

    @property
    def entry_count(self) -> int:
        return self.shape[1]

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.entry_count * round_up(self.shape[0], ALIGNMENT))

    def view(self, storage: Array, padded: bool = False) -> Array:
        rows = storage[self.span].reshape(self.entry_count, -1)
        return rows.T if padded else rows.T[: self.shape[0]]


def assign_offsets(parameters: Iterable[Parameter]) -> int:
    """Assign consecutive offsets to `parameters`, and return the total storage size."""
    offset = 0
    for parameter in parameters:
        parameter.offset = offset
        offset = parameter.span.stop
    return offset


def make_constant_initializer(value: float | Array) -> Initializer:
    return lambda rng, shape: np.broadcast_to(value, shape)


def make_normal_initializer(std: float) -> Initializer:
    return lambda rng, shape: rng.standard_normal(shape) * std


def make_variance_scaling_initializer(rule: str) -> Initializer:
    """Return a normal initializer for (units, inputs, *kernel_size) weights. `rule` is "lecun", "he" or "glorot"."""

    def initialize_weight(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        fan_in = math.prod(shape[1:])
        fan_out = shape[0] * math.prod(shape[2:])
        variance = {"lecun": 1 / fan_in, "he": 2 / fan_in, "glorot": 2 / (fan_in + fan_out)}[rule]
        return make_normal_initializer(math.sqrt(variance))(rng, shape)

    return initialize_weight
