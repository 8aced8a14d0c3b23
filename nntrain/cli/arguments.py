"""Declares and parses the arguments and options that several commands share."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from nntrain.errors import ConfigError

RUN_HELP = "RUN is a run directory, a model.h5, or a config, which selects its latest run."
DATA_HELP = "DATA is a file, an image directory, or - for standard input."

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG KEY=VALUE",
        help="A YAML file (default: config.yaml), followed by overrides such as training.epochs=50.",
        show_default=False,
    ),
]
ReadOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="data.KEY=VALUE", help="Read options for DATA, such as data.encoding=cp1252.", show_default=False
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
ThresholdOption = Annotated[
    float | None,
    typer.Option("--threshold", metavar="P", help="Predict the positive class if its probability is at least P."),
]
JobsOption = Annotated[
    int | None,
    typer.Option("--jobs", metavar="N", min=1, max=4096, help="The number of parallel jobs (default: one per core)."),
]
SchedulerOption = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask scheduler's workers.")
]


def split_arguments(arguments: Sequence[str] | None, *path_names: str) -> tuple[list[str | None], list[str]]:
    """Split positional `arguments` into a path (or None) for each of `path_names`, and a list of KEY=VALUE overrides.

    An argument that contains `=`, such as lr=0.1/config.yaml, is a path if it exists and a path is still expected.
    """
    paths: list[str | None] = []
    overrides = []
    for argument in arguments or ():
        expects_path = len(paths) < len(path_names)
        if re.match(r"[^=/]+=", argument) and not (expects_path and os.path.exists(argument)):
            overrides.append(argument)
        elif expects_path:
            paths.append(argument)
        else:
            raise ConfigError(
                f"unexpected argument {argument!r} after {' '.join(path_names)}", hint="write an override as KEY=VALUE"
            )
    return paths + [None] * (len(path_names) - len(paths)), overrides


def parse_read_overrides(overrides: list[str]) -> dict[str, Any]:
    """Return the read options in `overrides`. If it is empty, PyYAML and `DataSpec` are not imported."""
    if not overrides:
        return {}
    from nntrain.config.loading import load_read_options

    return load_read_options(overrides)
