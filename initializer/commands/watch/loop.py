"""Decides, in each round, whether the source holds a new version that is ready to be published."""

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

from initializer.commands.watch.lookout import Lookout
from initializer.commands.watch.notifier import Notifier
from initializer.commands.watch.status import Status
from initializer.core import paths
from initializer.core.errors import (
    BadConfig,
    BadLayout,
    InitializerError,
    Mismatch,
    SourceChanged,
    UnsafeContent,
)
from initializer.core.log import log
from initializer.core.manifest import Manifest, read_manifest
from initializer.run import fingerprints, pipeline
from initializer.run.job import Job
from initializer.run.publishing import publish_all
from initializer.run.report import log_outcome, log_sources
from initializer.run.setup import open_run

# These are verdicts on a version, which another download would only repeat.
_VERDICTS = (BadLayout, Mismatch, UnsafeContent)
# After any other failure the same version is tried again, in ever fewer rounds.
_LONGEST_BACKOFF = 600.0
_LONGEST_SLEEP = 3600.0


def watch(job: Job, on_published: Callable[[Manifest], None]) -> NoReturn:
    watcher = Watcher(job, on_published)
    while True:
        watcher.round()
        # An SDK's client is full of cycles, and the command otherwise collects rarely.
        # One that has lasted several rounds is in the oldest generation, so the collection is a full one.
        gc.collect()
        next_round = time.monotonic() + job.settings.interval
        while (left := next_round - time.monotonic()) > 0:
            time.sleep(min(left, watcher.notifier.seconds_until_due(), _LONGEST_SLEEP))
            watcher.notifier.send_due()


class Watcher:
    def __init__(self, job: Job, on_published: Callable[[Manifest], None]) -> None:
        # Rounds do the waiting.
        self._job = replace(job, settings=replace(job.settings, wait=0.0))
        self._on_published = on_published
        self._dest = job.destinations[0].strip()
        self._lookout = Lookout(self._job)
        self.notifier = Notifier(job)
        self._current: Manifest | None = None
        with contextlib.suppress(InitializerError):
            self._current = read_manifest(self._dest)
        self.status = Status(job.settings.listen, self._current, self.notifier.waiting)
        self._is_first_round = True
        self._has_published = False
        # Fingerprints of the source: in the last round, as published, and as it was when an update failed.
        self._seen: str | None = None
        self._published: str | None = None
        self._failed: str | None = None
        self._failures = 0
        self._not_before = 0.0
        self._reported: object = None

    def round(self) -> None:
        """List the source once, and update DEST if it shows a new version that has held still."""
        is_first, self._is_first_round, seen = self._is_first_round, False, None
        try:
            seen, may_be_uploading = self._lookout.look()
            held_still, self._seen = seen == self._seen or not may_be_uploading, seen
            if seen and seen == self._published and os.path.exists(f"{self._dest}/{paths.MANIFEST}"):
                self._succeeded()
            # With nothing to serve yet, the pod starts as soon as an init container would let it.
            elif (held_still or not self._current) and (
                seen != self._failed or time.monotonic() >= self._not_before
            ):
                self._update(seen)
        except InitializerError as error:
            if is_first and isinstance(error, BadConfig):
                raise
            self._report(error, seen)
        self.notifier.send_due()

    def _update(self, seen: str | None) -> None:
        started = time.monotonic()
        self._lookout.start_afresh()
        try:
            manifest = self._job.carry_out(lambda job: self._publish(job, seen))
        except SourceChanged as change:
            log.info("%s; waiting until it holds still", change.cause)
            return
        except InitializerError as error:
            self._failures = self._failures + 1 if seen == self._failed else 0
            backoff = min(_LONGEST_BACKOFF, self._job.settings.interval * (2 ** min(self._failures, 20) - 1))
            is_final = seen and isinstance(error, _VERDICTS)
            self._failed, self._not_before = seen, time.monotonic() + (float("inf") if is_final else backoff)
            raise
        previous, self._current, self._published = self._current, manifest, seen
        changed = not previous or previous.digest != self._current.digest
        if changed or not self._has_published:
            log_outcome(self._dest, self._current, time.monotonic() - started, changed=changed)
            # An earlier process may have died between publishing and notifying, so the first round tells all.
            self.notifier.announce(self._current, previous if self._has_published else None)
            self._on_published(self._current)
        self._has_published = True
        self._succeeded()
        self.status.show(self._current, changed=changed)

    def _publish(self, job: Job, seen: str | None) -> Manifest:
        with contextlib.ExitStack() as until_tidy, open_run(job, "live") as run:
            (root,) = run.roots
            if seen:
                log_sources(root)
            try:
                outcome = pipeline.prepare(run, root)
            finally:
                self.status.count_bytes(run.fetched_bytes)
            if fingerprints.of_sources(run, root) != seen:
                raise SourceChanged("the source changed during the download")
            until_tidy.enter_context(_signals_held())
            publish_all([(root, outcome)])
        assert outcome.manifest
        return outcome.manifest

    def _succeeded(self) -> None:
        self._reported, self._failed, self._failures, self._not_before = None, None, 0, 0.0
        self.status.succeeded()

    def _report(self, error: InitializerError, seen: str | None) -> None:
        """Every failure is counted, and logged once for as long as it lasts."""
        self.status.failed(error.exit_code)
        if (error.exit_code, seen) != self._reported:
            self._reported = (error.exit_code, seen)
            serving = (
                f"{self._current.digest} stays in place" if self._current else "no model is in place yet"
            )
            log.error(
                "%s: %s",
                serving,
                error,
                extra={"exit_code": error.exit_code, "cause": error.cause, "fix": error.fix},
            )


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """A stop in the middle of the renames would leave a running server with half an update."""
    received: list[int] = []
    stops = (signal.SIGTERM, signal.SIGINT)
    handlers = {stop: signal.signal(stop, lambda number, _: received.append(number)) for stop in stops}
    try:
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        for number in received:
            signal.raise_signal(number)
