"""Prediction for one row, with buffers and kernel calls that are prepared once. Python overhead dominates its time."""

from typing import TYPE_CHECKING, Any

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.engine.host import LANES
from nntrain.heads.columns import Columns, RowColumnBuilder
from nntrain.layers.tile import Tile
from nntrain.model.ensemble_predictor import EnsemblePredictor
from nntrain.network.batch_loader import BatchLoader
from nntrain.network.executor import Executor
from nntrain.preprocessing.fast_path import extract_dict_row, has_fast_path

if TYPE_CHECKING:
    from nntrain.model.model import Model


class RowPredictor:
    """Maps a (1, features) float array or a dict of scalars to the default columns of `model.predict`.

    A call returns None for any other input, and for every value that could cause a warning or an error.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._ensemble = EnsemblePredictor(model.members)
        encoder = model.encoder
        self._schema = encoder.schema
        self._is_supported = self._ensemble.shares_pass and has_fast_path(self._schema)
        if not self._is_supported:
            return
        self._features = np.zeros((1, len(encoder.scaler.shift)))
        self._array_shape = self._features.shape if self._schema.is_all_numeric else None
        self._codes = np.zeros((1, len(self._schema.categorical_columns)), np.int32)
        numeric = np.zeros((1, *encoder.input_spec.shape), encoder.dtype)
        self._scale_features = encoder.scaler.prepare_transform(self._features, numeric)
        self._dataset = ArrayDataset(numeric, self._codes, None, None, np.arange(1))
        network = self._ensemble.largest_network
        self._executor = Executor(network, LANES if network.is_batch_invariant else 1, 1, self._record_tile)
        self._executor.load_batches(self._dataset, np.arange(2))

    def __call__(self, source: Any, threshold: float | None) -> Columns | None:
        if not self._is_supported:
            return None
        if type(source) is dict:
            if (row := extract_dict_row(self._schema, source)) is None:
                return None
            self._features[0], self._codes[0] = row
            source = self._features
        elif source.shape != self._array_shape or source.dtype.kind != "f":
            return None
        self._features[...] = self._schema.mask_missing_numbers(source, ()) if self._schema.sentinel_masks else source
        if not self._scale_features():
            return None
        self._executor.run_batches()
        return self._build_columns(threshold) if self._build_columns else self._build_general_columns(threshold)

    def _record_tile(self, tile: Tile, loader: BatchLoader) -> None:
        model = self._model
        values = self._ensemble.record_outputs(tile, loader.load_inputs())
        self._values: Array = values.reshape(-1, tile.width)[:, :1].T
        self._build_columns: RowColumnBuilder | None = None
        if not (model.training_range or model.calibration_curves):
            noises = [member.noise for member in model.members]
            self._build_columns = model.head.record_row_columns(tile, values, noises, model.calibration)

    def _build_general_columns(self, threshold: float | None) -> Columns:
        model = self._model
        distribution = model.calibrate_distribution(self._ensemble.mix_outputs(self._values.copy()), self._dataset)
        return model.head.build_columns(distribution, model.make_column_options()._replace(threshold=threshold))
