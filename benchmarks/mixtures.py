"""Measure the negative log-likelihood (NLL) and prediction interval coverage of the predictive distributions.

    python benchmarks/mixtures.py DIRECTORY [inverse] [coverage] [noise]

`coverage` reads tables/mcycle/mcycle.csv and tables/faithful/faithful.csv in DIRECTORY.
`noise` reads boston.txt, concrete.txt, energy.txt and wine-quality-red.txt in DIRECTORY/uci.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from internals import generate_inverse_problem
from measurement import describe_hardware

import nntrain

type Table = dict[str, np.ndarray]

TANH_LAYERS = [{"type": "dense", "units": 6, "activation": "tanh"}]
FOLD_COUNT = 10


def fit_and_evaluate(train: Table, test: Table, config: dict, seed: int) -> dict:
    """Fit a regression of the last column of `train`, and return the metrics on `test` plus `train_rmse`."""
    data = {"train": train, "target": list(train)[-1], "task": "regression", **config.get("data", {})}
    with tempfile.TemporaryDirectory() as directory:
        model = nntrain.fit(config | {"data": data, "seed": seed}, out=Path(directory, "run"))
    return model.evaluate(test) | {"train_rmse": model.metrics["train"]["rmse"]}


def select_rows(table: Table, selection: np.ndarray) -> Table:
    return {name: values[selection] for name, values in table.items()}


def benchmark_inverse_problem() -> None:
    print("Inverse problem: test NLL over 10 seeds, with 1,000 training rows each")
    configs: dict[str, dict] = {
        "mixture of 3, default network": {"model": {"output": "mixture"}},
        "mixture of 3, 6 tanh units, Adam": {"model": {"layers": TANH_LAYERS, "output": "mixture"}},
        "mixture of 3, 6 tanh units, SCG": {"model": {"layers": TANH_LAYERS, "output": "mixture"}, "optimizer": "scg"},
        "least squares, 6 tanh units": {"model": {"layers": TANH_LAYERS}},
    }
    for title, config in configs.items():
        nll = np.empty(10)
        for seed in range(len(nll)):
            generator = np.random.default_rng(seed)
            train = generate_inverse_problem(generator, 1000)
            test = generate_inverse_problem(generator, 5000)
            nll[seed] = fit_and_evaluate(train, test, config, seed)["nll"]
        print(f"  {title:34} mean {nll.mean():.2f}, worst {nll.max():.2f}, {(nll <= -1).sum()} at -1.0 or less")


def benchmark_coverage(directory: Path) -> None:
    print(f"{FOLD_COUNT}-fold cross-validation, default network")
    outputs: dict[str, object] = {"linear": "linear"}
    outputs |= {f"mixture of {count}": {"type": "mixture", "components": count} for count in (1, 2, 3)}
    for name in ("mcycle", "faithful"):
        x, y = np.loadtxt(directory / "tables" / name / f"{name}.csv", delimiter=",", skiprows=1, usecols=(1, 2)).T
        table = {"x": x, "y": y}
        fold_indices = np.random.default_rng(0).permutation(len(y)) % FOLD_COUNT
        splits = [
            (select_rows(table, fold_indices != fold), select_rows(table, fold_indices == fold))
            for fold in range(FOLD_COUNT)
        ]
        for title, output in outputs.items():
            folds = [fit_and_evaluate(train, test, {"model": {"output": output}}, seed=0) for train, test in splits]
            coverage, nll = (sum(fold[key] * fold["rows"] for fold in folds) / len(y) for key in ("coverage_90", "nll"))
            print(f"  {name:9} {title:13} coverage {coverage:.1%}, NLL {nll:.2f}")


def benchmark_noise_estimate(directory: Path) -> None:
    print("Linear output, 64 ReLU units, no validation rows: means over 8 random splits")
    cases = [("boston", 50), ("boston", 300), ("concrete", 100), ("energy", 500), ("wine-quality-red", 300)]
    for name, train_size in cases:
        array = np.loadtxt(directory / "uci" / f"{name}.txt")
        table = {f"column_{index}": values for index, values in enumerate(array.T)}
        for optimizer in ("adam", "lbfgs"):
            config = {
                "data": {"validation": 0},
                "model": {"layers": [{"type": "dense", "units": 64}]},
                "optimizer": optimizer,
                "training": {"epochs": 500},
            }
            results = []
            for seed in range(8):
                indices = np.random.default_rng(seed).permutation(len(array))
                train = select_rows(table, indices[:train_size])
                test = select_rows(table, indices[train_size:])
                results.append(fit_and_evaluate(train, test, config, seed))
            train_rmse, test_rmse, coverage = (
                np.mean([metrics[key] for metrics in results]) for key in ("train_rmse", "rmse", "coverage_90")
            )
            summary = f"train/test RMSE {train_rmse / test_rmse:.2f}, coverage {coverage:.1%}"
            print(f"  {name:17} {train_size:3} rows, {optimizer:5} {summary}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*")
    options = parser.parse_args()
    sections: dict[str, Callable[[], None]] = {
        "inverse": benchmark_inverse_problem,
        "coverage": partial(benchmark_coverage, options.directory),
        "noise": partial(benchmark_noise_estimate, options.directory),
    }
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    print(describe_hardware())
    for name in options.sections or sections:
        sections[name]()


if __name__ == "__main__":
    main()
