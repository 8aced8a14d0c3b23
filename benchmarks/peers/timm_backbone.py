"""Transfer learning with timm and PyTorch: python -m peers.timm_backbone COMMAND NAME ARGUMENT ...

frozen NAME DIRECTORY OUTPUT_PATH    fit a logistic regression on the frozen features of the class directories
predict NAME MODEL_PATH IMAGE        classify one image with the result of `frozen`
step NAME OPTION ...                 print the seconds of a fine-tuning step. The options are `compiled`, and
                                     `batch_statistics`, which is faster than frozen statistics in some versions

Every command uses the channels-last memory format and skips the hub's network requests. Batch norm is folded into the
convolutions for inference, images are decoded by threads, and the optimizer is fused.
"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.fusion import fuse_conv_bn_eval

SIDE = 224
INFERENCE_BATCH_SIZE = 8  # keeps the activations in cache
BATCH_SIZE = 16
CLASS_COUNT = 17
WARMUP_STEPS = 3
TIMED_STEPS = 6
MEAN = 255 * torch.tensor([0.485, 0.456, 0.406])
STD = 255 * torch.tensor([0.229, 0.224, 0.225])


def read_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def standardize(pixels: Tensor) -> Tensor:
    return ((pixels - MEAN) / STD).permute(0, 3, 1, 2)


def fold_batch_norms(model: nn.Module) -> nn.Module:
    for parent in list(model.eval().modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
    return model.to(memory_format=torch.channels_last)


def fit_frozen(name: str, directory: str, output_path: str) -> None:
    paths = sorted(Path(directory).glob("*/*"))
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        pixels = torch.from_numpy(np.stack(list(pool.map(read_image, paths))))
    backbone = fold_batch_norms(timm.create_model(name, pretrained=True, num_classes=0))
    with torch.no_grad():
        features = torch.cat([backbone(standardize(batch)) for batch in pixels.split(INFERENCE_BATCH_SIZE)])
    head = nn.Linear(features.shape[1], len(classes))
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=50, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(head(features), torch.from_numpy(labels)) + head.weight.square().sum() / 2 / len(labels)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    torch.save(nn.Sequential(backbone, head), output_path)


@torch.inference_mode()
def predict_image(name: str, model_path: str, image_path: str) -> None:
    model = torch.load(model_path, weights_only=False)  # the file that `fit_frozen` just wrote
    print(model(standardize(torch.tensor(read_image(Path(image_path)))[None])).softmax(1))


def time_step(name: str, *options: str) -> None:
    model = timm.create_model(name, pretrained=True, num_classes=CLASS_COUNT).to(memory_format=torch.channels_last)
    model.train("batch_statistics" in options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    forward = torch.compile(model) if "compiled" in options else model
    pixels = torch.randint(256, (BATCH_SIZE, SIDE, SIDE, 3), dtype=torch.uint8)
    labels = torch.randint(CLASS_COUNT, (BATCH_SIZE,))
    durations = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        cross_entropy(forward(standardize(pixels)), labels).backward()
        optimizer.step()
        durations.append(time.perf_counter() - start)
    print(statistics.median(durations[WARMUP_STEPS:]))


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    {"frozen": fit_frozen, "predict": predict_image, "step": time_step}[sys.argv[1]](*sys.argv[2:])
