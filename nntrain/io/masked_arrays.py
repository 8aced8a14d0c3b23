"""NumPy masked arrays, whose masked elements are missing values. Detecting them does not import numpy.ma."""

from typing import Any

import numpy as np

from nntrain.dataset import Array


def is_masked_array(values: Any) -> bool:
    """Return whether `values` is a masked array with at least one masked element."""
    return isinstance(values, np.ndarray) and hasattr(values, "mask") and not values.dtype.names and values.mask.any()


def fill_masked_values(values: Any) -> Array:
    """Return `np.asarray(values)` with NaN, NaT or None for each masked element. `values` may be a list of rows."""
    if isinstance(values, list | tuple) and any(map(is_masked_array, values)):
        return fill_masked_values(np.ma.stack(values))
    if not is_masked_array(values):
        return np.asarray(values)
    if values.dtype.kind in "biuf":
        return np.where(values.mask, np.nan, values.data)
    missing_value: Any = np.array("NaT", values.dtype) if values.dtype.kind in "Mm" else None
    return np.where(values.mask, missing_value, values.data)
