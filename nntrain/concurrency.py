"""Locks and thread pools that work in a forked child and during interpreter shutdown, as a server requires."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from threading import Lock, RLock, get_ident
from typing import Any
from weakref import WeakSet

FORK_TIMEOUT_SECONDS = 10.0  # a thread that reads from a pipe may be waiting for the child itself
FORK_POLL_SECONDS = 0.001


class ThreadPool(ThreadPoolExecutor):
    """Runs calls on the calling thread once the main thread has ended, when `ThreadPoolExecutor` rejects them."""

    def submit[Result](self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError as error:
            if not str(error).startswith("cannot schedule new futures"):
                raise
        self.shutdown()  # waits for the earlier calls, so that a pool of one thread keeps their order
        future: Future[Result] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Synchronized[Result]:
    """Serializes the calls to `create_function()`, a callable with one set of buffers, which is created on first use.

    A child that is forked during a call inherits inconsistent buffers, and so creates the callable again.
    """

    def __init__(self, create_function: Callable[[], Callable[..., Result]]) -> None:
        self._create_function = create_function
        self._function: Callable[..., Result] | None = None
        self._lock = Lock()
        _synchronized_instances.add(self)

    def __call__(self, *arguments: Any) -> Result:
        with self._lock:
            if self._function is None:
                self._function = self._create_function()
            return self._function(*arguments)

    def reset_after_fork(self) -> None:
        if self._lock.locked():
            self._lock = Lock()
            self._function = None


def _reset_synchronized_instances() -> None:
    for instance in _synchronized_instances:
        instance.reset_after_fork()


_synchronized_instances: WeakSet[Synchronized[Any]] = WeakSet()
os.register_at_fork(after_in_child=_reset_synchronized_instances)


class ForkGuard:
    """Makes `os.fork` wait up to `FORK_TIMEOUT_SECONDS` until no other thread is inside a `with` block of this guard.

    The child then inherits no partially imported module, and no lock that a library holds. Fork hooks run in reverse
    order of registration, so create the guard after importing the modules whose hooks take locks that the block needs.
    """

    def __init__(self) -> None:
        self._thread_ids: list[int] = []  # one for each open `with` block
        self._entry_lock = RLock()
        self._held_locks = ExitStack()
        os.register_at_fork(
            before=self._wait_for_threads, after_in_parent=self._release_locks, after_in_child=self._reset_in_child
        )

    def __enter__(self) -> None:
        with self._entry_lock:
            self._thread_ids.append(get_ident())

    def __exit__(self, *exception_info: object) -> None:
        self._thread_ids.remove(get_ident())

    def _wait_for_threads(self) -> None:
        self._held_locks.enter_context(self._entry_lock)
        deadline = time.monotonic() + FORK_TIMEOUT_SECONDS
        while set(self._thread_ids) - {get_ident()} and time.monotonic() < deadline:
            time.sleep(FORK_POLL_SECONDS)

    def _release_locks(self) -> None:
        self._held_locks.pop_all().close()  # after the release, another forking thread may push onto the stack

    def _reset_in_child(self) -> None:
        self._thread_ids = [thread_id for thread_id in self._thread_ids if thread_id == get_ident()]
        self._release_locks()
