"""Compare `predict --explain` with shap's model-agnostic explainers on the same default model.

    python benchmarks/explain.py [DIRECTORY] [--threads N]

DIRECTORY has train.csv, test.csv and a file `task`, as for accuracy.py. Its first 8 number columns are used. Without
it, the table is generated. Accuracy is measured against exact Shapley values over a background of training rows.
shap is timed on fewer rows and extrapolated, because it explains one row at a time.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import shap
from measurement import describe_hardware, print_header, print_row
from scipy.stats import spearmanr

import nntrain

COLUMN_COUNT = 8
MAX_TRAIN_ROW_COUNT = 3000
TIMED_ROW_COUNT = 1000
SCORED_ROW_COUNT = 30
EXACT_BACKGROUND_ROW_COUNT = 200
BACKGROUND_ROW_COUNTS = (1, 3, 10, 30, 100)
MIN_EVALUATION_COUNT = 2 * COLUMN_COUNT + 1  # one permutation, forward and backward

type Explain = Callable[[np.ndarray], np.ndarray]


def load_table(directory: Path | None) -> tuple[pd.DataFrame, np.ndarray, str]:
    """Return the training table, `TIMED_ROW_COUNT` rows of test inputs, and the task."""
    if directory is None:
        rng = np.random.default_rng(0)
        x = rng.normal(size=(MAX_TRAIN_ROW_COUNT + TIMED_ROW_COUNT, COLUMN_COUNT))
        x[:, 1] += x[:, 0]
        y = 3 * x[:, 0] + 2 * np.sin(x[:, 1]) + 1.5 * x[:, 2] * x[:, 3] + np.abs(x[:, 4]) + x[:, 5:] @ [0.7, 0.4, 0.2]
        table = pd.DataFrame(x).add_prefix("x").assign(target=y + rng.normal(0, 0.3, len(y)))
        return table[:MAX_TRAIN_ROW_COUNT], x[MAX_TRAIN_ROW_COUNT:], "regression"
    train, test = (pd.read_csv(directory / f"{split}.csv") for split in ("train", "test"))
    names = list(train.drop(columns="target").select_dtypes("number"))[:COLUMN_COUNT]
    train = train[[*names, "target"]].dropna()
    rows = test[names].dropna().sample(TIMED_ROW_COUNT, replace=True, random_state=0).to_numpy(float)
    task = (directory / "task").read_text().strip()
    return train.sample(min(len(train), MAX_TRAIN_ROW_COUNT), random_state=0), rows, task


def explain_with_nntrain(model: nntrain.Model, rows: np.ndarray) -> np.ndarray:
    columns = model.predict(rows, explain=True)
    return np.column_stack([columns[f"contribution_{name}"] for name in model.encoder.schema.input_names])


def build_exact_explainer(predict: Explain, background: np.ndarray) -> Explain:
    explainer = shap.ExactExplainer(predict, shap.maskers.Independent(background, len(background)))
    return lambda rows: explainer(rows, silent=True).values


def build_permutation_explainer(predict: Explain, background: np.ndarray) -> Explain:
    explainer = shap.PermutationExplainer(predict, shap.maskers.Independent(background, len(background)), seed=0)
    return lambda rows: explainer(rows, max_evals=MIN_EVALUATION_COUNT, batch_size=1000, silent=True).values


def iter_shap_explainers(predict: Explain, train: np.ndarray) -> Iterator[tuple[str, Explain]]:
    """Yield each explainer at its lowest cost, with k-means centers or the first rows of `train` as the background."""
    for count in BACKGROUND_ROW_COUNTS:
        yield f"permutation, {count} rows", build_permutation_explainer(predict, train[:count])
        if count < BACKGROUND_ROW_COUNTS[-1]:
            centers = shap.kmeans(train, count)
            yield f"permutation, {count} centers", build_permutation_explainer(predict, centers.data)
            kernel = shap.KernelExplainer(predict, centers)
            yield f"kernel, {count} centers", partial(kernel.shap_values, nsamples=32, l1_reg=False, silent=True)


def measure_explainer(explain: Explain, rows: np.ndarray, exact: np.ndarray, clock: Callable[[], float]) -> list[float]:
    """Return the seconds for `TIMED_ROW_COUNT` rows, both rank correlations with `exact`, and the relative error."""
    explain(rows[:2])
    start = clock()
    values = explain(rows)[: len(exact)]
    seconds = (clock() - start) * TIMED_ROW_COUNT / len(rows)
    by_row = np.mean([spearmanr(*pair).statistic for pair in zip(np.abs(values), np.abs(exact), strict=True)])
    overall = spearmanr(np.abs(values).mean(0), np.abs(exact).mean(0)).statistic
    return [seconds, by_row, overall, np.linalg.norm(values - exact) / np.linalg.norm(exact)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--threads", type=int, help="with 1, CPU time is measured instead of wall-clock time")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    clock = time.process_time if options.threads == 1 else time.perf_counter
    train, rows, task = load_table(options.directory)
    config = {"data": {"train": train, "target": "target", "task": task}, "training": {"threads": options.threads}}
    with tempfile.TemporaryDirectory() as directory:
        model = nntrain.fit(config, out=directory)
    if len(model.head.class_labels) > 2:
        parser.error("the target must be numeric or have two classes")
    output_name = model.head.output_names[-1] if model.head.class_labels else "prediction"

    def predict(inputs: np.ndarray) -> np.ndarray:
        return model.predict(inputs)[output_name]

    inputs = train.drop(columns="target").to_numpy(float)
    scored_rows = rows[:SCORED_ROW_COUNT]
    exact = build_exact_explainer(predict, inputs[-EXACT_BACKGROUND_ROW_COUNT:])(scored_rows)
    results = {"nntrain": measure_explainer(partial(explain_with_nntrain, model), rows, exact, clock)}
    for name, explain in iter_shap_explainers(predict, inputs):
        results[f"shap {name}"] = measure_explainer(explain, scored_rows, exact, clock)
    default_explainer = build_exact_explainer(predict, inputs[:100])
    results["shap exact, 100 rows (its default)"] = measure_explainer(default_explainer, rows[:3], exact[:3], clock)

    print(describe_hardware())
    print_header(["Explainer", "Seconds", "Ratio", "Rank correlation by row", "Overall", "Relative error"])
    for name, (seconds, *scores) in results.items():
        print_row([name, f"{seconds:.3g}", f"{seconds / results['nntrain'][0]:.1f}", *(f"{x:.2f}" for x in scores)])


if __name__ == "__main__":
    main()
