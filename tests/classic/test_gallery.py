"""Checks the claims of docs/gallery.md with the functions that generate that page."""

import pytest

from docs.gallery import EXPERIMENTS, images
from docs.gallery.__main__ import save_figure
from docs.gallery.runner import ConfigRunner
from tests.classic.mnist_substitute import write_mnist_substitute

MNIST_EXPERIMENTS = {"digits", "lenet5"}
REDUCED_GRIDS = {"restarts": {"sweep.space.model.layers.0.units": [3, 4], "sweep.space.seed": [1, 2, 3, 4, 5]}}


def assert_claims_are_supported(result):
    checked_claims = [claim for claim in result.claims if not claim.depends_on_timing]
    assert checked_claims
    assert [claim.text for claim in checked_claims if not claim.is_supported] == []


@pytest.mark.parametrize("name", sorted(EXPERIMENTS.keys() - MNIST_EXPERIMENTS))
def test_measurements_support_every_claim_of_experiment(name, tmp_path):
    runner = ConfigRunner(tmp_path, overrides=REDUCED_GRIDS.get(name, {}))
    assert_claims_are_supported(EXPERIMENTS[name].compute_result(runner))


def test_each_invariance_method_reduces_test_error_rate(tmp_path):
    mnist_path = write_mnist_substitute(tmp_path, image_size=16)
    runner = ConfigRunner(tmp_path, mnist_path, overrides={"data.test": 0.8, "training.epochs": 100})
    assert_claims_are_supported(images.run_digit_invariance(runner))


def test_lenet5_has_published_parameter_count_and_classifies_digits(tmp_path):
    mnist_path = write_mnist_substitute(tmp_path, image_size=28)
    runner = ConfigRunner(tmp_path, mnist_path, overrides={"data.test": 0.2, "training.batch_size": 32})
    trial = runner.create_trial("../lenet5", {"training.epochs": 10})
    assert trial.network.parameter_count == images.PUBLISHED_LENET_PARAMETER_COUNT
    assert trial.compute_error_rate("test") < 0.15


def test_saved_figure_is_between_5_and_50_kilobytes(tmp_path):
    image_path = tmp_path / "regions.png"
    save_figure(EXPERIMENTS["three-classes"].compute_result(ConfigRunner(tmp_path)), image_path)
    assert 5_000 < image_path.stat().st_size < 50_000
