"""Benchmark `nntrain init`, and `nntrain fit` on tables, LeNet-5 and file formats, with evidence, and concurrently."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from harness import Harness, make_nntrain_job, make_peer_job
from measurement import Job, Measurement, measure_call
from peers import scipy_evidence, sklearn_commands
from problems import WRITERS, Problem
from threadpoolctl import threadpool_limits

import nntrain

LENET_LAYERS = [
    {"type": "conv", "filters": 6, "size": 5, "padding": "same"},
    {"type": "max_pool"},
    {"type": "conv", "filters": 16, "size": 5},
    {"type": "max_pool"},
    {"type": "dense", "units": 120},
    {"type": "dense", "units": 84},
]
EVIDENCE_ROUNDS = 20
ROW_COUNT_DIVISORS = {"xlsx": 10, "images": 30, "jpeg": 60}  # formats that are slow to read use fewer rows


def benchmark_fit(harness: Harness) -> None:
    """Time `nntrain fit` on a CSV file and `nntrain.fit` on a data frame."""
    small, large = harness.small_problem, harness.large_problem
    for problem in (small, replace(small, class_count=0), large):
        peer_jobs = {"scikit-learn": harness.make_peer_fit_job(problem)}
        harness.compare_jobs("`fit`", problem.describe_training(), harness.make_fit_job(problem), peer_jobs)
    for problem in (small, large):
        frame = problem.generate_table().to_pandas()
        nntrain_fit = partial(nntrain.fit, problem.build_config(frame), out=harness.output_directory)
        peer_fit = partial(sklearn_commands.build_pipeline(asdict(problem), frame).fit, frame, frame["y"])
        harness.compare_jobs(
            "`nntrain.fit` of a data frame",
            problem.describe_training(),
            partial(measure_call, nntrain_fit),
            {"scikit-learn": partial(measure_call, peer_fit)},
        )


def benchmark_init(harness: Harness) -> None:
    """Time `nntrain init`. No peer generates a config, so the baseline is pandas' `read_csv` and `describe`."""
    for problem in (harness.small_problem, harness.large_problem):
        data_path = harness.ensure_data_file(problem)
        nntrain_job = make_nntrain_job("init", data_path, "--target", "y")
        harness.compare_jobs("`init`", problem, nntrain_job, {"pandas": make_peer_job("pandas_io", data_path)})


def benchmark_lenet(harness: Harness, mnist_directory: Path) -> None:
    config = {
        "data": {"train": str(mnist_directory.resolve()), "validation": 0.1},
        "model": {"layers": LENET_LAYERS},
        "optimizer": {"type": "adam", "learning_rate": 1e-3},
        "training": {"epochs": 5, "batch_size": 128},
    }
    config_path = harness.directory / "lenet.yaml"
    config_path.write_text(json.dumps(config))
    nntrain_job = make_nntrain_job("fit", config_path, "--out", harness.output_directory, "--json")
    peer_job = make_peer_job("torch_lenet", mnist_directory, harness.directory / "lenet.pt")
    harness.compare_jobs("`fit`", "LeNet-5, MNIST, 5 epochs", nntrain_job, {"PyTorch": peer_job})


def benchmark_evidence(harness: Harness) -> None:
    """Time `EVIDENCE_ROUNDS` rounds of `weight_decay: evidence` for a regression network with one tanh layer."""
    small = harness.small_problem
    for row_count, unit_count in ((small.row_count // 25, 8), (small.row_count // 4, 32)):
        problem = replace(small, row_count=row_count, cardinalities=(), class_count=0, hidden_sizes=(unit_count,))
        frame = problem.generate_table().to_pandas()
        config = {
            "data": {"train": frame, "target": "y", "task": "regression"},
            "model": {"layers": [{"type": "dense", "units": unit_count, "activation": "tanh"}]},
            "regularizer": {"weight_decay": "evidence"},
            "early_stopping": None,
            "training": {"epochs": EVIDENCE_ROUNDS},
        }
        arrays = frame.drop(columns="y").to_numpy(), frame["y"].to_numpy()
        peer_fit = partial(scipy_evidence.maximize_evidence, *arrays, unit_count, EVIDENCE_ROUNDS)
        harness.compare_jobs(
            "`nntrain.fit` with the evidence",
            f"{problem}, {EVIDENCE_ROUNDS} rounds",
            partial(measure_call, partial(nntrain.fit, config, out=harness.output_directory)),
            {"SciPy": partial(_measure_on_one_thread, peer_fit)},
        )


def _measure_on_one_thread(function: Callable[[], object]) -> Measurement:
    """Time `function` on one BLAS thread, which is faster because the thread pools of NumPy and SciPy compete."""
    with threadpool_limits(1):
        return measure_call(function)


def benchmark_concurrent_fits(harness: Harness) -> None:
    """Time two concurrent `nntrain fit` processes against the same two processes in sequence."""
    for problem in (harness.small_problem, replace(harness.large_problem, epochs=20)):
        config_path = harness.write_config(problem)
        jobs = [
            make_nntrain_job("fit", config_path, "--out", harness.directory / name, "--json")
            for name in ("first", "second")
        ]
        harness.compare_jobs(
            "Two concurrent fits",
            problem.describe_training(),
            partial(_measure_jobs, jobs, worker_count=2),
            {"sequential": partial(_measure_jobs, jobs, worker_count=1)},
        )


def _measure_jobs(jobs: list[Job], worker_count: int) -> Measurement:
    """Run `jobs` on `worker_count` threads. Peak memory is the sum of the `worker_count` largest peaks."""
    start = time.perf_counter()
    with ThreadPoolExecutor(worker_count) as pool:
        peaks = [result.peak_megabytes for result in pool.map(lambda job: job(), jobs)]
    return Measurement(time.perf_counter() - start, sum(sorted(peaks)[-worker_count:]))


def benchmark_file_formats(harness: Harness) -> None:
    """Time a fit on each file format, with one epoch so that I/O is a significant fraction of the time.

    The command reads a large file. `nntrain.fit` reads a small file, and its time excludes process start-up.
    """
    peer_functions = {"scikit-learn": sklearn_commands.run_fit, "with metrics": sklearn_commands.run_fit_with_metrics}
    for suffix in WRITERS:
        large = _adapt_to_format(harness.large_problem, suffix)
        harness.compare_jobs(
            f"`fit` of {suffix}",
            _describe_shape(large, suffix),
            harness.make_fit_job(large, suffix),
            {"scikit-learn": harness.make_peer_fit_job(large, suffix)},
        )
        small = _adapt_to_format(harness.small_problem, suffix)
        nntrain_fit = partial(nntrain.fit, harness.write_config(small, suffix), out=harness.output_directory)
        peer_arguments = harness.ensure_data_file(small, suffix), small.to_json(), harness.directory / "pickle"
        harness.compare_jobs(
            f"`nntrain.fit` of {suffix}",
            _describe_shape(small, suffix),
            partial(measure_call, nntrain_fit),
            {name: partial(measure_call, partial(fit, *peer_arguments)) for name, fit in peer_functions.items()},
        )


def _adapt_to_format(problem: Problem, suffix: str) -> Problem:
    row_count = problem.row_count // ROW_COUNT_DIVISORS.get(suffix, 1)
    return replace(problem, row_count=row_count, cardinalities=(), hidden_sizes=(32,), epochs=1)


def _describe_shape(problem: Problem, suffix: str) -> str:
    image_shapes = {"images": "32x32x3", "jpeg": "500x375x3, resized to 32x32"}
    return f"{problem.row_count:,} of {image_shapes[suffix]}" if suffix in image_shapes else str(problem)
