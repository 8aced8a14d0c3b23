"""The statistical properties of the counter-based random numbers."""

import numpy as np
import pytest
from scipy.stats import kstest

from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.language import Constexpr, Vectors
from nntrain.engine.random import sample_normal, sample_uniform
from tests.engine.helpers import record_and_replay


def draw_samples(sampler: Constexpr, keys: Vectors, out: Vectors):
    for counter in range(len(out)):
        for n in range(len(keys)):
            out[counter, n] = sampler(out, keys[n], counter)


@pytest.mark.parametrize(("sampler", "distribution"), [(sample_uniform, "uniform"), (sample_normal, "norm")])
def test_samples_pass_ks_test_and_are_uncorrelated_across_counters_and_keys(sampler, distribution):
    samples = allocate_aligned_zeros((64, 1024), np.float32)
    with record_and_replay() as tape:
        tape.record(draw_samples, sampler, np.arange(1024, dtype=np.uint32), samples)
    assert kstest(samples.ravel(), distribution).pvalue > 0.001
    assert np.abs(np.corrcoef(samples) - np.eye(64)).max() < 0.15
    assert abs(np.corrcoef(samples[:, 1:].ravel(), samples[:, :-1].ravel())[0, 1]) < 0.02
