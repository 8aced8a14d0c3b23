"""The command-line interface. Each command's module parses arguments, calls the library and prints the result."""

import gc
import time

from nntrain.cli.signals import exit_on_signals

__all__ = ["main"]

GC_THRESHOLD = 200_000  # start-up allocates many objects, and almost none become garbage

process_start_time: float | None = None  # a value of `time.monotonic`, if this process runs one command


def main() -> None:
    """Install the signal handlers before the slower imports, then run the command in `sys.argv` and exit."""
    global process_start_time
    exit_on_signals()
    process_start_time = time.monotonic() - time.process_time()  # the interpreter's start-up uses one core
    gc.set_threshold(GC_THRESHOLD)
    from nntrain.cli.app import run_and_exit

    run_and_exit()
