"""The `Table` that every reader returns, and the matching and formatting of column names."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from nntrain.dataset import Array
from nntrain.errors import DataError
from nntrain.io.cells import Cells, get_cell, normalize_cell

if TYPE_CHECKING:
    from nntrain.io.arrow import StoredColumn

_MAX_QUOTED_LENGTH = 60


def normalize_name(name: str) -> str:
    """Case-fold `name` and remove whitespace, underscores, periods and hyphens, unless nothing would remain."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def find_by_name[T](values: Mapping[str, T], name: str) -> T | None:
    """Return the entry of `values` whose key is `name`, or else matches it under `normalize_name`, or else None."""
    if name in values:
        return values[name]
    return next((value for key, value in values.items() if normalize_name(key) == normalize_name(name)), None)


def quote_text(text: str) -> str:
    """Quote `text` for a message, truncated to 60 characters and with control characters escaped."""
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "...")


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Quote and join the first `max_count` of `names`, followed by the number of omitted names."""
    names = list(names)
    text = ", ".join(map(quote_text, names[:max_count]))
    return f"{text} and {len(names) - max_count:,} more" if len(names) > max_count else text


def generate_column_names(count: int) -> list[str]:
    return [f"column_{number}" for number in range(1, count + 1)]


def find_duplicate_names(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


@dataclass(eq=False)
class Table:
    """Consecutive rows of a data source, as named columns.

    For arrays and images, the inputs are in `array`, and `columns` contains only the targets and the file names.
    """

    origin: str  # the name of the source in messages
    columns: dict[str, Cells]
    locate_row: Callable[[int], str] | None = None  # maps a row index to its location in the source, such as "line 12"
    first_row: int = 0  # the number of source rows before this table
    has_header: bool = True
    duplicate_names: frozenset[str] = frozenset()  # the names that occur more than once in the header
    separator: str | None = None  # set only for delimited text
    array: Array | None = None
    array_target_names: Sequence[str] = ()  # the names of the columns that came from a `targets` array
    declared_types: dict[str, str] = field(default_factory=dict)  # "string" or "category", in a typed source
    file_row_count: int = 0  # the total row count of a Parquet or HDF5 file that is read in chunks
    index_names: frozenset[str] = frozenset()  # the columns that store the index of a pandas data frame
    stored_columns: Mapping[str, StoredColumn] = field(default_factory=dict)  # unconverted, from Parquet or Arrow
    uncalculated_rows: Mapping[str, int] = field(default_factory=dict)  # a column's first formula without a result

    def __len__(self) -> int:
        if self.array is not None:
            return len(self.array)
        return len(next(iter(self.columns.values()), ()))

    def expand_array_columns(self, names: Sequence[str] | None = None) -> Table:
        """Return a table with one column per element of a row of `array`, named `names` or else `column_N`."""
        assert self.array is not None
        matrix = self.array.reshape(len(self), -1)
        columns = dict(zip(names or generate_column_names(matrix.shape[1]), matrix.T, strict=True))
        return replace(self, columns=columns | self.columns, array=None)

    def rename_columns(self, names: Sequence[str]) -> Table:
        """Return a table whose `columns` have the `names`, in order."""
        new_names = dict(zip(self.columns, names, strict=True))
        return Table(
            self.origin,
            {new_names[name]: cells for name, cells in self.columns.items()},
            declared_types={new_names[name]: kind for name, kind in self.declared_types.items()},
        )

    def take_rows(self, row_indices: Array) -> Table:
        """Return the rows at `row_indices` of `columns` and `array`. They keep their locations in the source."""
        locate_row = self.locate_row
        return replace(
            self,
            columns={name: cells[row_indices] for name, cells in self.columns.items()},
            array=None if self.array is None else self.array[row_indices],
            locate_row=(lambda row_index: locate_row(int(row_indices[row_index]))) if locate_row else None,
        )

    def get_row(self, row_index: int, max_cell_count: int | None = None) -> list[str]:
        """Return the first `max_cell_count` cells of the row at `row_index` as strings."""
        return [get_cell(cells, row_index) for cells in islice(self.columns.values(), max_cell_count)]

    def describe_row(self, row_index: int) -> str:
        """Return the location of the row at `row_index` in the source, such as "line 12"."""
        return self.locate_row(row_index) if self.locate_row else f"row {self.first_row + row_index + 1}"

    def make_cell_error(self, name: str, row_index: int, reason: str) -> DataError:
        """Build an error with the location and value of the cell at `row_index` of column `name`, then `reason`."""
        location = self.describe_row(row_index)
        cell = get_cell(self.columns[name], row_index)
        return DataError(f"{self.origin}: {location}, column {quote_text(name)}: {quote_text(cell)} {reason}")

    def find_column(self, name: str, reserved_names: Iterable[str] = ()) -> str | None:
        """Return the key of `columns` that matches `name`, or None.

        Without an exact match, a match under `normalize_name` is accepted if it is unique outside `reserved_names`.
        """
        if name in self.columns:
            return name
        if normalize_cell(name) in self.columns:
            return normalize_cell(name)
        candidates = self._names_by_normalized_name.get(normalize_name(name), ())
        matches = [candidate for candidate in candidates if candidate not in reserved_names]
        return matches[0] if len(matches) == 1 else None

    def check_unique_names(self, names: Iterable[str]) -> None:
        """Raise a `DataError` if any of `names` is ambiguous because the header contains it more than once."""
        if duplicates := self.duplicate_names.intersection(names):
            raise DataError(
                f"{self.origin}: duplicate column name {format_names(sorted(duplicates))}",
                hint="rename one of the columns",
            )

    def check_calculated(self, names: Iterable[str]) -> None:
        """Raise a `DataError` if any of the columns `names` has a formula whose result the workbook does not store."""
        for name in filter(self.uncalculated_rows.__contains__, names):
            raise DataError(
                f"{self.origin}: {self.describe_row(self.uncalculated_rows[name])}, column {quote_text(name)}: "
                "the formula has no stored result",
                hint="recalculate and save the workbook in a spreadsheet application, or train with the column in "
                "data.ignore",
            )

    def describe_missing_columns(self, names: Sequence[str]) -> str:
        """Return a message that lists the missing columns `names`, any close match, and the available columns."""
        message = f"{self.origin} has no column {format_names(names)}"
        available = format_names(self.columns, 20)
        if not self.has_header:
            return f"{message}; it has no header, so its columns are named {available}"
        suggestions = self._names_by_normalized_name.get(normalize_name(names[0]))
        if not suggestions:
            suggestions = difflib.get_close_matches(names[0], self.columns, 1)
        if not suggestions:
            return f"{message}; it has the columns {available}"
        return f"{message}; did you mean {' or '.join(map(quote_text, suggestions))}? It has the columns {available}"

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.columns:
            names[normalize_name(name)].append(name)
        return names
