"""Fetches one consistent version of a target's objects.

A round downloads what is missing and then lists the source again. If the listing has changed, another
round fetches the difference.
"""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from initializer.core.errors import (
    BadLayout,
    Corrupt,
    InitializerError,
    Mismatch,
    Resized,
    SourceChanged,
    UnsafeContent,
    UploadInProgress,
)
from initializer.core.log import log
from initializer.core.types import Checksum
from initializer.fs.staging import StagedFile
from initializer.pipeline import fingerprints, views
from initializer.pipeline.mapping import SourceMapping, refuse_clashes
from initializer.pipeline.setup import Run, Target
from initializer.pipeline.wait import FIX_UPLOAD, wait_for_more_files, wait_until_settled
from initializer.sources.base import Item
from initializer.transfer.downloader import Downloader
from initializer.transfer.resume import ResumeLog
from initializer.transfer.verification import RELEASE_FIX, ReleaseMismatch

if TYPE_CHECKING:
    from initializer.archives.unpacker import Unpacker

_MAX_CHANGES = 4
# After more files than this, idle connections are closed, as the following steps need their memory.
_MAX_FILES_WITH_IDLE_CONNECTIONS = 10_000
_PAUSE_SECONDS_PER_CHANGE = 0.2


class _IncompleteRelease(Mismatch):
    """A file of a release is missing, or has another size than its lock file gives."""


class PublishedMembers(NamedTuple):
    """What a mapping's archives unpacked to in an earlier run, which has checked them."""

    # By path.
    files: dict[str, StagedFile]
    # None in an older manifest.
    source_digest: str | None


class Fetched(NamedTuple):
    """One consistent version of a target's objects."""

    # By item name: downloaded now, or published by an earlier run.
    objects: Mapping[str, StagedFile]
    # For each mapping, the members of its archives, if an earlier run has published them.
    published_members: list[PublishedMembers | None]
    # Set if there are archives to unpack.
    unpacker: "Unpacker | None"


@contextlib.contextmanager
def open_fetcher(run: Run, target: Target) -> Iterator["ConsistentFetcher"]:
    area = target.destination.workspace.area
    with (
        contextlib.closing(ResumeLog(area)) as resume_log,
        contextlib.closing(
            ConsistentFetcher(run, target, Downloader(run.settings, run.retry, area, resume_log, run.cache))
        ) as fetcher,
    ):
        try:
            yield fetcher
        except BaseException:
            run.retry.cancel()
            raise


class ConsistentFetcher:
    """Fetches a target's objects, and keeps them, so that each version is downloaded once in a run."""

    def __init__(self, run: Run, target: Target, downloader: Downloader) -> None:
        self._run = run
        self._target = target
        self._workspace = target.destination.workspace
        self._downloader = downloader
        # By item name: the objects as they are stored, and the published files that replace a download.
        self._downloaded: dict[str, StagedFile] = {}
        self._reused: dict[str, StagedFile] = {}
        self._unpacker: Unpacker | None = None
        # The archives whose space was freed as they were unpacked.
        self._consumed: set[str] = set()
        # The last call of `fetch_consistent` succeeded, so another can follow.
        self._complete = False
        # Published files that no checksum verified are reused, until the model fails with Mismatch.
        self._may_reuse_unchecked = True
        self._reused_unchecked = False

    def fetch_consistent(self) -> Fetched:
        """Fetch in rounds, until a listing taken after the download shows the same objects."""
        mappings, changes, self._complete = self._target.mappings, 0, False
        while True:
            try:
                members = [self._published_members(mapping) for mapping in mappings]
                views.skip_unneeded(self._run, self._target)
                self._fetch(self._missing(members))
                if views.follow_references(self._run, self._target, self._open):
                    self._fetch(self._missing(members, same_round=True))
                if not self._list_again([mapping for mapping in mappings if not mapping.is_fixed]):
                    self._complete = True
                    return Fetched(self._decoded_objects(), members, self._unpacker)
                change = SourceChanged("the listing changed during the download")
            except UploadInProgress:
                raise
            except SourceChanged as error:
                change = error
                self._run.retry.pause(_PAUSE_SECONDS_PER_CHANGE * changes)
                self._list_again(mappings)
            changes += 1
            if changes > _MAX_CHANGES:
                if pin := mappings[0].pin:
                    raise pin.mismatch([change.cause])
                if all(mapping.is_fixed for mapping in mappings) and any(m.release for m in mappings):
                    raise _IncompleteRelease(f"a release differs from its lock: {change.cause}", RELEASE_FIX)
                cause = f"{mappings[0].source.uri} did not hold still for {changes} tries: {change.cause}"
                raise SourceChanged(cause, change.fix if isinstance(change, Resized) else FIX_UPLOAD)
            log.warning("%s; fetching what differs", change.cause)

    def wait_for_change(self, error: InitializerError, quiet_seconds: float) -> None:
        """Return when another attempt could succeed. Raise `error` if --wait is used up or cannot help.

        A model that was written in the last `quiet_seconds` is waited for even without --wait.
        """
        self.close()
        self._workspace.clear_generated()
        if isinstance(error, ReleaseMismatch):
            raise error
        if isinstance(error, BadLayout | Mismatch) and wait_for_more_files(
            self._run, self._target.mappings, quiet_seconds, error.cause
        ):
            return
        try:
            if isinstance(error, Corrupt | UnsafeContent):
                raise error
            self._run.waiter.pause_or_raise(error)
            # A prefix that is being copied gains files that its pointer has long named.
            while not (self._list_again(self._target.mappings) or isinstance(error, _IncompleteRelease)):
                self._run.waiter.pause_or_raise(error)
        except InitializerError:
            if not (self._drop_unverified_copies(error) and self._complete):
                raise
            log.warning("%s; fetching again what did not come from the store just now", error.cause)

    def close(self) -> None:
        if unpacker := self._unpacker:
            self._unpacker = None
            unpacker.close()
            self._consumed |= unpacker.consumed

    def _drop_unverified_copies(self, error: InitializerError) -> bool:
        """Drop the files that no checksum has verified, since the error may lie in our copy.

        Return whether any came from the cache or from DEST, so that a download could give other bytes.
        """
        cache, dropped = self._run.cache, False
        for item in self._target.items:
            if file := self._downloaded.get(item.name):
                from_cache = bool(cache and cache.distrust(item, file))
                if from_cache or file.unchecked:
                    self._workspace.area.remove(item.name)
                    del self._downloaded[item.name]
                dropped |= from_cache
        if isinstance(error, Mismatch) and self._may_reuse_unchecked:
            self._may_reuse_unchecked = False
            dropped |= self._reused_unchecked
        return dropped

    def _fetch(self, missing: list[Item]) -> None:
        if not self._unpacker and any(item.packed for item in self._target.items):
            from initializer.archives.unpacker import Unpacker

            self._unpacker = Unpacker(
                self._workspace.area, self._workspace.generated_files, self._run.settings
            )
        if self._unpacker:
            self._unpacker.expect(missing, self._downloaded)
        self._downloader.fetch(missing, self._on_downloaded, self._unpacker.grown if self._unpacker else None)
        if len(missing) > _MAX_FILES_WITH_IDLE_CONNECTIONS:
            from initializer.http.client import release_idle_connections

            release_idle_connections()

    def _store_checksum(self, item: Item) -> Checksum | None:
        return self._run.retry(lambda: item.source.checksum(item.entry))

    def _list_again(self, mappings: Sequence[SourceMapping]) -> bool:
        """List these mappings, wait for any upload to those that changed, and return whether any did."""
        changed = [mapping for mapping in mappings if mapping.list_again(self._run.waiter)]
        for mapping in changed:
            wait_until_settled(self._run, mapping)
        return bool(changed)

    def _published_members(self, mapping: SourceMapping) -> PublishedMembers | None:
        """Return the files in DEST that came out of the same archives, if they can be reused."""
        old = self._target.destination.old
        archives = [(i.entry, functools.partial(self._store_checksum, i)) for i in mapping.items if i.packed]
        if self._run.policy.decrypts or not (old.exists and archives):
            return None
        fingerprint = fingerprints.source_record(self._run, mapping).fingerprint
        if not (files := old.members_of(fingerprint, archives)):
            return None
        digest = next(record.source_digest for record in old.sources if record.fingerprint == fingerprint)
        # With no recorded digest, the members must give it, and these options may have left some out.
        is_partial = self._run.policy.signers or any(part.filters or part.overridden for part in old.parts)
        if (is_partial and not digest) or not self._may_reuse(files.values()):
            return None
        return PublishedMembers(files, digest)

    def _published_copy(self, item: Item) -> StagedFile | None:
        """Return the file in DEST that holds this object's bytes, if it can be reused."""
        old, checksum = self._target.destination.old, functools.partial(self._store_checksum, item)
        file = None if item.packed else old.copy_of(item.source.origin, item.entry, checksum)
        return file if file and self._may_reuse([file]) else None

    def _may_reuse(self, published: Iterable[StagedFile]) -> bool:
        unchecked = any(file.unchecked for file in published)
        self._reused_unchecked |= unchecked and self._may_reuse_unchecked
        return self._may_reuse_unchecked or not unchecked

    def _missing(self, members: list[PublishedMembers | None], *, same_round: bool = False) -> list[Item]:
        """Return the items to download, and discard the downloads that the listing no longer has.

        A change to an object with no version cannot be seen, so it is downloaded once in every round.
        """
        items = [i for i in self._target.items if not (i.packed and members[i.index] is not None)]
        refuse_clashes(items)
        self._workspace.keep_only({item.name for item in items} - self._consumed)
        earlier, self._downloaded, self._reused, missing = self._downloaded, {}, {}, []
        while self._consumed:
            earlier.pop(self._consumed.pop(), None)
        for item in items:
            if item.name in earlier and (same_round or item.entry.version is not None):
                self._downloaded[item.name] = earlier[item.name]
            elif file := self._published_copy(item):
                file.source = item.index
                self._reused[item.name] = file
                self._downloader.reused(item, file)
            else:
                missing.append(item)
        return missing

    def _on_downloaded(self, item: Item, file: StagedFile) -> None:
        if item.entry.encoding == "plain" and not (item.packed or file.link):
            # Keep only the name in the work area: 100,000 absolute paths take 11 MiB.
            file.location, file.holder = item.name, self._workspace.area
        self._downloaded[item.name] = file
        self._run.fetched_bytes += file.size

    def _open(self, item: Item) -> BinaryIO:
        return (self._reused.get(item.name) or self._downloaded[item.name]).open()

    def _decoded_objects(self) -> Mapping[str, StagedFile]:
        """Return all objects by item name, with those that are stored gzip-encoded inflated."""
        objects = ChainMap({}, self._downloaded, self._reused)
        for item in self._target.items:
            if item.entry.encoding == "gzip" and item.name in self._downloaded:
                from initializer.archives.extract import inflate

                generated = self._workspace.generated_files
                objects[item.name] = inflate(item, objects[item.name], generated, self._run.settings)
        return objects
