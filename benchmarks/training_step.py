"""Benchmark a training step of `nntrain fit` against PyTorch, JAX and scikit-learn.

Each library runs in its own process, one at a time. The step time is the median epoch time after the warm-up epochs,
divided by the number of steps. It therefore includes shuffling and, for nntrain, logging.
"""

import csv
import json
import pickle
import statistics
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from internals import measure_peak_flops
from measurement import (
    NNTRAIN_COMMAND,
    Job,
    Measurement,
    measure_interleaved,
    measure_process,
    print_header,
    print_row,
)
from peer_step_worker import MIN_TIMED_SECONDS, PEER_MODULES, WARMUP_EPOCHS, select_peers
from workloads import WORKLOADS, Workload

LIBRARIES = ("nntrain", *PEER_MODULES)


def measure_nntrain_step(workload: Workload, config_path: Path, epochs: int) -> Measurement:
    run_directory = config_path.with_name("run")
    result = measure_process(
        *NNTRAIN_COMMAND, "fit", config_path, f"training.epochs={epochs}", "--out", run_directory, "--quiet"
    )
    with open(run_directory / "history.csv") as history:
        epoch_seconds = [float(row["seconds"]) for row in csv.DictReader(history)]
    return result._replace(seconds=statistics.median(epoch_seconds[WARMUP_EPOCHS:]) / workload.steps_per_epoch)


def make_tuned_peer_job(peer: str, workload: Workload, workload_path: Path) -> Job:
    """Find the fastest options of `peer` on `workload`, and return a job that times a step with those options."""
    run_worker = partial(measure_process, sys.executable, Path(__file__).with_name("peer_step_worker.py"))
    options = run_worker("tune", PEER_MODULES[peer], workload_path).stdout.split()

    def measure_step() -> Measurement:
        result = run_worker("time", PEER_MODULES[peer], workload_path, *options)
        return result._replace(seconds=float(result.stdout) / workload.steps_per_epoch)

    return measure_step


def measure_workload(workload: Workload, round_count: int) -> dict[str, Measurement]:
    """Return the step time and peak memory of nntrain and of each peer that supports `workload`."""
    with tempfile.TemporaryDirectory() as directory:
        inputs, targets = workload.generate_data()
        np.savez(Path(directory, "data.npz"), inputs=inputs, targets=targets)
        config_path = Path(directory, "config.yaml")
        config_path.write_text(json.dumps({"data": {"train": "data.npz", "validation": 0}} | workload.build_config()))
        workload_path = Path(directory, "workload.pickle")
        workload_path.write_bytes(pickle.dumps(workload))

        # The pilot run estimates the epoch time and fills the kernel cache.
        pilot = measure_nntrain_step(workload, config_path, WARMUP_EPOCHS + 1)
        timed_epochs = max(3, round(MIN_TIMED_SECONDS / (pilot.seconds * workload.steps_per_epoch)))
        jobs: dict[str, Job] = {
            "nntrain": partial(measure_nntrain_step, workload, config_path, WARMUP_EPOCHS + timed_epochs)
        }
        jobs |= {peer: make_tuned_peer_job(peer, workload, workload_path) for peer in select_peers(workload)}
        return measure_interleaved(jobs, round_count)


def benchmark_steps(workload_names: Iterable[str], round_count: int, perturbation_seed: int | None = None) -> None:
    """Print a table row for each of `workload_names`. With `perturbation_seed`, randomly perturb the shapes first."""
    peak_flops = measure_peak_flops()
    print(f"Microseconds per step. Peak: {peak_flops / 1e9:.0f} GFLOP/s.\n")
    print_header(["Workload", "Shape", *LIBRARIES, "Speedup", "Utilization", "Peak MB, nntrain / peer"])
    for name in workload_names:
        workload = WORKLOADS[name]
        if perturbation_seed is not None:
            workload = workload.perturb_shapes(np.random.default_rng([perturbation_seed, *name.encode()]))
        results = measure_workload(workload, round_count)
        times = [f"{results[library].seconds * 1e6:,.1f}" if library in results else "" for library in LIBRARIES]
        nntrain_result = results.pop("nntrain")
        fastest_peer = min(results.values())
        speedup = fastest_peer.seconds / nntrain_result.seconds
        dtype_peak_flops = peak_flops / 2 if workload.dtype == "float64" else peak_flops
        utilization = workload.count_flops() / nntrain_result.seconds / dtype_peak_flops
        memory = f"{nntrain_result.peak_megabytes:.0f} / {fastest_peer.peak_megabytes:.0f}"
        print_row([name, workload, *times, f"{speedup:.2f}", f"{utilization:.0%}", memory])
