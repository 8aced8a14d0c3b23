"""The parser for the chunks of a delimited text file, which maps each row to its line number."""

import re
import signal
from collections.abc import Collection
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.arrow import ArrowArray, compute_blank_mask, from_numpy, iter_string_bytes
from nntrain.io.cells import Cells, TextColumn, normalize_cell
from nntrain.io.csv_dialect import Dialect, Record
from nntrain.io.footnotes import may_be_footnote
from nntrain.io.header_detection import MAX_PREAMBLE_ROWS, TableLayout
from nntrain.io.limits import MAX_ROW_BYTES
from nntrain.io.repeated_headers import is_header, is_repeated_title, may_be_title
from nntrain.io.sample_rows import Row, is_comment, is_horizontal_rule
from nntrain.io.table import Table

_MIN_HEAD_LINE_COUNT = 4
_ARROW_BLOCK_BYTES = 1 << 20
_COUNT_BLOCK_BYTES = 1 << 18  # the mask of a block stays in the CPU cache
_WIDE_TABLE_COLUMN_COUNT = 1000
_DECIMAL_POINT_DELIMITERS = (",", "\t", "|")  # with a semicolon, 1.349 may be an integer
_LINE_PATTERN = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")

# While it parses CSV, Arrow replaces the process's signal handlers, and loses a signal that arrives near the end.
if callable(signal.getsignal(signal.SIGTERM)):
    pa.enable_signal_handlers(False)


def find_line_offset(text: bytes, line_count: int, max_bytes: int | None = None) -> int:
    """Return the byte offset after the first `line_count` lines of `text`.

    With `max_bytes`, stop at the first line end beyond that offset, but not before `_MIN_HEAD_LINE_COUNT` lines.
    """
    offset = 0
    for line_index in range(line_count):
        line = _LINE_PATTERN.match(text, offset)
        if line is None or (max_bytes and offset > max_bytes and line_index >= _MIN_HEAD_LINE_COUNT):
            break
        offset = line.end()
    return offset


def count_lines(text: bytes) -> int:
    """Count the LF, CRLF and CR line terminators in `text`."""
    codes = np.frombuffer(text, np.uint8)
    blocks = (codes[start : start + _COUNT_BLOCK_BYTES] for start in range(0, len(codes), _COUNT_BLOCK_BYTES))
    line_count = sum(int(np.count_nonzero(block == ord("\n"))) for block in blocks)
    if b"\r" in text:
        line_count += int(np.count_nonzero((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))))
        if text.endswith(b"\r"):
            line_count += 1
    return line_count


def make_unclosed_quote_error(origin: str, line_index: int) -> DataError:
    return DataError(
        f"{origin}: line {line_index + 1} opens a quote that is not closed", hint="close or remove the quote"
    )


def _should_skip_row(cells: Row, column_count: int) -> bool:
    """Return whether `cells` is an empty row, or a comment, rule or code fence without `column_count` cells.

    In a single-column table, a blank line is a missing value and is not skipped.
    """
    if not any(cell.strip().strip("\x1a") for cell in cells):
        return column_count > 1 or len(cells) > 1
    return len(cells) != column_count and (is_comment(cells) or is_horizontal_rule(cells) or cells[0].startswith("```"))


class ChunkParser:
    """A parser for consecutive chunks. Lines whose meaning depends on the next chunk are deferred to it.

    The `number_columns` of a regular chunk other than the last are float64 arrays. All other columns are text.
    """

    def __init__(
        self, origin: str, dialect: Dialect, layout: TableLayout, line_index: int, number_columns: Collection[str] = ()
    ) -> None:
        self.origin = origin
        self.dialect = dialect
        self.layout = layout
        self.names = layout.names
        self.line_index = line_index  # the zero-based index of the first line of the next chunk
        self.deferred_text = b""
        self.title_line_count = 0  # the skipped titles and footnotes that have another cell count
        self.empty_row_count = 0
        self.interior_empty_row_count = 0  # the empty rows that precede the last non-empty row
        may_parse_numbers = layout.has_header and dialect.delimiter in _DECIMAL_POINT_DELIMITERS
        self._is_number = np.array([may_parse_numbers and name in number_columns for name in self.names], bool)

    def parse_chunk(self, text: bytes, is_last: bool) -> Table:
        text = self.dialect.normalize_text(self.deferred_text + text)
        self.deferred_text = b""
        if self._is_number.any() and not is_last:
            from nntrain.io.csv_kernel import try_split_chunk

            line_count = count_lines(text)
            if typed_columns := try_split_chunk(text, line_count, self.dialect.delimiter, self._is_number):
                self.interior_empty_row_count = self.empty_row_count
                return self._build_table(typed_columns, text, line_count)
        if is_last and len(self.names) == 1:  # trailing blank lines of a single column are not missing values
            text = text.rstrip(b" \t\r\n\x1a") + b"\n" if text.strip() else b""
        columns = self._parse_columns(text)
        if columns is None or (b'"' in text and _has_multiline_cell(columns)):
            text = self._validate_rows(text, is_last)
            columns = self._parse_columns(text, is_validated=True)
        assert columns is not None
        if len(columns) > 1:
            columns = self._drop_empty_rows(columns)
        return self._build_table(list(map(TextColumn, columns)), text, count_lines(text))

    def _build_table(self, columns: list[Cells], text: bytes, line_count: int) -> Table:
        """Return the table of `columns`, which were parsed from the `line_count` lines of `text`."""
        # If each line is one row, `_locate_row` does not require `text`, so its memory can be freed.
        retained_text = text if len(columns[0]) != line_count else None
        locate_row = partial(_locate_row, self.dialect, retained_text, self.line_index, len(self.names))
        self.line_index += line_count
        return Table(
            self.origin,
            dict(zip(self.names, columns, strict=True)),
            locate_row,
            has_header=self.layout.has_header,
            duplicate_names=self.layout.duplicate_names,
            separator=self.dialect.separator,
        )

    def _drop_empty_rows(self, columns: list[ArrowArray]) -> list[ArrowArray]:
        is_nonempty = _compute_nonempty_row_mask(columns)
        self.empty_row_count += int(np.count_nonzero(~is_nonempty))
        if is_nonempty.any():
            trailing_empty_count = int(is_nonempty[::-1].argmax())
            self.interior_empty_row_count = self.empty_row_count - trailing_empty_count
        return columns if is_nonempty.all() else [column.filter(from_numpy(is_nonempty)) for column in columns]

    def _parse_columns(self, text: bytes, is_validated: bool = False) -> list[ArrowArray] | None:
        """Parse `text` with Arrow, or return None if a row exceeds the block size or has an invalid cell count.

        With `is_validated`, rows with another cell count are skipped, and `text` is parsed as one block.
        """
        column_count = len(self.names)

        def handle_invalid_row(row: Any) -> str:
            should_skip = is_validated or _should_skip_row(row.text.split(self.dialect.delimiter), column_count)
            return "skip" if should_skip else "error"

        names = [str(index) for index in range(column_count)]
        # Arrow fails on a row that is longer than a block.
        is_single_block = is_validated or column_count > _WIDE_TABLE_COLUMN_COUNT
        block_size = len(text) + 1 if is_single_block else _ARROW_BLOCK_BYTES
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(text or b"\n"),
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=block_size + 1, use_threads=len(text) > block_size
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.dialect.delimiter,
                    newlines_in_values=b'"' in text,
                    ignore_empty_lines=column_count > 1 or not text,
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            ).columns
        except pa.ArrowInvalid as error:
            if is_validated:
                raise DataError(f"{self.origin} cannot be parsed as delimited text: {error}") from None
            return None

    def _validate_rows(self, text: bytes, is_last: bool) -> bytes:
        """Validate the quoting and cell counts of `text`, and return `text` without the lines that it defers.

        Only a repeated title, a title above a repeated header and a footnote may have another cell count.
        """
        column_count = len(self.names)
        line_count = count_lines(text)
        titles: list[Record] = []  # valid only if a header follows, or as footnotes at the end of the file
        for record in self.dialect.iter_records(text):
            line_index = self.line_index + record.start_line
            if record.has_unclosed_quote:
                offset = find_line_offset(text, record.start_line)
                if is_last or record.end_line < line_count or len(text) - offset > MAX_ROW_BYTES:
                    raise make_unclosed_quote_error(self.origin, line_index)
                return self._defer_lines(text, (titles or [record])[0].start_line)
            if (titles or len(record.cells) != column_count) and not _should_skip_row(record.cells, column_count):
                self._validate_title(record, titles)
        if titles and not is_last:
            return self._defer_lines(text, titles[0].start_line)
        if titles and not may_be_footnote(list(map(normalize_cell, titles[0].cells))):
            raise self._make_cell_count_error(titles[0])
        self.title_line_count += len(titles)
        return text

    def _validate_title(self, record: Record, titles: list[Record]) -> None:
        """Add `record` to the pending `titles`, accept them if `record` is a header, or else raise a `DataError`."""
        row = list(map(normalize_cell, record.cells))
        if len(row) == len(self.names) and is_header(row, self.layout):
            self.title_line_count += len(titles)
            titles.clear()
        elif is_repeated_title(row, self.layout) and not titles:
            self.title_line_count += 1
        elif len(titles) < MAX_PREAMBLE_ROWS and (
            may_be_title(row, self.layout) or is_repeated_title(row, self.layout) or may_be_footnote(row)
        ):
            titles.append(record)
        else:
            raise self._make_cell_count_error((titles or [record])[0])

    def _defer_lines(self, text: bytes, first_line: int) -> bytes:
        offset = find_line_offset(text, first_line)
        self.deferred_text = text[offset:]
        return text[:offset]

    def _make_cell_count_error(self, record: Record) -> DataError:
        return DataError(
            f"{self.origin}: line {self.line_index + record.start_line + 1} has {len(record.cells)} cell(s), but the "
            f"table has {len(self.names)} columns",
            hint="fix the line, and quote any cell that contains the separator",
        )


def _has_multiline_cell(columns: list[ArrowArray]) -> bool:
    """Return whether a cell of `columns` contains a line break, which may indicate an unclosed quote."""
    return any(
        codes.min() <= ord("\r") and ((codes == ord("\n")) | (codes == ord("\r"))).any()
        for column in columns
        for codes in iter_string_bytes(column)
    )


def _compute_nonempty_row_mask(columns: list[ArrowArray]) -> Array:
    empty_indices = np.flatnonzero(compute_blank_mask(columns[0]))
    for column in columns[1:]:
        if len(empty_indices):
            empty_indices = empty_indices[compute_blank_mask(column.take(from_numpy(empty_indices)))]
    is_nonempty = np.ones(len(columns[0]), bool)
    is_nonempty[empty_indices] = False
    return is_nonempty


def _locate_row(dialect: Dialect, text: bytes | None, first_line: int, column_count: int, row_index: int) -> str:
    """Return "line N" for `row_index` of a chunk that starts at `first_line`. `text` is None if each line is a row."""
    if text is None:
        return f"line {first_line + row_index + 1}"
    records = (
        record
        for record in dialect.iter_records(text)
        if len(record.cells or [""]) == column_count and not _should_skip_row(record.cells, column_count)
    )
    record = next(islice(records, row_index, None))
    return f"line {first_line + record.start_line + 1}"
