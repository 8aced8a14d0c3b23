"""Totals, footnotes, and extra and repeated headers are skipped, and data rows that resemble them are not."""

import csv

import numpy as np
import openpyxl
import pytest

import nntrain
from nntrain.errors import DataError
from nntrain.io import csv_reader, total_rows
from nntrain.io.cells import TextColumn
from nntrain.io.migration import migrate_settings
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import read_table, read_tables

HEADER = ["region", "product", "units", "y"]
REGIONS = ["north", "south", "west"]


def make_groups(row_count=12, seed=0):
    rng = np.random.default_rng(seed)
    return {
        region: [
            [region, str(rng.choice(["tea", "jam"])), int(rng.integers(1, 50)), round(rng.uniform(5, 900), 2)]
            for _ in range(row_count)
        ]
        for region in REGIONS
    }


def aggregate_rows(rows, function=sum):
    return [round(float(function([row[index] for row in rows])), 2) for index in (2, 3)]


def add_subtotals(groups, label, grand_label, product=""):
    rows = []
    for region, group in groups.items():
        rows += [*group, [label.format(region), product, *aggregate_rows(group)]]
    return [*rows, [grand_label, product, *aggregate_rows([row for group in groups.values() for row in group])]]


GROUPS = make_groups()
ROWS = [row for group in GROUPS.values() for row in group]
NORTH, SOUTH, WEST = GROUPS.values()
TOTAL_LAYOUTS = {
    "excel": add_subtotals(GROUPS, "{} Total", "Grand Total"),
    "german": add_subtotals(GROUPS, "{} Ergebnis", "Gesamtergebnis", "-"),
    "japanese": add_subtotals(GROUPS, "{}小計", "合計", "-"),
    "margins": add_subtotals(GROUPS, "{}", "All", "All"),
    "unlabeled": add_subtotals(GROUPS, "", ""),
    "group name": add_subtotals(GROUPS, "{}", ""),
    "rollup": add_subtotals(GROUPS, "{}", "NULL", "NULL"),
    "unknown word": [*ROWS, ["Iomlán", "-", *aggregate_rows(ROWS)]],
    "first row": [["Total", "-", *aggregate_rows(ROWS)], *ROWS],
    "above groups": [row for name, rows in GROUPS.items() for row in [[name, "", *aggregate_rows(rows)], *rows]],
    "one group": [*NORTH, *SOUTH, ["Sum", "-", *aggregate_rows(SOUTH)], *WEST],
    "filtered": [*ROWS[:20], ["Subtotal", "-", 9999, 99999.5], *ROWS[20:], ["TOTAL:", "-", 19999, 199999.5]],
    "statistics": [
        *ROWS,
        *(
            [label, "-", *aggregate_rows(ROWS, function)]
            for label, function in {"Average": np.mean, "Median": np.median, "Min": min, "Max": max}.items()
        ),
    ],
    "repeated header": [*NORTH, HEADER, *SOUTH, [name.upper() for name in HEADER], *WEST],
    "exports with totals": [
        *[*NORTH, ["", "", *aggregate_rows(NORTH)], HEADER],
        *[*SOUTH, *WEST, ["", "", *aggregate_rows(SOUTH + WEST)]],
    ],
    "pages": [*NORTH, ["Page 1 of 2"], ["Sales in February"], HEADER, *SOUTH, *WEST, ["Page 2 of 2"]],
    "footnotes": [*ROWS, [], ["Source: census"], ["* provisional"], ["Exported by admin"]],
    "row count": [*ROWS, ["(36 rows affected)"]],
    "rule above total": [*ROWS, ["-----"] * 4, ["Total", "-", *aggregate_rows(ROWS)], ["====="] * 4],
    "note below total": [*ROWS, ["", "", *aggregate_rows(ROWS)], ["", "", "in thousands", ""]],
    "question texts": [["Where do you live?", "What did you buy?", "How many?", "At what price?"], *ROWS],
    "scales": [["", "", "1=few 50=many", "1000 USD"], *ROWS],
    "units and types": [["name", "kind", "pieces", "USD"], ["text", "text", "int", "float"], *ROWS],
}


def write_rows(directory, rows, suffix=".csv"):
    path = directory / f"table{suffix}"
    if suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    else:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    return path


def read_targets(path, **options):
    return [float(cell) for cell in read_table(path, ReadOptions(**options), ["y"]).columns["y"].tolist()]


def get_targets(rows):
    return [row[-1] for row in rows]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("layout", TOTAL_LAYOUTS)
def test_non_data_rows_are_skipped_and_reported(tmp_path, caplog, layout, suffix):
    assert read_targets(write_rows(tmp_path, [HEADER, *TOTAL_LAYOUTS[layout]], suffix)) == get_targets(ROWS)
    assert "skipped" in caplog.text


@pytest.mark.parametrize("layout", ["excel", "unlabeled", "unknown word", "one group", "first row"])
def test_totals_are_found_by_probing_a_large_table(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(total_rows, "PROBE_ROW_COUNT", 15)
    assert read_targets(write_rows(tmp_path, [HEADER, *TOTAL_LAYOUTS[layout]])) == get_targets(ROWS)


@pytest.mark.parametrize(
    "format_amount",
    [
        lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}",
        lambda value: f"{value:,.2f} €".translate(str.maketrans(",.", ".,")),
    ],
)
def test_formatted_amounts_are_added(tmp_path, format_amount):
    amounts = [1200.25, -80.5, 310.75, -1400.1, 95.3]
    rows = [[name, format_amount(amount)] for name, amount in zip("abcde", amounts, strict=True)]
    path = write_rows(tmp_path, [["item", "y"], *rows, ["Total", format_amount(sum(amounts))]])
    assert read_table(path, ReadOptions(), ["y"]).columns["item"].tolist() == list("abcde")


@pytest.mark.parametrize("labels", [["Average", "Good"], ["Total", "Shell", "Esso"], ["", "Max", "Total Wine"]])
def test_categories_named_like_totals_are_data(tmp_path, labels):
    rng = np.random.default_rng(0)
    for row_count in rng.integers(8, 60, 12):
        rows = [[rng.choice(labels), rng.integers(1, 6), round(rng.normal(9, 3), 1)] for _ in range(row_count)]
        rows[-1][0] = labels[0]
        assert read_targets(write_rows(tmp_path, [["label", "x", "y"], *rows])) == get_targets(rows)


def test_small_random_tables_have_no_totals():
    rng = np.random.default_rng(0)
    for _ in range(200):
        columns = [
            rng.choice(["Total", "Shell", "Esso"], 6),
            rng.integers(100, size=6),
            rng.lognormal(3, 1.2, 6).round(2),
        ]
        assert total_rows.find_total_rows([TextColumn(list(map(str, cells))) for cells in columns]).tolist() == []


def test_doubling_series_is_data(tmp_path):
    rows = [[factor * 2**power for factor in (1, 3, 5.5)] for power in [0, *range(13)]]
    assert read_targets(write_rows(tmp_path, [["a", "b", "y"], *rows])) == get_targets(rows)


@pytest.mark.parametrize("footer", [["---"], ["", "Source: census, 2020", "All rights reserved"]])
@pytest.mark.parametrize("chunk_bytes", [64, 1 << 20])
def test_footer_lines_with_another_cell_count_are_skipped(write_file, monkeypatch, footer, chunk_bytes):
    lines = ["a,b,y", *["1,2,3"] * 9, *footer]
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", chunk_bytes)
    assert read_targets(write_file(lines)) == [3] * 9


@pytest.mark.parametrize("footer", [["north"], ["New York,4"], ["New York;4;5"], ["Source: census", "north,4,5"]])
def test_malformed_last_rows_are_not_footnotes(write_file, footer):
    with pytest.raises(DataError, match="line 11 has"):
        read_targets(write_file(["a,b,y", *["north,2,3"] * 9, *footer]))


def test_long_answers_in_first_row_are_never_skipped(write_file):
    path = write_file(["sex,y", "prefer not to say,outside the country", *["f,north", "m,south"] * 30])
    assert len(read_table(path, ReadOptions(is_prediction=True), ["y"])) == 61
    with pytest.raises(DataError, match=r"data\.header_rows"):
        read_table(path, ReadOptions(), ["y"])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("footer", [[["", ""]] * 20, [["", ""], ["Source: census", ""]]])
def test_prediction_skips_empty_rows_and_keeps_sparse_rows(tmp_path, monkeypatch, suffix, footer):
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", 64)
    rows = [["Rome", 1], *[["", ""]] * 30, ["Oslo", 2], ["Rio de Janeiro", ""]]
    path = write_rows(tmp_path, [["city", "x"], *rows, *footer], suffix)
    tables = [table for table in read_tables(path, ReadOptions(is_prediction=True), ["x"]) if len(table)]
    assert [cell for table in tables for cell in table.columns["city"].tolist()] == ["Rome", "Oslo", "Rio de Janeiro"]
    assert tables[-1].describe_row(len(tables[-1]) - 1).endswith(" 34")


def test_grand_total_is_told_from_a_category_with_the_same_name(tmp_path):
    rows = [["Total" if index % 4 == 1 else "Shell", *row[1:]] for index, row in enumerate(ROWS)]
    path = write_rows(tmp_path, [HEADER, *rows, ["Total", "", *aggregate_rows(rows)]])
    assert read_targets(path) == get_targets(rows)


def test_arithmetic_sequence_is_data(tmp_path):
    rows = [[0.125 * index, 0.375 * index] for index in range(4)]
    assert read_targets(write_rows(tmp_path, [["x", "y"], *rows])) == get_targets(rows)


@pytest.mark.parametrize("chunk_bytes", [150, 173, 211, 1 << 20])
def test_streamed_exports_with_titles_and_byte_order_marks_are_joined(write_file, monkeypatch, chunk_bytes):
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", chunk_bytes)
    text = "".join(
        f'\ufeffSales in the {region}\n\n\ufeff"region","product","units","y"\n,,pieces,USD\n'
        + "".join(",".join(map(str, row)) + "\n" for row in [*rows, ["Total", "", *aggregate_rows(rows)]])
        for region, rows in GROUPS.items()
    )
    tables = list(read_tables(write_file(text), ReadOptions(), ["y"]))
    assert [float(cell) for table in tables for cell in table.columns["y"].tolist()] == get_targets(ROWS)
    assert tables[-1].describe_row(len(tables[-1]) - 1) == f"line {text.count('\n') - 1}"


def test_truncated_row_above_repeated_header_is_an_error(tmp_path):
    with pytest.raises(DataError, match="line 14 has 3 cell"):
        read_targets(write_rows(tmp_path, [HEADER, *NORTH, ["north", "tea", 3], HEADER, *SOUTH]))


def test_repeated_header_in_another_order_is_an_error(tmp_path):
    path = write_rows(tmp_path, [HEADER, *NORTH, ["product", "region", "y", "units"], *SOUTH])
    with pytest.raises(DataError, match=r"line 14 is a header with .* data\.skip_rows to none"):
        read_targets(path)
    assert len(read_table(path, ReadOptions(skip_rows="none"), ["y"])) == 25


@pytest.mark.parametrize("lines", [["y", "n", "y", "n"], ["x,y", "x,n", "z,y", "x,y", "z,n"]])
def test_values_that_equal_their_column_names_are_data(write_file, lines):
    assert len(read_table(write_file(lines), ReadOptions(header=True), ["y"])) == len(lines) - 1


def test_ambiguous_second_header_row_is_an_error_whose_hints_work(write_file):
    path = write_file(["Q1,y", "budget,rebuy", *["low,No", "high,Yes"] * 30])
    with pytest.raises(DataError, match=r"'budget rebuy'.* data\.header_rows to 2 to skip it, or to 1"):
        read_table(path, ReadOptions(), ["y"])
    assert len(read_table(path, ReadOptions(header_rows=2), ["y"])) == 60
    assert len(read_table(path, ReadOptions(header_rows=1), ["y"])) == 61


def test_format_1_settings_skip_only_a_labeled_last_row(tmp_path):
    rows = add_subtotals(GROUPS, "{} Total", "Average")
    options = migrate_settings({}, 1)["data"]
    assert read_targets(write_rows(tmp_path, [HEADER, *rows]), skip_rows=options["skip_rows"]) == get_targets(rows[:-1])


def test_model_reads_new_files_with_the_skip_rows_of_training(tmp_path):
    rows = add_subtotals(GROUPS, "{} Total", "Grand Total")
    path = write_rows(tmp_path, [HEADER, *rows])
    data = {"train": str(path), "target": "y", "skip_rows": "none"}
    nntrain.fit({"data": data, "model": {"layers": []}, "training": {"epochs": 1}}, out=tmp_path / "run")
    model = nntrain.load(tmp_path / "run")
    assert model.evaluate(path)["rows"] == len(rows)
    assert model.evaluate(path, skip_rows="auto")["rows"] == len(ROWS)


def test_prediction_keeps_totals_and_skips_repeated_header(load_test_splits, read_inference_dataset, caplog):
    splits = load_test_splits(["year,x,y", "2020,1.5,p", "2023,2.5,q", "2021,4.5,p"])
    dataset = read_inference_dataset(splits, ["year,x", "2020,1", "year,x", "2021,2", "2022,4", "Total,7"])
    assert dataset.numeric[:, 1].tolist() == [1, 2, 4, 7]
    assert "line 6 is a row of totals" in caplog.text
