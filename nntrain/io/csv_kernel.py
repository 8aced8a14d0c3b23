"""Splits a regular chunk of delimited text and parses its numbers in one pass, 3 times as fast as Arrow does both."""

import numpy as np
import pyarrow as pa

from nntrain.dataset import Array
from nntrain.engine.language import Scalars, inline
from nntrain.engine.tape import call_kernel
from nntrain.io.arrow import from_numpy
from nntrain.io.cells import Cells, TextColumn
from nntrain.io.float_kernels import ZERO, get_powers_of_ten, parse_float

LINE_FEED, CARRIAGE_RETURN, QUOTE, COMMA, UPPER_N, UPPER_A = b'\n\r",NA'
NAN = float("nan")


@inline
def find_cell_end(text: Scalars, index: int, terminator: int) -> int:
    """Return the index of the next `terminator`, quote, line break, or comma that may be a decimal mark."""
    while True:
        code = text[index]
        if code == terminator:
            return index
        if code <= COMMA:
            is_decimal_mark = code == COMMA and ZERO <= text[index + 1] <= ZERO + 9
            if is_decimal_mark | (code == QUOTE) | (code == LINE_FEED) | (code == CARRIAGE_RETURN):
                return index
        index += 1


def split_rows(
    text: Scalars, delimiter: int, is_number: Scalars, powers: Scalars, numbers: Scalars, bounds: Scalars
) -> bool:
    """Parse `text` into the (columns, rows) `numbers`, and the start and end of each other cell into `bounds`.

    Return False for anything irregular: another cell count, a quote or line break within a cell, a row without a
    number, or a cell of a number column that is not "", "NA" or supported by `parse_float`.
    """
    index = 0
    bound_count = 0
    last_column = len(is_number) - 1
    for row in range(numbers.shape[1]):
        number_index = 0
        has_number = False
        if index == len(text):
            return False
        for column in range(len(is_number)):
            if is_number[column]:
                stop, value = parse_float(text, index, powers)
                if stop > index:
                    has_number = True
                    index = stop
                else:
                    value = NAN
                    if text[index] == UPPER_N and text[index + 1] == UPPER_A:
                        index += 2
                numbers[number_index, row] = value
                number_index += 1
            else:
                is_quoted = text[index] == QUOTE
                bounds[bound_count] = index + is_quoted
                index = find_cell_end(text, index + is_quoted, QUOTE if is_quoted else delimiter)
                bounds[bound_count + 1] = index
                bound_count += 2
                if is_quoted != (text[index] == QUOTE):
                    return False
                index += is_quoted
            if column == last_column:
                index += text[index] == CARRIAGE_RETURN
            if text[index] != (LINE_FEED if column == last_column else delimiter):
                return False
            index += 1
        if not has_number:
            return False
    return index == len(text)


def try_split_chunk(text: bytes, line_count: int, delimiter: str, is_number: Array) -> list[Cells] | None:
    """Return the columns of `text`, as float64 arrays where the mask `is_number` is set, or None if it is irregular."""
    if not text.endswith(b"\n"):  # every loop of the kernel ends at a line feed
        return None
    number_count = int(is_number.sum())
    bounds_per_row = 2 * (len(is_number) - number_count)
    if line_count * len(is_number) > len(text):
        return None
    numbers = np.empty((number_count, line_count))
    bounds = np.zeros(line_count * bounds_per_row + 1, np.int32)
    bounds[-1] = len(text)
    codes = np.frombuffer(text, np.uint8)
    if not call_kernel(
        split_rows, codes, ord(delimiter), is_number.view(np.uint8), get_powers_of_ten(), numbers, bounds
    ):
        return None
    # Every other piece of the text is a cell.
    pieces = pa.Array.from_buffers(pa.string(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(text)])
    number_columns = iter(numbers)
    text_columns = (
        TextColumn(pa.chunked_array([pieces.take(from_numpy(np.arange(start, len(pieces), bounds_per_row)))]))
        for start in range(0, bounds_per_row, 2)
    )
    return [next(number_columns) if flag else next(text_columns) for flag in is_number]
