"""Finds repeating identifiers on which the target depends, and classifies each as a group or an input."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from nntrain.data.split_selection.sample import (
    Pairs,
    RowSample,
    SampledColumn,
    correlate_pairs,
    count_distinct,
    pair_within_keys,
    sort_rows,
)
from nntrain.dataset import Array
from nntrain.io.cells import MISSING_MARKERS
from nntrain.io.limits import MAX_CATEGORIES
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.column_types.base import IDENTIFIER_NAME_PATTERN

MIN_SUBJECTS = 5  # the default fold count
MIN_UNNAMED_VALUES = 10
MIN_IDENTIFIER_VALUES = 20  # a column with fewer is an ordinary category, unless the evidence for subjects is strong
MIN_SIMILARITY_INPUTS = 2
MAX_COMPARED_LABELS = 50
MAX_SIMILARITY_PAIRS = 1000
MIN_CONSTANT_FRACTION = 0.95
MIN_CONSTANT_CORRELATION = 0.85  # a dominant class alone also makes most pairs equal
STRONG_CORRELATION = 0.5
SIMILAR = 0.3  # this and the next two are thresholds of `Identifier.input_similarity`
NEAR_IDENTICAL = 0.75
IDENTICAL = 0.95

_SUFFIX = r"(_?(id|uuid|guid|no|nr|num|number|code|key|name|ref))"
_SUBJECT_NAME = compile_lazily(
    r"(^|_)(patient|subject|subj|participant|person|individual|respondent|volunteer|donor|student|pupil|speaker|writer"
    rf"|animal|mouse|rat|specimen|lesion){_SUFFIX}$|^(patient|subject|subj|participant|person|individual|respondent"
    r"|volunteer|donor|pupil|speaker|mouse|rat|specimen|mrn|usubjid|subjid|patid|eid)$"
)
_IDENTIFIER_NAME = compile_lazily(
    r"^(customer|client|user|account|member|employee|household|family|device|machine|sensor|unit|session|sample|case"
    rf"|visit|record|recording|batch|group|serial){_SUFFIX}$|^(pid|sid|uid)$"
)
_CATEGORY = (
    r"(store|shop|branch|outlet|warehouse|product|item|sku|article|brand|model|category|cat|class|type|kind|zip|postal"
    r"|post|city|town|county|district|region|state|country|location|station|route|department|dept|word|token|species"
    rf"|breed|variety|make|manufacturer|team|plan|job|occupation|title){_SUFFIX}?$"
)
_CATEGORY_NAME = compile_lazily(rf"(^|_){_CATEGORY}")
_CODE_NAME = compile_lazily(rf"^{_CATEGORY}|_(no|nr|code|key)$")  # of integers that are not quantities
_SERIAL_CODE = compile_lazily(r"(?P<prefix>\D+)\d{2,}|[\da-f-]{16,}", re.IGNORECASE)

type Role = Literal["group", "input", "ambiguous"]


class Identifier(NamedTuple):
    """A `column` whose rows with equal values have correlated targets."""

    column: SampledColumn
    role: Role
    distinct_count: int
    has_constant_target: bool
    input_similarity: float  # the mean correlation of the other inputs between rows with equal values

    @property
    def is_likely_group(self) -> bool:
        return self.has_constant_target or self.input_similarity >= SIMILAR

    def describe_dependence(self) -> str:
        targets = "the same target" if self.has_constant_target else "correlated targets"
        inputs = " and near-identical inputs" if self.input_similarity >= NEAR_IDENTICAL else ""
        return f"rows with the same value have {targets}{inputs}"


def is_identifier_name(column: SampledColumn) -> bool:
    name = column.normalized_name
    return any([IDENTIFIER_NAME_PATTERN.search(column.name), _SUBJECT_NAME.search(name), _IDENTIFIER_NAME.search(name)])


def are_serial_codes(labels: Sequence[str]) -> bool:
    """Return whether `labels` are numbers with one prefix, such as "P001", or else hashes or UUIDs."""
    matches = [_SERIAL_CODE.fullmatch(label) for label in labels[:MAX_COMPARED_LABELS] if label not in MISSING_MARKERS]
    return all(matches) and len({match["prefix"] for match in matches if match}) == 1


def iter_identifiers(sample: RowSample, count_values: Callable[[str], Array]) -> Iterator[Identifier]:
    """Yield the identifiers of `sample`. `count_values` returns the row count of each value of a whole column."""
    for column in sample.columns:
        is_named = is_identifier_name(column)
        if not column.is_discrete or not (is_named or count_distinct(column.values) >= MIN_UNNAMED_VALUES):
            continue
        order = sort_rows(column.values)
        pairs = pair_within_keys(order, column.values)
        correlation = correlate_pairs(sample.response, pairs)
        if not correlation:
            continue
        is_constant = correlation >= MIN_CONSTANT_CORRELATION and _has_equal_targets(sample.targets, pairs)
        similarity = _measure_input_similarity(sample, column, pairs)
        if column.kind == "number":
            is_code = is_named or bool(_CODE_NAME.search(column.normalized_name))
        else:
            is_code = is_named or (column.has_serial_codes and similarity >= SIMILAR)
        if not is_code and column.kind == "number":
            # A quantity differs from a code in that rows with adjacent values are similar too.
            is_new_value = np.diff(column.values[order]) > 0
            adjacent_pairs = order[:-1][is_new_value], order[1:][is_new_value]
            is_target_rough = is_constant and not _is_smooth(sample.response, adjacent_pairs)
            are_inputs_rough = (
                similarity >= NEAR_IDENTICAL
                and similarity - _measure_input_similarity(sample, column, adjacent_pairs) >= STRONG_CORRELATION
            )
            if not (are_inputs_rough or (is_target_rough and similarity >= SIMILAR)):
                continue
        if is_code or is_constant or similarity >= NEAR_IDENTICAL or not column.is_input:
            row_counts = count_values(column.name)
            identifier = Identifier(column, "ambiguous", len(row_counts), is_constant, similarity)
            if role := _choose_role(identifier, correlation, row_counts, len(order) / len(sample)):
                yield identifier._replace(role=role)


def _choose_role(identifier: Identifier, correlation: float, row_counts: Array, present_fraction: float) -> Role | None:
    """Return the role of `identifier`, or None if it needs none. `row_counts` has the row count of each value."""
    column = identifier.column
    is_named = is_identifier_name(column)
    repeated_fraction = present_fraction * row_counts[row_counts > 1].sum() / row_counts.sum()
    if not is_named and repeated_fraction < 0.5:
        return None
    if _SUBJECT_NAME.search(column.normalized_name) and len(row_counts) >= MIN_SUBJECTS:
        return "group"
    is_constant = identifier.has_constant_target
    has_fingerprint = identifier.input_similarity >= NEAR_IDENTICAL
    is_category = bool(_CATEGORY_NAME.search(column.normalized_name))
    if len(row_counts) < MIN_IDENTIFIER_VALUES:
        is_subject = (is_constant or has_fingerprint) if is_named else identifier.input_similarity >= IDENTICAL
        return "group" if is_subject and not is_category and len(row_counts) >= MIN_SUBJECTS else "input"
    if row_counts.mean() < 2 or len(row_counts) > MAX_CATEGORIES:  # too few rows per value to learn its effect
        return "group"
    if is_category:
        if is_constant and has_fingerprint:
            return "group"
        return "ambiguous" if is_constant and is_named else "input"
    if has_fingerprint or (is_constant and (is_named or identifier.input_similarity >= SIMILAR)):
        return "group"
    return "ambiguous" if correlation >= STRONG_CORRELATION else "input"


def _has_equal_targets(targets: Array, pairs: Pairs) -> bool:
    return bool((targets[pairs[0]] == targets[pairs[1]]).all(axis=1).mean() >= MIN_CONSTANT_FRACTION)


def _is_smooth(response: Array, adjacent_pairs: Pairs) -> bool:
    """Return whether the rows of `adjacent_pairs` differ in `response` by less than half as much as random rows."""
    differences = response[adjacent_pairs[0]] - response[adjacent_pairs[1]]
    return bool((differences**2).mean() < (response**2).mean())


def _measure_input_similarity(sample: RowSample, identifier: SampledColumn, pairs: Pairs) -> float:
    """Return the mean agreement within `pairs` of the inputs other than `identifier`: 0 by chance, and 1 if equal."""
    first, second = (rows[:: len(rows) // MAX_SIMILARITY_PAIRS + 1] for rows in pairs)
    numbers = sample.numeric_inputs
    is_compared = numbers.any(axis=0) & np.array(
        [column is not identifier for column in sample.get_inputs("number")], bool
    )
    agreements = list(1 - np.mean((numbers[first] - numbers[second])[:, is_compared] ** 2, axis=0) / 2)
    for column in sample.get_inputs("category"):
        codes = np.nan_to_num(column.values + 1).astype(np.intp)
        chance_disagreement = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
        if column is not identifier and chance_disagreement > 0:
            agreements.append(1 - np.mean(codes[first] != codes[second]) / chance_disagreement)
    return float(np.sum(agreements)) / max(len(agreements), MIN_SIMILARITY_INPUTS)
