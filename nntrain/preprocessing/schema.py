"""`Schema`, the columns of a model's training file, and `RawInputs`, their parsed but unscaled values."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

from nntrain.dataset import Array
from nntrain.io.cells import EncodedLabels, encode_labels
from nntrain.io.read_options import IMAGE_KIND, ReadOptions
from nntrain.io.table import generate_column_names
from nntrain.preprocessing.column_types.base import Column
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.column_types.registry import load_column
from nntrain.preprocessing.parser import ColumnParser, mask_missing_values
from nntrain.preprocessing.percentages import POINTS
from nntrain.stored_format import SchemaState, Settings

if TYPE_CHECKING:
    from nntrain.preprocessing.column_types.text import FreeTextColumn

MAX_IMAGE_SIDE = 4096  # the upper bound of data.size

type ResizeMode = Literal["stretch", "crop", "pad"]


@dataclass(frozen=True, eq=False)
class RawInputs:
    """Unscaled inputs of consecutive rows."""

    numeric: Array  # (rows, numeric features), with NaN for a missing value
    labels: tuple[EncodedLabels, ...] = ()  # one for each categorical column
    first_row: int = 0  # the index in the file of the first of these rows
    texts: tuple[EncodedLabels, ...] = ()  # one for each text column

    def __len__(self) -> int:
        return len(self.numeric)

    def iter_chunks(self) -> Iterator[RawInputs]:
        yield self

    def slice_rows(self, rows: slice) -> RawInputs:
        """Return the inputs of the consecutive `rows`, whose `texts` have only the names that occur in them."""
        labels = tuple(labels[rows] for labels in self.labels)
        texts = tuple(encode_labels(texts[rows].tolist()) for texts in self.texts)
        return replace(
            self, numeric=self.numeric[rows], labels=labels, first_row=self.first_row + rows.start, texts=texts
        )


@dataclass(frozen=True)
class Schema:
    """The input `columns`, `targets` and sample `weights` of a training file. Image files have no `columns`.

    `file_columns` names all columns of the file, to match inference data without a header. If `shape` is set, it is
    (height, width, channels) and the numeric features are pixels: unsigned integers of `bit_depth` bits, if it is set.
    `resize`, `missing` and `relabel` are the `data` settings of the same names. `layout_settings` is that of the
    training file's `ReadOptions`. If a table lists the images in its `image_column`, `columns` are its other inputs.
    """

    columns: tuple[Column, ...]
    targets: tuple[Column, ...]
    weights: NumberColumn | None = None
    file_columns: tuple[str, ...] = ()
    shape: tuple[int, ...] | None = None
    bit_depth: int | None = None
    resize: ResizeMode = "stretch"
    missing: tuple[str, ...] = ()
    relabel: dict[str, str] = field(default_factory=dict)
    layout_settings: Settings = field(default_factory=dict)
    image_column: str | None = None
    exposure: NumberColumn | None = None

    @property
    def has_mixed_inputs(self) -> bool:
        """Whether the inputs are an image and other columns."""
        return bool(self.image_column and self.columns)

    @property
    def reads_image_files(self) -> bool:
        """Whether a table must list image files, as opposed to containing pixels."""
        return bool(self.image_column or (self.bit_depth and not self.columns))

    @cached_property
    def required_names(self) -> list[str]:
        """The names of the columns that prediction reads."""
        names = [self.image_column, *self.input_names] if self.image_column else self.input_names
        return [*names, self.exposure.name] if self.exposure else names

    def drop_image(self) -> Self:
        return replace(self, shape=None, bit_depth=None, image_column=None)

    @cached_property
    def input_names(self) -> list[str]:
        """The names of the input columns."""
        return [column.name for column in self.columns]

    @cached_property
    def target_names(self) -> list[str]:
        return [column.name for column in self.targets]

    @cached_property
    def categorical_columns(self) -> list[CategoryColumn]:
        return [column for column in self.columns if isinstance(column, CategoryColumn)]

    @cached_property
    def text_columns(self) -> list[FreeTextColumn]:
        return [cast("FreeTextColumn", column) for column in self.columns if column.is_text]

    @cached_property
    def numeric_feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.numeric_feature_names]

    @cached_property
    def number_indices(self) -> dict[str, int]:
        """The index in `numeric_feature_names` of each number column, by name."""
        sources = (column for column in self.columns for _ in column.numeric_feature_names)
        return {column.name: index for index, column in enumerate(sources) if column.is_numeric}

    @cached_property
    def sentinel_masks(self) -> dict[str, Array]:
        """For each sentinel number of the inputs, a mask of the number columns in which it is a missing value."""
        columns = [column for column in self.columns if isinstance(column, NumberColumn)]
        sentinels = dict.fromkeys(sentinel for column in columns for sentinel in column.sentinels)
        return {sentinel: np.array([sentinel in column.sentinels for column in columns]) for sentinel in sentinels}

    def mask_missing_numbers(self, numbers: Array, markers: Sequence[str]) -> Array:
        """Return the (rows, number columns) `numbers` with NaN for `markers` and for each column's sentinels."""
        numbers = mask_missing_values(numbers, markers)
        for sentinel, column_mask in self.sentinel_masks.items():
            numbers = np.where(column_mask, mask_missing_values(numbers, [sentinel]), numbers)
        return numbers

    @cached_property
    def cyclic_mask(self) -> Array:
        """For each numeric feature, whether it is a sine or cosine."""
        return np.array([is_cyclic for column in self.columns for is_cyclic in column.cyclic_mask], bool)

    @cached_property
    def is_all_numeric(self) -> bool:
        return all(column.is_numeric for column in self.columns)

    @cached_property
    def has_generated_names(self) -> bool:
        """Whether the training data had no column names."""
        return self.file_columns[:2] == tuple(generate_column_names(min(2, len(self.file_columns))))

    @cached_property
    def read_options(self) -> ReadOptions:
        """The training read options that also apply at inference. Separator and encoding are detected per file."""
        return ReadOptions(
            missing=self.missing,
            relabel=self.relabel,
            size=self.shape[:2] if self.shape else None,
            channels=self.shape[2] if self.shape else None,
            depth=self.bit_depth,
            resize=self.resize,
            **self.layout_settings,
        )

    @property
    def column_settings(self) -> dict[str, str]:
        """The `data.columns` setting that specifies the type of each non-numeric input."""
        kinds = {column.name: column.kind for column in self.columns if not column.is_numeric}
        return {self.image_column: IMAGE_KIND} | kinds if self.image_column else kinds

    @property
    def percent_settings(self) -> Settings:
        """The `data.percent` setting with which the inputs and targets were read, or {} for the default."""
        columns = (*self.columns, *self.targets)
        has_points = any(isinstance(column, NumberColumn) and column.percent == POINTS for column in columns)
        return {"percent": POINTS} if has_points else {}

    @property
    def image_settings(self) -> Settings:
        """The `data.size`, `data.channels` and `data.resize` settings for `shape`, or {} if they cannot express it."""
        if not (self.bit_depth and self.shape and self.shape[2] in (1, 3) and max(self.shape) <= MAX_IMAGE_SIDE):
            return {}
        return {"size": list(self.shape[:2]), "channels": self.shape[2], "resize": self.resize}

    def replace_categories(self, categories_by_name: Mapping[str, Sequence[str]]) -> Self:
        """Return a copy in which each categorical column has its entry in `categories_by_name`."""
        return self.replace_columns(
            replace(column, categories=tuple(categories_by_name[column.name])) for column in self.categorical_columns
        )

    def replace_columns(self, columns: Iterable[Column]) -> Self:
        """Return a copy in which each of `columns` replaces the input of the same name."""
        updated = {column.name: column for column in columns}
        return replace(self, columns=tuple(updated.get(column.name, column) for column in self.columns))

    def parse_inputs(self, parser: ColumnParser) -> RawInputs:
        """Parse the inputs of `parser.table`, which must be a result of `match_columns`."""
        table = parser.table
        if table.array is not None:
            flattened = table.array.reshape(len(table), math.prod(table.array.shape[1:]))
            markers = () if self.image_column else parser.options.missing  # they applied to the training table
            return RawInputs(self.mask_missing_numbers(flattened, markers), (), table.first_row)
        column_values = parser.map_columns(lambda column: column.parse_values(parser), self.columns)
        return self.assemble_inputs(column_values, len(table), table.first_row)

    def assemble_inputs(self, column_values: Sequence[Any], row_count: int, first_row: int = 0) -> RawInputs:
        """Compute the features from `column_values`, the result of `parse_values` for each of `columns`."""
        features = np.empty((len(self.numeric_feature_names), row_count))
        labels = []
        texts = []
        feature_index = 0
        for column, values in zip(self.columns, column_values, strict=True):
            if column.is_categorical:
                labels.append(values)
            elif column.is_text:
                texts.append(values)
            for feature in column.compute_numeric_features(values):
                features[feature_index] = feature
                feature_index += 1
        return RawInputs(features.T, tuple(labels), first_row, tuple(texts))

    def state_dict(self) -> SchemaState:
        state: SchemaState = {
            "columns": [column.state_dict() for column in self.columns],
            "targets": [column.state_dict() for column in self.targets],
            "weights": None if self.weights is None else self.weights.state_dict(),
            "file_columns": list(self.file_columns),
            "shape": None if self.shape is None else list(self.shape),
            "depth": self.bit_depth,
            "resize": self.resize,
            "missing": list(self.missing),
            "relabel": [[old, new] for old, new in self.relabel.items()],
        }
        if self.layout_settings:
            state["layout"] = self.layout_settings
        if self.exposure:
            state["exposure"] = self.exposure.state_dict()
        if self.image_column:
            state["image_column"] = self.image_column
        return state

    @classmethod
    def from_state_dict(cls, state: SchemaState) -> Self:
        return cls(
            columns=tuple(map(load_column, state["columns"])),
            targets=tuple(map(load_column, state["targets"])),
            weights=None if state["weights"] is None else NumberColumn.from_state_dict(state["weights"]),
            file_columns=tuple(state["file_columns"]),
            shape=None if state["shape"] is None else tuple(state["shape"]),
            bit_depth=state["depth"],
            resize=cast("ResizeMode", state["resize"]),
            missing=tuple(state["missing"]),
            relabel={old: new for old, new in state["relabel"]},  # noqa: C416 (mypy rejects dict() of lists)
            layout_settings=state.get("layout", {}),
            image_column=state.get("image_column"),
            exposure=NumberColumn.from_state_dict(state["exposure"]) if "exposure" in state else None,
        )
