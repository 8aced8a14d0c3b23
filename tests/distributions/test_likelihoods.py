"""The distributions of counts, amounts and Student's t, against SciPy, scikit-learn and direct sums."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import integrate, special, stats
from sklearn.metrics import mean_tweedie_deviance

from nntrain.heads.gamma import GammaMixture
from nntrain.heads.negative_binomial import NegativeBinomialMixture
from nntrain.heads.poisson import PoissonMixture
from nntrain.heads.student_t import StudentTMixture
from nntrain.heads.targets import NumericTargets
from nntrain.heads.tweedie import TweedieMixture

TARGETS = NumericTargets(("y",), np.zeros(1), np.ones(1))
LEVELS = (1e-4, 0.05, 0.5, 0.95, 0.9999)
ROW_COUNT = 300


def build_mixture(mixture_type, *parameters, **settings):
    """Return an equally weighted mixture with the (rows,) or (rows, components) `parameters`."""
    arrays = [np.reshape(values, (len(values), -1, 1)) for values in parameters]
    log_weights = np.full(arrays[0].shape[:2], -np.log(arrays[0].shape[1]))
    return mixture_type(log_weights, TARGETS, *arrays, **settings)


def draw_log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high), ROW_COUNT))


def draw_pair(family, rng):
    """Return a distribution with random parameters, and its SciPy equivalent."""
    means = draw_log_uniform(rng, 1e-3, 1e5)
    shapes = draw_log_uniform(rng, 0.05, 1e5)
    match family:
        case "poisson":
            return build_mixture(PoissonMixture, means, np.sqrt(means), power=1), stats.poisson(means)
        case "negative_binomial":
            distribution = build_mixture(NegativeBinomialMixture, means, np.sqrt(means + means**2 / shapes), power=1)
            return distribution, stats.nbinom(shapes, shapes / (shapes + means))
        case "gamma":
            distribution = build_mixture(GammaMixture, means, means / np.sqrt(shapes), power=2)
            return distribution, stats.gamma(shapes, scale=means / shapes)
    return build_mixture(StudentTMixture, means, np.sqrt(means), 2 + shapes), stats.t(2 + shapes, means, np.sqrt(means))


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gamma", "student_t"])
def test_density_cdf_quantiles_and_moments_match_scipy(family):
    rng = np.random.default_rng(0)
    distribution, reference = draw_pair(family, rng)
    values = reference.rvs(random_state=rng).astype(float)
    log_densities = reference.logpmf(values) if hasattr(reference.dist, "pmf") else reference.logpdf(values)
    np.testing.assert_allclose(distribution.compute_log_likelihood(values[:, None]), log_densities, atol=1e-7)
    np.testing.assert_allclose(distribution.compute_cdf(values[:, None])[:, 0], reference.cdf(values), atol=1e-7)
    np.testing.assert_allclose(distribution.compute_std()[:, 0], reference.std(), rtol=1e-6)
    for level in LEVELS:
        np.testing.assert_allclose(distribution.compute_quantile(level)[:, 0], reference.ppf(level), rtol=1e-6)


@pytest.mark.parametrize("power", [1.05, 1.3, 1.5, 1.9])
def test_tweedie_matches_direct_sum_of_its_series(power):
    rng = np.random.default_rng(0)
    means = draw_log_uniform(rng, 1e-2, 1e4)[:60]
    rates = draw_log_uniform(rng, 1e-2, 1e3)[:60]
    shape = (2 - power) / (power - 1)
    scales = means / (rates * shape)
    values = np.maximum(rng.poisson(rates), 1) * shape * scales * rng.uniform(0.7, 1.4, len(means))
    counts = np.arange(1, 2500)[:, None]
    log_weights = stats.poisson.logpmf(counts, rates)
    claims = stats.gamma(counts * shape, scale=scales)

    def compute_expected_cdf(amounts):
        return np.exp(-rates) + (np.exp(log_weights) * claims.cdf(amounts)).sum(0)

    distribution = build_mixture(TweedieMixture, means, np.sqrt(means * scales / (power - 1)), power=power)
    expected = special.logsumexp(log_weights + claims.logpdf(values), axis=0)
    np.testing.assert_allclose(distribution.compute_log_likelihood(values[:, None]), expected, atol=1e-7)
    np.testing.assert_allclose(distribution.compute_log_likelihood(0 * values[:, None]), -rates)
    np.testing.assert_allclose(distribution.compute_cdf(values[:, None])[:, 0], compute_expected_cdf(values), atol=1e-7)
    for level in (0.05, 0.95):
        quantiles = distribution.compute_quantile(level)[:, 0]
        np.testing.assert_allclose(compute_expected_cdf(quantiles), np.maximum(level, np.exp(-rates)), atol=1e-7)


@pytest.mark.parametrize(("mixture_type", "power"), [(PoissonMixture, 1), (TweedieMixture, 1.3), (GammaMixture, 2)])
def test_deviance_matches_scikit_learn(mixture_type, power):
    rng = np.random.default_rng(0)
    means = draw_log_uniform(rng, 0.1, 100)
    values = rng.poisson(means) + float(power == 2)
    deviances = build_mixture(mixture_type, means, means, power=power).compute_deviance(values[:, None])
    assert deviances.mean() == pytest.approx(mean_tweedie_deviance(values, means, power=power), rel=1e-9)


MIXTURES = {
    "rare counts": (PoissonMixture, [0.1, 0.3], [0.1**0.5, 0.3**0.5], 1),
    "frequent counts": (PoissonMixture, [300, 340], [300**0.5, 340**0.5], 1),
    "skewed counts": (NegativeBinomialMixture, [8, 12], [20, 25], 1),
    "dispersed counts": (NegativeBinomialMixture, [40, 60], [30, 20], 1),
    "underdispersed counts": (NegativeBinomialMixture, [20, 21], [1, 1.5], 1),
    "narrow amounts": (GammaMixture, [100, 103], [1, 2], 2),
    "skewed amounts": (GammaMixture, [5, 8], [12, 15], 2),
    "rare claims": (TweedieMixture, [5, 8], [20, 30], 1.6),
    "frequent claims": (TweedieMixture, [5, 8], [4, 5], 1.3),
}


def build_case(name, row_count=1):
    mixture_type, means, stds, power = MIXTURES[name]
    parameters = (np.tile(np.array(values, float), (row_count, 1)) for values in (means, stds))
    return build_mixture(mixture_type, *parameters, power=power)


@pytest.mark.parametrize("name", MIXTURES)
def test_mixture_crps_matches_integral_of_cdf(name):
    distribution = build_case(name)
    stop = np.ceil(distribution.compute_quantile(1 - 1e-7).item())
    values = np.array([0, np.round(distribution.compute_mean().item()), 2 * stop])
    edges = np.arange(2 * stop + 1) if "counts" in name else np.linspace(0, np.sqrt(2 * stop), 8000) ** 2
    centers = (edges[1:] + edges[:-1]) / 2
    cdf = build_case(name, len(centers)).compute_cdf(centers[:, None])
    tolerance = 0.03 if "claims" in name else 0.01  # the errors of single Tweedie values average out
    expected = np.diff(edges) @ (cdf - (centers[:, None] >= values)) ** 2
    np.testing.assert_allclose(build_case(name, 3).compute_crps(values[:, None])[:, 0], expected, rtol=tolerance)


def test_student_t_crps_matches_integral_of_cdf():
    distribution = build_mixture(StudentTMixture, [1.0], [2.0], [2.5])
    cdf = stats.t(2.5, 1, 2).cdf
    for value in (1.5, -40.0):
        intervals = pairwise([-np.inf, value, np.inf])
        expected = sum(integrate.quad(lambda x, y=value: (cdf(x) - (x >= y)) ** 2, *pair)[0] for pair in intervals)
        assert distribution.compute_crps(np.array([[value]])).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", MIXTURES)
def test_samples_have_the_mean_and_nominal_coverage_with_random_ties(name):
    count = 4000
    distribution = build_case(name, count)
    samples = build_case(name).sample(count, seed=0)[0]
    standard_error = distribution.compute_std()[0, 0] / np.sqrt(count)
    assert samples.min() >= 0
    assert samples.mean() == pytest.approx(distribution.compute_mean()[0, 0], abs=4 * standard_error)
    assert distribution.is_in_interval(samples, 0.9).mean() == pytest.approx(0.9, abs=0.015)
    assert stats.kstest(distribution.compute_pit(samples)[:, 0], "uniform").pvalue > 0.001


def test_widening_never_collapses_the_interval():
    distribution = build_case("narrow amounts")
    assert distribution.calibrate(1e9).compute_quantile(0.95) > 3 * distribution.compute_mean()
