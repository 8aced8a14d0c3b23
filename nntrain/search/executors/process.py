"""Runs jobs on the local cores. A small network spends much of its time holding the GIL, so jobs need processes."""

import logging
from collections import Counter
from typing import Any

from nntrain.errors import DataError
from nntrain.search.executors.base import Job, JobFuture
from nntrain.search.executors.thread import ThreadExecutor
from nntrain.search.executors.worker_process import WorkerDiedError, WorkerProcess

log = logging.getLogger("nntrain")

MAX_JOBS_WITH_THREAD = 4  # up to this concurrency, the main process also runs one of the jobs
MAX_ATTEMPTS = 3  # a job whose worker dies this many times is the likely cause


class ProcessExecutor(ThreadExecutor):
    """Runs `max_jobs` jobs concurrently, or by default as many as fit on `core_count` cores.

    The first workers start in the constructor, and further workers on demand. A job whose worker dies is retried.
    """

    def __init__(self, max_jobs: int | None, core_count: int) -> None:
        super().__init__()
        self.max_jobs = max_jobs
        self.core_count = core_count
        self.concurrency = max_jobs or core_count
        self._uses_only_threads = False
        self._idle_workers = [WorkerProcess() for _ in range(min(self.concurrency, MAX_JOBS_WITH_THREAD) - 1)]
        self._busy_workers: dict[Job[Any], WorkerProcess] = {}
        self._failure_counts: Counter[Job[Any]] = Counter()

    @property
    def is_serial(self) -> bool:
        return self.concurrency == 1

    def count_slots(self) -> int:
        return self.concurrency

    def configure_jobs(self, threads_per_job: int, is_streamed: bool, has_disk_cache: bool = False) -> None:
        self._uses_only_threads = has_disk_cache  # threads share the cache, and convolutions release the GIL
        if is_streamed:
            log.info("The data is streamed from disk, so jobs run one at a time; increase training.threads for speed.")
            self.concurrency = 1
        else:
            self.concurrency = self.max_jobs or max(1, self.core_count // threads_per_job)

    def shutdown(self) -> None:
        self._idle_workers.extend(self._busy_workers.values())
        self._busy_workers.clear()
        while self._idle_workers:
            self._idle_workers.pop().kill()
        super().shutdown()

    def _has_capacity(self) -> bool:
        return len(self._futures) < self.concurrency

    def _submit_job(self, job: Job[Any]) -> JobFuture:
        if self._uses_only_threads or self._should_use_thread(job):
            return super()._submit_job(job)
        worker = self._idle_workers.pop() if self._idle_workers else WorkerProcess()
        self._busy_workers[job] = worker
        return worker.submit_job(job)

    def _should_use_thread(self, job: Job[Any]) -> bool:
        is_thread_idle = len(self._futures) == len(self._busy_workers)
        fills_last_slot = len(self._futures) + 1 == self.concurrency
        is_retry = job in self._failure_counts  # a job that exhausts the memory must not kill the main process
        return is_thread_idle and fills_last_slot and self.concurrency <= MAX_JOBS_WITH_THREAD and not is_retry

    def _finish_job(self, job: Job[Any], future: JobFuture) -> None:
        try:
            result = future.result()
        except WorkerDiedError:
            self._retry_job(job)
            return
        if job in self._busy_workers:
            self._idle_workers.append(self._busy_workers.pop(job))
        job.on_result(result)

    def _retry_job(self, job: Job[Any]) -> None:
        worker = self._busy_workers.pop(job)
        worker.kill()
        self._failure_counts[job] += 1
        if self._failure_counts[job] == MAX_ATTEMPTS:
            raise DataError(
                f"the worker process of a job died {MAX_ATTEMPTS} times, most recently with {worker.describe_exit()}",
                hint=f"if the system ran out of memory, which causes signal 9, set --jobs below {self.concurrency}",
            )
        self._start_job(job)
