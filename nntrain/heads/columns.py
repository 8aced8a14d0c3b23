"""The options and the names of the columns that `predict` writes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nntrain.dataset import Array

type Columns = dict[str, Array]
type RowColumnBuilder = Callable[[float | None], Columns]
"""Maps a decision threshold to the default columns for the first example of a tile, after each run of its tape."""


class ColumnOptions(NamedTuple):
    """The options for the columns of `predict`.

    `make_label_column` maps labels and class indices to a column. By default it has the type of the training labels.
    """

    quantiles: Sequence[float] = ()
    sample_count: int = 0
    components: bool = False
    seed: int = 0
    threshold: float | None = None
    make_label_column: Callable[[Sequence[str], Array], Any] | None = None
    explain: bool = False


def name_sample_columns(samples: Array) -> Columns:
    """Split (rows, sample_count, ...) `samples` into the columns sample_1, sample_2, ..."""
    return {f"sample_{index + 1}": samples[:, index] for index in range(samples.shape[1])}


def name_component_columns(parameters: Columns) -> Columns:
    """Split each (rows, components, ...) array of `parameters` into the columns component_<k>_<name>."""
    component_count = parameters["weight"].shape[1]
    return {
        f"component_{component + 1}_{name}": values[:, component]
        for component in range(component_count)
        for name, values in parameters.items()
    }
