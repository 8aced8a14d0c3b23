"""Builds data splits from a `data` block alone."""

import numpy as np

from nntrain.config.data_splits import SplitOptions, load_training_rows, split_dataset


def build_splits(spec, dtype=np.float32, raw=None, **options):
    """Split and encode the training file of `spec`, or the dataset `raw`. `options` are fields of SplitOptions."""
    split_options = SplitOptions(dtype=np.dtype(dtype).name, **options)
    if raw is not None:
        return split_dataset(spec, split_options, raw)
    return split_dataset(spec, split_options, load_training_rows(spec, split_options.task_hint), in_place=True)
