"""Prediction from unscaled features, which the engine's threads validate and scale while they load each tile."""

from collections.abc import Callable

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.engine.host import LANES
from nntrain.engine.language import (
    Scalars,
    Vector,
    Vectors,
    allocate_registers,
    cast_like,
    inline,
    load_masked,
    prefetch,
    to_bitmask,
    transpose,
    where,
)
from nntrain.engine.tape import Placeholder
from nntrain.network.batch_loader import BatchLoader
from nntrain.network.passes import Predictor

LOWER_BOUND, UPPER_BOUND, SHIFT, INVERSE_SCALE = range(4)
"""The rows of the float64 `parameters` of the kernels, which have one column per feature."""

ALL_LANES = (1 << LANES) - 1
PREFETCH_COLUMNS = 8


@inline
def store_scaled(values: Vector, parameters: Scalars, feature: int, n: int, out: Vectors) -> int:
    """Set out[feature, n] = (values - shift) * inverse_scale, and return the bitmask of the lanes within the bounds."""
    exact = cast_like(parameters, values)
    out[feature, n] = cast_like(out, (exact - parameters[SHIFT, feature]) * parameters[INVERSE_SCALE, feature])
    return to_bitmask((exact >= parameters[LOWER_BOUND, feature]) & (exact <= parameters[UPPER_BOUND, feature]))


def scale_rows(features: Scalars, rows: Scalars, parameters: Scalars, has_anomaly: Scalars, out: Vectors) -> None:
    """Scale the `rows` of the (rows, features) `features` into the lanes of `out`."""
    valid_lanes = ALL_LANES
    feature_count = features.shape[1]
    for n in range(out.shape[1]):
        for start in range(0, feature_count, LANES):
            block = allocate_registers(features, LANES, 1)
            for lane in range(LANES):
                row = rows[n * LANES + lane]
                prefetch(features, (row + LANES, start))
                block[lane, 0] = load_masked(features, row, start)
            transpose(block)
            for lane in range(LANES):
                if start + lane < feature_count:
                    valid_lanes &= store_scaled(block[lane, 0], parameters, start + lane, n, out)
    if valid_lanes != ALL_LANES:
        has_anomaly[0] = 1


def scale_columns(
    features: Scalars, rows: Scalars, valid_mask: Vectors, parameters: Scalars, has_anomaly: Scalars, out: Vectors
) -> None:
    """Scale the consecutive `rows` of the (features, rows) `features` into the lanes of `out`."""
    valid_lanes = ALL_LANES
    for feature in range(len(features)):
        for n in range(out.shape[1]):
            row = rows[n * LANES]
            prefetch(features, (feature + PREFETCH_COLUMNS, row))
            values = where(valid_mask[n] > 0, load_masked(features, feature, row), features[feature, row])
            valid_lanes &= store_scaled(values, parameters, feature, n, out)
    if valid_lanes != ALL_LANES:
        has_anomaly[0] = 1


class UnscaledPredictor:
    """Maps unscaled features to the outputs of a `Predictor`, without a scaled copy of them.

    `create_predictor(record_inputs)` returns the predictor for one dtype and memory layout of the features.
    """

    def __init__(
        self, create_predictor: Callable[[Callable[[BatchLoader], Array]], Predictor], parameters: Array
    ) -> None:
        self._create_predictor = create_predictor
        self._parameters = parameters
        self._predictors: dict[tuple[np.dtype, bool], tuple[_FeatureLoader, Predictor]] = {}

    def __call__(self, features: Array, category_codes: Array) -> Array | None:
        """Return the outputs for the (rows, features) `features`, which must be floats with a contiguous axis.

        Return None if a value is NaN or outside its bounds.
        """
        is_column_major = features.strides[1] != features.itemsize
        key = features.dtype, is_column_major
        if key not in self._predictors:
            loader = _FeatureLoader(*key, self._parameters)
            self._predictors[key] = loader, self._create_predictor(loader.record_inputs)
        loader, predictor = self._predictors[key]
        unread = np.broadcast_to(np.float32(0), features.shape)  # the predictor validates its shape
        loader.has_anomaly[0] = 0
        loader.features.bind(features.T if is_column_major else features)
        try:
            outputs = predictor(ArrayDataset(unread, category_codes, None, None, np.arange(len(features))))
        finally:
            loader.features.bind(np.empty((0, 0), features.dtype))  # releases the caller's array
        return None if loader.has_anomaly[0] else outputs


class _FeatureLoader:
    def __init__(self, dtype: np.dtype, is_column_major: bool, parameters: Array) -> None:
        self.features = Placeholder(dtype, 2)
        self.has_anomaly = np.zeros(1, np.int64)
        self._is_column_major = is_column_major
        self._parameters = parameters

    def record_inputs(self, loader: BatchLoader) -> Array:
        tile = loader.tile
        inputs = tile.allocate_buffer(*loader.source.network.input_shape)
        arguments = self._parameters, self.has_anomaly, inputs
        if self._is_column_major:
            tile.record(scale_columns, self.features, loader.row_indices, tile.valid_mask, *arguments)
        else:
            tile.record(scale_rows, self.features, loader.row_indices, *arguments)
        loader.load_categories(inputs)
        return inputs
