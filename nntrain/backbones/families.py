"""Translates the architectures of timm to config layers.

A family fixes the order of operations, the strides and the activations. The number of blocks, the widths and the
kernel sizes are read from the shapes of the tensors, so one function covers every size of a family.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count, takewhile

from nntrain.stored_format import Settings

TENSOR_NAMES = "tensor_names"
"""The key under which a layer maps the names of its parameters to those of timm's tensors. It is not a config key."""

BATCH_NORM_TENSORS = {"scale": "weight", "shift": "bias", "mean": "running_mean", "variance": "running_var"}
GLOBAL_POOL: Settings = {"type": "global_average_pool"}
EFFICIENTNET_STRIDES = (1, 2, 2, 2, 1, 2, 1)  # by stage
MOBILENETV4_STRIDES = (2, 2, 2, 2, 1)


class LayerReader:
    """Builds layers from the tensor `shapes`, in execution order. A missing tensor raises KeyError."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = shapes
        self.channel_count = 3  # of the outputs of the previous layer

    def has_module(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self.shapes)

    def list_blocks(self, stage: str) -> Iterator[str]:
        """Yield the names of the consecutive blocks of `stage`, which has at least one."""
        yield f"{stage}.0"
        yield from takewhile(self.has_module, (f"{stage}.{index}" for index in count(1)))

    def read_conv(self, conv: str, norm: str, activation: str, stride: int = 1) -> Settings:
        """Return the layer for the convolution module `conv` and the batch norm module `norm`."""
        filter_count, group_width, size, _ = self._get_weight_shape(conv)
        group_count = max(self.channel_count // group_width, 1)
        self.channel_count = filter_count
        geometry = _describe_window(size, stride) | {"groups": group_count}
        return {"type": "conv", "filters": filter_count, **geometry} | _describe_block(conv, norm, activation)

    def read_dense(self, conv: str, norm: str, activation: str) -> Settings:
        """Return the layer for a 1x1 convolution `conv` of pooled features, and the batch norm `norm`."""
        return {"type": "dense", "units": self._get_weight_shape(conv)[0]} | _describe_block(conv, norm, activation)

    def read_squeeze_excitation(self, module: str, activation: str) -> Settings:
        names = {
            f"layers.{index}.{parameter}": f"{module}.{conv}.{parameter}"
            for index, conv in enumerate(("conv_reduce", "conv_expand"))
            for parameter in ("weight", "bias")
        }
        unit_count = self._get_weight_shape(f"{module}.conv_reduce")[0]
        return {"type": "squeeze_excitation", "units": unit_count, "activation": activation, TENSOR_NAMES: names}

    def _get_weight_shape(self, conv: str) -> tuple[int, ...]:
        shape = self.shapes[f"{conv}.weight"]
        if len(shape) != 4 or 0 in shape:
            raise ValueError(f"the tensor '{conv}.weight' has shape {shape}, which is not that of a convolution")
        return shape


def _describe_window(size: int, stride: int) -> Settings:
    """Return both axes explicitly. A single integer would treat a feature map of height 1 as a signal."""
    return {"size": [size] * 2, "stride": [stride] * 2, "padding": [size // 2] * 2}


def _describe_block(conv: str, norm: str, activation: str) -> Settings:
    names = {"weight": f"{conv}.weight"} | {name: f"{norm}.{tensor}" for name, tensor in BATCH_NORM_TENSORS.items()}
    return {"batch_norm": "frozen_statistics", "activation": activation, TENSOR_NAMES: names}


def read_resnet(reader: LayerReader) -> Iterator[Settings]:
    """He et al. (2016), with basic or bottleneck blocks, whose 3x3 convolution has the stride."""
    yield reader.read_conv("conv1", "bn1", "relu", stride=2)
    yield {"type": "max_pool", **_describe_window(size=3, stride=2)}
    for stage in range(1, 5):
        for index, block in enumerate(reader.list_blocks(f"layer{stage}")):
            stride = 2 if stage > 1 and index == 0 else 1
            shortcut = None
            if stride > 1 or reader.has_module(f"{block}.downsample"):
                input_channel_count = reader.channel_count
                shortcut = [reader.read_conv(f"{block}.downsample.0", f"{block}.downsample.1", "identity", stride)]
                reader.channel_count = input_channel_count
            strides = (1, stride, 1) if reader.has_module(f"{block}.conv3") else (stride, 1)
            layers = [
                reader.read_conv(f"{block}.conv{i}", f"{block}.bn{i}", "relu" if i < len(strides) else "identity", step)
                for i, step in enumerate(strides, 1)
            ]
            yield {"type": "residual", "layers": layers, "shortcut": shortcut, "activation": "relu"}
    yield GLOBAL_POOL


def read_mobilenetv4(reader: LayerReader) -> Iterator[Settings]:
    """The convolutional variants of Qin et al. (2024)."""
    yield reader.read_conv("conv_stem", "bn1", "relu", stride=2)
    yield from _read_inverted_blocks(reader, MOBILENETV4_STRIDES, _read_mobilenetv4_block)
    yield GLOBAL_POOL
    yield reader.read_dense("conv_head", "norm_head", "relu")


def read_efficientnet(reader: LayerReader) -> Iterator[Settings]:
    """Tan and Le (2019), with symmetric padding."""
    yield reader.read_conv("conv_stem", "bn1", "swish", stride=2)
    yield from _read_inverted_blocks(reader, EFFICIENTNET_STRIDES, _read_efficientnet_block)
    yield reader.read_conv("conv_head", "bn2", "swish")
    yield GLOBAL_POOL


def _read_inverted_blocks(
    reader: LayerReader, strides: tuple[int, ...], read_block: Callable[[LayerReader, str, int], Iterator[Settings]]
) -> Iterator[Settings]:
    """Yield the blocks of each stage. One of several layers that preserves the shape has a skip connection."""
    for stage, stage_stride in enumerate(strides):
        for index, block in enumerate(reader.list_blocks(f"blocks.{stage}")):
            stride = stage_stride if index == 0 else 1
            input_channel_count = reader.channel_count
            layers = list(read_block(reader, block, stride))
            if len(layers) > 1 and stride == 1 and reader.channel_count == input_channel_count:
                yield {"type": "residual", "layers": layers}
            else:
                yield from layers


def _read_mobilenetv4_block(reader: LayerReader, block: str, stride: int) -> Iterator[Settings]:
    def read_module(name: str, activation: str, stride: int = 1) -> Settings:
        return reader.read_conv(f"{block}.{name}.conv", f"{block}.{name}.bn", activation, stride)

    if reader.has_module(f"{block}.conv"):
        yield reader.read_conv(f"{block}.conv", f"{block}.bn1", "relu", stride)
    elif reader.has_module(f"{block}.conv_exp"):  # a fused inverted bottleneck
        yield reader.read_conv(f"{block}.conv_exp", f"{block}.bn1", "relu", stride)
        yield reader.read_conv(f"{block}.conv_pwl", f"{block}.bn2", "identity")
    else:  # a universal inverted bottleneck, whose last depthwise convolution has the stride
        has_middle = reader.has_module(f"{block}.dw_mid")
        if reader.has_module(f"{block}.dw_start"):
            yield read_module("dw_start", "identity", 1 if has_middle else stride)
        yield read_module("pw_exp", "relu")
        if has_middle:
            yield read_module("dw_mid", "relu", stride)
        yield read_module("pw_proj", "identity")


def _read_efficientnet_block(reader: LayerReader, block: str, stride: int) -> Iterator[Settings]:
    norms = (f"{block}.bn{index}" for index in count(1))
    has_expansion = reader.has_module(f"{block}.conv_pwl")
    if has_expansion:
        yield reader.read_conv(f"{block}.conv_pw", next(norms), "swish")
    yield reader.read_conv(f"{block}.conv_dw", next(norms), "swish", stride)
    yield reader.read_squeeze_excitation(f"{block}.se", "swish")
    yield reader.read_conv(f"{block}.conv_pwl" if has_expansion else f"{block}.conv_pw", next(norms), "identity")


type Family = Callable[[LayerReader], Iterator[Settings]]

# Variants with other names can have the same tensors but another padding, epsilon or pooling.
FAMILIES: dict[str, Family] = {
    r"resnet\d+|resnext\d+_\d+x\d+d|wide_resnet\d+_2": read_resnet,
    r"mobilenetv4_conv_(small(_0\d\d)?|medium|large)": read_mobilenetv4,
    r"efficientnet_b[0-4]": read_efficientnet,
}
SUPPORTED_ARCHITECTURES = "resnet18, resnet50 and their other depths, mobilenetv4_conv_*, and efficientnet_b0 to b4"


def find_family(architecture: str) -> Family | None:
    return next((family for pattern, family in FAMILIES.items() if re.fullmatch(pattern, architecture)), None)


def pop_tensor_names(layers: list[Settings], prefix: str) -> dict[str, str]:
    """Remove `TENSOR_NAMES` from the nested `layers`, and return them keyed by parameter name, after `prefix`."""
    tensor_names: dict[str, str] = {}
    for index, layer in enumerate(layers):
        tensor_names |= {f"{prefix}.{index}.{name}": tensor for name, tensor in layer.pop(TENSOR_NAMES, {}).items()}
        for key in ("layers", "shortcut"):
            tensor_names |= pop_tensor_names(layer.get(key) or [], f"{prefix}.{index}.{key}")
    return tensor_names
