"""The support of the targets in a config with `data.exposure`, whose omitted heads are selected after reading."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nntrain.config.data_splits import DataSplits, SplitOptions
from nntrain.data.raw_dataset import RawDataset
from nntrain.heads.targets import ByTarget, TargetScaling, expand_by_target
from nntrain.io.read_options import Support
from nntrain.io.table import quote_text
from nntrain.preprocessing.column_types.number import NumberColumn
from nntrain.preprocessing.schema import Schema

if TYPE_CHECKING:
    from nntrain.config.resolved import ResolvedConfig

log = logging.getLogger("nntrain")


def infer_target_supports(raw: RawDataset, scaling: ByTarget[TargetScaling]) -> RawDataset:
    """Return `raw` with the support "non_negative" for each unscaled target that has none, unless it has negatives."""
    supports = _get_supports(raw.schema)
    for index, (column, mode) in enumerate(
        zip(raw.schema.targets, expand_by_target(scaling, len(supports)), strict=True)
    ):
        if not isinstance(column, NumberColumn) or column.support or mode != "none":
            continue
        if (raw.targets[raw.row_mask, index] < 0).any():
            message = (
                "%s: the target %s has negative values, so its head is linear, and data.exposure does not scale it"
            )
            log.warning(message, raw.origin, quote_text(column.name))
        else:
            supports[index] = "non_negative"
    return replace(raw, schema=_set_supports(raw.schema, supports))


def standardize_signed_targets(schema: Schema, scaling: ByTarget[TargetScaling]) -> list[TargetScaling]:
    """Return `scaling` for each target of `schema`, where only a target with a support is left unscaled."""
    modes = zip(expand_by_target(scaling, len(schema.targets)), _get_supports(schema), strict=True)
    return ["standardize" if mode == "none" and not support else mode for mode, support in modes]


def apply_head_supports(splits: DataSplits, config: ResolvedConfig) -> DataSplits:
    """Return `splits` with the supports of the selected heads, which a fit of the resolved `config` also stores."""
    schema = splits.encoder.schema
    supports = SplitOptions.from_config(config.settings).target_support
    schema = _set_supports(schema, expand_by_target(supports, len(schema.targets)))
    return replace(splits, encoder=replace(splits.encoder, schema=schema))


def _get_supports(schema: Schema) -> list[Support | None]:
    return [column.support if isinstance(column, NumberColumn) else None for column in schema.targets]


def _set_supports(schema: Schema, supports: Sequence[Support | None]) -> Schema:
    targets = [
        replace(column, support=support) if isinstance(column, NumberColumn) else column
        for column, support in zip(schema.targets, supports, strict=True)
    ]
    return replace(schema, targets=tuple(targets))
