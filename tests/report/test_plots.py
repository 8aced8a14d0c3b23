"""The data that the plots draw, compared with independent computations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

import nntrain
from nntrain.distributions.gaussian import GaussianMixture
from nntrain.formatting import get_display_width, truncate_text
from nntrain.heads.targets import NumericTargets
from nntrain.report.plots import curves, evaluation, fits, images
from nntrain.report.plots.style import create_axes
from nntrain.runs.load import reload_splits
from tests.commands import write_linear_data


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@given(st.text(max_size=300), st.integers(5, 40))
def test_truncated_text_is_one_line_within_max_width(text, max_width):
    truncated = truncate_text(text, max_width)
    assert get_display_width(truncated) <= max_width
    assert len(truncated.splitlines()) <= 1


def test_area_under_plotted_roc_curve_matches_sklearn(rng):
    is_positive = rng.random(3000) < 0.3
    weights = rng.random(3000)
    scores = (is_positive + rng.normal(size=3000)).round(1)
    with create_axes() as (_, axes):
        evaluation.plot_roc_curves(axes, {"a": (scores, is_positive)}, weights)
    false_positive_rates, true_positive_rates = axes.lines[0].get_data()
    expected = roc_auc_score(is_positive, scores, sample_weight=weights)
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(expected, abs=1e-3)


def test_reliability_diagram_of_calibrated_probabilities_is_diagonal(rng):
    probabilities = rng.random(50_000)
    outcomes = rng.random(50_000) < probabilities
    with create_axes() as (_, axes):
        evaluation.plot_reliability_diagram(axes, probabilities, outcomes, np.ones(50_000), "x", "y")
    np.testing.assert_allclose(*axes.collections[-1].get_offsets().T, atol=0.02)


def test_coverage_of_uniform_pit_values_is_diagonal(rng):
    with create_axes() as (_, axes):
        evaluation.plot_coverage(axes, rng.random(50_000), np.ones(50_000))
    np.testing.assert_allclose(*axes.lines[0].get_data(), atol=0.01)


def test_pit_of_zero_target_is_the_level_of_the_point_mass_nearest_to_the_median():
    targets = NumericTargets(("y",), np.zeros(1), np.ones(1))
    means = np.array([[-1.0], [1.0], [0.0]])
    distribution = GaussianMixture.from_means(means, np.ones(1), targets, non_negative=True)
    pit_values = distribution.compute_pit(np.array([[0.0], [0.0], [1.0]]))
    np.testing.assert_allclose(pit_values[:, 0], [0.5, stats.norm.cdf(-1), stats.norm.cdf(1)], rtol=1e-6)


@pytest.mark.parametrize(("is_log", "reference"), [(True, stats.lognorm(1)), (False, stats.norm())])
def test_cdf_for_density_plot_is_zero_below_the_support(is_log, reference):
    targets = NumericTargets(("y",), np.zeros(1), np.ones(1), is_log)
    distribution = GaussianMixture.from_means(np.zeros((2, 1)), np.ones(1), targets, non_negative=not is_log)
    cdf = distribution.compute_decoded_cdf(np.array([[-0.5], [2.0]]))
    np.testing.assert_allclose(cdf[:, 0], [0, reference.cdf(2)], rtol=1e-6)


def test_long_history_is_downsampled_for_each_member_and_their_mean():
    epochs = np.tile(np.arange(1, 20_001), 2)
    history = {"epoch": epochs, "train_loss": 1 / epochs, "member": np.repeat([1, 2], 20_000)}
    with create_axes() as (_, axes):
        curves.plot_learning_curves(axes, history)
    assert [len(line.get_xdata()) for line in axes.lines] == [curves.MAX_CURVE_POINTS] * 3
    assert axes.get_yscale() == "log"


@pytest.mark.parametrize(
    ("values", "expected_scale"),
    [([1e-4, 1e-3, 1e-2, 1e-1], "log"), ([0, 0.1, 0.2, 0.3], "linear"), (list("abab"), "linear")],
)
def test_hyperparameter_axis_is_logarithmic_only_for_geometric_values(values, expected_scale):
    with create_axes() as (_, axes):
        curves.plot_hyperparameter_scores(
            axes, values, np.array([0.4, 0.3, 0.5, 0.6]), "hyperparameter", "loss", best_index=1
        )
    assert axes.get_xscale() == expected_scale
    assert axes.collections[-1].get_offsets()[0, 1] == 0.3


def test_regression_curve_matches_predict(working_directory):
    write_linear_data()
    config = {"data": {"train": "line.csv", "target": "y", "scaling": "robust"}, "model": {"layers": []}}
    model = nntrain.fit(config, {"training.epochs": 5})
    with create_axes() as (_, axes):
        fits.plot_regression_curve(axes, model, {"train": reload_splits(model).train})
    x, y = axes.lines[0].get_data()
    np.testing.assert_allclose(y, model.predict({"x": x})["prediction"], rtol=1e-6)


def test_filters_and_feature_maps_match_a_fixed_convolution(working_directory, rng):
    np.savez("data.npz", inputs=rng.normal(size=(40, 5, 7)), targets=np.arange(40) % 2)
    edge = [[1.0, -1.0]]
    layer = {"type": "conv", "filters": 1, "size": [1, 2], "activation": "identity", "weights": [edge], "frozen": True}
    config = {"data": {"train": "data.npz", "scaling": "none"}, "model": {"layers": [layer]}}
    model = nntrain.fit(config, {"training.epochs": 1})
    network = model.primary_member.network
    dataset = reload_splits(model).train
    assert images.get_first_filters(network).tolist() == [edge]
    expected = -np.diff(dataset.numeric[dataset.row_indices].reshape(-1, 1, 5, 7))
    np.testing.assert_allclose(images.compute_feature_maps(network, 0, dataset), expected, atol=1e-5)
