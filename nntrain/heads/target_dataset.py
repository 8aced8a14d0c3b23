"""A view of a dataset with several targets, which has one target and only the rows in which it is observed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, iter_weighted_targets, select_target_rows


@dataclass(frozen=True, eq=False)
class TargetDataset:
    """`select_target_rows` for any `Dataset`."""

    dataset: Dataset
    target_index: int

    @cached_property
    def indices(self) -> Array:
        """The index in `dataset` of each row."""
        values = [encoded[:, self.target_index] for encoded, _ in iter_weighted_targets(self.dataset)]
        return np.flatnonzero(~np.isnan(np.concatenate([[], *values])))

    def __len__(self) -> int:
        return len(self.indices)

    def iter_chunks(self, shuffle_rng: np.random.Generator | None = None) -> Iterator[ArrayDataset]:
        chunks = (select_target_rows(chunk, self.target_index) for chunk in self.dataset.iter_chunks(shuffle_rng))
        return filter(len, chunks)

    def take(self, indices: Array) -> TargetDataset:
        return TargetDataset(self.dataset.take(self.indices[indices]), self.target_index)
