"""Measure the time that each full-batch optimizer takes to reach a target training loss, against the peers' L-BFGS.

    python benchmarks/second_order.py DIRECTORY [small] [large] [--seeds 3]

DIRECTORY must contain uci/concrete.txt and tables/letter/letter-recognition.data. All optimizers start from the same
weights on the same standardized rows. The target is scikit-learn's loss after a fixed number of gradient evaluations.
"""

import argparse
import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from harness import Harness
from internals import PreparedFit
from measurement import Job, Measurement, describe_hardware, measure_call, measure_interleaved, print_header, print_row
from peers import onednn
from sklearn.neural_network import MLPClassifier, MLPRegressor
from threadpoolctl import threadpool_limits
from torch.nn import functional


class Workload(NamedTuple):
    data_config: dict
    hidden_sizes: list[int]
    activation: str
    gradient_evaluations: int  # scikit-learn's loss after this many evaluations is the target


WORKLOADS = {
    "small": Workload({"train": "uci/concrete.txt", "target": "column_9", "task": "regression"}, [50], "tanh", 300),
    "large": Workload(
        {"train": "tables/letter/letter-recognition.data", "target": "column_1", "task": "classification"},
        [64, 64],
        "relu",
        60,
    ),
}
OPTIMIZERS = ("lbfgs", "cg", "scg")
PEERS = ("scikit-learn", "PyTorch")
MAX_ITERATIONS = 2000

type LossCallback = Callable[[float], None]  # receives each training loss, and may raise StopTraining


class StopTraining(Exception):
    pass


class TrainingProblem:
    """The encoded rows and initial weights that all optimizers share for one `workload` and `seed`."""

    def __init__(self, directory: Path, workload: Workload, seed: int) -> None:
        layers = [{"type": "dense", "units": size, "activation": workload.activation} for size in workload.hidden_sizes]
        data = workload.data_config | {"train": str(directory / workload.data_config["train"]), "validation": 0}
        config = {"seed": seed, "data": data, "model": {"layers": layers}, "training": {"epochs": MAX_ITERATIONS}}
        self.workload = workload
        self.is_regression = data["task"] == "regression"
        self.fits = {name: PreparedFit(config | {"optimizer": name}) for name in OPTIMIZERS}
        self.initial_weights = self.fits["lbfgs"].initial_weights
        self.inputs, targets = self.fits["lbfgs"].get_training_arrays()
        self.targets = targets.astype(np.float32 if self.is_regression else np.int64)

    def copy_initial_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return a copy of the initial weight (units, inputs) and bias (units,) of each layer."""
        names = [f"layers.{index}" for index in range(len(self.workload.hidden_sizes))] + ["output"]
        weights = self.initial_weights
        return [(weights[f"{name}.weight"].copy(), weights[f"{name}.bias"].copy()) for name in names]


class Variant(NamedTuple):
    """One configuration of an optimizer. The table reports the fastest variant of each `name`."""

    name: str
    train: Callable[[TrainingProblem, LossCallback], None]
    thread_count: int


def train_with_nntrain(problem: TrainingProblem, on_loss: LossCallback, optimizer: str) -> None:
    for loss in problem.fits[optimizer].iter_training_losses(problem.initial_weights):
        on_loss(loss)


def train_with_sklearn(problem: TrainingProblem, on_loss: LossCallback) -> None:
    layers = iter(problem.copy_initial_layers())

    class InstrumentedMLP(MLPRegressor if problem.is_regression else MLPClassifier):  # type: ignore[misc]
        def _init_coef(self, *shape):
            weight, bias = next(layers)
            return weight.T.copy(), bias

        def _loss_grad_lbfgs(self, *arguments):
            loss, gradient = super()._loss_grad_lbfgs(*arguments)
            on_loss(loss)
            return loss, gradient

    InstrumentedMLP(
        hidden_layer_sizes=problem.workload.hidden_sizes,
        activation=problem.workload.activation,
        solver="lbfgs",
        alpha=0,
        tol=0,
        max_iter=MAX_ITERATIONS,
    ).fit(problem.inputs, problem.targets)


def train_with_torch(problem: TrainingProblem, on_loss: LossCallback, history_size: int, linear: Callable) -> None:
    inputs = torch.from_numpy(problem.inputs)
    targets = torch.from_numpy(problem.targets)
    activation = getattr(torch, problem.workload.activation)
    layers = [[torch.tensor(array, requires_grad=True) for array in layer] for layer in problem.copy_initial_layers()]
    optimizer = torch.optim.LBFGS(
        [parameter for layer in layers for parameter in layer],
        history_size=history_size,
        max_iter=MAX_ITERATIONS,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def compute_loss_and_gradient() -> torch.Tensor:
        optimizer.zero_grad()
        hidden = inputs
        for layer in layers[:-1]:
            hidden = activation(linear(hidden, *layer))
        logits = linear(hidden, *layers[-1])
        if problem.is_regression:
            loss = functional.mse_loss(logits[:, 0], targets) / 2
        else:
            loss = functional.cross_entropy(logits, targets)
        on_loss(loss.item())
        loss.backward()
        return loss

    optimizer.step(compute_loss_and_gradient)


def list_variants() -> list[Variant]:
    linear_functions = [functional.linear, onednn.linear] if onednn.IS_AVAILABLE else [functional.linear]
    variants = [Variant(name, partial(train_with_nntrain, optimizer=name), 2) for name in OPTIMIZERS]
    for thread_count in (1, 2):
        variants.append(Variant("scikit-learn", train_with_sklearn, thread_count))
        for history_size, linear in product((10, 30), linear_functions):
            train = partial(train_with_torch, history_size=history_size, linear=linear)
            variants.append(Variant("PyTorch", train, thread_count))
    return variants


def compute_target_loss(problem: TrainingProblem) -> float:
    """Return scikit-learn's lowest loss within the workload's `gradient_evaluations`, plus a rounding tolerance."""
    losses = []

    def record_loss(loss: float) -> None:
        losses.append(loss)
        if len(losses) == problem.workload.gradient_evaluations:
            raise StopTraining

    with contextlib.suppress(StopTraining), threadpool_limits(1):
        train_with_sklearn(problem, record_loss)
    return min(losses) * (1 + 1e-6)


def measure_time_to_loss(variant: Variant, problem: TrainingProblem, target_loss: float) -> Measurement:
    """Return the time that `variant` takes to reach `target_loss`, or infinity if it never does."""
    has_reached_target = False

    def check_loss(loss: float) -> None:
        nonlocal has_reached_target
        if loss <= target_loss:
            has_reached_target = True
            raise StopTraining

    def train_to_target() -> None:
        with contextlib.suppress(StopTraining):
            variant.train(problem, check_loss)

    torch.set_num_threads(variant.thread_count)
    with threadpool_limits(variant.thread_count):
        result = measure_call(train_to_target)
    return result if has_reached_target else Measurement(math.inf)


def make_variant_job(variant: Variant, problems: list[TrainingProblem], target_losses: list[float]) -> Job:
    """Return a job that times `variant` on the next of `problems` at each call."""
    cases = zip(problems, target_losses, strict=True)
    return lambda: measure_time_to_loss(variant, *next(cases))


def compare_optimizers(directory: Path, workloads: dict[str, Workload], seed_count: int) -> None:
    print(f"Milliseconds, median of {seed_count} seeds. Peers use their best thread count, history size and GEMM.\n")
    print_header(["Workload", *OPTIMIZERS, *PEERS, "Fastest peer / lbfgs"])
    variants = list_variants()
    for workload_name, workload in workloads.items():
        problems = [TrainingProblem(directory, workload, seed) for seed in range(seed_count)]
        target_losses = [compute_target_loss(problem) for problem in problems]
        for variant in variants:
            measure_time_to_loss(variant, problems[0], math.inf)  # warm-up: imports and JIT compilation
        jobs = {variant: make_variant_job(variant, problems, target_losses) for variant in variants}
        results = measure_interleaved(jobs, seed_count)
        best_seconds = {
            name: min(result.seconds for variant, result in results.items() if variant.name == name)
            for name in OPTIMIZERS + PEERS
        }
        speedup = min(best_seconds[peer] for peer in PEERS) / best_seconds["lbfgs"]
        print_row([workload_name, *(f"{1000 * seconds:,.0f}" for seconds in best_seconds.values()), f"{speedup:.2f}"])


def benchmark_synthetic_problems(harness: Harness) -> None:
    small, large = harness.small_problem, harness.large_problem
    workloads = {}
    for problem, activation, gradient_evaluations in (
        (replace(small, row_count=small.row_count // 8, cardinalities=(), class_count=0), "tanh", 300),
        (replace(large, row_count=large.row_count // 10, cardinalities=()), "relu", 40),
    ):
        data_config = problem.build_config(harness.ensure_data_file(problem))["data"]
        workloads[str(problem)] = Workload(data_config, list(problem.hidden_sizes), activation, gradient_evaluations)
    compare_optimizers(harness.directory, workloads, harness.round_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(describe_hardware())
    compare_optimizers(
        options.directory.resolve(), {name: WORKLOADS[name] for name in options.workloads}, options.seeds
    )


if __name__ == "__main__":
    main()
