"""Loads model.h5, and rejects a model whose stored state is inconsistent."""

from pathlib import Path

import numpy as np

from nntrain.errors import DataError, NntrainError
from nntrain.io.archive import load_archive
from nntrain.model.model import Model


def load_model(path: Path) -> Model:
    state = load_archive(path, "model")
    try:
        model = Model.from_state_dict(state)
        _check_consistency(model)
    except (NntrainError, LookupError, ValueError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DataError(
            f"{path}: this version of nntrain cannot load the model ({cause})",
            hint="upgrade nntrain, or retrain the model",
        ) from None
    return model


def _check_consistency(model: Model) -> None:
    """Raise at load time, rather than during prediction, if the stored state is inconsistent."""
    for index, member in enumerate(model.members):
        if not np.isfinite(member.network.storage).all():
            raise ValueError(f"the weights of member {index} contain NaN or infinity")
        if not 0 < member.weight < np.inf:
            raise ValueError(
                f"the mixture weight of member {index} must be positive and finite, but is {member.weight}"
            )
        distribution = member.head.predict_distribution(np.zeros((1, member.head.logit_count)), member.noise)
        member.head.build_columns(model.calibrate_distribution(distribution), model.make_column_options())
