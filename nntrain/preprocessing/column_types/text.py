"""Free-text columns, encoded as sparse TF-IDF vectors of their n-grams, and as one numeric feature: their length."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from nntrain.dataset import Array, RaggedArray, concatenate_rows
from nntrain.errors import ConfigError, DataError
from nntrain.io.cells import EncodedLabels
from nntrain.io.table import quote_text
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.base import Column, SpecialValue, format_summary_detail
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.text.ngrams import MAX_TEXT_LENGTH, normalize_text
from nntrain.preprocessing.text.tf_idf import NgramVocabulary
from nntrain.stored_format import ColumnState

if TYPE_CHECKING:
    from nntrain.export.graph import Graph, Value

MAX_DISPLAYED_LENGTH = 200  # the characters of each text that a dataset keeps for the report
MIN_TRANSFER_COVERAGE = 0.8  # below this fraction of known n-grams, a warm start fits a new vocabulary

_PUNCTUATION = compile_lazily("[ -/:-@\\[-`{-~\xa1\xbf\u060c\u061f\u0964\u2010-\u2027\u3001\u3002]+")


@dataclass(frozen=True)
class FreeTextColumn(Column[EncodedLabels]):
    """A column of free text. A missing value is the empty text."""

    vocabulary: NgramVocabulary = field(default_factory=NgramVocabulary)

    kind: ClassVar[str] = "text"
    is_text: ClassVar[bool] = True

    @classmethod
    def infer_from_cells(cls, parser: ColumnParser, name: str) -> Self | None:
        """Return None, because the cells alone do not distinguish text from names. See `text_screening`."""
        return None

    def parse_values(self, parser: ColumnParser) -> EncodedLabels:
        return CategoryColumn(self.name).parse_values(parser)

    @property
    def numeric_feature_names(self) -> list[str]:
        return [f"{self.name} (length)"]

    def compute_numeric_features(self, values: EncodedLabels) -> list[Array]:
        """Return log(1 + length), from the normalized text."""
        lengths = np.array([len(normalize_text(text)) for text in values.names], float)
        return [np.log1p(lengths)[values.codes]]

    def fit_vocabulary(self, texts: Sequence[str], max_size: int) -> Self:
        return replace(self, vocabulary=NgramVocabulary.from_texts(texts, max_size))

    def transfer_from(self, source: Column) -> Self:
        """Return a copy with the vocabulary of `source`, unless it lacks too many of this column's n-grams."""
        if not isinstance(source, FreeTextColumn):
            return self
        is_covered = source.vocabulary.measure_coverage(self.vocabulary) >= MIN_TRANSFER_COVERAGE
        return replace(self, vocabulary=source.vocabulary) if is_covered else self

    def state_dict(self) -> ColumnState:
        state = super().state_dict()
        state["ngram_hashes"] = self.vocabulary.hashes
        state["idf"] = self.vocabulary.idf
        return state

    @classmethod
    def from_state_dict(cls, state: ColumnState) -> Self:
        hashes = state["ngram_hashes"].astype(np.uint32)
        idf = state["idf"].astype(np.float32)
        if hashes.ndim != 1 or hashes.shape != idf.shape or (hashes[1:] <= hashes[:-1]).any():
            raise DataError(
                f"the stored vocabulary of column {quote_text(state['name'])} requires ascending hashes with one idf "
                f"each, but has hashes of shape {hashes.shape} and idf of shape {idf.shape}"
            )
        return cls(state["name"], NgramVocabulary(hashes, idf))

    def summarize(self, values: EncodedLabels) -> ColumnSummary:
        lengths = np.array([len(text) for text in values.names])[values.codes]
        details = [f"{lengths.sum() / max(1, np.count_nonzero(lengths)):,.0f} characters on average"]
        if truncated_count := np.count_nonzero(lengths > MAX_TEXT_LENGTH):
            details.append(f"{truncated_count:,} truncated to {MAX_TEXT_LENGTH:,}")
        return ColumnSummary(self.name, self.kind, format_summary_detail(details, np.count_nonzero(lengths == 0)))

    def format_values(self, decoded: Array, tolerance: float) -> list[str]:
        return [text or SpecialValue.MISSING for text in decoded.tolist()]

    def build_onnx_features(self, graph: Graph, input_name: str, missing_markers: Sequence[str]) -> list[Value]:
        raise ConfigError(
            f"the text column {quote_text(self.name)} cannot be exported, because ONNX has no operators for its "
            "Unicode normalization and character n-grams",
            hint="predict with nntrain, or add the column to data.ignore, retrain, and export that run",
        )


def encode_text_columns(
    columns: Sequence[FreeTextColumn], column_values: Sequence[EncodedLabels]
) -> tuple[RaggedArray, RaggedArray]:
    """Return `ArrayDataset.tokens` and `ArrayDataset.texts` for the `column_values` of `columns`."""
    tokens = []
    texts: list[str] = []
    cell_indices = []
    first_index = 0  # of the column's n-grams among those of all columns
    for column, values in zip(columns, column_values, strict=True):
        tokens.append(column.vocabulary.encode_texts(values.names))
        tokens[-1].values["index"] += first_index
        first_index += len(column.vocabulary)
        cell_indices.append(len(texts) + values.codes.astype(np.int64))
        texts += values.names
    encoded = [_shorten_text(text).encode(errors="replace") for text in texts]
    byte_counts = np.array([len(text) for text in encoded], np.int64)
    utf8 = RaggedArray.from_lengths(np.frombuffer(b"".join(encoded), np.uint8), byte_counts[:, None])
    cells = np.column_stack(cell_indices)
    return concatenate_rows(tokens).take_cells(cells), utf8.take_cells(cells)


def _shorten_text(text: str) -> str:
    return text if len(text) <= MAX_DISPLAYED_LENGTH else text[: MAX_DISPLAYED_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"


def hash_tokens(tokens: RaggedArray) -> Array:
    """Return a (rows, columns) float64 key that is equal for cells of `tokens` with the same n-grams."""
    terms = (tokens.values["index"].astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    sums = np.append(np.uint64(0), np.cumsum(terms * (terms >> np.uint64(29))))
    return (np.diff(sums[tokens.offsets]) >> np.uint64(11)).astype(float).reshape(-1, tokens.column_count)


def hash_texts(values: EncodedLabels) -> Array:
    """Return a float64 key for each row that ignores case, spacing and punctuation, or NaN for an empty text.

    The keys are comparable only within one process.
    """
    keys = [
        hash(_PUNCTUATION.sub("", text) or text) >> 11 if text else np.nan for text in map(normalize_text, values.names)
    ]
    return np.array(keys, float)[values.codes]
