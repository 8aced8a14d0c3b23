"""Compare default fits on tables with text to TF-IDF with a linear model, in test error and in time from start to exit.

python benchmarks/text.py DIRECTORY [ROUNDS]
python benchmarks/text.py --ablate FILE TARGET COLUMN...

Each subdirectory of DIRECTORY has train.csv and test.csv, whose target column is `target`, and a file `task` that
contains classification or regression.

--ablate compares default fits of a classification table with and without some columns, on the same held-out folds.
For example: --ablate titanic.csv survived name ticket
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import (
    NNTRAIN_COMMAND,
    Job,
    Measurement,
    describe_hardware,
    measure_interleaved,
    measure_process,
    print_header,
    print_row,
)

import nntrain

ABLATION_FOLD_COUNT = 5
PEER_COMMAND = [sys.executable, "-m", "peers.sklearn_text"]
PEER_TOLERANCES = ("1e-4", "1e-3")  # scikit-learn's default, and a faster but less accurate one


def measure_nntrain_fit(train_path: Path, task: str, run_directory: Path) -> Measurement:
    shutil.rmtree(run_directory, ignore_errors=True)
    settings = [f"data.train={train_path}", "data.target=target", f"data.task={task}"]
    return measure_process(*NNTRAIN_COMMAND, "fit", *settings, "--out", run_directory)


def format_test_error(predictions_path: Path, test_path: Path, task: str) -> str:
    predictions = pd.read_csv(predictions_path, keep_default_na=False)["prediction"]
    targets = pd.read_csv(test_path, keep_default_na=False)["target"]
    if task == "classification":
        return f"{np.mean(predictions != targets):.2%}"
    return f"RMSE {np.sqrt(np.mean((predictions - targets) ** 2)):.4f}"


def benchmark_table(directory: Path, output_directory: Path, round_count: int) -> None:
    task = (directory / "task").read_text().strip()
    train_path = directory / "train.csv"
    test_path = directory / "test.csv"
    run_directory = output_directory / "run"
    output_paths = {"nntrain": output_directory / "nntrain.csv"}
    fits: dict[str, Job] = {"nntrain": partial(measure_nntrain_fit, train_path, task, run_directory)}
    predict_command = [*NNTRAIN_COMMAND, "predict", run_directory, test_path, "-o", output_paths["nntrain"]]
    predictions: dict[str, Job] = {"nntrain": partial(measure_process, *predict_command)}
    for tolerance in PEER_TOLERANCES:
        name = f"scikit-learn, tol={tolerance}"
        model_path = output_directory / f"{tolerance}.pickle"
        output_paths[name] = output_directory / f"{tolerance}.csv"
        fits[name] = partial(measure_process, *PEER_COMMAND, "fit", train_path, task, tolerance, model_path)
        predictions[name] = partial(
            measure_process, *PEER_COMMAND, "predict", model_path, test_path, output_paths[name]
        )
    fit_results = measure_interleaved(fits, round_count)
    for name, prediction in measure_interleaved(predictions, round_count).items():
        fit = fit_results[name]
        error = format_test_error(output_paths[name], test_path, task)
        times = [f"{fit.seconds:.1f} s", f"{fit.peak_megabytes:.0f} MB", f"{prediction.seconds:.2f} s"]
        print_row([directory.name, name, error, *times])


def score_held_out_rows(frame: pd.DataFrame, target: str, folds: np.ndarray) -> pd.DataFrame:
    """Return the error and the log loss of each row of `frame`, from a default fit on the rows of the other `folds`."""
    scores = []
    for fold in np.unique(folds):
        held_out = frame[folds == fold]
        with tempfile.TemporaryDirectory() as directory:
            data = {"train": frame[folds != fold], "target": target, "task": "classification"}
            columns = nntrain.fit({"data": data}, out=Path(directory, "run")).predict(held_out.drop(columns=target))
        likelihoods = [columns[f"probability_{label}"][row] for row, label in enumerate(held_out[target])]
        errors = held_out[target] != columns["prediction"]
        scores.append(pd.DataFrame({"Error rate": errors.astype(float), "Log loss": -np.log(likelihoods)}))
    return pd.concat(scores)


def compare_without_columns(path: str, target: str, *column_names: str) -> None:
    frame = pd.read_csv(path)
    folds = np.random.default_rng(0).permutation(len(frame)) % ABLATION_FOLD_COUNT
    full = score_held_out_rows(frame, target, folds)
    ablated = score_held_out_rows(frame.drop(columns=list(column_names)), target, folds)
    print_header(["Metric", "All columns", f"Without {', '.join(column_names)}", "Difference and its standard error"])
    for metric, difference in (full - ablated).items():
        means = [f"{scores[metric].mean():.4f}" for scores in (full, ablated)]
        print_row([metric, *means, f"{difference.mean():+.4f} ± {difference.sem():.4f}"])


def main(data_directory: str, round_count: str = "3") -> None:
    directories = sorted(path.parent for path in Path(data_directory).resolve().glob("*/task"))
    os.chdir(Path(__file__).parent)  # so that the peer's module is importable
    print(describe_hardware())
    print_header(["Table", "Program", "Test error", "Fit", "Peak memory of the fit", "Prediction"])
    for directory in directories:
        with tempfile.TemporaryDirectory() as output_directory:
            benchmark_table(directory, Path(output_directory), int(round_count))


if __name__ == "__main__":
    if sys.argv[1] == "--ablate":
        compare_without_columns(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
