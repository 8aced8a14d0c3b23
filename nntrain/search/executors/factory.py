"""Selects the executor. Imports are deferred, so that workers start while the caller imports and reads data."""

from nntrain.resources import get_core_count
from nntrain.search.executors.base import JobExecutor
from nntrain.search.executors.thread import ThreadExecutor


def create_executor(max_jobs: int | None, scheduler_address: str | None) -> JobExecutor:
    """Return an executor for `max_jobs` concurrent jobs: on Dask at `scheduler_address`, or else on the local cores."""
    if scheduler_address is not None:
        from nntrain.search.executors.dask import DaskExecutor

        return DaskExecutor(scheduler_address, max_jobs)
    core_count = get_core_count()
    if (max_jobs or core_count) == 1:
        return ThreadExecutor()
    from nntrain.search.executors.process import ProcessExecutor

    return ProcessExecutor(max_jobs, core_count)
