"""The Hessian of the training objective, its extreme eigenvalues, and the classification of the trained weights.

A Hessian-vector product is the central difference H v = (g(w + epsilon v) - g(w - epsilon v)) / (2 epsilon) in float64,
with every ReLU gate and max-pooling argmax frozen.
"""

from typing import Literal, NamedTuple

import numpy as np

from nntrain.dataset import Array, Dataset
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.network.passes import Objective
from nntrain.optimizers.full_batch import dot
from nntrain.rng import make_rng

FINITE_DIFFERENCE_STEP = 1e-6
MAX_PRODUCT_COUNT = 300  # the maximum number of Hessian-vector products for finding the extreme eigenvalues
BREAKDOWN_TOLERANCE = 1e-9  # a Lanczos residual below this fraction of the diagonal counts as 0
EIGENVALUE_TOLERANCE = 1e-6  # an eigenvalue below this fraction of the spectral norm counts as 0
STATIONARITY_TOLERANCE = 1e-8  # at a stationary point, a gradient step reduces the loss by less than this fraction
MIN_LOSS_SCALE = 1e-3


class Spectrum(NamedTuple):
    """The extreme eigenvalues of a Hessian. Inexact values are Lanczos estimates, which lie within the true range."""

    smallest: float
    largest: float
    is_exact: bool

    @property
    def max_learning_rate(self) -> float | None:
        """The learning rate above which full-batch gradient descent diverges: 2 / `largest`."""
        return 2 / self.largest if self.largest > 0 else None


class Curvature:
    """The Hessian of `loss` on `dataset`, at the current weights of the float64 `network` in inference mode.

    `decays` holds the L2 coefficient of each weight, which is added to the diagonal.
    """

    def __init__(self, network: Network, dataset: Dataset, loss: Loss, decays: Array) -> None:
        self.network = network
        self.weights = network.get_parameter_vector()
        self.decays = decays
        self._objective = Objective(network, dataset, loss, training=False, freeze_gates=True)

    def compute_vector_product(self, vector: Array) -> Array:
        """Return the product of the Hessian and the nonzero `vector`."""
        epsilon = FINITE_DIFFERENCE_STEP / np.sqrt(dot(vector, vector))
        _, gradient_plus = self._objective(self.weights + epsilon * vector)
        _, gradient_minus = self._objective(self.weights - epsilon * vector)
        self.network.set_parameter_vector(self.weights)
        return (gradient_plus - gradient_minus) / (2 * epsilon) + self.decays * vector

    def compute_hessian(self) -> Array:
        """Return the symmetrized (weights, weights) Hessian, computed with one Hessian-vector product per weight."""
        weight_count = len(self.weights)
        matrix = np.empty((weight_count, weight_count))
        for index in range(weight_count):
            basis_vector = np.zeros(weight_count)
            basis_vector[index] = 1
            matrix[index] = self.compute_vector_product(basis_vector)
        return (matrix + matrix.T) / 2

    def compute_spectrum(self, max_product_count: int = MAX_PRODUCT_COUNT) -> Spectrum:
        """Return the extreme eigenvalues: exact if `max_product_count` covers the full Hessian, otherwise estimated."""
        if len(self.weights) <= max_product_count:
            return compute_exact_spectrum(self.compute_hessian())
        return self._run_lanczos(max_product_count)

    def _run_lanczos(self, max_product_count: int) -> Spectrum:
        """Estimate the extreme eigenvalues from the tridiagonal projection of H onto the Krylov subspace v, H v, ...

        Loss of orthogonality only duplicates eigenvalues, so the iteration stores two basis vectors and does not
        reorthogonalize.
        """
        # scipy.sparse.linalg.eigsh cannot replace this loop. It has no limit on the number of products, and omits an
        # eigenvalue that has not converged, which is usual for a smallest eigenvalue near 0. It also stores the basis.
        from scipy.linalg import eigvalsh_tridiagonal

        residual = make_rng(0, "lanczos").standard_normal(len(self.weights))
        residual_norm = np.sqrt(dot(residual, residual))
        previous_vector = np.zeros_like(residual)
        diagonal = []
        off_diagonal = []
        for _ in range(max_product_count):
            vector = residual / residual_norm
            residual = self.compute_vector_product(vector) - residual_norm * previous_vector
            diagonal.append(dot(residual, vector))
            residual = residual - diagonal[-1] * vector
            residual_norm = np.sqrt(dot(residual, residual))
            off_diagonal.append(residual_norm)
            previous_vector = vector
            if residual_norm <= BREAKDOWN_TOLERANCE * max(map(abs, diagonal)):  # the Krylov subspace is invariant
                break
        eigenvalues = eigvalsh_tridiagonal(diagonal, off_diagonal[:-1])
        return Spectrum(float(eigenvalues[0]), float(eigenvalues[-1]), is_exact=False)


def compute_exact_spectrum(matrix: Array) -> Spectrum:
    """Return the exact extreme eigenvalues of the symmetric `matrix`."""
    eigenvalues = np.linalg.eigvalsh(matrix)
    return Spectrum(float(eigenvalues[0]), float(eigenvalues[-1]), is_exact=True)


type PointKind = Literal["minimum", "flat minimum", "saddle", "bowl", "ridge"]
"""The values of `curvature.point` in the output of `inspect --json`."""

POINT_DESCRIPTIONS: dict[PointKind, str] = {
    "minimum": "The weights are at a local minimum: the gradient is zero and the Hessian is positive definite.",
    "flat minimum": "The weights are at a degenerate minimum: the gradient is zero and the Hessian is positive "
    "semidefinite but singular, so the data leaves some combinations of weights undetermined.",
    "saddle": "The weights are at a saddle point: the gradient is zero, but the Hessian has a negative eigenvalue. "
    "A different initialization may reach a lower loss.",
    "bowl": "The weights have not converged: the Hessian has no negative eigenvalue, but the gradient is nonzero, "
    "so more training would reduce the loss on these rows.",
    "ridge": "The weights are not at a stationary point: the gradient is nonzero and the Hessian has a negative "
    "eigenvalue. This is normal after early stopping or mini-batch training, and need not affect predictions.",
}


def classify_point(loss: float, gradient_norm: float, spectrum: Spectrum) -> PointKind:
    """Classify the weights by whether `gradient_norm` is negligible, and by the sign of the smallest eigenvalue."""
    spectral_norm = max(spectrum.largest, -spectrum.smallest)
    is_stationary = gradient_norm**2 <= 2 * spectral_norm * STATIONARITY_TOLERANCE * max(abs(loss), MIN_LOSS_SCALE)
    zero_threshold = EIGENVALUE_TOLERANCE * spectral_norm
    if spectrum.smallest < -zero_threshold:
        return "saddle" if is_stationary else "ridge"
    if not is_stationary:
        return "bowl"
    return "minimum" if spectrum.smallest > zero_threshold else "flat minimum"
