"""The evidence framework and the Laplace approximation, compared with closed forms where these exist."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, special, stats

from nntrain.dataset import InputSpec
from nntrain.heads.targets import NumericTargets
from nntrain.network.gradients import WeightGradients
from nntrain.network.loss import Loss
from nntrain.network.passes import Predictor
from nntrain.uncertainty.laplace import evidence
from nntrain.uncertainty.laplace.evidence import Evidence
from nntrain.uncertainty.laplace.gauss_newton import DenseGaussNewton, LowRankGaussNewton
from nntrain.uncertainty.laplace.linearization import Linearization
from nntrain.uncertainty.laplace.priors import OUTPUT_BIAS_PRECISION, Precisions, Priors
from tests.networks import (
    BINARY_TARGETS,
    CLASS_TARGETS,
    LABEL_TARGETS,
    NUMERIC_TARGETS,
    build_initialized_trainer,
    build_network,
    collect_history,
    make_dataset,
    make_dense_spec,
    make_random_dataset,
)

SCALAR_TARGET = NumericTargets(("y",), shift=np.zeros(1), scale=np.ones(1))
TANH_LAYERS = [make_dense_spec(30, activation="tanh")]


def build_evidence_trainer(dataset, layers, targets=SCALAR_TARGET, relevance=False, epochs=100, **sections):
    settings = {"regularizer": {"weight_decay": "evidence", "relevance": relevance}, "early_stopping": {}, **sections}
    input_spec = InputSpec(dataset.numeric.shape[1:])
    return build_initialized_trainer(
        input_spec, targets, dataset, model={"layers": layers}, training={"epochs": epochs}, **settings
    )


def fit_posterior(*arguments, **settings):
    trainer = build_evidence_trainer(*arguments, **settings)
    collect_history(trainer)
    trainer.network.load_state_dict(trainer.get_best_weights())
    return Evidence(trainer.method.linearization, trainer.method.priors).fit_posterior()


def predict_distribution(posterior, dataset):
    logits = Predictor(posterior.network)(dataset)
    return posterior.predict_distribution(dataset, logits, posterior.precisions.noise**-0.5)


def make_sine_dataset(row_count, seed, noise_column_count=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, (row_count, 1 + noise_column_count))
    return make_dataset(x, np.sin(2 * x[:, 0]) + rng.normal(0, 0.3, row_count))


@pytest.mark.parametrize("optimizer", ["lbfgs", "cg", "scg"])
@pytest.mark.parametrize(("row_count", "input_count"), [(50, 6), (25, 30)], ids=["dense", "low rank"])
def test_linear_model_matches_bayesian_linear_regression(optimizer, row_count, input_count):
    rng = np.random.default_rng(3)
    x = rng.standard_normal((row_count + 5, 3)) @ rng.standard_normal((3, input_count))
    x += 0.3 * rng.standard_normal(x.shape)
    train = slice(row_count)
    test = slice(row_count, None)
    y = x[train] @ rng.normal(0, 0.2, input_count) + rng.normal(0.5, 0.5, row_count)

    def compute_covariance(log_precisions):
        log_alpha, log_beta = log_precisions
        return x @ x.T * np.exp(-log_alpha) + 1 / OUTPUT_BIAS_PRECISION + np.eye(len(x)) * np.exp(-log_beta)

    def compute_log_evidence(log_precisions):
        return stats.multivariate_normal.logpdf(y, cov=compute_covariance(log_precisions)[train, train])

    optimum = optimize.minimize(lambda point: -compute_log_evidence(point), [0, 0], method="Nelder-Mead", tol=1e-9).x
    covariance = compute_covariance(optimum)
    gain = np.linalg.solve(covariance[train, train], covariance[train, test]).T
    expected_variances = np.diag(covariance[test, test] - gain @ covariance[train, test])

    posterior = fit_posterior(make_dataset(x[train], y), [], optimizer=optimizer)
    distribution = predict_distribution(posterior, make_dataset(x[test], np.zeros(5)))
    precisions = posterior.precisions
    assert np.concatenate([precisions.groups, precisions.noise]) == pytest.approx(np.exp(optimum), rel=1e-4)
    assert posterior.log_evidence == pytest.approx(compute_log_evidence(optimum), abs=1e-7)
    assert distribution.compute_mean()[:, 0] == pytest.approx(gain @ y, abs=1e-5)
    assert distribution.compute_std()[:, 0] ** 2 == pytest.approx(expected_variances, rel=1e-4)


@pytest.mark.parametrize("representation", [LowRankGaussNewton, DenseGaussNewton])
@pytest.mark.parametrize(
    ("targets", "betas"),
    [(NUMERIC_TARGETS, [2.0, 9.0]), (CLASS_TARGETS, [1.0]), (LABEL_TARGETS, [1.0])],
    ids=["numeric", "multiclass", "multi-label"],
)
def test_gauss_newton_representation_inverts_the_posterior_precision(monkeypatch, representation, targets, betas):
    monkeypatch.setattr(evidence, "build_gauss_newton", representation)
    net = build_network([make_dense_spec(4, activation="prelu")], targets=targets)
    linearization = Linearization(net, make_random_dataset(targets=targets, row_count=40), Loss())
    priors = Priors.from_network(net, relevance=True)
    precisions = Precisions(np.linspace(0.5, 3, priors.group_count), np.array(betas), 40)
    approximation = Evidence(linearization, priors).approximate_posterior(precisions)

    decays = priors.apply_precisions(precisions, net)
    precision_matrix = (np.diag(decays) + linearization.compute_gauss_newton()) * precisions.decay_scale
    expected_variances = np.linalg.inv(precision_matrix).diagonal()
    alphas = priors.expand_per_weight(precisions.groups)
    expected_log_ratio = np.linalg.slogdet(precision_matrix).logabsdet - np.log(alphas).sum()
    inverse = approximation.inverse
    assert inverse.covariance.compute_quadratic_form(np.eye(len(alphas))) == pytest.approx(expected_variances)
    assert inverse.weight_gammas == pytest.approx(1 - alphas * expected_variances, abs=1e-9)
    assert inverse.target_gammas.sum() == pytest.approx(approximation.effective_parameter_count)
    assert inverse.log_determinant_ratio == pytest.approx(expected_log_ratio)


def test_overparameterized_network_matches_the_test_error_of_the_best_fixed_decay():
    train = make_sine_dataset(40, 0)
    test = make_sine_dataset(1000, 1)
    rmse_by_decay = {}
    for decay in (0.0, 1e-6, 1e-4, 1e-3, 3e-3, 1e-2, 1e-1):
        epochs = 300 if decay else 3000  # enough to overfit with any processor's rounding
        regularizer = {"weight_decay": decay}
        trainer = build_evidence_trainer(train, TANH_LAYERS, epochs=epochs, optimizer="lbfgs", regularizer=regularizer)
        collect_history(trainer)
        rmse_by_decay[decay] = np.sqrt(np.mean((Predictor(trainer.network)(test) - test.targets) ** 2))
    posterior = fit_posterior(train, TANH_LAYERS)
    distribution = predict_distribution(posterior, test)
    residuals = distribution.compute_mean() - test.targets
    assert np.sqrt(np.mean(residuals**2)) < 1.1 * min(rmse_by_decay.values()) < rmse_by_decay[0.0]
    assert 0.85 < np.mean(np.abs(residuals) < 1.645 * distribution.compute_std()) < 0.95
    assert posterior.gammas.sum() < 10
    interpolated_std, extrapolated_std = predict_distribution(
        posterior, make_dataset([0.0, 5.0], [0, 0])
    ).compute_std()[:, 0]
    assert extrapolated_std > 1.5 * interpolated_std


def test_automatic_relevance_determination_prunes_noise_columns():
    posterior = fit_posterior(make_sine_dataset(80, 0, noise_column_count=5), TANH_LAYERS, relevance=True)
    assert posterior.saliencies[0] > 20 * posterior.saliencies[1:].max()
    assert posterior.precisions.groups[0] < posterior.precisions.groups[1:6].min() / 10


def test_noise_is_estimated_separately_for_each_target():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (300, 1))
    dataset = make_dataset(x, np.hstack([np.sin(2 * x), np.cos(x)]) + rng.normal(0, [0.02, 0.5], (300, 2)))
    posterior = fit_posterior(dataset, [make_dense_spec(8, activation="tanh")], NUMERIC_TARGETS)
    assert posterior.precisions.noise**-0.5 == pytest.approx([0.02, 0.5], rel=0.15)


def test_log_evidence_ignores_rows_with_zero_weight():
    dataset = make_sine_dataset(60, 0)
    weighted = fit_posterior(replace(dataset, weights=np.arange(60) % 2 * 5.0), [])
    filtered = fit_posterior(dataset.take(np.arange(1, 60, 2)), [])
    assert weighted.log_evidence == pytest.approx(filtered.log_evidence)


@pytest.mark.parametrize("slope", [0.0, 2.0])
@pytest.mark.parametrize("layers", [[], TANH_LAYERS, [make_dense_spec(5)]])
@pytest.mark.parametrize("row_count", [2, 30])
def test_noiseless_targets_give_finite_evidence_and_variances(slope, layers, row_count):
    x = np.column_stack([np.linspace(-1, 1, row_count), np.zeros(row_count)])
    posterior = fit_posterior(make_dataset(x, slope * x[:, 0]), layers, relevance=True)
    distribution = predict_distribution(posterior, make_dataset(x, np.zeros(row_count)))
    assert np.isfinite(posterior.log_evidence)
    assert np.isfinite(distribution.compute_std()).all()
    if row_count > 2:  # two rows cannot separate the signal from noise
        assert distribution.compute_mean()[:, 0] == pytest.approx(slope * x[:, 0], abs=0.02)


def test_moderated_probabilities_match_the_posterior_mean_of_the_sigmoid():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 3))
    posterior = fit_posterior(make_dataset(x, x[:, 0] + rng.logistic(size=40) > 0), [], BINARY_TARGETS)
    test = make_dataset(3 * x, x[:, 0])
    logits = Predictor(posterior.network)(test)
    gradients = WeightGradients(posterior.network)(test, np.ones((40, 1)))
    logit_stds = np.sqrt(posterior.covariance.compute_quadratic_form(gradients))
    expected = special.expit(logits + logit_stds[:, None] * stats.norm.ppf(np.arange(0.5, 1000) / 1000)).mean(1)
    assert np.abs(special.expit(logits[:, 0]) - expected).max() > 0.05
    assert predict_distribution(posterior, test).compute_probabilities()[:, 1] == pytest.approx(expected, abs=0.015)


def test_softmax_moderation_reduces_confidence_and_preserves_the_argmax():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100, 5))
    dataset = make_dataset(x, (2 * x + rng.gumbel(size=x.shape)).argmax(1))
    posterior = fit_posterior(dataset, [], CLASS_TARGETS)
    unmoderated = special.softmax(Predictor(posterior.network)(dataset), 1)
    moderated = predict_distribution(posterior, dataset).compute_probabilities()
    assert (moderated.argmax(1) == unmoderated.argmax(1)).all()
    assert (moderated.max(1) < unmoderated.max(1)).all()


@pytest.mark.parametrize("optimizer", ["lbfgs", {"type": "scg", "after": "adam", "after_epochs": 2}])
@pytest.mark.parametrize("event_count", [7, 40, 190])
def test_resumed_training_is_bit_identical(optimizer, event_count):
    dataset = make_random_dataset(InputSpec((3,)), NUMERIC_TARGETS)
    uninterrupted, interrupted, resumed = (
        build_evidence_trainer(dataset, [make_dense_spec()], NUMERIC_TARGETS, optimizer=optimizer) for _ in range(3)
    )
    expected_history = collect_history(uninterrupted)
    events = interrupted.run_epochs()
    for _ in range(event_count):
        next(events)
    resumed.load_state_dict(interrupted.state_dict())
    assert collect_history(resumed) == expected_history[interrupted.epoch :]
    assert (resumed.network.get_parameter_vector() == uninterrupted.network.get_parameter_vector()).all()
