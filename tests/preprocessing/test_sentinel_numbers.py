"""Numbers such as -999 that stand for a missing value."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import nntrain
from nntrain.io.migration import migrate_settings
from nntrain.preprocessing.sentinel_numbers import detect_sentinels
from tests.commands import run_cli

AMOUNTS = np.random.default_rng(0).uniform(2, 1500, 200)
TEMPERATURES = np.random.default_rng(1).normal(5, 10, 200)
BALANCES = np.random.default_rng(2).normal(0, 2000, 200)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([[*AMOUNTS, -999]], [("-999",)]),
        ([[*TEMPERATURES, -9999, np.nan]], [("-9999",)]),
        ([np.float32([*TEMPERATURES, -999.9])], [("-999.9",)]),
        ([[1, 2, 3, -999, -998]], [("-999", "-998")]),
        ([[*AMOUNTS, -200], [*TEMPERATURES, -200]], [("-200",), ("-200",)]),
        ([[*AMOUNTS, -999], TEMPERATURES, [*BALANCES, -999]], [("-999",), ("-999",), ()]),
        ([[*AMOUNTS, -200]], [()]),
        ([[*AMOUNTS, -100]] * 2, [(), ()]),
        ([[-200, 0, 200, 400]] * 2, [(), ()]),
        ([np.arange(-99, -30)], [()]),
        ([[*AMOUNTS, -987]], [()]),
        ([[-999, -999]], [()]),
    ],
)
def test_only_isolated_sentinels_are_detected(columns, expected):
    assert detect_sentinels([np.asarray(values) for values in columns]) == expected


def fit_linear_model(train, out, **data):
    config = {"data": {"train": train, **data}, "model": {"layers": []}, "training": {"epochs": 3}}
    return nntrain.fit(config, out=out)


@pytest.fixture
def rows():
    table = pd.DataFrame({"amount": AMOUNTS, "heat": TEMPERATURES, "balance": BALANCES, "y": AMOUNTS + BALANCES % 99})
    table.loc[0, "balance"] = -200
    table.loc[::7, "amount"] = table.loc[::9, "heat"] = table.loc[::11, "y"] = np.nan
    return table


def test_sentinels_equal_missing_values_in_training_and_prediction(rows, tmp_path, caplog):
    expected = fit_linear_model(rows, tmp_path / "plain", target="y")
    coded = rows.fillna(-200)
    coded.to_csv(tmp_path / "coded.csv", index=False)
    fit_linear_model(str(tmp_path / "coded.csv"), tmp_path / "coded", target="y")
    assert "-200 is read as a missing value in 'y', 'amount', 'heat';" in caplog.text
    model = nntrain.load(tmp_path / "coded")
    predictions = expected.predict(rows)["prediction"]
    for data in (tmp_path / "coded.csv", coded, coded.to_numpy()[:, :3], coded.iloc[0].to_dict()):
        actual = model.predict(data)["prediction"]
        np.testing.assert_allclose(actual, predictions[: len(actual)], rtol=1e-5)
    assert model.evaluate(coded)["rmse"] == pytest.approx(expected.evaluate(rows)["rmse"])


@pytest.mark.parametrize("is_array", [False, True], ids=["table", "array"])
def test_onnx_masks_only_the_columns_with_sentinels(rows, tmp_path, is_array):
    rows = rows.dropna(subset="y")
    inputs = rows.drop(columns="y").fillna(-200)
    inputs.loc[1, "balance"] = -200
    if is_array:
        model = fit_linear_model((inputs.to_numpy(), rows.y.to_numpy()), tmp_path / "run")
        feed = {"inputs": inputs.to_numpy()}
    else:
        model = fit_linear_model(inputs.assign(y=rows.y), tmp_path / "run", target="y")
        feed = {name: inputs[[name]].to_numpy() for name in inputs}
    assert model.encoder.scaler.has_indicator.tolist() == [True, True, False]
    assert run_cli("export", tmp_path / "run", "-o", tmp_path / "model.onnx").exit_code == 0
    [actual] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction"], feed)
    np.testing.assert_allclose(actual.ravel(), model.predict(inputs.to_numpy())["prediction"], rtol=1e-4)


def test_stored_runs_keep_sentinels_as_values(rows, tmp_path):
    data = migrate_settings({"data": {"target": "y"}}, 3)["data"]
    model = fit_linear_model(rows.fillna(-999), tmp_path / "run", **data)
    assert model.encoder.scaler.low[:2].tolist() == [-999, -999]
