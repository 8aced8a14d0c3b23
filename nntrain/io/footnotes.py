"""Detection of the rows below the data: footnotes, export stamps and horizontal rules."""

from itertools import islice

import numpy as np

from nntrain.dataset import Array
from nntrain.io.cells import NUMERIC_MISSING_MARKERS, get_cell
from nntrain.io.extra_header_rows import is_caption, is_text_among_numbers
from nntrain.io.sample_rows import Row, is_horizontal_rule
from nntrain.io.table import Table
from nntrain.patterns import compile_lazily

_MAX_FOOTER_ROWS = 30
_CONTEXT_ROW_COUNT = 100
_MARKER_PATTERN = compile_lazily(r"[*†‡©]+ ?[^\W\d]|[^\W\d]+:( |$)")  # "* provisional" or "Source: census"
_PHRASE_PATTERN = compile_lazily(r"(?=.*[^\W\d]{3})(?!.*[;|\t]\d).+ .+")  # but not a data row with another separator


def may_be_footnote(row: Row) -> bool:
    """Return whether `row` is a single phrase, or starts with a footnote marker and may have unquoted separators."""
    first_cell, *other_cells = list(filter(None, row)) or [""]
    return bool(_MARKER_PATTERN.match(first_cell) or (not other_cells and _PHRASE_PATTERN.fullmatch(first_cell)))


def find_footnotes(table: Table, is_prediction: bool) -> Array:
    """Return the indices of the footnotes at the end of `table`, and of the horizontal rules near its end.

    The footnotes are the last rows with only one cell, from the first whose cell is not a value of its column.
    """
    if len(table.columns) < 2:
        return np.empty(0, np.intp)
    leading_cells = {index: _get_leading_cells(table, index) for index in range(len(table))[-_MAX_FOOTER_ROWS:]}
    rule_indices = [
        index
        for index, cells in leading_cells.items()
        if is_horizontal_rule(cells) and is_horizontal_rule(table.get_row(index))
    ]
    data_end = len(table)
    while data_end - 1 in leading_cells and (data_end - 1 in rule_indices or len(leading_cells[data_end - 1]) < 2):
        data_end -= 1
    footnote_indices = (
        index for index in range(data_end, len(table)) if _is_footnote(table, index, data_end, is_prediction)
    )
    footer_start = next(footnote_indices, len(table))
    while footer_start > data_end and not leading_cells[footer_start - 1]:
        footer_start -= 1
    return np.array(sorted({*rule_indices, *range(footer_start, len(table))}), np.intp)


def _get_leading_cells(table: Table, row_index: int) -> Row:
    """Return the first two non-empty cells of the row at `row_index`."""
    return list(islice(filter(None, (get_cell(cells, row_index) for cells in table.columns.values())), 2))


def _is_footnote(table: Table, row_index: int, data_end: int, is_prediction: bool) -> bool:
    """Return whether the only cell of row `row_index` is a phrase unlike its column before row `data_end`."""
    row = table.get_row(row_index)
    if not may_be_footnote(row):
        return False
    cell, column = next(pair for pair in zip(row, table.columns.values(), strict=True) if pair[0])
    cells_above = [get_cell(column, index) for index in range(data_end)[-_CONTEXT_ROW_COUNT:]]
    cells_above = [other for other in cells_above if other not in NUMERIC_MISSING_MARKERS]
    if _MARKER_PATTERN.match(cell):
        return not any(map(_MARKER_PATTERN.match, cells_above))
    if not cells_above:
        return False
    return is_text_among_numbers(cell, cells_above) or (not is_prediction and is_caption(cell, cells_above))
