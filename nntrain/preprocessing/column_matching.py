"""Matches the columns of inference data to a model's inputs: by name if it has a header, and otherwise by index."""

import math
from dataclasses import replace
from pathlib import Path

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.images import convert_images
from nntrain.io.read_options import ReadOptions
from nntrain.io.table import Table, format_names, generate_column_names
from nntrain.preprocessing.one_hot import decode_one_hot, is_one_hot
from nntrain.preprocessing.schema import Schema
from nntrain.preprocessing.targets import get_task
from nntrain.preprocessing.task_inference import CLASSIFICATION


def match_columns(schema: Schema, table: Table, options: ReadOptions, with_targets: bool) -> Table:
    """Return `table` with the column names of `schema`, or with `table.array` converted to the model's input shape."""
    if table.array is not None and (schema.has_mixed_inputs or (schema.shape and schema.exposure)):
        raise DataError(
            f"{table.origin} is not a table, but the model requires {format_names(schema.required_names)}",
            hint=f"pass a table with the columns {format_names(schema.required_names)}",
        )
    if table.array is not None:
        table = _match_array(schema, table, table.array, options)
    elif not schema.columns:
        raise DataError(f"{table.origin} is a table, but the model expects images of shape {schema.shape}")
    target_names = schema.target_names if with_targets else []
    if len(target_names) == 1 and get_task(schema.targets) == CLASSIFICATION and is_one_hot(table):
        table = decode_one_hot(table)
    if target_names and table.array_target_names:
        name_pairs = zip(target_names, table.array_target_names, strict=False)
        target_columns = {name: table.columns[table_name] for name, table_name in name_pairs}
        table = replace(table, columns=table.columns | target_columns)
    if table.array is not None:
        if with_targets and len(table.array_target_names) != len(target_names):
            raise DataError(
                f"{table.origin} has {len(table.array_target_names)} target(s), but the model has {len(target_names)}",
                hint="add the targets, or run `nntrain predict`, which does not require targets",
            )
        return table
    if not table.has_header or (schema.has_generated_names and table.columns.keys().isdisjoint(schema.file_columns)):
        table = _match_by_position(schema, table, options)
    return _match_by_name(schema, table, schema.required_names + target_names)


def _match_by_name(schema: Schema, table: Table, names: list[str]) -> Table:
    """Return `table` with a column for each of `names`, allowing differences in letter case and word separators."""
    if table.duplicate_names:
        table.check_unique_names(name for name in names if f"{name} (2)" not in schema.file_columns)
    if table.uncalculated_rows:
        table.check_calculated(table.find_column(name, schema.file_columns) or name for name in names)
    if all(name in table.columns for name in names):
        return table
    reserved_names = set(schema.file_columns)
    matches = {name: match for name in names if (match := table.find_column(name, reserved_names)) is not None}
    if unmatched := [name for name in names if name not in matches]:
        raise DataError(table.describe_missing_columns(unmatched))
    if len(set(matches.values())) < len(matches):  # one column must not match both `mass` and `Mass`
        raise DataError(table.describe_missing_columns([name for name, match in matches.items() if match != name]))
    return replace(table, columns=table.columns | {name: table.columns[match] for name, match in matches.items()})


def _match_by_position(schema: Schema, table: Table, options: ReadOptions) -> Table:
    """Assign names from `schema` to the unnamed columns of `table`, by index.

    The column count selects `schema.file_columns`, `schema.input_names`, or `schema.file_columns` without the targets.
    """
    if table.locate_row and options.header is None and not schema.has_generated_names:
        raise DataError(
            f"{table.origin} has no header that names the inputs, such as {schema.input_names[0]!r}",
            hint="add a header, or set data.header to false if the columns are in the order of the training file",
        )
    target_names = set(schema.target_names)
    positional_names = set(table.columns if table.has_header else generate_column_names(len(table.columns)))
    positional_names -= table.index_names
    if table.array_target_names:
        positional_names -= target_names
    unnamed = [cells for name, cells in table.columns.items() if name in positional_names]
    named = {name: cells for name, cells in table.columns.items() if table.has_header or name not in positional_names}
    non_target_names = [name for name in schema.file_columns if name not in target_names]
    for names in (schema.file_columns, schema.required_names, non_target_names):
        if len(names) == len(unnamed):
            return replace(table, columns=dict(zip(names, unnamed, strict=True)) | named)
    raise DataError(
        f"{table.origin} has {len(unnamed):,} unnamed columns, "
        f"but the model expects {len(schema.required_names):,} inputs",
        hint="provide the inputs, or all columns of the training file, in the order of the training file",
    )


def _match_array(schema: Schema, table: Table, array: Array, options: ReadOptions) -> Table:
    """Return `table` with `array` in the input shape of `schema`, or expanded to columns if they require parsing."""
    shape = schema.shape
    input_count = math.prod(shape) if shape else len(schema.columns)
    if array.ndim == 1:
        array = array[:, None] if input_count == 1 else array[None]
    elif shape and not table.columns and _is_single_image(array, shape):
        array = array[None]
    if array.ndim > 2 and shape:
        height, width, channels = shape
        if array.ndim != 4:
            array = array[..., None]
        if schema.bit_depth and array.dtype.name in ("uint8", "uint16"):
            array = convert_images(
                Path(table.origin), array, (height, width), channels, schema.bit_depth, options.resize
            )
        elif table.locate_row and not schema.columns:
            raise DataError(
                f"{table.origin}: the model was trained on numeric arrays, not on image files",
                hint="provide arrays in the units of the training data",
            )
    if array is not table.array:
        table = replace(table, array=array)
    if schema.is_all_numeric and not schema.exposure and array.shape[1:] in ((input_count,), shape):
        return table
    if array.ndim > 2 or not schema.columns:
        expected = f"images of shape {shape}" if shape else f"{input_count:,} inputs"
        raise DataError(f"{table.origin} has examples of shape {array.shape[1:]}, but the model expects {expected}")
    return table.expand_array_columns()


def _is_single_image(array: Array, shape: tuple[int, ...]) -> bool:
    """Return whether `array` is one image of `shape`. The channel axis is optional if its length is 1."""
    height, width, channels = shape
    return array.shape == shape or (channels == 1 and array.shape == (height, width))
