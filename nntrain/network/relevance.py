"""Spatial relevance maps: activation times gradient, summed over the channels, at several depths of a network."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.engine.host import LANES
from nntrain.engine.language import Vectors, splat
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.engine.tape import Placeholder
from nntrain.layers.backbone import Trunk
from nntrain.layers.base import Backward, Layer, Sequential, Shape
from nntrain.layers.feature_tap import FeatureTap, compute_rms_factor
from nntrain.layers.tile import Tile
from nntrain.layers.windows import flatten_pixels
from nntrain.network.batch_loader import BatchLoader
from nntrain.network.executor import Executor
from nntrain.network.gradients import replace_targets
from nntrain.network.network import Network


def sum_channel_products(values: Vectors, d_values: Vectors, out: Vectors) -> None:
    """Compute out[i] = sum_c values[c, i] * d_values[c, i]."""
    for i in range(len(out)):
        total = splat(out, 0)
        for channel in range(len(values)):
            total += values[channel, i] * d_values[channel, i]
        out[i] = total


def distribute_rms(values: Vectors, rms: Vectors, d_rms: Vectors, out: Vectors) -> None:
    """Divide d_rms[c] * rms[c] among the pixels i in proportion to values[c, i]^2, and sum over the channels c."""
    for i in range(len(out)):
        out[i] = 0
    for channel in range(len(values)):
        factor = compute_rms_factor(values, rms, d_rms, channel)
        for i in range(len(out)):
            out[i] += factor * values[channel, i] * values[channel, i]


class Probe(Layer):
    """The identity on images. Its backward pass writes activation times gradient to the flat buffer `relevance`."""

    in_place = True
    relevance: Array

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            tile.record(sum_channel_products, flatten_pixels(inputs), flatten_pixels(d_outputs), self.relevance)
            if d_inputs is not None and d_inputs is not d_outputs:
                tile.record(add_scaled, d_outputs.ravel(), d_outputs.ravel(), 0.0, d_inputs.ravel())  # a copy

        return inputs, backward


class TapProbe(Probe):
    """Runs `tap`, and writes the relevance through its features alone, whose gradient must be in `Tile.features`."""

    def __init__(self, tap: FeatureTap) -> None:
        super().__init__(tap.shape)
        self.tap = tap

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        result = self.tap.forward(tile, inputs)
        tile.record(distribute_rms, flatten_pixels(inputs), *self.tap.get_features(tile), self.relevance)
        return result


def compute_relevance_maps(network: Network, dataset: ArrayDataset, d_logits: Array) -> list[Array]:
    """Return (rows, height, width) maps of the relevance to sum(d_logits * logits), at several depths of `network`.

    The layers of `network` are modified, so it must be a copy.
    """
    for parameter in network.parameters:
        parameter.frozen = True  # skips the gradients of the weights
    has_backbone = any(isinstance(layer, Trunk) for layer in network.trunk.children)
    recorder = BackboneRecorder(network) if has_backbone else GradientRecorder(network)
    sizes = [math.prod(probe.shape[1:]) for probe in recorder.probes]
    boundaries = np.cumsum(sizes[:-1], dtype=int)
    output = Placeholder(np.float64, 2)

    def record_tile(tile: Tile, loader: BatchLoader) -> None:
        relevance = tile.allocate_buffer(sum(sizes))
        for probe, buffer in zip(recorder.probes, np.split(relevance, boundaries), strict=True):
            probe.relevance = buffer.ravel()
        recorder.record_maps(tile, loader.load_inputs(), loader.load_targets(network.head.logit_count))
        loader.store_outputs(relevance, output)

    maps = np.empty((len(dataset), sum(sizes)))
    executor = Executor(network, LANES, 1, record_tile)
    executor.load_batches(replace_targets(dataset, d_logits), np.array([0, len(dataset)]))
    output.bind(maps)
    executor.run_batches()
    parts = np.split(maps, boundaries, axis=1)
    return [part.reshape(-1, *probe.shape[1:]) for part, probe in zip(parts, recorder.probes, strict=True)]


class GradientRecorder:
    """Probes the last layer of each resolution, or the inputs of a network without spatial layers."""

    def __init__(self, network: Network) -> None:
        layers = network.trunk.children
        last_layers = {layer.shape[1:]: layer for layer in layers if _has_pixels(layer)}
        probes = {layer: Probe(layer.shape) for layer in last_layers.values()}
        input_probes = [] if probes else [Probe(network.input_shape)]
        self.probes: Sequence[Probe] = [*input_probes, *probes.values()]
        self.body = Sequential([*input_probes, *(x for layer in layers for x in (layer, probes.get(layer)) if x)])

    def record_maps(self, tile: Tile, inputs: Array, d_logits: Array) -> None:
        _, backward = self.body.forward(tile, inputs)
        backward(d_logits, tile.allocate_buffer(*inputs.shape[:-1]))


class BackboneRecorder:
    """Records a class activation map for each layer whose pooled features the head reads.

    The gradient through a deep network is mostly noise, and requires all its activations. So a first pass computes
    only the gradient of the features, and a second one divides each feature among the pixels that it pools.
    """

    def __init__(self, network: Network) -> None:
        layers = network.trunk.children
        index, self.trunk = next((i, layer) for i, layer in enumerate(layers) if isinstance(layer, Trunk))
        self.upsampling = layers[:index]
        self.head = Sequential(layers[index + 1 :])
        children = self.trunk.children
        self.spatial_count = 1 + max(i for i, layer in enumerate(children) if _has_pixels(layer))
        self.last_probe = Probe(children[self.spatial_count - 1].shape)
        self.tap_probes: dict[Layer, Probe] = {tap: TapProbe(tap) for tap in self.trunk.taps if _has_pixels(tap)}
        self.probes: Sequence[Probe] = [*self.tap_probes.values(), self.last_probe]

    def record_maps(self, tile: Tile, inputs: Array, d_logits: Array) -> None:
        """Record both passes. This method can be called only once."""
        trunk = self.trunk
        _, d_features = features = tile.allocate_buffer(2, *trunk.shape)
        tile = replace(tile, features=features)
        forward_tile = replace(tile, is_forward_only=True)
        first_tile = replace(forward_tile, gate_inputs={})  # the second pass must not reuse its overwritten buffers
        outputs, _ = Sequential([*self.upsampling, trunk]).forward(first_tile, inputs)
        _, head_backward = self.head.forward(tile, outputs)
        head_backward(d_logits, d_features)

        for parent in [layer for layer in trunk.iter_layers() if isinstance(layer, Sequential)]:
            parent.children = [self.tap_probes.get(child, child) for child in parent.children]
        images, _ = Sequential([*self.upsampling, *trunk.children[: self.spatial_count]]).forward(forward_tile, inputs)
        _, backward = Sequential([self.last_probe, *trunk.children[self.spatial_count :]]).forward(tile, images)
        backward(d_features[trunk.tapped_count :], tile.allocate_buffer(*self.last_probe.shape))


def _has_pixels(layer: Layer) -> bool:
    return math.prod(layer.shape[1:]) > 1
