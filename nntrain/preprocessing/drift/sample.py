"""A bounded, evenly distributed sample of a stream of encoded rows."""

from typing import NamedTuple, Protocol

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset, concatenate_chunks
from nntrain.preprocessing.drift.statistics import RowStatistics
from nntrain.preprocessing.encoder import Encoder

VALUES_PER_DOCUMENT = 500  # the cost of a text or an image, relative to that of a number

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def select_rows(start: int, stop: int, stride: int) -> Array:
    """Return those of the rows from `start` to `stop` that are in a sample of one in each `stride` consecutive rows.

    The offset within a stride is quasi-random, because a fixed one could coincide with a period in the data.
    """
    strata = np.arange(start // stride, ceil_div(stop, stride))
    rows = strata * stride + (strata * _GOLDEN_RATIO % 1 * stride).astype(int)
    return rows[(start <= rows) & (rows < stop)]


class RowSource(Protocol):
    """Rows of which any can be selected as an `ArrayDataset`."""

    def __len__(self) -> int: ...

    def take(self, indices: Array, /) -> ArrayDataset: ...


class SampleLimits(NamedTuple):
    """The capacity of a sample: the rows that have `max_value_count` values, within the two row limits."""

    min_row_count: int
    max_row_count: int
    max_value_count: int


class RowSample:
    """Keeps the `statistics`, category codes and n-grams of between half of `capacity` and about `capacity` rows."""

    def __init__(self, encoder: Encoder, limits: SampleLimits, values_only: bool = False) -> None:
        self.statistics = RowStatistics(encoder, values_only)
        value_count = len(self.statistics.statistics) + len(encoder.schema.categorical_columns)
        if not values_only:
            value_count += VALUES_PER_DOCUMENT * (len(encoder.schema.text_columns) + self.statistics.has_images)
        row_count = limits.max_value_count // max(value_count, 1)
        self.capacity = max(limits.min_row_count, min(limits.max_row_count, row_count))
        self.seen_row_count = 0
        self._stride = 1
        self._chunks: list[ArrayDataset] = []

    def add_rows(self, dataset: RowSource) -> None:
        start = self.seen_row_count
        self.seen_row_count += len(dataset)
        previous_stride = self._stride
        while self.seen_row_count > self._stride * self.capacity:
            self._stride *= 2
        if self._chunks and self._stride > previous_stride:
            kept = self.get_rows()
            self._chunks = [kept.take(select_rows(0, len(kept), self._stride // previous_stride))]
        selected = dataset.take(select_rows(start, self.seen_row_count, self._stride) - start)
        rows = selected.row_indices
        tokens = None if selected.tokens is None or self.statistics.values_only else selected.tokens[rows]
        values = self.statistics.compute_statistics(selected)
        self._chunks.append(
            ArrayDataset(values, selected.category_codes[rows], None, None, np.arange(len(rows)), tokens)
        )

    def get_rows(self) -> ArrayDataset:
        """Return the sampled rows, whose `numeric` array has their statistics."""
        if len(self._chunks) > 1:
            self._chunks = [concatenate_chunks(self._chunks)]
        return self._chunks[0]
