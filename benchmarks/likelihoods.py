"""Measure the default predictive distributions on generated insurance claims and on real regression tables.

    python benchmarks/likelihoods.py [SPLITS] [--tables NAME ...] [--claims SEEDS] [--set KEY=VALUE ...]
    python benchmarks/likelihoods.py SPLITS --claims 0 --tables california --increasing median_income

SPLITS has directories TABLE-K with train.csv, test.csv and a file `task`, as for accuracy.py. Each figure is the mean
over the splits of a table. For the figures of another version, put it first in PYTHONPATH and pass `--claims 0`.
`--set model.output=linear` selects the Gaussian head with a constant noise. `--increasing COLUMN` instead compares
fits with and without that monotone constraint, on the test rows and on a grid that reaches far outside the data.
"""

import argparse
import logging
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from measurement import print_header, print_row
from sklearn.metrics import mean_poisson_deviance

import nntrain

CLAIM_TRAIN_ROW_COUNT = 20_000
CLAIM_TEST_ROW_COUNT = 100_000
GRID_ROW_COUNT = 60  # test rows, each of which is predicted at every grid value
GRID_INNER_COUNT = 280  # values within the range of the column
METRIC_NAMES = ("rmse", "crps", "nll", "coverage_90")


def fit_default(data: dict, overrides: dict) -> tuple[nntrain.Model, str]:
    """Return the fitted model and the type of its head."""
    with tempfile.TemporaryDirectory() as directory:
        model = nntrain.fit({"data": {"target": "target", "task": "regression", **data}}, overrides, out=directory)
        return model, yaml.safe_load(Path(directory, "config.yaml").read_text())["model"]["output"]["type"]


def generate_claims(row_count: int, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Return policies with Poisson claim counts, and the true expected counts. The log rate is not linear."""
    age = rng.uniform(18, 85, row_count)
    power = rng.normal(size=row_count)
    density = rng.normal(size=row_count)
    region = rng.integers(0, 8, row_count)
    years = rng.uniform(0.1, 1, row_count)
    log_rates = (
        -1.1 + 0.75 * np.exp((18 - age) / 7) + 0.2 * power + 0.3 * np.sin(2 * density) + 0.17 * np.cos(2 * region)
    )
    means = years * np.exp(log_rates + 0.25 * density + 0.3 * power * (age < 35))
    columns = {"age": age, "power": power, "density": density, "region": [f"r{index}" for index in region]}
    noise = {f"noise_{index}": rng.normal(size=row_count) for index in range(3)}
    return pd.DataFrame(columns | noise | {"years": years, "target": rng.poisson(means)}), means


def score_claims(seed: int, overrides: dict) -> list[str]:
    """Return the selected head, and the excess test deviances over that of the true rate."""
    rng = np.random.default_rng(seed)
    train, _ = generate_claims(CLAIM_TRAIN_ROW_COUNT, rng)
    test, true_means = generate_claims(CLAIM_TEST_ROW_COUNT, rng)
    data = {"train": train, "exposure": "years"}
    glm, _ = fit_default(data, {"model.layers": [], "model.output": "poisson", "data.validation": 0})
    default, head_type = fit_default(data, overrides)
    constant_means = test.years * train.target.sum() / train.years.sum()
    predictions = [constant_means, *(model.predict(test)["prediction"] for model in (glm, default))]
    best = mean_poisson_deviance(test.target, true_means)
    excesses = [f"{mean_poisson_deviance(test.target, means) / best - 1:.2%}" for means in predictions]
    return [head_type, *excesses]


def measure_coverage_by_third(model: nntrain.Model, test: pd.DataFrame) -> list[float]:
    """Return the coverage of 90% intervals in each third of the rows of `test`, ordered by prediction."""
    thirds = np.array_split(np.argsort(model.predict(test)["prediction"]), 3)
    return [model.evaluate(test.iloc[rows])["coverage_90"] for rows in thirds]


def score_table(directories: list[Path], overrides: dict) -> list[str]:
    """Return the head, the mean test metrics, the coverage in each third by prediction, and the CPU time of a fit."""
    scores = []
    for directory in directories:
        start = time.process_time()
        model, head_type = fit_default({"train": str(directory / "train.csv")}, overrides)
        seconds = time.process_time() - start
        test = pd.read_csv(directory / "test.csv")
        metrics = model.evaluate(test)
        coverages = measure_coverage_by_third(model, test)
        scores.append([*(metrics[name] for name in METRIC_NAMES), *coverages, seconds])
    rmse, crps, nll, coverage, *coverages, seconds = np.array(scores, float).mean(0)
    by_third = ", ".join(f"{value:.1%}" for value in coverages)
    return [
        head_type,
        f"{rmse:,.5g}",
        f"{crps:,.5g}",
        f"{nll:.3f}",
        f"{coverage:.1%}",
        by_third,
        f"{seconds:.1f}",
    ]


def count_decreasing_steps(model: nntrain.Model, test: pd.DataFrame, column: str) -> list[str]:
    """Return how often the prediction of `predict`, and of ONNX, falls as `column` rises from -1e12 to 1e12."""
    import onnxruntime
    from internals import export_onnx  # imported here, so that the other figures work with any version

    outer = np.logspace(1, 12, 12)
    grid = np.sort([*-outer, *np.linspace(test[column].min(), test[column].max(), GRID_INNER_COUNT), *outer])
    rows = test.iloc[np.arange(GRID_ROW_COUNT).repeat(len(grid))].assign(**{column: np.tile(grid, GRID_ROW_COUNT)})
    session = onnxruntime.InferenceSession(export_onnx(model))
    inputs = {
        spec.name: rows[[spec.name]].to_numpy(float if spec.type == "tensor(double)" else str)
        for spec in session.get_inputs()
    }
    predictions = model.predict(rows)["prediction"], *session.run(["prediction"], inputs)
    steps = [np.diff(values.reshape(GRID_ROW_COUNT, -1)) for values in predictions]
    return [f"{np.count_nonzero(values < 0):,} of {values.size:,}" for values in steps]


def compare_constraint(directory: Path, column: str, overrides: dict) -> None:
    """Print the test RMSE and the decreasing steps of a free fit, and of one that is increasing in `column`."""
    test = pd.read_csv(directory / "test.csv")
    for name, constraint in {"free": {}, "increasing": {"model.monotone": {column: "increasing"}}}.items():
        model, _ = fit_default({"train": str(directory / "train.csv")}, overrides | constraint)
        rmse = model.evaluate(test)["rmse"]
        print_row([directory.name, name, f"{rmse:,.5g}", *count_decreasing_steps(model, test, column)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("splits", nargs="?", type=Path)
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="by default all regression tables")
    parser.add_argument("--claims", type=int, default=3, metavar="SEEDS", help="0 skips the claims")
    parser.add_argument("--increasing", metavar="COLUMN", help="measure this monotone constraint on --tables")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config override")
    arguments = parser.parse_args()
    overrides = {key: yaml.safe_load(value) for key, value in (item.split("=", 1) for item in arguments.set)}
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    if arguments.claims:
        print_header(["Claims, seed", "Head", "Excess deviance: constant", "GLM", "Default"])
        for seed in range(arguments.claims):
            print_row([seed, *score_claims(seed, overrides)])
    if not arguments.splits:
        return
    tables = defaultdict(list)
    for path in sorted(arguments.splits.glob("*/task")):
        if path.read_text().strip() == "regression":
            tables[path.parent.name.rpartition("-")[0]].append(path.parent)
    if arguments.increasing:
        print_header(["Split", "Constraint", "RMSE", "Decreasing steps: predict", "ONNX"])
        for name in arguments.tables or tables:
            compare_constraint(tables[name][0], arguments.increasing, overrides)
        return
    print_header(["Table", "Head", "RMSE", "CRPS", "NLL", "Coverage", "Coverage by third", "CPU seconds"])
    for name in arguments.tables or tables:
        print_row([name, *score_table(tables[name], overrides)])


if __name__ == "__main__":
    main()
