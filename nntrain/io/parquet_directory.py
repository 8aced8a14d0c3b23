"""The reader for a directory of Parquet part files, with Hive partitions such as `year=2024/` as columns."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from nntrain.errors import DataError
from nntrain.io.binary_formats import compute_chunk_row_count, translate_read_errors
from nntrain.io.dataframe import from_arrow
from nntrain.io.limits import check_column_count
from nntrain.io.parquet import estimate_memory_bytes, iter_batches, open_parquet, select_names
from nntrain.io.parquet_parts import list_parquet_parts
from nntrain.io.table import Table, format_names
from nntrain.patterns import compile_lazily

log = logging.getLogger("nntrain")

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ZERO_PADDED_PATTERN = compile_lazily(r"0\d{3,}|0x.*")  # a code, unlike a month such as 01
# The files that these logs no longer list remain in the directory.
_TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def read_parquet_directory(
    directory: Path, origin: str, should_load_all: Callable[[int], bool], required_columns: Sequence[str] | None
) -> Iterator[Table]:
    """Yield the rows of all part files in `directory` like `read_parquet`, in the order of their paths."""
    _check_no_transaction_log(directory, origin)
    parts, other_files = list_parquet_parts(directory)
    if other_files:
        log.info("%s: skipped files that are not Parquet (%d, such as %s)", origin, len(other_files), other_files[0])
    schemas = []
    row_count = 0
    byte_count = 0
    for part in parts:
        with _open_part(part) as reader:
            schemas.append(reader.schema_arrow)
            row_count += reader.metadata.num_rows
            byte_count += estimate_memory_bytes(reader.metadata)
    schema = _unify_schemas(parts, schemas, origin)
    partition_columns = _parse_partitions(directory, parts, schema)
    for name, column in partition_columns.items():
        schema = schema.append(pa.field(name, column.type))
    check_column_count(len(schema), origin)
    schema = pa.schema(map(schema.field, select_names(schema, required_columns)), schema.metadata)
    load_all = not row_count or should_load_all(byte_count)
    chunk_row_count = row_count + 1 if load_all else compute_chunk_row_count(row_count, byte_count)
    first_row = 0
    batches: list[Any] = []
    batched_row_count = 0
    for part_index, part in enumerate(parts):
        constants = {name: column[part_index] for name, column in partition_columns.items()}
        for batch in _iter_part_batches(part, schema, constants, chunk_row_count):
            batches.append(batch)
            batched_row_count += len(batch)
            if not load_all and (batched_row_count >= chunk_row_count or first_row + batched_row_count == row_count):
                table = from_arrow(origin, pa.Table.from_batches(batches))
                yield replace(table, first_row=first_row, file_row_count=row_count)
                first_row += batched_row_count
                batches = []
                batched_row_count = 0
    if load_all:
        yield from_arrow(origin, pa.Table.from_batches(batches, schema))


@contextmanager
def _open_part(part: Path) -> Iterator[Any]:
    with translate_read_errors(str(part), "Parquet"), part.open("rb") as file:
        yield open_parquet(file, str(part))


def _iter_part_batches(part: Path, schema: Any, constants: dict[str, Any], max_row_count: int) -> Iterator[Any]:
    """Yield the rows of `part` as batches of `schema`. A column that `part` lacks is in `constants`, or is null."""
    with _open_part(part) as reader:
        names = set(reader.schema_arrow.names).intersection(schema.names)
        for batch in iter_batches(reader, max_row_count, list(names)):
            columns = []
            for field in schema:
                if field.name in names:
                    columns.append(batch[field.name].cast(field.type))
                elif field.name in constants:
                    columns.append(pa.repeat(constants[field.name], len(batch)))
                else:
                    columns.append(pa.nulls(len(batch), field.type))
            yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _check_no_transaction_log(directory: Path, origin: str) -> None:
    for pattern, table_format in _TRANSACTION_LOGS.items():
        if any(directory.glob(pattern)):
            raise DataError(
                f"{origin} is a table in the {table_format} format, whose files may include deleted or replaced rows",
                hint="export the current version of the table as Parquet",
            )


def _unify_schemas(parts: Sequence[Path], schemas: Sequence[Any], origin: str) -> Any:
    """Return a schema for all `parts`, whose `schemas` may lack later columns or have narrower types."""
    widest_index = max(range(len(parts)), key=lambda index: len(schemas[index]))
    names = set(select_names(schemas[widest_index], None))
    hint = "specify one file, or move the files of other tables out of the directory"
    for part, schema in zip(parts, schemas, strict=True):
        if extra_names := [name for name in select_names(schema, None) if name not in names]:
            raise DataError(
                f"{origin}: {part} has the column {format_names(extra_names)}, but {parts[widest_index]} does not",
                hint=hint,
            )
    if not all(map(schemas[0].equals, schemas)):  # Arrow cannot unify a dictionary type with its value type
        schemas = [pa.schema(map(_decode_dictionary_field, schema), schema.metadata) for schema in schemas]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"{origin}: the part files have incompatible column types ({error})", hint=hint) from None


def _decode_dictionary_field(field: Any) -> Any:
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def _parse_partitions(directory: Path, parts: Sequence[Path], schema: Any) -> dict[str, Any]:
    """Return an array with the value of each of `parts` for every partition key that is not a column of `schema`."""
    # If `directory` is itself a partition, its keys apply too.
    own_names = list(takewhile(lambda name: "=" in name, reversed(directory.absolute().parts)))[::-1]
    partitions = []
    for part in parts:
        names = [*own_names, *part.parts[len(directory.parts) : -1]]
        pairs = [name.split("=", 1) for name in names if "=" in name]
        partitions.append({unquote(key): unquote(value) for key, value in pairs})
    pandas_columns = (schema.pandas_metadata or {}).get("columns", ())
    text_keys = {
        column["name"]
        for column in pandas_columns
        if column["pandas_type"] == "unicode" or column["numpy_type"] == "str"
    }
    return {
        key: _convert_partition_values(
            [partition.get(key, _NULL_PARTITION) for partition in partitions], key in text_keys
        )
        for key in dict.fromkeys(key for partition in partitions for key in partition)
        if key not in schema.names
    }


def _convert_partition_values(values: list[str], is_text: bool) -> Any:
    """Return `values` as an array of the first type that represents them all: number, boolean, time or string."""
    strings = pa.array([None if value == _NULL_PARTITION else value for value in values], pa.string())
    if not is_text and not any(map(_ZERO_PADDED_PATTERN.fullmatch, values)):
        for data_type in (pa.int64(), pa.float64(), pa.bool_(), pa.date32(), pa.timestamp("us")):
            with suppress(pa.ArrowInvalid):
                converted = strings.cast(data_type)
                if len(converted.unique()) == len(strings.unique()):
                    return converted
    return strings
