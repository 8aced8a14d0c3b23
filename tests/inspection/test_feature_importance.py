"""Feature importance and the Jacobian, also for members that differ in architecture and mixture weight."""

from dataclasses import replace

import numpy as np
import pytest

import nntrain
from nntrain.inspection import feature_importance
from nntrain.inspection.feature_importance import compute_feature_importance
from nntrain.inspection.jacobian import Jacobian
from nntrain.model.model import Model
from nntrain.runs.load import reload_splits
from tests.commands import write_csv

pytestmark = pytest.mark.usefixtures("working_directory")

TANH_LAYER = {"type": "dense", "units": 5, "activation": "tanh"}
EMBEDDING_LAYER = {"type": "embedding", "bins": 8}


def compute_effects(model, dataset):
    importances, _ = compute_feature_importance(model, dataset)
    return {importance.name: importance.effect for importance in importances}


def write_training_table(row_count):
    """Write table.csv, with the numeric target y and the six-class target `label`, and return its inputs."""
    values = np.random.default_rng(0).normal(size=(row_count, 4))
    targets = values @ [2, 1, 0.5, 0]
    labels = np.array(list("abcdef"))[np.digitize(targets, [-2, -1, 0, 1, 2])]
    inputs = {f"x{index}": column for index, column in enumerate(values.T)}
    write_csv("table.csv", **inputs, y=targets, label=labels)
    return inputs


def fit_weighted_ensemble(target, first_model, second_model):
    """Return a calibrated mixture of two architectures with weights 1 and 3, and its training rows."""
    data = {"train": "table.csv", "target": target, "inputs": ["x0", "x1", "x2", "x3"]}
    training = {"epochs": 3, "dtype": "float64"}
    first = nntrain.fit({"data": data, "model": first_model, "training": training}, out="first")
    second = nntrain.fit({"data": data, "model": second_model, "training": training}, out="second")
    members = [first.primary_member, replace(second.primary_member, weight=3.0)]
    return Model(first.encoder, first.spec, members, calibration=0.7), reload_splits(first).train


def test_default_model_recovers_true_effects_and_ranks_noise_columns_last():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 400))
    is_high = rng.random(400) < 0.5
    columns = {
        "x": x,
        "kind": np.where(is_high, "high", "low"),
        "day": (np.datetime64("2020-01-01") + rng.integers(900, size=400)).astype(str),
        "heavy_tailed": rng.normal(size=400) ** 3,
        "y": 2 * x + 2 * is_high + 0.5 * noise,
    }
    write_csv("table.csv", **columns)
    model = nntrain.fit({"data": {"train": "table.csv", "target": "y"}, "model": {"ensemble": 2}})
    effects = compute_effects(model, reload_splits(model).train)
    assert [effects["x"], effects["kind"]] == pytest.approx([2, 1], rel=0.2)
    assert max(effects["day"], effects["heavy_tailed"]) < 0.4


def assert_sketched_effects_match_exact_effects(model, dataset, monkeypatch):
    exact = compute_effects(model, dataset)
    monkeypatch.setattr(feature_importance, "MAX_EXACT_CLASSES", 3)
    sketched = compute_effects(model, dataset)
    assert sketched != exact
    assert sketched == pytest.approx(exact, rel=0.03)


def test_sketched_jacobian_estimates_the_exact_effects(monkeypatch):
    inputs = np.random.default_rng(0).normal(size=(3000, 4))
    np.savez("data.npz", inputs=inputs, targets=np.digitize(inputs @ [2, 1, 0.5, 0], [-2, -1, 0, 1, 2]))
    data = {"train": "data.npz", "task": "classification"}
    model = nntrain.fit({"data": data, "model": {"layers": [], "ensemble": 2}, "training": {"epochs": 2}})
    model.calibration = 0.7
    assert_sketched_effects_match_exact_effects(model, reload_splits(model).train, monkeypatch)


def test_sketched_jacobian_uses_member_weights(monkeypatch):
    write_training_table(3000)
    model, dataset = fit_weighted_ensemble("label", {"layers": []}, {"layers": [TANH_LAYER]})
    assert_sketched_effects_match_exact_effects(model, dataset, monkeypatch)


@pytest.mark.parametrize(
    ("target", "second_model", "column"),
    [
        ("label", {"layers": [TANH_LAYER]}, "probability_f"),
        ("y", {"layers": [TANH_LAYER]}, "prediction"),
        ("y", {"layers": [TANH_LAYER], "output": "mixture"}, "prediction"),
    ],
)
def test_jacobian_of_weighted_ensemble_matches_finite_differences(target, second_model, column):
    inputs = write_training_table(100)
    model, dataset = fit_weighted_ensemble(target, {"layers": []}, second_model)
    jacobian = Jacobian(model)(dataset)
    step = 1e-5
    for index, (name, values) in enumerate(inputs.items()):
        above = model.predict(inputs | {name: values + step})[column]
        below = model.predict(inputs | {name: values - step})[column]
        expected = (above - below) / (2 * step)
        assert jacobian[:, -1, index] == pytest.approx(expected[dataset.row_indices], abs=1e-7)


@pytest.mark.parametrize("embedded_index", [0, 1])
def test_embedding_in_any_member_selects_the_permutation_estimate(embedded_index):
    write_training_table(100)
    settings = [{"layers": []}, {"layers": []}]
    settings[embedded_index] = {"layers": [EMBEDDING_LAYER]}
    model, dataset = fit_weighted_ensemble("y", *settings)
    rows = feature_importance.copy_rows(dataset)
    variances = feature_importance._compute_permutation_variances(model, rows, list(range(len(model.encoder.columns))))
    assert list(compute_effects(model, dataset).values()) == pytest.approx(np.sqrt(variances))
