"""Compares backbones with timm. The pretrained weights are downloaded, and the photos are scikit-learn's samples."""

import json
import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images

from nntrain.config.backbone import build_pretrained_backbone
from nntrain.config.model import ModelSpec
from nntrain.dataset import ArrayDataset, InputSpec
from nntrain.network.features import FeatureExtractor
from tests.networks import CLASS_TARGETS, build_trainer, collect_history

PRETRAINED = (
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "efficientnet_b0.ra_in1k",
)
MEAN = torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64)
STD = torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64)
STEP_COUNT = 10
BATCH_SIZE = 3


@cache
def download_backbone(name):
    """Return the directory of `name`. A new process is needed, because this one is set up to work offline."""
    patterns = ["*.json", "*.safetensors"]
    script = f"import huggingface_hub as hub; print(hub.snapshot_download('timm/{name}', allow_patterns={patterns}))"
    environment = {key: value for key, value in os.environ.items() if key not in ("HF_HUB_OFFLINE", "HF_HUB_CACHE")}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()


def load_timm_model(directory):
    with open(f"{directory}/config.json") as file:
        model = timm.create_model(json.load(file)["architecture"])
    model.load_state_dict(load_file(f"{directory}/model.safetensors"))
    model.reset_classifier(0)
    return model.eval()


def crop_photos(count, side):
    """Return `count` random crops of real photos, resized to `side`, as a dataset and as a standardized tensor."""
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(image) for image in load_sample_images().images]
    boxes = [(*rng.integers(0, 120, 2), *rng.integers(300, 420, 2)) for _ in range(count)]
    pixels = np.stack(
        [photos[index % 2].resize((side, side), box=tuple(map(int, box))) for index, box in enumerate(boxes)]
    )
    labels = rng.integers(0, 5, (count, 1)).astype(float)
    dataset = ArrayDataset(pixels.reshape(count, -1), np.zeros((count, 0), np.int32), labels, None, np.arange(count))
    return dataset, ((torch.tensor(pixels).double() / 255 - MEAN) / STD).permute(0, 3, 1, 2)


def build_network(directory, side, dtype):
    spec = ModelSpec(layers=[], fine_tune=True)
    inputs = InputSpec((side, side, 3), shift=np.full(3, 100.0), scale=np.full(3, 70.0), bit_depth=8)
    backbone = build_pretrained_backbone(directory, spec)
    architecture = spec.resolve_architecture(CLASS_TARGETS)._replace(backbone=backbone.architecture)
    network = architecture.build_network(inputs, CLASS_TARGETS, dtype)
    network.initialize_parameters(0)
    network.load_matching_weights(backbone.get_initial_weights(inputs))
    return network, backbone


def assert_features_match(directory, side, dtype, tolerance):
    dataset, images = crop_photos(3, side)
    with torch.no_grad():
        expected = load_timm_model(directory).to(getattr(torch, dtype))(images.to(getattr(torch, dtype))).numpy()
    extractor = FeatureExtractor(build_network(directory, side, dtype)[0], None)
    error = max(abs(extractor(dataset) - expected).max(), abs(extractor(dataset.take([1])) - expected[1]).max())
    print(f"maximum error {error:.1e} of features up to {expected.max():.1f}")
    assert expected.std(0).max() > 1e-3
    assert error < tolerance


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_features_match_timm(name):
    assert_features_match(download_backbone(name), 224, "float32", 1e-4)


@pytest.mark.parametrize(
    "architecture",
    [
        "resnet34",
        "resnext50_32x4d",
        "wide_resnet50_2",
        "mobilenetv4_conv_medium",
        "mobilenetv4_conv_large",
        "efficientnet_b2",
    ],
)
def test_other_sizes_of_each_family_match_timm(architecture, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.1, 0.5)
    with torch.no_grad():
        model(crop_photos(8, 70)[1].float())  # sets the running statistics
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": architecture, "num_features": model.num_features})
    )
    # Random weights amplify rounding errors, which in float32 would hide a small difference in the architecture.
    assert_features_match(str(tmp_path), 70, "float64", 1e-9)


@pytest.mark.parametrize("name", PRETRAINED)
def test_ten_fine_tuning_steps_match_pytorch(name):
    side = 64
    directory = download_backbone(name)
    dataset, images = crop_photos(STEP_COUNT * BATCH_SIZE, side)
    network, backbone = build_network(directory, side, "float64")
    initial = network.state_dict()
    model = load_timm_model(directory).double()
    head = [torch.tensor(initial[f"output.{key}"], requires_grad=True) for key in ("weight", "bias")]
    optimizer = torch.optim.AdamW([*model.parameters(), *head], 1e-5, weight_decay=0)
    for batch, labels in zip(
        images.split(BATCH_SIZE), torch.tensor(dataset.targets[:, 0]).long().split(BATCH_SIZE), strict=True
    ):
        optimizer.zero_grad()
        features = model(batch) / np.sqrt(1 + 1e-5)  # the feature scaling with its initial statistics
        torch.nn.functional.cross_entropy(torch.nn.functional.linear(features, *head), labels).backward()
        optimizer.step()
    training = {"batch_size": BATCH_SIZE, "sampling": "in_order"}
    collect_history(
        build_trainer(network, dataset, training=training, optimizer={"type": "adamw", "learning_rate": 1e-5})
    )
    actual = network.state_dict()
    expected = model.state_dict()
    names = backbone.files.tensor_names
    error = max(abs(actual[key].ravel() - expected[tensor].numpy().ravel()).max() for key, tensor in names.items())
    change = max(abs(actual[key] - initial[key]).max() for key in names)
    print(f"maximum error {error:.1e} of changes up to {change:.1e}")
    assert change > 5e-5
    assert error < 1e-10
