"""A worker process that runs one job at a time, and the pipe that connects it to its parent.

The parent closes its copy of the worker's end of the pipe, and so detects the worker's death even in the middle of a
message. The process pools of loky and `concurrent.futures` block forever in that case.
"""

import gc
import importlib
import multiprocessing
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any

from nntrain.resources import limit_allocator_arenas, limit_library_threads
from nntrain.search.executors.base import Job, JobOutcome, SharedData, call_remote_job_function

IMPORT_GC_THRESHOLD = 200_000  # imports allocate many objects and no garbage
JOB_GC_THRESHOLD = 2_000
EXIT_TIMEOUT_SECONDS = 1


class WorkerDiedError(Exception):
    """The worker process exited before it returned the outcome of a job."""


class WorkerProcess:
    """Starts the process immediately, so that it imports the training code while the parent reads the data."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy locks that other threads hold
        self._connection, worker_connection = context.Pipe()
        self._process = context.Process(target=_run_worker, args=(worker_connection,), daemon=True)
        self._io_thread = ThreadPoolExecutor(1, "nntrain-worker-io")
        self._sent_data: set[SharedData[Any]] = set()
        resource_tracker.ensure_running()  # starting the tracker later would unblock SIGINT
        # Ctrl-C signals the whole process group. The worker inherits this mask, so only the parent handles it.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        worker_connection.close()

    def submit_job(self, job: Job[Any]) -> Future[Any]:
        return self._io_thread.submit(self._send_and_receive, job)

    def kill(self) -> None:
        self._process.kill()
        self._io_thread.shutdown()
        self._process.join()
        self._connection.close()

    def describe_exit(self) -> str:
        """Return the signal or the exit code that ended the process. Call this after `kill`."""
        exit_code = self._process.exitcode or 0
        return f"signal {-exit_code} ({signal.strsignal(-exit_code)})" if exit_code < 0 else f"exit code {exit_code}"

    def _send_and_receive(self, job: Job[Any]) -> Any:
        new_data = None if job.data in self._sent_data else job.data
        self._sent_data.add(job.data)
        try:
            self._connection.send((id(job.data), new_data, job.function, job.arguments))
            outcome: JobOutcome = self._connection.recv()
        except EOFError, OSError:
            self._process.join(EXIT_TIMEOUT_SECONDS)  # so that `kill` does not replace the exit code
            raise WorkerDiedError from None
        return outcome.get_result()


def _run_worker(connection: Connection) -> None:
    """Run the jobs that arrive on `connection`. As the entry point of its process, this sets process-wide state."""
    limit_allocator_arenas()
    limit_library_threads()
    Thread(target=_exit_with_parent, daemon=True).start()
    gc.set_threshold(IMPORT_GC_THRESHOLD)
    importlib.import_module("nntrain.model.fit")
    gc.freeze()
    gc.set_threshold(JOB_GC_THRESHOLD)
    data_by_id: dict[int, SharedData[Any]] = {}
    try:
        while True:
            data_id, new_data, function, arguments = connection.recv()
            if new_data:
                data_by_id[data_id] = new_data
            connection.send(call_remote_job_function(function, data_by_id[data_id].value, arguments))
    except EOFError, OSError:
        return


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
