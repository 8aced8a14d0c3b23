"""Delimited text parses to the same cells in every supported dialect and layout."""

import csv
import gzip
import io
import os
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nntrain.errors import DataError, NntrainError
from nntrain.io import csv_reader
from nntrain.io.csv_dialect import Dialect
from nntrain.io.limits import MAX_ROW_BYTES
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import read_table

ROWS = ["1.5,red,cat", "2.5,blue,dog", "3.5,red,dog", "4.5,blue,cat"]
CSV_TEXT = "\n".join(["mass,color,y", *ROWS]) + "\n"
EXPECTED_COLUMNS = {
    "mass": ["1.5", "2.5", "3.5", "4.5"],
    "color": ["red", "blue", "red", "blue"],
    "y": ["cat", "dog", "dog", "cat"],
}
FORMAT_VARIANTS = {
    "semicolons": CSV_TEXT.replace(",", ";"),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "pipes": CSV_TEXT.replace(",", "|"),
    "whitespace-aligned": CSV_TEXT.replace(",", "   ").replace("\n", " \n "),
    "padded cells": CSV_TEXT.replace(",", " , "),
    "padded quotes": CSV_TEXT.replace(",red", ', "red"'),
    "crlf": CSV_TEXT.replace("\n", "\r\n"),
    "cr": CSV_TEXT.replace("\n", "\r"),
    "no final newline": CSV_TEXT.strip(),
    "byte-order mark": "\ufeff" + CSV_TEXT,
    "gzip": gzip.compress(CSV_TEXT.encode()),
    "title": "Pets of 2024\n\n" + CSV_TEXT,
    "title with separators": "Pets,,\n,,\n" + CSV_TEXT,
    "comments": "# Source: a vet, a farm, a zoo\n# Units: kg\n" + CSV_TEXT,
    "sep directive": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "two-level header": "Inputs,,Target\n" + CSV_TEXT,
    "units row": CSV_TEXT.replace("y\n", "y\nkg,,\n", 1),
    "empty rows": CSV_TEXT.replace("dog\n", "dog\n\n  \n,,\n") + ",,\n",
    "totals row": CSV_TEXT + "Total,,\n",
    "preamble with the target name": "target,y\nsource,a vet\n\n" + CSV_TEXT,
    "code fence": f"```csv\n{CSV_TEXT}```\n",
    "header with trailing separator": CSV_TEXT.replace("y\n", "y,\n", 1),
}
DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def read_columns(path, expected_names=("y",), **options):
    table = read_table(path, ReadOptions(**options), expected_names)
    return {name: column.tolist() for name, column in table.columns.items()}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variant_parses_to_expected_columns(write_file, variant):
    assert read_columns(write_file(FORMAT_VARIANTS[variant])) == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    "variant", ["semicolons", "whitespace-aligned", "title", "title with separators", "sep directive"]
)
def test_header_is_detected_without_expected_names(write_file, variant):
    assert read_columns(write_file(FORMAT_VARIANTS[variant]), expected_names=()) == EXPECTED_COLUMNS


def test_headerless_file_gets_generated_column_names(write_file):
    expected = dict(zip(["column_1", "column_2", "column_3"], EXPECTED_COLUMNS.values(), strict=True))
    assert read_columns(write_file(["| a note", *ROWS]), ["column_3"]) == expected


def test_trailing_separator_in_rows_adds_empty_column(write_file):
    lines = ["mass,color,y", *(row + "," for row in ROWS)]
    assert read_columns(write_file(lines)) == EXPECTED_COLUMNS | {"column_4": [""] * 4}


def test_unnamed_first_column_is_read_as_row_names(write_file):
    lines = ["mass,color,y", *(f"r{index},{row}" for index, row in enumerate(ROWS))]
    assert read_columns(write_file(lines)) == EXPECTED_COLUMNS | {"row names": ["r0", "r1", "r2", "r3"]}


def test_whitespace_aligned_cells_may_contain_single_spaces(write_file):
    lines = ["body mass   y", "1.5         big cat", "2.5         dog"]
    assert read_columns(write_file(lines)) == {"body mass": ["1.5", "2.5"], "y": ["big cat", "dog"]}


def test_short_numeric_first_row_is_rejected_instead_of_skipped_as_title(write_file):
    with pytest.raises(DataError, match="line 1 has 2 cell"):
        read_columns(write_file(["1,2", *["1,2,3,4,5"] * 4]), ["column_5"])


@pytest.mark.parametrize("lines", [["# x y", "1.5 0", "2.5 1"], ["# A note", "# x,y", "1.5,0", "2.5,1"]])
def test_comment_above_numeric_rows_is_read_as_header(write_file, lines):
    assert read_columns(write_file(lines)) == {"x": ["1.5", "2.5"], "y": ["0", "1"]}


def test_invalid_row_is_not_skipped_as_units_or_comment(load_test_splits):
    with pytest.raises(DataError, match="line 2, column 'x': 'abc'"):
        load_test_splits(["x,y", "abc,p", "1.5,q", "2.5,r", "3.5,q"])
    with pytest.raises(DataError, match="line 3 has 2 cell"):
        load_test_splits(["color,x,y", "#fff,2,0", "#111,3", "#fff,3,1", "#000,3,1"])


@pytest.mark.parametrize("chunk_bytes", [4, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_interior_blank_lines_of_single_column_are_missing_values(write_file, newline, chunk_bytes, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", chunk_bytes)
    text = newline.join(["y", "1", '""', "", " ", "3", ""])
    assert read_columns(write_file(text)) == {"y": ["1", "", "", "", "3"]}


def test_trailing_blank_lines_of_single_column_are_dropped(write_file):
    assert read_columns(write_file(["y", "1", '""', "", " "])) == {"y": ["1", ""]}
    assert read_columns(write_file(["y", "", ""])) == {"y": []}


def test_only_interior_empty_rows_are_reported(write_file, caplog):
    caplog.set_level("INFO", "nntrain")
    assert read_columns(write_file(CSV_TEXT + ",,\n")) == EXPECTED_COLUMNS
    assert caplog.messages == []
    assert read_columns(write_file(CSV_TEXT.replace("dog\n", "dog\n,,\n") + ",,\n")) == EXPECTED_COLUMNS
    assert "skipped 2 empty row(s) inside the table" in caplog.text


def test_numeric_column_names_are_matched_by_name(load_test_splits, read_inference_dataset):
    splits = load_test_splits(["2018,2019,2020", "1,1.5,2.5", "2,2.5,3.1", "4,1.1,7.2"], target="2020")
    assert read_inference_dataset(splits, ["2019,2018", "1,3"]).numeric.tolist() == [[3, 1]]


def test_duplicate_column_names_are_accepted_only_if_duplicated_in_training(load_test_splits, read_inference_dataset):
    splits = load_test_splits(["x,x,y", "1,2,p", "3,4,q"])
    assert read_inference_dataset(splits, ["x,x", "5,6"]).numeric.tolist() == [[5, 6]]
    with pytest.raises(DataError, match="duplicate column name 'x'"):
        read_inference_dataset(load_test_splits(["x,y", "1,p", "3,q"]), ["x,x", "5,6"])


def test_gzipped_text_is_read_from_stdin_pipe(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, gzip.compress(CSV_TEXT.encode()))
    os.close(write_descriptor)
    with open(read_descriptor) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert read_columns("-") == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("encoding", "label", "line_number"), [("cp1252", "bléu", 3), ("utf-16", "bléu", 1), ("utf-16-le", "bleu", 1)]
)
def test_non_utf8_file_requires_encoding_option(write_file, encoding, label, line_number):
    path = write_file(CSV_TEXT.replace("blue", label).encode(encoding))
    with pytest.raises(DataError, match=rf"line {line_number} .*data\.encoding"):
        read_columns(path)
    assert read_columns(path, encoding=encoding)["color"][1] == label


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("#\n#", "only comment lines"),
        ("mass,y\n", "no rows of data"),
        (gzip.compress(CSV_TEXT.encode(), mtime=0)[:-9], "corrupt gzip"),
        ("x,y,y\n1,a,b\n", "duplicate column name 'y'"),
    ],
)
def test_invalid_file_raises_error_with_cause(load_test_splits, content, message):
    with pytest.raises(DataError, match=message):
        load_test_splits(content)


def test_line_numbers_account_for_chunks_and_multiline_cells(load_test_splits, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", 301)
    rows = [f'{index}.5,"one\r\ntwo, three",{index % 2}\r\n' for index in range(100)]
    with pytest.raises(DataError, match="line 302, column 'x': 'invalid'"):
        load_test_splits(["x,note,y", *rows, "invalid,note,1"])


def test_cell_near_row_limit_is_read_without_changing_global_field_size_limit(write_file):
    default_limit = 128 * 1024
    cell = "a" * (MAX_ROW_BYTES - 100) + "\nb"  # a line break forces validation by the record parser
    path = write_file(["note,y", *["short,p"] * 500, f'"{cell}",q'])
    assert read_columns(path)["note"][-1] == cell
    assert csv.field_size_limit() == default_limit


@DETERMINISTIC
@given(
    rows=st.lists(
        st.tuples(st.integers(-999, 999), st.text('ab é,;\t"\n|#', max_size=8).map(str.strip), st.sampled_from("pq")),
        min_size=1,
        max_size=60,
    ),
    separator=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    preamble=st.sampled_from(["", "\ufeff", "A title\n\n"]),
    is_gzipped=st.booleans(),
    chunk_bytes=st.sampled_from([150, 1 << 20]),
)
def test_random_table_round_trips_in_any_dialect(
    write_file, monkeypatch, rows, separator, newline, quoting, preamble, is_gzipped, chunk_bytes
):
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", chunk_bytes)
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows([("x", "note", "y"), *rows])
    content = (preamble + text.getvalue()).encode()
    columns = read_columns(write_file(gzip.compress(content) if is_gzipped else content))
    assert list(zip(map(int, columns["x"]), columns["note"], columns["y"], strict=True)) == rows


@settings(DETERMINISTIC, max_examples=300)
@given(
    st.lists(st.sampled_from([*',,;\t \n\n\n\r"#.-y\0é', "1", "25", "NA", "1/2/2020", "1e999", "x,y\n"]), max_size=40)
)
def test_random_text_yields_finite_inputs_or_error_with_hint(load_test_splits, tokens):
    try:
        splits = load_test_splits("".join(tokens), scaling="standard", validation=0.3)
    except NntrainError as error:
        assert ";" in str(error)
    else:
        assert np.isfinite(splits.train.numeric).all()


@DETERMINISTIC
@given(st.text("ab\0é \t\v\f\r\n").map(str.encode))
def test_whitespace_dialect_normalizes_each_run_to_one_tab(text):
    expected = b"".join(b"\t".join(line.split()) + b"\n" for line in text.splitlines())
    assert Dialect(" ").normalize_text(text) == expected
