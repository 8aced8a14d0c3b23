"""Distributions over classes and over several binary labels. Probabilities are stored as logs, and never clipped."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.base import ComponentMixture, Distribution
from nntrain.distributions.functions import (
    argmax_rows,
    log_sigmoid,
    log_softmax,
    logsumexp,
    sample_categorical,
    sample_uniform_rows,
    to_column_major,
    zero_missing_targets,
)

_BINARY_SIGNS = np.array([-1.0, 1.0])


class DiscreteDistribution(Distribution):
    """A distribution over the classes of one or several targets."""

    @abstractmethod
    def get_marginals(self) -> list[Categorical]:
        """Return the marginal distribution of each target."""

    @abstractmethod
    def compute_probabilities(self) -> Array:
        """Return (rows, classes) probabilities, or (rows, labels) positive-class probabilities if multi-label."""

    @abstractmethod
    def get_binary_problems(self, encoded: Array, positive_index: int = 1) -> tuple[Array, Array]:
        """Return the (rows, problems) probabilities and boolean outcomes of the one-vs-rest problems for `encoded`."""


@dataclass(frozen=True, eq=False)
class Categorical(DiscreteDistribution):
    log_probabilities: Array  # (rows, classes)

    @classmethod
    def from_logits(cls, logits: Array) -> Self:
        """Build a distribution from `logits`: (rows, classes) softmax logits, or (rows, 1) positive-class log odds."""
        logits = to_column_major(logits)
        if logits.shape[1] == 1:
            return cls(log_sigmoid(logits.T * _BINARY_SIGNS[:, None]).T)
        return cls(log_softmax(logits))

    def __len__(self) -> int:
        return len(self.log_probabilities)

    def mix(self, others: Sequence[Self], log_weights: Array) -> Self:
        by_member = np.stack([member.log_probabilities.T for member in (self, *others)], axis=1).T
        return type(self)(logsumexp(by_member + log_weights[:, :, None]))

    def calibrate(self, factor: float | Array) -> Self:
        """Apply temperature scaling with the temperature `factor`. The most probable class does not change."""
        return type(self)(log_softmax(self.log_probabilities / np.reshape(factor, (-1, 1))))

    def compute_prior_logits(self) -> list[list[float]]:
        return [(logsumexp(self.log_probabilities.T) - np.log(len(self))).tolist()]

    def add_prior_logits(self, prior_logits: Sequence[Sequence[float]], weights: Array) -> Self:
        return type(self)(log_softmax(self.log_probabilities + weights * prior_logits[0]))

    def compute_log_density(self, encoded: Array) -> Array:
        return self.log_probabilities[np.arange(len(self)), encoded[:, 0].astype(np.intp)]

    def sample(self, count: int, seed: int, first_row: int = 0) -> Array:
        uniforms = sample_uniform_rows(seed, first_row, (len(self), count))
        return sample_categorical(self.log_probabilities, uniforms)[:, :, None]

    def get_marginals(self) -> list[Categorical]:
        return [self]

    def compute_probabilities(self) -> Array:
        return np.exp(self.log_probabilities)

    def get_binary_problems(self, encoded: Array, positive_index: int = 1) -> tuple[Array, Array]:
        """Return a one-vs-rest problem per class, or only that of the class `positive_index` for a binary target."""
        class_count = self.log_probabilities.shape[1]
        classes = slice(positive_index, positive_index + 1) if class_count == 2 else slice(None)
        return np.exp(self.log_probabilities[:, classes]), encoded == np.arange(class_count)[classes]

    def predict_classes(self, threshold: float | None = None, positive_index: int = 1) -> Array:
        """Return the (rows,) argmax classes or, with `threshold`, `positive_index` where its probability reaches it.

        With more than two classes, `threshold` is ignored.
        """
        if threshold is None or self.log_probabilities.shape[1] > 2:
            return argmax_rows(self.log_probabilities)
        is_positive = self.compute_probabilities()[:, positive_index] >= threshold
        return (is_positive == positive_index).astype(np.intp)


@dataclass(frozen=True, eq=False)
class BernoulliMixture(ComponentMixture, DiscreteDistribution):
    """A mixture of multivariate Bernoulli distributions. The labels are independent within each component."""

    logits: Array  # (rows, components, labels)

    @classmethod
    def from_logits(cls, logits: Array) -> Self:
        """Build a single-component mixture from `logits`, the (rows, labels) log odds of independent labels."""
        return cls(np.zeros((len(logits), 1)), to_column_major(logits)[:, None])

    def calibrate(self, factor: float | Array) -> Self:
        return replace(self, logits=self.logits / factor)

    def compute_prior_logits(self) -> list[list[float]]:
        by_label = (marginal.compute_prior_logits()[0] for marginal in self.get_marginals())
        return [[positive - negative for negative, positive in by_label]]

    def add_prior_logits(self, prior_logits: Sequence[Sequence[float]], weights: Array) -> Self:
        return replace(self, logits=self.logits + (weights * prior_logits[0])[:, None])

    def compute_log_density(self, encoded: Array) -> Array:
        labels = encoded[:, None]
        terms = zero_missing_targets(log_sigmoid(self.logits * (2 * labels - 1)), labels)
        return logsumexp(self.log_weights + terms.sum(2))

    def sample(self, count: int, seed: int, first_row: int = 0) -> Array:
        uniforms = sample_uniform_rows(seed, first_row, (len(self), count, 1 + self.logits.shape[2]))
        components = sample_categorical(self.log_weights, uniforms[:, :, 0])
        _, probabilities = self.get_components()
        return (uniforms[:, :, 1:] < probabilities[np.arange(len(self))[:, None], components]).astype(np.intp)

    def get_marginals(self) -> list[Categorical]:
        return [
            Categorical(logsumexp(self.log_weights[:, :, None] + log_sigmoid(logits[:, :, None] * _BINARY_SIGNS)))
            for logits in np.moveaxis(self.logits, 2, 0)
        ]

    def compute_probabilities(self) -> Array:
        return np.stack([marginal.compute_probabilities()[:, 1] for marginal in self.get_marginals()], 1)

    def get_binary_problems(self, encoded: Array, positive_index: int = 1) -> tuple[Array, Array]:
        return self.compute_probabilities(), encoded == 1

    def get_components(self) -> tuple[Array, Array]:
        """Return the (rows, components) weights and the (rows, components, labels) positive-class probabilities."""
        return np.exp(self.log_weights), np.exp(log_sigmoid(self.logits))
