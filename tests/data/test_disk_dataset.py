"""A file that is streamed into a DiskDataset yields the same rows as a file that is loaded into memory."""

import sys
from typing import NamedTuple

import h5py
import numpy as np
import pandas as pd
import pytest

from nntrain.config.data import DataSpec
from nntrain.config.data_splits import DataSplits
from nntrain.data import disk_dataset
from nntrain.data.disk_dataset import DiskDataset, spill_to_disk
from nntrain.dataset import ArrayDataset
from nntrain.io import binary_formats, sources
from tests.splits import build_splits

ROW_COUNT = 20_000
INPUTS = np.random.default_rng(0).normal(size=(ROW_COUNT, 3)).astype(np.float32)
SORTED_LABELS = np.arange(ROW_COUNT) * 2 // ROW_COUNT


class SplitsPair(NamedTuple):
    in_memory: DataSplits
    streamed: DataSplits


@pytest.fixture(params=["h5", "parquet"])
def sorted_file(request, tmp_path):
    """Return the path of a file whose rows are sorted by class."""
    path = tmp_path / f"a.{request.param}"
    if request.param == "h5":
        with h5py.File(path, "w") as file:
            file["inputs"] = INPUTS
            file["targets"] = SORTED_LABELS
    else:
        frame = pd.DataFrame(INPUTS, columns=list("abc"))
        frame["partly_missing"] = np.where(SORTED_LABELS, INPUTS[:, 0], np.nan)
        frame["kind"] = [f"k{row // 3000}" for row in range(ROW_COUNT)]
        frame["y"] = np.array(["no", "yes"])[SORTED_LABELS]
        frame.to_parquet(path, row_group_size=7000)
    return path


@pytest.fixture
def splits(sorted_file, monkeypatch):
    """Return the splits of `sorted_file`, both in memory and streamed. Streaming stays forced during the test."""
    spec = DataSpec(train=sorted_file, target="y")
    in_memory = build_splits(spec, np.float32)
    monkeypatch.setattr(sources, "should_load_into_memory", lambda size: False)
    monkeypatch.setattr(binary_formats, "CHUNK_BYTES", 30_000)
    monkeypatch.setattr(disk_dataset, "CHUNK_BYTES", 40_000)
    return SplitsPair(in_memory, build_splits(spec, np.float32))


def collect_array(dataset, name, shuffle=None):
    """Return the selected rows of the array `name`, concatenated over all chunks of `dataset`."""
    return np.concatenate([getattr(chunk, name)[chunk.row_indices] for chunk in dataset.iter_chunks(shuffle)])


def test_stdin_is_read_in_one_pass_when_files_are_streamed(splits, sorted_file, monkeypatch):
    with sorted_file.open("rb") as file:
        monkeypatch.setattr(sys, "stdin", file)
        stdin_splits = build_splits(DataSpec(train="-", target="y"), np.float32)
    expected = collect_array(splits.in_memory.train, "numeric")
    np.testing.assert_array_equal(collect_array(stdin_splits.train, "numeric"), expected)


def test_streamed_splits_match_in_memory_splits(splits):
    in_memory, streamed = splits
    assert isinstance(streamed.train, DiskDataset)
    assert streamed.spec == in_memory.spec
    subset_indices = np.arange(5, 9000, 77)
    for actual, expected in [
        (streamed.train, in_memory.train),
        (streamed.validation, in_memory.validation),
        (streamed.train.take(subset_indices), in_memory.train.take(subset_indices)),
    ]:
        for name in ("numeric", "category_codes", "targets"):
            np.testing.assert_allclose(collect_array(actual, name), collect_array(expected, name), atol=1e-6)


def test_shuffled_chunks_of_sorted_file_are_class_balanced(splits):
    chunks = splits.streamed.train.iter_chunks(np.random.default_rng(0))
    positive_fractions = np.array([chunk.targets[chunk.row_indices].mean() for chunk in chunks])
    assert len(positive_fractions) > 5
    assert np.abs(positive_fractions - 0.5).max() < 0.1


def test_shuffle_is_seeded_permutation_of_rows(splits):
    train = splits.streamed.train
    shuffled, same_seed, other_seed = (
        collect_array(train, "numeric", np.random.default_rng(seed))[:, 0] for seed in (0, 0, 1)
    )
    assert (shuffled == same_seed).all()
    assert (shuffled != other_seed).any()
    np.testing.assert_array_equal(np.sort(shuffled), np.sort(collect_array(train, "numeric")[:, 0]))


def test_spill_files_are_closed_when_dataset_is_garbage_collected():
    category_codes = np.zeros((ROW_COUNT, 0), np.int32)
    dataset = spill_to_disk([ArrayDataset(INPUTS, category_codes, None, None, np.arange(ROW_COUNT))])
    files = [spill_file.file for spill_file in dataset.spill_files.files.values()]
    assert files
    assert not any(file.closed for file in files)
    del dataset
    assert all(file.closed for file in files)
