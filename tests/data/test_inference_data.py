"""Prefetching large files on threads, and converting large data frames through Arrow, does not change any result."""

import threading

import numpy as np
import pandas as pd
import pytest

from nntrain.config.data import DataSpec
from nntrain.data import inference_data
from nntrain.data.inference_data import read_batches
from nntrain.errors import DataError
from nntrain.io import csv_reader
from tests.splits import build_splits

ROW_COUNT = 1200
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": rng.normal(size=ROW_COUNT).round(4),
        "kind": rng.choice(np.array(["a", " b", "é", "NA", None], object), ROW_COUNT),
        "y": rng.choice(["p", "q"], ROW_COUNT),
    }
)


@pytest.fixture
def csv_path(tmp_path):
    path = tmp_path / "rows.csv"
    FRAME.to_csv(path, index=False)
    return path


@pytest.fixture
def encoder(csv_path, monkeypatch):
    """Return an encoder fitted to `csv_path`, and force later reads to prefetch small chunks."""
    encoder = build_splits(DataSpec(train=csv_path, target="y"), np.float32).encoder
    monkeypatch.setattr(inference_data, "PREFETCH_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", 1000)
    return encoder


def encode_source(encoder, source):
    """Return the numeric features, category codes and targets of `source` as one matrix."""
    chunks = [batch.dataset for batch in read_batches(encoder, source, {}, with_targets=True)]
    return np.vstack([np.hstack([chunk.numeric, chunk.category_codes, chunk.targets]) for chunk in chunks])


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_large_frame_and_csv_encode_identically_to_dict_of_lists(encoder, csv_path, dtype):
    expected = encode_source(encoder, FRAME.to_dict("list"))
    assert np.array_equal(encode_source(encoder, FRAME.astype({"kind": dtype})), expected)
    assert np.array_equal(encode_source(encoder, csv_path), expected)


def test_large_mixed_type_column_encodes_identically_to_list(encoder):
    frame = FRAME.assign(kind=pd.Series(["a", 1, None] * (ROW_COUNT // 3), dtype=object))
    assert np.array_equal(encode_source(encoder, frame), encode_source(encoder, frame.to_dict("list")))


def test_valid_batches_are_yielded_before_parse_error(encoder, csv_path):
    csv_path.write_text(csv_path.read_text() + "invalid,a,p\n")
    yielded_row_count = 0
    with pytest.raises(DataError, match=f"line {ROW_COUNT + 2}, column 'x'"):
        for batch in read_batches(encoder, csv_path, {}, with_targets=False):
            yielded_row_count += len(batch.dataset)
    assert ROW_COUNT - 100 < yielded_row_count <= ROW_COUNT


def test_closing_batch_iterator_stops_prefetch_threads(encoder, csv_path):
    batches = read_batches(encoder, csv_path, {}, with_targets=False)
    initial_threads = set(threading.enumerate())
    next(batches)
    prefetch_threads = set(threading.enumerate()) - initial_threads
    batches.close()
    assert prefetch_threads
    assert not any(thread.is_alive() for thread in prefetch_threads)
