"""The defaults with a pretrained backbone: a head on cached features, and fine-tuning. See docs/backbones.md."""

import math
from dataclasses import replace

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults import mixed
from nntrain.config.defaults.backbone import choose_upsampling_factor
from nntrain.config.member import MemberConfig
from nntrain.config.optimizer import FullBatchSpec
from nntrain.dataset import InputSpec
from nntrain.errors import ConfigError
from nntrain.heads.targets import CategoricalTargets
from nntrain.network.network import Network
from nntrain.stored_format import Settings

# The closed-form fit costs the cube of the smaller of the row count and the feature count.
INTERMEDIATE_FEATURES_BY_MAX_ROWS = {2500: 6000, 20_000: 2000, math.inf: 0}
MAX_HEAD_WEIGHTS = 2_000_000  # for the intermediate features of all classes

IMAGE_BUDGET = 3000  # the images that fine-tuning processes, within the bounds on its epochs
MIN_EPOCHS = 2
MAX_EPOCHS = 9  # the last epoch is then within the default early_stopping.patience of the first
HEAD_EPOCHS = 2
BATCH_SIZE = 16
LEARNING_RATE = 1e-4
BACKBONE_RATE_FACTORS = {"backbone.*": 0.15}
CROP = 0.35

# For layers that train on cached features by gradient descent.
HEAD_LEARNING_RATE = 1e-3
HEAD_WEIGHT_DECAY = 0.3
HEAD_BATCH_SIZE = 32
MIN_HEAD_STEPS = 600
MIN_HEAD_EPOCHS = 10


def choose_photo_defaults(config: Config, splits: DataSplits, source: str, has_optimizer_type: bool) -> Settings:
    """Return the default settings of `config` for the backbone `source`.

    If `has_optimizer_type` (the config sets optimizer.type), the default weight decay is omitted.
    """
    inputs = splits.encoder.input_spec
    targets = splits.encoder.targets
    if len(inputs.shape) != 3:
        message = "a backbone requires images, but the data is a table"
        raise ConfigError(message, ("model", "backbone"), hint="remove the settings for a backbone")
    if config.regularizer.uses_evidence:
        hint = "set weight_decay to a number, or model.backbone to none"
        raise ConfigError("'evidence' does not support a backbone", ("regularizer", "weight_decay"), hint=hint)
    row_count = len(splits.train)
    is_linear = config.model.resolve_architecture(targets).has_closed_form_head(inputs, targets)
    is_full_batch = isinstance(config.optimizer, FullBatchSpec)  # it does not support augmentation
    model: Settings = {
        "backbone": source,
        "fine_tune": not is_full_batch if config.model.fine_tune is None else config.model.fine_tune,
        "intermediate_features": _choose_intermediate_features(row_count, targets.output_count) if is_linear else 0,
        "upsample": choose_upsampling_factor(*inputs.shape[:2]),
    }
    defaults: Settings = {"model": model}
    if config.model.layers is None:
        model |= mixed.choose_backbone_head(inputs.columns, row_count) if inputs.columns else {"layers": []}
        model["calibrate"] = True
        if config.data.validation is None and isinstance(splits.spec.validation, float) and not config.model.bagging:
            model["refit"] = True
        if model["fine_tune"] and not config.augmentation:  # a crop changes sizes and counts, so numeric targets too
            defaults["augmentation"] = {"crop": CROP if isinstance(targets, CategoricalTargets) else 0.0, "flip": True}
    if model["fine_tune"] or config.augmentation:
        return defaults | choose_fine_tuning(row_count)
    training = _choose_head_training(is_linear, inputs, row_count)
    if has_optimizer_type:
        training.pop("regularizer", None)
    return defaults | training


def configure_head_fit(config: MemberConfig, network: Network, row_count: int) -> MemberConfig:
    """Return the config with which the first epoch of `config` fits the layers after the backbone of `network`."""
    is_linear = config.architecture.has_closed_form_head(network.input_spec, network.targets)
    settings = _choose_head_training(is_linear, network.input_spec, row_count)
    defaults = Config.model_validate(settings | {"data": {"train": "-"}})
    return replace(
        config,
        optimizer=defaults.optimizer,
        regularizer=defaults.regularizer,
        augmentation=None,
        early_stopping=None,
        training=defaults.training.model_copy(update={"class_weights": config.training.class_weights}),
        epochs=settings["training"]["epochs"],
    )


def _choose_intermediate_features(row_count: int, output_count: int) -> int:
    count = next(count for max_rows, count in INTERMEDIATE_FEATURES_BY_MAX_ROWS.items() if row_count <= max_rows)
    return min(count, MAX_HEAD_WEIGHTS // output_count)


def choose_fine_tuning(row_count: int) -> Settings:
    epochs = min(max(round(IMAGE_BUDGET / row_count), MIN_EPOCHS), MAX_EPOCHS)
    return {
        "optimizer": {"type": "adamw", "learning_rate": LEARNING_RATE, "rate_factors": BACKBONE_RATE_FACTORS},
        "training": {"epochs": epochs + HEAD_EPOCHS, "batch_size": BATCH_SIZE},
    }


def _choose_head_training(is_linear: bool, inputs: InputSpec, row_count: int) -> Settings:
    """Return the settings for the layers after a frozen backbone. A linear head needs only its closed-form epoch."""
    if is_linear:
        optimizer = {"type": "adamw", "learning_rate": LEARNING_RATE}
        return {"optimizer": optimizer, "training": {"epochs": 1, "batch_size": HEAD_BATCH_SIZE}}
    epochs = max(MIN_HEAD_EPOCHS, MIN_HEAD_STEPS // math.ceil(row_count / HEAD_BATCH_SIZE))
    return {
        "optimizer": {
            "type": "adamw",
            "learning_rate": mixed.HEAD_LEARNING_RATE if inputs.columns else HEAD_LEARNING_RATE,
            "schedule": {"type": "cosine", "warmup": 1},
        },
        "regularizer": {"weight_decay": HEAD_WEIGHT_DECAY},
        "training": {"epochs": epochs, "batch_size": HEAD_BATCH_SIZE},
    }
