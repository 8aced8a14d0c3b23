"""Categorical columns, encoded as an index into the categories of the training rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.io.cells import MISSING_MARKERS, EncodedLabels, TextColumn, to_labels
from nntrain.io.limits import MAX_CATEGORIES
from nntrain.io.table import format_names, quote_text
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.base import (
    CONSTANT,
    EMPTY,
    IDENTIFIER_NAME_PATTERN,
    Column,
    ParsedColumn,
    SpecialValue,
    format_summary_detail,
)
from nntrain.preprocessing.digit_strings import are_fixed_width_codes, is_code_column
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.spellings import build_spelling_codes
from nntrain.preprocessing.vocabulary import (
    BOOLEAN_DIGITS,
    MAX_BOOLEAN_SPELLINGS,
    UNKNOWN_CODE,
    Vocabulary,
    find_near_duplicate_labels,
    merge_equal_labels,
    merge_letter_cases,
    normalize_label,
)
from nntrain.stored_format import ColumnState

if TYPE_CHECKING:
    from nntrain.export.graph import Graph, Value

logger = logging.getLogger("nntrain")

HIGH_CARDINALITY = "an identifier, or text unrelated to the target"

_BOOLEAN_WORD_SETS = ({"yes", "no", "y", "n"}, {"true", "false", "t", "f"})


@dataclass(frozen=True)
class CategoryColumn(Column[EncodedLabels]):
    """A column encoded as an index into `categories`. The category "" represents missing values in training."""

    categories: tuple[str, ...] = ()
    label_dtype: str = ""  # of a target whose classes are not strings

    kind: ClassVar[str] = "category"
    is_categorical: ClassVar[bool] = True

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.categories)

    @classmethod
    def infer_from_cells(cls, parser: ColumnParser, name: str) -> Self | None:
        """Return a categorical column `name` unconditionally, as this is the fallback type."""
        return cls(name)

    @classmethod
    def should_override(cls, parser: ColumnParser, inferred: Column) -> bool:
        """Return whether the numbers of `inferred` are codes, such as zip codes."""
        if not (inferred.is_numeric and parser.options.detect_codes):
            return False
        return is_code_column(parser, inferred.name) or are_fixed_width_codes(parser, inferred.name)

    def parse_values(self, parser: ColumnParser) -> EncodedLabels:
        """Return the labels of the column `name` in `parser.table`, with "" for every missing value."""
        labels = to_labels(parser.table.columns[self.name])
        markers = MISSING_MARKERS.union(parser.options.missing) if parser.options.missing else MISSING_MARKERS
        if markers.isdisjoint(labels.names):
            return labels
        return labels.rename_labels(["" if label in markers else label for label in labels.names])

    def parse_training_values(self, parser: ColumnParser, is_explicit: bool) -> ParsedColumn:
        cells = parser.table.columns[self.name]
        if isinstance(cells, TextColumn) and len(cells.dictionary[0]) > MAX_CATEGORIES and not is_explicit:
            return ParsedColumn(self, None, HIGH_CARDINALITY)
        labels = self.parse_values(parser)
        if parser.options.merge_labels:
            labels = labels.rename_labels(merge_equal_labels(labels.names))
        categories = [label for label in labels.names if label]
        if len(labels.names) == 1:
            return ParsedColumn(self, labels, CONSTANT if categories else EMPTY)
        if _is_boolean(categories):
            return ParsedColumn(self, _merge_boolean_spellings(labels))
        if self._has_high_cardinality(labels, categories):
            return ParsedColumn(self, labels, HIGH_CARDINALITY)
        duplicates = find_near_duplicate_labels(categories)
        if duplicates and parser.options.merge_labels:
            labels = labels.rename_labels(merge_letter_cases(labels.names))
            duplicates = find_near_duplicate_labels(labels.names)
        if duplicates:
            logger.warning(
                "%s: column %s has the near-duplicate values %s, which are treated as different categories; "
                "if they are the same category, use one spelling",
                parser.table.origin,
                quote_text(self.name),
                format_names(duplicates),
            )
        return ParsedColumn(self, labels)

    def _has_high_cardinality(self, labels: EncodedLabels, categories: list[str]) -> bool:
        """Return whether the number of `categories` relative to `len(labels)` indicates free text or an identifier."""
        present_count = len(labels) - _count_missing(labels)
        sample = categories[:100]
        has_sentences = sum(category.count(" ") for category in sample) > 6 * len(sample)
        max_fraction = 0.1 if has_sentences or IDENTIFIER_NAME_PATTERN.search(self.name) else 0.5
        return len(categories) > max(20, max_fraction * present_count) or len(categories) == len(labels) >= 8

    @property
    def numeric_feature_names(self) -> list[str]:
        return []

    def compute_numeric_features(self, values: EncodedLabels) -> list[Array]:
        return []

    def append_scalar(self, value: object, features: list[float], codes: list[int]) -> bool:
        if type(value) is bool:
            codes.extend(self.vocabulary.lookup_codes([str(value)]).tolist())
            return codes[-1] != UNKNOWN_CODE
        if type(value) is int:
            value = str(value)
        if type(value) is str and (code := self.vocabulary.exact_codes.get(value)) is not None:
            codes.append(code)
            return True
        return False

    def transfer_from(self, source: Column) -> Self:
        """Return a copy with `source.categories`, or with the union if `categories` has an entry that is not in them.

        Categories that differ only in spelling, such as "yes" and "TRUE", are treated as equal.
        """
        if not isinstance(source, CategoryColumn):
            return self
        if UNKNOWN_CODE in source.vocabulary.lookup_codes(self.categories):
            return replace(self, categories=tuple(sorted({*source.categories, *self.categories})))
        return replace(self, categories=source.categories)

    def state_dict(self) -> ColumnState:
        state = super().state_dict()
        if self.categories:
            state["values"] = list(self.categories)
        if self.label_dtype:
            state["dtype"] = self.label_dtype
        return state

    @classmethod
    def from_state_dict(cls, state: ColumnState) -> Self:
        return cls(name=state["name"], categories=tuple(state.get("values", ())), label_dtype=state.get("dtype", ""))

    def summarize(self, values: EncodedLabels) -> ColumnSummary:
        categories = [label for label in values.names if label]
        missing_count = _count_missing(values)
        if _is_boolean(categories):
            return ColumnSummary(self.name, "yes/no", format_summary_detail([], missing_count))
        cardinality = "1 value" if len(categories) == 1 else f"{len(categories):,} values"
        return ColumnSummary(self.name, self.kind, format_summary_detail([cardinality], missing_count))

    def format_values(self, decoded: Array, tolerance: float) -> list[str]:
        texts = [category or SpecialValue.MISSING for category in self.categories]
        return [SpecialValue.UNSEEN if code == UNKNOWN_CODE else texts[code] for code in decoded.tolist()]

    def build_onnx_features(self, graph: Graph, input_name: str, missing_markers: Sequence[str]) -> list[Value]:
        """Return the codes of `input_name`: -1 for an unseen category, and the code of "" for `missing_markers`."""
        codes = build_spelling_codes(self.vocabulary, missing_markers)
        encoded = graph.add_input(input_name, object, [1]).apply_operator(
            "LabelEncoder",
            dtype=np.int64,
            domain="ai.onnx.ml",
            keys_strings=list(codes),
            values_int64s=list(codes.values()),
            default_int64=UNKNOWN_CODE,
        )
        return [encoded]


def _count_missing(labels: EncodedLabels) -> int:
    return int(np.count_nonzero(labels.codes == labels.names.index(""))) if "" in labels.names else 0


def _is_boolean(categories: list[str]) -> bool:
    """Return whether all normalized `categories` are in the same one of `_BOOLEAN_WORD_SETS`."""
    if len(categories) > MAX_BOOLEAN_SPELLINGS:
        return False
    words = {normalize_label(category) for category in categories}
    return any(words <= word_set for word_set in _BOOLEAN_WORD_SETS)


def _merge_boolean_spellings(labels: EncodedLabels) -> EncodedLabels:
    """Rename all spellings of each boolean value in `labels` to the lexicographically greatest one."""
    digits = {label: BOOLEAN_DIGITS[normalize_label(label)] for label in sorted(labels.names) if label}
    spellings = {digit: label for label, digit in digits.items()}
    return labels.rename_labels([spellings[digits[label]] if label else "" for label in labels.names])
