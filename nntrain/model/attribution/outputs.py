"""The number that is explained for each row and target, as a function of one member's logits."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.base import Distribution
from nntrain.distributions.functions import differentiate_by_logits, log_softmax
from nntrain.heads.base import Head

# Gauss-Legendre quadrature on [0, 1], with the midpoint as its third node.
OUTER_NODES = (0.5 - 0.15**0.5, 0.5 + 0.15**0.5)
OUTER_WEIGHT = 5 / 18


def compute_target_outputs(head: Head, distribution: Distribution) -> list[Array]:
    """Return, for each target, the (rows, 1) predictions or the (rows, classes) probabilities of `distribution`."""
    if len(head.targets.names) == 1:
        return [head.compute_outputs(distribution)]
    pairs = zip(head.target_heads, distribution.get_marginals(), strict=True)
    return [target_head.compute_outputs(marginal) for target_head, marginal in pairs]


def choose_output_indices(outputs: list[Array], positive_index: int) -> Array:
    """Return the (rows, targets) index of the prediction, of the positive of two classes, or of the predicted class."""

    def choose_indices(values: Array) -> Array:
        row_count, output_count = values.shape
        return values.argmax(1) if output_count > 2 else np.full(row_count, min(positive_index, output_count - 1))

    return np.column_stack([choose_indices(values) for values in outputs])


def select_outputs(outputs: list[Array], indices: Array) -> Array:
    """Return the (rows, targets) entries of `outputs` at `indices`. An output with a single row is broadcast."""
    return np.hstack([np.take_along_axis(values, indices[:, [target]], 1) for target, values in enumerate(outputs)])


class OutputFunction(NamedTuple):
    """Maps logits to the outputs of `head`, with a member's `noise` and the model's `calibration` factor."""

    head: Head
    noise: Array | None
    calibration: float | Array
    has_class_scores: bool  # the outputs are the logits themselves

    def compute_outputs(self, logits: Array) -> list[Array]:
        """Return `compute_target_outputs` for `logits`, or else the class scores."""
        if self.has_class_scores:
            return [logits]
        distribution = self.head.predict_distribution(logits, self.noise).calibrate(self.calibration)
        return compute_target_outputs(self.head, distribution)

    def compute_secants(self, starts: Array, stops: Array, indices: Array) -> Array:
        """Return the (rows, targets, logits) mean gradients of the outputs at `indices`, from `starts` to `stops`.

        The gradient of a saturating output is concentrated on a short part of that line, which a quadrature can miss.
        So the result is corrected until its product with (stops - starts) is the change in the output.
        """
        steps = stops - starts
        gradients = self._compute_gradients(starts + steps / 2, indices)
        if (np.count_nonzero(gradients, axis=2) != 1).any():  # for a single logit, the correction alone is exact
            outer = sum(self._compute_gradients(starts + node * steps, indices) for node in OUTER_NODES)
            gradients = (1 - 2 * OUTER_WEIGHT) * gradients + OUTER_WEIGHT * outer
        changes = self._compute_selected(stops, indices) - self._compute_selected(starts, indices)
        errors = changes - np.einsum("ntl,nl->nt", gradients, steps)
        magnitudes = np.abs(gradients)
        directions = np.where(magnitudes.any(2, keepdims=True), magnitudes, 1) * steps[:, None]
        norms = np.einsum("ntl,nl->nt", directions, steps)
        return gradients + np.divide(errors, norms, out=np.zeros_like(norms), where=norms > 0)[:, :, None] * directions

    def _compute_selected(self, logits: Array, indices: Array) -> Array:
        return select_outputs(self.compute_outputs(logits), indices)

    def _compute_gradients(self, logits: Array, indices: Array) -> Array:
        """Return the (rows, targets, logits) gradients. Finite differences would be quadratic in the class count."""
        class_count = len(self.head.class_labels)
        if self.has_class_scores or class_count != self.head.logit_count:
            return differentiate_by_logits(partial(self._compute_selected, indices=indices), logits)
        probabilities = np.exp(log_softmax(logits / self.calibration))
        d_log_selected = ((np.arange(class_count) == indices) - probabilities) / self.calibration
        return (np.take_along_axis(probabilities, indices, 1) * d_log_selected)[:, None]
