"""The kernels that parse and format numbers equal Python's `float` and Arrow's cast, or decline their input."""

import io

import numpy as np
import pyarrow as pa
import pytest

from nntrain.io.arrow import from_numpy
from nntrain.io.csv_kernel import try_split_chunk
from nntrain.io.float_cells import try_format_floats
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import read_tables
from nntrain.io.table_writer import write_table


def split_text(text, is_number=(True, False)):
    return try_split_chunk(text.encode(), text.count("\n"), ",", np.array(is_number))


def test_formatted_floats_equal_those_of_arrow():
    rng = np.random.default_rng(0)
    powers = np.array([*(2.0**k for k in range(-800, 33)), *(float(f"1e{k}") for k in range(-249, 10))])
    values = np.concatenate(
        [
            [0.0, -0.0, np.nextafter(1e10, 0)],
            *(np.nextafter(powers, factor * powers) for factor in (0, 1, 2)),
            rng.choice([-1, 1], 5000) * 10 ** rng.uniform(-249, 10, 5000),
            (10 ** rng.uniform(-8, 9, 5000)).astype(np.float32),  # some are halfway between two shortest texts
            rng.integers(-(10**9), 10**9, 5000) / 10 ** rng.integers(0, 12, 5000),
        ]
    )
    assert try_format_floats([values]).to_pylist() == from_numpy(values).cast(pa.string()).to_pylist()


@pytest.mark.parametrize("output_format", ["csv", "jsonl"])
@pytest.mark.parametrize("value", [0.25, np.nan, -np.inf, 1e10, 1e-300])
def test_written_table_is_equal_with_and_without_the_kernel(monkeypatch, output_format, value):
    floats = np.array([[1.5, -2e-9], [0.1, value], [3.0, 1 / 3]])
    batch = {"a": floats[0], "label": np.array(["x,y", "z"]), "count": np.arange(2), "b": floats[1], "c": floats[2]}
    streams = io.BytesIO(), io.BytesIO()
    write_table(streams[0], [batch], output_format)
    monkeypatch.setattr("nntrain.io.table_writer._MIN_KERNEL_VALUES", 0)
    write_table(streams[1], [batch], output_format)
    assert streams[0].getvalue() == streams[1].getvalue()


def test_parsed_floats_are_correctly_rounded():
    rng = np.random.default_rng(0)
    cells = [
        *("0", "-0", "007", "5.", "1e22", "1E+3", "-1.5e-07"),
        *(f"{2**53 + k}" for k in range(9)),
        *(f"{2**52 + k}.5" for k in range(9)),
        *map(repr, (rng.choice([-1, 1], 3000) * 10 ** rng.uniform(-5, 15, 3000)).tolist()),
        *(f"{rng.integers(10 ** rng.integers(1, 19))}e-{rng.integers(23)}" for _ in range(3000)),
    ]
    [values] = split_text("\n".join(cells) + "\n", [True])
    assert values.tobytes() == np.array(list(map(float, cells))).tobytes()


def test_regular_chunk_may_have_missing_numbers_quotes_and_carriage_returns():
    first, labels, second = split_text('1,"a, b",\r\nNA,,2\n3, é ,4\n', [True, False, True])
    np.testing.assert_array_equal([first, second], [[1, np.nan, 3], [np.nan, 2, 4]])
    assert labels.arrow.to_pylist() == ["a, b", "", " é "]


@pytest.mark.parametrize(
    "line",
    [
        *("", ",", ",a", "1", "1,a,b", "1,a\rb", '1,"a', '1,a"', '1,"a""b"', '1,"a\nb"', '1,"2,5"', '"1",a'),
        *(f"{cell},a" for cell in ("inf", "NAN", "-", " 1", "1e", "1e23", "1e-400", "1.2.3", "9" * 19, "1" * 40, "5%")),
    ],
)
def test_irregular_line_is_declined(line):
    assert split_text("1,a\n2,b\n") is not None
    assert split_text(f"1,a\n{line}\n2,b\n") is None


def test_repeated_header_with_numeric_names_is_skipped_in_a_parsed_chunk(monkeypatch, write_file):
    monkeypatch.setattr("nntrain.io.csv_reader.CHUNK_BYTES", 200)
    names = ["sample", "400.0", "402.50"]
    path = write_file([",".join(names), *(f"s{index},0.{index}1,1.5" for index in range(30))] * 3)
    tables = list(read_tables(path, ReadOptions(is_prediction=True, number_columns=names[1:]), names))
    assert isinstance(tables[1].columns["400.0"], np.ndarray)
    assert sum(map(len, tables)) == 90
