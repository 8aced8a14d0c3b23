import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.errors import ConfigError
from tests.commands import PENGUINS, read_run_outputs, run_cli

pytestmark = pytest.mark.usefixtures("working_directory")


def test_api_and_cli_give_identical_results():
    model = nntrain.fit("p.yaml", {"optimizer.learning_rate": 0.01})
    assert run_cli("fit", "p.yaml", "optimizer.learning_rate=1e-2", "--out", "cli_run").exit_code == 0
    assert read_run_outputs(model.run) == read_run_outputs("cli_run")
    assert model.evaluate(PENGUINS) == run_cli("eval", "cli_run", PENGUINS, "--json").parse_json()
    assert nntrain.load("p.yaml").metrics == model.metrics


def test_data_frame_and_csv_file_give_identical_predictions():
    frame = pd.read_csv(PENGUINS)
    config = {"data": {"train": frame, "target": "species", "test": 0.1}, "training": {"epochs": np.int64(5)}}
    model = nntrain.fit(config)
    expected = nntrain.fit(config, {"data.train": PENGUINS}).predict(PENGUINS)
    assert config["data"]["train"] is frame
    pd.testing.assert_frame_equal(pd.DataFrame(model.predict(frame)), pd.DataFrame(expected))
    assert model.predict(frame.iloc[0].to_dict())["prediction"].tolist() == [expected["prediction"][0]]
    assert len(model.predict(frame[:0])["prediction"]) == 0
    assert "data.train was in-memory data" in run_cli("eval", model.run).err


def test_prediction_intervals_are_calibrated_for_arrays_without_validation_split():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1060, 3))
    targets = inputs[:, 0] + rng.normal(0, 0.3, len(inputs))
    config = {
        "data": {"train": (inputs[:60], targets[:60]), "validation": 0},
        "model": {"layers": [{"type": "dense", "units": 64}]},
        "training": {"epochs": 300},
    }
    assert 0.83 < nntrain.fit(config).evaluate((inputs[60:], targets[60:]))["coverage_90"] < 0.97


def test_misspelled_setting_raises_config_error_with_key_and_suggestion():
    with pytest.raises(ConfigError, match="did you mean epochs") as error_info:
        nntrain.fit({"data": {"train": PENGUINS}, "training": {"epocs": 1}})
    assert error_info.value.key == ("training", "epocs")


def test_pickled_and_saved_models_give_identical_predictions():
    model = nntrain.fit("p.yaml")
    expected = model.predict(PENGUINS)
    model.save("copy.h5")
    for copy in (pickle.loads(pickle.dumps(model)), nntrain.load("copy.h5")):
        np.testing.assert_equal(copy.predict(PENGUINS), expected)


def test_predict_is_thread_safe():
    model = nntrain.fit("p.yaml")
    expected = model.predict(PENGUINS)["probability_Adelie"]
    frame = pd.read_csv(PENGUINS)
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda start: model.predict(frame[start : start + 8]), range(0, len(frame), 8))
    actual = np.concatenate([batch["probability_Adelie"] for batch in batches])
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_tuple_of_data_frame_and_targets_matches_columns_by_name():
    frame = pd.read_csv(PENGUINS).dropna()
    inputs = frame[["bill_length_mm", "bill_depth_mm", "sex"]]
    reordered_inputs = inputs.iloc[:, ::-1]
    masses = frame["body_mass_g"] / 1000
    model = nntrain.fit("p.yaml", {"data": {}, "data.train": (inputs, masses), "training.epochs": 1})
    expected = model.predict(inputs, quantiles=0.5)["q0.5"]
    for equivalent_inputs in (reordered_inputs, inputs.to_numpy()):
        np.testing.assert_equal(model.predict(equivalent_inputs, quantiles=[0.5])["q0.5"], expected)
    assert model.evaluate((reordered_inputs, masses)) == model.evaluate({"inputs": inputs, "targets": masses})


def test_data_frame_is_rejected_as_config_and_as_test_split():
    frame = pd.read_csv(PENGUINS)
    with pytest.raises(ConfigError, match="a config must be a path or a dict, not a DataFrame"):
        nntrain.fit(frame)
    with pytest.raises(ConfigError, match=r"only data\.train accepts in-memory data"):
        nntrain.fit("p.yaml", {"data.test": frame})
