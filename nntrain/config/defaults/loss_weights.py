"""The default `model.loss_weights`, which keep one of several heads from dominating the shared layers."""

import numpy as np

from nntrain.config.architecture import Architecture
from nntrain.dataset import ArrayDataset, Dataset, sample_dataset, select_target_rows
from nntrain.io.table import find_by_name

MAX_SAMPLED_ROWS = 50_000


def choose_loss_weights(architecture: Architecture, train: Dataset) -> dict[str, float] | None:
    """Return `architecture.loss_weights`, with a default for each Poisson head that it omits.

    Other losses are standardized, or learn their dispersion. The Poisson loss grows with the counts, so it is divided
    by their dispersion around a constant rate, as in quasi-Poisson regression.
    """
    weights = dict(architecture.loss_weights or {})
    for index, (name, spec) in enumerate((architecture.outputs or {}).items()):
        if spec.type == "poisson" and not spec.uses_moments and find_by_name(weights, name) is None:
            rows = select_target_rows(sample_dataset(train, MAX_SAMPLED_ROWS), index)
            weights[name] = float(f"{1 / max(_estimate_dispersion(rows), 1):.2g}")
    return weights or None


def _estimate_dispersion(rows: ArrayDataset) -> float:
    """Return the ratio of the variance of the counts of `rows` around a constant rate to their mean."""
    assert rows.targets is not None
    counts = rows.targets[rows.row_indices]
    if not counts.any():
        return 1.0
    exposures = np.ones_like(counts) if rows.log_exposures is None else np.exp(rows.log_exposures[rows.row_indices])
    return float(np.square(counts - exposures * counts.sum() / exposures.sum()).sum() / counts.sum())
