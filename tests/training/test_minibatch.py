"""Training with first-order optimizers: updates, batching, sample weights and learning-rate schedules."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrain.errors import ConfigError
from nntrain.network.passes import Objective, Predictor
from nntrain.training.minibatch import BatchSampler
from nntrain.training.weight_decay import expand_per_weight
from tests.networks import (
    IMAGE_INPUT,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_network,
    build_trainer,
    collect_history,
    make_conv_spec,
    make_dense_spec,
    make_random_dataset,
)

NO_OP_OPTIMIZER = {"type": "sgd", "learning_rate": 1e-30}
LEARNING_RATE = 0.05


def compute_sgd_update(gradient, state, step):
    return LEARNING_RATE * gradient


def compute_momentum_update(gradient, state, step):
    state["velocity"] = 0.8 * state.get("velocity", 0) + 0.2 * gradient
    return LEARNING_RATE * state["velocity"]


def compute_nesterov_update(gradient, state, step):
    return 0.8 * compute_momentum_update(gradient, state, step) + LEARNING_RATE * 0.2 * gradient


def compute_adam_update(gradient, state, step):
    state["first_moment"] = 0.9 * state.get("first_moment", 0) + 0.1 * gradient
    state["second_moment"] = 0.999 * state.get("second_moment", 0) + 0.001 * gradient**2
    first_moment = state["first_moment"] / (1 - 0.9**step)
    second_moment = state["second_moment"] / (1 - 0.999**step)
    return LEARNING_RATE * first_moment / (np.sqrt(second_moment) + 1e-8)


@pytest.mark.parametrize("batch_size", [1, 37, "full"])
@pytest.mark.parametrize(
    ("optimizer", "compute_update"),
    [
        ({"type": "sgd"}, compute_sgd_update),
        ({"type": "momentum", "momentum": 0.8}, compute_momentum_update),
        ({"type": "momentum", "momentum": 0.8, "nesterov": True}, compute_nesterov_update),
        ({"type": "adam"}, compute_adam_update),
        ({"type": "adamw"}, compute_adam_update),
    ],
)
def test_weight_updates_match_numpy_reference(optimizer, compute_update, batch_size, threads):
    """Cover gradient clipping, weight decay, a per-layer learning-rate multiplier and a partial last batch."""
    layers = [make_dense_spec(21, activation="tanh")]
    dataset = make_random_dataset(row_count=7 if batch_size == 1 else 91)
    net = build_network(layers)
    config = {
        "optimizer": optimizer | {"learning_rate": LEARNING_RATE, "clip_norm": 0.8, "rate_factors": {"output.*": 0.5}},
        "training": {"batch_size": batch_size, "sampling": "in_order", "epochs": 2},
        "regularizer": {"weight_decay": 0.1},
    }
    collect_history(build_trainer(net, dataset, None, threads, **config))

    reference_net = build_network(layers)
    decays = expand_per_weight(reference_net, {"layers.0.weight": 0.1, "output.weight": 0.1})
    multipliers = 1 - expand_per_weight(reference_net, {"output.weight": 0.5, "output.bias": 0.5})
    weights = reference_net.get_parameter_vector()
    state = {}
    rows_per_batch = len(dataset) if batch_size == "full" else batch_size
    batch_starts = list(range(0, len(dataset), rows_per_batch))
    for step, start in enumerate(batch_starts * 2, 1):
        batch = replace(dataset, row_indices=dataset.row_indices[start : start + rows_per_batch])
        _, gradient = Objective(reference_net, batch)(weights)
        gradient *= min(1, 0.8 / np.linalg.norm(gradient))
        if optimizer["type"] == "adamw":
            update = compute_update(gradient, state, step) + LEARNING_RATE * decays * weights
        else:
            update = compute_update(gradient + decays * weights, state, step)
        weights = weights - multipliers * update
    np.testing.assert_allclose(net.get_parameter_vector(), weights, atol=1e-11)


def test_epoch_loss_is_averaged_over_rows_rather_than_batches():
    dataset = replace(
        make_random_dataset(TABULAR_INPUT, NUMERIC_TARGETS, 5), targets=np.array([[0.0, 0]] * 4 + [[2.0, 4]])
    )
    net = build_network([], TABULAR_INPUT, NUMERIC_TARGETS)
    net.set_parameter_vector(np.zeros_like(net.get_parameter_vector()))
    rows = collect_history(
        build_trainer(net, dataset, optimizer=NO_OP_OPTIMIZER, training={"batch_size": 4, "sampling": "in_order"})
    )
    assert [row["train_loss"] for row in rows] == [2]


@settings(derandomize=True)
@given(row_count=st.integers(2, 300), batch_size=st.integers(2, 70), equal_sizes=st.booleans())
def test_batches_cover_all_rows_and_equal_sizes_avoids_single_row_batches(row_count, batch_size, equal_sizes):
    sizes = np.diff(BatchSampler(batch_size, equal_sizes=equal_sizes).get_boundaries(row_count))
    assert sizes.sum() == row_count
    assert sizes.min() >= (2 if equal_sizes else 1)
    assert sizes.max() <= max(batch_size, 3)


def test_batch_norm_trains_when_row_count_leaves_remainder_of_one():
    net = build_network([make_dense_spec(batch_norm=True)])
    rows = collect_history(
        build_trainer(net, make_random_dataset(row_count=9), training={"batch_size": 4, "epochs": 300})
    )
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]


def test_batch_norm_rejects_batch_size_of_one():
    with pytest.raises(ConfigError, match=r"training.batch_size: batch norm requires a batch size from 2"):
        build_trainer(
            build_network([make_dense_spec(batch_norm=True)]),
            make_random_dataset(row_count=9),
            training={"batch_size": 1},
        )


def test_running_statistics_equal_batch_statistics_except_in_frozen_layers(threads):
    net = build_network([make_conv_spec(batch_norm=True, frozen=True), make_conv_spec(batch_norm=True)], IMAGE_INPUT)
    dataset = make_random_dataset(IMAGE_INPUT)
    frozen_state = {name: array for name, array in net.state_dict().items() if name.startswith("layers.0")}
    row = collect_history(build_trainer(net, dataset, dataset, threads, optimizer=NO_OP_OPTIMIZER))[-1]
    assert row["validation_loss"] == pytest.approx(row["train_loss"], rel=1e-12)
    assert "layers.0.mean" in frozen_state
    np.testing.assert_equal({name: net.state_dict()[name] for name in frozen_state}, frozen_state)


def test_training_updates_all_parameters_except_frozen_ones():
    net = build_network([make_dense_spec(), make_dense_spec(frozen=True, activation="prelu")])
    initial_state = net.state_dict()
    collect_history(build_trainer(net, make_random_dataset(), regularizer={"weight_decay": 0.1}))
    unchanged = {name for name, array in net.state_dict().items() if np.array_equal(array, initial_state[name])}
    assert unchanged == {"layers.1.weight", "layers.1.bias", "layers.1.slope"}


def test_integer_sample_and_class_weights_are_equivalent_to_repeated_rows():
    dataset = make_random_dataset(row_count=20)
    sample_weights = np.random.default_rng(0).integers(0, 4, 20)
    weighted_dataset = replace(dataset, weights=sample_weights.astype(float))
    weighted_net = build_network([make_dense_spec()])
    collect_history(
        build_trainer(weighted_net, weighted_dataset, optimizer={"type": "sgd"}, training={"class_weights": {"b": 3}})
    )

    repeat_counts = sample_weights * np.where(dataset.targets[:, 0] == 1, 3, 1)
    repeated_dataset = replace(dataset, row_indices=np.repeat(dataset.row_indices, repeat_counts))
    repeated_net = build_network([make_dense_spec()])
    collect_history(build_trainer(repeated_net, repeated_dataset, optimizer={"type": "sgd"}))
    np.testing.assert_allclose(weighted_net.get_parameter_vector(), repeated_net.get_parameter_vector(), atol=1e-14)


def test_balanced_class_weights_give_uniform_predictions_on_constant_inputs():
    dataset = replace(
        make_random_dataset(row_count=50), numeric=np.zeros((50, 19)), category_codes=np.full((50, 2), -1, np.int32)
    )
    net = build_network([])
    optimizer = {"type": "sgd", "learning_rate": 2.0}
    training = {"class_weights": "balanced", "epochs": 100}
    rows = collect_history(build_trainer(net, dataset, dataset, optimizer=optimizer, training=training))
    assert np.ptp(Predictor(net)(dataset)) < 1e-9
    assert rows[-1]["validation_weighted_loss"] == pytest.approx(np.log(5))


@pytest.mark.parametrize(
    ("schedule", "expected_multipliers"),
    [
        (None, [1, 1, 1, 1]),
        ({"type": "step", "every": 2, "factor": 0.5}, [1, 1, 0.5, 0.5]),
        ({"type": "cosine"}, (1 + np.cos(np.pi * np.arange(4) / 4)) / 2),
        ({"type": "cosine", "warmup": 2, "final": 0.2}, [0.5, 1, 1, 0.6]),
        ({"type": "warmup", "warmup": 3}, [1 / 3, 2 / 3, 1, 1]),
        ({"type": "plateau", "patience": 2, "factor": 0.1}, [1, 1, 1, 0.1]),
    ],
)
def test_logged_learning_rate_follows_schedule(schedule, expected_multipliers):
    dataset = make_random_dataset()
    optimizer = NO_OP_OPTIMIZER | {"schedule": schedule}
    rows = collect_history(
        build_trainer(build_network([]), dataset, dataset, optimizer=optimizer, training={"epochs": 4})
    )
    multipliers = [row["learning_rate"] / optimizer["learning_rate"] for row in rows]
    np.testing.assert_allclose(multipliers, expected_multipliers)


def test_sampling_modes_preserve_permute_or_resample_rows():
    dataset = make_random_dataset(row_count=200)
    rng = np.random.default_rng(0)

    def sample_row_indices(sampling):
        return next(BatchSampler(8, sampling).iter_chunks(dataset, rng)).row_indices.tolist()

    ordered = sample_row_indices("in_order")
    shuffled = sample_row_indices("shuffled")
    resampled = sample_row_indices("with_replacement")
    assert sorted(shuffled) == ordered
    assert shuffled != ordered
    assert len(resampled) == 200
    assert 110 < len(set(resampled)) < 145


def test_full_batch_of_chunked_dataset_is_rejected():
    class TwoChunkDataset:
        def __len__(self):
            return 20

        def iter_chunks(self, rng=None):
            return iter([make_random_dataset(row_count=10), make_random_dataset(row_count=10)])

    with pytest.raises(ConfigError, match=r"training.batch_size: a full batch of 20 rows does not fit in memory"):
        next(BatchSampler(20).iter_chunks(TwoChunkDataset(), np.random.default_rng(0)))


def test_odd_row_in_a_batch_norm_batch_of_two_contributes_to_the_gradient():
    def train_weights(batch_size):
        net = build_network([make_dense_spec(batch_norm=True)])
        dataset = make_random_dataset(row_count=3)
        collect_history(build_trainer(net, dataset, optimizer={"type": "sgd"}, training={"batch_size": batch_size}))
        return net.get_parameter_vector()

    np.testing.assert_allclose(train_weights(2), train_weights(3), atol=1e-12)


def test_training_on_more_than_16_threads_matches_one_thread(monkeypatch):
    monkeypatch.setattr("nntrain.network.executor.MIN_MACS_PER_THREAD", 1)

    def train_weights(thread_count):
        net = build_network([make_dense_spec(dropout=0.2)])
        trainer = build_trainer(
            net, make_random_dataset(row_count=330), None, thread_count, training={"batch_size": 320}
        )
        assert trainer.method.train_step.executor.tiling.thread_count == thread_count
        collect_history(trainer)
        return net.get_parameter_vector()

    np.testing.assert_allclose(train_weights(20), train_weights(1), atol=1e-12)
