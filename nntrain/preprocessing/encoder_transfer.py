"""Reuse of a source model's encoding for a new training table, so that warm-started weights stay valid."""

from dataclasses import replace

import numpy as np

from nntrain.dataset import Array
from nntrain.heads.targets import ByTarget, TargetScaling
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.scaler import Scaler


def transfer_encoder(
    fitted: Encoder, source: Encoder, target_scaling: ByTarget[TargetScaling] = "standardize"
) -> Encoder:
    """Return `fitted` with the scaling and categories of `source` for every input and target of the same name.

    `target_scaling` is the mode with which the targets of `fitted` were scaled.
    """
    if fitted.schema.has_mixed_inputs and source.schema.has_mixed_inputs:
        table_encoder = transfer_encoder(fitted.table_encoder, source.table_encoder, target_scaling)
        return table_encoder.add_image(fitted.schema, fitted.scaler)
    if fitted.schema.shape or source.schema.shape:
        return fitted
    source_columns = {column.name: column for column in source.columns}
    columns = tuple(
        column.transfer_from(source_columns[column.name]) if column.name in source_columns else column
        for column in fitted.columns
    )
    index_by_name = {name: index for index, name in enumerate(source.schema.numeric_feature_names)}
    source_indices = np.array([index_by_name.get(name, -1) for name in fitted.schema.numeric_feature_names], int)
    return replace(
        fitted,
        schema=replace(fitted.schema, columns=columns),
        scaler=_transfer_scaler(fitted.scaler, source.scaler, source_indices),
        targets=fitted.targets.transfer_scaling(source.targets, target_scaling),
    )


def _transfer_scaler(fitted: Scaler, source: Scaler, source_indices: Array) -> Scaler:
    """Merge `source` into `fitted`. `source_indices` has the index in `source` of each feature of `fitted`, or -1.

    A feature whose `fill_value` is outside `source.expected_range` keeps its newly fitted scaling.
    """
    if fitted.method != source.method or (source_indices < 0).all():
        return fitted
    lower_bound, upper_bound = source.expected_range
    is_transferred = (
        (source_indices >= 0)
        & (lower_bound[source_indices] <= fitted.fill_value)
        & (fitted.fill_value <= upper_bound[source_indices])
    )

    def select_values(source_values: Array, fitted_values: Array) -> Array:
        return np.where(is_transferred, source_values[source_indices], fitted_values)

    outlier_limit = None
    if source.outlier_limit is not None and fitted.outlier_limit is not None:
        outlier_limit = select_values(source.outlier_limit, fitted.outlier_limit)
    return Scaler(
        shift=select_values(source.shift, fitted.shift),
        scale=select_values(source.scale, fitted.scale),
        fill_value=select_values(source.fill_value, fitted.fill_value),
        low=np.minimum(select_values(source.low, fitted.low), fitted.low),
        high=np.maximum(select_values(source.high, fitted.high), fitted.high),
        has_indicator=select_values(source.has_indicator, fitted.has_indicator) | fitted.has_indicator,
        clip=fitted.clip,
        outlier_limit=outlier_limit,
    )
