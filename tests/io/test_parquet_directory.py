"""A directory of Parquet part files is one table, whose partition keys are typed columns."""

import datetime

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.errors import DataError
from nntrain.io import binary_formats, sources
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import read_table, read_tables
from nntrain.io.split_directories import find_split_directories


def write_part(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_parquet(path)


def read_columns(path):
    return {name: cells.tolist() for name, cells in read_table(path, ReadOptions(), []).columns.items()}


def test_partition_keys_are_typed_and_metadata_files_are_ignored(tmp_path):
    write_part(tmp_path / "month=01/zip=01234/day=2024-01-05/city=S%C3%A3o%20Paulo/part-0.parquet", x=[1, 2])
    write_part(tmp_path / "month=12/zip=90210/day=2024-12-01/city=__HIVE_DEFAULT_PARTITION__/000000_0", x=[3.5])
    write_part(tmp_path / "_temporary/part-1.parquet", x=[9])
    for name in ("_SUCCESS", "_metadata", ".part-0.parquet.crc", "README.md"):
        (tmp_path / name).write_text("")
    assert read_columns(tmp_path) == {
        "x": [1, 2, 3.5],
        "month": [1, 1, 12],
        "zip": ["01234", "01234", "90210"],
        "day": [datetime.datetime(2024, 1, 5)] * 2 + [datetime.datetime(2024, 12, 1)],
        "city": ["São Paulo", "São Paulo", ""],
    }


def test_partition_key_that_pandas_stored_as_text_stays_text(tmp_path):
    pd.DataFrame({"store": ["7", "8"], "x": [1, 2]}).to_parquet(tmp_path, partition_cols=["store"])
    assert read_columns(tmp_path)["store"] == ["7", "8"]


def test_parts_may_reorder_or_lack_columns(tmp_path):
    write_part(tmp_path / "a.parquet", x=[1])
    write_part(tmp_path / "b.parquet", color=pd.Categorical(["red"]), x=[2])
    write_part(tmp_path / "c.parquet", x=[3], color=["blue"])
    assert read_columns(tmp_path) == {"x": [1, 2, 3], "color": ["", "red", "blue"]}


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("b.parquet", {"z": [1]}, "b.parquet has the column 'z', but .*a.parquet does not"),
        ("b.parquet", {"x": ["one"]}, "incompatible column types"),
        ("_delta_log/0.checkpoint.parquet", {"x": [1]}, "Delta Lake"),
    ],
)
def test_directory_that_is_not_one_table_is_an_error(tmp_path, name, columns, message):
    write_part(tmp_path / "a.parquet", x=[1])
    write_part(tmp_path / name, **columns)
    with pytest.raises(DataError, match=message):
        read_columns(tmp_path)


@pytest.mark.parametrize(
    ("names", "split_count"),
    [
        (["train.parquet", "test.parquet"], 2),
        (["split=train/0.parquet", "split=test/0.parquet"], 2),
        (["train-0.parquet", "train-1.parquet"], 0),
        (["mode=train/a=1/0.parquet", "mode=test/a=1/0.parquet", "mode=bus/a=1/0.parquet"], 0),
    ],
)
def test_training_and_test_files_are_splits_instead_of_parts(tmp_path, names, split_count):
    for name in names:
        write_part(tmp_path / name, x=[1])
    assert len(find_split_directories(tmp_path)) == split_count


@pytest.mark.parametrize("is_streamed", [False, True])
def test_partitioned_directory_is_trained_on_predicted_and_evaluated(tmp_path, monkeypatch, is_streamed):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=90), "site": np.repeat(["a", "b", "c"], 30), "year": [1, 2] * 45})
    frame["y"] = frame.x + 10 * (frame.site == "b") + 3 * frame.year
    path = tmp_path / "table"
    frame.to_parquet(path, partition_cols=["site", "year"])
    if is_streamed:
        monkeypatch.setattr(sources, "should_load_into_memory", lambda byte_count: False)
        monkeypatch.setattr(binary_formats, "CHUNK_BYTES", 1000)
        assert len(list(read_tables(path, ReadOptions(), []))) > 1
    config = {"data": {"train": str(path), "target": "y"}, "model": {"layers": []}, "optimizer": "lbfgs"}
    model = nntrain.fit(config)
    assert model.evaluate(path)["r2"] > 0.999
    expected = pd.read_parquet(path / "site=b").y
    np.testing.assert_allclose(model.predict(path / "site=b")["prediction"], expected, atol=0.1)
