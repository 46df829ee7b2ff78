"""Pauses that double with each failure."""

import time

# Enough to take any usable first pause past any maximum.
_MAX_DOUBLINGS = 40


class Backoff:
    def __init__(self) -> None:
        self._failures = 0
        self._due = 0.0

    def add_failure(self, first_pause: float, max_pause: float) -> None:
        pause = min(first_pause * 2 ** min(self._failures, _MAX_DOUBLINGS), max_pause)
        self._failures, self._due = self._failures + 1, time.monotonic() + pause

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._due - time.monotonic())
