"""One-hot targets in an array file must be equivalent to their class indices."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import nntrain
from nntrain.errors import DataError
from nntrain.heads.targets import ClassTargets, MultiLabelTargets, NumericTargets
from nntrain.io import binary_formats, sources
from tests.commands import run_cli

pytestmark = pytest.mark.usefixtures("working_directory")
INPUTS = np.random.default_rng(0).normal(size=(90, 4)).astype(np.float32)
CLASS_INDICES = INPUTS[:, :3].argmax(1)
ONE_HOT_TARGETS = np.eye(3)[CLASS_INDICES]


def fit_array_file(path, targets, overrides=(), **fit_options):
    """Write `INPUTS` and `targets` to the HDF5 or NumPy file `path`, and fit a linear model to that file."""
    if path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file["inputs"] = INPUTS
            file["targets"] = targets
    else:
        np.savez(path, inputs=INPUTS, targets=targets)
    config = {"data": {"train": path}, "model": {"layers": []}, "training": {"epochs": 5}}
    return nntrain.fit(config, dict(overrides), **fit_options)


@pytest.mark.parametrize("overrides", [{}, {"model.output": "softmax"}, {"data.ignore": ["column_4"]}])
@pytest.mark.parametrize(("path", "dtype"), [("a.npz", float), ("a.npz", bool), ("a.h5", np.uint8)])
def test_one_hot_targets_give_same_predictions_and_metrics_as_class_indices(path, dtype, overrides):
    reference = fit_array_file("indices.npz", CLASS_INDICES, overrides | {"data.task": "classification"})
    model = fit_array_file(path, ONE_HOT_TARGETS.astype(dtype), overrides)
    np.testing.assert_equal(model.predict(INPUTS), reference.predict(INPUTS))
    assert model.evaluate(path) == model.evaluate("indices.npz") == reference.evaluate((INPUTS, ONE_HOT_TARGETS))


@pytest.mark.parametrize("class_count", [2, 3])
def test_one_hot_run_resumes_and_is_reproduced_by_resolved_config(class_count):
    targets = np.eye(class_count)[CLASS_INDICES % class_count]
    model = fit_array_file("a.npz", targets, out="run")
    assert model.targets.classes == (tuple("012"[:class_count]),)
    assert fit_array_file("a.npz", targets, out="run", resume=True).metrics == model.metrics
    assert nntrain.fit("run/config.yaml", out="repeated").metrics["validation"] == model.metrics["validation"]
    assert run_cli("eval", "run", "--json").parse_json() == model.metrics["validation"]
    assert "task: classification" in run_cli("init", Path("a.npz")).out


@pytest.mark.parametrize(
    ("overrides", "expected_type"),
    [
        ({"model.output": "sigmoid"}, MultiLabelTargets),
        ({"data.target": ["target_1", "target_3"]}, MultiLabelTargets),
        ({"data.task": "regression"}, NumericTargets),
        ({"model.output": "linear"}, NumericTargets),
    ],
)
def test_settings_disable_one_hot_detection(overrides, expected_type):
    assert isinstance(fit_array_file("a.npz", ONE_HOT_TARGETS, overrides).targets, expected_type)


@pytest.mark.parametrize(
    ("last_row", "expected_type"),
    [([0, 1, 0], ClassTargets), ([1, 1, 0], MultiLabelTargets), ([0, 0, 0], MultiLabelTargets)],
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_one_hot_detection_checks_every_row(last_row, expected_type, is_streamed, monkeypatch):
    monkeypatch.setattr(sources, "should_load_into_memory", lambda size: not is_streamed)
    monkeypatch.setattr(binary_formats, "CHUNK_BYTES", 400)
    model = fit_array_file("a.h5", np.vstack([ONE_HOT_TARGETS[:-1], last_row]))
    assert isinstance(model.targets, expected_type)


def test_multiclass_model_rejects_multi_label_targets_in_evaluate():
    model = fit_array_file("a.npz", ONE_HOT_TARGETS)
    with pytest.raises(DataError, match=r"has 3 target\(s\), but the model has 1"):
        model.evaluate((INPUTS, 1 - ONE_HOT_TARGETS))
