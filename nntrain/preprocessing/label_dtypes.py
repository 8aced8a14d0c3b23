"""Infers the NumPy dtype in which the Python API returns the classes of a target."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from nntrain.heads.targets import convert_labels
from nntrain.io.cells import TextColumn, to_labels
from nntrain.io.table import Table


def infer_label_dtype(table: Table, name: str, classes: Sequence[str]) -> str:
    """Return the dtype of the `classes` of the column `name`, or "" if they are strings.

    The strings of a typed source stay strings. Otherwise a dtype must preserve the spelling of every class, so that
    "01" and "1.10" in a text file stay strings too.
    """
    cells = table.columns[name]
    candidates = ["bool", "int64", "uint64", "float64"]
    if isinstance(cells, TextColumn):
        if not (table.separator or cells.is_formatted):
            return ""
    elif cells.dtype.kind == "f" and not np.isnan(cells).any():  # with NaN, the floats may be nullable integers
        candidates = [cells.dtype.name]
    return next((dtype for dtype in candidates if _preserves_spelling(classes, dtype)), "")


def _preserves_spelling(classes: Sequence[str], dtype: str) -> bool:
    """Return whether `classes` convert to distinct values of `dtype` that are formatted as `classes` again."""
    with suppress(ValueError, OverflowError):
        spellings = to_labels(convert_labels(classes, dtype)).tolist()
        is_float = dtype.startswith("float")
        expected = [label.removesuffix(".0") if is_float else label for label in classes]
        return len(set(spellings)) == len(classes) and list(map(str.lower, spellings)) == list(map(str.lower, expected))
    return False
