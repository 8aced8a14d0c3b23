"""Infers whether the targets of a training file are classes or numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nntrain.dataset import Array, find_unique
from nntrain.errors import ConfigError
from nntrain.io.cells import TextColumn, get_cell, to_labels
from nntrain.io.limits import MAX_CLASSES
from nntrain.io.number_affixes import is_numeric_string
from nntrain.io.read_options import ColumnRoles
from nntrain.io.table import quote_text
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.digit_strings import is_code_column
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.type_inference import infer_column

CLASSIFICATION = "classification"
REGRESSION = "regression"
NUMBERS_OR_LABELS = "numbers or labels"
"""A head's task hint: regression, unless the targets are text or binary."""
CLASSES_OR_LABELS = "classes or labels"
"""A head's task hint: classification, which is multi-label if there are several targets."""
INVALID_NUMBER_HINT = "set data.task to classification if each value is a class"

MAX_AMBIGUOUS_VALUES = 100  # an integer target of a table with more distinct values is a regression target
MAX_CLASS_INDICES = 30
MIN_EXCESSIVE_CLASSES = 8  # fewer classes are plausible even with one row each
MIN_IMAGES_PER_CLASS = 10  # for more than MAX_CLASS_INDICES integer labels that are not class indices

_TASK_KEY = ("data", "task")


class AmbiguousTaskError(ConfigError):
    """`data.task` cannot be inferred. `likely_task` is the more probable task."""

    likely_task: str


def resolve_tasks(parser: ColumnParser, roles: ColumnRoles, has_image_inputs: bool) -> list[str]:
    """Return the task of each of `roles.targets`. The columns of an array share one task, unless their roles differ."""
    if len(roles.targets) == 1 or (parser.table.array_target_names and not roles.target_roles):
        task = _get_configured_task(roles) or _infer_task(
            parser, roles.targets, has_image_inputs, prefer_regression=roles.task_hint == NUMBERS_OR_LABELS
        )
        return [task] * len(roles.targets)
    by_target = split_roles(roles)
    tasks = {role.targets[0]: _get_configured_task(_drop_text_classes(role)) for role in by_target}
    columns = [infer_column(parser, name) for name, task in tasks.items() if task is None]
    numeric_values = {}
    for column in columns:
        if isinstance(column, DateColumn):
            raise _make_date_target_error(column)
        if isinstance(column, NumberColumn):
            numeric_values[column.name] = column.parse_with_format(parser, INVALID_NUMBER_HINT)[0]
        else:
            _check_class_count(parser, column.name)
    is_joint_density = roles.task_hint == NUMBERS_OR_LABELS and len(numeric_values) == len(tasks)
    numeric_tasks = _infer_numeric_tasks(numeric_values, is_joint_density)
    return [task or numeric_tasks.get(name, CLASSIFICATION) for name, task in tasks.items()]


def split_roles(roles: ColumnRoles) -> list[ColumnRoles]:
    """Return `roles` for each of `roles.targets` by itself."""
    overrides = [role._asdict() for role in roles.target_roles] or [{}] * len(roles.targets)
    return [
        replace(roles, targets=[name], target_roles=(), **fields)
        for name, fields in zip(roles.targets, overrides, strict=True)
    ]


def _drop_text_classes(roles: ColumnRoles) -> ColumnRoles:
    """Return `roles` without `classes` that are text, which do not make a numeric target beside them categorical."""
    return roles if any(map(is_numeric_string, roles.classes or ())) else replace(roles, classes=None)


def _infer_numeric_tasks(values_by_name: dict[str, Array], is_joint_density: bool) -> dict[str, str]:
    """Return the tasks of the numeric columns among several targets.

    They are all classes if each has two values. Otherwise those with the values 0 and 1 are, unless `is_joint_density`.
    """
    distinct = {name: find_unique(values[~np.isnan(values)]) for name, values in values_by_name.items()}
    if all(len(values) == 2 for values in distinct.values()):
        return dict.fromkeys(distinct, CLASSIFICATION)
    return {
        name: CLASSIFICATION if np.array_equal(values, [0, 1]) and not is_joint_density else REGRESSION
        for name, values in distinct.items()
    }


def _get_configured_task(roles: ColumnRoles) -> str | None:
    """Return `roles.task`, or else the task that `roles.task_hint`, `classes` or `columns` implies, or else None."""
    if roles.task:
        return roles.task
    if roles.task_hint == CLASSES_OR_LABELS:
        return CLASSIFICATION
    if roles.task_hint and roles.task_hint != NUMBERS_OR_LABELS:
        return roles.task_hint
    kinds = {roles.columns.get(name) for name in roles.targets}
    if roles.classes or CategoryColumn.kind in kinds:
        return CLASSIFICATION
    if kinds == {NumberColumn.kind}:
        return REGRESSION
    return None


def _infer_task(parser: ColumnParser, names: Sequence[str], has_image_inputs: bool, prefer_regression: bool) -> str:
    columns = [infer_column(parser, name) for name in names]
    for column in columns:
        if isinstance(column, DateColumn):
            raise _make_date_target_error(column)
    numeric_columns = [column for column in columns if isinstance(column, NumberColumn)]
    if len(numeric_columns) < len(columns):
        for column in columns:
            _check_class_count(parser, column.name)
        return CLASSIFICATION
    target_values = [column.parse_with_format(parser, INVALID_NUMBER_HINT)[0] for column in numeric_columns]
    is_label_like = len(names) == 1 and not prefer_regression
    if is_label_like and is_code_column(parser, names[0]):
        values = target_values[0][~np.isnan(target_values[0])]
        if not _are_classes_excessive(len(find_unique(values)), len(values)):
            return CLASSIFICATION
    task, is_certain = _estimate_numeric_task(target_values, has_image_inputs and is_label_like)
    if is_certain or (task == CLASSIFICATION and has_image_inputs and _has_directory_labels(parser, names[0])):
        return task
    if prefer_regression:
        return REGRESSION
    error = AmbiguousTaskError(
        f"the target {quote_text(names[0])} has few distinct integer values, which may be classes or counts",
        _TASK_KEY,
        hint="set data.task to classification or regression",
    )
    error.likely_task = task
    raise error


def _make_date_target_error(column: DateColumn) -> ConfigError:
    if column.is_time_of_day:
        hint = "set data.task to regression to read them as durations, or to classification"
    else:
        hint = "use a numeric target, such as the number of days until that date, or set data.task to classification"
    message = f"{quote_text(column.name)} contains dates or times, and each would be a separate class"
    return ConfigError(message, ("data", "target"), hint=hint)


def _has_directory_labels(parser: ColumnParser, name: str) -> bool:
    return parser.table.array is not None and isinstance(parser.table.columns[name], TextColumn)


def _are_classes_excessive(class_count: int, row_count: int) -> bool:
    """Return whether there are nearly as many classes as rows: fewer than two rows per class."""
    return class_count >= MIN_EXCESSIVE_CLASSES and 2 * class_count > row_count


def _check_class_count(parser: ColumnParser, name: str) -> None:
    """Raise a `ConfigError` if the target `name` has nearly as many distinct labels as rows."""
    cells = parser.table.columns[name]
    labels = to_labels(cells)
    present_labels = set(parser.drop_missing_cells(labels.names))
    is_present = np.array([label in present_labels for label in labels.names])[labels.codes]
    row_count = int(np.count_nonzero(is_present))
    if len(present_labels) <= MAX_CLASSES and _are_classes_excessive(len(present_labels), row_count):
        example = quote_text(get_cell(cells, int(is_present.argmax())))
        raise ConfigError(
            f"the target {quote_text(name)} has {len(present_labels):,} distinct values in {row_count:,} rows, such as "
            f"{example}, which leaves too few rows to learn each class",
            _TASK_KEY,
            hint="check data.target, or set data.task to classification if each value is a class",
        )


def _estimate_numeric_task(target_values: Sequence[Array], prefer_classification: bool) -> tuple[str, bool]:
    """Return the most probable task for numeric `target_values`, and whether that task is certain.

    One integer target with 3 to 100 distinct values is ambiguous. With `prefer_classification`, class indices and few
    distinct integers are classes.
    """
    max_distinct_count = MAX_CLASSES if prefer_classification else MAX_AMBIGUOUS_VALUES + 1  # + 1 for NaN
    if any(len(find_unique(values[:5000])) > max_distinct_count for values in target_values):
        return REGRESSION, True
    distinct_by_target = [distinct[~np.isnan(distinct)] for distinct in map(np.unique, target_values)]
    if all(len(distinct) == 2 for distinct in distinct_by_target):
        return CLASSIFICATION, True
    distinct = distinct_by_target[0]
    if len(target_values) > 1 or (distinct != np.floor(distinct)).any() or len(distinct) < 2:
        return REGRESSION, True
    row_count = int(np.count_nonzero(~np.isnan(target_values[0])))
    is_range = distinct[0] in (0, 1) and len(distinct) >= 0.9 * (float(distinct[-1]) - float(distinct[0]) + 1)
    is_few = len(distinct) <= MAX_CLASS_INDICES
    if _are_classes_excessive(len(distinct), row_count):
        return REGRESSION, not (is_range and is_few)
    if prefer_classification and (is_range or is_few):
        return CLASSIFICATION, True
    if prefer_classification and row_count >= MIN_IMAGES_PER_CLASS * len(distinct):
        return CLASSIFICATION, False
    if len(distinct) > MAX_AMBIGUOUS_VALUES:
        return REGRESSION, True
    return CLASSIFICATION if is_range and is_few else REGRESSION, False
