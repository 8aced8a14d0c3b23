"""Detection of total and subtotal rows.

A row is a candidate if it has a label such as "Total", lacks a label that other rows have, or is at either end of the
table. It is a total if its numbers aggregate an adjacent block of rows, so a category named "Total" remains data.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from nntrain.dataset import Array, find_unique
from nntrain.io.arrow import from_strings, to_numpy
from nntrain.io.cells import MISSING_MARKERS, NUMERIC_MISSING_MARKERS, Cells, TextColumn
from nntrain.io.total_arithmetic import AggregateTest, is_amount, parse_amounts
from nntrain.io.total_labels import TotalLabel, find_total_labels

PROBE_ROW_COUNT = 2000
_MAX_EXAMINED_COLUMNS = 24  # besides the last one, which is often the target
_LEADING_COLUMN_COUNT = 2  # these may have a label even if they are numeric
_EDGE_ROW_COUNT = 3
_MAX_BLOCK_COUNT = 60
_MAX_CONSECUTIVE_FAILURES = 20
_MIN_UNMARKED_BLOCK_ROWS = 4
_MAX_UNMARKED_TERM_FRACTION = 0.45  # each value of a doubling series is about the sum of those before it
_MIN_RANGE_ROW_COUNT = 10  # the data rows that establish the range of a column
_FAILURE_PENALTY = math.log(3)
_MIN_ROW_EVIDENCE = math.log(2)
_CONCLUSIVE_EVIDENCE = math.log(1e5)
_MIN_FOOTER_EVIDENCE = math.log(15)
_MIN_MARKED_EVIDENCE = math.log(300)


class _Candidate(NamedTuple):
    """The reason to test a row. Rows with the same `family` are judged together, against `min_evidence`."""

    family: tuple[object, ...]
    min_evidence: float
    label: TotalLabel | None = None
    label_column: int = 0


def find_total_rows(columns: Sequence[Cells], section_starts: Iterable[int] = ()) -> Array:
    """Return the indices of the total rows in `columns`. `section_starts` are the rows after a repeated header."""
    columns = [*columns[:_MAX_EXAMINED_COLUMNS], *columns[_MAX_EXAMINED_COLUMNS:][-1:]]
    if len(columns[0]) < 3:
        return np.empty(0, np.intp)
    detector = _TotalDetector(columns, section_starts)
    if len(columns[0]) > 2 * PROBE_ROW_COUNT and not detector.probe_for_totals():
        return np.empty(0, np.intp)
    return np.flatnonzero(detector.compute_total_mask())


def _is_numeric_column(cells: Cells) -> bool:
    if not isinstance(cells, TextColumn):
        return cells.dtype.kind in "iuf"
    sample = [cell for cell in cells.sample if cell not in NUMERIC_MISSING_MARKERS]
    return 2 * sum(map(is_amount, sample)) > len(sample)


def _compute_missing_mask(cells: Cells) -> Array:
    if not isinstance(cells, TextColumn):
        return cells != cells
    return to_numpy(pc.is_in(pc.utf8_trim_whitespace(cells.arrow), from_strings(list(MISSING_MARKERS))), bool)


class _TotalDetector:
    def __init__(self, columns: Sequence[Cells], section_starts: Iterable[int]) -> None:
        self.columns = columns
        self.row_count = len(columns[0])
        self.section_bounds = find_unique([0, *section_starts, self.row_count])
        self.is_numeric = list(map(_is_numeric_column, columns))
        self.label_columns = [
            index for index, is_numeric in enumerate(self.is_numeric) if index < _LEADING_COLUMN_COUNT or not is_numeric
        ]
        self.labels = {
            index: find_total_labels(cells)
            for index in self.label_columns
            if isinstance(cells := columns[index], TextColumn)
        }

    def probe_for_totals(self) -> bool:
        """Return whether a large table may have totals, without parsing all of its numbers.

        Frequent totals occur in the first rows. Others have a rare label, or end a section with an outlier.
        """
        for row_indices, labels in self.labels.values():
            head_texts = {label.text for label in labels[: np.searchsorted(row_indices, PROBE_ROW_COUNT)]}
            rare_texts = {text for text, count in Counter(labels).items() if count <= 2 or text.text not in head_texts}
            if any(label.statistic in ("sum", "mean", "all") for label in rare_texts):
                return True
        edge_rows = self._find_edge_rows()
        head_rows = np.arange(PROBE_ROW_COUNT)
        head = [cells[head_rows] for cells in self.columns]
        if _TotalDetector(head, ()).compute_total_mask().any():
            return True
        head_magnitudes = np.abs(np.nan_to_num(self._parse_values(head)))[_EDGE_ROW_COUNT:]
        edge_magnitudes = np.abs(self._parse_values([cells[edge_rows] for cells in self.columns]))
        outlier_counts = (edge_magnitudes > 5 * head_magnitudes.max(0)).sum(1)
        return bool((3 * outlier_counts >= np.maximum(np.isfinite(edge_magnitudes).sum(1), 1)).any())

    def compute_total_mask(self) -> Array:
        values = self._parse_values(self.columns)
        blank_masks = {index: _compute_missing_mask(self.columns[index]) for index in self.label_columns}
        candidates = self._find_candidates(blank_masks)
        is_total = np.zeros(self.row_count, bool)
        if values.size:
            test = AggregateTest(values)
            for direction in (1, -1):  # the totals follow their blocks, or precede them as in a pivot table
                is_total[self._verify_candidates(test, candidates, is_total, direction)] = True
        is_total[self._find_unverified_totals(values, candidates, blank_masks, is_total)] = True
        return is_total

    def _parse_values(self, columns: Sequence[Cells]) -> Array:
        numeric_columns = [cells for cells, is_numeric in zip(columns, self.is_numeric, strict=True) if is_numeric]
        values = np.array(list(map(parse_amounts, numeric_columns))).reshape(-1, len(columns[0])).T
        return np.where(np.isfinite(values), values, np.nan)

    def _find_edge_rows(self) -> Array:
        """Return the first row of the table, and the last rows of each section."""
        last_rows = self.section_bounds[1:, None] - 1 - np.arange(_EDGE_ROW_COUNT)
        return find_unique([0, *last_rows[last_rows >= 0]])

    def _find_candidates(self, blank_masks: dict[int, Array]) -> dict[int, _Candidate]:
        """Return the candidates by row index. A label takes precedence over a blank cell, and that over an edge."""
        candidates = {row: _Candidate((row,), _CONCLUSIVE_EVIDENCE) for row in self._find_edge_rows().tolist()}
        blank_patterns = np.zeros(self.row_count, np.int64)
        for index, is_blank in blank_masks.items():
            if 2 * np.count_nonzero(is_blank) <= self.row_count:
                blank_patterns |= is_blank.astype(np.int64) << index
        blank_rows = np.flatnonzero(blank_patterns)
        # A blank cell in the last row alone is almost as distinctive as a label.
        min_evidence = _MIN_FOOTER_EVIDENCE if list(blank_rows[:2]) == [self.row_count - 1] else _MIN_MARKED_EVIDENCE
        for row, pattern in zip(blank_rows.tolist(), blank_patterns[blank_rows].tolist(), strict=True):
            candidates[row] = _Candidate(("blank", pattern), min_evidence)
        footer_start = self.row_count
        rows_with_labels = {row for row_indices, _ in self.labels.values() for row in row_indices.tolist()}
        while footer_start - 1 in rows_with_labels:
            footer_start -= 1
        labeled_rows = []
        for index, (row_indices, labels) in self.labels.items():
            counts = Counter(labels)
            for row, label in zip(row_indices.tolist(), labels, strict=True):
                family = (index, label.text if counts[label] > 2 else label.template)
                is_footer = row >= footer_start and counts[label] == 1
                min_evidence = _MIN_FOOTER_EVIDENCE if is_footer else _MIN_MARKED_EVIDENCE
                labeled_rows.append((counts[label], row, _Candidate(family, min_evidence, label, index)))
        labeled_rows.sort(key=lambda entry: -entry[0])  # of two labels in a row, the more frequent is a category
        return candidates | {row: candidate for _, row, candidate in labeled_rows}

    def _verify_candidates(
        self, test: AggregateTest, candidates: dict[int, _Candidate], is_known_total: Array, direction: int
    ) -> list[int]:
        """Return the `candidates` that aggregate the rows before them, or after them if `direction` is -1."""
        is_total = is_known_total.copy()
        boundaries: list[int] = []
        evidence_by_family: dict[object, dict[int, float]] = defaultdict(dict)
        failure_counts = Counter[object]()
        consecutive_failures = Counter[object]()
        edge_rows = set(self._find_edge_rows().tolist())
        for row in sorted(candidates)[::direction]:
            candidate = candidates[row]
            family = candidate.family
            if is_total[row] or (consecutive_failures[family] >= _MAX_CONSECUTIVE_FAILURES and row not in edge_rows):
                continue
            blocks = (
                test.values[rows][~is_total[rows]] for rows in self._iter_blocks(row, candidate, boundaries, direction)
            )
            evidence = _compute_best_evidence(test, row, candidate, blocks, row in edge_rows)
            if evidence >= _MIN_ROW_EVIDENCE:
                is_total[row] = True
                boundaries.append(row)
                evidence_by_family[family][row] = evidence
                consecutive_failures[family] = 0
            else:
                failure_counts[family] += 1
                consecutive_failures[family] += 1
        total_rows = []
        for family_key, evidence_by_row in evidence_by_family.items():
            family_evidence = sum(evidence_by_row.values()) - _FAILURE_PENALTY * failure_counts[family_key]
            for row, evidence in evidence_by_row.items():
                if evidence >= _CONCLUSIVE_EVIDENCE or family_evidence >= candidates[row].min_evidence:
                    total_rows.append(row)
        return total_rows

    def _iter_blocks(self, row: int, candidate: _Candidate, boundaries: list[int], direction: int) -> Iterator[slice]:
        """Yield the ranges of rows that `row` may aggregate, the likeliest first. `boundaries` are earlier totals."""
        section = np.searchsorted(self.section_bounds, row, "right")
        if direction == 1:
            table_end, section_end = -1, self.section_bounds[section - 1] - 1
        else:
            table_end, section_end = self.row_count, self.section_bounds[section]
        ends = [*boundaries[-1:], section_end, table_end, *islice(reversed(boundaries), 1, _MAX_BLOCK_COUNT)]
        if candidate.label and direction == 1:
            ends.append(self._find_group_start(row, candidate.label_column) - 1)
        for end in dict.fromkeys(ends):
            yield slice(end + 1, row) if direction == 1 else slice(row + 1, end)

    def _find_group_start(self, row: int, label_column: int) -> int:
        """Return the first of the consecutive rows before `row` that have the same cell in `label_column`."""
        cells = self.columns[label_column]
        assert isinstance(cells, TextColumn)
        codes = cells.dictionary[1][:row]
        return int(np.flatnonzero(np.diff(codes, prepend=-1)).max(initial=0))

    def _find_unverified_totals(
        self, values: Array, candidates: dict[int, _Candidate], blank_masks: dict[int, Array], is_total: Array
    ) -> list[int]:
        """Return the rows labeled as sums that do not add up, as after filtering, but that cannot be data either."""
        labeled = {row: each for row, each in candidates.items() if each.label and each.label.statistic == "sum"}
        is_data = ~is_total
        is_data[list(labeled)] = False
        if not labeled or not is_data.any():
            return []
        edge_rows = set(self._find_edge_rows().tolist())
        family_sizes = Counter(candidate.family for candidate in labeled.values())
        verified_counts = Counter(candidate.family for row, candidate in labeled.items() if is_total[row])
        magnitudes = np.abs(values)
        data_magnitudes = np.nan_to_num(magnitudes[is_data])
        maxima = data_magnitudes.max(0)
        sums = data_magnitudes.sum(0)
        has_range = len(data_magnitudes) >= _MIN_RANGE_ROW_COUNT
        filled_columns = [index for index, is_blank in blank_masks.items() if not is_blank[is_data].any()]
        is_total_like = {}
        for row, candidate in labeled.items():
            exceeds_data = magnitudes[row] > (
                np.clip(0.9 * sums, maxima, 3 * maxima) if row in edge_rows else 3 * maxima
            )
            other_text_columns = [i for i in filled_columns if i != candidate.label_column and not self.is_numeric[i]]
            number_count = int(np.count_nonzero(np.isfinite(values[row])))
            is_total_like[row] = bool(
                self.is_numeric[candidate.label_column]
                or (has_range and 2 * np.count_nonzero(exceeds_data) > number_count)
                or (other_text_columns and all(blank_masks[index][row] for index in other_text_columns))
                or (values.size and not number_count and row in edge_rows)
                or 3 * verified_counts[candidate.family] >= 2 * family_sizes[candidate.family]
            )
        like_counts = Counter(labeled[row].family for row, is_like in is_total_like.items() if is_like)
        return [
            row
            for row, candidate in labeled.items()
            if 3 * like_counts[candidate.family] >= 2 * family_sizes[candidate.family]
            or (is_total_like[row] and row == self.row_count - 1 and (magnitudes[row] > 3 * maxima).any())
        ]


def _compute_best_evidence(
    test: AggregateTest, row: int, candidate: _Candidate, blocks: Iterator[Array], is_edge: bool
) -> float:
    """Return the evidence that `row` aggregates one of `blocks`, less a penalty for the number of blocks tested."""
    is_marked = candidate.min_evidence < _CONCLUSIVE_EVIDENCE  # by a label or a blank cell
    statistic = candidate.label.statistic if candidate.label else None
    min_block_rows = 1 if statistic == "sum" else 2 if is_marked else _MIN_UNMARKED_BLOCK_ROWS
    # A row of sums may have means in some columns. A row of only means needs a label or the end of the table.
    alternatives: list[tuple[str, ...]] = [("sum", "mean")]
    if statistic and statistic not in ("sum", "all"):
        alternatives = [(statistic,)]
    elif statistic == "all" or (is_edge and is_marked):
        alternatives.append(("mean",))
    max_term_magnitudes = _MAX_UNMARKED_TERM_FRACTION * np.abs(test.values[row])
    best_evidence = -math.inf
    for block_count, block in enumerate((block for block in blocks if len(block) >= min_block_rows), 1):
        if not is_marked and not (np.fmax.reduce(np.abs(block)) < max_term_magnitudes).any():
            continue
        evidence = max(test.compute_evidence(row, block, statistics) for statistics in alternatives)
        evidence -= math.log(block_count)
        if len(block) == 1:  # a data row may also repeat its neighbor, so this only continues a series of totals
            evidence = min(evidence, _MIN_ROW_EVIDENCE)
        best_evidence = max(best_evidence, evidence)
        if best_evidence >= _MIN_MARKED_EVIDENCE:
            break
    return best_evidence
