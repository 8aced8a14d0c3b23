"""The registered column types."""

from nntrain.errors import DataError
from nntrain.preprocessing.column_types.base import Column
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.stored_format import ColumnState

COLUMN_TYPES: list[type[Column]] = [NumberColumn, DateColumn, CategoryColumn]
"""The types in inference order. `CategoryColumn` accepts every column, so it must be last."""

TEXT_KIND = "text"
"""The type of free text, which is inferred after the others, by `text_screening`. Its module is imported on demand."""


def get_column_type(kind: str) -> type[Column]:
    if kind == TEXT_KIND:
        from nntrain.preprocessing.column_types.text import FreeTextColumn

        return FreeTextColumn
    for column_type in COLUMN_TYPES:
        if column_type.kind == kind:
            return column_type
    kinds = ", ".join([*(column_type.kind for column_type in COLUMN_TYPES), TEXT_KIND])
    raise DataError(f"unknown column type {kind!r}; this version of nntrain supports {kinds}")


def load_column(state: ColumnState) -> Column:
    return get_column_type(state["kind"]).from_state_dict(state)
