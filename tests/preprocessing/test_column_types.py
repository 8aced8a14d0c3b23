"""Inference, parsing, stored state and display of the number, date and category column types."""

from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nntrain.errors import DataError
from nntrain.preprocessing.column_types.base import SpecialValue
from nntrain.preprocessing.column_types.category import CategoryColumn
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.column_types.registry import load_column

deterministic_settings = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=60
)


def make_lines(cells, separator="\t"):
    """Return the lines of a table with `cells` in the column x, and a binary target y."""
    return [f"x{separator}y", *(f"{cell}{separator}{'ab'[row % 2]}" for row, cell in enumerate(cells))]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "-2,25", "3"], [1.5, -2.25, 3]),
        (["1,234.5", "12,34,567", "7"], [1234.5, 1234567, 7]),
        (["1.234,5", "2.000", "7"], [1234.5, 2000, 7]),
        (["1\xa0234,5", "\u22122", "1\u202f000"], [1234.5, -2, 1000]),
        (["1'234.5", "+2", "1E3"], [1234.5, 2, 1000]),
        (["$1,234.50", "-$2.25", "$7"], [1234.5, -2.25, 7]),
        (["12%", "7.5 %", "100%"], [0.12, 0.075, 1]),
        (["12,5 kg", "7 kg", "8 kg"], [12.5, 7, 8]),
        (["\uff11\uff12", "1.125", "2"], [12, 1.125, 2]),
    ],
)
def test_numbers_are_parsed_with_separators_currencies_and_units(load_test_splits, cells, expected):
    assert load_test_splits(make_lines(cells)).train.numeric[:, 0].tolist() == expected


@deterministic_settings
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=30),
    st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), (" ", ","), ("'", ".")]),
)
def test_numbers_round_trip_in_every_locale_format(load_test_splits, cents, marks):
    thousands_separator, decimal_mark = marks
    values = [amount / 100 for amount in [*cents, 150]]
    cells = [f"{value:,.2f}".translate({ord(","): thousands_separator, ord("."): decimal_mark}) for value in values]
    assert load_test_splits(make_lines(cells)).train.numeric[:, 0].tolist() == values


def test_ambiguous_decimal_mark_is_resolved_from_other_columns(load_test_splits):
    assert load_test_splits(["n;x;y", "1.349;0,5;a", "985;1,5;b"]).train.numeric[:, 0].tolist() == [1349, 985]
    assert load_test_splits(["n;x;y", "1,349;0.5;a", "985;1.5;b"]).train.numeric[:, 0].tolist() == [1349, 985]


@pytest.mark.parametrize("cell", ["1,349", "1.349"])
def test_ambiguous_decimal_mark_without_other_columns_is_an_error(load_test_splits, cell):
    with pytest.raises(DataError, match=r"is ambiguous.*data\.decimal"):
        load_test_splits(make_lines([cell, "985"], ";"))


def test_prediction_file_may_use_another_decimal_mark_but_not_another_unit(load_test_splits, read_inference_dataset):
    splits = load_test_splits(["a,b,y", "1.5,2.125,p", "2.5,3.5,q"])
    assert read_inference_dataset(splits, ["a;b", "1,5;2,125"]).numeric.tolist() == [[1.5, 2.125]]
    with pytest.raises(DataError, match="'2 lb' is not a number"):
        read_inference_dataset(splits, ["a,b", "1.5,2 lb"])


def test_missing_numbers_are_imputed_and_get_an_indicator(load_test_splits):
    splits = load_test_splits(make_lines(["1", "?", "NA", "", "-200,0", "#DIV/0!", "3"]), missing=["-200"])
    assert splits.train.numeric.tolist() == [[1, 0], *[[2, 1]] * 5, [3, 0]]
    assert splits.encoder.feature_names == ["x", "x (missing)"]


def test_infinite_number_error_gives_line_and_column(load_test_splits, read_inference_dataset):
    with pytest.raises(DataError, match="line 3, column 'x': 'inf' is not finite"):
        load_test_splits(make_lines(["1", "inf", "2"]))
    splits = load_test_splits(make_lines(["1", "2"]))
    with pytest.raises(DataError, match="line 3, column 'x': '-inf' is not finite"):
        read_inference_dataset(splits, ["x", "1", "-inf"])


def test_out_of_range_numbers_stay_finite_and_are_counted_in_a_warning(
    load_test_splits, read_inference_dataset, caplog
):
    dataset = read_inference_dataset(load_test_splits(make_lines(["1", "2"])), ["x", "2.5", "1e300", "-40"])
    assert np.isfinite(dataset.numeric.astype(np.float32)).all()
    assert "2 cell(s) are far outside the training range" in caplog.text


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y"],
)
@pytest.mark.parametrize("time_format", ["", " %H:%M", " %I:%M:%S %p", " %H:%M:%S%z"])
def test_dates_are_parsed_to_unix_time(load_test_splits, date_format, time_format):
    hour, minute = (13, 45) if time_format else (0, 0)
    datetimes = [datetime(2024, 1, day, hour, minute, tzinfo=UTC) for day in (2, 31)]
    features = load_test_splits(
        make_lines([value.strftime(date_format + time_format) for value in datetimes])
    ).train.numeric
    assert features[:, 0].tolist() == [value.timestamp() for value in datetimes]
    assert features.shape[1] == (7 if time_format else 5)


def test_arrow_cast_of_iso_dates_matches_the_python_parser(load_test_splits, read_inference_dataset):
    cells = [f"2021-03-{1 + row % 28:02}T{row % 24:02}:30:00+02:00" for row in range(1500)]
    splits = load_test_splits(make_lines(cells))
    np.testing.assert_array_equal(read_inference_dataset(splits, ["x", *cells[:9]]).numeric, splits.train.numeric[:9])


def test_dates_and_times_are_encoded_as_cyclic_features(load_test_splits):
    weekly_features = load_test_splits(make_lines(["2024-01-01", "2024-01-08"])).train.numeric[:, 3:5]
    np.testing.assert_allclose(weekly_features[0], weekly_features[1], atol=1e-6)
    np.testing.assert_allclose(
        load_test_splits(make_lines(["06.00.00", "18:00"])).train.numeric, [[1, 0], [-1, 0]], atol=1e-6
    )


@pytest.mark.parametrize(("first", "second"), [("45322", "45323"), ("20240131", "20240201")])
def test_integers_are_inferred_as_dates_if_the_column_name_indicates_a_date(load_test_splits, first, second):
    splits = load_test_splits(["order_date,price,y", f"{first},{first},a", f"{second},{second},b"])
    assert [column.kind for column in splits.encoder.columns] == ["date", "number"]
    assert splits.train.numeric[0, 0] == datetime(2024, 1, 31, tzinfo=UTC).timestamp()


def test_invalid_date_error_gives_line_and_column(load_test_splits):
    with pytest.raises(DataError, match="line 7, column 'x': '2024-02-30' is not a date"):
        load_test_splits(make_lines([f"2024-02-{day}" for day in range(25, 31)]))


def test_boolean_spellings_are_merged_into_two_categories(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines(["Yes", "no", "YES", "N"]))
    assert splits.column_summaries[0].kind == "yes/no"
    codes = splits.train.category_codes[:, 0].tolist()
    yes_code, no_code = codes[:2]
    assert yes_code != no_code
    assert codes == [yes_code, no_code, yes_code, no_code]
    assert read_inference_dataset(splits, {"x": [True, False]}).category_codes[:, 0].tolist() == [yes_code, no_code]


def test_low_cardinality_mix_of_numbers_and_strings_is_categorical(load_test_splits):
    splits = load_test_splits(make_lines(["2", "3", "4", "5more"] * 5))
    assert splits.encoder.columns[0].categories == ("2", "3", "4", "5more")


def test_categories_are_unicode_normalized_and_include_the_missing_value(load_test_splits):
    assert load_test_splits(make_lines(["é", "e\u0301", "?", "None"])).encoder.columns[0].categories == (
        "",
        "None",
        "é",
    )


def test_empty_and_constant_columns_are_excluded(load_test_splits):
    splits = load_test_splits(["empty,site,year,x,y", ",lab,2024,1.5,a", ",lab,2024,2.5,b"])
    assert splits.spec.ignore == ["empty", "site", "year"]


@pytest.mark.parametrize(
    ("column", "state"),
    [
        (NumberColumn(""), {"name": "", "kind": "number"}),
        (
            NumberColumn("x", decimal_mark=",", has_thousands_separator=True, unit="kg"),
            {"name": "x", "kind": "number", "decimal": ",", "thousands": True, "unit": "kg"},
        ),
        (
            DateColumn("x", date_order="day_first", components=("trend", "year")),
            {"name": "x", "kind": "date", "date_order": "day_first", "parts": ["trend", "year"]},
        ),
        (CategoryColumn("x", categories=("", "a")), {"name": "x", "kind": "category", "values": ["", "a"]}),
    ],
)
def test_column_state_round_trips_with_the_stored_keys(column, state):
    assert column.state_dict() == state
    assert load_column(state) == column


def test_loading_an_unregistered_column_type_is_an_error():
    with pytest.raises(DataError, match=r"unknown column type 'audio'.*number, date, category"):
        load_column({"name": "x", "kind": "audio"})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "1.23456789", "123456.7", ""], ["0", "1.2346", "123,457", SpecialValue.MISSING]),
        (["2024-01-31", "2024-03-01", ""], ["2024-01-31", "2024-03-01", ""]),
        (["2024-01-31 13:45", "2024-03-01 00:00"], ["2024-01-31 13:45", "2024-03-01 00:00"]),
        (["06:00", "18:00"], ["", ""]),
        (["red", "blue", "NA"], ["red", "blue", SpecialValue.MISSING]),
    ],
)
def test_format_column_returns_values_in_original_units(load_test_splits, cells, expected):
    splits = load_test_splits(make_lines(cells), scaling="standard")
    assert splits.encoder.format_column(splits.train, 0) == expected


def test_format_column_distinguishes_an_unseen_category_from_the_label_unseen(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines(["unseen", "red"]))
    known, unknown = splits.encoder.format_column(read_inference_dataset(splits, ["x", "unseen", "green"]), 0)
    assert not isinstance(known, SpecialValue)
    assert unknown is SpecialValue.UNSEEN
