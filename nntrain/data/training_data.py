"""Loads a training file: resolves the columns that the config names, and infers the types of the inputs."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.data.raw_dataset import DiskInputs, RawDataset
from nntrain.data.sentinels import detect_target_sentinels, log_sentinel_numbers
from nntrain.data.split_selection.choice import choose_split
from nntrain.data.time_columns import parse_times
from nntrain.dataset import Array
from nntrain.errors import ConfigError, DataError
from nntrain.io.cells import Cells, EncodedLabels, TextColumn, to_labels
from nntrain.io.image_directories import has_image_paths
from nntrain.io.images import convert_images
from nntrain.io.limits import check_memory
from nntrain.io.read_options import IMAGE_KIND, ColumnRoles, ReadOptions
from nntrain.io.sources import get_image_names, hash_arrays, hash_in_background, read_table, read_tables
from nntrain.io.table import Table, format_names
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.column_types.registry import TEXT_KIND
from nntrain.preprocessing.input_selection import find_possible_texts, parse_candidates, select_inputs
from nntrain.preprocessing.leakage import warn_about_leakage
from nntrain.preprocessing.one_hot import ONE_HOT_TARGET_NAME, decode_one_hot, is_one_hot
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.schema import RawInputs, Schema
from nntrain.preprocessing.targets import (
    compute_labeled_mask,
    get_task,
    infer_target_columns,
    parse_log_exposures,
    parse_sample_weights,
    parse_targets,
    summarize_target,
)
from nntrain.preprocessing.task_inference import CLASSIFICATION, REGRESSION

if TYPE_CHECKING:
    from nntrain.data.image_columns import ImageColumns

logger = logging.getLogger("nntrain")


def load_raw_dataset(source: Any, options: ReadOptions, roles: ColumnRoles) -> RawDataset:
    """Read the training data in `source` with `options`, and parse its columns according to `roles`.

    If a file is too large for memory, the input types are inferred from its first chunk, and the inputs stay on disk.
    """
    get_file_hash = hash_in_background(source)
    table = read_table(source, options, roles.named_columns)
    is_streamed = table.file_row_count > 0
    if not len(table):
        raise DataError(f"{table.origin} has no rows of data", hint="export the file with at least one data row")
    may_be_one_hot = _should_detect_one_hot(table, roles)
    table, roles = _prepare_table(table, options, roles)
    role_table = _read_role_columns(source, options, roles, table) if is_streamed else table
    has_one_hot_targets = may_be_one_hot and is_one_hot(role_table)
    if has_one_hot_targets:
        logger.info("%s: the targets are one-hot, so they are decoded to zero-based class indices", table.origin)
        table = decode_one_hot(table)
        role_table = decode_one_hot(role_table) if is_streamed else table
        roles = replace(roles, targets=[ONE_HOT_TARGET_NAME], task=CLASSIFICATION)

    images = _find_image_columns(source, table, options, roles)
    roles = images.apply_to_roles(roles) if images else roles
    role_parser = ColumnParser(role_table, options)
    schema = _build_target_schema(role_parser, roles, table.array)
    parser = ColumnParser(table, options)
    candidates = parse_candidates(parser, roles, is_streamed)
    if options.sentinel_numbers == "missing":
        schema = detect_target_sentinels(role_parser, schema, [parsed.column for parsed in candidates])
    targets = parse_targets(role_parser, schema.targets)
    row_mask = _select_labeled_rows(table.origin, targets, schema, options.partial_targets)
    if possible_texts := find_possible_texts(parser, roles, candidates):
        from nntrain.data.text_screening import select_text_columns

        labeled_rows = np.flatnonzero(row_mask[: len(table)])
        names = select_text_columns(
            parser, possible_texts, candidates, schema.targets, targets, labeled_rows, bool(roles.image_column)
        )
        if names:
            roles = replace(roles, columns={**roles.columns, **dict.fromkeys(names, TEXT_KIND)})
            candidates = parse_candidates(parser, roles, is_streamed)
    is_classification = get_task(schema.targets) == CLASSIFICATION
    split_candidates = images.get_split_candidates(candidates) if images else candidates
    split = choose_split(table, split_candidates, roles, targets, row_mask[: len(table)], is_classification)
    if split.reasons or split.columns:
        roles = split.apply_to_roles(roles)
        candidates = parse_candidates(parser, roles, is_streamed)
        if is_streamed and (split.group or split.time):
            role_table = _read_role_columns(source, options, roles, table)
    if images:
        candidates = images.exclude_file_names(candidates, row_mask[: len(table)])
    schema, raw_inputs, input_summaries = select_inputs(parser, roles, schema, candidates)
    log_sentinel_numbers(table.origin, schema)
    dataset = RawDataset(
        origin=table.origin,
        schema=schema,
        inputs=DiskInputs(Path(source), schema, options) if is_streamed else raw_inputs,
        targets=targets,
        row_mask=row_mask,
        weights=parse_sample_weights(role_parser, schema.weights) if schema.weights else None,
        log_exposures=parse_log_exposures(role_parser, schema.exposure, row_mask),
        groups=to_labels(role_table.columns[roles.group]).codes if roles.group else None,
        times=parse_times(role_table, options, roles.time) if split.method == "time" else None,
        split_choice=split,
        column_summaries=input_summaries + _summarize_role_columns(schema, roles),
        has_one_hot_targets=has_one_hot_targets,
        image_names=get_image_names(table),
    )
    if images:
        dataset = images.attach_images(dataset)
    if roles.group_duplicates or (roles.group_duplicates is None and roles.split != "random"):
        dataset = dataset.link_duplicates()
    loaded_rows = slice(len(raw_inputs))
    warn_about_leakage(table.origin, dataset.schema, raw_inputs, targets[loaded_rows], dataset.row_mask[loaded_rows])
    if isinstance(source, Table):  # from an estimator, which has no run directory to record a hash in
        return replace(dataset, hashes={"train": ""})
    data_hash = get_file_hash() if get_file_hash else _hash_values(raw_inputs, targets)
    if dataset.schema.image_column and isinstance(dataset.inputs, RawInputs):
        data_hash = hash_arrays([dataset.inputs.numeric, np.array(data_hash, bytes)])
    return replace(dataset, hashes={"train": data_hash})


def _find_image_columns(source: Any, table: Table, options: ReadOptions, roles: ColumnRoles) -> ImageColumns | None:
    """Return the inputs of `table` that are declared as images or contain image file names, if there are any."""
    is_inferred = table.array is None and not roles.shape
    skipped_names = {*roles.targets, roles.weights, *roles.columns}
    names = [
        name
        for name, cells in table.columns.items()
        if roles.columns.get(name) == IMAGE_KIND
        or (is_inferred and name not in skipped_names and has_image_paths(cells))
    ]
    if not (names := list(filter(roles.is_input, names))):
        return None
    from nntrain.data.image_columns import ImageColumns

    return ImageColumns(source, table, options, roles, names)


def _has_configured_targets(table: Table, roles: ColumnRoles) -> bool:
    return bool(roles.targets) and all(name in table.columns for name in roles.targets)


def _should_detect_one_hot(table: Table, roles: ColumnRoles) -> bool:
    """Return whether `roles` allows a one-hot target array in `table` to be decoded to one class column."""
    head_accepts_classes = roles.task_hint in (None, CLASSIFICATION) or list(roles.targets) == [ONE_HOT_TARGET_NAME]
    return (
        head_accepts_classes
        and not roles.target_roles
        and not _has_configured_targets(table, roles)
        and roles.task != REGRESSION
    )


def _prepare_table(table: Table, options: ReadOptions, roles: ColumnRoles) -> tuple[Table, ColumnRoles]:
    """Return `table` after `_reshape_input_array`, and `roles` with its names resolved against `table.columns`."""
    array = table.array
    if array is not None and not table.array_target_names:
        raise DataError(
            f"{table.origin} has no targets",
            hint="provide the arrays `inputs` and `targets`, one directory per class, or an IDX labels file next to "
            "the images",
        )
    if table.array_target_names and not _has_configured_targets(table, roles):
        roles = replace(roles, targets=table.array_target_names)
    if array is not None:
        if not roles.shape:
            _check_channels_last(array.shape[1:], table.origin)
        table = replace(table, array=_reshape_input_array(array, table.origin, options))
        if array.ndim < 3 and set(roles.named_columns) - set(table.columns):
            table = table.expand_array_columns()
    if not roles.targets:
        message = f"specify the target column, one of {format_names(table.columns, 20)}"
        raise ConfigError(message, ("data", "target"))
    roles = _resolve_column_names(table, roles)
    table.check_unique_names(roles.targets)
    used_names = table.columns if roles.inputs is None else roles.named_columns
    table.check_calculated(name for name in used_names if name not in roles.ignore)
    return table, roles


def _check_channels_last(shape: tuple[int, ...], origin: str) -> None:
    """Raise a `DataError` if `shape` appears to be channels-first, as its width would be read as the channel count."""
    if len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) >= max(8, max(shape) / 4):
        raise DataError(
            f"{origin}: images of shape {shape} appear to have a channels-first layout",
            hint=f"save inputs.transpose(0, 2, 3, 1), or if the channel count is {shape[2]}, set data.shape to "
            f"{list(shape)}",
        )


def _reshape_input_array(array: Array, origin: str, options: ReadOptions) -> Array:
    """Return `array` as (rows, features), or as images converted to `options.size` and `options.channels`."""
    if array.ndim < 3:
        return array.reshape(len(array), -1)
    images = array if array.ndim == 4 else array[..., None]
    height, width = options.size or images.shape[1:3]
    channels = options.channels or images.shape[3]
    if images.shape[1:] == (height, width, channels):
        return images
    bit_depth = min(16, 8 * images.itemsize)
    return convert_images(Path(origin), images, (height, width), channels, bit_depth, options.resize)


def _resolve_column_names(table: Table, roles: ColumnRoles) -> ColumnRoles:
    reserved_names = set(roles.named_columns)

    def resolve_name(key: str, name: str) -> str:
        if (match := table.find_column(name, reserved_names)) is None:
            raise ConfigError(table.describe_missing_columns([name]), ("data", key))
        return match

    return replace(
        roles,
        targets=[resolve_name("target", name) for name in roles.targets],
        inputs=None if roles.inputs is None else [resolve_name("inputs", name) for name in roles.inputs],
        ignore=[resolve_name("ignore", name) for name in roles.ignore],
        columns={resolve_name("columns", name): kind for name, kind in roles.columns.items()},
        weights=resolve_name("weights", roles.weights) if roles.weights else None,
        exposure=resolve_name("exposure", roles.exposure) if roles.exposure else None,
        group=resolve_name("group", roles.group) if roles.group else None,
        time=[resolve_name("time", name) for name in roles.time],
    )


def _read_role_columns(source: Any, options: ReadOptions, roles: ColumnRoles, first_chunk: Table) -> Table:
    """Read the target, weight, group and time columns in `roles` from all chunks of `source` into memory."""
    names = list(
        dict.fromkeys([*roles.targets, *filter(None, (roles.weights, roles.exposure, roles.group, *roles.time))])
    )
    row_count = first_chunk.file_row_count
    check_memory(row_count * (8 + 8 * len(names)), f"loading the targets of {source}", "reduce the row count")
    arrays: dict[str, Array] = {}
    label_codes: dict[str, dict[str, int]] = {name: {} for name in names}  # the codes of each text column
    for chunk in read_tables(source, replace(options, required_columns=names), roles.named_columns):
        rows = slice(chunk.first_row, chunk.first_row + len(chunk))
        if not all(name in chunk.columns for name in names):
            chunk = chunk.expand_array_columns()
        for name in names:
            cells = chunk.columns[name]
            if isinstance(cells, TextColumn) and name in arrays and not label_codes[name]:
                previous_cells = arrays[name][: rows.start]  # numbers, as only this chunk has integers above 2^53
                arrays[name] = np.resize(_encode_chunk_labels(previous_cells, label_codes[name]), row_count)
            if isinstance(cells, TextColumn) or label_codes[name]:
                cells = _encode_chunk_labels(cells, label_codes[name])
            if name not in arrays:
                arrays[name] = np.empty(row_count, cells.dtype)
            arrays[name] = arrays[name].astype(np.result_type(arrays[name], cells), copy=False)
            arrays[name][rows] = cells
    columns: dict[str, Cells] = {
        name: TextColumn.from_labels(EncodedLabels(list(label_codes[name]), array)) if label_codes[name] else array
        for name, array in arrays.items()
    }
    for name, cells in columns.items():
        if isinstance(cells, TextColumn):
            cells.is_formatted = getattr(first_chunk.columns[name], "is_formatted", True)
    return Table(
        str(source),
        columns,
        array_target_names=first_chunk.array_target_names,
        declared_types=first_chunk.declared_types,
    )


def _encode_chunk_labels(cells: Cells, code_by_label: dict[str, int]) -> Array:
    """Return the code of each of `cells` in `code_by_label`, to which new labels are added."""
    labels = to_labels(cells)
    codes = [code_by_label.setdefault(label, len(code_by_label)) for label in labels.names]
    return np.array(codes, np.int32)[labels.codes]


def _build_target_schema(parser: ColumnParser, roles: ColumnRoles, input_array: Array | None) -> Schema:
    """Return a schema with the columns `roles.targets` and `roles.weights`, and no input columns."""
    shape = input_array.shape[1:] if input_array is not None and input_array.ndim == 4 else None
    return Schema(
        columns=(),
        targets=infer_target_columns(parser, roles, has_image_inputs=bool(shape or roles.shape or roles.image_column)),
        weights=NumberColumn(roles.weights).parse_with_format(parser)[1] if roles.weights else None,
        exposure=NumberColumn(roles.exposure).parse_with_format(parser)[1] if roles.exposure else None,
        shape=shape,
        resize=parser.options.resize,
        missing=tuple(parser.options.missing),
        relabel=dict(parser.options.relabel),
        layout_settings=parser.options.layout_settings,
    )


def _summarize_role_columns(schema: Schema, roles: ColumnRoles) -> list[ColumnSummary]:
    role_names = [("sample weights", roles.weights), ("exposure", roles.exposure), ("split groups", roles.group)]
    role_names += [("split time", name) for name in roles.time]
    role_summaries = [ColumnSummary(name, role) for role, name in role_names if name]
    return [*map(summarize_target, schema.targets), *role_summaries]


def _select_labeled_rows(origin: str, targets: Array, schema: Schema, partial_targets: str) -> Array:
    """Return a mask of the rows of `targets` to train on, and log the other rows and the missing values."""
    row_mask = compute_labeled_mask(targets, partial_targets)
    names = format_names(schema.target_names)
    unlabeled_count = len(row_mask) - np.count_nonzero(row_mask)
    if unlabeled_count == len(row_mask):
        raise DataError(f"{origin}: no row has a value for {names}", hint="check data.target and data.missing")
    if unlabeled_count:
        logger.warning("%s: skipped %s row(s) with no value for %s", origin, f"{unlabeled_count:,}", names)
    if len(schema.targets) > 1 and (
        partial_count := np.count_nonzero(row_mask & ~compute_labeled_mask(targets, "skip"))
    ):
        logger.info("%s: %s row(s) lack some targets, and are used for the others", origin, f"{partial_count:,}")
    return row_mask


def _hash_values(raw_inputs: RawInputs, targets: Array) -> str:
    """Return the SHA-256 hex digest of `raw_inputs` and `targets`, for a source that is not a single file."""
    arrays = [raw_inputs.numeric, targets]
    for labels in (*raw_inputs.labels, *raw_inputs.texts):
        arrays += [np.frombuffer(repr(labels.names).encode(), np.uint8), labels.codes]
    return hash_arrays(arrays)
