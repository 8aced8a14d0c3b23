"""The spec of the `data` block: the input files, the column roles, and the split and scaling options."""

import codecs
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from nntrain.config.base import Spec
from nntrain.io.limits import DEFAULT_MAX_NGRAMS

PATH_KEYS = ("train", "validation", "test")
READ_OPTION_KEYS = (
    "encoding",
    "separator",
    "header",
    "header_rows",
    "skip_rows",
    "sheet",
    "fill_merged_cells",
    "decimal",
    "date_order",
    "century_start",
    "time_zone",
    "percent",
    "duration_unit",
    "missing",
    "relabel",
    "partial_targets",
    "resize",
)
SPLIT_KEYS = ("split", "group", "time", "group_duplicates")  # with the seed and the fractions, they fix the split
NAMED_SEPARATORS = ("tab", "space", "\\t")

File = Annotated[Path, Field(strict=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Task = Literal["classification", "regression"]
Classes = Annotated[list[str], Field(min_length=2)]
Length = Annotated[int, Field(ge=1, le=1 << 24)]


class DataSpec(Spec):
    PATH_KEYS: ClassVar[tuple[str, ...]] = PATH_KEYS

    train: File
    """A table (CSV, TSV or aligned text, also gzipped; Parquet; xlsx), an .npz or .h5 file, an IDX file, or a directory
    of images."""
    target: str | Annotated[list[str], Field(min_length=1)] | None = None
    """The target column, or a list of target columns. Without a header, the columns are column_1, column_2, ..."""
    task: Task | dict[str, Task] | None = None
    """One value for all targets, or values by target name. Inferred from each target, unless a single target has few
    distinct integers, which may be class labels or counts."""
    partial_targets: Literal["keep", "skip"] | None = None
    """Whether a row that lacks some of several targets is trained and scored on the others, or skipped. By default
    keep."""
    validation: Fraction | File | None = None
    """The validation split: a fraction of `train`, a separate file, or 0 for none. By default 0.2, limited to about
    50,000 rows. A bagged ensemble holds out folds instead."""
    test: Fraction | File | None = None
    """The test split, which is evaluated only after training: a fraction of `train`, or a separate file. By default
    none, or the test subdirectory of `train` if it has one."""
    inputs: list[str] | None = None
    """The input columns. By default all remaining columns, except identifiers, row numbers and irrelevant text."""
    ignore: list[str] = Field(default_factory=list)
    """Columns to exclude from the inputs."""
    drop_index: bool = True
    """Excludes the columns that store the index of a data frame, unless `inputs` or `columns` lists them."""
    columns: dict[str, Literal["number", "category", "date", "text", "image"]] = Field(default_factory=dict)
    """Overrides the inferred types of columns, by name. A listed column is never excluded automatically. The
    cells of an image column are paths, relative to the table."""
    classes: Classes | dict[str, Classes] | None = None
    """The class labels, in order, or such lists by target name. By default the sorted labels of `train`. An unlisted
    label is an error."""
    positive_class: str | None = None
    """The class of a single binary target to which precision, recall and thresholds refer. By default the second of
    `classes`, but if `classes` is omitted, the first if it is rare, such as fraud beside legit."""
    relabel: dict[str, str] = Field(default_factory=dict)
    """Maps labels of the target to other labels, such as {"<=50K.": "<=50K"}."""
    missing: list[str] = Field(default_factory=list)
    """Missing-value markers, in addition to the built-in markers such as an empty cell, NA and ?."""
    weights: str | None = None
    """A column of sample weights."""
    exposure: str | None = None
    """A column of positive numbers, such as years at risk, to which the mean of a count or an amount is proportional.
    It is not an input, and `predict` requires it."""
    split: Literal["random", "group", "time"] | None = None
    """How held-out rows are chosen. By default from `group` and `time`, which are detected if the target depends on a
    repeating identifier or is serially dependent. Any value disables the detection. time without `time` holds out the
    last rows of the file."""
    group: str | None = None
    """A column of group identifiers, such as patient IDs. All rows of a group are assigned to the same split."""
    time: str | Annotated[list[str], Field(min_length=1)] | None = None
    """A column of dates or numbers, or a list such as [year, month, day]. Splits are chronological, and hold out the
    latest rows. A row without a time is never held out."""
    group_duplicates: bool | None = None
    """Whether all copies of a row are assigned to the same split. By default true, unless `split` is random."""
    encoder_rows: Literal["train", "train_and_validation"] | None = None
    """The rows from which the scaling and the categories are learned. By default train, but train_and_validation if
    the model is refitted after a split by time."""
    encoding: str | None = None
    """The encoding of a text file, such as cp1252. By default UTF-8."""
    separator: str | None = None
    """One character, `tab`, or `space` for any sequence of whitespace. By default detected from the first lines."""
    header: bool | None = None
    """Whether the file has a header row. By default detected from the first lines."""
    header_rows: Annotated[int, Field(ge=1, le=20)] | None = None
    """The number of header rows: the column names, then rows such as units, which are skipped. By default detected."""
    skip_rows: Literal["auto", "minimal", "none"] | None = None
    """The rows of a text file or sheet that are not data. auto, the default, detects totals, footnotes, and extra and
    repeated header rows. minimal skips only a row of units and a last row with a label such as Total, without checking
    its numbers. none reads every row below the header."""
    sheet: str | None = None
    """The worksheet of an xlsx file, by name or one-based index. By default the only sheet that contains `target`."""
    fill_merged_cells: bool | None = None
    """Whether each cell of a merged range in a workbook has its value, instead of only the first. By default true."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal separator; the other character is the thousands separator. By default inferred per column."""
    date_order: Literal["day_first", "month_first", "year_first"] | None = None
    """The field order of ambiguous dates such as 03/04/2020 or 24-01-31. By default inferred for each column."""
    century_start: Annotated[int, Field(ge=1000, le=9900)] | None = None
    """The first of the 100 years that two-digit years denote: with 1930, 30 is 1930 and 29 is 2029. By default inferred
    for each column."""
    time_zone: str | None = None
    """The IANA time zone, such as Europe/Berlin or UTC, to which times with a UTC offset are converted. By default the
    zone of each training column."""
    sentinel_dates: Literal["flag", "keep"] = "flag"
    """flag encodes a placeholder date, such as 9999-12-31, as an indicator. keep treats it as an ordinary date."""
    sentinel_numbers: Literal["missing", "keep"] = "missing"
    """missing reads an isolated placeholder number, such as -999, as a missing value. keep reads it as a number."""
    percent: Literal["fraction", "points"] | None = None
    """fraction reads 30% as 0.3, which a spreadsheet's percent cell stores, and points as 30. By default fraction."""
    duration_unit: Literal["seconds", "minutes", "hours", "days", "stored"] | None = None
    """The unit to which durations are converted. With hours or days, 7:30 is hours and minutes. stored is the
    resolution of a typed column, such as nanoseconds. By default seconds, or hours if the column's name says so."""
    detect_codes: bool = True
    """Whether integers that look like codes, such as zip codes or typed strings of digits, are categories."""
    detect_text: bool = True
    """Whether columns of free text are inferred. If false, only a column that `columns` declares as text is one."""
    max_ngrams: Annotated[int, Field(ge=1, le=10_000_000)] = DEFAULT_MAX_NGRAMS
    """The maximum vocabulary size of each text column. The n-grams that occur in the most rows are kept."""
    merge_labels: bool = True
    """Whether equal labels in one column of `train`, such as 3 and 3.0, or 1 and TRUE, are one category or class, and
    whether an input's north and NORTH are one category."""
    shape: Annotated[list[Length], Field(min_length=1, max_length=3)] | None = None
    """Reads a row's inputs as a signal [length], or as an image [height, width] or [height, width, channels]."""
    size: Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(min_length=2, max_length=2)] | None = None
    """The [height, width] to which images are resized. By default their median size, downscaled if it is large."""
    channels: Literal[1, 3] | None = None
    """1 reads images as grayscale, and 3 as RGB. By default RGB if any image has color."""
    resize: Literal["stretch", "crop", "pad"] | None = None
    """The resize mode for an image whose aspect ratio differs from that of `size`. By default stretch."""
    scaling: Literal["standard", "asinh", "robust", "none"] | None = None
    """The feature scaling. standard uses the mean and standard deviation. asinh uses the median and quartiles,
    compresses large values logarithmically, and ignores isolated outliers. robust clips them smoothly instead. By
    default standard, but asinh for a table without model.layers."""
    target_transform: Literal["none", "log"] = "none"
    """log trains on the logarithm of a positive, skewed target. Predictions are in the original target units."""

    @field_validator("missing", "ignore", "inputs", mode="before")
    @classmethod
    def _wrap_scalar_in_list(cls, value: Any) -> Any:
        return value if isinstance(value, list | dict | None) else [value]

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(name or "utf-8").name)
        except LookupError:
            raise ValueError(
                f"unknown text encoding {name!r}; specify an encoding such as utf-8, cp1252, latin-1 or utf-16"
            ) from None
        return name

    @field_validator("time_zone")
    @classmethod
    def _check_time_zone(cls, name: str | None) -> str | None:
        if name is None or name == "UTC":
            return name
        import zoneinfo

        try:
            zoneinfo.ZoneInfo(name)
        except LookupError, ValueError, OSError:
            raise ValueError(f"unknown time zone {name!r}; specify an IANA name such as Europe/Berlin or UTC") from None
        return name

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, separator: str | None) -> str | None:
        if separator is None or separator in NAMED_SEPARATORS:
            return separator
        if len(separator) != 1 or not "\0" < separator <= "~" or separator in '"\r\n':
            raise ValueError(
                f"{separator!r} is not a valid separator; specify one ASCII character such as ';', tab or space"
            )
        return separator

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        held_out = sum(fraction for fraction in (self.validation, self.test) if isinstance(fraction, float | int))
        if held_out >= 1:
            raise ValueError(
                f"`validation` and `test` sum to {held_out:g}, which leaves no training rows; reduce either fraction"
            )
        self._check_split_columns()
        self._check_target_settings()
        if self.exposure in self.targets:
            raise ValueError(f"`exposure` is the target {self.exposure!r}; set it to another column")
        class_lists = list(self.classes.values()) if isinstance(self.classes, dict) else [self.classes or []]
        for key, names in (("target", self.targets), *(("classes", labels) for labels in class_lists)):
            if len(set(names)) < len(names):
                duplicate = next(name for name in names if names.count(name) > 1)
                raise ValueError(f"`{key}` lists {duplicate!r} twice; remove the duplicate")
        return self

    def _check_target_settings(self) -> None:
        for key in ("task", "classes"):
            if isinstance(setting := getattr(self, key), dict):
                for name in setting:
                    if name not in self.targets:
                        raise ValueError(
                            f"`{key}` has an entry for {name!r}, which is not in `target`; correct the name"
                        )
        for name in self.targets or [""]:
            is_listed = isinstance(self.classes, dict) or not isinstance(self.task, dict) or len(self.targets) == 1
            if is_listed and self.get_classes(name) and self.get_task(name) == "regression":
                raise ValueError(
                    "`classes` is set, but `task` is regression; remove it, or set `task` to classification"
                )

    def get_task(self, target: str) -> str | None:
        return self.task.get(target) if isinstance(self.task, dict) else self.task

    def get_classes(self, target: str) -> list[str] | None:
        return self.classes.get(target) if isinstance(self.classes, dict) else self.classes

    def _check_split_columns(self) -> None:
        if self.split == "group" and not self.group:
            raise ValueError("`split` is group, but `group` is not set; set it to a column, or set `split` to null")
        for key in {"random": ("group", "time"), "group": ("time",)}.get(self.split or "", ()):
            if column := getattr(self, key):
                raise ValueError(f"`split` is {self.split}, but `{key}` is {column!r}; set one of them to null")

    @property
    def has_held_out_fraction(self) -> bool:
        return any(isinstance(split, float) and split > 0 for split in (self.validation, self.test))

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []

    @property
    def time_columns(self) -> list[str]:
        return [self.time] if isinstance(self.time, str) else self.time or []

    def find_split_directories(self) -> dict[str, Path]:
        """Return the splits of `train` if it is a pre-split dataset. Numeric labels cannot be listed in `classes`."""
        from nntrain.io.split_directories import find_split_directories

        target = next(iter(self.targets), "")
        labels = {*(self.get_classes(target) or ()), *self.relabel}
        return find_split_directories(self.train, labels, self.get_task(target) != "regression")

    def get_read_options(self) -> dict[str, Any]:
        """Return the `READ_OPTION_KEYS` that are set, as the `options` argument of `read_batches`."""
        return {key: value for key in READ_OPTION_KEYS if (value := getattr(self, key)) not in (None, [], {})}
