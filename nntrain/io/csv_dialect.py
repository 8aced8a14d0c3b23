"""Separator detection for delimited text, and a record parser that tracks line numbers."""

import _csv
import importlib.util
import io
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from types import ModuleType
from typing import NamedTuple

import numpy as np

from nntrain.io.cells import normalize_cell
from nntrain.io.header_detection import find_row_with_names
from nntrain.io.limits import MAX_COLUMNS, MAX_ROW_BYTES, check_column_count
from nntrain.io.sample_rows import Row, find_modal_width

SAMPLE_ROW_COUNT = 120
_SCORED_ROW_COUNT = 70
_SINGLE_COLUMN_SCORE = 0.4
_CANDIDATE_SEPARATORS = ("\t", ";", ",", "|", " ", "  ")
_SINGLE_COLUMN_SEPARATOR = "\x1f"  # not expected in text, so the cells may contain any candidate separator
_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}
_WHITESPACE_CELL_PATTERNS = {" ": rb'"(?:[^"]|"")*"|\S+', "  ": rb"\S+(?: \S+)*"}
_WHITESPACE_TO_TABS = bytes.maketrans(b" \v\f", b"\t\t\t")
_TAB = ord("\t")
_LINE_FEED = ord("\n")


@cache
def _load_csv_parser() -> ModuleType:
    """Return a private instance of the `_csv` extension module that accepts fields of over `MAX_ROW_BYTES`.

    The field size limit is per module instance, so the limit of the `csv` module that other code uses is unaffected.
    """
    spec = _csv.__spec__
    assert spec is not None
    assert spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(4 * MAX_ROW_BYTES)
    return parser


class Record(NamedTuple):
    """A parsed row that occupies the zero-based lines [`start_line`, `end_line`)."""

    cells: Row
    start_line: int
    end_line: int
    has_unclosed_quote: bool = False


class Dialect(NamedTuple):
    """The syntax of a delimited file.

    `separator` is one character, except that " " means any run of whitespace and "  " a run of two or more spaces.
    `has_padded_quotes` indicates spaces between a quoted cell and the separator.
    """

    separator: str
    has_padded_quotes: bool = False

    @property
    def is_whitespace_separated(self) -> bool:
        return self.separator in _WHITESPACE_CELL_PATTERNS

    @property
    def delimiter(self) -> str:
        """The delimiter in the output of `normalize_text`."""
        return "\t" if self.is_whitespace_separated else self.separator

    @property
    def score_penalty(self) -> float:
        """The detection penalty for whitespace separators, because spaces also occur inside cells."""
        return 0.01 if self.is_whitespace_separated else 0.0

    def normalize_text(self, text: bytes) -> bytes:
        """Convert `text` to standard CSV syntax with `delimiter` between the cells, preserving line numbers."""
        if self.separator == " " and b'"' not in text:
            return _collapse_whitespace(text)
        if self.is_whitespace_separated:
            find_cells = re.compile(_WHITESPACE_CELL_PATTERNS[self.separator]).findall
            return b"".join(b"\t".join(find_cells(line)) + b"\n" for line in text.splitlines())
        if self.has_padded_quotes:
            separator = re.escape(self.separator.encode())
            return re.sub(rb'(?m)(^|%s) *("(?:[^"]|"")*") *(?=%s|\r|$)' % (separator, separator), rb"\1\2", text)
        return text

    def iter_records(self, text: bytes) -> Iterator[Record]:
        """Parse the normalized `text`. This slow path is used only for the first rows and for locating errors."""
        record_lines: list[str] = []

        def iter_lines() -> Iterator[str]:
            for line in io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""):
                record_lines.append(line)
                yield line

        reader = _load_csv_parser().reader(iter_lines(), delimiter=self.delimiter)
        start_line = 0
        for cells in reader:
            is_multiline = len(record_lines) > 1 or (bool(cells) and cells[-1].endswith(("\n", "\r")))
            has_unclosed_quote = is_multiline and not self._is_well_formed(record_lines)
            yield Record(cells, start_line, reader.line_num, has_unclosed_quote)
            start_line = reader.line_num
            record_lines.clear()

    def _is_well_formed(self, lines: list[str]) -> bool:
        parser = _load_csv_parser()
        try:
            return bool(list(parser.reader(lines, delimiter=self.delimiter, strict=True)))
        except parser.Error:
            return False

    def parse_sample(self, text: bytes, row_count: int = SAMPLE_ROW_COUNT) -> list[Record]:
        """Return the first `row_count` records of the raw `text`, with normalized cells."""
        records = islice(self.iter_records(self.normalize_text(text)), row_count)
        normalize = str.strip if text.isascii() and b"\0" not in text else normalize_cell
        return [
            Record(list(map(normalize, record.cells)), record.start_line, record.end_line, record.has_unclosed_quote)
            for record in records
        ]


def _collapse_whitespace(text: bytes) -> bytes:
    """Strip each line of `text`, and replace each remaining run of whitespace with one tab."""
    if b"\r" in text or not text.endswith(b"\n"):
        text = b"\n".join([*text.splitlines(), b""])
    codes = np.frombuffer(text.translate(_WHITESPACE_TO_TABS), np.uint8)
    keep_mask = codes != _TAB
    keep_mask[1:] |= keep_mask[:-1] & (codes[:-1] != _LINE_FEED)  # keep a tab only if it directly follows a cell
    codes = codes[keep_mask]
    keep_mask = codes != _TAB
    keep_mask[:-1] |= codes[1:] != _LINE_FEED  # drop a tab at the end of a line
    return codes[keep_mask].tobytes()


def detect_dialect(head: bytes, origin: str, separator: str | None, expected_names: Sequence[str]) -> Dialect:
    """Return the dialect with the highest `_score_dialect` on `head`, the first lines of the file `origin`.

    An explicit `separator`, or else an Excel `sep=` line, is the only candidate.
    """
    if len(head) > MAX_COLUMNS:  # check the column count before parsing, which is slow for very long lines
        first_line = (head.strip().splitlines() or [b""])[0]
        separator_count = max(first_line.count(candidate) for candidate in b",;\t|")
        check_column_count(separator_count + 1 if separator_count else len(first_line.split()), origin)
    if not separator and (directive := re.match(rb'"?sep=([ -~\t])"?[\r\n]', head)):
        separator = directive[1].decode()
    if separator:
        dialects = [_build_dialect(_SEPARATOR_ALIASES.get(separator, separator), head)]
    else:
        dialects = [_build_dialect(each, head) for each in _CANDIDATE_SEPARATORS if each.encode() in head]
        dialects.append(Dialect(_SINGLE_COLUMN_SEPARATOR))
    scores = {}
    for dialect in dialects:
        scores[dialect] = _score_dialect(dialect, head, expected_names)
        if scores[dialect] >= (bool(expected_names), 1 - dialect.score_penalty):  # no later candidate can score higher
            break
    return max(scores, key=scores.__getitem__)


def _build_dialect(separator: str, head: bytes) -> Dialect:
    if separator in _WHITESPACE_CELL_PATTERNS:
        return Dialect(separator)
    return Dialect(separator, has_padded_quotes=f'{separator} "'.encode() in head or f'" {separator}'.encode() in head)


def _score_dialect(dialect: Dialect, head: bytes, expected_names: Sequence[str]) -> tuple[bool, float]:
    """Return whether `dialect` finds `expected_names` in `head`, and the fraction of rows that have the modal width."""
    rows = [record.cells for record in dialect.parse_sample(head, _SCORED_ROW_COUNT) if any(record.cells)]
    header_index = find_row_with_names(rows, expected_names)
    has_names = header_index is not None
    rows = rows[header_index:]
    width = find_modal_width(rows)
    if width < 2 or (has_names and len(rows[0]) < 2):
        return has_names and width < 2, _SINGLE_COLUMN_SCORE
    return has_names, sum(len(row) == width for row in rows) / len(rows) - dialect.score_penalty
