"""Validates the `X` of an estimator, and converts it to a table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.dataframe import from_python
from nntrain.io.limits import check_memory
from nntrain.io.masked_arrays import fill_masked_values, is_masked_array
from nntrain.io.table import Table, generate_column_names
from nntrain.preprocessing.schema import Schema

NUMERIC_DTYPE_KINDS = "biuf"


def is_data_frame(X: Any) -> bool:
    return hasattr(X, "shape") and hasattr(X, "columns")


def get_column_names(frame: Any) -> list[Any]:
    """Return the column names of the pandas, Polars or Arrow `frame`."""
    return frame.column_names if hasattr(type(frame), "column_names") else list(frame.columns)


def check_features(X: Any, min_row_count: int) -> Any:
    """Return `X` as a data frame or a dense array. Its values are validated later, when they are parsed."""
    if is_data_frame(X):
        row_count, column_count = X.shape
        if row_count < min_row_count or not column_count:
            raise DataError(
                f"X has {row_count} sample(s) and {column_count} feature(s)",
                hint=f"pass at least {min_row_count} row(s) and 1 column",
            )
        return X
    is_number_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in NUMERIC_DTYPE_KINDS
    if is_number_matrix and len(X) >= min_row_count and X.size:  # `check_array` would return it unchanged, but slowly
        return X
    if is_masked_array(X):
        X = fill_masked_values(X)
    array = check_array(
        to_dense(X, "X"),
        dtype=None,
        ensure_all_finite=False,
        allow_nd=True,
        ensure_min_samples=min_row_count,
        input_name="X",
    )
    if array.dtype == object:
        _check_scalar_cells(array)
    return array


def to_dense(values: Any, name: str) -> Any:
    """Return `values`, the argument `name`, as an array if it is a sparse matrix, and otherwise unchanged."""
    if not issparse(values):
        return values
    byte_count = int(np.prod(values.shape, dtype=float)) * values.dtype.itemsize
    check_memory(byte_count, f"converting the sparse {name} to a dense array", "reduce its number of columns")
    return values.toarray()


def _check_scalar_cells(array: Array) -> None:
    for cell_type in set(map(type, array.flat)):
        if issubclass(cell_type, dict | list | set | tuple | np.ndarray):
            raise TypeError(
                f"X contains a {cell_type.__name__}, but each value of that argument must be a string, a number, "
                "a date or None"
            )


def build_table(X: Any, names: Sequence[str] | None = None) -> Table:
    """Convert the result `X` of `check_features` to a table with one column per feature, named `names` if set."""
    if not is_data_frame(X):
        X = dict(zip(generate_column_names(X.shape[1]), X.T, strict=True))
    table = replace(from_python(X), origin="X")
    return table if names is None else table.rename_columns(names)


def to_prediction_source(X: Any, schema: Schema, has_names: bool) -> Any:
    """Return the result `X` of `check_features` in a form whose columns a model with `schema` matches correctly.

    Unless `has_names` is set, the features are identified by index, also if the model ignores some of them.
    """
    if has_names or (not is_data_frame(X) and X.ndim > 2):
        return X
    names = list(schema.file_columns[: X.shape[1]])
    is_numeric_array = not is_data_frame(X) and X.dtype.kind in NUMERIC_DTYPE_KINDS
    if is_numeric_array and schema.is_all_numeric and schema.input_names == names:
        return X
    return build_table(X, names)
