"""Converts the cells of a numeric column to numbers, whether they are typed, or text in any supported notation."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.cells import TextColumn
from nntrain.io.durations import SECONDS_PER_UNIT
from nntrain.io.number_affixes import PERCENT, find_affix
from nntrain.patterns import compile_lazily
from nntrain.preprocessing import duration_parsing
from nntrain.preprocessing.decimal_marks import DECIMAL_MARKS, THOUSANDS_SEPARATORS, detect_decimal_mark
from nntrain.preprocessing.digit_strings import MAX_LEVELS, has_few_levels
from nntrain.preprocessing.parser import ColumnParser, mask_missing_values
from nntrain.preprocessing.percentages import convert_percentages
from nntrain.preprocessing.units import Notation, infer_notation, is_symbol
from nntrain.preprocessing.vocabulary import UNKNOWN_CODE, Vocabulary

if TYPE_CHECKING:
    from nntrain.io.number_formats import NumberParser
    from nntrain.preprocessing.column_types.number import NumberColumn

_PROBE_COUNT = 5  # cells that are tested before the whole column is parsed
_LABEL_SUFFIX_PATTERN = compile_lazily(r"(?![kKmM])[A-Za-z]|th")  # "5k" and "5m" are quantities
_BOOLEANS = Vocabulary(("0", "1"))


class _SplitNumbers(NamedTuple):
    """A text column whose values are `digits` times `factors`. A factor is NaN if the cell's affix is invalid."""

    digits: NumberParser
    notation: Notation
    factors: Array | None = None  # None if no cell has an affix

    def find_invalid_rows(self, decimal_mark: str | None = None) -> Array:
        valid_marks = self.digits.decimal_separators
        is_valid = decimal_mark in valid_marks if decimal_mark else bool(valid_marks)
        rows = np.empty(0, int) if is_valid else self.digits.find_invalid_rows(decimal_mark)
        return rows if self.factors is None else np.union1d(rows, np.flatnonzero(np.isnan(self.factors)))


def is_numeric_text(parser: ColumnParser, name: str) -> bool:
    """Return whether every cell of the training column `name` is a number in one notation, or a duration."""
    cells = parser.get_text(name)
    if all(find_affix(cell) is not None or "inf" in cell.lower() for cell in parser.sample_cells(cells)[:_PROBE_COUNT]):
        numbers = _split_numbers(parser, name, None)
        if not len(numbers.find_invalid_rows()):
            return not _are_labels(parser, name, numbers.notation)
    return duration_parsing.is_duration_text(parser, name)


def _are_labels(parser: ColumnParser, name: str, notation: Notation) -> bool:
    """Return whether the column `name` has a few values such as "3G" or "11th", in which the letters are no unit."""
    if not _LABEL_SUFFIX_PATTERN.fullmatch(notation.unit):
        return False
    affixes = parser.get_number_text(name).affixed_text.affix_counts
    labels = parser.drop_missing_cells(parser.get_text(name).labels.names)
    is_measurement = any("." in label for label in labels) or not any(affix.is_attached for affix in affixes)
    return not is_measurement and has_few_levels(len(labels), affixes.total())


def _split_numbers(parser: ColumnParser, name: str, trained_notation: Notation | None) -> _SplitNumbers:
    """Split the text column `name` into digits and factors. In training, `trained_notation` is None."""
    text = parser.get_number_text(name)
    if text.decimal_separators:
        return _SplitNumbers(text, trained_notation or Notation())
    affixed = text.affixed_text
    notation = infer_notation(affixed, name)
    # A model that was trained on the plain numbers of a spreadsheet accepts the symbol of their cell format.
    if trained_notation is not None and (trained_notation.unit or not is_symbol(notation.unit)):
        notation = trained_notation
    factors = [1.0 if affix is None else notation.get_factor(affix) for affix in affixed.affixes]
    return _SplitNumbers(affixed.digits, notation, np.array(factors, float)[affixed.codes])


def parse_numbers[C: NumberColumn](parser: ColumnParser, column: C, hint: str) -> tuple[Array, C]:
    """Return the cells of `column` as numbers (NaN if missing), and `column` with their format.

    `hint` is appended to the error for an invalid cell.
    """
    cells = parser.table.columns[column.name]
    if isinstance(cells, TextColumn):
        values, parsed = _parse_text(parser, column, hint)
    else:
        values, parsed = _parse_array(parser, column, cells)
    if parsed.unit != PERCENT:
        return values, parsed
    if not (parser.is_fitted and column.unit == PERCENT):
        parsed = replace(parsed, percent=parser.options.percent)
    values = mask_missing_values(values, parser.options.missing)  # so that the marker -99 matches "-99%"
    return convert_percentages(parser, parsed, values), parsed


def _parse_array[C: NumberColumn](parser: ColumnParser, column: C, cells: Array) -> tuple[Array, C]:
    if cells.dtype.kind == "M":
        raise parser.table.make_cell_error(column.name, 0, "is a date, but the column must be numeric")
    if cells.dtype.kind != "m":
        return cells, column
    unit = _get_duration_unit(parser, column)
    if unit is None:
        reason = "is a duration, but the column had plain numbers in training; set data.duration_unit to their unit"
        raise parser.table.make_cell_error(column.name, int(np.isnat(cells).argmin()), reason)
    return duration_parsing.convert_timedeltas(cells, unit), replace(column, duration_unit=unit)


def _get_duration_unit(parser: ColumnParser, column: NumberColumn) -> str | None:
    """Return the unit to which the durations of `column` are converted, or None if its unit is unknown."""
    if not parser.is_fitted:
        return parser.options.duration_unit or duration_parsing.choose_duration_unit(column.name)
    if column.unit in SECONDS_PER_UNIT and column.unit != "m":
        return column.unit
    if column.duration_unit in SECONDS_PER_UNIT:
        return column.duration_unit
    return parser.options.duration_unit or column.duration_unit


def _parse_text[C: NumberColumn](parser: ColumnParser, column: C, hint: str) -> tuple[Array, C]:
    name = column.name
    trained_notation = Notation(column.unit, column.has_magnitudes) if parser.is_fitted else None
    numbers = _split_numbers(parser, name, trained_notation)
    invalid_rows = numbers.find_invalid_rows(DECIMAL_MARKS.get(parser.options.decimal or ""))
    if not len(invalid_rows):
        return _compute_values(parser, column, numbers)
    if (column.is_binary or not parser.is_fitted) and (values := _parse_booleans(parser, name)) is not None:
        return values, column
    invalid_cells = parser.get_text(name)[invalid_rows[:MAX_LEVELS]].tolist()
    if duration_parsing.contains_durations(invalid_cells) and _may_be_durations(parser, name):
        unit = _get_duration_unit(parser, column)
        if unit in SECONDS_PER_UNIT:
            values, invalid_rows = duration_parsing.parse_duration_text(parser, name, unit)
            if not len(invalid_rows):
                return values, replace(column, duration_unit=unit)
        elif ":" in invalid_cells[0]:
            hint = "set data.duration_unit to the unit of the training values"
    raise _make_invalid_number_error(parser, name, invalid_rows, hint)


def _may_be_durations(parser: ColumnParser, name: str) -> bool:
    """Return whether to parse the column `name` as durations. One "5m" or "3:10" among plain numbers is a typo."""
    if parser.is_fitted or duration_parsing.is_duration_text(parser, name):
        return True
    sample = parser.sample_cells(parser.get_text(name))
    return 2 * sum(":" in cell or find_affix(cell) is None for cell in sample) > len(sample)


def _compute_values[C: NumberColumn](parser: ColumnParser, column: C, numbers: _SplitNumbers) -> tuple[Array, C]:
    digits = numbers.digits
    if numbers.factors is not None:
        column = replace(column, unit=numbers.notation.unit, has_magnitudes=numbers.notation.has_magnitudes)
    decimal_mark = detect_decimal_mark(parser, digits, column)
    values = digits.parse_values(decimal_mark)
    assert values is not None
    if digits.has_separators:
        has_separator = digits.contains_character(THOUSANDS_SEPARATORS[decimal_mark])
        column = replace(column, decimal_mark=decimal_mark, has_thousands_separator=has_separator)
    return values if numbers.factors is None else values * numbers.factors, column


def _parse_booleans(parser: ColumnParser, name: str) -> Array | None:
    """Return the text column `name` as 0, 1 or NaN, or None unless each cell is a boolean such as "yes" or "TRUE"."""
    labels = parser.get_text(name).labels
    if len(labels.names) > 4 * MAX_LEVELS:
        return None
    present_labels = parser.drop_missing_cells(labels.names)
    codes = dict(zip(present_labels, _BOOLEANS.lookup_codes(present_labels).tolist(), strict=True))
    if UNKNOWN_CODE in codes.values():
        return None
    return np.array([codes.get(label, np.nan) for label in labels.names], float)[labels.codes]


def _make_invalid_number_error(parser: ColumnParser, name: str, invalid_rows: Array, hint: str) -> DataError:
    reason = "is not a number"
    if parser.options.decimal:
        reason += f" with a decimal {parser.options.decimal}"
    elif not parser.is_fitted:
        reason += " in the format of this column"
    if len(invalid_rows) > 1:
        reason += f" (and {len(invalid_rows) - 1:,} more in this column)"
    if len(parser.get_text(name)[invalid_rows].dictionary[0]) <= MAX_LEVELS:
        fix = "fix the cell or add its value to data.missing"
    else:
        fix = "write each cell as one number in one unit"
    hints = ", or ".join(filter(None, (fix, hint)))
    return parser.table.make_cell_error(name, int(invalid_rows[0]), f"{reason}; {hints}")
