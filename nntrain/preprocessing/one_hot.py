"""Detection and decoding of one-hot target arrays, the class encoding of Keras and other libraries."""

from dataclasses import replace

import numpy as np

from nntrain.io.table import Table

ONE_HOT_TARGET_NAME = "target"


def is_one_hot(table: Table) -> bool:
    """Return whether `table` has a target array with exactly one 1 in each row, and 0 elsewhere.

    Named target columns are never treated as one-hot, because the config lists them individually.
    """
    if len(table.array_target_names) < 2 or ONE_HOT_TARGET_NAME in table.columns:
        return False
    row_sums = np.zeros(len(table.columns[table.array_target_names[0]]), np.int32)
    for name in table.array_target_names:
        cells = table.columns[name]
        if not isinstance(cells, np.ndarray) or not ((cells == 0) | (cells == 1)).all():
            return False
        row_sums += cells == 1
    return bool((row_sums == 1).all())


def decode_one_hot(table: Table) -> Table:
    """Return `table` with its one-hot targets replaced by one column of zero-based class indices."""
    columns = dict(table.columns)
    class_indices = sum(
        np.int32(index) * (columns.pop(name) == 1) for index, name in enumerate(table.array_target_names)
    )
    columns[ONE_HOT_TARGET_NAME] = np.asarray(class_indices)
    return replace(table, columns=columns, array_target_names=[ONE_HOT_TARGET_NAME])
