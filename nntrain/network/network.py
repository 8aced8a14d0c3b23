"""`Network`: the layers, the head, and the flat storage vector that holds all parameters."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nntrain.dataset import Array, Dataset, InputSpec, drop_images
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.errors import DataError
from nntrain.heads.base import Head
from nntrain.heads.targets import Targets
from nntrain.layers.activations import Activation
from nntrain.layers.base import Layer, Sequential, Shape
from nntrain.layers.dense import Dense
from nntrain.layers.dropout import Dropout
from nntrain.layers.embeddings import find_embedding_tables, get_category_widths
from nntrain.layers.parameters import EmbeddingTable, Parameter, assign_offsets
from nntrain.layers.pooling import Pool
from nntrain.rng import make_parameter_rng
from nntrain.stored_format import Weights

type BodyBuilder = Callable[[Sequence[Layer]], Sequential]
"""Combines the layers of a network, in execution order."""


class LayerSummary(NamedTuple):
    """The name, description, output shape and parameter count of one config layer."""

    name: str
    title: str
    shape: Shape
    parameters: int


class TextInput(NamedTuple):
    """The index in `Network.blocks` of the dense layer that reads the n-grams of text, and their settings."""

    block_index: int = -1
    dropout: float = 0.0
    gate_std: float | None = None


def get_input_shape(input_spec: InputSpec) -> Shape:
    """Return the input shape without embeddings: (channels, height, width), or (numeric + one-hot features,)."""
    if len(input_spec.shape) == 3 and not input_spec.cardinalities:
        height, width, channel_count = input_spec.shape
        return channel_count, height, width
    return (math.prod(input_spec.shape) + sum(input_spec.cardinalities),)


class Network:
    """A feedforward network whose parameters are views of one flat `storage` vector.

    storage[:trainable_size] holds the trainable parameters, of which `lazy_tables` come last, and the rest holds
    frozen parameters and statistics. Matrix rows are padded for SIMD alignment. `get_parameter_vector` and
    `set_parameter_vector` access the trainable values without the padding.

    `embedding_tables` maps each embedded categorical column to its table. `category_widths` has the number of inputs
    for each categorical column: its embedding dimension, or else its cardinality. `text_table` has the weights of
    the n-grams of all text columns, which are sparse inputs of one dense layer.

    `blocks` has one entry per config layer, and `body` has the same layers in execution order. `trunk` is `body`
    without the exposure and the constant logits of the head.
    """

    def __init__(
        self,
        inputs: InputSpec,
        targets: Targets,
        hidden_blocks: Sequence[Sequential],
        output_layer: Dense,
        head: Head,
        dtype: DTypeLike,
        build_body: BodyBuilder = Sequential,
        text_input: TextInput = TextInput(),  # noqa: B008 (immutable)
    ) -> None:
        self.input_spec = inputs
        self.targets = targets
        self.output_layer = output_layer
        self.head = head
        self.dtype = np.dtype(dtype)
        self.blocks = [*hidden_blocks, Sequential([output_layer], "output", head.title)]
        self.text_table: EmbeddingTable | None = None
        self.text_input = text_input
        if sum(inputs.table_spec.vocabulary_sizes):
            from nntrain.layers.text_embedding import insert_text_embedding

            self.text_table = insert_text_embedding(
                self.blocks[text_input.block_index], inputs.table_spec, text_input.dropout, text_input.gate_std
            )
        trunk_layers = _reorder_max_pooling([layer for block in self.blocks for layer in block.children])
        _mark_sparse_inputs(trunk_layers)
        self.trunk = build_body(trunk_layers)
        self.body: Layer = self.trunk
        exposure_logits = head.exposure_logits if inputs.has_exposure else ()
        if head.constant_logits or exposure_logits:
            from nntrain.layers.adjusted_logits import AdjustedLogits

            assert output_layer.bias
            self.body = AdjustedLogits(self.trunk, output_layer.bias, head.constant_logits, exposure_logits)
        self.blocks += [layer.extra_block for layer in self.body.iter_layers() if layer.extra_block]

        all_parameters = [parameter for block in self.blocks for parameter in block.collect_parameters()]
        all_parameters += self.body.parameters
        self.named_parameters = {parameter.name: parameter for parameter in all_parameters}
        self.parameters = [parameter for parameter in all_parameters if parameter.trainable]
        non_trainable = [parameter for parameter in all_parameters if not parameter.trainable]
        self.trainable_tables = [parameter for parameter in self.parameters if isinstance(parameter, EmbeddingTable)]
        self.lazy_tables = [table for table in self.trainable_tables if table.is_lazy]
        dense = [parameter for parameter in self.parameters if parameter not in self.lazy_tables]
        self.storage_size = assign_offsets([*dense, *self.lazy_tables, *non_trainable])
        self.trainable_size = max((parameter.span.stop for parameter in self.parameters), default=0)

        layers = list(self.body.iter_layers())
        self.embedding_tables = find_embedding_tables(layers)
        self.category_widths = get_category_widths(inputs.table_spec, self.embedding_tables)
        self.table_shape = get_input_shape(inputs.table_spec._replace(cardinalities=self.category_widths))
        self.input_shape = get_input_shape(inputs) if inputs.columns else self.table_shape
        self.mac_count = sum(layer.mac_count for layer in layers)
        self.activation_count = math.prod(self.input_shape) + sum(math.prod(layer.shape) for layer in layers)
        self.is_spatial = any(len(layer.shape) == 3 for layer in layers)
        self.uses_batch_statistics = any(layer.uses_batch_statistics for layer in layers)
        self.is_batch_invariant = any(layer.is_batch_invariant for layer in layers)
        self.reads_category_codes = any(layer.reads_category_codes for layer in layers)
        self.buffered_layers = [layer for layer in layers if layer.buffers]
        self.is_stochastic = any(layer.is_stochastic for layer in layers)

    @cached_property
    def storage(self) -> Array:
        return allocate_aligned_zeros((self.storage_size,), self.dtype)

    @cached_property
    def storage_indices(self) -> Array:
        """The index in `storage` of each element of `get_parameter_vector()`."""
        indices = np.arange(self.trainable_size)
        return np.concatenate([parameter.view(indices).ravel() for parameter in self.parameters])

    @property
    def parameter_count(self) -> int:
        """The number of trainable and frozen values, excluding statistics."""
        return _count_parameters(self.named_parameters.values())

    def gather_trainable(self, storage: Array) -> Array:
        """Return `storage[storage_indices]`, without allocating those indices."""
        return np.concatenate([parameter.view(storage).ravel() for parameter in self.parameters])

    def get_parameter_vector(self) -> Array:
        """Return a float64 copy of the trainable parameters as one vector."""
        return self.storage[self.storage_indices].astype(np.float64)

    def set_parameter_vector(self, vector: Array) -> None:
        self.storage[self.storage_indices] = vector

    def get_parameter_slices(self) -> dict[str, slice]:
        """Map the name of each trainable parameter to its slice of `get_parameter_vector()`."""
        slices = {}
        start = 0
        for parameter in self.parameters:
            slices[parameter.name] = slice(start, start + parameter.size)
            start += parameter.size
        return slices

    def initialize_parameters(self, seed: int, dataset: Dataset | None = None) -> None:
        """Initialize each parameter from its own RNG stream, then apply data-dependent initialization on `dataset`."""
        initial_weights = {
            name: parameter.initializer(make_parameter_rng(seed, name), parameter.shape)
            for name, parameter in self.named_parameters.items()
        }
        self.load_matching_weights(initial_weights)
        if dataset is None:
            return
        column_layers = {child for layer in self.body.children if layer.reads_columns for child in layer.iter_layers()}
        table = drop_images(dataset) if column_layers else dataset
        for layer in self.body.iter_layers():
            layer.initialize_from_data(self.storage, table if layer in column_layers else dataset, self.targets)
        if self.output_layer.bias:
            weight = self.output_layer.weight.view(self.storage)
            bias = self.output_layer.bias.view(self.storage)
            self.head.initialize_output_layer(weight, bias, dataset)

    def state_dict(self, storage: Array | None = None) -> Weights:
        """Return a copy of every parameter by name, read from `storage` (default: `self.storage`), and `buffers`."""
        if storage is None:
            storage = self.storage
        return self.buffers | {
            name: parameter.view(storage).copy(order="K").reshape(parameter.shape)
            for name, parameter in self.named_parameters.items()
        }

    @property
    def buffers(self) -> Weights:
        """The `Layer.buffers` of all layers, which are immutable."""
        return {name: array for layer in self.buffered_layers for name, array in layer.buffers.items()}

    def load_state_dict(self, state: Weights, storage: Array | None = None) -> None:
        """Copy every parameter from `state` into `storage` (default: `self.storage`)."""
        if storage is None:
            storage = self.storage
        for name, parameter in self.named_parameters.items():
            if name not in state:
                raise DataError(f"the stored parameter '{name}' of shape {parameter.shape} is missing")
            stored_shape = np.shape(state[name])
            if stored_shape != parameter.shape:
                raise DataError(
                    f"the stored parameter '{name}' has shape {stored_shape}, but the network expects {parameter.shape}"
                )
            view = parameter.view(storage)
            view[:] = np.reshape(state[name], view.shape)
        for layer in self.buffered_layers:
            layer.load_buffers({name: state[name] for name in layer.buffers})

    def load_matching_weights(self, state: Weights) -> list[str]:
        """Load the entries of `state` that match a parameter in name and shape, and return their names."""
        matching = {
            name: state[name]
            for name, parameter in self.named_parameters.items()
            if name in state and np.shape(state[name]) == parameter.shape
        }
        for name, array in matching.items():
            view = self.named_parameters[name].view(self.storage)
            view[:] = np.reshape(array, view.shape)
        for layer in self.buffered_layers:
            if state.keys() >= layer.buffers.keys():
                layer.load_buffers({name: state[name] for name in layer.buffers})
        return list(matching)

    def summarize_layers(self) -> list[LayerSummary]:
        return [
            LayerSummary(block.name, block.title, block.shape, _count_parameters(block.collect_parameters()))
            for block in self.blocks
        ]


def _count_parameters(parameters: Iterable[Parameter]) -> int:
    return sum(parameter.size for parameter in parameters if parameter.role != "statistic")


def _mark_sparse_inputs(layers: Sequence[Layer]) -> None:
    """Set `follows_relu` on each dense layer in `layers` that reads the outputs of a ReLU, with or without dropout."""
    for pair in pairwise(layer for layer in layers if not isinstance(layer, Dropout)):
        match pair:
            case Activation(kind="relu", shape=[_]), Dense() as dense:
                dense.follows_relu = True


def _reorder_max_pooling(layers: list[Layer]) -> list[Layer]:
    """Swap each max pooling layer in `layers` with a preceding monotonic activation, in place.

    The two commute, and the activation then processes far fewer values.
    """
    for index in range(len(layers) - 1):
        match layers[index], layers[index + 1]:
            case Activation() as activation, Pool(is_max=True) as pool if activation.function.is_monotonic:
                layers[index] = pool
                layers[index + 1] = Activation(activation.name, pool.shape, activation.kind, activation.coefficient)
    return layers
