"""Kill `nntrain fit` at random times, and verify the run directory and the resumed result.

    python benchmarks/crash_recovery.py DIRECTORY --kills 200

DIRECTORY must contain penguins.csv. Each run is killed and resumed until it finishes; 75% of the signals are SIGKILL.
After every kill, the run directory must load or report that it has no model yet. Every finished run must be
bit-identical to an uninterrupted run.
"""

import argparse
import csv
import itertools
import json
import logging
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from internals import NO_MODEL_MESSAGE, TEMPORARY_FILE_PATTERN
from measurement import NNTRAIN_COMMAND

import nntrain
from nntrain.errors import DataError

LAYERS = [{"type": "dense", "units": 48, "batch_norm": True, "dropout": 0.2}, {"type": "dense", "units": 24}]
TASKS = [{"target": "species", "task": "classification"}, {"target": "body_mass_g", "task": "regression"}]
TRAINING_VARIANTS: list[dict] = [
    {"optimizer": {"type": "adam", "schedule": {"type": "cosine"}}, "early_stopping": {"patience": 2500}},
    {"optimizer": {"type": "momentum", "schedule": {"type": "plateau"}}, "early_stopping": None},
    {"optimizer": {"type": "adamw"}, "regularizer": {"weight_decay": 0.01}, "early_stopping": None},
    {"optimizer": {"type": "sgd", "learning_rate": 0.01}, "early_stopping": {"patience": 2500}},
]
SIGNALS = [signal.SIGKILL] * 6 + [signal.SIGTERM, signal.SIGINT]
MATCH = "runs identical to the uninterrupted run"
MISMATCH = "runs that DIFFER from the uninterrupted run"


class RunResult(NamedTuple):
    """The outputs of a run, without its durations and its path."""

    model: bytes
    history: list[dict]
    metrics: dict


def write_config(path: Path, data_path: Path, variant_index: int) -> None:
    config = {
        "seed": variant_index,
        "data": {"train": str(data_path), "ignore": ["year"], **TASKS[variant_index % len(TASKS)]},
        "model": {"layers": LAYERS},
        # The short checkpoint interval makes many signals arrive during a checkpoint write.
        "training": {"epochs": 3000, "batch_size": 16, "checkpoint_seconds": 0.005},
    }
    path.write_text(json.dumps(config | TRAINING_VARIANTS[variant_index]))


def start_fit(config_path: Path, run_directory: Path) -> subprocess.Popen:
    command = [*NNTRAIN_COMMAND, "fit", str(config_path), "--out", str(run_directory), "--resume", "--quiet"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def complete_fit(config_path: Path, run_directory: Path) -> float:
    """Run or resume the fit to completion, and return the elapsed seconds."""
    start = time.monotonic()
    process = start_fit(config_path, run_directory)
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return time.monotonic() - start


def interrupt_fit(config_path: Path, run_directory: Path, delay: float, signal_number: signal.Signals) -> bool:
    """Run or resume the fit, and send `signal_number` after `delay` seconds. Return False if the fit finished first."""
    process = start_fit(config_path, run_directory)
    try:
        process.wait(delay)
    except subprocess.TimeoutExpired:
        process.send_signal(signal_number)
    _, stderr = process.communicate()
    assert process.returncode in (0, -signal_number, 128 + signal_number), stderr
    return process.returncode != 0


def get_run_status(run_directory: Path, data_path: Path) -> str:
    if not run_directory.exists():
        return "no run directory yet"
    try:
        nntrain.load(run_directory).predict(data_path)
    except DataError as error:
        assert NO_MODEL_MESSAGE in str(error), error
        return "no model yet"
    return "model loads"


def read_result(run_directory: Path) -> RunResult:
    with open(run_directory / "history.csv", newline="") as file:
        history = [row | {"seconds": None} for row in csv.DictReader(file)]
    metrics = json.loads((run_directory / "metrics.json").read_text()) | {"run": None, "seconds": None}
    return RunResult((run_directory / "model.h5").read_bytes(), history, metrics)


def run_kill_loop(data_path: Path, kill_count: int, rng: random.Random, directory: Path) -> Counter[str]:
    """Interrupt fits in `directory` `kill_count` times in total, and count the outcomes."""
    counts: Counter[str] = Counter()
    references: dict[int, tuple[RunResult, float]] = {}
    for run_index in itertools.count():
        variant_index = run_index % len(TRAINING_VARIANTS)
        config_path = directory / f"{variant_index}.yaml"
        if variant_index not in references:
            write_config(config_path, data_path, variant_index)
            reference_directory = directory / f"uninterrupted-{variant_index}"
            fit_seconds = complete_fit(config_path, reference_directory)
            references[variant_index] = read_result(reference_directory), fit_seconds
        expected, fit_seconds = references[variant_index]

        run_directory = directory / f"killed-{run_index}"
        while counts["kills"] < kill_count:
            delay = rng.uniform(0.02, 0.6 * fit_seconds)
            if not interrupt_fit(config_path, run_directory, delay, rng.choice(SIGNALS)):
                break
            counts.update(["kills", get_run_status(run_directory, data_path)])
            counts["kills during a write"] += any(run_directory.glob(TEMPORARY_FILE_PATTERN))
        is_last_run = counts["kills"] == kill_count
        if is_last_run:
            complete_fit(config_path, run_directory)
        counts[MATCH if read_result(run_directory) == expected else MISMATCH] += 1
        if is_last_run:
            break
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    data_path = options.directory.resolve() / "penguins.csv"
    with tempfile.TemporaryDirectory() as directory:
        counts = run_kill_loop(data_path, options.kills, random.Random(options.seed), Path(directory))
    for outcome, count in counts.items():
        print(f"{count:5} {outcome}")
    sys.exit(1 if counts[MISMATCH] else 0)


if __name__ == "__main__":
    main()
