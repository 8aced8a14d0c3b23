"""Infers the unit of a numeric text column from the affixes of its cells, and converts each affix to a factor."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.io.number_affixes import MAGNITUDES, PERCENT, Affix, is_currency, normalize_unit
from nntrain.patterns import compile_lazily

if TYPE_CHECKING:
    from nntrain.io.number_formats import AffixedText

_AMBIGUOUS_SUFFIXES = frozenset({"m", "mm", "MM", "b", "B", "t", "T"})  # metres, bytes, tonnes and so on
_UNIT_NAME_PATTERNS = {
    "K": compile_lazily(r"(?i)temp|kelvin|cct|(boil|melt)ing|^t([\W_]|$)"),
    "M": compile_lazily(r"(?i)molar|conc"),
    "B": compile_lazily(r"(?i)byte"),
}
_AMOUNT_NAME_PATTERN = compile_lazily(
    r"(?i)amount|budget|cost|count|follower|income|pay|population|price|profit|revenue|salary|sales|view|wage"
)
_LARGE_NUMBER_PATTERN = r"^\d{5,}|^\d{2,3}[, ']\d{3}|^\d([., ']\d{3}){2}"


class Notation(NamedTuple):
    """The `unit` of a column's values, and whether suffixes such as "m" and "B" are magnitudes in it."""

    unit: str = ""
    has_magnitudes: bool = False

    def get_factor(self, affix: Affix | None) -> float | None:
        """Return the factor that converts a number with `affix` to `unit`, or None if `affix` is invalid here."""
        if affix is None or (affix.unit and normalize_unit(affix.unit) != normalize_unit(self.unit)):
            return None
        sign = -1.0 if affix.is_negative else 1.0
        if not affix.magnitude or affix.magnitude == self.unit:
            return sign
        if affix.unit or self.has_magnitudes or is_currency(self.unit):
            return sign * MAGNITUDES[affix.magnitude]
        # A column in "million" accepts "950 k", but one in "kg" or "m" does not.
        unit_factor = MAGNITUDES.get(self.unit) if self.unit else 1.0
        if not unit_factor or _AMBIGUOUS_SUFFIXES & {self.unit, affix.magnitude}:
            return None
        return sign * MAGNITUDES[affix.magnitude] / unit_factor


def is_symbol(unit: str) -> bool:
    """Return whether `unit` is a currency or a percent sign, which spreadsheets store as a format, not in the value."""
    return unit == PERCENT or is_currency(unit)


def infer_notation(text: AffixedText, name: str) -> Notation:
    """Return the notation of the training column `name`.

    Its unit is the most frequent one, if that is a symbol or at least half of the numbers have it.
    """
    counts = text.affix_counts
    unit_counts = Counter[str]()
    for affix, count in counts.items():
        if affix.unit:
            unit_counts[normalize_unit(affix.unit)] += count
    suffixes = {affix.magnitude for affix in counts if affix.magnitude}
    if unit_counts:
        key, count = unit_counts.most_common(1)[0]
        unit = next(affix.unit for affix, _ in counts.most_common() if normalize_unit(affix.unit) == key)
        return Notation(unit if is_symbol(unit) or 2 * count >= counts.total() else "")
    if len(suffixes) == 1:
        return _infer_from_single_suffix(text, name, suffixes.pop())
    if len(suffixes) > 1 and suffixes <= {"m", "mm"}:
        return Notation("m")
    return Notation(has_magnitudes=bool(suffixes))


def _infer_from_single_suffix(text: AffixedText, name: str, suffix: str) -> Notation:
    """Decide whether `suffix`, the only one in `text`, is a unit such as metres or kelvin, or a magnitude."""
    counts = text.affix_counts
    if suffix in _UNIT_NAME_PATTERNS and _UNIT_NAME_PATTERNS[suffix].search(name):
        return Notation(suffix)
    bare_count = sum(count for affix, count in counts.items() if affix.is_bare)
    is_attached = any(affix.is_attached for affix in counts)
    if bare_count:
        # "1.2m" beside "950000" is millions, whereas "1.75m" beside "1.8" is metres.
        is_large = text.digits.match_pattern(_LARGE_NUMBER_PATTERN)
        if is_large.any() and np.all(text.select_rows(lambda affix: affix.is_bare)[is_large]):
            return Notation(has_magnitudes=True)
    if suffix == "K" and not bare_count and not _AMOUNT_NAME_PATTERN.search(name):
        return Notation(suffix)
    if suffix in _AMBIGUOUS_SUFFIXES or (not is_attached and (suffix == "K" or not bare_count)):
        return Notation(suffix if 2 * bare_count <= counts.total() or suffix == "K" else "")
    return Notation(has_magnitudes=True)
