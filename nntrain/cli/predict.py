"""The `nntrain predict` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Literal

import typer

from nntrain.cli.arguments import DATA_HELP, RUN_HELP, ReadOverrides, ThresholdOption, parse_read_overrides
from nntrain.cli.streams import open_binary_stdout
from nntrain.errors import ConfigError
from nntrain.io.atomic_write import atomic_write, translate_write_errors

OutputFormat = Literal["csv", "jsonl"]

STDOUT_PATHS = ("-", "/dev/stdout")
JSONL_SUFFIXES = (".jsonl", ".ndjson")
UNSUPPORTED_SUFFIXES = (".gz", ".h5", ".npy", ".npz", ".parquet", ".xls", ".xlsx", ".zip", ".tsv")
CONFIG_SUFFIXES = (".yaml", ".yml")


def run_command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help=RUN_HELP)],
    data: Annotated[str, typer.Argument(metavar="DATA", help=DATA_HELP)],
    overrides: ReadOverrides = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="The output file (default: standard output).")
    ] = None,
    output_format: Annotated[
        OutputFormat | None,
        typer.Option("--format", help="The output format (default: jsonl for a .jsonl FILE, else csv)."),
    ] = None,
    kept_columns: Annotated[
        list[str] | None, typer.Option("--keep", metavar="COLUMN", help="Copy one or more input columns to the output.")
    ] = None,
    quantiles: Annotated[
        str, typer.Option(metavar="0.05,0.95", help="Add these quantiles of each numeric target (prediction interval).")
    ] = "",
    sample_count: Annotated[
        int, typer.Option("--samples", metavar="N", help="Add N seeded samples from each predictive distribution.")
    ] = 0,
    components: Annotated[
        bool, typer.Option("--components", help="Add the parameters of each mixture component.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add the contribution of each input column to each prediction.")
    ] = False,
    threshold: ThresholdOption = None,
) -> None:
    """Write one prediction for each input row, in input order."""
    from nntrain.io.cells import EncodedLabels
    from nntrain.io.table_writer import write_table
    from nntrain.runs.load import load_run
    from nntrain.runs.output_guard import OutputKind, check_output_path

    overrides = overrides or []
    if kept_columns:  # in `--keep id date`, date is parsed as a positional argument
        kept_columns = [*kept_columns, *(argument for argument in overrides if not argument.startswith("data."))]
        overrides = [argument for argument in overrides if argument.startswith("data.")]
    read_options = parse_read_overrides(overrides)
    quantile_levels = _parse_quantiles(quantiles)
    model = load_run(run)
    if threshold is not None:
        from nntrain.cli.scores import apply_threshold_option

        model = apply_threshold_option(model, threshold)
    output_format = output_format or _infer_output_format(output_path)
    if output_path and str(output_path) not in STDOUT_PATHS:
        schema = model.encoder.schema
        kind = OutputKind("a text table", _is_text_table, ConfigError)
        check_output_path(output_path, "-o", kind, run, data, schema.required_names + schema.target_names)
    column_options = model.make_column_options(quantile_levels, sample_count, components, explain)
    column_options = column_options._replace(make_label_column=EncodedLabels)
    with _open_output(output_path) as stream:
        batches = model.iter_predictions(data, read_options, column_options, kept_columns or ())
        write_table(stream, batches, output_format)


def _parse_quantiles(text: str) -> list[float]:
    try:
        return [float(level) for level in text.split(",")] if text else []
    except ValueError:
        raise ConfigError(
            f"--quantiles: {text!r} is not a list of numbers",
            hint="pass comma-separated levels between 0 and 1, such as 0.05,0.95",
        ) from None


def _infer_output_format(output_path: Path | None) -> OutputFormat:
    suffix = output_path.suffix.lower() if output_path else ""
    if suffix in UNSUPPORTED_SUFFIXES:
        raise ConfigError(
            f"-o {output_path}: predict writes only CSV or JSON Lines, not {suffix}", hint="pass a .csv or .jsonl file"
        )
    return "jsonl" if suffix in JSONL_SUFFIXES else "csv"


def _is_text_table(path: Path, prefix: bytes) -> bool:
    """Return whether the file `path`, which starts with `prefix`, is not binary, an image or a config."""
    from nntrain.io.image_directories import has_image_suffix

    return b"\0" not in prefix and path.suffix.lower() not in CONFIG_SUFFIXES and not has_image_suffix(path)


@contextmanager
def _open_output(output_path: Path | None) -> Iterator[IO[bytes]]:
    """Yield a binary stream to standard output, or to a file that replaces `output_path` atomically on success."""
    if output_path is None or str(output_path) in STDOUT_PATHS:
        with open_binary_stdout() as stream:
            yield stream
    else:
        with translate_write_errors(output_path):
            output_path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(output_path) as file:
            yield file
