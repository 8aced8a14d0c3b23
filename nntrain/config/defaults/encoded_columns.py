"""Chooses the columns for the default target encoding. The choice ignores the targets, so it cannot leak them."""

from collections.abc import Collection, Mapping

import numpy as np

from nntrain.config.data_splits import DataSplits
from nntrain.dataset import Array, ArrayDataset, sample_dataset
from nntrain.stored_format import Settings

MAX_COLUMNS = 9  # with their pairs, 45 keys
MAX_UNITS = 3
MAX_FEATURE_VALUES = 20_000_000  # rows x features, which each member holds during training
MAX_NUMBER_COLUMNS = 200  # a wider table has measurements, not codes
MAX_SAMPLE_ROWS = 20_000
MIN_CATEGORIES = 50  # of at least one column, because one-hot vectors are better for fewer
MIN_PAIRED_CATEGORIES = 3
MIN_ROWS_PER_CODE = 2
MIN_CODE_DISPERSION = 4  # the variance of the counts over their mean, which is 1 for equally probable values
MAX_CODE_AUTOCORRELATION = 0.2


def choose_target_encoding(splits: DataSplits, excluded: Collection[str] = ()) -> Settings | None:
    """Return the `target_encoding` of the categorical columns and then the codes, or None if none has many values."""
    train = splits.train
    if not isinstance(train, ArrayDataset):
        return None
    inputs = splits.encoder.input_spec
    counts = {name: inputs.cardinalities[index] for name, index in inputs.category_indices.items()}
    by_type = [counts, _count_codes_by_column(train, inputs.number_indices)]
    counts = {name: count for part in by_type for name, count in sorted(part.items(), key=lambda item: -item[1])}
    names = [name for name, count in counts.items() if count >= MIN_PAIRED_CATEGORIES and name not in excluded]
    names = names[:MAX_COLUMNS]
    if all(counts[name] <= MIN_CATEGORIES for name in names):
        return None
    units = min(max(splits.encoder.targets.output_count - 1, len(splits.encoder.targets.names)), MAX_UNITS)
    while len(names) > 1 and len(train) * (units + 1) * len(names) * (len(names) + 1) / 2 > MAX_FEATURE_VALUES:
        names.pop()
    return {"columns": names, "units": units}


def _count_codes_by_column(train: ArrayDataset, number_indices: Mapping[str, int]) -> dict[str, int]:
    """Return the number of distinct values of each number column with repeated values, if one clearly has codes."""
    if len(number_indices) > MAX_NUMBER_COLUMNS:
        return {}
    numeric = sample_dataset(train, MAX_SAMPLE_ROWS).numeric
    frequencies = {name: np.unique(numeric[:, index], return_counts=True)[1] for name, index in number_indices.items()}
    # The mode may be an imputed value, or the zero of an amount.
    without_mode = {name: np.delete(counts, counts.argmax()) for name, counts in frequencies.items()}
    repeated = {name: counts for name, counts in without_mode.items() if counts.sum() > MIN_ROWS_PER_CODE * len(counts)}
    if not any(map(_has_code_frequencies, repeated.values())):
        return {}
    return {name: len(counts) + 1 for name, counts in repeated.items()}


def _has_code_frequencies(counts: Array) -> bool:
    """Return whether the `counts` of ascending values vary erratically. Those of a measurement vary smoothly."""
    log_counts = np.log(counts) - np.log(counts).mean()
    is_overdispersed = counts.var() > MIN_CODE_DISPERSION * counts.mean()
    is_uncorrelated = log_counts[1:] @ log_counts[:-1] < MAX_CODE_AUTOCORRELATION * (log_counts @ log_counts)
    return bool(len(counts) >= MIN_CATEGORIES and is_overdispersed and is_uncorrelated)
