"""The `Layer` base class and the `Sequential` container."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.layers.parameters import Parameter
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.heads.targets import Targets

type Shape = tuple[int, ...]
"""The shape of one example: (features,) or (channels, height, width)."""

type Backward = Callable[[Array, Array | None], None]
"""backward(d_outputs, d_inputs) records the parameter gradients, and the input gradient unless `d_inputs` is None.

It may overwrite `d_outputs`.
"""

# Bounds on the sample that data-dependent initialization reads.
MIN_SAMPLE_ROWS = 100
MAX_SAMPLE_ROWS = 50_000
MAX_SAMPLE_VALUES = 4_000_000


class Layer:
    """A differentiable function whose forward and backward passes are recorded as kernel calls on a `Tile`."""

    shape: Shape  # the output shape
    parameters: Sequence[Parameter] = ()
    children: Sequence[Layer] = ()
    buffers: Mapping[str, Array] = {}  # stored arrays, by name, whose shapes and dtypes depend on the training data
    in_place = False  # `d_inputs` may alias `d_outputs`
    uses_batch_statistics = False  # in training, the outputs for one example depend on the rest of the batch
    reads_columns = False  # its children read the table columns beside an image
    reads_category_codes = False  # it requires `Tile.category_codes`
    is_stochastic = False  # the layer draws random numbers at every training step
    is_batch_invariant = False  # the network must round a single example as it does in a batch
    extra_block: Sequential | None = None  # the descendants that the layer adds to those of the config

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        """Record the forward pass on `tile`, and return the output buffer and the backward function."""
        raise NotImplementedError

    def fuse_with(self, successor: Layer, tile: Tile) -> Layer | None:
        """Return a layer that computes this one and then `successor` on `tile` in less time, if there is one."""
        return None

    def initialize_from_data(self, storage: Array, dataset: Dataset, targets: Targets) -> None:
        """Adapt the layer's initial parameters in `storage` to the training `dataset`. The default does nothing."""

    def load_buffers(self, buffers: Mapping[str, Array]) -> None:
        """Replace `buffers`, before the layer is recorded. Raise ValueError if they are inconsistent."""
        self.buffers = buffers

    @property
    def mac_count(self) -> int:
        """The number of multiply-accumulate operations per example, excluding those of `children`."""
        return math.prod(self.shape)

    def iter_layers(self) -> Iterator[Layer]:
        """Yield this layer and all its descendants in depth-first order."""
        yield self
        for child in self.children:
            yield from child.iter_layers()

    def collect_parameters(self) -> list[Parameter]:
        """Return the parameters of this layer and of all its descendants."""
        return [parameter for layer in self.iter_layers() for parameter in layer.parameters]


class Sequential(Layer):
    """Applies `layers` in order. `name` and `title` identify the corresponding config entry, if there is one."""

    def __init__(self, layers: Sequence[Layer], name: str = "", title: str = "") -> None:
        self.children = layers
        self.shape = layers[-1].shape
        self.name = name
        self.title = title

    @property
    def mac_count(self) -> int:
        return 0

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        layers = _fuse_layers(self.children, tile)
        outputs = inputs
        child_backwards = []
        for layer in layers:
            child_inputs = outputs
            outputs, child_backward = layer.forward(tile, child_inputs)
            child_backwards.append(child_backward)
            if not np.may_share_memory(child_inputs, inputs) and not np.may_share_memory(child_inputs, outputs):
                tile.pool.release(child_inputs)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            # Without `d_inputs`, backpropagation can stop at the first trainable layer.
            first_index = _find_first_trainable_index(layers) if d_inputs is None else 0
            if first_index is None:
                return
            d_child_outputs = d_outputs
            for index in range(len(layers) - 1, first_index - 1, -1):
                if index == first_index:
                    d_child_inputs = d_inputs
                elif layers[index].in_place:
                    d_child_inputs = d_child_outputs
                else:
                    d_child_inputs = tile.acquire_buffer(*layers[index - 1].shape)
                child_backwards[index](d_child_outputs, d_child_inputs)
                if d_child_outputs is not d_outputs and d_child_outputs is not d_child_inputs:
                    tile.pool.release(d_child_outputs)
                if d_child_inputs is not None:
                    d_child_outputs = d_child_inputs

        return outputs, backward


def _fuse_layers(layers: Sequence[Layer], tile: Tile) -> list[Layer]:
    fused_layers = [layers[0]]
    for layer in layers[1:]:
        if fused := fused_layers[-1].fuse_with(layer, tile):
            fused_layers[-1] = fused
        else:
            fused_layers.append(layer)
    return fused_layers


def _find_first_trainable_index(layers: Sequence[Layer]) -> int | None:
    for index, layer in enumerate(layers):
        if any(parameter.trainable for parameter in layer.collect_parameters()):
            return index
    return None


def get_sample_size(feature_count: int) -> int:
    """Return the maximum number of rows that data-dependent initialization reads for `feature_count` features."""
    return min(MAX_SAMPLE_ROWS, max(MAX_SAMPLE_VALUES // max(feature_count, 1), MIN_SAMPLE_ROWS))
