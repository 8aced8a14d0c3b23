"""Time each nntrain command and API call against its fastest peer, and print Markdown tables.

Network shapes and data are drawn from --seed. Commands are timed from start to exit with warm caches, and Python calls
are timed after the imports. Each figure is the median of --rounds interleaved rounds.
With --write, each section also replaces its table in docs/benchmarks.md.
"""

import argparse
import io
import logging
import random
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from harness import Harness, print_comparison_header
from internals import describe_kernel_target
from measurement import describe_hardware
from page import PAGE_PATH, write_section
from workloads import WORKLOAD_GROUPS, WORKLOADS

# A section imports its module when it runs, so that it requires only its own peer libraries.
type Section = Callable[[Harness, argparse.Namespace], None]


def make_section(module: str, function: str) -> Section:
    """Return a section that calls `module.function`, which prints its own table header."""

    def run_section(harness: Harness, options: argparse.Namespace) -> None:
        getattr(import_module(module), function)(harness)

    return run_section


def make_command_section(module: str, function: str) -> Section:
    """Return a section that prints the comparison header and calls `module.function`."""

    def run_section(harness: Harness, options: argparse.Namespace) -> None:
        print_comparison_header()
        getattr(import_module(module), function)(harness)

    return run_section


def make_step_section(group: str, perturb_shapes: bool = False) -> Section:
    """Return a section that times the training step of each workload in `group`, or of those named by --only."""

    def run_section(harness: Harness, options: argparse.Namespace) -> None:
        from training_step import benchmark_steps

        perturbation_seed = harness.seed if perturb_shapes else None
        benchmark_steps(options.only or WORKLOAD_GROUPS[group], harness.round_count, perturbation_seed)

    return run_section


def run_lenet_section(harness: Harness, options: argparse.Namespace) -> None:
    from fit_commands import benchmark_lenet

    print_comparison_header()
    benchmark_lenet(harness, options.mnist)


SECTIONS: dict[str, Section] = {
    "reference": make_step_section("reference"),
    "perturbed": make_step_section("reference", perturb_shapes=True),
    "features": make_step_section("features"),
    "mixture": make_step_section("mixture"),
    "likelihoods": make_step_section("likelihoods"),
    "second-order": make_section("second_order", "benchmark_synthetic_problems"),
    "reading": make_section("csv_loading", "benchmark_readers"),
    "growth": make_section("csv_loading", "benchmark_scaling"),
    "init": make_command_section("fit_commands", "benchmark_init"),
    "fit": make_command_section("fit_commands", "benchmark_fit"),
    "lenet": run_lenet_section,
    "evidence": make_command_section("fit_commands", "benchmark_evidence"),
    "concurrent": make_command_section("fit_commands", "benchmark_concurrent_fits"),
    "formats": make_command_section("fit_commands", "benchmark_file_formats"),
    "predict": make_command_section("predict_commands", "benchmark_predict"),
    "eval": make_command_section("predict_commands", "benchmark_eval"),
    "python": make_command_section("predict_commands", "benchmark_python_predict"),
    "ensembles": make_command_section("predict_commands", "benchmark_ensembles"),
    "default": make_command_section("predict_commands", "benchmark_default_model"),
    "inspection": make_command_section("analysis_commands", "benchmark_gradcheck_and_inspect"),
    "report-export": make_command_section("analysis_commands", "benchmark_report_and_export"),
    "search": make_command_section("analysis_commands", "benchmark_cv_and_sweep"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", choices=SECTIONS, metavar="SECTION", help="sections to run (default: all): %(choices)s"
    )
    parser.add_argument("--rounds", type=int, default=3, help="number of interleaved rounds (default: %(default)s)")
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10_000), help="seed of the shapes and data (default: random)"
    )
    parser.add_argument(
        "--mnist", type=Path, metavar="DIRECTORY", help="output of `nntrain data mnist -o DIRECTORY`, for `lenet`"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=WORKLOADS,
        metavar="WORKLOAD",
        help="time only the training steps of these workloads, with perturbed shapes in `perturbed`: %(choices)s",
    )
    parser.add_argument("--write", action="store_true", help="replace the table of each section in --page")
    parser.add_argument("--page", type=Path, default=PAGE_PATH, help="the page for --write (default: %(default)s)")
    options = parser.parse_args()
    if options.write and options.only and not options.sections:
        parser.error("--write with --only requires the SECTION whose table these workloads replace")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if not options.sections:
        options.sections = ["features"] if options.only else list(SECTIONS)
    return options


class EchoingBuffer(io.StringIO):
    """Collects text, and also writes it to the process's standard output."""

    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def format_command(section: str, options: argparse.Namespace) -> str:
    """Return the command that repeats `section` with `options`."""
    arguments = [section, "--seed", str(options.seed), "--rounds", str(options.rounds)]
    if section == "lenet":
        arguments += ["--mnist", "DIRECTORY"]
    if options.only:
        arguments += ["--only", *options.only]
    return f"python benchmarks/run.py {shlex.join(arguments)}"


def main() -> None:
    options = parse_arguments()
    logging.getLogger("nntrain").setLevel(logging.ERROR)
    processor = f"{describe_hardware()} ({describe_kernel_target()})"
    print(f"{processor}; seed {options.seed}; median of {options.rounds} round(s)")
    for name in options.sections:
        print(f"\n## {name}\n")
        if name == "lenet" and options.mnist is None:
            print("Skipped: this section requires --mnist DIRECTORY.")
            continue
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(EchoingBuffer()) as output:
            SECTIONS[name](Harness(Path(directory), options.seed, options.rounds), options)
        print(f"\nElapsed time: {time.perf_counter() - start:.0f} s.")
        if options.write:
            is_written = write_section(options.page, name, format_command(name, options), processor, output.getvalue())
            print(f"Updated {options.page}." if is_written else f"{options.page} has no table for this section.")


if __name__ == "__main__":
    main()
