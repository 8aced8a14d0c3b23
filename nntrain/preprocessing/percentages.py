"""Percentages: "30%" is the fraction 0.3, as in a spreadsheet's percent cell, unless `data.percent` is "points"."""

from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array
from nntrain.io.cells import TextColumn
from nntrain.io.number_affixes import PERCENT
from nntrain.preprocessing.parser import ColumnParser

if TYPE_CHECKING:
    from nntrain.preprocessing.column_types.number import NumberColumn

POINTS = "points"

SCALE_HINT = "set data.percent to points if 30 means 30%, or to fraction if 0.3 does"


def find_percent_signs(parser: ColumnParser, name: str) -> Array:
    """Return a mask of the rows of the numeric column `name` whose cell has a percent sign."""
    if isinstance(parser.table.columns[name], TextColumn):
        text = parser.get_number_text(name)
        if not text.decimal_separators:
            return text.affixed_text.select_rows(lambda affix: affix.unit == PERCENT)
    return np.zeros(len(parser.table), bool)


def convert_percentages(parser: ColumnParser, column: NumberColumn, values: Array) -> Array:
    """Convert `values`, the numbers as they are written in the cells, to the scale `column.percent`.

    A number without a percent sign is in the scale `parser.options.percent`, or else in that of `column`.
    """
    has_sign = find_percent_signs(parser, column.name)
    plain_scale = parser.options.percent or column.percent
    if not plain_scale and has_sign.any() and (is_ambiguous := ~has_sign & (np.abs(values) > 1)).any():
        reason = f"has no percent sign, unlike other cells of this column; {SCALE_HINT}"
        raise parser.table.make_cell_error(column.name, int(is_ambiguous.argmax()), reason)
    is_in_points = has_sign | (plain_scale == POINTS)
    if column.percent == POINTS:
        return np.where(is_in_points, values, values * 100)
    return np.where(is_in_points, values / 100, values)
