"""Helpers that the engine's tests share."""

from contextlib import contextmanager

import numpy as np
import pytest

from nntrain.engine.thread_group import ThreadGroup

parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@contextmanager
def record_and_replay():
    """Yield an empty tape, and replay the tape on one thread when the `with` block exits."""
    group = ThreadGroup(1)
    yield group.tapes[0]
    group.run_tapes()


def make_random_array(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
