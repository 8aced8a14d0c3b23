"""Selects the input columns of a training file, and infers their types."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from nntrain.dataset import Array
from nntrain.errors import ConfigError, DataError
from nntrain.io.cells import TextColumn
from nntrain.io.limits import check_memory
from nntrain.io.read_options import ColumnRoles
from nntrain.io.table import generate_column_names, quote_text
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.base import CONSTANT, EMPTY, ParsedColumn
from nntrain.preprocessing.column_types.category import HIGH_CARDINALITY, CategoryColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.column_types.registry import TEXT_KIND
from nntrain.preprocessing.index_columns import DATA_FRAME_INDEX, is_index_column
from nntrain.preprocessing.parser import ColumnParser, mask_missing_values
from nntrain.preprocessing.schema import RawInputs, Schema
from nntrain.preprocessing.sentinel_numbers import detect_sentinels
from nntrain.preprocessing.type_inference import parse_training_column

logger = logging.getLogger("nntrain")

MAX_LISTED_COLUMNS = 8
MIN_TEXT_VALUES = 20  # a column with no more distinct values than this, or than the next fraction, is a category
MIN_TEXT_VALUE_FRACTION = 0.1
MIN_SENTENCE_SPACES = 3

_BIT_DEPTHS = {"uint8": 8, "uint16": 16}


class SelectedInputs(NamedTuple):
    """A `schema` with its input columns, their values, and a summary of each used or excluded column."""

    schema: Schema
    raw_inputs: RawInputs
    column_summaries: list[ColumnSummary]


def select_inputs(
    parser: ColumnParser, roles: ColumnRoles, schema: Schema, candidates: Sequence[ParsedColumn]
) -> SelectedInputs:
    """Add the inputs of `parser.table` to `schema`. `candidates` is the result of `parse_candidates`."""
    table = parser.table
    if table.array is not None:
        return _select_array_inputs(parser, table.array, roles, schema)
    generated_names = set(generate_column_names(len(table.columns)))
    candidates = [
        parsed for parsed in candidates if parsed.exclusion_reason != EMPTY or parsed.column.name not in generated_names
    ]
    _log_excluded_columns(table.origin, [parsed for parsed in candidates if parsed.exclusion_reason])
    selected = [parsed for parsed in candidates if not parsed.exclusion_reason]
    if not selected and not roles.image_column:
        raise DataError(
            f"{table.origin} has no usable input column",
            hint="add an input column, or list an excluded column in data.inputs",
        )
    schema = replace(schema, columns=tuple(parsed.column for parsed in selected), file_columns=tuple(table.columns))
    schema = _apply_shape(schema, roles.shape, len(selected))
    byte_count = 8 * len(table) * len(schema.numeric_feature_names)
    check_memory(byte_count, f"reading {table.origin}", "reduce the row or column count")
    summaries = [_summarize_shape(schema.shape)] if schema.shape else [parsed.summarize() for parsed in candidates]
    raw_inputs = schema.assemble_inputs([parsed.values for parsed in selected], len(table))
    return SelectedInputs(schema, raw_inputs, summaries)


def parse_candidates(parser: ColumnParser, roles: ColumnRoles, is_first_chunk: bool) -> list[ParsedColumn]:
    """Parse the candidate inputs in `parser.table`. Those in `roles.inputs` or `roles.columns` are never excluded.

    `is_first_chunk` is set if the file has rows beyond that table. An input array has no candidates.
    """
    if parser.table.array is not None:
        return []
    explicit_names = {*(roles.inputs or ()), *roles.columns}
    non_input_names = {
        *roles.targets,
        *roles.ignore,
        roles.weights,
        roles.exposure,
        roles.image_column,
        *({roles.group} - explicit_names),
    }
    all_names = dict.fromkeys(parser.table.columns if roles.inputs is None else roles.inputs)

    def parse_candidate(name: str) -> ParsedColumn:
        parsed = parse_training_column(parser, name, NumberColumn.kind if roles.shape else roles.columns.get(name))
        is_index = roles.drop_index and is_index_column(parser.table, parsed)
        return replace(parsed, exclusion_reason=DATA_FRAME_INDEX) if is_index else parsed

    candidates = parser.map_columns(parse_candidate, [name for name in all_names if name not in non_input_names])
    varying_count = sum(parsed.exclusion_reason not in (EMPTY, CONSTANT, DATA_FRAME_INDEX) for parsed in candidates)
    for index, parsed in enumerate(candidates):
        if not parsed.exclusion_reason:
            continue
        column = parsed.column
        is_pixel = bool(roles.shape) and parsed.exclusion_reason != DATA_FRAME_INDEX
        is_required = is_pixel or column.name in explicit_names
        is_waived = not roles.image_column and _should_waive_exclusion(
            parsed.exclusion_reason, varying_count, is_first_chunk
        )
        if is_required or is_waived:
            if _is_required_text(parser, roles, parsed):
                parsed = parse_training_column(parser, column.name, TEXT_KIND)
            elif parsed.values is None:
                parsed = parse_training_column(parser, column.name, column.kind)
            candidates[index] = replace(parsed, exclusion_reason="")
    if parser.options.sentinel_numbers == "missing" and not roles.shape:
        _mask_sentinel_numbers(candidates)
    return candidates


def _mask_sentinel_numbers(candidates: list[ParsedColumn]) -> None:
    """Replace each number column of `candidates` that has sentinels by one in which they are missing values."""
    indices = [
        index
        for index, parsed in enumerate(candidates)
        if isinstance(parsed.column, NumberColumn) and not parsed.exclusion_reason
    ]
    for index, sentinels in zip(
        indices, detect_sentinels([candidates[index].values for index in indices]), strict=True
    ):
        if sentinels:
            parsed = candidates[index]
            column = replace(cast("NumberColumn", parsed.column), sentinels=sentinels)
            candidates[index] = ParsedColumn(column, mask_missing_values(parsed.values, sentinels))


def _is_required_text(parser: ColumnParser, roles: ColumnRoles, parsed: ParsedColumn) -> bool:
    """Return whether `parsed`, which must be an input despite its exclusion reason, is inferred to be text."""
    if parsed.exclusion_reason != HIGH_CARDINALITY or not _may_infer_text(parser, roles, parsed):
        return False
    from nntrain.preprocessing.text.detection import TextProfile

    return TextProfile(parser, parsed.column.name).is_better_as_text


def _may_infer_text(parser: ColumnParser, roles: ColumnRoles, parsed: ParsedColumn) -> bool:
    """Return whether `parsed` is a column of strings that only inference has made a category."""
    name = parsed.column.name
    is_declared = name in roles.columns or parser.table.declared_types.get(name) == CategoryColumn.kind
    has_strings = parsed.column.is_categorical and isinstance(parser.table.columns[name], TextColumn)
    return roles.detect_text and has_strings and not is_declared


def find_possible_texts(
    parser: ColumnParser, roles: ColumnRoles, candidates: Sequence[ParsedColumn]
) -> list[ParsedColumn]:
    """Return the `candidates` that may be free text: those with many distinct values, which may consist of words.

    This test is cheap, so that other tables do not import the modules for text.
    """

    def may_be_text(parsed: ParsedColumn) -> bool:
        if parsed.exclusion_reason not in ("", HIGH_CARDINALITY) or not _may_infer_text(parser, roles, parsed):
            return False
        cells = parser.get_text(parsed.column.name)
        is_category = not parsed.exclusion_reason
        if is_category and len(parsed.values.names) <= max(MIN_TEXT_VALUES, MIN_TEXT_VALUE_FRACTION * len(cells)):
            return False
        min_space_count = MIN_SENTENCE_SPACES if is_category else 1
        sample = parser.sample_cells(cells)
        has_plain_words = not is_category and 2 * sum(map(str.isalpha, sample)) > len(sample)
        return has_plain_words or any(cell.count(" ") >= min_space_count or not cell.isascii() for cell in sample)

    return list(filter(may_be_text, candidates))


def _should_waive_exclusion(reason: str, varying_count: int, is_first_chunk: bool) -> bool:
    """Return whether to keep a column despite the exclusion `reason`.

    With `is_first_chunk`, later rows may vary. `varying_count` is the number of non-empty, non-constant candidates.
    """
    if reason == EMPTY:
        return is_first_chunk
    if reason == CONSTANT:
        return is_first_chunk or varying_count == 0
    return varying_count == 1 and reason != DATA_FRAME_INDEX


def _log_excluded_columns(origin: str, excluded: list[ParsedColumn]) -> None:
    if not excluded:
        return
    listing = ", ".join(
        f"{quote_text(parsed.column.name)} ({parsed.exclusion_reason})" for parsed in excluded[:MAX_LISTED_COLUMNS]
    )
    if len(excluded) > MAX_LISTED_COLUMNS:
        listing += f" and {len(excluded) - MAX_LISTED_COLUMNS:,} more"
    logger.info("%s: excluded %s; to include a column, set its type in data.columns", origin, listing)


def _select_array_inputs(parser: ColumnParser, array: Array, roles: ColumnRoles, schema: Schema) -> SelectedInputs:
    names = generate_column_names(array.shape[1]) if array.ndim == 2 else []
    schema = replace(schema, columns=tuple(map(NumberColumn, names)), file_columns=tuple(names))
    schema = _apply_shape(schema, roles.shape, math.prod(array.shape[1:]))
    raw_inputs = schema.parse_inputs(parser)
    if not schema.shape:
        if parser.options.sentinel_numbers == "missing" and any(sentinels := detect_sentinels(raw_inputs.numeric.T)):
            columns = (NumberColumn(name, sentinels=markers) for name, markers in zip(names, sentinels, strict=True))
            schema = schema.replace_columns(columns)
            raw_inputs = schema.parse_inputs(parser)
        return SelectedInputs(schema, raw_inputs, [ColumnSummary("inputs", "numbers", f"{len(names):,} per row")])
    bit_depth = _BIT_DEPTHS.get(raw_inputs.numeric.dtype.name)
    return SelectedInputs(replace(schema, bit_depth=bit_depth), raw_inputs, [_summarize_shape(schema.shape)])


def _summarize_shape(shape: tuple[int, ...]) -> ColumnSummary:
    height, width, channels = shape
    return ColumnSummary("inputs", "images" if height > 1 else "signals", f"{height} x {width}, {channels} channel(s)")


def _apply_shape(schema: Schema, shape: Sequence[int] | None, input_count: int) -> Schema:
    """Return `schema` with the `data.shape` setting `shape` expanded to (height, width, channels)."""
    if not shape:
        return schema
    if math.prod(shape) != input_count:
        raise ConfigError(
            f"{' x '.join(map(str, shape))} requires {math.prod(shape):,} values, but a row has {input_count:,} inputs",
            ("data", "shape"),
            hint="change data.shape, or add the other columns to data.ignore",
        )
    match shape:
        case [length]:
            return replace(schema, shape=(1, length, 1))
        case [height, width]:
            return replace(schema, shape=(height, width, 1))
        case _:
            return replace(schema, shape=tuple(shape))
