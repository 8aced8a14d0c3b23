"""The forward and backward passes of a backbone, against the NumPy oracle and finite differences."""

from copy import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import nntrain
from nntrain.dataset import InputSpec
from nntrain.export.model import to_onnx
from nntrain.inspection.gradient_check import check_gradients
from nntrain.layers.upsample import build_interpolation_matrix
from nntrain.network.features import FeatureExtractor
from nntrain.network.gradients import InputGradients
from nntrain.network.loss import Loss
from nntrain.network.passes import Predictor
from tests import oracles
from tests.networks import build_network, make_random_dataset
from tests.tiny_backbones import ARCHITECTURES, INPUTS, MEAN, STD, build_backbone_network, write_backbone, write_photos

parametrize_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def make_pixel_dataset(inputs=INPUTS, row_count=11):
    dataset = make_random_dataset(inputs, row_count=row_count)
    return replace(dataset, numeric=np.random.default_rng(0).integers(0, 256, dataset.numeric.shape, np.uint8))


def compute_oracle_features(backbone, images, monkeypatch):
    """Return the root mean square of every activation of the (n, height, width, 3) `images`, and the last features."""
    features = []

    def make_recorder(function):
        def record_activation(x, alpha):
            y = function(x, alpha)
            if y.ndim == 4:
                features.append(np.sqrt(np.square(y).mean((2, 3)) + 1e-6))
            return y

        return record_activation

    for name in ("relu", "swish"):
        monkeypatch.setitem(oracles.ACTIVATIONS, name, make_recorder(oracles.ACTIVATIONS[name]))
    state = {name: array.astype(float) for name, array in backbone.files.weights.items()}
    x = ((images / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
    last_features = oracles.apply_hidden_layers(backbone.files.layers, state, x, False, "backbone.")
    return np.hstack([*features, last_features])


@parametrize_architecture
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_features_match_oracle_for_tiles_and_for_single_image(architecture, dtype, tolerance, tmp_path, monkeypatch):
    network, backbone = build_backbone_network(tmp_path, architecture, dtype=dtype)
    dataset = make_pixel_dataset()
    expected = compute_oracle_features(backbone, dataset.numeric.reshape(-1, *INPUTS.shape), monkeypatch)
    extractor = FeatureExtractor(network, 1)
    assert expected.std(0).mean() > 0.005
    np.testing.assert_allclose(extractor(dataset), expected, atol=tolerance * expected.max())
    np.testing.assert_allclose(extractor(dataset.take([4])), expected[[4]], atol=tolerance * expected.max())


def test_grayscale_images_are_upsampled_and_repeated_as_rgb(tmp_path, monkeypatch):
    inputs = InputSpec((9, 7, 1), shift=np.array([100.0]), scale=np.array([40.0]), bit_depth=8)
    network, backbone = build_backbone_network(tmp_path, "resnet18", inputs, upsample=3)
    dataset = make_pixel_dataset(inputs)
    images = [Image.fromarray(image.astype(np.float32)) for image in dataset.numeric.reshape(-1, 9, 7)]
    enlarged = np.stack([image.resize((21, 27), Image.Resampling.BILINEAR) for image in images])
    expected = compute_oracle_features(backbone, enlarged[..., None].repeat(3, axis=-1), monkeypatch)
    np.testing.assert_allclose(FeatureExtractor(network, 1)(dataset), expected, atol=1e-5)


def test_interpolation_preserves_a_constant_image():
    np.testing.assert_allclose(build_interpolation_matrix(5, 4).sum(1), 1)


@parametrize_architecture
def test_fine_tuning_gradients_match_finite_differences(architecture, tmp_path):
    network, _ = build_backbone_network(tmp_path, architecture)
    checks = check_gradients(network, make_pixel_dataset(row_count=3), Loss())
    assert len(checks) > 30
    assert max(check.error for check in checks) < 1e-6, checks


def test_gradients_of_an_inverted_bottleneck_that_skips_zeros_match_finite_differences():
    block = {"type": "conv", "size": 1, "batch_norm": "frozen_statistics"}
    layers = [block | {"filters": 48}, block | {"filters": 96}, block | {"filters": 48, "activation": "identity"}]
    inputs = InputSpec((3, 4, 2))
    checks = check_gradients(build_network(layers, inputs), make_random_dataset(inputs, row_count=3), Loss())
    assert max(check.error for check in checks) < 1e-6, checks


def test_input_gradients_pass_through_upsampling_and_a_frozen_backbone(tmp_path):
    inputs = INPUTS._replace(shape=(6, 7, 3))
    network, _ = build_backbone_network(tmp_path, "efficientnet_b0", inputs, fine_tune=False, upsample=2)
    dataset = make_pixel_dataset(inputs, row_count=3)
    rng = np.random.default_rng(0)
    direction = rng.standard_normal(dataset.numeric.shape)
    d_logits = rng.standard_normal((3, 5))
    upper, lower = (
        Predictor(network)(replace(dataset, numeric=dataset.numeric + step * direction)) for step in (1e-3, -1e-3)
    )
    actual = (InputGradients(network)(dataset, d_logits) * direction).sum(1)
    np.testing.assert_allclose(actual, ((upper - lower) * d_logits).sum(1) / 2e-3, rtol=1e-5)


def test_cached_features_are_not_reused_after_the_weights_change(tmp_path):
    network, _ = build_backbone_network(tmp_path, "resnet18")
    dataset = make_pixel_dataset()
    before = FeatureExtractor(network, 1)(dataset)
    network.named_parameters["backbone.layers.0.shift"].view(network.storage)[:] += 1
    assert (FeatureExtractor(network, 1)(dataset) != before).any(1).all()


@parametrize_architecture
def test_onnx_export_matches_predict(architecture, tmp_path):
    write_photos(tmp_path / "photos", count_per_class=6, side=16)
    model_settings = {
        "backbone": write_backbone(tmp_path / "backbone", architecture),
        "fine_tune": False,
        "upsample": 2,
    }
    model = nntrain.fit({"data": {"train": tmp_path / "photos"}, "model": model_settings}, out=tmp_path / "run")
    pixels = make_pixel_dataset(INPUTS._replace(shape=(16, 16, 3))).numeric.reshape(-1, 16, 16, 3)
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    [probabilities] = session.run(["probabilities"], {session.get_inputs()[0].name: pixels})
    predictions = model.predict(pixels)
    expected = np.column_stack([predictions[f"probability_{name}"] for name in ("blue", "green", "red")])
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)


def test_expensive_network_uses_every_thread_for_a_few_tiles(tmp_path):
    network, _ = build_backbone_network(tmp_path, "resnet18", upsample=14)
    predictor = Predictor(network, threads=2)
    predictor(make_pixel_dataset(row_count=32))
    assert predictor._executor.tiling.thread_count == 2
