"""Worker processes that download large files, so that a model of several shards can use several cores.

pycurl takes the interpreter lock for every TLS record, so threads gain little from a second core. A worker
is a fork, which needs no imports and has the run's sources and credentials. It makes one attempt at one file
at a time. The cache, further attempts and publishing stay with its parent.
"""

import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple, NoReturn

from initializer.core.errors import Corrupt, InitializerError, Mismatch, Unavailable
from initializer.core.log import log
from initializer.core.threads import ThreadPool
from initializer.fs import limits
from initializer.fs.staging import StagedFile
from initializer.http.client import release_idle_connections
from initializer.transfer.progress import Progress

# Downloads and verifies the file with this number.
Attempt = Callable[[int, Progress], StagedFile]

# A report to a parent that has died fails, so this is also how long a worker outlives it.
_SECONDS_BETWEEN_REPORTS = 0.1
# The kernel still counts a thread for a moment after it was joined.
_SECONDS_FOR_THREADS_TO_END = 0.5
# These took a whole download or all retries to find. After any other error the parent tries for itself,
# because its source may have to learn something from the response.
_FINAL_ERRORS = (Corrupt, Mismatch, Unavailable)


class _Report(NamedTuple):
    """What a worker tells its parent during an attempt."""

    bytes_done: int
    records: list[logging.LogRecord]
    # None until the attempt has ended.
    outcome: StagedFile | InitializerError | None


class WorkerProcess:
    """The parent's handle on one worker. One thread calls `fetch`, and any may call `kill`."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self._pid: int | None = pid
        self._lock = threading.Lock()
        self.connection = connection

    def fetch(self, number: int, count: Callable[[int], None]) -> StagedFile | None:
        """Have the worker make an attempt, and pass its progress to `count`. Return None if it has ended."""
        counted, outcome = 0, None
        try:
            self.connection.send(number)
            while outcome is None:
                bytes_done, records, outcome = self.connection.recv()
                count(bytes_done - counted)
                counted = bytes_done
                for record in records:
                    log.handle(record)
        except (EOFError, OSError):
            self.kill()
            count(-counted)
            return None
        if isinstance(outcome, StagedFile):
            return outcome
        raise outcome

    def kill(self) -> None:
        """End the worker, and wait until it can write no more. The resume log has what it fetched."""
        with self._lock:
            if self._pid:
                # Our own parent may have left SIGCHLD ignored, and the kernel then reaps the worker itself.
                with contextlib.suppress(ProcessLookupError, ChildProcessError):
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)
                self._pid = None


@contextlib.contextmanager
def start_workers(count: int, new_attempt: Callable[[], Attempt]) -> Iterator[list[WorkerProcess]]:
    """Fork up to `count` workers. Each calls `new_attempt` once, for the function that it then serves.

    A fork would inherit the locks that other threads hold, so a process that has any gets no workers.
    """
    release_idle_connections()  # Two processes must not share a connection.
    workers: list[WorkerProcess] = []
    try:
        with contextlib.suppress(OSError):  # The system refuses another process.
            while len(workers) < count and _has_one_thread():
                ours, theirs = Pipe()
                with theirs:
                    if not (pid := os.fork()):
                        _run_worker(theirs, [ours, *(one.connection for one in workers)], new_attempt)
                workers.append(WorkerProcess(pid, ours))
        log.debug("%d worker processes download the large files", len(workers))
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.connection.close()


def _has_one_thread() -> bool:
    deadline = time.monotonic() + _SECONDS_FOR_THREADS_TO_END
    while (count := limits.thread_count()) > threading.active_count() and time.monotonic() < deadline:
        time.sleep(0.001)
    return count == 1


def _run_worker(
    connection: Connection, inherited: list[Connection], new_attempt: Callable[[], Attempt]
) -> NoReturn:
    """Serve attempts until the parent has gone, or until one fails in a way that is not final."""
    try:
        for other in inherited:
            other.close()
        # The parent reports a signal, and its exit ends the workers.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.SIG_IGN)
        records = queue.SimpleQueue[logging.LogRecord]()
        log.handlers, log.propagate = [QueueHandler(records)], False
        attempt, pool = new_attempt(), ThreadPool(1)
        while True:
            number, progress, outcome = connection.recv(), Progress(0), None
            future = pool.submit(attempt, number, progress)
            while outcome is None:
                if wait([future], _SECONDS_BETWEEN_REPORTS).done:
                    error = future.exception()
                    outcome = error if isinstance(error, _FINAL_ERRORS) else future.result()
                logged = [records.get() for _ in range(records.qsize())]
                connection.send(_Report(progress.done, logged, outcome))
    finally:
        # Any other way out would run the parent's clean-up, which releases DEST's mutex.
        os._exit(1)
