"""Detects new data whose percentages differ a hundredfold from those of the training file, such as 30 for "30%"."""

import numpy as np

from nntrain.dataset import Array
from nntrain.heads.targets import NumericTargets
from nntrain.io.number_affixes import PERCENT
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.parser import ColumnParser
from nntrain.preprocessing.percentages import SCALE_HINT, find_percent_signs


def check_input_percent_scales(encoder: Encoder, parser: ColumnParser, features: Array) -> None:
    """Check each numeric input of `parser.table`, whose values are in the unscaled `features`."""
    magnitudes = np.maximum(np.abs(encoder.scaler.low), np.abs(encoder.scaler.high))
    if encoder.schema.shape:  # the statistics are those of each channel
        magnitudes = np.resize(magnitudes, features.shape[1])
    index = 0
    for column in encoder.columns:
        if isinstance(column, NumberColumn):
            _check_percent_scale(parser, column, features[:, index], magnitudes[index])
        index += len(column.numeric_feature_names)


def check_target_percent_scales(encoder: Encoder, parser: ColumnParser, values: Array) -> None:
    """Check each numeric target of `parser.table`, whose unscaled `values` are (rows, targets)."""
    for column, targets, column_values in zip(encoder.schema.targets, encoder.targets.by_target, values.T, strict=True):
        if isinstance(targets, NumericTargets) and isinstance(column, NumberColumn):
            shift = targets.shift[0]
            scale = targets.scale[0]
            magnitude = np.exp(shift + 2 * scale) if targets.log else abs(shift) + 2 * scale
            _check_percent_scale(parser, column, column_values, magnitude)


def _check_percent_scale(parser: ColumnParser, column: NumberColumn, values: Array, magnitude: float) -> None:
    """Raise a `DataError` if `values` match the largest training `magnitude` only if 30 is read as 30%.

    That requires percent signs in either the training file or `parser.table`, but not in both.
    """
    if parser.options.percent or column.percent:
        return
    has_sign = find_percent_signs(parser, column.name)
    if column.unit != PERCENT and not has_sign.any():
        return
    if column.unit == PERCENT:
        is_suspect = ~has_sign & (np.abs(values) > max(1, 3 * magnitude))
        reason = "has no percent sign, unlike the training cells, in which 30% was 0.3"
    else:
        is_suspect = has_sign & (magnitude > 3 * max(1, np.abs(values[has_sign]).max(initial=0)))
        reason = f"has a percent sign, unlike the training cells, which reached about {magnitude:.3g}"
    if is_suspect.any():
        raise parser.table.make_cell_error(column.name, int(is_suspect.argmax()), f"{reason}; {SCALE_HINT}")
