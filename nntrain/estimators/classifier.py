"""`NetworkClassifier`."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.multiclass import check_classification_targets

from nntrain.config.defaults.positive_class import is_first_class_positive
from nntrain.config.document import ConfigDocument
from nntrain.config.loading import ConfigSource
from nntrain.dataset import Array, find_unique
from nntrain.distributions.discrete import Categorical
from nntrain.errors import ConfigError, DataError
from nntrain.estimators.base import BaseNetworkEstimator, stack_targets
from nntrain.estimators.settings import get_setting
from nntrain.heads.targets import CategoricalTargets
from nntrain.io.cells import Cells, TextColumn, encode_labels, format_cell, normalize_cell, to_labels
from nntrain.io.limits import MAX_CLASSES
from nntrain.preprocessing.task_inference import CLASSIFICATION


class NetworkClassifier(ClassifierMixin, BaseNetworkEstimator):
    """A neural network classifier for one target or several, with calibrated probabilities by default.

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
    class_weight : "balanced" or dict
        The weight of each class in the loss, by label.
    threshold : float, str or dict
        The decision threshold for two classes, or the criterion that selects it on held-out rows.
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
    classes_ : ndarray of shape (n_classes,), or a list of such arrays for several targets
        The sorted labels, in the dtype of `y`.
    n_outputs_, n_features_in_ : int
        The numbers of targets and of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if `X` was a data frame with string names.
    """

    classes_: Array | list[Array]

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
        class_weight: Mapping[Any, float] | str | None = None,
        threshold: float | str | Mapping[str, float] | None = None,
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
        self.class_weight = class_weight
        self.threshold = threshold
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.config = config

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any) -> Array:
        """Return the labels for `X`, of shape (n_samples,) or (n_samples, n_outputs), with the model's threshold."""
        indices = self._predict_targets(X, self._predict_class_indices)
        classes_by_target = self.classes_ if isinstance(self.classes_, list) else [self.classes_]
        if len({classes.dtype.kind for classes in classes_by_target}) > 1:
            classes_by_target = [classes.astype(object) for classes in classes_by_target]
        return stack_targets([classes.take(index) for classes, index in zip(classes_by_target, indices, strict=True)])

    def _predict_class_indices(self, distribution: Categorical) -> Array:
        targets = cast(CategoricalTargets, self.model_.targets.by_target[0])  # several targets all have the index 1
        return distribution.predict_classes(self.model_.threshold, targets.positive_index)

    def predict_proba(self, X: Any) -> Array | list[Array]:
        """Return the (n_samples, n_classes) probabilities of `classes_`, or a list of them for several targets."""
        by_target = self._predict_targets(X, lambda distribution: distribution.compute_probabilities())
        return by_target[0] if len(by_target) == 1 else by_target

    def predict_log_proba(self, X: Any) -> Array | list[Array]:
        """Return the natural logarithm of `predict_proba(X)`, which is finite even if a probability underflows."""
        by_target = self._predict_targets(X, lambda distribution: distribution.log_probabilities)
        return by_target[0] if len(by_target) == 1 else by_target

    def _encode_targets(self, targets: Sequence[Array], names: Sequence[str], document: ConfigDocument) -> list[Cells]:
        classes_by_target, class_names_by_target, columns = zip(*map(_encode_classes, targets), strict=True)
        self.classes_ = classes_by_target[0] if len(targets) == 1 else list(classes_by_target)
        class_names = class_names_by_target[0]
        classes_setting = class_names if len(names) == 1 else dict(zip(names, class_names_by_target, strict=True))
        document.set_value("data.task", CLASSIFICATION, "y")
        document.set_value("data.classes", classes_setting, "y")
        has_requirement = isinstance(get_setting(document, "model", "threshold"), Mapping)
        is_binary = len(targets) == 1 and len(class_names) == 2
        if has_requirement and is_binary and not get_setting(document, "data", "positive_class"):
            is_first = is_first_class_positive(class_names, targets[0] != classes_by_target[0][0])
            document.set_value("data.positive_class", class_names[0 if is_first else 1], "y")
        if self.class_weight is not None:
            weights = _name_class_weights(self.class_weight, classes_by_target[0], class_names)
            document.set_value("training.class_weights", weights, "parameter class_weight")
        return list(columns)


def _encode_classes(labels: Array) -> tuple[Array, list[str], Cells]:
    """Return the sorted classes of the (rows,) `labels`, the model's name for each class, and the table column."""
    if labels.dtype.kind in "biuf":
        assert_all_finite(labels, input_name="y")
        classes = find_unique(labels)
        _check_classes(classes)
        return classes, to_labels(classes).tolist(), labels
    encoded = encode_labels(labels.tolist())
    if any(not isinstance(label, str) and not format_cell(label) for label in encoded.names):
        raise DataError("y contains a missing value", hint="remove the rows without a label")
    if len({isinstance(label, str) for label in encoded.names}) > 1:
        raise DataError("y contains both strings and other labels", hint="convert the labels to one type")
    unsorted_classes = np.array(encoded.names, labels.dtype)
    order = np.argsort(unsorted_classes)
    _check_classes(np.array(encoded.names) if labels.dtype == object else unsorted_classes)
    names = [normalize_cell(format_cell(label)) for label in encoded.names]
    if "" in names or len(set(names)) < len(names):  # such as "a" and "a ", which are equal in a table
        names = list(map(ascii, encoded.names))
    column = TextColumn.from_labels(encoded.rename_labels(names))
    return unsorted_classes[order], [names[index] for index in order], column


def _check_classes(classes: Array) -> None:
    check_classification_targets(np.repeat(classes, 3))  # without repeats, it warns about too many distinct labels
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise DataError(f"y has {len(classes):,} class(es), but a classifier requires 2 to {MAX_CLASSES:,}")


def _name_class_weights(class_weight: Any, classes: Array, class_names: Sequence[str]) -> Any:
    """Return `class_weight` as `training.class_weights`, whose keys are the `class_names` of the `classes`.

    As in scikit-learn, a label may be absent from `classes`, as it is in a fold, if every class has a weight.
    """
    if not isinstance(class_weight, Mapping):
        return class_weight
    name_by_label = dict(zip(classes.tolist(), class_names, strict=True))
    weights = {name_by_label[label]: float(weight) for label, weight in class_weight.items() if label in name_by_label}
    if len(weights) < min(len(class_weight), len(classes)):
        label = next(label for label in class_weight if label not in name_by_label)
        raise ConfigError(f"class_weight has the key {label!r}, which is not a label in y", hint="remove the key")
    return weights
