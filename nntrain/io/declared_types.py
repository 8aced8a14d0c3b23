"""The columns that a typed source declares as strings or categoricals, for `Table.declared_types`."""

from collections.abc import Iterable
from typing import Any


def find_series_types(names: Iterable[str], columns: Iterable[Any]) -> dict[str, str]:
    """Return the declared type, by name, of each of `columns` that is a pandas series of strings or a categorical."""
    declared_types = {}
    for name, column in zip(names, columns, strict=True):
        if not hasattr(column, "iloc") or column.ndim != 1 or column.dtype.kind not in "OU":
            continue
        if column.dtype.name == "category":
            declared_types[name] = "category"
        elif _is_string_series(column):
            declared_types[name] = "string"
    return declared_types


def _is_string_series(column: Any) -> bool:
    if column.dtype.name != "object":
        return "str" in column.dtype.name
    return {type(value) for value in column.array[:100]} - {float, type(None)} == {str}  # NaN and None are missing


def find_arrow_types(names: Iterable[str], schema: Any) -> dict[str, str]:
    """Return the declared type, by name, of each field of the Arrow `schema` that is a string or a categorical."""
    import pyarrow as pa

    # Parquet stores a categorical of numbers as plain numbers, so only the metadata of pandas identifies it.
    pandas_columns = (schema.pandas_metadata or {}).get("columns", ())
    categoricals = {column.get("field_name") for column in pandas_columns if column.get("pandas_type") == "categorical"}
    declared_types = {}
    for name, field in zip(names, schema, strict=True):
        if pa.types.is_dictionary(field.type) or field.name in categoricals:
            declared_types[name] = "category"
        elif field.type in (pa.string(), pa.large_string(), pa.string_view()):
            declared_types[name] = "string"
    return declared_types
