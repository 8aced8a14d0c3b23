"""Identifiers, masks and indexes in typed sources: Parquet, Arrow, pandas and NumPy."""

import csv
import io
import json
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nntrain
from nntrain.config.data import DataSpec
from nntrain.config.data_splits import load_training_rows
from nntrain.io.cells import to_labels
from nntrain.io.dataframe import from_python
from nntrain.io.table_writer import write_table
from tests.commands import run_cli

pytestmark = pytest.mark.usefixtures("working_directory")

BIG = 1234567890123456789
EXAMPLE_UUID = UUID(int=BIG)
# The stored value, its CSV cell and its JSON value.
KEPT_VALUES = {
    "int64": (pa.array([BIG]), str(BIG), BIG),
    "uint64": (pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1), 2**64 - 1),
    "barcode": (pa.array([4006381333931.0]), "4006381333931", 4006381333931),
    "float32": (pa.array([0.1], pa.float32()), "0.1", Decimal("0.1")),
    "decimal": (pa.array([Decimal(f"-{BIG}.10")]), f"-{BIG}.10", Decimal(f"-{BIG}.10")),
    "boolean": (pa.array([True]), "true", True),
    "padded": (pa.array([" 007 "]), " 007 ", " 007 "),
    "formula": (pa.array(["=1+1"]).dictionary_encode(), "'=1+1", "=1+1"),
    "date": (pa.array([date(2024, 1, 31)]), "2024-01-31", "2024-01-31"),
    "zoned": (pa.array([datetime(2024, 1, 31, 9, tzinfo=UTC)]), "2024-01-31 09:00:00Z", "2024-01-31 09:00:00Z"),
    "nanoseconds": (pa.array([1], pa.timestamp("ns")), *["1970-01-01 00:00:00.000000001"] * 2),
    "duration": (pa.array([timedelta(minutes=15)]), "0:15:00", "0:15:00"),
    "bytes": (pa.array([b"\xff\x01"]), "ff01", "ff01"),
    "uuid": (pa.array([EXAMPLE_UUID.bytes], pa.uuid()), str(EXAMPLE_UUID), str(EXAMPLE_UUID)),
}


def fit_linear_model(train, **data):
    return nntrain.fit({"data": {"train": train, **data}, "model": {"layers": []}}, out="run")


def load_rows(source, **settings):
    if isinstance(source, str):
        return load_training_rows(DataSpec(train=Path(source), target="y", **settings))
    return load_training_rows(DataSpec(train=Path("-"), target="y", **settings), source=source)


@pytest.fixture
def linear_model():
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    return fit_linear_model({"a": inputs[:, 0], "b": inputs[:, 1], "y": inputs.sum(1)}, target="y")


def test_kept_parquet_values_are_unchanged_beside_a_null(linear_model, monkeypatch):
    monkeypatch.setattr("nntrain.model.model.MAX_BATCH_ROWS", 1)
    columns = {name: pa.concat_arrays([value, pa.nulls(1, value.type)]) for name, (value, _, _) in KEPT_VALUES.items()}
    pq.write_table(pa.table({"a": [0, 1], "b": [0, 1], **columns}), "new.parquet")
    arguments = ["predict", "run", "new.parquet", "--keep", *columns]
    csv_rows = run_cli(*arguments).parse_csv()
    lines = run_cli(*arguments, "--format", "jsonl").out.splitlines()
    json_rows = [json.loads(line, parse_float=Decimal) for line in lines]
    for name, (_, expected_cell, expected_value) in KEPT_VALUES.items():
        assert [row[name] for row in csv_rows] == [expected_cell, ""]
        assert [row[name] for row in json_rows] == [expected_value, None]
        assert type(json_rows[0][name]) is type(expected_value)


def test_kept_text_is_unchanged(linear_model):
    cells = ["007", " a ", "1.10", "NA", str(BIG), "1e5", "e\N{COMBINING ACUTE ACCENT}"]
    Path("new.csv").write_text("a,b,id\r\n" + "".join(f"1,2,{cell}\r\n" for cell in cells))
    assert [row["id"] for row in run_cli("predict", "run", "new.csv", "--keep", "id").parse_csv()] == cells


def test_integer_floats_are_written_without_an_exponent():
    rng = np.random.default_rng(0)
    integers = rng.integers(-(2**53), 2**53, 500) >> rng.integers(0, 53, 500)
    stream = io.BytesIO()
    write_table(stream, [{"id": integers.astype(float)}])
    assert [row["id"] for row in csv.DictReader(io.StringIO(stream.getvalue().decode()))] == list(map(str, integers))


@pytest.mark.parametrize(
    "make_table",
    [
        lambda ids: {"id": ids},
        lambda ids: {"id": np.array(ids, object)},
        lambda ids: {"id": np.ma.masked_equal([value or 0 for value in ids], 0)},
        lambda ids: pd.DataFrame({"id": pd.array(ids, "Int64")}),
        lambda ids: pd.DataFrame({"id": pd.array(ids, "uint64[pyarrow]")}),
        lambda ids: pd.DataFrame({"id": pd.Categorical(pd.array(ids, object))}),
        lambda ids: pa.table({"id": ids}),
        lambda ids: pa.table({"id": pa.array(ids, pa.decimal128(38))}),
    ],
)
def test_integers_above_float64_precision_stay_distinct(make_table):
    cells = from_python(make_table([BIG, BIG + 1, None])).columns["id"]
    assert to_labels(cells).tolist() == [str(BIG), str(BIG + 1), ""]


def test_streamed_groups_stay_distinct_if_only_one_chunk_has_a_null(monkeypatch):
    monkeypatch.setattr("nntrain.io.sources.should_load_into_memory", lambda byte_count: False)
    groups = [BIG, BIG + 1, BIG, None, BIG + 1, BIG + 2]
    values = np.linspace(0, 1, 6)
    pq.write_table(pa.table({"group": groups, "x": values, "y": values**2}), "train.parquet", row_group_size=2)
    assert load_rows("train.parquet", group="group").groups.tolist() == [0, 1, 0, 2, 1, 3]


def test_masked_inputs_are_missing_at_prediction(linear_model):
    expected = linear_model.predict(np.array([[np.nan, 1.0]]))["prediction"]
    masked = np.ma.masked_equal([[-9999, 1]], -9999)
    scalars = {"a": np.ma.masked, "b": 1}
    columns = [{"a": masked[:, 0], "b": [1]}, {"a": [np.ma.masked], "b": [1]}]
    for source in (masked, masked.astype(np.float32), masked[0], list(masked), scalars, *columns):
        assert linear_model.predict(source)["prediction"] == pytest.approx(expected)


@pytest.mark.parametrize("targets", [np.linspace(0, 1, 40), np.arange(40) % 2, np.array(["a", "b"] * 20)])
def test_masked_values_are_missing_in_training(targets):
    inputs = np.ma.masked_greater(np.random.default_rng(0).normal(size=(40, 2)), 1)
    raw = load_rows((inputs, np.ma.array(targets, mask=np.arange(40) < 3)))
    assert np.array_equal(np.isnan(raw.inputs.numeric), inputs.mask)
    assert raw.row_indices.tolist() == list(range(3, 40))


def test_structured_array_is_a_table_with_masked_cells():
    table = from_python(np.genfromtxt(["a,b", ",1", "2,3"], int, delimiter=",", names=True, usemask=True))
    assert {name: to_labels(cells).tolist() for name, cells in table.columns.items()} == {
        "a": ["", "2"],
        "b": ["1", "3"],
    }


def test_keep_copies_a_named_range_index(linear_model):
    linear_model.save(Path("model.h5"))
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": 0.0}, index=pd.RangeIndex(10, 16, 2, name="order"))
    frame.to_parquet("new.parquet", row_group_size=2)
    rows = run_cli("predict", "model.h5", "new.parquet", "--keep", "order").parse_csv()
    assert [row["order"] for row in rows] == ["10", "12", "14"]
    pq.write_table(pa.Table.from_pandas(frame)[1:], "new.parquet")
    assert "no column 'order'" in run_cli("predict", "model.h5", "new.parquet", "--keep", "order").err


def test_masked_integer_pixels_are_imputed_with_the_channel_means():
    pixels = np.random.default_rng(0).integers(0, 20, (20, 4, 4, 3), np.uint8) + np.uint8([0, 100, 200])
    config = {"data": {"train": (pixels, np.arange(20) % 2)}, "model": {"layers": []}, "training": {"epochs": 1}}
    model = nntrain.fit(config)
    imputed = np.broadcast_to(np.rint(model.encoder.scaler.shift), (1, 4, 4, 3)).astype(np.uint8)
    expected = model.predict(imputed)["probability_1"]
    assert model.predict(np.ma.array(pixels[:1], mask=True))["probability_1"] == pytest.approx(expected)


def test_unmasked_data_does_not_import_masked_arrays():
    code = (
        "import sys, numpy; from nntrain.io.dataframe import from_python; "
        "from_python((numpy.eye(2), [0, 1])); sys.exit('numpy.ma' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def make_resampled_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"x": rng.normal(size=100), "y": np.arange(100.0) / 7}).sample(80, replace=True, random_state=0)


@pytest.mark.parametrize("index_name", [None, "position"])
def test_stored_index_is_not_an_input(index_name):
    frame = make_resampled_frame().rename_axis(index_name)
    frame.to_parquet("train.parquet")
    for source in (frame, pa.Table.from_pandas(frame), "train.parquet"):
        assert load_rows(source).schema.input_names == ["x"]


def test_index_with_repeated_values_in_a_text_file_is_not_an_input():
    frame = make_resampled_frame()
    frame.to_csv("train.csv")
    for source in ("train.csv", pd.read_csv("train.csv"), frame.reset_index()):
        assert load_rows(source).schema.input_names == ["x"]


def test_named_index_is_an_input_if_the_config_sets_its_type():
    table = pa.Table.from_pandas(make_resampled_frame().rename_axis("position"))
    assert load_rows(table, columns={"position": "number"}).schema.input_names == ["x", "position"]
    assert load_rows(table, drop_index=False).schema.input_names == ["x", "position"]


def test_measurement_named_index_is_an_input():
    frame = make_resampled_frame()
    assert load_rows(frame.assign(index=frame.x + 9)).schema.input_names == ["x", "index"]
