"""Lets runs take turns on an object, so that it leaves the store once, and outlives one that is stuck."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from initializer.core.log import log
from initializer.core.retry import Retry
from initializer.core.types import Entry
from initializer.fs.mutex import Mutex

_SECONDS_BETWEEN_TRIES = 0.05
_SECONDS_BEFORE_SAYING_SO = 2.0
_SECONDS_BETWEEN_HEARTBEATS = 1.0
# A holder shows a sign of life only when it has moved this much, so one that trickles falls silent.
_BYTES_FOR_A_HEARTBEAT = 128 * 2**10
# A killed holder's flock is freed at once. One that is stuck, or has no flock, is ignored after this long.
_SILENT_SECONDS = 10.0
# However lively a holder looks, the wait ends after a minute more than the object takes at this rate.
_SLOWEST_BYTES_PER_SECOND = 256 * 2**10
_GRACE_SECONDS = 60.0


class DownloadLock:
    def __init__(self, retry: Retry, moved: Callable[[], int]) -> None:
        """`moved` counts the bytes that this run has fetched or copied."""
        self._retry = retry
        self._moved = moved
        self._held: set[Mutex] = set()
        self._said: set[tuple[str, str]] = set()
        self._closed = threading.Event()
        # With no thread to spare, others wait for this run only until it seems silent.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._show_signs_of_life, daemon=True).start()

    @contextlib.contextmanager
    def turn(self, mutex: Mutex, entry: Entry) -> Iterator[None]:
        with contextlib.suppress(OSError):  # Adding the object will fail as well, and give the warning.
            self._wait(mutex, entry)
        self._held.add(mutex)
        try:
            yield
        finally:
            self._held.discard(mutex)
            mutex.release()

    def _wait(self, mutex: Mutex, entry: Entry) -> None:
        heartbeat = None
        started = heard = time.monotonic()
        longest = _GRACE_SECONDS + (entry.size or 0) / _SLOWEST_BYTES_PER_SECOND
        while not mutex.try_acquire():
            now = time.monotonic()
            if (latest := mutex.last_touched()) != heartbeat:
                heartbeat, heard = latest, now
            if now - heard > _SILENT_SECONDS or now - started > longest:
                if holder := self._first_mention(mutex, "stuck"):
                    log.warning(
                        "%s is stuck on %s in the cache; fetching it without waiting", holder, entry.key
                    )
                # If another run wins the takeover, it is the one to wait for.
                if mutex.take_over() or mutex.last_touched() == heartbeat or now - started > longest:
                    return
            if now - started > _SECONDS_BEFORE_SAYING_SO and (holder := self._first_mention(mutex, "busy")):
                log.info("waiting for %s to fetch %s into the cache", holder, entry.key)
            self._retry.pause(_SECONDS_BETWEEN_TRIES)

    def _first_mention(self, mutex: Mutex, state: str) -> str | None:
        if (holder := mutex.holder(), state) in self._said:
            return None
        self._said.add((holder, state))
        return holder

    def _show_signs_of_life(self) -> None:
        shown = 0
        while not self._closed.wait(_SECONDS_BETWEEN_HEARTBEATS):
            if (moved := self._moved()) - shown >= _BYTES_FOR_A_HEARTBEAT:
                shown = moved
                for mutex in self._held.copy():
                    with contextlib.suppress(OSError):
                        mutex.touch()
            shown = min(shown, moved)

    def close(self) -> None:
        self._closed.set()
