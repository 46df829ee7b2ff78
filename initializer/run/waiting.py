"""`--wait`: for a pod that starts before its model's upload has ended."""

import time
from collections.abc import Callable
from typing import TypeVar

from initializer.core.errors import Denied, InitializerError, Mismatch, NotFound, Unavailable
from initializer.core.log import log
from initializer.core.types import Snapshot
from initializer.core.urls import Url
from initializer.sources import open_source, url_beside
from initializer.sources.base import Context

T = TypeVar("T")

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0
_SECONDS_BETWEEN_LINES = 15.0
# Where nothing else shows that an upload has ended, its listing must hold still for this long.
_SETTLING_SECONDS = 3.0


class Waiter:
    """One deadline for the whole run."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._deadline = time.monotonic() + context.settings.wait
        self._pause = _FIRST_PAUSE
        self._next_line = 0.0

    def wait_out(self, error: InitializerError) -> None:
        """Pause before another try, or raise `error` if the time is up."""
        now, wait = time.monotonic(), self._context.settings.wait
        if not wait:
            raise error
        if now >= self._deadline:
            error.cause += f" (waited {wait:g} s)"
            raise error
        if now >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            log.info("waiting up to %.0f s more: %s", self._deadline - now, error.cause)
        self._context.retry.pause(min(self._pause, self._deadline - now))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def until_found(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            # To an identity that may not list, S3 answers 403 for a key that is not there yet.
            except (NotFound, Denied, Unavailable, Mismatch) as error:
                self.wait_out(error)

    def until_complete(
        self, url: Url, shown: str, list_now: Callable[[], Snapshot], earlier: Snapshot | None = None
    ) -> Snapshot:
        """A listing of a finished upload. `earlier` is one that this returned before."""
        settings = self._context.settings
        marker = settings.wait_marker

        def attempt() -> Snapshot:
            snapshot = list_now()
            if marker and snapshot.single:
                self._find_beside(url, marker)
            elif marker and all(entry.path != marker for entry in snapshot.entries):
                raise NotFound(
                    f"the marker {marker} is missing from {shown}",
                    "upload it after the model's last file, and give STORAGE_WAIT long enough.",
                )
            return snapshot

        snapshot = self.until_found(attempt)
        if not settings.wait or marker or settings.lock or settings.expect_digest:
            return snapshot
        while snapshot != earlier and not (snapshot.single or snapshot.revision):
            if earlier and time.monotonic() >= self._deadline:
                self.wait_out(NotFound(f"the upload to {shown} has not ended", "raise STORAGE_WAIT."))
            self._context.retry.pause(_SETTLING_SECONDS)
            earlier, snapshot = snapshot, self.until_found(attempt)
        return snapshot

    def _find_beside(self, url: Url, marker: str) -> None:
        sibling = open_source(url_beside(url, marker), self._context)
        try:
            self._context.retry(sibling.snapshot)
        finally:
            sibling.close()
