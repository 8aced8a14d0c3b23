"""Enumerates the spellings of categories for an ONNX graph, which can look up a string but cannot normalize it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from nntrain.io.cells import MISSING_MARKERS, format_cell
from nntrain.preprocessing.vocabulary import BOOLEAN_DIGITS, UNKNOWN_CODE, Vocabulary

MAX_CATEGORIES_WITH_VARIANTS = 1000
_ZIP_CODE_LENGTH = 5


def build_spelling_codes(vocabulary: Vocabulary, missing_markers: Sequence[str]) -> dict[str, int]:
    """Return the code that `predict` assigns to each category, to its common variants, and to each missing marker."""
    markers = MISSING_MARKERS.union(missing_markers)
    spellings = [*vocabulary.categories, *sorted(markers)]
    if len(vocabulary.categories) <= MAX_CATEGORIES_WITH_VARIANTS:
        labels = [*vocabulary.categories, *BOOLEAN_DIGITS, "0", "1"]
        spellings += [variant for label in labels for variant in _iter_variants(label)]
    codes = vocabulary.lookup_codes(["" if spelling in markers else spelling for spelling in spellings])
    return {spelling: code for spelling, code in zip(spellings, codes.tolist(), strict=True) if code != UNKNOWN_CODE}


def _iter_variants(label: str) -> Iterator[str]:
    """Yield `label` in each letter case and, if it is a number, in the usual number formats."""
    yield from (label.lower(), label.upper(), label.capitalize(), label.title())
    with suppress(ValueError):
        number = float(label)
        yield from (format_cell(number), repr(number), f"{number:.2f}", label.zfill(_ZIP_CODE_LENGTH))
