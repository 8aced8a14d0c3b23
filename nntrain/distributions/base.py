"""The interface of predictive distributions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.functions import to_column_major


@dataclass(frozen=True, eq=False)
class Distribution(ABC):
    """An independent distribution for each of several rows. Every array field has the rows on axis 0."""

    def __len__(self) -> int:
        return len(next(iter(self._get_arrays().values())))

    def take(self, rows: Array | slice) -> Self:
        """Return the distributions at the indices or slice `rows`."""
        selected: dict[str, Any] = {name: array[rows] for name, array in self._get_arrays().items()}
        return replace(self, **selected)

    def concatenate(self, others: Sequence[Self]) -> Self:
        """Return the rows of this distribution and of `others`. Mixtures with fewer components are padded."""
        parts = [part._get_arrays() for part in (self, *others)]
        concatenated: dict[str, Any] = {}
        for name in parts[0]:
            width = max(arrays[name].shape[1] for arrays in parts)
            concatenated[name] = np.concatenate([_pad_components(name, arrays[name], width) for arrays in parts])
        return replace(self, **concatenated)

    def get_marginals(self) -> Sequence[Distribution]:
        """Return the marginal distribution of each target. A distribution over several targets overrides this."""
        return [self]

    def iter_observed_targets(self, encoded: Array) -> Iterator[tuple[Array | slice, Any, Array]]:
        """Yield, per target, the rows in which `encoded` is not NaN, and their marginal and (rows, 1) values."""
        for marginal, values in zip(self.get_marginals(), encoded.T, strict=True):
            is_missing = np.isnan(values)
            if is_missing.any():
                rows = np.flatnonzero(~is_missing)
                yield rows, marginal.take(rows), values[rows, None]
            else:
                yield slice(None), marginal, values[:, None]

    @abstractmethod
    def mix(self, others: Sequence[Self], log_weights: Array) -> Self:
        """Return the mixture of this distribution and `others`, which predict the same rows.

        `log_weights` has the shape (1 or rows, 1 + len(others)).
        """

    @abstractmethod
    def calibrate(self, factor: float | Array) -> Self:
        """Return a copy with its temperature or scale multiplied by `factor`, a scalar or a (rows, 1, 1) array.

        A `factor` above 1 lowers confidence.
        """

    def compute_prior_logits(self) -> list[list[float]]:
        """Return, for each independent head, the logits of its mean probabilities over the rows, or [] if numeric."""
        return [[]]

    def add_prior_logits(self, prior_logits: Sequence[Sequence[float]], weights: Array) -> Self:
        """Return a copy whose logits are increased by the (rows, 1) `weights` times `prior_logits`."""
        return self

    @abstractmethod
    def compute_log_density(self, encoded: Array) -> Array:
        """Return the (rows,) joint log density, or log probability, of the (rows, targets) `encoded` targets.

        One of several targets may be NaN, and is then marginalized out.
        """

    def compute_log_likelihood(self, encoded: Array) -> Array:
        """Return the (rows,) log-likelihood of `encoded` in the original target units.

        This is `compute_log_density` minus the log determinant of the Jacobian of the target decoding.
        """
        return self.compute_log_density(encoded)

    @abstractmethod
    def sample(self, count: int, seed: int, first_row: int = 0) -> Array:
        """Draw (rows, count, targets) samples with `seed`, in the original target units or as class indices.

        `first_row` is the index of the first row in its file, so that the samples do not depend on chunk boundaries.
        """

    def _get_arrays(self) -> dict[str, Array]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


@dataclass(frozen=True, eq=False)
class ComponentMixture(Distribution):
    """A mixture whose array fields have the components on axis 1. An ensemble concatenates its members' components."""

    log_weights: Array  # (rows, components)

    def __len__(self) -> int:
        return len(self.log_weights)

    def mix(self, others: Sequence[Self], log_weights: Array) -> Self:
        members = [member._get_arrays() for member in (self, *others)]
        for index, arrays in enumerate(members):
            arrays["log_weights"] = arrays["log_weights"] + log_weights[:, index, None]
        mixed: dict[str, Any] = {
            name: to_column_major(np.concatenate([arrays[name] for arrays in members], axis=1)) for name in members[0]
        }
        return replace(self, **mixed)


def mix_distributions[D: Distribution](members: Sequence[D], weights: Array) -> D:
    """Return the mixture of `members` with the (members,) or (rows, members) `weights`, which are normalized here."""
    first, *others = members
    if not others:
        return first
    weights = np.atleast_2d(weights)
    return first.mix(others, np.log(weights / weights.sum(1, keepdims=True)))


def concatenate_rows[D: Distribution](parts: Sequence[D]) -> D:
    """Return one distribution with the rows of all `parts`."""
    return parts[0].concatenate(parts[1:])


def _pad_components(name: str, array: Array, component_count: int) -> Array:
    """Pad `array`, the field `name`, to `component_count` components with zero-weight copies of its last component."""
    present = array.shape[1]
    if present == component_count:
        return array
    padded = array.take(np.arange(component_count), axis=1, mode="clip")
    if name == "log_weights":
        padded[:, present:] = -np.inf
    return padded
