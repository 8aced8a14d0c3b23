"""The defaults for images and signals: a small convolutional network."""

import math

from nntrain.dataset import InputSpec
from nntrain.heads.targets import CategoricalTargets, ClassTargets, Targets
from nntrain.network.network import get_input_shape
from nntrain.stored_format import Settings

FILTER_COUNTS = 24, 48, 96, 128, 128, 128, 128, 128
MIN_POOLED_SIDE = 8  # pooling continues until both sides are shorter than this
PIXEL_BUDGET = 4e8  # for all of training, which then takes about a minute unless the dataset is large
BATCH_SIZE = 64
MIN_STEP_COUNT = 1000  # for a small dataset, unless these steps exceed `SMALL_DATASET_MAC_BUDGET`
SMALL_DATASET_MAC_BUDGET = 7e12  # allows them for color images of up to 64 x 64, the default size of photographs
SMALL_BATCH_SIZE = 16
TRAINING_PASSES = 3  # the cost of a training step, in forward passes


def choose_image_defaults(
    inputs: InputSpec, targets: Targets, row_count: int, has_optimizer_type: bool, batch_norm: bool
) -> Settings:
    """Return the default settings for `row_count` training images.

    If `has_optimizer_type` (the config sets optimizer.type), the AdamW defaults and their weight decay are omitted.
    """
    channels, height, width = get_input_shape(inputs)
    layers, mac_count = _choose_conv_layers(channels, height, width, batch_norm)
    defaults: Settings = {
        "model": {"layers": [*layers, {"type": "dropout", "rate": 0.3}]},
        "training": _choose_training_length(row_count, height * width, mac_count),
    }
    if inputs.columns:
        from nntrain.config.defaults.mixed import choose_column_layers

        defaults["model"]["layers"] += choose_column_layers(inputs.columns, row_count)
        if inputs.columns.vocabulary_sizes:
            from nntrain.config.defaults.text import NGRAM_DROPOUT

            defaults["model"]["ngram_dropout"] = NGRAM_DROPOUT
    if not has_optimizer_type:
        defaults |= {"optimizer": {"type": "adamw", "learning_rate": 4e-3}, "regularizer": {"weight_decay": 0.1}}
    # A classifier's validation loss rises early from overconfidence, while its error rate falls until the last epoch.
    if isinstance(targets, ClassTargets) and not has_optimizer_type:
        defaults["early_stopping"] = None
        defaults["model"]["calibrate"] = True
    # A small shift preserves the class of an image. A flip may not, and a numeric target may depend on position.
    if isinstance(targets, CategoricalTargets) and min(height, width) >= 16:
        defaults["augmentation"] = {"shift": round(min(height, width) / 12)}
    return defaults


def _choose_training_length(row_count: int, pixel_count: int, mac_count: int) -> Settings:
    """Return the epochs and batch size for `row_count` images of `pixel_count` pixels and `mac_count` multiply-adds."""
    min_epochs = max(8, min(60, round(PIXEL_BUDGET / (row_count * pixel_count))))
    max_epochs = max(min_epochs, int(SMALL_DATASET_MAC_BUDGET / (TRAINING_PASSES * mac_count * row_count)))
    batch_size = BATCH_SIZE
    if MIN_STEP_COUNT // math.ceil(row_count / batch_size) > max_epochs:
        batch_size = SMALL_BATCH_SIZE  # more steps for the same cost
    epochs = MIN_STEP_COUNT // math.ceil(row_count / batch_size)
    return {"epochs": min(max(epochs, min_epochs), max_epochs), "batch_size": batch_size}


def _choose_conv_layers(channels: int, height: int, width: int, batch_norm: bool) -> tuple[list[Settings], int]:
    """Return the convolution and pooling layers, and their multiply-accumulate count for one image."""
    layers: list[Settings] = []
    mac_count = 0
    for filters in FILTER_COUNTS:
        layers.append({"type": "conv", "filters": filters, "size": 3, "padding": "same", "batch_norm": batch_norm})
        mac_count += height * width * min(height, 3) * min(width, 3) * channels * filters
        channels = filters
        if max(height, width) < MIN_POOLED_SIDE:
            break
        pool_height = min(height, 2)
        pool_width = min(width, 2)
        layers.append({"type": "max_pool", "size": [pool_height, pool_width]})
        height //= pool_height
        width //= pool_width
    return layers, mac_count
