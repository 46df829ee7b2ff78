"""How long a run waits: for a model to appear (`--wait`), and for an upload in progress to end."""

import time
from collections.abc import Callable
from typing import TypeVar

from initializer.core.errors import (
    Denied,
    InitializerError,
    Mismatch,
    NotFound,
    Unavailable,
    UploadInProgress,
)
from initializer.core.log import log
from initializer.core.types import Snapshot
from initializer.pipeline.uploads import Unfinished
from initializer.sources.base import Context

T = TypeVar("T")

_FIRST_PAUSE = 0.25
_MAX_PAUSE = 5.0
_SECONDS_BETWEEN_LINES = 15.0
# Where nothing else shows that an upload has ended, its listing must hold still for this long.
_SETTLING_SECONDS = 3.0
_MAX_UPLOAD_SECONDS = 12 * 3600.0
# In multiples of --settle. A job that keeps writing beside a model must not hold its pods for ever.
_MAX_WAIT_ON_A_GUESS = 5
_FIX_UPLOAD = "let the upload finish, or upload each version to a path of its own."


class Waiter:
    """One deadline for the whole run."""

    def __init__(self, context: Context, *, waits_for_uploads: bool = True) -> None:
        self._context = context
        self._waits_for_uploads = waits_for_uploads
        self._deadline = time.monotonic() + context.settings.wait
        self._pause = _FIRST_PAUSE
        self._next_line = 0.0
        self._first_guess: float | None = None
        self._upload_deadline = time.monotonic() + (context.settings.wait or _MAX_UPLOAD_SECONDS)

    def wait_out(self, error: InitializerError) -> None:
        """Pause before another try, or raise `error` if the time is up."""
        now, wait = time.monotonic(), self._context.settings.wait
        if not wait:
            raise error
        if now >= self._deadline:
            error.cause += f" (waited {wait:g} s)"
            raise error
        self._sleep(f"waiting up to {self._deadline - now:.0f} s more: {error.cause}", self._deadline)

    def wait_for_upload(self, uri: str, sign: Unfinished) -> bool:
        """Pause before another listing. Return False if the sign is a guess that has had its time."""
        if sign.is_guess:
            self._first_guess = self._first_guess or time.monotonic()
            patience = _MAX_WAIT_ON_A_GUESS * self._context.settings.settle
            if time.monotonic() >= min(self._first_guess + patience, self._upload_deadline):
                return False
        certainty = "may be" if sign.is_guess else "is"
        error = UploadInProgress(f"an upload to {uri} {certainty} in progress: {sign.reason}", _FIX_UPLOAD)
        self._wait_out_upload(error, may_fail=not sign.is_guess)
        return True

    def _wait_out_upload(self, error: UploadInProgress, *, may_fail: bool = True) -> None:
        if not self._waits_for_uploads:
            raise error
        if may_fail and time.monotonic() >= self._upload_deadline:
            error.cause += f" (waited {self._context.settings.wait or _MAX_UPLOAD_SECONDS:g} s)"
            raise error
        self._sleep(f"waiting, as {error.cause}", self._upload_deadline)

    def _sleep(self, line: str, deadline: float) -> None:
        if (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            log.info("%s", line)
        self._context.retry.pause(min(self._pause, deadline - now))
        self._pause = min(2 * self._pause, _MAX_PAUSE)

    def until_found(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except UploadInProgress as error:
                self._wait_out_upload(error)
            # To an identity that may not list, S3 answers 403 for a key that is not there yet.
            except (NotFound, Denied, Unavailable, Mismatch) as error:
                self.wait_out(error)

    def until_complete(
        self, shown: str, list_now: Callable[[], Snapshot], earlier: Snapshot | None = None
    ) -> Snapshot:
        """Return a listing that, under --wait, has held still. `earlier` is one that this returned before."""
        settings = self._context.settings
        snapshot = self.until_found(list_now)
        if not settings.wait or settings.wait_marker or settings.lock or settings.expect_digest:
            return snapshot
        while snapshot != earlier and not (snapshot.single or snapshot.revision):
            if earlier and time.monotonic() >= self._deadline:
                self.wait_out(NotFound(f"the upload to {shown} has not ended", "raise STORAGE_WAIT."))
            self._context.retry.pause(_SETTLING_SECONDS)
            earlier, snapshot = snapshot, self.until_found(list_now)
        return snapshot
