"""Argument validation and placeholder binding on tapes."""

import numpy as np
import pytest

from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.ops.elementwise import copy_transposed
from nntrain.engine.tape import Placeholder, Tape
from nntrain.engine.thread_group import ThreadGroup
from tests.engine.helpers import make_random_array


@pytest.fixture
def square():
    return allocate_aligned_zeros((LANES, LANES), np.float32)


def test_record_rejects_last_axis_that_is_not_a_multiple_of_lanes(square):
    with pytest.raises(ValueError, match=rf"multiple of LANES={LANES}, but the array has shape \({LANES}, 5\)"):
        Tape().record(copy_transposed, square[:, :5], square)


def test_record_rejects_non_contiguous_last_axis(square):
    with pytest.raises(ValueError, match=rf"must be contiguous, but the array has strides \(4, {4 * LANES}\)"):
        Tape().record(copy_transposed, square.T, square)


def test_bind_rejects_mismatched_dtype(square):
    with pytest.raises(TypeError, match="expects dtype=float64 and ndim=2, but `array` has dtype=float32"):
        Placeholder(np.float64, 2).bind(square)


@pytest.mark.parametrize("is_writable", [True, False])
def test_placeholder_binds_views_with_any_offset_and_row_stride(square, is_writable):
    placeholder = Placeholder(np.float32, 2)
    group = ThreadGroup(1)
    group.tapes[0].record(copy_transposed, placeholder, square)
    base = make_random_array((3 * LANES, 2 * LANES), np.float32)
    base.flags.writeable = is_writable
    contiguous = base.reshape(-1, LANES)
    views = [
        base[:LANES, :LANES],
        base[LANES : 2 * LANES, LANES:],
        base[::-3, :LANES],
        contiguous[:LANES],
        contiguous[3 : 3 + LANES],
    ]
    for view in views:
        placeholder.bind(view)
        group.run_tapes()
        np.testing.assert_array_equal(square, view.T)
