"""The sparse n-gram inputs of a dense layer, against the same layer on dense TF-IDF vectors."""

from dataclasses import replace

import numpy as np
import pytest

from nntrain.dataset import TOKEN_DTYPE, InputSpec, RaggedArray
from nntrain.engine.ops.embedding_bag import BLOCK_SIZE
from nntrain.errors import ConfigError
from nntrain.inspection.gradient_check import check_gradients
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective, Predictor
from tests.networks import (
    NUMERIC_TARGETS,
    build_network,
    build_trainer,
    collect_history,
    make_dense_spec,
    make_random_dataset,
    run_training_transform,
)
from tests.oracles import compute_logits

TEXT_INPUT = InputSpec((3,), vocabulary_sizes=(40, 23))
GATED_INPUT = TEXT_INPUT._replace(cardinalities=(4, 16))
NGRAM_COUNT = sum(TEXT_INPUT.vocabulary_sizes)
CASES = {
    "linear": [],
    "two layers": [make_dense_spec(21), make_dense_spec(activation="tanh")],
    "batch norm": [make_dense_spec(33, batch_norm=True)],
}


def make_text_dataset(row_count=150, dtype=np.float64, spec=TEXT_INPUT):
    """Return rows with empty cells, repeated n-grams, a cell of several blocks, and no use of the last n-gram."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 6, (row_count, 2))
    lengths[1, 0] = 2 * BLOCK_SIZE + 3
    tokens = np.empty(lengths.sum(), TOKEN_DTYPE)
    tokens["index"] = rng.integers(0, NGRAM_COUNT - 1, len(tokens))
    tokens["weight"] = rng.uniform(0, 0.5, len(tokens))
    dataset = make_random_dataset(spec, row_count=row_count, dtype=dtype)
    return replace(dataset, tokens=RaggedArray.from_lengths(tokens, lengths), row_indices=rng.permutation(row_count))


def densify_dataset(dataset):
    """Return `dataset` with its TF-IDF vectors as numeric features."""
    tokens = dataset.tokens
    vectors = np.zeros((len(tokens), NGRAM_COUNT))
    rows = np.repeat(np.arange(len(tokens)), tokens.lengths.sum(1))
    np.add.at(vectors, (rows, tokens.values["index"]), tokens.values["weight"])
    return replace(dataset, numeric=np.hstack([dataset.numeric, vectors]), tokens=None)


def densify_weights(weights):
    """Return `weights` with the text weights as further columns of their dense layer's weight."""
    weights = dict(weights)
    [name] = [name for name in weights if name.endswith("text_weight")]
    dense_name = name.replace("text_weight", "weight")
    return weights | {dense_name: np.hstack([weights[dense_name], weights.pop(name)])}


@pytest.mark.parametrize("layers", CASES.values(), ids=CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-11)])
def test_logits_match_oracle_on_dense_vectors(layers, dtype, tolerance, threads):
    net = build_network(layers, TEXT_INPUT, dtype=dtype, ngram_dropout=0.5)
    dataset = make_text_dataset(dtype=dtype)
    inputs = densify_dataset(dataset).numeric[dataset.row_indices]
    expected = compute_logits(layers, densify_weights(net.state_dict()), inputs)
    np.testing.assert_allclose(Predictor(net, threads)(dataset), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("layers", CASES.values(), ids=CASES)
def test_gradient_matches_dense_layer_over_many_tiles(layers, threads):
    def compute_named_gradients(net, dataset):
        objective = Objective(net, dataset, threads=threads)
        objective(net.get_parameter_vector())  # the second call must clear the gradient of the first
        _, gradient = objective(net.get_parameter_vector())
        slices = net.get_parameter_slices()
        return {name: gradient[span].reshape(net.named_parameters[name].shape) for name, span in slices.items()}

    dataset = make_text_dataset(row_count=400)
    net = build_network(layers, TEXT_INPUT)
    dense_net = build_network(layers, InputSpec((3 + NGRAM_COUNT,)))
    dense_net.load_state_dict(densify_weights(net.state_dict()))
    actual = densify_weights(compute_named_gradients(net, dataset))
    for name, expected in compute_named_gradients(dense_net, densify_dataset(dataset)).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("text_layer", [None, 2, "output"])
def test_gradients_with_dropout_match_finite_differences(text_layer):
    layers = [{"type": "scale"}, make_dense_spec(), make_dense_spec(dropout=0.2)]
    net = build_network(layers, TEXT_INPUT, ngram_dropout=0.4, text_layer=text_layer)
    checks = check_gradients(net, make_text_dataset(row_count=12), Loss())
    assert net.text_table.name == {None: "layers.1", 2: "layers.2", "output": "output"}[text_layer] + ".text_weight"
    assert [check.name for check in checks if not check.passed] == []


def test_text_layer_must_be_dense():
    with pytest.raises(ConfigError, match="no dense layer at index 0"):
        build_network([{"type": "scale"}, make_dense_spec()], TEXT_INPUT, text_layer=0)


def test_gates_require_the_layer_that_reads_the_text():
    with pytest.raises(ConfigError, match=r"reads no text, because model\.text_layer is 0"):
        build_network([make_dense_spec(), make_dense_spec(text_gate_std=1)], GATED_INPUT)


def test_gated_logits_match_oracle(threads):
    net = build_network([make_dense_spec(21, activation="tanh", text_gate_std=2)], GATED_INPUT)
    dataset = make_text_dataset(spec=GATED_INPUT)
    dataset.category_codes[::7, 1] = -1  # an unseen category
    weights = net.state_dict()
    numeric, tf_idf = np.split(densify_dataset(dataset).numeric, [3], axis=1)
    one_hots = [
        codes[:, None] == np.arange(count) for codes, count in zip(dataset.category_codes.T, (4, 16), strict=True)
    ]
    gates = 1 + sum(one_hot @ weights[f"layers.0.text_gates.{column}"].T for column, one_hot in enumerate(one_hots))
    dense_sums = np.hstack([numeric, *one_hots]) @ weights["layers.0.weight"].T + weights["layers.0.bias"]
    hidden = np.tanh(dense_sums + gates * (tf_idf @ weights["layers.0.text_weight"].T))
    expected = hidden @ weights["output.weight"].T + weights["output.bias"]
    np.testing.assert_allclose(Predictor(net, threads)(dataset), expected[dataset.row_indices], atol=1e-11)


def test_gated_gradients_match_finite_differences():
    net = build_network([{"type": "scale"}, make_dense_spec(text_gate_std=2)], GATED_INPUT, ngram_dropout=0.4)
    checks = check_gradients(net, make_text_dataset(row_count=12, spec=GATED_INPUT), Loss())
    assert [check.name for check in checks if not check.passed] == []


def test_dropout_keeps_each_ngram_independently_and_preserves_the_mean():
    token_count = BLOCK_SIZE + 44
    spec = InputSpec((2,), vocabulary_sizes=(1,))
    net = build_network([], spec, NUMERIC_TARGETS, ngram_dropout=0.75)
    net.text_table.view(net.storage)[:] = 1
    tokens = RaggedArray.from_lengths(
        np.array([(0, 1)] * 1000 * token_count, TOKEN_DTYPE), np.full((1000, 1), token_count)
    )
    dataset = replace(make_random_dataset(spec, row_count=1000), numeric=np.zeros((1000, 2)), tokens=tokens)
    embedding = net.body.children[-1]
    sums = run_training_transform(
        dataset, spec, lambda tile, inputs: embedding.forward(replace(tile, storage=net.storage), inputs)[0]
    )[:, 0]
    assert sums.mean() == pytest.approx(token_count, rel=0.02)
    assert sums.var() == pytest.approx(3 * token_count, rel=0.15)


def test_update_skips_ngrams_that_are_not_in_the_batch(threads):
    net = build_network(CASES["two layers"], TEXT_INPUT)
    before = net.state_dict()["layers.0.text_weight"]
    collect_history(build_trainer(net, make_text_dataset(), threads=threads, regularizer={"weight_decay": 0.1}))
    is_changed = (net.state_dict()["layers.0.text_weight"] != before).any(0)
    assert is_changed.tolist() == [True] * (NGRAM_COUNT - 1) + [False]
