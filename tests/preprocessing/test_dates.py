"""A date has the value that its file shows, in training and in prediction, and in every format."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from nntrain.config.data import DataSpec
from nntrain.data.inference_data import read_batches
from nntrain.errors import DataError
from nntrain.io import csv_reader
from nntrain.io.migration import migrate_settings
from nntrain.preprocessing import chunk_parsers
from nntrain.preprocessing.column_types.date import DateColumn

ORDINARY_DATES = [f"2021-{month:02}-{day}" for month in range(1, 13) for day in (13, 24)]
BERLIN = ZoneInfo("Europe/Berlin")


def make_lines(cells, name="x"):
    return [f"{name},y", *(f"{cell},{row + 0.5}" for row, cell in enumerate(cells))]


def to_seconds(*iso_dates):
    return np.array(iso_dates, "M8[s]").astype(float).tolist()


def get_trend(dataset):
    return dataset.numeric[:, 0].tolist()


@pytest.fixture
def write_parquet(tmp_path):
    def write_parquet(values, **options):
        path = tmp_path / "dates.parquet"
        pyarrow.parquet.write_table(pa.table({"x": values, "y": np.arange(len(values)) + 0.5}), path, **options)
        return path

    return write_parquet


@pytest.mark.parametrize(
    "zero_date", ["0000-00-00", "0000-00-00 00:00:00", "00/00/0000", "00.00.00", "00/01/1900", "1/0/1900", "00000000"]
)
@pytest.mark.parametrize("zero_count", [1, 200])
def test_zero_date_is_missing(load_test_splits, zero_date, zero_count):
    splits = load_test_splits(make_lines([*ORDINARY_DATES, *[zero_date] * zero_count]))
    assert splits.encoder.feature_names[-1] == "x (trend) (missing)"
    assert splits.train.numeric[:, -1].tolist() == [0] * 24 + [1] * zero_count
    assert get_trend(splits.train)[:24] == to_seconds(*ORDINARY_DATES)


def test_integer_dates_may_contain_zeros_and_sentinels(load_test_splits):
    splits = load_test_splits(make_lines([20210113, 0, 20210524, 99991231], "end_date"))
    assert splits.column_summaries[0].detail == "sentinel 9999-12-31, 1 missing"


@pytest.mark.parametrize("sentinel", ["9999-12-31", "9999-12-31 23:59:59", "2099-12-31", "1900-01-01", "0001-01-01"])
def test_sentinel_is_an_indicator_and_does_not_stretch_the_trend(load_test_splits, read_inference_dataset, sentinel):
    splits = load_test_splits(make_lines([*ORDINARY_DATES, *[sentinel] * 30]))
    edge = "2021-12-25" if sentinel > "2021" else "2021-01-12"
    assert get_trend(splits.train) == to_seconds(*ORDINARY_DATES, *[edge] * 30)
    assert splits.train.numeric[:, 5:].tolist() == [[0]] * 24 + [[1]] * 30
    assert splits.encoder.format_column(splits.train, 0)[23:25] == ["2021-12-24", sentinel[:10]]
    dataset = read_inference_dataset(splits, {"x": [sentinel, "2031-01-01"]})
    assert get_trend(dataset) == to_seconds(edge, "2031-01-01")
    assert dataset.numeric[:, 5].tolist() == [1, 0]


@pytest.mark.parametrize(
    "cells",
    [
        [*ORDINARY_DATES, "1940-06-17"],
        [*ORDINARY_DATES, "2025-12-31"],
        [f"{year}-01-01" for year in (1900, 1950, 1990, 2000, 2010, 2020)],
        [f"{year}-05-17" for year in range(1600, 1900, 20)],
    ],
)
def test_remote_ordinary_date_is_not_a_sentinel(load_test_splits, cells):
    assert get_trend(load_test_splits(make_lines(cells)).train) == to_seconds(*cells)


@pytest.mark.parametrize("value", [datetime(9999, 12, 31), datetime(1500, 3, 4), datetime(2021, 3, 4, 5, 6, 7)])
def test_date_is_equal_in_every_source(load_test_splits, read_inference_dataset, write_parquet, value):
    splits = load_test_splits(make_lines(ORDINARY_DATES), sentinel_dates="keep")
    column = pa.array([value], pa.timestamp("us"))
    sources = [
        ["x", value.isoformat()],
        write_parquet(column, use_deprecated_int96_timestamps=True, store_schema=False),
        pa.table({"x": column.cast(pa.timestamp("ms"))}),
        pd.DataFrame({"x": [value]}),
        {"x": np.array([value], "M8[s]")},
        {"x": [np.datetime64(value)]},
        {"x": value},
    ]
    for source in sources:
        assert get_trend(read_inference_dataset(splits, source)) == to_seconds(value.isoformat())


def test_sentinel_unseen_in_training_is_missing(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines([*ORDINARY_DATES, "0000-00-00"]))
    sentinels = ["9999-12-31 23:59:59", "2099-12-31", "1970-01-01", "1899-12-30", "1753-01-01", "0001-01-01"]
    dataset = read_inference_dataset(splits, {"x": [*sentinels, "2035-01-01", "1970-01-02"]})
    assert dataset.numeric[:, -1].tolist() == [1] * 6 + [0] * 2


def test_usual_sentinel_near_the_training_dates_is_a_date(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines([f"{year}-05-17" for year in range(1975, 2000)]))
    assert get_trend(read_inference_dataset(splits, {"x": ["1970-01-01"]})) == to_seconds("1970-01-01")


@pytest.mark.parametrize("pattern", ["%b-%y", "%B '%y"])
def test_month_with_two_digit_year_is_a_date(load_test_splits, pattern):
    months = pd.date_range("1997-01-01", periods=80, freq="MS")
    assert get_trend(load_test_splits(make_lines(months.strftime(pattern))).train) == to_seconds(*months)


def test_iso_week_is_its_monday(load_test_splits):
    mondays = pd.date_range("2019-12-23", periods=60, freq="7D")
    assert get_trend(load_test_splits(make_lines(mondays.strftime("%G-W%V"))).train) == to_seconds(*mondays)


def test_day_without_year_is_not_a_month(load_test_splits):
    days = pd.date_range("2021-01-01", periods=60).strftime("%b-%d").tolist()
    assert load_test_splits(make_lines(days * 3)).encoder.columns[0].kind == "category"


def test_nanosecond_limits_are_sentinels(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines([*ORDINARY_DATES, "0001-01-01", "9999-12-31"]))
    dataset = read_inference_dataset(splits, pd.DataFrame({"x": [pd.Timestamp.min, pd.Timestamp.max]}))
    assert dataset.numeric[:, 5:].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%b/%Y:%H:%M:%S +0100",
        "%a %b %e %H:%M:%S %Y",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%Y%m%dT%H%M%SZ",
        "%Y-%m-%dT%H:%M+01:00[Europe/Berlin]",
        "%a %m/%d/%Y %I %p",
        "%b-%d-%y %H:%M",
        "%Y-%b-%d %H:%M",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_log_and_locale_spellings_are_dates(load_test_splits, spelling):
    times = [datetime(2024, 1, day, 15) for day in (2, 31)]
    lines = make_lines([f'"{time:{spelling}}"' for time in times])
    assert get_trend(load_test_splits(lines).train) == to_seconds(*times)


def test_date_in_missing_setting_applies_to_typed_and_long_columns(load_test_splits, write_parquet):
    cells = [*ORDINARY_DATES * 50, "2030-06-06"]
    for content in (make_lines(cells), write_parquet([date.fromisoformat(cell) for cell in cells])):
        assert load_test_splits(content, missing=["2030-06-06"]).column_summaries[0].detail == "1 missing"


@pytest.mark.parametrize(
    ("name", "first_year", "last_year"),
    [
        ("x", 1945, 1999),
        ("x", 1938, 2006),
        ("x", 1950, 1965),
        ("x", 2010, 2024),
        ("x", 2024, 2045),
        ("dob", 1920, 1960),
    ],
)
def test_century_is_inferred_from_the_column_and_stored(
    load_test_splits, read_inference_dataset, name, first_year, last_year
):
    years = range(first_year, last_year + 1)
    splits = load_test_splits(make_lines([f"15/06/{year % 100:02}" for year in years], name))
    assert get_trend(splits.train) == to_seconds(*(f"{year}-06-15" for year in years))
    (column,) = splits.encoder.columns
    assert DateColumn.from_state_dict(column.state_dict()) == column
    for year in (first_year - 5, last_year + 5):
        dataset = read_inference_dataset(splits, [name, f"15/06/{year % 100:02}"])
        assert get_trend(dataset) == to_seconds(f"{year}-06-15")


@pytest.mark.parametrize("seed", range(5))
def test_random_birth_dates_keep_their_century(load_test_splits, seed):
    rng = np.random.default_rng(seed)
    births = [date(1935 + 5 * seed, 1, 1) + timedelta(int(day)) for day in rng.integers(0, 24_000, 80)]
    splits = load_test_splits(make_lines([f"{birth:%m/%d/%y}" for birth in births]))
    assert get_trend(splits.train) == to_seconds(*map(str, births))


def test_four_digit_years_determine_the_century(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines(["15/06/1912", "15/06/08", "15/06/24"]))
    assert get_trend(splits.train) == to_seconds("1912-06-15", "1908-06-15", "1924-06-15")
    splits = load_test_splits(make_lines(["1948-06-15", "1990-06-15"]))
    assert get_trend(read_inference_dataset(splits, ["x", "15/06/50"])) == to_seconds("1950-06-15")


@pytest.mark.parametrize("years", [range(1925, 2025), range(1925, 1961)])
def test_ambiguous_century_requires_century_start(load_test_splits, years):
    lines = make_lines([f"15/06/{year % 100:02}" for year in years])
    with pytest.raises(DataError, match=r"line 2, column 'x': '15/06/25'.*data\.century_start"):
        load_test_splits(lines)
    splits = load_test_splits(lines, century_start=1925)
    assert get_trend(splits.train) == to_seconds(*(f"{year}-06-15" for year in years))


def test_two_digit_year_after_training_on_centuries_requires_century_start(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines(["1850-06-15", "1920-06-15", "1990-06-15"]))
    with pytest.raises(DataError, match=r"data\.century_start"):
        read_inference_dataset(splits, ["x", "15/06/60"])
    assert get_trend(read_inference_dataset(splits, ["x", "15/06/60"], century_start=1900)) == to_seconds("1960-06-15")


@pytest.mark.parametrize("year", [1998, 2021])
def test_two_digit_year_first_requires_date_order(load_test_splits, read_inference_dataset, year):
    days = [date(year, 1, 1) + timedelta(day) for day in range(0, 600, 11)]
    lines = make_lines([f"{day:%y-%m-%d}" for day in days])
    with pytest.raises(DataError, match=r"data\.date_order to year_first"):
        load_test_splits(lines)
    splits = load_test_splits(lines, date_order="year_first")
    assert get_trend(splits.train) == to_seconds(*map(str, days))
    assert get_trend(read_inference_dataset(splits, ["x", f"{year % 100}-03-04"])) == to_seconds(f"{year}-03-04")


@pytest.fixture
def read_in_chunks(load_test_splits, write_file, monkeypatch):
    """Return a function that reads `cells` in chunks of about 10 rows, after training on `training_cells`."""

    def read_in_chunks(training_cells, cells, **options):
        encoder = load_test_splits(make_lines(training_cells)).encoder
        monkeypatch.setattr(csv_reader, "CHUNK_BYTES", 160)
        batches = read_batches(encoder, write_file(make_lines(cells), "new.csv"), options, with_targets=False)
        return [seconds for batch in batches for seconds in get_trend(batch.dataset)]

    return read_in_chunks


@pytest.mark.parametrize("training_cells", [["25/04/2020", "26/04/2020"], ORDINARY_DATES])
@pytest.mark.parametrize("decisive_row", [0, 25, 50])
def test_one_cell_decides_the_date_order_of_all_chunks(read_in_chunks, training_cells, decisive_row):
    days = [25 if row == decisive_row else 4 for row in range(51)]
    trend = read_in_chunks(training_cells, [f"03/{day:02}/2020" for day in days])
    assert trend == to_seconds(*(f"2020-03-{day:02}" for day in days))


def test_chunks_in_different_date_orders_are_rejected(read_in_chunks):
    with pytest.raises(DataError, match="line 52, column 'x': '03/25/2020' is not a date"):
        read_in_chunks(ORDINARY_DATES, ["25/03/2020", *["03/04/2020"] * 49, "03/25/2020"])


def test_decisive_cell_beyond_the_buffer_requires_date_order(read_in_chunks, monkeypatch):
    monkeypatch.setattr(chunk_parsers, "MAX_BUFFERED_CHUNKS", 2)
    arguments = ["25/04/2020", "26/04/2020"], [*["03/04/2020"] * 50, "03/25/2020"]
    with pytest.raises(DataError, match=r"line 52.*data\.date_order to month_first"):
        read_in_chunks(*arguments)
    assert read_in_chunks(*arguments, date_order="month_first")[0] == to_seconds("2020-03-04")[0]


def test_ambiguous_column_has_the_date_order_of_the_other_columns(load_test_splits, read_inference_dataset):
    splits = load_test_splits(["x,end,y", "01/04/2020,25/04/2020,0.5", "01/05/2020,25/05/2020,1.5"])
    assert get_trend(splits.train) == to_seconds("2020-04-01", "2020-05-01")
    assert get_trend(read_inference_dataset(splits, ["x,end", "06/01/2020,06/25/2020"])) == to_seconds("2020-06-01")


@pytest.mark.parametrize(
    ("training_suffixes", "cell", "expected_time"),
    [
        (["+02:00"], "09:30", "09:30"),
        (["+02:00"], "09:30+02:00", "09:30"),
        (["+02:00"], "09:30+01:00", "09:30"),
        (["+01:00"], "08:30Z", "09:30"),
        (["+02:00"], "02:30-05:00", "09:30"),
        (["+01:00", "+02:00"], "09:30+01:00", "09:30"),
        (["Z"], "11:30+02:00", "09:30"),
        ([""], "09:30-0500", "09:30"),
        ([""], "9:30 a.m. CEST", "09:30"),
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 45])
def test_time_is_on_the_training_wall_clock(
    load_test_splits, read_inference_dataset, training_suffixes, cell, expected_time, repeat_count
):
    times = [f"{day}T18:15:30" for day in ORDINARY_DATES * repeat_count]
    cells = [time + training_suffixes[row % len(training_suffixes)] for row, time in enumerate(times)]
    splits = load_test_splits(make_lines(cells))
    assert get_trend(splits.train) == to_seconds(*times)
    dataset = read_inference_dataset(splits, ["x", f"2022-01-05 {cell}"])
    assert get_trend(dataset) == to_seconds(f"2022-01-05T{expected_time}")


def test_named_zone_converts_other_zones_across_daylight_saving(
    load_test_splits, read_inference_dataset, write_parquet
):
    times = [datetime(2021, month, 5, 9, 30, tzinfo=BERLIN) for month in (1, 7)]
    expected = to_seconds("2021-01-05T09:30", "2021-07-05T09:30")
    splits = load_test_splits(write_parquet([*times, None]))
    assert get_trend(splits.train)[:2] == expected
    sources = [
        ["x", *(f"{time:%Y-%m-%d %H:%M}" for time in times)],
        ["x", *(time.astimezone(UTC).isoformat() for time in times)],
        pd.DataFrame({"x": times}),
        {"x": pd.DatetimeIndex(times).tz_convert("Asia/Tokyo")},
        {"x": times},
    ]
    for source in sources:
        assert get_trend(read_inference_dataset(splits, source)) == expected


def test_utc_after_training_on_several_offsets_requires_time_zone(load_test_splits, read_inference_dataset):
    splits = load_test_splits(make_lines(["2021-01-05T09:30+01:00", "2021-07-05T09:30+02:00"]))
    lines = ["x", "2021-08-01T07:30Z"]
    with pytest.raises(DataError, match=r"line 2.*data\.time_zone"):
        read_inference_dataset(splits, lines)
    dataset = read_inference_dataset(splits, lines, time_zone="Europe/Berlin")
    assert get_trend(dataset) == to_seconds("2021-08-01T09:30")


def test_unknown_time_zone_is_rejected():
    with pytest.raises(ValueError, match="unknown time zone 'Berlin'"):
        DataSpec(train="a.csv", time_zone="Berlin")


def test_format_1_settings_parse_dates_as_released(load_test_splits):
    settings = migrate_settings({"data": {"scaling": "none"}}, 1)["data"]
    splits = load_test_splits(make_lines(["15/06/50 09:30+02:00", "15/06/70", "31/12/9999"]), **settings)
    assert get_trend(splits.train) == to_seconds("2050-06-15T07:30", "1970-06-15", "9999-12-31")
