"""Distinguishes free text from identifiers and from categories, by the cells of a column alone."""

import re

from nntrain.preprocessing.column_types.base import IDENTIFIER_NAME_PATTERN
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.text.ngrams import IDEOGRAPH_RANGES
from nntrain.rng import sample_indices

MAX_SAMPLED_CELLS = 300
MAX_SAMPLED_LENGTH = 500  # in characters of each cell
MIN_PHRASE_WORDS = 2
MIN_SENTENCE_WORDS = 4
MIN_PHRASE_FRACTION = 0.3
MIN_PLAIN_WORD_FRACTION = 0.9
MAX_TEMPLATE_WORDINGS = 20
MIN_UNIQUE_FRACTION = 0.9

_ALPHABETS_WITHOUT_SPACES = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar and Khmer
_WORD = re.compile(
    f"[{IDEOGRAPH_RANGES}]{{1,2}}|[{_ALPHABETS_WITHOUT_SPACES}]{{1,5}}"  # by the typical length of a word
    rf"|[^\W\d_][^\s{IDEOGRAPH_RANGES}{_ALPHABETS_WITHOUT_SPACES}]*"
)
_DIGITS = re.compile(r"\d+")
_CODE_CHARACTER = re.compile(r"[\d_@/\\.:]")


def remove_digits(text: str) -> str:
    return _DIGITS.sub("", text)


class TextProfile:
    """The statistics of a sample of the distinct values in the string column `name`."""

    def __init__(self, parser: ColumnParser, name: str) -> None:
        cells = parser.get_text(name)
        distinct_cells, _ = cells.dictionary
        sample = distinct_cells[sample_indices(len(distinct_cells), MAX_SAMPLED_CELLS)].tolist()
        sample = [cell[:MAX_SAMPLED_LENGTH] for cell in parser.drop_missing_cells(sample)]
        self.word_counts = [len(_WORD.findall(cell)) for cell in sample]
        self.is_unique = len(distinct_cells) >= MIN_UNIQUE_FRACTION * len(cells)
        self.plain_count = sum(not _CODE_CHARACTER.search(cell) for cell in sample)
        # The values of a template differ mostly in their digits, which could leak the order of a sorted file.
        wording_count = len(set(map(remove_digits, sample)))
        self.is_template = wording_count <= min(MAX_TEMPLATE_WORDINGS, len(sample) / 2)
        # Serial numbers such as "Order 1043" have one wording.
        self.is_identifier = wording_count <= 1 or bool(IDENTIFIER_NAME_PATTERN.search(name))

    @property
    def has_words(self) -> bool:
        """Whether the values are phrases, or single words without the digits and punctuation of a code or a path."""
        is_plain = self.plain_count > MIN_PLAIN_WORD_FRACTION * len(self.word_counts)
        return self.has_phrases or (is_plain and not self.is_identifier)

    @property
    def has_phrases(self) -> bool:
        """Whether the values often have several words, as titles and names do, but no code, address or path."""
        phrase_count = sum(count >= MIN_PHRASE_WORDS for count in self.word_counts)
        return self.has_sentences or (
            not self.is_identifier and phrase_count > MIN_PHRASE_FRACTION * len(self.word_counts)
        )

    @property
    def has_sentences(self) -> bool:
        return not self.is_identifier and sum(self.word_counts) > MIN_SENTENCE_WORDS * len(self.word_counts)

    @property
    def is_better_as_text(self) -> bool:
        """Whether a column of high cardinality that must be an input is text rather than a category."""
        return self.has_phrases or (self.is_unique and not self.is_identifier and not self.is_template)
