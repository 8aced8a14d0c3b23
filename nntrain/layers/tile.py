"""`Tile`, the recording context of a layer: the slice of a batch that one forward pass processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.engine.buffers import BufferPool, allocate_aligned_zeros
from nntrain.engine.language import Scalars, inline
from nntrain.engine.ops.linear import GradientFactors
from nntrain.engine.ops.lookup import TokenBags, TouchedRows
from nntrain.engine.tape import Kernel, Tape
from nntrain.layers.parameters import EmbeddingTable, Parameter


@dataclass(eq=False)
class BatchSums:
    """Buffers for reductions over a whole batch, with one list entry per `Tile.record_batch_sum` call of a tile."""

    tile_count: int
    thread_count: int
    partials: list[Array] = field(default_factory=list)  # each (tile_count, size)
    totals: list[Array] = field(default_factory=list)  # each (thread_count, size)


@dataclass(frozen=True, eq=False)
class Tile:
    """The buffers and tapes for `width` examples, which lie along the last axis of every activation buffer.

    A layer is independent of which rows the tile holds and of which thread runs the tile.
    """

    index: int
    thread: int
    width: int
    max_examples: int  # min(width, batch size)
    training: bool
    storage: Array  # the network's flat vector of parameters and running statistics
    gradients: Array  # this thread's gradient vector, with the layout of `storage`
    accumulate: Array  # (1,) nonzero to add to `gradients`, zero to overwrite them
    touched_rows: Mapping[EmbeddingTable, TouchedRows]  # where `gradients` is nonzero, for each trainable table
    category_codes: Array  # (categorical columns, width) int32, loaded if the network has an embedding table
    token_bags: TokenBags  # the n-grams of the text columns
    log_exposures: Array  # (width,) loaded if the inputs have an exposure
    valid_mask: Array  # (width,) 1 for an example, 0 for a padding lane
    rng_keys: Array  # (width,) the RNG key of each example, which changes at every step
    momentum: Array | None  # (1,) the weight of the batch in running statistics; None if this tile must not update them
    batch_sums: BatchSums
    is_forward_only: bool = False  # nothing reads a layer's inputs after its forward pass, so their memory is reused
    has_pixel_lanes: bool = False  # the lanes hold consecutive pixels of one image; requires `is_forward_only`
    features: Array | None = None  # (2, features, width) inside a backbone: its outputs and their gradient
    pool: BufferPool = field(default_factory=BufferPool)
    stages: list[Tape] = field(default_factory=lambda: [Tape()])  # separated by reductions over the batch
    column_inputs: Array | None = None  # (features, width): the table columns beside an image
    deferred_factors: dict[Parameter, GradientFactors] = field(default_factory=dict)  # of the sharded weights
    gate_inputs: dict[object, Array] = field(default_factory=dict)
    rectified_buffers: list[Array] = field(default_factory=list)  # ReLU outputs, whose gradient at a 0 is discarded

    @property
    def tape(self) -> Tape:
        """The tape of the current stage."""
        return self.stages[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.storage.dtype

    @property
    def thread_count(self) -> int:
        return self.batch_sums.thread_count

    def record(self, kernel: Kernel, *arguments: Any) -> None:
        """Record the call `kernel(*arguments)` on the current tape."""
        self.tape.record(kernel, *arguments)

    def allocate_buffer(self, *shape: int) -> Array:
        """Return an aligned array of zeros with shape (*shape, width)."""
        return allocate_aligned_zeros((*shape, self.width), self.dtype)

    def allocate_outputs(self, *shape: int) -> Array:
        """Return a buffer for a layer's outputs of `shape`, which the layer must overwrite entirely."""
        if not self.is_forward_only or len(shape) != 3:
            return self.allocate_buffer(*shape)
        channel_count, height, width = shape
        if self.has_pixel_lanes:
            shape = (channel_count, 1, ceil_div(height * width, self.width))
        return self.acquire_buffer(*shape)

    def acquire_buffer(self, *shape: int) -> Array:
        """Return a (*shape, width) array with undefined contents, for `pool.release` after its last use.

        Only images are pooled. Other buffers are small enough to stay in cache.
        """
        return self.pool.acquire((*shape, self.width), self.dtype) if len(shape) == 3 else self.allocate_buffer(*shape)

    def get_value(self, parameter: Parameter, padded: bool = False) -> Array:
        return parameter.view(self.storage, padded)

    def get_gradient(self, parameter: Parameter, padded: bool = False) -> Array:
        """Return the gradient buffer of `parameter`, or a scratch buffer if `parameter` is not trainable."""
        gradients = (
            self.gradients if parameter.trainable else allocate_aligned_zeros((parameter.span.stop,), self.dtype)
        )
        return parameter.view(gradients, padded)

    def get_gate_input(self, owner: object, inputs: Array) -> Array:
        """Return the array from which `owner`, a layer or head, selects the branch of a piecewise function.

        The result is `inputs` on the first forward pass recorded on this tile. Later passes reuse the array of the
        first pass, so that finite differences between passes never cross a non-differentiable point.
        """
        return self.gate_inputs.setdefault(owner, inputs)

    def record_batch_sum(self, size: int, kernel: Kernel, *arguments: Any) -> Array:
        """Record `kernel(*arguments, partial)`, and return the (size,) float64 sum of the partials of all tiles.

        The call ends the current stage: every tile of the batch finishes the stage before any tile starts the next.
        """
        stage = len(self.stages) - 1
        sums = self.batch_sums
        if stage == len(sums.partials):
            sums.partials.append(allocate_aligned_zeros((sums.tile_count, size), np.float64))
            sums.totals.append(allocate_aligned_zeros((sums.thread_count, size), np.float64))
        self.record(kernel, *arguments, sums.partials[stage][self.index])
        self.stages.append(Tape())
        return sums.totals[stage][self.thread]


@inline
def accumulate_gradient(gradient: Scalars, index: int, value: float, accumulate: Scalars) -> None:
    """Add `value` to gradient[index] if accumulate[0] is nonzero, or else overwrite gradient[index]."""
    gradient[index] = gradient[index] + value if accumulate[0] else value
