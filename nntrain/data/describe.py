"""Infers the columns and task of a data file, from which `nntrain init` generates a config."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nntrain.data.split_selection.choice import AmbiguousIdentifierError
from nntrain.data.training_data import load_raw_dataset
from nntrain.io.read_options import ColumnRoles, ReadOptions
from nntrain.io.split_directories import find_split_directories
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.task_inference import AmbiguousTaskError


@dataclass(frozen=True)
class DataDescription:
    """The size, columns and task of a data file."""

    row_count: int
    column_summaries: list[ColumnSummary]
    task: str | dict[str, str]
    is_task_ambiguous: bool  # whether the target's integers may be either classes or counts
    target_names: list[str]
    shape: tuple[int, ...] | None
    has_columns: bool  # false for images or arrays that are not listed in a table
    guessed_group: str | None  # an ambiguous identifier that is more likely a group
    guessed_categories: list[str]  # the ambiguous identifiers that are more likely inputs
    split_description: str


def describe_data(path: Path, target: str | Sequence[str] | None, **options: Any) -> DataDescription:
    """Describe the training data at `path` for predicting `target`. `options` are fields of `ReadOptions`."""
    source = find_split_directories(Path(path)).get("train", path)
    target_names = [target] if isinstance(target, str) else list(target or ())
    read_options = ReadOptions(**options)
    roles = ColumnRoles(target_names)
    while True:
        try:
            dataset = load_raw_dataset(source, read_options, roles)
            break
        except AmbiguousTaskError as error:
            roles = replace(roles, task=error.likely_task)
        except AmbiguousIdentifierError as error:
            if error.is_likely_group:
                roles = replace(roles, group=error.column_name)
            else:
                roles = replace(roles, columns={**roles.columns, error.column_name: "category"})
    return DataDescription(
        len(dataset),
        dataset.column_summaries,
        dataset.task,
        roles.task is not None,
        dataset.schema.target_names,
        dataset.shape,
        not dataset.shape or bool(dataset.schema.image_column),
        roles.group,
        list(roles.columns),
        dataset.describe_split(),
    )
