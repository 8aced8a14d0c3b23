"""Label normalization, and the lookup of labels in a vocabulary of categories or classes."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np

from nntrain.dataset import Array
from nntrain.patterns import compile_lazily

UNKNOWN_CODE = -1
MAX_BOOLEAN_SPELLINGS = 20
MIN_WORD_LENGTH = 3
BOOLEAN_DIGITS = dict.fromkeys(("yes", "y", "true", "t"), "1") | dict.fromkeys(("no", "n", "false", "f"), "0")

_NUMBER_PATTERN = compile_lazily(
    r"([+-]?[0-9]{0,40}(?:\.[0-9]{1,40}|,[0-9]{1,2})?(?<=[0-9])(?:e[+-]?[0-9]{1,2})?) ?(%?)"
)
_ZERO_FRACTION_PATTERN = compile_lazily(r"(-?[0-9]+)(?:\.0+|,00?)")
_BOOLEAN_PAIRS = ({"0", "1"}, {"no", "yes"}, {"false", "true"})

type Normalizer = Callable[[str], str]


def normalize_label(label: str) -> str:
    """Case-fold `label`, collapse its whitespace, and strip the apostrophe that escapes a spreadsheet formula."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().removeprefix("'").split())


def _strip_zero_fraction(label: str) -> str:
    """Return "3" for "3.0" or "3,00", and any other `label` unchanged."""
    match = _ZERO_FRACTION_PATTERN.fullmatch(label) if label.endswith("0") else None
    return match[1] if match else label


def _normalize_integer_label(label: str) -> str:
    return _strip_zero_fraction(normalize_label(label))


def _normalize_numeric_label(label: str) -> str:
    """Normalize `label` so that equal numbers are equal: "007" and "7", "2.50" and "2.5", or "30%" and "0.3"."""
    label = normalize_label(label)
    if not (match := _NUMBER_PATTERN.fullmatch(label)):
        return label
    number = Decimal(match[1].replace(",", ".") + ("e-2" if match[2] and "e" not in match[1] else ""))
    digits = f"{number:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _normalize_binary_label(label: str) -> str:
    """Normalize `label` so that 1, 1.0, "yes" and "TRUE" are equal, because file exports convert between them."""
    label = _normalize_numeric_label(label)
    return BOOLEAN_DIGITS.get(label, label)


def merge_equal_labels(labels: Sequence[str]) -> list[str]:
    """Return `labels` with one spelling for each value that exports write differently: 3 and 3.0, or 1 and TRUE.

    Other spellings of a number may be distinct codes, such as "007" and "7", or "1.10" and "1.1".
    """
    keys = list(map(_strip_zero_fraction, labels))
    if len(keys) <= MAX_BOOLEAN_SPELLINGS:
        words = set(map(normalize_label, keys)) - {""}
        pairs = [pair for pair in _BOOLEAN_PAIRS if not pair.isdisjoint(words)]
        if len(pairs) > 1 and words == set().union(*pairs):
            keys = list(map(_normalize_binary_label, keys))
    if len(set(keys)) == len(keys):
        return list(labels)
    spellings: dict[str, str] = {}
    for label, key in sorted(zip(labels, keys, strict=True)):
        spellings.setdefault(key, label)
    return [spellings[key] for key in keys]


def merge_letter_cases(labels: Sequence[str]) -> list[str]:
    """Return `labels` with one spelling for each word that occurs in several cases, such as "north" and "NORTH".

    No labels are merged if the case may carry meaning, as in the short labels "M" and "m" or the mixed case "AaBb".
    """
    groups = defaultdict(list)
    for label in labels:
        groups[normalize_label(label)].append(label)
    variants = [label for group in groups.values() if len(group) > 1 for label in group]
    if not variants or not all(map(_has_conventional_case, variants)):
        return list(labels)
    spellings = {key: max(group, key=lambda label: (label.isascii(), label)) for key, group in groups.items()}
    return [spellings[normalize_label(label)] for label in labels]


def _has_conventional_case(label: str) -> bool:
    return len(label) >= MIN_WORD_LENGTH and label in (label.lower(), label.upper(), label.title(), label.capitalize())


def find_near_duplicate_labels(labels: Sequence[str]) -> list[str]:
    """Return the first group of `labels` that differ only in letter case or in a suffix of "." or ".0"."""
    groups = defaultdict(list)
    for label in labels:
        groups[normalize_label(label).removesuffix(".0").rstrip(".")].append(label)
    return sorted(next((group for group in groups.values() if len(group) > 1), []))


class Vocabulary:
    """Maps labels to indices in `categories`: by exact match, or else by a normalized match that is unique."""

    def __init__(self, categories: Sequence[str]) -> None:
        self.categories = categories
        self.exact_codes = {category: code for code, category in enumerate(categories)}

    def lookup_codes(self, labels: Sequence[str]) -> Array:
        """Return the index of each of `labels`, or `UNKNOWN_CODE`."""
        exact_codes = self.exact_codes
        codes = [exact_codes[label] if label in exact_codes else self._lookup_normalized(label) for label in labels]
        return np.array(codes, np.int32)

    def _lookup_normalized(self, label: str) -> int:
        for normalize, codes in self._normalized_codes:
            if (key := normalize(label)) in codes:
                return codes[key]
        return UNKNOWN_CODE

    @cached_property
    def _normalized_codes(self) -> list[tuple[Normalizer, dict[str, int]]]:
        normalizers = [normalize_label, _normalize_integer_label, _normalize_numeric_label]
        if len(self.exact_codes.keys() - {""}) <= 2:  # with more categories, "F" and "N" are not booleans
            normalizers.append(_normalize_binary_label)
        return [(normalize, self._build_codes(normalize)) for normalize in normalizers]

    def _build_codes(self, normalize: Normalizer) -> dict[str, int]:
        codes: dict[str, int] = {}
        for code, category in enumerate(self.categories):
            key = normalize(category)
            codes[key] = UNKNOWN_CODE if key in codes else code
        return codes
