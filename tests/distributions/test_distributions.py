import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from nntrain.distributions.base import mix_distributions
from nntrain.distributions.discrete import BernoulliMixture, Categorical
from nntrain.distributions.gaussian import GaussianMixture
from nntrain.distributions.normal import normal_cdf
from nntrain.errors import ConfigError
from nntrain.heads.columns import ColumnOptions
from nntrain.heads.linear import LinearHead
from nntrain.heads.mixture import GaussianMixtureHead
from nntrain.heads.sigmoid import SigmoidHead
from nntrain.heads.targets import MultiLabelTargets, NumericTargets

UNSCALED_TARGET = NumericTargets(("y",), np.zeros(1), np.ones(1))
MULTILABEL_HEAD = SigmoidHead(MultiLabelTargets(("a", "b"), (("no", "yes"), ("0", "1"))))
TARGET_SHIFTS = np.array([1.0, -2.0])
TARGET_SCALES = np.array([0.7, 3.0])
parametrize_log_transform = pytest.mark.parametrize("is_log", [False, True])


def make_random_mixture(seed, row_count=4, component_count=3, target_count=1, is_log=False, min_std=0.2):
    rng = np.random.default_rng(seed)
    names = ("y", "z")[:target_count]
    targets = NumericTargets(names, TARGET_SHIFTS[:target_count], TARGET_SCALES[:target_count], is_log)
    shape = (row_count, component_count, target_count)
    log_weights = special.log_softmax(rng.normal(size=(row_count, component_count)), 1)
    stds = min_std ** rng.random(shape)
    return GaussianMixture(log_weights, targets, rng.normal(size=shape), stds)


def build_scipy_components(mixture, row):
    """Return the components of `mixture` as SciPy distributions, for the first target of `row`, in original units."""
    means = mixture.means[row, :, 0] * TARGET_SCALES[0] + TARGET_SHIFTS[0]
    stds = mixture.stds[row, :, 0] * TARGET_SCALES[0]
    return stats.lognorm(stds, scale=np.exp(means)) if mixture.targets.log else stats.norm(means, stds)


def build_mixture_columns(mixture, options, first_row=0):
    head = GaussianMixtureHead(mixture.targets, mixture.means.shape[1], isotropic=False, min_std=1e-3)
    return head.build_columns(mixture, options, first_row)


def mix_equally(distributions):
    return mix_distributions(distributions, np.ones(len(distributions)))


def test_normal_cdf_matches_scipy_including_far_tails():
    z_scores = np.concatenate([np.linspace(-37, 37, 100_001), [-np.inf, np.inf, np.nan]])
    np.testing.assert_allclose(normal_cdf(z_scores), special.ndtr(z_scores), rtol=1e-9)
    np.testing.assert_allclose(normal_cdf(z_scores), special.ndtr(z_scores), rtol=0, atol=3e-16)


@parametrize_log_transform
def test_density_cdf_and_moments_match_scipy(is_log):
    mixture = make_random_mixture(0, is_log=is_log)
    values = np.array([[0.3], [1.0], [2.5], [0.05 if is_log else -1.0]])
    encoded = mixture.targets.encode(values)
    densities = np.exp(mixture.compute_log_likelihood(encoded))
    levels = mixture.compute_cdf(encoded)
    for row, weights in enumerate(np.exp(mixture.log_weights)):
        components = build_scipy_components(mixture, row)
        mean = weights @ components.mean()
        variance = weights @ (components.var() + (components.mean() - mean) ** 2)
        assert densities[row] == pytest.approx(weights @ components.pdf(values[row]), rel=1e-10)
        assert levels[row, 0] == pytest.approx(weights @ components.cdf(values[row]), rel=1e-10)
        assert mixture.compute_mean()[row, 0] == pytest.approx(mean)
        assert mixture.compute_std()[row, 0] ** 2 == pytest.approx(variance)


def test_values_outside_log_normal_support_are_invalid():
    targets = make_random_mixture(0, is_log=True).targets
    assert targets.find_invalid_values(np.array([[-1.0], [0.0], [0.3]])).tolist() == [[True], [True], [False]]


@parametrize_log_transform
def test_crps_matches_numerical_integration(is_log):
    mixture = make_random_mixture(1, row_count=1, is_log=is_log)
    encoded = np.array([[0.4]])
    value = mixture.targets.decode(encoded).item()
    components = build_scipy_components(mixture, 0)
    weights = np.exp(mixture.log_weights[0])
    lower_integral, _ = integrate.quad(lambda y: (weights @ components.cdf(y)) ** 2, 0 if is_log else -20, value)
    upper_integral, _ = integrate.quad(lambda y: (weights @ components.sf(y)) ** 2, value, 500, points=[value + 10])
    assert mixture.compute_crps(encoded).item() == pytest.approx(lower_integral + upper_integral, rel=1e-6)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    component_count=st.integers(1, 6),
    level=st.floats(1e-9, 1 - 1e-9),
    is_log=st.booleans(),
    min_std=st.sampled_from([0.3, 1e-4]),
)
def test_quantile_inverts_cdf(seed, component_count, level, is_log, min_std):
    mixture = make_random_mixture(seed, 20, component_count, target_count=2, is_log=is_log, min_std=min_std)
    encoded_quantiles = mixture.targets.encode(mixture.compute_quantile(level))
    np.testing.assert_allclose(mixture.compute_cdf(encoded_quantiles), level, rtol=1e-8)


@parametrize_log_transform
def test_mode_is_global_maximum_of_density(is_log):
    mixture = make_random_mixture(2, row_count=40, component_count=4, is_log=is_log)
    encoded_grid = np.linspace(-5, 5, 4001)[:, None]
    mode_log_likelihoods = mixture.compute_log_likelihood(mixture.targets.encode(mixture.compute_mode()))
    for row, mode_log_likelihood in enumerate(mode_log_likelihoods):
        repeated_row = mixture.take(np.full(len(encoded_grid), row))
        assert mode_log_likelihood >= repeated_row.compute_log_likelihood(encoded_grid).max() - 1e-12


@pytest.mark.parametrize("offset", [0.5, 0.999])
def test_mode_of_two_overlapping_components_is_their_midpoint(offset):
    means = np.array([[[-offset], [offset]]])
    mixture = GaussianMixture(np.log([[0.5, 0.5]]), UNSCALED_TARGET, means, np.ones((1, 2, 1)))
    assert abs(mixture.compute_mode().item()) < 1e-4


@parametrize_log_transform
def test_samples_pass_kolmogorov_smirnov_test(is_log):
    mixture = make_random_mixture(3, row_count=1, target_count=2, is_log=is_log)
    encoded_samples = mixture.targets.encode(mixture.sample(5000, seed=0)[0])
    for levels in mixture.take(np.zeros(5000, int)).compute_cdf(encoded_samples).T:
        assert stats.kstest(levels, "uniform").pvalue > 0.01


def test_prediction_columns_do_not_depend_on_chunk_boundaries():
    mixture = make_random_mixture(4, row_count=30, target_count=2)

    def predict_chunk(start, stop, seed=7):
        options = ColumnOptions(quantiles=[0.1], sample_count=3, seed=seed)
        columns = build_mixture_columns(mixture.take(slice(start, stop)), options, first_row=start)
        return np.column_stack(list(columns.values()))

    expected = predict_chunk(0, 30)
    chunks = [predict_chunk(0, 1), predict_chunk(1, 12), predict_chunk(12, 30)]
    np.testing.assert_array_equal(np.vstack(chunks), expected)
    assert not np.array_equal(predict_chunk(0, 30, seed=8), expected)


def test_non_negative_output_clips_quantiles_and_samples_at_zero():
    targets = NumericTargets(("price",), shift=np.array([5.0]), scale=np.array([2.0]))
    means = np.array([[-2.5], [-2.0], [3.0]])
    distribution = GaussianMixture.from_means(means, np.ones(1), targets, non_negative=True)
    head = LinearHead(targets, non_negative=True)
    columns = head.build_columns(distribution, ColumnOptions(quantiles=[0.05], sample_count=50))
    assert list(columns["prediction"]) == [0, 1, 11]
    assert min(values.min() for values in columns.values()) == 0
    assert columns["q0.05"][2] == pytest.approx(stats.norm(11, 2).ppf(0.05))


def test_mixing_averages_densities_and_concatenates_components_in_order():
    members = [make_random_mixture(5), make_random_mixture(6)]
    mixed = mix_equally(members)
    np.testing.assert_array_equal(mixed.means, np.hstack([member.means for member in members]))
    encoded = np.zeros((4, 1))
    expected = np.mean([np.exp(member.compute_log_likelihood(encoded)) for member in members], axis=0)
    np.testing.assert_allclose(np.exp(mixed.compute_log_likelihood(encoded)), expected)


def test_categorical_is_numerically_stable_for_extreme_logits():
    sigmoid = Categorical.from_logits(np.array([[1000.0], [0.5]], np.float32))
    softmax = Categorical.from_logits(np.array([[0, 1000.0], [0, 0.5]]))
    np.testing.assert_allclose(sigmoid.log_probabilities, softmax.log_probabilities)
    assert sigmoid.compute_log_density(np.zeros((2, 1)))[0] == -1000
    np.testing.assert_allclose(mix_equally([sigmoid, softmax]).compute_probabilities(), sigmoid.compute_probabilities())
    assert sigmoid.calibrate(2.0).compute_probabilities()[1, 1] == pytest.approx(special.expit(0.25))


@pytest.mark.parametrize("row_count", [10, 2000])
def test_predicted_classes_match_numpy_argmax_for_ties_and_nan(row_count):
    logits = np.random.default_rng(0).integers(0, 3, (row_count, 5)).astype(float)
    logits[7] = np.nan
    np.testing.assert_array_equal(Categorical.from_logits(logits).predict_classes(), logits.argmax(1))


def test_bernoulli_mixture_represents_perfectly_correlated_labels():
    mixture = mix_equally([BernoulliMixture.from_logits(np.full((1, 2), logit)) for logit in (-30.0, 30.0)])
    np.testing.assert_allclose(mixture.compute_probabilities(), 0.5)
    assert np.exp(mixture.compute_log_density(np.ones((1, 2)))) == pytest.approx(0.5)
    first_labels, second_labels = mixture.sample(400, seed=0)[0].T
    np.testing.assert_array_equal(first_labels, second_labels)
    assert 160 < first_labels.sum() < 240


def test_gaussian_mixture_columns_have_expected_names_and_order():
    options = ColumnOptions(quantiles=[0.05], sample_count=1, components=True)
    columns = build_mixture_columns(make_random_mixture(6, component_count=1), options)
    component_names = ["component_1_weight", "component_1_mean", "component_1_std"]
    assert list(columns) == ["prediction", "std", "q0.05", "sample_1", "mode", *component_names]


def test_multi_label_columns_are_prefixed_with_target_name_and_apply_threshold():
    distribution = BernoulliMixture.from_logits(np.array([[-1.0, 1.0]]))
    columns = MULTILABEL_HEAD.build_columns(distribution, ColumnOptions(threshold=0.2))
    assert list(columns)[:4] == ["a_prediction", "a_probability_no", "a_probability_yes", "b_prediction"]
    assert columns["a_prediction"][0] == "yes"


def test_quantile_level_outside_unit_interval_is_rejected():
    with pytest.raises(ConfigError, match="--quantiles: 95 is not between 0 and 1"):
        build_mixture_columns(make_random_mixture(0), ColumnOptions(quantiles=[95]))


def test_quantiles_of_categorical_target_are_rejected():
    distribution = BernoulliMixture.from_logits(np.zeros((1, 2)))
    with pytest.raises(ConfigError, match="--quantiles: the target 'a' is categorical"):
        MULTILABEL_HEAD.build_columns(distribution, ColumnOptions(quantiles=[0.5]))


def test_heads_distributions_and_metrics_do_not_import_scipy():
    script = "import sys, nntrain.config.heads; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
