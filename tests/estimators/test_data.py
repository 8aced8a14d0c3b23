"""The features, targets and sample weights that the estimators accept."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nntrain
from nntrain.errors import DataError
from nntrain.estimators import NetworkClassifier, NetworkRegressor

ROW_COUNT = 200
SMALL_NETWORK = {"hidden_layer_sizes": (16,), "epochs": 30, "learning_rate": 0.03}
make_classifier = partial(NetworkClassifier, **SMALL_NETWORK)
make_regressor = partial(NetworkRegressor, **SMALL_NETWORK)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def features(rng):
    return rng.normal(size=(ROW_COUNT, 3))


@pytest.fixture
def table(rng):
    """A data frame with each type of column and with missing values, and a target that depends on every column."""
    numbers = rng.normal(size=ROW_COUNT)
    days = rng.integers(0, 1000, ROW_COUNT)
    frame = pd.DataFrame(
        {
            "number": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, numbers),
            "count": pd.array(rng.choice([1, 2, 5, None], ROW_COUNT), "Int64"),
            "code": pd.Categorical(rng.choice([10, 20, 30], ROW_COUNT)),
            "color": rng.choice(["red", "blue", None], ROW_COUNT),
            "flag": rng.random(ROW_COUNT) < 0.5,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        }
    )
    y = frame["number"].fillna(2) + frame["count"].fillna(0) / 2 + (frame["code"] == 20) + frame["flag"] + days / 500
    frame.loc[0, "day"] = pd.NaT
    return frame, (y + frame["color"].isna()).astype(float).rename("price")


def get_column_kinds(estimator):
    return {column.name: column.kind for column in estimator.model_.encoder.columns}


def test_data_frame_keeps_its_column_types_and_names(table):
    X, y = table
    regressor = make_regressor(config={"data.split": "random"}).fit(X, y)
    kinds = ["number", "number", "category", "category", "category", "date"]
    assert get_column_kinds(regressor) == dict(zip(X.columns, kinds, strict=True))
    assert regressor.feature_names_in_.tolist() == X.columns.tolist()
    assert regressor.score(X, y) > 0.9
    assert regressor.model_.evaluate(X.assign(price=y))["r2"] == pytest.approx(regressor.score(X, y))


@pytest.mark.parametrize("convert_frame", [pl.from_pandas, partial(pa.Table.from_pandas, preserve_index=False)])
def test_polars_and_arrow_tables_give_the_predictions_of_pandas(table, convert_frame):
    X, y = table
    X["code"] = X["code"].cat.rename_categories(str)  # Polars has only categories of strings
    regressor = make_regressor().fit(X, y)
    expected = regressor.predict(X)
    np.testing.assert_allclose(regressor.predict(convert_frame(X)), expected)
    np.testing.assert_allclose(make_regressor().fit(convert_frame(X), pl.from_pandas(y)).predict(X), expected)


def test_estimator_equals_nntrain_fit_and_saves_a_loadable_model(table, tmp_path):
    X, y = table
    regressor = NetworkRegressor(epochs=3, random_state=5).fit(X, y)
    config = {"seed": 5, "data": {"train": X.assign(price=y), "target": "price"}, "training": {"epochs": 3}}
    expected = nntrain.fit(config, out=tmp_path / "run").predict(X)["prediction"]
    regressor.model_.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(regressor.predict(X), expected)
    np.testing.assert_array_equal(nntrain.load(tmp_path / "model.h5").predict(X)["prediction"], expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(X), expected)


@pytest.mark.parametrize("make_estimator", [make_regressor, partial(NetworkRegressor, epochs=2)])
def test_no_column_is_dropped(rng, make_estimator):
    subjects = rng.integers(0, 40, ROW_COUNT)
    X = pd.DataFrame(
        {
            "index": np.arange(ROW_COUNT),
            "customer_id": rng.permutation(ROW_COUNT) + 1000,
            "patient_id": [f"P{subject:03}" for subject in subjects],
            "uuid": [f"{value:x}" for value in rng.integers(1 << 60, 1 << 62, ROW_COUNT)],
            "constant": 1.0,
            "empty": np.nan,
            "none": None,
            "column_names": rng.normal(size=ROW_COUNT),
            "target": rng.normal(size=ROW_COUNT),
            "sample_weight": rng.normal(size=ROW_COUNT),
        }
    )
    regressor = make_estimator().fit(X, rng.normal(size=40)[subjects], sample_weight=np.ones(ROW_COUNT))
    assert list(get_column_kinds(regressor)) == X.columns.tolist()
    assert np.isfinite(regressor.predict(X)).all()


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("name_frame", [np.asarray, pd.DataFrame, partial(pd.DataFrame, columns=list("abcd"))])
def test_unnamed_features_are_matched_by_index_also_if_some_have_other_roles(rng, name_frame):
    values = rng.uniform(1, 2, (ROW_COUNT, 4))
    X = name_frame(values)
    exposure, ignored = ("a", "c") if "a" in getattr(X, "columns", ()) else ("column_1", "column_3")
    config = {"data": {"exposure": exposure, "ignore": [ignored]}}
    regressor = make_regressor(output="poisson", config=config).fit(X, rng.poisson(values[:, 0] * values[:, 1]))
    expected = 3 * regressor.predict(X)
    scaled = values * [3, 1, -5, 1]
    for other in (scaled, scaled.tolist(), scaled.astype(object), pd.DataFrame(scaled, columns=[3, 2, 1, 0])):
        np.testing.assert_allclose(regressor.predict(other), expected, rtol=1e-5)


def test_object_array_has_categories_and_missing_values(table):
    X, y = table
    array = X[["number", "color", "day"]].to_numpy(object)
    regressor = make_regressor().fit(array, y)
    assert list(get_column_kinds(regressor).values()) == ["number", "category", "date"]
    expected = make_regressor().fit(X[["number", "color", "day"]], y).predict(X[["number", "color", "day"]])
    np.testing.assert_allclose(regressor.predict(array), expected)


def test_masked_values_are_missing(features):
    mask = features > 1
    with_nan = np.where(mask, np.nan, features)
    regressor = make_regressor().fit(np.ma.masked_array(features, mask), features[:, 0])
    expected = make_regressor().fit(with_nan, features[:, 0]).predict(with_nan)
    np.testing.assert_array_equal(regressor.predict(np.ma.masked_array(features, mask)), expected)


def test_array_of_images_trains_a_convolutional_network(rng):
    images = rng.integers(0, 100, (60, 8, 8), np.uint8)
    y = np.arange(len(images)) % 2
    images[y == 1, 2:6, 2:6] += 150
    classifier = NetworkClassifier(config={"model.layers": [{"type": "conv", "filters": 4, "size": 3}]}, epochs=20)
    assert classifier.fit(images, y, sample_weight=np.arange(len(y))).score(images, y) == 1


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([-1, 2, 10], np.int8),
        np.array([2**62, 2**62 + 1]),
        np.array([1, 2], np.float32),
        np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
        np.array(["10", "2", "2.0"]),
        np.array(["?", "NA", "nan"], object),
        np.array(["", "a", "a "]),
        np.array(["North", "north", "north."]),
    ],
    ids=str,
)
def test_labels_keep_their_values_and_dtype(features, classes):
    y = classes[features[:, : len(classes)].argmax(1)]
    classifier = make_classifier().fit(features, y)
    predictions = classifier.predict(features)
    np.testing.assert_array_equal(classifier.classes_, classes, strict=True)
    np.testing.assert_array_equal(predictions, classes[classifier.predict_proba(features).argmax(1)], strict=True)
    assert np.mean(predictions == y) > 0.9


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", "i"), ("boolean", "b"), ("category", "i"), ("str", "O")])
def test_pandas_labels_keep_their_kind(features, dtype, kind):
    y = pd.Series((features[:, 0] > 0).astype(int)).astype(dtype)
    assert make_classifier().fit(features, y).predict(features).dtype.kind == kind


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", None], "missing value"),
        (pd.array(["a", None], "string"), "missing value"),
        (np.array(["a", 1], object), "both strings and other labels"),
        (["a", "a"], "1 class"),
        ([0.5, 1.5], "continuous"),
    ],
)
def test_invalid_labels_raise_value_error(y, message):
    with pytest.raises(ValueError, match=message):
        make_classifier().fit([[0], [1]], y)


def test_error_names_the_row_and_the_column_and_leaves_the_estimator_unfitted(features):
    X = pd.DataFrame(features, columns=list("abc"))
    regressor = make_regressor().fit(X, features[:, 0])
    X.loc[7, "b"] = np.inf
    with pytest.raises(ValueError, match="row 8, column 'b'"):
        regressor.predict(X)
    with pytest.raises(DataError, match="row 8, column 'b'"):
        regressor.fit(X, features[:, 0], sample_weight=np.arange(ROW_COUNT))
    assert not hasattr(regressor, "model_")


def test_classifier_predicts_several_targets_of_different_types(features):
    y = pd.DataFrame({"size": np.array(["l", "m", "s"])[features.argmax(1)], "is_positive": features[:, 0] > 0})
    classifier = make_classifier().fit(features, y)
    assert [probabilities.shape for probabilities in classifier.predict_proba(features)] == [(200, 3), (200, 2)]
    assert (classifier.predict(features) == y.to_numpy()).mean(0).min() > 0.9


def test_regressor_trains_on_rows_that_lack_some_targets(rng, features):
    y = features[:, :2] * [1, 100] + rng.normal(0, [0.2, 20], (ROW_COUNT, 2))
    regressor = make_regressor().fit(features, np.where(rng.random(y.shape) < 0.2, np.nan, y))
    means, stds = regressor.predict(features, return_std=True)
    quantiles = regressor.predict(features, quantiles=[0.05, 0.5, 0.95])
    assert regressor.score(features, y) > 0.9
    assert stds.mean(0) == pytest.approx([0.2, 20], rel=0.4)
    np.testing.assert_allclose(quantiles, means[:, :, None] + stds[:, :, None] * [-1.644854, 0, 1.644854], atol=1e-3)
    np.testing.assert_array_equal(regressor.predict(features, quantiles=0.95), quantiles[:, :, 2])


def test_sample_weights_determine_the_weighted_mean(features):
    y = np.arange(ROW_COUNT) % 2
    regressor = make_regressor(hidden_layer_sizes=(), validation_fraction=0, learning_rate=None)
    assert regressor.fit(features, y, sample_weight=1 + 2 * y).predict(features).mean() == pytest.approx(0.75, abs=0.02)


def test_rows_with_zero_weight_have_no_effect(features):
    y = features[:, 0]
    weights = np.arange(ROW_COUNT) % 3
    is_kept = weights > 0
    expected = make_regressor().fit(features[is_kept], y[is_kept], weights[is_kept]).predict(features)
    regressor = make_regressor().fit(np.where(is_kept[:, None], features, 1e9), np.where(is_kept, y, 1e9), weights)
    np.testing.assert_array_equal(regressor.predict(features), expected)
