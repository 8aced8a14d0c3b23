"""A worksheet is read as the values that it shows."""

import io
import zipfile
from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

from nntrain.errors import DataError
from nntrain.io.cells import to_labels
from nntrain.io.excel import read_workbook
from nntrain.io.read_options import ReadOptions


def make_workbook(rows, merged="", formats=None, epoch=CALENDAR_WINDOWS_1900):
    """Return an .xlsx file of `rows`. `merged` lists ranges, and `formats` has number formats by cell reference."""
    workbook = openpyxl.Workbook()
    workbook.epoch = epoch
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged.split():
        workbook.active.merge_cells(cell_range)
    for reference, number_format in (formats or {}).items():
        workbook.active[reference].number_format = number_format
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def make_column_workbook(cells, **options):
    return make_workbook([["x", "y"], *([cell, row + 0.5] for row, cell in enumerate(cells))], **options)


def read_columns(content, expected_names=("y",), **options):
    """Return the non-empty columns of the workbook `content`, each as its cells joined by commas."""
    table = read_workbook(io.BytesIO(content), "book", ReadOptions(**options), expected_names)
    columns = {name: ",".join(to_labels(cells).tolist()) for name, cells in table.columns.items()}
    return {name: text for name, text in columns.items() if text.strip(",")}


def test_zero_padding_format_is_applied():
    rows = [[], [None, "x", "y"], *([None, x, 7] for x in (2134, 94110, 2.5, None, 15))]
    formats = dict.fromkeys(["A1", "B2", "B3", "B4", "B5", "B6", "F20"], "00000") | {"B7": "000", "C3": "0.00"}
    content = make_workbook(rows, formats=formats)
    assert read_columns(content) == {"x": "02134,94110,2.5,,015", "y": "7,7,7,7,7"}
    assert read_columns(content, detect_codes=False)["x"] == "2134,94110,2.5,,15"


def test_merged_data_cells_fill_their_range():
    rows = [[], [None, "site", "a", "b", "y"], *([None, "north", 7, 8, y] for y in (1, 4, 9))]
    content = make_workbook([*rows, [None, "south", 5, 6, 3]], "B3:B5 C3:D4 C6:D6")
    assert read_columns(content) == {"site": "north,north,north,south", "a": "7,7,7,5", "b": "7,7,8,5", "y": "1,4,9,3"}
    assert read_columns(content, fill_merged_cells=False)["site"] == "north,,,south"


@pytest.mark.parametrize("expected_names", [(), ("y",)])
@pytest.mark.parametrize(
    ("header", "merged", "names"),
    [
        ([["Report"], ["id", "w", "h", "y"]], "A1:D1", "id,w,h,y"),
        ([["Report"], [], ["id", "w", "h", "y"]], "A1:F2", "id,w,h,y"),
        ([["Report", None, "May"], ["id", "w", "h", "y"]], "A1:B1 C1:D1", "id,w,h,y"),
        ([["id", "size", None, "y"], [None, "w", "h"]], "A1:A2 B1:C1 D1:D2", "id,w,h,y"),
        ([["id", "size", None, "y"], [None, "w", "h"]], "B1:C1", "id,w,h,y"),
        ([["id", "cost", None, "y"], [None, 2023, 2024]], "A1:A2 B1:C1 D1:D2", "id,cost 2023,cost 2024,y"),
        ([["Q1", None, "Q2"], ["cost", "x", "cost", "y"]], "A1:B1 C1:D1", "Q1 cost,x,Q2 cost,y"),
        ([["id", "w", "h", "y"], [None, "cm", "cm"]], "A1:A2 D1:D2", "id,w,h,y"),
        ([["id", "size", None, "y"]], "B1:C1", "id,size,size (2),y"),
    ],
)
def test_merged_header_is_flattened_and_a_title_is_skipped(header, merged, names, expected_names):
    columns = read_columns(make_workbook([*header, ["a", 1, 2, 7], ["b", 4, 5, 6]], merged), expected_names)
    assert columns == dict(zip(names.split(","), ["a,b", "1,4", "2,5", "7,6"], strict=True))


def test_cells_that_are_merged_for_layout_add_no_rows_or_columns():
    rows = [["x", None, "y"], ["a", None, 1], [], ["b", None, 2]]
    assert read_columns(make_workbook(rows, "A1:B1 A2:B3 C2:C3 A4:B5 C4:C5")) == {"x": "a,b", "y": "1,2"}


def test_merged_headings_and_subtotals_are_skipped():
    rows = [["site", "item", "n", "y"]]
    for site in ("north", "south"):
        rows += [
            [f"Sales, {site}"],
            [site, "a", 11, 1.5],
            [None, "b", 23, 4.25],
            [None, "c", 5, 9],
            ["Total", None, 39, 14.75],
        ]
    columns = read_columns(make_workbook(rows, "A2:D2 A3:A5 A6:B6 A7:D7 A8:A10 A11:B11"))
    assert columns["site"] == "north,north,north,south,south,south"
    assert columns["n"] == "11,23,5,11,23,5"


def test_integers_stay_integers():
    table = read_workbook(io.BytesIO(make_column_workbook([4006381333931, 7])), "book", ReadOptions(), ["y"])
    assert table.columns["x"].dtype == np.int64
    assert table.columns["x"].tolist() == [4006381333931, 7]


@pytest.mark.parametrize("epoch", [CALENDAR_WINDOWS_1900, CALENDAR_MAC_1904])
def test_dates_and_times_have_their_displayed_values(epoch):
    dates = [date(2020, 1, 2), datetime(2020, 1, 2, 3, 4), date(9999, 12, 31), 0]
    content = make_column_workbook(dates, formats={"A5": "dd/mm/yyyy"}, epoch=epoch)
    assert read_columns(content)["x"] == "2020-01-02,2020-01-02 03:04:00,9999-12-31,"
    content = make_column_workbook([time(22), 1, 1.25], formats={"A3": "h:mm", "A4": "h:mm"}, epoch=epoch)
    assert read_columns(content)["x"] == "22:00:00,00:00:00,06:00:00"


def test_serial_numbers_and_text_beside_dates_are_dates(load_test_splits):
    splits = load_test_splits(make_column_workbook([date(2020, 3, 4), "25/04/2020", 44000, date(2020, 7, 1)]))
    expected = np.array(["2020-03-04", "2020-04-25", "2020-06-18", "2020-07-01"], "M8[s]")
    assert splits.train.numeric[:, 0].tolist() == expected.astype(float).tolist()


def test_durations_keep_their_unit():
    content = make_column_workbook([timedelta(hours=30), time(0, 15), timedelta(seconds=-90), "n/a"])
    cells = read_workbook(io.BytesIO(content), "book", ReadOptions(), ["y"]).columns["x"]
    np.testing.assert_array_equal(cells / np.timedelta64(1, "s"), [108_000, 900, -90, np.nan])


def test_duration_cell_is_a_time_for_a_time_of_day_column(load_test_splits, read_inference_dataset, write_file):
    splits = load_test_splits(["x,y", "18:00,0.5", "06:00,1.5"])
    dataset = read_inference_dataset(splits, write_file(make_column_workbook([timedelta(hours=18)]), "new.xlsx"))
    np.testing.assert_array_equal(dataset.numeric, splits.train.numeric[:1])


def test_error_cell_is_missing_and_keeps_its_row():
    content = make_workbook([["x", "y"], [1, True], ["#DIV/0!", "#N/A"], [3, False]])
    assert read_columns(content) == {"x": "1,,3", "y": "True,,False"}


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        ([1.5, "2.25", " 3 "], {}, [1.5, 2.25, 3]),
        ([1.125, "2,5", "1.003,25"], {}, [1.125, 2.5, 1003.25]),
        ([1.5, "1,003.25"], {}, [1.5, 1003.25]),
        ([1.125, "2.500"], {"decimal": "comma"}, [1.125, 2500]),
    ],
)
def test_numbers_beside_text_keep_their_values(load_test_splits, cells, settings, expected):
    assert load_test_splits(make_column_workbook(cells), **settings).train.numeric[:, 0].tolist() == expected


def test_number_beside_a_marker_has_no_thousands_separator(load_test_splits, read_inference_dataset, write_file):
    splits = load_test_splits(["x;y", "1.003,25;a", "2,5;b"])
    dataset = read_inference_dataset(splits, write_file(make_column_workbook([1.125, "n/a"]), "new.xlsx"))
    assert dataset.numeric[0, 0] == 1.125


def store_formula_results(content, result):
    """Return the workbook `content` with `result` as the stored value of each formula."""
    source = zipfile.ZipFile(io.BytesIO(content))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            archive.writestr(
                name, source.read(name).replace(b"<v />", b"<v></v>").replace(b"<v></v>", b"<v>%d</v>" % result)
            )
    return buffer.getvalue()


def test_formula_without_a_result_is_rejected_if_its_column_is_used(
    load_test_splits, read_inference_dataset, write_file
):
    content = make_workbook([["x", "double", "y"], [1, 2, 0.5], [3, "=A3*2", 1.5]])
    for uncalculated in (content, store_formula_results(content, 0)):
        with pytest.raises(DataError, match=r"row 3, column 'double': the formula has no stored result.*data\.ignore"):
            load_test_splits(uncalculated)
    path = write_file(content, "new.xlsx")
    assert read_inference_dataset(load_test_splits(content, ignore=["double"]), path).numeric.tolist() == [[1], [3]]
    splits = load_test_splits(store_formula_results(content, 6))
    assert splits.train.numeric.tolist() == [[1, 2], [3, 6]]
    with pytest.raises(DataError, match="no stored result"):
        read_inference_dataset(splits, path)
