"""The numeric statistics of a row whose distributions are compared, such as a value or an image's brightness."""

from typing import NamedTuple

import numpy as np

from nntrain.dataset import Array, ArrayDataset
from nntrain.preprocessing.column_types.date import DAILY_CYCLE
from nntrain.preprocessing.encoder import DECODING_TOLERANCE, Encoder

VALUE = "value"
NON_MODAL_VALUE = "non-modal value"
TIME_OF_DAY = "time of day"
LENGTH = "length"
COMMON_NGRAMS = "common n-grams per character"
EXPOSURE = "exposure"
PIXEL_COLUMN = "pixels"

_UNIT_CIRCLE_TOLERANCE = 1e-3


class Statistic(NamedTuple):
    column: str
    name: str
    feature_index: int = -1  # of the first numeric feature that it is computed from


class RowStatistics:
    """Computes the `statistics` of encoded rows. The training rows and new rows pass through the same `encoder`.

    The first `value_count` statistics are the scaled features of numbers and dates, and the next is the log of any
    exposure. With `values_only`, there are no others.
    """

    def __init__(self, encoder: Encoder, values_only: bool = False) -> None:
        schema = encoder.schema
        self.schema = schema
        self.values_only = values_only
        self.table_encoder = encoder.table_encoder if schema.has_mixed_inputs else encoder
        self.has_images = bool(schema.shape) and not values_only
        self.columns = () if schema.shape and not schema.has_mixed_inputs else schema.columns  # not pixels
        values: list[Statistic] = []
        self._derived: list[Statistic] = []
        feature_index = 0
        for column in self.columns:
            if column.is_numeric:  # the most common case, without the overhead of the general one
                values.append(Statistic(column.name, VALUE, feature_index))
                feature_index += 1
                continue
            for name, is_cyclic in zip(column.numeric_feature_names, column.cyclic_mask, strict=True):
                if column.is_text:
                    self._derived += [Statistic(column.name, kind, feature_index) for kind in (LENGTH, COMMON_NGRAMS)]
                elif not is_cyclic:
                    values.append(Statistic(column.name, VALUE, feature_index))
                elif name == f"{column.name} ({DAILY_CYCLE} sin)":
                    self._derived.append(Statistic(column.name, TIME_OF_DAY, feature_index))
                feature_index += 1
        if values_only:
            self._derived = []
        self.value_count = len(values)
        self._value_indices = np.array([statistic.feature_index for statistic in values], int)
        exposures = [Statistic(schema.exposure.name, EXPOSURE)] if schema.exposure else []
        self.statistics = values + exposures + self._derived
        if self.has_images:
            from nntrain.preprocessing.drift.images import list_image_statistics

            names = list_image_statistics(schema.shape or ())
            self.statistics += [Statistic(schema.image_column or PIXEL_COLUMN, name) for name in names]

    def compute_statistics(self, dataset: ArrayDataset) -> Array:
        """Return the (rows, statistics) float32 values of `dataset`, with NaN if a value is known to be missing."""
        table = dataset.drop_image() if self.schema.has_mixed_inputs else dataset
        rows = dataset.row_indices
        parts = [self._select_values(table)] if self.value_count else []
        if self.schema.exposure:
            parts.append(np.zeros(len(rows)) if dataset.log_exposures is None else dataset.log_exposures[rows])
        parts += [self._compute_derived(table, statistic) for statistic in self._derived]
        if self.has_images:
            from nntrain.preprocessing.drift.images import compute_image_statistics

            parts.append(compute_image_statistics(dataset, self.schema.shape or ()))
        return np.column_stack([np.empty((len(rows), 0), np.float32), *parts]).astype(np.float32, copy=False)

    def _select_values(self, table: ArrayDataset) -> Array:
        scaler = self.table_encoder.scaler
        features = table.numeric[table.row_indices]
        if len(indices := scaler.indicator_indices):
            features[:, indices] = np.where(features[:, len(scaler.shift) :], np.nan, features[:, indices])
        return features if self.value_count == features.shape[1] else features[:, self._value_indices]

    def _compute_derived(self, table: ArrayDataset, statistic: Statistic) -> Array:
        def decode_feature(index: int) -> Array:
            return self.table_encoder.scaler.inverse_transform(table.numeric[table.row_indices, index], index)

        first = decode_feature(statistic.feature_index)
        if statistic.name == TIME_OF_DAY:
            cosine = decode_feature(statistic.feature_index + 1)
            is_imputed = np.abs(np.hypot(first, cosine) - 1) > _UNIT_CIRCLE_TOLERANCE
            return np.where(is_imputed, np.nan, np.arctan2(first, cosine) * (12 / np.pi) % 24)
        lengths = np.rint(np.expm1(first))
        lengths[lengths == 0] = np.nan
        if statistic.name == LENGTH:
            return lengths
        from nntrain.preprocessing.drift.text import count_common_ngrams

        return count_common_ngrams(self.schema, table, statistic.column) / lengths

    def mark_imputed_values(self, values: Array, missing_fractions: dict[str, float]) -> None:
        """Replace imputed entries of the (rows, statistics) `values` by NaN, in features without an indicator.

        `missing_fractions` has the fraction of imputed rows by feature name. Which of the rows that equal the fill
        value were imputed does not affect a histogram.
        """
        if not missing_fractions:
            return
        encoder = self.table_encoder
        fill_values = np.empty((1, encoder.input_spec.shape[0]), encoder.dtype)
        encoder.scaler.transform(encoder.scaler.fill_value[None], fill_values)
        for index, feature_index in enumerate(self._value_indices.tolist()):
            if fraction := missing_fractions.get(self.schema.numeric_feature_names[feature_index]):
                candidates = np.flatnonzero(np.isclose(values[:, index], fill_values[0, feature_index], rtol=1e-6))
                values[candidates[: round(fraction * len(values))], index] = np.nan

    def decode_value(self, statistic: Statistic, value: float) -> float:
        """Convert `value`, a result of `compute_statistics`, to the original unit of `statistic`."""
        if statistic.name in (VALUE, NON_MODAL_VALUE):
            scaler = self.table_encoder.scaler
            [decoded] = scaler.inverse_transform(np.array([value]), statistic.feature_index).tolist()
            return decoded if abs(decoded) > DECODING_TOLERANCE * scaler.scale[statistic.feature_index] else 0.0
        return float(np.exp(value)) if statistic.name == EXPOSURE else value
