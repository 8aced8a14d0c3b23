"""The estimators pass scikit-learn's checks, work inside its meta-estimators, and have no side effects."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from joblib.externals.loky import get_reusable_executor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from nntrain.estimators import NetworkClassifier, NetworkRegressor
from tests.commands import ROOT

WEIGHT_EQUIVALENCE_CHECKS = dict.fromkeys(
    ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"],
    "repeated rows change the minibatches and the held-out rows",
)
SMALL_NETWORK = {"hidden_layer_sizes": (16,), "epochs": 20, "learning_rate": 0.03}
IRIS_X, IRIS_Y = load_iris(return_X_y=True)

PROCESS_STATE_SCRIPT = """
import gc, json, logging, os, random, signal, sys, warnings
import numpy as np, sklearn, threadpoolctl
from nntrain.estimators import NetworkRegressor

def get_process_state():
    logger = logging.getLogger("nntrain")
    return {
        "environment": dict(os.environ),
        "random": repr([random.getstate(), np.random.get_state()]),
        "signals": repr([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)]),
        "logging": repr([logger.level, logger.handlers, logging.root.level, logging.root.handlers]),
        "interpreter": [gc.isenabled(), gc.get_threshold(), sys.getswitchinterval(), os.getcwd()],
        "floats": [np.geterr(), float(np.float32(1e-38) / np.float32(100))],
        "threads": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "sklearn": sklearn.get_config(),
    }

X = np.random.default_rng(0).normal(size=(100, 3))
before = get_process_state()
NetworkRegressor(epochs=2).fit(X, X[:, 0] ** 2).predict(X)
print(json.dumps([before, get_process_state()]))
"""


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    """Change to an empty directory, and assert that it is still empty after the test."""
    monkeypatch.chdir(tmp_path)
    yield
    assert os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_type", [NetworkClassifier, NetworkRegressor])
def test_estimator_checks_pass(estimator_type):
    """tests/peers/test_estimator_defaults.py runs the same checks at the default settings, which take longer."""
    estimator = estimator_type(**SMALL_NETWORK)
    check_estimator(estimator, expected_failed_checks=WEIGHT_EQUIVALENCE_CHECKS)
    check_dataframe_column_names_consistency(estimator_type.__name__, estimator)


def test_grid_search_in_worker_processes_selects_the_better_parameter():
    pipeline = make_pipeline(StandardScaler(), NetworkClassifier(**SMALL_NETWORK))
    search = GridSearchCV(pipeline, {"networkclassifier__learning_rate": [1e-7, 0.03]}, cv=2, n_jobs=2)
    search.fit(IRIS_X, IRIS_Y)
    get_reusable_executor().shutdown()  # other tests count the child processes
    assert search.best_params_ == {"networkclassifier__learning_rate": 0.03}
    assert pickle.loads(pickle.dumps(search)).score(IRIS_X, IRIS_Y) > 0.9


@pytest.mark.parametrize(
    "meta_estimator",
    [
        CalibratedClassifierCV(NetworkClassifier(**SMALL_NETWORK), cv=2),
        StackingClassifier([("network", NetworkClassifier(**SMALL_NETWORK)), ("linear", LogisticRegression())], cv=2),
    ],
    ids=["calibration", "stacking"],
)
def test_meta_estimator_predicts_string_labels_of_a_weighted_data_frame(meta_estimator):
    X = pd.DataFrame(StandardScaler().fit_transform(IRIS_X), columns=list("abcd"))
    y = np.array(["setosa", "versicolor", "virginica"])[IRIS_Y]
    assert meta_estimator.fit(X, y, sample_weight=np.linspace(1, 2, len(y))).score(X, y) > 0.9


def test_pipeline_passes_sparse_features_and_returns_the_std():
    codes = np.random.default_rng(0).integers(0, 10, (300, 1))
    y = codes[:, 0] % 3 + np.random.default_rng(1).normal(0, 0.1, len(codes))
    pipeline = make_pipeline(OneHotEncoder(), NetworkRegressor(**SMALL_NETWORK))
    assert cross_val_score(pipeline, codes, y, cv=2).min() > 0.9
    _, stds = pipeline.fit(codes, y).predict(codes, return_std=True)
    assert stds == pytest.approx(0.1, rel=0.4)


def test_fit_and_predict_change_no_process_state_and_write_no_temporary_file(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment |= {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", PROCESS_STATE_SCRIPT], env=environment)
    before, after = json.loads(output)
    assert after == before


def test_required_recall_applies_to_the_rare_class_although_it_sorts_first():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 2))
    y = np.where(X[:, 0] + rng.normal(size=8000) > 1.8, "fraud", "legit")
    classifier = NetworkClassifier([8], epochs=10, threshold={"recall": 0.9}).fit(X[:6000], y[:6000])
    assert np.mean(classifier.predict(X[6000:])[y[6000:] == "fraud"] == "fraud") > 0.8


def test_row_has_identical_probabilities_alone_and_in_a_batch():
    X, y = load_iris(return_X_y=True)
    classifier = NetworkClassifier(**SMALL_NETWORK).fit(X, y)
    alone = np.vstack([classifier.predict_proba(row[None]) for row in X[::10]])
    np.testing.assert_allclose(alone, classifier.predict_proba(X)[::10], rtol=1e-12)
