"""The Poisson head, for counts whose variance equals their mean."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.non_negative import CountMixture
from nntrain.distributions.special import compute_incomplete_gamma, compute_log_poisson, evaluate_elementwise
from nntrain.engine.language import Scalars, Vectors, exp, splat
from nntrain.heads.log_link import LogLinkHead
from nntrain.layers.tile import Tile

if TYPE_CHECKING:
    from nntrain.export.graph import Value


def compute_poisson_loss(logits: Vectors, targets: Vectors, losses: Vectors, d_logits: Vectors) -> None:
    """E = sum(mean - t log(mean) + log t!) with mean = e^a, so that dE/da = mean - t."""
    for n in range(len(losses)):
        loss = splat(logits, 0)
        for target in range(len(targets)):
            mean = exp(logits[target, n])
            loss -= compute_log_poisson(targets[target, n], mean)
            d_logits[target, n] = mean - targets[target, n]
        losses[n] = loss


def evaluate_poisson_log_mass(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are the count and the mean."""
    for n in range(len(out)):
        out[n] = compute_log_poisson(arguments[0, n], arguments[1, n])


def evaluate_poisson_cdf(arguments: Vectors, coefficients: Scalars, out: Vectors) -> None:
    """The arguments are the count k and the mean. The CDF is 1 - P(k + 1, mean), with the incomplete gamma function."""
    for n in range(len(out)):
        out[n] = 1 - compute_incomplete_gamma(arguments[0, n] + 1, arguments[1, n], coefficients)


@dataclass(frozen=True, eq=False)
class PoissonMixture(CountMixture):
    def evaluate_log_density(self, values: Array) -> Array:
        return evaluate_elementwise(evaluate_poisson_log_mass, values, self.means)

    def evaluate_cdf(self, values: Array) -> Array:
        return evaluate_elementwise(evaluate_poisson_cdf, values, self.means)

    def calibrate(self, factor: float | Array) -> Self:
        """Return `self`, as the mean determines the variance."""
        return self


class PoissonHead(LogLinkHead):
    title = "Poisson output"
    has_dispersion = False
    power = 1.0

    def record_loss(self, tile: Tile, logits: Array, targets: Array, losses: Array, d_logits: Array) -> None:
        tile.record(compute_poisson_loss, logits, targets, losses, d_logits)

    def compute_variances(self, means: Any, dispersions: Any) -> Any:
        return means

    def build_distribution(self, log_weights: Array, means: Array, stds: Array) -> PoissonMixture:
        return PoissonMixture(log_weights, self.targets, means, np.sqrt(means), self.power)

    def calibrate_onnx_stds(self, means: Value, stds: Value, factor: Value) -> Value:
        return means**0.5
