"""Tests against a real Dask scheduler and two workers, all on the loopback address."""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from nntrain.errors import ConfigError, DataError
from nntrain.search.executors.factory import create_executor
from tests.commands import PENGUINS, ROOT, read_run_outputs, run_cli, spawn_cli, wait_for_file
from tests.search.example_jobs import (
    UnpickleProbe,
    get_pid_and_token,
    interrupt_running_job,
    raise_error,
    run_jobs,
    wait_for_worker_removal,
)

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.xdist_group("cluster")]
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(NamedTuple):
    address: str
    workers: list[subprocess.Popen]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    scheduler_file = directory / "scheduler.json"

    def start_dask_process(*arguments):
        executable = Path(sys.executable).with_name("dask")
        command = [executable, *arguments, *LOOPBACK_OPTIONS, "--scheduler-file", scheduler_file]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "DASK_TEMPORARY_DIRECTORY": str(directory)}
        return subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL)

    scheduler = start_dask_process("scheduler", "--port", "0")
    workers = [start_dask_process("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
    try:
        wait_for_file(scheduler_file, scheduler)
        import distributed

        with distributed.Client(scheduler_file=scheduler_file, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield Cluster(json.loads(scheduler_file.read_text())["address"], workers)
    finally:
        for process in [*workers, scheduler]:
            process.kill()
            process.wait()


def test_data_is_sent_once_per_worker(cluster):
    with create_executor(None, cluster.address) as executor:
        results = run_jobs(executor, get_pid_and_token, UnpickleProbe(), job_count=12)
    assert len(results) == 12
    assert len({token for _, token in results}) == 2
    assert {pid for pid, _ in results} == {worker.pid for worker in cluster.workers}


@pytest.mark.parametrize("error_class", [DataError, RuntimeError, OSError])
def test_job_exception_is_raised_unchanged_in_client(cluster, error_class):
    with create_executor(None, cluster.address) as executor, pytest.raises(error_class, match="invalid row"):
        run_jobs(executor, raise_error, error_class("invalid row"))


def test_portfolio_on_cluster_equals_local_fit(cluster):
    portfolio = "{candidates: {linear: {layers: []}, standard: {}, fast: {learning_rate: 0.05}}}"
    arguments = ["fit", "p.yaml", "model.ensemble=3", f"model.portfolio={portfolio}", "training.epochs=3"]
    assert run_cli(*arguments, "--out", "local").exit_code == 0
    assert run_cli(*arguments, "--out", "remote", "--scheduler", cluster.address).exit_code == 0
    assert read_run_outputs("remote") == read_run_outputs("local")


def test_version_mismatch_is_config_error(cluster, monkeypatch):
    monkeypatch.setattr("nntrain.search.executors.dask.__version__", "0.0.1")
    with create_executor(None, cluster.address) as executor, pytest.raises(ConfigError, match=r"nntrain 0\.0\.1 on"):
        run_jobs(executor, get_pid_and_token, UnpickleProbe())


def test_module_missing_on_worker_is_config_error(cluster, tmp_path, monkeypatch):
    (tmp_path / "client_only_module.py").write_text("def run_job(data, callbacks): ...")
    monkeypatch.syspath_prepend(tmp_path)
    from client_only_module import run_job

    with create_executor(None, cluster.address) as executor, pytest.raises(ConfigError, match="cannot deserialize"):
        run_jobs(executor, run_job, None)


def test_shutdown_cancels_running_job(cluster, tmp_path):
    with pytest.raises(DataError, match="interrupted"), create_executor(None, cluster.address) as executor:
        interrupt_running_job(executor, tmp_path)
    wait_for_file(tmp_path / "cancelled", cluster.workers[0])


def test_shutdown_restores_dask_log_level(cluster):
    logger = logging.getLogger("distributed")
    initial_level = logger.level
    with create_executor(None, cluster.address):
        assert logger.level > initial_level
    assert logger.level == initial_level


def test_sweep_on_cluster_matches_local_sweep(cluster):
    arguments = ["sweep", "p.yaml", "sweep.space={model.layers.0.units: [2, 4, 8]}", "--json"]
    local = run_cli(*arguments, "--jobs", 1, "--out", "local").parse_json()
    remote = run_cli(*arguments, "--scheduler", cluster.address, "--out", "remote").parse_json()
    assert [trial["validation"] for trial in local["trials"]] == [trial["validation"] for trial in remote["trials"]]
    assert Path("local/best/model.h5").read_bytes() == Path("remote/best/model.h5").read_bytes()


def test_cv_from_stdin_matches_local_cv_after_worker_is_killed(cluster):
    arguments = ["cv", "p.yaml", "model.ensemble=3", "training.epochs=100", "--json"]
    with PENGUINS.open() as file:
        process = spawn_cli(*arguments, "data.train=-", "--scheduler", cluster.address, "--out", "remote", stdin=file)
    assert any(line.startswith("fold ") for line in process.stderr)
    assert not Path("remote/metrics.json").exists()
    cluster.workers[0].kill()
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert json.loads(stdout)["folds"] == run_cli(*arguments, "--jobs", 1, "--out", "local").parse_json()["folds"]
    assert Path("local/predictions.csv").read_bytes() == Path("remote/predictions.csv").read_bytes()


@pytest.fixture
def local_cluster(tmp_path):
    """Yield a cluster of six workers in this process, on which the scheduler abandons a task after four deaths."""
    from distributed import LocalCluster

    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"processes": False, "protocol": "tcp", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=6, threads_per_worker=1, local_directory=tmp_path, **addresses, **options) as cluster:
        yield cluster


def run_job_on_dying_workers(cluster, directory, death_count):
    """Run one job, and remove its worker from the scheduler, as a lost connection does, `death_count` times."""

    def remove_busy_worker():
        if (marker := next(directory.glob("started-*"), None)) is not None:
            address = marker.read_text()
            marker.unlink()
            cluster.sync(cluster.scheduler.remove_worker, address, stimulus_id="test")

    with create_executor(None, cluster.scheduler_address) as executor:
        return run_jobs(executor, wait_for_worker_removal, (directory, death_count), on_poll=remove_busy_worker)


def test_job_survives_more_worker_deaths_than_allowed_failures(local_cluster, tmp_path):
    assert run_job_on_dying_workers(local_cluster, tmp_path, death_count=5) == [5]


def test_job_fails_after_maximum_worker_deaths(local_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("nntrain.search.executors.dask.MAX_WORKER_DEATHS", 4)
    with pytest.raises(DataError, match=r"4 workers died while running the same job, most recently tcp://127\.0\.0\.1"):
        run_job_on_dying_workers(local_cluster, tmp_path, death_count=5)


def test_connection_error_includes_scheduler_address(monkeypatch):
    monkeypatch.setattr("nntrain.search.executors.dask.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        result = run_cli("cv", "p.yaml", "--scheduler", address)
    assert result.exit_code == 2
    assert f"{address}: cannot connect to a Dask scheduler" in result.err
