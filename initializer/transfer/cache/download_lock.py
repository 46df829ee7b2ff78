"""Makes runs wait while one of them downloads an object, unless that one is stuck."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from initializer.core.log import log
from initializer.core.retry import Retry
from initializer.core.types import Entry
from initializer.fs.mutex import Mutex

_SECONDS_BETWEEN_TRIES = 0.05
_SECONDS_BEFORE_LOGGING = 2.0
_SECONDS_BETWEEN_HEARTBEATS = 1.0
# Refresh the mutex's heartbeat only after this many bytes, so that a stalled download loses the mutex.
_MIN_BYTES_PER_HEARTBEAT = 128 * 2**10
# A holder with no heartbeat for this long is ignored. A killed holder's flock is freed at once.
_SILENT_SECONDS = 10.0
# Whatever the heartbeat says, the wait ends after the grace period plus the object's time at this rate.
_MIN_BYTES_PER_SECOND = 256 * 2**10
_GRACE_SECONDS = 60.0


class DownloadLock:
    """Acquires the mutex of each object that this run downloads, and keeps its heartbeat going."""

    def __init__(self, retry: Retry, moved: Callable[[], int]) -> None:
        """`moved` counts the bytes that this run has fetched or copied."""
        self._retry = retry
        self._moved = moved
        self._held: set[Mutex] = set()
        self._logged: set[tuple[str, str]] = set()
        self._closed = threading.Event()
        self._has_heartbeat = threading.Lock()

    @contextlib.contextmanager
    def hold(self, mutex: Mutex, entry: Entry) -> Iterator[None]:
        """Hold the mutex while the block runs. If the holder is stuck, the block may run without it."""
        with contextlib.suppress(OSError):  # Adding the object will fail as well, and give the warning.
            self._wait(mutex, entry)
        self._held.add(mutex)
        # Not before now, as a process with threads forks no workers.
        if self._has_heartbeat.acquire(blocking=False):
            # With no thread to spare, others wait for this run only until they miss its heartbeat.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            self._held.discard(mutex)
            mutex.release()

    def _wait(self, mutex: Mutex, entry: Entry) -> None:
        heartbeat = None
        started = last_beat = time.monotonic()
        max_wait = _GRACE_SECONDS + (entry.size or 0) / _MIN_BYTES_PER_SECOND
        while not mutex.try_acquire():
            now = time.monotonic()
            if (latest := mutex.last_touched()) != heartbeat:
                heartbeat, last_beat = latest, now
            if now - last_beat > _SILENT_SECONDS or now - started > max_wait:
                if holder := self._holder_to_log(mutex, "stuck"):
                    log.warning(
                        "%s is stuck on %s in the cache; fetching it without waiting", holder, entry.key
                    )
                # If another run wins the takeover, it is the one to wait for.
                if mutex.take_over() or mutex.last_touched() == heartbeat or now - started > max_wait:
                    return
            if now - started > _SECONDS_BEFORE_LOGGING and (holder := self._holder_to_log(mutex, "busy")):
                log.info("waiting for %s to fetch %s into the cache", holder, entry.key)
            self._retry.pause(_SECONDS_BETWEEN_TRIES)

    def _holder_to_log(self, mutex: Mutex, state: str) -> str | None:
        """The holder's name, unless it was already logged in this state."""
        if (holder := mutex.holder(), state) in self._logged:
            return None
        self._logged.add((holder, state))
        return holder

    def _send_heartbeats(self) -> None:
        at_last_beat = 0
        while not self._closed.wait(_SECONDS_BETWEEN_HEARTBEATS):
            if (moved := self._moved()) - at_last_beat >= _MIN_BYTES_PER_HEARTBEAT:
                at_last_beat = moved
                for mutex in self._held.copy():
                    with contextlib.suppress(OSError):
                        mutex.touch()
            at_last_beat = min(at_last_beat, moved)

    def close(self) -> None:
        self._closed.set()
