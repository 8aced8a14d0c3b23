"""Prediction in a forked child, after the main thread has ended, and in an `atexit` handler."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import nntrain
from nntrain import concurrency
from nntrain.engine import loader
from nntrain.engine.thread_group import ThreadGroup
from tests.commands import write_linear_data

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
TIMEOUT_SECONDS = 30
ROWS = np.linspace(-1, 1, 500)[:, None]
SHUTDOWN_SCRIPT = """
import atexit, sys, threading
import nntrain
from nntrain.data import inference_data
from nntrain.network import executor, passes
from nntrain.preprocessing import parser

# Use every thread pool, although the data is small.
inference_data.PREFETCH_THRESHOLD_BYTES = parser.MIN_PARALLEL_ROWS = 0
executor.MIN_MACS_PER_THREAD = passes.THREAD_WAKE_COST = 1
passes.get_core_count = lambda: 2

def print_prediction(model):
    print(model.predict(sys.argv[2])["prediction"].sum())

def predict_after_main_thread():
    threading.main_thread().join()
    print_prediction(model)

model = nntrain.load(sys.argv[1])
print_prediction(model)
threading.Thread(target=predict_after_main_thread).start()
atexit.register(lambda: print_prediction(nntrain.load(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("concurrency")
    write_linear_data(directory / "line.csv")
    data = {"train": str(directory / "line.csv"), "target": "y"}
    return nntrain.fit({"data": data, "model": {"layers": []}, "training": {"epochs": 2}}, out=directory / "run").run


@pytest.fixture
def model(run_directory, monkeypatch):
    """Return a model that predicts `ROWS` on two threads."""
    monkeypatch.setattr("nntrain.network.executor.MIN_MACS_PER_THREAD", 1)
    monkeypatch.setattr("nntrain.network.passes.THREAD_WAKE_COST", 1)
    monkeypatch.setattr("nntrain.network.passes.get_core_count", lambda: 2)
    return nntrain.load(run_directory)


def assert_true_in_child(predicate):
    """Fork, and assert that `predicate()` returns True in the child within `TIMEOUT_SECONDS`."""
    if (process_id := os.fork()) == 0:
        try:
            signal.alarm(TIMEOUT_SECONDS)
            os._exit(0 if predicate() else 1)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == 0


@contextmanager
def run_thread_until_event(function, event):
    """Run `function` on a thread. The `with` block starts once `event` is set, and its end joins the thread."""
    thread = threading.Thread(target=function)
    thread.start()
    assert event.wait(TIMEOUT_SECONDS)
    yield
    thread.join()


def test_child_predicts_if_forked_while_another_thread_is_blocked_in_the_engine(model, monkeypatch):
    expected = model.predict(ROWS)["prediction"]
    has_entered, has_forked = threading.Event(), threading.Event()
    run_tapes = ThreadGroup.run_tapes

    def block_first_call(group):
        if not has_entered.is_set():
            group._counters[:] += 1  # an inconsistent state, as in the middle of a run
            has_entered.set()
            has_forked.wait(TIMEOUT_SECONDS)
            group._counters[:] -= 1
        run_tapes(group)

    monkeypatch.setattr(ThreadGroup, "run_tapes", block_first_call)
    monkeypatch.setattr(concurrency, "FORK_TIMEOUT_SECONDS", 0.01)
    with run_thread_until_event(lambda: model.predict(ROWS), has_entered):
        assert_true_in_child(lambda: np.array_equal(model.predict(ROWS)["prediction"], expected))
        has_forked.set()


def test_fork_waits_for_prediction_that_holds_a_library_lock(model, monkeypatch):
    library_lock = threading.Lock()
    has_entered = threading.Event()
    predict_distribution = model.predict_distribution

    def predict_with_lock(dataset):
        with library_lock:
            has_entered.set()
            time.sleep(0.1)
            return predict_distribution(dataset)

    monkeypatch.setattr(model, "predict_distribution", predict_with_lock)
    with run_thread_until_event(lambda: model.predict(ROWS), has_entered):
        assert_true_in_child(lambda: len(model.predict(ROWS)["prediction"]) == len(ROWS))


def test_fork_waits_for_kernel_loader():
    has_entered = threading.Event()

    def hold_loader_lock():
        with loader._lock:
            has_entered.set()
            time.sleep(0.1)

    with run_thread_until_event(hold_loader_lock, has_entered):
        assert_true_in_child(lambda: loader._lock.acquire(blocking=False))


def test_child_starts_its_own_worker_threads(model):
    def predict_with_worker():
        model.predict(ROWS)
        return any(thread.name.startswith("nntrain") for thread in threading.enumerate())

    assert predict_with_worker()
    assert_true_in_child(predict_with_worker)


def test_prediction_works_after_main_thread_ends_and_in_atexit(run_directory):
    command = [sys.executable, "-c", SHUTDOWN_SCRIPT, run_directory, run_directory.parent / "line.csv"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stderr == ""
    first_sum, *later_sums = process.stdout.split()
    assert later_sums == [first_sum, first_sum]
