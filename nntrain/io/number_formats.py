"""Parsing of numeric text with a decimal point or comma, thousands separators, and affixes such as units."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nntrain.dataset import Array
from nntrain.io.arrow import ArrowArray, from_numpy, from_strings, iter_string_bytes, make_string_scalar, to_numpy
from nntrain.io.cells import NUMERIC_MISSING_MARKERS, ZERO_WIDTH_CHARACTERS, TextColumn, count_codes
from nntrain.io.number_affixes import (
    DECIMAL_SEPARATORS,
    DIGITS_PATTERN,
    NUMBER_PATTERNS,
    THOUSANDS_SEPARATORS,
    Affix,
    parse_affix,
)

_PROBE_ROW_COUNT = 20
_MAX_UNPROBED_ROW_COUNT = 500  # a failing cast is slow, so a sample of a longer column is tested first
_LEADING_ZERO_ROW_COUNT = 1000
_ACCOUNTING_ZERO_PATTERN = r"^(\p{Sc}) *-$|^- *(\p{Sc})$"


def _cast_to_float(column: ArrowArray) -> Array | None:
    """Cast the string `column` to float64, or return None if a cell is not a number in Arrow's syntax."""
    try:
        if len(column) > _MAX_UNPROBED_ROW_COUNT:
            column[:_PROBE_ROW_COUNT].cast(pa.float64())
        return to_numpy(column.cast(pa.float64()), np.float64)
    except pa.ArrowInvalid:
        return None


def _encode_templates(cells: ArrowArray) -> tuple[list[str], Array]:
    """Return the templates of `cells`, in which "0" replaces the number, and the index of each cell's template.

    Replacing is slower than matching, so it is skipped for the cells that match the template of the first cell.
    """

    def replace_digits(strings: ArrowArray) -> ArrowArray:
        return pc.replace_substring_regex(strings, DIGITS_PATTERN, "0", max_replacements=1)

    first_template = replace_digits(cells[:1])[0].as_py()
    prefix, digit, suffix = first_template.partition("0")
    is_other = np.ones(len(cells), bool)
    if digit and parse_affix(prefix, suffix):
        is_other = ~to_numpy(pc.match_substring_regex(cells, rf"^\Q{prefix}\E\d(?:[\d.,]*\d)?\Q{suffix}\E$"), bool)
    other_templates, other_codes = TextColumn(replace_digits(cells.filter(from_numpy(is_other)))).dictionary
    codes = np.zeros(len(cells), np.int32)
    codes[is_other] = other_codes + 1
    return [first_template, *other_templates.arrow.to_pylist()], codes


@dataclass(eq=False)
class NumberParser:
    """A parser for the column `text` as numbers with either decimal separator.

    The default missing-value markers and those in `missing` become NaN.
    """

    text: TextColumn
    missing: Sequence[str] = ()

    @cached_property
    def _fast_path_values(self) -> Array | None:
        """The values if every cell casts to a float without normalization, or else None."""
        if len(self.text) > _MAX_UNPROBED_ROW_COUNT and not NUMERIC_MISSING_MARKERS.isdisjoint(self.text.sample):
            return None
        return _cast_to_float(self.text.arrow)

    @cached_property
    def _normalized_cells(self) -> ArrowArray:
        """The cells without whitespace, converted to ASCII where possible, with "nan" for missing values."""
        column = self.text.arrow
        if self._fast_path_values is not None:
            return column
        chunks = list(iter_string_bytes(column))
        has_non_ascii = any(codes.max() > 127 for codes in chunks)
        if has_non_ascii or any(codes.min() <= ord(" ") for codes in chunks):
            column = pc.utf8_trim(pc.utf8_trim_whitespace(column), ZERO_WIDTH_CHARACTERS)
        is_missing = pc.is_in(column, from_strings([*NUMERIC_MISSING_MARKERS, *self.missing]))
        column = pc.if_else(is_missing, make_string_scalar("nan"), column)
        if has_non_ascii:
            column = pc.utf8_trim_whitespace(pc.utf8_normalize(column, "NFKC"))
            column = pc.replace_substring(pc.replace_substring(column, "\N{MINUS SIGN}", "-"), "\u2019", "'")
        return column

    def contains_character(self, character: str) -> bool:
        """Return whether any cell contains `character`, a decimal or thousands separator."""
        if character != "." and self._fast_path_values is not None:  # the fast path accepts no other separator
            return False
        return any((codes == ord(character)).any() for codes in iter_string_bytes(self._normalized_cells))

    def match_pattern(self, pattern: str) -> Array:
        """Return a boolean mask of the normalized cells that contain a match of the regular expression `pattern`."""
        return to_numpy(pc.match_substring_regex(self._normalized_cells, pattern), bool)

    def parse_values(self, decimal: str) -> Array | None:
        """Return the float64 values, or None if any cell is not a number with the separator `decimal`."""
        return self._decimal_point_values if decimal == "." else self._decimal_comma_values

    @cached_property
    def _decimal_point_values(self) -> Array | None:
        values = self._fast_path_values
        if values is None:
            values = _cast_to_float(self._normalized_cells)
        return values if values is not None else self._parse_grouped_digits(".")

    @cached_property
    def _decimal_comma_values(self) -> Array | None:
        column = self._normalized_cells
        if not all(re.match(NUMBER_PATTERNS[","], cell) for cell in column[:_PROBE_ROW_COUNT].to_pylist()):
            return None
        values = None if self.contains_character(".") else _cast_to_float(pc.replace_substring(column, ",", "."))
        return values if values is not None else self._parse_grouped_digits(",")

    def _parse_grouped_digits(self, decimal: str) -> Array | None:
        """Parse cells that may contain thousands separators, or return None if any cell is invalid with `decimal`."""
        column = self._normalized_cells
        for cells in (column[:_PROBE_ROW_COUNT], column):
            if not to_numpy(pc.match_substring_regex(cells, NUMBER_PATTERNS[decimal]), bool).all():
                return None
        for separator in filter(self.contains_character, THOUSANDS_SEPARATORS[decimal]):
            column = pc.replace_substring(column, separator, "")
        return _cast_to_float(pc.replace_substring(column, ",", "."))

    @cached_property
    def decimal_separators(self) -> tuple[str, ...]:
        """The decimal separators with which every cell parses. Integers and "1,234" are valid with both."""
        if self._decimal_point_values is not None and not self.has_separators:
            return DECIMAL_SEPARATORS
        return tuple(decimal for decimal in DECIMAL_SEPARATORS if self.parse_values(decimal) is not None)

    @cached_property
    def has_separators(self) -> bool:
        return self.contains_character(".") or self.contains_character(",")

    @property
    def has_leading_zeros(self) -> bool:
        """Whether an integer among the first or last `_LEADING_ZERO_ROW_COUNT` cells starts with a redundant zero."""
        cells = self.text.arrow
        ends = [
            cells[:_LEADING_ZERO_ROW_COUNT],
            cells[max(_LEADING_ZERO_ROW_COUNT, len(cells) - _LEADING_ZERO_ROW_COUNT) :],
        ]
        return any(to_numpy(pc.match_substring_regex(end, r"^\s*0\d"), bool).any() for end in ends if len(end))

    @cached_property
    def affixed_text(self) -> AffixedText:
        """The cells, each split into its digits and the text around them."""
        cells = self._normalized_cells
        if self.contains_character("-"):
            cells = pc.replace_substring_regex(cells, _ACCOUNTING_ZERO_PATTERN, r"\1\20")
        templates, codes = _encode_templates(cells)
        parts = [template.partition("0") for template in templates]
        affixes = [parse_affix(prefix, suffix) if digit else None for prefix, digit, suffix in parts]
        return AffixedText(cells, affixes, [(prefix, suffix) for prefix, _, suffix in parts], codes)

    def find_invalid_rows(self, decimal: str | None = None) -> Array:
        """Return the indices of the invalid rows for `decimal`. None selects the separator that minimizes them."""
        separators = (decimal,) if decimal else DECIMAL_SEPARATORS
        invalid_rows = (np.flatnonzero(~self.match_pattern(NUMBER_PATTERNS[separator])) for separator in separators)
        return min(invalid_rows, key=len)


@dataclass(eq=False)
class AffixedText:
    """Normalized `cells`, of which row `i` has `affixes[codes[i]]`. That is None if the cell has no valid affix.

    `affix_texts` has the prefix and the suffix from which each of `affixes` was parsed.
    """

    cells: ArrowArray
    affixes: list[Affix | None]
    affix_texts: list[tuple[str, str]]
    codes: Array

    @cached_property
    def affix_counts(self) -> Counter[Affix]:
        """The number of rows that have each affix."""
        counts = Counter[Affix]()
        for affix, count in zip(self.affixes, count_codes(self.codes, len(self.affixes)).tolist(), strict=True):
            if affix is not None:
                counts[affix] += count
        return counts

    def select_rows(self, predicate: Callable[[Affix], bool]) -> Array:
        """Return a mask of the rows whose affix satisfies `predicate`."""
        return np.array([affix is not None and predicate(affix) for affix in self.affixes], bool)[self.codes]

    @cached_property
    def digits(self) -> NumberParser:
        """A parser for the cells without their affixes. A cell whose affix is None is unchanged."""
        data = np.concatenate([np.empty(0, np.uint8), *iter_string_bytes(self.cells)])
        lengths = to_numpy(pc.binary_length(self.cells), np.int32)
        affix_lengths = np.array(
            [
                [len(text.encode()) if affix is not None else 0 for text in texts]
                for affix, texts in zip(self.affixes, self.affix_texts, strict=True)
            ]
        )[self.codes]
        # Each cell is cut into three consecutive strings: its prefix, its digits and its suffix.
        piece_lengths = [affix_lengths[:, 0], lengths - affix_lengths.sum(axis=1), affix_lengths[:, 1]]
        offsets = np.cumulative_sum(np.stack(piece_lengths, axis=1).ravel(), dtype=np.int64, include_initial=True)
        pieces = pa.Array.from_buffers(
            pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        )
        return NumberParser(TextColumn(pieces.take(from_numpy(np.arange(1, len(pieces), 3))).cast(pa.string())))
