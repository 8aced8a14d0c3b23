"""The summary of a column that `fit` and `init` print."""

from typing import NamedTuple

EXCLUDED = "excluded"
"""The `ColumnSummary.kind` of a column that is not used as an input."""


class ColumnSummary(NamedTuple):
    """The inferred type or configured role (`kind`) of the column `name`, with a `detail` for display."""

    name: str
    kind: str
    detail: str = ""
