"""What DEST holds, and every change that `watch` makes to it."""

import contextlib
import hashlib
import os
import signal
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from initializer.commands.verify import verify
from initializer.commands.watch import state as backup
from initializer.commands.watch.state import RECORD, Record, Version, read_record, write_record
from initializer.commands.watch.status import Reason
from initializer.core import paths
from initializer.core.errors import BadDestination, InitializerError
from initializer.core.log import log, printable
from initializer.core.manifest import FileRecord, Manifest, read_manifest
from initializer.core.retry import Retry
from initializer.core.text import abbreviate_list
from initializer.fs.directory import Directory
from initializer.fs.files import reporting_volume_errors
from initializer.fs.mounts import group_by_target
from initializer.fs.previous import PreviousModel
from initializer.fs.workspace import Workspace
from initializer.pipeline.assembly import Outcome
from initializer.pipeline.job import Job
from initializer.pipeline.leftovers import hiding_files
from initializer.pipeline.publishing import publish_all
from initializer.pipeline.setup import Target
from initializer.sources import is_model_name, open_source
from initializer.sources.base import Context

# MERGED: Tells, without asking the store, whether a model that is found in DEST is one that the options ask for.


class Expectations:
    def __init__(self, job: Job) -> None:
        self._job = job
        settings = job.settings
        pickles = [
            (rules.pickles, rules.pickle_imports) for rules in job.gate.rules if rules.pickles != "allow"
        ]
        options = (
            settings.lock,
            settings.signature_key,
            settings.signature_ca,
            settings.require_checksum,
            pickles,
        )
        # A hash of the trust options that a manifest does not show. None if there are none.
        self.checks = hashlib.sha256(ascii(options).encode()).hexdigest()[:32] if any(options) else None

    def objection_to(self, manifest: Manifest, record: Record) -> str | None:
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
        """SRC as its source spells it for the manifest. Nothing is listed or read."""
        job, retry = self._job, Retry(self._job.settings)
        url, context = job.sources[0], Context(job.env, job.settings, retry, scratch="/nonexistent")
        name = str(url)
        with contextlib.suppress(InitializerError), contextlib.ExitStack() as stack:
            stack.callback(retry.cancel)
            job.gate.check_source(url)
            if not is_model_name(url, context):
                name = stack.enter_context(contextlib.closing(open_source(url, context))).uri
        return printable(name).rstrip("/")


class _KeepDownloads(Exception):
    """Leaves a workspace as a failed run does, since a clean exit discards partial downloads."""


class Destination:
    """Other processes may change DEST too, so the disk decides, and `refresh` reads it."""

    def __init__(self, job: Job) -> None:
        self._settings = job.settings
        self._expectations = Expectations(job)
        (self.root,) = group_by_target([("", job.destinations[0])])
        self.manifest: Manifest | None = None
        self.record = Record()
        # Why a server must not be started on DEST. None if it may be.
        self.fault: Reason | None = "no_model"
        # The digests that this process has delivered and that still matter. They have passed every check.
        self._delivered: set[str] = set()
        # What `_stamp` gave for the model and for the record when each was last read.
        self._model_stamp: bytes | None = None
        self._record_stamp: bytes | None = None

    @property
    def model(self) -> Manifest | None:
        """The manifest, if a server may be started on DEST."""
        return None if self.fault else self.manifest

    @property
    def is_stale(self) -> bool:
        """Whether DEST may have been changed since the last `refresh`."""
        return self._model_stamp is None

    @property
    def holds_refused(self) -> bool:
        """Whether DEST holds a version that the server has refused, and there is one to return to."""
        record = self.record
        return bool(self.manifest and record.accepted and Version.of(self.manifest) == record.refused)

    @property
    def holds_two_versions(self) -> bool:
        """Whether DEST holds a version that is not accepted yet, beside the backup of one that is."""
        digest = self.manifest and self.manifest.digest
        return self.record.accepted not in (None, digest) and backup.exists(self.root)

    def refresh(self) -> None:
        """Finish or undo an interrupted update, and check the model. If nothing has changed, only stat it."""
        if (stamp := self._stamp([RECORD])) != self._record_stamp:
            with contextlib.suppress(OSError), Directory.open(self.root) as dest:
                self.record, self._record_stamp = read_record(dest), stamp
        if self._stamp_model() == self._model_stamp:
            return
        try:
            with self._workspace() as workspace:
                published = PreviousModel(workspace, self._settings)
                self.manifest = published.manifest
                stamp = self._stamp_model()
                damaged = [file.path for file in published.files() if not self._is_intact(published, file)]
        except InitializerError:
            self._refresh_without_writing()
            raise
        self._model_stamp = stamp
        self._judge(damaged)

    def _refresh_without_writing(self) -> None:
        """A volume that is full or read-only may still hold a good model."""
        self.manifest, self.fault = None, "no_model"
        with contextlib.suppress(InitializerError):
            self.manifest = read_manifest(self.root)
            stamp, found = self._stamp_model(), verify(self.root)
            self._model_stamp = stamp
            self._judge([*found.missing, *found.changed])

    def _is_intact(self, published: PreviousModel, file: FileRecord) -> bool:
        if file.link:  # What it leads to is the source, which may change.
            return os.path.islink(f"{self.root}/{file.path}")
        # A server that imports the model's code rewrites these.
        return "__pycache__/" in file.path or published.intact(file)

    def _judge(self, damaged: list[str]) -> None:
        if not self.manifest:
            self.fault = "no_model"
        elif objection := self._objection_to(self.manifest):
            self.fault = "wrong_model"
            log.info("the model in %s does not count as ready: %s", self.root, objection)
        elif damaged:
            self.fault = "damaged"
            log.info("files in %s are missing or have changed: %s", self.root, abbreviate_list(damaged))
        elif hiding := self._hiding_files():
            self.fault = "damaged"
            log.info(
                "other files in %s would be loaded in place of the model: %s",
                self.root,
                abbreviate_list(hiding),
            )
        else:
            self.fault = None

    def _hiding_files(self) -> list[str]:
        with contextlib.suppress(OSError):
            return hiding_files(self.root, self.manifest) if self.manifest else []
        return []

    def _objection_to(self, manifest: Manifest) -> str | None:
        if manifest.digest in self._delivered:
            return None
        return self._expectations.objection_to(manifest, self.record)

    def publish(self, root: Target, outcome: Outcome, models: tuple[str, ...]) -> None:
        """Publish a prepared model. All that a restart needs is on the disk before the model changes."""
        workspace, old, new = root.destination.workspace, root.destination.old, outcome.manifest
        assert new
        record, checks = read_record(workspace.dest), self._expectations.checks
        accepted = record.accepted if self._settings.notify else None
        current = old.manifest if accepted or checks else None
        if current and current.digest == accepted and self._objection_to(current):
            accepted = None  # It was accepted under other options, and must not come back.
        # Until the renames are done, either the current model or the new one may be found in DEST.
        relevant = {accepted, current and current.digest} if record.checks == checks else set()
        checked = {new.digest, *(digest for digest in record.checked if digest in relevant)}
        wanted = Record(
            accepted=accepted,
            refused=record.refused if accepted and record.refused == Version.of(new) else None,
            models=models,
            checks=checks,
            checked=tuple(sorted(checked)) if checks else (),
        )
        self._model_stamp = None
        if wanted != record:
            write_record(workspace, wanted)
        if accepted and current and current.digest != new.digest:
            backup.save(workspace, accepted, current, new)
        self._delivered = {new.digest, *self._delivered.intersection([accepted])}
        with _signals_held():
            publish_all([(root, outcome)])

    def note_accepted(self, models: tuple[str, ...]) -> None:
        """The server has loaded what DEST holds, so the backup can go."""
        assert self.manifest
        wanted = replace(
            self.record,
            accepted=self.manifest.digest if self._settings.notify else None,
            refused=None if self.holds_refused else self.record.refused,
            models=models,
        )
        if wanted == self.record and not backup.exists(self.root):
            return
        with self._workspace() as workspace:
            if self._stamp_model() == self._model_stamp:
                self._write(workspace, wanted)
                backup.remove(workspace.dest)

    def note_refused(self, models: tuple[str, ...]) -> None:
        """The server has refused what DEST holds. With no other version to return to, nothing is noted."""
        assert self.manifest
        if self.holds_refused or self.record.accepted in (None, self.manifest.digest):
            return
        # If it cannot be written, this process still knows it.
        self.record = replace(self.record, refused=Version.of(self.manifest), models=models)
        with self._workspace() as workspace:
            if self._stamp_model() == self._model_stamp:
                self._write(workspace, self.record)

    def put_back(self) -> None:
        """Replace the version in DEST with the accepted one. If that is lost, forget both and say so."""
        accepted = self.record.accepted
        assert accepted
        with self._workspace() as workspace:
            if self._stamp_model() != self._model_stamp:
                return  # Another process has been quicker.
            try:
                manifest = backup.read_manifest(workspace.dest, accepted)
                if objection := self._objection_to(manifest):
                    raise backup.Lost(objection)
                update = backup.restore(workspace, PreviousModel(workspace, self._settings), manifest)
            except backup.Lost as lost:
                self._write(workspace, replace(self.record, accepted=None, refused=None))
                backup.remove(workspace.dest)
                raise BadDestination(
                    f"{accepted}, which the server accepted last, cannot be put back: {lost}",
                    "upload a version that the server can load, before it restarts.",
                ) from None
            self._model_stamp = None
            with _signals_held():
                update.commit()

    def _write(self, workspace: Workspace, record: Record) -> None:
        write_record(workspace, record)
        self.record, self._record_stamp = record, self._stamp([RECORD])

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        with (
            reporting_volume_errors(self.root),
            contextlib.suppress(_KeepDownloads),
            Workspace(self.root, live=True) as workspace,
        ):
            yield workspace
            raise _KeepDownloads

    def _stamp_model(self) -> bytes:
        files = self.manifest.files if self.manifest else ()
        return self._stamp([paths.MANIFEST, *(file.path for file in files), *self._hiding_files()])

    def _stamp(self, names: list[str]) -> bytes:
        """A hash that changes when any of these files is written, replaced or removed."""
        stamp = hashlib.sha256()
        for name in names:
            try:
                status = os.lstat(f"{self.root}/{name}")
                stamp.update(b"%d %d %d\n" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            except OSError:
                stamp.update(b"\n")
        return stamp.digest()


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
