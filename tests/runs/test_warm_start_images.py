import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nntrain
from tests.commands import read_run_outputs, run_cli

CONV_CONFIG = """\
data: {train: grayscale}
model:
  layers:
    - {type: conv, filters: 3, size: 3, batch_norm: true}
    - {type: dense, units: 4}
optimizer: adam
early_stopping: null
training: {epochs: 2}
"""
FINE_TUNING_OVERRIDES = ["data.train=color", "model.layers.0.frozen=true"]


def write_images(directory, shape, pixel_limit):
    """Write 20 images of the classes a and b, with random pixel values below `pixel_limit`."""
    rng = np.random.default_rng(0)
    for index in range(20):
        class_directory = Path(directory, "ab"[index % 2])
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, pixel_limit, shape, np.uint8)).save(class_directory / f"{index}.png")


@pytest.fixture(autouse=True)
def source_run(working_directory):
    Path("conv.yaml").write_text(CONV_CONFIG)
    write_images("grayscale", (6, 6), 256)
    write_images("color", (9, 9, 3), 100)
    nntrain.fit("conv.yaml", out="source")


def test_warm_start_reuses_image_preprocessing_of_source_model(caplog):
    caplog.set_level(logging.INFO, "nntrain")
    no_updates = ["model.layers.1.frozen=true", "optimizer={type: sgd, learning_rate: 1e-30}"]
    nntrain.fit("conv.yaml", [*FINE_TUNING_OVERRIDES, *no_updates], out="copy", init_from="source")
    assert "Starting from the weights of source" in caplog.messages
    assert run_cli("predict", "copy", "color").parse_csv() == run_cli("predict", "source", "color").parse_csv()


def test_warm_started_run_resumes_without_init_from():
    longer_overrides = [*FINE_TUNING_OVERRIDES, "training.epochs=4"]
    nntrain.fit("conv.yaml", longer_overrides, out="uninterrupted", init_from="source")
    nntrain.fit("conv.yaml", FINE_TUNING_OVERRIDES, out="resumed", init_from="source")
    nntrain.fit("conv.yaml", longer_overrides, out="resumed", resume=True)
    assert read_run_outputs("resumed") == read_run_outputs("uninterrupted")


def test_frozen_layer_with_mismatched_shape_is_not_loaded_and_logs_warning():
    result = run_cli(
        "fit", "conv.yaml", *FINE_TUNING_OVERRIDES, "data.channels=3", "--init-from", "source", "--out", "rgb"
    )
    assert "source has no weights that match layers.0" in result.err
    weights = nntrain.load("rgb").primary_member.network.state_dict()
    assert not weights["layers.0.mean"].any()
    assert weights["layers.0.weight"].shape == (3, 3, 3, 3)


def test_input_scaling_is_refitted_only_for_signals_outside_source_range():
    signals = np.random.default_rng(0).normal(size=(20, 1, 8))

    def fit_input_scale(name, factor, init_from=None):
        np.savez(name, inputs=factor * signals, targets=np.arange(20) % 2)
        nntrain.fit("conv.yaml", {"data.train": f"{name}.npz"}, out=name, init_from=init_from)
        return nntrain.load(name).encoder.input_spec.scale

    source_scale = fit_input_scale("volts", 1)
    np.testing.assert_allclose(fit_input_scale("attenuated", 0.5, "volts"), source_scale, rtol=1e-5)
    np.testing.assert_allclose(fit_input_scale("millivolts", 1000, "volts"), 1000 * source_scale, rtol=1e-5)
