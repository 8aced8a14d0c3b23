"""The syntax of a number: its digits, and the sign, accounting parentheses, magnitude, currency or unit around them.

Unlike `number_formats`, this module does not import pyarrow.
"""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from nntrain.patterns import compile_lazily

PERCENT = "%"
MAGNITUDES = {
    **dict.fromkeys(("k", "K", "thousand", "Thousand", "Tsd"), 1e3),
    **dict.fromkeys(("lakh", "Lakh", "lakhs", "Lakhs"), 1e5),
    **dict.fromkeys(("m", "M", "mm", "MM", "mn", "Mn", "mln", "mio", "Mio", "million", "Million"), 1e6),
    **dict.fromkeys(("crore", "Crore", "crores", "Crores"), 1e7),
    **dict.fromkeys(("b", "B", "bn", "Bn", "BN", "bln", "Mrd", "billion", "Billion"), 1e9),
    **dict.fromkeys(("t", "T", "tn", "Tn", "trillion", "Trillion"), 1e12),
}

_CURRENCY_NAMES = (
    "AED ARS AUD BDT BGN BRL BTC CAD CHF CLP CNY COP CZK DKK EGP EUR GBP HKD HUF IDR ILS INR ISK JPY KES KRW MXN MYR "
    "NGN NOK NZD PEN PHP PKR PLN QAR RMB RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR eur gbp usd "
    "BHD DZD GHS JOD KWD KZT LKR MAD NPR OMR TND TZS UGX UYU XAF XOF Fr Ft kr Kr Kč lei RM Rp Rs zł 円 元"
)
_CURRENCY = rf"(?:(?:[A-Z]{{1,3}} ?)?[$¢£¥฿\u20a0-\u20c0]|{'|'.join(_CURRENCY_NAMES.split())})"
_CURRENCY_SYMBOLS = {
    **dict.fromkeys(("US$", "USD", "usd", "AUD", "CAD", "HKD", "MXN", "NZD", "SGD"), "$"),
    "EUR": "€",
    "eur": "€",
    "GBP": "£",
    "gbp": "£",
    "JPY": "¥",
    "CNY": "¥",
    "INR": "₹",
    "Rs": "₹",
}
_UNIT = r"(?:(?:°? ?|[Ss]q\.? ?)[^\W\d_][\w/]{0,11}|°)"
_MAGNITUDE = rf"(?P<magnitude>{'|'.join(MAGNITUDES)})\.?"
_PREFIX_PATTERN = compile_lazily(rf"(?P<sign>[+-]?) ?(?:(?P<unit>{_CURRENCY}|%)\.? ?(?P<inner_sign>[+-]?) ?)?")
_SUFFIX_PATTERNS = [
    compile_lazily(pattern)
    for pattern in (
        rf"(?P<unit>{_CURRENCY}|%|)\.?",
        rf"{_MAGNITUDE}(?: ?(?P<unit>{_CURRENCY})\.?)?",
        rf"{_MAGNITUDE} (?P<unit>{_UNIT})",
        rf"(?P<unit>/?{_UNIT})\.?",
    )
]
_EMPTY_FRACTION_PATTERN = compile_lazily(r"^[.,](?:--?|(?= |$))")  # as in "12." and "12,-"
_ORDINAL_SUFFIXES = ("st", "nd", "rd", "th")

DIGITS_PATTERN = r"(?:\B[.,])?\d(?:[\d.,' ]*\d)?(?:[eE][+-]?\d+)?"
"""The unsigned number in a cell, for both `re` and RE2. The period in "Rs.50" is not a decimal point."""
_CELL_PATTERN = compile_lazily(rf"(\D*?){DIGITS_PATTERN}(.*)")


class Affix(NamedTuple):
    """The meaning of the text around a number. A `magnitude` without a `unit` may itself be a unit, as in "5 m"."""

    is_negative: bool = False
    magnitude: str = ""  # a key of MAGNITUDES
    unit: str = ""
    is_attached: bool = False  # whether a letter directly follows the digits

    @property
    def is_bare(self) -> bool:
        return not (self.magnitude or self.unit)


@lru_cache(maxsize=1 << 12)
def parse_affix(prefix: str, suffix: str) -> Affix | None:
    """Return the meaning of the text `prefix` before and `suffix` after a number, or None if it is not recognized."""
    if not prefix and not suffix:
        return Affix(False, "", "", False)
    prefix = prefix.replace("\N{EN DASH}", "-")
    suffix = _EMPTY_FRACTION_PATTERN.sub("", suffix.replace("\N{EN DASH}", "-"))
    is_attached = suffix[:1].isalpha()
    is_negative = "(" in prefix and ")" in suffix
    if is_negative:
        prefix = prefix.replace("(", "", 1)
        suffix = suffix.replace(")", "", 1)
    suffix = suffix.strip()
    if suffix.endswith("-") or (suffix.startswith("-") and is_currency(suffix[1:].strip())):
        is_negative = True
        suffix = suffix.strip("- ")
    before = _PREFIX_PATTERN.fullmatch(prefix.strip())
    after = next(filter(None, (pattern.fullmatch(suffix) for pattern in _SUFFIX_PATTERNS)), None)
    if before is None or after is None:
        return None
    unit = after["unit"] or ""
    if is_attached and re.search(r"\d\d", unit):  # a code or a date, such as 31JAN2024
        return None
    if is_attached and unit in _ORDINAL_SUFFIXES:
        unit = "th"
    if before["unit"] and unit and not (is_currency(unit) or unit.startswith("/")):
        return None
    if before["unit"] and not is_currency(unit):
        unit = before["unit"] + unit
    is_negative = is_negative or "-" in (before["sign"], before["inner_sign"])
    return Affix(is_negative, after.groupdict().get("magnitude", ""), unit, is_attached)


def find_affix(cell: str) -> Affix | None:
    """Return the affix of the number in `cell`, or None if `cell` is not one number with a recognized affix."""
    match = _CELL_PATTERN.fullmatch(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
    return parse_affix(*match.groups()) if match else None


@lru_cache(maxsize=1 << 10)
def is_currency(unit: str) -> bool:
    return re.fullmatch(_CURRENCY, unit) is not None


def normalize_unit(unit: str) -> str:
    """Return a key that is equal for the spellings of `unit`, such as "€" and "EUR", or "year" and "years"."""
    unit = unicodedata.normalize("NFKC", unit)
    if len(unit) > 2 and unit.isalpha() and not is_currency(unit):
        return unit.removesuffix("s")
    return _CURRENCY_SYMBOLS.get(unit, unit)


DECIMAL_SEPARATORS = (".", ",")
THOUSANDS_SEPARATORS = {".": ", '", ",": ". '"}  # by decimal separator


def _build_number_pattern(decimal: str) -> str:
    """Return a regular expression for a number with the separator `decimal`.

    Digits may be grouped in threes or, with a decimal point, in the Indian style: 12,34,567.
    """
    integer = rf"\d+|[1-9]\d{{0,2}}(?:[{THOUSANDS_SEPARATORS[decimal]}]\d{{3}})+"
    if decimal == ".":
        integer += r"|[1-9]\d?(?:,\d\d)+,\d{3}"
    return rf"^[+-]?(?:(?:(?:{integer})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?|(?i:nan|inf|infinity))$"


NUMBER_PATTERNS = {decimal: _build_number_pattern(decimal) for decimal in DECIMAL_SEPARATORS}
# Either decimal separator, with the Unicode variants of the space, the apostrophe and the minus sign.
_ANY_NUMBER_PATTERN = compile_lazily(
    "|".join(NUMBER_PATTERNS.values()).replace(" '", " '\xa0\u202f\u2019").replace("+-", "+\u2212-")
)


def is_numeric_string(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal separator."""
    return _ANY_NUMBER_PATTERN.match(cell) is not None
