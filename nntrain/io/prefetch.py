"""Background threads that overlap reading and writing chunks with the processing of the current chunk."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import repeat, takewhile

from nntrain.concurrency import ThreadPool


def prefetch[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items` in order while a background thread reads one item ahead. No item may be None.

    An exception from `items` is raised after all earlier items. Closing the generator waits for the pending read, so
    `items` must not read from a pipe, which can block indefinitely.
    """
    with ThreadPool(1, "nntrain-reader") as executor:
        results = executor.map(next, repeat(items), repeat(None), buffersize=1)
        yield from takewhile(lambda item: item is not None, results)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, with at most `2 * thread_count + 1` pending calls.

    Unlike `Executor.map(buffersize=...)`, this generator yields completed results before its buffer is full, and
    raises an exception from `items` only after the results of all earlier items.
    """
    with ThreadPool(thread_count, "nntrain-worker") as executor:
        pending: deque[Future[Result]] = deque()
        for future in _submit_calls(executor, function, items):
            pending.append(future)
            while pending and (len(pending) > 2 * thread_count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _submit_calls[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """Yield a future for each of `items`. If iterating over `items` raises, the last future holds the exception."""
    try:
        for item in items:
            yield executor.submit(function, item)
    except Exception as error:
        failed_future: Future[Result] = Future()
        failed_future.set_exception(error)
        yield failed_future
