"""Specs of the training loop and of early stopping."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from nntrain.config.architecture import check_training_memory
from nntrain.config.base import Spec
from nntrain.config.heads import describe_targets
from nntrain.dataset import Array, Dataset
from nntrain.errors import ConfigError
from nntrain.heads.base import Head
from nntrain.heads.targets import ClassTargets, Targets
from nntrain.network.network import Network
from nntrain.training.early_stopping import LOG_EVIDENCE, EarlyStopping
from nntrain.training.minibatch import BatchSampler
from nntrain.training.validation import WEIGHTED_LOSS

MAX_BATCH_NORM_BATCH_SIZE = 65_536
MAX_LISTED_CLASSES = 30


class EarlyStoppingSpec(Spec):
    metric: str | None = None
    """The monitored metric: train_loss, or a validation metric such as accuracy. By default the validation loss, or
    log_evidence with weight_decay: evidence."""
    patience: int | None = Field(None, ge=1)
    """The number of epochs without improvement before training stops. By default derived from training.epochs."""
    min_delta: float = Field(0.0, ge=0)
    """The minimum change of `metric` that counts as an improvement."""
    train_weight: float | None = Field(None, ge=0, lt=1)
    """The weight of train_loss in the monitored validation loss. By default 0, or for a file with duplicate rows, the
    fraction of new rows that are expected to duplicate a training row."""

    def resolve_metric(self, head: Head, has_validation: bool, has_class_weights: bool) -> str | None:
        """Return the history column for `metric`, or None if `metric` is unset and `has_validation` is false."""
        if self.metric in ("train_loss", LOG_EVIDENCE) or (self.metric is None and not has_validation):
            return self.metric
        available = head.scalar_metric_names
        default = head.monitored_metric
        if has_class_weights:
            available.append(WEIGHTED_LOSS)
            default = WEIGHTED_LOSS if default == "loss" else default
        name = (self.metric or default).removeprefix("validation_")
        if name not in available:
            message = f"{self.metric} is not a metric of this task; choose one of: train_loss, {', '.join(available)}"
            raise ConfigError(message, ("early_stopping", "metric"))
        if not has_validation:
            message = f"{self.metric} requires validation rows; set data.validation, or monitor train_loss"
            raise ConfigError(message, ("early_stopping", "metric"))
        return f"validation_{name}"

    def build(self) -> EarlyStopping | None:
        """Return the `EarlyStopping` of a resolved spec, or None if `metric` or `patience` is unset."""
        if not (self.metric and self.patience):
            return None
        return EarlyStopping(self.metric, self.patience, self.min_delta, train_weight=self.train_weight or 0.0)


class NetworkCutoffSpec(Spec):
    """Ends the training of one network before the end of its learning rate schedule."""

    member: int = Field(ge=1)
    """The number of the network, as in the `member` column of history.csv."""
    epochs: int = Field(ge=1)
    """The last epoch."""
    steps: int | None = Field(None, ge=1)
    """The total number of steps, if the last epoch is incomplete."""


class CutoffsSpec(Spec):
    """The parts of a planned fit that were omitted to meet training.time_limit."""

    networks: list[NetworkCutoffSpec] = Field(default_factory=list)
    """The networks that were stopped."""
    max_selected: int | None = Field(None, ge=1)
    """The value that replaced model.portfolio.max_selected after the screening."""
    scored_rows: int | None = Field(None, ge=1)
    """The size of the sample of training rows on which the train metrics are computed. By default all rows."""


class TrainingSpec(Spec):
    epochs: int | None = Field(None, ge=1, le=10**9)
    """The maximum number of passes over the training rows. By default derived from the size of the data."""
    batch_size: Annotated[int, Field(ge=1, le=10**12)] | Literal["full"] | None = None
    """The number of rows per step: 1 for online SGD, or full for all rows. By default derived from the row count."""
    sampling: Literal["shuffled", "in_order", "with_replacement"] = "shuffled"
    """The method by which each epoch samples the training rows."""
    class_weights: Literal["balanced"] | dict[str, Annotated[float, Field(gt=0)]] | None = None
    """Loss weights by class label, where an unlisted class has the weight 1. balanced equalizes the class totals."""
    metrics: list[str] = Field(default_factory=list)
    """Validation metrics to log after each epoch, in addition to the loss and the accuracy or rmse."""
    threads: int | None = Field(None, ge=1, le=1024)
    """The maximum number of threads. By default the available cores, or fewer for a small network."""
    dtype: Literal["float32", "float64"] = "float32"
    """The floating-point precision."""
    checkpoint_seconds: float | None = Field(None, ge=0)
    """The interval between checkpoints. By default 2 seconds, or more if saving would take over 2% of the time."""
    time_limit: float | None = Field(None, gt=0, le=10**9)
    """The seconds from the start of a fit to its end. The settings that the config omits are chosen to use this time.
    The run's config.yaml has those settings instead of the limit."""
    cutoffs: CutoffsSpec | None = None
    """Where a fit with a time limit stopped ahead of its plan. It is written to config.yaml, to repeat that run."""

    def get_batch_size(self, row_count: int) -> int:
        return min(self.batch_size, row_count) if isinstance(self.batch_size, int) else row_count

    def build_sampler(self, network: Network, row_count: int) -> BatchSampler:
        batch_size = self.get_batch_size(row_count)
        if network.uses_batch_statistics:
            key = ("training", "batch_size")
            if not 2 <= batch_size <= MAX_BATCH_NORM_BATCH_SIZE:
                message = (
                    f"batch norm requires a batch size from 2 to {MAX_BATCH_NORM_BATCH_SIZE:,}, not {batch_size:,}"
                )
                raise ConfigError(message, key, hint="change training.batch_size, or set batch_norm to false")
            hint = "with batch norm, reduce training.batch_size"
            check_training_memory(network, 3 * batch_size * network.activation_count, hint, key)
        return BatchSampler(batch_size, self.sampling, network.uses_batch_statistics)

    def check_metrics(self, head: Head) -> None:
        available = head.scalar_metric_names
        for name in self.metrics:
            if name not in available:
                message = f"{name} is not a metric of this task; choose from: {', '.join(available)}"
                raise ConfigError(message, ("training", "metrics"))

    def build_class_weights(self, targets: Targets, train: Dataset) -> Array | None:
        key = ("training", "class_weights")
        if self.class_weights is None:
            return None
        if not isinstance(targets, ClassTargets):
            message = f"class weights require one categorical target, but {describe_targets(targets)}"
            raise ConfigError(message, key, hint="use data.weights for sample weights")
        labels = targets.classes[0]
        if self.class_weights == "balanced":
            totals = np.zeros(len(labels))
            for chunk in train.iter_chunks():
                assert chunk.targets is not None
                weights = None if chunk.weights is None else chunk.weights[chunk.row_indices]
                totals += np.bincount(chunk.targets[chunk.row_indices, 0].astype(np.intp), weights, len(labels))
            return totals.mean() / np.where(totals > 0, totals, totals.mean())
        for label in self.class_weights:
            if label not in labels:
                listed = ", ".join(labels[:MAX_LISTED_CLASSES])
                raise ConfigError(
                    f"{label!r} is not a class of the target", (*key, label), hint=f"the classes are {listed}"
                )
        return np.array([self.class_weights.get(label, 1.0) for label in labels])
