import json
import pickle
import shutil
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nntrain
from nntrain.config.data import DataSpec
from nntrain.data.disk_dataset import concatenate_datasets, load_into_memory
from nntrain.dataset import ArrayDataset, LazyDataset, copy_rows
from nntrain.errors import WriteError
from nntrain.io import image_decoding
from nntrain.io.disk_array import DiskArray
from nntrain.preprocessing.running_statistics import RunningStatistics
from tests.commands import run_cli
from tests.images import CONV_LAYERS, SIDE, write_class_directories
from tests.splits import build_splits


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Return a directory with class-sorted train and test splits, which contain copies of one image."""
    directory = tmp_path_factory.mktemp("photos")
    write_class_directories(directory / "train", 31)
    write_class_directories(directory / "test", 9, seed=1)
    for split in ("train", "test"):
        shutil.copy(directory / "train/dark/0.png", directory / split / "dark/copy.png")
    return directory


def enable_disk_cache(monkeypatch, chunk_bytes=10 * SIDE * SIDE * 3):
    monkeypatch.setattr("nntrain.io.images.MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr("nntrain.io.images.BATCH_BYTES", chunk_bytes)
    monkeypatch.setattr("nntrain.data.disk_dataset.MAX_COLLECTED_PIXEL_BYTES", 0)
    monkeypatch.setattr("nntrain.dataset.LAZY_CHUNK_BYTES", chunk_bytes)


@settings(deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 19), max_size=30), st.sampled_from(["uint8", "uint16"]))
def test_disk_array_indexing_matches_numpy(rows, dtype):
    expected = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (20, 2, 3), dtype)
    array = DiskArray((0, 2, 3), expected.dtype)
    array.append_rows(expected[:7])
    array.append_rows(expected[7:])
    rows = np.array(rows, int)
    assert np.array_equal(array[rows], expected[rows])
    assert np.array_equal(array.reshape(20, -1)[rows, 1::2], expected.reshape(20, 6)[rows, 1::2])
    assert np.array_equal(array[3:25], expected[3:25])


def test_insufficient_disk_space_is_reported_before_decoding(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    with pytest.raises(WriteError, match=r"require 1\.5 GB, but 1\.0 GB is free; set TMPDIR"):
        DiskArray((10_000, 224, 224, 3), np.dtype(np.uint8))


@settings(deadline=None, max_examples=30)
@given(st.integers(1, 9), st.integers(1, 700), st.sampled_from([1, 3]), st.integers(0, 254))
def test_channel_statistics_of_bytes_match_numpy(row_count, pixel_count, channel_count, low):
    pixels = np.random.default_rng(0).integers(low, 255, (row_count, pixel_count, channel_count), np.uint8, True)
    statistics = RunningStatistics(channel_count, row_count, "standard")
    statistics.add_rows(pixels.reshape(row_count, -1), np.ones(row_count, bool), per_channel=True)
    np.testing.assert_allclose(statistics.mean, pixels.mean((0, 1)), rtol=1e-13)
    variances = statistics.squared_deviations / (row_count * pixel_count)
    np.testing.assert_allclose(variances, pixels.var((0, 1)), atol=1e-9)
    assert np.array_equal([statistics.low, statistics.high], [pixels.min((0, 1)), pixels.max((0, 1))])


def test_cached_splits_match_splits_in_memory(photos, monkeypatch, caplog):
    expected = build_splits(DataSpec(train=photos))
    enable_disk_cache(monkeypatch)
    caplog.clear()
    splits = build_splits(DataSpec(train=photos))
    assert "1 of the 19 rows of data.test are duplicates" in caplog.text
    assert (splits.hashes, splits.description) == (expected.hashes, expected.description)
    for name, dataset in splits.datasets.items():
        assert isinstance(dataset, LazyDataset)
        expected_rows = copy_rows(load_into_memory(concatenate_datasets(expected.train, expected.datasets[name])))
        assert np.array_equal(
            load_into_memory(concatenate_datasets(splits.train, dataset)).numeric, expected_rows.numeric
        )
    unpickled = pickle.loads(pickle.dumps(splits.train))
    assert isinstance(unpickled, ArrayDataset)
    assert np.array_equal(unpickled.numeric, expected.train.numeric)


@pytest.mark.parametrize("sampling", ["shuffled", "with_replacement"])
def test_cached_fit_is_bit_identical_and_decodes_each_file_once(photos, tmp_path, monkeypatch, sampling):
    config = {
        "data": {"train": str(photos)},
        "model": {"layers": CONV_LAYERS},
        "augmentation": {"shift": 1},
        "training": {"epochs": 2, "batch_size": 7, "threads": 1, "sampling": sampling},
    }
    expected = nntrain.fit(config, out=tmp_path / "memory")
    enable_disk_cache(monkeypatch)
    decode_counts = Counter()
    decode_image = image_decoding.decode_image

    def count_and_decode(path, *arguments):
        decode_counts[path] += 1
        return decode_image(path, *arguments)

    monkeypatch.setattr(image_decoding, "decode_image", count_and_decode)
    model = nntrain.fit(config, out=tmp_path / "disk")
    assert np.array_equal(model.primary_member.network.storage, expected.primary_member.network.storage)
    assert model.metrics["test"]["loss"] == pytest.approx(expected.metrics["test"]["loss"])
    assert decode_counts == Counter(photos.rglob("*.png"))


def test_loading_and_iterating_never_hold_all_cached_images(photos, monkeypatch):
    image_bytes = 256 * 256 * 3
    enable_disk_cache(monkeypatch, image_bytes)
    build_splits(DataSpec(train=photos))  # imports
    tracemalloc.start()
    splits = build_splits(DataSpec(train=photos, size=[256, 256]))
    row_count = sum(map(len, splits.train.iter_chunks(np.random.default_rng(0))))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < row_count * image_bytes


def test_cached_cross_validation_matches_memory(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {"data": {"train": str(photos)}, "model": {"layers": CONV_LAYERS}, "training": {"epochs": 1, "threads": 1}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    expected = run_cli("cv", "config.yaml", "--folds", 3, "--jobs", 1, "--json").parse_json()
    enable_disk_cache(monkeypatch)
    result = run_cli("cv", "config.yaml", "--folds", 3, "--jobs", 2, "--json").parse_json()
    assert result["mean"]["loss"] == pytest.approx(expected["mean"]["loss"])
