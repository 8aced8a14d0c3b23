"""Weighted sums of the rows of an embedding table, and their sparse gradient. The cost is linear in the tokens.

The bag of lane n has the tokens offsets[rows[n] * column_count] to offsets[(rows[n] + 1) * column_count]. A token has
an entry of `indices`, which selects a row of the (rows, padded units) table, and an entry of `weights`. Each token is
dropped with probability `dropout`, by a hash of its position and rng_keys[n]. `selected` is a scratch array.
"""

from nntrain.engine.language import Scalars, Strided, Vectors, inline, prefetch
from nntrain.engine.ops.lookup import mark_touched_row
from nntrain.engine.random import GOLDEN_RATIO_32

BLOCK_SIZE = 256  # the length of `selected`
PREFETCH_DISTANCE = 6  # in tokens
VECTORS_PER_PREFETCH = 2


@inline
def select_tokens(
    indices: Strided, row_count: int, start: int, stop: int, key: int, dropout: float, selected: Scalars
) -> int:
    """Write the tokens in range(start, stop) that are not dropped to `selected`, and return their number.

    The loop has no branch, which dropout would make unpredictable.
    """
    threshold = int(dropout * (1 << 32))
    count = 0
    for offset in range(stop - start):
        bits = (key + offset * GOLDEN_RATIO_32) & 0xFFFFFFFF
        bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
        bits = ((bits ^ (bits >> 15)) * 0x5BD1E995) & 0xFFFFFFFF
        index = indices[start + offset]
        selected[count] = start + offset
        count += (bits >= threshold) & (index >= 0) & (index < row_count)
    return count


@inline
def prefetch_row(table: Vectors, row: int) -> None:
    for i in range(0, table.shape[1], VECTORS_PER_PREFETCH):
        prefetch(table, (row, i))


def sum_bags(
    table: Vectors,
    indices: Strided,
    weights: Strided,
    offsets: Scalars,
    column_count: int,
    rows: Scalars,
    valid_mask: Scalars,
    rng_keys: Scalars,
    dropout: float,
    selected: Scalars,
    out: Vectors,
) -> None:
    """Compute out[n] = sum(weights[t] * table[indices[t]]) / (1 - dropout) over the tokens t that are not dropped."""
    scale = 1 / (1 - dropout)
    for n in range(len(rows)):
        for i in range(out.shape[1]):
            out[n, i] = 0
        first = offsets[rows[n] * column_count]
        stop = offsets[(rows[n] + 1) * column_count] if valid_mask[n] else first
        for start in range(first, stop, BLOCK_SIZE):
            key = rng_keys[n] + (start - first) * GOLDEN_RATIO_32
            count = select_tokens(indices, len(table), start, min(start + BLOCK_SIZE, stop), key, dropout, selected)
            for k in range(count):
                prefetch_row(table, indices[selected[min(k + PREFETCH_DISTANCE, count - 1)]])
                row = indices[selected[k]]
                weight = scale * weights[selected[k]]
                for i in range(out.shape[1]):
                    out[n, i] += weight * table[row, i]


def accumulate_bag_gradient(
    d_out: Vectors,
    indices: Strided,
    weights: Strided,
    offsets: Scalars,
    column_count: int,
    rows: Scalars,
    valid_mask: Scalars,
    rng_keys: Scalars,
    dropout: float,
    selected: Scalars,
    d_table: Vectors,
    thread: int,
    touched_rows: Scalars,
    counts: Scalars,
    flags: Scalars,
) -> None:
    """Compute d_table[indices[t]] += weights[t] * d_out[n] / (1 - dropout) for the tokens that `sum_bags` kept.

    The last four arguments are the thread and its `TouchedRows`, to which those rows are added.
    """
    scale = 1 / (1 - dropout)
    for n in range(len(rows)):
        first = offsets[rows[n] * column_count]
        stop = offsets[(rows[n] + 1) * column_count] if valid_mask[n] else first
        for start in range(first, stop, BLOCK_SIZE):
            key = rng_keys[n] + (start - first) * GOLDEN_RATIO_32
            count = select_tokens(indices, len(d_table), start, min(start + BLOCK_SIZE, stop), key, dropout, selected)
            for k in range(count):
                prefetch_row(d_table, indices[selected[min(k + PREFETCH_DISTANCE, count - 1)]])
                row = indices[selected[k]]
                mark_touched_row(row, thread, touched_rows, counts, flags)
                weight = scale * weights[selected[k]]
                for i in range(d_out.shape[1]):
                    d_table[row, i] += weight * d_out[n, i]
