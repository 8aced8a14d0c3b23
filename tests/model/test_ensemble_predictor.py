"""The shared pass through all members must equal the mixture of the members' separate predictions."""

from dataclasses import replace

import numpy as np
import pytest

from nntrain.config.model import ModelSpec
from nntrain.distributions.base import mix_distributions
from nntrain.heads.columns import ColumnOptions
from nntrain.model.ensemble_predictor import EnsemblePredictor
from nntrain.model.member import Member
from tests.networks import (
    BINARY_TARGETS,
    CLASS_TARGETS,
    LABEL_TARGETS,
    LAYER_CASES,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_network,
    make_dense_spec,
    make_random_dataset,
)

CLASS_OPTIONS = ColumnOptions(sample_count=2)
LABEL_OPTIONS = ColumnOptions(sample_count=2, components=True)
NUMERIC_OPTIONS = ColumnOptions(quantiles=[0.9], sample_count=2, components=True)
HEAD_CASES = {
    "softmax": ("softmax", CLASS_TARGETS, CLASS_OPTIONS),
    "binary sigmoid": ("sigmoid", BINARY_TARGETS, CLASS_OPTIONS),
    "multi-label sigmoid": ("sigmoid", LABEL_TARGETS, LABEL_OPTIONS),
    "linear": ("linear", NUMERIC_TARGETS, NUMERIC_OPTIONS),
    "linear with log targets": ("linear", replace(NUMERIC_TARGETS, log=True), NUMERIC_OPTIONS),
    "gaussian mixture": ("mixture", NUMERIC_TARGETS, NUMERIC_OPTIONS),
    "bernoulli mixture": ("mixture", LABEL_TARGETS, LABEL_OPTIONS),
}


def build_members(count, layers, input_spec=TABULAR_INPUT, targets=CLASS_TARGETS, dtype=np.float64, output=None):
    """Return `count` members that differ in their weights and, if the head requires one, in their noise estimate."""
    architecture = ModelSpec.model_validate({"layers": layers, "output": output}).resolve_architecture(targets)
    members = []
    for seed in range(count):
        member = Member(architecture, build_network(layers, input_spec, targets, dtype, seed, output=output))
        if member.head.needs_noise:
            member.noise = np.array([0.3, 1.0]) * (1 + seed)
        members.append(member)
    return members


def mix_separate_predictions(members, dataset):
    return mix_distributions([member.predict_distribution(dataset) for member in members], np.ones(len(members)))


@pytest.mark.parametrize(("output", "targets", "options"), HEAD_CASES.values(), ids=HEAD_CASES)
@pytest.mark.parametrize("row_count", [0, 1, 37, 64])
def test_likelihood_and_columns_match_mixture_of_members(output, targets, options, row_count):
    members = build_members(3, [make_dense_spec()], targets=targets, output=output)
    dataset = make_random_dataset(TABULAR_INPUT, targets, row_count=64).take(np.arange(row_count))
    actual = EnsemblePredictor(members).predict_distribution(dataset).calibrate(1.3)
    expected = mix_separate_predictions(members, dataset).calibrate(1.3)

    encoded = dataset.targets[dataset.row_indices]
    np.testing.assert_allclose(
        actual.compute_log_likelihood(encoded), expected.compute_log_likelihood(encoded), rtol=1e-11
    )
    actual_columns = members[0].head.build_columns(actual, options)
    expected_columns = members[0].head.build_columns(expected, options)
    assert list(actual_columns) == list(expected_columns)
    for name, values in expected_columns.items():
        if values.dtype == object:
            assert actual_columns[name].tolist() == values.tolist()
        else:
            assert actual_columns[name].tolist() == pytest.approx(values, rel=1e-9)


@pytest.mark.parametrize("case", LAYER_CASES)
def test_every_layer_reads_weights_of_its_own_member_for_batch_and_single_row(case):
    input_spec, layers = LAYER_CASES[case]
    members = build_members(2, layers, input_spec)
    dataset = make_random_dataset(input_spec)
    expected = mix_separate_predictions(members, dataset).log_probabilities
    predictor = EnsemblePredictor(members)
    for indices in (np.arange(len(dataset)), np.array([5])):
        actual = predictor.predict_distribution(dataset.take(indices)).log_probabilities
        np.testing.assert_allclose(actual, expected[indices], rtol=1e-9)


@pytest.mark.parametrize("member_count", [1, 3])
def test_log_probabilities_are_not_clipped(member_count):
    members = build_members(member_count, [], dtype=np.float32)
    dataset = make_random_dataset()
    for member in members:
        member.network.set_parameter_vector(1e4 * member.network.get_parameter_vector())
    expected = mix_separate_predictions(members, dataset).log_probabilities
    assert expected.min() < -1000
    actual = EnsemblePredictor(members).predict_distribution(dataset).log_probabilities
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-14)
