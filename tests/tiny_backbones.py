"""Writes backbones with timm's file format and tensor names, but with a few channels of random weights."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from nntrain.config.backbone import build_pretrained_backbone
from nntrain.config.model import ModelSpec
from nntrain.dataset import InputSpec
from tests.networks import CLASS_TARGETS

INPUTS = InputSpec((19, 26, 3), shift=np.array([90.0, 110, 130]), scale=np.array([50.0, 60, 70]), bit_depth=8)
ALL_FEATURES = 10_000
ARCHITECTURES = ("resnet18", "resnet50", "mobilenetv4_conv_small", "efficientnet_b0")
MEAN = (0.5, 0.4, 0.3)
STD = (0.2, 0.25, 0.3)


class TensorWriter:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.tensors = {}
        self.channel_count = 3

    def add_conv(self, conv, norm, filter_count, size=1, is_depthwise=False):
        shape = (filter_count, 1 if is_depthwise else self.channel_count, size, size)
        self.tensors[f"{conv}.weight"] = self.rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        for name, low, high in [
            ("weight", 0.7, 1.2),
            ("bias", 0, 0.3),
            ("running_mean", -0.2, 0.2),
            ("running_var", 1, 2),
        ]:
            self.tensors[f"{norm}.{name}"] = self.rng.uniform(low, high, filter_count)
        self.channel_count = filter_count

    def add_resnet(self, sizes):
        self.add_conv("conv1", "bn1", 4, 7)
        for block, width in [("1.0", 4), ("2.0", 6), ("2.1", 6), ("3.0", 7), ("4.0", 9)]:
            input_count = self.channel_count
            if width != input_count:
                self.add_conv(f"layer{block}.downsample.0", f"layer{block}.downsample.1", width)
                self.channel_count = input_count
            for index, size in enumerate(sizes, 1):
                self.add_conv(f"layer{block}.conv{index}", f"layer{block}.bn{index}", width, size)

    def add_mobilenetv4(self):
        self.add_conv("conv_stem", "bn1", 4, 3)
        self.add_conv("blocks.0.0.conv", "blocks.0.0.bn1", 4, 3)
        self.add_conv("blocks.0.1.conv", "blocks.0.1.bn1", 4)
        self.add_conv("blocks.1.0.conv_exp", "blocks.1.0.bn1", 8, 3)
        self.add_conv("blocks.1.0.conv_pwl", "blocks.1.0.bn2", 5)
        for block, start_size, middle_size in [("2.0", 5, 3), ("2.1", 0, 3), ("3.0", 3, 0)]:
            modules = [("dw_start", 5, start_size), ("pw_exp", 9, 1), ("dw_mid", 9, middle_size), ("pw_proj", 5, 1)]
            for name, width, size in modules:
                if size:
                    self.add_conv(f"blocks.{block}.{name}.conv", f"blocks.{block}.{name}.bn", width, size, "dw" in name)
        self.add_conv("blocks.4.0.conv", "blocks.4.0.bn1", 11)
        self.add_conv("conv_head", "norm_head", 13)

    def add_efficientnet(self):
        self.add_conv("conv_stem", "bn1", 4, 3)
        for index, block in enumerate(f"blocks.{stage}.0" for stage in range(7)):
            norms = (f"{block}.bn{number}" for number in (1, 2, 3))
            if index:
                self.add_conv(f"{block}.conv_pw", next(norms), 6)
            width = self.channel_count
            self.add_conv(f"{block}.conv_dw", next(norms), width, 3, is_depthwise=True)
            for name, shape in [("conv_reduce", (2, width, 1, 1)), ("conv_expand", (width, 2, 1, 1))]:
                self.tensors[f"{block}.se.{name}.weight"] = self.rng.normal(0, 0.5, shape)
                self.tensors[f"{block}.se.{name}.bias"] = self.rng.normal(1, 0.5, shape[0])
            self.add_conv(f"{block}.conv_pwl" if index else f"{block}.conv_pw", next(norms), 5)
        self.add_conv("conv_head", "bn2", 7)


def make_tensors(architecture, seed=0):
    writer = TensorWriter(seed)
    match architecture:
        case "resnet18":
            writer.add_resnet((3, 3))
        case "resnet50":
            writer.add_resnet((1, 3, 1))
        case "mobilenetv4_conv_small":
            writer.add_mobilenetv4()
        case "efficientnet_b0":
            writer.add_efficientnet()
    tensors = {name: tensor.astype(np.float32) for name, tensor in writer.tensors.items()}
    return tensors | {"classifier.weight": np.zeros((2, 2), np.float32), "bn1.num_batches_tracked": np.zeros((), int)}


def write_backbone(directory, architecture="mobilenetv4_conv_small", tensors=None, **config):
    """Write a backbone to `directory`, and return its absolute path as a string."""
    directory = Path(directory).absolute()
    directory.mkdir(exist_ok=True)
    save_file(tensors or make_tensors(architecture), directory / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": MEAN, "std": STD}} | config
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def build_backbone_network(directory, architecture, inputs=INPUTS, dtype=np.float64, **settings):
    spec = ModelSpec(layers=[], **{"fine_tune": True, "intermediate_features": ALL_FEATURES} | settings)
    backbone = build_pretrained_backbone(write_backbone(directory, architecture), spec)
    network_architecture = spec.resolve_architecture(CLASS_TARGETS)._replace(backbone=backbone.architecture)
    network = network_architecture.build_network(inputs, CLASS_TARGETS, dtype)
    network.initialize_parameters(0)
    network.load_matching_weights(backbone.get_initial_weights(inputs))
    return network, backbone


def write_photos(directory, count_per_class=14, side=32, mode="RGB"):
    """Write noisy images in three class directories, which differ in their mean color."""
    rng = np.random.default_rng(0)
    for name, color in {"red": (170, 90, 90), "green": (90, 170, 90), "blue": (60, 60, 140)}.items():
        Path(directory, name).mkdir(parents=True)
        for index in range(count_per_class):
            pixels = rng.normal(color, 30, (side, side, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).convert(mode).save(Path(directory, name, f"{index}.png"))
