"""Round-robin time slicing of networks on a thread pool, for full core utilization and equal progress.

The engine releases the GIL, and a thread, unlike a process, has negligible startup cost and shares memory.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import monotonic

from nntrain.concurrency import ThreadPool

TIME_SLICE_SECONDS = 0.05
POLL_SECONDS = 0.02

type Task = Iterator[None]


class RoundRobinScheduler:
    """Runs each of `tasks` to completion on up to `threads` threads. Time slice boundaries do not affect results.

    A task's time slices are proportional to its entry in `costs`, so that no long task is left to run alone.
    """

    def __init__(self, tasks: Sequence[Task], threads: int, costs: Sequence[float] | None = None) -> None:
        self.tasks = tasks
        costs = costs or [1] * len(tasks)
        self._slice_seconds = {
            task: TIME_SLICE_SECONDS * cost * len(costs) / sum(costs) for task, cost in zip(tasks, costs, strict=True)
        }
        self.threads = min(threads, len(tasks))
        self._pending: dict[Future[bool], Task] = {}
        self._is_paused = False

    def iter_steps(self) -> Generator[None]:
        """Yield after each step or, with several threads, at least every `POLL_SECONDS`. Closing stops all tasks."""
        return self._run_on_pool() if self.threads > 1 else self._run_on_calling_thread()

    def pause(self) -> None:
        """Block until every task is between steps. Advancing `iter_steps` resumes the tasks."""
        self._is_paused = True
        for future in self._pending:
            future.result()

    def _run_on_calling_thread(self) -> Generator[None]:
        queue = deque(self.tasks)
        while queue:
            task = queue.popleft()
            deadline = monotonic() + self._slice_seconds[task]
            for _ in task:
                yield
                if queue and monotonic() > deadline:
                    queue.append(task)
                    break

    def _run_on_pool(self) -> Generator[None]:
        with ThreadPool(self.threads, "nntrain-member") as pool:
            try:
                self._pending = {pool.submit(self._run_time_slice, task): task for task in self.tasks}
                while self._pending:
                    completed, _ = wait(self._pending, POLL_SECONDS, FIRST_COMPLETED)
                    self._is_paused = False
                    for future in [future for future in self._pending if future in completed]:
                        task = self._pending.pop(future)
                        if future.result():
                            self._pending[pool.submit(self._run_time_slice, task)] = task
                    yield
            finally:
                self._is_paused = True

    def _run_time_slice(self, task: Task) -> bool:
        """Run `task` for one time slice, and return False if it is exhausted."""
        deadline = monotonic() + self._slice_seconds[task]
        while not self._is_paused:
            try:
                next(task)
            except StopIteration:
                return False
            if monotonic() > deadline and len(self._pending) > self.threads:
                break
        return True
