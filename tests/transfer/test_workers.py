"""Threads for small files are added only while the others wait."""

import contextlib
import threading
import time

from initializer.transfer.workers import Workers


def test_all_helpers_start_if_they_wait():
    everyone = threading.Barrier(64, timeout=60)
    passed = []

    with contextlib.closing(Workers(64)) as workers:
        list(workers.run([], [lambda: passed.append(everyone.wait())] * 64, 0.1))

    assert sorted(passed) == list(range(64))


def test_no_more_start_while_the_processor_is_busy(monkeypatch):
    monkeypatch.setattr(time, "process_time", time.monotonic)
    started, released = [], threading.Event()

    with contextlib.closing(Workers(64)) as workers:
        for rounds, _ in enumerate(workers.run([], [lambda: started.append(released.wait(60))] * 64, 0.1)):
            if rounds == 10:
                released.set()

    assert started == [True] * 12
