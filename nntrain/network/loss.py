"""The training loss, and its backpropagation through one tile."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset
from nntrain.engine.language import Scalars, Vectors, reduce_sum, splat
from nntrain.engine.ops.elementwise import add_scaled
from nntrain.engine.ops.matmul import ACCUMULATE
from nntrain.layers.base import Backward
from nntrain.layers.tile import Tile
from nntrain.network.augmentation import Transformations
from nntrain.network.batch_loader import BATCH_START, BATCH_STOP, BatchLoader
from nntrain.network.network import Network

TANGENT_STEP = 1 / 16  # h in the finite difference (f(x + h * tau) - f(x)) / h; large enough for float32
TANGENT_SALT = 1 << 24  # makes the tangents independent of the augmentation


def add_tangent_penalty(
    logits: Vectors,
    perturbed_logits: Vectors,
    strength: float,
    losses: Vectors,
    d_logits: Vectors,
    d_perturbed_logits: Vectors,
) -> None:
    """Add (strength / 2) * |perturbed_logits - logits|^2 to `losses`, and compute its gradients."""
    for unit in range(len(logits)):
        for n in range(len(losses)):
            difference = perturbed_logits[unit, n] - logits[unit, n]
            losses[n] += 0.5 * strength * difference * difference
            d_perturbed_logits[unit, n] = strength * difference
            d_logits[unit, n] -= strength * difference


def apply_sample_weights(sample_weights: Vectors, d_logits: Vectors) -> None:
    for unit in range(len(d_logits)):
        for n in range(len(sample_weights)):
            d_logits[unit, n] *= sample_weights[n]


def accumulate_loss(sample_weights: Vectors, losses: Vectors, cursor: Scalars, loss_sum: Scalars) -> None:
    """Add the weighted `losses` to loss_sum[0], undoing the division of `sample_weights` by the batch size."""
    lane_sums = splat(losses, 0)
    for n in range(len(losses)):
        lane_sums += sample_weights[n] * losses[n]
    batch_size = cursor[BATCH_STOP] - cursor[BATCH_START]
    loss_sum[0] += 1.0 * reduce_sum(lane_sums) * batch_size  # 1.0 promotes the sum to float64


class TangentPenalty(NamedTuple):
    """The tangent propagation penalty (strength / 2) * |J @ tau|^2, for the logit Jacobian J and a tangent vector tau.

    Each example samples a new combination of `transformations` at each step, so the expected penalty is the sum of the
    penalties of the individual transformations.
    """

    strength: float
    transformations: Transformations

    def record_perturbed_inputs(self, tile: Tile, inputs: Array) -> Array:
        """Record inputs + TANGENT_STEP * tau, where tau is the central difference of a random transformation."""
        positive = self.transformations.record_warp(tile, inputs, magnitude=1, salt=TANGENT_SALT).ravel()
        negative = self.transformations.record_warp(tile, inputs, magnitude=-1, salt=TANGENT_SALT).ravel()
        perturbed = positive  # reuses the buffer
        tile.record(add_scaled, positive, negative, -1.0, perturbed)
        tile.record(add_scaled, inputs.ravel(), perturbed, TANGENT_STEP / 2, perturbed)
        return perturbed.reshape(inputs.shape)

    def record_penalty(
        self, network: Network, tile: Tile, inputs: Array, logits: Array, losses: Array, d_logits: Array
    ) -> tuple[Backward, Array]:
        """Record a forward pass on the perturbed `inputs`, and add the penalty to `losses` and `d_logits`.

        Return the backward function of the perturbed pass and the gradient of its logits.
        """
        perturbed_tile = replace(tile, accumulate=ACCUMULATE, momentum=None)
        perturbed_logits, backward = network.body.forward(perturbed_tile, self.record_perturbed_inputs(tile, inputs))
        d_perturbed_logits = tile.allocate_buffer(network.head.logit_count)
        strength = self.strength / TANGENT_STEP**2
        tile.record(add_tangent_penalty, logits, perturbed_logits, strength, losses, d_logits, d_perturbed_logits)
        return backward, d_perturbed_logits


@dataclass(frozen=True, eq=False)
class Loss:
    """The mean over rows of sample weight * per-row loss. `training.weight_decay` adds the weight decay separately."""

    class_weights: Array | None = None
    mean_weight: float = 1.0  # the mean sample weight of the training rows, by which all weights are divided
    augmentation: Transformations | None = None
    tangents: TangentPenalty | None = None

    @property
    def is_stochastic(self) -> bool:
        return self.augmentation is not None or self.tangents is not None

    def with_normalized_weights(self, train: Dataset) -> Loss:
        """Return a loss whose sample weights have mean 1 over `train`."""
        weight_sum = 0.0
        for chunk in train.iter_chunks():
            weights = self.get_sample_weights(chunk)
            if weights is None:
                return self
            weight_sum += weights[chunk.row_indices].sum()
        return replace(self, mean_weight=self.mean_weight * weight_sum / len(train))

    def get_sample_weights(self, dataset: ArrayDataset) -> Array | None:
        """Return row weight * class weight / `mean_weight` for each row of the arrays, or None if unweighted."""
        weights = dataset.weights
        if self.class_weights is not None and dataset.targets is not None:
            class_weights = self.class_weights[dataset.targets[:, 0].astype(np.intp)]
            weights = class_weights if weights is None else weights * class_weights
        return None if weights is None else weights / self.mean_weight

    def record_backpropagation(
        self, network: Network, tile: Tile, loader: BatchLoader, loss_sum: Array, gate_storage: Array | None = None
    ) -> None:
        """Record the forward and backward passes of `tile`, adding its weighted losses to loss_sum[0].

        If `gate_storage`, a copy of `network.storage`, is not None, its weights select the branch of every piecewise
        function, such as a ReLU or max pooling.
        """
        head = network.head
        inputs = loader.load_inputs()
        targets = loader.load_targets(len(network.targets.names))
        losses = tile.allocate_buffer()
        d_logits = tile.allocate_buffer(head.logit_count)
        if self.augmentation and tile.training:
            inputs = self.augmentation.record_augmentation(tile, inputs, loader.source.numeric_count)
        if gate_storage is not None:
            # The first pass on a tile fixes the gates of later passes: see `Tile.get_gate_input`.
            gate_tile = replace(tile, storage=gate_storage, momentum=None)
            gate_logits, _ = network.body.forward(gate_tile, inputs)
            head.record_loss(gate_tile, gate_logits, targets, losses, d_logits)
        logits, backward = network.body.forward(tile, inputs)
        head.record_loss(tile, logits, targets, losses, d_logits)
        backward_passes = [(backward, d_logits)]
        if self.tangents and tile.training:
            backward_passes.append(self.tangents.record_penalty(network, tile, inputs, logits, losses, d_logits))
        tile.record(accumulate_loss, loader.sample_weights, losses, loader.cursor, loss_sum)
        for record_backward, d_outputs in backward_passes:
            tile.record(apply_sample_weights, loader.sample_weights, d_outputs)
            record_backward(d_outputs, None)
