"""The elementwise functions of the kernel language, compared with NumPy."""

import numpy as np
import pytest

from nntrain.engine import language
from nntrain.engine.host import LANES
from nntrain.engine.language import Constexpr, Vectors
from tests.engine.helpers import parametrize_dtype, record_and_replay

ALTERNATING_SIGNS = np.resize([1, -1], 4096)


def map_function(function: Constexpr, x: Vectors, out: Vectors):
    for i in range(len(x)):
        out[i] = function(x[i])


def evaluate_function(name, x):
    out = np.empty_like(x)
    with record_and_replay() as tape:
        tape.record(map_function, getattr(language, name), x, out)
    return out


@parametrize_dtype
@pytest.mark.parametrize(
    ("name", "reference", "x"),
    [
        ("exp", np.exp, np.linspace(-80, 80, 4096)),
        ("expm1", np.expm1, np.geomspace(1e-12, 80, 4096) * ALTERNATING_SIGNS),
        ("log", np.log, np.geomspace(1e-30, 1e30, 4096)),
        ("tanh", np.tanh, np.geomspace(1e-12, 1e4, 4096) * ALTERNATING_SIGNS),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), np.linspace(-80, 80, 4096)),
    ],
)
def test_relative_error_is_within_five_machine_epsilons(name, reference, x, dtype):
    x = x.astype(dtype)
    np.testing.assert_allclose(evaluate_function(name, x), reference(x.astype(float)), rtol=5 * np.finfo(dtype).eps)


@parametrize_dtype
def test_sin_turns_matches_numpy(dtype):
    x = np.linspace(-4, 4, 4096).astype(dtype)
    expected = np.sin(2 * np.pi * x.astype(float))
    np.testing.assert_allclose(evaluate_function("sin_turns", x), expected, atol=20 * np.finfo(dtype).eps)


@parametrize_dtype
def test_softplus_matches_logaddexp_without_overflow(dtype):
    x = np.linspace(-256, 256, 4096).astype(dtype)
    tolerance = 20 * np.finfo(dtype).eps
    expected = np.logaddexp(0, x.astype(float))
    np.testing.assert_allclose(evaluate_function("softplus", x), expected, rtol=tolerance, atol=tolerance)


@parametrize_dtype
def test_extreme_inputs_saturate_and_nan_propagates(dtype):
    x = np.resize(np.array([-np.inf, -1e30, 1e30, np.inf, np.nan], dtype), LANES)
    np.testing.assert_array_equal(evaluate_function("tanh", x)[:5], [-1, -1, 1, 1, np.nan])
    np.testing.assert_array_equal(evaluate_function("exp", x)[[0, 1, 4]], [0, 0, np.nan])
    assert np.isnan(evaluate_function("log", x)[3:5]).all()
