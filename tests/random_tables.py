"""Random in-memory tables, and a short fit to them, for the statistical tests of ensembles."""

import numpy as np

import nntrain

WIDE_LAYERS = [{"type": "dense", "units": 48}] * 2


def make_table(row_count, compute_target, seed=0, input_count=5):
    """Return standard normal columns x0, x1, ... and the column y = compute_target(x, standard normal noise)."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(input_count, row_count))
    inputs = {f"x{index}": column for index, column in enumerate(x)}
    return inputs | {"y": compute_target(x, rng.normal(size=row_count))}


def make_noise_table(row_count, seed=0):
    """Return `row_count` rows whose numeric target is independent of its inputs."""
    return make_table(row_count, lambda x, noise: noise, seed)


def fit_table(table, epochs=40, data=(), early_stopping=True, **model):
    """Fit `WIDE_LAYERS` to `table`. `data` and `model` are further keys of the config blocks of those names."""
    config = {
        "data": {"train": table, "target": "y", **dict(data)},
        "model": {"layers": WIDE_LAYERS} | model,
        "optimizer": {"learning_rate": 0.01},
        "training": {"epochs": epochs, "batch_size": 32},
    }
    if not early_stopping:
        config["early_stopping"] = None
    return nntrain.fit(config)
