"""Saliency maps must find the patch that determines the target."""

import numpy as np
import pytest
from PIL import Image

import nntrain
from nntrain.dataset import sample_dataset
from nntrain.inspection.saliency import compute_saliency_maps
from nntrain.network.features import FeatureExtractor
from nntrain.network.relevance import compute_relevance_maps
from nntrain.report.report_data import load_report_data
from nntrain.report.sections.saliency import build_saliency_section
from nntrain.runs.load import reload_splits
from tests.tiny_backbones import write_backbone

SIDE = 24
PATCH_SIDE = 6
CONVOLUTIONS = [{"type": "conv", "filters": 4, "size": 3, "padding": "same"}, {"type": "global_average_pool"}]


def fit_patch_classifier(directory, settings, **data_settings):
    """Return a model of the color of a bright patch at a random position in dark noise."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green")):
        (directory / "images" / name).mkdir(parents=True)
        for index in range(40):
            pixels = rng.integers(0, 20, (SIDE, SIDE, 3), np.uint8)
            y, x = rng.integers(0, SIDE - PATCH_SIDE, 2)
            pixels[y : y + PATCH_SIDE, x : x + PATCH_SIDE, channel] = 255
            Image.fromarray(pixels).save(directory / "images" / name / f"{index}.png")
    config = {
        "data": {"train": str(directory / "images"), "size": [SIDE, SIDE]} | data_settings,
        "model": settings,
        "training": {"threads": 1, "epochs": 15},
        "optimizer": {"type": "adam", "learning_rate": 0.02},
    }
    model = nntrain.fit(config, out=directory / "run")
    return model, sample_dataset(reload_splits(model).train, 16)


@pytest.mark.parametrize("layers", [CONVOLUTIONS, []], ids=["convolution", "linear"])
def test_map_is_concentrated_on_patch(tmp_path, layers):
    model, dataset = fit_patch_classifier(tmp_path, {"layers": layers})

    maps = compute_saliency_maps(model, dataset)

    is_patch = dataset.numeric.reshape(-1, SIDE, SIDE, 3).max(3) == 255
    assert maps[is_patch].mean() > 10 * maps[~is_patch].mean()
    data = load_report_data(model.run)
    assert build_saliency_section(data, data.model).__html__().count('alt="saliency map"') == 12


def test_maps_of_backbone_sum_to_uncentered_logit(tmp_path):
    backbone = write_backbone(tmp_path / "backbone", "resnet18")
    model, dataset = fit_patch_classifier(tmp_path, {"backbone": backbone, "fine_tune": False, "layers": []})
    member = model.members[0]
    network = member.network
    scaler = network.blocks[0].children[-1]
    features = FeatureExtractor(network, 1)(dataset)
    uncentered = scaler.scale_features(network.storage, features) - scaler.scale_features(network.storage, 0 * features)
    expected = uncentered @ network.output_layer.weight.view(network.storage)[0]

    maps = compute_relevance_maps(member.build_network_view(), dataset, np.ones((len(dataset), 1)))

    np.testing.assert_allclose(sum(values.sum((1, 2)) for values in maps), expected, atol=0.02 * np.abs(expected).max())


def test_map_is_of_the_positive_class_if_the_threshold_predicts_it(tmp_path):
    model, dataset = fit_patch_classifier(tmp_path, {"layers": []}, positive_class="green")
    green = dataset.take(np.flatnonzero(dataset.targets[:, 0] == 0))
    threshold = model.predict_distribution(green).compute_probabilities()[:, 1].min() / 2
    maps = compute_saliency_maps(model.with_threshold(float(threshold)), green)
    np.testing.assert_allclose(maps, compute_saliency_maps(model, green))
