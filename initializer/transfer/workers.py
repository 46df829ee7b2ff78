"""A thread pool that makes do with the threads that it can get."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future


class Workers:
    """The standard pool raises when the system refuses a thread. This one runs fewer tasks at once."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()

    def submit(self, task: Callable[[], None]) -> Future[None]:
        """With no thread at all, the task runs before this returns."""
        future: Future[None] = Future()
        with self._lock, contextlib.suppress(RuntimeError):
            if len(self._threads) < self._most:
                thread = threading.Thread(target=self._work, daemon=True)
                thread.start()
                self._threads.append(thread)
        if self._threads:
            self._tasks.put((task, future))
        else:
            _run(task, future)
        return future

    def _work(self) -> None:
        while job := self._tasks.get():
            _run(*job)

    def close(self) -> None:
        """Wait for the tasks that were submitted."""
        for _ in self._threads:
            self._tasks.put(None)
        while self._threads:
            self._threads[-1].join()
            self._threads.pop()


def _run(task: Callable[[], None], future: Future[None]) -> None:
    try:
        task()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
