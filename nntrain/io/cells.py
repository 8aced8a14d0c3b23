"""Columns before type inference: unparsed strings, or arrays that already have a dtype."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nntrain.dataset import Array, find_unique

# Missing-value markers in a column of any type.
MISSING_MARKERS = frozenset({"", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "\\N"})
# Missing-value markers in a numeric or date column, where the additional strings cannot be category labels.
NUMERIC_MISSING_MARKERS = MISSING_MARKERS | {
    *("na", "Na", "N/a", "n.a.", "N.A.", "NAN", "-nan", "NaT", "Null", "None", "none", "NONE", "nil", "missing"),
    *("Missing", "MISSING", ".", "..", "-", "--", "\N{EN DASH}", "\N{EM DASH}"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
}
ZERO_WIDTH_CHARACTERS = "\0\ufeff\u200b"

_MISSING_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")  # by name, to import no pandas or numpy.ma
_CHUNK_SIZE = 1 << 20
_SAMPLE_RUN_LENGTH = 20


def normalize_cell(cell: str) -> str:
    """Strip whitespace and zero-width characters from `cell`, and convert it to Unicode NFC."""
    cell = cell.strip().strip(ZERO_WIDTH_CHARACTERS)
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell)


def format_cell(value: Any) -> str:
    """Format `value` as a cell of a text file: 3.0 becomes "3", and a missing value becomes ""."""
    if isinstance(value, float):
        return "" if value != value else repr(float(value)).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if type(value).__name__ in _MISSING_TYPE_NAMES else str(value)


@dataclass(frozen=True, eq=False)
class EncodedLabels:
    """A dictionary-encoded string column, in which row `i` has the value `names[codes[i]]`."""

    names: Sequence[str]
    codes: Array

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> EncodedLabels:
        return EncodedLabels(self.names, self.codes[rows])

    def tolist(self) -> list[str]:
        return [self.names[code] for code in self.codes.tolist()]

    def count_occurrences(self) -> Array:
        return count_codes(self.codes, len(self.names))

    def rename_labels(self, names: Sequence[str]) -> EncodedLabels:
        """Return a copy in which label `i` is named `names[i]`. Labels whose new names are equal are merged."""
        merged = encode_labels(names)
        codes = self.codes if len(merged.names) == len(names) else merged.codes[self.codes]
        return EncodedLabels(merged.names, codes)


def count_codes(codes: Array, length: int) -> Array:
    """Return `np.bincount(codes, minlength=length)`, computed in chunks because `bincount` copies to int64."""
    counts = np.zeros(length, np.intp)
    for start in range(0, len(codes), _CHUNK_SIZE):
        counts += np.bincount(codes[start : start + _CHUNK_SIZE], minlength=length)
    return counts


def encode_labels(strings: Sequence[str]) -> EncodedLabels:
    """Dictionary-encode `strings`, assigning codes in order of first occurrence."""
    code_by_name: dict[str, int] = {}
    codes = np.array([code_by_name.setdefault(string, len(code_by_name)) for string in strings], np.int32)
    return EncodedLabels(list(code_by_name), codes)


class TextColumn:
    """A column of unparsed strings.

    `cells` is a list, or an Arrow string array without nulls. Encoding a list as labels does not import pyarrow.
    `is_formatted` is set if the source holds other values than strings, such as booleans or very large integers.
    """

    def __init__(self, cells: Any, is_formatted: bool = False) -> None:
        self.cells = cells
        self.is_formatted = is_formatted

    @staticmethod
    def from_labels(labels: EncodedLabels) -> TextColumn:
        """Wrap `labels` in an Arrow dictionary array, which avoids copying a string for each row."""
        import pyarrow as pa

        from nntrain.io.arrow import from_numpy, from_strings

        return TextColumn(pa.DictionaryArray.from_arrays(from_numpy(labels.codes), from_strings(labels.names)))

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, row_indices: Array) -> TextColumn:
        if isinstance(self.cells, list):
            return TextColumn([self.cells[index] for index in row_indices.tolist()])
        from nntrain.io.arrow import from_numpy

        return TextColumn(self.cells.take(from_numpy(row_indices)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.tolist(), dtype or object)

    def tolist(self) -> list[str]:
        """Return the cells after `normalize_cell`."""
        cells = self.cells if isinstance(self.cells, list) else self.cells.to_pylist()
        return [normalize_cell(cell) for cell in cells]

    @cached_property
    def sample(self) -> list[str]:
        """Up to 60 normalized cells: 20 consecutive rows each from the start, the middle and the end of the column."""
        length = _SAMPLE_RUN_LENGTH
        if len(self) <= 3 * length:
            return self.tolist()
        starts = (0, len(self) // 2 - length // 2, len(self) - length)
        return [cell for start in starts for cell in TextColumn(self.cells[start : start + length]).tolist()]

    @cached_property
    def arrow(self) -> Any:
        """The cells as an Arrow string array."""
        from nntrain.io.arrow import from_strings

        if isinstance(self.cells, list):
            return from_strings(self.cells)
        is_dictionary_array = hasattr(self.cells, "indices")
        return self.cells.cast("string") if is_dictionary_array else self.cells

    @cached_property
    def dictionary(self) -> tuple[TextColumn, Array]:
        """The dictionary encoding: the unique cells, and each row's index into them."""
        if isinstance(self.cells, list) or not len(self):
            labels = encode_labels(self.tolist())
            return TextColumn(labels.names), labels.codes
        import pyarrow as pa

        from nntrain.io.arrow import get_nonempty_chunks, to_numpy

        chunks = get_nonempty_chunks(self.cells.dictionary_encode())
        codes = to_numpy(pa.chunked_array([chunk.indices for chunk in chunks]), np.int32)
        return TextColumn(chunks[-1].dictionary), codes

    @cached_property
    def labels(self) -> EncodedLabels:
        if isinstance(self.cells, list):
            return encode_labels(self.tolist())
        unique_cells, codes = self.dictionary
        return EncodedLabels(unique_cells.cells, codes).rename_labels(unique_cells.tolist())


Cells = TextColumn | Array


def to_labels(cells: Cells) -> EncodedLabels:
    """Dictionary-encode `cells`. For an array, the labels are its sorted unique values after `format_cell`."""
    if isinstance(cells, TextColumn):
        return cells.labels
    if cells.dtype.kind == "m":
        cells = cells.astype("m8[us]")  # `tolist` returns integers for nanoseconds
    unique_values = find_unique(cells)
    # Use the shortest float32 representation, so that 0.1 is not named 0.10000000149.
    values = unique_values.astype(str).astype(float) if unique_values.dtype == np.float32 else unique_values
    codes = np.empty(len(cells), np.int32)
    for start in range(0, len(cells), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        codes[rows] = np.searchsorted(unique_values, cells[rows])
    return EncodedLabels([format_cell(value) for value in values.tolist()], codes)


def get_cell(cells: Cells, row_index: int) -> str:
    """Return the value of `cells` at `row_index` as a string."""
    return to_labels(cells[np.array([row_index])]).tolist()[0]
