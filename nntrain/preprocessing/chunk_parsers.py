"""Creates the `ColumnParser` of each chunk of a file, such that a date column has one date order in the whole file."""

from collections.abc import Iterable, Iterator

from nntrain.io.read_options import ReadOptions
from nntrain.io.table import Table
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.schema import Schema

MAX_BUFFERED_CHUNKS = 32


def iter_chunk_parsers(schema: Schema, tables: Iterable[Table], options: ReadOptions) -> Iterator[ColumnParser]:
    """Yield a parser for each of `tables`, the chunks of one file after `match_columns` with `schema`.

    While the dates of a column are valid in two orders, up to `MAX_BUFFERED_CHUNKS` are buffered, because a later cell
    may decide the order. A cell that contradicts the order of earlier chunks is a parsing error.
    """
    date_columns = [column for column in schema.columns if isinstance(column, DateColumn) and not column.is_time_of_day]
    date_orders: dict[str, str] = {}
    ambiguous_names: set[str] = set()
    buffered: list[ColumnParser] = []

    def flush_buffer() -> Iterator[ColumnParser]:
        # A column that is unambiguously in another order than in training shows the order of this file.
        file_orders = {
            order
            for column in date_columns
            if (order := date_orders.get(column.name, column.date_order)) != column.date_order
        }
        file_order = file_orders.pop() if len(file_orders) == 1 else None
        for column in date_columns:
            if column.name in ambiguous_names and (order := file_order or column.date_order):
                date_orders.setdefault(column.name, order)
        while buffered:
            yield buffered.pop(0)

    for table in tables:
        parser = ColumnParser(table, options, is_fitted=True, date_orders=date_orders)
        buffered.append(parser)
        for column in date_columns:
            if column.name not in date_orders:
                match column.find_candidate_orders(parser):
                    case [order]:
                        date_orders[column.name] = order
                    case [_, _]:
                        ambiguous_names.add(column.name)
        if ambiguous_names <= date_orders.keys() or len(buffered) == MAX_BUFFERED_CHUNKS:
            yield from flush_buffer()
    yield from flush_buffer()
