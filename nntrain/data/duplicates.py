"""Finds rows that are copies of each other, as opposed to rows that coincide because a table has few values."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from nntrain.data.splits import merge_groups
from nntrain.dataset import Array, ArrayDataset, Dataset, LazyDataset, find_unique
from nntrain.rng import sample_indices

STAGE_COLUMN_COUNTS = (4, 32, None)  # each stage compares only the rows that are equal in the previous one
BLOCK_SIZE = 1 << 16  # elements
MIN_DIGEST_COLUMNS = 1000  # SHA-256 is faster for rows of more integer pixels
MAX_SAMPLED_ROWS = 2000
MAX_SAMPLED_COLUMNS = 100
MAX_COPY_FRACTION = 0.05  # inputs that more rows share are a common value, such as all zeros
MIN_DISTINCT_ROWS = 10
ENOUGH_DISTINCT_ROWS = 100
MIN_TARGET_AGREEMENT = 0.6  # Cohen's kappa
MAX_CONTINUOUS_MATCH_PROBABILITY = 0.05

MIN_EXCESS_FACTOR = 100  # so many times the matches that chance explains are copies
MIN_VARYING_COPIES = 10
MIN_VARYING_FRACTION = 0.1  # of the rows, which repeat an earlier row in all but one column
MAX_VARYING_DISAGREEMENT = 0.05  # between the targets of such copies, relative to that of random rows
MAX_PROBED_FEATURES = 8
MAX_ROUNDED_VALUE = 1e5  # a larger one may be a timestamp or a code, whose last digits matter

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class RowChunk(NamedTuple):
    """The `rows` of the (rows, columns) arrays `inputs` and `targets`."""

    inputs: Sequence[Array]
    targets: Array
    rows: Array


def hash_rows(matrices: Sequence[Array], rows: Array, max_columns: int | None = None) -> Array:
    """Return a uint64 hash of the `rows` of `matrices`, from at most `max_columns` columns of each."""
    hashes = np.zeros(len(rows), np.uint64)
    for matrix in matrices:
        columns = _choose_columns(matrix, max_columns)
        column_count = len(range(matrix.shape[1])[columns])
        offsets = _mix_bits(np.arange(1, column_count + 1, dtype=np.uint64))
        block_rows = max(1, BLOCK_SIZE // max(1, column_count))
        hashes = _mix_bits(hashes)
        for start in range(0, len(rows), block_rows):
            block = slice(start, start + block_rows)
            if matrix.dtype.kind == "u" and column_count >= MIN_DIGEST_COLUMNS:
                digests = b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in matrix[rows[block], columns])
                hashes[block] += np.frombuffer(digests, np.uint64)
                continue
            values = np.add(matrix[rows[block], columns], 0.0, dtype=np.float64)  # -0.0 becomes 0.0
            values[np.isnan(values)] = np.nan
            if matrix.dtype == np.float64:  # a copy may have been stored with fewer digits
                values = np.where(np.abs(values) < MAX_ROUNDED_VALUE, _round_to_float32(values), values)
            hashes[block] += np.einsum("ij->i", _mix_bits(values.view(np.uint64) + offsets))
    return hashes


@np.errstate(over="ignore")
def _round_to_float32(values: Array) -> Array:
    return values.astype(np.float32)


def _choose_columns(matrix: Array, max_columns: int | None) -> slice:
    """Return a slice of at most `max_columns` evenly spaced columns of `matrix`."""
    step = matrix.shape[1] // (max_columns or matrix.shape[1] + 1)
    return slice(step // 2, step * max_columns, step) if max_columns and step else slice(None)


def _mix_bits(words: Array) -> Array:
    """Scramble the uint64 `words` in place, and return them."""
    for shift in (32, 29):
        words ^= words >> np.uint64(shift)
        words *= _MULTIPLIER
    words ^= words >> np.uint64(32)
    return words


def find_originals(iter_chunks: Callable[[], Iterable[RowChunk]], is_streamed: bool = False) -> Array | None:
    """Return the index of the first copy of each row of the chunks, or None if no row is a copy of another.

    If `is_streamed`, the chunks are read only once.
    """
    first_chunk = None
    candidates = None  # a mask of the rows that may have a copy
    for max_columns in (None,) if is_streamed else STAGE_COLUMN_COUNTS:
        chunk_hashes = []
        chunk_targets = []
        row_count = 0
        for chunk in iter_chunks():
            first_chunk = first_chunk if first_chunk and len(first_chunk.rows) else chunk
            rows = chunk.rows if candidates is None else chunk.rows[candidates[row_count:][: len(chunk.rows)]]
            row_count += len(chunk.rows)
            chunk_hashes.append(hash_rows(chunk.inputs, rows, max_columns))
            if max_columns is None:
                chunk_targets.append(chunk.targets[chunk.rows])
        hashes = np.concatenate(chunk_hashes)
        if not count_repeats(hashes):
            return None
        is_repeated = _count_equal(hashes) > 1
        if candidates is None:
            candidates = np.ones(row_count, bool)
        candidates[candidates] = is_repeated
    assert candidates is not None
    assert first_chunk is not None
    rows = np.flatnonzero(candidates)
    targets = np.concatenate(chunk_targets)
    return _select_copies(rows, hashes[is_repeated], targets, _estimate_match_probability(first_chunk))


def drop_varying_column(chunk: RowChunk, column_indices: Array) -> RowChunk:
    """Return `chunk` without the input column in which copies of a row differ, such as an export date, if it has one.

    `column_indices` has the index of the table column of each column of the concatenated `chunk.inputs`.
    """
    rows = chunk.rows[sample_indices(len(chunk.rows), MAX_SAMPLED_ROWS)]
    features = np.hstack([matrix[rows] for matrix in chunk.inputs])
    sample_rows = np.arange(len(rows))
    min_copy_count = max(MIN_VARYING_COPIES, MIN_VARYING_FRACTION * len(rows) ** 2 / len(chunk.rows))
    feature_hashes = (hash_rows([values[:, None]], sample_rows) for values in features.T[:MAX_PROBED_FEATURES])
    distinct_features = (index for index, values in enumerate(feature_hashes) if count_repeats(values) < min_copy_count)
    if len({column_indices[index] for index in islice(distinct_features, 2)}) == 2:
        return chunk  # without either column, the other one still distinguishes the rows
    column_hashes = {
        index: _mix_bits(hash_rows([features[:, column_indices == index]], sample_rows) + np.uint64(index))
        for index in find_unique(column_indices)
    }
    input_hashes = np.sum(list(column_hashes.values()), axis=0)
    target_hashes = hash_rows([chunk.targets], rows)
    max_disagreement = MAX_VARYING_DISAGREEMENT * (1 - _compute_match_probability(target_hashes))
    for index, hashes in column_hashes.items():
        other_hashes = input_hashes - hashes
        copy_count = count_repeats(other_hashes) - count_repeats(input_hashes)
        if copy_count < min_copy_count:
            continue
        agreeing_count = count_repeats(other_hashes + target_hashes) - count_repeats(input_hashes + target_hashes)
        if 1 - agreeing_count / copy_count > max_disagreement:
            continue
        masks = np.split(column_indices != index, np.cumsum([matrix.shape[1] for matrix in chunk.inputs[:-1]]))
        reduced = chunk._replace(inputs=[matrix[:, mask] for matrix, mask in zip(chunk.inputs, masks, strict=True)])
        if _compute_match_probability(other_hashes) > MIN_EXCESS_FACTOR * _estimate_match_probability(reduced):
            return reduced
    return chunk


def link_equal_texts(originals: Array, text_keys: Array) -> Array:
    """Return `originals` after also linking the rows with equal entries in any column of `text_keys`.

    A network memorizes a text, so its copies leak even if the other inputs differ. NaN and common texts link nothing.
    """
    rows = np.arange(len(text_keys))
    for keys in text_keys.T:
        is_rare = ~np.isnan(keys) & (_count_equal(keys) <= _get_max_copies(len(rows)))
        originals = merge_groups(originals, _link_to_first(rows[is_rare], keys[is_rare], len(rows)))
    return originals


def _get_max_copies(row_count: int) -> float:
    return max(10, MAX_COPY_FRACTION * row_count)


def count_shared_rows(train: Dataset, held_out: Dataset) -> int:
    """Return the number of rows of `held_out` that are copies of a row of `train`."""

    def iter_chunks() -> Iterator[RowChunk]:
        for dataset in (train, held_out):
            for chunk in [dataset.rows] if isinstance(dataset, LazyDataset) else dataset.iter_chunks():
                assert chunk.targets is not None
                inputs = [chunk.numeric, chunk.category_codes, chunk.column_features]
                if chunk.tokens is not None:
                    from nntrain.preprocessing.column_types.text import hash_tokens

                    inputs.append(hash_tokens(chunk.tokens))
                yield RowChunk([array for array in inputs if array is not None], chunk.targets, chunk.row_indices)

    originals = find_originals(iter_chunks, is_streamed=not isinstance(train, ArrayDataset | LazyDataset))
    return 0 if originals is None else int(np.count_nonzero(originals[len(train) :] < len(train)))


def _select_copies(rows: Array, input_hashes: Array, targets: Array, match_probability: float) -> Array | None:
    """Return the result of `find_originals`, if the `rows` with repeated `input_hashes` repeat more than by chance.

    `targets` covers all rows. Two independent rows have equal inputs with `match_probability`.
    """
    row_count = len(targets)
    target_hashes = hash_rows([targets], np.arange(row_count))
    row_hashes = _mix_bits(input_hashes.copy()) + target_hashes[rows]
    target_match_probability = _compute_match_probability(target_hashes)
    max_copies = _get_max_copies(row_count)
    min_distinct_count = max(MIN_DISTINCT_ROWS, min(ENOUGH_DISTINCT_ROWS, row_count // 10))

    def count_distinct(hashes: Array) -> int:
        return row_count - len(rows) + round(np.sum(1 / _count_equal(hashes)))

    is_rare = _count_equal(input_hashes) <= max_copies
    input_matches = _count_matches(input_hashes[is_rare])
    chance_matches = match_probability * row_count * (row_count - 1)
    distinct_count = count_distinct(input_hashes)
    if input_matches > 2 * chance_matches and distinct_count >= min_distinct_count:
        agreement = _count_matches(row_hashes[is_rare]) / input_matches
        targets_agree = agreement - target_match_probability >= MIN_TARGET_AGREEMENT * (1 - target_match_probability)
        if targets_agree or (input_matches > MIN_EXCESS_FACTOR * chance_matches and distinct_count >= row_count / 10):
            return _link_to_first(rows[is_rare], input_hashes[is_rare], row_count)
    # Inputs may coincide, but a continuous target rarely coincides with them.
    if target_match_probability > MAX_CONTINUOUS_MATCH_PROBABILITY or count_distinct(row_hashes) < min_distinct_count:
        return None
    is_rare = _count_equal(row_hashes) <= max_copies
    row_matches = _count_matches(row_hashes[is_rare])
    chance_matches = _count_matches(input_hashes) * target_match_probability
    if row_matches > 4 * chance_matches + 10 and row_matches > 2 * _count_near_matches(input_hashes, targets[rows, 0]):
        return _link_to_first(rows[is_rare], row_hashes[is_rare], row_count)
    return None


def _count_near_matches(input_hashes: Array, targets: Array) -> int:
    """Return the number of pairs of rows with equal `input_hashes` whose `targets` differ by one unit of resolution.

    Without copies, about as many ordered pairs have equal targets, however strongly they depend on the inputs.
    """
    offsets = np.nan_to_num(targets.astype(float) - np.fmin.reduce(targets))  # one of several targets may be missing
    if not offsets.any():
        return 0
    resolution = max(np.diff(find_unique(offsets)).min(), 1e-12 * offsets.max())
    keys = input_hashes + np.round(offsets / resolution).astype(np.uint64)
    return _count_matches(np.concatenate([keys, keys + 1])) // 2 - _count_matches(keys)


def _estimate_match_probability(chunk: RowChunk) -> float:
    """Return the probability that two rows of `chunk` would have equal inputs if the columns were independent."""
    rows = chunk.rows[sample_indices(len(chunk.rows), MAX_SAMPLED_ROWS)]
    probability = 1.0
    for matrix in chunk.inputs:
        for values in matrix[rows, _choose_columns(matrix, MAX_SAMPLED_COLUMNS)].T:
            probability *= _compute_match_probability(values)
    return probability


def _compute_match_probability(values: Array) -> float:
    """Return the probability that two different elements of `values` are equal."""
    return _count_matches(values) / max(1, len(values) * (len(values) - 1))


def count_repeats(values: Array) -> int:
    """Return the number of `values` that equal an earlier one. NaN equals nothing."""
    ordered = np.sort(values)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _count_equal(values: Array) -> Array:
    """Return how often each element of `values` occurs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def _count_matches(values: Array) -> int:
    """Return the number of ordered pairs of equal `values`."""
    counts = np.unique(values, return_counts=True)[1]
    return int(counts @ (counts - 1))


def _link_to_first(rows: Array, hashes: Array, row_count: int) -> Array:
    originals = np.arange(row_count)
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    originals[rows] = rows[first_indices[inverse]]
    return originals
