"""Brings DEST to what the source holds, and decides when it is worth trying."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from initializer.commands.watch.backoff import Backoff
from initializer.commands.watch.destination import Destination
from initializer.commands.watch.notifier import Notifier
from initializer.commands.watch.state import Version
from initializer.commands.watch.status import Failures, Reason, Status
from initializer.core.errors import (
    BadConfig,
    BadLayout,
    InitializerError,
    Mismatch,
    NoSpace,
    UnsafeContent,
    UploadInProgress,
)
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.pipeline import fingerprints, steps
from initializer.pipeline.job import Job
from initializer.pipeline.publishing import log_outcome, log_sources
from initializer.pipeline.setup import Run, open_run
from initializer.pipeline.uploads import is_incidental

# MERGED: Lists the source in each round, without touching DEST.


class PollResult(NamedTuple):
    # Equal ones mean the same files. None if the store gives no versions.
    fingerprint: str | None
    # The part of it that a manifest stores for the source.
    files: str | None
    # A hash of the listing without logs, notes and the like, which a training job may never stop writing.
    essentials: str
    # Files may still be arriving: no commit, digest, lock or marker says that they are all there.
    may_be_uploading: bool


class Poller:
    """Keeps its connections and credentials between rounds, so that an idle one costs only the listing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stack = contextlib.ExitStack()
        self._run: Run | None = None
        # The files that a single one refers to. Only a download can find them, as it has to read that file.
        self.companions: tuple[str, ...] = ()

    def look(self) -> PollResult:
        settings = self._job.settings
        run = self._run = self._run or self._stack.enter_context(open_run(self._job, "scratch"))
        (root,), (selection,) = run.roots, run.roots[0].selections
        if not selection.pin:
            selection.companions = self.companions
        try:
            selection.list_first(run.waiter, None)
        except BaseException:
            self._run = None
            self._stack.__exit__(*sys.exc_info())
            raise
        is_one_object = selection.snapshot.single and not selection.companions
        is_whole = selection.is_fixed or is_one_object or settings.wait_marker
        files = fingerprints.source_record(run, selection).fingerprint
        essentials = hashlib.sha256()
        for item in selection.items:
            if not is_incidental(item.path):
                essentials.update(ascii((item.name, item.path)).encode())
        sighting = PollResult(fingerprints.of_sources(run, root), files, essentials.hexdigest(), not is_whole)
        # An alias, a lock, a signature or a key can move too, and each is read when a run opens.
        if selection.located.name or run.requirements.lock or run.requirements.signers:
            self.start_afresh()
        return sighting

    def start_afresh(self) -> None:
        """A source that has seen several versions comes to doubt them, and then differs from a fresh one."""
        self._run = None
        self._stack.close()


_MAX_PAUSE = 600.0
# For a version that failed a check or that the server refused. Another try costs a whole download and
# usually ends the same way, but the cause may have been a passing one.
_MAX_PAUSE_FOR_BAD_VERSION = 3600.0
# Each try of a version that crashes the server costs a restart.
_MAX_PAUSE_AFTER_CRASH = 86_400.0
_ROUNDS_AFTER_REFUSAL = 10


class _StillRefused(Exception):
    """The download has turned out to be the refused version, and it is too early to try that again."""


class _Published(NamedTuple):
    """The last update: what the source showed, and the digest that it gave."""

    fingerprint: str | None
    essentials: str
    digest: str


class Updater:
    def __init__(
        self,
        job: Job,
        dest: Destination,
        notifier: Notifier,
        status: Status,
        on_published: Callable[[Manifest], None],
    ) -> None:
        # Rounds do the waiting.
        self._job = replace(job, settings=replace(job.settings, wait=0.0), waits_for_uploads=False)
        self._dest, self._notifier, self._status = dest, notifier, status
        self._on_published = on_published
        self._lookout = Poller(self._job)
        self._failures = Failures(status)
        self._is_first_round = True
        # Why DEST does not hold what the source does, as of the last round.
        self.behind: Reason | None = None
        self._last_sighting: PollResult | None = None
        # Fingerprints of the source: at the last try, and when it gave a refused version.
        self._tried: str | None = None
        self._refused: str | None = None
        self._published: _Published | None = None
        self._failure_backoff = Backoff()
        self._refusal_backoff = Backoff()

    def reconcile(self) -> None:
        """List the source once, and update DEST if it shows another version that is ready."""
        is_first, self._is_first_round, seen = self._is_first_round, False, None
        try:
            sighting = self._lookout.look()
            seen = sighting.fingerprint
            self.behind = self._follow(sighting)
        except UploadInProgress as upload:
            if self.behind != "uploading":
                log.info("%s; waiting for the upload to end", upload.cause)
            self.behind = "uploading"
        except _StillRefused:
            self.behind, self._refused = "refused", seen
        except InitializerError as error:
            if is_first and isinstance(error, BadConfig):
                raise
            model = self._dest.model
            state = f"{model.digest} stays in place" if model else "no model is in place yet"
            self._failures.add("source", error, seen, f"{state}: ")
            self.behind = "failing"
        if not self.behind:
            self._failures.clear("source")

    def note_put_back(self, refused_digest: str, *, crashed: bool) -> None:
        if self._published and self._published.digest == refused_digest:
            self._refused = self._published.fingerprint
        self.behind = "refused"
        first_pause = _ROUNDS_AFTER_REFUSAL * self._job.settings.interval
        max_pause = _MAX_PAUSE_AFTER_CRASH if crashed else _MAX_PAUSE_FOR_BAD_VERSION
        self._refusal_backoff.add_failure(first_pause, max_pause)

    def _follow(self, sighting: PollResult) -> Reason | None:
        """Return why DEST stays behind the source, if it does."""
        seen, published = sighting.fingerprint, self._published
        held_still, self._last_sighting = self._has_held_still(sighting), sighting
        # With nothing to serve, the pod starts as soon as an init container would let it.
        if model := self._dest.model:
            if seen and published and (seen, model.digest) == (published.fingerprint, published.digest):
                return None
            if seen and seen == self._refused and self._dest.record.refused and not self._may_retry_refused():
                return "refused"
            is_in_dest = any(source.fingerprint == sighting.files for source in model.sources)
            if sighting.may_be_uploading and not (held_still or is_in_dest):
                raise UploadInProgress("the source's listing has changed")
        if seen != self._tried:
            self._tried, self._failure_backoff = seen, Backoff()
        if self._failure_backoff.seconds_left:
            return "failing"
        try:
            self._update(sighting)
        except UploadInProgress:
            raise
        except InitializerError as error:
            self._failure_backoff.add_failure(*self._pauses_after(error, seen))
            if isinstance(error, NoSpace) and self._dest.holds_two_versions:
                log.info("putting back the version that the server accepted last, to make room")
                self._dest.put_back()
            raise
        self._failure_backoff = Backoff()
        return None

    def _has_held_still(self, sighting: PollResult) -> bool:
        """A log that grows holds back no new model, but is no reason for an update either."""
        if not (last := self._last_sighting):
            return False
        is_new = not self._published or self._published.essentials != sighting.essentials
        return sighting.fingerprint == last.fingerprint or (is_new and sighting.essentials == last.essentials)

    def _may_retry_refused(self) -> bool:
        """Only while the server answers, unless DEST has nothing better."""
        is_due = self._notifier.is_answering and not self._refusal_backoff.seconds_left
        return is_due or not self._dest.model

    def _pauses_after(self, error: InitializerError, seen: str | None) -> tuple[float, float]:
        """The first pause and the longest. With no fingerprint, only a download can find a repair."""
        interval = self._job.settings.interval
        if seen and isinstance(error, BadLayout | UnsafeContent):
            return _MAX_PAUSE, _MAX_PAUSE_FOR_BAD_VERSION
        if seen and isinstance(error, Mismatch):  # A store that hides a locked file for a moment gives this.
            return interval, _MAX_PAUSE_FOR_BAD_VERSION
        return interval, _MAX_PAUSE

    def _update(self, sighting: PollResult) -> None:
        started, before = time.monotonic(), self._dest.model
        self._lookout.start_afresh()
        fingerprint, manifest = self._job.carry_out(lambda job: self._download(job, sighting))
        changed = not before or before.digest != manifest.digest
        if changed or not self._published:
            dest = self._job.destinations[0].strip()
            log_outcome(dest, manifest, time.monotonic() - started, changed=changed)
            self._on_published(manifest)
        if Version.of(manifest) != self._dest.record.refused:
            self._refusal_backoff = Backoff()
        self._published = _Published(fingerprint, sighting.essentials, manifest.digest)

    def _download(self, job: Job, sighting: PollResult) -> tuple[str | None, Manifest]:
        """An ordinary run. Return the source's fingerprint as the run saw it, and the manifest."""
        with open_run(job, "live") as run:
            (root,) = run.roots
            if sighting.fingerprint:
                log_sources(root)
            try:
                outcome = steps.prepare(run, root)
                fingerprint = fingerprints.of_sources(run, root)
                if sighting.may_be_uploading and fingerprint != sighting.fingerprint:
                    self._require_same_listing(sighting)
            finally:
                self._status.fetched.inc(run.fetched_bytes)
                self._lookout.companions = root.selections[0].companions
            assert outcome.manifest
            if Version.of(outcome.manifest) == self._dest.record.refused and not self._may_retry_refused():
                raise _StillRefused
            self._dest.publish(root, outcome, self._notifier.models)
        return fingerprint, outcome.manifest

    def _require_same_listing(self, sighting: PollResult) -> None:
        """A run can take files that no listing shows, so only a second listing proves a change."""
        if self._lookout.look().essentials != sighting.essentials:
            raise UploadInProgress("the source changed during the download")
