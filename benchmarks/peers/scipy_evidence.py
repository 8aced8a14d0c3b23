"""Maximize the evidence of a regression network with one tanh layer, in float64 with NumPy and SciPy.

The derivatives are written by hand, which for so small a network is faster than automatic differentiation.
"""

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize

ITERATIONS_PER_ROUND = 40
HISTORY_SIZE = 20


def maximize_evidence(inputs: np.ndarray, targets: np.ndarray, unit_count: int, round_count: int) -> np.ndarray:
    """Alternate L-BFGS with MacKay's updates of the precisions of each layer and of the noise. Return the weights."""
    row_count = len(inputs)
    inputs = np.column_stack([(inputs - inputs.mean(0)) / inputs.std(0), np.ones(row_count)])
    targets = (targets - targets.mean()) / targets.std()
    hidden_size = inputs.shape[1] * unit_count
    groups = np.repeat([0, 1], [hidden_size, unit_count + 1])
    weights = np.random.default_rng(0).normal(0, 0.3, len(groups))
    alphas = np.full(2, 0.1)
    beta = 1.0

    def compute_forward(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the hidden activations, the output's derivatives by their preactivations, and the residuals."""
        hidden = np.tanh(inputs @ weights[:hidden_size].reshape(-1, unit_count))
        output_weight = weights[hidden_size:-1]
        return hidden, (1 - hidden * hidden) * output_weight, hidden @ output_weight + weights[-1] - targets

    def compute_loss(weights: np.ndarray, decays: np.ndarray) -> tuple[float, np.ndarray]:
        hidden, derivatives, residuals = compute_forward(weights)
        d_hidden_weight = (inputs.T * residuals) @ derivatives
        gradient = np.concatenate([d_hidden_weight.ravel(), residuals @ hidden, [residuals.sum()]])
        return (residuals @ residuals + decays @ weights**2) / 2, gradient + decays * weights

    options = {"maxiter": ITERATIONS_PER_ROUND, "maxcor": HISTORY_SIZE, "ftol": 1e-10, "gtol": 1e-10}
    for _ in range(round_count):
        decays = alphas[groups] / beta
        weights = minimize(compute_loss, weights, (decays,), method="L-BFGS-B", jac=True, options=options).x
        hidden, derivatives, residuals = compute_forward(weights)
        hidden_jacobian = (inputs[:, :, None] * derivatives[:, None]).reshape(row_count, -1)
        jacobian = np.column_stack([hidden_jacobian, hidden, np.ones(row_count)])
        covariance, _ = lapack.dpotri(cholesky(beta * (jacobian.T @ jacobian) + np.diag(alphas[groups])))
        gammas = np.bincount(groups, 1 - alphas[groups] * covariance.diagonal())
        alphas = gammas / np.bincount(groups, weights**2)
        beta = (row_count - gammas.sum()) / (residuals @ residuals)
    return weights
