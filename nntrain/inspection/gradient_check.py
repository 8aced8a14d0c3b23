"""Compares backpropagation with the central differences (L(w + epsilon) - L(w - epsilon)) / (2 epsilon), in float64.

The analytic gradient is the one that training uses. The differences use the same dropout masks, and freeze every ReLU
gate and max-pooling argmax, so that no perturbation crosses a non-differentiable point.
"""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, Dataset
from nntrain.layers.backbone import BACKBONE_NAME
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.network.passes import Objective
from nntrain.optimizers.full_batch import ObjectiveFunction
from nntrain.rng import make_rng

log = logging.getLogger("nntrain")

TOLERANCE = 1e-6
FINITE_DIFFERENCE_STEP = 1e-5
MAX_ROW_COUNT = 16
MIN_SAMPLE_COUNT = 3  # elements checked in each parameter
MAX_SAMPLE_COUNT = 24
MAC_BUDGET = 4e10  # multiply-accumulate operations for all differences; a large network has fewer samples
MIN_BACKBONE_ARRAYS = 4
FORWARD_PASSES_PER_SAMPLE = 8  # the cost of one central difference
GRADIENT_FLOOR = 1e-3  # per element, as a fraction of the loss; a difference's rounding error is about 1e-11 of it
MIN_LOSS_SCALE = 1e-3
WEIGHT_NOISE_SCALE = 0.1


class ArrayCheck(NamedTuple):
    """The result for one parameter array. The field names are keys in the output of `gradcheck --json`.

    `error` is |numerical - analytic| / |analytic| over the `checked` sampled elements. The denominator has a lower
    bound, so that a gradient of exactly 0 passes.
    """

    name: str
    shape: tuple[int, ...]
    checked: int
    error: float

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE


def check_gradients(
    network: Network,
    dataset: Dataset,
    loss: Loss,
    add_penalty: Callable[[ObjectiveFunction], ObjectiveFunction] = lambda objective: objective,
    seed: int = 0,
    step: float = FINITE_DIFFERENCE_STEP,
) -> list[ArrayCheck]:
    """Check the gradient of each parameter of the float64 `network` on up to `MAX_ROW_COUNT` rows of `dataset`.

    The weights are perturbed with noise during the check, because zero or symmetric initial weights can mask a wrong
    gradient. `add_penalty` wraps the objective with a regularizer, and `step` is the finite-difference epsilon.
    """
    rng = make_rng(seed, "gradcheck")
    original_weights = network.get_parameter_vector()
    chunk = next(dataset.iter_chunks(rng))
    batch = chunk.take(np.arange(min(MAX_ROW_COUNT, len(chunk))))
    weights = original_weights + _sample_weight_noise(network, rng)
    _, gradient = add_penalty(Objective(network, batch, loss))(weights)
    frozen_objective = add_penalty(Objective(network, batch, loss, freeze_gates=True))
    loss_value, _ = frozen_objective(weights)
    gradient_floor = GRADIENT_FLOOR * max(abs(loss_value), MIN_LOSS_SCALE)
    sample_count = _choose_sample_count(network)
    checks = []
    for name, span in _select_parameter_slices(network).items():
        size = span.stop - span.start
        indices = span.start + rng.choice(size, min(sample_count, size), replace=False)
        if network.text_table and name == network.text_table.name:
            # Most n-grams are not in the batch, so their gradient is trivially 0.
            nonzero = span.start + np.flatnonzero(gradient[span])
            indices = np.append(rng.permutation(nonzero)[: len(indices) - 1], indices)[: len(indices)]
        analytic = gradient[indices]
        scale = max(float(np.linalg.norm(analytic)), gradient_floor * np.sqrt(len(indices)))
        # The curvature of a pretrained backbone can be so high that the truncation error exceeds the tolerance.
        for epsilon in (step, step / 10) if _is_backbone_parameter(name) else (step,):
            numerical = [_compute_central_difference(frozen_objective, weights, index, epsilon) for index in indices]
            relative_error = float(np.linalg.norm(numerical - analytic) / scale)
            if relative_error < TOLERANCE:
                break
        if math.isnan(relative_error):
            relative_error = math.inf
        checks.append(ArrayCheck(name, network.named_parameters[name].shape, len(indices), relative_error))
    network.set_parameter_vector(original_weights)
    return checks


def _is_backbone_parameter(name: str) -> bool:
    return name.startswith(f"{BACKBONE_NAME}.")


def _count_affordable_samples(network: Network) -> float:
    return MAC_BUDGET / (FORWARD_PASSES_PER_SAMPLE * MAX_ROW_COUNT * network.mac_count)


def _choose_sample_count(network: Network) -> int:
    """Return the number of elements to check in each parameter of `network`, given `MAC_BUDGET`."""
    sample_count = _count_affordable_samples(network) / len(network.parameters)
    return int(np.clip(sample_count, MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT))


def _select_parameter_slices(network: Network) -> dict[str, slice]:
    """Return the parameters to check. If those of a backbone exceed `MAC_BUDGET`, evenly spaced ones represent them.

    They include the first, whose gradient depends on the backward pass of every later layer.
    """
    slices = network.get_parameter_slices()
    backbone_names = [name for name in slices if _is_backbone_parameter(name)]
    array_count = max(int(_count_affordable_samples(network) / MIN_SAMPLE_COUNT), MIN_BACKBONE_ARRAYS)
    if len(backbone_names) <= array_count:
        return slices
    selected_names = backbone_names[:: ceil_div(len(backbone_names), array_count)]
    log.info(f"Checking {len(selected_names)} of the backbone's {len(backbone_names)} arrays, to limit the time")
    return {name: span for name, span in slices.items() if name in selected_names or name not in backbone_names}


def _sample_weight_noise(network: Network, rng: np.random.Generator) -> Array:
    """Return Gaussian noise for `network`, with standard deviation `WEIGHT_NOISE_SCALE` / sqrt(fan_in)."""
    noise = []
    for parameter in network.parameters:
        fan_in = parameter.size // parameter.shape[0]
        noise.append(rng.standard_normal(parameter.size) * WEIGHT_NOISE_SCALE / np.sqrt(fan_in))
    return np.concatenate(noise)


def _compute_central_difference(objective: ObjectiveFunction, weights: Array, index: int, step: float) -> float:
    perturbed = weights.copy()
    perturbed[index] = weights[index] + step
    loss_plus, _ = objective(perturbed)
    perturbed[index] = weights[index] - step
    loss_minus, _ = objective(perturbed)
    return (loss_plus - loss_minus) / (2 * step)
