"""Seeded splits, cross-validation folds and bagging folds: random, stratified, grouped or in time order."""

import heapq
from typing import NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array
from nntrain.errors import ConfigError
from nntrain.io.cells import count_codes
from nntrain.rng import make_rng

BAGGING_OVERLAP_FRACTION = 0.2
MAX_BAGGING_OVERLAP_ROWS = 2000


class SplitKeys(NamedTuple):
    """Holds the per-row keys that constrain a split.

    `strata` and `groups` are integer codes, `times` are sortable or NaN, and copies of a row have equal `originals`.
    """

    row_count: int
    strata: Array | None = None
    groups: Array | None = None
    times: Array | None = None
    originals: Array | None = None

    def take(self, indices: Array) -> SplitKeys:
        """Return the keys of the rows that `indices` selects. `indices` may also be a boolean mask."""
        row_count = int(np.count_nonzero(indices)) if indices.dtype == bool else len(indices)
        return SplitKeys(row_count, *(None if key is None else key[indices] for key in self[1:]))

    @property
    def units(self) -> Array | None:
        """The key whose equal values are never separated, or None if each row is split independently."""
        return next((key for key in (self.times, self.groups, self.originals) if key is not None), None)

    def drop_copies(self) -> tuple[SplitKeys, Array]:
        """Return the keys of one copy of each row, and each row's index into them."""
        assert self.originals is not None
        _, first_rows, indices = np.unique(self.originals, return_index=True, return_inverse=True)
        return self._replace(originals=None).take(first_rows), indices


def combine_keys(keys: SplitKeys) -> SplitKeys:
    """Return equivalent keys with at most one of `times`, `groups` and `originals`, as the functions below require.

    Groups that share a copy are merged. All rows of a group, and all copies of a row, take the earliest time in it.
    """
    row_count, strata, groups, times, originals = keys
    if groups is not None and originals is not None:
        groups = merge_groups(groups, originals)
    units = originals if groups is None else groups
    if times is not None and units is not None:
        times = _compute_minimum_by_key(times, units)
    is_balanced_panel = groups is not None and times is not None and not np.any(times > np.fmin.reduce(times))
    if times is not None and not is_balanced_panel:
        return SplitKeys(row_count, strata, times=times)
    return SplitKeys(row_count, strata, groups, originals=originals if groups is None else None)


def merge_groups(groups: Array, originals: Array) -> Array:
    """Return the connected components of `groups` and `originals`, or `groups` if one would contain most rows."""
    merged = groups
    while True:
        previous = merged
        merged = _compute_minimum_by_key(_compute_minimum_by_key(merged, originals), groups)
        if 2 * np.bincount(merged).max() > len(groups):
            return groups
        if np.array_equal(merged, previous):
            return merged


def _compute_minimum_by_key(values: Array, keys: Array) -> Array:
    """Return for each row the smallest of `values`, ignoring NaN, among the rows with its value of `keys`."""
    minima = np.empty(keys.max() + 1, values.dtype)
    minima[keys] = values
    np.fmin.at(minima, keys, values)
    return minima[keys]


def make_split_masks(
    keys: SplitKeys, validation_fraction: float, test_fraction: float, seed: int
) -> tuple[Array, Array, Array]:
    """Return the training, validation and test masks. Each fraction is relative to `keys.row_count`.

    Each stratum retains at least one row in the training set. The test mask is independent of `validation_fraction`.
    """
    test_mask = _sample_holdout_mask(keys, round(test_fraction * keys.row_count), make_rng(seed, "split", 0))
    remaining_keys = keys.take(~test_mask) if test_fraction else keys
    validation_count = round(validation_fraction * keys.row_count)
    validation_mask = np.zeros(keys.row_count, bool)
    validation_mask[~test_mask] = _sample_holdout_mask(remaining_keys, validation_count, make_rng(seed, "split", 1))
    return ~(validation_mask | test_mask), validation_mask, test_mask


def _sample_holdout_mask(keys: SplitKeys, holdout_count: int, rng: np.random.Generator) -> Array:
    """Return a mask of about `holdout_count` rows: the latest rows, whole groups, or a stratified random sample."""
    holdout_count = min(holdout_count, keys.row_count - 1)
    if holdout_count <= 0:
        return np.zeros(keys.row_count, bool)
    if keys.times is not None:
        times = keys.times[~np.isnan(keys.times)]
        latest_count = ceil_div(holdout_count * len(times), keys.row_count)
        if not latest_count:
            return np.zeros(keys.row_count, bool)
        cutoff = np.partition(times, -latest_count)[-latest_count]
        return keys.times >= cutoff if cutoff > times.min() else keys.times > cutoff
    if keys.originals is not None:
        distinct_keys, indices = keys.drop_copies()
        distinct_count = ceil_div(holdout_count * distinct_keys.row_count, keys.row_count)
        return _sample_holdout_mask(distinct_keys, distinct_count, rng)[indices]
    if keys.groups is not None:
        return _sample_group_mask(keys, holdout_count, rng)
    if keys.strata is None:
        return _sample_mask(keys.row_count, holdout_count, rng)
    mask = np.zeros(keys.row_count, bool)
    stratum_sizes = count_codes(keys.strata, int(keys.strata.max()) + 1)
    for stratum, sample_count in enumerate(_allocate_to_strata(stratum_sizes, holdout_count, rng)):
        if sample_count:
            mask[keys.strata == stratum] = _sample_mask(stratum_sizes[stratum], sample_count, rng)
    return mask


def _sample_mask(length: int, true_count: int, rng: np.random.Generator) -> Array:
    mask = np.zeros(length, bool)
    mask[rng.choice(length, true_count, replace=False, shuffle=False)] = True
    return mask


def _allocate_to_strata(stratum_sizes: Array, total_count: int, rng: np.random.Generator) -> Array:
    """Apportion `total_count` by the largest remainder method, with at most `stratum_sizes - 1` per stratum."""
    quotas = stratum_sizes * total_count / stratum_sizes.sum()
    max_counts = np.maximum(stratum_sizes - 1, 0)
    counts = np.minimum(quotas.astype(int), max_counts)
    order = np.lexsort((rng.random(len(stratum_sizes)), counts - quotas))  # ties are broken at random
    eligible_strata = order[counts[order] < max_counts[order]]
    counts[eligible_strata[: total_count - counts.sum()]] += 1
    return counts


def _shuffle_groups(keys: SplitKeys, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Return each row's zero-based index into the unique `keys.groups`, the group sizes, and a group permutation.

    With `keys.strata`, the order is stably sorted by the stratum of each group's first row.
    """
    assert keys.groups is not None
    _, first_rows, group_indices, group_sizes = np.unique(
        keys.groups, return_index=True, return_inverse=True, return_counts=True
    )
    order = rng.permutation(len(group_sizes))
    if keys.strata is not None:
        order = order[np.argsort(keys.strata[first_rows[order]], kind="stable")]
    return group_indices, group_sizes, order


def _sample_group_mask(keys: SplitKeys, holdout_count: int, rng: np.random.Generator) -> Array:
    """Return a row mask of whole groups that total about `holdout_count` rows.

    Groups are visited in random order. A group is selected if that brings the selected fraction of the visited rows
    closer to `holdout_count / keys.row_count`.
    """
    group_indices, group_sizes, order = _shuffle_groups(keys, rng)
    if len(group_sizes) < 2:
        raise ConfigError(
            f"a split requires at least 2 groups, but the rows to split have {len(group_sizes)}",
            ("data", "group"),
            hint="set data.group to a column with more distinct values, or disable the split",
        )
    group_mask = np.zeros(len(group_sizes), bool)
    row_deficit = 0.0
    for group, size in zip(order.tolist(), group_sizes[order].tolist(), strict=True):
        row_deficit += size * holdout_count / keys.row_count
        if row_deficit >= size / 2:
            group_mask[group] = True
            row_deficit -= size
    if not group_mask.any() or group_mask.all():
        group_mask[order[-1]] = not group_mask[order[-1]]
    return group_mask[group_indices]


def make_folds(keys: SplitKeys, fold_count: int, seed: int) -> list[tuple[Array, Array]]:
    """Return the sorted training indices and held-out indices of each of `fold_count` folds.

    Every row is held out exactly once, except with `keys.times`: each fold then trains on all earlier periods
    (an expanding window), so the first period, which includes the rows without a time, is never held out.
    """
    if keys.times is not None:
        is_dated = ~np.isnan(keys.times)
        boundaries = np.sort(keys.times)[np.arange(1, fold_count + 1) * np.count_nonzero(is_dated) // (fold_count + 1)]
        periods = np.where(is_dated, np.searchsorted(boundaries, keys.times, side="right"), 0)
        masks = [(periods <= fold, periods == fold + 1) for fold in range(fold_count)]
        split_unit = "distinct times"
    else:
        row_folds = assign_folds(keys, fold_count, make_rng(seed, "folds"))
        masks = [(row_folds != fold, row_folds == fold) for fold in range(fold_count)]
        split_unit = "rows" if keys.groups is None else "groups"
    if not all(train_mask.any() and holdout_mask.any() for train_mask, holdout_mask in masks):
        message = f"--folds {fold_count}: the data has too few {split_unit}, so a fold would be empty"
        raise ConfigError(message, hint="reduce --folds")
    return [(np.flatnonzero(train_mask), np.flatnonzero(holdout_mask)) for train_mask, holdout_mask in masks]


def assign_folds(keys: SplitKeys, fold_count: int, rng: np.random.Generator) -> Array:
    """Return each row's fold index below `fold_count`.

    Rows are assigned round-robin. With `keys.groups`, each group is assigned to the currently smallest fold.
    """
    if keys.originals is not None:
        distinct_keys, indices = keys.drop_copies()
        return assign_folds(distinct_keys, fold_count, rng)[indices]
    if keys.groups is None:
        order = rng.permutation(keys.row_count)
        if keys.strata is not None:
            order = order[np.argsort(keys.strata[order], kind="stable")]
        row_folds = np.empty(keys.row_count, np.int32)
        row_folds[order] = np.arange(keys.row_count) % fold_count
        return row_folds
    group_indices, group_sizes, order = _shuffle_groups(keys, rng)
    group_folds = np.empty(len(group_sizes), np.int32)
    size_heap = [(0, fold) for fold in range(fold_count)]
    for group in order.tolist():
        fold_size, fold = size_heap[0]
        group_folds[group] = fold
        heapq.heapreplace(size_heap, (fold_size + int(group_sizes[group]), fold))
    return group_folds[group_indices]


def assign_bagging_folds(keys: SplitKeys, fold_count: int, seed: int, repetition: int = 0) -> Array:
    """Return the fold index of each row in the partition `repetition` of a bagged ensemble."""
    return assign_folds(keys, fold_count, make_rng(seed, "bagging", repetition))


def make_bagging_folds(keys: SplitKeys, member_count: int, fold_count: int, seed: int) -> list[Array]:
    """Return the sorted held-out row indices of each of the `member_count` members of a bagged ensemble.

    Each member holds out one fold, and the rows are repartitioned after every `fold_count` members.

    Prediction intervals depend on the members' disagreement on unseen rows, which is observable only on rows that two
    members hold out. So if one partition covers all members, each also holds out a fraction of the next member's fold.
    """
    partitions = [
        assign_bagging_folds(keys, fold_count, seed, repetition)
        for repetition in range(ceil_div(member_count, fold_count))
    ]
    overlap_mask = np.zeros(keys.row_count, bool)
    if 2 < member_count <= fold_count:
        overlap_fraction = min(BAGGING_OVERLAP_FRACTION, MAX_BAGGING_OVERLAP_ROWS / keys.row_count)
        _, overlap_mask, _ = make_split_masks(keys, overlap_fraction, 0, seed)
    holdout_indices = []
    for member in range(member_count):
        repetition, fold = divmod(member, fold_count)
        own_fold_mask = partitions[repetition] == fold
        next_fold_mask = partitions[0] == (member + 1) % member_count
        holdout_indices.append(np.flatnonzero(own_fold_mask | (overlap_mask & next_fold_mask)))
    return holdout_indices
