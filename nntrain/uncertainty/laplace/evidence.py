"""MacKay's evidence (Bishop, section 5.7): the marginal likelihood of the training targets.

Each group of weights has a Gaussian prior with precision alpha, and each numeric target has Gaussian noise with
precision beta. The Laplace approximation of the posterior is a Gaussian at the trained weights, with the precision
matrix A = diag(alpha) + beta G, where G is the Gauss-Newton matrix summed over rows. The data determines the fraction
gamma_i = 1 - alpha_i (A^-1)_ii of weight i. With gamma the sum of the gamma_i, the evidence is maximal where

    alpha = gamma / sum(w^2) for each group,    beta = (rows - gamma) / sum((y - t)^2) for each target.
"""

from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array
from nntrain.uncertainty.laplace.gauss_newton import PrecisionInverse, build_gauss_newton
from nntrain.uncertainty.laplace.linearization import Linearization
from nntrain.uncertainty.laplace.moderation import choose_covariance_scale
from nntrain.uncertainty.laplace.posterior import Posterior
from nntrain.uncertainty.laplace.priors import Precisions, Priors

MIN_WEIGHT_DECAY = 1e-12
MAX_WEIGHT_DECAY = 1e3  # effectively prunes a group
MAX_NOISE_PRECISION = 1e10  # keeps the density of an exact fit finite
MIN_DEGREES_OF_FREEDOM = 1e-3
MIN_SQUARE_SUM = 1e-200
MAX_FIXED_POINT_ITERATIONS = 60
GRADIENT_TOLERANCE_PER_ROW = 1e-7


class LaplaceApproximation(NamedTuple):
    """The Gaussian posterior for one choice of `precisions`."""

    precisions: Precisions
    inverse: PrecisionInverse

    @property
    def effective_parameter_count(self) -> float:
        return float(self.inverse.weight_gammas.sum())


class Evidence:
    """The evidence at the network's current weights, as a function of the precisions."""

    def __init__(self, linearization: Linearization, priors: Priors) -> None:
        head = linearization.network.head
        self.linearization = linearization
        self.priors = priors
        self.has_noise = head.needs_noise
        self.weights = linearization.network.get_parameter_vector()
        self.weight_square_sums = priors.sum_by_group(self.weights**2)
        beta_count = head.logit_count if self.has_noise else 1
        residual_square_sums = np.zeros(beta_count)
        sample_weight_square_sum = 0.0
        for batch, logits, sample_weights in linearization.iter_batches():
            sample_weight_square_sum += float(sample_weights @ sample_weights)
            if self.has_noise:
                residual_square_sums += sample_weights @ (head.compute_means(logits) - batch.targets) ** 2
        row_count = len(linearization.dataset)
        # Kish's effective sample size, as a fraction of the row count. The sample weights have a mean of 1.
        self._effective_fraction = row_count / sample_weight_square_sum
        self.effective_row_count = row_count * self._effective_fraction
        self.residual_square_sums = residual_square_sums * self._effective_fraction
        self._gauss_newton = build_gauss_newton(linearization, beta_count)

    def approximate_posterior(self, precisions: Precisions) -> LaplaceApproximation:
        alphas = self.priors.expand_per_weight(precisions.groups)
        betas = precisions.noise * self._effective_fraction
        return LaplaceApproximation(precisions, self._gauss_newton.invert_precision(alphas, betas))

    def compute_log_evidence(self, approximation: LaplaceApproximation) -> float:
        """Return log p(targets | w) - sum(alpha w^2) / 2 - log(det A / det diag(alpha)) / 2."""
        head = self.linearization.network.head
        precisions = approximation.precisions
        log_likelihood = 0.0
        for batch, logits, sample_weights in self.linearization.iter_batches():
            assert batch.targets is not None
            log_likelihood += sample_weights @ head.compute_log_likelihoods(
                logits, batch.targets, precisions.noise**-0.5
            )
        penalty = self.priors.expand_per_weight(precisions.groups) @ self.weights**2
        complexity = (penalty + approximation.inverse.log_determinant_ratio) / 2
        return float(self._effective_fraction * log_likelihood - complexity)

    def rescale_precisions(self, precisions: Precisions) -> Precisions:
        """Multiply all `precisions` by the factor that maximizes the evidence.

        Training depends only on the ratios alpha / beta, which do not change.
        """
        factor = 1.0
        if self.has_noise:
            degrees_of_freedom = len(precisions.noise) * max(self.effective_row_count - 1, 1)
            square_sum = precisions.groups @ self.weight_square_sums + precisions.noise @ self.residual_square_sums
            max_factor = MAX_NOISE_PRECISION / precisions.noise.max()
            factor = min(degrees_of_freedom / max(square_sum, MIN_SQUARE_SUM), max_factor)
        return Precisions(precisions.groups * factor, precisions.noise * factor, self.effective_row_count)

    def reestimate_precisions(self, approximation: LaplaceApproximation) -> Precisions:
        """Apply MacKay's fixed-point update to the precisions of `approximation`."""
        precisions, inverse = approximation
        if self.has_noise:
            degrees_of_freedom = np.maximum(self.effective_row_count - inverse.target_gammas, MIN_DEGREES_OF_FREEDOM)
            betas = degrees_of_freedom / np.maximum(self.residual_square_sums, MIN_SQUARE_SUM)
            precisions = precisions._replace(noise=np.minimum(betas, MAX_NOISE_PRECISION))
        alphas = self.priors.sum_by_group(inverse.weight_gammas) / np.maximum(self.weight_square_sums, MIN_SQUARE_SUM)
        is_used = (alphas > 0) & (self.weight_square_sums > MIN_SQUARE_SUM)
        alphas = np.where(is_used, alphas, np.inf)  # prune a group that is zero, or that does not affect the loss
        scale = precisions.decay_scale
        return precisions._replace(groups=np.clip(alphas, MIN_WEIGHT_DECAY * scale, MAX_WEIGHT_DECAY * scale))

    def compute_gradient_norm(self, current: Precisions, reestimated: Precisions) -> float:
        """Return the infinity norm of the log evidence's gradient with respect to the log precisions, at `current`."""
        alpha_terms = (reestimated.groups - current.groups) * self.weight_square_sums
        beta_terms = (reestimated.noise - current.noise) * self.residual_square_sums
        return float(np.abs(np.append(alpha_terms, beta_terms)).max()) / 2

    def fit_posterior(self) -> Posterior:
        """Return the posterior for the precisions that maximize the evidence at the current weights."""
        approximation = self._optimize_precisions()
        precisions, inverse = approximation
        posterior = Posterior(
            self.linearization.network,
            self.priors,
            precisions,
            inverse.weight_gammas,
            self._compute_saliencies(precisions),
            self.compute_log_evidence(approximation),
            inverse.covariance,
        )
        if not self.has_noise:
            posterior.covariance = inverse.covariance.scale_by(choose_covariance_scale(posterior, self.linearization))
        return posterior

    def _optimize_precisions(self) -> LaplaceApproximation:
        """Find the unique maximum of the log evidence, which is concave in the log precisions for fixed weights.

        The undamped update can oscillate, so each step moves 2/3 of the way to the re-estimate, in log space.
        """
        initial = Precisions(
            np.ones_like(self.weight_square_sums), np.ones_like(self.residual_square_sums), self.effective_row_count
        )
        current = self.rescale_precisions(initial)
        for _ in range(MAX_FIXED_POINT_ITERATIONS):
            approximation = self.approximate_posterior(current)
            reestimated = self.reestimate_precisions(approximation)
            if self.compute_gradient_norm(current, reestimated) < GRADIENT_TOLERANCE_PER_ROW * self.effective_row_count:
                break
            alphas = np.cbrt(current.groups) * np.cbrt(reestimated.groups) ** 2
            betas = np.cbrt(current.noise) * np.cbrt(reestimated.noise) ** 2
            current = Precisions(alphas, betas, self.effective_row_count)
        return approximation

    def _compute_saliencies(self, precisions: Precisions) -> Array:
        """Return w^T (beta G) w for the weights w of each input group."""
        saliencies = []
        for group_index in range(self.priors.input_group_count):
            indices = np.flatnonzero(self.priors.group_indices == group_index)
            quadratic_forms = self._gauss_newton.compute_quadratic_forms(indices, self.weights[indices])
            saliencies.append(quadratic_forms @ precisions.noise)
        return np.array(saliencies)
