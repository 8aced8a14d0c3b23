"""The style that all plots share, and helpers that display user-supplied text safely."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from nntrain.dataset import Array
from nntrain.formatting import truncate_text

TEXT_COLOR = "#1f2933"
GRAY = "#616e7c"
LIGHT_GRAY = "#9aa5b1"
GRID_COLOR = "#e9edf1"
BLUE = "#2563a8"
ORANGE = "#dd6b20"
# Adjacent colors differ in lightness as well as in hue, so that color-blind readers can distinguish them.
COLORS = (BLUE, ORANGE, "#2a9d8f", "#8e5ea2", "#d4a72c", "#c8475f", "#5fb0d9", "#6b7b3a", "#8a6552", "#52606d")
SEQUENTIAL_COLORMAP = LinearSegmentedColormap.from_list("sequential", ["#ffffff", "#a9c7e8", BLUE, "#12335a"])
DIVERGING_COLORMAP = LinearSegmentedColormap.from_list(
    "diverging", ["#174a86", "#7fa9d8", "#f7f7f5", "#f0a672", "#b5480c"]
)

# In inches, so that text has the same size in the two-column and the three-column layout of the page.
HALF_WIDTH_SIZE = (4.6, 3.1)
THIRD_WIDTH_SIZE = (3.3, 3.0)

MAX_VECTOR_POINTS = 300  # a larger scatter plot is rasterized, which bounds the size of the SVG
DEFAULT_AXES_WIDTH = 0.775  # Matplotlib's, as a fraction of the figure's width
LEGEND_CHARACTERS_PER_INCH = 11
LEGEND_HANDLE_CHARACTERS = 5  # the width of a handle and its padding
LEGEND_OVERFLOW_CHARACTERS = 6  # how far a legend of one row may extend beyond the axes

RC_PARAMS: dict[str, Any] = {
    "text.parse_math": False,  # a $ in a column name is literal
    "svg.fonttype": "none",  # the browser renders the text, so every script is supported
    "svg.hashsalt": "nntrain",
    "savefig.dpi": 170,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.edgecolor": LIGHT_GRAY,
    "axes.labelcolor": GRAY,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-4, 7),
    "grid.color": GRID_COLOR,
    "lines.linewidth": 1.6,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 1.4,
    "legend.labelspacing": 0.3,
    "legend.columnspacing": 1.2,
    "date.converter": "concise",
    "image.interpolation": "none",
    "xtick.color": LIGHT_GRAY,
    "xtick.labelcolor": GRAY,
    "ytick.color": LIGHT_GRAY,
    "ytick.labelcolor": GRAY,
}


@contextmanager
def create_axes(
    row_count: int = 1, column_count: int = 1, size: tuple[float, float] = HALF_WIDTH_SIZE, **subplot_options: Any
) -> Iterator[Any]:
    """Yield a styled figure and its grid of axes, each of `size` inches.

    Save the figure inside the `with` block, because Matplotlib reads its rcParams while it renders.
    """
    with matplotlib.style.context(RC_PARAMS, after_reset=True), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        width, height = size
        figure = Figure(figsize=(width * column_count, height * row_count))
        yield figure, figure.subplots(row_count, column_count, **subplot_options)


def set_axis_labels(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set_xlabel(truncate_text(x_label, 40))
    axes.set_ylabel(truncate_text(y_label, 34))


def add_legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str], **options: Any) -> None:
    """Add a legend to `axes`, passing `options` to `Axes.legend`. Without `options`, it is above the axes."""
    labels = [truncate_text(label, 22) for label in labels]
    if not options:
        column_count = _choose_legend_column_count(axes, labels)
        options = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": column_count, "borderaxespad": 0.1}
    # `Axes.legend` treats a label that starts with an underscore as hidden, so the labels are set afterwards.
    texts = axes.legend(handles, ["-"] * len(labels), **options).get_texts()
    for text, label in zip(texts, labels, strict=True):
        text.set_text(label)


def _choose_legend_column_count(axes: Axes, labels: Sequence[str]) -> int:
    figure_inches = axes.figure.bbox.width / axes.figure.dpi
    relative_width = axes.get_position(original=True).width / DEFAULT_AXES_WIDTH
    available_width = LEGEND_CHARACTERS_PER_INCH * figure_inches * relative_width
    entry_widths = [len(label) + LEGEND_HANDLE_CHARACTERS for label in labels]
    if sum(entry_widths) < available_width + LEGEND_OVERFLOW_CHARACTERS:
        return len(labels)
    return max(1, int(available_width / max(entry_widths)))


def set_log_scale(axis: Axis) -> None:
    """Make `axis` logarithmic, after plotting. Tick labels are plain numbers, as the default ones need mathtext."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    low, high = axis.get_view_interval()
    if high > 300 * low:
        axis.set_major_locator(LogLocator(subs=(1,)))
    elif high > 30 * low:
        axis.set_major_locator(LogLocator(subs=(1, 3)))
    elif high > 5 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(MaxNLocator(5))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}".replace("e-0", "e-")))
    axis.set_minor_locator(NullLocator())


def plot_points(axes: Axes, x: Array, y: Array, color: Any = BLUE, total_count: int = 0, **options: Any) -> Artist:
    """Draw a scatter plot whose marker size and opacity decrease with the number of points.

    `total_count` is the number of points of all scatter plots on `axes`, if this is one of several.
    """
    count = max(len(x), total_count, 1)
    defaults = {"s": np.clip(300 / count**0.5, 4, 22), "alpha": np.clip(14 / count**0.5, 0.3, 0.85), "lw": 0}
    return axes.scatter(x, y, color=color, rasterized=len(x) > MAX_VECTOR_POINTS, **defaults | options)


def plot_reference_line(axes: Axes, x: Sequence[float], y: Sequence[float]) -> None:
    """Draw a dashed line through (`x`, `y`), which marks a perfect or a chance-level result."""
    axes.plot(x, y, color=LIGHT_GRAY, linewidth=1, linestyle=(0, (4, 3)), zorder=1.5)


def format_unit_square(axes: Axes, x_label: str, y_label: str) -> None:
    """Set both limits of `axes` to 0 to 1, apply `x_label` and `y_label`, and draw the diagonal."""
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    plot_reference_line(axes, (0, 1), (0, 1))
    set_axis_labels(axes, x_label, y_label)
