"""The retry policy. All of a run's requests share it, so that they back off together."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from initializer.core.errors import Transient, Unavailable
from initializer.core.log import log
from initializer.core.settings import Settings

T = TypeVar("T")

_MIN_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 4.0
# When a rate limit says when it resets, a request may wait this long in all beyond its retry time.
_MAX_RATE_LIMIT_SECONDS = 600.0
# A shorter Retry-After earns no extra time, because an overloaded server may repeat it for ever.
_MIN_RATE_LIMIT_SECONDS = 5.0
_MIN_SECONDS_BETWEEN_WARNINGS = 2.0


class Cancelled(Exception):
    """Another part of the run has failed, so this one stops."""


class Retry:
    """Retries a run's requests, and cancels all of them when the run fails. It is thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cancelled = threading.Event()
        self._closers: list[Callable[[], None]] = []
        # No request is sent before this time, which a server's Retry-After sets.
        self._not_before = 0.0
        self._next_warning = 0.0
        # One serves all requests, as it keeps its state for each thread. A request's budget is its argument.
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Transient),
            after=self._record_failure,
            stop=lambda state: _budget_of(state).is_spent(),
            wait=self._seconds_to_wait,
            before_sleep=self._log_retry,
            sleep=self.pause,
        )

    def __call__(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it stops raising Transient, or raise Unavailable when the limits are reached.

        The limits on time and attempts start afresh whenever the value of `progress` grows.
        """
        self.pause(self._not_before - time.monotonic())
        budget = _RetryBudget(progress, self._settings)
        try:
            return self._retrying(lambda _: attempt(), budget)
        except tenacity.RetryError:
            raise budget.final_error() from None

    def _record_failure(self, state: tenacity.RetryCallState) -> None:
        budget, error = _budget_of(state), state.outcome and state.outcome.exception()
        assert isinstance(error, Transient)
        budget.record(error)
        if error.retry_after:
            delay = min(error.retry_after, budget.seconds_left())
            self._not_before = max(self._not_before, time.monotonic() + delay)

    def _seconds_to_wait(self, state: tenacity.RetryCallState) -> float:
        budget, requested = _budget_of(state), max(0.0, self._not_before - time.monotonic())
        return min(budget.seconds_left(), requested + budget.backoff())

    def _log_retry(self, state: tenacity.RetryCallState) -> None:
        """Warn at a limited rate, as all parallel requests fail at once in an outage."""
        error = _budget_of(state).last_error
        now = time.monotonic()
        if now < self._next_warning:
            log.debug("%s; retrying", error.cause)
            return
        self._next_warning = now + _MIN_SECONDS_BETWEEN_WARNINGS
        seconds = self._not_before - now
        delay = f" in {seconds:.0f} s, as asked" if seconds > _MIN_RATE_LIMIT_SECONDS else ""
        log.warning("%s; retrying%s", error.cause, delay, extra={"passing": True})

    def pause(self, seconds: float) -> None:
        """Sleep, or raise Cancelled as soon as the run has failed elsewhere."""
        if self._cancelled.is_set() or (seconds > 0 and self._cancelled.wait(seconds)):
            raise Cancelled

    def on_cancel(self, close: Callable[[], None]) -> None:
        self._closers.append(close)

    def cancel(self) -> None:
        """Stop every pause, and close the connections that other threads are blocked in."""
        self._cancelled.set()
        for close in self._closers:
            close()


class _RetryBudget:
    """The time and the attempts that one request has left, counted since it last made progress.

    tenacity's own stop and wait rules count from the first attempt, which would end a long download
    that is interrupted now and then.
    """

    last_error: Transient

    def __init__(self, progress: Callable[[], int], settings: Settings) -> None:
        self._settings = settings
        self._progress = progress
        self._made_progress = False
        self._reset()

    def _reset(self) -> None:
        self._started = time.monotonic()
        self._furthest = self._progress()
        self._failures = 0
        # Added to the retry time while waiting for a rate limit to reset.
        self._extra_seconds = 0.0

    def record(self, error: Transient) -> None:
        self.last_error = error
        self._made_progress = self._progress() > self._furthest
        if self._made_progress:
            self._reset()
        self._failures += 1
        delay = error.retry_after or 0
        may_extend = _MIN_RATE_LIMIT_SECONDS < delay <= _MAX_RATE_LIMIT_SECONDS - self._extra_seconds
        if may_extend and 0 < self.seconds_left() < delay + _MAX_BACKOFF_SECONDS:
            self._extra_seconds += delay

    def seconds_left(self) -> float:
        return self._started + self._settings.retry_seconds + self._extra_seconds - time.monotonic()

    def is_spent(self) -> bool:
        max_attempts = self._settings.max_attempts
        too_many = max_attempts and self._failures >= max_attempts and not self._made_progress
        return bool(too_many) or self.seconds_left() <= 0

    def backoff(self) -> float:
        """Seconds to wait: exponential with jitter, or none after an attempt that made progress."""
        longest = min(_MAX_BACKOFF_SECONDS, _MIN_BACKOFF_SECONDS * 2 ** min(self._failures - 1, 10))
        return 0.0 if self._made_progress else random.uniform(_MIN_BACKOFF_SECONDS, longest)

    def final_error(self) -> Unavailable:
        error, waited = self.last_error, time.monotonic() - self._started
        return Unavailable(
            f"{error.cause} (gave up after {self._failures} attempts in {waited:.0f} s)",
            error.fix or "check that the endpoint is right and running, or raise STORAGE_RETRY_SECONDS.",
        )


def _budget_of(state: tenacity.RetryCallState) -> _RetryBudget:
    budget: _RetryBudget = state.args[0]
    return budget
