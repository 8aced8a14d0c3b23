"""The test precision of `model.threshold: {precision: 0.8}`, and the test recall of `{recall: 0.9}`, over 20 seeds.

    python benchmarks/thresholds.py                  # a synthetic table with 9% positives
    python benchmarks/thresholds.py telco.csv --target Churn --rows 3000

Each seed fits the default model of a table once. "uncorrected" is the usual choice of a threshold, from
scikit-learn's precision_recall_curve of the run's out_of_fold.csv. `--metric recall` measures the other requirement.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve

import nntrain

REQUIREMENTS = {"precision": 0.8, "recall": 0.9}
TEST_ROWS = 20_000


def make_synthetic_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(6, row_count))
    logits = 2.5 * x[0] + 1.5 * x[1] * x[2] + np.abs(x[3]) - 5.3
    is_positive = rng.random(row_count) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame({f"x{index}": values for index, values in enumerate(x)} | {"target": is_positive.astype(int)})


def score_seed(table, arguments, seed):
    """Return the test metrics of each way to choose a threshold, and whether the fit confirmed its requirement."""
    metric = arguments.metric
    required = REQUIREMENTS[metric]
    train = table.sample(arguments.rows, random_state=seed)
    test = table.drop(train.index)
    config = {
        "seed": seed,
        "data": {"train": train, "target": arguments.target},
        "model": {"threshold": {metric: required}},
        "training": {"threads": 1},
    }
    with tempfile.TemporaryDirectory() as directory:
        model = nntrain.fit(config, arguments.set, out=Path(directory, "run"))
        held_out = pd.read_csv(model.run / "out_of_fold.csv", dtype={"target": str})
    positive_class = model.metrics["positive_class"]
    probabilities = held_out[f"probability_{positive_class}"].to_numpy()
    is_positive = held_out["target"].to_numpy() == positive_class
    precisions, recalls, thresholds = precision_recall_curve(is_positive, probabilities)
    if metric == "precision":
        uncorrected = thresholds[np.argmax(precisions[:-1] >= min(required, precisions[:-1].max()))]
    else:
        uncorrected = thresholds[recalls[:-1] >= required][-1]
    return {
        metric: model.evaluate(test)[metric],
        f"{metric}, uncorrected": model.evaluate(test, threshold=uncorrected)[metric],
        "is confirmed": float(model.metrics["threshold_shortfall"] is None),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", type=Path, help="a CSV file with a binary target")
    parser.add_argument("--metric", choices=REQUIREMENTS, default="precision")
    parser.add_argument("--target", default="target")
    parser.add_argument("--rows", type=int, default=1500, help="the training rows; all others are test rows")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config override")
    arguments = parser.parse_args()
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    table = pd.read_csv(arguments.table) if arguments.table else None
    scores = [
        score_seed(make_synthetic_table(arguments.rows + TEST_ROWS, seed) if table is None else table, arguments, seed)
        for seed in range(arguments.seeds)
    ]
    print(pd.DataFrame(scores).agg(["mean", "sem", "min", "max"]).T.round(3))


if __name__ == "__main__":
    main()
