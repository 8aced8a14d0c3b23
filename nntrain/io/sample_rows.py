"""Tests on the first rows of a file or sheet, which are lists of normalized cells."""

from collections import Counter
from collections.abc import Sequence

from nntrain.io.cells import NUMERIC_MISSING_MARKERS
from nntrain.io.dates import is_date_string
from nntrain.io.number_affixes import is_numeric_string
from nntrain.io.table import quote_text
from nntrain.patterns import compile_lazily

type Row = list[str]

_TYPE_SAMPLE_ROW_COUNT = 12
_HORIZONTAL_RULE_PATTERN = compile_lazily(r"\+?[-=_*]{3}[-=_*+ ]*")


def quote_row(row: Row) -> str:
    return quote_text(" ".join(filter(None, row)))


def is_comment(row: Row) -> bool:
    return bool(row) and (row[0].startswith(("# ", "##")) or row[0] == "#")


def is_horizontal_rule(row: Row) -> bool:
    return any(row) and all(map(_HORIZONTAL_RULE_PATTERN.fullmatch, filter(None, row)))


def is_number_or_date(cell: str) -> bool:
    return is_numeric_string(cell) or is_date_string(cell)


def find_modal_width(rows: Sequence[Row]) -> int:
    """Return the modal cell count of `rows`, ignoring empty rows and comments. A tie selects the larger count."""
    counts = Counter(len(row) for row in rows if any(row) and not is_comment(row))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_numeric_columns(body: Sequence[Row], width: int) -> list[int]:
    """Return the indices of the columns of `body` in which most non-missing cells are numbers or dates."""
    columns = zip(*(row for row in body[:_TYPE_SAMPLE_ROW_COUNT] if len(row) == width), strict=True)
    non_missing = [[cell for cell in column if cell not in NUMERIC_MISSING_MARKERS] for column in columns]
    return [index for index, cells in enumerate(non_missing) if 2 * sum(map(is_number_or_date, cells)) > len(cells)]


def has_recurring_cell(row: Row, body: Sequence[Row]) -> bool:
    """Return whether a non-empty cell of `row` also occurs in the same column of `body`."""
    return any(cell and cell == other for body_row in body for cell, other in zip(row, body_row, strict=False))
