"""Detection of the rows between the column names and the data: units, question texts or a second level of names."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from nntrain.errors import DataError
from nntrain.io.cells import MISSING_MARKERS, NUMERIC_MISSING_MARKERS
from nntrain.io.dates import is_date_string
from nntrain.io.read_options import ReadOptions
from nntrain.io.sample_rows import Row, find_numeric_columns, has_recurring_cell, is_number_or_date, quote_row
from nntrain.patterns import compile_lazily

log = logging.getLogger("nntrain")

_MAX_EXTRA_ROWS = 3
_MAX_EXAMINED_COLUMNS = 50
_MIN_SAMPLE_ROWS = 20
_UNIT_PLACEHOLDER_PATTERN = compile_lazily(r"[-:]*|\[.*\]|\(.*\)|(?i:units?:?)")
_LEADING_DIGIT_PATTERN = compile_lazily(r"\W{0,3}\d")
_WORD_PATTERN = compile_lazily(r"[^\W\d]{3}")
_CAPTION_PATTERN = compile_lazily(r".+ .+[?:]|.*[\[({].+[\])}]")
# The assumed probabilities that a cell of a data row looks like a header cell, and the limits for their product.
_UNUSUAL_CELL_PROBABILITY = 0.02
_UNUSUAL_BLANK_PROBABILITY = 0.1
_MAX_SKIPPED_PROBABILITY = 5e-4
_MAX_AMBIGUOUS_PROBABILITY = 2e-3


def count_extra_header_rows(body: Sequence[Row], origin: str, options: ReadOptions) -> int:
    """Return how many rows at the start of `body`, the non-empty rows below the column names, are not data."""
    if options.header_rows:
        return min(options.header_rows - 1, len(body))
    if options.skip_rows == "none":
        return 0
    count = int(len(body) > 2 and _is_units_row(body[0], body[1:]))
    if options.skip_rows == "auto":
        while count < min(_MAX_EXTRA_ROWS, len(body) - 2) and _is_header_row(body, count, origin, options):
            count += 1
    for row in body[:count]:
        log.warning(
            "%s: skipped a header row below the column names: %s; if it is data, set data.header_rows to 1",
            origin,
            quote_row(row),
        )
    return count


def _is_units_row(row: Row, body: Sequence[Row]) -> bool:
    """Return whether `row` has text above most numeric columns of `body`, and only placeholders above the others.

    Text above just one of several numeric columns is an invalid value, not a unit.
    """
    if any(map(is_number_or_date, row)) or has_recurring_cell(row, body) or len(row) != len(body[0]):
        return False
    numeric_indices = find_numeric_columns(body, len(row))
    units = [row[index] for index in numeric_indices if row[index] not in MISSING_MARKERS]
    other_cells = [row[index] for index in set(range(len(row))).difference(numeric_indices)]
    if not all(_UNIT_PLACEHOLDER_PATTERN.fullmatch(cell) for cell in other_cells):
        return False
    if any(re.match(r"\W?\d(?!/)", unit) for unit in units):  # a malformed number, but not a unit such as 1/s
        return False
    min_unit_count = max(min(2, len(numeric_indices)), len(numeric_indices) / 2, 1)
    return len(row) > 1 and len(units) >= min_unit_count


def _is_header_row(body: Sequence[Row], index: int, origin: str, options: ReadOptions) -> bool:
    """Return whether no cell of `body[index]` resembles the cells below it. Raise a `DataError` if that is unclear.

    In prediction, a row that can be predicted is data.
    """
    missing_markers = NUMERIC_MISSING_MARKERS.union(options.missing)
    row = body[index]
    if any(is_number_or_date(cell) for cell in row if cell not in missing_markers):
        return False
    rows_below = [other for other in body[index + 1 :] if len(other) == len(row)]
    probability = 1.0
    has_text_among_numbers = False
    has_caption = False
    has_question = False
    unusual_blank_count = 0
    for column, cell in enumerate(row[:_MAX_EXAMINED_COLUMNS]):
        cells_below = [other[column] for other in rows_below if other[column] not in missing_markers]
        unusual_blank_count += not cell and len(cells_below) == len(rows_below)
        if cell in missing_markers or not cells_below:
            continue
        # A further header row may repeat the cell, as when it has no other text for this column.
        if cell in (cells_below[_MAX_EXTRA_ROWS - 1 :] if len(cells_below) >= _MIN_SAMPLE_ROWS else cells_below):
            return False
        data_cells = cells_below[_MAX_EXTRA_ROWS - 1 :] or cells_below
        traits = (is_text_among_numbers(cell, data_cells), is_caption(cell, data_cells))
        has_text_among_numbers |= traits[0]
        has_caption |= traits[1]
        has_question |= traits[1] and _CAPTION_PATTERN.fullmatch(cell) is not None
        singleton_count = sum(count == 1 for count in Counter(cells_below).values())
        new_category_probability = (singleton_count + 1) / (len(cells_below) + 1)  # the Good-Turing estimate
        is_numeric = _has_leading_digits(cells_below)
        probability *= _UNUSUAL_CELL_PROBABILITY ** sum(traits) * (1 if is_numeric else new_category_probability)
    if options.is_prediction and not has_text_among_numbers:
        return False
    if probability < _UNUSUAL_BLANK_PROBABILITY:  # blank cells alone are missing values
        probability *= _UNUSUAL_BLANK_PROBABILITY**unusual_blank_count
    # Long cells alone may be rare answers, such as "prefer not to say".
    if (has_text_among_numbers or has_question) and probability <= _MAX_SKIPPED_PROBABILITY:
        return True
    has_unusual_cell = has_text_among_numbers or has_caption
    if probability <= _MAX_AMBIGUOUS_PROBABILITY and (has_unusual_cell or len(rows_below) >= _MIN_SAMPLE_ROWS):
        raise DataError(
            f"{origin}: the row {quote_row(row)} may be part of the header, because none of its cells occurs below it",
            hint=f"set data.header_rows to {index + 2} to skip it, or to {index + 1} to read it as data",
        )
    return False


def _has_leading_digits(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_LEADING_DIGIT_PATTERN.match(cell)) or is_date_string(cell) for cell in cells) > len(cells)


def is_text_among_numbers(cell: str, data_cells: Sequence[str]) -> bool:
    """Return whether `cell` is text, although `data_cells` are numbers or dates, possibly with units."""
    starts_with_digit = _LEADING_DIGIT_PATTERN.match(cell) is not None
    if all(map(is_number_or_date, data_cells)):
        return _WORD_PATTERN.search(cell) is not None or not starts_with_digit
    return _has_leading_digits(data_cells) and not starts_with_digit


def is_caption(cell: str, data_cells: Sequence[str]) -> bool:
    """Return whether `cell` is a question, has a remark in brackets or is a long phrase, unlike `data_cells`."""
    if _CAPTION_PATTERN.fullmatch(cell) and not any(map(_CAPTION_PATTERN.fullmatch, data_cells)):
        return True
    return cell.count(" ") >= 2 and len(cell) > 2 * max(map(len, data_cells))
