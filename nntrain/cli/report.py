"""The `nntrain report` command."""

from pathlib import Path
from typing import Annotated

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import RUN_HELP
from nntrain.cli.streams import open_binary_stdout
from nntrain.errors import WriteError

HTML_SUFFIXES = (".html", ".htm")


def run_command(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help=f"{RUN_HELP} It may also be the directory of a sweep or a cv.")
    ] = Path("config.yaml"),
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default RUN/report.html; - for standard output."),
    ] = None,
) -> None:
    """Write a self-contained HTML report of a run."""
    from nntrain.io.atomic_write import write_text
    from nntrain.report.page import build_page
    from nntrain.runs.output_guard import OutputKind, check_output_path

    page = build_page(run)
    if str(output) == "-":
        with open_binary_stdout() as stream:
            stream.write(page.html.encode())
        return
    path = output or page.default_path
    if output and output.is_dir():
        path = output / page.default_path.name
    kind = OutputKind("an HTML file", lambda file, _: file.suffix.lower() in HTML_SUFFIXES, WriteError)
    check_output_path(path, "-o", kind, run)
    write_text(path, page.html)
    terminal.print_result(str(path))
