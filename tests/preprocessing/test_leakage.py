"""The warning about inputs that determine the target."""

import numpy as np
import pytest


def make_lines(compute_target):
    """Return a table with random integer inputs a, b and c, and the target y = compute_target(a, b)."""
    rows = np.random.default_rng(0).integers(0, 1000, (200, 3)).tolist()
    return ["a,b,c,y", *(f"{a},{b},{c},{compute_target(a, b)}" for a, b, c in rows)]


@pytest.mark.parametrize(
    ("compute_target", "expected"),
    [
        (lambda a, b: a + b + 0.5, "exact function of 'a', 'b'."),
        (lambda a, b: np.exp(b / 99), "exact function of 'b'."),
        (lambda a, b: a > 500, "exact function of 'a'."),
    ],
    ids=["linear", "monotonic", "separable"],
)
def test_leakage_warning_lists_the_inputs_that_determine_the_target(load_test_splits, caplog, compute_target, expected):
    load_test_splits(make_lines(compute_target))
    assert expected in caplog.text


def test_non_monotonic_nonlinear_target_causes_no_leakage_warning(load_test_splits, caplog):
    load_test_splits(make_lines(lambda a, b: a * b % 11 + 0.5))
    assert not caplog.text
