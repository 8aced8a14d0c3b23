"""The reader for one sheet of a workbook. Numeric and date cells keep their spreadsheet types."""

import logging
import zipfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import python_calamine as calamine

from nntrain.errors import DataError
from nntrain.io.data_rows import DataRowSelector
from nntrain.io.header_detection import (
    MAX_MATCHED_NAMES,
    MAX_PREAMBLE_ROWS,
    TableLayout,
    detect_layout,
    find_row_with_names,
    warn_about_empty_rows,
)
from nntrain.io.merged_cells import MergedCells, Position
from nntrain.io.read_options import ReadOptions
from nntrain.io.sample_rows import Row
from nntrain.io.sheet_cells import convert_column, format_sheet_cell, is_blank, pad_integers
from nntrain.io.table import Table, format_names, quote_text
from nntrain.io.xlsx_archive import EXPORT_HINT, check_workbook_size, find_padded_cells, find_uncalculated_cells

log = logging.getLogger("nntrain")

_SAMPLE_ROW_COUNT = 120


def read_workbook(file: IO[bytes], origin: str, options: ReadOptions, expected_names: Sequence[str]) -> Table:
    """Read the sheet `options.sheet` of `file`, or by default the sheet that best matches `expected_names`."""
    archive = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
    if archive:
        check_workbook_size(archive, origin)
    is_ods = archive is not None and "content.xml" in archive.namelist()  # calamine reads no merged ranges from it
    has_merged_cells = options.fill_merged_cells and not is_ods
    file.seek(0)
    try:
        workbook = calamine.CalamineWorkbook.from_filelike(file)
        load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=has_merged_cells)
        sheet = _select_sheet(workbook, load_sheet, origin, options.sheet, expected_names)
        rows = sheet.to_python(preserve_errors=True)
        uncalculated_cells = find_uncalculated_cells(archive, sheet.name) if archive else []
        digit_counts = find_padded_cells(archive, sheet.name) if archive and options.detect_codes else {}
    except (calamine.CalamineError, ParseError) as error:
        raise DataError(f"{origin} cannot be read as a workbook ({error})", hint=EXPORT_HINT) from None
    origin = f"{origin}, sheet {quote_text(sheet.name)}"
    start = sheet.start or (0, 0)
    pad_integers(rows, digit_counts, start)
    merged_cells = MergedCells(rows, sheet.merged_cell_ranges if has_merged_cells else (), start)
    if options.header is not False and not options.header_rows:
        merged_cells.flatten_header()
    merged_cells.fill_down()
    layout = detect_layout(_format_rows(rows[:_SAMPLE_ROW_COUNT]), origin, options, expected_names)

    def build_table(row_indices: list[int]) -> Table:
        data_rows = [rows[index] for index in row_indices]
        columns = {
            name: convert_column(list(map(itemgetter(index), data_rows)), options.decimal)
            for index, name in enumerate(layout.names)
        }
        return Table(
            origin,
            columns,
            lambda row_index: f"row {start[0] + row_indices[row_index] + 1}",
            has_header=layout.has_header,
            duplicate_names=layout.duplicate_names,
        )

    row_indices = _find_nonempty_rows(rows, layout, origin)
    if options.skip_rows == "auto" and (caption_rows := merged_cells.caption_rows.intersection(row_indices)):
        message = "%s: skipped %s merged heading(s), starting with row %d; if they are data, set data.skip_rows to none"
        log.warning(message, origin, f"{len(caption_rows):,}", start[0] + min(caption_rows) + 1)
        row_indices = [index for index in row_indices if index not in caption_rows]
    table = build_table(row_indices)
    selector = DataRowSelector(layout, options)
    data_indices = selector.select_rows(table)
    selector.log_skipped_rows(origin)
    if data_indices is not None:
        row_indices = [row_indices[index] for index in data_indices]
    # Ranges are filled across only now, so that the label of a total row stays out of the numeric columns.
    if merged_cells.fill_across() or data_indices is not None:
        table = build_table(row_indices)  # the text in a skipped row may have changed the type of its column
    if uncalculated_cells:
        positions = [(row - start[0], column - start[1]) for row, column in uncalculated_cells]
        table.uncalculated_rows = _locate_uncalculated_cells(positions, row_indices, layout.names)
    return table


def _find_nonempty_rows(rows: list[list[Any]], layout: TableLayout, origin: str) -> list[int]:
    """Return the indices of the non-empty `rows` below the header. In a single column, a blank is a missing value."""
    row_indices = [index for index in range(layout.first_data_row, len(rows)) if not all(map(is_blank, rows[index]))]
    data_range = range(layout.first_data_row, row_indices[-1] + 1 if row_indices else 0)
    if len(layout.names) == 1:
        return list(data_range)
    warn_about_empty_rows(origin, len(data_range) - len(row_indices))
    return row_indices


def _locate_uncalculated_cells(positions: list[Position], row_indices: list[int], names: list[str]) -> dict[str, int]:
    """Return, by column name, the index in `row_indices` of the first of `positions` in that column."""
    table_rows = {sheet_row: table_row for table_row, sheet_row in enumerate(row_indices)}
    return {
        names[column]: table_rows[row]
        for row, column in reversed(positions)
        if row in table_rows and column in range(len(names))
    }


def _format_rows(rows: Iterable[Sequence[Any]]) -> list[Row]:
    return [list(map(format_sheet_cell, row)) for row in rows]


def _select_sheet(
    workbook: Any,
    load_sheet: Callable[[str], Any],
    origin: str,
    requested_sheet: str | int | None,
    expected_names: Sequence[str],
) -> Any:
    """Return `requested_sheet` (a name or one-based index), or the visible sheet with the highest `_score_sheet`."""
    names = workbook.sheet_names
    if requested_sheet is not None:
        key = str(requested_sheet)
        name_by_key = {str(number): name for number, name in enumerate(names, 1)} | {name: name for name in names}
        if key not in name_by_key:
            raise DataError(
                f"{origin} has no sheet {quote_text(key)}", hint=f"set data.sheet to one of {format_names(names)}"
            )
        return load_sheet(name_by_key[key])
    visible_names = [
        metadata.name for metadata in workbook.sheets_metadata if metadata.visible == calamine.SheetVisibleEnum.Visible
    ]
    sheets = [sheet for sheet in map(load_sheet, visible_names or names) if sheet.height]
    if not sheets:
        raise DataError(f"{origin} is empty", hint="export the data again")
    if len(sheets) > 1:
        scores = [_score_sheet(sheet, expected_names) for sheet in sheets]
        sheets = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
        if len(sheets) > 1:
            candidates = format_names(sheet.name for sheet in sheets)
            raise DataError(
                f"{origin} has multiple candidate sheets: {candidates}", hint="set data.sheet to one of them"
            )
        log.info("%s: reading the sheet %s", origin, quote_text(sheets[0].name))
    return sheets[0]


def _score_sheet(sheet: Any, expected_names: Sequence[str]) -> tuple[int, bool]:
    """Return the number of `expected_names` in the header of `sheet`, and a tie-breaker that favors data sheets.

    The tie-breaker is true if the header is in the first 10 rows and the sheet has more than 10 rows.
    """
    rows = _format_rows(islice(sheet.iter_rows(), MAX_PREAMBLE_ROWS))
    header_index = find_row_with_names(rows, expected_names)
    if header_index is None:
        return 0, False
    header = rows[header_index]
    match_count = sum(find_row_with_names([header], [name]) is not None for name in expected_names[:MAX_MATCHED_NAMES])
    return match_count, header_index < 10 < len(rows)
