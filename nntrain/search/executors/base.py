"""The job queue that folds, trials and ensemble members share.

A job receives all its inputs as arguments and returns all its outputs. It opens no file, starts no process and
installs no signal handler, so it returns the same result on a thread, in a worker process and on a cluster.
"""

import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from nntrain.model.callbacks import Callback

if TYPE_CHECKING:
    from nntrain.model.ensemble_trainer import EnsembleTrainer

POLL_SECONDS = 0.1

log = logging.getLogger("nntrain")
_is_inside_job = ContextVar("is_inside_job", default=False)
log.addFilter(lambda record: not _is_inside_job.get())  # every job would repeat the same messages


@dataclass(eq=False)
class SharedData[T]:
    """Wraps a `value` that many jobs read, and that is sent to each worker only once."""

    value: T


@dataclass(eq=False)
class Job[Result]:
    """Describes the call `function(data.value, *arguments, callbacks)`, whose `callbacks` are for `fit_model`.

    `on_result` receives the return value on the thread that called `JobExecutor.run_jobs`.
    """

    function: Callable[..., Result]
    data: SharedData[Any]
    arguments: tuple[Any, ...]
    on_result: Callable[[Result], None]


class JobFuture(Protocol):
    """The methods that the futures of `concurrent.futures` and of Dask have in common."""

    def result(self) -> Any: ...

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


class JobExecutor(ABC):
    """Runs jobs. Leaving its `with` block stops the jobs that are still running."""

    def __init__(self) -> None:
        self._futures: dict[Job[Any], JobFuture] = {}  # of the running jobs
        self._completed_jobs: SimpleQueue[Job[Any]] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.shutdown()

    @property
    @abstractmethod
    def is_serial(self) -> bool:
        """Whether at most one job runs at a time."""

    @abstractmethod
    def count_slots(self) -> int:
        """Return the number of jobs that can run at a time."""

    @abstractmethod
    def configure_jobs(self, threads_per_job: int, is_streamed: bool, has_disk_cache: bool = False) -> None:
        """Adapt the concurrency to `threads_per_job`. `is_streamed` is whether jobs read a table from local disk.

        `has_disk_cache` is whether they read images from a `DiskArray`, which is copied into memory if it is pickled.
        """

    @abstractmethod
    def shutdown(self) -> None:
        """Stop all running jobs and release the workers. A second call has no effect."""

    def run_jobs(self, get_next_job: Callable[[], Job[Any] | None], on_poll: Callable[[], None]) -> None:
        """Submit `get_next_job()` whenever a worker is free, until that returns None while no job is running.

        `on_poll` is called before each wait for a result, and so at least every `POLL_SECONDS`.
        """
        while True:
            while (has_capacity := self._has_capacity()) and (next_job := get_next_job()):
                self._start_job(next_job)
            if has_capacity and not self._futures:
                return
            on_poll()
            try:
                job = self._completed_jobs.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            self._finish_job(job, self._futures.pop(job))

    def _start_job(self, job: Job[Any]) -> None:
        future = self._submit_job(job)
        self._futures[job] = future
        future.add_done_callback(lambda _: self._completed_jobs.put(job))

    def _finish_job(self, job: Job[Any], future: JobFuture) -> None:
        """Pass the result of the completed `future` to `job.on_result`, or raise the job's exception."""
        job.on_result(future.result())

    @abstractmethod
    def _has_capacity(self) -> bool: ...

    @abstractmethod
    def _submit_job(self, job: Job[Any]) -> JobFuture: ...


class JobCancelled(BaseException):
    """Terminates a job whose result is no longer needed."""


class CancellationCallback(Callback):
    """Raises JobCancelled at the first training step after `is_cancelled` returns True."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self.is_cancelled = is_cancelled

    def on_step(self, trainer: EnsembleTrainer) -> None:
        self.raise_if_cancelled()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled():
            raise JobCancelled


class JobOutcome(NamedTuple):
    """Holds a job's `result` or `error`. Returning `error` distinguishes it from a worker or connection failure."""

    result: Any = None
    error: Exception | None = None

    def get_result(self) -> Any:
        if self.error:
            raise self.error
        return self.result


def call_job_function[Result](
    function: Callable[..., Result],
    data: Any,
    arguments: tuple[Any, ...],
    is_cancelled: Callable[[], bool] | None = None,
) -> Result:
    """Call a job's `function` on this thread, and discard the log records that it emits."""
    callbacks = [CancellationCallback(is_cancelled)] if is_cancelled else []
    with _is_inside_job.set(True):
        return function(data, *arguments, callbacks)


def call_remote_job_function(
    function: Callable[..., Any], data: Any, arguments: tuple[Any, ...], is_cancelled: Callable[[], bool] | None = None
) -> JobOutcome:
    """Call `call_job_function` on a worker, and return a picklable outcome."""
    try:
        return JobOutcome(call_job_function(function, data, arguments, is_cancelled))
    except JobCancelled:
        return JobOutcome()
    except Exception as error:
        error.add_note(traceback.format_exc())  # pickling drops the traceback
        return JobOutcome(error=error)
