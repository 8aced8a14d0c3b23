"""Embeds the reference rows of a model, from which the paths of integrated gradients start."""

import logging
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset
from nntrain.model.attribution.columns import has_pixel_columns
from nntrain.model.reference import MAX_GROUP_COUNT
from nntrain.network.split_network import SplitNetwork
from nntrain.preprocessing.encoder import Encoder
from nntrain.rng import make_rng
from nntrain.stored_format import ReferenceState

log = logging.getLogger("nntrain")

NORMAL_INTERQUARTILE_RANGE = 1.349
MAX_CHUNK_VALUES = 1 << 22


def estimate_reference(encoder: Encoder) -> ReferenceState:
    """Return a reference for a model that stores none, from the statistics of its scaler.

    The numeric features are independent and normal within their training range, and are never missing. The categories
    are equally frequent, the texts are empty, and the exposure is 1.
    """
    rng = make_rng(0, "reference")
    levels = (np.arange(MAX_GROUP_COUNT) + 0.5) / MAX_GROUP_COUNT
    schema = encoder.schema
    spec = encoder.input_spec.table_spec
    scaler = encoder.column_scaler or encoder.scaler
    if schema.columns:
        log.warning(
            "the model stores no summary of its training rows, so the contributions are relative to a reference "
            "that is estimated from its feature scaling; `fit --resume` adds one"
        )
    numeric = np.empty((len(levels), 0))
    if has_pixel_columns(schema):
        numeric = np.broadcast_to(scaler.fill_value, (len(levels), *spec.shape)).reshape(len(levels), -1)
    elif schema.columns:
        z_scores = np.array([NormalDist().inv_cdf(level) for level in levels])[:, None]
        stds = scaler.scale if scaler.method == "standard" else scaler.scale / NORMAL_INTERQUARTILE_RANGE
        values = np.clip(scaler.fill_value + stds * z_scores, scaler.low, scaler.high)
        if scaler.method == "standard":  # its `fill_value` is the training mean
            values += scaler.fill_value - values.mean(0)
        numeric = np.empty((len(levels), *spec.shape))
        scaler.transform(rng.permuted(values, axis=0), numeric)
    return {
        "numeric": numeric,
        "log_exposures": np.zeros((len(levels), 1)) if schema.exposure else None,
        "category_codes": rng.permuted(np.outer(levels, spec.cardinalities).astype(np.int32), axis=0),
        "category_frequencies": [np.full(cardinality, 1 / cardinality) for cardinality in spec.cardinalities],
        "token_means": np.zeros(sum(spec.vocabulary_sizes)) if spec.vocabulary_sizes else None,
    }


def embed_reference(network: SplitNetwork, reference: ReferenceState) -> Array:
    """Return the (rows, units) embedded rows of `reference`. All of them have the mean text and the same image."""
    numeric = np.ascontiguousarray(reference["numeric"], network.network.dtype)
    codes = np.ascontiguousarray(reference["category_codes"], np.int32)
    table = ArrayDataset(numeric, codes, None, None, np.arange(len(numeric)))
    parts = [network.embed_table(table).astype(float)]
    if frequencies := reference["category_frequencies"]:
        _match_category_means(network, table, parts[0], frequencies)
    if reference["token_means"] is not None:
        parts.append(network.embed_texts(reference["token_means"][None]))
    if reference["log_exposures"] is not None:
        parts.append(reference["log_exposures"])
    if network.has_image:
        parts.append(network.embed_reference_image())
    return np.hstack([np.broadcast_to(part, (len(table), part.shape[1])) for part in parts])


def _match_category_means(
    network: SplitNetwork, table: ArrayDataset, embedded: Array, frequencies: list[Array]
) -> None:
    """Shift the categorical units of the `embedded` rows of `table` in place, to their means under `frequencies`.

    The shift is linear in the errors of the frequencies in `table`, so it is small for a unit that depends on a second
    column too, whose mean the probes do not measure.
    """
    columns = network.sources[: embedded.shape[1]] - network.first_category
    units = np.flatnonzero(columns >= 0)
    code_count = max(map(len, frequencies))
    weights = np.column_stack([np.pad(values, (0, code_count - len(values))) for values in frequencies])
    is_known = table.category_codes >= 0  # the embedding of an unknown category is 0
    np.subtract.at(weights, (table.category_codes, np.arange(len(frequencies))), is_known / len(table))
    chunk_count = min(code_count, ceil_div(code_count * embedded.shape[1], MAX_CHUNK_VALUES))
    for codes in np.array_split(np.arange(code_count), chunk_count):
        probes = replace(
            table,
            numeric=np.zeros((len(codes), table.numeric.shape[1]), table.numeric.dtype),
            category_codes=np.where(weights[codes] != 0, codes[:, None], -1).astype(np.int32),
            row_indices=np.arange(len(codes)),
        )
        embedded[:, units] += (network.embed_table(probes)[:, units] * weights[codes][:, columns[units]]).sum(0)
