"""The chunked reader for delimited text. Cells remain strings, and each skipped data row causes a warning."""

import codecs
import gzip
import logging
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import IO, Any

import pyarrow as pa

from nntrain.errors import DataError
from nntrain.io.cells import Cells, TextColumn
from nntrain.io.csv_dialect import SAMPLE_ROW_COUNT, detect_dialect
from nntrain.io.csv_parser import ChunkParser, count_lines, find_line_offset, make_unclosed_quote_error
from nntrain.io.data_rows import DataRowSelector
from nntrain.io.header_detection import detect_layout, warn_about_empty_rows
from nntrain.io.limits import MAX_ROW_BYTES, check_text_memory
from nntrain.io.read_options import ReadOptions
from nntrain.io.table import Table

log = logging.getLogger("nntrain")

CHUNK_BYTES = 4 << 20
_LONG_LINE_BYTES = 2048
_MAX_CHUNK_MULTIPLIER = 8
_MAX_HEAD_BYTES = 1 << 18
_SEGMENT_CHUNK_COUNT = 2
_GZIP_MAGIC = b"\x1f\x8b"


def read_delimited(
    file: IO[bytes], origin: str, options: ReadOptions, expected_names: Sequence[str], load_all: bool
) -> Iterator[Table]:
    """Yield the data rows of `file` as at least one table, or exactly one with `load_all`. `file` must have `peek`."""
    chunks = _iter_utf8_chunks(file, origin, options.encoding or "utf-8")
    text = next(chunks, b"")
    head = text[: find_line_offset(text, 4 * SAMPLE_ROW_COUNT, max_bytes=_MAX_HEAD_BYTES)]
    if head.count(b"\0") > len(head) / 4:
        raise DataError(
            f"{origin}: line 1 is not UTF-8 text", hint="if the file is UTF-16, set data.encoding to utf-16-le"
        )
    dialect = detect_dialect(head, origin, options.separator, expected_names)
    sample = dialect.parse_sample(head)
    layout = detect_layout([record.cells for record in sample], origin, options, expected_names)
    preamble = sample[: layout.first_data_row]
    for record in preamble:
        if record.has_unclosed_quote:
            raise make_unclosed_quote_error(origin, record.start_line)
    first_data_line = preamble[-1].end_line if preamble else 0
    parser = ChunkParser(origin, dialect, layout, first_data_line, options.number_columns)
    selector = DataRowSelector(layout, options)
    tables = _parse_chunks(parser, chain([text[find_line_offset(text, first_data_line) :]], chunks))
    if load_all or not options.is_prediction:
        tables = _merge_chunks(tables, load_all)
    for table, is_last in tables:
        row_indices = selector.select_rows(table, is_last)
        yield table if row_indices is None else table.take_rows(row_indices)
    selector.log_skipped_rows(origin)
    if parser.title_line_count:
        log.warning("%s: skipped %s title or footnote line(s)", origin, f"{parser.title_line_count:,}")
    warn_about_empty_rows(origin, parser.interior_empty_row_count)


def _parse_chunks(parser: ChunkParser, chunks: Iterator[bytes]) -> Iterator[tuple[Table, bool]]:
    """Yield the table of each of `chunks`, and whether it is the last."""
    text = next(chunks)
    for next_text in chunks:
        yield parser.parse_chunk(text, is_last=False), False
        text = next_text
    yield parser.parse_chunk(text, is_last=True), True


def _merge_chunks(chunks: Iterator[tuple[Table, bool]], load_all: bool) -> Iterator[tuple[Table, bool]]:
    """Concatenate all `chunks` if `load_all`, or else a few at a time, so that a total is with its terms."""
    tables: list[Table] = []
    text_bytes = 0
    for table, _ in chunks:
        tables.append(table)
        if load_all:
            columns: list[Any] = list(table.columns.values())
            text_bytes += sum(cells.arrow.get_total_buffer_size() for cells in columns)
            check_text_memory(text_bytes, table.origin)
        elif len(tables) == 2 * _SEGMENT_CHUNK_COUNT:
            yield _concatenate_tables(tables[:_SEGMENT_CHUNK_COUNT]), False
            del tables[:_SEGMENT_CHUNK_COUNT]
    yield _concatenate_tables(tables), True


def _concatenate_tables(tables: list[Table]) -> Table:
    """Concatenate `tables`, the consecutive chunks of a text file, without copying their cells."""
    if len(tables) == 1:
        return tables[0]
    row_offsets = list(accumulate(map(len, tables), initial=0))
    row_locators = [table.locate_row for table in tables]

    def locate_row(row_index: int) -> str:
        table_index = bisect_right(row_offsets, row_index) - 1
        locator = row_locators[table_index]
        assert locator is not None
        return locator(row_index - row_offsets[table_index])

    def concatenate_column(name: str) -> Cells:
        columns: list[Any] = [table.columns[name] for table in tables]
        return TextColumn(pa.chunked_array([chunk for column in columns for chunk in column.arrow.chunks], pa.string()))

    return replace(
        tables[0], columns={name: concatenate_column(name) for name in tables[0].columns}, locate_row=locate_row
    )


def _iter_utf8_chunks(file: Any, origin: str, encoding: str) -> Iterator[bytes]:
    """Decompress `file` if it is gzipped, transcode it from `encoding` to UTF-8, and yield chunks of complete lines."""
    if file.peek(2)[:2] == _GZIP_MAGIC:
        file = gzip.GzipFile(fileobj=file)
    decoder = codecs.getincrementaldecoder(encoding)()
    partial_line = b""
    line_count = 0
    read_size = CHUNK_BYTES
    is_eof = False
    while not is_eof:
        try:
            raw = file.read(read_size)
            is_eof = not raw
            if encoding == "utf-8" and raw.isascii() and not decoder.getstate()[0]:
                text = raw
            else:
                text = _remove_byte_order_marks(decoder.decode(raw, final=is_eof)).encode()
        except UnicodeError as error:
            valid_prefix = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise DataError(
                f"{origin}: line {line_count + count_lines(valid_prefix) + 1} is not {encoding} text",
                hint="save the file as UTF-8, or set data.encoding to its encoding, such as cp1252 or utf-16",
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(
                f"{origin} is a corrupt gzip file ({error})", hint="copy or compress the file again"
            ) from None
        if is_eof or not file.peek(1):
            text = partial_line + text
            chunk = text if text.endswith(b"\n") or not text else text + b"\n"
            partial_line = b""
        else:
            # A trailing carriage return is deferred to the next chunk, because a line feed may follow it.
            last_line_feed = text.rfind(b"\n")
            end = max(last_line_feed, text.rfind(b"\r", last_line_feed + 1, -1)) + 1
            chunk = partial_line + memoryview(text)[:end] if end else b""
            partial_line = text[end:] if end else partial_line + text
        if len(partial_line) > MAX_ROW_BYTES:
            raise DataError(
                f"{origin}: line {line_count + 1} exceeds the limit of {MAX_ROW_BYTES >> 20} MB",
                hint="check that the file is delimited text",
            )
        if chunk:
            yield chunk
            chunk_line_count = count_lines(chunk)
            line_count += chunk_line_count
            # Each column of each chunk has a fixed overhead, so the chunk size grows with the line length.
            mean_line_bytes = len(chunk) // chunk_line_count
            read_size = CHUNK_BYTES * min(1 + mean_line_bytes // _LONG_LINE_BYTES, _MAX_CHUNK_MULTIPLIER)


def _remove_byte_order_marks(text: str) -> str:
    """Remove the byte-order marks at the starts of lines: concatenated files have one before each header."""
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
