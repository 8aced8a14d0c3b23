"""The SIMD kernel for large matrices equals the scalar kernel, and reports the same anomalies."""

import numpy as np
import pytest

from nntrain.engine.host import LANES
from nntrain.preprocessing.running_statistics import RunningStatistics

SHAPES = [(LANES, LANES), (20 * LANES + 3, 2 * LANES + 5), (40, LANES - 1)]


def transform_with_both_kernels(features, training_features, monkeypatch):
    """Return the output and the result of `Scaler.transform`, from the scalar kernel and from the SIMD kernel."""
    statistics = RunningStatistics(features.shape[1], len(features), "standard")
    statistics.add_rows(training_features, np.ones(len(features), bool))
    results = []
    for min_value_count in (np.inf, 0):
        monkeypatch.setattr("nntrain.preprocessing.scaler.MIN_BLOCK_SCALING_VALUES", min_value_count)
        out = np.zeros(features.shape, np.float32)
        results.append((out, statistics.build_scaler().transform(features, out)))
    return results


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", SHAPES)
def test_kernels_are_equal_for_each_layout_and_anomaly(monkeypatch, shape, order, dtype):
    rng = np.random.default_rng(0)
    training_features = np.asarray(rng.normal(1e3, rng.uniform(1, 9, shape[1]), shape), dtype, order=order)
    for index, value in [((0, 0), 1e3), ((0, 0), np.nan), ((-1, -1), 1e9), ((-1, 0), -np.inf), ((5, -1), np.nan)]:
        features = training_features.copy("K")
        features[index] = value
        expected, actual = transform_with_both_kernels(features, training_features, monkeypatch)
        np.testing.assert_equal(actual, expected)
        assert actual[1] == (value == 1e3)
