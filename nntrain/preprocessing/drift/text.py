"""Counts of the common n-grams of a text column.

Rare n-grams are ignored: the vocabulary was selected on the training texts, so these always have more of them.
"""

import numpy as np

from nntrain.dataset import Array, ArrayDataset, RaggedArray
from nntrain.preprocessing.schema import Schema
from nntrain.preprocessing.text.ngrams import CHARACTER_NGRAM
from nntrain.preprocessing.text.tf_idf import NgramVocabulary

MIN_FREQUENCY_RATIO = 8  # of a common n-gram's document frequency to the lowest one in the vocabulary
MAX_COMPARED_WORDS = 1000


def count_common_ngrams(schema: Schema, dataset: ArrayDataset, name: str) -> Array:
    """Return the (rows,) number of distinct common n-grams in each text of the column `name`."""
    vocabulary, indices = _select_ngram_indices(schema, dataset, name)
    cumulative_counts = np.append(0, np.cumsum(_is_common(vocabulary)[indices.values]))
    return np.diff(cumulative_counts[indices.offsets])


def count_common_words(schema: Schema, dataset: ArrayDataset, name: str) -> Array:
    """Return the number of texts in the column `name` that contain each of its most common word n-grams."""
    vocabulary, indices = _select_ngram_indices(schema, dataset, name)
    words = np.flatnonzero(_is_common(vocabulary) & (vocabulary.hashes & CHARACTER_NGRAM == 0))
    most_common = np.sort(words[np.argsort(vocabulary.idf[words], kind="stable")[:MAX_COMPARED_WORDS]])
    return np.bincount(indices.values, minlength=len(vocabulary))[most_common]


def _is_common(vocabulary: NgramVocabulary) -> Array:
    return vocabulary.idf <= vocabulary.idf.max() - np.log(MIN_FREQUENCY_RATIO + 1e-3)  # a margin avoids ties


def _select_ngram_indices(schema: Schema, dataset: ArrayDataset, name: str) -> tuple[NgramVocabulary, RaggedArray]:
    """Return the vocabulary of the text column `name`, and the indices in it of the n-grams of each row."""
    assert dataset.tokens is not None
    columns = schema.text_columns
    column_index = [column.name for column in columns].index(name)
    first_index = sum(len(column.vocabulary) for column in columns[:column_index])
    tokens = dataset.tokens.take_cells(dataset.row_indices[:, None] * len(columns) + column_index)
    return columns[column_index].vocabulary, RaggedArray(tokens.values["index"] - first_index, tokens.offsets)
