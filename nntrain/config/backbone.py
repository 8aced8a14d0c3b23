"""The architecture of a pretrained backbone, and its initial weights."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.config.layers import LayerSpec, build_layers
from nntrain.config.model import ModelSpec
from nntrain.config.spatial_layers import ConvSpec
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.layers.backbone import (
    ADAPTER_NAME,
    BACKBONE_NAME,
    PROBE_SCALE_NAME,
    FeatureScaler,
    Trunk,
    list_image_activations,
)
from nntrain.layers.base import Layer, Sequential, Shape
from nntrain.layers.parameters import Parameter, make_constant_initializer
from nntrain.layers.pooling import Pool
from nntrain.layers.upsample import Upsample
from nntrain.stored_format import BackboneState, Settings, Weights

if TYPE_CHECKING:
    from nntrain.backbones.pretrained import PretrainedFiles

RGB_CHANNELS = 3
MAX_PIXEL_VALUE = 255
PROBE_SHAPE = (RGB_CHANNELS, 32, 32)


@dataclass(frozen=True)
class BackboneArchitecture:
    """The `layers` that map an RGB image to a vector of features. Without layers, the input is that vector."""

    name: str
    layers: list[LayerSpec]
    fine_tune: bool = False
    upsample: int = 1
    taps: tuple[int, ...] = ()  # see `Trunk`

    def build(self, input_shape: Shape) -> Sequential:
        """Return the block that maps an image of `input_shape`, or its features if there are no layers, to features."""
        layers: list[Layer] = [FeatureScaler(input_shape[:1])]
        if self.layers:
            upsampling = [Upsample(input_shape, self.upsample)] if self.upsample > 1 else []
            trunk = self._build_trunk(upsampling[0].shape if upsampling else input_shape)
            layers = [*upsampling, trunk, FeatureScaler(trunk.group_sizes)]
        block = Sequential(layers, BACKBONE_NAME, self.name if self.fine_tune else f"{self.name}, frozen")
        block.parameters = [Parameter(PROBE_SCALE_NAME, (1,), "statistic", make_constant_initializer(0))]
        return block

    def without_trunk(self) -> Self:
        return replace(self, layers=[])

    def state_dict(self) -> BackboneState:
        layers = [layer.model_dump(mode="json", exclude_defaults=True) for layer in self.layers]
        taps = list(self.taps)
        return {
            "name": self.name,
            "layers": layers,
            "fine_tune": self.fine_tune,
            "upsample": self.upsample,
            "taps": taps,
        }

    @classmethod
    def from_state_dict(cls, state: BackboneState) -> Self:
        layers = _validate_layers(state["layers"])
        return cls(state["name"], layers, state["fine_tune"], state["upsample"], tuple(state["taps"]))

    def _build_trunk(self, input_shape: Shape) -> Trunk:
        # This affine map converts the scaled input channels to the RGB values with which the layers were pretrained.
        adapter_spec = ConvSpec(type="conv", filters=RGB_CHANNELS, size=1, activation="identity", frozen=True)
        adapter = adapter_spec.build(ADAPTER_NAME, input_shape)
        trunk = Trunk([adapter, *build_layers(self.layers, f"{BACKBONE_NAME}.", adapter.shape)], self.taps)
        for parameter in trunk.collect_parameters():
            parameter.frozen |= not self.fine_tune
            parameter.initializer = make_constant_initializer(0)  # stored weights replace it
        return trunk


@dataclass(frozen=True, eq=False)
class PretrainedBackbone:
    architecture: BackboneArchitecture
    files: PretrainedFiles  # whose weights have the shapes of the parameters
    activation_widths: list[int]  # the channel count of each activation that can be tapped

    def get_initial_weights(self, inputs: InputSpec) -> Weights:
        """Return the pretrained weights, and those of the adapter for `inputs`.

        Only 8-bit pixels have a known range. For others, the scaling of the dataset replaces that of pretraining.
        """
        channel_count = inputs.shape[2]
        if channel_count not in (1, RGB_CHANNELS):
            message = f"a backbone requires 1 or 3 channels, but the images have {channel_count}"
            raise ConfigError(message, ("model", "backbone"), hint="set it to none")
        gain, offset = np.ones(RGB_CHANNELS), np.zeros(RGB_CHANNELS)
        if inputs.bit_depth == 8 and inputs.scale is not None and inputs.shift is not None:
            gain = inputs.scale / MAX_PIXEL_VALUE / self.files.std
            offset = (inputs.shift / MAX_PIXEL_VALUE - self.files.mean) / self.files.std
        weight = np.diag(gain) if channel_count == RGB_CHANNELS else gain[:, None]
        return self.files.weights | {f"{ADAPTER_NAME}.weight": weight[..., None, None], f"{ADAPTER_NAME}.bias": offset}


def build_pretrained_backbone(source: str, spec: ModelSpec) -> PretrainedBackbone:
    """Return the backbone `source` with the settings of the resolved `spec`."""
    backbone = load_backbone(source)
    taps = _choose_taps(backbone.activation_widths, spec.intermediate_features or 0)
    architecture = replace(
        backbone.architecture, fine_tune=bool(spec.fine_tune), upsample=spec.upsample or 1, taps=taps
    )
    return replace(backbone, architecture=architecture)


def load_backbone(source: str) -> PretrainedBackbone:
    """Read the hub name or the absolute directory `source`. Raise DataError if that fails."""
    modification_times: tuple[int, ...] = ()
    if os.path.isdir(source):
        modification_times = tuple(entry.stat().st_mtime_ns for entry in os.scandir(source) if entry.is_file())
    return _read_backbone(source, modification_times)


@lru_cache(maxsize=1)  # the defaults, the members, the folds and the trials of one command all read the same files
def _read_backbone(source: str, modification_times: tuple[int, ...]) -> PretrainedBackbone:
    from nntrain.backbones.pretrained import make_mismatch_error, read_backbone

    files = read_backbone(source)
    try:
        architecture = BackboneArchitecture(files.architecture, _validate_layers(files.layers))
        block = architecture.build(PROBE_SHAPE)
        pooled_count = [layer for layer in block.iter_layers() if isinstance(layer, Pool)][-1].shape[0]
        if files.feature_count not in (None, pooled_count):
            raise ValueError(f"they have {pooled_count} pooled features instead of {files.feature_count}")
        weights = _reshape_weights(files, block)
    except (ConfigError, ValueError) as error:
        raise make_mismatch_error(files.path, files.architecture, str(error).partition("\n")[0]) from None
    widths = [activation.shape[0] for activation in list_image_activations(block)]
    return PretrainedBackbone(architecture, files._replace(weights=weights), widths)


def _validate_layers(layers: list[Settings]) -> list[LayerSpec]:
    return ModelSpec.model_validate({"layers": layers}).layers or []


def _choose_taps(widths: list[int], feature_count: int) -> tuple[int, ...]:
    """Return evenly spaced indices of `widths`, up to the last, whose entries total about `feature_count` or less."""
    if not feature_count:
        return ()
    return tuple(sorted(range(len(widths) - 1, -1, -ceil_div(sum(widths), feature_count))))


def _reshape_weights(files: PretrainedFiles, block: Layer) -> Weights:
    """Return `files.weights` in the shapes of the parameters of `block`. Raise ValueError if one differs."""
    weights = {}
    for parameter in block.collect_parameters():
        if parameter.name in files.weights:
            array = files.weights[parameter.name]
            if array.shape not in (parameter.shape, (*parameter.shape, 1, 1)):
                tensor_name = files.tensor_names[parameter.name]
                raise ValueError(f"the tensor {tensor_name!r} has shape {array.shape} instead of {parameter.shape}")
            weights[parameter.name] = array.reshape(parameter.shape)
        elif ".projection." in parameter.name:
            raise ValueError("a residual block changes the shape, but has no shortcut")
    return weights
