"""Integrated gradients of one member, on paths from reference rows to the explained rows.

Integrated gradients move all columns at the same speed, whereas Shapley values average over coalitions, in which each
column has either its reference value or its actual one. The two differ if columns interact strongly. So the gradients
are taken near random coalitions: each column has its own position from 0 (the reference) to 1 (the row). A position is
uniformly distributed, which keeps the estimate unbiased for an additive model. Each point u is paired with 1 - u, which
makes it exact for a quadratic one.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset
from nntrain.engine.host import LANES
from nntrain.model.attribution.outputs import OutputFunction
from nntrain.model.reference import MAX_GROUP_COUNT
from nntrain.network.split_network import SplitNetwork
from nntrain.rng import make_rng

PATH_COUNT = MAX_GROUP_COUNT  # for one row, divided among the members: one path from each reference row
MAX_CHUNK_VALUES = 1 << 18  # paths x (embedded units + derivatives of the outputs)


class Paths(NamedTuple):
    reference_levels: Array  # (paths,) from 0 for the first reference row to 1 for the last
    positions: Array  # (paths, columns)


def sample_paths(weights: Array, column_count: int) -> list[Paths]:
    """Return the paths of each member, in proportion to `weights`. Together they are a Latin hypercube sample."""
    counts = np.maximum(np.diff(np.rint(PATH_COUNT * weights.cumsum()), prepend=0), 1).astype(int)
    rng = make_rng(0, "paths")
    levels = (np.arange(counts.sum()) + 0.5) / counts.sum()
    distances = rng.permuted(np.tile(levels[:, None] / 2, column_count), axis=0)
    is_in_coalition = rng.random(distances.shape) < rng.permutation(levels)[:, None]
    positions = np.where(is_in_coalition, 1 - distances, distances)
    # Adjacent reference rows are similar, so the paths of each member are spread evenly over them.
    ranks = np.concatenate([(np.arange(count) + 0.5) / count for count in counts]).argsort(kind="stable").argsort()
    return [Paths(levels[indices], positions[indices]) for indices in np.split(ranks, counts.cumsum()[:-1])]


class PathIntegrator:
    """Estimates the contributions to `function` of the logits of `network`, relative to the embedded `reference` rows.

    `fractions` is the result of `build_column_fractions`.
    """

    def __init__(
        self, network: SplitNetwork, function: OutputFunction, reference: Array, fractions: csr_array, paths: Paths
    ) -> None:
        self.network = network
        self.function = function
        dtype = network.network.dtype
        unit_fractions = fractions[network.sources]
        self._fractions = unit_fractions.T.tocsr().astype(dtype)
        logits = network.compute_logits(reference)
        self.mean_outputs = [outputs.mean(0, keepdims=True) for outputs in function.compute_outputs(logits)]
        indices = (paths.reference_levels * len(reference)).astype(int)
        self._start_logits = logits[indices]
        starts = reference[indices]
        # With the mean of all reference rows, the estimate is exact for a linear function of the embedded row.
        self._centered_starts = (starts + (reference.mean(0) - starts.mean(0))).astype(dtype)
        positions = (unit_fractions @ paths.positions.T).T
        self._positions = np.array([positions, 1 - positions], dtype)
        self._point_offsets = ((1 - self._positions) * starts).astype(dtype)

    def estimate_contributions(self, dataset: ArrayDataset, indices: Array) -> Array:
        """Return the (2, targets, columns, rows) contributions to the outputs at `indices`, and their variances."""
        path_count, unit_count = self._centered_starts.shape
        values_per_row = path_count * (unit_count + indices.shape[1] * self.function.head.logit_count)
        chunk_size = max(MAX_CHUNK_VALUES // values_per_row, LANES)
        chunks = np.array_split(np.arange(len(dataset)), ceil_div(len(dataset), chunk_size))
        return np.concatenate([self._integrate_paths(dataset.take(rows), indices[rows]) for rows in chunks], axis=3)

    def _integrate_paths(self, dataset: ArrayDataset, indices: Array) -> Array:
        embedded = self.network.embed_rows(dataset)
        logits = self.network.compute_logits(embedded)
        row_count, unit_count = embedded.shape
        path_count = len(self._start_logits)
        secants = self.function.compute_secants(
            np.tile(self._start_logits, (row_count, 1)), logits.repeat(path_count, 0), indices.repeat(path_count, 0)
        )
        points = self._point_offsets[:, None] + self._positions[:, None] * embedded[:, None]
        half_steps = (embedded.T[:, :, None] - self._centered_starts.T[:, None]).reshape(unit_count, -1) / 2
        estimates = []
        for d_logits in secants.swapaxes(0, 1):
            gradients = self.network.compute_gradients(points.reshape(-1, unit_count), np.tile(d_logits, (2, 1)))
            first, second = np.split(gradients.T, 2, axis=1)
            by_path = (self._fractions @ ((first + second) * half_steps)).reshape(-1, row_count, path_count)
            estimates.append([by_path.mean(2, float), np.square(by_path, dtype=float).mean(2) / path_count])
        return np.swapaxes(estimates, 0, 1)
