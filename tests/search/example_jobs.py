"""Job functions for the executor tests. Workers import them by name."""

import logging
import os
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path
from uuid import uuid4

from nntrain.errors import DataError
from nntrain.search.executors.base import Job, SharedData


class UnpickleProbe:
    """Generates a new `token` each time it is unpickled."""

    def __init__(self):
        self.token = uuid4()

    def __reduce__(self):
        return UnpickleProbe, ()


def get_pid_and_token(probe, callbacks):
    time.sleep(0.02)
    return os.getpid(), probe.token


def kill_process(marker_path, callbacks):
    """Kill this process, unless the file `marker_path` records an earlier attempt. None always kills it."""
    if marker_path and Path(marker_path).exists():
        return "retried"
    if marker_path:
        Path(marker_path).touch()
    os.kill(os.getpid(), signal.SIGKILL)


def kill_process_while_sending(marker_path, callbacks):
    """On the first attempt, kill this process after it has sent half of the result."""

    def send_half(connection, buffer):
        os.write(connection.fileno(), buffer[: len(buffer) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    if Path(marker_path).exists():
        return "retried"
    Path(marker_path).touch()
    Connection._send = send_half
    return "truncated"


def wait_for_worker_removal(data, callbacks):
    """In the first `death_count` attempts, write the Dask worker's address to a file, and wait until it closes."""
    from distributed import get_worker

    directory, death_count = data
    attempt = len(list(directory.glob("attempt-*")))
    if attempt < death_count:
        (directory / f"attempt-{attempt}").write_text(get_worker().address)
        (directory / f"started-{attempt}").hardlink_to(directory / f"attempt-{attempt}")
        while get_worker().status.name == "running":
            time.sleep(0.01)
    return attempt


def raise_error(error, callbacks):
    raise error


def log_warning(message, callbacks):
    logging.getLogger("nntrain").warning(message)


def step_until_cancelled(directory, callbacks):
    """Create the file `started` in `directory`, and the file `cancelled` once a callback raises."""
    Path(directory, "started").touch()
    try:
        while True:
            time.sleep(0.01)
            for callback in callbacks:
                callback.on_step(None)
    finally:
        Path(directory, "cancelled").touch()


def run_jobs(executor, function, data, job_count=1, on_poll=lambda: None):
    """Run `job_count` jobs that share `data`, and return their results in order of completion."""
    results = []
    shared_data = SharedData(data)
    jobs = (Job(function, shared_data, (), results.append) for _ in range(job_count))
    executor.run_jobs(lambda: next(jobs, None), on_poll)
    return results


def interrupt_running_job(executor, directory):
    """Start `step_until_cancelled`, and raise DataError from the polling loop while that job runs."""

    def raise_if_started():
        if Path(directory, "started").exists():
            raise DataError("interrupted")

    run_jobs(executor, step_until_cancelled, directory, on_poll=raise_if_started)
