"""The retry policy, on a clock that only its own pauses move."""

import itertools

import pytest

from initializer import Denied, Settings, Unavailable
from initializer.core import retry as policy
from initializer.core.errors import Transient
from initializer.core.retry import Cancelled, Retry


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def pause(self, seconds):
        self.now += max(0, seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(policy, "time", clock)
    monkeypatch.setattr(Retry, "pause", clock.pause)
    return clock


def failing(times, error=None):
    """An attempt that fails this often, and then returns how often it was called."""
    calls = itertools.count(1)

    def attempt():
        if (call := next(calls)) <= times:
            raise error or Transient("reset")
        return call

    return attempt


def test_a_success_is_neither_repeated_nor_delayed(clock):
    assert (Retry(Settings())(failing(0)), clock.now) == (1, 0)


def test_only_a_transient_failure_is_retried(clock):
    assert Retry(Settings())(failing(3)) == 4
    with pytest.raises(Denied):
        Retry(Settings())(failing(1, Denied("no")))


def test_by_default_a_dead_endpoint_is_given_up_after_fifty_seconds(clock):
    with pytest.raises(Unavailable, match=r"reset \(gave up after \d+ attempts in 50 s\)") as raised:
        Retry(Settings())(failing(10**6))

    assert clock.now == pytest.approx(50)
    assert not isinstance(raised.value, Transient)


def test_attempts_can_be_bounded(clock):
    assert Retry(Settings(max_attempts=3))(failing(2)) == 3
    with pytest.raises(Unavailable, match="after 3 attempts"):
        Retry(Settings(max_attempts=3))(failing(3))


def test_progress_renews_the_budget_and_skips_the_pause(clock):
    received = itertools.count()

    assert Retry(Settings(max_attempts=1))(failing(100), lambda: next(received)) == 101
    assert clock.now == 0


def test_a_stated_delay_is_obeyed(clock):
    Retry(Settings())(failing(1, Transient("slow down", retry_after=20)))

    assert 20 <= clock.now < 21


def test_cancelling_closes_connections_and_stops_later_attempts():
    retry, closed = Retry(Settings()), []
    retry.on_cancel(lambda: closed.append(True))

    retry.cancel()

    assert closed == [True]
    with pytest.raises(Cancelled):
        retry(failing(0))


def test_a_rate_limits_reset_is_waited_out_beyond_the_retry_time(clock):
    assert Retry(Settings())(failing(2, Transient("too many requests", retry_after=280))) == 3
    assert 560 <= clock.now < 565


@pytest.mark.parametrize(("stated", "longest"), [(1, 50), (280, 650), (1e300, 50)])
def test_a_server_that_always_asks_for_patience_is_given_up(clock, stated, longest):
    with pytest.raises(Unavailable):
        Retry(Settings())(failing(10**6, Transient("too many requests", retry_after=stated)))

    assert clock.now <= longest + 0.001
