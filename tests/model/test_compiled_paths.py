"""The paths for one row, for a large matrix and for a large file equal the general path, and have its warnings."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from nntrain.errors import DataError
from nntrain.estimators import NetworkClassifier, NetworkRegressor

NUMBER_NAMES = [f"x{index}" for index in range(11)]
GENERAL = {"header": True}  # any read option selects the general path
ROW_TOLERANCES = {"float64": 1e-12, "float32": 1e-5}  # the kernel for one row sums in another order


def generate_frame(row_count, seed=1):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(50, 10, (row_count, len(NUMBER_NAMES))).round(3), columns=NUMBER_NAMES)
    return frame.assign(kind=rng.choice(["u", "v", "w"], row_count))


@cache
def fit_model(class_count, has_category=True, ensemble=1, scaling="standard", dtype="float32"):
    frame = generate_frame(200, seed=0)
    estimator = (NetworkClassifier if class_count else NetworkRegressor)(
        [6], epochs=2, ensemble=ensemble, config={"data.scaling": scaling, "training.dtype": dtype}
    )
    targets = frame["x0"].astype(int) % class_count if class_count else frame["x0"] + frame["x1"]
    return estimator.fit(frame if has_category else frame[NUMBER_NAMES], targets).model_


def assert_equal_columns(actual, expected, tolerance=0.0):
    assert list(actual) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=tolerance, strict=True)


@pytest.mark.parametrize("calibration", [None, 1.7])
@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize(("ensemble", "scaling"), [(1, "standard"), (2, "asinh")])
@pytest.mark.parametrize("precision", ROW_TOLERANCES)
def test_dict_row_equals_the_general_path(precision, class_count, ensemble, scaling, calibration):
    model = replace(fit_model(class_count, True, ensemble, scaling, dtype=precision), calibration=calibration)
    rows = generate_frame(6).to_dict("records")
    for threshold in (None, 0.01, 0.99) if class_count == 2 else (None,):
        results = [model._row_predictor(row, threshold) for row in rows]  # a later call must not overwrite a result
        for row, actual in zip(rows, results, strict=True):
            assert_equal_columns(
                actual, model.predict([row], threshold=threshold, **GENERAL), ROW_TOLERANCES[precision]
            )


@pytest.mark.parametrize("dtypes", [{}, {"x0": "float32", "x1": "int64", "x2": "Float64", "kind": "category"}])
@pytest.mark.parametrize("precision", ROW_TOLERANCES)
def test_data_frame_row_and_list_of_one_dict_take_the_row_path(precision, dtypes, monkeypatch):
    model = fit_model(3, dtype=precision)
    frame = generate_frame(1).astype(dtypes)
    expected = model.predict(frame, **GENERAL)
    monkeypatch.delattr(type(model), "iter_predictions")
    for data in (frame, frame.to_dict("records")):
        assert_equal_columns(model.predict(data), expected, ROW_TOLERANCES[precision])


@pytest.mark.parametrize("dtype", ["f4", ">f8"])
@pytest.mark.parametrize("precision", ROW_TOLERANCES)
def test_array_row_equals_the_general_path_and_has_its_checks(precision, dtype, caplog):
    model = fit_model(3, has_category=False, dtype=precision)
    row = generate_frame(1)[NUMBER_NAMES].to_numpy(dtype, copy=True)
    assert_equal_columns(model._row_predictor(row, None), model.predict(row, **GENERAL), ROW_TOLERANCES[precision])
    row[0, 3] = 1e6
    model.predict(row)
    assert "far outside the training range" in caplog.text
    row[0, 3] = np.inf
    with pytest.raises(DataError, match="x3"):
        model.predict(row)


@pytest.fixture
def small_matrices(monkeypatch):
    monkeypatch.setattr("nntrain.model.model.MIN_BLOCK_SCALING_VALUES", 100)
    monkeypatch.setattr("nntrain.model.model.MAX_BATCH_ROWS", 100)


@pytest.mark.usefixtures("small_matrices")
@pytest.mark.parametrize("layout", ["rows", "columns", "reversed", "strided", "frame"])
@pytest.mark.parametrize("value", [50.0, 1e6, np.nan])
def test_matrix_equals_the_general_path_and_has_its_warnings(layout, value, threads, caplog):
    model = replace(fit_model(3, has_category=layout == "frame"), calibration=1.3)
    frame = generate_frame(251)
    frame["x2"] += 20
    frame.loc[150, "x10"] = value
    frame.loc[7, "kind"] = "new"
    matrix = frame[NUMBER_NAMES].to_numpy(np.float32).copy()
    data = {
        "rows": matrix,
        "columns": np.asfortranarray(matrix),
        "reversed": matrix[::-1],
        "strided": matrix.repeat(2, axis=1)[:, ::2],
        "frame": frame,
    }[layout]
    caplog.clear()
    actual = model.predict(data)
    messages = caplog.messages
    caplog.clear()
    assert_equal_columns(actual, model.predict(data, **GENERAL))
    assert messages == caplog.messages
    assert "distributed differently" in messages[-1]
    assert model._predict_matrix(data) is not None


@pytest.mark.usefixtures("small_matrices")
def test_matrix_is_not_retained_and_its_infinite_value_is_located():
    model = fit_model(3, has_category=False)
    matrix = generate_frame(250)[NUMBER_NAMES].to_numpy(np.float32).copy()
    matrix[249, 10] = -np.inf
    with pytest.raises(DataError, match="row 250, column 'x10'"):
        model.predict(matrix)
    matrix = matrix[:200].copy()
    model.predict(matrix)
    reference = weakref.ref(matrix)
    del matrix
    assert reference() is None


@pytest.mark.usefixtures("small_matrices")
def test_concurrent_calls_equal_sequential_calls():
    model = replace(fit_model(3, has_category=False))
    matrix = generate_frame(400)[NUMBER_NAMES].to_numpy(np.float32).copy()
    inputs = [matrix[start : start + (1 if start % 4 else 120)] for start in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, inputs))
    for data, actual in zip(inputs, results, strict=True):
        assert_equal_columns(actual, model.predict(data))


def test_file_with_regular_and_irregular_chunks_equals_its_data_frame(monkeypatch, write_file):
    monkeypatch.setattr("nntrain.io.csv_reader.CHUNK_BYTES", 2000)
    model = fit_model(3)
    frame = generate_frame(200)
    frame.loc[[5, 90], "x4"] = np.nan
    header, *lines = frame.to_csv(index=False, float_format="%.3f").splitlines()
    lines[90] = lines[90].replace(",,", ",n/a,")
    path = write_file([header, *lines[:120], header, "", *lines[120:]])
    assert_equal_columns(model.predict(path), model.predict(frame), 1e-5)
    [batch, *_] = model.read_batches(path, {}, with_targets=False, keep=["X0"])
    assert batch.kept_columns["X0"].tolist()[0] == lines[0].partition(",")[0]
    lines[150] = "1x" + lines[150]
    with pytest.raises(DataError, match="line 152"):
        model.predict(write_file([header, *lines]))
