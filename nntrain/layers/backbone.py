"""The layers around a pretrained backbone, which maps an image to a vector of features."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.engine.ops.window import gather_pixels
from nntrain.layers.activations import Activation
from nntrain.layers.base import Backward, Layer, Sequential
from nntrain.layers.batch_norm import EPSILON, BatchNorm
from nntrain.layers.feature_tap import FeatureTap
from nntrain.layers.tile import Tile
from nntrain.layers.windows import flatten_pixels

BACKBONE_NAME = "backbone"
ADAPTER_NAME = f"{BACKBONE_NAME}.input"
FEATURE_SCALER_NAME = "features"
PROBE_SCALE_NAME = "output.probe_scale"  # the `LinearProbe.scale` of the first closed-form fit, or 0 before it


class Trunk(Sequential):
    """Convolutional `layers` that end in a vector. The outputs are the features of `taps`, followed by that vector.

    A tap follows each entry of `list_image_activations` whose index is in `tapped_indices`.
    """

    def __init__(self, layers: Sequence[Layer], tapped_indices: Collection[int] = ()) -> None:
        super().__init__(layers)
        taps: dict[Layer, FeatureTap] = {}
        self.tapped_count = 0
        for index, activation in enumerate(list_image_activations(self)):
            if index in tapped_indices:
                taps[activation] = FeatureTap(activation.shape, self.tapped_count)
                self.tapped_count += activation.shape[0]
        for parent in [layer for layer in self.iter_layers() if isinstance(layer, Sequential)]:
            parent.children = [layer for child in parent.children for layer in (child, taps.get(child)) if layer]
        self.taps = list(taps.values())
        self.group_sizes = [layer.shape[0] for layer in (*self.taps, layers[-1])]
        self.shape = (sum(self.group_sizes),)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        outputs, d_features = features = tile.allocate_buffer(2, *self.shape)
        tile = replace(tile, features=features)
        if tile.is_forward_only and tile.max_examples == 1:
            tile = replace(tile, has_pixel_lanes=True)
            inputs = _record_pixel_lanes(tile, inputs)
        last_features, layers_backward = super().forward(tile, inputs)
        _record_copy(tile, last_features, outputs[self.tapped_count :])

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            _record_copy(tile, d_outputs, d_features)
            layers_backward(d_features[self.tapped_count :], d_inputs)

        return outputs, backward


def list_image_activations(root: Layer) -> list[Layer]:
    """Return the activation layers of `root` whose outputs are images, in execution order."""
    return [layer for layer in root.iter_layers() if isinstance(layer, Activation) and len(layer.shape) == 3]


def _record_pixel_lanes(tile: Tile, images: Array) -> Array:
    """Record a copy of the first of `images` with its pixels in the lanes, so that it does not cost a full tile."""
    channel_count, height, width, lane_count = images.shape
    image = tile.allocate_outputs(channel_count, height, width)
    first_lanes = np.arange(height * width, dtype=np.int32) * lane_count
    tile.record(gather_pixels, flatten_pixels(images), first_lanes, flatten_pixels(image))
    return image


def _record_copy(tile: Tile, source: Array, out: Array) -> None:
    tile.record(add_scaled, source.ravel(), source.ravel(), 0.0, out.ravel())


class FeatureScaler(BatchNorm):
    """Centers the features, and divides those of each layer by one standard deviation.

    A deviation for each feature would amplify those that are rarely nonzero.
    """

    def __init__(self, group_sizes: Sequence[int]) -> None:
        super().__init__(FEATURE_SCALER_NAME, (sum(group_sizes),))
        self.group_sizes = group_sizes
        for parameter in self.parameters:
            parameter.role = "statistic"

    def scale_features(self, storage: Array, features: Array) -> Array:
        """Return the outputs of this layer for the (rows, features) `features`, with the statistics in `storage`."""
        scaled = features - self.mean.view(storage)
        scaled /= np.sqrt(self.variance.view(storage) + EPSILON)
        return scaled

    def compute_statistics(self, features: Array, output_variance: float = 1.0) -> dict[str, Array]:
        """Return the statistics that give the (rows, features) `features` a mean of 0 and `output_variance`."""
        groups = np.split(features, np.cumsum(self.group_sizes[:-1], dtype=int), axis=1)
        variances = [(group.var(0).mean() or 1.0) / output_variance for group in groups]
        return {self.mean.name: features.mean(0, float), self.variance.name: np.repeat(variances, self.group_sizes)}
