import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrain.errors import DataError
from nntrain.io.cells import EncodedLabels, TextColumn
from nntrain.io.table_writer import write_table


def write_and_parse_rows(batches, output_format="csv", stream=None):
    stream = stream or io.BytesIO()
    write_table(stream, batches, output_format)
    text = stream.getvalue().decode()
    if output_format == "jsonl":
        return [json.loads(line) for line in text.split("\n")[:-1]]
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("output_format", ["csv", "jsonl"])
@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.text().map("a{}z".format)), min_size=1))
def test_numbers_and_text_round_trip_exactly(output_format, rows):
    numbers, strings = map(list, zip(*rows, strict=True))
    batch = {"x": np.array(numbers), 'the "label", too': np.array(strings, object), "text": TextColumn(strings)}
    parsed_rows = [row.values() for row in write_and_parse_rows([batch, batch], output_format)]
    expected = [(number, string, string) for number, string in rows] * 2
    assert [(float(number), label, text) for number, label, text in parsed_rows] == expected


@pytest.mark.parametrize("cell", ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", "-ve"])
def test_formula_is_escaped_in_csv_but_not_in_jsonl(cell):
    batch = {cell: EncodedLabels([cell], np.zeros(1, int))}
    assert write_and_parse_rows([batch]) == [{"'" + cell: "'" + cell}]
    assert write_and_parse_rows([batch], "jsonl") == [{cell: cell}]


def test_non_formula_labels_are_not_escaped():
    labels = ["-1", "+1", "-1,5", "-2.5e-3", "<=50K", "A+", "-", "+/-", "01", "it's", "a;b", "-$5"]
    rows = write_and_parse_rows([{"y": EncodedLabels(labels, np.arange(len(labels)))}])
    assert [row["y"] for row in rows] == labels


def test_formula_escaped_label_is_read_as_original_class(load_test_splits, read_inference_dataset):
    splits = load_test_splits(["x,y", "1,-ve", "2,+ve"])
    assert read_inference_dataset(splits, ["x,y", "1,'-ve"], with_targets=True).targets.tolist() == [[1]]


def test_control_characters_are_escaped_on_terminal():
    class FakeTerminal(io.BytesIO):
        def isatty(self):
            return True

    assert write_and_parse_rows([{"y": TextColumn(["\x1b[2Jx"])}], stream=FakeTerminal()) == [{"y": "\\x1b[2Jx"}]


def test_row_order_is_preserved_across_chunks_and_nan_is_written_as_missing():
    values = np.append(np.arange(40_000.0), np.nan)
    assert [row["x"] for row in write_and_parse_rows([{"x": values}], "jsonl")] == [*range(40_000), None]
    assert write_and_parse_rows([{"x": values[-1:], "n": np.array([7])}]) == [{"x": "", "n": "7"}]


def test_all_rows_before_exception_are_written():
    def generate_batches():
        yield {"x": np.arange(100_000) / 7}
        raise DataError("invalid cell")

    stream = io.BytesIO()
    with pytest.raises(DataError, match="invalid cell"):
        write_table(stream, generate_batches())
    assert stream.getvalue().count(b"\n") == 100_001
