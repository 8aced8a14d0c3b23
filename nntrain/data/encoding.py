"""Fits an `Encoder` on a `RawDataset`, and encodes a `RawDataset` with it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.data.disk_dataset import CHUNK_BYTES, load_into_memory, spill_to_disk
from nntrain.data.raw_dataset import RawDataset
from nntrain.dataset import NO_GROUP, Array, Dataset, wrap_if_lazy
from nntrain.engine.buffers import split_evenly
from nntrain.errors import DataError
from nntrain.heads.targets import ByTarget, TargetScaling
from nntrain.io.limits import DEFAULT_MAX_NGRAMS, should_load_into_memory
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.running_statistics import QUANTILE_METHODS, RunningStatistics
from nntrain.preprocessing.schema import RawInputs, Schema
from nntrain.preprocessing.targets import fit_targets
from nntrain.preprocessing.type_inference import check_category_count
from nntrain.rng import sample_indices

BYTES_PER_CHARACTER = 32  # of the encoded n-grams of a text


def _iter_input_chunks(dataset: RawDataset) -> Iterator[tuple[RawInputs, slice]]:
    """Yield each chunk of `dataset.inputs` with its slice of the file's rows."""
    start = 0
    for chunk in dataset.inputs.iter_chunks():
        yield chunk, slice(start, start + len(chunk))
        start += len(chunk)
    if start != len(dataset.row_mask):
        raise DataError(
            f"{dataset.origin} changed while it was being read: it has {start:,} rows, not {len(dataset.row_mask):,}",
            hint="rerun the command",
        )


def fit_encoder(
    dataset: RawDataset,
    dtype: Any = "float32",
    scaling: str = "standard",
    log_transform: bool = False,
    target_scaling: ByTarget[TargetScaling] = "standardize",
    max_ngrams: int = DEFAULT_MAX_NGRAMS,
) -> Encoder:
    """Fit an encoder on the rows that `dataset.row_mask` selects. The classes come from `dataset.schema`.

    `scaling` and `max_ngrams` are the `data` settings, and `log_transform` applies a log transform to the targets.
    """
    if dataset.column_inputs is not None:
        table_encoder, image_encoder = (
            fit_encoder(part, dtype, scaling, log_transform, target_scaling, max_ngrams)
            for part in (dataset.drop_image(), dataset.drop_columns())
        )
        return table_encoder.add_image(dataset.schema, image_encoder.scaler)
    schema = dataset.schema
    feature_count = schema.shape[2] if schema.shape else len(schema.numeric_feature_names)
    method = "standard" if schema.shape and scaling in QUANTILE_METHODS else scaling
    statistics = RunningStatistics(feature_count, len(dataset), method)
    categories_by_name: dict[str, set[str]] = {column.name: set() for column in schema.categorical_columns}
    for chunk, rows in _iter_input_chunks(dataset):
        row_mask = dataset.row_mask[rows]
        statistics.add_rows(chunk.numeric, row_mask, per_channel=bool(schema.shape))
        for (name, categories), labels in zip(categories_by_name.items(), chunk.labels, strict=True):
            is_present = np.zeros(len(labels.names), bool)
            is_present[labels.codes[row_mask]] = True
            categories.update(labels.names[code] for code in np.flatnonzero(is_present).tolist())
            check_category_count(dataset.origin, name, len(categories))
    if schema.text_columns:
        schema = _fit_vocabularies(dataset, max_ngrams)
    return Encoder(
        schema=schema.replace_categories({name: sorted(categories) for name, categories in categories_by_name.items()}),
        scaler=statistics.build_scaler(None if schema.shape else schema.cyclic_mask),
        targets=fit_targets(
            schema.targets, dataset.targets, dataset.row_mask, log_transform, target_scaling, method == "asinh"
        ),
        dtype=np.dtype(dtype).name,
    )


def _fit_vocabularies(dataset: RawDataset, max_ngrams: int) -> Schema:
    """Return `dataset.schema` with a vocabulary for each text column, fitted to a sample of the selected rows."""
    from nntrain.preprocessing.text.tf_idf import MAX_SAMPLED_CHARACTERS, MAX_SAMPLED_TEXTS, sample_text_indices

    columns = dataset.schema.text_columns
    sample_mask = dataset.take(sample_indices(len(dataset), MAX_SAMPLED_TEXTS)).row_mask
    samples: list[list[str]] = [[] for _ in columns]
    for chunk, rows in _iter_input_chunks(dataset):
        chunk_fraction = np.count_nonzero(sample_mask[rows]) / np.count_nonzero(sample_mask)
        for sample, values in zip(samples, chunk.texts, strict=True):
            texts = values[sample_mask[rows]].tolist()
            indices = sample_text_indices(texts, round(chunk_fraction * MAX_SAMPLED_CHARACTERS))
            sample += [texts[index] for index in indices.tolist()]
    return dataset.schema.replace_columns(
        column.fit_vocabulary(sample, max_ngrams) for column, sample in zip(columns, samples, strict=True)
    )


def _count_token_bytes(inputs: RawInputs) -> int:
    """Return an estimate of the memory that the n-grams of `inputs.texts` require."""
    character_counts = (np.array([len(text) for text in texts.names])[texts.codes].sum() for texts in inputs.texts)
    return BYTES_PER_CHARACTER * int(sum(character_counts))


def _iter_bounded_chunks(dataset: RawDataset) -> Iterator[tuple[RawInputs, slice]]:
    """Yield the results of `_iter_input_chunks`, subdivided if the n-grams of a chunk would not fit in memory."""
    for chunk, rows in _iter_input_chunks(dataset):
        byte_count = _count_token_bytes(chunk)
        if should_load_into_memory(byte_count):
            yield chunk, rows
            continue
        for part in split_evenly(len(chunk), ceil_div(len(chunk) * CHUNK_BYTES, byte_count)):
            yield chunk.slice_rows(part), slice(rows.start + part.start, rows.start + part.stop)


def encode_dataset(encoder: Encoder, dataset: RawDataset, in_place: bool = False) -> Dataset:
    """Encode `dataset` with `encoder`. The `row_indices` of an in-memory result index the rows of the file.

    Every row of the file is encoded, so call this function once and `take` each split from the result.
    With `in_place`, the result may overwrite `dataset.inputs`.
    """
    if dataset.column_inputs is not None:
        return _encode_mixed_dataset(encoder, dataset)
    inputs = dataset.inputs
    fits_in_memory = isinstance(inputs, RawInputs) and should_load_into_memory(_count_token_bytes(inputs))
    groups = _compute_image_groups(dataset)
    encoded_chunks = (
        replace(
            encoder.encode_inputs(chunk, dataset.origin, in_place=in_place and fits_in_memory),
            targets=encoder.targets.encode(dataset.targets[rows]),
            weights=None if dataset.weights is None else dataset.weights[rows],
            log_exposures=None if dataset.log_exposures is None else dataset.log_exposures[rows],
            groups=None if groups is None else groups[rows],
            row_indices=np.flatnonzero(dataset.row_mask[rows]),
        )
        for chunk, rows in _iter_bounded_chunks(dataset)
    )
    return wrap_if_lazy(next(encoded_chunks)) if fits_in_memory else spill_to_disk(encoded_chunks)


def _encode_mixed_dataset(encoder: Encoder, dataset: RawDataset) -> Dataset:
    """Encode the table columns of `dataset`, and add its pixels, which need no encoding."""
    assert isinstance(dataset.inputs, RawInputs)
    all_rows = replace(dataset.drop_image(), row_mask=np.ones_like(dataset.row_mask))
    table = load_into_memory(encode_dataset(encoder.table_encoder, all_rows))
    return wrap_if_lazy(
        replace(table, numeric=dataset.inputs.numeric, column_features=table.numeric, row_indices=dataset.row_indices)
    )


def _compute_image_groups(dataset: RawDataset) -> Array | None:
    """Return the `ArrayDataset.groups` of every row of the file, or None for a table and for independent images."""
    if not dataset.shape or (units := replace(dataset, times=None).split_keys.units) is None:
        return None
    groups = np.full(len(dataset.row_mask), NO_GROUP)
    groups[dataset.row_mask] = units
    return groups
