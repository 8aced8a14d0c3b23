"""Handles SIGINT, SIGTERM and SIGHUP. They terminate a command immediately, or after a checkpoint during training.

The exception that a handler raises can be wrapped (by pydantic, or by the import of a C extension) or discarded (in
`__del__`, or in a ctypes callback). So the first signal is recorded and determines the exit code, and a timer raises it
again until the command has ended.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from nntrain.errors import WriteError

SIGNAL_EXIT_CODE_BASE = 128
DEBOUNCE_SECONDS = 0.2  # timeout(1) sends its signal twice, which must not count as a second Ctrl-C
REDELIVERY_SECONDS = 0.02

type SignalHandler = Callable[[int, FrameType | None], None]


class SignalInterrupt(BaseException):
    """Raised when the signal `signal_number` terminates a command. `detail` is appended to the message."""

    def __init__(self, signal_number: int, detail: str = "") -> None:
        signal_name = "Ctrl-C" if signal_number == signal.SIGINT else signal.Signals(signal_number).name
        super().__init__(f"Interrupted by {signal_name}. {detail}".rstrip())
        self.exit_code = SIGNAL_EXIT_CODE_BASE + signal_number


class _InterruptHandler:
    """Records the first signal in `pending_signal`, and raises it unless `is_deferred` is set."""

    def __init__(self) -> None:
        self.pending_signal: int | None = None
        self.is_deferred = False
        self._received_at = 0.0

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.pending_signal is None:
            self.pending_signal = signal_number
            self._received_at = time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, REDELIVERY_SECONDS, REDELIVERY_SECONDS)
            if not self.is_deferred:
                raise SignalInterrupt(signal_number)
        elif signal_number == signal.SIGINT and time.monotonic() > self._received_at + DEBOUNCE_SECONDS:
            raise SignalInterrupt(signal_number)  # a second Ctrl-C also aborts a checkpoint or a cleanup

    def handle_timer(self, signal_number: int, frame: FrameType | None) -> None:
        is_cleaning_up = sys.exception() is not None
        if self.pending_signal and not self.is_deferred and not is_cleaning_up:
            raise SignalInterrupt(self.pending_signal)


_handler = _InterruptHandler()


def call_interruptibly[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`. If a signal arrives meanwhile, raise `SignalInterrupt`, however `function` ends.

    This is not a context manager, because a signal could interrupt `__exit__` before its first statement.
    """
    global _handler
    _handler = handler = _InterruptHandler()
    previous_handlers = {number: signal.getsignal(number) for number in (*_get_stop_signals(), signal.SIGALRM)}
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if handler.pending_signal is None:
            previous_hook(unraisable)

    try:
        sys.unraisablehook = report_unraisable
        signal.signal(signal.SIGALRM, handler.handle_timer)
        _install_handler(handler.handle_signal)
        return function()
    finally:
        handler.is_deferred = True
        if handler.pending_signal:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
        sys.unraisablehook = previous_hook
        # A WriteError is kept, because it means that the checkpoint was not saved.
        if handler.pending_signal and not isinstance(sys.exception(), SignalInterrupt | WriteError):
            raise SignalInterrupt(handler.pending_signal) from None


@contextmanager
def defer_signals() -> Iterator[None]:
    """Only record the first signal inside the `with` block, which must poll `raise_pending_signal`."""
    _handler.is_deferred = True
    try:
        yield
    finally:
        _handler.is_deferred = False


def raise_pending_signal(detail: str) -> None:
    """Raise `SignalInterrupt` with `detail` if a signal has arrived."""
    if _handler.pending_signal:
        raise SignalInterrupt(_handler.pending_signal, detail)


def exit_on_signals() -> None:
    """Make a signal exit the process immediately, for before and after a command, when nothing needs cleanup."""

    def exit_process(signal_number: int, frame: FrameType | None) -> None:
        interrupt = SignalInterrupt(signal_number)
        with suppress(OSError):
            os.write(2, f"{interrupt}\n".encode())
        os._exit(interrupt.exit_code)

    _install_handler(exit_process)


def _install_handler(handler: SignalHandler) -> None:
    for signal_number in _get_stop_signals():
        signal.signal(signal_number, handler)


def _get_stop_signals() -> list[int]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] if is_under_nohup else [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
