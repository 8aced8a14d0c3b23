"""Compare the time of the default fit with RealMLP's, both on all cores.

    python benchmarks/realmlp.py PYTHON SPLIT [SPLIT ...]

PYTHON is an interpreter with pytabkit installed. Each SPLIT is a split directory in the format of accuracy.py.
The fit time excludes imports; for nntrain it includes reading the file and writing the run directory.
nntrain's times are the mean of one run before RealMLP's and one run after.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

from internals import FIT_MODULE
from measurement import describe_hardware, measure_process, print_header, print_row

NNTRAIN_SCRIPT = f"""
import sys, tempfile, time
import {FIT_MODULE}

path, task = sys.argv[1:]
with tempfile.TemporaryDirectory() as directory:
    start = time.perf_counter()
    nntrain.fit(dict(data=dict(train=path, target="target", task=task)), out=directory + "/run")
    print(time.perf_counter() - start)
"""
REALMLP_SCRIPT = """
import sys, time
import pandas as pd
from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

path, task, thread_count = sys.argv[1:]
frame = pd.read_csv(path)
target = frame.pop("target")
frame = frame.fillna(frame.median(numeric_only=True))
frame = frame.astype({name: "category" for name in frame.select_dtypes(exclude="number")})
estimator_class = RealMLP_TD_Classifier if task == "classification" else RealMLP_TD_Regressor
model = estimator_class(device="cpu", random_state=0, n_threads=int(thread_count))
start = time.perf_counter()
model.fit(frame, target)
print(time.perf_counter() - start)
"""


def measure_script(interpreter: object, script: str, *arguments: object) -> dict[str, float]:
    """Run `script`, and return the seconds of its `fit` call and of the whole `process`."""
    result = measure_process(interpreter, "-c", script, *arguments)
    return {"fit": float(result.stdout.split()[-1]), "process": result.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", type=Path)
    parser.add_argument("splits", type=Path, nargs="+")
    options = parser.parse_args()
    print(describe_hardware())
    print_header(["Dataset", "Scope", "nntrain, s", "RealMLP, s", "Speedup"])
    for split in options.splits:
        arguments = split / "train.csv", (split / "task").read_text().strip()
        measure_script(sys.executable, NNTRAIN_SCRIPT, *arguments)  # fills the kernel cache
        first_times = measure_script(sys.executable, NNTRAIN_SCRIPT, *arguments)
        peer_times = measure_script(options.python, REALMLP_SCRIPT, *arguments, os.cpu_count())
        second_times = measure_script(sys.executable, NNTRAIN_SCRIPT, *arguments)
        for scope, peer_seconds in peer_times.items():
            seconds = statistics.fmean([first_times[scope], second_times[scope]])
            print_row([split.name, scope, f"{seconds:.2f}", f"{peer_seconds:.1f}", f"{peer_seconds / seconds:.1f}"])


if __name__ == "__main__":
    main()
