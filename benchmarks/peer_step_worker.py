"""Tune or time a peer's training step in a separate process. The fastest options depend on the workload's shape.

python peer_step_worker.py tune MODULE WORKLOAD_FILE               print the options that reduce the epoch time
python peer_step_worker.py time MODULE WORKLOAD_FILE [OPTION ...]  print the median epoch time in seconds
"""

import pickle
import statistics
import sys
import timeit
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from workloads import Workload

MIN_TIMED_SECONDS = 0.4
WARMUP_EPOCHS = 2
PEER_MODULES = {"PyTorch": "peers.torch_step", "JAX": "peers.jax_step", "scikit-learn": "peers.sklearn_step"}


def select_peers(workload: Workload) -> list[str]:
    """Return the names of the peers to time on `workload`."""
    if workload.conv_layers:
        return ["PyTorch"]  # JAX's CPU convolutions take about twice as long
    if workload.optimizer == "muon":
        return ["JAX"]  # PyTorch's Muon multiplies in bfloat16
    if is_supported_by_sklearn(workload):
        return ["PyTorch", "JAX", "scikit-learn"]
    return ["PyTorch", "JAX"]


def is_supported_by_sklearn(workload: Workload) -> bool:
    unsupported_features = (
        workload.input_layer,
        workload.batch_norm,
        workload.dropout,
        workload.residual,
        workload.clip_norm,
        workload.input_noise,
    )
    return (
        not any(unsupported_features)
        and workload.activation in ("identity", "relu", "tanh", "sigmoid")
        and workload.output_type in ("softmax", "sigmoid", "linear")
        and workload.optimizer != "adamw"
    )


def measure_epochs(*epoch_functions: Callable[[], object]) -> list[float]:
    """Warm up `epoch_functions`, call them round-robin, and return the median seconds of each."""
    round_seconds = sum(min(timeit.repeat(function, number=1, repeat=WARMUP_EPOCHS)) for function in epoch_functions)
    round_count = max(5, round(MIN_TIMED_SECONDS / round_seconds))
    rounds = [[timeit.timeit(function, number=1) for function in epoch_functions] for _ in range(round_count)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def tune_options(peer: ModuleType, workload: Workload) -> list[str]:
    """Select the options of `peer` greedily: keep each option that reduces the epoch time of `workload`."""
    selected: list[str] = []
    best = peer.build_epoch_function(workload, selected)
    for option in peer.list_options(workload):
        candidate = peer.build_epoch_function(workload, [*selected, option])
        best_seconds, candidate_seconds = measure_epochs(best, candidate)
        if candidate_seconds < best_seconds:
            selected = [*selected, option]
            best = candidate
    return selected


def main() -> None:
    command, module, workload_file, *options = sys.argv[1:]
    peer = import_module(module)
    workload = pickle.loads(Path(workload_file).read_bytes())
    if command == "tune":
        print(*tune_options(peer, workload))
    else:
        print(*measure_epochs(peer.build_epoch_function(workload, options)))


if __name__ == "__main__":
    main()
