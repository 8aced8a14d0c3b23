from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrain.data.splits import BAGGING_OVERLAP_FRACTION, SplitKeys, make_bagging_folds, make_folds, make_split_masks
from nntrain.errors import ConfigError

rng = np.random.default_rng(0)
STRATA = np.repeat([0, 1, 2], [150, 49, 1])
GROUPS = rng.integers(0, 40, 200)
TIMES = rng.integers(0, 60, 200)
RANDOM_KEYS = SplitKeys(200)
STRATIFIED_KEYS = SplitKeys(200, STRATA)
GROUPED_KEYS = SplitKeys(200, STRATA, groups=GROUPS)
TEMPORAL_KEYS = SplitKeys(200, times=TIMES)


class SplitIndices(NamedTuple):
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def make_split_indices(keys, validation_fraction, test_fraction, seed):
    return SplitIndices(*map(np.flatnonzero, make_split_masks(keys, validation_fraction, test_fraction, seed)))


@pytest.mark.parametrize("keys", [RANDOM_KEYS, STRATIFIED_KEYS, GROUPED_KEYS, TEMPORAL_KEYS])
def test_split_is_deterministic_partition_with_requested_fractions(keys):
    split = make_split_indices(keys, 0.2, 0.1, seed=1)
    assert sorted(np.concatenate(split)) == list(range(200))
    np.testing.assert_allclose([len(indices) for indices in split], [140, 40, 20], atol=8)
    np.testing.assert_equal(make_split_indices(keys, 0.2, 0.1, seed=1), split)
    np.testing.assert_equal(make_split_indices(keys, 0.4, 0.1, seed=1).test, split.test)


def test_split_depends_on_seed_and_keeps_singleton_class_in_training():
    splits = [make_split_indices(STRATIFIED_KEYS, 0.45, 0.45, seed) for seed in range(20)]
    assert all(199 in split.train for split in splits)
    assert len({split.test.tobytes() for split in splits}) == 20


def test_grouped_splits_and_folds_have_disjoint_groups():
    train, validation, test = make_split_indices(GROUPED_KEYS, 0.2, 0.1, seed=0)
    for first, second in [(train, validation), (train, test), (validation, test), *make_folds(GROUPED_KEYS, 5, seed=0)]:
        assert set(GROUPS[first]).isdisjoint(GROUPS[second])


def test_temporal_splits_and_folds_hold_out_later_rows():
    train, validation, test = make_split_indices(TEMPORAL_KEYS, 0.2, 0.1, seed=0)
    for earlier, later in [(train, validation), (validation, test), *make_folds(TEMPORAL_KEYS, 5, seed=0)]:
        assert TIMES[earlier].max() < TIMES[later].min()


@pytest.mark.parametrize("keys", [RANDOM_KEYS, STRATIFIED_KEYS, GROUPED_KEYS])
def test_folds_hold_out_each_row_exactly_once(keys):
    folds = make_folds(keys, 5, seed=0)
    assert sorted(np.concatenate([holdout for _, holdout in folds])) == list(range(200))
    assert all(sorted([*train, *holdout]) == list(range(200)) for train, holdout in folds)


def test_folds_are_stratified():
    folds = make_folds(STRATIFIED_KEYS, 5, seed=0)
    assert [np.count_nonzero(STRATA[holdout] == 0) for _, holdout in folds] == [30] * 5


def test_fold_count_above_group_count_is_rejected():
    with pytest.raises(ConfigError, match="--folds 41: the data has too few groups"):
        make_folds(GROUPED_KEYS, 41, seed=0)


def test_group_and_time_settings_constrain_validation_split(load_test_splits):
    lines = ["who,day,x,y", *(f"p{row // 4},2024-01-{28 - row:02},{row % 3}.5,{row % 2}" for row in range(20))]
    grouped_splits = load_test_splits(lines, group="who", validation=0.2)
    assert len(set(grouped_splits.validation.row_indices // 4)) == 1
    assert grouped_splits.encoder.schema.input_names == ["day", "x"]
    assert load_test_splits(lines, time="day", validation=0.2).validation.row_indices.tolist() == [0, 1, 2, 3]


@settings(derandomize=True, deadline=None)
@given(st.integers(40, 300), st.integers(2, 12), st.integers(2, 10), st.booleans(), st.integers(0, 9))
def test_bagging_trains_on_every_row_and_holds_out_whole_groups(row_count, member_count, fold_count, is_grouped, seed):
    groups = np.arange(row_count) // 3 if is_grouped else None
    keys = SplitKeys(row_count, np.arange(row_count) % 2, groups)
    holdouts = make_bagging_folds(keys, member_count, fold_count, seed)
    holdout_counts = np.bincount(np.concatenate(holdouts), minlength=row_count)
    assert len(holdouts) == member_count
    assert all(0 < len(holdout) < row_count for holdout in holdouts)
    assert holdout_counts.max() < member_count
    assert holdout_counts.min() >= member_count // fold_count
    if is_grouped:
        for holdout in holdouts:
            assert np.isin(groups, groups[holdout]).sum() == len(holdout)


def test_bagging_holds_out_overlap_fraction_twice():
    holdout_counts = np.bincount(np.concatenate(make_bagging_folds(SplitKeys(1000), 5, 5, 0)))
    overlap_count = 1000 * BAGGING_OVERLAP_FRACTION
    assert np.bincount(holdout_counts).tolist() == [0, 1000 - overlap_count, overlap_count]
