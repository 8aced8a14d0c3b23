"""Runs jobs in this process, on a thread, so that the main thread can handle signals and display progress."""

from concurrent.futures import Future
from threading import Event, Thread
from typing import Any

from nntrain.search.executors.base import Job, JobExecutor, JobFuture, call_job_function

CANCELLATION_TIMEOUT_SECONDS = 0.5  # a job cannot be cancelled while it compiles kernels or calibrates its model


class ThreadExecutor(JobExecutor):
    """Runs one job at a time. The thread is a daemon, so a job that ignores cancellation cannot delay the exit."""

    def __init__(self) -> None:
        super().__init__()
        self._thread: Thread | None = None
        self._cancelled = Event()

    @property
    def is_serial(self) -> bool:
        return True

    def count_slots(self) -> int:
        return 1

    def configure_jobs(self, threads_per_job: int, is_streamed: bool, has_disk_cache: bool = False) -> None:
        return

    def shutdown(self) -> None:
        self._cancelled.set()
        if self._thread:
            self._thread.join(CANCELLATION_TIMEOUT_SECONDS)
            self._thread = None

    def _has_capacity(self) -> bool:
        return not self._futures

    def _submit_job(self, job: Job[Any]) -> JobFuture:
        future: Future[Any] = Future()
        thread = Thread(target=self._run_job, args=(job, future), name="nntrain-job", daemon=True)
        thread.start()
        self._thread = thread
        return future

    def _run_job(self, job: Job[Any], future: Future[Any]) -> None:
        try:
            future.set_result(call_job_function(job.function, job.data.value, job.arguments, self._cancelled.is_set))
        except BaseException as error:
            future.set_exception(error)
