"""Generated data and in-memory fits for the tests of the likelihood heads."""

import numpy as np

from nntrain.config.config import Config
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.model.fit import fit_model

HIDDEN_LAYERS = [{"type": "dense", "units": 8, "activation": "tanh"}]


def draw_targets(family, means, rng):
    """Draw a target with each of `means` from the distribution `family`."""
    match family:
        case "poisson":
            return rng.poisson(means).astype(float)
        case "negative_binomial":
            return rng.negative_binomial(2, 2 / (2 + means)).astype(float)
        case "gamma":
            return rng.gamma(3, means / 3)
        case "tweedie":  # power 1.5, dispersion 2
            return rng.gamma(rng.poisson(np.sqrt(means)), np.sqrt(means))
    return np.log(means) + 0.5 * rng.standard_t(4, len(means))


def draw_rows(family, row_count, seed=0, has_exposure=False):
    """Return columns whose target `y` has the log mean 1 + 0.5 a - 0.3 b, plus the log of the exposure `years`."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, row_count))
    exposure = {"years": rng.uniform(0.1, 3, row_count)} if has_exposure else {}
    means = np.exp(1 + 0.5 * a - 0.3 * b) * exposure.get("years", 1)
    return {"a": a, "b": b, **exposure, "y": draw_targets(family, means, rng)}


def resolve_rows(rows, model, data=None, training=None, **blocks):
    """Return the resolved config and the splits for the columns `rows` and these config blocks."""
    exposure = {"exposure": "years"} if "years" in rows else {}
    data = {"train": "-", "target": "y", "task": "regression", **exposure, **(data or {})}
    training = {"threads": 1, **(training or {})}
    config = Config.model_validate({"data": data, "model": model, "training": training, **blocks})
    splits = load_splits(config, rows)
    return resolve_config(config, splits), splits


def fit_rows(rows, model, **blocks):
    return fit_model(*resolve_rows(rows, model, **blocks))
