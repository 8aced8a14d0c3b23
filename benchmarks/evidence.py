"""Compare `weight_decay: evidence` with a grid search on small datasets, and test automatic relevance determination.

    python benchmarks/evidence.py [DIRECTORY]

DIRECTORY contains the UCI datasets boston.txt, concrete.txt and yacht.txt, whose last column is the target. Without
it, only synthetic data is used. The grid search is an oracle: it selects the weight decay on each seed's test rows.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from measurement import print_header, print_row

import nntrain

SEEDS = range(1000, 1010)
COVERAGE_SEEDS = range(1000, 1020)
WEIGHT_DECAY_GRID = 10 ** np.arange(-4.5, -0.9, 0.5)
TEST_ROW_COUNT = 2000
NOISE_FEATURE_COUNT = 5

type Sampler = Callable[[np.random.Generator, int], np.ndarray]  # returns (rows, features + 1), with the target last


def sample_sine(generator: np.random.Generator, row_count: int, noise_std: float = 0.3) -> np.ndarray:
    x = generator.uniform(0, 1, row_count)
    return np.column_stack([x, np.sin(2 * np.pi * x) + generator.normal(0, noise_std, row_count)])


def sample_surface(generator: np.random.Generator, row_count: int) -> np.ndarray:
    x = generator.uniform(-1, 1, (2, row_count))
    return np.column_stack([*x, np.sin(3 * x[0]) * x[1] + x[0] ** 2 + generator.normal(0, 0.25, row_count)])


def sample_friedman(generator: np.random.Generator, row_count: int) -> np.ndarray:
    x = generator.uniform(0, 1, (5, row_count))
    signal = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    return np.column_stack([*x, signal + generator.standard_normal(row_count)])


SAMPLERS: dict[str, Sampler] = {"sine": sample_sine, "surface": sample_surface, "friedman": sample_friedman}


def make_file_sampler(path: Path) -> Sampler:
    """Return a sampler that shuffles all rows of the file at `path`, ignoring the requested row count."""
    table = np.loadtxt(path)
    return lambda generator, _: generator.permutation(table)


def iter_splits(
    sampler: Sampler, train_size: int, noise_feature_count: int = 0, seeds: range = SEEDS
) -> Iterator[tuple[int, dict, dict]]:
    """Yield the seed, the training columns and the test columns for each of `seeds`."""
    for seed in seeds:
        generator = np.random.default_rng(seed)
        table = sampler(generator, train_size + TEST_ROW_COUNT)
        columns = {f"x{index}": values for index, values in enumerate(table.T[:-1])} | {"y": table[:, -1]}
        columns |= {f"noise{index}": generator.standard_normal(len(table)) for index in range(noise_feature_count)}
        train = {name: values[:train_size] for name, values in columns.items()}
        test = {name: values[train_size:] for name, values in columns.items()}
        yield seed, train, test


def fit_model(
    seed: int, train: dict, activation: str = "tanh", units: int = 50, **regularizer: object
) -> nntrain.Model:
    config = {
        "seed": seed,
        "data": {"train": train, "target": "y", "task": "regression", "validation": 0},
        "model": {
            "layers": [{"type": "dense", "units": units, "activation": activation}],
            "output": {"type": "linear", "noise_refits": False},
        },
        "optimizer": "lbfgs",
        "regularizer": regularizer,
        "training": {"dtype": "float64", "epochs": None if regularizer["weight_decay"] == "evidence" else 500},
    }
    with tempfile.TemporaryDirectory() as directory:
        return nntrain.fit(config, out=Path(directory, "run"))


def compare_with_grid_search(name: str, sampler: Sampler, train_size: int, activation: str = "tanh") -> None:
    evidence_rmse = []
    coverages = []
    grid_rmse = []
    for seed, train, test in iter_splits(sampler, train_size):
        metrics = fit_model(seed, train, activation, weight_decay="evidence").evaluate(test)
        evidence_rmse.append(metrics["rmse"])
        coverages.append(metrics["coverage_90"])
        grid_models = (fit_model(seed, train, activation, weight_decay=float(decay)) for decay in WEIGHT_DECAY_GRID)
        grid_rmse.append([model.evaluate(test)["rmse"] for model in grid_models])
    per_seed_ratios = np.array(evidence_rmse) / np.min(grid_rmse, axis=1)
    overall_ratio = np.mean(evidence_rmse) / np.mean(grid_rmse, axis=0).min()
    within_tolerance = f"{np.sum(per_seed_ratios <= 1.1)} of {len(SEEDS)}"
    ratio_cells = f"{per_seed_ratios.mean():.2f}", within_tolerance, f"{overall_ratio:.2f}"
    print_row([name, train_size, activation, *ratio_cells, f"{np.mean(coverages):.0%}"])


def measure_sine_coverage(train_size: int, noise_std: float) -> None:
    """Print the coverage of 90% prediction intervals of 30 tanh units, over `COVERAGE_SEEDS` samples of a sine."""
    coverages = [
        fit_model(seed, train, units=30, weight_decay="evidence").evaluate(test)["coverage_90"]
        for seed, train, test in iter_splits(
            partial(sample_sine, noise_std=noise_std), train_size, seeds=COVERAGE_SEEDS
        )
    ]
    print_row([train_size, noise_std, *(f"{statistic(coverages):.1%}" for statistic in (np.mean, np.min, np.max))])


def evaluate_relevance_ranking(name: str, train_size: int) -> None:
    """Print the number of seeds for which `relevance` ranks all noise features of the dataset `name` last."""
    success_count = 0
    for seed, train, _ in iter_splits(SAMPLERS[name], train_size, NOISE_FEATURE_COUNT):
        ranking = fit_model(seed, train, weight_decay="evidence", relevance=True).metrics["evidence"]["inputs"]
        if all(feature["name"].startswith("noise") for feature in ranking[-NOISE_FEATURE_COUNT:]):
            success_count += 1
    print_row([name, train_size, f"{success_count} of {len(SEEDS)}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, nargs="?")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the largest weight decays underfit to the mean, which logs a warning
    print_header(["Rows", "Noise", "Mean 90% coverage", "Lowest", "Highest"])
    for train_size, noise_std in [(15, 0.3), (40, 0.05), (40, 0.3), (40, 1.0), (150, 0.3)]:
        measure_sine_coverage(train_size, noise_std)
    print()
    print_header(
        ["Dataset", "Rows", "Activation", "RMSE / best per seed", "Within 10%", "RMSE / best overall", "90% coverage"]
    )
    for name, train_sizes in {"sine": (30, 100), "surface": (50, 100), "friedman": (50, 100)}.items():
        for train_size in train_sizes:
            compare_with_grid_search(name, SAMPLERS[name], train_size)
    compare_with_grid_search("sine", sample_sine, 30, "relu")
    if options.directory:
        for name in ("boston", "concrete", "yacht"):
            compare_with_grid_search(name, make_file_sampler(options.directory / f"{name}.txt"), 100)
    print()
    print_header(["Dataset", "Rows", f"Seeds that rank the {NOISE_FEATURE_COUNT} noise features last"])
    for name, train_size in [("sine", 30), ("sine", 100), ("surface", 100), ("friedman", 100), ("friedman", 200)]:
        evaluate_relevance_ranking(name, train_size)


if __name__ == "__main__":
    main()
