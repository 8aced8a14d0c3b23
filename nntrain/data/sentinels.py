"""The sentinel numbers of a whole training file: those of its targets, and the warning that lists all of them."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from nntrain.io.table import format_names
from nntrain.preprocessing.column_types.base import Column
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.schema import Schema
from nntrain.preprocessing.sentinel_numbers import detect_sentinels

logger = logging.getLogger("nntrain")


def detect_target_sentinels(parser: ColumnParser, schema: Schema, inputs: Sequence[Column]) -> Schema:
    """Return `schema` with the sentinels of its numeric targets, which may be those of the `inputs`."""
    shared = list(_group_by_sentinel(inputs))
    targets = []
    for column in schema.targets:
        if isinstance(column, NumberColumn):
            [sentinels] = detect_sentinels([column.parse_values(parser)], shared)
            column = replace(column, sentinels=sentinels)
        targets.append(column)
    return replace(schema, targets=tuple(targets))


def _group_by_sentinel(columns: Sequence[Column]) -> dict[str, list[str]]:
    """Return the names of the number `columns` that have each sentinel."""
    names: dict[str, list[str]] = {}
    for column in columns:
        for sentinel in column.sentinels if isinstance(column, NumberColumn) else ():
            names.setdefault(sentinel, []).append(column.name)
    return names


def log_sentinel_numbers(origin: str, schema: Schema) -> None:
    for sentinel, names in _group_by_sentinel((*schema.targets, *schema.columns)).items():
        message = "%s: %s is read as a missing value in %s; if it is a real value, set data.sentinel_numbers to keep"
        logger.warning(message, origin, sentinel, format_names(names))
