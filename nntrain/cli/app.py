"""The entry point: process-wide settings, command dispatch, and the mapping from exceptions to exit codes."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from nntrain import __version__
from nntrain.cli import terminal
from nntrain.cli.signals import SignalInterrupt, call_interruptibly
from nntrain.cli.streams import guard_standard_streams
from nntrain.errors import DataError, NntrainError
from nntrain.resources import limit_allocator_arenas, limit_library_threads

# Each name is a module of this package. Its handler imports heavy dependencies only when it is called.
COMMANDS = (
    "init",
    "fit",
    "eval",
    "predict",
    "drift",
    "report",
    "cv",
    "sweep",
    "compare",
    "gradcheck",
    "inspect",
    "export",
    "schema",
    "data",
)
INTERNAL_ERROR_EXIT_CODE = 70  # EX_SOFTWARE in sysexits.h


def run_and_exit() -> None:
    """Run the command in `sys.argv`, and exit the process with its exit code."""
    _configure_process()
    exit_code: int | None = None

    @atexit.register  # the handler that is registered first runs last, after threads and workers have ended
    def exit_without_finalization() -> None:
        """Skip the deallocation of all objects and modules, which takes 5% of the time of a short command."""
        if exit_code is not None:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.flush()
            os._exit(exit_code)

    exit_code = run_command_line(sys.argv[1:])
    sys.exit(exit_code)


def _configure_process() -> None:
    """Apply the process-wide settings. Call this before any thread starts, and before importing NumPy or PyArrow."""
    limit_allocator_arenas()
    limit_library_threads()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # discovery reads every installed package's metadata
    for stream_name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream_name) is None:  # the parent process closed the file descriptor
            setattr(sys, stream_name, open(os.devnull, mode))  # noqa: SIM115


@guard_standard_streams()
def run_command_line(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`, print any error, and return the exit code."""
    try:
        with terminal.log_to_stderr():
            return call_interruptibly(lambda: _invoke_application(arguments))
    except SignalInterrupt as interrupt:
        terminal.print_message(str(interrupt))
        return interrupt.exit_code
    except NntrainError as error:
        terminal.print_message(str(error), severity="error")
        return error.exit_code
    except MemoryError:
        terminal.print_message(
            "out of memory; reduce model.layers or training.batch_size, or stream the data from HDF5 or Parquet",
            severity="error",
        )
        return DataError.exit_code
    except Exception:
        import traceback

        terminal.print_message(
            f"{traceback.format_exc()}This is a bug in nntrain {__version__}. Please report it with this traceback."
        )
        return INTERNAL_ERROR_EXIT_CODE


def _invoke_application(arguments: Sequence[str]) -> int:
    try:
        _build_application(arguments)(list(arguments), prog_name="nntrain")
    except OSError as error:  # a failed write raises WriteError, so this is a failed read
        if error.filename is None:
            raise
        message = f"cannot read {error.filename}: {error.strerror}"
        raise DataError(message, hint="check the path and its permissions") from None
    except SystemExit as system_exit:
        if isinstance(system_exit.__context__, typer.Abort):  # Typer treats any EOFError as an aborted prompt
            raise system_exit.__context__ from system_exit.__context__.__cause__
        if isinstance(system_exit.__context__, BrokenPipeError):  # the reader of a named pipe closed it
            return 0
        return int(system_exit.code or 0)
    return 0


def _build_application(arguments: Sequence[str]) -> typer.Typer:
    """Return the Typer application. If `arguments` starts with a command, only that command's module is imported."""
    application = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if terminal.is_terminal(sys.stderr) else None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback()(_declare_global_options)
    command_names = arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS
    for name in command_names:
        application.command(name)(import_module(f"nntrain.cli.{name}").run_command)
    return application


def _print_version(is_requested: bool) -> None:
    if is_requested:
        terminal.print_result(f"nntrain {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train neural networks from a YAML file. Start with: nntrain init DATA --target COLUMN -o config.yaml"""
