"""The features of images under fixed backbone weights, which are computed once for each image."""

import hashlib
from dataclasses import replace
from functools import partial
from itertools import chain
from threading import Lock
from typing import ClassVar

import numpy as np

from nntrain.concurrency import Synchronized, ThreadPool
from nntrain.dataset import Array, ArrayDataset
from nntrain.layers.base import Layer, Sequential
from nntrain.layers.tile import Tile
from nntrain.network.network import Network
from nntrain.network.passes import Predictor
from nntrain.resources import get_core_count

MAX_CACHE_BYTES = 1 << 28


class FeatureExtractor:
    """Computes the features of the current backbone weights of `network`, before their scaling.

    The cache is keyed by the pixels and shared by all extractors of equal weights. The splits, members, folds and
    trials of a command therefore need not know each other's rows.
    """

    _caches: ClassVar[dict[str, dict[bytes, Array]]] = {}  # only that of the most recent weights
    _lock: ClassVar = Lock()

    def __init__(self, network: Network, threads: int | None) -> None:
        *layers, _ = network.blocks[0].children
        trunk = Sequential(layers)
        self.feature_count = trunk.shape[0]
        self.dtype = network.dtype
        self.threads = threads or get_core_count()
        spec = network.input_spec
        layer_shapes = [layer.shape for layer in trunk.iter_layers()]  # these differ with the upsampling and the taps
        digest = hashlib.sha256(repr((spec.shape, layer_shapes, spec.shift, spec.scale)).encode())
        for parameter in trunk.collect_parameters():
            digest.update(network.storage[parameter.span].data)
        key = digest.hexdigest()
        with self._lock:
            self._cache = self._caches.get(key, {})
            self._caches.clear()
            self._caches[key] = self._cache
        self._predictor = Synchronized(partial(Predictor, network, threads, partial(_record_features, trunk)))

    def __call__(self, dataset: ArrayDataset) -> Array:
        """Return the (rows, features) features of the rows of `dataset`."""
        if len(dataset) == 1:  # its code path rounds differently, so a cached result would depend on earlier calls
            return np.ascontiguousarray(self._predictor(dataset))
        with ThreadPool(self.threads) as pool:
            key_groups = pool.map(
                partial(_hash_rows, dataset.numeric), np.array_split(dataset.row_indices, self.threads)
            )
            keys = list(chain.from_iterable(key_groups))
        features = np.empty((len(dataset), self.feature_count), self.dtype)
        new_indices = []
        for index, key in enumerate(keys):
            if key in self._cache:
                features[index] = self._cache[key]
            else:
                new_indices.append(index)
        if new_indices:
            indices = np.resize(new_indices, max(len(new_indices), 2))
            features[indices] = self._predictor(dataset.take(indices))
        if (len(self._cache) + len(new_indices)) * features[:1].nbytes <= MAX_CACHE_BYTES:
            self._cache.update((keys[index], features[index].copy()) for index in new_indices)
        return features


def _hash_rows(pixels: Array, rows: Array) -> list[bytes]:
    return [hashlib.sha256(pixels[row]).digest() for row in rows]


def _record_features(trunk: Layer, tile: Tile, inputs: Array) -> Array:
    return trunk.forward(replace(tile, is_forward_only=True), inputs)[0]
