"""The clock of a fit with a time limit."""

import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from threading import Thread
from time import monotonic

from nntrain.errors import ConfigError
from nntrain.resources import setup_stopwatch

POLL_SECONDS = 0.05
MIN_TOLERANCE_SECONDS = 1.0
TOLERANCE_FRACTION = 0.1
ERROR_KEY = ("training", "time_limit")


def read_clock() -> float:
    """Return a monotonic time that does not advance while kernels are compiled or weights are downloaded."""
    return monotonic() - setup_stopwatch.seconds


class Deadline:
    """Expires `limit` seconds after `start_time`, which is a value of `time.monotonic` and by default the present."""

    def __init__(self, limit: float, start_time: float | None = None) -> None:
        self.limit = limit
        self._start = read_clock() - (0.0 if start_time is None else monotonic() - start_time)

    @property
    def elapsed_seconds(self) -> float:
        return read_clock() - self._start

    @property
    def remaining_seconds(self) -> float:
        return self.limit - self.elapsed_seconds

    @property
    def tolerance_seconds(self) -> float:
        """The time by which the smallest possible fit may exceed `limit`."""
        return max(MIN_TOLERANCE_SECONDS, TOLERANCE_FRACTION * self.limit)

    def read_data[Result](self, read: Callable[[], Result]) -> Result:
        """Return `read()`, or raise ConfigError as soon as the deadline expires.

        The file readers cannot be interrupted, so `read` runs on a daemon thread, which is then abandoned.
        """
        future: Future[Result] = Future()

        def run_read() -> None:
            try:
                future.set_result(read())
            except BaseException as error:
                future.set_exception(error)

        if self.remaining_seconds > 0:
            Thread(target=copy_context().run, args=(run_read,), name="nntrain-read", daemon=True).start()
        while (seconds := self.remaining_seconds) > 0:
            if wait([future], min(seconds, POLL_SECONDS)).done:
                return future.result()
        raise ConfigError(
            f"the limit of {self.limit:g} s expired before the data was read",
            ERROR_KEY,
            hint="increase or remove training.time_limit",
        )

    def check_feasible(self, required_seconds: float, hint: str) -> None:
        """Raise ConfigError if the `required_seconds` of the smallest possible fit exceed the remaining time."""
        if required_seconds > self.remaining_seconds + self.tolerance_seconds:
            elapsed = self.elapsed_seconds
            raise ConfigError(
                f"{self.limit:g} s is too short: reading the data and planning took {elapsed:.1f} s, and the smallest "
                f"fit requires about {required_seconds:.1f} s more",
                ERROR_KEY,
                hint=f"set it to at least {math.ceil(1.5 * (elapsed + required_seconds))}, or {hint}",
            )
