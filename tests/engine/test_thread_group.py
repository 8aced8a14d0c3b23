"""Barriers, work stealing and the floating-point mode during replay."""

import numpy as np
import pytest

from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.language import Scalars
from nntrain.engine.thread_group import ThreadGroup
from tests.engine.helpers import record_and_replay


def add_right_neighbor(values: Scalars, thread_index: int, step: int):
    neighbor_index = (thread_index + 1) % values.shape[1]
    values[step + 1, thread_index] = values[step, thread_index] + values[step, neighbor_index]


def test_replay_restores_denormal_arithmetic_on_the_calling_thread():
    with record_and_replay() as tape:
        tape.record(add_right_neighbor, allocate_aligned_zeros((2, 1), np.int64), 0, 0)
    assert np.float32(1e-38) / np.float32(100) > 0


@pytest.mark.parametrize("start_workers", [True, False])
def test_barriers_synchronize_tapes_with_oversubscribed_or_absent_workers(start_workers, monkeypatch):
    thread_count = 7
    step_count = 40
    group = ThreadGroup(thread_count)
    values = allocate_aligned_zeros((step_count + 1, thread_count), np.int64)
    for thread_index, tape in enumerate(group.tapes):
        for step in range(step_count):
            tape.record(add_right_neighbor, values, thread_index, step)
            group.record_barrier(tape)
    if not start_workers:
        monkeypatch.setattr(group, "_start_workers", lambda: None)
    for seed in range(300):
        values[0] = np.random.default_rng(seed).integers(100, size=thread_count)
        group.run_tapes()
        np.testing.assert_array_equal(values[1:], values[:-1] + np.roll(values[:-1], -1, axis=1))
