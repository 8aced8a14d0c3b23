"""Quantities never become categories or classes, codes never become numbers, and equal labels match."""

import uuid

import numpy as np
import pandas as pd
import pytest

from nntrain.data.training_data import load_raw_dataset
from nntrain.errors import ConfigError, DataError
from nntrain.io.read_options import ColumnRoles, ReadOptions
from nntrain.preprocessing.task_inference import AmbiguousTaskError
from nntrain.preprocessing.vocabulary import UNKNOWN_CODE, Vocabulary

ROW_COUNT = 200


def make_cells(*templates):
    """Fill each of `templates` in turn with the random integers a (10 to 99), b (1 to 9) and c (1000 to 9999)."""
    numbers = np.random.default_rng(0).integers([10, 1, 1000], [100, 10, 10_000], (ROW_COUNT, 3)).tolist()
    return [templates[row % len(templates)].format(a=a, b=b, c=c) for row, (a, b, c) in enumerate(numbers)]


def load_columns(source):
    return load_raw_dataset(source, ReadOptions(), ColumnRoles(["y"]))


def infer_kind(cells, name="x"):
    numbers = np.random.default_rng(0).normal(size=(2, len(cells)))
    return load_columns({name: cells, "other": numbers[0], "y": numbers[1]}).column_summaries[0].kind


@pytest.mark.parametrize(
    "templates",
    [
        ("<0.5", "{b}.{a}"),
        ("ND", "ND", "ND", "{b}.{a}"),
        ("{b}-{a}",),
        ("{b}/{a}",),
        ("5'{b}\"", "6'{b}\""),
        ("{a} kg", "{a} lb"),
        ("{a}m", "{b}km"),
        ("${c}", "€{c}"),
        ("{b}.{b} ± 0.{a}",),
        ("approx. {c}",),
        ("{c}*", "{c}"),
        ("{c}x{a}",),
        ("R {a}.{a}",),
    ],
)
def test_unparsed_quantities_are_an_error_as_input_and_as_target(templates):
    cells = make_cells(*templates)
    with pytest.raises(DataError, match=r"column 'x': .* is not a number.*category in data\.columns"):
        infer_kind(cells)
    with pytest.raises(DataError, match=r"column 'y': .* is not a number.*data\.task to classification"):
        load_columns({"x": np.linspace(0, 1, ROW_COUNT), "y": cells})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (make_cells("{b}0-{b}4", "{b}5-{b}9", "100+"), "category"),
        (["0", "1", "2"] * 60 + ["3+"] * 2, "category"),
        (make_cells("{b} years", "< 1 year", "10+ years"), "category"),
        (make_cells("A{a}"), "category"),
        (make_cells("{b}A", "{b}C", "{b}F"), "category"),
        (make_cells("3G", "4G"), "category"),
        (make_cells("3B", "4B", "5B"), "category"),
        (make_cells("1.{b}.0", "2.{b}.1"), "category"),
        (make_cells("{c}", "{c}", "PC {c}"), "excluded"),
        (make_cells("(5{a}) 555-{c}", "+44 20 {c} {c}"), "excluded"),
        (make_cells("555-{c}"), "excluded"),
        (make_cells("{c} Main St"), "excluded"),
        ([str(uuid.uuid5(uuid.NAMESPACE_OID, str(row))) for row in range(ROW_COUNT)], "excluded"),
    ],
)
def test_bands_codes_and_identifiers_need_no_setting(cells, expected):
    assert infer_kind(cells) == expected


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", make_cells("0{b}134", "9{b}125"), "category"),
        ("x", [98125, 98004, 10001, 60614, 73307, 30302] * 20, "category"),
        ("Zip Code", [501, 2134, 98125] * 5, "category"),
        ("zip_code", make_cells("0{b}7xx"), "category"),
        ("icd9", make_cells("250.0{b}"), "category"),
        ("mcc", make_cells("0.{c}"), "number"),
        ("statusCode", [200.0, 404.0, 500.0, None] * 5, "category"),
        ("x", pd.Series(make_cells("{b}")), "category"),
        ("x", pd.Series(make_cells("{b}"), dtype=object), "category"),
        ("x", pd.Categorical([1.5, 2.5, 4] * 5), "category"),
        ("x", pd.Series(make_cells("{b}.{a}")), "number"),
        ("x", pd.Series(make_cells("{c}")), "number"),
        ("x", pd.Series(make_cells("{b}", "?")), "number"),
        ("x", make_cells("{b}"), "number"),
        ("x", make_cells("00{c}"), "number"),
        ("x", [30_000, 45_000, 52_500, 61_000, 75_000] * 20, "number"),
        ("x", list(range(45_322, 45_392, 7)) * 20, "number"),
        ("month", make_cells("0{b}"), "number"),
        ("lines_of_code", make_cells("{a}"), "number"),
        ("gdp_per_capita", [48125, 38004, 10001, 60614, 73307, 30302] * 20, "number"),
        ("has_zip", [0, 1] * 5, "number"),
    ],
)
def test_numbers_are_categories_only_if_they_look_like_codes(name, cells, expected):
    assert infer_kind(pd.Series(cells) if isinstance(cells, pd.Categorical) else cells, name) == expected


def test_parquet_file_keeps_its_types(tmp_path):
    codes = [1, 2, 30] * 4
    frame = pd.DataFrame({"text": map(str, codes), "level": pd.Categorical(codes), "n": codes})
    frame.assign(y=frame["text"]).to_parquet(tmp_path / "table.parquet")
    schema = load_columns(tmp_path / "table.parquet").schema
    assert [column.kind for column in schema.columns] == ["category", "category", "number"]
    assert schema.targets[0].categories == ("1", "2", "30")


@pytest.mark.parametrize(
    ("categories", "labels", "expected"),
    [
        (("1", "2", "3"), ["3.00", "3,0", "+3", "03", "3.0E0", "30"], [2, 2, 2, 2, 2, UNKNOWN_CODE]),
        (("0.50", "2.5", "3.0"), ["0.5", "2.50", "3", "50%"], [0, 1, 2, 0]),
        (("00501", "02134", "98125"), ["501", "2134.0"], [0, 1]),
        (("007", "7", "8"), ["007", "7", "7.0", "07"], [0, 1, 1, UNKNOWN_CODE]),
        (("0", "1"), ["True", "no", "1.00"], [1, 0, 1]),
        (("No", "Yes"), ["0", "TRUE"], [0, 1]),
        (("1", "2", str(10**30)), [str(10**30 + 1), "true"], [UNKNOWN_CODE] * 2),
    ],
)
def test_equal_values_match_a_category(categories, labels, expected):
    assert Vocabulary(categories).lookup_codes(labels).tolist() == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["3", "3.0", "3.00", "4"], [0, 0, 0, 1]),
        (["0", "1", "False", "TRUE", "True"], [0, 1, 0, 1, 1]),
        (["007", "7", "7.1", "7.10"], [0, 1, 2, 3]),
    ],
)
def test_equal_training_labels_are_one_category_and_one_class(load_test_splits, labels, expected):
    lines = ["x,y", *(f"{label},{label}" for label in labels)]
    train = load_test_splits(lines, columns={"x": "category"}, task="classification").train
    assert train.category_codes[:, 0].tolist() == expected
    assert train.targets[:, 0].tolist() == expected


def infer_image_task(labels):
    return load_columns((np.zeros((len(labels), 2, 2), np.uint8), np.array(labels))).task


def test_integer_targets_of_images_are_classes_only_if_they_are_indices_or_few():
    rng = np.random.default_rng(0)
    assert infer_image_task(rng.integers(100, 5000, 40)) == "regression"
    assert infer_image_task(rng.integers(100, 400, 1000)) == "regression"
    assert infer_image_task(np.arange(600) % 200) == "classification"
    assert infer_image_task([3, 50, 800] * 4) == "classification"
    assert infer_image_task([str(1000 + 7 * (row % 40)) for row in range(400)]) == "classification"
    with pytest.raises(AmbiguousTaskError):
        infer_image_task([1000 + 7 * (row % 40) for row in range(400)])


def test_text_target_with_nearly_as_many_classes_as_rows_is_an_error():
    with pytest.raises(ConfigError, match="'y' has 30 distinct values in 40 rows, such as 'name 0'"):
        load_columns({"x": np.linspace(0, 1, 40), "y": [f"name {row % 30}" for row in range(40)]})
