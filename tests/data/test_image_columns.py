"""A table whose only input is a column of image paths."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nntrain
from nntrain.config.data import DataSpec
from nntrain.data.disk_dataset import get_file_row_indices
from nntrain.errors import ConfigError, DataError
from tests.commands import assert_error, run_cli, write_csv
from tests.data.test_image_cache import enable_disk_cache
from tests.images import CONV_LAYERS, write_class_directories
from tests.splits import build_splits

SETTINGS = {"model": {"layers": CONV_LAYERS}, "training": {"epochs": 2, "threads": 1}}
NAMES = [f"{label}/{index}.png" for label in ("bright", "dark") for index in range(20)]
PATHS = [f"photos/{name}" for name in NAMES]
LABELS = [name.split("/")[0] for name in NAMES]
TABLE = Path("data/labels.csv")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Write `TABLE` and its images below the working directory."""
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "data/photos")
    write_csv(TABLE, photo=PATHS, label=LABELS)


def load_table(cells=None, **settings):
    if cells:
        write_csv(TABLE, **cells)
    return build_splits(DataSpec(**{"train": TABLE, "target": "label"} | settings))


def fit(out="run", **data):
    return nntrain.fit({"data": {"train": str(TABLE), "target": "label"} | data, **SETTINGS}, out=out)


@pytest.mark.parametrize("is_cached", [False, True])
def test_table_trains_and_predicts_like_its_directories(is_cached, monkeypatch):
    directory_model = fit("directory", train="data/photos", target=None, test=0.2)
    if is_cached:
        enable_disk_cache(monkeypatch)
    table_model = fit(test=0.2)
    assert np.array_equal(table_model.primary_member.network.storage, directory_model.primary_member.network.storage)
    assert table_model.metrics["test"]["loss"] == pytest.approx(directory_model.metrics["test"]["loss"])
    expected = directory_model.predict("data/photos")
    [probability] = [name for name in expected if name.endswith("dark")]
    paths = [f"data/{path}" for path in PATHS]
    Path("list.txt").write_text("\n".join(paths))
    for model in (directory_model, nntrain.load("run")):
        for source in (TABLE, "data/photos", "list.txt", paths, {"other name": paths}):
            np.testing.assert_allclose(model.predict(source)[probability], expected[probability], rtol=1e-5)
        np.testing.assert_allclose(model.predict(paths[3])[probability], expected[probability][3], rtol=1e-5)
        assert model.evaluate(TABLE)["loss"] == pytest.approx(model.evaluate("data/photos")["loss"])


def test_resolved_config_declares_the_column_and_repeats_the_run():
    model = fit()
    assert "photo: image" in Path("run/config.yaml").read_text()
    assert nntrain.fit("run/config.yaml", out="again").metrics["validation"] == model.metrics["validation"]


def test_path_spellings_denote_the_same_files():
    expected = load_table().train.numeric
    decomposed = unicodedata.normalize("NFD", "data/caf\u00e9 1.png")
    shutil.copy(f"data/{PATHS[0]}", decomposed)
    spellings = [
        lambda path: path.replace("/", "\\"),
        lambda path: f"  ./{path} ",
        lambda path: f"../data/{path}",
        lambda path: Path("data", path).absolute(),
        lambda path: Path("data", path).absolute().as_uri(),
    ]
    paths = [Path(decomposed).name, *(spellings[row % 5](PATHS[row]) for row in range(1, len(PATHS)))]
    assert np.array_equal(load_table({"photo": paths, "label": LABELS}).train.numeric, expected)


def test_parquet_is_relative_to_its_file_and_columns_to_the_working_directory():
    pq.write_table(pa.table({"photo": PATHS, "label": LABELS}), "data/labels.parquet")
    in_memory = fit("memory", train={"photo": [Path("data", path) for path in PATHS], "label": LABELS})
    assert fit(train="data/labels.parquet").metrics["validation"] == in_memory.metrics["validation"]


def test_declared_column_needs_no_suffix():
    for index, path in enumerate(PATHS):
        shutil.copy(f"data/{path}", f"data/{index}")
    assert load_table({"id": range(40), "label": LABELS}, columns={"id": "image"}).encoder.schema.shape == (8, 8, 3)


def test_rows_of_one_file_stay_in_one_split():
    paths = [prefix + path for path in PATHS[:8] for prefix in ("", "./", "../data/", "photos/../")]
    splits = load_table({"photo": paths, "label": np.arange(32) / 7}, validation=0.3)
    assert set(get_file_row_indices(splits.train) // 4).isdisjoint(get_file_row_indices(splits.validation) // 4)


def test_group_time_and_weight_columns_apply():
    columns = {"photo": PATHS, "label": LABELS, "site": np.arange(40) % 8, "w": np.arange(40) + 1}
    splits = load_table(columns, group="site", weights="w")
    assert not splits.encoder.columns
    assert set(get_file_row_indices(splits.train) % 8).isdisjoint(get_file_row_indices(splits.validation) % 8)
    assert splits.train.weights.tolist() == columns["w"].tolist()
    assert get_file_row_indices(load_table(time="w", ignore=["site"]).validation).tolist() == list(range(32, 40))


def test_several_labels_are_multi_label_targets():
    columns = {"photo": PATHS, "a": np.arange(40) % 2, "b": np.arange(40) // 20}
    assert load_table(columns, target=["a", "b"]).train.targets.shape == (40, 2)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("photos/none.png", "line 7, column 'photo': the image 'data/photos/none.png' does not exist"),
        ("photos", "line 7, column 'photo': the image 'data/photos' is not a regular file"),
        ("damaged.png", "line 7, column 'photo': data/damaged.png: cannot read this image"),
        ("https://example.invalid/a.png", "line 7, column 'photo': 'https://example.invalid/a.png' is a URL"),
    ],
)
def test_unreadable_image_is_named_with_its_row(cell, message):
    fit()
    Path("data/damaged.png").write_bytes(Path("data", PATHS[0]).read_bytes()[:100])
    write_csv(TABLE, photo=[*PATHS[:5], cell, *PATHS[6:]], label=LABELS)
    assert_error(run_cli("predict", "run", TABLE), 3, message)
    with pytest.raises(DataError, match=message):
        load_table()


def test_changed_image_prevents_reloading_the_split():
    fit(test=0.2)
    shutil.copy(f"data/{PATHS[0]}", f"data/{PATHS[1]}")
    assert_error(run_cli("eval", "run"), 3, "has changed since")


def test_empty_cell_is_skipped_except_in_predict(caplog):
    write_csv(TABLE, photo=["", "NA", "unlabeled.png", *PATHS[3:]], label=[*LABELS[:2], "", *LABELS[3:]])
    model = fit()
    assert "skipped 2 row(s) with no image in 'photo'" in caplog.text
    assert model.metrics["train"]["rows"] + model.metrics["validation"]["rows"] == model.evaluate(TABLE)["rows"] == 37
    with pytest.raises(DataError, match="line 2, column 'photo': the cell is empty"):
        model.predict(TABLE)


def test_file_names_without_files_are_excluded_beside_other_inputs():
    columns = {"photo": [f"moved/{name}" for name in NAMES], "label": LABELS}
    with pytest.raises(DataError, match=r"data/moved/bright/0\.png' does not exist, and 39 more"):
        load_table(columns | {"id": range(40)})
    assert load_table(columns | {"x": np.sin(range(40))}).encoder.schema.required_names == ["x"]


def test_second_image_column_is_refused_until_it_is_ignored():
    with pytest.raises(ConfigError, match=r"adding 'back' to data\.ignore"):
        load_table({"photo": PATHS, "back": PATHS[::-1], "label": LABELS})
    assert load_table(ignore=["back"]).encoder.schema.required_names == ["photo"]


def test_keep_copies_cells_across_chunks(monkeypatch):
    fit()
    enable_disk_cache(monkeypatch)
    assert [row["photo"] for row in run_cli("predict", "run", TABLE, "--keep", "photo").parse_csv()] == PATHS


@pytest.mark.parametrize("source", ["directory", "numeric table"])
def test_report_names_the_files_of_the_largest_errors(source):
    if source == "directory":
        shutil.copytree("data/photos/dark", "held_out/bright")
        shutil.copytree("data/photos/bright", "held_out/dark")
        fit(train="data/photos", target=None, validation="held_out")
        predictions = nntrain.load("run").predict("held_out")
        pairs = zip(predictions["file"], predictions["prediction"], strict=True)
        expected = [name for name, label in pairs if not name.startswith(label)]
    else:
        write_csv(TABLE, photo=PATHS, label=np.sin(range(40)))
        fit()
        expected = [PATHS[row] for row in get_file_row_indices(load_table().validation)]
    assert run_cli("report", "run").exit_code == 0
    page = Path("run/report.html").read_text()
    assert expected
    assert [name for name in expected if f">{name}<" not in page] == []
