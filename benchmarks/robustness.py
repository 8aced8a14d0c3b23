"""Compare the default fit with least squares on synthetic tables with skewed features, trends and outliers.

    python benchmarks/robustness.py [--seeds N] [--set KEY=VALUE ...] [CASE ...]

Each RMSE is on new rows, in units of the noise, so 1 is the optimum. Each figure is the median over the seeds.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import yaml
from measurement import print_header, print_row

import nntrain

TRAIN_ROW_COUNT = 1000
ROW_COUNT = 2000


class Case(NamedTuple):
    """The first `train_row_count` rows train. `means` are the true means, to which unit Gaussian noise is added."""

    inputs: np.ndarray
    means: np.ndarray
    train_row_count: int = TRAIN_ROW_COUNT
    wild_target: float | None = None  # replaces one training target


def make_skewed_case(rng: np.random.Generator, compute_effect: Callable[[np.ndarray], np.ndarray]) -> Case:
    inputs = np.column_stack([rng.lognormal(0, 2, ROW_COUNT), rng.normal(size=ROW_COUNT)])
    return Case(inputs, compute_effect(inputs[:, 0]) + inputs[:, 1])


def make_trend_case(rng: np.random.Generator, compute_trend: Callable[[np.ndarray], np.ndarray]) -> Case:
    """Return a case whose new rows lie up to half the training range beyond it."""
    times = np.concatenate([rng.uniform(0, 1, TRAIN_ROW_COUNT), rng.uniform(1, 1.5, ROW_COUNT - TRAIN_ROW_COUNT)])
    others = rng.normal(size=(ROW_COUNT, 2))
    return Case(np.column_stack([times, others]), compute_trend(times) + 5 * np.sin(2 * others[:, 0]))


def make_linear_case(rng: np.random.Generator, feature_count: int, train_row_count: int, signal_std: float) -> Case:
    inputs = rng.normal(size=(ROW_COUNT, feature_count))
    coefficients = rng.normal(size=feature_count)
    return Case(inputs, inputs @ coefficients * signal_std / np.linalg.norm(coefficients), train_row_count)


def make_wild_input_case(rng: np.random.Generator, nonzero_fraction: float) -> Case:
    amounts = rng.uniform(10, 100, ROW_COUNT) * (rng.random(ROW_COUNT) < nonzero_fraction)
    inputs = np.column_stack([amounts, rng.normal(size=ROW_COUNT)])
    inputs[3, 0] = 999_999_999
    return Case(inputs, amounts)


CASES: dict[str, Callable[[np.random.Generator], Case]] = {
    "skewed-linear": lambda rng: make_skewed_case(rng, lambda x: 3 * x),
    "skewed-log": lambda rng: make_skewed_case(rng, lambda x: 5 * np.log(x)),
    "skewed-root": lambda rng: make_skewed_case(rng, lambda x: 3 * np.sqrt(x)),
    "skewed-step": lambda rng: make_skewed_case(rng, lambda x: 10.0 * (x > 5)),
    "linear-trend": lambda rng: make_trend_case(rng, lambda t: 50 * t),
    "quadratic-trend": lambda rng: make_trend_case(rng, lambda t: 50 * t**2),
    "periodic-trend": lambda rng: make_trend_case(rng, lambda t: 10 * np.sin(12 * t)),
    "linear-30-rows": lambda rng: make_linear_case(rng, 3, 30, 5),
    "linear-30-features": lambda rng: make_linear_case(rng, 30, 200, 3),
    "linear-precise": lambda rng: make_linear_case(rng, 10, 1000, 1000),
    "wild-input": lambda rng: make_wild_input_case(rng, 1),
    "wild-sparse-input": lambda rng: make_wild_input_case(rng, 0.15),
    "wild-target": lambda rng: make_linear_case(rng, 3, 500, 7)._replace(wild_target=999_999_999),
}


def score_case(name: str, seed: int, overrides: dict[str, object]) -> tuple[float, float, float]:
    """Return the RMSE of the default fit, that of least squares, and the coverage of the fit's 90% intervals."""
    rng = np.random.default_rng(seed)
    case = CASES[name](rng)
    train, test = slice(case.train_row_count), slice(case.train_row_count, None)
    targets = case.means + rng.normal(size=ROW_COUNT)
    if case.wild_target:
        targets[7] = case.wild_target
    with tempfile.TemporaryDirectory() as directory:
        config = {"data": {"train": (case.inputs[train], targets[train]), "task": "regression"}}
        model = nntrain.fit(config, overrides, out=directory)
    predicted = model.predict(case.inputs[test], quantiles=[0.05, 0.95])
    design = np.column_stack([case.inputs, np.ones(ROW_COUNT)])
    line = design[test] @ np.linalg.lstsq(design[train], targets[train])[0]
    is_covered = (predicted["q0.05"] <= targets[test]) & (targets[test] <= predicted["q0.95"])
    rmse, line_rmse = (np.sqrt(np.mean((means - targets[test]) ** 2)) for means in (predicted["prediction"], line))
    return rmse, line_rmse, is_covered.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=list(CASES), metavar="CASE")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config override")
    arguments = parser.parse_args()
    overrides = {key: yaml.safe_load(value) for key, value in (item.split("=", 1) for item in arguments.set)}
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    print_header(["Case", "RMSE", "Largest RMSE", "RMSE of least squares", "Coverage of 90% intervals"])
    for name in arguments.cases or CASES:
        scores = np.array([score_case(name, seed, overrides) for seed in range(arguments.seeds)])
        rmse, line_rmse, coverage = np.median(scores, axis=0)
        print_row([name, f"{rmse:.3g}", f"{scores[:, 0].max():.3g}", f"{line_rmse:.3g}", f"{coverage:.0%}"])


if __name__ == "__main__":
    main()
