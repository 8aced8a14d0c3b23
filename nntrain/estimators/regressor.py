"""`NetworkRegressor`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from nntrain.config.document import ConfigDocument
from nntrain.config.loading import ConfigSource
from nntrain.dataset import Array
from nntrain.estimators.base import BaseNetworkEstimator, stack_targets
from nntrain.estimators.errors import ConfigValueError
from nntrain.io.cells import Cells
from nntrain.preprocessing.task_inference import REGRESSION


class NetworkRegressor(RegressorMixin, BaseNetworkEstimator):
    """A neural network regressor for one target or several, which predicts a distribution for each row.

    A parameter that is None has its value from `config`, or else is selected from the data, as by `nntrain fit`.

    Parameters
    ----------
    hidden_layer_sizes : sequence of int
        The units of each dense layer of a single network. By default, the model is an ensemble that suits the data.
    activation : str
        The activation function of those layers. By default "relu".
    dropout : float
        The dropout probability of those layers. By default 0.
    ensemble : int
        The number of networks.
    optimizer : str
        The type of the optimizer, such as "adam", "adamw", "sgd" or "lbfgs".
    learning_rate : float
        The peak learning rate.
    weight_decay : float or "evidence"
        The coefficient of the L2 penalty.
    epochs : int
        The maximum number of passes over the training rows.
    batch_size : int or "full"
        The number of rows per step.
    early_stopping : bool
        Whether to restore the weights of the epoch with the lowest validation loss.
    validation_fraction : float
        The fraction of the rows that is held out for early stopping and calibration. An ensemble holds out folds.
    time_limit : float
        The maximum duration of `fit`, in seconds.
    output : str or dict
        The likelihood, such as "poisson", "gamma" or {"type": "quantile", "levels": [0.1, 0.9]}.
    n_jobs : int
        The number of threads, or -1 for all cores. By default all cores, or `OMP_NUM_THREADS` if that is lower.
    random_state : int or RandomState
        The seed. By default 0, so a fit is reproducible.
    config : dict or path
        Any other settings, as nested mappings, as dotted keys, or in a YAML file.

    Attributes
    ----------
    model_ : nntrain.Model
        The trained model.
    config_ : dict
        All settings, including the automatic ones. As `config`, it repeats the fit.
    n_outputs_, n_features_in_ : int
        The numbers of targets and of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if `X` was a data frame with string names.
    """

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] | int | None = None,
        *,
        activation: str | None = None,
        dropout: float | None = None,
        ensemble: int | None = None,
        optimizer: str | None = None,
        learning_rate: float | None = None,
        weight_decay: float | str | None = None,
        epochs: int | None = None,
        batch_size: int | str | None = None,
        early_stopping: bool | None = None,
        validation_fraction: float | None = None,
        time_limit: float | None = None,
        output: str | Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        config: ConfigSource = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.dropout = dropout
        self.ensemble = ensemble
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.epochs = epochs
        self.batch_size = batch_size
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.time_limit = time_limit
        self.output = output
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.config = config

    def predict(self, X: Any, return_std: bool = False, quantiles: Any = None) -> Array | tuple[Array, Array]:
        """Return the means for `X`, of shape (n_samples,) or (n_samples, n_outputs). A quantile output has medians.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features, as in `fit`.
        return_std : bool, default=False
            Return a tuple of the means and the standard deviations, which include the noise.
        quantiles : float or sequence of float, default=None
            Return the quantiles at these levels instead of the means. A sequence adds a last axis of its length.
        """
        if quantiles is not None:
            if return_std:
                raise ConfigValueError("both return_std and quantiles are set", hint="call predict once for each")
            return self._predict_quantiles(X, np.asarray(quantiles, float))
        if return_std:
            moments = stack_targets(self._predict_targets(X, self._compute_moments))
            return moments[..., 0], moments[..., 1]
        return stack_targets(self._predict_targets(X, lambda distribution: distribution.compute_mean()[:, 0]))

    def _compute_moments(self, distribution: Any) -> Array:
        """Return the (rows, 2) means and standard deviations of the `distribution` of one target."""
        if not all("std" in head.onnx_output_names for head in self.model_.head.target_heads):
            raise ConfigValueError(
                "return_std is set, but a quantile output has no standard deviation", hint="pass quantiles instead"
            )
        return np.hstack([distribution.compute_mean(), distribution.compute_std()])

    def _predict_quantiles(self, X: Any, levels: Array) -> Array:
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ConfigValueError(f"quantiles must be one or more levels between 0 and 1, not {levels.tolist()}")
        flat_levels = levels.ravel().tolist()

        def compute_quantiles(distribution: Any) -> Array:
            for head in self.model_.head.target_heads:
                head.check_column_options(self.model_.make_column_options(flat_levels))
            values = np.hstack([distribution.compute_quantile(level) for level in flat_levels])
            return values.reshape(len(values), *levels.shape)

        return stack_targets(self._predict_targets(X, compute_quantiles))

    def _encode_targets(self, targets: Sequence[Array], names: Sequence[str], document: ConfigDocument) -> list[Cells]:
        """Return `targets` as floats. A row may lack some of several targets."""
        document.set_value("data.task", REGRESSION, "y")
        document.set_value("data.classes", None, "y")
        finite = True if len(targets) == 1 else "allow-nan"
        return [
            check_array(values, dtype=float, ensure_2d=False, ensure_all_finite=finite, input_name="y")
            for values in targets
        ]
