"""Chooses how the rows of a training file are split: at random, by group or by time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from nntrain.data.split_selection.date_parts import parse_date_part_name
from nntrain.data.split_selection.identifiers import Identifier, are_serial_codes, is_identifier_name, iter_identifiers
from nntrain.data.split_selection.sample import (
    MAX_FEATURES,
    ColumnKind,
    RowSample,
    SampledColumn,
    pair_within_keys,
    sort_rows,
)
from nntrain.data.split_selection.time_axis import TimeAxis, find_named_axis, find_unnamed_axis, is_time_candidate
from nntrain.data.time_columns import combine_time_parts, parse_period_labels
from nntrain.dataset import Array
from nntrain.errors import ConfigError
from nntrain.io.cells import MISSING_MARKERS, EncodedLabels, to_labels
from nntrain.io.read_options import ColumnRoles, SplitMethod
from nntrain.io.table import Table, format_names, quote_text
from nntrain.preprocessing.column_types.base import Column, ParsedColumn
from nntrain.preprocessing.index_columns import DATA_FRAME_INDEX
from nntrain.rng import sample_indices

MIN_ROWS = 20
MAX_SAMPLED_ROWS = 10_000
MAX_UNNAMED_COLUMNS = 100
MAX_GROUP_TIME_SPREAD = 0.1  # the mean distance between rows of a group, as a fraction of the rows in time order


@dataclass(frozen=True)
class SplitChoice:
    """The settings data.split (`method`), data.group and data.time, and additions to data.columns.

    `reasons` explains a group or a time that was detected, and is empty if they were configured.
    """

    method: SplitMethod = "random"
    group: str | None = None
    time: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()

    @property
    def time_setting(self) -> str | list[str] | None:
        """`time` as the value of data.time."""
        return self.time[0] if len(self.time) == 1 else list(self.time) or None

    def apply_to_roles(self, roles: ColumnRoles) -> ColumnRoles:
        return replace(roles, group=self.group, time=self.time, columns={**roles.columns, **self.columns})

    def describe(self, copy_count: int) -> str:
        """Return the method and the reasons for it. `copy_count` rows duplicate an earlier row."""
        keys = []
        if self.method == "time":
            keys.append(f"by time, holding out the last rows in {format_names(self.time) if self.time else 'the file'}")
        if self.group:
            keys.append(f"by the groups of {quote_text(self.group)}")
        text = " and ".join(keys) or "at random"
        if self.reasons:
            text += f", because {' and '.join(self.reasons)}"
        if copy_count:
            text += f"; {copy_count:,} duplicate row(s) stay with their originals"
        if self.reasons or copy_count:
            text += ". For a plain random split, set data.split to random"
        return text


class AmbiguousIdentifierError(ConfigError):
    """The identifier `column_name` may be a group or an input. `is_likely_group` is the more probable role."""

    column_name: str
    is_likely_group: bool


def choose_split(
    table: Table,
    candidates: Sequence[ParsedColumn],
    roles: ColumnRoles,
    targets: Array,
    row_mask: Array,
    is_classification: bool,
) -> SplitChoice:
    """Return the split that `roles` configures, completed from the rows of `table` that `row_mask` selects.

    `candidates` are the parsed input columns, including those that were excluded automatically.
    """
    method: SplitMethod = roles.split or ("time" if roles.time else "group" if roles.group else "random")
    configured = SplitChoice(method, roles.group, roles.time)
    rows = np.flatnonzero(row_mask)
    is_image = roles.shape or (table.array is not None and table.array.ndim > 2)
    has_only_paths = roles.image_column and table.columns.keys() <= {*roles.targets, roles.image_column}
    if roles.split or is_image or has_only_paths or len(rows) < MIN_ROWS:
        return configured
    rows = rows[sample_indices(len(rows), MAX_SAMPLED_ROWS)]
    sample = RowSample(_sample_columns(table, candidates, roles, rows), targets[rows], is_classification)
    with np.errstate(all="ignore"):
        return _detect_split(table, sample.drop_duplicates(), roles, configured)


def _detect_split(table: Table, sample: RowSample, roles: ColumnRoles, choice: SplitChoice) -> SplitChoice:
    identifiers = [] if table.array is not None else list(_filter_identifiers(table, sample, roles))
    groups = [identifier for identifier in identifiers if identifier.role == "group" and not roles.group]
    group = min(groups, key=lambda identifier: identifier.distinct_count, default=None)  # it contains nested groups
    axis = None if roles.group else _get_time_axis(sample, roles, group, are_columns_named=table.array is None)
    if group and axis and not group.has_constant_target and _spans_time(group, axis):
        group = None  # the series of a panel, which continue in the future
    if group:
        choice = replace(choice, method="group", group=group.column.name, reasons=(group.describe_dependence(),))
    if axis or roles.time:
        choice = replace(choice, method="time")
    columns: dict[str, str] = {}
    if axis and not roles.time:
        reason = f"the target is serially dependent (autocorrelation {axis.correlation:.2f})"
        choice = replace(choice, time=axis.names, reasons=(reason, *choice.reasons))
        excluded = [column for column in sample.columns if not (column.is_input or column.is_deselected)]
        columns = {column.name: column.kind for column in excluded if column.name in axis.names}  # such as a day number
    for identifier in identifiers:
        column = identifier.column
        name = column.name
        if identifier is group:
            if column.is_input and column.kind == "number" and not is_identifier_name(column):
                columns[name] = "number"  # it may be a quantity, so it remains an input
        elif identifier.role == "ambiguous" and choice.method == "random":
            raise _make_ambiguity_error(identifier)
        elif not column.is_deselected and not (choice.group and identifier.role == "group"):
            columns[name] = "category"
    return replace(choice, columns=columns)


def _filter_identifiers(table: Table, sample: RowSample, roles: ColumnRoles) -> list[Identifier]:
    """Return the identifiers that `roles` does not make inputs. One that it deselects can only be a group."""
    identifiers = []
    for identifier in iter_identifiers(sample, partial(_count_values, table)):
        name = identifier.column.name
        if not any(column.is_input and column is not identifier.column for column in sample.columns):
            continue  # the only input
        if identifier.column.is_deselected:
            if identifier.is_likely_group and identifier.role != "input":
                identifiers.append(identifier._replace(role="group"))
        elif name not in (*roles.columns, *(roles.inputs or ()), *roles.time):
            identifiers.append(identifier)
    return identifiers


def _get_time_axis(
    sample: RowSample, roles: ColumnRoles, group: Identifier | None, are_columns_named: bool
) -> TimeAxis | None:
    if roles.time:
        values_by_name = {column.name: column.values for column in sample.columns}
        if not values_by_name.keys() >= set(roles.time):
            return None
        return TimeAxis(roles.time, combine_time_parts([values_by_name[name] for name in roles.time]), 0.0)
    if group and group.has_constant_target:  # consecutive rows of one group are no evidence of serial dependence
        sample = sample.take(np.sort(np.unique(group.column.values, return_index=True)[1]))
    axis = find_named_axis(sample)
    if axis or group:  # without a named axis, consecutive groups would resemble a random walk
        return axis
    return find_unnamed_axis(sample, are_columns_named)


def _spans_time(group: Identifier, axis: TimeAxis) -> bool:
    """Return whether the rows of each value of `group` are spread over `axis`, instead of being close in time."""
    order = sort_rows(axis.times)
    ranks = np.full(len(axis.times), np.nan)
    ranks[order] = np.linspace(0, 1, len(order))
    first, second = pair_within_keys(sort_rows(group.column.values), group.column.values)
    distances = np.nan_to_num(np.abs(ranks[first] - ranks[second]))
    return bool(distances.mean() > MAX_GROUP_TIME_SPREAD)


def _make_ambiguity_error(identifier: Identifier) -> AmbiguousIdentifierError:
    name = quote_text(identifier.column.name)
    error = AmbiguousIdentifierError(
        f"column {name} repeats {identifier.distinct_count:,} values, and {identifier.describe_dependence()}, so it "
        "may identify subjects or be an ordinary category",
        hint=f"set data.group to {name} if the model is for new values of it, or set data.columns to "
        f"{{{name}: category}} if it is for the same values",
    )
    error.column_name = identifier.column.name
    error.is_likely_group = identifier.is_likely_group
    return error


def _sample_columns(
    table: Table, candidates: Sequence[ParsedColumn], roles: ColumnRoles, rows: Array
) -> list[SampledColumn]:
    """Return `rows` of the `candidates`, and of the identifiers that `roles` deselects."""
    if table.array is not None:
        matrix = table.array[rows, :MAX_FEATURES].astype(float)
        return [SampledColumn("", "number", values, is_input=True) for values in matrix.T]
    parsed_by_name = {parsed.column.name: parsed for parsed in candidates}
    columns: list[SampledColumn] = []
    for name, cells in table.columns.items():
        parsed = parsed_by_name.get(name)
        column = SampledColumn(
            name,
            _get_kind(parsed.column) if parsed else "category",
            np.empty(0),
            is_input=bool(parsed and not parsed.exclusion_reason),
            is_deselected=not parsed or parsed.exclusion_reason == DATA_FRAME_INDEX,
        )
        if parsed:
            is_sampled = len(columns) < MAX_UNNAMED_COLUMNS or is_identifier_name(column) or is_time_candidate(column)
        else:
            is_sampled = is_identifier_name(column) and name not in (
                *roles.targets,
                roles.weights,
                roles.exposure,
                roles.group,
            )
        if not is_sampled:
            continue
        if parsed is None or parsed.values is None:
            column = _set_labels(column, to_labels(cells[rows]))
        elif parsed.column.is_categorical:
            column = _set_labels(column, parsed.values[rows])
        else:
            values = parsed.column.compute_numeric_features(parsed.values[rows])[0]
            column = column._replace(values=values.astype(float))
        columns.append(column)
    return columns


def _get_kind(column: Column) -> ColumnKind:
    if column.is_categorical:
        return "category"
    if column.is_numeric:
        return "number"
    return "date" if column.kind == "date" and column.is_continuous else "other"


def _set_labels(column: SampledColumn, labels: EncodedLabels) -> SampledColumn:
    """Return `column` with the codes of `labels`, or with their numbers if they are periods such as month names."""
    missing_codes = [code for code, label in enumerate(labels.names) if label in MISSING_MARKERS]
    values = np.where(np.isin(labels.codes, missing_codes), np.nan, labels.codes)
    if parse_date_part_name(column):
        numbers = parse_period_labels(labels)
        if np.array_equal(np.isnan(numbers), np.isnan(values)):
            return column._replace(values=numbers, has_period_labels=True)
    return column._replace(values=values, has_serial_codes=are_serial_codes(labels.names))


def _count_values(table: Table, name: str) -> Array:
    """Return the row count of each non-missing value of the column `name`."""
    labels = to_labels(table.columns[name])
    return labels.count_occurrences()[[label not in MISSING_MARKERS for label in labels.names]]
