"""The automatic defaults for images and signals."""

from pathlib import Path

import numpy as np
import pytest

from nntrain.config.config import Config
from nntrain.config.defaults.images import choose_image_defaults
from nntrain.config.defaults.resolve import resolve_config
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError, DataError
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.runs.plan import plan_fit
from tests.networks import CLASS_TARGETS


def build_image_trainer(shape=(16, 16), row_count=30, **blocks):
    """Resolve the config `blocks` for `row_count` random two-class images of `shape`, and build the networks."""
    pixels = np.random.default_rng(0).integers(0, 256, (row_count, *shape), np.uint8)
    config = Config.model_validate({"data": {"train": Path("-")}, **blocks})
    plan = plan_fit(config, {"inputs": pixels, "targets": np.arange(row_count) % 2})
    return EnsembleTrainer(plan.config, plan.splits)


def resolve_settings(shape=(16, 16), row_count=30, **blocks):
    return build_image_trainer(shape, row_count, **blocks).config.settings


@pytest.mark.parametrize("shape", [(16, 16), (17, 40, 3), (1, 50), (50, 1), (1, 1)])
@pytest.mark.parametrize(
    "blocks",
    [
        {},
        {"optimizer": "sgd"},
        {"optimizer": "lbfgs"},
        {"optimizer": {"type": "scg", "after": "adam"}},
        {"regularizer": {"weight_decay": "evidence"}},
        {"training": {"batch_size": 1}},
        {"model": {"ensemble": 2}},
        {"data": {"train": Path("-"), "validation": 0}},
    ],
    ids=str,
)
def test_image_defaults_are_compatible_with_explicit_settings_and_idempotent(shape, blocks):
    trainer = build_image_trainer(shape, **blocks)
    reloaded = Config.model_validate(trainer.config.settings.model_dump())
    assert resolve_config(reloaded, trainer.splits) == trainer.config


@pytest.mark.parametrize(
    ("shape", "row_count", "expected_epochs", "expected_batch_size"),
    [
        ((28, 28, 1), 48_000, 11, 64),
        ((32, 32, 3), 40_000, 10, 64),
        ((32, 32, 3), 64, 1000, 64),
        ((64, 64, 3), 64, 1000, 64),
        ((224, 224, 3), 64, 87, 16),
        ((224, 224, 3), 20_000, 8, 64),
    ],
)
def test_training_length_is_limited_by_cost(shape, row_count, expected_epochs, expected_batch_size):
    defaults = choose_image_defaults(InputSpec(shape), CLASS_TARGETS, row_count, False, True)
    assert defaults["training"] == {"epochs": expected_epochs, "batch_size": expected_batch_size}


def test_explicit_optimizer_type_disables_default_weight_decay():
    assert resolve_settings().regularizer.weight_decay > 0
    assert resolve_settings(optimizer="adam").regularizer.weight_decay == 0


def test_image_classifier_is_calibrated_and_uses_early_stopping_only_on_request():
    settings = resolve_settings()
    assert settings.model.calibrate
    assert settings.early_stopping is None
    assert resolve_settings(early_stopping={"patience": 3}).early_stopping.metric == "validation_loss"


@pytest.mark.parametrize("transform", ["rotation", "shear"])
def test_two_dimensional_augmentation_is_rejected_for_signals(transform):
    with pytest.raises(ConfigError, match=f"{transform} requires a 2D image, but the input is a signal"):
        build_image_trainer((1, 50), augmentation={transform: 10})


def test_channels_first_images_are_rejected_without_explicit_shape():
    with pytest.raises(DataError, match="appear to have a channels-first layout"):
        build_image_trainer((3, 16, 16))


@pytest.mark.parametrize(("shape", "data"), [((3, 16, 16), {"shape": [3, 16, 16]}), ((1, 200, 12), {})])
def test_explicit_shape_and_multichannel_signal_pass_channels_first_check(shape, data):
    trainer = build_image_trainer(shape, data={"train": Path("-")} | data)
    assert trainer.member_trainers[0].network.input_spec.shape == shape


@pytest.mark.parametrize(
    ("row_count", "model", "expected_epochs"), [(30, {}, 2000), (4000, {}, 305), (4000, {"layers": []}, 2000)]
)
def test_full_batch_iterations_are_reduced_for_default_layers_on_large_datasets(row_count, model, expected_epochs):
    settings = resolve_settings((64, 64), row_count, optimizer="lbfgs", model=model)
    assert settings.training.epochs == expected_epochs
