"""The one retry policy, shared by all of a source's requests so that they back off together."""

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
_LONGEST_PAUSE = 4.0
_SECONDS_BETWEEN_WARNINGS = 2.0


class Cancelled(Exception):
    """Another part of the run has failed, so this one stops."""


class Retry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cancelled = threading.Event()
        self._closers: list[Callable[[], None]] = []
        self._hold_until = 0.0
        self._next_warning = 0.0

    def __call__(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it stops raising Transient. The budget restarts when `progress` grows."""
        self.pause(self._hold_until - time.monotonic())
        started, before = time.monotonic(), progress()
        try:
            return attempt()
        except Transient as error:
            return self._persist(attempt, progress, error, started, before)

    def _persist(
        self, attempt: Callable[[], T], progress: Callable[[], int], first: Transient, since: float, best: int
    ) -> T:
        # Imported here because most runs never fail, and start-up is most of a small model's time.
        import tenacity

        backoff = tenacity.wait_random_exponential(
            multiplier=_FIRST_PAUSE, max=_LONGEST_PAUSE, min=_FIRST_PAUSE
        )
        unreported = [first]

        def call() -> T:
            if unreported:
                raise unreported.pop()
            return attempt()

        def wait(state: "RetryCallState") -> float:
            nonlocal since, best
            error = state.outcome.exception() if state.outcome else None
            assert isinstance(error, Transient)
            now = time.monotonic()
            advanced = progress() > best
            if advanced:
                since, best, state.attempt_number = now, progress(), 1
            left = since + self._settings.retry_seconds - now
            limit = self._settings.max_attempts
            if left <= 0 or (limit and state.attempt_number >= limit and not advanced):
                raise _exhausted(error, state.attempt_number, now - since) from None
            if error.retry_after:
                self._hold_until = max(self._hold_until, now + min(error.retry_after, left))
            self._report(error, now)
            return min(left, max(0.0, self._hold_until - now) + (0 if advanced else backoff(state)))

        retry_if = tenacity.retry_if_exception_type(Transient)
        return tenacity.Retrying(retry=retry_if, wait=wait, sleep=self.pause)(call)

    def _report(self, error: Transient, now: float) -> None:
        if now >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s; retrying", error.cause)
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


def _exhausted(error: Transient, attempts: int, waited: float) -> Unavailable:
    return Unavailable(
        f"{error.cause} (gave up after {attempts} attempts in {waited:.0f} s)",
        error.fix or "check that the endpoint is right and running, or raise STORAGE_RETRY_SECONDS.",
    )
