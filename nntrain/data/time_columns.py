"""Parses the columns of data.time into one sortable number for each row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nntrain.dataset import Array
from nntrain.errors import ConfigError
from nntrain.io.cells import EncodedLabels, to_labels
from nntrain.io.dates import MONTH_NUMBERS
from nntrain.io.read_options import ReadOptions
from nntrain.io.table import Table, quote_text
from nntrain.preprocessing.column_types.date import DateColumn
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.type_inference import parse_training_column

_PERIOD_NUMBERS = {
    **MONTH_NUMBERS,
    **{f"q{quarter}": quarter for quarter in range(1, 5)},
    **{f"{number:0{width}}": number for number in range(54) for width in (1, 2)},
}


def parse_times(table: Table, options: ReadOptions, names: Sequence[str]) -> Array:
    """Return the time of each row from the columns `names`, or NaN. Without `names`, it is the row index."""
    if not names:
        return np.arange(len(table))
    parser = ColumnParser(table, replace(options, detect_codes=False))
    return combine_time_parts([_parse_time_column(parser, name) for name in names])


def combine_time_parts(parts: Sequence[Array]) -> Array:
    """Return numbers in the lexicographic order of `parts`, such as years and months. A NaN in any part gives NaN.

    Several parts are the digits of a mixed-radix number, in which the distinct values of the first part are 1 apart.
    """
    if len(parts) == 1:
        return parts[0]
    times = np.zeros(len(parts[0]))
    for values in reversed(parts):
        distinct_values, ranks = np.unique(values, return_inverse=True)
        times = (times + np.where(np.isnan(values), np.nan, ranks)) / len(distinct_values)
    return times * len(distinct_values)


def parse_period_labels(labels: EncodedLabels) -> Array:
    """Return the numbers of `labels` such as "Mar", "03" or "Q3", with NaN for any other label."""
    return np.array([_PERIOD_NUMBERS.get(label.lower(), np.nan) for label in labels.names], float)[labels.codes]


def _parse_time_column(parser: ColumnParser, name: str) -> Array:
    parsed = parse_training_column(parser, name)
    times = parsed.values
    if not isinstance(times, np.ndarray):
        times = parse_period_labels(to_labels(parser.table.columns[name]))
    if np.isnan(times).all():
        message = f"{quote_text(name)} contains neither dates nor numbers"
        raise ConfigError(message, ("data", "time"), hint="set data.time to a date or numeric column")
    for sentinel in parsed.column.sentinels if isinstance(parsed.column, DateColumn) else ():
        times = np.where(sentinel.match_values(times), np.nan, times)  # such as 9999-12-31, which is not a late time
    return times
