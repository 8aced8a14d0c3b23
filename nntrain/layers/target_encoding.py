"""Target and frequency encoding of categories, and of pairs of them.

An embedding needs several rows to learn one vector, whereas the mean target of a category is informative from its first
row. The statistics come from the network's own training rows. Each of those rows is encoded with the statistics of the
other folds, because the network would otherwise learn to read a row's target from its features.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrain.dataset import Array, ArrayDataset, Dataset, find_unique
from nntrain.engine.language import Scalars
from nntrain.engine.ops.elementwise import copy_array
from nntrain.engine.ops.search import search_sorted
from nntrain.errors import ConfigError
from nntrain.layers.base import Backward, Layer, Shape
from nntrain.layers.tile import Tile
from nntrain.rng import make_rng

if TYPE_CHECKING:
    from nntrain.heads.targets import Targets

FOLD_COUNT = 10
PRIOR_ROWS = 2  # shrinks the mean target of a rare key toward the overall mean
MAX_TARGET_STDS = 5
COUNT_SCALE = 0.5  # of the logarithm of a count, so that it has about the scale of the other features
CODE_BITS = 31  # a key is the codes of two columns, packed into one integer


class EncodedColumn(NamedTuple):
    """A numeric feature or a categorical column, by its `position` among those."""

    position: int
    is_numeric: bool


def compute_codes(
    inputs: Scalars,
    category_codes: Scalars,
    columns: Scalars,
    edges: Scalars,
    edge_offsets: Scalars,
    indices: Scalars,
    codes: Scalars,
) -> None:
    """Set `codes` to 1 + the category of each of `columns`, or to 1 + the number of its edges up to a number.

    `edges` has one row. `indices` is a buffer with the shape of `inputs`.
    """
    for i in range(len(columns)):
        position = columns[i, 0]
        start = edge_offsets[i]
        stop = edge_offsets[i + 1]
        if columns[i, 1]:
            search_sorted(edges, 0, start, stop, inputs, position, indices)
            for n in range(codes.shape[1]):
                index = indices[position, n]
                codes[i, n] = 1 + index - start + (index < stop and edges[0, index] <= inputs[position, n])
        else:
            for n in range(codes.shape[1]):
                codes[i, n] = 1 + category_codes[position, n]


def look_up_statistics(
    codes: Scalars,
    pairs: Scalars,
    keys: Scalars,
    key_offsets: Scalars,
    statistics: Scalars,
    queries: Scalars,
    rows: Scalars,
    out: Scalars,
) -> None:
    """Write to out[k] the `statistics` of the key of each pair of `codes`, or zeros if it is not in `keys`.

    `keys` and the buffers `queries` and `rows` each have one row.
    """
    for k in range(len(pairs)):
        for n in range(codes.shape[1]):
            queries[0, n] = (codes[pairs[k, 0], n] << CODE_BITS) + codes[pairs[k, 1], n]
        search_sorted(keys, 0, key_offsets[k], key_offsets[k + 1], queries, 0, rows)
        for unit in range(out.shape[1]):
            for n in range(codes.shape[1]):
                out[k, unit, n] = statistics[rows[0, n], unit] * (keys[0, rows[0, n]] == queries[0, n])


def gather_rows(features: Scalars, rows: Scalars, out: Scalars) -> None:
    """Set out[:, n] = features[rows[n]]. The gradient check copies its rows, so an index may be out of range."""
    for n in range(len(rows)):
        row = min(rows[n], len(features) - 1)
        for unit in range(len(out)):
            out[unit, n] = features[row, unit]


class TargetEncoding(Layer):
    """Appends `unit_count` mean targets and a log count for each of `columns`, and with `has_pairs` for each pair.

    The numeric features must be the first inputs. Each distinct training value of one is a category, which also takes
    the nearest unseen values. A key that no training row has is encoded as zeros.
    """

    reads_category_codes = True

    def __init__(
        self, name: str, input_shape: Shape, columns: Sequence[EncodedColumn], has_pairs: bool, unit_count: int
    ) -> None:
        self.name = name
        self.columns = np.array(columns, np.int64)
        singles = [(index, index) for index in range(len(columns))]
        self.pairs = np.array([*singles, *(combinations(range(len(columns)), 2) if has_pairs else ())], np.int64)
        self.width = unit_count + 1
        self.shape = (input_shape[0] + len(self.pairs) * self.width,)
        self.buffers = {
            f"{name}.edges": np.zeros(1),
            f"{name}.edge_offsets": np.zeros(len(columns) + 1, np.int64),
            f"{name}.keys": np.full(len(self.pairs), -1, np.int64),
            f"{name}.key_offsets": np.arange(len(self.pairs) + 1),
            f"{name}.statistics": np.zeros((len(self.pairs), self.width), np.float32),
        }
        self._cross_fitted: Array | None = None  # the features of each row of the training dataset's arrays

    def initialize_from_data(self, storage: Array, dataset: Dataset, targets: Targets) -> None:
        if not isinstance(dataset, ArrayDataset):
            cause = "`target_encoding` requires training data that fits in memory"
            raise ConfigError(cause, ("model", "layers"), hint="remove it, or train on fewer rows")
        rows = dataset.row_indices
        assert dataset.targets is not None
        weights = np.ones(len(rows)) if dataset.weights is None else dataset.weights[rows]
        values = _standardize_targets(dataset.targets[rows], targets, self.width - 1)
        terms = np.column_stack([values, np.ones(len(rows))]) * (weights / weights.mean())[:, None]
        codes, edges = zip(*(_encode_column(dataset, EncodedColumn(*column)) for column in self.columns), strict=True)
        folds = make_rng(0, "folds").integers(FOLD_COUNT, size=len(rows))
        self._cross_fitted = np.zeros((len(dataset.numeric), len(self.pairs), self.width), np.float32)
        keys = []
        statistics = []
        for index, (first, second) in enumerate(self.pairs):
            distinct, inverse = np.unique((codes[first] << CODE_BITS) + codes[second], return_inverse=True)
            sums = _sum_by_group(terms, inverse)
            cells = inverse * FOLD_COUNT + folds
            self._cross_fitted[rows, index] = _compute_statistics(sums[inverse] - _sum_by_group(terms, cells)[cells])
            keys.append(distinct)
            statistics.append(_compute_statistics(sums))
        arrays = {
            "edges": np.concatenate([*edges, [np.inf]]),
            "edge_offsets": np.cumsum([0, *map(len, edges)]),
            "keys": np.concatenate(keys),
            "key_offsets": np.cumsum([0, *map(len, keys)]),
            "statistics": np.concatenate(statistics, dtype=np.float32),
        }
        self.buffers = {f"{self.name}.{name}": array for name, array in arrays.items()}

    def load_buffers(self, buffers: Mapping[str, Array]) -> None:
        edges, edge_offsets, keys, key_offsets, statistics = buffers.values()  # kernels do not check their indices
        for offsets, count, values, min_step in (
            (edge_offsets, len(self.columns), edges, 0),
            (key_offsets, len(self.pairs), keys, 1),
        ):
            is_ascending = offsets.shape == (count + 1,) and np.diff(offsets).min() >= min_step
            if not is_ascending or offsets[0] != 0 or offsets[-1] > len(values):
                raise ValueError(f"the offsets of {self.name} do not match its tables")
        if statistics.shape != (len(keys), self.width):
            raise ValueError(f"{self.name}.statistics must have shape {(len(keys), self.width)}")
        super().load_buffers(buffers)

    def forward(self, tile: Tile, inputs: Array) -> tuple[Array, Backward]:
        outputs = tile.allocate_buffer(*self.shape)
        features = outputs[len(inputs) :]
        tile.record(copy_array, inputs.reshape(1, 1, -1), outputs[: len(inputs)].reshape(1, 1, -1))
        if tile.training and self._cross_fitted is not None:
            tile.record(gather_rows, self._cross_fitted.reshape(-1, len(features)), tile.token_bags.rows, features)
        else:
            self._record_lookup(tile, inputs, features)

        def backward(d_outputs: Array, d_inputs: Array | None) -> None:
            if d_inputs is not None:  # the features are piecewise constant
                tile.record(copy_array, d_outputs[: len(inputs)].reshape(1, 1, -1), d_inputs.reshape(1, 1, -1))

        return outputs, backward

    def _record_lookup(self, tile: Tile, inputs: Array, features: Array) -> None:
        edges, edge_offsets, keys, key_offsets, statistics = self.buffers.values()
        codes = np.zeros((len(self.columns), tile.width), np.int64)
        indices = np.zeros(inputs.shape, np.int64)
        queries, rows = np.zeros((2, 1, tile.width), np.int64)
        out = features.reshape(-1, self.width, tile.width)
        tile.record(compute_codes, inputs, tile.category_codes, self.columns, edges[None], edge_offsets, indices, codes)
        tile.record(look_up_statistics, codes, self.pairs, keys[None], key_offsets, statistics, queries, rows, out)


def _encode_column(dataset: ArrayDataset, column: EncodedColumn) -> tuple[Array, Array]:
    """Return the result of `compute_codes` for `column`, and the edges between its values if it is numeric."""
    if not column.is_numeric:
        return 1 + dataset.category_codes[dataset.row_indices, column.position].astype(np.int64), np.empty(0)
    values = dataset.numeric[dataset.row_indices, column.position].astype(float)
    distinct = find_unique(values)
    edges = (distinct[1:] + distinct[:-1]) / 2
    return 1 + np.searchsorted(edges, values, "right"), edges


def _standardize_targets(encoded: Array, targets: Targets, unit_count: int) -> Array:
    """Return (rows, unit_count) standardized numeric targets, or indicators of the most frequent classes."""
    columns = []
    for target, values in zip(targets.by_target, encoded.T, strict=True):
        if target.output_count <= 2:
            columns.append(values)
            continue
        counts = np.bincount(values[~np.isnan(values)].astype(np.intp), minlength=target.output_count)
        labels = np.argsort(-counts, kind="stable")[: min(unit_count, len(counts) - 1)]
        columns += [np.where(np.isnan(values), np.nan, values == label) for label in labels]
    standardized = np.zeros((len(encoded), unit_count))
    for unit, values in enumerate(columns[:unit_count]):
        is_observed = ~np.isnan(values)
        if is_observed.any() and (std := values[is_observed].std()):
            standardized[is_observed, unit] = (values[is_observed] - values[is_observed].mean()) / std
    is_indicator = [len(find_unique(column)) <= 3 for column in standardized.T]
    return np.where(is_indicator, standardized, standardized.clip(-MAX_TARGET_STDS, MAX_TARGET_STDS))


def _sum_by_group(terms: Array, groups: Array) -> Array:
    return np.column_stack([np.bincount(groups, column) for column in terms.T])


def _compute_statistics(sums: Array) -> Array:
    """Convert (keys, targets + 1) weighted sums, of which the last is the count, to shrunken means and log counts."""
    counts = np.maximum(sums[:, -1:], 0)
    return np.hstack([sums[:, :-1] / (counts + PRIOR_ROWS), COUNT_SCALE * np.log1p(counts)])
