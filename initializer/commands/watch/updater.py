"""Polls the source, and updates DEST when the source holds a different, complete version."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from initializer.commands.watch.destination import WatchedDestination
from initializer.commands.watch.notifier import Backoff, Notifier
from initializer.commands.watch.state import ModelVersion
from initializer.commands.watch.status import FailureLog, Reason, WatchStatus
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
from initializer.fs.files import CacheEmptied
from initializer.pipeline import fingerprints, steps
from initializer.pipeline.outcome import Outcome
from initializer.pipeline.publishing import log_outcome, log_sources
from initializer.pipeline.releases import LastSeen
from initializer.pipeline.setup import Job, Run, open_run
from initializer.pipeline.wait import is_incidental

_MAX_PAUSE_SECONDS = 600.0
# For a version that failed a check or that the server refused. A retry costs a whole download and usually
# ends the same way, but the cause may have been temporary.
_MAX_BAD_VERSION_PAUSE_SECONDS = 3600.0
# Each try of a version that crashes the server costs a restart.
_MAX_CRASH_PAUSE_SECONDS = 86_400.0
_ROUNDS_AFTER_REFUSAL = 10


class PollResult(NamedTuple):
    """What one listing of the source showed."""

    # Equal fingerprints mean the same files. None if the store gives no versions.
    fingerprint: str | None
    # The part of the fingerprint that a manifest stores for the source.
    source_fingerprint: str | None
    # A hash of the listing without logs and similar files, which a training job may never stop writing.
    listing_hash: str
    # True unless a commit, a digest, a lock file or a marker shows that every file has arrived.
    may_be_uploading: bool


class Poller:
    """Lists the source without touching DEST.

    It keeps its connections and credentials between rounds, so that an idle round costs only the listing.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stack = contextlib.ExitStack()
        self._run: Run | None = None
        # The files that a single-file model refers to. Only a download finds them, by reading that file.
        self.companions: tuple[str, ...] = ()

    def poll(self) -> PollResult:
        settings = self._job.settings
        run = self._run = self._run or self._stack.enter_context(open_run(self._job, "scratch"))
        (target,), (mapping,) = run.targets, run.targets[0].mappings
        if not mapping.pin:
            mapping.companions = self.companions
        try:
            mapping.list_first(run.waiter, None)
        except BaseException:
            self._run = None
            self._stack.__exit__(*sys.exc_info())
            raise
        is_one_object = mapping.snapshot.single and not mapping.companions
        is_whole = mapping.is_fixed or is_one_object or settings.wait_marker
        source_fingerprint = fingerprints.source_record(run, mapping).fingerprint
        listing_hash = hashlib.sha256()
        for item in mapping.items:
            if not is_incidental(item.path):
                listing_hash.update(ascii((item.name, item.path)).encode())
        polled = PollResult(
            fingerprints.of_sources(run, target), source_fingerprint, listing_hash.hexdigest(), not is_whole
        )
        # An alias, a lock file, a signature or a key can change too, and each is read only when a run opens.
        if mapping.located.name or run.policy.lock or run.policy.signers:
            self.reset()
        return polled

    def reset(self) -> None:
        """Close the source, so that the next poll opens it again.

        A source that has seen an object change stops trusting its versions, and would then give other
        fingerprints than the fresh source of a download.
        """
        self._run = None
        self._stack.close()


class _StillRefused(Exception):
    """The download turned out to be the refused version, and it is too early to retry that."""


class _LastUpdate(NamedTuple):
    """The source's fingerprint and listing at the last update, and the digest that was published."""

    fingerprint: str | None
    listing_hash: str
    digest: str


class Updater:
    """Decides in each round whether to download, and backs off from versions that failed or were refused."""

    def __init__(
        self,
        job: Job,
        dest: WatchedDestination,
        notifier: Notifier,
        status: WatchStatus,
        on_published: Callable[[Outcome], None],
    ) -> None:
        # A download never waits for an upload, as the next round tries again.
        settings = replace(job.settings, wait=0.0)
        self._job = replace(job, settings=settings, waits_for_uploads=False, last_seen=LastSeen())
        self._dest, self._notifier, self._status = dest, notifier, status
        self._on_published = on_published
        self._poller = Poller(self._job)
        self._failures = FailureLog(status)
        self._is_first_round = True
        # Why DEST does not hold what the source does, as of the last round.
        self.behind: Reason | None = None
        self._last_poll: PollResult | None = None
        # Fingerprints of the source: at the last try, and when it gave a refused version.
        self._tried: str | None = None
        self._refused: str | None = None
        self._last_update: _LastUpdate | None = None
        self._failure_backoff = Backoff()
        self._refusal_backoff = Backoff()

    def reconcile(self) -> None:
        """Poll the source once, and update DEST if it shows another complete version."""
        is_first, self._is_first_round, seen = self._is_first_round, False, None
        try:
            polled = self._poller.poll()
            seen = polled.fingerprint
            self.behind = self._follow(polled)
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

    def record_rollback(self, refused_digest: str, *, crashed: bool) -> None:
        """Delay the next try of a version that has just been rolled back."""
        if self._last_update and self._last_update.digest == refused_digest:
            self._refused = self._last_update.fingerprint
        self.behind = "refused"
        first_pause = _ROUNDS_AFTER_REFUSAL * self._job.settings.interval
        max_pause = _MAX_CRASH_PAUSE_SECONDS if crashed else _MAX_BAD_VERSION_PAUSE_SECONDS
        self._refusal_backoff.add_failure(first_pause, max_pause)

    def _follow(self, polled: PollResult) -> Reason | None:
        """Update DEST if that is due. Return why it stays behind the source, or None if it is current."""
        seen, last = polled.fingerprint, self._last_update
        is_stable, self._last_poll = self._is_stable(polled), polled
        # With no model to serve, skip these checks, so that the pod starts as soon as with an init container.
        if model := self._dest.model:
            if seen and last and (seen, model.digest) == (last.fingerprint, last.digest):
                return None
            if seen and seen == self._refused and self._dest.record.refused and not self._may_retry_refused():
                return "refused"
            is_in_dest = any(source.fingerprint == polled.source_fingerprint for source in model.sources)
            if polled.may_be_uploading and not (is_stable or is_in_dest):
                raise UploadInProgress("the source's listing has changed")
        if seen != self._tried:
            self._tried, self._failure_backoff = seen, Backoff()
        if self._failure_backoff.seconds_left:
            return "failing"
        try:
            self._update(polled)
        except UploadInProgress:
            raise
        except InitializerError as error:
            self._failure_backoff.add_failure(*self._pauses_after(error, seen))
            if isinstance(error, NoSpace) and self._dest.holds_two_versions:
                log.info("putting back the version that the server accepted last, to free space")
                self._dest.roll_back()
            raise
        self._failure_backoff = Backoff()
        return None

    def _is_stable(self, polled: PollResult) -> bool:
        """Whether two polls in a row agree. A growing log neither delays a new model nor causes an update."""
        if not (last := self._last_poll):
            return False
        is_new = not self._last_update or self._last_update.listing_hash != polled.listing_hash
        return polled.fingerprint == last.fingerprint or (is_new and polled.listing_hash == last.listing_hash)

    def _may_retry_refused(self) -> bool:
        """Retry only when the pause is over and the server is responding, unless DEST has no usable model."""
        is_due = self._notifier.is_answering and not self._refusal_backoff.seconds_left
        return is_due or not self._dest.model

    def _pauses_after(self, error: InitializerError, seen: str | None) -> tuple[float, float]:
        """Return the first and the max pause.

        They are short for a source with no fingerprint, as only a download can show that it has been
        repaired.
        """
        interval = self._job.settings.interval
        if seen and isinstance(error, BadLayout | UnsafeContent):
            return _MAX_PAUSE_SECONDS, _MAX_BAD_VERSION_PAUSE_SECONDS
        if seen and isinstance(error, Mismatch):  # A store that hides a locked file for a moment gives this.
            return interval, _MAX_BAD_VERSION_PAUSE_SECONDS
        return interval, _MAX_PAUSE_SECONDS

    def _update(self, polled: PollResult) -> None:
        started, before = time.monotonic(), self._dest.model
        self._poller.reset()
        try:
            fingerprint, outcome = self._download(self._job, polled, started)
        except CacheEmptied as error:
            fingerprint, outcome = self._download(self._job.without_cache(error), polled, started)
        (manifest,) = outcome.manifests.values()
        changed = not before or before.digest != manifest.digest
        # A new release may differ only in files that the filters leave out.
        if changed or not self._last_update or (before and before.source_digest != manifest.source_digest):
            dest = self._job.destinations[0].strip()
            log_outcome(dest, manifest, time.monotonic() - started, changed=changed)
            self._on_published(outcome)
        if ModelVersion.of(manifest) != self._dest.record.refused:
            self._refusal_backoff = Backoff()
        self._last_update = _LastUpdate(fingerprint, polled.listing_hash, manifest.digest)

    def _download(self, job: Job, polled: PollResult, started: float) -> tuple[str | None, Outcome]:
        """Download and publish. Return the source's fingerprint as this run saw it, and the outcome."""
        with open_run(job, "live") as run:
            (target,) = run.targets
            if polled.fingerprint:
                log_sources(target)
            try:
                built = steps.prepare(run, target)
                fingerprint = fingerprints.of_sources(run, target)
                if polled.may_be_uploading and fingerprint != polled.fingerprint:
                    self._require_same_listing(polled)
            finally:
                self._status.fetched.inc(run.fetched_bytes)
                self._poller.companions = target.mappings[0].companions
            if ModelVersion.of(built.manifest) == self._dest.record.refused and not self._may_retry_refused():
                raise _StillRefused
            self._dest.publish(target, built, self._notifier.models)
        return fingerprint, Outcome.of(run, {target.path: built.manifest}, started)

    def _require_same_listing(self, polled: PollResult) -> None:
        """Poll again to see if the source changed, since a download can add files that no listing shows."""
        if self._poller.poll().listing_hash != polled.listing_hash:
            raise UploadInProgress("the source changed during the download")
