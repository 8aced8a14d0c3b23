"""The k-means clustering of the training targets that initializes a mixture's components."""

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, Dataset

MAX_ROWS = 2000
ITERATIONS = 10


def cluster_targets(dataset: Dataset, cluster_count: int) -> tuple[Array, Array]:
    """Return the (cluster_count, targets) k-means centers and the (targets,) standard deviations of `dataset`.

    The initial centers are quantiles along the first principal component. An initialization from distant points, such
    as k-means++, would assign an outlier to a singleton cluster.
    """
    stride = ceil_div(len(dataset), MAX_ROWS)
    chunks = dataset.iter_chunks()
    targets = np.vstack([chunk.targets[chunk.row_indices[::stride]] for chunk in chunks if chunk.targets is not None])
    if (is_missing := np.isnan(targets)).any():
        targets = np.where(is_missing, np.nansum(targets, 0) / np.maximum((~is_missing).sum(0), 1), targets)
    centered = targets - targets.mean(0)
    principal_axis = np.linalg.svd(centered, full_matrices=False).Vh[0]
    order = np.argsort(centered @ principal_axis, kind="stable")
    centers = targets[order[(2 * np.arange(cluster_count) + 1) * len(order) // (2 * cluster_count)]]
    for _ in range(ITERATIONS):
        nearest = np.argmin([((targets - center) ** 2).sum(1) for center in centers], axis=0)
        for cluster in set(nearest.tolist()):
            centers[cluster] = targets[nearest == cluster].mean(0)
    return centers, targets.std(0)
