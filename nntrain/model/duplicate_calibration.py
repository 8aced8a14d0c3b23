"""Narrows the prediction intervals of a table in which new rows often duplicate a training row.

No held-out row has a copy in the training rows, so calibration alone would cover too many of the new rows.
"""

import numpy as np

from nntrain.config.data_splits import DataSplits
from nntrain.config.defaults.ensemble import choose_train_weight
from nntrain.dataset import sample_dataset
from nntrain.heads.calibration import COVERAGE, HeldOutPredictions
from nntrain.model.model import Model

MAX_ROWS = 2000
MIN_RATIO = 0.5
BISECTION_STEPS = 8


def fit_duplicate_ratio(
    model: Model, splits: DataSplits, held_out: HeldOutPredictions, held_out_factor: float, model_factor: float
) -> float:
    """Return the ratio of both factors at which duplicates and new rows together have the coverage of `held_out`.

    `held_out_factor` calibrates `held_out`, and `model_factor` calibrates `model`, which is not calibrated yet.
    """
    originals = splits.split_keys.originals
    fraction = choose_train_weight(splits.split_keys)
    if originals is None or not fraction:
        return 1.0
    rows = sample_dataset(splits.train.take(np.flatnonzero(np.bincount(originals)[originals] > 1)), MAX_ROWS)
    assert rows.targets is not None
    duplicates = HeldOutPredictions(model.predict_distribution(rows), rows.targets, np.ones(len(rows)))
    required = _compute_coverage(held_out, held_out_factor)
    low, high = MIN_RATIO, 1.0
    for _ in range(BISECTION_STEPS):
        ratio = (low + high) / 2
        coverage = (1 - fraction) * _compute_coverage(held_out, ratio * held_out_factor)
        coverage += fraction * _compute_coverage(duplicates, ratio * model_factor)
        low, high = (ratio, high) if coverage < required else (low, ratio)
    return high


def _compute_coverage(predictions: HeldOutPredictions, factor: float) -> float:
    is_covered = predictions.distribution.calibrate(factor).compute_coverage(predictions.encoded, COVERAGE)
    return float(np.average(is_covered[:, 0], weights=predictions.weights))
