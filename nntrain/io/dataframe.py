"""Conversion of Python objects to tables: arrays, dicts, lists of rows, and pandas, Polars or Arrow data frames."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nntrain.dataset import Array, LazyArray
from nntrain.errors import DataError
from nntrain.io.cells import Cells, EncodedLabels, normalize_cell
from nntrain.io.column_conversion import IN_MEMORY_ORIGIN, convert_arrow_column, to_cells, to_native_byte_order
from nntrain.io.declared_types import find_arrow_types, find_series_types
from nntrain.io.limits import MAX_ROW_VALUES, check_column_count
from nntrain.io.masked_arrays import fill_masked_values, is_masked_array
from nntrain.io.table import Table, find_duplicate_names, format_names, generate_column_names, quote_text

_MIN_GROUPED_COLUMNS = 8
_POLARS_NUMBER_TYPES = {"Float32", "Float64", *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}


def from_python(data: Any) -> Table:
    """Convert `data` to a table: an array, a mapping of columns, a data frame, a row list or `(inputs, targets)`."""
    if isinstance(data, Table):
        return data
    if isinstance(data, np.ndarray):
        if data.dtype.names:
            return _from_named_columns([(name, data[name]) for name in data.dtype.names])
        return from_arrays(IN_MEMORY_ORIGIN, data, None)
    if isinstance(data, Mapping):
        if "inputs" in data and np.ndim(data["inputs"]) > 1:
            return from_python((data["inputs"], data.get("targets")))
        return _from_named_columns(list(data.items()))
    if _is_pandas_frame(data):  # tested first, because its columns are attributes too
        return _from_named_columns(_split_pandas_frame(data))
    if hasattr(data, "column_names"):
        return from_arrow(IN_MEMORY_ORIGIN, data)
    if hasattr(data, "to_arrow"):
        return from_arrow(IN_MEMORY_ORIGIN, data.to_arrow())
    if hasattr(data, "items"):
        return _from_named_columns(list(data.items()))
    if isinstance(data, tuple) and len(data) == 2 and np.ndim(data[0]) > 1:
        inputs, targets = data
        if hasattr(inputs, "columns"):
            return _from_frame_and_targets(inputs, targets)
        return from_arrays(IN_MEMORY_ORIGIN, inputs, targets)
    if isinstance(data, Sequence) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return from_python({name: [row.get(name) for row in data] for name in names})
    if isinstance(data, Sequence) or hasattr(data, "__array__"):
        return from_arrays(IN_MEMORY_ORIGIN, data, None)
    raise DataError(
        f"cannot read data of type {type(data).__name__}",
        hint="pass a path, an array, a dict of columns or a data frame",
    )


def _is_pandas_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 2


def _split_pandas_frame(frame: Any) -> list[tuple[Any, Any]]:
    """Return the name and the values of each column of `frame`.

    The columns of one NumPy number type are extracted together, because creating a series takes longer than parsing it.
    """
    indices_by_dtype = defaultdict(list)
    if frame.shape[1] >= _MIN_GROUPED_COLUMNS:
        for index, dtype in enumerate(frame.dtypes.tolist()):
            if _is_numpy_number_dtype(dtype):
                indices_by_dtype[dtype].append(index)
    arrays: dict[int, Array] = {}
    for indices in indices_by_dtype.values():
        if len(indices) >= _MIN_GROUPED_COLUMNS:
            arrays.update(zip(indices, frame.iloc[:, indices].to_numpy().T, strict=True))
    if not arrays:
        return list(frame.items())
    names = frame.columns.tolist()
    return [(name, arrays[index] if index in arrays else frame.iloc[:, index]) for index, name in enumerate(names)]


def _is_numpy_number_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"


def list_frame_columns(data: Any) -> list[Any] | None:
    """Return the column names of `data` if it is a pandas or Polars data frame, and otherwise None."""
    if _is_pandas_frame(data):
        return data.columns.tolist()
    return data.columns if hasattr(data, "to_arrow") and hasattr(data, "get_columns") else None


def to_number_matrix(frame: Any) -> Array | None:
    """Return the pandas or Polars `frame` as one array, a view if possible, or None unless it has only numbers."""
    dtypes = set(frame.dtypes)
    if _is_pandas_frame(frame):
        return frame.to_numpy() if all(map(_is_numpy_number_dtype, dtypes)) else None
    return frame.to_numpy() if set(map(str, dtypes)) <= _POLARS_NUMBER_TYPES else None


def to_row_dict(data: Any) -> dict[Any, Any] | None:
    """Return the values of `data` by name if it is a pandas data frame with one row and unique names, or else None."""
    if not _is_pandas_frame(data) or len(data) != 1 or not data.columns.is_unique:
        return None
    return dict(zip(data.columns.tolist(), data.to_numpy(object)[0].tolist(), strict=True))


def get_category_labels(series: Any) -> EncodedLabels | None:
    """Return a pandas categorical `series` of repeated strings, in which -1 indexes a last name "", or else None."""
    categories = getattr(series.dtype, "categories", None) if hasattr(series, "iloc") else None
    if categories is None or len(categories) >= len(series) or categories.inferred_type != "string":
        return None
    return EncodedLabels([*categories.tolist(), ""], series.array.codes.astype(np.intp))


def _from_named_columns(columns: list[tuple[Any, Any]]) -> Table:
    table = _from_columns(IN_MEMORY_ORIGIN, [(name, to_cells(column, str(name))) for name, column in columns])
    table.declared_types = find_series_types(table.columns, [column for _, column in columns])
    return table


def _from_frame_and_targets(frame: Any, targets: Any) -> Table:
    """Return a table of `frame` and `targets` that preserves the column names and dtypes of `frame`."""
    inputs = from_python(frame)
    target_columns = _build_target_columns(IN_MEMORY_ORIGIN, frame.shape, targets)
    table = _from_columns(IN_MEMORY_ORIGIN, [*inputs.columns.items(), *target_columns.items()])
    return replace(
        table,
        array_target_names=list(target_columns),
        index_names=inputs.index_names,
        declared_types=inputs.declared_types,
    )


def _from_columns(origin: str, named_columns: list[tuple[Any, Cells]]) -> Table:
    columns = {normalize_cell(str(name)): cells for name, cells in named_columns}
    check_column_count(len(columns), origin)
    if len(columns) < len(named_columns):
        duplicates = find_duplicate_names(normalize_cell(str(name)) for name, _ in named_columns)
        raise DataError(f"{origin}: duplicate column name {format_names(duplicates)}", hint="rename one of the columns")
    name_by_length = {len(cells): name for name, cells in columns.items()}
    if len(name_by_length) > 1:
        lengths = ", ".join(f"{quote_text(name)} has {length:,}" for length, name in name_by_length.items())
        raise DataError(
            f"{origin}: the columns differ in length ({lengths})", hint="provide one value per row in each column"
        )
    return Table(origin, columns)


def from_arrays(origin: str, inputs: Any, targets: Any, first_row: int = 0) -> Table:
    """Build a table from `inputs`, with one vector, signal or image per row.

    `targets` is None, or has the shape (rows,) or (rows, target count).
    """
    try:
        inputs = inputs if isinstance(inputs, LazyArray) else fill_masked_values(inputs)
    except ValueError:
        raise DataError(
            f"{origin}: the rows of `inputs` differ in length", hint="provide one value per input in each row"
        ) from None
    check_input_shape(origin, inputs.shape, inputs.dtype)
    target_columns = _build_target_columns(origin, inputs.shape, targets)
    if inputs.dtype.kind in "OUS":
        names = generate_column_names(inputs.shape[-1])
        columns = dict(zip(names, map(to_cells, np.atleast_2d(inputs).T), strict=True)) | target_columns
        array = None
    else:
        columns = target_columns
        array = inputs.view(np.uint8) if inputs.dtype == bool else to_native_byte_order(inputs)
    return Table(
        origin, columns, first_row=first_row, has_header=False, array=array, array_target_names=list(target_columns)
    )


def _build_target_columns(origin: str, input_shape: tuple[int, ...], targets: Any) -> dict[str, Cells]:
    """Split `targets` into columns named "target_1" to "target_N", or "target" if there is only one."""
    if targets is None:
        return {}
    is_series = hasattr(targets, "iloc") and targets.ndim == 1
    if not (is_series or is_masked_array(targets)):  # `to_cells` converts these without changing integers to floats
        targets = fill_masked_values(targets)
    if targets.shape[:1] != input_shape[:1] or targets.ndim > 2 or 0 in targets.shape[1:]:
        raise DataError(
            f"{origin}: `targets` of shape {targets.shape} is incompatible with `inputs` of shape {input_shape}",
            hint="provide one target, or one row of targets, per row of inputs",
        )
    columns = list(targets.T) if targets.ndim == 2 else [targets]
    if len(columns) == 1:
        return {"target": to_cells(columns[0])}
    return {f"target_{number}": to_cells(column) for number, column in enumerate(columns, 1)}


def check_input_shape(origin: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise a `DataError` if an array of `shape` and `dtype` is unsupported as inputs, or its rows exceed a limit."""
    max_ndim = 4 if dtype.kind in "biuf" else 2
    if not 1 <= len(shape) <= max_ndim or dtype.kind not in "biufOUS" or 0 in shape[1:]:
        raise DataError(
            f"{origin}: inputs of dtype {dtype} and shape {shape} are not supported",
            hint="provide numbers of shape (rows, inputs), or images of shape (rows, height, width[, channels])",
        )
    if len(shape) == 2:
        check_column_count(shape[1], origin)
    elif len(shape) > 2 and np.prod(shape[1:], dtype=float) > MAX_ROW_VALUES:
        raise DataError(
            f"{origin}: an image of shape {shape[1:]} exceeds the limit of {MAX_ROW_VALUES:,} values",
            hint="downscale the images",
        )


def from_arrow(origin: str, frame: Any) -> Table:
    """Convert `frame`, an Arrow table or record batch, to a table."""
    from nntrain.io.arrow import StoredColumn

    table = _from_columns(origin, list(zip(frame.column_names, map(convert_arrow_column, frame.columns), strict=True)))
    table.stored_columns = dict(zip(table.columns, map(StoredColumn, frame.columns), strict=True))
    table.declared_types = find_arrow_types(table.columns, frame.schema)
    index_columns = (frame.schema.pandas_metadata or {}).get("index_columns", ())
    # A range index is described by a dict, and has no column.
    table.index_names = frozenset(normalize_cell(name) for name in index_columns if isinstance(name, str))
    return table
