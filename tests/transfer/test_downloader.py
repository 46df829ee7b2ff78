"""More workers start only while the others wait for the store."""

import itertools
import time
from concurrent.futures import Future

from initializer.transfer.downloader import _wait_while_cpu_is_busy
from initializer.transfer.progress import Progress


def test_more_workers_may_start_while_the_cpu_is_idle(monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0.0)

    _wait_while_cpu_is_busy([worker := Future()], Progress(0))

    assert not worker.done()


def test_none_starts_while_the_cpu_is_busy(monkeypatch):
    worker, readings = Future(), itertools.count()

    def process_time():
        if next(readings) == 6:
            worker.set_result(None)
        return time.monotonic() * 1000

    monkeypatch.setattr(time, "process_time", process_time)

    _wait_while_cpu_is_busy([worker], Progress(0))

    assert worker.done()
