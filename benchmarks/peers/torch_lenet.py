"""Train and test LeNet-5 in PyTorch: python -m peers.torch_lenet MNIST_DIRECTORY OUTPUT_PATH

The images stay in one uint8 tensor, without a DataLoader. The script uses fused Adam and the channels-last memory
format, and applies ReLU after max pooling.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

EPOCHS = 5
BATCH_SIZE = 128
PIXEL_MEAN = 33.3
PIXEL_STD = 78.6


def read_split(directory: Path, split: str) -> tuple[Tensor, Tensor]:
    """Return the images (examples, 1, 28, 28) and labels of `split`, which is "train" or "t10k"."""

    def read_idx(name: str, header_bytes: int) -> Tensor:
        content = gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    images = read_idx("images-idx3", 16).view(-1, 28, 28, 1).permute(0, 3, 1, 2)
    return images, read_idx("labels-idx1", 8).long()


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, 10),
    ).to(memory_format=torch.channels_last)


def compute_logits(model: nn.Module, images: Tensor) -> Tensor:
    return model((images - PIXEL_MEAN) / PIXEL_STD)


@torch.inference_mode()
def compute_accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([compute_logits(model, batch).argmax(1) for batch in images.split(BATCH_SIZE * 2)])
    return (predictions == labels).float().mean().item()


def main() -> None:
    mnist_directory, output_path = map(Path, sys.argv[1:])
    torch.set_flush_denormal(True)
    model = build_model()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    images, labels = read_split(mnist_directory, "train")
    validation_indices, train_indices = torch.randperm(len(labels)).tensor_split([len(labels) // 10])
    for _ in range(EPOCHS):
        for indices in train_indices[torch.randperm(len(train_indices))].split(BATCH_SIZE):
            optimizer.zero_grad()
            cross_entropy(compute_logits(model, images[indices]), labels[indices]).backward()
            optimizer.step()
        print(compute_accuracy(model, images[validation_indices], labels[validation_indices]))
    print(compute_accuracy(model, *read_split(mnist_directory, "t10k")))
    torch.save(model.state_dict(), output_path)


if __name__ == "__main__":
    main()
