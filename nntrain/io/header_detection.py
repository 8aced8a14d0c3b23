"""Detection of the rows above the data of a file or sheet: title lines and the header."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from nntrain.errors import DataError
from nntrain.io.cells import MISSING_MARKERS, NUMERIC_MISSING_MARKERS
from nntrain.io.extra_header_rows import count_extra_header_rows
from nntrain.io.image_directories import is_image_path
from nntrain.io.limits import check_column_count
from nntrain.io.number_affixes import is_numeric_string
from nntrain.io.read_options import ReadOptions
from nntrain.io.sample_rows import (
    Row,
    find_modal_width,
    find_numeric_columns,
    has_recurring_cell,
    is_comment,
    is_number_or_date,
    quote_row,
)
from nntrain.io.table import find_duplicate_names, generate_column_names, normalize_name

log = logging.getLogger("nntrain")

MAX_PREAMBLE_ROWS = 60
MAX_MATCHED_NAMES = 50


class TableLayout(NamedTuple):
    """The unique column `names`, the index `first_data_row`, and the `duplicate_names` in the original header."""

    names: list[str]
    first_data_row: int
    has_header: bool
    duplicate_names: frozenset[str] = frozenset()
    header: Sequence[str] = ()  # the cells of the header as the file has them
    other_rows: Sequence[Row] = ()  # the other non-empty rows above the data


def detect_layout(rows: list[Row], origin: str, options: ReadOptions, expected_names: Sequence[str]) -> TableLayout:
    """Locate the header and the first data row in `rows`, the normalized first rows of the file `origin`.

    `expected_names` are the column names in the config or the model.
    """
    has_header = options.header
    rows = _uncomment_header(rows)
    nonempty_indices = [index for index, row in enumerate(rows) if any(row)]
    if not nonempty_indices:
        raise DataError(f"{origin} is empty", hint="export the data again")
    check_column_count(find_modal_width(rows), origin)
    start = None if has_header is False else find_row_with_names(rows, expected_names)
    if start is None:
        start = _find_first_table_row(rows, nonempty_indices)
        if has_header is None:
            following_rows = [rows[index] for index in nonempty_indices if index > start]
            has_header = _is_header(rows[start], following_rows, expected_names)
    if preamble := [rows[index] for index in nonempty_indices if index < start]:
        log.info(
            "%s: skipped %d line(s) above the table, starting with %s", origin, len(preamble), quote_row(preamble[0])
        )
    if has_header is False:
        column_count = find_modal_width(rows[start:])
        if not column_count:
            raise DataError(f"{origin} starts with only comment lines", hint="add data rows, or remove the comments")
        return TableLayout(generate_column_names(column_count), start, has_header=False)
    body_indices = [index for index in nonempty_indices if index > start]
    body = [rows[index] for index in body_indices]
    header = _align_header(rows[start], body)
    duplicate_names = frozenset(find_duplicate_names(name for name in header if name))
    first_section = list(takewhile(lambda row: row != rows[start], body))  # up to a repeated header
    extra_row_count = count_extra_header_rows(first_section, origin, options)
    first_data_row = (body_indices[extra_row_count - 1] if extra_row_count else start) + 1
    return TableLayout(
        _deduplicate_names(header),
        first_data_row,
        has_header=True,
        duplicate_names=duplicate_names,
        header=header,
        other_rows=preamble + body[:extra_row_count],
    )


def find_row_with_names(rows: Sequence[Row], expected_names: Sequence[str]) -> int | None:
    """Return the index of the header candidate in `rows` with the most `expected_names`, or None if none matches.

    Ties are broken by the highest count of non-empty cells, then by the lowest index.
    """
    names = {normalize_name(name) for name in expected_names[:MAX_MATCHED_NAMES] if not is_numeric_string(name)}
    if not names:
        return None
    width = find_modal_width(rows)
    scores: dict[int, tuple[int, int]] = {}
    for index, row in enumerate(rows[:MAX_PREAMBLE_ROWS]):
        if is_comment(row) and len(row) != width:
            continue
        text_cells = [cell for cell in row if cell and not is_numeric_string(cell)]
        nonempty_count = sum(map(bool, row))
        match_count = len(names.intersection(map(normalize_name, text_cells)))
        if match_count:
            scores[index] = (match_count, nonempty_count)
        is_table_row = 2 * nonempty_count > len(row) >= width
        has_all_names = match_count == len(names) > 1
        if scores and is_table_row and (has_all_names or not match_count):
            break
    return max(scores, key=scores.__getitem__, default=None)


def _uncomment_header(rows: list[Row]) -> list[Row]:
    """Return `rows` with a comment that directly precedes numeric rows converted to a header, as in `numpy.savetxt`."""
    start = next((index for index, row in enumerate(rows) if not is_comment(row)), 0)
    if not start or not any(rows[start]):
        return rows
    if not all(is_number_or_date(cell) or cell in MISSING_MARKERS for cell in rows[start]):
        return rows
    comment = rows[start - 1]
    names = comment[1:] if comment[0] == "#" else [comment[0].lstrip("# "), *comment[1:]]
    return [*rows[: start - 1], names, *rows[start:]] if len(names) == len(rows[start]) > 1 else rows


def _find_first_table_row(rows: list[Row], nonempty_indices: list[int]) -> int:
    """Return the index in `rows` of the first row after any title lines, which have fewer cells than the table.

    A numeric row with too few cells is treated as data, so that the parser raises an error for it.
    """
    width = find_modal_width(rows)
    min_width = width - 1 if width > 2 else width
    cell_counts = sorted(sum(map(bool, rows[index])) for index in nonempty_indices)
    median_cell_count = cell_counts[len(cell_counts) // 2]
    for index in nonempty_indices[:MAX_PREAMBLE_ROWS]:
        cells = [cell for cell in rows[index] if cell]
        if is_comment(cells) and len(rows[index]) != width:
            continue
        is_wide_enough = 2 * len(cells) > median_cell_count and len(rows[index]) >= min_width
        if is_wide_enough or all(map(is_number_or_date, cells)):
            return index
    return nonempty_indices[0]


def _is_range_index(row: Row) -> bool:
    """Return whether `row` is 0, 1, 2, ... after an optional empty cell: the default column labels of pandas."""
    names = row if row[0] else row[1:]
    return names == [str(index) for index in range(len(names))]


def _is_header(row: Row, body: Sequence[Row], expected_names: Sequence[str]) -> bool:
    if len(row) > 2 and _is_range_index(row):
        return not has_recurring_cell(row, body) or len(row) > 5 or not row[0]
    if all(any(map(is_image_path, cells)) for cells in (row, *body[:1])):
        return False
    has_values = any(map(is_number_or_date, row))
    has_text_above_numbers = any(
        row[index] not in NUMERIC_MISSING_MARKERS and not is_number_or_date(row[index])
        for index in find_numeric_columns(body, len(row))
    )
    if expected_names and all(re.fullmatch(r"column_\d+", name) for name in expected_names):
        return has_text_above_numbers and not has_values
    # This matches numeric names such as years. One name may be absent, because the target is optional.
    has_expected_names = len(set(expected_names) & set(row)) >= max(1, len(expected_names) - 1)
    return has_text_above_numbers or has_expected_names or (not has_values and not has_recurring_cell(row, body))


def _align_header(header: Row, body: Sequence[Row]) -> Row:
    """Resize `header` to the width of `body` if only one has trailing separators, or `body` has R-style row names."""
    width = find_modal_width(body)
    rows = [row for row in body if len(row) == width]
    if width and not any(header[width:]) and not any(cell for row in rows for cell in row[len(header) :]):
        return (header + [""] * width)[:width]
    if width == len(header) + 1 > 2 and len({row[0] for row in rows}) == len(body) > 2:
        return ["row names", *header]
    return header


def _deduplicate_names(header: Row) -> list[str]:
    """Return unique names for `header`: an empty name becomes `column_N`, and a second `x` becomes `x (2)`."""
    unique_names: dict[str, None] = {}
    duplicate_counts = Counter[str]()
    for cell, default_name in zip(header, generate_column_names(len(header)), strict=True):
        base_name = " ".join(cell.splitlines()) or default_name
        name = base_name
        while name in unique_names:
            duplicate_counts[base_name] += 1
            name = f"{base_name} ({duplicate_counts[base_name] + 1})"
        unique_names[name] = None
    return list(unique_names)


def warn_about_empty_rows(origin: str, row_count: int) -> None:
    """Log a warning about `row_count` skipped empty rows, which misalign predictions with the rows of `origin`."""
    if row_count:
        message = "%s: skipped %s empty row(s) inside the table, which shifts the indices of later rows"
        log.warning(message, origin, f"{row_count:,}")
