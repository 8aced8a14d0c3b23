"""Measure the speedup of `sweep`, `cv` and an ensemble `fit` from a second core.

    python benchmarks/jobs.py DIRECTORY

DIRECTORY must contain uci/concrete.txt. Commands are timed from start to exit.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import make_nntrain_job
from measurement import describe_hardware, measure_interleaved, print_header, print_row

CONFIG = """\
data: {target: column_9, task: regression}
model:
  layers: [{type: dense, units: 32}, {type: dense, units: 32}]
training: {epochs: 500}
early_stopping: null
sweep:
  space:
    optimizer.learning_rate: [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
    model.layers.0.units: [16, 32, 64, 128]
"""
WIDE_LAYERS = "model.layers=[{type: dense, units: 256}, {type: dense, units: 256}]"


class Case(NamedTuple):
    title: str
    command: str
    overrides: list[str]
    core_count_option: str = "--jobs"


CASES = {
    "grid": Case("Grid search of 24 small networks, 500 epochs", "sweep", []),
    "long-grid": Case("Grid search of 24 small networks, 1,000 epochs", "sweep", ["training.epochs=1000"]),
    "search": Case("Search of 20 trials, with pruning", "sweep", ["training.epochs=1000", "sweep.trials=20"]),
    "cv": Case("5 folds of 3 small members", "cv", ["model.ensemble=3"]),
    "wide": Case(
        "Fit of 5 members of 256-256",
        "fit",
        ["model.ensemble=5", WIDE_LAYERS, "training.epochs=150"],
        core_count_option="training.threads",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    options = parser.parse_args()
    print(f"{describe_hardware()}; seconds, median of {options.rounds} interleaved rounds\n")
    print_header(["Workload", "1 core", "2 cores", "Speedup"])
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "config.yaml")
        config_path.write_text(CONFIG)
        train_path = options.directory / "uci/concrete.txt"
        common_arguments = [config_path, f"data.train={train_path}", "--out", Path(directory, "run")]
        make_nntrain_job("fit", *common_arguments, "training.epochs=1")()  # fills the kernel cache
        for name in options.cases:
            case = CASES[name]
            arguments = [case.command, *common_arguments, *case.overrides]
            jobs = {count: make_nntrain_job(*arguments, f"{case.core_count_option}={count}") for count in (1, 2)}
            serial, parallel = (result.seconds for result in measure_interleaved(jobs, options.rounds).values())
            print_row([case.title, f"{serial:.2f}", f"{parallel:.2f}", f"{serial / parallel:.2f}"])


if __name__ == "__main__":
    main()
