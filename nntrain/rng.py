"""Independent random number generators, one per purpose, so that drawing from one does not affect the others."""

import zlib
from typing import Literal

import numpy as np

type Purpose = Literal[
    "bagging",
    "batch norm",
    "folds",
    "generated",
    "gradcheck",
    "head",
    "inspect",
    "lanczos",
    "masks",
    "members",
    "noise",
    "paths",
    "reference",
    "samples",
    "shuffle",
    "sketch",
    "split",
    "swapping",
    "sweep",
]
"""These strings are hashed into seeds. Renaming one changes the splits and the results of stored runs."""


def make_rng(seed: int, purpose: Purpose, *counters: int) -> np.random.Generator:
    """Return the generator for `purpose`. `counters`, such as an epoch, select one of its independent streams."""
    return _make_named_rng(seed, purpose, *counters)


def make_parameter_rng(seed: int, parameter_name: str) -> np.random.Generator:
    """Return the generator that initializes the parameter `parameter_name`."""
    return _make_named_rng(seed, f"weights {parameter_name}")


def sample_indices(row_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` ascending indices below `row_count`, deterministically.

    They are random, because a fixed stride could coincide with a period in the data.
    """
    if row_count <= max_count:
        return np.arange(row_count)
    return np.sort(make_rng(0, "inspect").choice(row_count, max_count, replace=False))


def _make_named_rng(seed: int, name: str, *counters: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode()), *counters])
