"""Compares whole networks trained with the sparse and dot-product kernels against the same networks with `gemm`."""

import numpy as np
import pytest

from nntrain.dataset import InputSpec
from tests.networks import (
    build_network,
    build_trainer,
    collect_history,
    make_conv_spec,
    make_dense_spec,
    make_random_dataset,
    make_residual_spec,
)

WIDE_TABLE = InputSpec((191,), cardinalities=(3, 2))
TWO_CHANNEL_IMAGE = InputSpec((9, 11, 2))
TANGENT_PROPAGATION = {"tangent_propagation": {"shift": 1, "strength": 0.01}}
CASES = {
    "several panels": (WIDE_TABLE, [make_dense_spec(417), make_dense_spec(129), make_dense_spec(5)], {}),
    "dropout and frozen": (
        WIDE_TABLE,
        [make_dense_spec(163, dropout=0.3), make_dense_spec(95, frozen=True), make_dense_spec(67)],
        {},
    ),
    "residual": (WIDE_TABLE, [make_dense_spec(97), make_residual_spec(make_dense_spec(145), activation="relu")], {}),
    "tangents after a convolution": (
        TWO_CHANNEL_IMAGE,
        [make_conv_spec(3), make_dense_spec(101), make_dense_spec(33)],
        TANGENT_PROPAGATION,
    ),
}


@pytest.mark.parametrize(("input_spec", "layers", "regularizer"), CASES.values(), ids=CASES)
@pytest.mark.parametrize(("batch_size", "row_count"), [(1, 3), (3, 7), (40, 41), (250, 507)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_sparse_matmul_training_matches_dense_and_keeps_padding_zero(
    input_spec, layers, regularizer, batch_size, row_count, dtype, tolerance, threads, monkeypatch
):
    def train_weights():
        net = build_network(layers, input_spec, dtype=dtype)
        dataset = make_random_dataset(input_spec, row_count=row_count, dtype=dtype)
        optimizer = {"type": "sgd", "learning_rate": 0.1, "clip_norm": 0.5}
        training = {"batch_size": batch_size}
        collect_history(
            build_trainer(net, dataset, None, threads, optimizer=optimizer, training=training, regularizer=regularizer)
        )
        assert np.count_nonzero(net.storage[: net.trainable_size]) == np.count_nonzero(net.get_parameter_vector())
        return net.get_parameter_vector()

    sparse_weights = train_weights()
    monkeypatch.setattr("nntrain.engine.ops.linear.is_sparse_matmul_faster", lambda *_: False)
    monkeypatch.setattr("nntrain.engine.ops.linear.MAX_DOT_PRODUCT_UNITS", 0)
    np.testing.assert_allclose(sparse_weights, train_weights(), atol=tolerance, rtol=0)
