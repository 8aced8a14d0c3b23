from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import nntrain
from nntrain.data.builtin.synthetic import generate_inverse
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.heads.calibration import HeldOutPredictions
from nntrain.heads.targets import NumericTargets
from nntrain.inspection.gradient_check import check_gradients
from nntrain.network.loss import Loss
from nntrain.network.passes import Objective, Predictor
from nntrain.runs.history import read_history
from tests.networks import (
    BINARY_TARGETS,
    CLASS_TARGETS,
    LABEL_TARGETS,
    NUMERIC_TARGETS,
    TABULAR_INPUT,
    build_initialized_trainer,
    build_network,
    collect_history,
    make_dataset,
    make_dense_spec,
    make_random_dataset,
)

SCALAR_INPUT = InputSpec((1,))
SCALAR_TARGET = NumericTargets(("y",), np.zeros(1), np.ones(1))
COLLAPSE_WARNING = "have collapsed to model.output.min_std"
MIXTURE_CASES = {
    "one component": (SCALAR_TARGET, {"components": 1}),
    "one target": (SCALAR_TARGET, {"components": 3, "min_std": 0.3}),
    "diagonal": (NUMERIC_TARGETS, {"components": 5}),
    "isotropic": (NUMERIC_TARGETS, {"components": 3, "covariance": "isotropic"}),
    "bernoulli": (LABEL_TARGETS, {"components": 4}),
    "one label": (BINARY_TARGETS, {"components": 2}),
}
parametrize_mixtures = pytest.mark.parametrize(("targets", "settings"), MIXTURE_CASES.values(), ids=MIXTURE_CASES)


def build_mixture_network(targets, settings, dtype=np.float64):
    return build_network(
        [make_dense_spec(activation="tanh")], TABULAR_INPUT, targets, dtype, output={"type": "mixture", **settings}
    )


def compute_reference_losses(logits, encoded, targets, settings):
    """Return the (rows,) negative log-likelihoods of the `encoded` targets, computed with SciPy."""
    by_component = logits.reshape(len(logits), settings["components"], -1)
    weight_logits, centers, log_excess_stds = np.split(by_component, [1, 1 + encoded.shape[1]], axis=2)
    if isinstance(targets, NumericTargets):
        stds = settings.get("min_std", 1e-3) + np.exp(log_excess_stds)
        log_densities = stats.norm(centers, stds).logpdf(encoded[:, None])
    else:
        log_densities = stats.bernoulli(special.expit(centers)).logpmf(encoded[:, None])
    return -special.logsumexp(special.log_softmax(weight_logits[:, :, 0], 1) + log_densities.sum(2), 1)


def predict_distribution(net, dataset):
    return net.head.predict_distribution(Predictor(net)(dataset))


def evaluate_network(net, dataset):
    predictions = HeldOutPredictions(predict_distribution(net, dataset), dataset.targets, np.ones(len(dataset)))
    return net.head.compute_metrics(predictions)


@parametrize_mixtures
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_loss_kernels_and_distribution_match_scipy(targets, settings, dtype, tolerance, threads):
    net = build_mixture_network(targets, settings, dtype)
    dataset = make_random_dataset(TABULAR_INPUT, targets, row_count=139, weighted=True)
    expected = compute_reference_losses(Predictor(net)(dataset).astype(float), dataset.targets, targets, settings)
    loss, _ = Objective(net, dataset, threads=threads)(net.get_parameter_vector())
    assert loss == pytest.approx(np.mean(dataset.weights * expected), rel=tolerance)
    log_densities = predict_distribution(net, dataset).compute_log_density(dataset.targets)
    np.testing.assert_allclose(-log_densities, expected, rtol=1e-10)


@parametrize_mixtures
def test_gradients_match_finite_differences(targets, settings):
    checks = check_gradients(
        build_mixture_network(targets, settings), make_random_dataset(TABULAR_INPUT, targets), Loss()
    )
    assert max(check.error for check in checks) < 1e-6, checks


def test_component_means_are_initialized_to_target_cluster_centers():
    dataset = make_dataset(np.zeros(90), np.repeat([-2.0, 0.5, 1.0], [20, 40, 30]))
    model = {"layers": [], "output": "mixture"}
    net = build_initialized_trainer(
        SCALAR_INPUT, SCALAR_TARGET, dataset, model=model, training={"dtype": "float64"}
    ).network
    assert sorted(predict_distribution(net, dataset).means[0, :, 0]) == [-2, 0.5, 1]


def test_mixture_has_lower_nll_than_least_squares_on_multimodal_target():
    train, validation, test = (
        make_dataset(*generate_inverse(np.random.default_rng(seed), 1000).values()) for seed in range(3)
    )
    input_spec = InputSpec((1,), shift=np.array([0.5]), scale=np.array([0.2]))
    settings = {
        "optimizer": "scg",
        "early_stopping": {"metric": "validation_loss", "patience": 200},
        "training": {"epochs": 1000},
    }

    def fit_and_evaluate(output):
        model = {"layers": [make_dense_spec(6, activation="tanh")], "output": output}
        trainer = build_initialized_trainer(input_spec, SCALAR_TARGET, train, validation, model=model, **settings)
        collect_history(trainer)
        trainer.network.load_state_dict(trainer.get_best_weights())
        return evaluate_network(trainer.network, test)

    assert fit_and_evaluate("mixture")["nll"] < -1
    linear_nll_with_optimal_noise = stats.norm(0, fit_and_evaluate("linear")["rmse"]).entropy()
    assert linear_nll_with_optimal_noise > -0.4


def test_bernoulli_mixture_learns_correlated_labels():
    bits = np.random.default_rng(0).integers(0, 2, (200, 1))
    dataset = make_dataset(np.zeros(200), np.hstack([bits, bits, 1 - bits]))
    model = {"layers": [], "output": {"type": "mixture", "components": 2}}
    trainer = build_initialized_trainer(
        SCALAR_INPUT, LABEL_TARGETS, dataset, model=model, optimizer="lbfgs", training={"epochs": 50}
    )
    collect_history(trainer)
    # A model of independent labels would have an nll of 3 log 2.
    assert evaluate_network(trainer.network, dataset)["nll"] == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.parametrize("optimizer", [{}, "lbfgs", "cg", "scg"])
def test_repeated_targets_and_outlier_give_finite_results_and_collapse_warning(optimizer, tmp_path, caplog):
    targets = np.concatenate([np.zeros(40), np.linspace(1, 10, 10), [1e6]])
    table = {"x": np.random.default_rng(0).normal(size=51), "y": targets}
    config = {
        "data": {"train": table, "target": "y", "validation": 0, "scaling": "robust"},
        "model": {"output": "mixture"},
        "training": {"epochs": 1000},
    }
    model = nntrain.fit(config | {"optimizer": optimizer}, out=tmp_path / "run")
    assert np.isfinite(read_history(tmp_path / "run" / "history.csv")["train_loss"]).all()
    columns = model.predict(table, components=True)
    assert all(np.isfinite(values).all() for values in columns.values())
    assert min(columns[f"component_{number}_std"].min() for number in (1, 2, 3)) >= 0.99e-3 * targets.std()
    assert COLLAPSE_WARNING in caplog.text


@pytest.mark.parametrize(("distinct_count", "expected_column"), [(7, "mode"), (2, "probability_1")])
def test_mixture_treats_integer_target_as_numeric_unless_binary(distinct_count, expected_column, tmp_path, caplog):
    table = {"x": np.random.default_rng(0).normal(size=60), "y": np.arange(60) % distinct_count}
    config = {"data": {"train": table, "target": "y"}, "model": {"output": "mixture"}, "training": {"epochs": 3}}
    assert expected_column in nntrain.fit(config, out=tmp_path / "run").predict(table)
    assert COLLAPSE_WARNING not in caplog.text


def test_loss_and_gradient_are_finite_for_targets_far_from_all_components():
    net = build_mixture_network(NUMERIC_TARGETS, {}, np.float32)
    dataset = make_random_dataset(TABULAR_INPUT, NUMERIC_TARGETS)
    loss, gradient = Objective(net, replace(dataset, targets=dataset.targets + 1e6))(net.get_parameter_vector())
    assert np.isfinite(loss)
    assert np.isfinite(gradient).all()


def test_mixture_rejects_multiclass_target():
    with pytest.raises(ConfigError, match="but 'y' has 5 classes; set it to 'softmax'"):
        build_mixture_network(CLASS_TARGETS, {})
