"""Displays training progress: a live panel in a terminal, or log lines at an increasing interval in a pipe."""

import math
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from nntrain.cli import terminal
from nntrain.cli.fit_views import log_fit_summary
from nntrain.cli.signals import defer_signals, raise_pending_signal
from nntrain.formatting import format_duration, format_number
from nntrain.model.callbacks import Callback
from nntrain.model.ensemble_trainer import EnsembleTrainer
from nntrain.model.status import TrainingStatus
from nntrain.training.early_stopping import LOG_EVIDENCE

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

MIN_LINE_INTERVAL_SECONDS = 1
MAX_LINE_INTERVAL_SECONDS = 60
LINE_INTERVAL_FRACTION = 0.1  # of the elapsed time
REFRESH_INTERVAL_SECONDS = 0.125
RESUME_HINT = "A checkpoint was saved; rerun the command with --resume to continue."


class ProgressCallback(Callback):
    """Displays progress unless `quiet` is set, and defers a signal until the fit can stop with a checkpoint."""

    def __init__(self, quiet: bool) -> None:
        self._display = LiveDisplay() if terminal.is_terminal(sys.stderr) else LineDisplay()
        self._next_update_seconds = math.inf if quiet else self._display.initial_delay_seconds
        self._status = TrainingStatus()
        self._exit_stack = ExitStack()

    def on_fit_start(self, trainer: EnsembleTrainer) -> None:
        with ExitStack() as exit_stack:  # `on_exception` is not called if this method raises
            exit_stack.enter_context(defer_signals())
            exit_stack.callback(self._display.close)
            log_fit_summary(trainer)
            self._exit_stack = exit_stack.pop_all()

    def on_step(self, trainer: EnsembleTrainer) -> None:
        self._status.update(trainer)
        if trainer.seconds >= self._next_update_seconds:
            self._next_update_seconds = trainer.seconds + self._display.show_status(self._status)
        raise_pending_signal(RESUME_HINT)

    def on_train_end(self, trainer: EnsembleTrainer) -> None:
        raise_pending_signal(RESUME_HINT)
        self._exit_stack.close()

    def on_exception(self, trainer: EnsembleTrainer, error: BaseException) -> None:
        self._exit_stack.close()


class LineDisplay:
    """Prints one line per update, without escape sequences."""

    initial_delay_seconds = 0.0

    def show_status(self, status: TrainingStatus) -> float:
        """Print `status`, and return the number of seconds until the next update."""
        fields = [_format_progress(status)]
        fields += [f"{name} {format_number(value)}" for name, value in _select_metrics(status).items()]
        if status.seconds >= 1:
            fields.append(_format_timing(status))
        terminal.print_message("  ".join(fields))
        return min(MAX_LINE_INTERVAL_SECONDS, max(MIN_LINE_INTERVAL_SECONDS, LINE_INTERVAL_FRACTION * status.seconds))

    def close(self) -> None:
        pass


class LiveDisplay:
    """Redraws a region of the terminal in place. Write errors are ignored, because the terminal may hang up."""

    initial_delay_seconds = 0.15  # a shorter fit does not import rich

    def __init__(self) -> None:
        self._live: Live | None = None

    def show_status(self, status: TrainingStatus) -> float:
        """Render `status`, and return the number of seconds until the next update."""
        self.show_content(_build_status_panel(status))
        return REFRESH_INTERVAL_SECONDS

    def show_content(self, content: RenderableType) -> None:
        from rich.console import Console
        from rich.live import Live

        if self._live is None:
            console = Console(file=sys.stderr)
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        self._live.update(content, refresh=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()


def _format_progress(status: TrainingStatus) -> str:
    return f"{status.stage}, {_format_epoch(status)}" if status.stage else _format_epoch(status)


def _format_epoch(status: TrainingStatus) -> str:
    if len(status.trainers) > 1:
        return f"{len(status.trainers)} networks, epoch {status.progress:,.1f}/{status.epochs:,}"
    completed_epochs = int(status.progress)
    if epoch_fraction := status.progress - completed_epochs:
        return f"epoch {completed_epochs + 1:,}/{status.epochs:,} ({epoch_fraction:.0%})"
    return f"epoch {completed_epochs:,}/{status.epochs:,}"


def _select_metrics(status: TrainingStatus) -> Mapping[str, float]:
    """Return the training loss, log evidence, validation metrics and best epoch in `status`, where defined."""
    names = ["train_loss", LOG_EVIDENCE]
    for member in status.trainers:
        names += [f"validation_{name}" for name in member.network.head.logged_metrics]
    row = status.mean_row
    metrics = {name: row[name] for name in names if name in row}
    if status.best_epoch:
        metrics["best_epoch"] = status.best_epoch
    return metrics


def _format_timing(status: TrainingStatus) -> str:
    elapsed = format_duration(status.seconds)
    remaining_seconds = status.estimate_remaining_seconds()
    if remaining_seconds is None:
        return elapsed
    return f"{elapsed}, at most {format_duration(remaining_seconds)} left"


def _build_status_panel(status: TrainingStatus) -> RenderableType:
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    progress_bar = ProgressBar(status.epochs, status.progress, width=20, complete_style="cyan")
    progress_grid = Table.grid(padding=(0, 2))
    progress_grid.add_row(Text(_format_progress(status), "bold"), progress_bar, Text(_format_timing(status), "dim"))
    metrics = _select_metrics(status)
    metrics_grid = Table.grid(padding=(0, 3))
    metrics_grid.add_row(*(Text(name.replace("_", " "), "dim") for name in metrics))
    metrics_grid.add_row(*map(format_number, metrics.values()))
    return Group(progress_grid, metrics_grid)
