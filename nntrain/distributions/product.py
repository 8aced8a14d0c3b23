"""The joint distribution of targets that are independent given the inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.base import Distribution, concatenate_rows

SEED_BITS = 64  # a run's seed is smaller, so the streams of different targets never coincide


@dataclass(frozen=True, eq=False)
class ProductDistribution(Distribution):
    """The product of one distribution per target. A mixture of products is mixed target by target."""

    marginals: Sequence[Distribution]

    def __len__(self) -> int:
        return len(self.marginals[0])

    def get_marginals(self) -> Sequence[Distribution]:
        return self.marginals

    def take(self, rows: Array | slice) -> Self:
        return type(self)([marginal.take(rows) for marginal in self.marginals])

    def concatenate(self, others: Sequence[Self]) -> Self:
        by_target = zip(*(part.marginals for part in (self, *others)), strict=True)
        return type(self)([concatenate_rows(marginals) for marginals in by_target])

    def mix(self, others: Sequence[Self], log_weights: Array) -> Self:
        by_target = zip(*(member.marginals for member in (self, *others)), strict=True)
        return type(self)([first.mix(rest, log_weights) for first, *rest in by_target])

    def calibrate(self, factor: float | Array) -> Self:
        """Calibrate each target. `factor` is a scalar, or has the shape (targets,) or (rows, 1, 1 or targets)."""
        factors = np.broadcast_to(factor, (*np.shape(factor)[:-1], len(self.marginals)))
        by_target = factors.tolist() if factors.ndim == 1 else np.split(factors, len(self.marginals), axis=2)
        return type(self)([marginal.calibrate(part) for marginal, part in zip(self.marginals, by_target, strict=True)])

    def compute_prior_logits(self) -> list[list[float]]:
        return [marginal.compute_prior_logits()[0] for marginal in self.marginals]

    def add_prior_logits(self, prior_logits: Sequence[Sequence[float]], weights: Array) -> Self:
        pairs = zip(self.marginals, prior_logits, strict=True)
        return type(self)([marginal.add_prior_logits([logits], weights) for marginal, logits in pairs])

    def compute_log_density(self, encoded: Array) -> Array:
        return self.sum_over_targets(lambda _, marginal, values: marginal.compute_log_density(values), encoded)

    def compute_log_likelihood(self, encoded: Array) -> Array:
        return self.sum_over_targets(lambda _, marginal, values: marginal.compute_log_likelihood(values), encoded)

    def sample(self, count: int, seed: int, first_row: int = 0) -> Array:
        samples = [
            marginal.sample(count, seed + (index << SEED_BITS), first_row)
            for index, marginal in enumerate(self.marginals)
        ]
        return np.concatenate(samples, axis=2)

    def sum_over_targets(self, function: Callable[[int, Any, Array], Array], encoded: Array) -> Array:
        """Return the (rows,) sums of function(target index, marginal, values) over the targets that each row has."""
        sums = np.zeros(len(encoded))
        for index, (rows, marginal, values) in enumerate(self.iter_observed_targets(encoded)):
            if len(values):
                sums[rows] += function(index, marginal, values)
        return sums
