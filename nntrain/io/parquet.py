"""The reader for Parquet files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow.parquet

from nntrain.io.arrow import StoredColumn, from_numpy
from nntrain.io.binary_formats import compute_chunk_row_count, translate_read_errors
from nntrain.io.cells import normalize_cell
from nntrain.io.dataframe import from_arrow
from nntrain.io.limits import check_column_count
from nntrain.io.table import Table


def read_parquet(
    file: IO[bytes], origin: str, should_load_all: Callable[[int], bool], required_columns: Sequence[str] | None
) -> Iterator[Table]:
    """Yield the rows of `file` in chunks, or as one table if `should_load_all(byte_count)` is true.

    If `required_columns` is not None, other columns are not read.
    """
    with translate_read_errors(origin, "Parquet"):
        reader = open_parquet(file, origin)
        names = select_names(reader.schema_arrow, required_columns)
        row_count = reader.metadata.num_rows
        byte_count = estimate_memory_bytes(reader.metadata)
        if not row_count or should_load_all(byte_count):
            yield _add_range_index(from_arrow(origin, reader.read(names)), reader.schema_arrow)
            return
        chunk_row_count = compute_chunk_row_count(row_count, byte_count)
        first_row = 0
        for batch in iter_batches(reader, chunk_row_count, names):
            table = replace(from_arrow(origin, batch), first_row=first_row, file_row_count=row_count)
            yield _add_range_index(table, reader.schema_arrow)
            first_row += len(batch)


def _add_range_index(table: Table, schema: Any) -> Table:
    """Add a named range index, such as consecutive IDs, to `table.stored_columns`. pandas stores only its bounds."""
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}] if step:
            if len(range(start, stop, step)) == (table.file_row_count or len(table)):  # else the metadata is outdated
                values = start + step * np.arange(table.first_row, table.first_row + len(table))
                table.stored_columns = {name: StoredColumn(from_numpy(values)), **table.stored_columns}
    return table


def open_parquet(file: IO[bytes], origin: str) -> Any:
    # With `buffer_size`, a column is read one page at a time instead of one row group at a time.
    # INT96 timestamps after the year 2262 overflow in the default unit, nanoseconds.
    reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us")
    check_column_count(reader.metadata.num_columns, origin)
    return reader


def select_names(schema: Any, required_columns: Sequence[str] | None) -> list[str]:
    """Return the column names of `schema` that are in `required_columns`, or all but an unnamed index if it is None."""
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    if required_columns is None:
        return names
    required_names = set(required_columns)
    return [name for name in names if normalize_cell(name) in required_names]


def iter_batches(reader: Any, max_row_count: int, names: list[str]) -> Iterator[Any]:
    # One iterator over all row groups would retain the data that it has already read.
    for row_group in range(reader.num_row_groups):
        yield from reader.iter_batches(max_row_count, [row_group], names, use_threads=False)


def estimate_memory_bytes(metadata: Any) -> int:
    """Return the uncompressed size that `metadata` declares, but at least 8 bytes per cell."""
    uncompressed_bytes = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return max(uncompressed_bytes, 8 * metadata.num_rows * metadata.num_columns, 1)
