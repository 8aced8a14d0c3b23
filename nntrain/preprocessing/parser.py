"""`ColumnParser`, the shared state of all column types during the parsing of one table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from nntrain.concurrency import ThreadPool
from nntrain.dataset import Array
from nntrain.io.cells import NUMERIC_MISSING_MARKERS, EncodedLabels, TextColumn
from nntrain.io.number_affixes import is_numeric_string
from nntrain.io.read_options import ReadOptions
from nntrain.io.table import Table
from nntrain.preprocessing.dates.text import DateText
from nntrain.resources import get_core_count

if TYPE_CHECKING:
    from nntrain.io.number_formats import NumberParser

MIN_PARALLEL_ROWS = 50_000
MAX_THREADS = 8
MIN_SAMPLE_SIZE = 10
MAX_SAMPLED_LABELS = 200


@lru_cache
def parse_numeric_markers(markers: tuple[str, ...]) -> list[float]:
    """Return the missing-value `markers` that are numbers, as floats, also as rounded by a float32 source.

    -9999.900390625 is the marker -9999.9. 1e9 is not the marker 999999999, as it is the float32 of 1e9 too.
    """
    numbers = []
    for marker in markers:
        with suppress(ValueError), np.errstate(over="ignore"):
            number = float(marker.replace(",", "."))
            numbers.append(number)
            if float(str(np.float32(number))) == number:
                numbers.append(float(np.float32(number)))
    return list(dict.fromkeys(numbers))


def mask_missing_values(values: Array, markers: Sequence[str]) -> Array:
    """Return `values` with NaN in place of each number among the missing-value `markers`."""
    numbers = parse_numeric_markers(tuple(markers)) if markers else None
    if not numbers:
        return values
    is_missing = np.isin(values, np.array(numbers, values.dtype if values.dtype.kind == "f" else float))
    return np.where(is_missing, np.nan, values) if is_missing.any() else values


def find_first_row(labels: EncodedLabels, label: str) -> int:
    """Return the index of the first row of `labels` that equals `label`."""
    return int((labels.codes == labels.names.index(label)).argmax())


class ColumnParser:
    """A `table` with its read `options`, and caches of intermediate parsing results.

    `is_fitted` is set if the formats of the columns come from a model's training file, and not from `table`.
    `date_orders` has the order of each date column for which it is known for the whole file.
    """

    def __init__(
        self, table: Table, options: ReadOptions, is_fitted: bool = False, date_orders: Mapping[str, str] | None = None
    ) -> None:
        self.table = table
        self.options = options
        self.is_fitted = is_fitted
        self.date_orders = {} if date_orders is None else date_orders
        self._date_texts: dict[tuple[str, bool], DateText] = {}
        self._number_texts: dict[str, NumberParser] = {}

    def map_columns[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function` to `items`, in a thread pool if `table` has at least `MIN_PARALLEL_ROWS` rows."""
        if len(self.table) < MIN_PARALLEL_ROWS:
            return [function(item) for item in items]
        with ThreadPool(min(get_core_count(), MAX_THREADS)) as pool:
            return list(pool.map(function, items))

    def drop_missing_cells(self, cells: Iterable[str]) -> list[str]:
        """Return the `cells` that are in neither `NUMERIC_MISSING_MARKERS` nor `options.missing`."""
        return [cell for cell in cells if cell not in NUMERIC_MISSING_MARKERS and cell not in self.options.missing]

    def sample_cells(self, cells: TextColumn) -> list[str]:
        """Return a sample of the non-missing `cells` for type inference."""
        sample = self.drop_missing_cells(cells.sample)
        if len(sample) < MIN_SAMPLE_SIZE:
            return self.drop_missing_cells(cells.labels.names[:MAX_SAMPLED_LABELS])
        return sample

    def get_text(self, name: str) -> TextColumn:
        """Return the cells of the column `name`, which must be text."""
        cells = self.table.columns[name]
        assert isinstance(cells, TextColumn)
        return cells

    def get_number_text(self, name: str) -> NumberParser:
        """Return the cached `NumberParser` of the text column `name`."""
        from nntrain.io.number_formats import NumberParser

        if name not in self._number_texts:
            self._number_texts[name] = NumberParser(self.get_text(name), self.options.missing)
        return self._number_texts[name]

    def get_date_text(self, name: str, is_time_of_day: bool = False) -> DateText:
        """Return the cached `DateText` of the column `name`."""
        text = DateText(self.table.columns[name], self.options.missing, is_time_of_day)
        return self._date_texts.setdefault((name, is_time_of_day), text)

    @cached_property
    def unambiguous_decimal_marks(self) -> set[str]:
        """The decimal marks of the table's columns that parse with exactly one mark."""
        texts = [
            self.get_number_text(name)
            for name, cells in self.table.columns.items()
            if isinstance(cells, TextColumn) and all(map(is_numeric_string, self.drop_missing_cells(cells.sample)))
        ]
        return {text.decimal_separators[0] for text in texts if len(text.decimal_separators) == 1}
