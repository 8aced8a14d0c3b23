"""The base class of both estimators: it builds a table and a config from the arguments of `fit`, and trains on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from nntrain.config.config import Config
from nntrain.config.data_splits import load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.document import ConfigDocument
from nntrain.config.resolved import dump_settings
from nntrain.dataset import Array
from nntrain.errors import ConfigError, DataError
from nntrain.estimators.errors import raise_as_value_errors
from nntrain.estimators.features import (
    NUMERIC_DTYPE_KINDS,
    build_table,
    check_features,
    get_column_names,
    is_data_frame,
    to_dense,
    to_prediction_source,
)
from nntrain.estimators.settings import build_document, get_setting
from nntrain.io.cells import Cells, normalize_cell
from nntrain.io.dataframe import from_arrays
from nntrain.io.masked_arrays import fill_masked_values
from nntrain.io.table import Table, generate_column_names
from nntrain.model.fit import fit_model
from nntrain.model.model import Model
from nntrain.preprocessing.task_inference import CLASSIFICATION
from nntrain.stored_format import Settings

MIN_TRAINING_ROWS = 2
COLUMN_KEYS = ("inputs", "ignore", "columns", "weights", "exposure", "group", "time")  # of `data`; they name columns
TARGET_KEYS = ("train", "target", "task", "classes")  # of `data`; the arguments of `fit` replace them


class BaseNetworkEstimator(MultiOutputMixin, BaseEstimator, ABC):
    """A subclass declares its parameters, which `build_document` converts, and encodes and predicts its targets."""

    model_: Model
    config_: Settings
    n_outputs_: int

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model, and return `self`.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            Numbers, categories, dates or text, with any missing values. An array may also hold one image per row.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows in the loss. A row with the weight 0 is excluded.
        """
        start_time = monotonic()
        self.__dict__.pop("model_", None)  # after a failure, an earlier model would not match the other attributes
        with raise_as_value_errors():
            document = build_document(self.get_params(deep=False))
            table = self._build_training_table(X, y, sample_weight, document)
            with document.locate_errors():
                user_config = _skip_split_detection(_keep_all_features(document.validate(Config), table))
                self.model_, settings = _fit_table(user_config, table, start_time)
        self.config_ = dump_settings(settings)
        for key in TARGET_KEYS if sample_weight is None else (*TARGET_KEYS, "weights"):
            self.config_["data"].pop(key, None)
        return self

    def _build_training_table(self, X: Any, y: Any, sample_weight: Any, document: ConfigDocument) -> Table:
        """Return the features, followed by the targets and the weights, and name those columns in `document`."""
        X = check_features(X, MIN_TRAINING_ROWS)
        validate_data(self, X, y, skip_check_array=True)
        table = self._build_feature_table(X, document)
        targets = _split_targets(y)
        check_consistent_length(X, targets[0])
        self.n_outputs_ = len(targets)
        names = _make_unique_names(_get_target_names(y, len(targets)), table.columns)
        document.set_value("data.train", "-", "X")
        document.set_value("data.target", names[0] if len(names) == 1 else names, "y")
        columns = table.columns | dict(zip(names, self._encode_targets(targets, names, document), strict=True))
        table = replace(table, columns=columns, array_target_names=() if table.array is None else names)
        return table if sample_weight is None else _add_sample_weights(table, sample_weight, document)

    def _build_feature_table(self, X: Any, document: ConfigDocument) -> Table:
        """Return a table of `X`. A numeric array is not split into columns, unless `document` names some."""
        if hasattr(self, "feature_names_in_"):
            return build_table(X)
        if not is_data_frame(X):
            names_columns = any(get_setting(document, "data", key) for key in COLUMN_KEYS)
            if X.ndim > 2 or (X.dtype.kind in NUMERIC_DTYPE_KINDS and not names_columns):
                return from_arrays("X", X, None)
        return build_table(X, generate_column_names(X.shape[1]))

    @abstractmethod
    def _encode_targets(self, targets: Sequence[Array], names: Sequence[str], document: ConfigDocument) -> list[Cells]:
        """Validate the (rows,) `targets`, return their table columns, and set their task in `document`."""

    def _check_prediction_features(self, X: Any) -> Any:
        """Validate `X` against the features of `fit`, and return it as the `data` argument of `Model.predict`."""
        check_is_fitted(self)
        X = check_features(X, min_row_count=1)
        validate_data(self, X, reset=False, skip_check_array=True)
        has_names = hasattr(self, "feature_names_in_") and is_data_frame(X) and isinstance(get_column_names(X)[0], str)
        return to_prediction_source(X, self.model_.encoder.schema, has_names)

    def _predict_targets(self, X: Any, compute_values: Callable[[Any], Array]) -> list[Array]:
        """Return, for each target, `compute_values` of its predictive distribution for the rows of `X`."""
        with raise_as_value_errors():
            source = self._check_prediction_features(X)
            batches = self.model_.map_distributions(
                source, lambda distribution: [compute_values(marginal) for marginal in distribution.get_marginals()]
            )
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def stack_targets(columns: Sequence[Array]) -> Array:
    """Return the only element of `columns`, or all of them stacked along axis 1."""
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)


def _fit_table(user_config: Config, table: Table, start_time: float) -> tuple[Model, Config]:
    """Return the model of `user_config` for `table`, and its resolved settings."""
    if limit := user_config.training.time_limit:
        from nntrain.model.time_limit.deadline import Deadline
        from nntrain.model.time_limit.fit import fit_before_deadline

        deadline = Deadline(limit, start_time)
        return fit_before_deadline(user_config, deadline.read_data(partial(load_splits, user_config, table)), deadline)
    splits = load_splits(user_config, table)
    config = resolve_config(user_config, splits)
    return fit_model(config, splits), config.settings


def _split_targets(y: Any) -> list[Array]:
    """Return a (rows,) array for each target in `y`. The columns of a data frame keep their own dtypes."""
    if is_data_frame(y) and y.shape[1]:
        return [
            np.asarray(y.iloc[:, index] if hasattr(y, "iloc") else y[name])
            for index, name in enumerate(get_column_names(y))
        ]
    array = fill_masked_values(to_dense(y, "y"))
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise DataError(f"y must have the shape (n_samples,) or (n_samples, n_outputs), not {array.shape}")
    return [array] if array.ndim == 1 else list(array.T)


def _get_target_names(y: Any, target_count: int) -> list[str]:
    """Return the names of the series or data frame `y`, or generated names if it has none."""
    names: list[Any] = get_column_names(y) if is_data_frame(y) else [getattr(y, "name", None)]
    if len(names) == target_count and all(isinstance(name, str) and normalize_cell(name) for name in names):
        return list(map(normalize_cell, names))
    return ["target"] if target_count == 1 else [f"target_{number}" for number in range(1, target_count + 1)]


def _make_unique_names(names: Sequence[str], used_names: Collection[str]) -> list[str]:
    """Return `names`, with underscores appended to each one that is in `used_names` or is a duplicate."""
    unique_names: list[str] = []
    for name in names:
        while name in used_names or name in unique_names:
            name += "_"
        unique_names.append(name)
    return unique_names


def _add_sample_weights(table: Table, sample_weight: Any, document: ConfigDocument) -> Table:
    """Return the rows of `table` with a positive `sample_weight`, and a column of those weights."""
    if get_setting(document, "data", "weights"):
        raise ConfigError("both sample_weight and data.weights are set", hint="remove one of them")
    if np.isscalar(sample_weight):
        sample_weight = np.full(len(table), sample_weight)
    weights = check_array(
        sample_weight, dtype=float, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (len(table),):
        raise DataError(f"sample_weight must have the shape {(len(table),)}, not {weights.shape}")
    if not weights.any():
        raise DataError("every sample weight is zero", hint="pass at least one positive weight")
    [name] = _make_unique_names(["sample_weight"], table.columns)
    document.set_value("data.weights", name, "sample_weight")
    table = replace(table, columns=table.columns | {name: weights})
    if weights.all():
        return table
    return replace(table, locate_row=table.describe_row).take_rows(np.flatnonzero(weights))


def _keep_all_features(config: Config, table: Table) -> Config:
    """Return `config` with every column of `table` that has no other role in `data.inputs`, so that none is dropped."""
    data = config.data
    if table.array is not None or data.inputs is not None:
        return config
    role_names = filter(None, (*data.targets, *data.ignore, data.weights, data.exposure, data.group))
    other_names = {table.find_column(name) for name in role_names}
    return config.with_data(inputs=[name for name in table.columns if name not in other_names])


def _skip_split_detection(config: Config) -> Config:
    """Return `config` with a random split if no row is ever held out, so that the choice of a split has no effect."""
    data = config.data
    model = config.model
    holds_out_rows = data.validation != 0 or data.test or model.bagging
    may_refit_on_folds = data.task != CLASSIFICATION and (
        model.outputs or not model.output or model.output.allows_noise_refits
    )
    if holds_out_rows or may_refit_on_folds or data.split or data.group or data.time:
        return config
    return config.with_data(split="random")
