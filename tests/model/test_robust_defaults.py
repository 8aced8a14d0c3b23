"""The default model of a table, with skewed features, outliers, and rows beyond the training range."""

import numpy as np
import pytest

import nntrain
from nntrain.data.splits import SplitKeys, make_bagging_folds
from nntrain.errors import ConfigError

pytestmark = pytest.mark.usefixtures("working_directory")
ROW_COUNT = 300


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_default(columns, **overrides):
    overrides = {"training.epochs": 15, "training.threads": 1, "model.ensemble": 2, "model.folds": 2} | overrides
    return nntrain.fit({"data": {"train": columns, "target": "y"}}, overrides)


def test_linear_effect_of_a_skewed_feature_extends_beyond_its_maximum(rng):
    x = rng.lognormal(0, 2, ROW_COUNT)
    model = fit_default({"x": x, "y": 3 * x + rng.normal(size=ROW_COUNT)})
    new_x = np.array([1, 50, 5 * x.max()])
    np.testing.assert_allclose(model.predict({"x": new_x})["prediction"], 3 * new_x, rtol=0.01, atol=0.5)


def test_trend_extends_and_its_interval_widens(rng):
    x = rng.random(ROW_COUNT)
    site = rng.choice(["a", "b"], ROW_COUNT)
    model = fit_default({"x": x, "site": site, "y": 100 * x + 40 * (site == "b") + rng.normal(size=ROW_COUNT)})
    predicted = model.predict({"x": [0.5, 1.5, 3], "site": ["a", "b", "a"]})
    np.testing.assert_allclose(predicted["prediction"], [50, 190, 300], atol=3)
    assert (predicted["std"][1:] > 1.5 * predicted["std"][:-1]).all()


def test_interval_beyond_a_curve_covers_its_continuation(rng):
    x = rng.uniform(-1, 1, ROW_COUNT)
    predicted = fit_default({"x": x, "y": 20 * x**2 + rng.normal(size=ROW_COUNT)}).predict({"x": [0, 1.5, -2]})
    assert predicted["std"][0] < 2
    assert (np.abs(predicted["prediction"] - [0, 45, 80]) < 2 * predicted["std"]).all()


def test_probabilities_soften_far_from_the_training_rows(rng):
    x = rng.normal(size=ROW_COUNT)
    model = fit_default({"x": x, "y": np.where(x + rng.normal(0, 0.5, ROW_COUNT) > 0, "high", "low")})
    near, far = nntrain.load(model.run).predict({"x": [2, 1e6]})["probability_high"]
    assert near > 0.98
    assert far < 0.7


@pytest.mark.parametrize("target", ["y", ["y", "other"], ["y", "amount"]])
def test_rare_class_stays_rare_far_from_the_training_rows_also_in_onnx(rng, target):
    onnxruntime = pytest.importorskip("onnxruntime")
    from nntrain.export.model import to_onnx

    x, unused = rng.normal(size=(2, ROW_COUNT))
    targets = {"y": np.where(x > 1.3, "yes", "no"), "other": np.where(x > 0, "yes", "no"), "amount": np.sin(x)}
    columns = {"x": x, "unused": unused} | {name: targets[name] for name in np.atleast_1d(target).tolist()}
    model = nntrain.load(fit_default(columns, **{"data.target": target}).run)
    rows = {"x": np.zeros(3), "unused": np.array([0, 9, 1e6])}
    probabilities = model.predict(rows)["probability_yes" if target == "y" else "y_probability_yes"]
    assert probabilities[0] < 0.05
    assert probabilities[2] == pytest.approx(np.mean(x > 1.3), abs=0.05)
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    [exported] = session.run([session.get_outputs()[1].name], {name: values[:, None] for name, values in rows.items()})
    np.testing.assert_allclose(exported[:, int(target != ["y", "other"])], probabilities, atol=1e-5)


def test_dates_after_a_short_training_period_soften_no_probability(rng):
    x = rng.normal(size=ROW_COUNT)
    days = np.datetime64("2025-01-01") + rng.integers(28, size=ROW_COUNT)
    columns = {"x": x, "day": days, "y": np.where(x + rng.normal(size=ROW_COUNT) > 1, "yes", "no")}
    rows = {"x": [-1, 1], "day": ["2025-03-20"] * 2}
    default, unaware, softened = (
        fit_default(columns, **overrides).predict(rows)["probability_yes"]
        for overrides in ({}, {"model.distance_aware": False}, {"model.prior_shrinkage": False})
    )
    np.testing.assert_allclose(default, unaware)
    np.testing.assert_allclose(softened, 0.5, atol=0.05)


def test_unseen_season_widens_an_interval_only_by_the_distance_of_the_trend(rng):
    days = np.datetime64("2025-01-01") + rng.integers(28, size=ROW_COUNT)
    model = fit_default({"day": days, "y": rng.normal(size=ROW_COUNT)})
    inside, later = model.predict({"day": ["2025-01-15", "2025-03-20"]})["std"]
    assert inside < later < 15 * inside


@pytest.mark.parametrize("nonzero_fraction", [1, 0.2])
def test_wild_feature_value_harms_neither_training_nor_prediction(rng, nonzero_fraction):
    x = rng.uniform(10, 100, ROW_COUNT) * (rng.random(ROW_COUNT) < nonzero_fraction)
    y = x + rng.normal(size=ROW_COUNT)
    x[3] = 999_999_999
    model = fit_default({"x": x, "y": y})
    predicted = model.predict({"x": [20, 90, 999_999_999]})["prediction"]
    np.testing.assert_allclose(predicted[:2], [20, 90], atol=2)
    assert abs(predicted[2]) < 200
    assert model.metrics["validation"]["r2"] > 0.9


def test_wild_target_changes_neither_predictions_nor_intervals(rng):
    x = rng.normal(size=ROW_COUNT)
    y = 10 * x + rng.normal(size=ROW_COUNT)
    y[7] = 999_999_999
    model = fit_default({"x": x, "y": y})
    predicted = model.predict({"x": [-1, 1]})
    np.testing.assert_allclose(predicted["prediction"], [-10, 10], atol=1)
    np.testing.assert_allclose(predicted["std"], 1, rtol=0.3)
    assert model.metrics["validation"]["r2"] < 0.02


def test_wild_targets_that_several_members_hold_out_do_not_narrow_intervals(rng):
    x = rng.normal(size=ROW_COUNT)
    y = 10 * x + rng.normal(size=ROW_COUNT)
    folds = make_bagging_folds(SplitKeys(ROW_COUNT), 6, 5, 0)
    y[np.intersect1d(folds[0], folds[5])[:3]] = 1e7
    model = fit_default({"x": x, "y": y}, **{"model.ensemble": 6, "model.folds": 5, "training.epochs": 3})
    np.testing.assert_allclose(model.predict({"x": [0]})["std"], 1, rtol=0.3)


def test_line_is_learned_from_two_rows_per_feature(rng):
    features = rng.normal(size=(300, 50))
    y = features.sum(1) + rng.normal(0, 0.1, 300)
    columns = {f"x{index}": values for index, values in enumerate(features.T)}
    model = fit_default({name: values[:100] for name, values in (columns | {"y": y}).items()}, **{"model.folds": 5})
    assert np.std(model.predict(columns)["prediction"][100:] - y[100:]) < 0.3


def test_rare_large_targets_that_a_feature_explains_are_learned(rng):
    is_flagged = np.isin(np.arange(ROW_COUNT), [3, 4, 150]).astype(float)
    columns = {"flag": is_flagged, "x": rng.normal(size=ROW_COUNT), "y": 1000 * is_flagged + rng.normal(size=ROW_COUNT)}
    model = fit_default(columns, **{"model.folds": 10})
    assert model.predict({"flag": [1], "x": [0]})["prediction"][0] == pytest.approx(1000, rel=0.02)


def test_warm_start_with_reordered_features_keeps_the_line(rng):
    a, b = rng.normal(size=(2, ROW_COUNT))
    y = 10 * a - 5 * b + rng.normal(0, 0.1, ROW_COUNT)
    source = fit_default({"a": a, "b": b, "y": y})
    config = {"data": {"train": {"b": b, "a": a, "y": y}, "target": "y"}, "training": {"epochs": 1}}
    model = nntrain.fit(config, out="warm", init_from=source.run)
    assert model.predict({"a": [1], "b": [1]})["prediction"][0] == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"data.scaling": "standard"}, "asinh scaling"), ({"model.output": "mixture"}, "linear output")],
)
def test_linear_path_rejects_an_unsupported_config(rng, overrides, message):
    with pytest.raises(ConfigError, match=message):
        fit_default({"x": rng.normal(size=20), "y": rng.normal(size=20)}, **{"model.linear_path": True}, **overrides)
