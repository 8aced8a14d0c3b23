"""Lazy updates of embedding tables, and their sparse gradients."""

import numpy as np
import pytest

from nntrain.config.defaults.tables import choose_table_defaults
from nntrain.dataset import InputSpec
from nntrain.network.passes import Objective
from nntrain.training.weight_decay import expand_per_weight
from tests.networks import build_network, build_trainer, collect_history, make_dense_spec, make_random_dataset

INPUT_SPEC = InputSpec((2,), cardinalities=(60, 3, 25))
TABLE_NAMES = {0: "layers.0.categories.0.weight", 2: "layers.0.categories.1.weight"}
UNIT_COUNT = 17  # more than one SIMD vector
BATCH_SIZE = 40


def build_embedded_network(lazy_update):
    embedding = {"type": "embedding", "bins": 0, "most_one_hot": 5, "category_units": UNIT_COUNT}
    return build_network([embedding | {"lazy_update": lazy_update}, make_dense_spec(activation="tanh")], INPUT_SPEC)


def build_adamw_trainer(net, dataset, threads, epochs):
    return build_trainer(
        net,
        dataset,
        None,
        threads,
        optimizer={"type": "adamw", "learning_rate": 0.05, "clip_norm": 0.1},
        regularizer={"weight_decay": 0.2},
        training={"batch_size": BATCH_SIZE, "sampling": "in_order", "epochs": epochs},
    )


@pytest.mark.parametrize("lazy_update", [False, True])
def test_updates_match_numpy_adamw_with_a_row_mask(lazy_update, threads):
    dataset = make_random_dataset(INPUT_SPEC, row_count=3 * BATCH_SIZE + 7)
    net = build_embedded_network(lazy_update)
    collect_history(build_adamw_trainer(net, dataset, threads, epochs=1))

    reference = build_embedded_network(lazy_update=False)
    weights = reference.get_parameter_vector()
    decays = expand_per_weight(reference, {p.name: 0.2 for p in reference.parameters if p.role == "weight"})
    mean, square = np.zeros((2, len(weights)))
    for step, start in enumerate(range(0, len(dataset), BATCH_SIZE), 1):
        rows = np.arange(start, min(start + BATCH_SIZE, len(dataset)))
        _, gradient = Objective(reference, dataset.take(rows))(weights)
        gradient *= min(1, 0.1 / np.linalg.norm(gradient))
        is_updated = np.ones(len(weights), bool)
        for column, name in TABLE_NAMES.items() if lazy_update else ():
            is_in_batch = np.isin(np.arange(INPUT_SPEC.cardinalities[column]), dataset.category_codes[rows, column])
            is_updated[reference.get_parameter_slices()[name]] = np.tile(is_in_batch, UNIT_COUNT)
        mean = np.where(is_updated, 0.9 * mean + 0.1 * gradient, mean)
        square = np.where(is_updated, 0.999 * square + 0.001 * gradient**2, square)
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        weights = weights - 0.05 * is_updated * (direction + decays * weights)
    np.testing.assert_allclose(net.get_parameter_vector(), weights, rtol=1e-7, atol=1e-10)


def test_lazy_training_resumes_bit_exactly(threads):
    dataset = make_random_dataset(INPUT_SPEC, row_count=100)
    uninterrupted, first, resumed = (
        build_adamw_trainer(build_embedded_network(lazy_update=True), dataset, threads, epochs) for epochs in (3, 1, 3)
    )
    collect_history(uninterrupted)
    collect_history(first)
    resumed.load_state_dict(first.state_dict())
    collect_history(resumed)
    np.testing.assert_array_equal(resumed.network.get_parameter_vector(), uninterrupted.network.get_parameter_vector())


def test_activations_and_multiply_adds_do_not_depend_on_the_cardinality():
    layers = [{"type": "embedding"}, make_dense_spec()]
    small, large = (build_network(layers, InputSpec((2,), (cardinality,))) for cardinality in (100, 100_000))
    assert large.input_shape == (2 + 8,)
    assert (large.mac_count, large.activation_count) == (small.mac_count, small.activation_count)


@pytest.mark.parametrize(
    ("cardinalities", "expected"), [((7000, 4000), False), ((100_000,), True), ((15_000,) * 3, True)]
)
def test_default_update_is_lazy_for_many_categories(cardinalities, expected):
    defaults = choose_table_defaults(InputSpec((2,), cardinalities), 300_000, False, True)
    assert defaults["model"]["layers"][0]["lazy_update"] is expected
