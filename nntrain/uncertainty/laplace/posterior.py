"""The Gaussian posterior over the weights, and its predictive distribution (Bishop, sections 5.7.1 and 5.7.3)."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from nntrain.concurrency import Synchronized
from nntrain.dataset import Array, ArrayDataset
from nntrain.distributions.base import Distribution
from nntrain.heads.laplace import LaplaceSupport
from nntrain.network.gradients import WeightGradients
from nntrain.network.network import Network
from nntrain.stored_format import CovarianceState, PosteriorState
from nntrain.uncertainty.laplace.linearization import iter_batches
from nntrain.uncertainty.laplace.priors import Precisions, Priors


class Covariance(NamedTuple):
    """The matrix F^T F, or diag(prior_variances) - F^T F if `prior_variances` is set.

    The second form is a low-rank update, in which F needs only one row for each training row and logit.
    """

    factor: Array  # F, of shape (rank, weights)
    prior_variances: Array | None = None

    def scale_by(self, multiplier: float) -> Covariance:
        return Covariance(
            self.factor * multiplier**0.5, None if self.prior_variances is None else self.prior_variances * multiplier
        )

    def compute_quadratic_form(self, gradients: Array) -> Array:
        """Return the (rows,) values g^T C g of this covariance C, for each row g of the (rows, weights) `gradients`."""
        square_sums = np.square(gradients @ self.factor.T).sum(1)
        if self.prior_variances is None:
            return square_sums
        return np.maximum(np.square(gradients) @ self.prior_variances - square_sums, 0)

    def state_dict(self) -> CovarianceState:
        return {"factor": self.factor, "prior": self.prior_variances}

    @classmethod
    def from_state_dict(cls, state: CovarianceState) -> Self:
        return cls(state["factor"], state["prior"])


@dataclass
class Posterior:
    """A Gaussian distribution over the weights of `network`, whose logits are linearized in the weights."""

    network: Network
    priors: Priors
    precisions: Precisions
    gammas: Array  # (weights,) how well the data determines each weight, from 0 to 1
    saliencies: Array  # (priors.input_group_count,) the increase in the loss if an input's weights were set to 0
    log_evidence: float
    covariance: Covariance

    @property
    def laplace_support(self) -> LaplaceSupport:
        support = self.network.head.laplace
        if support is None:
            raise ValueError(f"a {self.network.head.title} does not support the Laplace approximation")
        return support

    @property
    def residual_degrees_of_freedom(self) -> float:
        """The effective rows minus the effective parameters of one numeric target, and at least 1."""
        return max(self.precisions.effective_row_count - float(self.gammas.sum()) / len(self.precisions.noise), 1.0)

    @cached_property
    def _weight_gradients(self) -> Synchronized[Array]:
        return Synchronized(partial(WeightGradients, self.network))

    def predict_distribution(self, dataset: ArrayDataset, logits: Array, noise: Array | None) -> Distribution:
        """Return the distribution for the `logits` of `dataset`, marginalized over the weights.

        The variance of a logit adds to the noise variance of a numeric target, or shrinks the log odds of a class.
        """
        logits = logits.astype(np.float64)
        directions = self.laplace_support.iter_variance_directions(logits)
        variances = np.stack([self.compute_variance(dataset, direction) for direction in directions], 1)
        return self.network.head.predict_distribution(
            *self.laplace_support.add_logit_variance(logits, noise, variances)
        )

    def compute_variance(self, dataset: ArrayDataset, direction: Array) -> Array:
        """Return the (rows,) posterior variance of sum(direction * logits), for a (rows, logits) `direction`."""
        variances = np.empty(len(dataset))
        start = 0
        for batch in iter_batches(dataset, len(self.network.storage_indices)):
            stop = start + len(batch)
            gradients = self._weight_gradients(batch, direction[start:stop])
            variances[start:stop] = self.covariance.compute_quadratic_form(gradients)
            start = stop
        return variances

    def state_dict(self) -> PosteriorState:
        return {
            "relevance": bool(self.priors.input_group_count),
            "determined": self.gammas,
            "saliencies": self.saliencies,
            "log_evidence": self.log_evidence,
            "precisions": self.precisions.state_dict(),
            "covariance": self.covariance.state_dict(),
        }

    @classmethod
    def from_state_dict(cls, state: PosteriorState, network: Network) -> Self:
        posterior = cls(
            network,
            Priors.from_network(network, state["relevance"]),
            Precisions.from_state_dict(state["precisions"]),
            state["determined"],
            state["saliencies"],
            state["log_evidence"],
            Covariance.from_state_dict(state["covariance"]),
        )
        posterior._check_shapes()
        return posterior

    def _check_shapes(self) -> None:
        """Combine the per-weight arrays once, so that NumPy raises on loading if their shapes do not match."""
        alphas = self.priors.expand_per_weight(self.precisions.groups)
        self.covariance.compute_quadratic_form(alphas[None] * self.gammas)
