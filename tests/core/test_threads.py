"""The thread pool, also in a process that may start few threads or none."""

import threading

import pytest

from initializer.core.threads import ThreadPool, map_in_parallel


def allow_threads(monkeypatch, count):
    start, left = threading.Thread.start, iter(range(count))

    def limited(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)


@pytest.mark.parametrize("threads", [0, 1, 3, 8])
def test_map_makes_each_call_once_and_keeps_the_order(monkeypatch, threads):
    allow_threads(monkeypatch, threads)
    calls = []

    results = list(map_in_parallel(lambda number: calls.append(number) or str(number), range(50), 8))

    assert results == [str(number) for number in range(50)]
    assert sorted(calls) == list(range(50))


@pytest.mark.parametrize("threads", [0, 8])
def test_map_raises_a_calls_error(monkeypatch, threads):
    allow_threads(monkeypatch, threads)

    with pytest.raises(ZeroDivisionError):
        list(map_in_parallel(lambda number: 1 / number, range(50), 8))


def test_with_no_thread_submit_makes_the_call_and_try_submit_does_not(monkeypatch):
    allow_threads(monkeypatch, 0)

    with ThreadPool(4) as pool:
        assert pool.submit(str, 1).result(0) == "1"
        assert pool.try_submit(pytest.fail) is None


def test_closing_without_waiting_leaves_a_hung_task_behind():
    released, pool = threading.Event(), ThreadPool(1)
    hung = pool.submit(released.wait, 60)

    pool.close(wait=False)

    assert not hung.done()
    released.set()
    assert hung.result(60)
