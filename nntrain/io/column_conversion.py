"""Conversion of one column from Python or Arrow to cells, without rounding any value."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.cells import Cells, TextColumn, format_cell
from nntrain.io.masked_arrays import fill_masked_values, is_masked_array
from nntrain.io.table import quote_text
from nntrain.io.time_zones import attach_time_zone

IN_MEMORY_ORIGIN = "the data"
_MIN_ARROW_SERIES_LENGTH = 1000
_MIN_INEXACT_INTEGER = 2**53  # float64 rounds 2**53 + 1 to this value
_NUMERIC_CELL_TYPES = {int, float, type(None), np.float64, np.float32, np.int64, np.int32}


def to_cells(column: Any, name: str = "") -> Cells:
    """Convert `column`, which is a scalar, a list, an array or a series, to a typed array or a `TextColumn`.

    `name` identifies the column in the error for an invalid shape.
    """
    column_type = type(column)
    if column_type is float or column_type is int:
        return np.array([column])
    if column_type is str:
        return TextColumn([column])
    if column_type is np.ndarray and column.ndim == 1 and column.dtype.kind in "biufMm":
        return to_native_byte_order(column)
    if not isinstance(column, list | tuple):
        if getattr(getattr(column, "dtype", None), "tz", None):
            import pyarrow as pa

            return convert_arrow_column(pa.array(column))
        if (cells := _convert_string_series(column)) is not None:
            return cells
        array = np.atleast_1d(fill_masked_values(column))
        if array.shape[1:] not in ((), (1,)):
            raise DataError(
                f"{IN_MEMORY_ORIGIN}: column {quote_text(name)} must have shape (rows,) or (rows, 1), "
                f"but has shape {array.shape}",
                hint="provide one value per row",
            )
        if is_masked_array(column) and column.dtype.kind not in "fMm":
            column = column.reshape(-1).tolist()  # with None for each masked value
        elif _is_rounded_series(column, array):
            column = column.astype(object).tolist()
        elif array.dtype.kind in "biufMm":
            return to_native_byte_order(array.reshape(-1))
        else:
            column = array.reshape(-1).tolist()
    cell_types = set(map(type, column))
    if cell_types <= _NUMERIC_CELL_TYPES:
        array = np.array(column, float if type(None) in cell_types or not column else None)
        if array.dtype.kind in "iu" or cell_types.isdisjoint((int, np.int64)) or not _has_inexact_integers(array):
            return array
    if cell_types == {str}:
        return TextColumn(list(column))
    if (durations := _convert_timedeltas(column, cell_types)) is not None:
        return durations
    has_strings = any(issubclass(cell_type, str | bytes) for cell_type in cell_types)
    return TextColumn([format_cell(value) for value in column], is_formatted=not has_strings)


def _convert_timedeltas(column: Sequence[Any], cell_types: set[type]) -> Array | None:
    """Return `column` as a timedelta64 array, or None unless its `cell_types` are durations and missing values."""
    duration_types = {cell_type for cell_type in cell_types if issubclass(cell_type, timedelta | np.timedelta64)}
    if not duration_types or any(format_cell(value) for value in column if type(value) not in duration_types):
        return None
    return np.array([value if type(value) in duration_types else None for value in column], "m8[us]")


def _has_inexact_integers(values: Array) -> bool:
    """Return whether `values` are so large that float64 may have merged distinct integers. Those are kept as text."""
    return bool((np.abs(values) >= _MIN_INEXACT_INTEGER).any())


def _is_rounded_series(column: Any, array: Array) -> bool:
    """Return whether `column` is a nullable or categorical pandas series whose integers are rounded in `array`."""
    is_converted = hasattr(column, "iloc") and column.ndim == 1 and array.dtype.kind == "f" != column.dtype.kind
    return is_converted and _has_inexact_integers(array)


def _convert_string_series(column: Any) -> Cells | None:
    """Convert `column` through Arrow if it is a pandas string series of `_MIN_ARROW_SERIES_LENGTH` or more rows.

    Return None for any other `column`.
    """
    is_series = hasattr(column, "iloc") and column.ndim == 1
    if not is_series or len(column) < _MIN_ARROW_SERIES_LENGTH or column.dtype.kind not in "OU":
        return None
    import pyarrow as pa

    try:
        array = pa.array(column)
    except pa.ArrowException, UnicodeError, OverflowError:  # objects of mixed types
        return None
    value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    return convert_arrow_column(array) if value_type in (pa.string(), pa.large_string()) else None


def to_native_byte_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def convert_arrow_column(column: Any) -> Cells:
    """Convert a numeric or date `column` to an array with NaN or NaT for nulls, and any other to a `TextColumn`."""
    import pyarrow as pa

    from nntrain.io.arrow import make_string_scalar, to_numpy

    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    data_type = column.type
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        timestamps = column.cast(pa.timestamp("us", getattr(data_type, "tz", None)), safe=False)
        values = to_numpy(timestamps, np.int64).view("M8[us]")
        if column.null_count:
            values = np.where(to_numpy(column.is_null(), bool), np.datetime64("nat", "us"), values)
        return attach_time_zone(values, timestamps.type.tz)
    if pa.types.is_duration(data_type):
        values = to_numpy(column, np.int64).view(f"m8[{data_type.unit}]")
    elif (pa.types.is_integer(data_type) and not column.null_count) or pa.types.is_floating(data_type):
        values = to_numpy(column, np.dtype(data_type.to_pandas_dtype()))
    elif pa.types.is_integer(data_type) or pa.types.is_decimal(data_type):
        values = to_numpy(column.cast(pa.float64(), safe=False), np.float64)
        if _has_inexact_integers(values[to_numpy(column.is_valid(), bool)]):
            return TextColumn(column.cast(pa.string()).fill_null(make_string_scalar("")), is_formatted=True)
    else:
        try:
            return TextColumn(
                column.cast(pa.string()).fill_null(make_string_scalar("")), pa.types.is_boolean(data_type)
            )
        except pa.ArrowException:
            return TextColumn([format_cell(value) for value in column.to_pylist()])
    if not column.null_count:
        return values
    missing_value = np.array("nat" if values.dtype.kind in "Mm" else "nan", values.dtype)
    return np.where(to_numpy(column.is_null(), bool), missing_value, values)
