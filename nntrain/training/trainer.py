"""The training loop: runs epochs, validates, and applies early stopping."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from nntrain.errors import DivergedError
from nntrain.network.network import Network
from nntrain.stored_format import TrainerState, Weights
from nntrain.training.early_stopping import EarlyStopping, get_minimized_score
from nntrain.training.events import EpochEnd, EpochProgress
from nntrain.training.validation import Validator


class TrainingMethod[State = Any](Protocol):
    """An algorithm that updates a network's weights, one epoch at a time. `State` is a `stored_format.MethodState`."""

    learning_rate: float | None  # of the most recent step
    stop_reason: str | None  # set when the method has converged or cannot continue

    def run_epoch(self, completed_epochs: int, /) -> Generator[float, None, float]:
        """Run one epoch and return its mean loss. Yield the completed fraction whenever `state_dict` may be called."""

    def observe_score(self, score: float) -> None:
        """Record the epoch's `score` on the monitored metric. Lower is better."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class Trainer:
    """Trains `network` in place with `method`.

    `epoch` counts the completed epochs. `monitored_metric` is the history column that early stopping and the plateau
    schedule use. `extra_metrics` holds additional history columns, which `method` updates in place.

    The `train_loss` of an epoch is the mean over its steps, which belongs to no single set of weights. If
    `compute_train_loss` is set, its result at the end of the epoch is logged instead.
    """

    def __init__(
        self,
        network: Network,
        method: TrainingMethod,
        max_epochs: int,
        validator: Validator | None = None,
        early_stopping: EarlyStopping | None = None,
        extra_metrics: Mapping[str, float | None] | None = None,
        compute_train_loss: Callable[[], float | None] | None = None,
    ) -> None:
        self.network = network
        self.method = method
        self.max_epochs = max_epochs
        self.validator = validator
        self.early_stopping = early_stopping
        self.extra_metrics = extra_metrics or {}
        self.compute_train_loss = compute_train_loss
        validation_columns = validator.columns if validator else ()
        self.columns = ["epoch", "train_loss", *self.extra_metrics, *validation_columns, "learning_rate", "seconds"]
        if early_stopping:
            self.monitored_metric = early_stopping.monitored_metric
        else:
            self.monitored_metric = "validation_loss" if validator else "train_loss"
        self.epoch = 0
        self.is_cut_off = False  # whether a time limit lowered `max_epochs`

    @property
    def best_epoch(self) -> int:
        """The epoch whose weights `get_best_weights` returns."""
        if self.early_stopping and self.early_stopping.best_epoch > 0:
            return self.early_stopping.best_epoch
        return self.epoch

    @property
    def stop_reason(self) -> str | None:
        """The reason why training has ended, or None. The exact text is part of the JSON output, as `ending`."""
        if self.early_stopping and self.early_stopping.should_stop:
            return f"{self.monitored_metric} had not improved for {self.early_stopping.patience} epochs"
        if self.method.stop_reason:
            return self.method.stop_reason
        if self.epoch >= self.max_epochs:
            return "the time limit was reached" if self.is_cut_off else "all epochs were run"
        return None

    def run_epochs(self) -> Iterator[EpochProgress | EpochEnd]:
        """Train until `stop_reason` is set, yielding events. Raise `DivergedError` on a non-finite loss or weight."""
        self._epoch_start_time = time.perf_counter()
        while not self.stop_reason:
            fractions = self.method.run_epoch(self.epoch)
            try:
                while True:
                    fraction = next(fractions)
                    self._check_divergence()
                    yield EpochProgress(fraction)
                    if self.epoch >= self.max_epochs:  # a cutoff discards this epoch, which has changed no weight
                        return
            except StopIteration as result:
                loss = result.value
            self._check_divergence(loss)
            yield self._finish_epoch(self.compute_train_loss() if self.compute_train_loss else loss)

    def compute_score(self, row: Mapping[str, float | None]) -> float:
        """Return the monitored score of the history `row`. Lower is better."""
        if self.early_stopping:
            return self.early_stopping.compute_score(row)
        return get_minimized_score(row, self.monitored_metric)

    def get_best_weights(self) -> Weights:
        """Return a copy of the weights at `best_epoch`. Without early stopping, these are the current weights."""
        return self.network.state_dict(self.early_stopping.best_storage if self.early_stopping else None)

    def state_dict(self) -> TrainerState:
        state: TrainerState = {
            "epoch": self.epoch,
            "network": self.network.state_dict(),
            "method": self.method.state_dict(),
        }
        if self.early_stopping and self.early_stopping.best_epoch > 0:
            state["stopping"] = self.early_stopping.state_dict()
            state["best_network"] = self.get_best_weights()
        return state

    def load_state_dict(self, state: TrainerState) -> None:
        self.epoch = state["epoch"]
        self.network.load_state_dict(state["network"])
        self.method.load_state_dict(state["method"])
        if self.early_stopping and "stopping" in state:
            self.early_stopping.load_state_dict(state["stopping"])
            self.early_stopping.best_storage = np.zeros_like(self.network.storage)
            self.network.load_state_dict(state["best_network"], self.early_stopping.best_storage)

    def _finish_epoch(self, train_loss: float | None) -> EpochEnd:
        self.epoch += 1
        validation_metrics = self.validator() if self.validator else {}
        row = {"epoch": self.epoch, "train_loss": train_loss, **self.extra_metrics, **validation_metrics}
        score = self.compute_score(row)
        if self.early_stopping:
            self.early_stopping.observe_score(self.epoch, score, self.network.storage)
        self.method.observe_score(score)
        end_time = time.perf_counter()
        elapsed_seconds = end_time - self._epoch_start_time
        self._epoch_start_time = end_time  # so that the next epoch's duration includes logging and checkpointing
        return EpochEnd(row | {"learning_rate": self.method.learning_rate, "seconds": elapsed_seconds})

    def _check_divergence(self, loss: float = 0.0) -> None:
        if not (math.isfinite(loss) and np.isfinite(self.network.storage).all()):
            raise DivergedError(
                f"training diverged in epoch {self.epoch + 1}: the loss or the weights are NaN or infinite",
                hint="lower optimizer.learning_rate (try dividing it by 10), or set optimizer.clip_norm",
            )
