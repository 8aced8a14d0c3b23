"""Checks that the values of a target are in the support of its head."""

from nntrain.dataset import Array
from nntrain.io.read_options import Support
from nntrain.preprocessing.parser import ColumnParser

_NEGATIVE_REASON = (
    "is negative, but the model predicts a count or an amount; correct the cell, add the value to data.missing, or "
    "train it with a linear head, which data.exposure does not scale"
)
_ZERO_REASON = "is 0, but model.output 'gamma' requires positive targets; correct the cell, or train with 'tweedie'"
_FRACTION_REASON = (
    "is not an integer, but model.output requires counts; for a rate, train on the count with data.exposure, and for "
    "an amount, train with model.output: tweedie"
)


def check_support(parser: ColumnParser, name: str, values: Array, support: Support) -> None:
    """Raise a `DataError` for a cell of the target `name` whose entry in `values` is outside `support`."""
    violations = {_NEGATIVE_REASON: values < 0}
    if support == "positive":
        violations[_ZERO_REASON] = values == 0
    elif support == "count":
        violations[_FRACTION_REASON] = values % 1 > 0
    for reason, is_invalid in violations.items():
        if is_invalid.any():
            raise parser.table.make_cell_error(name, int(is_invalid.argmax()), reason)
