"""Tracks what DEST holds, and makes every change that `watch` makes to it."""

import contextlib
import hashlib
import os
import signal
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from initializer.commands.verify import compare
from initializer.commands.watch import state
from initializer.commands.watch.state import RECORD, ModelVersion, WatchRecord, read_record, write_record
from initializer.commands.watch.status import Reason
from initializer.core import paths
from initializer.core.errors import BadDestination, InitializerError
from initializer.core.log import abbreviate_list, log, printable
from initializer.core.manifest import FileRecord, Manifest, read_manifest
from initializer.core.retry import Retry
from initializer.fs.directory import Directory
from initializer.fs.files import reporting_volume_errors
from initializer.fs.mounts import group_by_target
from initializer.fs.previous import PreviousModel
from initializer.fs.workspace import Workspace
from initializer.pipeline.leftovers import hiding_files
from initializer.pipeline.policy import Policy
from initializer.pipeline.publishing import BuiltModel, publish_all
from initializer.pipeline.setup import Job, Target
from initializer.sources import is_model_name, open_source
from initializer.sources.base import Context


class _ModelExpectations:
    """Decides, without asking the store, whether a model found in DEST satisfies the options."""

    def __init__(self, job: Job) -> None:
        self._job = job
        settings = job.settings
        self._policy = Policy(settings, job.env)
        gate = self._policy.gate
        pickles = [
            (rules.pickles, rules.pickle_imports) for rules in self._policy.rules if rules.pickles != "allow"
        ]
        options: tuple[object, ...] = (
            settings.lock,
            settings.signature_key,
            settings.signature_ca,
            settings.require_checksum,
            pickles,
            *filter(None, (job.verification_digest, gate.signature_key, gate.signature_ca)),
        )
        # A hash of the trust options, which a manifest does not show, or None if none is set. It is stored in
        # the record, so its input must keep this exact form.
        self.checks = hashlib.sha256(ascii(options).encode()).hexdigest()[:32] if any(options) else None

    def mismatch_of(self, manifest: Manifest, record: WatchRecord) -> str | None:
        """Return why this model does not satisfy the options, or None if it does."""
        if not manifest.has_digest(expected := self._job.settings.expect_digest):
            return f"its digest is not {expected}"
        names = {(source.name or source.uri).rstrip("/") for source in manifest.sources}
        if printable(str(self._job.sources[0])).rstrip("/") not in names and self._source_name not in names:
            return f"it came from {' and '.join(sorted(names))}"
        if self.checks and not (record.checks == self.checks and manifest.digest in record.checked):
            return "it has not been checked against the trust options"
        return None

    @cached_property
    def _source_name(self) -> str:
        """SRC in the form that a manifest stores. Nothing is listed or read."""
        job, retry = self._job, Retry(self._job.settings)
        url, context = job.sources[0], Context(job.env, job.settings, retry, scratch="/nonexistent")
        name = str(url)
        with contextlib.suppress(InitializerError), contextlib.ExitStack() as stack:
            stack.callback(retry.cancel)
            self._policy.check_source(url)
            if not is_model_name(url, context):
                name = stack.enter_context(contextlib.closing(open_source(url, context))).uri
        return printable(name).rstrip("/")


class _KeepDownloads(Exception):
    """Raised to leave a workspace as a failed run does, since a clean exit discards partial downloads."""


class WatchedDestination:
    """The model and the record in DEST, as of the last `refresh`. Other processes may change both."""

    def __init__(self, job: Job) -> None:
        self._settings = job.settings
        self._expectations = _ModelExpectations(job)
        (self.path,) = group_by_target([("", job.destinations[0])])
        self.manifest: Manifest | None = None
        self.record = WatchRecord()
        # Why a server must not be started on DEST, or None if it may be.
        self.not_ready: Reason | None = "no_model"
        # The digests that this process has published, and so has checked: the newest and the accepted one.
        self._published: set[str] = set()
        # What `_hash_stats` returned for the model and for the record when each was last read.
        self._model_stats: bytes | None = None
        self._record_stats: bytes | None = None

    @property
    def model(self) -> Manifest | None:
        """The manifest, if a server may be started on DEST."""
        return None if self.not_ready else self.manifest

    @property
    def is_stale(self) -> bool:
        """Whether DEST may have been changed since the last `refresh`."""
        return self._model_stats is None

    @property
    def holds_refused(self) -> bool:
        """Whether DEST holds a version that the server has refused, and there is one to roll back to."""
        record = self.record
        return bool(self.manifest and record.accepted and ModelVersion.of(self.manifest) == record.refused)

    @property
    def holds_two_versions(self) -> bool:
        """Whether DEST holds a version that is not accepted yet, beside the backup of one that is."""
        digest = self.manifest and self.manifest.digest
        return self.record.accepted not in (None, digest) and state.has_backup(self.path)

    def refresh(self) -> None:
        """Recover any interrupted update and check the model. If nothing has changed, only stat files."""
        if (stats := self._hash_stats([RECORD])) != self._record_stats:
            with contextlib.suppress(OSError), Directory.open(self.path) as dest:
                self.record, self._record_stats = read_record(dest), stats
        if self._hash_model_stats() == self._model_stats:
            return
        try:
            with self._workspace() as workspace:
                previous = PreviousModel(workspace, self._settings)
                self.manifest = previous.manifest
                stats = self._hash_model_stats()
                damaged = [file.path for file in previous.files() if not self._is_intact(previous, file)]
        except InitializerError:
            self._refresh_without_writing()
            raise
        self._model_stats = stats
        self._update_readiness(damaged)

    def _refresh_without_writing(self) -> None:
        """Check the model with no workspace, as a full or read-only volume may still hold a good one."""
        self.manifest, self.not_ready = None, "no_model"
        with contextlib.suppress(InitializerError):
            self.manifest = read_manifest(self.path)
            stats, found = self._hash_model_stats(), compare(self.path, self.manifest)
            self._model_stats = stats
            self._update_readiness([*found.missing, *found.changed])

    def _is_intact(self, previous: PreviousModel, file: FileRecord) -> bool:
        if file.link:  # Its target is in the source, which may change.
            return os.path.islink(f"{self.path}/{file.path}")
        # A server that imports the model's code rewrites these.
        return "__pycache__/" in file.path or previous.is_intact(file)

    def _update_readiness(self, damaged: list[str]) -> None:
        if not self.manifest:
            self.not_ready = "no_model"
        elif mismatch := self._mismatch_of(self.manifest):
            self.not_ready = "wrong_model"
            log.info("the model in %s does not count as ready: %s", self.path, mismatch)
        elif damaged:
            self.not_ready = "damaged"
            log.info("files in %s are missing or have changed: %s", self.path, abbreviate_list(damaged))
        elif hiding := self._hiding_files():
            self.not_ready = "damaged"
            log.info(
                "other files in %s would be loaded in place of the model: %s",
                self.path,
                abbreviate_list(hiding),
            )
        else:
            self.not_ready = None

    def _hiding_files(self) -> list[str]:
        with contextlib.suppress(OSError):
            return hiding_files(self.path, self.manifest) if self.manifest else []
        return []

    def _mismatch_of(self, manifest: Manifest) -> str | None:
        if manifest.digest in self._published:
            return None
        return self._expectations.mismatch_of(manifest, self.record)

    def publish(self, target: Target, built: BuiltModel, models: tuple[str, ...]) -> None:
        """Publish a built model. The record and the backup are written first, in case this is killed."""
        workspace, old, new = target.destination.workspace, target.destination.old, built.manifest
        record, checks = read_record(workspace.dest), self._expectations.checks
        accepted = record.accepted if self._settings.notify else None
        current = old.manifest if accepted or checks else None
        if current and current.digest == accepted and self._mismatch_of(current):
            accepted = None  # It was accepted under other options, and must not come back.
        # Until the renames are done, either the current model or the new one may be found in DEST.
        relevant = {accepted, current and current.digest} if record.checks == checks else set()
        checked = {new.digest, *(digest for digest in record.checked if digest in relevant)}
        wanted = WatchRecord(
            accepted=accepted,
            refused=record.refused if accepted and record.refused == ModelVersion.of(new) else None,
            models=models,
            checks=checks,
            checked=tuple(sorted(checked)) if checks else (),
        )
        self._model_stats = None
        if wanted != record:
            write_record(workspace, wanted)
        if accepted and current and current.digest != new.digest:
            state.save_backup(workspace, accepted, current, new)
        self._published = {new.digest, *self._published.intersection([accepted])}
        with _signals_deferred():
            publish_all([(target, built)])

    def record_accepted(self, models: tuple[str, ...]) -> None:
        """Record that the server has loaded what DEST holds, and delete the backup."""
        assert self.manifest
        wanted = replace(
            self.record,
            accepted=self.manifest.digest if self._settings.notify else None,
            refused=None if self.holds_refused else self.record.refused,
            models=models,
        )
        if wanted == self.record and not state.has_backup(self.path):
            return
        with self._workspace() as workspace:
            if self._hash_model_stats() == self._model_stats:
                self._write(workspace, wanted)
                state.remove_backup(workspace.dest)

    def record_refused(self, models: tuple[str, ...]) -> None:
        """Record that the server has refused what DEST holds, if there is a version to roll back to."""
        assert self.manifest
        if self.holds_refused or self.record.accepted in (None, self.manifest.digest):
            return
        # Update memory first, so that the rollback happens even if the record cannot be written.
        self.record = replace(self.record, refused=ModelVersion.of(self.manifest), models=models)
        with self._workspace() as workspace:
            if self._hash_model_stats() == self._model_stats:
                self._write(workspace, self.record)

    def roll_back(self) -> None:
        """Replace the version in DEST with the accepted one. If its backup is lost, forget it and raise."""
        accepted = self.record.accepted
        assert accepted
        with self._workspace() as workspace:
            if self._hash_model_stats() != self._model_stats:
                return  # Another process has changed DEST since the last refresh.
            try:
                manifest = state.read_backup_manifest(workspace.dest, accepted)
                if mismatch := self._mismatch_of(manifest):
                    raise state.BackupLost(mismatch)
                update = state.prepare_rollback(workspace, PreviousModel(workspace, self._settings), manifest)
            except state.BackupLost as lost:
                self._write(workspace, replace(self.record, accepted=None, refused=None))
                state.remove_backup(workspace.dest)
                raise BadDestination(
                    f"{accepted}, which the server accepted last, cannot be put back: {lost}",
                    "upload a version that the server can load, before it restarts.",
                ) from None
            self._model_stats = None
            with _signals_deferred():
                update.commit()

    def _write(self, workspace: Workspace, record: WatchRecord) -> None:
        write_record(workspace, record)
        self.record, self._record_stats = record, self._hash_stats([RECORD])

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        with (
            reporting_volume_errors(self.path),
            contextlib.suppress(_KeepDownloads),
            Workspace(self.path, live=True) as workspace,
        ):
            yield workspace
            raise _KeepDownloads

    def _hash_model_stats(self) -> bytes:
        files = self.manifest.files if self.manifest else ()
        return self._hash_stats([paths.MANIFEST, *(file.path for file in files), *self._hiding_files()])

    def _hash_stats(self, names: list[str]) -> bytes:
        """Return a hash that changes when any of these files is written, replaced or removed."""
        stats = hashlib.sha256()
        for name in names:
            try:
                status = os.lstat(f"{self.path}/{name}")
                stats.update(b"%d %d %d\n" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            except OSError:
                stats.update(b"\n")
        return stats.digest()


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Defer SIGTERM and SIGINT, as stopping between renames would show a running server half an update."""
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
