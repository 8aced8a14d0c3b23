"""Target columns: their classes, parsed values and scaling."""

import json
import logging
import shlex
from collections.abc import Sequence

import numpy as np

from nntrain.dataset import Array, find_unique
from nntrain.errors import ConfigError, DataError
from nntrain.heads.targets import (
    ByTarget,
    ClassTargets,
    MixedTargets,
    MultiLabelTargets,
    NumericTargets,
    Targets,
    TargetScaling,
    expand_by_target,
    find_missing_targets,
)
from nntrain.io.cells import MISSING_MARKERS, NUMERIC_MISSING_MARKERS, Cells, EncodedLabels, TextColumn, to_labels
from nntrain.io.limits import MAX_CLASSES
from nntrain.io.read_options import ColumnRoles
from nntrain.io.table import format_names, quote_text
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.preprocessing.column_types.base import Column
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.label_dtypes import infer_label_dtype
from nntrain.preprocessing.outliers import find_target_outliers
from nntrain.preprocessing.parser import ColumnParser, find_first_row
from nntrain.preprocessing.running_statistics import RunningStatistics
from nntrain.preprocessing.task_inference import (
    CLASSIFICATION,
    INVALID_NUMBER_HINT,
    REGRESSION,
    resolve_tasks,
    split_roles,
)
from nntrain.preprocessing.vocabulary import find_near_duplicate_labels, merge_equal_labels, normalize_label
from nntrain.stored_format import TargetsState

logger = logging.getLogger("nntrain")

MIN_ROWS_FOR_SINGLETON_WARNING = 20

_AMBIGUOUS_MISSING_MARKERS = frozenset({"NA", "N/A", "n/a", "NULL", "null", "nan"})


def get_task(columns: Sequence[Column]) -> str:
    """Return the task of the first of the target `columns`."""
    return REGRESSION if isinstance(columns[0], NumberColumn) else CLASSIFICATION


# Target columns of the training file


def infer_target_columns(parser: ColumnParser, roles: ColumnRoles, has_image_inputs: bool) -> tuple[Column, ...]:
    """Return the columns `roles.targets`, each with its number format or its classes."""
    columns: list[Column] = []
    for role, task in zip(split_roles(roles), resolve_tasks(parser, roles, has_image_inputs), strict=True):
        [name] = role.targets
        if task == REGRESSION:
            column = NumberColumn(name, support=role.target_support)
            columns.append(column.parse_with_format(parser, INVALID_NUMBER_HINT)[1])
        else:
            classes = tuple(role.classes or _find_classes(parser, name, is_one_of_several=len(roles.targets) > 1))
            columns.append(CategoryColumn(name, classes, label_dtype=infer_label_dtype(parser.table, name, classes)))
    return tuple(columns)


def summarize_target(column: Column) -> ColumnSummary:
    detail = f"{len(column.categories):,} classes" if isinstance(column, CategoryColumn) else column.kind
    return ColumnSummary(column.name, "target", detail)


def _find_classes(parser: ColumnParser, name: str, is_one_of_several: bool) -> list[str]:
    """Return the sorted classes of the target `name`.

    Raise a `DataError` if a label is ambiguous, or the class count is below 2 or above `MAX_CLASSES`.
    """
    cells = parser.table.columns[name]
    prefix = f"{parser.table.origin}: the target {quote_text(name)}"
    if len(cells) > MAX_CLASSES and (distinct_count := _count_distinct(cells)) > MAX_CLASSES:
        raise DataError(
            f"{prefix} has {distinct_count:,} distinct values, which exceeds the limit of {MAX_CLASSES:,} classes",
            hint="for a numeric target, set data.task to regression",
        )
    labels = _parse_labels(parser, name)
    if parser.options.merge_labels:
        labels = labels.rename_labels(merge_equal_labels(labels.names))
    classes = _sort_classes(parser, name, labels, is_one_of_several)
    _check_near_duplicates(parser, name, labels, classes)
    if len(classes) < 2:
        found = f"only the class {quote_text(classes[0])}" if classes else "no values"
        raise DataError(f"{prefix} has {found}", hint="classification requires rows of at least two classes")
    singleton_codes = np.flatnonzero(labels.count_occurrences() == 1).tolist()
    singletons = set(classes).intersection(labels.names[code] for code in singleton_codes)
    if singletons and len(labels) >= MIN_ROWS_FOR_SINGLETON_WARNING:
        message = "%s has only one row with the label %s; if that label is a typo, add it to data.missing"
        logger.warning(message, prefix, format_names(sorted(singletons)))
    return classes


def _sort_classes(parser: ColumnParser, name: str, labels: EncodedLabels, is_one_of_several: bool) -> list[str]:
    """Return the non-missing `labels`, in numeric order if all are numbers, and otherwise in string order.

    A label such as NA is ambiguous. For one of several targets it is missing, unless it resembles a class, such as EU.
    """
    try:
        classes = sorted((label for label in labels.names if label not in NUMERIC_MISSING_MARKERS), key=float)
    except ValueError:
        classes = []
    if len(classes) >= 2:
        return classes
    classes = sorted(label for label in labels.names if label not in MISSING_MARKERS)
    ambiguous = sorted(_AMBIGUOUS_MISSING_MARKERS.intersection(labels.names))
    if is_one_of_several:
        has_letter_codes = any(len(label) == 2 and label.isalpha() and label.isupper() for label in classes)
        ambiguous = [marker for marker in ambiguous if marker == "NA" and has_letter_codes]
    if ambiguous:
        reason = "may be a class or a missing value; add it to data.missing, or list the classes in data.classes"
        raise parser.table.make_cell_error(name, find_first_row(labels, ambiguous[0]), reason)
    return classes


def _check_near_duplicates(parser: ColumnParser, name: str, labels: EncodedLabels, classes: list[str]) -> None:
    if duplicates := find_near_duplicate_labels(classes):
        counts = labels.count_occurrences()
        rarest = min(duplicates, key=lambda label: counts[labels.names.index(label)])
        override = _format_relabel_override({rarest: max(set(duplicates) - {rarest})})
        reason = (
            f"is one of the near-duplicate labels {format_names(duplicates)}, which may be distinct classes or typos; "
            f"list the classes in data.classes, or merge the labels with {override}"
        )
        raise parser.table.make_cell_error(name, find_first_row(labels, rarest), reason)


def _count_distinct(cells: Cells) -> int:
    return len(cells.dictionary[0] if isinstance(cells, TextColumn) else find_unique(cells))


def _format_relabel_override(mapping: dict[str, str]) -> str:
    return "data.relabel=" + shlex.quote(json.dumps(mapping))


# Parsing


def parse_targets(parser: ColumnParser, columns: Sequence[Column]) -> Array:
    """Parse the target `columns` to (rows, targets) class indices or numbers. See `find_missing_targets`."""
    values = [_parse_target(parser, column) for column in columns]
    if len(values) == 1:
        return values[0][:, None]
    if any(column.dtype.kind == "f" for column in values):
        values = [column if column.dtype.kind == "f" else np.where(column < 0, np.nan, column) for column in values]
    return np.stack(values, axis=1)


def compute_labeled_mask(targets: Array, partial_targets: str) -> Array:
    """Return a mask of the rows of `targets`, a result of `parse_targets`, that `data.partial_targets` selects."""
    is_missing = find_missing_targets(targets)
    return np.logical_not(is_missing.any(axis=1) if partial_targets == "skip" else is_missing.all(axis=1))


def parse_sample_weights(parser: ColumnParser, column: NumberColumn) -> Array:
    weights = column.parse_values(parser).astype(float)
    is_invalid = ~(np.isfinite(weights) & (weights >= 0))
    if is_invalid.any():
        reason = "is not a valid sample weight; data.weights requires finite non-negative numbers"
        raise parser.table.make_cell_error(column.name, int(is_invalid.argmax()), reason)
    return weights


def parse_log_exposures(parser: ColumnParser, column: NumberColumn | None, is_used: Array | bool) -> Array | None:
    """Return the (rows, 1) logarithms of the exposure `column`, which must be valid in the rows that are `is_used`."""
    if column is None:
        return None
    exposures = np.where(is_used, column.parse_values(parser), 1).astype(float)
    is_invalid = ~(np.isfinite(exposures) & (exposures > 0))
    if is_invalid.any():
        reason = "is not a valid exposure; data.exposure requires a finite positive number in every row"
        raise parser.table.make_cell_error(column.name, int(is_invalid.argmax()), reason)
    return np.log(exposures)[:, None]


def _parse_target(parser: ColumnParser, column: Column) -> Array:
    if isinstance(column, CategoryColumn):
        return _parse_class_indices(parser, column)
    assert isinstance(column, NumberColumn)
    values = column.parse_values(parser)
    column.check_finite(parser, values)
    if column.support:
        from nntrain.preprocessing.support import check_support

        check_support(parser, column.name, values, column.support)
    return values if values.dtype.kind == "f" else values.astype(float)


def _parse_labels(parser: ColumnParser, name: str) -> EncodedLabels:
    """Return the labels of the target `name` after `data.relabel`, with "" for the markers in `data.missing`."""
    labels = to_labels(parser.table.columns[name])
    options = parser.options
    return labels.rename_labels(
        ["" if label in options.missing else options.relabel.get(label, label) for label in labels.names]
    )


def _parse_class_indices(parser: ColumnParser, column: CategoryColumn) -> Array:
    labels = _parse_labels(parser, column.name)
    codes = column.vocabulary.lookup_codes(labels.names)
    unknown_labels = [
        label
        for label, code in zip(labels.names, codes, strict=True)
        if code < 0 and label not in NUMERIC_MISSING_MARKERS
    ]
    if unknown_labels:
        row = find_first_row(labels, unknown_labels[0])
        raise parser.table.make_cell_error(column.name, row, _describe_unknown_labels(unknown_labels, column))
    return codes.astype(np.int16)[labels.codes]


def _describe_unknown_labels(labels: list[str], column: CategoryColumn) -> str:
    reason = f"is not one of the classes {format_names(column.categories)}"
    stripped_codes = column.vocabulary.lookup_codes([normalize_label(label).rstrip(".") for label in labels])
    if (stripped_codes < 0).any():
        return f"{reason}; rename it with data.relabel, add it to data.missing, or add it to data.classes and retrain"
    mapping = {label: column.categories[code] for label, code in zip(labels, stripped_codes, strict=True)}
    return f"{reason}: it ends in a dot. To strip the trailing dots, add {_format_relabel_override(mapping)}"


# Encoding


def build_targets(columns: Sequence[Column], state: TargetsState) -> Targets:
    """Return the encoding of the target `columns`, with the fitted scaling in `state` if they are numeric."""
    if "parts" in state:
        pairs = zip(columns, state["parts"], strict=True)
        return MixedTargets.from_parts([build_targets([column], part) for column, part in pairs])
    if get_task(columns) == CLASSIFICATION:
        return _build_categorical_targets(columns, state.get("positive", 1))
    assert state["shift"] is not None
    assert state["scale"] is not None
    names = tuple(column.name for column in columns)
    return NumericTargets(names, state["shift"], state["scale"], state["log"], state.get("stds"))


def _build_categorical_targets(columns: Sequence[Column], positive_index: int = 1) -> Targets:
    label_dtypes = tuple(column.label_dtype for column in columns if isinstance(column, CategoryColumn))
    targets_type = ClassTargets if len(columns) == 1 else MultiLabelTargets
    return targets_type(
        tuple(column.name for column in columns),
        tuple(column.categories for column in columns),
        label_dtypes,
        positive_index,
    )


def _share_encoding(columns: Sequence[Column]) -> bool:
    """Return whether the target `columns` are all numeric or all binary."""
    return {len(column.categories) for column in columns} in ({0}, {2})


def fit_targets(
    columns: Sequence[Column],
    values: Array,
    row_mask: Array,
    log_transform: bool,
    scaling: ByTarget[TargetScaling],
    skip_outliers: bool = False,
) -> Targets:
    """Fit the encoding of the target `columns` on the rows of (rows, targets) `values` that `row_mask` selects."""
    key = ("data", "target_transform")
    names = tuple(column.name for column in columns)
    if len(columns) > 1:
        is_observed = ~find_missing_targets(values) & row_mask[:, None]
        for name in np.array(names)[~is_observed.any(0)].tolist():
            hint = "remove it from data.target, or hold out fewer rows"
            raise DataError(f"no training row has a value for the target {quote_text(name)}", hint=hint)
        if isinstance(scaling, tuple) or not _share_encoding(columns):
            has_numbers = any(isinstance(column, NumberColumn) for column in columns)
            parts = []
            for index, part_scaling in enumerate(expand_by_target(scaling, len(columns))):
                is_log = log_transform and (isinstance(columns[index], NumberColumn) or not has_numbers)
                part_rows = values[:, [index]], is_observed[:, index]
                parts.append(fit_targets([columns[index]], *part_rows, is_log, part_scaling, skip_outliers))
            return MixedTargets.from_parts(parts)
    if get_task(columns) == CLASSIFICATION:
        if log_transform:
            reason = f"'log' requires a numeric target, but {quote_text(names[0])} is categorical"
            raise ConfigError(reason, key, hint="set it to 'none'")
        return _build_categorical_targets(columns)
    if log_transform:
        if (values <= 0).any():
            row, index = np.argwhere(values <= 0)[0]
            found = f"{quote_text(names[index])} is {values[row, index]:g} in row {row + 1}"
            raise ConfigError(f"'log' requires positive targets, but {found}", key, hint="set it to 'none'")
        values = np.log(values, dtype=float)
    if skip_outliers:
        row_mask = row_mask.copy()
        row_mask[row_mask] = ~find_target_outliers(values[row_mask])
    statistics = RunningStatistics(len(names), int(np.count_nonzero(row_mask)), "standard")
    statistics.add_rows(values, row_mask)
    scaler = statistics.build_scaler()
    shift = scaler.shift if scaling == "standardize" else np.zeros(len(names))
    scale = np.ones(len(names)) if scaling == "none" else scaler.scale
    return NumericTargets(names, shift, scale, log_transform, scaler.scale if scaling == "none" else None)
