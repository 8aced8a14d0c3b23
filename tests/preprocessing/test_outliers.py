"""The separation of isolated outliers from heavy tails."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrain.preprocessing.outliers import find_inlier_range, find_target_outliers
from nntrain.preprocessing.running_statistics import RunningStatistics

SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "log-normal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "sparse": lambda rng, shape: rng.gamma(2, size=shape) * (rng.random(shape) < 0.1),
    "binary": lambda rng, shape: rng.integers(0, 2, shape).astype(float),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("row_count", [12, 500])
def test_clean_columns_rarely_have_outliers(name, row_count):
    columns = SAMPLERS[name](np.random.default_rng(0), (200, row_count))
    distances = np.abs(columns - np.median(columns, axis=1, keepdims=True))
    assert np.mean(find_inlier_range(distances).radius < distances.max(1)) <= 0.02
    assert np.mean([find_target_outliers(column[:, None]).any() for column in columns]) <= (
        0.1 if row_count < 100 else 0.01
    )


@pytest.mark.parametrize(
    ("row_count", "outliers"), [(30, [999]), (60, [4500, -999]), (150, [-999, -999]), (400, [450])]
)
def test_codes_and_typos_in_a_small_table_are_target_outliers(row_count, outliers):
    values = np.random.default_rng(0).normal(45, 5, (row_count, 1))
    values[: len(outliers), 0] = outliers
    assert np.flatnonzero(find_target_outliers(values)).tolist() == list(range(len(outliers)))


def test_shifted_decimal_point_is_a_feature_outlier():
    distances = np.abs(np.random.default_rng(0).normal(0, 10, (50, 400)))
    distances[:, 0] = 1700 - 170
    assert (find_inlier_range(distances).limit < distances[:, 0]).all()


def test_value_near_the_median_does_not_make_the_others_outliers():
    distances = np.concatenate([np.zeros(200), [0.001], np.arange(50, 62)])
    assert find_inlier_range(distances[None]).radius == [61]


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("outliers", [[1e12], [-1e12, 1e12, 1e12, 3e12]])
def test_outliers_are_found_exactly(name, outliers):
    values = SAMPLERS[name](np.random.default_rng(0), (500, 1))
    values[: len(outliers), 0] = outliers
    assert np.flatnonzero(find_target_outliers(values)).tolist() == list(range(len(outliers)))


def test_frequent_large_target_is_not_an_outlier():
    values = np.random.default_rng(0).normal(size=(500, 1))
    values[::10] = 1e6
    assert not find_target_outliers(values).any()


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.floats(0, 1e300) | st.just(np.nan), min_size=1, max_size=60))
def test_limit_separates_the_radius_from_every_larger_distance(distances):
    (radius,), (limit,) = find_inlier_range(np.array([distances]))
    assert radius <= limit
    assert not any(radius < distance < limit for distance in distances)


@pytest.mark.parametrize("name", SAMPLERS)
def test_outlier_does_not_change_the_asinh_scale(name):
    features = SAMPLERS[name](np.random.default_rng(0), (500, 1)).repeat(2, axis=1)
    features[0, 1] = 1e12
    statistics = RunningStatistics(2, 500, "asinh")
    statistics.add_rows(features, np.ones(500, bool))
    scaler = statistics.build_scaler()
    assert 0.5 <= scaler.scale[1] / scaler.scale[0] <= 2
    scaled = np.empty(features.shape, np.float32)
    scaler.transform(features, scaled)
    np.testing.assert_allclose(scaler.inverse_transform(scaled), features, rtol=1e-5, atol=1e-6)
