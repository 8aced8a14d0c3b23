"""The mapping of the estimators' parameters to config settings."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

from nntrain.errors import ConfigError
from nntrain.estimators import NetworkClassifier, NetworkRegressor
from nntrain.estimators.settings import build_document

X = np.random.default_rng(0).normal(size=(120, 3))
VALUES = X[:, 0] + np.random.default_rng(1).normal(size=len(X))
LABELS = np.where(VALUES > 0, "yes", "no")


def test_parameters_override_the_config_without_modifying_it():
    config = {"training": {"epochs": 9, "sampling": "in_order"}, "optimizer": "sgd", "optimizer.clip_norm": 2}
    original_config = copy.deepcopy(config)
    classifier = NetworkClassifier(
        np.array([5, 4]),
        activation="tanh",
        dropout=0.25,
        ensemble=2,
        learning_rate=np.float32(0.5),
        weight_decay=0.125,
        epochs=np.int64(2),
        batch_size=7,
        early_stopping=False,
        validation_fraction=0.3,
        n_jobs=1,
        random_state=3,
        config=config,
    )
    settings = classifier.fit(X, LABELS).config_
    layers = [(layer["units"], layer["activation"], layer["dropout"]) for layer in settings["model"]["layers"]]
    assert layers == [(5, "tanh", 0.25), (4, "tanh", 0.25)]
    assert len(classifier.model_.members) == 2
    assert settings["optimizer"].items() >= {"type": "sgd", "learning_rate": 0.5, "clip_norm": 2}.items()
    assert settings["training"].items() >= {"epochs": 2, "batch_size": 7, "sampling": "in_order", "threads": 1}.items()
    assert settings["regularizer"]["weight_decay"] == 0.125
    assert settings["data"]["validation"] == 0.3
    assert settings["early_stopping"] is None
    assert settings["seed"] == 3
    assert config == original_config


def test_time_limit_is_a_training_setting_only_if_it_is_set():
    assert build_document(NetworkClassifier(time_limit=30, n_jobs=1).get_params()).values == {
        "training": {"time_limit": 30, "threads": 1}
    }
    assert build_document(NetworkClassifier(n_jobs=1).get_params()).values == {"training": {"threads": 1}}


def test_config_file_is_read_and_its_data_source_is_replaced(write_file):
    path = write_file(["data: {train: other.csv, target: z}", "model: {layers: []}", "seed: 4"], "config.yaml")
    regressor = NetworkRegressor(config=path).fit(X, VALUES)
    assert regressor.model_.parameter_count == 4
    assert regressor.model_.seed == 4


@pytest.mark.parametrize("features", [X, pd.DataFrame({"a": X[:, 0], "b": LABELS[::-1]})], ids=["array", "frame"])
@pytest.mark.parametrize(("estimator_type", "y"), [(NetworkClassifier, LABELS), (NetworkRegressor, VALUES)])
def test_resolved_config_repeats_the_fit(estimator_type, y, features):
    weights = np.linspace(1, 2, len(y))
    first = estimator_type(epochs=2, random_state=np.random.RandomState(0)).fit(features, y, weights)
    second = estimator_type(config=first.config_).fit(features, y, weights)
    np.testing.assert_equal(second.model_.predict(features), first.model_.predict(features))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"epochs": 0}, "parameter epochs: training.epochs"),
        ({"hidden_layer_sizes": (4, 0)}, "parameter hidden_layer_sizes: model.layers.1.units"),
        ({"activation": "tanh"}, "hidden_layer_sizes, which is None"),
        ({"early_stopping": 5}, "early_stopping must be True, False or None, not 5"),
        ({"class_weight": {"maybe": 2}}, "'maybe', which is not a label"),
        ({"config": {"training.epocs": 1}}, "did you mean epochs"),
        ({"config": 3}, "a config must be a path or a dict"),
    ],
)
def test_invalid_parameter_raises_a_picklable_config_and_value_error(parameters, message):
    with pytest.raises(ValueError, match=message) as error_info:
        NetworkClassifier(**parameters).fit(X, LABELS)
    assert isinstance(error_info.value, ConfigError)
    assert str(pickle.loads(pickle.dumps(error_info.value))) == str(error_info.value)


@pytest.mark.parametrize(("n_jobs", "limit", "expected"), [(None, "3", 3), (-1, "3", 8), (-2, "", 7), (5, "3", 5)])
def test_thread_count_follows_n_jobs_or_else_the_limit_of_joblib(monkeypatch, n_jobs, limit, expected):
    monkeypatch.setattr("nntrain.estimators.settings.get_core_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert NetworkClassifier((), n_jobs=n_jobs).fit(X, LABELS).config_["training"]["threads"] == expected


@pytest.mark.parametrize(("positive_class", "index"), [(None, 1), ("no", 0)])
def test_threshold_applies_to_the_probability_of_the_positive_class(positive_class, index):
    classifier = NetworkClassifier((), threshold=0.8, config={"data.positive_class": positive_class}).fit(X, LABELS)
    probabilities = classifier.predict_proba(X)[:, index]
    assert ((probabilities > 0.5) & (probabilities < 0.8)).any()
    np.testing.assert_array_equal(classifier.predict(X) == classifier.classes_[index], probabilities >= 0.8)


def test_threshold_is_selected_for_a_required_recall():
    classifier = NetworkClassifier((), threshold={"recall": 0.95}, ensemble=5).fit(X, LABELS)
    assert np.mean(classifier.predict(X)[LABELS == "yes"] == "yes") == pytest.approx(0.95, abs=0.05)


def test_class_weight_shifts_the_log_odds():
    def fit_mean_log_odds(class_weight):
        classifier = NetworkClassifier((), validation_fraction=0, class_weight=class_weight).fit(X, VALUES > 0)
        return np.diff(classifier.predict_log_proba(X)).mean()

    assert fit_mean_log_odds({True: 4}) - fit_mean_log_odds(None) == pytest.approx(np.log(4), abs=0.2)


def test_quantile_output_predicts_only_its_levels_and_no_std():
    regressor = NetworkRegressor((8,), epochs=50, output={"type": "quantile", "levels": [0.1, 0.9]}).fit(X, VALUES)
    lower, median, upper = regressor.predict(X, quantiles=[0.1, 0.5, 0.9]).T
    np.testing.assert_array_equal(regressor.predict(X), median)
    assert np.mean((lower < VALUES) & (upper > VALUES)) == pytest.approx(0.8, abs=0.1)
    for options, message in [
        ({"return_std": True}, "no standard deviation"),
        ({"quantiles": 0.3}, "only the levels"),
        ({"quantiles": [5, 95]}, "between 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            regressor.predict(X, **options)
