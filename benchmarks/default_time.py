"""Compare the times of the default model with those of an earlier nntrain and of CatBoost, all on every core.

    python benchmarks/default_time.py SPLITS BASELINE [DATASET ...]

SPLITS is in the format of accuracy.py, and the first split of each dataset is used. BASELINE is a checkout of the
earlier version. Each time is one run from Python, and includes reading the CSV file. A fit of one epoch first compiles
the kernels.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import describe_hardware, measure_process, print_header, print_row

PREDICTED_ROW_COUNT = 100_000
NNTRAIN_SCRIPT = """
import sys, tempfile, time

checkout, path, task, inputs = sys.argv[1:]
sys.path.insert(0, checkout)
import nntrain

data = dict(train=path, target="target", task=task)
with tempfile.TemporaryDirectory() as directory:
    nntrain.fit(dict(data=data, training=dict(epochs=1)), out=directory + "/warm-up").predict(path)
    start = time.perf_counter()
    model = nntrain.fit(dict(data=data), out=directory + "/run")
    trained = time.perf_counter()
    model.predict(inputs)
    print(trained - start, time.perf_counter() - trained)
"""
CATBOOST_SCRIPT = """
import sys, time
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor

path, task, inputs = sys.argv[1:]

def read_table(path):
    frame = pd.read_csv(path)
    categorical = list(frame.select_dtypes(exclude="number").columns.drop("target", errors="ignore"))
    return frame.fillna(dict.fromkeys(categorical, "")), categorical

start = time.perf_counter()
frame, categorical = read_table(path)
target = frame.pop("target")
estimator_class = CatBoostClassifier if task == "classification" else CatBoostRegressor
model = estimator_class(cat_features=categorical, verbose=False, allow_writing_files=False).fit(frame, target)
trained = time.perf_counter()
model.predict(read_table(inputs)[0])
print(trained - start, time.perf_counter() - trained)
"""


def measure_split(split_directory: Path, baseline: Path) -> np.ndarray:
    """Return the seconds of (fit, predict) for each of this version, the baseline and CatBoost."""
    path = split_directory / "train.csv"
    task = (split_directory / "task").read_text().strip()
    with tempfile.TemporaryDirectory() as directory:
        inputs = Path(directory, "inputs.csv")
        rows = pd.read_csv(path, dtype=str, keep_default_na=False).drop(columns="target")
        rows.sample(PREDICTED_ROW_COUNT, replace=True, random_state=0).to_csv(inputs, index=False)
        scripts = [(NNTRAIN_SCRIPT, Path(__file__).parents[1]), (NNTRAIN_SCRIPT, baseline), (CATBOOST_SCRIPT,)]
        results = [measure_process(sys.executable, "-c", *script, path, task, inputs) for script in scripts]
    return np.array([result.stdout.split()[-2:] for result in results], float).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("splits", type=Path)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("datasets", nargs="*")
    options = parser.parse_args()
    datasets = options.datasets or sorted(path.name.removesuffix("-0") for path in options.splits.glob("*-0"))
    print(describe_hardware())
    names = ("nntrain", "baseline", "CatBoost")
    print_header(["Dataset", *(f"{job}, {name}" for job in ("Fit", "Predict") for name in names)])
    totals = np.zeros((2, len(names)))
    for dataset in datasets:
        seconds = measure_split(options.splits / f"{dataset}-0", options.baseline)
        totals += seconds
        print_row([dataset, *(f"{value:.2f}" for value in seconds.ravel())])
    print_row(["Total", *(f"{value:.1f}" for value in totals.ravel())])


if __name__ == "__main__":
    main()
