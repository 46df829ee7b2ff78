"""A run's exclusive use of DEST: its mutex, renewed by a heartbeat where flock is not enough."""

import contextlib
import threading
import time
from typing import Self

from initializer.core import paths
from initializer.core.errors import BadDestination
from initializer.core.log import log
from initializer.fs.mutex import Mutex

# A holder with no heartbeat for this long loses its lease. Read at each use, so that tests can shorten it.
EXPIRY_SECONDS = 30.0

_HEARTBEATS_PER_EXPIRY = 15
# After a heartbeat, the holder assumes that it still has the lease for this fraction of the expiry.
_TRUSTED_FRACTION = 0.2
# A holder that still has its flock is probably alive, so its expiry is this many times as long.
_EXPIRY_FACTOR_WITH_FLOCK = 4
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 0.25
# The most that one poll adds to a holder's silence. A longer gap means that the volume or this run stalled.
_MAX_SILENCE_PER_POLL_SECONDS = 1.0


class Lease:
    """A context manager that waits for DEST's mutex, and renews it until the block ends.

    Clocks of different nodes are never compared: a waiting run measures by its own clock how long the mutex
    file has not changed.
    """

    def __init__(self, dest: str) -> None:
        self._dest = dest
        self._mutex = Mutex(f"{dest}/{paths.MUTEX}")
        self._ended = threading.Event()
        self._trusted_until = 0.0
        self._lost = False

    @property
    def was_taken_over(self) -> bool:
        """Whether the last holder's lease expired. It may be alive, and still write to its open files."""
        return self._mutex.was_taken_over

    def __enter__(self) -> Self:
        if not self._mutex.try_acquire():
            log.info("waiting for %s to finish with %s", self._mutex.holder(), self._dest)
            self._wait()
        if self._mutex.needs_heartbeat:
            # If no thread can be started, `require` renews the lease, and detects it if that came too late.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._send_heartbeats, daemon=True).start()
        return self

    def _wait(self) -> None:
        """Poll until the mutex is free, or its holder's lease has expired and it can be taken over."""
        mutex, pause, silence = self._mutex, _FIRST_PAUSE_SECONDS, 0.0
        heartbeat, polled_at = mutex.last_touched(), time.monotonic()
        while not mutex.try_acquire():
            time.sleep(pause)
            pause = min(pause * 1.1, _MAX_PAUSE_SECONDS)
            latest, now = mutex.last_touched(), time.monotonic()
            elapsed = min(now - polled_at, _MAX_SILENCE_PER_POLL_SECONDS)
            silence = silence + elapsed if latest == heartbeat else 0.0
            heartbeat, polled_at = latest, now
            if silence > EXPIRY_SECONDS:
                holder = mutex.holder()
                if mutex.take_over(force=silence > EXPIRY_SECONDS * _EXPIRY_FACTOR_WITH_FLOCK):
                    if mutex.was_taken_over:
                        log.info(
                            "%s has been silent for %d seconds, so its lease has expired", holder, silence
                        )
                    return

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(EXPIRY_SECONDS / _HEARTBEATS_PER_EXPIRY):
            with contextlib.suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        started = time.monotonic()
        if not self._lost and self._mutex.touch():
            self._trusted_until = started + EXPIRY_SECONDS * _TRUSTED_FRACTION
        else:
            self._lost = True

    def require(self, *, confirm: bool = False) -> None:
        """Raise BadDestination if the lease is lost. With `confirm`, a recent heartbeat is no proof."""
        if confirm or (self._mutex.needs_heartbeat and time.monotonic() > self._trusted_until):
            self._renew()
        if self._lost:
            raise BadDestination(
                f"this run lost its lease on {self._dest} to another, and stopped without publishing",
                f"run it again. That happens if a run is frozen, or cut off from the volume, for over"
                f" {EXPIRY_SECONDS:.0f} seconds, or if {paths.MUTEX} is deleted.",
            )

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._mutex.release()
