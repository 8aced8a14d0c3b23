"""The tokenizer, which hashes the word and character n-grams of texts in any script.

A stored vocabulary consists of these hashes, so the normalization and the hash function are part of the stored format.
"""

import sys
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from nntrain.dataset import Array, RaggedArray, find_unique
from nntrain.engine.language import Scalars, inline
from nntrain.engine.tape import call_kernel
from nntrain.patterns import compile_lazily

MAX_TEXT_LENGTH = 10_000  # in characters; the rest of a longer text is ignored
MIN_CHARACTER_NGRAM = 2
MAX_CHARACTER_NGRAM = 4
STEM_LENGTH = 5  # the leading characters of a word that stand for its inflections
STEM_PAIR_WINDOW = 3  # the number of preceding stems with which a stem is paired
BLOCK_LENGTH = 1 << 19  # the characters that are tokenized at a time, which bounds the temporary arrays

# The lowest bit of a hash is the kind of its n-gram.
WORD_NGRAM = 0
CHARACTER_NGRAM = 1

# Character classes. A run of letters is one word, and each ideograph or symbol is a word of its own.
UNCLASSIFIED, SPACE, LETTER, IDEOGRAPH, SYMBOL = range(5)

HASH_SEED = 0x811C9DC5
BIGRAM_SEPARATOR = 0
STEM_PAIR_SEPARATOR = 1

# Han ideographs and kana, which are written without spaces. Each is treated as a word.
IDEOGRAPH_RANGES = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U000323af"
_IDEOGRAPH = compile_lazily(f"[{IDEOGRAPH_RANGES}]")
# The soft hyphen, zero-width and directional characters, and variation selectors.
_INVISIBLE = compile_lazily("[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")

_character_classes = np.zeros(sys.maxunicode + 1, np.uint8)  # a cache, by code point


def normalize_text(text: str) -> str:
    """Truncate `text` to `MAX_TEXT_LENGTH`, apply NFKC and case folding, and collapse its whitespace."""
    text = text[:MAX_TEXT_LENGTH]
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).replace("\u2019", "'")
    return " ".join(text.casefold().split())


@inline
def extend_hash(state: int, value: int) -> int:
    """Return the 32-bit hash of a sequence with the hash `state`, followed by `value`."""
    mixed = ((state ^ value) * 0x5BD1E995) & 0xFFFFFFFF
    return mixed ^ (mixed >> 15)


@inline
def hash_pair(first: int, separator: int, second: int) -> int:
    return extend_hash(extend_hash(first, separator), second) & ~CHARACTER_NGRAM


def write_ngram_hashes(
    code_points: Scalars, classes: Scalars, offsets: Scalars, stems: Scalars, hashes: Scalars, hash_offsets: Scalars
) -> None:
    """Hash the words, bigrams, stem pairs and character n-grams of each text code_points[offsets[i] : offsets[i + 1]].

    A text starts and ends with a space, unless it is empty. A character n-gram may start or end with a space, but never
    spans two words. A stem pair is unordered, and skips symbols. The hashes of text i end at hash_offsets[i + 1].
    `stems` is a ring buffer of `STEM_PAIR_WINDOW` hashes.
    """
    count = 0
    for text in range(len(offsets) - 1):
        stop = offsets[text + 1]
        word = HASH_SEED
        word_length = 0
        previous_word = -1
        stem = HASH_SEED
        stem_count = 0
        for i in range(offsets[text], stop - 1):
            ngram = HASH_SEED
            for length in range(1, min(MAX_CHARACTER_NGRAM, stop - i) + 1):
                ngram = extend_hash(ngram, code_points[i + length - 1])
                if length >= MIN_CHARACTER_NGRAM:
                    hashes[count] = ngram | CHARACTER_NGRAM
                    count += 1
                if length > 1 and classes[i + length - 1] == SPACE:
                    break
            if classes[i] == SPACE:
                continue
            word = extend_hash(word, code_points[i])
            word_length += 1
            if word_length <= STEM_LENGTH:
                stem = word
            if classes[i] == LETTER and classes[i + 1] == LETTER:
                continue
            hashes[count] = word & ~CHARACTER_NGRAM
            count += 1
            if previous_word >= 0:
                hashes[count] = hash_pair(previous_word, BIGRAM_SEPARATOR, word)
                count += 1
            if classes[i] != SYMBOL:
                for j in range(min(stem_count, STEM_PAIR_WINDOW)):
                    hashes[count] = hash_pair(min(stems[j], stem), STEM_PAIR_SEPARATOR, max(stems[j], stem))
                    count += 1
                stems[stem_count % STEM_PAIR_WINDOW] = stem
                stem_count += 1
            previous_word = word
            word = HASH_SEED
            word_length = 0
        hash_offsets[text + 1] = count


def iter_ngram_hashes(texts: Sequence[str]) -> Iterator[RaggedArray]:
    """Yield the uint32 hashes of all n-grams of `texts`, with repeats, in at least one block of consecutive texts."""
    block: list[str] = []
    block_length = 0
    for text in map(normalize_text, texts):
        block.append(text and f" {text} ")
        block_length += len(text)
        if block_length >= BLOCK_LENGTH:
            yield _hash_block(block)
            block = []
            block_length = 0
    yield _hash_block(block)


def _hash_block(texts: list[str]) -> RaggedArray:
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.int32)
    offsets = np.cumsum([0, *map(len, texts)])
    max_hashes_per_word = 2 + STEM_PAIR_WINDOW
    max_hashes_per_character = MAX_CHARACTER_NGRAM - MIN_CHARACTER_NGRAM + 1 + max_hashes_per_word
    hashes = np.empty(max_hashes_per_character * len(code_points), np.uint32)
    hash_offsets = np.zeros_like(offsets)
    stems = np.zeros(STEM_PAIR_WINDOW, np.int64)
    classes = _classify_code_points(code_points)
    call_kernel(write_ngram_hashes, code_points, classes, offsets, stems, hashes, hash_offsets)
    return RaggedArray(hashes[: hash_offsets[-1]], hash_offsets)


def _classify_code_points(code_points: Array) -> Array:
    classes = _character_classes[code_points]
    if classes.all():
        return classes
    for code_point in find_unique(code_points[classes == UNCLASSIFIED]).tolist():
        _character_classes[code_point] = _classify_character(chr(code_point))
    return _character_classes[code_points]


def _classify_character(character: str) -> int:
    if character == " ":
        return SPACE
    if unicodedata.category(character)[0] not in "LMN":  # letters, combining marks and digits
        return SYMBOL
    return IDEOGRAPH if not character.isascii() and _IDEOGRAPH.match(character) else LETTER


def drop_repeated_hashes(block: RaggedArray) -> tuple[Array, Array]:
    """Return the row index and the hash of each distinct pair of both in the one-column `block`."""
    rows = np.repeat(np.arange(len(block)), block.lengths[:, 0])
    pairs = find_unique((rows << 32) | block.values)
    return pairs >> 32, pairs.astype(np.uint32)
