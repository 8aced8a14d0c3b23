"""The `data.*` settings for parsing a file and assigning roles to its columns, without a dependency on pydantic."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

type SplitMethod = Literal["random", "group", "time"]
type Support = Literal["count", "positive", "non_negative"]

type SizeChooser = Callable[[int, int, int], tuple[int, int] | None]  # from the height, width and image count
"""Maps the median height and width of large images to their default size, or to None for a small default."""

IMAGE_KIND = "image"  # the type of a column of image paths in `data.columns`


@dataclass(frozen=True)
class ReadOptions:
    """The options for parsing one file. An option that is None is detected from the file."""

    encoding: str | None = None
    separator: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    skip_rows: Literal["auto", "minimal", "none"] = "auto"
    is_prediction: bool = False  # every row that can be predicted is read, including totals and empty rows
    sheet: str | int | None = None
    fill_merged_cells: bool = True
    decimal: str | None = None
    date_order: str | None = None
    century_start: int | None = None
    time_zone: str | None = None
    sentinel_dates: Literal["flag", "keep"] = "flag"
    sentinel_numbers: Literal["missing", "keep"] = "missing"
    percent: str | None = None
    duration_unit: str | None = None
    detect_codes: bool = True
    merge_labels: bool = True
    missing: Sequence[str] = ()
    relabel: Mapping[str, str] = field(default_factory=dict)
    partial_targets: Literal["keep", "skip"] = "keep"
    required_columns: Sequence[str] | None = None  # a columnar reader may skip all other columns
    number_columns: Collection[str] = ()  # the reader of delimited text may parse these, with a decimal point
    size: Sequence[int] | None = None
    choose_large_size: SizeChooser | None = None
    channels: int | None = None
    depth: int | None = None
    resize: Literal["stretch", "crop", "pad"] = "stretch"

    @property
    def layout_settings(self) -> dict[str, Any]:
        """The non-default options that determine which rows and cells a file has. They apply at inference too."""
        keys = ("skip_rows", "fill_merged_cells", "partial_targets")
        return {key: getattr(self, key) for key in keys if getattr(self, key) != getattr(ReadOptions, key)}


class TargetRole(NamedTuple):
    """The fields of `ColumnRoles` that can differ between targets."""

    task: str | None = None
    task_hint: str | None = None
    classes: Sequence[str] | None = None
    target_support: Support | None = None


@dataclass(frozen=True)
class ColumnRoles:
    """The roles of the columns in a training file: targets, inputs, sample weights and split keys."""

    targets: Sequence[str] = ()
    task: str | None = None
    task_hint: str | None = None  # the task that the output head supports, or a task hint from preprocessing/targets.py
    classes: Sequence[str] | None = None
    inputs: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    weights: str | None = None
    group: str | None = None
    time: Sequence[str] = ()  # the most significant column is first
    split: SplitMethod | None = None
    group_duplicates: bool | None = None
    shape: Sequence[int] | None = None
    drop_index: bool = True
    target_roles: Sequence[TargetRole] = ()  # one for each of several targets, if they differ
    detect_text: bool = True
    exposure: str | None = None
    target_support: Support | None = None  # the values that the output head accepts

    @property
    def image_column(self) -> str | None:
        """The input column of image paths."""
        return next((name for name, kind in self.columns.items() if kind == IMAGE_KIND and self.is_input(name)), None)

    def is_input(self, name: str) -> bool:
        """Return whether `inputs` and `ignore` permit the column `name`."""
        return name not in self.ignore and (self.inputs is None or name in self.inputs)

    @property
    def named_columns(self) -> list[str]:
        """The column names that the config references, which are used for header detection."""
        metadata_columns = [name for name in (self.weights, self.exposure, self.group, *self.time) if name]
        return [*self.targets, *(self.inputs or ()), *self.ignore, *self.columns, *metadata_columns]
