"""Compute an ensemble's predictive distribution in PyTorch, from the weights of nntrain's dense ReLU networks.

The quantile and mode solvers run a fixed number of iterations, without a convergence test.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

CHUNK_SIZE = 8192  # rows
MODE_CHUNK_SIZE = 512  # rows
NOISE_STD = 0.7
NEWTON_ITERATIONS = 4
MEAN_SHIFT_ITERATIONS = 100


def build_predictor(member_weights: Sequence[Mapping[str, np.ndarray]], output_type: str) -> Callable[..., object]:
    """Return a function that maps standardized inputs (rows, features) to the predictions for `output_type`."""

    def stack_members(parameter_name: str) -> Tensor:
        return torch.tensor(np.stack([weights[parameter_name] for weights in member_weights]))

    layer_names = [name.removesuffix(".weight") for name in member_weights[0] if name.endswith(".weight")]
    layers = [(stack_members(f"{name}.weight"), stack_members(f"{name}.bias")) for name in layer_names]

    def compute_logits(inputs: Tensor) -> Tensor:
        """Return float64 logits of shape (members, outputs, rows)."""
        hidden = inputs.T.expand(len(member_weights), -1, -1)
        for index, (weight, bias) in enumerate(layers):
            hidden = torch.baddbmm(bias[:, :, None], weight, hidden.relu_() if index > 0 else hidden)
        return hidden.double()

    @torch.inference_mode()
    def predict_rows(inputs: np.ndarray, quantiles: Sequence[float] = ()) -> object:
        chunks = torch.from_numpy(inputs).split(CHUNK_SIZE)
        return [_summarize_distribution(compute_logits(chunk), output_type, quantiles) for chunk in chunks]

    return predict_rows


def _summarize_distribution(logits: Tensor, output_type: str, quantiles: Sequence[float]) -> list[Tensor]:
    if output_type == "softmax":
        probabilities = (logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()).mean(0)
        return [probabilities, probabilities.max(0).indices]
    if output_type == "mixture":
        return [_find_mode(chunk) for chunk in logits.split(MODE_CHUNK_SIZE, -1)]
    mean = logits.mean(0)
    std = ((logits - mean).square().mean(0) + NOISE_STD**2).sqrt()
    summaries = [mean, std]
    for level in quantiles:
        gaussian_quantile = mean + std * torch.special.ndtri(torch.tensor(level))
        summaries.append(_find_quantile(logits, gaussian_quantile, level))
    return summaries


def _find_quantile(means: Tensor, estimate: Tensor, level: float) -> Tensor:
    """Refine `estimate` by Newton's method toward the `level` quantile of equally weighted Gaussians at `means`."""
    for _ in range(NEWTON_ITERATIONS):
        z_scores = (estimate - means) / NOISE_STD
        density = (-0.5 * z_scores**2).exp().mean(0) / (NOISE_STD * (2 * np.pi) ** 0.5)
        estimate = estimate - (torch.special.ndtr(z_scores).mean(0) - level) / density
    return estimate


def _find_mode(logits: Tensor) -> Tensor:
    """Return the highest mode of the Gaussian mixture in `logits`, by mean shift from each component's mean."""
    mixing_logits, means, log_stds = logits.unflatten(1, (-1, 3)).unbind(2)
    log_peak_densities, means, precisions = (
        tensor.flatten(0, 1)[:, None]
        for tensor in (mixing_logits.log_softmax(1) - log_stds, means, (-2 * log_stds).exp())
    )
    candidates = means[:, 0]
    for _ in range(MEAN_SHIFT_ITERATIONS):
        densities = (log_peak_densities - 0.5 * precisions * (candidates - means) ** 2).exp_()
        weights = densities * precisions
        candidates = (weights * means).sum(0) / weights.sum(0)
    return candidates.gather(0, densities.sum(0).argmax(0, keepdim=True))
