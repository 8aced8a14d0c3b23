"""Input scaling, the encoder's stored state, and the encoding of sources other than text files."""

import io
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow
import pytest
from PIL import Image

from nntrain.config.data import DataSpec
from nntrain.config.data_splits import load_training_rows
from nntrain.config.loading import load_read_options
from nntrain.data.inference_data import read_batches
from nntrain.errors import ConfigError, DataError
from nntrain.preprocessing.encoder import Encoder
from tests.splits import build_splits

PENGUINS_PATH = Path(__file__).parents[2] / "data" / "penguins.csv"
rng = np.random.default_rng(0)
INPUTS = rng.normal(1e6, 3, (3000, 40))
TARGETS = rng.normal(5, 1, 3000)
SHEET = {"B2": "Pets", "B4": "x", "C4": "y", "B5": 1.125, "C5": 1.0, "B7": 2, "C7": 2}


@pytest.fixture(scope="module")
def penguin_splits():
    return build_splits(DataSpec(train=PENGUINS_PATH, target="species"), np.float32)


def assert_inputs_equal(actual, expected):
    np.testing.assert_array_equal(actual.numeric, expected.numeric)
    np.testing.assert_array_equal(actual.category_codes, expected.category_codes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_standardization_uses_float64_statistics_of_the_training_rows(tmp_path, dtype):
    np.savez(tmp_path / "a.npz", inputs=INPUTS, targets=TARGETS)
    train = build_splits(DataSpec(train=tmp_path / "a.npz"), dtype).train
    train_inputs = INPUTS[train.row_indices]
    train_targets = TARGETS[train.row_indices]
    assert train.numeric.dtype == dtype
    assert train.numeric.flags.c_contiguous
    expected = (INPUTS - train_inputs.mean(axis=0)) / train_inputs.std(axis=0)
    np.testing.assert_allclose(train.numeric, expected, atol=1e-6)
    np.testing.assert_allclose(train.targets[:, 0], (TARGETS - train_targets.mean()) / train_targets.std())


def test_robust_scaling_inverse_and_derivatives_match_the_equation():
    spec = DataSpec(train=Path("-"), scaling="robust", validation=0)
    inputs = INPUTS.copy()
    inputs[::7, 0] = np.nan
    dataset = load_training_rows(spec, source=(inputs, TARGETS))
    splits = build_splits(spec, np.float64, raw=dataset)
    lower_quartile, median, upper_quartile = np.nanquantile(inputs, [0.25, 0.5, 0.75], axis=0)
    interquartile_range = upper_quartile - lower_quartile
    unclipped = np.nan_to_num((inputs - median) / interquartile_range)
    features = splits.train.numeric[:, : inputs.shape[1]]
    scaler = splits.encoder.scaler
    np.testing.assert_allclose(features, unclipped / np.sqrt(1 + (unclipped / 3) ** 2), atol=1e-9)
    np.testing.assert_allclose(scaler.inverse_transform(features)[:, 1:], inputs[:, 1:])
    expected_derivatives = (1 + (unclipped / 3) ** 2) ** -1.5 / interquartile_range
    np.testing.assert_allclose(scaler.compute_derivatives(features), expected_derivatives)


def test_resolved_spec_and_pickled_raw_dataset_reproduce_the_splits(penguin_splits):
    unpickled = pickle.loads(pickle.dumps(load_training_rows(penguin_splits.spec)))
    rebuilt = build_splits(penguin_splits.spec, np.float32, raw=unpickled)
    assert rebuilt.spec == penguin_splits.spec
    assert rebuilt.hashes == penguin_splits.hashes
    assert_inputs_equal(rebuilt.train, penguin_splits.train)


def test_encoder_restored_from_state_dict_reproduces_the_training_encoding(penguin_splits):
    encoder = Encoder.from_state_dict(penguin_splits.encoder.state_dict())
    assert encoder.schema == penguin_splits.encoder.schema
    (batch,) = read_batches(encoder, PENGUINS_PATH, {}, with_targets=True, keep=["year"])
    assert_inputs_equal(batch.dataset, penguin_splits.train)
    assert batch.kept_columns["year"].tolist()[:2] == ["2007", "2007"]


@pytest.mark.parametrize(
    "convert_frame",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes().astype({"island": "category"}),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.drop(columns="species").to_numpy(),
        lambda frame: pyarrow.Table.from_pandas(frame),
    ],
    ids=["frame", "nullable dtypes", "dict of lists", "records", "array", "arrow"],
)
def test_in_memory_sources_are_encoded_like_the_csv_file(penguin_splits, read_inference_dataset, convert_frame):
    assert_inputs_equal(
        read_inference_dataset(penguin_splits, convert_frame(pd.read_csv(PENGUINS_PATH))), penguin_splits.train
    )


def test_series_and_dict_are_encoded_as_a_single_row(penguin_splits, read_inference_dataset):
    row = pd.read_csv(PENGUINS_PATH).iloc[5]
    for source in (row, row.to_dict()):
        np.testing.assert_array_equal(
            read_inference_dataset(penguin_splits, source).numeric, penguin_splits.train.numeric[5:6]
        )


def test_parquet_dtypes_determine_the_column_types(load_test_splits, tmp_path):
    frame = pd.DataFrame(
        {
            "n": [1, None, 3],
            "at": pd.to_datetime(["2024-01-01 01:00+01:00", None, None]),
            "ok": [True, False, None],
            "y": list("aba"),
        }
    )
    frame.convert_dtypes().to_parquet(tmp_path / "a.parquet")
    splits = load_test_splits(tmp_path / "a.parquet")
    assert [summary.kind for summary in splits.column_summaries] == ["number", "date", "yes/no", "target"]
    assert splits.train.numeric[0, :2].tolist() == [1, np.datetime64("2024-01-01T01:00", "s").astype(float)]


def make_workbook(**sheets):
    """Return a minimal .xlsx file. Each of `sheets` maps cell references to values."""
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    sheet_elements = "".join(
        f'<sheet name="{name}" sheetId="{number}" r:id="{name}"/>' for number, name in enumerate(sheets, 1)
    )
    sheet_relationships = "".join(
        f'<Relationship Id="{name}" Type="{namespace}/worksheet" Target="worksheets/{name}.xml"/>' for name in sheets
    )
    workbook_relationship = f'<Relationship Id="book" Type="{namespace}/officeDocument" Target="xl/workbook.xml"/>'
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{workbook_relationship}</Relationships>")
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{namespace}"><sheets>{sheet_elements}</sheets></workbook>'
        )
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{sheet_relationships}</Relationships>")
        for name, cells in sheets.items():
            rows = ""
            for reference, value in cells.items():
                cell = f'<c r="{reference}" t="{"str" if isinstance(value, str) else "n"}"><v>{value}</v></c>'
                rows += f'<row r="{reference.lstrip("ABCDFX")}">{cell}</row>'
            archive.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>")
    return buffer.getvalue()


def test_workbook_sheet_is_selected_by_the_target_column(load_test_splits):
    splits = load_test_splits(make_workbook(notes={"A1": "Read me"}, pets=SHEET))
    assert splits.train.numeric.tolist() == [[1.125], [2]]
    assert splits.encoder.targets.classes == (("1", "2"),)


def test_several_matching_sheets_require_the_sheet_setting(load_test_splits):
    content = make_workbook(old=SHEET, new=SHEET | {"B5": 7})
    with pytest.raises(DataError, match=r"'old', 'new'.*data\.sheet"):
        load_test_splits(content)
    assert [load_test_splits(content, sheet=sheet).train.numeric[0, 0] for sheet in ("new", "1")] == [7, 1.125]


def test_invalid_workbook_cell_error_gives_sheet_row_and_column(load_test_splits):
    with pytest.raises(DataError, match="sheet 'pets': row 7, column 'x': 'heavy'"):
        load_test_splits(make_workbook(pets=SHEET | {"B7": "heavy"}), columns={"x": "number"})


def test_workbook_over_the_cell_limit_is_rejected(load_test_splits):
    with pytest.raises(DataError, match="exceeds the limit"):
        load_test_splits(make_workbook(pets=SHEET | {"XFD1048576": 1}))


def test_pixels_stay_uint8_and_are_scaled_per_channel(tmp_path, read_inference_dataset):
    pixels = rng.integers(0, [50, 100, 250], (30, 4, 5, 3)).astype(np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["inputs"] = pixels
        file["targets"] = np.arange(30) % 3
    splits = build_splits(DataSpec(train=tmp_path / "a.h5", validation=0), np.float32)
    assert splits.train.numeric.dtype == np.uint8
    assert splits.encoder.targets.classes == (("0", "1", "2"),)
    np.testing.assert_allclose(splits.encoder.input_spec.scale, pixels.std(axis=(0, 1, 2)))
    np.testing.assert_array_equal(
        read_inference_dataset(splits, pixels[3].astype(int)).numeric, pixels[3].reshape(1, -1)
    )
    with pytest.raises(DataError, match="integer pixels from 0 to 255"):
        read_inference_dataset(splits, pixels / 255)


def test_shape_setting_reshapes_table_rows_to_images_or_signals(load_test_splits):
    lines = ["a,b,c,d,y", "1,2,3,4,0", "5,6,7,8,1", "1,1,1,1,2"]
    assert load_test_splits(lines, shape=[2, 2]).encoder.input_spec.shape == (2, 2, 1)
    assert load_test_splits(lines, shape=[4]).encoder.input_spec.shape == (1, 4, 1)
    with pytest.raises(ConfigError, match="a row has 4 inputs"):
        load_test_splits(lines, shape=[3, 3])


def test_image_classes_are_matched_by_directory_name(tmp_path):
    for name in ("train/ant/1.png", "train/bee/1.png", "test/bee/2.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (6, 4) if "train" in name else (9, 9), 50 * len(name) % 255).save(tmp_path / name)
    splits = build_splits(DataSpec(train=tmp_path), np.float32)
    assert splits.test.targets.tolist() == [[1]]
    assert splits.spec.size == [4, 6]
    (batch,) = read_batches(splits.encoder, tmp_path / "test/bee/2.png", {}, with_targets=False)
    assert batch.kept_columns["file"].tolist() == ["2.png"]


def test_overrides_for_a_trained_model_accept_only_valid_read_options():
    for overrides in ({"data.separator": ";", "data.header": False}, ["data.separator=;", "data.header=false"]):
        assert load_read_options(overrides) == {"separator": ";", "header": False}
    with pytest.raises(ConfigError, match=r"data\.target"):
        load_read_options({"data.target": "y"})
    with pytest.raises(ConfigError, match="'base64'"):
        load_read_options({"data.encoding": "base64"})


def test_arrays_do_not_import_pyarrow_and_csv_does_not_import_pandas(tmp_path):
    np.savez(tmp_path / "a.npz", inputs=INPUTS[:50], targets=TARGETS[:50])
    script = f"""
import io, sys
from nntrain.config.data import DataSpec
from nntrain.data.inference_data import read_batches
from tests.splits import build_splits
encoder = build_splits(DataSpec(train={str(tmp_path / "a.npz")!r}), "float32").encoder
list(read_batches(encoder, dict.fromkeys(encoder.schema.input_names, 1e6), {{}}, with_targets=False))
assert "pyarrow" not in sys.modules
from nntrain.io.table_writer import write_table
encoder = build_splits(DataSpec(train={str(PENGUINS_PATH)!r}, target="species"), "float32").encoder
for batch in read_batches(encoder, {str(PENGUINS_PATH)!r}, {{}}, with_targets=False, keep=["sex"]):
    write_table(io.BytesIO(), [batch.kept_columns | {{"x": batch.dataset.numeric[:, 0]}}])
assert "pandas" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
