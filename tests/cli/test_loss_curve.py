import numpy as np
import pytest

from nntrain.cli.loss_curve import render_loss_curve

WIDTH = 40
HEIGHT = 8


@pytest.mark.parametrize("losses", [[3.0, 1.0], [1.0, 1.0, 1.0], [5.0, np.nan, -2.0], list(np.geomspace(9, 1e-6, 999))])
def test_loss_curve_spans_plot_area(losses):
    history = {"epoch": list(range(1, len(losses) + 1)), "train_loss": losses}
    colored_lines = render_loss_curve(history, best_epoch=len(losses), width=WIDTH, height=HEIGHT)
    lines = ["".join(span.text for span in line) for line in colored_lines]
    plot_rows = [line[-WIDTH:] for line in lines[:HEIGHT]]
    last_point_row = HEIGHT - 1 if losses[0] > losses[-1] else 0
    assert plot_rows[0][0] != " "
    assert plot_rows[last_point_row][-1] != " "
    assert lines[HEIGHT].endswith("▲")
