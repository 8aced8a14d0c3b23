"""The softmax head: cross-entropy, for one of several classes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.discrete import Categorical
from nntrain.distributions.functions import log_softmax, logsumexp
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.language import Scalars, Vectors, cast_like, exp, log, maximum, minimum, splat, where
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.heads.classification import ClassificationHead
from nntrain.heads.columns import Columns, RowColumnBuilder
from nntrain.heads.laplace import LaplaceClassificationHead
from nntrain.heads.logits import CanonicalLink, stack_member_logits
from nntrain.heads.targets import ClassTargets
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.export.graph import Value


def compute_cross_entropy(logits: Vectors, targets: Vectors, losses: Vectors, d_logits: Vectors) -> None:
    """E = log(sum(e^a)) - a_label, and dE/da = softmax(a) - t. `targets` has one row, of class indices."""
    for n in range(len(losses)):
        label = targets[0, n]
        max_logit = logits[0, n]
        for unit in range(1, len(logits)):
            max_logit = maximum(max_logit, logits[unit, n])
        norm = true_logit = splat(logits, 0)
        for unit in range(len(logits)):
            logit = logits[unit, n] - max_logit
            d_logits[unit, n] = exp(logit)
            norm += d_logits[unit, n]
            true_logit = where(label == unit, logit, true_logit)
        losses[n] = log(norm) - true_logit
        inverse_norm = 1 / norm
        for unit in range(len(logits)):
            probability = d_logits[unit, n] * inverse_norm
            d_logits[unit, n] = where(label == unit, probability - 1, probability)


def compute_softmax_mixture(
    logits: Vectors, weights: Scalars, max_logits: Vectors, log_norms: Vectors, out: Vectors
) -> None:
    """out[c] = log(sum_m weights[m] softmax(logits[:, m])[c]), in the dtype of `out`. It equals `Categorical.mix`."""
    class_count, member_count = logits.shape[:2]
    for n in range(out.shape[1]):
        for m in range(member_count):
            max_logit = logits[0, m, n]
            for c in range(1, class_count):
                max_logit = maximum(max_logit, logits[c, m, n])
            max_logits[m] = cast_like(out, max_logit)
            norm = splat(out, 0)
            for c in range(class_count):
                norm += exp(cast_like(out, logits[c, m, n]) - max_logits[m])
            log_norms[m] = log(norm)
        for c in range(class_count):
            result = cast_like(out, logits[c, 0, n]) - max_logits[0] - log_norms[0]
            if member_count > 1:
                for m in range(1, member_count):
                    result = maximum(result, cast_like(out, logits[c, m, n]) - max_logits[m] - log_norms[m])
                exp_sum = splat(out, 0)
                for m in range(member_count):
                    exp_sum += weights[m] * exp(cast_like(out, logits[c, m, n]) - max_logits[m] - log_norms[m] - result)
                result += log(exp_sum)
            out[c, n] = minimum(result, 0)


def record_softmax_mixture(tile: Tile, logits: Array, weights: Array) -> Array:
    """Record the float64 log probabilities of the mixture of (classes, members) `logits` with the member `weights`."""
    class_count, member_count, _ = logits.shape
    out = allocate_aligned_zeros((class_count, tile.width), np.float64)
    max_logits, log_norms = allocate_aligned_zeros((2, member_count * LANES), np.float64)
    tile.record(compute_softmax_mixture, logits, weights, max_logits, log_norms, out)
    return out


def record_class_columns(
    head: ClassificationHead, tile: Tile, log_probabilities: Array, temperature: float | Array | None
) -> RowColumnBuilder:
    """Implement `head.record_row_columns` for `log_probabilities`, the result of `record_softmax_mixture`."""
    if temperature is not None:
        zeros, logits = allocate_aligned_zeros((2, *log_probabilities.shape), np.float64)
        tile.record(add_scaled, zeros.ravel(), log_probabilities.ravel(), 1 / float(temperature), logits.ravel())
        log_probabilities = record_softmax_mixture(tile, logits[:, None], np.ones(1))
    by_class = log_probabilities[:, 0]
    labels = list(head.targets.typed_classes[0][:, None])
    named_slices = [(name, slice(index, index + 1)) for index, name in enumerate(head.output_names)]
    positive_index = head.positive_index

    def build_columns(threshold: float | None) -> Columns:
        probabilities = np.exp(by_class)
        if threshold is None or len(labels) > 2:
            index = int(by_class.argmax())
        else:
            index = positive_index if probabilities[positive_index] >= threshold else 1 - positive_index
        columns = {"prediction": labels[index].copy()}
        for name, rows in named_slices:
            columns[name] = probabilities[rows]
        return columns

    return build_columns


class SoftmaxHead(LaplaceClassificationHead):
    title = "softmax output"

    def __init__(self, targets: ClassTargets) -> None:
        super().__init__(targets, len(targets.classes[0]))

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        tile.record(compute_cross_entropy, logits, targets, losses, d_logits)

    @property
    def canonical_link(self) -> CanonicalLink:
        return CanonicalLink(lambda targets: 1.0 * (np.arange(self.logit_count) == targets), _compute_log_partition)

    def record_ensemble(self, tile: Tile, member_logits: Sequence[Array], weights: Array) -> Array:
        return record_softmax_mixture(tile, stack_member_logits(tile, member_logits), weights)

    def mix_ensemble(self, values: Array, noises: Sequence[Array | None], weights: Array) -> Categorical:
        return Categorical(values)

    def record_row_columns(
        self, tile: Tile, values: Array, noises: Sequence[Array | None], calibration: float | Array | None
    ) -> RowColumnBuilder:
        return record_class_columns(self, tile, values, calibration)

    def iter_curvature_roots(self, logits: Array, encoded: Array) -> Iterator[Array]:
        probabilities = np.exp(log_softmax(logits))
        units = np.arange(self.logit_count)
        for unit in units:
            yield np.sqrt(probabilities[:, unit, None]) * ((units == unit) - probabilities)

    def iter_variance_directions(self, logits: Array) -> Iterator[Array]:
        """Yield one direction: the gradient of the top class's log odds. Its variance scales all `logits`."""
        yield _compute_log_odds_gradient(logits, np.arange(self.logit_count) == logits.argmax(1)[:, None])

    def iter_onnx_variance_directions(self, logits: Value) -> Iterator[Value]:
        is_top = logits.apply_operator("ArgMax", dtype=np.int64, axis=1).apply_predicate(
            "Equal", np.arange(self.logit_count)
        )
        yield is_top.cast(logits.dtype) - logits.masked_fill(is_top, -1e30).apply_operator("Softmax", axis=1)

    def iter_true_log_odds(self, logits: Array, encoded: Array) -> Iterator[tuple[Array, Array]]:
        is_true = np.arange(self.logit_count) == encoded
        log_odds = logits[is_true] - logsumexp(np.where(is_true, -np.inf, logits))
        yield log_odds, _compute_log_odds_gradient(logits, is_true)


def _compute_log_partition(logits: Array) -> tuple[Array, Array]:
    log_partition = logsumexp(logits)[:, None]
    return log_partition, np.exp(logits - log_partition)


def _compute_log_odds_gradient(logits: Array, is_selected: Array) -> Array:
    """Return the gradient with respect to `logits` of the one-vs-rest log odds of the one-hot class `is_selected`."""
    return is_selected - np.exp(log_softmax(np.where(is_selected, -np.inf, logits)))
