"""Prediction for a large array or data frame, in one pass of the engine's threads over its unscaled numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.distributions.base import Distribution
from nntrain.io.column_conversion import IN_MEMORY_ORIGIN
from nntrain.model.ensemble_predictor import EnsemblePredictor
from nntrain.preprocessing.drift_warnings import DriftWarnings
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.fast_path import iter_cache_sized_chunks
from nntrain.preprocessing.scaler import KERNEL_DTYPES
from nntrain.preprocessing.schema import RawInputs

if TYPE_CHECKING:
    from nntrain.model.model import Model


@dataclass(frozen=True, eq=False)
class _UnencodedRows:
    """The rows `raw_inputs`, of which only a sample is encoded for the drift check."""

    encoder: Encoder
    raw_inputs: RawInputs

    def __len__(self) -> int:
        return len(self.raw_inputs)

    def take(self, indices: Array) -> ArrayDataset:
        sample = RawInputs(
            self.raw_inputs.numeric[indices], tuple(labels[indices] for labels in self.raw_inputs.labels)
        )
        return self.encoder.encode_inputs(sample, IN_MEMORY_ORIGIN)


class MatrixPredictor:
    """Predicts for a `model` whose members share a pass, whose scaler is affine, and which has no training range."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._ensemble = EnsemblePredictor(model.members)
        self._predict_unscaled = self._ensemble.create_unscaled_predictor(model.encoder.scaler.affine_parameters)

    def iter_distributions(self, raw_inputs: RawInputs) -> Iterator[Distribution]:
        """Yield the calibrated distribution of each batch of `raw_inputs`, a result of `extract_raw_inputs`."""
        model = self._model
        drift = DriftWarnings(model.encoder, model.input_summary)
        codes = model.encoder.encode_categories(raw_inputs, drift)
        features = raw_inputs.numeric
        has_kernel = features.dtype in KERNEL_DTYPES and features.itemsize in features.strides
        start = 0
        while has_kernel and start < len(features):
            rows = slice(start, start + model.get_batch_size())
            if (values := self._predict_unscaled(features[rows], codes[rows])) is None:
                break
            yield model.calibrate_distribution(self._ensemble.mix_outputs(values))
            start = rows.stop
        yield from self._encode_and_predict(RawInputs(features[start:], first_row=start), codes, drift)
        drift.record_rows(_UnencodedRows(model.encoder, raw_inputs))
        drift.log_warnings(IN_MEMORY_ORIGIN)

    def _encode_and_predict(self, remaining: RawInputs, codes: Array, drift: DriftWarnings) -> Iterator[Distribution]:
        """Predict the `remaining` rows, from the first batch with a missing or out-of-range number."""
        model = self._model
        for chunk in iter_cache_sized_chunks(remaining):
            numeric = model.encoder.encode_numeric(chunk, IN_MEMORY_ORIGIN, drift)
            chunk_codes = codes[chunk.first_row : chunk.first_row + len(chunk)]
            dataset = ArrayDataset(numeric, chunk_codes, None, None, np.arange(len(chunk)))
            yield from (model.predict_distribution(batch) for _, batch in model.split_into_batches(dataset))
