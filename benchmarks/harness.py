"""The generated data files, trained models and result table that the command benchmarks share."""

import json
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from measurement import NNTRAIN_COMMAND, Job, measure_interleaved, measure_process, print_header, print_row
from problems import DATA_SETTINGS, Problem, draw_large_problem, draw_small_problem, write_table


def make_nntrain_job(*arguments: object) -> Job:
    return partial(measure_process, *NNTRAIN_COMMAND, *arguments)


def make_peer_job(module: str, *arguments: object) -> Job:
    """Return a job that runs `python -m peers.<module>` with `arguments`."""
    python_path = f"PYTHONPATH={Path(__file__).parent}"
    return partial(measure_process, "env", python_path, sys.executable, "-m", f"peers.{module}", *arguments)


@dataclass
class Harness:
    """The settings and temporary `directory` of one section. Data files and models are created on first use."""

    directory: Path
    seed: int
    round_count: int

    @property
    def small_problem(self) -> Problem:
        return draw_small_problem(self.seed)

    @property
    def large_problem(self) -> Problem:
        return draw_large_problem(self.seed)

    @property
    def output_directory(self) -> Path:
        """The run directory for fits whose result no later job reads."""
        return self.directory / "run"

    def get_path(self, problem: Problem, suffix: str) -> Path:
        return self.directory / f"{hash(problem) % 2**48:x}.{suffix}"

    def ensure_data_file(self, problem: Problem, suffix: str = "csv") -> Path:
        path = self.get_path(problem, suffix)
        if not path.exists():
            write_table(problem.generate_table(), path)
        return path

    def write_config(self, problem: Problem, suffix: str = "csv", **sections: object) -> Path:
        """Write the config of `problem`, with the top-level keys in `sections` replaced, and return its path."""
        path = self.get_path(problem, f"{suffix}.yaml")
        config = problem.build_config(str(self.ensure_data_file(problem, suffix)))
        config["data"] |= DATA_SETTINGS.get(suffix, {})
        path.write_text(json.dumps(config | sections))
        return path

    def make_fit_job(self, problem: Problem, suffix: str = "csv") -> Job:
        config_path = self.write_config(problem, suffix)
        return make_nntrain_job("fit", config_path, "--out", self.get_path(problem, "run"), "--json")

    def make_peer_fit_job(self, problem: Problem, suffix: str = "csv") -> Job:
        data_path = self.ensure_data_file(problem, suffix)
        return make_peer_job("sklearn_commands", "fit", data_path, problem.to_json(), self.get_path(problem, "pickle"))

    def ensure_run(self, problem: Problem) -> Path:
        """Return the run directory of nntrain's model for `problem`, and train the model if it is missing."""
        path = self.get_path(problem, "run")
        if not path.exists():
            self.make_fit_job(problem)()
        return path

    def ensure_pipeline(self, problem: Problem) -> Path:
        """Return the path of the pickled scikit-learn pipeline for `problem`, and train it if it is missing."""
        path = self.get_path(problem, "pickle")
        if not path.exists():
            self.make_peer_fit_job(problem)()
        return path

    def load_pipeline(self, problem: Problem):
        return pickle.loads(self.ensure_pipeline(problem).read_bytes())

    def compare_jobs(self, title: str, shape: object, nntrain_job: Job, peer_jobs: Mapping[str, Job]) -> None:
        """Measure `nntrain_job` against `peer_jobs`, and print one row of the comparison table.

        An untimed run of `nntrain_job` fills the kernel cache. Peers that run in this process also get a warm-up run.
        """
        is_in_process = nntrain_job().peak_megabytes == 0
        if is_in_process:
            for peer_job in peer_jobs.values():
                peer_job()
        results = measure_interleaved({"nntrain": nntrain_job, **peer_jobs}, self.round_count)
        nntrain_result = results.pop("nntrain")
        fastest_peer = min(results.values())
        peer_times = "; ".join(f"{name} {_format_duration(result.seconds)}" for name, result in results.items())
        speedup = fastest_peer.seconds / nntrain_result.seconds
        memory = "" if is_in_process else f"{nntrain_result.peak_megabytes:.0f} / {fastest_peer.peak_megabytes:.0f}"
        print_row([title, shape, _format_duration(nntrain_result.seconds), peer_times, f"{speedup:.2f}", memory])


def print_comparison_header() -> None:
    print_header(["Job", "Shape", "nntrain", "Peers", "Speedup", "Peak MB, nntrain / peer"])


def _format_duration(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"
