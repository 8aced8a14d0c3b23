"""Reads inference data from any source, and encodes it with a model's fitted `Encoder`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nntrain.data.disk_dataset import collect_chunks
from nntrain.dataset import Array, ArrayDataset, Dataset, LazyDataset
from nntrain.errors import DataError
from nntrain.io.column_conversion import IN_MEMORY_ORIGIN
from nntrain.io.prefetch import prefetch
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import FILE_COLUMN, get_image_names, hash_arrays, hash_in_background, is_path, read_tables
from nntrain.io.split_directories import find_split_directories
from nntrain.io.table import Table, format_names, normalize_name
from nntrain.preprocessing.chunk_parsers import iter_chunk_parsers
from nntrain.preprocessing.column_matching import match_columns
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.drift_warnings import DriftWarnings
from nntrain.preprocessing.encoder import Encoder, NonFiniteInputError
from nntrain.preprocessing.fast_path import encode_fast_path, extract_raw_inputs, iter_cache_sized_chunks
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.percent_checks import check_input_percent_scales, check_target_percent_scales
from nntrain.preprocessing.schema import RawInputs, Schema
from nntrain.preprocessing.targets import compute_labeled_mask, parse_log_exposures, parse_sample_weights, parse_targets

if TYPE_CHECKING:
    from nntrain.data.image_tables import ImageTableReader
    from nntrain.stored_format import InputSummary

logger = logging.getLogger("nntrain")

PREFETCH_THRESHOLD_BYTES = 4 << 20
"""The file size above which batches are read and encoded in background threads."""


class Batch(NamedTuple):
    """An encoded `dataset`, with the unparsed cells of its rows in `kept_columns`. Each column has `tolist()`."""

    dataset: ArrayDataset
    kept_columns: dict[str, Any]
    image_names: Array | None = None  # the image file of each row of the arrays of `dataset`


def read_batches(
    encoder: Encoder,
    source: Any,
    options: Mapping[str, Any],
    *,
    with_targets: bool,
    keep: Sequence[str] = (),
    summary: InputSummary | None = None,
    monitor: DriftWarnings | None = None,
) -> Iterator[Batch]:
    """Yield the rows of `source` in order, encoded with `encoder`, in at least one batch.

    `source` is a path, "-", an array, a dict of columns or a data frame. `options` overrides fields of the model's
    `ReadOptions`. With `with_targets`, rows without a target are skipped. `keep` names the `kept_columns`.
    The rows are compared with the `summary` of the training inputs, or passed to a `monitor` instead.
    """
    if not (options or with_targets or keep or monitor) and (fast_dataset := encode_fast_path(encoder, source)):
        yield Batch(fast_dataset, {})
        return
    schema = encoder.schema
    drift = monitor or DriftWarnings(encoder, summary)
    if not (options or with_targets or keep) and (raw_inputs := extract_raw_inputs(schema, source)):
        yield from _encode_raw_inputs(encoder, raw_inputs, drift)
        return
    read_options = merge_read_options(schema, options)
    if is_path(source):
        source = select_split(source, schema, with_targets)
    elif schema.reads_image_files and isinstance(source, list | tuple) and source and all(map(is_path, source)):
        source = {schema.image_column or FILE_COLUMN: list(map(str, source))}
    expected_names = schema.required_names + schema.target_names if is_path(source) else []
    origin = ""
    read_count = 0
    encoded_count = 0
    image_reader: ImageTableReader | None = None

    def match_table(table: Table) -> Table:
        nonlocal image_reader
        if table.array is not None or not schema.reads_image_files:
            return match_columns(schema, table, read_options, with_targets)
        from nntrain.data.image_tables import ImageTableReader

        image_reader = image_reader or ImageTableReader(schema, source, read_options, with_targets)
        return image_reader.match_columns(table)

    def encode_batches(parser: ColumnParser) -> Iterator[Batch]:
        nonlocal origin, read_count, encoded_count
        table = parser.table
        table_encoder = encoder.table_encoder if image_reader else encoder
        try:
            dataset = _encode_table(table_encoder, parser, with_targets, drift)
        except DataError:
            from nntrain.io.data_rows import clear_total_labels

            # A row of totals gets a prediction too, even if its label is in a numeric or date column.
            names = [column.name for column in schema.columns if not (column.is_categorical or column.is_text)]
            if with_targets or not table.locate_row or (cleared := clear_total_labels(table, names)) is None:
                raise
            cleared_parser = ColumnParser(cleared, read_options, is_fitted=True, date_orders=parser.date_orders)
            dataset = _encode_table(table_encoder, cleared_parser, with_targets, drift)
        origin = table.origin
        read_count += len(table)
        encoded_count += len(dataset)
        if image_reader is None:
            yield Batch(dataset, _select_kept_columns(table, keep, dataset), get_image_names(table))
            return
        for chunk, rows, image_names in image_reader.iter_decoded_chunks(table, dataset):
            yield Batch(chunk, _select_kept_columns(table, keep, replace(dataset, row_indices=rows)), image_names)

    def iter_batches(tables: Iterator[Table]) -> Iterator[Batch]:
        for parser in iter_chunk_parsers(schema, map(match_table, tables), read_options):
            for batch in encode_batches(parser):
                drift.record_rows(batch.dataset)
                yield batch

    number_columns = () if with_targets else _select_number_columns(schema, read_options, keep)
    table_options = replace(read_options, is_prediction=not with_targets, number_columns=number_columns)
    tables = read_tables(source, table_options, expected_names, labeled=with_targets)
    yield from prefetch(iter_batches(prefetch(tables))) if _should_prefetch(source) else iter_batches(tables)
    drift.log_warnings(origin)
    if image_reader:
        image_reader.check_empty_cells(origin)
    if with_targets and not encoded_count:
        names = format_names(schema.target_names)
        raise DataError(f"{origin} has no row with a value for {names}, so no metric can be computed")
    if encoded_count < read_count:
        names = format_names(schema.target_names)
        logger.warning("%s: skipped %s row(s) with no value for %s", origin, f"{read_count - encoded_count:,}", names)


def _select_number_columns(schema: Schema, options: ReadOptions, keep: Sequence[str]) -> set[str]:
    """Return the inputs in which a cell such as 1.234 is that number, and whose text is not needed for `keep`."""
    columns = [column for column in (*schema.columns, schema.exposure) if isinstance(column, NumberColumn)]
    if schema.shape or options.decimal == "comma" or any(column.decimal_mark == "," for column in columns):
        return set()
    kept_names = set(map(normalize_name, keep))
    return {
        column.name
        for column in columns
        if not (column.unit or column is schema.exposure or (keep and normalize_name(column.name) in kept_names))
    }


def _encode_raw_inputs(encoder: Encoder, raw_inputs: RawInputs, drift: DriftWarnings) -> Iterator[Batch]:
    for chunk in iter_cache_sized_chunks(raw_inputs):
        dataset = encoder.encode_inputs(chunk, IN_MEMORY_ORIGIN, drift)
        drift.record_rows(dataset)
        yield Batch(dataset, {})
    drift.log_warnings(IN_MEMORY_ORIGIN)


def read_dataset(encoder: Encoder, path: Path, options: Mapping[str, Any]) -> tuple[Dataset, str, Array | None]:
    """Return the encoded validation or test data at `path`, its SHA-256 hex digest, and the names of any images."""
    get_file_hash = hash_in_background(path)
    name_chunks = []

    def iter_chunks() -> Iterator[ArrayDataset]:
        for batch in read_batches(encoder, path, options, with_targets=True):
            if batch.image_names is not None:
                name_chunks.append(batch.image_names)
            yield batch.dataset

    dataset = collect_chunks(iter_chunks(), True)
    image_names = np.concatenate(name_chunks) if name_chunks else None
    if get_file_hash and image_names is None:
        return dataset, get_file_hash(), None
    chunks = [dataset.rows] if isinstance(dataset, LazyDataset) else dataset.iter_chunks()
    digest = hash_arrays(array for chunk in chunks for array in _get_hashed_arrays(chunk))
    return dataset, hash_arrays([np.array(digest + get_file_hash(), bytes)]) if get_file_hash else digest, image_names


def _get_hashed_arrays(chunk: ArrayDataset) -> list[Array | None]:
    return [chunk.numeric, chunk.targets, *([] if chunk.texts is None else [chunk.texts.values])]


def select_split(source: Any, schema: Schema, with_targets: bool) -> Any:
    """Return the held-out split of the path `source` if it is a pre-split dataset, and otherwise `source`."""
    classes = schema.targets[0].categories
    splits = find_split_directories(Path(source), {*classes, *schema.relabel}, with_targets and bool(classes))
    if splits:
        source = splits.get("test") or splits.get("validation") or splits["train"]
        logger.info("reading %s", source)
    return source


def _should_prefetch(source: Any) -> bool:
    return is_path(source) and os.path.isfile(source) and os.path.getsize(source) > PREFETCH_THRESHOLD_BYTES


def merge_read_options(schema: Schema, overrides: Mapping[str, Any]) -> ReadOptions:
    """Apply `overrides` to `schema.read_options`. "missing" and "relabel" extend the training values."""
    if not overrides:
        return schema.read_options
    return replace(
        replace(schema.read_options, **overrides),
        missing=(*schema.missing, *overrides.get("missing", ())),
        relabel=schema.relabel | overrides.get("relabel", {}),
    )


def _encode_table(encoder: Encoder, parser: ColumnParser, with_targets: bool, drift: DriftWarnings) -> ArrayDataset:
    schema = encoder.schema
    table = parser.table
    raw_inputs = schema.parse_inputs(parser)
    if table.array is None:
        check_input_percent_scales(encoder, parser, raw_inputs.numeric)
    try:
        dataset = encoder.encode_inputs(raw_inputs, table.origin, drift)
    except NonFiniteInputError as error:
        if error.name not in table.columns:
            raise
        raise table.make_cell_error(error.name, error.row - table.first_row, error.reason) from None
    if not with_targets:
        log_exposures = parse_log_exposures(parser, schema.exposure, True)
        return dataset if log_exposures is None else replace(dataset, log_exposures=log_exposures)
    targets = parse_targets(parser, schema.targets)
    check_target_percent_scales(encoder, parser, targets)
    if (is_invalid := encoder.targets.find_invalid_values(targets)) is not None and is_invalid.any():
        row, index = np.argwhere(is_invalid)[0]
        reason = "is not positive, but data.target_transform 'log' requires positive targets"
        raise table.make_cell_error(schema.target_names[index], row, reason)
    weights = _parse_optional_weights(parser, schema)
    is_labeled = compute_labeled_mask(targets, parser.options.partial_targets)
    dataset = replace(dataset, log_exposures=parse_log_exposures(parser, schema.exposure, is_labeled))
    row_indices = np.flatnonzero(is_labeled)
    return replace(dataset, targets=encoder.targets.encode(targets), weights=weights, row_indices=row_indices)


def _parse_optional_weights(parser: ColumnParser, schema: Schema) -> Array | None:
    """Return the sample weights, or None if the training file or `parser.table` has no weight column."""
    if schema.weights and (name := parser.table.find_column(schema.weights.name)):
        return parse_sample_weights(parser, replace(schema.weights, name=name))
    return None


def _select_kept_columns(table: Table, keep: Sequence[str], dataset: ArrayDataset) -> dict[str, Any]:
    """Return the columns `keep` of `table` for the rows of `dataset`, preceded by `FILE_COLUMN` for images."""
    names = [FILE_COLUMN, *keep] if table.array is not None and FILE_COLUMN in table.columns else list(keep)
    if table.array is not None and table.array.ndim == 2 and set(keep) - table.columns.keys():
        table = table.expand_array_columns()
    kept_columns = {}
    for name in names:
        if (match := name if name in table.stored_columns else table.find_column(name, names)) is None:
            raise DataError(f"--keep {name}: {table.describe_missing_columns([name])}")
        cells = table.stored_columns.get(match) or table.columns[match]
        kept_columns[name] = cells if len(dataset) == len(table) else cells[dataset.row_indices]
    return kept_columns
