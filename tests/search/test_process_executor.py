import multiprocessing
import os

import pytest

from nntrain.errors import DataError
from nntrain.search.executors.factory import create_executor
from tests.search.example_jobs import (
    UnpickleProbe,
    get_pid_and_token,
    interrupt_running_job,
    kill_process,
    kill_process_while_sending,
    raise_error,
    run_jobs,
)


@pytest.fixture
def executor():
    with create_executor(2, None) as executor:
        yield executor


def test_worker_starts_before_first_job(executor):
    assert len(multiprocessing.active_children()) == 1


def test_data_is_sent_once_per_process(executor):
    results = run_jobs(executor, get_pid_and_token, UnpickleProbe(), job_count=8)
    assert len(results) == 8
    assert len({pid for pid, _ in results}) == 2
    assert len({token for _, token in results}) == 2


def test_job_exception_is_raised_in_parent(executor):
    with pytest.raises(DataError, match="invalid row"):
        run_jobs(executor, raise_error, DataError("invalid row"))


def test_shutdown_kills_busy_workers(tmp_path):
    with pytest.raises(DataError, match="interrupted"), create_executor(2, None) as executor:
        interrupt_running_job(executor, tmp_path)
    assert not multiprocessing.active_children()


def test_streamed_jobs_run_in_main_process(executor):
    executor.configure_jobs(threads_per_job=1, is_streamed=True)
    results = run_jobs(executor, get_pid_and_token, UnpickleProbe(), job_count=3)
    assert {pid for pid, _ in results} == {os.getpid()}


@pytest.mark.parametrize("function", [kill_process, kill_process_while_sending])
def test_job_is_retried_after_worker_is_killed(executor, tmp_path, function):
    assert run_jobs(executor, function, tmp_path / "marker") == ["retried"]


def test_job_fails_after_three_killed_workers(executor):
    with pytest.raises(DataError, match="died 3 times, most recently with signal 9"):
        run_jobs(executor, kill_process, None)
