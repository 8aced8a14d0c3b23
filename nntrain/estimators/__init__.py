"""scikit-learn estimators. They train in memory, and require the extra `sklearn`."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "nntrain.estimators requires scikit-learn; install nntrain with the extra `sklearn`", name="sklearn"
    )

from nntrain.estimators.classifier import NetworkClassifier
from nntrain.estimators.regressor import NetworkRegressor

__all__ = ["NetworkClassifier", "NetworkRegressor"]
