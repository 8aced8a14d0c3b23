"""Target encodings, which map parsed labels and numbers to the values that a head's loss reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from nntrain.dataset import Array
from nntrain.distributions.functions import zero_missing_targets
from nntrain.stored_format import TargetsState

type TargetScaling = Literal["standardize", "scale", "none"]
"""The scaling of numeric targets that a head requires: zero mean and unit variance, unit variance only, or none."""

type ByTarget[T] = T | tuple[T, ...]
"""One value for all targets, or a tuple with one for each."""

MIN_NORM = 1e-30


def expand_by_target(value: ByTarget[Any], target_count: int) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,) * target_count


def convert_labels(labels: Sequence[str], dtype: str) -> Array:
    """Parse `labels` to an array of `dtype`, or of strings if `dtype` is empty."""
    if dtype == "bool":
        return np.array([label.lower() == "true" for label in labels])
    return np.array(labels, object).astype(dtype or object)


def find_missing_targets(values: Array) -> Array:
    """Return the mask of the parsed `values` that are missing: NaN in a float array, and -1 in an integer array."""
    return np.isnan(values) if values.dtype.kind == "f" else values < 0


@dataclass(frozen=True)
class Targets(ABC):
    """The encoding of the target columns `names`. A dataset's `targets` array has one encoded column per name."""

    names: tuple[str, ...]

    @property
    def output_count(self) -> int:
        """The number of predicted means or probabilities."""
        return len(self.names)

    @cached_property
    def by_target(self) -> Sequence[Any]:
        """The encoding of each target by itself."""
        return [self] if len(self.names) == 1 else [self._select_target(index) for index in range(len(self.names))]

    @abstractmethod
    def _select_target(self, index: int) -> Targets: ...

    @abstractmethod
    def encode(self, values: Array) -> Array:
        """Convert the parsed (rows, targets) `values` to float64 training targets.

        A missing value becomes NaN. That of a single target becomes 0, because no split includes its row.
        """

    def _mark_missing(self, encoded: Array, values: Array) -> Array:
        """Return `encoded`, in which each of several targets is set to NaN where the parsed `values` are missing."""
        if len(self.names) > 1:
            encoded[find_missing_targets(values)] = np.nan
        return encoded

    @abstractmethod
    def decode(self, encoded: Array) -> Array:
        """Apply the inverse of `encode` to the (..., targets) array `encoded`."""

    @abstractmethod
    def format_columns(self, values: Array) -> list[Array]:
        """Convert the parsed (rows, targets) `values` to one output column per target."""

    def has_same_outputs(self, other: Targets) -> bool:
        """Return whether an output layer that was trained for `other` is compatible with these targets."""
        return type(other) is type(self) and other.names == self.names

    def transfer_scaling(self, source: Targets, scaling: ByTarget[TargetScaling]) -> Targets:
        """Return `source` if its scaling is valid for these targets, which were fitted with `scaling`, or else self."""
        return self

    def find_invalid_values(self, values: Array) -> Array | None:
        """Return a mask of the parsed `values` that cannot be encoded, or None if every value can."""
        return None

    def compute_explained_squares(self, centered_inputs: Array, encoded: Array) -> Array:
        """Return the sum of squares of each column of `centered_inputs` that the `encoded` targets explain."""
        observed_counts = np.maximum(np.count_nonzero(~np.isnan(encoded), axis=0), 1)
        centered = np.nan_to_num(encoded - np.nansum(encoded, 0) / observed_counts)
        directions = centered / np.maximum(np.linalg.norm(centered, axis=0), MIN_NORM)
        return np.square(np.einsum("nt,ni->ti", directions, centered_inputs)).mean(0)

    def state_dict(self) -> TargetsState:
        """Return the fitted parameters of the encoding. Names and classes are stored with the schema."""
        return {"shift": None, "scale": None, "log": False}


@dataclass(frozen=True)
class NumericTargets(Targets):
    """encoded = (value - shift) / scale, where value is the logarithm of the raw target if `log` is set."""

    shift: Array
    scale: Array
    log: bool = False
    unscaled_stds: Array | None = None  # of targets that are not scaled

    @property
    def stds(self) -> Array:
        """The approximate standard deviation of each target, in its original units."""
        if self.unscaled_stds is not None:
            return self.unscaled_stds
        return self.scale * np.exp(self.shift) if self.log else self.scale

    def _select_target(self, index: int) -> Targets:
        stds = None if self.unscaled_stds is None else self.unscaled_stds[[index]]
        return NumericTargets((self.names[index],), self.shift[[index]], self.scale[[index]], self.log, stds)

    def encode(self, values: Array) -> Array:
        transformed = values = values.astype(float)
        if self.log:
            with np.errstate(invalid="ignore", divide="ignore"):
                transformed = np.log(values)
        return self._mark_missing(np.nan_to_num((transformed - self.shift) / self.scale, copy=False), values)

    def decode(self, encoded: Array) -> Array:
        values = encoded * self.scale + self.shift
        return np.exp(values) if self.log else values

    def decode_amounts(self, encoded: Array) -> Array:
        """Return `decode` for targets without `log`, such that a value of 0 is exactly 0."""
        return (encoded + self.shift / self.scale) * self.scale

    def format_columns(self, values: Array) -> list[Array]:
        return list(values.T)

    def compute_log_jacobian(self, encoded: Array) -> Array:
        """Return the log determinant of the Jacobian of `decode` at the (rows, targets) `encoded` values."""
        terms = np.log(self.scale) + (encoded * self.scale + self.shift if self.log else 0.0)
        return zero_missing_targets(terms, encoded).sum(-1)

    def transfer_scaling(self, source: Targets, scaling: ByTarget[TargetScaling]) -> Targets:
        if scaling == "none" or not isinstance(source, NumericTargets):
            return self
        if source.shift.any() and not self.shift.any():  # a shift would make non-negative targets negative
            return self
        return source if self.names == source.names and self.log == source.log else self

    def find_invalid_values(self, values: Array) -> Array | None:
        return values <= 0 if self.log else None

    def state_dict(self) -> TargetsState:
        state: TargetsState = {"shift": self.shift, "scale": self.scale, "log": self.log}
        return state if self.unscaled_stds is None else {**state, "stds": self.unscaled_stds}


@dataclass(frozen=True)
class CategoricalTargets(Targets):
    """Each target is encoded as an index into its labels, which are `classes[target_index]`."""

    classes: tuple[tuple[str, ...], ...]
    label_dtypes: tuple[str, ...] = ()  # for `convert_labels`, by target. By default all labels are strings
    positive_index: int = 1  # of the positive one of two classes. Only for a single target can it be 0

    @cached_property
    def typed_classes(self) -> list[Array]:
        """The `classes` of each target in the type of the training data."""
        return [convert_labels(*pair) for pair in zip_longest(self.classes, self.label_dtypes, fillvalue="")]

    def _select_target(self, index: int) -> Targets:
        return ClassTargets((self.names[index],), (self.classes[index],), self.label_dtypes[index : index + 1])

    def encode(self, values: Array) -> Array:
        return self._mark_missing(np.fmax(values, 0).astype(float), values)

    def decode(self, encoded: Array) -> Array:
        return encoded

    def has_same_outputs(self, other: Targets) -> bool:
        return isinstance(other, CategoricalTargets) and other.classes == self.classes

    def format_columns(self, values: Array) -> list[Array]:
        indices = np.nan_to_num(values, nan=-1).astype(np.intp)
        return [np.array([*labels, ""], object)[indices[:, target]] for target, labels in enumerate(self.classes)]

    def state_dict(self) -> TargetsState:
        state = super().state_dict()
        return state if self.positive_index else {**state, "positive": self.positive_index}


class ClassTargets(CategoricalTargets):
    """One target with two or more classes."""

    @property
    def output_count(self) -> int:
        return len(self.classes[0])

    def compute_explained_squares(self, centered_inputs: Array, encoded: Array) -> Array:
        """Return the between-class sum of squares of each column of `centered_inputs`."""
        _, class_indices, counts = np.unique(encoded[:, 0], return_inverse=True, return_counts=True)
        sorted_inputs = centered_inputs[np.argsort(class_indices, kind="stable")]
        class_sums = np.add.reduceat(sorted_inputs, np.cumsum(counts) - counts)
        return (np.square(class_sums) / counts[:, None]).sum(0)


class MultiLabelTargets(CategoricalTargets):
    """Several targets with two classes each."""


@dataclass(frozen=True)
class MixedTargets(Targets):
    """Several targets that do not share one encoding. `parts` has that of each."""

    parts: tuple[Targets, ...]

    @classmethod
    def from_parts(cls, parts: Sequence[Targets]) -> MixedTargets:
        return cls(tuple(part.names[0] for part in parts), tuple(parts))

    @property
    def output_count(self) -> int:
        return sum(part.output_count for part in self.parts)

    def _select_target(self, index: int) -> Targets:
        return self.parts[index]

    def _iter_columns(self, values: Array) -> Iterator[tuple[Targets, Array]]:
        """Yield each of `parts` with its (..., 1) column of the (..., targets) `values`."""
        return zip(self.parts, np.split(values, len(self.parts), axis=-1), strict=True)

    def encode(self, values: Array) -> Array:
        encoded = np.hstack([part.encode(column) for part, column in self._iter_columns(values)])
        return self._mark_missing(encoded, values)

    def decode(self, encoded: Array) -> Array:
        return np.concatenate([part.decode(column) for part, column in self._iter_columns(encoded)], axis=-1)

    def format_columns(self, values: Array) -> list[Array]:
        return [part.format_columns(column)[0] for part, column in self._iter_columns(values)]

    def has_same_outputs(self, other: Targets) -> bool:
        pairs = zip(self.parts, other.by_target, strict=False)
        return other.names == self.names and all(part.has_same_outputs(other_part) for part, other_part in pairs)

    def transfer_scaling(self, source: Targets, scaling: ByTarget[TargetScaling]) -> Targets:
        sources = dict(zip(source.names, source.by_target, strict=True))
        parts = [
            part.transfer_scaling(sources.get(part.names[0], part), part_scaling)
            for part, part_scaling in zip(self.parts, expand_by_target(scaling, len(self.parts)), strict=True)
        ]
        return self.from_parts(parts)

    def find_invalid_values(self, values: Array) -> Array:
        masks = [part.find_invalid_values(column) for part, column in self._iter_columns(values)]
        return np.hstack([np.zeros((len(values), 1), bool) if mask is None else mask for mask in masks])

    def compute_explained_squares(self, centered_inputs: Array, encoded: Array) -> Array:
        squares = np.zeros(centered_inputs.shape[1])
        for part, column in self._iter_columns(encoded):
            if len(rows := np.flatnonzero(~np.isnan(column))):
                inputs = centered_inputs[rows]
                squares += part.compute_explained_squares(inputs - inputs.mean(0), column[rows])
        return squares / len(self.parts)

    def state_dict(self) -> TargetsState:
        return {**super().state_dict(), "parts": [part.state_dict() for part in self.parts]}
