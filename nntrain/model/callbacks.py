"""The events of `fit_model`. Checkpoints, the history, the progress display and pruning are all callbacks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nntrain.stored_format import HistoryRow

if TYPE_CHECKING:
    from nntrain.model.ensemble_trainer import EnsembleTrainer
    from nntrain.model.member_trainer import MemberTrainer


class Callback:
    """The base class, with no-op handlers. Handlers run on the thread of `fit_model`, and an exception aborts the fit.

    Callbacks nest like context managers: `on_fit_start` calls them in order, and all other events in reverse order.
    """

    def on_fit_start(self, trainer: EnsembleTrainer) -> None:
        """Handle the start of training. All networks are built, so the config and the data are valid."""

    def on_stage_start(self, trainer: EnsembleTrainer, networks: Sequence[MemberTrainer]) -> None:
        """Handle the start of the screening, the main stage or the refit, which trains `networks`."""

    def on_screening_end(self, trainer: EnsembleTrainer) -> None:
        """Handle the end of a portfolio's screening, before its candidates are selected."""

    def on_epoch_end(self, row: HistoryRow) -> None:
        """Handle the history `row` of one network's epoch."""

    def on_step(self, trainer: EnsembleTrainer) -> None:
        """Handle a step, at least every 50 ms. Call `trainer.pause()` before reading the trainer's weights or state."""

    def on_interrupt(self, trainer: EnsembleTrainer) -> None:
        """Handle an exception raised by `on_step`. `trainer` is between steps, so its state can be saved."""

    def on_train_end(self, trainer: EnsembleTrainer) -> None:
        """Handle the end of training, before the model is calibrated."""

    def on_exception(self, trainer: EnsembleTrainer, error: BaseException) -> None:
        """Handle any `error` that ends the fit after this callback's `on_fit_start`. It may have interrupted a step."""
