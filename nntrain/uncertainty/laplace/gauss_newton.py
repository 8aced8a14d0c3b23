"""Two representations of the Gauss-Newton matrices G_t, and the inverse of A = diag(alpha) + sum_t beta_t G_t.

There is one G_t for each noise precision beta_t: one for each numeric target, or a single one for a head without noise.
"""

from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.uncertainty.laplace.linearization import Linearization
from nntrain.uncertainty.laplace.posterior import Covariance

RELATIVE_JITTER = 1e-13
MAX_DIRECT_INVERSE_SIZE = 64


class PrecisionInverse(NamedTuple):
    covariance: Covariance  # A^-1
    weight_gammas: Array  # (weights,) 1 - alpha_i (A^-1)_ii
    target_gammas: Array  # (betas,) beta_t trace(G_t A^-1), which has the same sum as `weight_gammas`
    log_determinant_ratio: float  # log(det A / det diag(alpha))


class DenseGaussNewton:
    """Stores each (weights, weights) matrix G_t, for datasets where rows x logits exceeds the weight count."""

    def __init__(self, linearization: Linearization, beta_count: int) -> None:
        self.matrices = np.zeros((beta_count, linearization.weight_count, linearization.weight_count))
        for root_index, root in linearization.iter_curvature_roots():
            self.matrices[root_index % beta_count] += root.T @ root

    def compute_quadratic_forms(self, indices: Array, values: Array) -> Array:
        """Return v^T G_t v for each t, where the sparse vector v has `values` at `indices`."""
        return self.matrices[:, indices[:, None], indices] @ values @ values

    def invert_precision(self, alphas: Array, betas: Array) -> PrecisionInverse:
        prior_stds = alphas**-0.5
        whitened = np.tensordot(betas, self.matrices, 1) * prior_stds * prior_stds[:, None]
        inverse_cholesky, log_determinant = _compute_inverse_cholesky(whitened)
        weight_gammas = np.maximum(1 - np.square(inverse_cholesky).sum(0), 0)
        factor = inverse_cholesky * prior_stds
        if len(betas) == 1:
            target_gammas = weight_gammas.sum(keepdims=True)
        else:
            target_gammas = betas * np.tensordot(self.matrices, factor.T @ factor)
        return PrecisionInverse(Covariance(factor), weight_gammas, target_gammas, log_determinant)


class LowRankGaussNewton:
    """Stores R, where sum_t G_t = R^T R. By the Woodbury identity, only the smaller matrix I + R R^T is factorized."""

    def __init__(self, linearization: Linearization, beta_count: int) -> None:
        roots = list(linearization.iter_curvature_roots())
        self.root = np.vstack([root for _, root in roots])
        self.beta_indices = np.concatenate([np.full(len(root), root_index % beta_count) for root_index, root in roots])

    def compute_quadratic_forms(self, indices: Array, values: Array) -> Array:
        """Return v^T G_t v for each t, where the sparse vector v has `values` at `indices`."""
        return np.bincount(self.beta_indices, np.square(self.root[:, indices] @ values))

    def invert_precision(self, alphas: Array, betas: Array) -> PrecisionInverse:
        prior_stds = alphas**-0.5
        whitened = np.sqrt(betas)[self.beta_indices, None] * self.root * prior_stds
        inverse_cholesky, log_determinant = _compute_inverse_cholesky(whitened @ whitened.T)
        factor = inverse_cholesky @ whitened
        weight_gammas = np.square(factor).sum(0)
        target_gammas = np.bincount(self.beta_indices, 1 - np.square(inverse_cholesky).sum(0))
        covariance = Covariance(factor * prior_stds, 1 / alphas)
        return PrecisionInverse(covariance, weight_gammas, target_gammas, log_determinant)


def build_gauss_newton(linearization: Linearization, beta_count: int) -> DenseGaussNewton | LowRankGaussNewton:
    """Return the representation that factorizes the smaller matrix."""
    max_rank = len(linearization.dataset) * linearization.network.head.logit_count
    if max_rank <= linearization.weight_count:
        return LowRankGaussNewton(linearization, beta_count)
    return DenseGaussNewton(linearization, beta_count)


def _compute_inverse_cholesky(matrix: Array) -> tuple[Array, float]:
    """Return L^-1 and log det(L L^T), where L L^T = I + `matrix`."""
    # For a nearly exact fit, the rounding error of a large entry can exceed the 1 that keeps the sum positive definite.
    lower = np.linalg.cholesky(matrix + np.diag(1 + RELATIVE_JITTER * matrix.diagonal()))
    log_determinant = 2 * float(np.log(lower.diagonal()).sum())
    _invert_lower_triangular(lower)
    return lower, log_determinant


def _invert_lower_triangular(lower: Array) -> None:
    """Invert the lower triangular matrix `lower` in place, by recursion on 2 x 2 blocks."""
    # SciPy has this as `dtrtri`, but importing scipy.linalg adds 0.17 s, or 15%, to a fit of 100 rows.
    if len(lower) <= MAX_DIRECT_INVERSE_SIZE:
        lower[:] = np.linalg.inv(lower.T).T
        return
    half = len(lower) // 2
    top_left = lower[:half, :half]
    bottom_left = lower[half:, :half]
    bottom_right = lower[half:, half:]
    _invert_lower_triangular(top_left)
    _invert_lower_triangular(bottom_right)
    bottom_left[:] = -(bottom_right @ bottom_left @ top_left)
