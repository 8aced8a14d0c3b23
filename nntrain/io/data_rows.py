"""Selection of the data rows of a text file or sheet, without repeated headers, footnotes and totals."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from nntrain.dataset import Array
from nntrain.io.cells import NUMERIC_MISSING_MARKERS, Cells, TextColumn, get_cell
from nntrain.io.footnotes import find_footnotes
from nntrain.io.header_detection import TableLayout
from nntrain.io.number_affixes import is_numeric_string
from nntrain.io.read_options import ReadOptions
from nntrain.io.repeated_headers import find_repeated_headers
from nntrain.io.sample_rows import quote_row
from nntrain.io.table import Table
from nntrain.io.total_labels import find_total_labels
from nntrain.io.total_rows import find_total_rows
from nntrain.patterns import compile_lazily

log = logging.getLogger("nntrain")

_FOOTER_CONTEXT_ROW_COUNT = 20
_FOOTER_LABEL_PATTERN = compile_lazily(r"(?i)(grand )?(totals?|sum|summe|gesamt|totale|totaal|average|mean)\s*:?")


class DataRowSelector:
    """Selects the data rows of consecutive tables with one `layout`, and reports the other rows at the end."""

    def __init__(self, layout: TableLayout, options: ReadOptions) -> None:
        self.layout = layout
        self.options = options
        self._skipped_counts: dict[str, int] = {}
        self._first_skipped_rows: dict[str, str] = {}

    def select_rows(self, table: Table, is_last: bool = True) -> Array | None:
        """Return the indices of the data rows of `table`, or None if all rows are data."""
        is_data = np.ones(len(table), bool)
        if self.options.skip_rows == "auto" and len(table):
            header_indices = find_repeated_headers(table, self.layout)
            self._skip_rows(table, is_data, header_indices, "repeated header or title row(s)")
            if is_last:
                footnote_indices = find_footnotes(table, self.options.is_prediction)
                self._skip_rows(table, is_data, footnote_indices, "footnote row(s)")
            if not self.options.is_prediction:
                row_indices = np.flatnonzero(is_data)
                columns = (table if is_data.all() else table.take_rows(row_indices)).columns
                total_indices = find_total_rows(list(columns.values()), np.searchsorted(row_indices, header_indices))
                self._skip_rows(table, is_data, row_indices[total_indices], "row(s) of totals")
        elif (
            self.options.skip_rows == "minimal"
            and is_last
            and not self.options.is_prediction
            and _has_labeled_footer(table)
        ):
            self._skip_rows(table, is_data, np.arange(len(table))[-1:], "row(s) of totals")
        return None if is_data.all() else np.flatnonzero(is_data)

    def _skip_rows(self, table: Table, is_data: Array, indices: Array, kind: str) -> None:
        indices = indices[is_data[indices]]
        if len(indices):
            is_data[indices] = False
            self._skipped_counts[kind] = self._skipped_counts.get(kind, 0) + len(indices)
            if kind not in self._first_skipped_rows:
                index = int(indices[0])
                self._first_skipped_rows[kind] = f"{table.describe_row(index)}: {quote_row(table.get_row(index))}"

    def log_skipped_rows(self, origin: str) -> None:
        for kind, count in self._skipped_counts.items():
            log.warning(
                "%s: skipped %s %s, starting with %s; if they are data, set data.skip_rows to none",
                origin,
                f"{count:,}",
                kind,
                self._first_skipped_rows[kind],
            )


def _has_labeled_footer(table: Table) -> bool:
    """Return whether the last row starts with a label like "Total" that the rows above it lack, followed by numbers."""
    if len(table) < 3:
        return False
    last_row = table.get_row(len(table) - 1)
    text_indices = [
        index
        for index, cell in enumerate(last_row)
        if cell not in NUMERIC_MISSING_MARKERS and not is_numeric_string(cell)
    ]
    if len(text_indices) != 1 or any(last_row[: text_indices[0]]):
        return False
    cells = list(table.columns.values())[text_indices[0]]
    *cells_above, label = (get_cell(cells, index) for index in range(len(table))[-_FOOTER_CONTEXT_ROW_COUNT:])
    return bool(_FOOTER_LABEL_PATTERN.fullmatch(label)) and not any(map(_FOOTER_LABEL_PATTERN.fullmatch, cells_above))


def clear_total_labels(table: Table, names: Iterable[str]) -> Table | None:
    """Return `table` with missing values for labels such as "Total" in the columns `names`, or None if it has none."""
    cleared_columns: dict[str, Cells] = {}
    for name in names:
        cells = table.columns.get(name)
        if not isinstance(cells, TextColumn):
            continue
        row_indices, labels = find_total_labels(cells)
        row_indices = row_indices[[label.statistic in ("sum", "mean") for label in labels]]
        if len(row_indices):
            log.warning(
                "%s: %s is a row of totals (%s), so its prediction is not meaningful",
                table.origin,
                table.describe_row(int(row_indices[0])),
                quote_row(table.get_row(int(row_indices[0]))),
            )
            texts = np.array(cells)
            texts[row_indices] = ""
            cleared_columns[name] = TextColumn(texts.tolist())
    return replace(table, columns=table.columns | cleared_columns) if cleared_columns else None
