import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nntrain
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.layers.embeddings import compute_knots
from tests.networks import (
    CLASS_TARGETS,
    IMAGE_INPUT,
    TABULAR_INPUT,
    build_network,
    initialize_network,
    make_dataset,
    make_dense_spec,
    make_random_dataset,
    make_residual_spec,
    run_training_transform,
)


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1), st.integers(1, 40))
def test_knots_are_sorted_input_values_that_span_the_range(values, bin_count):
    knots = compute_knots(np.array(values), bin_count)
    assert len(knots) == bin_count + 1
    assert (np.diff(knots) >= 0).all()
    assert set(knots) <= set(values)
    assert knots[0] == min(values)
    assert knots[-1] >= max(values) - 1e-4 * np.ptp(values)


def test_knots_ignore_value_frequency():
    assert compute_knots(np.array([0] * 1000 + [3, 5, 9]), 4).tolist() == [0, 3, 5, 9, 9]


def test_knots_and_center_are_quantiles_of_training_rows_only():
    dataset = make_random_dataset()
    dataset.numeric[30:] = 1e9
    layers = [{"type": "embedding", "bins": 4}]
    state = initialize_network(
        layers, TABULAR_INPUT, CLASS_TARGETS, "float64", 0, dataset.take(np.arange(29))
    ).state_dict()
    train_features = dataset.numeric[:29]
    quantiles = np.quantile(train_features, [0, 0.25, 0.5, 0.75, 1], axis=0).T
    np.testing.assert_array_equal(state["layers.0.numbers.knots"], quantiles)
    np.testing.assert_array_equal(state["layers.0.numbers.centre"], np.median(train_features, axis=0))


@pytest.mark.parametrize(
    ("input_spec", "layers", "message"),
    [
        (TABULAR_INPUT, [make_dense_spec(), {"type": "embedding"}], "model.layers.1: .* must be the first layer"),
        (
            TABULAR_INPUT,
            [make_residual_spec({"type": "embedding"})],
            "model.layers.0.layers.0: .* must be the first layer",
        ),
        (IMAGE_INPUT, [{"type": "embedding"}], "not images"),
    ],
)
def test_embedding_without_tabular_input_raises_config_error(input_spec, layers, message):
    with pytest.raises(ConfigError, match=message):
        build_network(layers, input_spec)


def test_default_network_learns_when_every_input_is_an_embedded_category(working_directory):
    codes = np.arange(600) % 60
    table = {"city": np.array([f"city {chr(0x4E00 + code)}" for code in codes])}
    table["y"] = codes % 2 + np.random.default_rng(0).normal(0, 0.1, len(codes))
    data = {"train": table, "target": "y", "columns": {"city": "category"}}
    model = nntrain.fit({"data": data, "model": {"ensemble": 1}, "training": {"epochs": 8}})
    assert model.evaluate(table)["r2"] > 0.8


def test_column_dropout_drops_a_feature_with_its_embedding_and_a_whole_one_hot_vector():
    net = build_network([{"type": "embedding", "bins": 4, "units": 2, "column_dropout": 0.25}])
    layer = net.blocks[0].children[-1]
    spec = InputSpec(layer.shape)
    ones = make_dataset(np.ones((400, *layer.shape)), np.zeros(400))
    outputs = run_training_transform(ones, spec, lambda tile, inputs: layer.forward(tile, inputs)[0])
    numeric, first_category, second_category, embeddings = np.split(outputs, [19, 22, 24], axis=1)
    np.testing.assert_array_equal(embeddings, numeric.repeat(2, axis=1))
    assert not np.ptp(first_category, axis=1).any()
    assert (first_category[:, 0] != second_category[:, 0]).any()
    assert (numeric == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert numeric.max() == pytest.approx(4 / 3)
