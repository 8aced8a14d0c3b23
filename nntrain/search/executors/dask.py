"""Runs jobs on a Dask cluster, whose workers require nntrain but no access to the config or data files."""

import logging
import pickle
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any
from uuid import uuid4

from nntrain import __version__
from nntrain.errors import ConfigError, DataError
from nntrain.resources import limit_blas_threads
from nntrain.search.executors.base import Job, JobExecutor, JobFuture, JobOutcome, SharedData, call_remote_job_function

try:
    import distributed
except ImportError:
    raise ConfigError(
        "--scheduler requires Dask, from the extra nntrain[cluster]", hint="run `pip install distributed`"
    ) from None

log = logging.getLogger("nntrain")

CONNECT_TIMEOUT_SECONDS = 5
WORKER_REFRESH_SECONDS = 1.0
MAX_WORKER_DEATHS = 20  # for one job: more than preemption causes, but a job that kills its worker must end the run
_DASK_LOGGER_NAMES = ("distributed", "distributed.client")


class DaskExecutor(JobExecutor):
    """Assigns each job to a worker with a free slot. If that worker dies, the scheduler moves the job and its data.

    Scattered data would be lost with its worker, and a replica is dropped whenever no task depends on it. So the
    pickled data is the result of a task, and each worker unpickles its own copy, which is held until shutdown.
    """

    def __init__(self, address: str, max_jobs: int | None) -> None:
        super().__init__()
        self.address = address
        self.max_jobs = max_jobs
        self.threads_per_job = 1
        self._pickled_data: dict[SharedData[Any], distributed.Future] = {}
        self._worker_data: dict[tuple[SharedData[Any], str | None], distributed.Future] = {}
        self._job_workers: dict[Job[Any], str | None] = {}  # the worker address of each running job, if it has one
        self._death_counts: Counter[Job[Any]] = Counter()
        self._slot_counts: Counter[str] | None = None  # by worker address
        self._next_refresh_time = 0.0
        with ExitStack() as resources:
            for logger in map(logging.getLogger, _DASK_LOGGER_NAMES):  # they would add tracebacks to error messages
                resources.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
            self.client = _connect_client(address)
            resources.callback(self._close_client)
            self._resources = resources.pop_all()

    @property
    def is_serial(self) -> bool:
        return self.max_jobs == 1

    def count_slots(self) -> int:
        if self._slot_counts is None:
            self._refresh_slot_counts()
        slot_count = max(Counter(self._slot_counts).total(), 1)
        return min(slot_count, self.max_jobs or slot_count)

    def configure_jobs(self, threads_per_job: int, is_streamed: bool, has_disk_cache: bool = False) -> None:
        if is_streamed:
            raise ConfigError(
                "--scheduler: Dask workers hold the data in memory, but data.train is streamed from disk",
                hint="omit --scheduler",
            )
        self.threads_per_job = threads_per_job
        self._next_refresh_time = 0.0  # the slot counts depend on `threads_per_job`

    def shutdown(self) -> None:
        self._resources.close()

    def _close_client(self) -> None:
        with suppress(OSError):
            self.client.close(CONNECT_TIMEOUT_SECONDS)

    def _has_capacity(self) -> bool:
        if self.max_jobs and len(self._futures) >= self.max_jobs:
            return False
        if self._slot_counts is None or monotonic() >= self._next_refresh_time:
            self._refresh_slot_counts()
        return bool(self._count_free_slots())

    def _refresh_slot_counts(self) -> None:
        try:
            thread_counts = self.client.nthreads()
        except OSError, RuntimeError:
            raise self._make_connection_error() from None
        was_waiting = self._slot_counts is not None and not self._slot_counts
        if not thread_counts and not was_waiting:
            log.info("Waiting for workers: start them with `dask worker %s`", self.address)
        self._slot_counts = Counter(
            {worker: max(1, thread_count // self.threads_per_job) for worker, thread_count in thread_counts.items()}
        )
        self._next_refresh_time = monotonic() + WORKER_REFRESH_SECONDS

    def _count_free_slots(self) -> Counter[str]:
        """Return the number of free job slots by worker address, omitting the workers that have none."""
        return Counter(self._slot_counts) - Counter(filter(None, self._job_workers.values()))

    def _submit_job(self, job: Job[Any]) -> JobFuture:
        free_slots = self._count_free_slots()
        worker = max(free_slots, key=free_slots.__getitem__, default=None)  # a retry may find no free slot
        if job.data not in self._pickled_data:
            self._pickled_data[job.data] = self._submit_task(None, bytes, pickle.dumps(job.data))
        if (job.data, worker) not in self._worker_data:
            self._worker_data[job.data, worker] = self._submit_task(worker, pickle.loads, self._pickled_data[job.data])
        pickled_call = pickle.dumps((job.function, job.arguments))  # opaque, so that Dask does not search it for tasks
        self._job_workers[job] = worker
        return self._submit_task(worker, _run_task, __version__, self._worker_data[job.data, worker], pickled_call)

    def _submit_task(self, worker: str | None, function: Callable[..., Any], *arguments: Any) -> distributed.Future:
        if self.client.status != "running":
            raise self._make_connection_error()
        placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(function, *arguments, key=f"nntrain-{uuid4().hex}", **placement)

    def _finish_job(self, job: Job[Any], future: JobFuture) -> None:
        del self._job_workers[job]
        try:
            outcome: JobOutcome = future.result()
        except distributed.KilledWorker as error:
            self._retry_job(job, error)
            return
        except CancelledError, OSError:
            raise self._make_connection_error() from None
        except (ImportError, RuntimeError) as error:  # from Dask itself, because a job's errors are in its outcome
            raise _make_version_error(f"cannot deserialize a job ({error.__cause__ or error})", __version__) from None
        job.on_result(outcome.get_result())

    def _retry_job(self, job: Job[Any], error: distributed.KilledWorker) -> None:
        """Resubmit `job`, which the scheduler abandoned after more than its `allowed-failures` worker deaths."""
        self._death_counts[job] += error.allowed_failures + 1
        if self._death_counts[job] >= MAX_WORKER_DEATHS:
            raise DataError(
                f"--scheduler: {self._death_counts[job]} workers died while running the same job, "
                f"most recently {error.last_worker.address}",
                hint="the log of that worker has the cause, such as preemption or an exceeded --memory-limit",
            ) from None
        # The abandoned task may be one that holds the job's data.
        self._pickled_data.clear()
        self._worker_data.clear()
        self._start_job(job)

    def _make_connection_error(self) -> ConfigError:
        return ConfigError(
            f"--scheduler {self.address}: the connection was lost", hint="restart the scheduler, and rerun the command"
        )


def _connect_client(address: str) -> distributed.Client:
    try:
        if not address.strip():  # Dask would start a local cluster
            raise ValueError("the address is empty")
        return distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(
            f"--scheduler {address}: cannot connect to a Dask scheduler ({error})",
            hint="start one with `dask scheduler`, and pass its address, such as tcp://127.0.0.1:8786",
        ) from None


def _make_version_error(cause: str, client_version: str) -> ConfigError:
    return ConfigError(
        f"--scheduler: the cluster {cause}", hint=f"install nntrain {client_version} on the scheduler and all workers"
    )


def _run_task(client_version: str, data: SharedData[Any], pickled_call: bytes) -> JobOutcome:
    """Run a job on a Dask worker. Dask cannot interrupt a task, so the job polls the task's state."""
    if client_version != __version__:
        raise _make_version_error(f"has nntrain {__version__}", client_version)
    function, arguments = pickle.loads(pickled_call)
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    with limit_blas_threads():
        return call_remote_job_function(function, data.value, arguments, lambda: task.state == "cancelled")
