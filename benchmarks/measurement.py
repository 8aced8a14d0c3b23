"""Measure wall time and peak memory in interleaved rounds, and print Markdown tables."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

NNTRAIN_COMMAND = [sys.executable, "-m", "nntrain"]
# Set for peers. By default glibc unmaps each step's freed arrays, and PyTorch's convolutions take 1.6x as long.
PEER_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
COOLDOWN_SECONDS = 0.1  # lets the worker threads of the previous job stop spinning

_LAUNCHER_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=sys.stderr)
sys.exit(status != 0)
"""


class Measurement(NamedTuple):
    """Wall time, peak resident memory and standard output of a job. Instances compare by `seconds` first."""

    seconds: float
    peak_megabytes: float = 0  # 0 for a call in this process, whose memory is not measured
    stdout: str = ""


type Job = Callable[[], Measurement]


def measure_process(*command: object) -> Measurement:
    """Run `command` and measure it from start to exit.

    A minimal launcher process spawns `command`, because a child inherits the peak resident memory of its parent.
    """
    arguments = [str(argument) for argument in command]
    is_nntrain = arguments[: len(NNTRAIN_COMMAND)] == NNTRAIN_COMMAND
    environment = os.environ if is_nntrain else os.environ | PEER_MALLOC_ENVIRONMENT
    launcher = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT]
    start = time.perf_counter()
    result = subprocess.run([*launcher, *arguments], capture_output=True, text=True, env=environment)
    if result.returncode:
        elapsed = time.perf_counter() - start
        raise SystemExit(f"command `{' '.join(arguments)}` failed after {elapsed:.1f} s:\n{result.stderr}")
    seconds, peak_bytes = result.stderr.split()[-2:]
    return Measurement(float(seconds), float(peak_bytes) / 1e6, result.stdout)


def measure_call(function: Callable[[], object], call_count: int = 1) -> Measurement:
    """Return the mean wall time of `call_count` calls of `function` in this process."""
    time.sleep(COOLDOWN_SECONDS)
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    return Measurement((time.perf_counter() - start) / call_count)


def measure_interleaved[Key](jobs: Mapping[Key, Job], round_count: int) -> dict[Key, Measurement]:
    """Run `jobs` round-robin for `round_count` rounds, and return the median time and memory of each job."""
    rounds = [{key: job() for key, job in jobs.items()} for _ in range(round_count)]
    return {
        key: Measurement(
            statistics.median(results[key].seconds for results in rounds),
            statistics.median(results[key].peak_megabytes for results in rounds),
        )
        for key in jobs
    }


def describe_hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.processor()}, {os.process_cpu_count()} cores"


def format_row_count(row_count: int) -> str:
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def format_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_row(cells: Iterable[object]) -> None:
    print(format_row(cells), flush=True)


def print_header(column_names: Sequence[str]) -> None:
    print_row(column_names)
    print_row(["---"] * len(column_names))
