"""Inference-mode passes for inspecting a network: per-example gradients and unit saturation.

`d_logits` is a (rows, logits) array. The gradient for row n is that of sum(d_logits[n] * logits[n]), which is a
vector-Jacobian product.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, copy_rows
from nntrain.engine.language import Scalars, Vectors, reduce_sum, splat, where
from nntrain.engine.tape import Placeholder
from nntrain.engine.thread_group import ThreadGroup
from nntrain.layers.activations import Activation
from nntrain.layers.tile import Tile
from nntrain.network.batch_loader import STEP, BatchLoader
from nntrain.network.executor import DEFAULT_TILE_WIDTH, Executor
from nntrain.network.loss import apply_sample_weights
from nntrain.network.network import Network
from nntrain.network.passes import Predictor

SATURATION_THRESHOLDS = {
    "tanh": 2.2,
    "sigmoid": 4.4,
}  # beyond these |inputs|, the derivative is under 5% of its maximum


def copy_gradient(gradient: Scalars, storage_indices: Scalars, cursor: Scalars, out: Scalars) -> None:
    """Copy `gradient`, without its padding, to the row of `out` for the current step."""
    for i in range(len(storage_indices)):
        out[cursor[STEP], i] = gradient[storage_indices[i]]


def count_saturated(inputs: Vectors, valid_mask: Vectors, low: float, high: float, counts: Scalars) -> None:
    """Add to counts[channel] the number of valid (positions, examples) `inputs` outside the interval (low, high]."""
    for channel in range(len(inputs)):
        lane_counts = splat(inputs, 0)
        for position in range(inputs.shape[1]):
            for n in range(len(valid_mask)):
                value = inputs[channel, position, n]
                is_in_range = (value > low) & (value <= high)
                lane_counts += where(is_in_range, 0, valid_mask[n])
        counts[channel] += reduce_sum(lane_counts)


class InputGradients:
    """Computes (rows, features) gradients with respect to the `numeric` columns, followed by one-hot categories.

    Only the categorical `columns` (default: all) are included. An embedding is a linear map of its one-hot vector.
    The table columns beside an image are not included.
    """

    def __init__(self, network: Network, columns: Sequence[int] | None = None) -> None:
        self.network = network
        self.columns = range(len(network.input_spec.cardinalities)) if columns is None else columns
        self._output = Placeholder(np.float64, 2)
        self._executor = Executor(network, DEFAULT_TILE_WIDTH, 1, self._record_tile)

    def __call__(self, dataset: ArrayDataset, d_logits: Array) -> Array:
        network = self.network
        spec = network.input_spec
        gradients = np.empty((len(dataset), math.prod(network.input_shape)))
        self._executor.load_batches(replace_targets(dataset, d_logits), np.array([0, len(dataset)]))
        self._output.bind(gradients)
        self._executor.run_batches()
        boundaries = np.cumsum([math.prod(spec.shape), *network.category_widths])
        d_numeric, *d_categories = np.split(gradients, boundaries[:-1], axis=1)
        if spec.scale is not None:
            d_numeric /= np.broadcast_to(spec.scale, spec.shape).ravel()
        d_one_hots = []
        for column in self.columns:
            table = network.embedding_tables.get(column)
            d_one_hots.append(d_categories[column] @ table.view(network.storage) if table else d_categories[column])
        return np.hstack([d_numeric, *d_one_hots]) if d_one_hots else d_numeric

    def _record_tile(self, tile: Tile, loader: BatchLoader) -> None:
        inputs = loader.load_inputs()
        _, backward = self.network.body.forward(tile, inputs)
        d_logits = loader.load_targets(self.network.head.logit_count)
        d_inputs = tile.allocate_buffer(*inputs.shape[:-1])
        backward(d_logits, d_inputs)
        category_indices = np.arange(loader.source.numeric_count, math.prod(self.network.input_shape))
        loader.store_outputs(d_inputs, self._output, np.concatenate([loader.source.input_indices, category_indices]))


class WeightGradients:
    """Computes (rows, weights) gradients with respect to `network.get_parameter_vector()`.

    Each row runs as a batch of size 1, so layers need no special support for per-example gradients.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._output = Placeholder(np.float64, 2)
        self._executor = Executor(network, 1, 1, self._record_tile, self._record_step_end)

    def __call__(self, dataset: ArrayDataset, d_logits: Array) -> Array:
        gradients = np.empty((len(dataset), len(self.network.storage_indices)))
        self._executor.load_batches(replace_targets(dataset, d_logits), np.arange(len(dataset) + 1))
        self._output.bind(gradients)
        self._executor.run_batches(0, len(dataset))
        return gradients

    def _record_tile(self, tile: Tile, loader: BatchLoader) -> None:
        _, backward = self.network.body.forward(tile, loader.load_inputs())
        d_logits = loader.load_targets(self.network.head.logit_count)
        tile.record(apply_sample_weights, loader.sample_weights, d_logits)  # zeroes the padding lanes
        backward(d_logits, None)

    def _record_step_end(self, group: ThreadGroup, thread_index: int) -> None:
        gradient = self._executor.gradients[thread_index]
        cursor = self._executor.cursors[thread_index]
        group.tapes[thread_index].record(copy_gradient, gradient, self.network.storage_indices, cursor, self._output)


class UnitSaturation(NamedTuple):
    """The fraction of saturated inputs for each unit or channel of one activation layer.

    A rectifier is saturated at inputs <= 0. Tanh and sigmoid are saturated beyond `SATURATION_THRESHOLDS`.
    """

    name: str
    kind: str
    fractions: Array


def measure_saturation(network: Network, dataset: Dataset) -> list[UnitSaturation]:
    """Return the saturation of every activation layer of `network` over `dataset`."""
    activations = [layer for layer in network.body.iter_layers() if isinstance(layer, Activation)]
    counts = {layer: np.zeros(layer.shape[0]) for layer in activations}

    def record_counts(tile: Tile, inputs: Array) -> Array:
        logits, _ = network.body.forward(tile, inputs)
        for layer in activations:
            threshold = SATURATION_THRESHOLDS.get(layer.kind)
            low, high = (0, np.inf) if threshold is None else (-threshold, threshold)
            layer_inputs = tile.gate_inputs[layer].reshape(layer.shape[0], -1, tile.width)
            tile.record(count_saturated, layer_inputs, tile.valid_mask, low, high, counts[layer])
        return logits

    predict = Predictor(network, 1, record_counts)
    for chunk in dataset.iter_chunks():
        predict(chunk)
    return [
        UnitSaturation(layer.name, layer.kind, counts[layer] / (len(dataset) * math.prod(layer.shape[1:])))
        for layer in activations
    ]


def replace_targets(dataset: ArrayDataset, d_logits: Array) -> ArrayDataset:
    """Return a copy of `dataset` with `d_logits` as its targets, so that `BatchLoader.load_targets` loads them."""
    return replace(copy_rows(dataset), targets=np.ascontiguousarray(d_logits, np.float64))
