from dataclasses import replace

import numpy as np
import pytest

from nntrain.errors import ConfigError
from nntrain.layers.scale import compute_explained_variance
from tests.networks import (
    CLASS_TARGETS,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_network,
    initialize_network,
    make_dense_spec,
    make_random_dataset,
)

CORRELATION_SCALE = {"type": "scale", "init": "correlation"}


def compute_correlations(features, targets):
    """Return the (features, targets) matrix of Pearson correlations."""
    feature_count = features.shape[1]
    return np.corrcoef(features.T, targets.T)[:feature_count, feature_count:]


def test_explained_variance_of_numeric_targets_is_mean_squared_correlation():
    dataset = make_random_dataset(targets=NUMERIC_TARGETS)
    expected = (compute_correlations(dataset.numeric, dataset.targets) ** 2).mean(1)
    np.testing.assert_allclose(compute_explained_variance(dataset.numeric, dataset.targets, NUMERIC_TARGETS), expected)


def test_explained_variance_of_two_classes_is_squared_correlation():
    dataset = make_random_dataset(targets=NUMERIC_TARGETS)
    class_indices = np.where(dataset.targets[:, :1] > 0, 3.0, 0.0)
    expected = compute_correlations(dataset.numeric, class_indices).ravel() ** 2
    np.testing.assert_allclose(compute_explained_variance(dataset.numeric, class_indices, CLASS_TARGETS), expected)


def test_correlation_init_sets_factors_to_one_for_constant_targets():
    dataset = make_random_dataset(targets=NUMERIC_TARGETS)
    dataset = replace(dataset, targets=np.zeros_like(dataset.targets))
    net = initialize_network([CORRELATION_SCALE], TABULAR_INPUT, NUMERIC_TARGETS, "float32", 0, dataset)
    np.testing.assert_allclose(net.state_dict()["layers.0.factor"], 1)


def test_correlation_init_after_first_layer_raises_config_error():
    with pytest.raises(ConfigError, match=r"model.layers.1.init: .* the first position"):
        build_network([make_dense_spec(), CORRELATION_SCALE], TABULAR_INPUT)
