"""The writer for CSV and JSON Lines. Numbers round-trip exactly, and CSV text is escaped against formula injection."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nntrain.dataset import Array
from nntrain.io.arrow import (
    ArrowArray,
    StoredColumn,
    from_numpy,
    from_strings,
    iter_string_bytes,
    make_string_scalar,
    to_numpy,
)
from nntrain.io.atomic_write import start_writeback
from nntrain.io.cells import EncodedLabels, TextColumn, encode_labels, format_cell, to_labels
from nntrain.io.prefetch import parallel_map
from nntrain.resources import get_core_count

# A spreadsheet evaluates a cell that starts with one of these characters, unless the cell is a number or only signs.
_FORMULA_PATTERN = r"^[\s]*[=+\-@＝＋－＠]"  # noqa: RUF001
_LITERAL_PATTERN = r"^(?:[+\-]?[$€£]?(?:\d[\d.,' ]*|[.,]\d+)(?:[eE][+\-]?\d+)?%?|[+\-/]+|[+\-]inf|[=@])$"
_CSV_SPECIAL_PATTERN = r'[",;\t\r\n]'
_CONTROL_PATTERN = r"[\x00-\x1f\x7f-\x9f]"
_ZERO_FRACTION_PATTERN = r"\.0+($|[Z+\-])"  # of the seconds of a time
# Arrow writes floats from 1e10 with an exponent. Integers up to 1e21 may be identifiers, and are written in full.
_MIN_EXPONENT_VALUE = 1e10
_MAX_POSITIONAL_VALUE = 1e21
_CHUNK_ROW_COUNT = 1 << 14
_MAX_THREADS = 8
_MIN_KERNEL_VALUES = 1 << 15  # in the table so far; fewer values are formatted in less time than loading a kernel takes


def write_table(stream: IO[bytes], batches: Iterable[Mapping[str, Any]], format: str = "csv") -> None:
    """Write `batches` to `stream` in `format`, which is "csv" or "jsonl".

    Every batch maps the same column names to arrays, or to `EncodedLabels`, `TextColumn` or `StoredColumn` objects.
    Formatting numbers is slower than predicting them, so worker threads format while the next batch is produced.
    """
    formatter = _TableFormatter(format, stream.isatty())
    thread_count = min(get_core_count(), _MAX_THREADS)
    for lines in parallel_map(formatter.format_lines, formatter.iter_chunks(batches), thread_count):
        start_writeback(stream, sum(stream.write(codes.data) for codes in iter_string_bytes(lines)))


class _TableFormatter:
    def __init__(self, output_format: str, is_terminal: bool) -> None:
        self.output_format = output_format
        self.is_terminal = is_terminal
        self._float_count = 0
        self._null_cell = make_string_scalar("null" if output_format == "jsonl" else "")
        self._escape_labels = lru_cache(64)(lambda names: self._escape_text(from_strings(names)))

    def iter_chunks(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield the header if the format is CSV, then `batches` in chunks of at most `_CHUNK_ROW_COUNT` rows."""
        for batch_index, batch in enumerate(batches):
            if self.output_format == "csv" and batch_index == 0:
                header = self._escape_text(from_strings(list(batch)))
                yield {name: header[index : index + 1] for index, name in enumerate(batch)}
            columns = {name: self._prepare_column(column) for name, column in batch.items()}
            row_count = len(next(iter(columns.values())))
            self._float_count += row_count * sum(map(_is_float64, columns.values()))
            for start in range(0, row_count, _CHUNK_ROW_COUNT):
                yield {name: column[start : start + _CHUNK_ROW_COUNT] for name, column in columns.items()}

    def format_lines(self, chunk: dict[str, Any]) -> ArrowArray:
        """Return one newline-terminated string for each row of `chunk`."""
        if self.output_format == "csv":
            return self._format_csv_lines(list(chunk.values()))
        columns = [self._format_cells([column], "") for column in chunk.values()]
        parts: list[Any] = []
        for name, column in zip(chunk, columns, strict=True):
            prefix = ", " if parts else "{"
            parts += [f"{prefix}{json.dumps(name)}: ", column]
        return _join_strings(*parts, "}\n")

    def _format_csv_lines(self, columns: list[Any]) -> ArrowArray:
        *groups, last_group = (list(group) for _, group in groupby(columns, _is_float64))
        return _join_cells([*(self._format_cells(group, "") for group in groups), self._format_cells(last_group, "\n")])

    def _format_cells(self, columns: list[Any], suffix: str) -> ArrowArray:
        """Join each row of `columns` with commas, and append `suffix`. Either all or none of them are float64."""
        if self._float_count >= _MIN_KERNEL_VALUES and _is_float64(columns[0]):
            from nntrain.io.float_cells import try_format_floats

            if (cells := try_format_floats(columns, suffix)) is not None:
                return cells
        *parts, last = (self._format_numbers(part) if isinstance(part, np.ndarray) else part for part in columns)
        return _join_cells([*parts, _join_strings(last, suffix) if suffix else last])

    def _prepare_column(self, column: Any) -> Any:
        """Escape a text `column`, once per unique label. Return a numeric `column` as an array, for `format_lines`."""
        if isinstance(column, TextColumn):
            return self._escape_text(column.arrow)
        if isinstance(column, StoredColumn):
            return self._prepare_stored_column(column.values)
        if not isinstance(column, EncodedLabels):
            column = np.asarray(column)
            if column.dtype.kind in "biuf":
                return column.astype(np.float32) if column.dtype == np.float16 else column
            column = to_labels(column.astype("M8[us]")) if column.dtype.kind == "M" else encode_labels(column.tolist())
        return self._escape_labels(tuple(map(format_cell, column.names))).take(from_numpy(column.codes))

    def _prepare_stored_column(self, values: ArrowArray) -> Any:
        """Format the Arrow array `values` without loss. In JSON, its numbers, booleans and nulls keep their types."""
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        data_type = values.type
        is_null = values.is_null()
        if pa.types.is_floating(data_type):
            numbers = to_numpy(values, np.dtype(f"float{data_type.bit_width}"))
            return self._prepare_column(np.where(to_numpy(is_null, bool), np.nan, numbers))
        cells = _cast_to_strings(values).fill_null(make_string_scalar(""))
        if not (pa.types.is_integer(data_type) or pa.types.is_decimal(data_type) or pa.types.is_boolean(data_type)):
            cells = self._escape_text(cells)
        return pc.if_else(is_null, self._null_cell, cells)

    def _escape_text(self, cells: ArrowArray) -> ArrowArray:
        if self.output_format == "jsonl":
            return _escape_json(cells)
        if self.is_terminal:
            cells = from_strings([_escape_control_characters(cell) for cell in cells.to_pylist()])
        return _escape_csv(cells)

    def _format_numbers(self, values: Array) -> ArrowArray:
        """Format `values` as strings. NaN is an empty cell in CSV, and any non-finite value is null in JSON."""
        cells = from_numpy(values).cast(pa.string())
        if values.dtype.kind != "f":
            return cells
        cells = _expand_large_integers(cells, values)
        is_missing = ~np.isfinite(values) if self.output_format == "jsonl" else np.isnan(values)
        return pc.if_else(from_numpy(is_missing), self._null_cell, cells) if is_missing.any() else cells


def _is_float64(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype == np.float64


def _join_cells(columns: list[ArrowArray]) -> ArrowArray:
    return columns[0] if len(columns) == 1 else _join_strings(*columns, separator=",")


def _expand_large_integers(cells: ArrowArray, values: Array) -> ArrowArray:
    """Return `cells`, the formatted floats `values`, with 4006381333931 in place of 4.006381333931e+12."""
    magnitudes = np.abs(values)
    should_expand = magnitudes >= _MIN_EXPONENT_VALUE
    if not should_expand.any():
        return cells
    should_expand &= (magnitudes < _MAX_POSITIONAL_VALUE) & (values == np.floor(values))
    digits = [np.format_float_positional(value, trim="-") for value in values[should_expand]]
    return pc.replace_with_mask(cells, from_numpy(should_expand), from_strings(digits))


def _cast_to_strings(values: ArrowArray) -> ArrowArray:
    """Format the Arrow array `values` as strings. Bytes that are not UTF-8 become hexadecimal digits."""
    # A cast would omit the unit of a duration, and would expose the storage of an extension type such as a UUID.
    if not (pa.types.is_duration(values.type) or isinstance(values.type, pa.BaseExtensionType)):
        with suppress(pa.ArrowException):
            cells = values.cast(pa.string())
            is_temporal = pa.types.is_temporal(values.type)
            return pc.replace_substring_regex(cells, _ZERO_FRACTION_PATTERN, r"\1") if is_temporal else cells
    return from_strings([value.hex() if isinstance(value, bytes) else str(value) for value in values.to_pylist()])


def _escape_json(cells: ArrowArray) -> ArrowArray:
    if pc.any(pc.match_substring_regex(cells, rf'["\\]|{_CONTROL_PATTERN}')).as_py():
        return from_strings([json.dumps(cell) for cell in cells.to_pylist()])
    return _join_strings('"', cells, '"')


def _escape_csv(cells: ArrowArray) -> ArrowArray:
    """Prefix formulas in `cells` with an apostrophe, and quote cells that contain a separator, quote or line break."""
    has_formula_prefix = pc.match_substring_regex(cells, _FORMULA_PATTERN)
    if pc.any(has_formula_prefix).as_py():
        is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(cells, _LITERAL_PATTERN))
        cells = pc.if_else(is_formula, _join_strings("'", cells), cells)
    should_quote = pc.match_substring_regex(cells, _CSV_SPECIAL_PATTERN)
    if pc.any(should_quote).as_py():
        cells = pc.if_else(should_quote, _join_strings('"', pc.replace_substring(cells, '"', '""'), '"'), cells)
    return cells


def _escape_control_characters(cell: str) -> str:
    return re.sub(_CONTROL_PATTERN, lambda match: repr(match[0])[1:-1], cell)


def _join_strings(*parts: ArrowArray | str, separator: str = "") -> ArrowArray:
    """Join `parts` element-wise with `separator`. A Python string is broadcast to all rows."""
    arguments = (make_string_scalar(part) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*arguments)
