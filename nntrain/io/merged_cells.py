"""The merged ranges of a worksheet. A file stores the value of a range only in its top left cell."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from nntrain.io.header_detection import MAX_PREAMBLE_ROWS
from nntrain.io.sheet_cells import format_sheet_cell, is_blank

type Position = tuple[int, int]


@dataclass(frozen=True)
class _MergedRange:
    rows: range
    columns: tuple[int, ...]


class MergedCells:
    """Fills the merged `ranges` of `rows` in place. `ranges` has inclusive corners, and `rows` begins at `start`.

    A column without any value is a spacer, and stays empty.
    """

    def __init__(self, rows: list[list[Any]], ranges: Iterable[tuple[Position, Position]], start: Position) -> None:
        self.rows = rows
        self.ranges: list[_MergedRange] = []
        self.caption_rows: set[int] = set()  # rows with only a text that spans most of the table, such as a title
        ranges = list(ranges)
        self.used_columns = [
            index
            for index, column in enumerate(zip(*rows, strict=True) if ranges else ())
            if not all(map(is_blank, column))
        ]
        used_columns = set(self.used_columns)
        for (top, left), (bottom, right) in ranges:
            row_range = range(len(rows))[max(top - start[0], 0) : max(bottom - start[0] + 1, 0)]
            first_column = left - start[1]
            if (
                top >= start[0]
                and row_range
                and first_column in used_columns
                and not is_blank(rows[row_range[0]][first_column])
            ):
                column_range = range(first_column, min(right - start[1] + 1, len(rows[0])))
                self.ranges.append(_MergedRange(row_range, tuple(filter(used_columns.__contains__, column_range))))

    def flatten_header(self) -> None:
        """Combine the levels of a merged header into its last row, and fill the ranges of that row."""
        for index in range(min(len(self.rows), MAX_PREAMBLE_ROWS) if self.ranges else 0):
            values = self._get_values(index)
            ranges = [merged for merged in self.ranges if merged.rows.start == index]
            if len(values) < 2:
                continue
            is_text = all(isinstance(value, str) for value in values)
            if is_text and self._has_lower_level(index, ranges):
                self._move_into_lower_level(index, ranges)
            elif 2 * len(values) > len(self.used_columns):
                self._fill_across(ranges if is_text else [])
                return

    def _get_values(self, index: int) -> list[Any]:
        return [cell for cell in self.rows[index] if not is_blank(cell)]

    def _has_lower_level(self, index: int, ranges: list[_MergedRange]) -> bool:
        """Return whether the header continues below the row `index`, in which `ranges` start."""
        if not ranges or index + 1 == len(self.rows):
            return False
        if any(len(merged.rows) > 1 and len(merged.columns) == 1 for merged in ranges):
            return True
        grouped_columns = {column for merged in ranges if len(merged.columns) > 1 for column in merged.columns}
        upper, lower = self.rows[index : index + 2]
        are_names = all(isinstance(cell, str) for cell in lower) and not any(
            is_blank(lower[i]) for i in grouped_columns
        )
        other_columns = set(self.used_columns) - grouped_columns
        return (
            bool(grouped_columns) and are_names and all(is_blank(upper[i]) or is_blank(lower[i]) for i in other_columns)
        )

    def _move_into_lower_level(self, index: int, ranges: list[_MergedRange]) -> None:
        """Clear the row `index`. A name below a group keeps its text, prefixed with the group's if it is not unique."""
        upper, lower = self.rows[index : index + 2]
        lower_names = list(map(format_sheet_cell, lower))
        groups = [merged for merged in ranges if len(merged.rows) == 1 and len(merged.columns) > 1]
        group_names = {column: upper[merged.columns[0]] for merged in groups for column in merged.columns}
        for column in self.used_columns:
            name = lower_names[column]
            if column in group_names and name:
                is_unique = lower_names.count(name) == 1 and name not in upper and isinstance(lower[column], str)
                lower[column] = name if is_unique else f"{group_names[column].strip()} {name}"
            elif not is_blank(upper[column]):
                lower[column] = upper[column]
        self.rows[index] = [""] * len(upper)
        self.ranges = [merged for merged in self.ranges if merged.rows.start != index]
        self.ranges += [replace(merged, rows=merged.rows[1:]) for merged in ranges if len(merged.rows) > 1]

    def fill_down(self) -> None:
        """Fill the first column of each range, and find `caption_rows`. A row with no value of its own stays empty."""
        for merged in sorted(self.ranges, key=lambda merged: len(merged.columns)):
            top = merged.rows.start
            value = self.rows[top][merged.columns[0]]
            is_wide = len(merged.columns) > max(1, len(self.used_columns) / 2)
            if is_wide and isinstance(value, str) and len(self._get_values(top)) == 1:
                self.caption_rows.add(top)
                continue
            for index in merged.rows[1:]:
                if not all(map(is_blank, self.rows[index])):
                    self.rows[index][merged.columns[0]] = value

    def fill_across(self) -> bool:
        """Fill the other columns of each range that is not a caption, and return whether there are any."""
        ranges = [
            merged for merged in self.ranges if len(merged.columns) > 1 and merged.rows.start not in self.caption_rows
        ]
        self._fill_across(ranges)
        return bool(ranges)

    def _fill_across(self, ranges: list[_MergedRange]) -> None:
        for merged in ranges:
            for index in merged.rows:
                for column in merged.columns[1:]:
                    self.rows[index][column] = self.rows[index][merged.columns[0]]
