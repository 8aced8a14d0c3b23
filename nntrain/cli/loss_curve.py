"""Renders the loss curves as Unicode braille characters, each of which has 2 x 4 dots."""

from collections.abc import Mapping

import numpy as np

from nntrain.cli.terminal import ColoredLine, Span
from nntrain.dataset import Array
from nntrain.formatting import format_number

BRAILLE_BLANK = 0x2800
BRAILLE_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])  # indexed by [y, x]
DOTS_PER_CELL_Y, DOTS_PER_CELL_X = BRAILLE_DOT_BITS.shape
SAMPLES_PER_CELL = 16  # enough interpolated points to draw a steep segment without discontinuities
MIN_LOG_SCALE_RATIO = 10
SERIES_COLORS = {"train_loss": "cyan", "validation_loss": "magenta"}


def render_loss_curve(
    history: Mapping[str, list[float]], best_epoch: int | None, width: int = 60, height: int = 8
) -> list[ColoredLine]:
    """Plot the losses in `history` in `width` x `height` characters. Return [] if no loss has two finite values."""
    epochs = np.array(history.get("epoch", []))
    series = {name: np.array(history[name]) for name in SERIES_COLORS if np.isfinite(history.get(name, [])).sum() > 1}
    if not series or epochs.min() == epochs.max():
        return []
    finite_losses = np.concatenate([losses[np.isfinite(losses)] for losses in series.values()])
    min_loss = finite_losses.min()
    max_loss = finite_losses.max()
    is_log_scale = min_loss > 0 and max_loss > MIN_LOG_SCALE_RATIO * min_loss
    transform = np.log if is_log_scale else np.asarray
    y_range = (transform(max_loss) - transform(min_loss)) or 1
    x = (epochs - epochs.min()) / np.ptp(epochs)
    grids = {
        name: _rasterize_polyline(x, (transform(max_loss) - transform(losses)) / y_range, width, height)
        for name, losses in series.items()
    }

    tick_labels = {0: format_number(float(max_loss)), height - 1: format_number(float(min_loss))}
    label_width = max(map(len, tick_labels.values()))
    indent = " " * (label_width + 1)
    lines: list[ColoredLine] = []
    for row in range(height):
        y_axis = f"{tick_labels[row]:>{label_width}} ┤" if row in tick_labels else f"{indent}│"
        lines.append([Span(y_axis), *_render_row(grids, row)])
    lines += [[Span(indent + text)] for text in _format_x_axis(epochs, best_epoch, width)]

    legend = [Span(f"⠒⠒ {name.replace('_', ' ')}  ", SERIES_COLORS[name]) for name in series]
    annotations = []
    if best_epoch:
        annotations.append("▲ best epoch")
    if is_log_scale:
        annotations.append("log scale")
    return [*lines, [Span(f"{indent} "), *legend, Span("  ".join(annotations))]]


def _format_x_axis(epochs: Array, best_epoch: int | None, width: int) -> tuple[str, str]:
    """Return the axis line, with a marker at `best_epoch`, and the line of tick labels."""
    axis = ["─"] * width
    if best_epoch:
        marker_index = int((best_epoch - epochs.min()) / np.ptp(epochs) * width)
        axis[min(width - 1, max(0, marker_index))] = "▲"
    last_label = f"epoch {epochs.max():,.0f}"
    return f"└{''.join(axis)}", f" {epochs.min():<{width - len(last_label)},.0f}{last_label}"


def _rasterize_polyline(x: Array, y: Array, width: int, height: int) -> Array:
    """Return the (height, width) braille bit masks of the polyline through the points (`x`, `y`) of the unit square.

    `y` increases downward. Points in the same column of dots are averaged, and non-finite points are skipped.
    """
    is_finite = np.isfinite(y)
    point_columns = np.rint(x[is_finite] * (DOTS_PER_CELL_X * width - 1)).astype(int)
    counts = np.bincount(point_columns)
    occupied_columns = np.flatnonzero(counts)
    mean_y = np.bincount(point_columns, y[is_finite])[occupied_columns] / counts[occupied_columns]
    sample_x = np.linspace(occupied_columns[0], occupied_columns[-1], SAMPLES_PER_CELL * width * height)
    sample_y = np.interp(sample_x, occupied_columns, mean_y) * (DOTS_PER_CELL_Y * height - 1)
    cell_y, dot_y = np.divmod(np.rint(sample_y).astype(int), DOTS_PER_CELL_Y)
    cell_x, dot_x = np.divmod(np.rint(sample_x).astype(int), DOTS_PER_CELL_X)
    grid = np.zeros((height, width), int)
    np.bitwise_or.at(grid, (cell_y, cell_x), BRAILLE_DOT_BITS[dot_y, dot_x])
    return grid


def _render_row(grids: Mapping[str, Array], row: int) -> list[Span]:
    """Merge `row` of all `grids`. A cell that two series share has the dots of both and the color of the last."""
    spans = []
    for masks in zip(*(grid[row] for grid in grids.values()), strict=True):
        series_names = [name for name, mask in zip(grids, masks, strict=True) if mask]
        if series_names:
            spans.append(Span(chr(BRAILLE_BLANK + np.bitwise_or.reduce(masks)), SERIES_COLORS[series_names[-1]]))
        else:
            spans.append(Span(" "))
    return spans
