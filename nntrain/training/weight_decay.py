"""Weight decay: the L2 penalty (lambda / 2) sum(w^2), with a separate lambda for each parameter."""

from collections.abc import Mapping

import numpy as np

from nntrain.dataset import Array
from nntrain.network.network import Network
from nntrain.optimizers.full_batch import ObjectiveFunction, dot


def expand_per_weight(network: Network, values_by_name: Mapping[str, float]) -> Array:
    """Repeat each parameter's value for all its weights, in the order of `network.get_parameter_vector()`.

    A parameter that is missing from `values_by_name` gets 0.
    """
    values = [values_by_name.get(parameter.name, 0.0) for parameter in network.parameters]
    return np.repeat(values, [parameter.size for parameter in network.parameters])


def add_l2_penalty(objective: ObjectiveFunction, decays: Array) -> ObjectiveFunction:
    """Return `objective` plus sum(`decays` * w^2) / 2, or `objective` itself if all `decays` are 0.

    First-order optimizers do not use this function, because their kernels add lambda w to the gradient.
    """
    if not decays.any():
        return objective

    def evaluate_with_penalty(weights: Array) -> tuple[float, Array]:
        loss, gradient = objective(weights)
        penalty_gradient = decays * weights
        return loss + dot(penalty_gradient, weights) / 2, gradient + penalty_gradient

    return evaluate_with_penalty
