"""A thread pool that makes do with the threads that it can get."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait

Task = Callable[[], None]

_HELPERS_AT_A_TIME = 12
_SECONDS_BETWEEN_HELPERS = 0.015
# With more than this share of a core in use, the interpreter is the limit and more threads only slow it.
_BUSY = 0.5


class Workers:
    """The standard pool raises when the system refuses a thread. This one runs fewer tasks at once."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[tuple[Task, Future[None]] | None] = queue.SimpleQueue()

    def submit(self, task: Task) -> Future[None]:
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

    def run(self, tasks: Sequence[Task], helpers: Sequence[Task], seconds: float) -> Iterator[None]:
        """Yield at least this often until all that were started have ended.

        `helpers` share one job, so that any of them can finish it. More start only while the rest wait.
        """
        running = [self.submit(task) for task in (*tasks, *helpers[:_HELPERS_AT_A_TIME])]
        spare = helpers[_HELPERS_AT_A_TIME:]
        while True:
            started, used = time.monotonic(), time.process_time()
            if not wait(running, _SECONDS_BETWEEN_HELPERS if spare else seconds).not_done:
                return
            if tasks or time.process_time() - used < _BUSY * (time.monotonic() - started):
                running += map(self.submit, spare[:_HELPERS_AT_A_TIME])
                spare = spare[_HELPERS_AT_A_TIME:]
            yield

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


def _run(task: Task, future: Future[None]) -> None:
    try:
        task()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
