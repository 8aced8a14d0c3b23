"""Decides whether a config uses a pretrained backbone, and the image size that follows from that."""

import logging
import math
from functools import cache

from nntrain.backbones.names import DEFAULT_BACKBONE
from nntrain.config.backbone import load_backbone
from nntrain.config.config import Config
from nntrain.config.model import NO_BACKBONE
from nntrain.config.optimizer import FullBatchSpec
from nntrain.errors import ConfigError, DownloadError
from nntrain.heads.targets import CategoricalTargets
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.schema import MAX_IMAGE_SIDE
from nntrain.resources import get_core_count

log = logging.getLogger("nntrain")

DEFAULT_SIDE = 288  # the default backbone is fast enough for more pixels, which make it more accurate
PRETRAINED_SIDE = 224  # for a backbone that the config asks for
MAX_SQUARE_ASPECT_RATIO = 1.8  # up to this ratio, images are resized to a square
MIN_SIDE = 64  # of an image for the default backbone
MIN_COLOR_SIDE = 24  # likewise, for color images of classes
UPSAMPLED_SIDE = 128

FEATURE_TIME_FRACTION = 0.2  # of a time limit, for one forward pass of the training images
PIXELS_PER_CORE_SECOND = 8e6  # of the default backbone
MIN_REDUCED_SIDE = 96
SIDE_MULTIPLE = 32  # the stride of a backbone


def choose_backbone(config: Config, encoder: Encoder) -> str | None:
    """Return the hub name or the directory of the backbone of `config` for the inputs of `encoder`, or None."""
    if not _is_automatic(config):
        return _get_requested_backbone(config)
    if not encoder.schema.shape:
        return None
    height, width, channel_count = encoder.schema.shape
    if not encoder.schema.bit_depth and channel_count != 3:  # such an array is more often a measurement than a photo
        return None
    is_color_classification = channel_count == 3 and isinstance(encoder.targets, CategoricalTargets)
    min_side = MIN_COLOR_SIDE if is_color_classification else MIN_SIDE
    if min(height, width) < min_side or channel_count not in (1, 3):
        return None
    return DEFAULT_BACKBONE if _is_default_available() else None


def choose_photo_size(config: Config, height: int, width: int, image_count: int) -> tuple[int, int] | None:
    """Return the size for large images of about `height` x `width` if `config` will use a backbone, or else None."""
    if not _is_automatic(config):
        side = _reduce_side_for_time_limit(PRETRAINED_SIDE, config, image_count)
        return _scale_size(height, width, side) if _get_requested_backbone(config) else None
    size = _scale_size(height, width, _reduce_side_for_time_limit(DEFAULT_SIDE, config, image_count))
    return size if min(size) >= MIN_SIDE and _is_default_available() else None


def _reduce_side_for_time_limit(side: int, config: Config, image_count: int) -> int:
    """Return `side`, or less if the backbone's features of all images would take too much of training.time_limit.

    The images are decoded before any throughput can be measured, so this assumes a typical processor.
    """
    if not (limit := config.training.time_limit):
        return side
    core_seconds = FEATURE_TIME_FRACTION * limit * (config.training.threads or get_core_count())
    affordable_side = math.sqrt(core_seconds * PIXELS_PER_CORE_SECOND / image_count)
    return min(side, max(MIN_REDUCED_SIDE, SIDE_MULTIPLE * int(affordable_side / SIDE_MULTIPLE)))


def _scale_size(height: int, width: int, side: int) -> tuple[int, int]:
    """Return a size with an area of about `side` squared: a square, unless `height` and `width` differ too much."""
    if max(height, width) <= MAX_SQUARE_ASPECT_RATIO * min(height, width):
        return side, side
    scale = side / math.sqrt(height * width)
    return min(math.ceil(height * scale), MAX_IMAGE_SIDE), min(math.ceil(width * scale), MAX_IMAGE_SIDE)


def choose_upsampling_factor(height: int, width: int) -> int:
    """Return the default model.upsample. A backbone's filters expect objects that span many pixels."""
    return max(round(UPSAMPLED_SIDE / math.sqrt(height * width)), 1)


def _get_requested_backbone(config: Config) -> str | None:
    """Return the backbone that `config` names, or the default one if it only has settings for a backbone."""
    model = config.model
    if model.backbone == NO_BACKBONE and model.fine_tune:
        raise ConfigError("requires a backbone, but model.backbone is none", ("model", "fine_tune"), hint="remove it")
    if model.backbone is None and model.has_backbone_settings:
        return DEFAULT_BACKBONE
    return model.backbone_source


def _is_automatic(config: Config) -> bool:
    """Return whether `config` leaves the architecture open, and has no setting that is meant for a small network."""
    regularizer = config.regularizer
    is_second_order = isinstance(config.optimizer, FullBatchSpec) or regularizer.uses_evidence
    has_architecture = config.model.layers is not None or config.model.has_backbone_settings
    return not (has_architecture or is_second_order or regularizer.tangent_propagation)


@cache
def _is_default_available() -> bool:
    try:
        load_backbone(DEFAULT_BACKBONE)
    except DownloadError as error:
        log.warning(
            "training from scratch, which is less accurate than a pretrained backbone: %s; for a backbone, connect to "
            "the network, or set model.backbone to a local directory",
            error.message,
        )
        return False
    return True
