"""Evaluate configs/uci.yaml on the 20 splits of the regression benchmark of Hernández-Lobato and Adams (2015).

    python benchmarks/uci.py DIRECTORY [DATASET ...]

DIRECTORY contains DATASET.txt, whose last column is the target. The default data sets are boston, concrete, energy,
wine-quality-red and yacht. Any other one, such as kin8nm, is scored without a comparison.
"""

import argparse
import logging
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measurement import describe_hardware, print_header, print_row

import nntrain

CONFIG_PATH = Path(__file__).parents[1] / "configs" / "uci.yaml"
SPLIT_COUNT = 20


class Score(NamedTuple):
    rmse: float
    nll: float


# The best published value of each metric among probabilistic backpropagation, deep ensembles and MC dropout.
PUBLISHED_SCORES = {
    "boston": Score(2.90, 2.40),
    "concrete": Score(4.82, 2.93),
    "energy": Score(0.54, 1.21),
    "wine-quality-red": Score(0.62, 0.93),
    "yacht": Score(0.67, 1.18),
}


def iter_splits(table: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yield the training rows (90%) and test rows of each standard split of `table`."""
    generator = np.random.RandomState(1)
    row_count = len(table)
    for _ in range(SPLIT_COUNT):
        yield np.split(table[generator.choice(row_count, row_count, replace=False)], [round(0.9 * row_count)])


def score_split(train: np.ndarray, test: np.ndarray) -> Score:
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, "train.txt")
        test_path = Path(directory, "test.txt")
        np.savetxt(train_path, train, "%.17g")
        np.savetxt(test_path, test, "%.17g")
        overrides = {"data.train": str(train_path), "data.target": f"column_{train.shape[1]}"}
        metrics = nntrain.fit(CONFIG_PATH, overrides, out=Path(directory, "run")).evaluate(test_path)
    return Score(metrics["rmse"], metrics["nll"])


def format_comparison(values: np.ndarray, published: float | None) -> list[str]:
    """Return table cells for the mean of `values`, `published`, and the mean minus `published`."""
    mean = values.mean()
    measured = f"{mean:#.4g} ± {values.std(ddof=1) / math.sqrt(len(values)):.2g}"
    return [measured, "", ""] if published is None else [measured, f"{published:.2f}", f"{mean - published:+.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("datasets", nargs="*")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe_hardware())
    print_header(["Dataset", "RMSE", "Published", "Difference", "NLL", "Published", "Difference", "Seconds per fit"])
    for name in options.datasets or PUBLISHED_SCORES:
        start = time.perf_counter()
        table = np.loadtxt(options.directory / f"{name}.txt")
        rmse, nll = np.transpose([score_split(train, test) for train, test in iter_splits(table)])
        seconds = (time.perf_counter() - start) / SPLIT_COUNT
        published_rmse, published_nll = PUBLISHED_SCORES.get(name, (None, None))
        cells = [*format_comparison(rmse, published_rmse), *format_comparison(nll, published_nll)]
        print_row([name, *cells, f"{seconds:.1f}"])


if __name__ == "__main__":
    main()
