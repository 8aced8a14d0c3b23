import numpy as np
import pytest

from nntrain.engine.ops.shuffle import MIN_KERNEL_LENGTH, shuffle_in_place


@pytest.mark.parametrize("length", [1, MIN_KERNEL_LENGTH, MIN_KERNEL_LENGTH + 1, 8193, 100_003])
def test_shuffle_matches_numpy_so_that_stored_runs_resume_in_the_same_order(length):
    values = np.arange(length)
    shuffle_in_place(values, np.random.default_rng(length))
    np.testing.assert_array_equal(values, np.random.default_rng(length).permutation(length))
