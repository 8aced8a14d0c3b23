"""The fast path matches the full parser on the inputs that it accepts, and returns None for all other inputs."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nntrain.data.inference_data import read_batches
from nntrain.io.dataframe import from_python
from nntrain.preprocessing.fast_path import CHUNK_ROW_MULTIPLE, encode_fast_path, extract_raw_inputs

LINES = ["a,kind,b,size,y", *(f"{n / 2},{'uv'[n % 2]},{n * n if n else ''},{n % 3},{n}" for n in range(30))]
ROW = {"a": 1.5, "kind": "v", "b": 7, "size": 2}


@pytest.fixture
def splits(load_test_splits):
    return load_test_splits(LINES, task="regression", scaling="robust", columns={"size": "category"})


@pytest.mark.parametrize(
    "overrides", [{}, {"b": float("nan")}, {"b": None}, {"a": np.float64(2)}, {"y": None, "id": "x"}]
)
def test_dict_of_scalars_matches_the_full_parser(splits, read_inference_dataset, overrides):
    actual = encode_fast_path(splits.encoder, ROW | overrides)
    expected = read_inference_dataset(splits, [ROW | overrides])
    np.testing.assert_array_equal(actual.numeric, expected.numeric)
    np.testing.assert_array_equal(actual.category_codes, expected.category_codes)


@pytest.mark.parametrize("value", [1e9, float("inf"), float("nan"), 10**400, "1,5", None, [1.0], True])
def test_anomalous_or_non_numeric_value_falls_back_to_the_full_parser(splits, value):
    assert encode_fast_path(splits.encoder, ROW | {"a": value}) is None


@pytest.mark.parametrize("overrides", [{"kind": "V"}, {"kind": "new"}, {" a": 1.0}, {"id": [1, 2]}])
def test_inexact_category_or_irregular_extra_column_falls_back_to_the_full_parser(splits, overrides):
    assert encode_fast_path(splits.encoder, ROW | overrides) is None


@pytest.mark.parametrize("value", [False, True])
def test_boolean_matches_its_spelling_in_training(load_test_splits, read_inference_dataset, splits, value):
    flags = load_test_splits(["flag,y", *(f"{['FALSE', 'TRUE'][n % 2]},{n}" for n in range(30))], task="regression")
    expected = read_inference_dataset(flags, [{"flag": value}]).category_codes
    assert encode_fast_path(flags.encoder, {"flag": value}).category_codes == expected == value
    assert encode_fast_path(splits.encoder, ROW | {"kind": value}) is None


def test_float_array_of_any_layout_matches_the_full_parser(load_test_splits, read_inference_dataset):
    lines = ["a,b,y", *(f"{n * 0.7},{n % 7 + 0.5},{n % 2}" for n in range(30))]
    splits = load_test_splits(lines, scaling="standard")
    rows = np.random.default_rng(0).uniform(0, 6, (70, 2))
    for array in (rows, np.asfortranarray(rows), rows.astype(np.float32), rows.astype(">f8"), rows[::-2]):
        expected = read_inference_dataset(splits, array.tolist()).numeric
        np.testing.assert_array_equal(encode_fast_path(splits.encoder, array).numeric, expected)
    assert encode_fast_path(splits.encoder, rows[:, :1]) is None
    assert encode_fast_path(load_test_splits(lines, missing=["3"]).encoder, rows) is None


@pytest.mark.parametrize(
    "convert_frame", [pd.DataFrame, pl.from_pandas, lambda frame: frame.astype({"kind": "category"})]
)
def test_chunks_of_a_data_frame_match_the_full_parser_and_its_warnings(splits, monkeypatch, caplog, convert_frame):
    monkeypatch.setattr("nntrain.preprocessing.fast_path.CHUNK_VALUES", 1)
    rng = np.random.default_rng(0)
    row_count = CHUNK_ROW_MULTIPLE + 5
    columns = {
        "size": rng.integers(0, 4, row_count),
        "b": rng.choice([np.nan, 7, 1e9], row_count).astype(np.float32),
        "other": "unused",
        "kind": rng.choice(["u", "V", "new", None], row_count),
        "a": rng.integers(0, 9, row_count),
    }
    frame = convert_frame(pd.DataFrame(columns))
    chunks = [batch.dataset for batch in read_batches(splits.encoder, frame, {}, with_targets=False)]
    messages = caplog.messages
    caplog.clear()
    [(expected, *_)] = read_batches(splits.encoder, frame, {"header": True}, with_targets=False)
    assert len(chunks) == len(messages) == 2
    assert messages == caplog.messages
    np.testing.assert_array_equal(np.vstack([chunk.numeric for chunk in chunks]), expected.numeric)
    np.testing.assert_array_equal(np.vstack([chunk.category_codes for chunk in chunks]), expected.category_codes)


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("value", ["1.5", True, pd.Timestamp(0), pd.Timedelta(1)])
def test_data_frame_with_another_type_in_a_number_column_falls_back_to_the_full_parser(splits, convert_frame, value):
    assert extract_raw_inputs(splits.encoder.schema, convert_frame(pd.DataFrame([ROW]))) is not None
    assert extract_raw_inputs(splits.encoder.schema, convert_frame(pd.DataFrame([ROW | {"a": value}]))) is None


def test_wide_data_frame_has_the_columns_of_its_series():
    dtypes = np.random.default_rng(0).choice(["float32", "int64", "Int64"], 40)
    frame = pd.DataFrame({f"x{index}": pd.array([index, 1], dtype) for index, dtype in enumerate(dtypes)})
    columns = from_python(frame).columns
    assert list(columns) == frame.columns.tolist()
    for name, series in frame.items():
        np.testing.assert_array_equal(columns[name], np.asarray(series), strict=True)
