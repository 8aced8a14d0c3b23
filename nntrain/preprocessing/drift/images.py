"""The statistics of an image or a signal that change with the camera, the lighting or the decoder."""

from collections.abc import Sequence

import numpy as np

from nntrain.arithmetic import ceil_div
from nntrain.dataset import Array, ArrayDataset

MAX_SCAN_LINES = 16  # the rows of pixels that are read from each image
CHUNK_VALUES = 1 << 20


def list_image_statistics(shape: Sequence[int]) -> list[str]:
    """Return the names of the statistics of an image of the (height, width, channels) `shape`."""
    channel_count = shape[2]
    channel_names = ["red", "green", "blue"] if channel_count == 3 else [f"channel {i}" for i in range(channel_count)]
    balance_names = [f"{name} balance" for name in channel_names] if channel_count > 1 else []
    return ["brightness", "contrast", "sharpness", *balance_names]


def compute_image_statistics(dataset: ArrayDataset, shape: Sequence[int]) -> Array:
    """Return the (rows, statistics) values that `list_image_statistics` names, in the unit of the pixels.

    They are the mean, the standard deviation, the mean absolute difference between horizontal neighbors, and each
    channel's mean minus the overall mean.
    """
    height, width, channel_count = shape
    step = ceil_div(height, MAX_SCAN_LINES)
    scan_lines = dataset.numeric.reshape(len(dataset.numeric), *shape)[:, step // 2 :: step]
    chunk_count = max(1, len(dataset) * scan_lines[:1].size // CHUNK_VALUES)
    results = []
    for rows in np.array_split(dataset.row_indices, chunk_count):
        pixels = scan_lines[rows].transpose(0, 3, 1, 2).astype(np.float32, order="C")
        channel_means = pixels.mean(axis=(2, 3), dtype=float)
        brightness = channel_means.mean(axis=1)
        sharpness = np.abs(np.diff(pixels)).mean(axis=(1, 2, 3)) if width > 1 else np.zeros(len(rows))
        balances = [channel_means - brightness[:, None]] if channel_count > 1 else []
        results.append(np.column_stack([brightness, pixels.std(axis=(1, 2, 3)), sharpness, *balances]))
    return np.concatenate(results)
