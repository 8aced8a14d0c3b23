"""The `nntrain data` command."""

import sys
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nntrain.cli import terminal
from nntrain.errors import ConfigError, WriteError
from nntrain.io.atomic_write import atomic_write, resolve_missing_parents, translate_write_errors

if TYPE_CHECKING:
    from nntrain.data.builtin.downloads import PublicDataset


def run_command(
    name: Annotated[str | None, typer.Argument(help="The dataset to write. Omit it to list all datasets.")] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", "-o", help="The output .csv file, .npz file or directory.")
    ] = None,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Download from this URL instead of the default mirrors.")
    ] = None,
) -> None:
    """Generate a built-in dataset, or download it and verify its checksum."""
    from nntrain.data.builtin.downloads import PUBLIC_DATASETS
    from nntrain.data.builtin.synthetic import SYNTHETIC_DATASETS, serialize_splits

    summaries = {key: dataset.summary for key, dataset in (SYNTHETIC_DATASETS | PUBLIC_DATASETS).items()}
    if name is None:
        terminal.print_result(terminal.format_table(list(summaries.items()), left_aligned_count=2))
        return
    if name not in summaries:
        hint = "`nntrain data` lists the datasets"
        if close_matches := get_close_matches(name, summaries, n=1):
            hint = f"did you mean {close_matches[0]}? {hint}"
        raise ConfigError(f"unknown dataset {name!r}", hint=hint)
    if output_path is None:
        raise ConfigError("--out is required to write a dataset", hint=f"run `nntrain data {name} -o data/{name}`")
    output_path = resolve_missing_parents(output_path)
    with translate_write_errors(output_path):
        if name in SYNTHETIC_DATASETS:
            paths = _write_missing_files(serialize_splits(SYNTHETIC_DATASETS[name].generate_splits(), output_path))
        else:
            dataset = PUBLIC_DATASETS[name]
            paths = _download_with_progress(replace(dataset, mirrors=(mirror,)) if mirror else dataset, output_path)
    terminal.print_result("\n".join(map(str, paths)))


def _write_missing_files(contents_by_path: dict[Path, bytes]) -> list[Path]:
    """Write the missing files of `contents_by_path`. Raise WriteError if an existing file has different contents."""
    for path, contents in contents_by_path.items():
        if path.is_file() and path.read_bytes() != contents:
            raise WriteError(
                f"{path}: the file exists with different contents", hint="remove it, or pass another path with -o"
            )
    for path, contents in contents_by_path.items():
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(contents)
    return list(contents_by_path)


def _download_with_progress(dataset: PublicDataset, output_directory: Path) -> list[Path]:
    """Download `dataset` to `output_directory`. Each file has a progress bar in a terminal, or else a log line."""
    from nntrain.data.builtin.downloads import download_dataset

    if not terminal.is_terminal(sys.stderr):
        print_name_once = cache(lambda file_name: terminal.print_message(f"downloading {file_name}"))
        return download_dataset(dataset, output_directory, lambda file_name, _, __: print_name_once(file_name))

    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        get_task_id = cache(progress.add_task)

        def update_progress(file_name: str, completed_bytes: int, total_bytes: int | None) -> None:
            progress.update(get_task_id(file_name), completed=completed_bytes, total=total_bytes or None)

        return download_dataset(dataset, output_directory, update_progress)
