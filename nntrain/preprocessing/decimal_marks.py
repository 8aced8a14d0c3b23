"""Chooses the decimal mark of a numeric text column, from its cells, the other columns and the training format."""

from typing import TYPE_CHECKING

from nntrain.io.number_affixes import is_currency
from nntrain.preprocessing.parser import ColumnParser

if TYPE_CHECKING:
    from nntrain.io.number_formats import NumberParser
    from nntrain.preprocessing.column_types.number import NumberColumn

DECIMAL_MARKS = {"point": ".", "comma": ","}
THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal mark

_MARK_NAMES = {".": "point", ",": "comma"}
_DECIMAL_POINT_CURRENCIES = ("$", "£", "¥", "₹", "USD", "GBP")
_HINT = "set data.decimal to point or comma"


def detect_decimal_mark(parser: ColumnParser, text: NumberParser, column: NumberColumn) -> str:
    """Return the decimal mark of `text`, the cells of `column`, which must parse with at least one mark."""
    if parser.options.decimal:
        return DECIMAL_MARKS[parser.options.decimal]
    if not text.has_separators:
        return "."
    if len(text.decimal_separators) == 2:
        return _resolve_ambiguous_mark(parser, text, column)
    mark = text.decimal_separators[0]
    separator = THOUSANDS_SEPARATORS[mark]
    is_separator_expected = column.has_thousands_separator and column.decimal_mark == mark
    # A cell with two marks, such as 1,234.5, implies that the column uses thousands separators. So does an amount.
    if (
        not is_separator_expected
        and not (column.has_magnitudes or is_currency(column.unit))
        and text.contains_character(separator)
        and not text.match_pattern("[.,].*[.,]").any()
    ):
        reason = (
            f"contains {separator!r} in a column with decimal {_MARK_NAMES[mark]}s, which is either a typo or a "
            f"thousands separator; fix the cell, or set data.decimal to {_MARK_NAMES[mark]}"
        )
        raise parser.table.make_cell_error(column.name, int(text.match_pattern(f"[{separator}]").argmax()), reason)
    return mark


def _resolve_ambiguous_mark(parser: ColumnParser, text: NumberParser, column: NumberColumn) -> str:
    """Return the decimal mark of `text` if three digits follow every mark, as in 1,234.

    The result depends on `column.decimal_mark` from training and on `parser.unambiguous_decimal_marks`.
    """
    mark = "," if text.contains_character(",") else "."
    table_marks = parser.unambiguous_decimal_marks
    if column.decimal_mark == mark and table_marks <= {mark}:
        return mark
    if len(table_marks) == 1:
        return next(iter(table_marks))
    if column.has_thousands_separator and column.decimal_mark:
        return column.decimal_mark
    # In a semicolon-separated file, 985 and 1.349 in one column may both be integers.
    may_be_integers = parser.table.separator == ";" and text.match_pattern(r"^\d{3}$").any()
    is_point_likely = not may_be_integers if mark == "." else column.unit in _DECIMAL_POINT_CURRENCIES
    if is_point_likely and column.decimal_mark != ",":
        return "."
    reason = f"is ambiguous: {mark!r} may be a decimal mark or a thousands separator; {_HINT}"
    raise parser.table.make_cell_error(column.name, int(text.match_pattern(f"[{mark}]").argmax()), reason)
