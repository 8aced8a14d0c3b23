"""Synthetic fits with a known diagnosis. `python -m tests.report.diagnosis_cases` runs each on ten datasets."""

import contextlib
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.commands import run_cli, write_csv

NOISE_STD = 0.3
LABEL_NOISE_RATE = 0.05
VALIDATION_ROW_COUNT = 1500
TASKS = ("regression", "classification")
LINEAR_MODEL = "model.layers=[]"
SMALL_NETWORK = "model.layers=[{type: dense, units: 32}]"
LARGE_NETWORK = "model.layers=[{type: dense, units: 64}, {type: dense, units: 64}]"


class Problem(NamedTuple):
    """A target that depends on two inputs, among `irrelevant_input_count` others."""

    row_count: int
    irrelevant_input_count: int = 0
    is_nonlinear: bool = True


class Case(NamedTuple):
    problem: Problem
    overrides: list[str]
    expected_verdict: str


NONLINEAR = Problem(1000)
FEW_ROWS = Problem(150, irrelevant_input_count=20, is_nonlinear=False)
FEW_ROWS_NONLINEAR = Problem(120, irrelevant_input_count=30)
CASES = {
    "linear model": Case(NONLINEAR, [LINEAR_MODEL], "bias"),
    "one unit": Case(NONLINEAR, ["model.layers=[{type: dense, units: 1, activation: tanh}]"], "bias"),
    "no activation": Case(NONLINEAR, ["model.layers=[{type: dense, units: 32, activation: identity}]"], "bias"),
    "one epoch": Case(NONLINEAR, [SMALL_NETWORK, "training.epochs=1"], "bias"),
    "low learning rate": Case(NONLINEAR, [SMALL_NETWORK, "optimizer={type: sgd, learning_rate: 1e-4}"], "bias"),
    "high weight decay": Case(NONLINEAR, [SMALL_NETWORK, "regularizer.weight_decay=1"], "bias"),
    "few rows": Case(FEW_ROWS, [LARGE_NETWORK, "early_stopping=null"], "variance"),
    "few rows, early stopping": Case(FEW_ROWS, [LARGE_NETWORK], "variance"),
    "linear, few rows": Case(FEW_ROWS_NONLINEAR, [LINEAR_MODEL, "early_stopping=null", "training.epochs=200"], "both"),
    "enough rows and units": Case(Problem(4000), [SMALL_NETWORK], "neither"),
}


def write_problem(task, problem, seed=0):
    """Write the data and config.yaml of `problem`, and return the override that sets its Bayes error."""
    rng = np.random.default_rng(seed)
    for split, row_count in (("train", problem.row_count), ("validation", VALIDATION_ROW_COUNT)):
        inputs = rng.normal(size=(2 + problem.irrelevant_input_count, row_count))
        signal = inputs[0] * inputs[1] if problem.is_nonlinear else 0.7 * (inputs[0] - inputs[1])
        target = signal + NOISE_STD * rng.normal(size=row_count)
        if task == "classification":
            target = np.where((signal > 0) ^ (rng.random(row_count) < LABEL_NOISE_RATE), "high", "low")
        write_csv(f"{split}.csv", y=target, **{f"x{index}": values for index, values in enumerate(inputs)})
    Path("config.yaml").write_text("data: {train: train.csv, validation: validation.csv, target: y}\n")
    return f"diagnosis.best_error={LABEL_NOISE_RATE if task == 'classification' else NOISE_STD}"


def fit_and_diagnose(*overrides):
    """Return the diagnosis from the JSON output of `fit`, and the command's stderr."""
    result = run_cli("fit", "config.yaml", "training.epochs=60", *overrides, "--out", "runs/a run", "--json")
    return result.parse_json()["diagnosis"], result.err


def run_recommended_command(stderr):
    """Run the one command that `stderr` recommends, and return its diagnosis."""
    commands = [line for line in stderr.splitlines() if line.startswith("  nntrain ")]
    assert len(commands) == 1
    return run_cli(*shlex.split(commands[0])[1:], "--json").parse_json()["diagnosis"]


def evaluate_case(task, case, seeds):
    """Return, over `seeds`, the correct-diagnosis and improvement rates and both fits' mean validation errors."""
    outcomes = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            best_error = write_problem(task, case.problem, seed)
            diagnosis, stderr = fit_and_diagnose(best_error, f"seed={seed}", *case.overrides)
            next_diagnosis = run_recommended_command(stderr) if diagnosis["advice"] else diagnosis
        error_before = diagnosis["errors"]["validation"]
        error_after = next_diagnosis["errors"]["validation"]
        is_correct = diagnosis["verdict"] == case.expected_verdict
        outcomes.append((is_correct, error_after < error_before, error_before, error_after))
    return np.mean(outcomes, 0)


if __name__ == "__main__":
    print(f"{'':49}", *(f"{heading:>8}" for heading in ("correct", "improved", "before", "after")))
    for name, case in CASES.items():
        for task in TASKS:
            values = evaluate_case(task, case, range(10))
            print(f"{case.expected_verdict:9}{name:26}{task:14}", *(f"{value:8.3f}" for value in values))
