"""The `nntrain init` command."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nntrain.cli import terminal
from nntrain.cli.arguments import ReadOverrides
from nntrain.errors import ConfigError, WriteError
from nntrain.io.atomic_write import resolve_missing_parents, translate_write_errors, write_text

if TYPE_CHECKING:
    from nntrain.data.describe import DataDescription

_CONFIG_TEMPLATE = """\
# Train with `nntrain fit`. Omitted settings are inferred from the data; `nntrain fit --dry-run` prints them.
# For completion in an editor, run `nntrain schema > nntrain.schema.json` and start this file with the line
#   "# yaml-language-server: $schema=nntrain.schema.json"
data:
{data_block}
{backbone_comment}
# If `layers` is set, exactly those layers are trained. Otherwise nntrain chooses the architecture and hyperparameters.
# model:
#   layers:
{layers}
# optimizer: {{type: adam, learning_rate: 1e-3}}
# regularizer: {{weight_decay: 1e-4}}
# early_stopping: {{patience: 20}}
# training: {{epochs: 200, batch_size: 128}}
"""
_BACKBONE_COMMENT = "\n# By default, photos get a pretrained backbone. model.fine_tune: false is a faster fit."
_DENSE_LAYERS = ["{type: dense, units: 64, activation: relu, dropout: 0.1}"]
_IMAGE_LAYERS = ["{type: conv, filters: 16, size: 3, padding: same}", "{type: max_pool, size: 2}", *_DENSE_LAYERS]


def run_command(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A table, an .npz or .h5 file, or an image directory.")],
    overrides: ReadOverrides = None,
    targets: Annotated[
        list[str] | None, typer.Option("--target", metavar="COLUMN", help="The target column. Repeatable.")
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="The output file (default: standard output).")
    ] = None,
) -> None:
    """Generate a commented config for a data file."""
    from nntrain.config.loading import load_read_options, make_absolute_path
    from nntrain.data.describe import describe_data

    if data == "-":
        raise ConfigError(
            "DATA is '-', but init cannot read standard input",
            hint="pass the training file, as in `nntrain init penguins.csv --target species`",
        )
    if output_path and os.path.lexists(resolve_missing_parents(output_path)):
        raise WriteError(f"{output_path}: the path already exists", hint="remove it, or pass another path with -o")
    read_options = load_read_options(overrides or ())
    description = describe_data(Path(data), targets, **read_options)
    train_path = make_absolute_path(Path(data))
    if output_path:
        train_path = os.path.relpath(train_path, output_path.parent.resolve())
    config_text = _render_config(train_path, description, bool(targets), read_options)
    if output_path:
        with translate_write_errors(output_path):
            output_path.parent.mkdir(parents=True, exist_ok=True)
        write_text(output_path, config_text)
        terminal.print_message(f"Wrote {output_path}. Train with: nntrain fit {shlex.quote(str(output_path))}")
    else:
        terminal.print_result(config_text.rstrip())


def _render_config(
    train_path: str, description: DataDescription, has_target: bool, read_options: dict[str, Any]
) -> str:
    from nntrain.cli.column_summaries import format_column_summaries
    from nntrain.config.yaml_io import dump_inline

    lines = [f"train: {dump_inline(train_path)}  # {description.row_count:,} rows"]
    if has_target:
        target_names = description.target_names
        lines.append(f"target: {dump_inline(target_names[0] if len(target_names) == 1 else target_names)}")
    task_line = f"task: {dump_inline(description.task)}"
    if description.is_task_ambiguous:
        task_line += "  # ambiguous: a target with few distinct integers may need classification or regression"
    lines.append(task_line)
    lines += [f"{name}: {dump_inline(value)}" for name, value in read_options.items()]
    if group := description.guessed_group:
        lines.append(f"group: {dump_inline(group)}  # a guess; for known values, use `columns` to make it a category")
    if names := description.guessed_categories:
        columns = dump_inline(dict.fromkeys(names, "category"))
        lines.append(f"columns: {columns}  # a guess; for new values, set `group` to the column instead")
    lines += [
        f"# The rows are split {description.split_description}",
        "# validation: 0.2  # a fraction or a file; used for early stopping",
        "# test: 0.1  # a fraction or a file; evaluated once, after training",
    ]
    if description.has_columns:
        lines += [
            "# ignore: []  # columns to exclude",
            "# columns: {}  # overrides the inferred types below, as in {zip: category}",
            "#",
            *(f"#   {line}" for line in format_column_summaries(description.column_summaries)),
        ]
    layers = _IMAGE_LAYERS if description.shape else _DENSE_LAYERS
    return _CONFIG_TEMPLATE.format(
        data_block="\n".join(f"  {line}" for line in lines),
        backbone_comment=_BACKBONE_COMMENT if description.shape and len(description.shape) == 3 else "",
        layers="\n".join(f"#     - {layer}" for layer in layers),
    )
