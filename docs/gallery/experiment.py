"""The definition of an experiment, and its result."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from docs.gallery.runner import ConfigRunner

type AxesGrid = Any
"""The value of `Figure.subplots`: an array of axes, or a single `Axes` for a 1x1 grid."""


class Claim(NamedTuple):
    """A statement in docs/gallery.md, and whether the measured values support it."""

    text: str
    is_supported: bool
    depends_on_timing: bool = False  # wall-clock times are not reproducible, so the tests skip such a claim


class ExperimentResult(NamedTuple):
    """The claims and the figure of an experiment. `plot_figure` receives a grid of axes of the shape `grid_shape`."""

    claims: Sequence[Claim]
    plot_figure: Callable[[AxesGrid], None]
    grid_shape: tuple[int, int] = (1, 3)
    panel_size: tuple[float, float] = (2.9, 2.7)  # width and height, in inches


class Experiment(NamedTuple):
    """A section of docs/gallery.md. `name` is its command-line argument and the stem of its image file."""

    name: str
    title: str
    compute_result: Callable[[ConfigRunner], ExperimentResult]

    @property
    def description(self) -> str:
        """The introduction of the section: the docstring of `compute_result`, without its summary line."""
        _summary, _, body = (inspect.getdoc(self.compute_result) or "").partition("\n\n")
        return body


def replace_legend_with_title(axes: Axes, title: str) -> None:
    """Set the `title` of `axes` and remove the legend, which the report's plots draw at the same position."""
    if legend := axes.get_legend():
        legend.remove()
    axes.set_title(title)
