"""The one retry policy, shared by all of a run's requests so that they back off together."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from initializer.core.errors import Transient, Unavailable
from initializer.core.log import log
from initializer.core.settings import Settings

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_MAX_PAUSE = 4.0
# A rate limit that states its reset is waited out, beyond the retry time, for this long in all.
_MAX_HOLD = 600.0
# A shorter delay is a plain request to back off, which an overloaded server may repeat for ever.
_MIN_RESET = 5.0
_SECONDS_BETWEEN_WARNINGS = 2.0


class Cancelled(Exception):
    """Another part of the run has failed, so this one stops."""


class Retry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cancelled = threading.Event()
        self._closers: list[Callable[[], None]] = []
        # No request is sent before this time, which a server's Retry-After sets.
        self._hold_until = 0.0
        self._next_warning = 0.0

    def __call__(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it stops raising Transient. The budget restarts when `progress` grows."""
        self.pause(self._hold_until - time.monotonic())
        streak = _Streak(progress, self._settings)
        try:
            return attempt()
        except Transient as error:
            return self._persist(attempt, streak, error)

    def _persist(self, attempt: Callable[[], T], streak: "_Streak", first: Transient) -> T:
        # Imported here because most runs never fail, and start-up is most of a small model's time.
        import tenacity

        unreported = [first]

        def call() -> T:
            if unreported:
                raise unreported.pop()
            return attempt()

        def after(state: "RetryCallState") -> None:
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, Transient)
            streak.add(error)
            if error.retry_after:
                hold = min(error.retry_after, streak.seconds_left())
                self._hold_until = max(self._hold_until, time.monotonic() + hold)

        def wait(_: "RetryCallState") -> float:
            held = max(0.0, self._hold_until - time.monotonic())
            return min(streak.seconds_left(), held + streak.backoff())

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(Transient),
                after=after,
                stop=lambda _: streak.is_over(),
                wait=wait,
                before_sleep=lambda _: self._report(streak.error),
                sleep=self.pause,
            )(call)
        except tenacity.RetryError:
            raise streak.exhausted() from None

    def _report(self, error: Transient) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            delay = (
                f" in {self._hold_until - now:.0f} s, as asked" if self._hold_until - now > _MIN_RESET else ""
            )
            log.warning("%s; retrying%s", error.cause, delay, extra={"passing": True})
        else:
            log.debug("%s; retrying", error.cause)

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


class _Streak:
    """One request's failures since it last made progress."""

    error: Transient

    def __init__(self, progress: Callable[[], int], settings: Settings) -> None:
        self._retry_seconds, self._max_attempts = settings.retry_seconds, settings.max_attempts
        self._progress = progress
        self._since, self._best, self._failures, self._advanced = time.monotonic(), progress(), 0, False
        self._granted = 0.0

    def add(self, error: Transient) -> None:
        self.error, self._advanced = error, self._progress() > self._best
        if self._advanced:
            self._since, self._best, self._failures, self._granted = time.monotonic(), self._progress(), 0, 0
        self._failures += 1
        stated = error.retry_after or 0
        if _MIN_RESET < stated <= _MAX_HOLD - self._granted and 0 < self.seconds_left() < stated + _MAX_PAUSE:
            self._granted += stated

    def seconds_left(self) -> float:
        return self._since + self._retry_seconds + self._granted - time.monotonic()

    def is_over(self) -> bool:
        too_many = self._max_attempts and self._failures >= self._max_attempts and not self._advanced
        return bool(too_many) or self.seconds_left() <= 0

    def backoff(self) -> float:
        """Exponential, with jitter. tenacity's own would go on growing after progress."""
        import random

        longest = min(_MAX_PAUSE, _FIRST_PAUSE * 2 ** min(self._failures - 1, 10))
        return 0.0 if self._advanced else random.uniform(_FIRST_PAUSE, longest)

    def exhausted(self) -> Unavailable:
        waited = time.monotonic() - self._since
        return Unavailable(
            f"{self.error.cause} (gave up after {self._failures} attempts in {waited:.0f} s)",
            self.error.fix or "check that the endpoint is right and running, or raise STORAGE_RETRY_SECONDS.",
        )
