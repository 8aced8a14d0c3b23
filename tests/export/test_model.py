"""Compares ONNX Runtime with `Model.predict`, for trained models with every head."""

import json
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import pytest

import nntrain
from nntrain.errors import ConfigError
from nntrain.export.model import to_onnx
from nntrain.heads.targets import NumericTargets
from tests.commands import assert_error, run_cli, write_csv
from tests.export.runtime import run_onnx_model
from tests.networks import make_conv_spec, make_dense_spec, make_residual_spec

pytestmark = pytest.mark.usefixtures("working_directory")
TOLERANCE = 1e-5
TARGET_NAMES = {"kind", "sick", "late", "size", "mass"}


def generate_table(seed, row_count=150):
    """Return input columns of every type, with missing values, and target columns of every type."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    skewed = rng.lognormal(0, 2, row_count)
    incomplete = rng.normal(1e6, 3, row_count)
    incomplete[::7] = np.nan
    incomplete[3::11] = -200
    color = rng.choice(["red", "Grün", "km/h, fast", "NA", ""], row_count)
    timestamp = np.datetime64("1969-03-01") + rng.integers(0, 900 * 86_400, row_count).astype("m8[s]")
    timestamp[5::13] = np.datetime64("NaT", "s")
    latent = x + (color == "red") + rng.normal(0, 0.5, (3, row_count))
    inputs = {"x": x, "skewed": skewed, "a color": color, "incomplete/1": incomplete, "timestamp": timestamp}
    return inputs | {
        "kind": np.array(["01", "1", "no"])[np.digitize(latent[0], [-0.5, 0.7])],
        "sick": np.where(latent[1] > 0.5, "yes", "no"),
        "late": np.where(latent[2] > 0, "später", "früh"),
        "size": 1e7 + 30 * latent[0],
        "mass": np.exp(latent[1]),
    }


def generate_test_inputs():
    """Return inputs with an unseen category, missing values in complete columns, and an out-of-range value."""
    columns = {name: values for name, values in generate_table(1, 60).items() if name not in TARGET_NAMES}
    columns["a color"][:3] = "purple"
    columns["x"][4] = np.nan
    columns["skewed"][5:7] = [-300, np.nan]
    return columns


def train_model(train, target=None, model=None, data=None, **blocks):
    """Train for 3 epochs. `model` and `data` are merged into the config's blocks, and `blocks` replace them."""
    data = {"train": train, "missing": ["-200"]} | (data or {})
    if target:
        data |= {"target": target, "ignore": sorted(TARGET_NAMES - set(np.atleast_1d(target)))}
    config = {"data": data, "model": {"layers": [make_dense_spec()]} | (model or {}), "training": {"epochs": 3}}
    return nntrain.fit(config | blocks)


def build_input_feed(columns):
    """Convert `columns` to (N, 1) ONNX inputs: strings as objects, dates as Unix seconds, and numbers as float64."""

    def convert_column(values):
        if values.dtype.kind == "M":
            return (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return values.astype(object if values.dtype.kind == "U" else float)

    return {name: convert_column(values)[:, None] for name, values in columns.items()}


def stack_target_columns(predictions, targets, column_name):
    if len(targets.names) == 1:
        return predictions[column_name]
    return np.column_stack([predictions[f"{target_name}_{column_name}"] for target_name in targets.names])


def assert_regression_outputs_match(outputs, predictions, targets):
    assert list(outputs) == ["prediction", "std"]
    scale = stack_target_columns(predictions, targets, "prediction") if targets.log else targets.scale
    tolerance = 10 * TOLERANCE if targets.log else TOLERANCE
    for name, values in outputs.items():
        expected = stack_target_columns(predictions, targets, name)
        np.testing.assert_allclose((values - expected) / scale, 0, atol=tolerance)


def assert_classification_outputs_match(outputs, predictions, head):
    expected_labels = stack_target_columns(predictions, head.targets, "prediction")
    np.testing.assert_array_equal(outputs["prediction"], expected_labels.astype(str).astype(object), strict=True)
    if head.is_probabilistic:
        assert list(outputs) == ["prediction", "probabilities"]
        expected_probabilities = np.column_stack([predictions[name] for name in head.output_names])
        np.testing.assert_allclose(outputs["probabilities"], expected_probabilities, atol=TOLERANCE)
    else:
        assert list(outputs) == list(predictions) == ["prediction"]


def assert_onnx_matches_predict(model, data, input_feed):
    predictions = model.predict(data)
    outputs = run_onnx_model(to_onnx(model), input_feed)
    if isinstance(model.targets, NumericTargets):
        assert_regression_outputs_match(outputs, predictions, model.targets)
    else:
        assert_classification_outputs_match(outputs, predictions, model.head)


def test_sentinel_and_missing_dates_match_predict():
    days = np.datetime64("2021-01-03") + np.arange(40) * np.timedelta64(9, "D")
    days[:8] = ["9999-12-31", "1900-01-01", "2021-06-06", "NaT"] * 2
    model = train_model(
        {"day": days, "y": np.arange(40.0)}, data={"target": "y", "task": "regression", "missing": ["2021-06-06"]}
    )
    assert len(model.encoder.columns[0].sentinels) == 2
    days[8:10] = ["2099-12-31", "1970-01-01"]  # sentinels that are unseen in training
    assert_onnx_matches_predict(model, {"day": days}, build_input_feed({"day": days}))


ENSEMBLE = {"ensemble": 2, "calibrate": True}
EVIDENCE = {"regularizer": {"weight_decay": "evidence"}, "training": {"epochs": 2}}
MIXTURE = {"type": "mixture", "components": 2}
TANH_MODEL = {"layers": [make_dense_spec(3, activation="tanh")]}
DEEP_LAYERS = [
    {"type": "scale"},
    make_dense_spec(4, activation="prelu"),
    make_residual_spec(make_dense_spec(3, activation="swish")),
    make_dense_spec(3, activation="elu"),
    make_dense_spec(3),
]
# Each case has the target, the `model` block and other blocks of the config.
TABULAR_CASES = {
    "softmax": ("kind", {}, {}),
    "default classifier": ("kind", {"layers": None}, {}),
    "default regressor": ("size", {"layers": None}, {}),
    "softmax ensemble": ("kind", ENSEMBLE, {}),
    "sigmoid with threshold": ("sick", {"threshold": 0.3}, {"data": {"scaling": "robust"}}),
    "sigmoid ensemble": ("sick", ENSEMBLE | {"threshold": "f1"}, {}),
    "binary perceptron": ("sick", {"layers": [], "output": "perceptron"}, {}),
    "multiclass perceptron": ("kind", {"layers": [], "output": "perceptron"}, {}),
    "multi-label": (["sick", "late"], {}, {}),
    "multi-label ensemble": (["sick", "late"], ENSEMBLE | {"threshold": 0.4}, {}),
    "multi-label mixture": (["sick", "late"], ENSEMBLE | {"output": MIXTURE}, {}),
    "binary mixture": ("sick", ENSEMBLE | {"output": MIXTURE}, {}),
    "linear": ("size", {}, {"training": {"epochs": 3, "dtype": "float64"}}),
    "linear path": (["size", "mass"], {"linear_path": True, "distance_aware": True}, {"data": {"scaling": "asinh"}}),
    "distance-aware classes": ("kind", ENSEMBLE | {"distance_aware": True}, {"data": {"scaling": "asinh"}}),
    "distance-aware labels": (["sick", "late"], {"distance_aware": True}, {}),
    "linear ensemble": (["size", "mass"], ENSEMBLE, {"data": {"scaling": "robust"}}),
    "non-negative output": ("mass", {"output": {"type": "linear", "activation": "relu"}}, {}),
    "log target": ("mass", ENSEMBLE, {"data": {"target_transform": "log", "scaling": "robust"}}),
    "mixture": (["size", "mass"], ENSEMBLE | {"output": MIXTURE}, {}),
    "isotropic mixture": (["size", "mass"], {"output": MIXTURE | {"covariance": "isotropic"}}, {}),
    "log target mixture": ("mass", {"output": MIXTURE}, {"data": {"target_transform": "log", "scaling": "robust"}}),
    "laplace regression": (["size", "mass"], {"layers": DEEP_LAYERS}, EVIDENCE),
    "laplace sigmoid": ("sick", {"layers": [make_dense_spec(20, activation="sigmoid")]}, EVIDENCE),
    "laplace multi-label": (["sick", "late"], TANH_MODEL, EVIDENCE),
    "laplace softmax": ("kind", TANH_MODEL, EVIDENCE),
}
# Each case has the target, and the `model` block and other blocks of a second fit.
HETEROGENEOUS_CASES = {
    "softmax": ("kind", {"layers": DEEP_LAYERS}, {}),
    "sigmoid and softmax": ("sick", TANH_MODEL | {"output": "softmax"}, {}),
    "sigmoid and mixture": ("sick", TANH_MODEL | {"output": MIXTURE}, {}),
    "multi-label and mixture": (["sick", "late"], TANH_MODEL | {"output": MIXTURE}, {}),
    "linear": ("size", {"layers": DEEP_LAYERS}, {}),
    "linear and mixture": (["size", "mass"], TANH_MODEL | {"output": MIXTURE}, {}),
    "linear and laplace": ("size", TANH_MODEL, EVIDENCE),
}


@pytest.mark.parametrize("case", TABULAR_CASES)
def test_onnx_matches_predict_with_missing_values_and_unseen_categories(case):
    target, model_block, blocks = TABULAR_CASES[case]
    model = train_model(generate_table(0), target, model_block, **blocks)
    assert_onnx_matches_predict(model, generate_test_inputs(), build_input_feed(generate_test_inputs()))


@pytest.mark.parametrize("case", HETEROGENEOUS_CASES)
@pytest.mark.parametrize("weights", [(1, 3, 0.5), (0.5, 1, 3)], ids=["first fit is primary", "second fit is primary"])
def test_onnx_matches_predict_for_members_with_different_architectures_and_weights(case, weights):
    target, model_block, blocks = HETEROGENEOUS_CASES[case]
    # The members of a model share one encoder, so both fits need the same split and dtype.
    shared_blocks = {
        "data": {"validation": 0.2, "partial_targets": "skip"},
        "training": {"epochs": 2, "dtype": "float64"},
    }
    first = train_model(generate_table(0), target, {"ensemble": 2, "bagging": False}, **shared_blocks)
    second = train_model(generate_table(0), target, model_block, **blocks | shared_blocks)
    np.testing.assert_equal(first.encoder.state_dict(), second.encoder.state_dict())
    members = [*first.members, *second.members]
    assert members[0].architecture != members[-1].architecture
    weighted_members = [replace(member, weight=weight) for member, weight in zip(members, weights, strict=True)]
    model = replace(first, members=weighted_members, calibration=1.3)
    assert_onnx_matches_predict(model, generate_test_inputs(), build_input_feed(generate_test_inputs()))


@pytest.mark.parametrize(("dtype", "channel_count"), [(np.uint8, 3), (np.uint16, 1), (np.float64, 2)])
def test_image_model_takes_raw_pixels(dtype, channel_count):
    max_pixel_value = 250 if dtype == np.uint8 else 60_000
    pixels = np.random.default_rng(0).uniform(0, max_pixel_value, (60, 7, 9, channel_count)).astype(dtype)
    layers = [make_conv_spec(3, batch_norm=True), {"type": "max_pool"}]
    model = train_model({"inputs": pixels, "targets": np.arange(60) % 3}, model={"layers": layers})
    if dtype == np.float64:
        pixels[0, 1, 2] = np.nan
        pixels[1, 3, 3] = -200
    assert_onnx_matches_predict(model, pixels, {"pixels": pixels})


@pytest.mark.parametrize("marker", ["inf", "-inf", "-9999.9", "1e20"])
def test_numeric_missing_marker_is_applied_in_both_precisions(marker):
    x = np.random.default_rng(0).normal(size=40)
    columns = {"x": np.where(x > 1, float(marker), x), "y": x}
    model = nntrain.fit({"data": {"train": columns, "target": "y", "missing": [marker]}, "model": {"layers": []}})
    values = np.array([float(marker), np.float32(marker)])
    expected = model.predict({"x": [np.nan, np.nan]})["prediction"]
    assert model.predict({"x": values})["prediction"] == pytest.approx(expected)
    assert run_onnx_model(to_onnx(model), {"x": values[:, None]})["prediction"] == pytest.approx(expected, rel=1e-5)


def test_every_listed_spelling_is_encoded_as_in_predict():
    rng = np.random.default_rng(0)
    values = {"flag": ["yes", "no"], "zone": ["1", "2", "3"], "city": ["New york", "Rome", "ROME", "unknown"]}
    columns = {name: rng.choice(categories, 60) for name, categories in values.items()} | {"y": rng.normal(size=60)}
    data = {"train": columns, "target": "y", "missing": ["unknown"], "columns": {"zone": "category"}}
    model = nntrain.fit({"data": data, "model": {"layers": []}})
    proto = to_onnx(model)
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    spellings = metadata["categories"]
    assert {"yes", "TRUE", "1"} <= set(spellings["flag"]["yes"])
    assert "3.0" in spellings["zone"]["3"]
    assert "New York" in spellings["city"]["New york"]
    assert set(spellings["city"][""]) >= set(metadata["missing"]["strings"]) >= {"unknown", "NA", ""}
    inputs = {
        name: np.resize([*chain(*by_category.values()), "rome", "unknown"], 60)
        for name, by_category in spellings.items()
    }
    exported = run_onnx_model(proto, build_input_feed(inputs))["prediction"]
    assert exported == pytest.approx(model.predict(inputs)["prediction"], abs=TOLERANCE)


def test_array_model_takes_single_input():
    inputs = np.random.default_rng(0).normal(size=(60, 5))
    inputs[::9, 2] = np.nan
    model = train_model({"inputs": inputs, "targets": inputs[:, 0] ** 2})
    assert_onnx_matches_predict(model, inputs, {"inputs": inputs})


def test_laplace_posterior_with_convolution_raises_config_error():
    pixels = np.random.default_rng(0).integers(0, 255, (30, 4, 4), np.uint8)
    model = train_model(
        {"inputs": pixels, "targets": np.arange(30) % 2}, model={"layers": [make_conv_spec(1)]}, **EVIDENCE
    )
    with pytest.raises(ConfigError, match="not for convolution or embedding layers"):
        to_onnx(model)


def test_model_above_size_limit_raises_config_error(monkeypatch):
    model = train_model(generate_table(0), "size")
    monkeypatch.setattr("nntrain.export.model.MAX_CONSTANT_BYTES", 100)
    with pytest.raises(ConfigError, match="an ONNX file is limited to 2 GB"):
        to_onnx(model)


def test_column_names_do_not_collide_with_output_or_node_names(caplog):
    x = np.random.default_rng(0).normal(size=(4, 60))
    columns = dict(zip(["std", "std_input", "constant/0", "prediction"], x, strict=True))
    model = train_model(columns | {"y": x.sum(0)}, data={"target": "y"})
    input_names = ["std_input_input", "std_input", "constant/0", "prediction_input"]
    assert_onnx_matches_predict(model, columns, build_input_feed(dict(zip(input_names, x, strict=True))))
    assert "is named 'prediction_input'" in caplog.text.replace('"', "'")


def test_export_command_overwrites_only_previous_export():
    write_csv("colors.csv", color=["red", "blue"] * 20, y=["hot", "cold"] * 20)
    assert run_cli("fit", "p.yaml", "data.train=colors.csv", "data.target=y").exit_code == 0
    for _ in range(2):
        result = run_cli("export", "p.yaml", "-o", "out/model.onnx")
        assert result.exit_code == 0
        assert result.out == "out/model.onnx\n"
    proto = onnx.load("out/model.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert metadata["classes"] == [["cold", "hot"]]
    assert run_onnx_model(proto, {"color": np.array([["red"]], object)})["probabilities"].shape == (1, 2)
    for path in (Path("runs/p/model.h5"), Path("colors.csv")):
        original_bytes = path.read_bytes()
        assert_error(run_cli("export", "p.yaml", "-o", path), 5, f"{path}: the file exists and is not an ONNX export")
        assert path.read_bytes() == original_bytes


def test_export_command_names_extra_when_onnx_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert_error(run_cli("export", "p.yaml"), 2, "requires the onnx package, from the extra nntrain[export]")
