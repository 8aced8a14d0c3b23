"""The interface of a column type."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.column_summary import EXCLUDED, ColumnSummary
from nntrain.preprocessing.parser import ColumnParser
from nntrain.stored_format import ColumnState

if TYPE_CHECKING:
    from nntrain.export.graph import Graph, Value

EMPTY = "no values"
CONSTANT = "constant"
IDENTIFIER_NAME_PATTERN = compile_lazily(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z](ID|Id)$")


class SpecialValue(StrEnum):
    """The placeholder text for a missing value or an unseen category, which the report styles differently from data."""

    MISSING = "missing"
    UNSEEN = "unseen"


@dataclass(frozen=True)
class Column[Values = Any](ABC):
    """An input, target or weight column, with the format that was detected in the training file.

    The format is stored with the model, so that even a single row is parsed at prediction as it was in training.
    `Values` is the type of the column's parsed cells.

    A column either computes numeric features, which the encoder imputes and scales, or is categorical. A categorical
    type subclasses `CategoryColumn`.
    """

    name: str

    kind: ClassVar[str]
    """The name of the type in `data.columns` and in model.h5."""
    is_numeric: ClassVar[bool] = False
    """Whether the column's only feature is its parsed numeric value."""
    is_categorical: ClassVar[bool] = False
    """Whether the column is encoded as one index into `categories`."""
    is_text: ClassVar[bool] = False
    """Whether the column is also encoded as the n-grams in `ArrayDataset.tokens`."""

    # Type inference

    @classmethod
    @abstractmethod
    def infer_from_cells(cls, parser: ColumnParser, name: str) -> Self | None:
        """Return a column of this type if the cells of the column `name` match it, and otherwise None."""

    @classmethod
    def should_override(cls, parser: ColumnParser, inferred: Column) -> bool:
        """Return whether this type overrides the `inferred` type of an input, for example based on `inferred.name`."""
        return False

    # Parsing

    @abstractmethod
    def parse_values(self, parser: ColumnParser) -> Values:
        """Parse the column `name` of `parser.table`. Raise a `DataError` with the location of an invalid cell."""

    def parse_training_values(self, parser: ColumnParser, is_explicit: bool) -> ParsedColumn:
        """Parse the column `name` of `parser.table`, and detect its format and any `exclusion_reason`.

        `is_explicit` is set if the config specifies the type.
        """
        return ParsedColumn(self, self.parse_values(parser))

    # Encoding

    @property
    def numeric_feature_names(self) -> list[str]:
        return [self.name]

    @property
    def cyclic_mask(self) -> list[bool]:
        """For each numeric feature, whether it is a sine or cosine, which is not scaled."""
        return [False] * len(self.numeric_feature_names)

    @property
    def categories(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def compute_numeric_features(self, values: Values) -> list[Array]:
        """Return a (rows,) array for each of `numeric_feature_names`, with NaN for a missing value."""

    def append_scalar(self, value: object, features: list[float], codes: list[int]) -> bool:
        """Append the encoding of one Python `value` to `features` or `codes`, for the single-row fast path.

        Return False if `value` must go through `parse_values` instead.
        """
        return False

    def transfer_from(self, source: Column) -> Self:
        """Return this column with the fitted state of `source`, the column of the same name in a warm-start model."""
        return self

    # Stored state

    def state_dict(self) -> ColumnState:
        return {"name": self.name, "kind": self.kind}

    @classmethod
    def from_state_dict(cls, state: ColumnState) -> Self:
        return cls(state["name"])

    # Display

    def summarize(self, values: Values) -> ColumnSummary:
        """Return a summary of the column's type and format, and of its training `values`."""
        return ColumnSummary(self.name, self.kind)

    @abstractmethod
    def format_values(self, decoded: Array, tolerance: float) -> list[str]:
        """Return the display text, or a `SpecialValue`, for each element of `decoded`.

        `decoded` is the result of `Encoder.decode_column`, and `tolerance` is its absolute rounding error.
        """

    @property
    def is_continuous(self) -> bool:
        """Whether the parsed values are floats that equal the first feature, so that a plot can use them as an axis."""
        return False

    def to_axis_values(self, decoded: Array) -> Array:
        """Convert the `decoded` values of a continuous column to a dtype for a Matplotlib axis."""
        return decoded

    # ONNX export

    @abstractmethod
    def build_onnx_features(self, graph: Graph, input_name: str, missing_markers: Sequence[str]) -> list[Value]:
        """Declare the input `input_name` in `graph`, and return the features as (N, width) values.

        Numeric features are unscaled float64 with NaN for a missing value. A categorical column returns its int64
        codes. `missing_markers` is the `data.missing` setting.
        """


@dataclass(frozen=True, eq=False)
class ParsedColumn:
    """A `column` of the training file with its parsed `values`. A non-empty `exclusion_reason` excludes the input.

    `values` is None if the column was excluded without being parsed.
    """

    column: Column
    values: Any
    exclusion_reason: str = ""

    def summarize(self) -> ColumnSummary:
        if self.exclusion_reason:
            return ColumnSummary(self.column.name, EXCLUDED, self.exclusion_reason)
        return self.column.summarize(self.values)


def find_degeneracy(values: Array) -> str:
    """Return `EMPTY` if all `values` are NaN, `CONSTANT` if all are equal, and otherwise ""."""
    # Each condition is tested on a prefix first, which rejects most columns without a full pass.
    if np.isnan(values[:1]).all() and np.isnan(values).all():
        return EMPTY
    if (values[:100] == values[0]).all() and (values == values[0]).all():
        return CONSTANT
    return ""


def format_summary_detail(details: Sequence[str], missing_count: int | np.integer) -> str:
    """Join `details`, followed by `missing_count` unless it is zero."""
    if missing_count:
        details = [*details, f"{missing_count:,} missing"]
    return ", ".join(details)
