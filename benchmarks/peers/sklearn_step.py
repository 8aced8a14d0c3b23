"""Train an epoch of a dense workload in scikit-learn, with input and parameter validation disabled."""

from collections.abc import Callable, Collection

import numpy as np
from sklearn import set_config
from sklearn.neural_network import MLPClassifier, MLPRegressor
from workloads import Workload


def list_options(workload: Workload) -> list[str]:
    return []


def build_epoch_function(workload: Workload, options: Collection[str]) -> Callable[[], object]:
    set_config(assume_finite=True, skip_parameter_validation=True)
    inputs, targets = workload.generate_data()
    is_regression = workload.output_type == "linear"
    estimator_class = MLPRegressor if is_regression else MLPClassifier
    model = estimator_class(
        hidden_layer_sizes=workload.hidden_sizes,
        activation=workload.activation.replace("sigmoid", "logistic"),
        solver="adam" if workload.optimizer == "adam" else "sgd",
        momentum=0.9 if workload.optimizer in ("momentum", "nesterov") else 0.0,
        nesterovs_momentum=workload.optimizer == "nesterov",
        batch_size=workload.batch_size,
        alpha=0,
    )
    fit_options = {} if is_regression else {"classes": np.arange(workload.output_count)}
    return lambda: model.partial_fit(inputs, targets, **fit_options)
