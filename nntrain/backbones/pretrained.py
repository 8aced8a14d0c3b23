"""Reads a backbone in timm's format: config.json and model.safetensors. Neither file can contain code."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from nntrain.backbones.families import SUPPORTED_ARCHITECTURES, LayerReader, find_family, pop_tensor_names
from nntrain.backbones.names import format_backbone_hint
from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.stored_format import Settings, Weights

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
UNUSED_TENSOR_PREFIXES = ("fc.", "classifier.")  # the classifier of the pretraining task
UNUSED_TENSOR_SUFFIX = ".num_batches_tracked"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class PretrainedFiles(NamedTuple):
    """The contents of a backbone's files. `mean` and `std` standardize RGB values from 0 to 1."""

    path: Path  # of the weights
    digest: str  # the SHA-256 of that file
    architecture: str
    feature_count: int | None
    mean: Array
    std: Array
    layers: list[Settings]
    tensor_names: dict[str, str]  # by parameter name
    weights: Weights  # by parameter name, in the shapes of the file


def read_backbone(source: str) -> PretrainedFiles:
    """Read the backbone `source`, which is an absolute directory or the name of a Hugging Face repository."""
    config_path = _locate_file(source, CONFIG_FILE)
    architecture, feature_count, mean, std = _read_config(config_path)
    family = find_family(architecture)
    if family is None:
        message = f"{config_path}: the architecture {architecture!r} is not supported"
        raise DataError(message, hint=f"use one of timm's {SUPPORTED_ARCHITECTURES}")
    path = _locate_file(source, WEIGHTS_FILE)
    digest, tensors = _read_tensors(path)
    try:
        layers = list(family(LayerReader({name: tensor.shape for name, tensor in tensors.items()})))
        tensor_names = pop_tensor_names(layers, "backbone.layers")
        weights = {name: tensors.pop(tensor_name) for name, tensor_name in tensor_names.items()}
    except KeyError as error:
        raise make_mismatch_error(path, architecture, f"the tensor {error} is missing") from None
    except ValueError as error:
        raise make_mismatch_error(path, architecture, str(error)) from None
    for name in tensors:
        if not name.startswith(UNUSED_TENSOR_PREFIXES) and not name.endswith(UNUSED_TENSOR_SUFFIX):
            raise make_mismatch_error(path, architecture, f"the tensor {name!r} is unexpected")
    for name, array in weights.items():
        is_negative_variance = name.endswith(".variance") and (array < 0).any()
        if array.dtype.kind != "f" or is_negative_variance or not np.isfinite(array).all():
            raise DataError(f"{path}: the tensor {tensor_names[name]!r} has invalid values", hint="replace the file")
    return PretrainedFiles(path, digest, architecture, feature_count, mean, std, layers, tensor_names, weights)


def make_mismatch_error(path: Path, architecture: str, cause: str) -> DataError:
    return DataError(
        f"{path}: the weights do not match the architecture {architecture} of {CONFIG_FILE}: {cause}",
        hint="use both files of the same model",
    )


def _locate_file(source: str, filename: str) -> Path:
    if not Path(source).is_absolute():
        from nntrain.backbones.hub_cache import find_cached_file

        if cached_path := find_cached_file(source, filename):
            return cached_path
        from nntrain.backbones.hub import download_file

        return download_file(source, filename, show_progress=filename == WEIGHTS_FILE)
    if os.path.isfile(source):
        hint = f"set it to a directory with timm's {CONFIG_FILE} and {WEIGHTS_FILE}"
        raise DataError(f"model.backbone is the file {source}", hint=hint)
    if not os.path.isdir(source):
        raise DataError(f"{source}: no such directory", hint=format_backbone_hint(Path(source).name))
    path = Path(source, filename)
    if not os.path.isfile(path):
        raise DataError(f"{path}: no such file", hint=f"add timm's {CONFIG_FILE} and {WEIGHTS_FILE} to the directory")
    return path


def _read_config(path: Path) -> tuple[str, int | None, Array, Array]:
    """Return the architecture, the feature count, and the RGB mean and standard deviation in the file `path`."""
    try:
        config = json.loads(path.read_bytes())
        preprocessing = config.get("pretrained_cfg", {})
        mean = np.array(preprocessing.get("mean", IMAGENET_MEAN), float).reshape(3)
        std = np.array(preprocessing.get("std", IMAGENET_STD), float).reshape(3)
        if not (np.isfinite([mean, std]).all() and (std > 0).all()):
            raise ValueError(f"invalid mean {mean} or std {std}")
        return str(config["architecture"]), config.get("num_features"), mean, std
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"{path}: not the config of a timm model ({type(error).__name__}: {error})"
        raise DataError(message, hint=f"use one of timm's {SUPPORTED_ARCHITECTURES}") from None


def _read_tensors(path: Path) -> tuple[str, Weights]:
    """Return the SHA-256 and the tensors of the file `path`."""
    try:
        content = path.read_bytes()
        return hashlib.sha256(content).hexdigest(), load(content)
    except (OSError, SafetensorError, KeyError) as error:  # NumPy lacks some dtypes, such as BF16
        message = f"{path}: cannot read the weights, so the file is damaged or not float16, 32 or 64 ({error})"
        raise DataError(message, hint="delete the file, and download it again") from None
