"""Numeric columns, each with one decimal mark and one unit. Durations and booleans convert to numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self, cast

import numpy as np

from nntrain.dataset import Array, find_unique
from nntrain.io.cells import TextColumn
from nntrain.io.number_affixes import PERCENT
from nntrain.io.read_options import Support
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.base import (
    IDENTIFIER_NAME_PATTERN,
    Column,
    ParsedColumn,
    SpecialValue,
    find_degeneracy,
    format_summary_detail,
)
from nntrain.preprocessing.number_parsing import is_numeric_text, parse_numbers
from nntrain.preprocessing.parser import ColumnParser, mask_missing_values, parse_numeric_markers
from nntrain.preprocessing.percentages import POINTS
from nntrain.stored_format import ColumnState

if TYPE_CHECKING:
    from nntrain.export.graph import Graph, Value

INT64_LIMIT = 2**63

_INPUT_HINT = "add the column to data.ignore, or set its type to category in data.columns"
_ROW_NUMBER_NAME_PATTERN = compile_lazily(
    r"(?i)(row|record|case|obs|serial|s|sl)?[\W_]*(index|idx|no|nr|num|number|names?|#)?\.?|unnamed.*"
)


@dataclass(frozen=True)
class NumberColumn(Column[Array]):
    """A column with one numeric feature. Its fields describe the notation of the training cells."""

    decimal_mark: str | None = None  # None if no cell contained a point or comma
    has_thousands_separator: bool = False
    unit: str = ""
    has_magnitudes: bool = False  # whether suffixes such as "m" and "B" are magnitudes
    percent: str | None = None  # the `data.percent` setting, if `unit` is a percent sign
    duration_unit: str | None = None  # the unit to which durations were converted
    is_binary: bool = False  # whether all values were 0 or 1, so that "yes" and "TRUE" are valid
    sentinels: tuple[str, ...] = ()  # missing-value markers that were detected in training, such as "-999"
    support: Support | None = None  # of a target, if its head does not accept every number

    kind: ClassVar[str] = "number"
    is_numeric: ClassVar[bool] = True

    @classmethod
    def infer_from_cells(cls, parser: ColumnParser, name: str) -> Self | None:
        """Return a numeric column if the cells of `name` are numbers or durations, or else None."""
        cells = parser.table.columns[name]
        is_numeric = is_numeric_text(parser, name) if isinstance(cells, TextColumn) else cells.dtype.kind not in "Mb"
        return cls(name) if is_numeric else None

    def parse_values(self, parser: ColumnParser) -> Array:
        return self.parse_with_format(parser)[0]

    def parse_with_format(self, parser: ColumnParser, hint: str = "") -> tuple[Array, Self]:
        """Return the column in `parser.table` as numbers (NaN if missing), and a copy with the detected format.

        `hint` names the settings that resolve the error for an invalid cell, other than data.missing.
        """
        values, column = parse_numbers(parser, self, hint)
        values = mask_missing_values(values, (*parser.options.missing, *self.sentinels))
        if not parser.is_fitted and _is_binary(values):
            column = replace(column, is_binary=True)
        return values, column

    def parse_training_values(self, parser: ColumnParser, is_explicit: bool) -> ParsedColumn:
        values, column = self.parse_with_format(parser, _INPUT_HINT)
        self.check_finite(parser, values)
        reason = find_degeneracy(values) or _detect_row_key(self.name, values, parser.table.has_header)
        return ParsedColumn(column, values, reason)

    def check_finite(self, parser: ColumnParser, values: Array) -> None:
        """Raise a `DataError` with the location of the first infinite element of `values`, if there is one."""
        if values.dtype.kind == "f" and np.isinf(values).any():
            row = int(np.isinf(values).argmax())
            raise parser.table.make_cell_error(self.name, row, describe_non_finite_value(values[row]))

    def compute_numeric_features(self, values: Array) -> list[Array]:
        return [values]

    def append_scalar(self, value: object, features: list[float], codes: list[int]) -> bool:
        if (type(value) is int and abs(value) < INT64_LIMIT) or isinstance(value, float | None):
            features.append(np.nan if value is None else value)
            return True
        return False

    def state_dict(self) -> ColumnState:
        state = super().state_dict()
        if self.decimal_mark:
            state["decimal"] = self.decimal_mark
        if self.has_thousands_separator:
            state["thousands"] = self.has_thousands_separator
        if self.unit:
            state["unit"] = self.unit
        if self.has_magnitudes:
            state["magnitudes"] = self.has_magnitudes
        if self.percent:
            state["percent"] = self.percent
        if self.duration_unit:
            state["duration_unit"] = self.duration_unit
        if self.is_binary:
            state["binary"] = self.is_binary
        if self.sentinels:
            state["sentinel_numbers"] = list(self.sentinels)
        if self.support:
            state["support"] = self.support
        return state

    @classmethod
    def from_state_dict(cls, state: ColumnState) -> Self:
        return cls(
            name=state["name"],
            decimal_mark=state.get("decimal"),
            has_thousands_separator=state.get("thousands", False),
            unit=state.get("unit", ""),
            has_magnitudes=state.get("magnitudes", False),
            percent=state.get("percent"),
            duration_unit=state.get("duration_unit"),
            is_binary=state.get("binary", False),
            sentinels=tuple(state.get("sentinel_numbers", ())),
            support=cast("Support | None", state.get("support")),
        )

    def summarize(self, values: Array) -> ColumnSummary:
        details = []
        if self.decimal_mark == ",":
            details.append("decimal comma")
        if self.has_thousands_separator:
            details.append("thousands separators")
        if self.unit == PERCENT and self.percent != POINTS:
            details.append("percentages as fractions")
        elif self.unit:
            details.append(f"in {self.unit}")
        if self.has_magnitudes:
            details.append("magnitude suffixes")
        if self.duration_unit:
            details.append(f"durations in {self.duration_unit}")
        details += [f"sentinel {sentinel}" for sentinel in self.sentinels]
        return ColumnSummary(self.name, self.kind, format_summary_detail(details, np.count_nonzero(np.isnan(values))))

    def format_values(self, decoded: Array, tolerance: float) -> list[str]:
        return [_format_value(value, tolerance) for value in decoded.tolist()]

    @property
    def is_continuous(self) -> bool:
        return True

    def build_onnx_features(self, graph: Graph, input_name: str, missing_markers: Sequence[str]) -> list[Value]:
        numbers = graph.add_input(input_name, np.float64, [1])
        return [build_onnx_missing_mask(numbers, (*missing_markers, *self.sentinels))]


def build_onnx_missing_mask(numbers: Value, markers: Sequence[str], column_mask: Array | bool = True) -> Value:
    """Return `numbers` with each of `markers` replaced by NaN: the ONNX equivalent of `mask_missing_values`.

    Only the columns in `column_mask` change.
    """
    for marker in parse_numeric_markers(tuple(markers)):
        bounds = np.where(column_mask, marker, np.nan)
        # Older runtimes have no Equal for doubles, and subtracting an infinite marker would give NaN.
        is_at_most = numbers.apply_predicate("LessOrEqual", bounds)
        is_marker = is_at_most.apply_predicate("And", numbers.apply_predicate("GreaterOrEqual", bounds))
        numbers = numbers.masked_fill(is_marker, np.nan)
    return numbers


def describe_non_finite_value(value: float) -> str:
    """Return the `reason` argument of `Table.make_cell_error` for the infinite `value`."""
    return f"is not finite; fix the cell, or add {value} to data.missing"


def _format_value(value: float, tolerance: float) -> str:
    """Format `value` with five significant digits, as an integer from 1e4 to 1e12, or as "0" within `tolerance`."""
    if np.isnan(value):
        return SpecialValue.MISSING
    if abs(value) <= tolerance:
        return "0"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"


def _is_binary(values: Array) -> bool:
    """Return whether all `values` are 0, 1 or NaN. A prefix rejects most columns without a full pass."""
    if any(value == value and value not in (0, 1) for value in values[:20].tolist()):
        return False
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _detect_row_key(name: str, values: Array, has_header: bool) -> str:
    """Return an exclusion reason if the `values` of the column `name` are identifiers or row numbers, or else ""."""
    row_count = len(values)
    prefix = values[:100]
    if row_count < 4 or (prefix != np.floor(prefix)).any() or (values != np.floor(values)).any():
        return ""
    if IDENTIFIER_NAME_PATTERN.search(name):
        distinct_count = len(find_unique(values))
        return "an identifier" if distinct_count == row_count or distinct_count > max(20, row_count / 10) else ""
    if len(find_unique(prefix)) < len(prefix) or len(find_unique(values)) < row_count:
        return ""
    is_range = row_count >= 10 and values.min() in (0, 1) and float(values.max()) - float(values.min()) == row_count - 1
    is_unnamed_index = name == "column_1" and (has_header or (row_count >= 10 and (np.diff(values) == 1).mean() > 0.5))
    return "a row number" if _ROW_NUMBER_NAME_PATTERN.fullmatch(name) or is_unnamed_index or is_range else ""
