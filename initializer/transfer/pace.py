"""Notices when one stream for each file no longer keeps a core busy.

While it does, as from a near store, every byte is hashed as it arrives and stays in the processor's cache.
That takes less CPU time and memory than parallel ranges do.
"""

import threading
import time
from collections.abc import Callable

_MIN_SECONDS_BETWEEN_LOOKS = 0.04
# Parallel ranges would gain nothing over this share of the core.
_BUSY = 0.8
# CPU time counts only as far as this rate explains it, since a program's other threads use some too.
_MIN_BYTES_PER_CPU_SECOND = 150e6
_MAX_SECONDS_LOST = 0.05
# Time that was gained makes up for a later hiccup, up to this much.
_MAX_SECONDS_GAINED = 0.2


class Pace:
    """Thread-safe. Once it has fallen behind, it stays so."""

    def __init__(self, received: Callable[[], int]) -> None:
        self._received = received
        self._lock = threading.Lock()
        self._last = self._reading()
        self._lost = 0.0

    def _reading(self) -> tuple[float, float, int]:
        return time.monotonic(), time.process_time(), self._received()

    @property
    def seconds_in_hand(self) -> float:
        """How long the next look can wait, as even a stall would not change the report sooner."""
        return max(_MIN_SECONDS_BETWEEN_LOOKS, (_MAX_SECONDS_LOST - self._lost) / _BUSY)

    def keeps_up(self) -> bool:
        with self._lock:
            if self._lost <= _MAX_SECONDS_LOST:
                before, self._last = self._last, self._reading()
                elapsed, used, count = (now - then for now, then in zip(self._last, before, strict=True))
                useful = min(used, count / _MIN_BYTES_PER_CPU_SECOND)
                self._lost = max(-_MAX_SECONDS_GAINED, self._lost + _BUSY * elapsed - useful)
            return self._lost <= _MAX_SECONDS_LOST
