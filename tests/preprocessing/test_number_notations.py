"""A number has the value that the user sees, in every notation and file format."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from nntrain.errors import DataError
from nntrain.io.migration import migrate_settings
from nntrain.preprocessing.column_types.registry import load_column


def make_lines(cells, name="x"):
    return [f"{name}\ty", *(f"{cell}\t{row}.5" for row, cell in enumerate(cells))]


NOTATIONS = [
    ("($68.66)|$1,200.50|$ -|-$3|$(4.00)|$-5", [-68.66, 1200.5, 0, -3, -4, -5]),
    ("12.5-|3|1,200.5-|\N{EN DASH}4", [-12.5, 3, -1200.5, -4]),
    ("USD 5.5|USD -3|(2 USD)|$7", [5.5, -3, -2, 7]),
    ("5,5 €|1.200,- €|3 €-|-2,5 EUR", [5.5, 1200, -3, -2.5]),
    ("1,630.5 sq ft|900 sq ft", [1630.5, 900]),
    ("R$ 1.200,50|R$ 3,00", [1200.5, 3]),
    ("Rs.50|Rs. 1,20,000.5", [50, 120_000.5]),
    ("$1,234|$999", [1234, 999]),
    ("1.28M|950k|2.1bn|12", [1.28e6, 950e3, 2.1e9, 12]),
    ("$1.2m|($950k)|$3B", [1.2e6, -950e3, 3e9]),
    ("1.2 million|3 billion|500 thousand", [1.2e6, 3e9, 5e5]),
    ("1.2K|950", [1200, 950]),
    ("1.5m|950000|2m", [1.5e6, 950e3, 2e6]),
    ("1.5m|1.8|2m", [1.5, 1.8, 2]),
    ("300K|295.5K", [300, 295.5]),
    ("12kg|7.5kg|8 kg", [12, 7.5, 8]),
    ("1 year|2 years", [1, 2]),
    ("30%|(5%)|0.2", [0.3, -0.05, 0.2]),
    ("48:51|1:02:03|58.3", [2931, 3723, 58.3]),
    ("3:45|1:23.456", [225, 83.456]),
    ("0:15:00|1:02:03", [900, 3723]),
    ("0 days 00:15:00|-1 days +23:45:00|1 day, 2:00:00|1.02:00:01", [900, -900, 93_600, 93_601]),
    ("1h 30m|45m|2 hours|30s|1 day|PT15M", [5400, 2700, 7200, 30, 86_400, 900]),
]


@pytest.mark.parametrize(("text", "expected"), NOTATIONS)
def test_notation_has_one_value_in_training_and_in_a_single_row(
    load_test_splits, read_inference_dataset, text, expected
):
    cells = text.split("|")
    splits = load_test_splits(make_lines(cells))
    assert splits.train.numeric[:, 0].tolist() == pytest.approx(expected)
    assert [read_inference_dataset(splits, {"x": cell}).numeric[0, 0] for cell in cells] == pytest.approx(expected)
    column = splits.encoder.columns[0]
    assert load_column(column.state_dict()) == column


def test_random_amounts_round_trip_in_every_sign_and_currency_style(load_test_splits):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=200) * 10.0 ** rng.integers(0, 8, 200)).round(2)
    for positive in ("{}", "£{}", "{} zł", "CHF {}", "{}kg"):
        for negative in ("({})", "-{}", "{}-"):
            cells = [positive.format(f"{abs(value):,.2f}") for value in values]
            cells = [negative.format(cell) if value < 0 else cell for cell, value in zip(cells, values, strict=True)]
            assert load_test_splits(make_lines(cells)).train.numeric[:, 0].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("salary", ["85K", "120K"], [85e3, 120e3]),
        ("temperature", ["300K", "295"], [300, 295]),
        ("hours_worked", ["7:30", "18:15"], [7.5, 18.25]),
        ("lap", ["17:30", "18:15"], [1050, 1095]),
    ],
)
def test_column_name_resolves_an_ambiguous_notation(load_test_splits, name, cells, expected):
    assert load_test_splits(make_lines(cells, name)).train.numeric[:, 0].tolist() == expected


def test_targets_and_weights_are_parsed_like_inputs(load_test_splits):
    splits = load_test_splits(["x,w,y", "1,50%,($1.5k)", "2,100%,$500.50", "3,25%,$1m"], weights="w")
    targets = splits.encoder.targets
    assert (splits.train.targets * targets.scale + targets.shift)[:, 0] == pytest.approx([-1500, 500.5, 1e6])
    assert splits.train.weights.tolist() == [0.5, 1, 0.25]


@pytest.mark.parametrize(
    ("training_cells", "value", "expected"),
    [
        (["10%", "90%"], 0.3, 0.3),
        (["0.1", "0.9"], "30%", 0.3),
        (["10.5", "90"], "($12.00)", -12),
        (["10.5", "9000"], "1.2k", 1200),
        (["1.5 million", "3 million"], "950k", 0.95),
        (["10 min", "45 min"], timedelta(hours=1), 60),
        (["0", "1"], "TRUE", 1),
        (["0", "1"], "no", 0),
    ],
)
def test_notation_may_change_at_prediction(load_test_splits, read_inference_dataset, training_cells, value, expected):
    dataset = read_inference_dataset(load_test_splits(make_lines(training_cells)), {"x": [value]})
    assert dataset.numeric[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("training_cells", "cell"), [(["$1", "$2"], "€1"), (["1.5m", "2m"], "2k"), (["1", "2"], "2m"), (["1", "2"], "yes")]
)
def test_value_in_another_unit_is_an_error(load_test_splits, read_inference_dataset, training_cells, cell):
    with pytest.raises(DataError, match=f"'{cell}' is not a number"):
        read_inference_dataset(load_test_splits(make_lines(training_cells)), {"x": cell})


@pytest.fixture
def duration_path(tmp_path):
    path = tmp_path / "durations.parquet"
    pd.DataFrame({"x": pd.to_timedelta([60, 7200], "s").as_unit("ns"), "y": [0.5, 1.5]}).to_parquet(path)
    return path


@pytest.mark.parametrize(
    "source",
    [
        pa.table({"x": pa.array([900_000, None], pa.duration("ms"))}),
        pd.DataFrame({"x": pd.to_timedelta([900, None], "s").as_unit("us")}),
        {"x": np.array([15, "NaT"], "m8[m]")},
        {"x": [timedelta(minutes=15), None]},
        {"x": [pd.Timedelta(minutes=15), pd.NaT]},
        {"x": ["0:15:00", ""]},
        {"x": ["0 days 00:15:00", "NaT"]},
        {"x": [900, None]},
    ],
)
def test_duration_is_seconds_in_every_source(load_test_splits, read_inference_dataset, duration_path, source):
    mean_seconds = 3630
    assert read_inference_dataset(load_test_splits(duration_path), source).numeric[:, 0].tolist() == [900, mean_seconds]


def test_format_1_settings_keep_percentages_durations_codes_and_labels(load_test_splits, duration_path):
    settings = migrate_settings({"data": {"scaling": "none"}}, 1)["data"]
    lines = ["rate,zip,zone,y", "30%,02134,3,0.5", "40%,98125,3.0,1.5", "5%,10001,4,2.5"]
    splits = load_test_splits(lines, columns={"zone": "category"}, **settings)
    assert splits.train.numeric.tolist() == [[30, 2134], [40, 98125], [5, 10001]]
    assert splits.encoder.columns[2].categories == ("3", "3.0", "4")
    assert load_test_splits(duration_path, **settings).train.numeric[:, 0].tolist() == [60e9, 7200e9]
