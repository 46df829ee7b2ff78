"""A run's turn on a destination: its mutex, kept alive by a heartbeat where flock is not enough.

No two clocks are compared. A waiting run counts by its own clock for how long the mutex has not changed.
"""

import contextlib
import threading
import time
from typing import Self

from initializer.core import paths
from initializer.core.errors import BadDestination
from initializer.core.log import log
from initializer.fs.mutex import Mutex

# A holder that is silent for this long loses its turn. The other times are fractions of it.
EXPIRY_SECONDS = 30.0

_HEARTBEATS_PER_EXPIRY = 15
# A holder acts without asking the volume for this part of the expiry after a heartbeat.
_TRUSTED_FRACTION = 0.2
# A flock that is still held speaks for its holder, so it gets this many times as long.
_PATIENCE_WITH_FLOCK = 4
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 0.25
# A longer gap between two looks means that the volume or this run stalled, which proves nothing.
_MAX_COUNTED_SECONDS = 1.0


class Lease:
    def __init__(self, root: str) -> None:
        self._root = root
        self._mutex = Mutex(f"{root}/{paths.MUTEX}")
        self._ended = threading.Event()
        self._trusted_until = 0.0
        self._lost = False

    @property
    def was_taken_over(self) -> bool:
        """Whether the last holder only fell silent, and may yet write to the files that it has open."""
        return self._mutex.was_taken_over

    def __enter__(self) -> Self:
        if not self._mutex.try_acquire():
            log.info("waiting for %s to finish with %s", self._mutex.holder(), self._root)
            self._wait()
        if self._mutex.needs_heartbeat:
            # With no thread to spare, `require` renews the lease, and finds out if that came too late.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._beat, daemon=True).start()
        return self

    def _wait(self) -> None:
        mutex, pause, silence = self._mutex, _FIRST_PAUSE_SECONDS, 0.0
        heard, looked_at = mutex.last_touched(), time.monotonic()
        while not mutex.try_acquire():
            time.sleep(pause)
            pause = min(pause * 1.1, _MAX_PAUSE_SECONDS)
            latest, now = mutex.last_touched(), time.monotonic()
            silence = silence + min(now - looked_at, _MAX_COUNTED_SECONDS) if latest == heard else 0.0
            heard, looked_at = latest, now
            if silence > EXPIRY_SECONDS:
                holder = mutex.holder()
                if mutex.take_over(force=silence > EXPIRY_SECONDS * _PATIENCE_WITH_FLOCK):
                    if mutex.was_taken_over:
                        log.info("%s has been silent for %d seconds, so its turn is over", holder, silence)
                    return

    def _beat(self) -> None:
        while not self._ended.wait(EXPIRY_SECONDS / _HEARTBEATS_PER_EXPIRY):
            with contextlib.suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        started = time.monotonic()
        if not self._lost and self._mutex.touch():
            self._trusted_until = started + EXPIRY_SECONDS * _TRUSTED_FRACTION
        else:
            self._lost = True

    def require(self, *, ask: bool = False) -> None:
        """Raise unless it is still this run's turn. With `ask`, a recent heartbeat is not taken as proof."""
        if ask or (self._mutex.needs_heartbeat and time.monotonic() > self._trusted_until):
            self._renew()
        if self._lost:
            raise BadDestination(
                f"this run lost its turn on {self._root} to another, and stopped without publishing",
                f"run it again. That happens if a run is frozen, or cut off from the volume, for over"
                f" {EXPIRY_SECONDS:.0f} seconds, or if {paths.MUTEX} is deleted.",
            )

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._mutex.release()
