"""The `nntrain inspect` command."""

from pathlib import Path
from typing import Annotated

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import DATA_HELP, RUN_HELP, JsonOption, split_arguments
from nntrain.errors import ConfigError


def run_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN DATA data.KEY=VALUE", help=f"{RUN_HELP} {DATA_HELP}", show_default=False),
    ] = None,
    hessian: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the Hessian, weights x weights, as .npy.")
    ] = None,
    gauss_newton: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the Gauss-Newton matrix, weights x weights, as .npy.")
    ] = None,
    jacobian: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the Jacobian, rows x outputs x inputs, as .npy.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's layers, dead and saturated units, feature importance, gradient and curvature."""
    from nntrain.cli.inspect_views import show_inspection
    from nntrain.config.loading import DEFAULT_CONFIG_PATH, load_read_options
    from nntrain.inspection.array_files import ArrayPaths, check_array_paths, write_arrays
    from nntrain.runs.inspect import build_inspector
    from nntrain.runs.load import load_run
    from nntrain.runs.output_guard import OutputKind, check_output_path

    (run, data), overrides = split_arguments(arguments, "RUN", "DATA")
    read_options = load_read_options(overrides)
    run_path = Path(run or DEFAULT_CONFIG_PATH)
    model = load_run(run_path)
    array_paths = ArrayPaths(hessian, gauss_newton, jacobian)
    kind = OutputKind("a .npy file", lambda file, _: file.suffix == ".npy", ConfigError)
    for flag, path in array_paths.paths_by_flag.items():
        check_output_path(path, flag, kind, run_path, data)
    check_array_paths(array_paths, model)
    inspector = build_inspector(model, data, read_options)
    axes = write_arrays(array_paths, inspector)  # first, so that the summary reuses the Hessian
    inspection = inspector.summarize_model()
    if as_json:
        terminal.print_json({**inspection, **axes})
    else:
        show_inspection(inspection)
