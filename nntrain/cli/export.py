"""The `nntrain export` command."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import RUN_HELP, ThresholdOption
from nntrain.cli.scores import apply_threshold_option
from nntrain.errors import ConfigError


def run_command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=RUN_HELP)] = Path("config.yaml"),
    output_path: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The output ONNX file.")] = Path(
        "model.onnx"
    ),
    threshold: ThresholdOption = None,
) -> None:
    """Export a model to ONNX, including its preprocessing and class labels."""
    if not find_spec("onnx"):
        raise ConfigError("export requires the onnx package, from the extra nntrain[export]", hint="pip install onnx")
    from nntrain.export.model import export_model
    from nntrain.runs.load import load_run

    export_model(apply_threshold_option(load_run(run), threshold), output_path)
    terminal.print_result(str(output_path))
