"""A listing's requests still finish in a process that may start few threads, or none."""

import itertools
import threading

import pytest

from initializer.sources.objectstore import map_in_parallel


@pytest.mark.parametrize("allowed", [0, 1, 8])
def test_results_keep_their_order(monkeypatch: pytest.MonkeyPatch, allowed: int) -> None:
    started, start = itertools.count(), threading.Thread.start

    def limited(thread: threading.Thread) -> None:
        if next(started) >= allowed:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)

    assert list(map_in_parallel(str, range(50), 8)) == [str(number) for number in range(50)]
