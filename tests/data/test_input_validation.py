"""Data loading handles common data quality problems: unseen categories, ambiguous values and malformed rows."""

import numpy as np
import pytest

from nntrain.errors import ConfigError, DataError
from nntrain.preprocessing.column_types.category import HIGH_CARDINALITY

CSV_LINES = ["mass,color,y", "1.5,red,cat", "2.5,blue,dog", "3.5,red,dog", "4.5,blue,cat"]


def test_unseen_categories_are_encoded_as_minus_one_with_one_warning(load_test_splits, read_inference_dataset, caplog):
    dataset = read_inference_dataset(
        load_test_splits(CSV_LINES), ["mass,color", "2,green", "2,red", "2,pink", "2,green"]
    )
    assert dataset.category_codes[:, 0].tolist() == [-1, 1, -1, -1]
    assert len(caplog.messages) == 1
    assert "3 in 'color'" in caplog.text


def test_inference_matches_columns_by_name_without_target(load_test_splits, read_inference_dataset):
    dataset = read_inference_dataset(load_test_splits(CSV_LINES), ["extra,COLOR,Mass", "x,red,2"])
    assert dataset.numeric.tolist() == [[2]]
    assert dataset.category_codes.tolist() == [[1]]


def test_missing_input_column_error_reports_column_name(load_test_splits, read_inference_dataset):
    with pytest.raises(DataError, match="has no column 'color'"):
        read_inference_dataset(load_test_splits(CSV_LINES), ["mass,y", "2,cat"])


@pytest.mark.parametrize("scaling", ["standard", "robust", "asinh"])
def test_validation_rows_do_not_leak_into_scaler_or_vocabulary(load_test_splits, scaling):
    rows = [f"{row * 0.37:.2f},{'ab'[row % 2]},{row * row % 7 + 0.5}" for row in range(50)]
    original = load_test_splits(["x,kind,y", *rows], validation=0.2, scaling=scaling)
    validation_indices = original.validation.row_indices
    rows[validation_indices[0]] = "1e9,new,1e9"
    rows[validation_indices[1]] = ",,0.5"
    perturbed = load_test_splits(["x,kind,y", *rows], validation=0.2, scaling=scaling)
    np.testing.assert_equal(perturbed.encoder.state_dict(), original.encoder.state_dict())


def test_split_of_class_sorted_file_is_stratified(load_test_splits):
    splits = load_test_splits(
        ["x,y", *(f"{row}.5,{'a' if row < 80 else 'b'}" for row in range(100))], validation=0.2, test=0.1
    )
    class_counts = [
        np.bincount(dataset.targets[dataset.row_indices, 0].astype(int)).tolist()
        for dataset in (splits.validation, splits.test)
    ]
    assert class_counts == [[16, 4], [8, 2]]


def test_class_labels_preserve_source_text(load_test_splits):
    splits = load_test_splits(["x,y", *(f"{row}.5,{label}" for row, label in enumerate(["01", "1", "no"] * 3))])
    assert splits.encoder.targets.classes == (("01", "1", "no"),)


def test_ambiguous_na_label_requires_classes_or_missing_setting(load_test_splits):
    lines = ["x,y", "0.5,EU", "1.5,NA", "2.5,AS", "3.5,EU"]
    with pytest.raises(DataError, match=r"line 3.*data\.missing.*data\.classes"):
        load_test_splits(lines)
    assert load_test_splits(lines, classes=["NA", "EU", "AS"]).train.targets[:, 0].tolist() == [1, 0, 2, 1]
    assert load_test_splits(lines, missing=["NA"]).train.row_indices.tolist() == [0, 2, 3]


def test_labels_differing_only_in_case_require_classes_setting(load_test_splits):
    lines = ["x,y", "0.5,AA", "1.5,Aa", "2.5,aa", "3.5,AA"]
    with pytest.raises(DataError, match=r"data\.classes"):
        load_test_splits(lines)
    assert load_test_splits(lines, classes=["AA", "Aa", "aa"]).train.targets[:, 0].tolist() == [0, 1, 2, 0]


def test_label_with_trailing_dot_error_suggests_relabel(load_test_splits, read_inference_dataset):
    splits = load_test_splits(CSV_LINES)
    dotted_lines = ["mass,color,y", "2,red,dog.", "3,red,cat."]
    with pytest.raises(DataError, match=r"ends in a dot.*data\.relabel"):
        read_inference_dataset(splits, dotted_lines, with_targets=True)
    relabeled = read_inference_dataset(splits, dotted_lines, with_targets=True, relabel={"dog.": "dog", "cat.": "cat"})
    assert relabeled.targets[:, 0].tolist() == [1, 0]


def test_column_names_differing_only_in_case_are_distinct(load_test_splits, read_inference_dataset):
    splits = load_test_splits(["t,T,y", "1.5,20.5,a", "2.5,30.5,b"])
    assert read_inference_dataset(splits, ["T,t", "25,2"]).numeric.tolist() == [[2, 25]]
    with pytest.raises(DataError, match="has no column 't'"):
        read_inference_dataset(splits, ["T,other", "25,2"])
    with pytest.raises(ConfigError, match="did you mean 'ab' or 'AB'"):
        load_test_splits(["ab,AB,y", "1.5,20.5,a", "2.5,30.5,b"], ignore=["Ab"])


def test_rows_with_missing_target_are_dropped_and_counted(load_test_splits, caplog):
    assert load_test_splits([*CSV_LINES, "9.5,green,"]).train.row_indices.tolist() == [0, 1, 2, 3]
    assert "skipped 1 row(s) with no value for 'y'" in caplog.text


def test_non_numeric_cell_error_reports_line_and_column(load_test_splits):
    lines = ["mass,y", *(f"{row % 997}.25,{row % 2}" for row in range(50_000))]
    lines[31_234] = '"12,5 kg",1'
    with pytest.raises(DataError, match="line 31235, column 'mass': '12,5 kg' is not a number"):
        load_test_splits(lines)


def test_mixed_decimal_separators_require_decimal_setting(load_test_splits):
    lines = ["x;y", "2,5;a", "2.967;b", "3,25;a"]
    with pytest.raises(DataError, match=r"line 3.*'2\.967'.*data\.decimal"):
        load_test_splits(lines)
    assert load_test_splits(lines, decimal="comma").train.numeric[:, 0].tolist() == [2.5, 2967, 3.25]


def test_inference_uses_decimal_separator_from_training(load_test_splits, read_inference_dataset):
    splits = load_test_splits(["x;y", "2,5;a", "2.967;b", "1.003,25;a"])
    assert read_inference_dataset(splits, ["x", "2.967"]).numeric.tolist() == [[2967]]
    assert read_inference_dataset(splits, ["x", "2,967"]).numeric.tolist() == [[2.967]]


def test_inference_uses_date_order_from_training(load_test_splits, read_inference_dataset):
    with pytest.raises(DataError, match=r"'03/04/2020'.*data\.date_order"):
        load_test_splits(["day,y", "03/04/2020,a", "05/04/2020,b"])
    for unambiguous_date, expected_date in (("25/04/2020", "2020-04-03"), ("04/25/2020", "2020-03-04")):
        splits = load_test_splits(["day,y", "03/04/2020,a", f"{unambiguous_date},b"])
        expected_seconds = np.datetime64(expected_date, "s").astype(float)
        assert read_inference_dataset(splits, ["day", "03/04/2020"]).numeric[0, 0] == expected_seconds


@pytest.mark.parametrize(
    ("malformed_line", "message"),
    [
        ("2.5,blue", "line 3 has 2 cell"),
        ("2.5,blue,dog,extra", "line 3 has 4 cell"),
        ('2.5,blue,"dog', "line 3 opens a quote"),
    ],
)
@pytest.mark.parametrize("next_line", ["3.5,red,dog", '3.5,red,"dog"'])
def test_malformed_row_error_reports_line_number(load_test_splits, malformed_line, message, next_line):
    with pytest.raises(DataError, match=message):
        load_test_splits([*CSV_LINES[:2], malformed_line, next_line, *CSV_LINES[1:]])


def test_unterminated_quote_in_last_row_reports_line_number(load_test_splits):
    with pytest.raises(DataError, match="line 6 opens a quote"):
        load_test_splits("\n".join([*CSV_LINES, '2.5,blue,"dog']))


def test_identifier_columns_are_excluded_unless_explicitly_typed_or_only_input(load_test_splits, caplog):
    caplog.set_level("INFO", "nntrain")
    lines = [
        "n,customer,CustomerID,x,y",
        *(f"{row},C{row * 7},{row * 13 + 500},{row % 5}.5,{row % 2}" for row in range(30)),
    ]
    assert load_test_splits(lines).encoder.schema.input_names == ["x"]
    assert f"'n' (a row number), 'customer' ({HIGH_CARDINALITY}), 'CustomerID' (an identifier)" in caplog.text
    assert load_test_splits(lines, columns={"n": "number"}).encoder.schema.input_names == ["n", "x"]
    assert load_test_splits(lines, ignore=["customer", "CustomerID", "x"]).encoder.schema.input_names == ["n"]
