"""The one thread pool that all parallel work runs on."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class ThreadPool:
    """Runs tasks on up to `max_threads` threads, or on as many as the system grants.

    It differs from `ThreadPoolExecutor` in two ways. When a pod's process limit refuses a thread, it runs
    fewer tasks at once and does not raise. And its threads are daemons, so a task that hangs on a silent
    server cannot hold up the exit.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # None tells one thread to end.
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._tasks = queue.SimpleQueue()

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        """Schedule a call. If the pool has no thread at all, make the call before returning."""
        future = self.try_submit(function, *args)
        if future is None:
            _run(future := Future(), function, args)
        return future

    def try_submit(self, function: Callable[..., R], *args: Any) -> Future[R] | None:
        """Schedule a call that must not block the caller. Return None if the pool has no thread at all."""
        with self._lock, contextlib.suppress(RuntimeError):  # The system refuses another thread.
            if len(self._threads) < self._max_threads:
                thread = threading.Thread(target=self._work, daemon=True)
                thread.start()
                self._threads.append(thread)
        if not self._threads:
            return None
        future: Future[R] = Future()
        self._tasks.put((future, function, args))
        return future

    def close(self, *, wait: bool = True) -> None:
        """Let the threads end after the tasks that were submitted, and by default wait for that."""
        for _ in self._threads:
            self._tasks.put(None)
        while self._threads:
            if wait:
                self._threads[-1].join()
            self._threads.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _work(self) -> None:
        while task := self._tasks.get():
            _run(*task)
            del task  # An idle thread must not keep the task's buffers alive.


def _run(future: Future[R], function: Callable[..., R], args: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = function(*args)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def map_in_parallel(function: Callable[[T], R], items: Iterable[T], max_threads: int) -> Iterator[R]:
    """Like `map`, with up to `max_threads` calls at once. The first error cancels the calls not yet begun."""
    with ThreadPool(max_threads) as pool:
        calls: list[tuple[T, Future[R] | None]] = []
        try:
            calls.extend((item, pool.try_submit(function, item)) for item in items)
            for item, future in calls:
                yield future.result() if future else function(item)
        finally:
            for _, future in calls:
                if future:
                    future.cancel()
