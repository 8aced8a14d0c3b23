"""Detects the columns that store the index of a data frame. In a table that was sorted, an index leaks the target."""

import numpy as np

from nntrain.dataset import find_unique
from nntrain.io.table import Table
from nntrain.patterns import compile_lazily
from nntrain.preprocessing.column_types.base import ParsedColumn

DATA_FRAME_INDEX = "a data frame index"
MIN_DISTINCT_VALUES = 20
MIN_DISTINCT_FRACTION = 0.1

_ARROW_INDEX_PATTERN = compile_lazily(r"__index_level_\d+__")
# The names that pandas and R give to a first column without a header, and those of `DataFrame.reset_index`.
_GENERATED_NAME_PATTERN = compile_lazily(r"Unnamed: 0(\.\d+)*|\.\.\.1|index|level_0")


def is_index_column(table: Table, parsed: ParsedColumn) -> bool:
    """Return whether `table` declares the column `parsed` as an index, or it has an index's name and values.

    The values of an index repeat after `pandas.concat` or after sampling with replacement.
    """
    name = parsed.column.name
    if name in table.index_names or _ARROW_INDEX_PATTERN.fullmatch(name):
        return True
    has_blank_name = table.has_header and name == "column_1" and "column_2" not in table.columns
    if not (parsed.column.is_numeric and (has_blank_name or _GENERATED_NAME_PATTERN.fullmatch(name))):
        return False
    values = parsed.values
    is_row_position = (values >= 0) & (values == np.floor(values))
    min_distinct_count = max(MIN_DISTINCT_VALUES, MIN_DISTINCT_FRACTION * len(values))
    return bool(is_row_position.all()) and len(find_unique(values)) > min_distinct_count
