"""Conversion of the typed cells of a worksheet column, as calamine returns them, to the values that the sheet shows."""

from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
from python_calamine import CellError

from nntrain.io.cells import NUMERIC_MISSING_MARKERS, Cells, format_cell, normalize_cell
from nntrain.io.column_conversion import to_cells
from nntrain.patterns import compile_lazily

_MAX_EXACT_INTEGER = 2**53
_LAST_EPOCH_YEAR = 1904  # serial dates count from 1900 or 1904
_DECIMAL_COMMA_PATTERN = compile_lazily(r"\d,(\d\d?|\d{4,})(?![\d,.])|\d\.\d{3},\d")
_GROUPED_DIGITS_PATTERN = compile_lazily(r"-?[1-9]\d{0,2}\.\d{3}")


def format_sheet_cell(cell: Any) -> str:
    if isinstance(cell, CellError):
        return cell.value
    return normalize_cell(cell) if isinstance(cell, str) else format_cell(cell)


def is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def pad_integers(rows: list[list[Any]], digit_counts: dict[tuple[int, int], int], start: tuple[int, int]) -> None:
    """Replace each integer at a sheet position in `digit_counts` by zero-padded text. `rows` begins at `start`."""
    for (sheet_row, sheet_column), digit_count in digit_counts.items():
        row, column = sheet_row - start[0], sheet_column - start[1]
        if row in range(len(rows)) and column in range(len(rows[row])):  # an empty cell may have a format too
            cell = rows[row][column]
            if type(cell) is float and cell.is_integer() and 0 <= cell < 10 ** (digit_count - 1):
                rows[row][column] = f"{int(cell):0{digit_count}}"


def convert_column(column: list[Any], decimal: str | None) -> Cells:
    """Convert `column`, in which empty cells and errors are missing values. `decimal` is the `data.decimal` setting."""
    cell_types = set(map(type, column))
    if str in cell_types or CellError in cell_types:
        column = [None if type(cell) is CellError or cell == "" else cell for cell in column]
        cell_types = set(map(type, column))
    if timedelta in cell_types:
        return _convert_durations(column)
    if time in cell_types and not cell_types.isdisjoint((date, datetime)):
        column = _separate_dates_from_times(column)
    if float in cell_types:
        column = _format_numbers(column, decimal) if str in cell_types else _restore_integers(column)
    return to_cells(column)


def _restore_integers(column: list[Any]) -> list[Any]:
    """Convert the floats of `column` to integers if all are integral. A workbook stores every number as a float."""
    if all(cell.is_integer() and abs(cell) <= _MAX_EXACT_INTEGER for cell in column if type(cell) is float):
        return [int(cell) if type(cell) is float else cell for cell in column]
    return column


def _format_numbers(column: list[Any], decimal: str | None) -> list[Any]:
    """Format the floats of `column`, which also has text, so that parsing the column as text restores their values."""
    texts = {cell: format_cell(cell) for cell in column if type(cell) is float}
    fractions = [text for text in texts.values() if "." in text]
    if all(map(_GROUPED_DIGITS_PATTERN.fullmatch, fractions)):  # unlike 1.234, 1.2340 has no thousands separator
        texts = {number: text + "0" if "." in text else text for number, text in texts.items()}
    has_comma = any(_DECIMAL_COMMA_PATTERN.search(cell) for cell in column if type(cell) is str)
    if decimal == "comma" or (decimal is None and has_comma):
        texts = {number: text.replace(".", ",") for number, text in texts.items()}
    return [texts[cell] if type(cell) is float else cell for cell in column]


def _convert_durations(column: list[Any]) -> Cells:
    """Convert `column`, in which a time is a duration below one day, to `timedelta64` unless it has other values."""
    column = [datetime.combine(date.min, cell) - datetime.min if type(cell) is time else cell for cell in column]
    if any(type(cell) is not timedelta and format_sheet_cell(cell) not in NUMERIC_MISSING_MARKERS for cell in column):
        return to_cells(column)
    return np.array([cell if type(cell) is timedelta else None for cell in column], "m8[us]")


def _separate_dates_from_times(column: list[Any]) -> list[Any]:
    """Return `column` with only times or only dates. calamine returns a time below the serial 1, and a date above it.

    In a column of times, a cell past midnight is a date near the epoch. In a column of dates, the serial 0 is missing.
    """
    if any(isinstance(cell, date) and cell.year > _LAST_EPOCH_YEAR for cell in column):
        return [None if cell == time.min else cell for cell in column]
    return [cell.time() if type(cell) is datetime else time.min if type(cell) is date else cell for cell in column]
