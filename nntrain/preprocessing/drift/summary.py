"""Summarizes the training inputs as histograms, which model.h5 stores instead of rows."""

from collections.abc import Sequence

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, Dataset, LazyDataset
from nntrain.io.table import find_by_name
from nntrain.preprocessing.drift.histograms import (
    choose_edges,
    count_in_bins,
    find_modes,
    get_medians,
    prepend_non_modal_values,
    sort_statistics,
)
from nntrain.preprocessing.drift.sample import RowSample, SampleLimits, select_rows
from nntrain.preprocessing.encoder import Encoder
from nntrain.preprocessing.schema import Schema
from nntrain.preprocessing.vocabulary import UNKNOWN_CODE
from nntrain.stored_format import InputSummary

SAMPLE_LIMITS = SampleLimits(min_row_count=1000, max_row_count=20_000, max_value_count=400_000)


def summarize_inputs(encoder: Encoder, datasets: Sequence[Dataset], time_names: Sequence[str] = ()) -> InputSummary:
    """Return the summary of the rows of `datasets`, which `encoder` encoded. `time_names` is `data.time`."""
    schema = encoder.schema
    sample = RowSample(encoder, SAMPLE_LIMITS)
    stride = ceil_div(sum(map(len, datasets)), sample.capacity - len(datasets))  # rounding adds a row to each
    for dataset in datasets:  # sampled here, so that no other image is read from disk
        for chunk in dataset.take(select_rows(0, len(dataset), stride)).iter_chunks():
            sample.add_rows(chunk)
    rows = sample.get_rows()
    values = sort_statistics(rows.numeric)
    modal_indices, modes = find_modes(values[:, : sample.statistics.value_count])
    if modal_indices:
        values = sort_statistics(prepend_non_modal_values(values, modal_indices, modes))
    edges = choose_edges(values)
    word_counts = []
    if schema.text_columns:
        from nntrain.preprocessing.drift.text import count_common_words

        word_counts = [count_common_words(schema, rows, column.name) for column in schema.text_columns]
    input_names = dict(zip(schema.input_names, schema.input_names, strict=True))
    return {
        "time_columns": [match for name in time_names if (match := find_by_name(input_names, name))],
        "modal_indices": modal_indices,
        "modes": modes,
        "edges": edges,
        "counts": count_in_bins(values, edges).astype(np.int32),
        "medians": get_medians(values),
        "category_counts": count_categories(schema, datasets),
        "word_counts": [counts.tolist() for counts in word_counts],
    }


def count_categories(schema: Schema, datasets: Sequence[Dataset]) -> list[list[int]]:
    """Return, for each categorical column, the number of rows with an unknown category and then with each category."""
    counts: list[Array] = [np.zeros(1 + len(column.categories), int) for column in schema.categorical_columns]
    for dataset in datasets if counts else ():
        for chunk in [dataset.rows] if isinstance(dataset, LazyDataset) else dataset.iter_chunks():
            for column_counts, codes in zip(counts, chunk.category_codes.T, strict=True):
                column_counts += np.bincount(codes[chunk.row_indices] - UNKNOWN_CODE, minlength=len(column_counts))
    return [column_counts.tolist() for column_counts in counts]
