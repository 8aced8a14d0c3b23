"""Array layouts and special functions for the distributions.

They replace scipy.special, whose import would dominate the run time of `predict` on a small file.
"""

import math
import sys
from collections.abc import Callable

import numpy as np

from nntrain.dataset import Array
from nntrain.rng import make_rng

LOGIT_STEP = 1e-6
_MIN_FLOAT = -sys.float_info.max


def to_column_major(values: Array) -> Array:
    """Return `values` in float64 and Fortran order. NumPy reduces short contiguous rows many times more slowly."""
    return np.asarray(values, np.float64, order="F")


def broadcast_rows(row: Array, row_count: int) -> Array:
    """Return a (row_count, ...) view of the (1, ...) array `row`. `np.broadcast_to` takes five times as long."""
    row = np.ascontiguousarray(row)
    return np.ndarray((row_count, *row.shape[1:]), row.dtype, row, 0, (0, *row.strides[1:]))


def drop_broadcast_rows(values: Array) -> Array:
    """Return only the first row of `values` if it is a view from `broadcast_rows`, and otherwise all of it."""
    return values if values.strides[0] else values[:1]


def zero_missing_targets(terms: Array, encoded: Array) -> Array:
    """Return (..., targets) `terms` with 0 where the broadcastable `encoded` is NaN. A single target is never NaN."""
    if encoded.shape[-1] == 1 or not (is_missing := np.isnan(encoded)).any():
        return terms
    return np.where(is_missing, 0.0, terms)


def logsumexp(values: Array, axis: int = 1) -> Array:
    if values.shape[axis] == 1:
        return values.squeeze(axis)
    largest = values.max(axis, keepdims=True, initial=_MIN_FLOAT)
    terms = values - largest
    with np.errstate(divide="ignore"):
        return np.log(np.exp(terms, out=terms).sum(axis)) + largest.squeeze(axis)


def log_softmax(logits: Array) -> Array:
    """Return the log probabilities for `logits`, normalized along axis 1."""
    centered = logits - logits.max(1, keepdims=True)
    centered -= np.log(np.exp(centered).sum(1, keepdims=True))
    return centered


def log_sigmoid(logits: Array) -> Array:
    return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))


def argmax_rows(values: Array) -> Array:
    """Return `values.argmax(1)`, vectorized across rows if `values` has many rows and few columns."""
    row_count, column_count = values.shape
    if column_count > 32 or row_count < 512:
        return values.argmax(1)
    if column_count == 2:
        return (values[:, 1] > values[:, 0]).astype(np.intp)
    is_maximum = ~(values < values.max(1, keepdims=True))
    reversed_indices = np.arange(column_count, 0, -1, dtype=np.uint8)
    return column_count - (is_maximum * reversed_indices).max(1).astype(np.intp)


def sample_uniform_rows(seed: int, first_row: int, shape: tuple[int, ...]) -> Array:
    """Draw uniforms in [0, 1) of `shape`. Row i depends only on `seed` and on its file index `first_row` + i."""
    generator = make_rng(seed, "samples")
    generator.bit_generator.advance(first_row * math.prod(shape[1:]))  # type: ignore[attr-defined]
    return generator.random(shape)


def sample_categorical(log_weights: Array, uniforms: Array) -> Array:
    """Convert (rows, count) `uniforms` to category indices, given (rows, categories) `log_weights`."""
    indices = np.zeros(uniforms.shape, np.intp)
    for boundary in np.exp(log_weights).cumsum(1).T[:-1]:
        indices += uniforms >= boundary[:, None]
    return indices


def differentiate_by_logits(function: Callable[[Array], Array], logits: Array) -> Array:
    """Return the (rows, ..., logits) Jacobian of the row-wise `function` at `logits`, by central differences."""
    units = np.arange(logits.shape[1])
    steps = (LOGIT_STEP * (units == unit) for unit in units)
    return np.stack([function(logits + step) - function(logits - step) for step in steps], -1) / (2 * LOGIT_STEP)
