"""Lookups in an embedding table, and their sparse gradient. No cost depends on the table's row count.

A table is a (rows, padded units) array. A code outside range(rows) selects no row.
"""

from typing import NamedTuple, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.buffers import ALIGNMENT, allocate_aligned_zeros
from nntrain.engine.language import Scalars, inline
from nntrain.engine.tape import Placeholder


class TouchedRows(NamedTuple):
    """For each thread, the set of rows outside of which its gradient of one table is zero."""

    rows: Array  # (threads, table rows) the members of the set, in order of insertion
    counts: Array  # (threads, padding) column 0 is the size of the set
    flags: Array  # (threads, table rows) 1 for a member of the set

    @classmethod
    def allocate(cls, thread_count: int, row_count: int) -> Self:
        return cls(
            np.zeros((thread_count, row_count), np.int32),
            allocate_aligned_zeros((thread_count, ALIGNMENT), np.int64),
            np.zeros((thread_count, row_count), np.uint8),
        )


class TokenBags(NamedTuple):
    """The tokens of a dataset, and the `rows` of a tile in it, in the order of the arguments in `embedding_bag`."""

    indices: Placeholder
    weights: Placeholder
    offsets: Placeholder
    column_count: int
    rows: Array  # (width,) int64


def add_table_rows(table: Scalars, codes: Scalars, out: Scalars) -> None:
    """Compute out[:, n] += table[codes[n]]."""
    for n in range(len(codes)):
        row = codes[n]
        if 0 <= row < len(table):
            for unit in range(len(out)):
                out[unit, n] += table[row, unit]


def clear_touched_rows(
    d_table: Scalars, accumulate: Scalars, thread: int, rows: Scalars, counts: Scalars, flags: Scalars
) -> None:
    """Unless accumulate[0] is nonzero, set `d_table` to zero and empty the `TouchedRows` of `thread`."""
    if accumulate[0] == 0:
        for i in range(counts[thread, 0]):
            row = rows[thread, i]
            flags[thread, row] = 0
            for unit in range(d_table.shape[1]):
                d_table[row, unit] = 0
        counts[thread, 0] = 0


@inline
def mark_touched_row(row: int, thread: int, rows: Scalars, counts: Scalars, flags: Scalars) -> None:
    """Add `row` to the `TouchedRows` of `thread`, unless it is a member."""
    if flags[thread, row] == 0:
        flags[thread, row] = 1
        rows[thread, counts[thread, 0]] = row
        counts[thread, 0] += 1


def accumulate_table_gradient(
    d_outputs: Scalars,
    codes: Scalars,
    valid_mask: Scalars,
    d_table: Scalars,
    thread: int,
    rows: Scalars,
    counts: Scalars,
    flags: Scalars,
) -> None:
    """Compute d_table[codes[n]] += d_outputs[:, n] for each valid lane n, and add the row to the `TouchedRows`."""
    for n in range(len(codes)):
        row = codes[n]
        if valid_mask[n] != 0 and 0 <= row < len(d_table):
            mark_touched_row(row, thread, rows, counts, flags)
            for unit in range(len(d_outputs)):
                d_table[row, unit] += d_outputs[unit, n]


@inline
def is_row_owner(thread: int, row: int, flags: Scalars) -> bool:
    """Return whether no thread before `thread` touched `row`. The first thread to touch a row updates it."""
    earlier_count = 0
    for earlier_thread in range(thread):
        earlier_count += flags[earlier_thread, row]
    return earlier_count == 0
