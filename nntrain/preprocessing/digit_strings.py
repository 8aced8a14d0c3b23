"""Distinguishes quantities from codes: "02134" parses as a number but is a code, and "<0.5" is the opposite."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nntrain.io.cells import Cells, TextColumn, format_cell, to_labels
from nntrain.io.durations import parse_duration
from nntrain.io.number_affixes import find_affix, is_numeric_string
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.column_types.base import IDENTIFIER_NAME_PATTERN
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.units import is_symbol

MAX_INVALID_FRACTION = 0.03
MAX_LEVELS = 10  # the distinct values of a column that is categorical whatever its notation
MAX_BANDS = 30  # the same, if the values are intervals such as "18-25" and "65+"
MIN_CODE_FRACTION = 0.1
_SAMPLE_SIZE = 300
_MAX_LENGTH = 60  # of a number or a code. It also bounds the backtracking of the patterns

_CODE_WORD_PATTERN = compile_lazily(
    r"(?<!\bof )(?<!\bper )(?<!\bby )(?<!\bin )(?<!\bnum )(?<!\bn )(?<!\bcount )\b"
    r"(zip|(zip|post|pin|bar|area)?code|postal|plz|cep|fips|geoid|naics|sic|icd|isbn|ean|upc|gtin|sku|ssn|mcc)"
    r"( ?\d+| number| no| nr)?$"
)
_PHONE_WORD_PATTERN = compile_lazily(r"\b(phone|telephone|tel|mobile|fax)( number| no| nr)?$")
_REFERENCE_WORD_PATTERN = compile_lazily(r"\b(version|address|ip|serial|reference|ref|diagnosis|diag)( ?\d+)?$")
_QUANTITY_WORD_PATTERN = compile_lazily(
    r"\b(age|year|month|week|day|date|hour|minute|second|time|period|count|total|amount|price|cost|value|salary|wage|"
    r"income|revenue|sale|budget|balance|population|pop|weight|height|length|distance|size|score|qty|quantity|"
    r"rate|fee|rent|gdp|tuition|mileage|sum|mean|median|avg|average|per|of)s?\b"
)

_NUMBER = r"[.,]?\d+(?:[.,' ]\d+)*"
_AMOUNT = rf"\W?{_NUMBER} ?[^\W\d]*%?"
_QUALIFIER = r"(?i:about|above|approx|below|ca|circa|est|less than|more than|over|under|up to|usd|eur|gbp)\.? ?"
_PREFIXED_DECIMAL = r"[A-Za-z]{1,3} [\d,]+[.,]\d+$"  # an unknown currency, as in "R 156.73"
_BAND_PATTERN = compile_lazily(
    rf"[(\[]?-?{_AMOUNT}(?: ?[-\u2013;] ?|, | to )(?:-?{_AMOUNT}|inf)[)\]]?(?: \w+)?"
    rf"|(?:[<>≤≥]=? ?|{_QUALIFIER}){_AMOUNT}|{_AMOUNT}(?:\+ ?\w*| (?:or|and) \w+)"
    r"|\d{4}/\d\d(?:\d\d)?|\d\d? ?(?i:[ap]m)"  # a season or an hour
)
_CODE_PATTERN = compile_lazily(
    rf"(?!{_QUALIFIER}\W?\d|{_PREFIXED_DECIMAL})\W*[^\W\d].*\d.*"  # a letter before the digits: A12, PC 17599
    r"|\d+[-_/ ]?[A-Z]+[-_/ ]?\d[\w/ -]*|\d+[-_/]?[A-JLN-Z][A-Z]*|\d+-[A-Z]+"  # 2024Q1, 12A, 7590-VHVEG
    r"|(?=[^-]*-?[\da-f]{8}|.*[a-f].*\d.*[a-f])(?=.*[a-df])[\da-f-]{6,}"  # hexadecimal
    r"|\d+\w*(?:,? [A-Z]\w*\.?){2,}.*"  # a street address
    r"|\d+(?:\.\d+){2,}(?<!\.\d\d\d)(?:[-+]\w+)?|\d+(?:\.\d+){3}"  # a version or an IP address
    r"|#\d+|\d+\.[a-z]{3,4}|0\d+[- /]\d+"  # a reference, a file name, or zero-padded groups
    r"|(?!(?:19|20)\d\d\D\d\d?\D)(?=(?:\D*\d){9})(?!\d+ ?- ?\d+$)"  # a phone number, but no date or range
    r"\+?\(?\d+(?:(?:[- .]|\) ?| ?\()\d+)+(?: ?(?:x|ext\.?) ?\d+)?"
)
_DIGIT_FIRST_PATTERN = compile_lazily(rf"\W*(?:{_QUALIFIER}\W*)?\d|{_PREFIXED_DECIMAL}")
_INTEGER_PATTERN = compile_lazily(r"[0-9]+")
_FIVE_DIGIT_PATTERN = compile_lazily(r"[1-9][0-9]{4}(?:\.0)?")


@lru_cache
def split_words(name: str) -> str:
    """Return the lowercase words of the column `name`, separated by spaces: "zip code" for "zipCode" or "ZIP_CODE"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def has_few_levels(distinct_count: int, row_count: int, max_count: int = MAX_LEVELS) -> bool:
    """Return whether `row_count` values repeat at most `max_count` distinct ones, as the levels of a category do."""
    return distinct_count <= 4 or distinct_count <= min(max_count, row_count / 1.5)


# Text that does not parse


def is_unparsed_quantity(parser: ColumnParser, name: str) -> bool:
    """Return whether the text column `name`, which no type parses, holds quantities rather than labels or codes.

    A column of few levels does if nearly all its cells are numbers. Any other does if most of its distinct values are
    numbers in some notation, such as "<0.5", "10-20" or "1/2", unless their form or `name` indicates codes.
    """
    cells = parser.table.columns[name]
    if not isinstance(cells, TextColumn) or _has_identifier_name(name):
        return False
    unique_cells = cells.dictionary[0]
    step = 1 + len(unique_cells) // _SAMPLE_SIZE
    labels = parser.drop_missing_cells(unique_cells[np.arange(0, len(unique_cells), step)].tolist())
    if not any(map(_is_mostly_digits, labels)):
        return False
    labels = list(dict.fromkeys(labels))
    numbers = [label for label in labels if _is_number(label)]
    others = [label for label in labels if not _is_number(label)]
    if step == 1:
        row_counts = dict(zip(cells.labels.names, cells.labels.count_occurrences().tolist(), strict=True))
        row_count = sum(row_counts[label] for label in labels)
        invalid_count = sum(row_counts[label] for label in others)
        if invalid_count == 1 and len(labels) > 3:
            return True
        if has_few_levels(len(labels), row_count, MAX_BANDS) and _are_bands(labels):
            return False
        if invalid_count <= MAX_INVALID_FRACTION * row_count:
            return True
        if has_few_levels(len(labels), row_count):
            return False
    if len(others) >= MIN_CODE_FRACTION * len(labels) and _are_codes(others):
        return 2 * sum(not _INTEGER_PATTERN.fullmatch(number) for number in numbers) > len(labels)
    return 2 * (len(numbers) + sum(map(_is_mostly_digits, others))) > len(labels)


def _is_number(label: str) -> bool:
    """Return whether `label` is a number in a notation that no category uses: plain, with a symbol, or as a clock."""
    if is_numeric_string(label) or (":" in label and parse_duration(label) is not None):
        return True
    affix = find_affix(label[:_MAX_LENGTH])
    return affix is not None and is_symbol(affix.unit)


def _are_codes(labels: Sequence[str]) -> bool:
    """Return whether most `labels` match `_CODE_PATTERN`, or all have one layout such as that of "555-0123"."""
    layouts = {re.sub(r"\d", "0", label) for label in labels}
    if len(layouts) == 1 and (groups := re.fullmatch(r"(0{3,})-(0{4,})", layouts.pop())) and groups[1] != groups[2]:
        return True
    return 2 * sum(_CODE_PATTERN.fullmatch(label[:_MAX_LENGTH]) is not None for label in labels) > len(labels)


def _has_identifier_name(name: str) -> bool:
    words = split_words(name)
    patterns = (_CODE_WORD_PATTERN, _PHONE_WORD_PATTERN, _REFERENCE_WORD_PATTERN)
    return bool(IDENTIFIER_NAME_PATTERN.search(name)) or any(pattern.search(words) for pattern in patterns)


def _are_bands(labels: Sequence[str]) -> bool:
    """Return whether `labels` are intervals and at most `MAX_LEVELS` other values, none of which is a decimal."""
    others = [label for label in labels if not _BAND_PATTERN.fullmatch(label[:_MAX_LENGTH])]
    has_decimals = any(re.search(r"\d[.,]\d", label) for label in others)
    return len(others) < len(labels) and len(others) <= MAX_LEVELS and not has_decimals


def _is_mostly_digits(label: str) -> bool:
    """Return whether `label` starts with a number, and has at most one word more than it has numbers."""
    if len(label) > _MAX_LENGTH or not _DIGIT_FIRST_PATTERN.match(label):
        return False
    return len(re.findall(r"[^\W\d]+", label)) <= len(re.findall(_NUMBER, label)) + 1


# Numbers that are codes


def is_code_column(parser: ColumnParser, name: str) -> bool:
    """Return whether the column `name`, which parses as numbers, holds codes: by its stored type, name or zeros."""
    declared_type = parser.table.declared_types.get(name)
    if declared_type == "category":
        return True
    cells = parser.table.columns[name]
    words = split_words(name)
    if _CODE_WORD_PATTERN.search(words):
        labels = parser.drop_missing_cells(to_labels(cells).names)
        if len(labels) > 2 and (2 * len(labels) <= len(cells) or _get_integer_labels(parser, cells)):
            return True
    if _PHONE_WORD_PATTERN.search(words):
        labels = _get_integer_labels(parser, cells)
        if len(labels) > 2 and len(labels[0]) >= 7:
            return True
    if not isinstance(cells, TextColumn) or not all(
        map(_INTEGER_PATTERN.fullmatch, parser.drop_missing_cells(cells.sample))
    ):
        return False
    is_declared = declared_type == "string" and _is_string_type_deliberate(parser, cells)
    if not is_declared and (_QUANTITY_WORD_PATTERN.search(words) or not parser.get_number_text(name).has_leading_zeros):
        return False
    labels = _get_integer_labels(parser, cells)
    if not labels:
        return False
    has_fixed_width = len(set(map(len, labels))) == 1
    if 2 * len(labels) > len(cells) and len(labels) > 20:  # as a category, the column would be excluded
        return is_declared and has_fixed_width and len(labels[0]) >= 7
    padded_count = sum(len(label) > 1 and label.startswith("0") for label in labels)
    return is_declared or has_fixed_width or padded_count >= MIN_CODE_FRACTION * len(labels)


def _get_integer_labels(parser: ColumnParser, cells: Cells) -> list[str]:
    """Return the distinct values of `cells` as text, or [] unless they are all non-negative integers."""
    labels = [label.removesuffix(".0") for label in parser.drop_missing_cells(to_labels(cells).names)]
    return labels if all(map(_INTEGER_PATTERN.fullmatch, labels)) else []


def _is_string_type_deliberate(parser: ColumnParser, cells: TextColumn) -> bool:
    """Return whether the string type of `cells` has another cause than a reader that did not convert them.

    A reader leaves a column as strings if it has a marker such as "?", and all columns if it converts none.
    """
    labels = set(cells.labels.names) - {""}
    if len(parser.drop_missing_cells(labels)) < len(labels):
        return False
    columns = parser.table.columns.values()
    samples = [column.sample for column in columns if isinstance(column, TextColumn)]
    has_decimals = any(re.fullmatch(r"-?\d+\.\d+", cell) for sample in samples for cell in sample)
    return len(samples) < len(columns) or not has_decimals


def are_fixed_width_codes(parser: ColumnParser, name: str) -> bool:
    """Return whether the column `name` has integers of five digits that repeat, like zip codes without a leading zero.

    Round numbers are amounts and consecutive ones are days, so neither are codes. Nor is a quantity's `name`.
    """
    cells = parser.table.columns[name]
    prefix = cells.sample if isinstance(cells, TextColumn) else map(format_cell, cells[:20].tolist())
    if not all(_FIVE_DIGIT_PATTERN.fullmatch(cell) or not parser.drop_missing_cells([cell]) for cell in prefix):
        return False
    labels = _get_integer_labels(parser, cells)
    if not 5 <= len(labels) <= len(cells) / 10 or not all(map(_FIVE_DIGIT_PATTERN.fullmatch, labels)):
        return False
    if _QUANTITY_WORD_PATTERN.search(split_words(name)):
        return False
    distinct = np.sort(np.array(labels, int))
    is_round = 2 * np.bincount(distinct % 10).max() > len(distinct)
    is_regular = np.unique_counts(np.diff(distinct)).counts.max() > 0.7 * (len(distinct) - 1)
    return not (is_round or is_regular)
