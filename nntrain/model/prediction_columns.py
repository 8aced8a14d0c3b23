"""Joins the prediction columns of batches with each other, and with input columns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nntrain.dataset import Array
from nntrain.errors import ConfigError

MAX_VIEW_COLUMNS = 100


def concatenate_batches(batches: Iterator[dict[str, Array]]) -> dict[str, Array]:
    """Concatenate each column of the one or more `batches`.

    The probability columns of a batch are views of one matrix. If there are many, they are copied, so that each can be
    freed once it is concatenated, and the peak memory is not twice the size of the result.
    """
    first_batch = next(batches)
    parts: defaultdict[str, list[Array]] = defaultdict(list)
    for batch in batches:
        for name, values in batch.items():
            parts[name].append(values.copy() if len(batch) > MAX_VIEW_COLUMNS else values)
    if not parts:
        return {name: np.asarray(values) for name, values in first_batch.items()}  # file names are a `TextColumn`
    return {name: np.concatenate([values, *parts.pop(name)]) for name, values in first_batch.items()}


def prepend_kept_columns(kept: Mapping[str, Any], indices: Array | None, columns: dict[str, Array]) -> dict[str, Any]:
    for name in kept:
        if name in columns:
            raise ConfigError(
                f"--keep {name}: the name conflicts with a prediction column", hint="rename the input column"
            )
    return {name: cells if indices is None else cells[indices] for name, cells in kept.items()} | columns
