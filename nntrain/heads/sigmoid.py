"""The sigmoid head: binary cross-entropy, for two classes or for several independent labels."""

from collections.abc import Iterator, Sequence

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.discrete import Categorical, DiscreteDistribution
from nntrain.distributions.functions import log_sigmoid, zero_missing_targets
from nntrain.engine.language import Vectors, is_number, sigmoid, softplus, splat, where
from nntrain.heads.columns import RowColumnBuilder
from nntrain.heads.laplace import LaplaceClassificationHead
from nntrain.heads.logits import CanonicalLink, stack_member_logits
from nntrain.heads.softmax import record_class_columns, record_softmax_mixture
from nntrain.heads.targets import CategoricalTargets
from nntrain.layers.tile import Tile


def compute_binary_cross_entropy(logits: Vectors, targets: Vectors, losses: Vectors, d_logits: Vectors) -> None:
    """E = sum(log(1 + e^a) - t a), and dE/da = sigmoid(a) - t. A missing label, which is NaN, is omitted."""
    for n in range(len(losses)):
        loss = splat(logits, 0)
        for unit in range(len(logits)):
            logit = logits[unit, n]
            target = targets[unit, n]
            loss += where(is_number(target), softplus(logit) - target * logit, 0)
            d_logits[unit, n] = where(is_number(target), sigmoid(logit) - target, 0)
        losses[n] = loss


class SigmoidHead(LaplaceClassificationHead):
    title = "sigmoid output"

    def __init__(self, targets: CategoricalTargets) -> None:
        super().__init__(targets, len(targets.names))

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        tile.record(compute_binary_cross_entropy, logits, targets, losses, d_logits)

    @property
    def canonical_link(self) -> CanonicalLink:
        return CanonicalLink(np.asarray, lambda logits: (-log_sigmoid(-logits), np.exp(log_sigmoid(logits))))

    def record_ensemble(self, tile: Tile, member_logits: Sequence[Array], weights: Array) -> Array:
        """Record the mixture of `member_logits` on `tile`. A binary target uses the softmax of (0, logit)."""
        if self.is_multi_label:
            return super().record_ensemble(tile, member_logits, weights)
        return record_softmax_mixture(tile, stack_member_logits(tile, member_logits, leading_zeros=1), weights)

    def mix_ensemble(self, values: Array, noises: Sequence[Array | None], weights: Array) -> DiscreteDistribution:
        return super().mix_ensemble(values, noises, weights) if self.is_multi_label else Categorical(values)

    def record_row_columns(
        self, tile: Tile, values: Array, noises: Sequence[Array | None], calibration: float | Array | None
    ) -> RowColumnBuilder | None:
        return None if self.is_multi_label else record_class_columns(self, tile, values, calibration)

    def iter_curvature_roots(self, logits: Array, encoded: Array) -> Iterator[Array]:
        stds = np.exp((log_sigmoid(logits) + log_sigmoid(-logits)) / 2)
        units = np.arange(self.logit_count)
        for unit in units:
            yield zero_missing_targets(stds * (units == unit), encoded)

    def iter_true_log_odds(self, logits: Array, encoded: Array) -> Iterator[tuple[Array, Array]]:
        units = np.arange(self.logit_count)
        for unit in units:
            gradient = (2 * encoded - 1) * (units == unit)
            yield (gradient * logits).sum(1), gradient
