"""The encoder, which converts raw inputs to a network's scaled features and category codes. model.h5 stores it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from nntrain.dataset import Array, ArrayDataset, InputSpec, LazyArray, RaggedArray
from nntrain.errors import DataError
from nntrain.heads.targets import Targets
from nntrain.io.buffer_reuse import release_tail, reuse_buffer
from nntrain.io.table import quote_text
from nntrain.layers.ridge import compress_features
from nntrain.preprocessing.column_types.base import Column
from nntrain.preprocessing.column_types.number import describe_non_finite_value
from nntrain.preprocessing.drift_warnings import DriftWarnings
from nntrain.preprocessing.running_statistics import RunningStatistics
from nntrain.preprocessing.scaler import Scaler, get_chunk_row_count
from nntrain.preprocessing.schema import RawInputs, Schema
from nntrain.preprocessing.targets import build_targets
from nntrain.preprocessing.vocabulary import UNKNOWN_CODE
from nntrain.stored_format import EncoderState

DECODING_TOLERANCE = 1e-6  # the rounding error of a float32 feature, in units of its scale


class NonFiniteInputError(DataError):
    """The error for an infinite `value` of the feature `name` at the zero-based index `row`."""

    def __init__(self, origin: str, name: str, row: int, value: float) -> None:
        super().__init__(origin, name, row, value)
        self.origin = origin
        self.name = name
        self.row = row
        self.value = value
        self.reason = describe_non_finite_value(value)

    def format_cause(self) -> str:
        return f"{self.origin}: row {self.row + 1}, column {quote_text(self.name)}: {self.value} {self.reason}"


@dataclass(frozen=True, eq=False)
class Encoder:
    """The fitted preprocessing of a model.

    An encoded dataset's `numeric` array has the scaled numeric features of `columns` in order, followed by the
    missing-value indicators. Its `category_codes` array has one column per categorical column, and its `tokens` one
    per text column. Pixels are not scaled here: the network scales them with the shift and scale in `input_spec`.
    """

    schema: Schema
    scaler: Scaler
    targets: Targets
    dtype: str
    column_scaler: Scaler | None = None  # of the table columns beside an image, for which `scaler` is

    @cached_property
    def table_encoder(self) -> Encoder:
        """The encoder of the table columns beside the image, of which there may be none."""
        scaler = self.column_scaler or RunningStatistics(0, 1, "standard").build_scaler()
        return replace(self, schema=self.schema.drop_image(), scaler=scaler, column_scaler=None)

    def add_image(self, schema: Schema, pixel_scaler: Scaler) -> Encoder:
        """Return this table encoder combined with the image of `schema`. It is the inverse of `table_encoder`."""
        schema = replace(schema, columns=self.columns)
        return replace(self, schema=schema, scaler=pixel_scaler, column_scaler=self.scaler)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.schema.columns

    @cached_property
    def input_spec(self) -> InputSpec:
        has_exposure = self.schema.exposure is not None
        if self.schema.shape:
            columns = self.table_encoder.input_spec if self.column_scaler else None
            spec = InputSpec(self.schema.shape, (), self.scaler.shift, self.scaler.scale)
            return spec._replace(columns=columns, has_exposure=has_exposure, bit_depth=self.schema.bit_depth)
        numeric_count = len(self.scaler.shift) + len(self.scaler.indicator_indices)
        cardinalities = tuple(len(column.categories) for column in self.schema.categorical_columns)
        vocabulary_sizes = tuple(len(column.vocabulary) for column in self.schema.text_columns)
        spec = InputSpec(
            (numeric_count,),
            cardinalities,
            vocabulary_sizes=vocabulary_sizes,
            number_indices=self.schema.number_indices,
            category_indices={column.name: index for index, column in enumerate(self.schema.categorical_columns)},
            has_exposure=has_exposure,
        )
        if self.scaler.outlier_limit is None:
            return spec
        limits = np.append(compress_features(self.scaler.outlier_limit), np.ones(len(self.scaler.indicator_indices)))
        return spec._replace(outlier_limits=limits)

    @cached_property
    def feature_names(self) -> list[str]:
        """The names of the network's inputs: numeric features, missing-value indicators, and one-hot categories."""
        numeric_names = [] if self.column_scaler else self.schema.numeric_feature_names
        if self.schema.shape:
            return numeric_names or [f"pixel {y},{x},{channel}" for y, x, channel in np.ndindex(self.schema.shape)]
        indicator_names = [f"{numeric_names[index]} (missing)" for index in self.scaler.indicator_indices]
        one_hot_names = [
            f"{column.name}={category or '(missing)'}"
            for column in self.schema.categorical_columns
            for category in column.categories
        ]
        return numeric_names + indicator_names + one_hot_names

    @cached_property
    def feature_column_indices(self) -> Array:
        """For each of `feature_names`, the index of its source column in `columns`."""
        column_indices = np.arange(len(self.columns))
        numeric = np.repeat(column_indices, [len(column.numeric_feature_names) for column in self.columns])
        indicators = numeric[:0] if self.schema.shape else numeric[self.scaler.indicator_indices]
        one_hot = np.repeat(column_indices, [len(column.categories) for column in self.columns])
        return np.concatenate([numeric, indicators, one_hot])

    def encode_inputs(
        self, raw_inputs: RawInputs, origin: str, drift: DriftWarnings | None = None, in_place: bool = False
    ) -> ArrayDataset:
        """Return the dataset of all rows of `raw_inputs`, without targets. The arguments are as in `encode_numeric`."""
        numeric = self.encode_numeric(raw_inputs, origin, drift, in_place)
        codes = self.encode_categories(raw_inputs, drift)
        tokens, texts = self._encode_texts(raw_inputs, drift) if raw_inputs.texts else (None, None)
        return ArrayDataset(numeric, codes, None, None, np.arange(len(numeric)), tokens, texts)

    def _encode_texts(self, raw_inputs: RawInputs, drift: DriftWarnings | None) -> tuple[RaggedArray, RaggedArray]:
        from nntrain.preprocessing.column_types.text import encode_text_columns

        tokens, texts = encode_text_columns(self.schema.text_columns, raw_inputs.texts)
        if drift is not None:
            names = [column.name for column in self.schema.text_columns]
            drift.record_unknown_texts(names, (tokens.lengths == 0) & (texts.lengths > 0))
        return tokens, texts

    def encode_numeric(
        self, raw_inputs: RawInputs, origin: str, drift: DriftWarnings | None = None, in_place: bool = False
    ) -> Array:
        """Return the `numeric` array of a dataset for `raw_inputs`, and record anomalous values in `drift`.

        With `in_place`, the result may overwrite `raw_inputs`, so that a large array is never in memory twice.
        """
        features = raw_inputs.numeric
        if self.schema.bit_depth and self.schema.shape:
            return _encode_integer_pixels(features, self.schema.bit_depth, self.scaler.fill_value, origin)
        if self.schema.shape:
            return self._encode_float_pixels(features, raw_inputs.first_row, origin, drift)
        shape = (len(features), self.input_spec.shape[0])
        out = reuse_buffer(features, shape, np.dtype(self.dtype)) if in_place else np.empty(shape, self.dtype)
        chunk_size = 8 * get_chunk_row_count(features.shape[1])
        for start in range(0, len(features), chunk_size):
            chunk = features[start : start + chunk_size]
            if in_place:
                chunk = chunk.copy("K")
            if not self.scaler.transform(chunk, out[start : start + chunk_size]):
                self._report_anomalies(chunk, raw_inputs.first_row + start, origin, drift)
        if in_place:
            release_tail(out)
        return out

    def _report_anomalies(self, chunk: Array, first_row: int, origin: str, drift: DriftWarnings | None) -> None:
        """Raise `NonFiniteInputError` for infinity in `chunk`. Record out-of-range and missing values in `drift`."""
        names = self.schema.numeric_feature_names
        _check_finite(chunk, names, first_row, origin)
        if drift is not None:
            low, high = self.scaler.expected_range
            drift.record_out_of_range(names, (chunk < low) | (chunk > high))
            # A missing date is counted once, for its trend, and not again for each cyclic feature.
            is_exempt = self.scaler.has_indicator | self.schema.cyclic_mask
            drift.record_missing(names, np.isnan(chunk) & ~is_exempt)

    def _encode_float_pixels(self, pixels: Array, first_row: int, origin: str, drift: DriftWarnings | None) -> Array:
        """Convert `pixels` to `dtype`, and impute missing values per channel."""
        pixels = np.ascontiguousarray(pixels, self.dtype)
        low, high = self.scaler.expected_range
        if not pixels.size or low.min() <= pixels.min() <= pixels.max() <= high.max():
            return pixels
        if np.isinf(pixels).any():  # tested here, because `feature_names` is expensive for a large image
            _check_finite(pixels, self.feature_names, first_row, origin)
        by_channel = pixels.reshape(-1, len(self.scaler.fill_value))
        if drift is not None:
            drift.record_out_of_range(["pixels"], ((by_channel < low) | (by_channel > high)).reshape(-1, 1))
        imputed = np.where(np.isnan(by_channel), self.scaler.fill_value.astype(self.dtype), by_channel)
        return imputed.reshape(pixels.shape)

    def encode_categories(self, raw_inputs: RawInputs, drift: DriftWarnings | None = None) -> Array:
        """Return the `category_codes` array of a dataset for `raw_inputs`, and record unseen categories in `drift`."""
        codes = np.empty((len(raw_inputs), len(raw_inputs.labels)), np.int32)
        for index, (column, labels) in enumerate(zip(self.schema.categorical_columns, raw_inputs.labels, strict=True)):
            label_codes = column.vocabulary.lookup_codes(labels.names)
            codes[:, index] = label_codes[labels.codes]
            if drift is not None and UNKNOWN_CODE in label_codes.tolist():
                drift.record_unseen(column.name, labels, label_codes == UNKNOWN_CODE)
        return codes

    def decode_column(self, dataset: ArrayDataset, column_index: int) -> Array:
        """Return the values of `columns[column_index]` in the rows of `dataset`.

        They are texts, category codes, or else the first numeric feature in original units, with NaN if missing.
        """
        if self.columns[column_index].is_text and (texts := dataset.texts) is not None:
            text_index = sum(column.is_text for column in self.columns[:column_index])
            return np.array([texts.get_cell(row, text_index).tobytes().decode() for row in dataset.row_indices], object)
        if self.columns[column_index].is_categorical:
            code_index = sum(column.is_categorical for column in self.columns[:column_index])
            return dataset.category_codes[dataset.row_indices, code_index]
        feature_indices = np.flatnonzero(self.feature_column_indices == column_index)
        first_index = feature_indices[0]
        values = self.scaler.inverse_transform(dataset.numeric[dataset.row_indices, first_index], first_index)
        indicator_indices = feature_indices[feature_indices >= len(self.scaler.shift)]
        is_missing = dataset.numeric[dataset.row_indices[:, None], indicator_indices].any(1)
        return np.where(is_missing, np.nan, values)

    def format_column(self, dataset: ArrayDataset, column_index: int) -> list[str]:
        """Return the display text, or a `SpecialValue`, of `columns[column_index]` in each row of `dataset`."""
        column = self.columns[column_index]
        tolerance = 0.0
        if not column.is_categorical:
            tolerance = DECODING_TOLERANCE * float(
                self.scaler.scale[np.argmax(self.feature_column_indices == column_index)]
            )
        return column.format_values(self.decode_column(dataset, column_index), tolerance)

    def state_dict(self) -> EncoderState:
        state: EncoderState = {
            "schema": self.schema.state_dict(),
            "scaling": self.scaler.state_dict(),
            "targets": self.targets.state_dict(),
            "dtype": self.dtype,
        }
        if self.column_scaler:
            state["column_scaling"] = self.column_scaler.state_dict()
        return state

    @classmethod
    def from_state_dict(cls, state: EncoderState) -> Self:
        schema = Schema.from_state_dict(state["schema"])
        return cls(
            schema=schema,
            scaler=Scaler.from_state_dict(state["scaling"]),
            targets=build_targets(schema.targets, state["targets"]),
            dtype=state["dtype"],
            column_scaler=Scaler.from_state_dict(state["column_scaling"]) if "column_scaling" in state else None,
        )


def _check_finite(features: Array, names: list[str], first_row: int, origin: str) -> None:
    if np.isinf(features).any():
        row, index = np.argwhere(np.isinf(features))[0]
        raise NonFiniteInputError(origin, names[index], first_row + int(row), features[row, index])


def _encode_integer_pixels(pixels: Array, bit_depth: int, fill_values: Array, origin: str) -> Array:
    """Convert `pixels` to unsigned integers of `bit_depth` bits, and impute NaN with the `fill_values` by channel."""
    dtype = f"uint{bit_depth}"
    if pixels.dtype == dtype:
        return pixels if isinstance(pixels, LazyArray) else np.ascontiguousarray(pixels)
    if np.isnan(pixels).any():
        pixels = np.where(np.isnan(pixels), np.resize(np.rint(fill_values), pixels.shape[1]), pixels)
    if not ((pixels >= 0) & (pixels < 2**bit_depth) & (pixels == np.floor(pixels))).all():
        raise DataError(
            f"{origin}: the model was trained on integer pixels from 0 to {2**bit_depth - 1}, but these "
            f"{pixels.dtype} pixels include non-integer or out-of-range values",
            hint=f"convert the pixels to {dtype}",
        )
    return pixels.astype(dtype, order="C")
