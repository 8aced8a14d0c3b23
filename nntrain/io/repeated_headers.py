"""Detection of headers and titles that recur inside a table, after a page break or in concatenated exports."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.arrow import from_strings, iter_string_bytes, to_numpy
from nntrain.io.cells import Cells, TextColumn, format_cell, to_labels
from nntrain.io.header_detection import TableLayout
from nntrain.io.sample_rows import Row, is_number_or_date, quote_row
from nntrain.io.table import Table, normalize_name
from nntrain.patterns import compile_lazily

_MAX_TITLE_ROWS = 10
_MAX_COMPARED_COLUMNS = 50
_MAX_REORDERED_CANDIDATES = 50
_PAGE_NUMBER_PATTERN = compile_lazily(r"(?i)\W*(page|seite|p[aá]gina)\W*\d+( ?(of|/|von|de|sur|di|van) ?\d+)?\W*")


def _get_template(row: Row) -> list[str]:
    """Return the non-empty cells of `row` without their digits, which differ between the titles of two pages."""
    return [re.sub(r"\d+", "#", cell) for cell in row if cell]


def is_header(row: Row, layout: TableLayout) -> bool:
    """Return whether `row` has the column names of `layout`, up to letter case and word separators."""
    return bool(layout.header) and list(map(normalize_name, filter(None, row))) == list(
        map(normalize_name, filter(None, layout.header))
    )


def is_repeated_title(row: Row, layout: TableLayout) -> bool:
    """Return whether `row` is a page number, or one of the titles of `layout` with any digits."""
    cells = list(filter(None, row))
    if len(cells) == 1 and _PAGE_NUMBER_PATTERN.fullmatch(cells[0]):
        return True
    return not all(map(is_number_or_date, cells)) and _get_template(row) in map(_get_template, layout.other_rows)


def may_be_title(row: Row, layout: TableLayout) -> bool:
    """Return whether `row` is a title, given that a header follows it: it is empty or a few cells of text."""
    cells = list(filter(None, row))
    has_few_cells = len(cells) <= max(1, len(layout.names) // 3) and not any(map(is_number_or_date, cells))
    return has_few_cells and (not cells or bool(layout.other_rows) or any(" " in cell for cell in cells))


def find_repeated_headers(table: Table, layout: TableLayout) -> Array:
    """Return the indices of the rows of `table` that repeat the header of `layout`, or a row that belongs to it."""
    header_indices = _find_copies(table, layout.header)
    _check_column_order(table, layout, header_indices)
    indices = set(header_indices.tolist())
    for row in layout.other_rows[-_MAX_TITLE_ROWS:]:
        indices.update(_find_copies(table, row).tolist())
    for end in [*header_indices.tolist(), len(table)] if len(layout.names) > 1 and indices else []:
        for index in reversed(range(max(end - _MAX_TITLE_ROWS, 0), end)):
            row = table.get_row(index, _MAX_COMPARED_COLUMNS)
            is_title = is_repeated_title(row, layout) or (end < len(table) and may_be_title(row, layout))
            if index not in indices and not is_title:
                break
            indices.add(index)
    return np.array(sorted(indices), np.intp)


def _find_matching_cells(table: Table, name: str, texts: Sequence[str]) -> Array:
    """Return the indices of the rows in which column `name` is one of `texts`, in any usual letter case."""
    cells = table.columns[name]
    if not isinstance(cells, TextColumn):
        return np.empty(0, np.intp)
    min_max_byte = min(max(text.upper().encode()) if text.isascii() else 0x80 for text in texts)
    if all(codes.max() < min_max_byte for codes in iter_string_bytes(cells.arrow)):  # a shortcut for numbers
        return np.empty(0, np.intp)
    spellings = from_strings([convert(text) for text in texts for convert in (str, str.lower, str.upper, str.title)])
    return np.flatnonzero(to_numpy(pc.is_in(pc.utf8_trim_whitespace(cells.arrow), spellings), bool))


def _compute_equality_mask(cells: Cells, text: str) -> Array:
    """Return which `cells` equal `text` under `normalize_name`. Parsed numbers have lost their spelling, as in 2.50."""
    if not isinstance(cells, TextColumn):
        with suppress(ValueError):
            text = format_cell(float(text))
    labels = to_labels(cells)
    return np.array([normalize_name(label) == normalize_name(text) for label in labels.names])[labels.codes]


def _find_copies(table: Table, row: Sequence[str]) -> Array:
    """Return the indices of the rows of `table` that equal `row`, unless its cells are also values of their columns."""
    cell_by_name = dict(zip(table.columns, [*row, *[""] * len(table.columns)][:_MAX_COMPARED_COLUMNS], strict=False))
    text_names = [name for name, cell in cell_by_name.items() if cell and not is_number_or_date(cell)]
    if not text_names:
        return np.empty(0, np.intp)
    indices = _find_matching_cells(table, text_names[0], [cell_by_name[text_names[0]]])
    for name, cell in cell_by_name.items():
        if not len(indices):
            return indices
        indices = indices[_compute_equality_mask(table.columns[name][indices], cell)]
    if len(table.columns) == 1:
        column = table.columns[text_names[0]]
        assert isinstance(column, TextColumn)
        is_value = not any(map(is_number_or_date, column.sample))
    else:
        is_value = all(
            len(_find_matching_cells(table, name, [cell_by_name[name]])) > len(indices) for name in text_names
        )
    return indices[:0] if is_value else indices


def _check_column_order(table: Table, layout: TableLayout, header_indices: Array) -> None:
    """Raise a `DataError` if a row outside `header_indices` is a header with reordered or renamed columns."""
    names = [cell for cell in layout.header if cell and not cell[0].isdigit()]
    if len(names) < 2:
        return
    first_column = layout.names[layout.header.index(names[0])]
    indices = np.setdiff1d(_find_matching_cells(table, first_column, names), header_indices, assume_unique=True)
    if not 0 < len(indices) <= min(_MAX_REORDERED_CANDIDATES, len(table) // 5):
        return
    normalized_names = set(map(normalize_name, names))
    match_counts = [len(normalized_names.intersection(map(normalize_name, table.get_row(index)))) for index in indices]
    if all(2 * count > len(names) for count in match_counts):
        index = int(indices[0])
        raise DataError(
            f"{table.origin}: {table.describe_row(index)} is a header with other columns or another column order than "
            f"the first: {quote_row(table.get_row(index))}",
            hint="export every part of the file with the same columns; if the row is data, set data.skip_rows to none",
        )
