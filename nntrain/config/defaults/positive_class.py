"""The automatic choice of the positive class of a binary target."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from nntrain.config.data import DataSpec
from nntrain.data.raw_dataset import RawDataset
from nntrain.dataset import Array
from nntrain.errors import ConfigError
from nntrain.heads.targets import ClassTargets, Targets
from nntrain.io.table import format_names, quote_text

log = logging.getLogger("nntrain")

MAX_MINORITY_FRACTION = 1 / 3  # above this, the frequencies do not identify the class of interest
NEGATION_WORDS = frozenset({"no", "n", "not", "non", "none", "false", "neg", "negative", "absent"})


def choose_positive_class(
    spec: DataSpec, raw: RawDataset, has_second_class_threshold: bool, source_targets: Targets | None
) -> str | None:
    """Return `spec.positive_class` or its default, or None unless `raw` has a single, binary target.

    `has_second_class_threshold` is set for the forms of model.threshold that default to the second class.
    `source_targets` are those of a warm start, whose choice is kept even if the class frequencies have changed.
    """
    target, *other_targets = raw.schema.targets
    labels = target.categories
    key = ("data", "positive_class")
    if other_targets or len(labels) != 2:
        if spec.positive_class is not None:
            hint = "remove it; for several targets, list each positive class last in data.classes"
            raise ConfigError("a positive class requires a single target with 2 classes", key, hint=hint)
        return None
    if spec.positive_class is not None:
        if spec.positive_class not in labels:
            cause = f"{quote_text(spec.positive_class)} is not a class of the target {quote_text(target.name)}"
            raise ConfigError(cause, key, hint=f"the classes are {format_names(labels)}")
        return spec.positive_class
    if isinstance(source_targets, ClassTargets) and source_targets.classes == (labels,):
        is_first_positive = source_targets.positive_index == 0
    else:
        is_first_positive = is_first_class_positive(labels, raw.targets)
    if spec.classes or not is_first_positive:
        return labels[1]
    if not has_second_class_threshold:
        return labels[0]
    log.warning(
        "model.threshold applies to the second class, %s; to apply it to %s, set data.positive_class to that label",
        *map(quote_text, reversed(labels)),
    )
    return labels[1]


def is_first_class_positive(labels: Sequence[str], class_indices: Array) -> bool:
    """Return whether the second of the sorted `labels` is a negation, or else the first is a rare, non-numeric class.

    `class_indices` are those of the whole file, so that every fold of a cross-validation has the same positive class.
    """
    if all(map(_is_number, labels)) or [label.casefold() for label in labels] == ["f", "t"]:
        return False
    is_first_negation, is_second_negation = map(_is_negation, labels)
    if is_first_negation != is_second_negation:
        return is_second_negation
    return bool(np.count_nonzero(class_indices == 0) < MAX_MINORITY_FRACTION * np.count_nonzero(class_indices >= 0))


def _is_negation(label: str) -> bool:
    return re.split(r"[\W_]", label.casefold())[0] in NEGATION_WORDS


def _is_number(label: str) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True
