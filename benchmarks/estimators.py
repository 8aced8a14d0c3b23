"""Time `fit` and `predict` of the estimators against scikit-learn's MLP, and print a Markdown table.

Both train the same float32 network with Adam for the same epochs on all rows. The peer skips its parameter and
finiteness checks, and does not standardize the inputs, which nntrain does. So predictions are also compared with a
pipeline that has a `StandardScaler`. Each figure is the median of --rounds interleaved rounds.
"""

import argparse
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from measurement import (
    PEER_MALLOC_ENVIRONMENT,
    Measurement,
    describe_hardware,
    measure_call,
    measure_interleaved,
    print_header,
    print_row,
)
from sklearn import config_context
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits
from workloads import LEARNING_RATE, WORKLOADS, Workload

from nntrain.estimators import NetworkClassifier, NetworkRegressor

PREDICTED_ROW_COUNT = 100_000
CARDINALITY = 4  # of the categorical column of a mixed frame, which replaces as many numeric columns

# The container of X, and whether the task is regression.
CASES = {
    "array": ("array", False),
    "frame": ("frame", False),
    "mixed": ("mixed", False),
    "regression": ("array", True),
}


class TrainingSize(NamedTuple):
    row_count: int
    epochs: int


TRAINING_SIZES = {
    "tiny": (TrainingSize(1000, 50), TrainingSize(50_000, 3)),
    "table": (TrainingSize(1000, 50), TrainingSize(50_000, 3)),
    "mlp": (TrainingSize(1000, 20), TrainingSize(10_000, 3)),
}


def generate_data(workload: Workload, row_count: int, container: str, is_regression: bool) -> tuple[Any, np.ndarray]:
    """Return float32 features in `container`, and targets that are a noisy function of them."""
    (feature_count,) = workload.input_shape
    rng = np.random.default_rng(row_count)
    numeric_count = feature_count - CARDINALITY if container == "mixed" else feature_count
    features = rng.standard_normal((row_count, numeric_count), np.float32)
    weights = np.random.default_rng(0).standard_normal((numeric_count, workload.output_count), np.float32)
    scores = features @ weights / numeric_count**0.5 + 0.3 * rng.standard_normal((row_count, workload.output_count))
    targets = scores[:, 0].astype(np.float32) if is_regression else scores.argmax(1)
    if container == "array":
        return features, targets
    frame = pd.DataFrame(features).add_prefix("x")
    if container == "mixed":
        frame["kind"] = pd.Categorical.from_codes(rng.integers(0, CARDINALITY, row_count), list("abcd"))
    return frame, targets


def build_estimator(workload: Workload, epochs: int, is_regression: bool, thread_count: int | None) -> Any:
    """Return an estimator that, like the peer, holds out no rows and trains only one network."""
    output = {"type": "linear", "noise_refits": False} if is_regression else None
    return (NetworkRegressor if is_regression else NetworkClassifier)(
        workload.hidden_sizes,
        optimizer="adam",
        learning_rate=LEARNING_RATE,
        epochs=epochs,
        batch_size=workload.batch_size,
        validation_fraction=0,
        n_jobs=thread_count,
        config={"model.output": output},
    )


def build_peer(workload: Workload, epochs: int, is_regression: bool, container: str, is_scaled: bool) -> Any:
    network = (MLPRegressor if is_regression else MLPClassifier)(
        hidden_layer_sizes=workload.hidden_sizes,
        learning_rate_init=LEARNING_RATE,
        max_iter=epochs,
        n_iter_no_change=epochs,
        batch_size=workload.batch_size,
        alpha=0,
        random_state=0,
    )
    scaler = StandardScaler() if is_scaled else "passthrough"
    if container != "mixed":
        return make_pipeline(scaler, network) if is_scaled else network
    one_hot = OneHotEncoder(sparse_output=False, dtype=np.float32)
    numbers = make_column_selector(dtype_include="number")
    return make_pipeline(make_column_transformer((scaler, numbers), (one_hot, ["kind"])), network)


def call_without_checks(function: Callable[[], object]) -> None:
    with config_context(assume_finite=True, skip_parameter_validation=True):
        function()


def measure_cpu_time(function: Callable[[], object]) -> Measurement:
    start = time.process_time()
    function()
    return Measurement(time.process_time() - start)


def iter_rows(name: str, case: str, options: argparse.Namespace) -> Iterator[list[object]]:
    """Yield a table row for each training size of the workload `name`, and one for the prediction."""
    workload = WORKLOADS[name]
    container, is_regression = CASES[case]
    measure = measure_cpu_time if options.cpu_time else measure_call

    def compare_calls(
        job: str, estimator_call: Callable[[], object], *peer_calls: Callable[[], object]
    ) -> list[object]:
        estimator_call()  # loads the kernels
        calls = [estimator_call, *(partial(call_without_checks, call) for call in peer_calls)]
        jobs = {index: partial(measure, call) for index, call in enumerate(calls)}
        seconds, *peer_seconds = (result.seconds for result in measure_interleaved(jobs, options.rounds).values())
        speedups = [f"{value / seconds:.1f}" for value in peer_seconds]
        return [name, case, job, f"{1e3 * seconds:,.1f}", f"{1e3 * peer_seconds[0]:,.1f}", *speedups]

    for row_count, epochs in TRAINING_SIZES[name]:
        X, y = generate_data(workload, row_count, container, is_regression)
        estimator = build_estimator(workload, epochs, is_regression, 1 if options.cpu_time else None)
        peer = build_peer(workload, epochs, is_regression, container, is_scaled=False)
        job = f"fit {row_count:,} rows, {epochs} epochs"
        yield [*compare_calls(job, partial(estimator.fit, X, y), partial(peer.fit, X, y)), ""]
    scaled_peer = build_peer(workload, 1, is_regression, container, is_scaled=True).fit(X, y)
    X, _ = generate_data(workload, PREDICTED_ROW_COUNT, container, is_regression)
    calls = (partial(model.predict, X) for model in (estimator, peer, scaled_peer))
    yield compare_calls(f"predict {PREDICTED_ROW_COUNT:,} rows", *calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=TRAINING_SIZES, help="architectures to time (default: all)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="data to time (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="number of interleaved rounds (default: %(default)s)")
    parser.add_argument("--cpu-time", action="store_true", help="compare CPU time on one thread, on a busy machine")
    options = parser.parse_args()
    if not PEER_MALLOC_ENVIRONMENT.items() <= os.environ.items():  # glibc reads these variables only at startup
        os.execve(sys.executable, sys.orig_argv, os.environ | PEER_MALLOC_ENVIRONMENT)
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(f"{describe_hardware()}; milliseconds, median of {options.rounds} round(s)\n")
    print_header(["Network", "Case", "Job", "nntrain", "MLP", "Speedup", "Speedup over scaler and MLP"])
    with threadpool_limits(1 if options.cpu_time else None):
        for name in options.workloads or TRAINING_SIZES:
            for case in options.cases:
                for row in iter_rows(name, case, options):
                    print_row(row)


if __name__ == "__main__":
    main()
