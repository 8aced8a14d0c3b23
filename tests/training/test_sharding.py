"""Compares training with weight gradients divided by units against training with them divided by examples."""

import numpy as np
import pytest

from nntrain.dataset import InputSpec
from nntrain.training.sharding import select_sharded_layers
from tests.networks import (
    build_network,
    build_trainer,
    collect_history,
    make_dense_spec,
    make_random_dataset,
    make_residual_spec,
)

WIDE_TABLE = InputSpec((123,), cardinalities=(3, 2))
CASES = {
    "relu": [make_dense_spec(541, dropout=0.2), make_dense_spec(67, frozen=True), make_dense_spec(529)],
    "residual": [make_dense_spec(61), make_residual_spec(make_dense_spec(533, activation="swish"))],
    "batch norm": [make_dense_spec(531, batch_norm=True)],
}


@pytest.mark.parametrize(
    ("case", "batch_size", "row_count"),
    [("relu", 1, 3), ("relu", 3, 7), ("relu", 131, 270), ("residual", 37, 40), ("batch norm", 2, 7)],
)
def test_sharded_training_matches_data_parallel_training(case, batch_size, row_count, threads, monkeypatch):
    def train_storage():
        net = build_network(CASES[case], WIDE_TABLE)
        trainer = build_trainer(
            net,
            make_random_dataset(WIDE_TABLE, row_count=row_count),
            threads=threads,
            optimizer={"type": "momentum", "learning_rate": 0.01, "rate_factors": {"layers.0.weight": 3}},
            regularizer={"weight_decay": 0.1},
            training={"batch_size": batch_size},
        )
        collect_history(trainer)
        return net.storage

    assert select_sharded_layers(build_network(CASES[case], WIDE_TABLE), batch_size)
    sharded_storage = train_storage()
    monkeypatch.setattr("nntrain.training.train_step.select_sharded_layers", lambda *_: [])
    np.testing.assert_allclose(sharded_storage, train_storage(), atol=1e-12, rtol=0)
