import logging

import pytest

from nntrain.errors import DataError
from nntrain.search.executors.thread import ThreadExecutor
from tests.search.example_jobs import interrupt_running_job, log_warning, raise_error, run_jobs


def test_job_exception_is_raised_in_caller():
    with ThreadExecutor() as executor, pytest.raises(DataError, match="invalid row"):
        run_jobs(executor, raise_error, DataError("invalid row"))


def test_shutdown_cancels_running_job(tmp_path):
    with pytest.raises(DataError, match="interrupted"), ThreadExecutor() as executor:
        interrupt_running_job(executor, tmp_path)
    assert (tmp_path / "cancelled").exists()


def test_log_records_are_discarded_only_inside_job(caplog):
    with ThreadExecutor() as executor:
        run_jobs(executor, log_warning, "job", on_poll=lambda: logging.getLogger("nntrain").warning("caller"))
    assert set(caplog.messages) == {"caller"}
