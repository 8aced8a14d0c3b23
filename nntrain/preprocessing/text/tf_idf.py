"""The vocabulary of a text column, which converts texts to sparse TF-IDF vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from nntrain.dataset import TOKEN_DTYPE, Array, RaggedArray, concatenate_rows
from nntrain.engine.language import Scalars, Strided, sqrt
from nntrain.engine.tape import call_kernel
from nntrain.preprocessing.text.ngrams import CHARACTER_NGRAM, MAX_TEXT_LENGTH, drop_repeated_hashes, iter_ngram_hashes
from nntrain.rng import sample_indices

MIN_DOCUMENT_FREQUENCY = 2
MAX_SMALL_CORPUS = 5000  # more texts require one more occurrence, which saves a third of the weights at equal accuracy
MAX_SAMPLED_TEXTS = 100_000  # a vocabulary is fitted to a sample within this limit and the next
MAX_SAMPLED_CHARACTERS = 8_000_000
BUCKET_SHIFT = 15  # the other 17 bits of a hash select its bucket

_TERM_FREQUENCY_WEIGHTS = 1 + np.log(np.arange(1, 1025))  # by count - 1; higher counts use the last entry


def write_tf_idf(
    hashes: Scalars,
    hash_offsets: Scalars,
    vocabulary: Scalars,
    bucket_offsets: Scalars,
    idf: Scalars,
    count_weights: Scalars,
    counts: Scalars,
    indices: Strided,
    weights: Strided,
    token_offsets: Scalars,
) -> None:
    """Write the `indices` in `vocabulary` and the `weights` of the distinct known `hashes` of each text.

    weight = (1 + log(count)) idf, scaled so that the word n-grams and the character n-grams each have unit L2 norm.
    `counts` is a zeroed scratch array with an entry for each n-gram of `vocabulary`.
    """
    stop = 0
    for text in range(len(hash_offsets) - 1):
        start = stop
        for i in range(hash_offsets[text], hash_offsets[text + 1]):
            bucket = hashes[i] >> BUCKET_SHIFT
            for index in range(bucket_offsets[bucket], bucket_offsets[bucket + 1]):
                if vocabulary[index] == hashes[i]:
                    if counts[index] == 0:
                        indices[stop] = index
                        stop += 1
                    counts[index] += 1
        word_sum = 0.0
        character_sum = 0.0
        for token in range(start, stop):
            index = indices[token]
            weight = count_weights[min(counts[index], len(count_weights)) - 1] * idf[index]
            weights[token] = weight
            counts[index] = 0
            kind = vocabulary[index] & CHARACTER_NGRAM
            character_sum += kind * weight * weight
            word_sum += (1 - kind) * weight * weight
        for token in range(start, stop):
            weights[token] /= sqrt(character_sum if vocabulary[indices[token]] & CHARACTER_NGRAM else word_sum)
        token_offsets[text + 1] = stop


@dataclass(frozen=True, eq=False)
class NgramVocabulary:
    """The ascending uint32 `hashes` of the known n-grams, and the float32 inverse document frequency of each."""

    hashes: Array = field(default_factory=lambda: np.zeros(1, np.uint32))  # never empty, as a table needs a row
    idf: Array = field(default_factory=lambda: np.ones(1, np.float32))

    def __len__(self) -> int:
        return len(self.hashes)

    @classmethod
    def from_texts(cls, texts: Sequence[str], max_size: int) -> Self:
        """Select the `max_size` n-grams that occur in the most `texts`, with idf = 1 + log((1 + n) / (1 + df))."""
        occurrences = np.concatenate([drop_repeated_hashes(block)[1] for block in iter_ngram_hashes(texts)])
        hashes, frequencies = np.unique(occurrences, return_counts=True)
        min_frequency = MIN_DOCUMENT_FREQUENCY if len(texts) <= MAX_SMALL_CORPUS else MIN_DOCUMENT_FREQUENCY + 1
        size = min(max_size, np.count_nonzero(frequencies >= min_frequency))
        if not size:
            return cls()
        selected = np.sort(np.argsort(-frequencies, kind="stable")[:size])
        idf = 1 + np.log((1 + len(texts)) / (1 + frequencies[selected]))
        return cls(hashes[selected], idf.astype(np.float32))

    @cached_property
    def _bucket_offsets(self) -> Array:
        bucket_sizes = np.bincount(self.hashes >> BUCKET_SHIFT, minlength=1 << (32 - BUCKET_SHIFT))
        return np.append(0, np.cumsum(bucket_sizes)).astype(np.int32)

    def encode_texts(self, texts: Sequence[str]) -> RaggedArray:
        """Return one cell of `TOKEN_DTYPE` for each of `texts`. An n-gram outside the vocabulary is ignored."""
        return concatenate_rows([self._encode_block(block) for block in iter_ngram_hashes(texts)])

    def _encode_block(self, block: RaggedArray) -> RaggedArray:
        tokens = np.empty(len(block.values), TOKEN_DTYPE)
        offsets = np.zeros_like(block.offsets)
        call_kernel(
            write_tf_idf,
            block.values,
            block.offsets,
            self.hashes,
            self._bucket_offsets,
            self.idf,
            _TERM_FREQUENCY_WEIGHTS,
            np.zeros(len(self), np.int32),
            tokens["index"],
            tokens["weight"],
            offsets,
        )
        return RaggedArray(tokens[: offsets[-1]], offsets)

    def measure_coverage(self, other: NgramVocabulary) -> float:
        """Return the fraction of the n-gram occurrences behind `other` that this vocabulary contains."""
        return float(np.average(np.isin(other.hashes, self.hashes), weights=np.exp(-other.idf)))


def sample_text_indices(texts: Sequence[str], max_character_count: int) -> Array:
    """Return the indices of a random sample of `texts` with up to about `max_character_count` tokenized characters."""
    character_count = sum(min(len(text), MAX_TEXT_LENGTH) for text in texts)
    return sample_indices(len(texts), max(1, len(texts) * max_character_count // max(character_count, 1)))
