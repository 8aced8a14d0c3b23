"""Copies dataset rows into the columns of a tile, and the results of a tile back into rows."""

import math

import numpy as np

from nntrain.dataset import Array, ArrayDataset, InputSpec, RaggedArray
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import LANES
from nntrain.engine.language import (
    Scalars,
    Strided,
    Vectors,
    allocate_registers,
    cast_like,
    load_masked,
    prefetch,
    splat,
    transpose,
)
from nntrain.engine.ops.elementwise import fill_zeros
from nntrain.engine.ops.lookup import TokenBags
from nntrain.engine.random import GOLDEN_RATIO_32, hash32
from nntrain.engine.tape import Placeholder
from nntrain.layers.tile import Tile
from nntrain.network.network import Network

# The fields of a cursor, the int64 array that holds the loop state of one thread.
STEP = 0  # the index of the current batch
BATCH_START = 1  # the bounds of the current batch in the dataset's `row_indices`
BATCH_STOP = 2
ROUND_OFFSET = 3  # the offset of the current round of tiles from BATCH_START
STOP_STEP = 4  # the batch index at which the loop ends, exclusive
RNG_KEY = 5  # the RNG key of batch 0

PREFETCH_DISTANCE = 64  # in columns


def select_rows(
    cursor: Scalars,
    tile_offset: int,
    dataset_rows: Scalars,
    sample_weights: Strided,
    tile_rows: Scalars,
    tile_weights: Scalars,
    valid_mask: Scalars,
) -> None:
    """Write the row index of each lane to `tile_rows`, and its sample weight / batch size to `tile_weights`.

    Padding lanes repeat the last row of the batch, with weight 0.
    """
    start = cursor[BATCH_START] + cursor[ROUND_OFFSET] + tile_offset
    stop = cursor[BATCH_STOP]
    inverse_batch_size = 1 / (stop - cursor[BATCH_START])
    for n in range(len(tile_rows)):
        row = dataset_rows[min(start + n, stop - 1)]
        mask = int(start + n < stop)
        tile_rows[n] = row
        valid_mask[n] = mask
        tile_weights[n] = sample_weights[row] * inverse_batch_size * mask


def derive_rng_keys(cursor: Scalars, lane_offsets: Vectors, rng_keys: Vectors) -> None:
    """Hash the step and each example's batch index into `rng_keys`, independently of tiling and threading."""
    step_key = hash32(splat(rng_keys, cursor[RNG_KEY] + cursor[STEP] * GOLDEN_RATIO_32))
    for n in range(len(rng_keys)):
        rng_keys[n] = hash32(step_key + lane_offsets[n] + cursor[ROUND_OFFSET])


def gather_numeric(
    numeric: Scalars, rows: Scalars, input_indices: Scalars, shift: Scalars, inverse_scale: Scalars, out: Vectors
) -> None:
    """Compute out[input_indices[i], n] = (numeric[rows[n], i] - shift[i]) * inverse_scale[i]."""
    column_count = len(input_indices)
    for n in range(out.shape[1]):
        for start in range(0, column_count, LANES):
            # Shuffled rows miss the cache. Prefetch along the current rows, and near their end from the next rows.
            prefetch_vector = n
            prefetch_column = start + min(PREFETCH_DISTANCE, column_count)
            if prefetch_column >= column_count:
                prefetch_vector = min(n + 1, out.shape[1] - 1)
                prefetch_column -= column_count
            block = allocate_registers(out, LANES, 1)
            for lane in range(LANES):
                prefetch(numeric, (rows[prefetch_vector * LANES + lane], prefetch_column))
                block[lane, 0] = cast_like(out, load_masked(numeric, rows[n * LANES + lane], start))
            transpose(block)
            for lane in range(LANES):
                i = start + lane
                if i < column_count:
                    out[input_indices[i], n] = (block[lane, 0] - shift[i]) * inverse_scale[i]


def gather_columns(values: Scalars, rows: Scalars, out: Scalars) -> None:
    """Set out[i, n] = values[rows[n], i]. Targets and category codes have few columns, so the loop is scalar."""
    for i in range(len(out)):
        for n in range(len(rows)):
            out[i, n] = values[rows[n], i]


def encode_one_hot(category_codes: Scalars, rows: Scalars, offsets: Scalars, sizes: Scalars, out: Scalars) -> None:
    """One-hot encode column c of `category_codes` in the sizes[c] rows of `out` from offsets[c], which must be zeroed.

    A category unseen in training is encoded as all zeros.
    """
    for n in range(len(rows)):
        for column in range(len(sizes)):
            code = category_codes[rows[n], column]
            if 0 <= code < sizes[column]:
                out[offsets[column] + code, n] = 1


def scatter_outputs(values: Scalars, value_indices: Scalars, cursor: Scalars, tile_offset: int, out: Strided) -> None:
    """Set out[start + n, i] = values[value_indices[i], n] for each valid lane n of the tile at row `start`."""
    start = cursor[BATCH_START] + cursor[ROUND_OFFSET] + tile_offset
    valid_count = min(values.shape[1], cursor[BATCH_STOP] - start)
    for i in range(len(value_indices)):
        index = value_indices[i]
        for n in range(valid_count):
            out[start + n, i] = values[index, n]


class BatchSource:
    """Placeholders for the arrays of an `ArrayDataset`, so that one recorded tape can run on any dataset."""

    def __init__(self, network: Network, dtype: np.dtype) -> None:
        self.network = network
        self.input_spec = network.input_spec
        self.numeric_count = math.prod(self.input_spec.shape)
        self.target_count = 0  # set by `BatchLoader.load_targets`
        self.numeric = Placeholder(dtype, 2)
        self.column_features = Placeholder(network.dtype, 2)
        self.category_codes = Placeholder(np.int32, 2)
        self.targets = Placeholder(np.float64, 2)
        self.log_exposures = Placeholder(np.float64, 2)
        self.row_indices = Placeholder(np.int64, 1)
        self.sample_weights = Placeholder(np.float64, 1)
        self._token_indices = Placeholder(np.int32, 1)
        self._token_weights = Placeholder(np.float32, 1)
        self._token_offsets = Placeholder(np.int64, 1)
        self._unit_weights = np.ones(0)
        # The network input of each numeric column. Datasets store images channels-last, and layers channels-first.
        self.input_indices = np.arange(self.numeric_count)
        if len(network.input_shape) == 3:
            self.input_indices = self.input_indices.reshape(network.input_shape).transpose(1, 2, 0).flatten()

    def allocate_column_inputs(self, width: int) -> Array | None:
        """Return the `Tile.column_inputs` of a tile of `width` lanes."""
        if self.input_spec.columns is None:
            return None
        return allocate_aligned_zeros((*self.network.table_shape, width), self.network.dtype)

    def allocate_token_bags(self, width: int) -> TokenBags:
        """Return the `Tile.token_bags` of a tile of `width` lanes, whose rows `BatchLoader` selects."""
        column_count = len(self.input_spec.table_spec.vocabulary_sizes)
        rows = allocate_aligned_zeros((width,), np.int64)
        return TokenBags(self._token_indices, self._token_weights, self._token_offsets, column_count, rows)

    def bind_dataset(self, dataset: ArrayDataset, sample_weights: Array | None) -> None:
        """Bind the placeholders to `dataset`, after validating shapes and indices, which kernels do not check."""
        row_count = len(dataset.numeric)
        if sample_weights is None:
            if len(self._unit_weights) != row_count:
                self._unit_weights = np.broadcast_to(1.0, row_count)
            sample_weights = self._unit_weights
        shapes = (dataset.numeric.shape, dataset.category_codes.shape, sample_weights.shape)
        expected = ((row_count, self.numeric_count), (row_count, len(self.network.category_widths)), (row_count,))
        if shapes != expected:
            raise ValueError(f"numeric, category_codes and sample_weights must have shapes {expected}, got {shapes}")
        if dataset.row_indices.view(np.uint64).max() >= row_count:  # as unsigned, a negative index is also too large
            raise ValueError(
                f"row_indices must be in range({row_count}), "
                f"got {dataset.row_indices.min()} to {dataset.row_indices.max()}"
            )
        if self.target_count:
            if dataset.targets is None or dataset.targets.shape != (row_count, self.target_count):
                target_shape = None if dataset.targets is None else dataset.targets.shape
                raise ValueError(f"targets must have shape {(row_count, self.target_count)}, got {target_shape}")
            self.targets.bind(dataset.targets)
        if columns := self.input_spec.columns:
            self._bind_column_features(dataset.column_features, (row_count, *columns.shape))
        if self.input_spec.table_spec.vocabulary_sizes:
            self._bind_tokens(dataset.tokens, row_count)
        self.numeric.bind(dataset.numeric)
        self.category_codes.bind(dataset.category_codes)
        if self.input_spec.has_exposure:
            log_exposures = dataset.log_exposures
            self.log_exposures.bind(np.zeros((row_count, 1)) if log_exposures is None else log_exposures)
        self.row_indices.bind(np.ascontiguousarray(dataset.row_indices))
        self.sample_weights.bind(sample_weights)

    def _bind_column_features(self, features: Array | None, shape: tuple[int, ...]) -> None:
        if features is None or features.shape != shape:
            raise ValueError(f"column_features must have shape {shape}, got {getattr(features, 'shape', None)}")
        self.column_features.bind(features.astype(self.network.dtype, copy=False))

    def _bind_tokens(self, tokens: RaggedArray | None, row_count: int) -> None:
        shape = None if tokens is None else (len(tokens), tokens.column_count)
        expected = (row_count, len(self.input_spec.table_spec.vocabulary_sizes))
        if tokens is None or shape != expected:
            raise ValueError(f"tokens must have shape {expected}, got {shape}")
        self._token_indices.bind(tokens.values["index"])
        self._token_weights.bind(tokens.values["weight"])
        self._token_offsets.bind(tokens.offsets)


class BatchLoader:
    """Records the data transfers of `tile`, whose examples start at `tile_offset` in the current round of tiles."""

    def __init__(self, source: BatchSource, tile: Tile, cursor: Array, tile_offset: int) -> None:
        self.source = source
        self.tile = tile
        self.cursor = cursor
        self.tile_offset = tile_offset
        self.row_indices = tile.token_bags.rows
        self.sample_weights = tile.allocate_buffer()  # divided by the batch size
        tile.record(
            select_rows,
            cursor,
            tile_offset,
            source.row_indices,
            source.sample_weights,
            self.row_indices,
            self.sample_weights,
            tile.valid_mask,
        )
        if source.input_spec.has_exposure:
            tile.record(gather_columns, source.log_exposures, self.row_indices, tile.log_exposures[None])
        if tile.training:
            lane_offsets = np.arange(tile_offset, tile_offset + tile.width, dtype=np.uint32)
            tile.record(derive_rng_keys, cursor, lane_offsets, tile.rng_keys)

    def load_inputs(self) -> Array:
        """Record the loading of scaled numeric inputs and one-hot categories, and return the input buffer.

        The inputs of an embedded column are zeros, and its codes are loaded into `tile.category_codes`. The table
        columns beside an image are loaded into `tile.column_inputs`.
        """
        source = self.source
        spec = source.input_spec
        inputs = self.tile.allocate_buffer(*source.network.input_shape)
        table_inputs = inputs.reshape(-1, self.tile.width)
        self._load_numeric(source.numeric, spec, source.input_indices, table_inputs)
        if spec.columns and self.tile.column_inputs is not None:
            table_inputs = self.tile.column_inputs
            self._load_numeric(source.column_features, spec.columns, np.arange(spec.columns.shape[0]), table_inputs)
        self.load_categories(table_inputs)
        return inputs

    def _load_numeric(self, numeric: Placeholder, spec: InputSpec, input_indices: Array, out: Array) -> None:
        if len(input_indices):
            shift = np.full(spec.shape, 0 if spec.shift is None else spec.shift, out.dtype).ravel()
            inverse_scale = np.full(spec.shape, 1 if spec.scale is None else 1 / spec.scale, out.dtype).ravel()
            self.tile.record(gather_numeric, numeric, self.row_indices, input_indices, shift, inverse_scale, out)

    def load_categories(self, out: Array) -> None:
        """Record the loading of any one-hot categories into the rows of `out` that follow the numeric inputs."""
        source = self.source
        spec = source.input_spec.table_spec
        if not spec.cardinalities:
            return
        network = source.network
        tile = self.tile
        offsets = np.cumsum([math.prod(spec.shape), *network.category_widths])
        sizes = np.array(spec.cardinalities)
        sizes[list(network.embedding_tables)] = 0
        tile.record(fill_zeros, out[offsets[0] :].ravel())
        tile.record(encode_one_hot, source.category_codes, self.row_indices, offsets, sizes, out)
        if network.reads_category_codes:
            tile.record(gather_columns, source.category_codes, self.row_indices, tile.category_codes)

    def load_targets(self, target_count: int) -> Array:
        """Record the loading of `target_count` target columns, and return the target buffer."""
        self.source.target_count = target_count
        targets = self.tile.allocate_buffer(target_count)
        self.tile.record(gather_columns, self.source.targets, self.row_indices, targets)
        return targets

    def store_outputs(self, values: Array, out: Placeholder, value_indices: Array | None = None) -> None:
        """Record a copy of each example's `values` to its row of `out`, which must have one row per dataset row.

        `value_indices` selects and orders the columns of `out` from the flattened `values`.
        """
        flat_values = values.reshape(-1, self.tile.width)
        if value_indices is None:
            value_indices = np.arange(len(flat_values))
        self.tile.record(scatter_outputs, flat_values, value_indices, self.cursor, self.tile_offset, out)
