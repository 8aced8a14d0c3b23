"""Partitions the rows of a table into segments by one column: by its values, its deciles or its calendar periods."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nntrain.data.inference_data import merge_read_options, select_split
from nntrain.dataset import Array, find_unique
from nntrain.errors import DataError
from nntrain.io.cells import Cells, EncodedLabels, TextColumn, format_cell, to_labels
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import is_path, read_tables
from nntrain.io.table import Table, find_by_name
from nntrain.preprocessing.column_matching import match_columns
from nntrain.preprocessing.column_types.base import Column
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.schema import Schema
from nntrain.preprocessing.type_inference import infer_input_column

MAX_CATEGORY_SEGMENTS = 200  # rarer categories are merged into one segment
MAX_ORDERED_SEGMENTS = 36  # with more distinct numbers or periods, coarser segments are used
BIN_COUNT = 10
MIN_EDGE_DIGITS = 3
MAX_EDGE_DIGITS = 17
MISSING_NAME = "(missing)"
OTHER_NAME = "(other)"


class Segments(NamedTuple):
    """The segment `labels` of the rows of a table. If `is_ordered`, the order of their names is meaningful."""

    labels: EncodedLabels
    is_ordered: bool


def read_segments(
    schema: Schema, source: Any, options: Mapping[str, Any], name: str, row_indices: Array | None = None
) -> Segments:
    """Return the segments of the column `name` for all rows of `source`, or for those at `row_indices`.

    A column of `schema` is parsed as in training. The type of any other is inferred.
    """
    read_options = merge_read_options(schema, options)
    known_columns = {column.name: column for column in (*schema.columns, *schema.targets)}
    column = find_by_name(known_columns, name)
    table = _read_column(schema, source, read_options, name)
    if row_indices is not None:
        table = table.take_rows(row_indices)
    parser = ColumnParser(table, read_options, is_fitted=column is not None)
    is_target = column in schema.targets
    column = replace(column, name=name) if column else infer_input_column(parser, name)
    with suppress(DataError):  # a column that is not an input may have cells that are not of its inferred type
        if column.is_numeric or isinstance(column, DateColumn):
            return _segment_ordered_values(column.parse_values(parser), column)
    labels = CategoryColumn(name).parse_values(parser)
    if is_target:
        labels = labels.rename_labels([read_options.relabel.get(label, label) for label in labels.names])
    return _segment_categories(labels, column)


def _read_column(schema: Schema, source: Any, options: ReadOptions, name: str) -> Table:
    """Return a table with only the column `name` of `source`. The other columns are in memory one chunk at a time."""
    expected_names: Sequence[str] = ()
    if is_path(source):
        source = select_split(source, schema, with_targets=True)
        expected_names = schema.required_names + schema.target_names
    chunks: list[Cells] = []
    for table in read_tables(source, options, expected_names):
        if table.find_column(name) is None and (table.array is not None or not schema.reads_image_files):
            table = match_columns(schema, table, options, with_targets=True)  # which names columns by their position
        if table.find_column(name) is None and table.array is not None and table.array.ndim == 2:
            table = table.expand_array_columns(schema.input_names or None)
        if (match := table.find_column(name)) is None:
            raise DataError(f"--by {name}: {table.describe_missing_columns([name])}")
        table.check_unique_names([match])
        chunks.append(table.columns[match])
    declared_types = {name: table.declared_types[match]} if match in table.declared_types else {}
    return Table(table.origin, {name: _concatenate_cells(chunks)}, declared_types=declared_types)


def _concatenate_cells(chunks: Sequence[Cells]) -> Cells:
    """Concatenate `chunks`. If any is text, all are converted to text."""
    if len(chunks) == 1:
        return chunks[0]
    arrays = [chunk for chunk in chunks if not isinstance(chunk, TextColumn)]
    if len(arrays) == len(chunks):
        return np.concatenate(arrays)
    import pyarrow as pa

    texts = (chunk if isinstance(chunk, TextColumn) else TextColumn.from_labels(to_labels(chunk)) for chunk in chunks)
    strings = (pa.chunked_array(text.arrow).cast(pa.string()) for text in texts if len(text))
    return TextColumn(pa.chunked_array([part for column in strings for part in column.chunks], pa.string()))


def _segment_categories(labels: EncodedLabels, column: Column) -> Segments:
    """Return a segment for each frequent one of `labels`. Spellings of one category of `column` are merged."""
    if isinstance(column, CategoryColumn) and column.categories:
        codes = column.vocabulary.lookup_codes(labels.names).tolist()
        pairs = zip(labels.names, codes, strict=True)
        labels = labels.rename_labels([label if code < 0 else column.categories[code] for label, code in pairs])
    frequent = set(np.argsort(-labels.count_occurrences(), kind="stable")[:MAX_CATEGORY_SEGMENTS].tolist())
    missing_name, other_name = (_make_unique_name(name, labels.names) for name in (MISSING_NAME, OTHER_NAME))
    names = [
        (label if code in frequent else other_name) if label else missing_name
        for code, label in enumerate(labels.names)
    ]
    return Segments(labels.rename_labels(names), is_ordered=False)


def _make_unique_name(name: str, labels: Sequence[str]) -> str:
    while name in labels:
        name = f"({name})"
    return name


def _segment_ordered_values(values: Array, column: Column) -> Segments:
    """Return the segments of the parsed `values` of a number or date `column`, followed by that of missing values."""
    is_present = ~np.isnan(values)
    if isinstance(column, DateColumn):
        present = _label_periods(values[is_present], column.is_time_of_day)
    else:
        present = _label_numbers(values[is_present])
    codes = np.full(len(values), len(present.names), np.int32)
    codes[is_present] = present.codes
    return Segments(EncodedLabels([*present.names, MISSING_NAME], codes), is_ordered=True)


def _label_numbers(values: Array) -> EncodedLabels:
    """Label `values` with themselves if few are distinct, and otherwise with right-closed intervals between deciles."""
    distinct = find_unique(values)
    if len(distinct) <= MAX_ORDERED_SEGMENTS:
        return to_labels(values)
    deciles = np.quantile(values, np.arange(1, BIN_COUNT) / BIN_COUNT, method="lower")
    edges = _round_edges(find_unique(np.minimum(deciles, distinct[-2])))
    texts = [format_cell(edge) for edge in edges.tolist()]
    intervals = [f"({low}, {high}]" for low, high in pairwise(texts)]
    codes = np.searchsorted(edges.astype(values.dtype) if values.dtype.kind == "f" else edges, values)
    return EncodedLabels([f"<= {texts[0]}", *intervals, f"> {texts[-1]}"], codes)


def _round_edges(edges: Array) -> Array:
    """Round the ascending `edges` to the fewest digits that move each by less than a tenth of their minimum spacing."""
    tolerance = np.diff(edges).min() / 10 if len(edges) > 1 else 0
    for digit_count in range(MIN_EDGE_DIGITS, MAX_EDGE_DIGITS + 1):
        rounded = np.array([float(f"{edge:.{digit_count}g}") for edge in edges.tolist()])
        if np.abs(rounded - edges).max() <= tolerance:
            break
    return rounded


def _label_periods(seconds: Array, is_time_of_day: bool) -> EncodedLabels:
    """Label `seconds` with their hour of the day, or with the shortest calendar period of which there are few."""
    if is_time_of_day:
        hours, codes = np.unique(seconds // 3600, return_inverse=True)
        return EncodedLabels([f"{hour:02.0f}:00" for hour in hours], codes)
    days = np.floor(seconds).astype(np.int64).astype("M8[s]").astype("M8[D]")
    months = days.astype("M8[M]")
    for periods in (days, months):
        distinct, codes = np.unique(periods, return_inverse=True)
        if len(distinct) <= MAX_ORDERED_SEGMENTS:
            return EncodedLabels(distinct.astype(str).tolist(), codes)
    quarters = months.astype(np.int64) // 3 + 4 * 1970
    distinct, codes = np.unique(quarters, return_inverse=True)
    if len(distinct) <= MAX_ORDERED_SEGMENTS:
        return EncodedLabels([f"{index // 4}-Q{index % 4 + 1}" for index in distinct.tolist()], codes)
    return _label_numbers(quarters // 4)
