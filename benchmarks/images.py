"""Measure the test error of image classifiers. The hyperparameters were tuned on validation images only.

python benchmarks/images.py mnist DIRECTORY [CONFIG ...]    the four MNIST configs, over 3 seeds
python benchmarks/images.py fashion DIRECTORY               configs/fashion-mnist.yaml
python benchmarks/images.py mnist-subset DIRECTORY          1,000 images: baseline, augmentation, tangent propagation
python benchmarks/images.py default DIRECTORY               the default network from scratch, and a dense one
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from internals import count_member_parameters, read_mnist
from measurement import print_header, print_row

import nntrain

CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
MNIST_CONFIGS = ("lenet5", "lenet5-augmented", "mnist-800", "mnist-800-augmented")
AFFINE_TRANSFORMS = {"shift": 1, "rotation": 10, "scale": 0.1}
SUBSET_SIZE = 1000


def report_test_error(title: str, config: Path | dict, overrides: dict, seed_count: int) -> None:
    error_percentages = []
    for seed in range(seed_count):
        with tempfile.TemporaryDirectory() as directory:
            model = nntrain.fit(config, overrides | {"seed": seed}, out=Path(directory, "run"))
        error_percentages.append(100 * (1 - model.metrics["test"]["accuracy"]))
    per_seed = ", ".join(f"{error:.2f}" for error in error_percentages)
    print_row([title, f"{count_member_parameters(model):,}", f"{statistics.mean(error_percentages):.2f}%", per_seed])


def benchmark_mnist(data_directory: Path, *config_names: str) -> None:
    for name in config_names or MNIST_CONFIGS:
        report_test_error(name, CONFIG_DIRECTORY / f"{name}.yaml", {"data.train": data_directory}, seed_count=3)


def benchmark_fashion_mnist(data_directory: Path) -> None:
    config_path = CONFIG_DIRECTORY / "fashion-mnist.yaml"
    report_test_error("fashion-mnist", config_path, {"data.train": data_directory}, seed_count=1)


def benchmark_mnist_subset(data_directory: Path) -> None:
    pixels, labels, test_path = read_mnist(data_directory)
    with tempfile.TemporaryDirectory() as directory:
        subset_path = Path(directory, "subset.npz")
        np.savez(subset_path, inputs=pixels[:SUBSET_SIZE], targets=labels[:SUBSET_SIZE])
        config = {
            "data": {"train": subset_path, "validation": 0, "test": test_path},
            "model": {"layers": [{"type": "dense", "units": 200}]},
            "training": {"epochs": 40, "batch_size": 32},
        }
        for title, overrides in {
            "baseline": {},
            "augmentation": {"augmentation": AFFINE_TRANSFORMS},
            "tangent propagation": {"regularizer.tangent_propagation": AFFINE_TRANSFORMS},
        }.items():
            report_test_error(title, config, overrides, seed_count=5)


def benchmark_default_network(data_directory: Path) -> None:
    config = {"data": {"train": data_directory}}
    report_test_error("default", config, {"model.backbone": "none"}, seed_count=1)
    layer = {"type": "dense", "units": 256, "batch_norm": True, "dropout": 0.3}
    report_test_error("dense", config, {"model.layers": [layer, layer], "training.epochs": 40}, seed_count=1)


BENCHMARKS: dict[str, Callable[..., None]] = {
    "mnist": benchmark_mnist,
    "fashion": benchmark_fashion_mnist,
    "mnist-subset": benchmark_mnist_subset,
    "default": benchmark_default_network,
}


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in BENCHMARKS:
        raise SystemExit(__doc__)
    name, directory, *config_names = sys.argv[1:]
    print_header(["Network", "Parameters", "Test error", "Per seed"])
    BENCHMARKS[name](Path(directory), *config_names)


if __name__ == "__main__":
    main()
