"""The Gauss-Newton approximation of the Hessian: G = sum_n J_n^T M_n J_n.

J_n is the Jacobian of the logits of row n with respect to the weights, and M_n is the Hessian of its loss with respect
to the logits. With M = sum_k d_k d_k^T, G is a sum of outer products of the gradients J^T d_k, each of which costs one
backward pass.
"""

from collections.abc import Iterator

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, copy_rows
from nntrain.network.gradients import WeightGradients
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.network.passes import Predictor

MAX_BATCH_VALUES = 1 << 21


class Linearization:
    """The first-order expansion of `network` around its current weights, on the rows of `dataset`."""

    def __init__(self, network: Network, dataset: Dataset, loss: Loss, thread_count: int | None = None) -> None:
        self.network = network
        self.dataset = dataset
        self.loss = loss
        self._predictor = Predictor(network, thread_count)
        self._weight_gradients = WeightGradients(network)

    @property
    def weight_count(self) -> int:
        return len(self.network.storage_indices)

    def iter_batches(self) -> Iterator[tuple[ArrayDataset, Array, Array]]:
        """Yield each batch with its (rows, logits) float64 logits and its (rows,) sample weights."""
        for batch in iter_batches(self.dataset, self.weight_count):
            sample_weights = self.loss.get_sample_weights(batch)
            if sample_weights is None:
                sample_weights = np.ones(len(batch))
            yield batch, self._predictor(batch).astype(np.float64), sample_weights

    def iter_curvature_roots(self) -> Iterator[tuple[int, Array]]:
        """For each batch and each k, yield k and the (rows, weights) gradients sqrt(sample weight) * J^T d_k."""
        for batch, logits, sample_weights in self.iter_batches():
            assert batch.targets is not None
            for root_index, d_logits in enumerate(self.network.head.iter_curvature_roots(logits, batch.targets)):
                yield root_index, self._weight_gradients(batch, d_logits * np.sqrt(sample_weights)[:, None])

    def compute_gauss_newton(self) -> Array:
        """Return the (weights, weights) Gauss-Newton matrix of the mean loss."""
        matrix = np.zeros((self.weight_count, self.weight_count))
        for root_index, root in self.iter_curvature_roots():
            matrix += root.T @ root * self.network.head.get_curvature_weight(root_index)
        return matrix / len(self.dataset)


def iter_batches(dataset: Dataset, values_per_row: int, min_batch_size: int = 1) -> Iterator[ArrayDataset]:
    """Yield copies of the rows of `dataset`, in batches of `MAX_BATCH_VALUES` values or `min_batch_size` rows."""
    batch_size = max(MAX_BATCH_VALUES // values_per_row, min_batch_size, 1)
    for chunk in dataset.iter_chunks():
        for start in range(0, len(chunk), batch_size):
            yield copy_rows(chunk.take(np.arange(start, min(start + batch_size, len(chunk)))))
