"""Formats float64 columns with a kernel. The text equals Arrow's, which takes 3 times as long to cast and join."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nntrain.dataset import Array
from nntrain.engine.language import Scalars, Strided
from nntrain.engine.tape import call_kernel
from nntrain.io.arrow import ArrowArray
from nntrain.io.float_kernels import MAX_FORMATTED, MAX_FORMATTED_BYTES, MIN_FORMATTED, format_float, get_powers_of_ten

COMMA = ord(",")
MAX_STRING_BYTES = 2**31 - 1  # of an Arrow array


def format_rows(
    values: Scalars, bits: Scalars, powers: Scalars, suffix: Scalars, offsets: Scalars, out: Scalars, out_words: Strided
) -> bool:
    """Write each row of the (columns, rows) `values` to `out`, and its end to offsets[row + 1]. Return the success."""
    index = 0
    for row in range(values.shape[1]):
        for column in range(len(values)):
            value = values[column, row]
            if not (MIN_FORMATTED <= abs(value) < MAX_FORMATTED or value == 0):
                return False
            index = format_float(value, bits[column, row], powers, out, out_words, index)
            out[index] = COMMA
            index += 1
        index -= 1
        for suffix_index in range(len(suffix)):
            out[index] = suffix[suffix_index]
            index += 1
        offsets[row + 1] = index
    return True


def try_format_floats(columns: Sequence[Array], suffix: str = "") -> ArrowArray | None:
    """Return one string for each row of the float64 `columns`: its values separated by commas, and then `suffix`.

    Return None if a value is NaN, or outside the range of `format_float`.
    """
    values = np.stack(columns)
    row_count = values.shape[1]
    capacity = values.size * (MAX_FORMATTED_BYTES + 1) + row_count * len(suffix)
    if capacity > MAX_STRING_BYTES:
        return None
    offsets = np.zeros(row_count + 1, np.int32)
    text = pa.allocate_buffer(capacity)
    suffix_codes = np.frombuffer(suffix.encode(), np.uint8)
    words = np.ndarray(capacity - 7, np.int64, text, strides=(1,))
    outputs = offsets, np.frombuffer(text, np.uint8), words
    if not call_kernel(format_rows, values, values.view(np.int64), get_powers_of_ten(), suffix_codes, *outputs):
        return None
    return pa.Array.from_buffers(pa.string(), row_count, [None, pa.py_buffer(offsets), text])
