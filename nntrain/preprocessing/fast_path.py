"""Prediction inputs that bypass the parsing of each column, which can be slower than the forward pass."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.engine.buffers import round_up
from nntrain.io.cells import EncodedLabels, normalize_cell
from nntrain.io.dataframe import from_python, get_category_labels, list_frame_columns, to_number_matrix, to_row_dict
from nntrain.io.number_affixes import PERCENT
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.schema import RawInputs, Schema

MAX_ROWS = 256
CHUNK_VALUES = 1 << 21  # the encoded rows of a chunk are still in the CPU cache when the network reads them
CHUNK_ROW_MULTIPLE = 1024

_SCALAR_TYPES = (str, int, float, type(None))

type FeaturesAndCodes = tuple[Array, Array]


def get_single_row(source: Any) -> Array | dict[Any, Any] | None:
    """Return `source` as a (1, columns) array or a dict if it seems to have one row, and otherwise None."""
    if type(source) is np.ndarray:
        return source if source.ndim == 2 and len(source) == 1 else None
    if type(source) is list and len(source) == 1:
        source = source[0]
    if type(source) is dict:
        return source if isinstance(next(iter(source.values()), ()), _SCALAR_TYPES) else None
    return to_row_dict(source)


def count_matrix_values(source: Any) -> int:
    """Return rows x columns if `source` is a matrix or a data frame, and otherwise 0."""
    match getattr(source, "shape", None):
        case int(row_count), int(column_count):
            return row_count * column_count
    return 0


def has_fast_path(schema: Schema) -> bool:
    """Return whether a model with `schema` can encode a few rows without a `ColumnParser`."""
    return not (schema.shape or schema.missing or schema.exposure or schema.text_columns)


def encode_fast_path(encoder: Encoder, source: Any) -> ArrayDataset | None:
    """Encode `source` like `read_batches` if it is a float array of up to `MAX_ROWS` rows or a dict of scalars.

    Return None for any other `source`, and for every value that could cause a warning or an error.
    """
    schema = encoder.schema
    extract = _EXTRACTORS.get(type(source))
    if extract is None or not has_fast_path(schema) or (extracted := extract(schema, source)) is None:
        return None
    features, codes = extracted
    if schema.sentinel_masks:
        features = schema.mask_missing_numbers(features, ())
    numeric = np.empty((len(features), encoder.input_spec.shape[0]), encoder.dtype)
    if not encoder.scaler.transform(features, numeric):
        return None
    return ArrayDataset(numeric, codes, None, None, np.arange(len(codes)))


def extract_raw_inputs(schema: Schema, source: Any) -> RawInputs | None:
    """Return the inputs of `source`, with its numbers as one matrix that is not parsed, and if possible not copied.

    Return None unless `source` is an array or a data frame whose inputs are typed numbers and categories.
    """
    number_columns = [column for column in schema.columns if column.is_numeric]
    has_other_columns = len(number_columns) + len(schema.categorical_columns) < len(schema.columns)
    has_percentages = any(getattr(column, "unit", "") == PERCENT for column in number_columns)
    if schema.shape or schema.exposure or has_other_columns or has_percentages or not number_columns:
        return None
    if type(source) is np.ndarray:
        is_match = schema.is_all_numeric and source.dtype.kind in "iuf" and source.shape[1:] == (len(number_columns),)
        return RawInputs(schema.mask_missing_numbers(source, schema.missing)) if is_match else None
    names = list_frame_columns(source)
    if names is None or len(set(names)) < len(names) or not set(names).issuperset(schema.input_names):
        return None
    number_names = [column.name for column in number_columns]
    matrix = to_number_matrix(source if names == number_names else source[number_names])
    if matrix is None:
        return None
    labels = tuple(_parse_category_series(schema, column, source[column.name]) for column in schema.categorical_columns)
    return RawInputs(schema.mask_missing_numbers(matrix, schema.missing), labels)


def _parse_category_series(schema: Schema, column: CategoryColumn, series: Any) -> EncodedLabels:
    """Parse `series` as `column`. Of a pandas categorical series, only the distinct labels are parsed."""
    encoded = get_category_labels(series)
    table = from_python({column.name: series if encoded is None else encoded.names})
    labels = column.parse_values(ColumnParser(table, schema.read_options, is_fitted=True))
    return labels if encoded is None else labels[encoded.codes]


def iter_cache_sized_chunks(raw_inputs: RawInputs) -> Iterator[RawInputs]:
    """Yield consecutive chunks of `raw_inputs`. Each chunk looks up every label, so many labels make them longer."""
    label_count = sum(len(labels.names) for labels in raw_inputs.labels)
    chunk_size = round_up(max(CHUNK_VALUES // raw_inputs.numeric.shape[1], 8 * label_count, 1), CHUNK_ROW_MULTIPLE)
    for start in range(0, len(raw_inputs), chunk_size):
        yield raw_inputs.slice_rows(slice(start, start + chunk_size))


def _extract_from_array(schema: Schema, array: Array) -> FeaturesAndCodes | None:
    matches_schema = schema.is_all_numeric and array.shape[1:] == (len(schema.columns),)
    if matches_schema and array.dtype.kind == "f" and 0 < len(array) <= MAX_ROWS:
        return array, np.empty((len(array), 0), np.int32)
    return None


def _extract_from_dict(schema: Schema, row: dict[Any, Any]) -> FeaturesAndCodes | None:
    if (extracted := extract_dict_row(schema, row)) is None:
        return None
    features, codes = extracted
    return np.array([features], float), np.array([codes], np.int32)


def extract_dict_row(schema: Schema, row: dict[Any, Any]) -> tuple[list[float], list[int]] | None:
    """Return the unscaled features and the category codes of `row`, or None if one of its values requires parsing."""
    features: list[float] = []
    codes: list[int] = []
    for column in schema.columns:
        value = row.get(column.name)
        if type(value) is float and column.is_numeric:  # the most common case, inlined to save a method call
            features.append(value)
        elif not column.append_scalar(value, features, codes):
            return None
    if len(row) > len(schema.input_names):
        for name in row.keys() - schema.input_names:
            if type(name) is not str or name != normalize_cell(name) or not isinstance(row[name], _SCALAR_TYPES):
                return None
    return features, codes


_EXTRACTORS: dict[type, Callable[[Schema, Any], FeaturesAndCodes | None]] = {
    np.ndarray: _extract_from_array,
    dict: _extract_from_dict,
}
