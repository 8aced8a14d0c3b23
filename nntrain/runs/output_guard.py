"""Prevents the output file of a command from replacing a file that the command or its run has read.

Two conditions protect an existing file. It must have the format of the output, which excludes every image, model,
config and part of a Parquet directory without listing them. And it must not be one of the known inputs.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from nntrain.errors import NntrainError
from nntrain.io.atomic_write import translate_write_errors
from nntrain.runs.run_directory import RunDirectory, find_model

_PREFIX_BYTES = 1 << 22  # enough for the header of the widest table
_MAX_HEADER_LINES = 20


class OutputKind(NamedTuple):
    """A kind of output file. `has_format` tests an existing file, given its resolved path and its first bytes."""

    description: str
    has_format: Callable[[Path, bytes], bool]
    error_type: type[NntrainError]


def check_output_path(
    path: Path,
    option: str,
    kind: OutputKind,
    run: Path | None = None,
    data: str | None = None,
    training_columns: Collection[str] = (),
) -> None:
    """Raise `kind.error_type` if writing `path`, the value of `option`, would replace an input or another format.

    `run` and `data` are the arguments RUN and DATA. `training_columns` are the model's inputs and targets, which
    identify its data files if their paths are unknown.
    """
    resolved = Path(os.path.realpath(path))
    with translate_write_errors(path):
        if not resolved.is_file() or not resolved.stat().st_size:
            return
        with resolved.open("rb") as file:
            prefix = file.read(_PREFIX_BYTES)
        if not kind.has_format(resolved, prefix):
            reason = f"the file exists and is not {kind.description}, so it is not overwritten"
        elif _is_input_file(resolved, run, data) or _is_training_table(prefix, training_columns):
            reason = "the output would overwrite the input data, the training data or a file of the run"
        else:
            return
    raise kind.error_type(f"{option} {path}: {reason}", hint="pass another path")


def _is_input_file(path: Path, run: Path | None, data: str | None) -> bool:
    """Return whether `path` is `data`, a file of `run`, or one of its data files, which may have moved."""
    input_paths: list[Path | str] = ["/dev/stdin" if data == "-" else data] if data else []
    digests: list[str] = []
    for directory in _iter_run_directories(run) if run else ():
        record = directory.read_record()
        settings = record["split"]["data"] if "split" in record else {}
        input_paths += [*directory.files, directory.out_of_fold]
        input_paths += [directory.path / "trials.csv", directory.path / "sweep.json"]
        input_paths += [
            file for split in ("train", "validation", "test") if isinstance(file := settings.get(split), str)
        ]
        digests += record.get("hashes", {}).values()
    if any(os.path.exists(input_path) and path.samefile(input_path) for input_path in input_paths):
        return True
    with path.open("rb") as file:
        return bool(digests) and hashlib.file_digest(file, "sha256").hexdigest() in digests


def _iter_run_directories(run: Path) -> Iterator[RunDirectory]:
    """Yield the run directory that `run` refers to, and the sweep directory that contains it, if any."""
    path = (run if run.is_dir() else find_model(run)).resolve()
    directory = RunDirectory(path if path.is_dir() else path.parent)
    if directory.is_run():
        related = [directory, RunDirectory(directory.best), RunDirectory(directory.path.parent)]
        yield from filter(RunDirectory.is_run, related)


def _is_training_table(prefix: bytes, training_columns: Collection[str]) -> bool:
    """Return whether the text `prefix` has a header with all `training_columns` and without a prediction column."""
    if not training_columns:
        return False
    for line in prefix.splitlines()[:_MAX_HEADER_LINES]:
        names = {name.strip('\ufeff "') for name in re.split("[,;|\t]", line.decode(errors="replace"))}
        if names.issuperset(training_columns):
            return not any(name.endswith("prediction") for name in names.difference(training_columns))
    return False
