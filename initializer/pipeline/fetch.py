"""Fetches a root's objects in rounds, until a listing taken afterwards shows the same ones."""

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
    SourceChanged,
    UnsafeContent,
    UploadInProgress,
)
from initializer.core.log import log
from initializer.core.types import Checksum
from initializer.fs.staging import StagedFile
from initializer.pipeline import fingerprints, mapping, settling, views
from initializer.pipeline.mapping import SourceMapping
from initializer.pipeline.setup import Run, Target
from initializer.sources.base import Item
from initializer.transfer.downloader import Downloader
from initializer.transfer.resume import ResumeLog

if TYPE_CHECKING:
    from initializer.archives.unpacker import Unpacker

_MAX_CHANGES = 4
# After fetching more files than this, the steps that follow need the memory that the connections hold.
_CROWD = 10_000
_PAUSE_AFTER_CHANGE = 0.2


class Fetched(NamedTuple):
    # By item name: downloaded now, or published by an earlier run.
    objects: Mapping[str, StagedFile]
    # For each source, what its archives hold, if an earlier run has published that.
    members: list[dict[str, StagedFile] | None]
    # Set if there are archives to unpack.
    unpacker: "Unpacker | None"


@contextlib.contextmanager
def open_fetcher(run: Run, root: Target) -> Iterator["ConsistentFetcher"]:
    area = root.destination.workspace.area
    with (
        contextlib.closing(ResumeLog(area)) as ledger,
        contextlib.closing(
            ConsistentFetcher(run, root, Downloader(run.settings, run.retry, area, ledger, run.cache))
        ) as rounds,
    ):
        try:
            yield rounds
        except BaseException:
            run.retry.cancel()
            raise


class ConsistentFetcher:
    def __init__(self, run: Run, root: Target, engine: Downloader) -> None:
        self._run = run
        self._root = root
        self._engine = engine
        # By item name. Downloads are as stored, and last through every round and every wait.
        self._downloaded: dict[str, StagedFile] = {}
        self._reused: dict[str, StagedFile] = {}
        self._unpacker: Unpacker | None = None
        # The archives whose space was freed as they were unpacked.
        self._consumed: set[str] = set()
        # Whether the last round ended with every object at hand, so that another can follow.
        self._complete = False
        # Published files that had no checksum are reused, until the model fails to match what is expected.
        self._reuses_unchecked = True
        self._took_unchecked = False

    def fetch_until_steady(self) -> Fetched:
        selections, changes, self._complete = self._root.selections, 0, False
        while True:
            try:
                members = [self._published_members(selection) for selection in selections]
                views.skip_unneeded(self._run, self._root)
                self._fetch(self._missing(members))
                if views.follow_references(self._run, self._root, self._open):
                    self._fetch(self._missing(members, again=True))
                if not self._list_again([selection for selection in selections if not selection.is_fixed]):
                    self._complete = True
                    return Fetched(self._decoded(), members, self._unpacker)
                change = SourceChanged("the listing changed during the download")
            except UploadInProgress:
                raise
            except SourceChanged as error:
                change = error
                self._run.retry.pause(_PAUSE_AFTER_CHANGE * changes)
                self._list_again(selections)
            changes += 1
            if changes > _MAX_CHANGES:
                if pin := selections[0].pin:
                    raise pin.mismatch([change.cause])
                raise SourceChanged(
                    f"{selections[0].source.uri} did not hold still for {changes} tries: {change.cause}",
                    "let the upload finish, or upload each version to a path of its own.",
                )
            log.warning("%s; fetching what differs", change.cause)

    def wait_for_change(self, fault: InitializerError, patience: float) -> None:
        """Return once another round may end better. Raise `fault` if --wait is used up, or is no use.

        A model that was written in the last `patience` seconds is waited for without --wait too.
        """
        self.close()
        self._root.destination.workspace.clear_made()
        if isinstance(fault, BadLayout | Mismatch) and settling.wait_for_more_files(
            self._run, self._root.selections, patience, fault.cause
        ):
            return
        try:
            if isinstance(fault, Corrupt | UnsafeContent):
                raise fault
            self._run.waiter.wait_out(fault)
            while not self._list_again(self._root.selections):
                self._run.waiter.wait_out(fault)
        except InitializerError:
            if not (self._drop_doubtful(fault) and self._complete):
                raise
            log.warning("%s; fetching again what did not come from the store just now", fault.cause)

    def close(self) -> None:
        if unpacker := self._unpacker:
            self._unpacker = None
            unpacker.close()
            self._consumed |= unpacker.consumed

    def _drop_doubtful(self, fault: InitializerError) -> bool:
        """With no checksum, the fault may lie in our copy. Return whether a fresh run would have another."""
        cache, dropped = self._run.cache, False
        for item in self._root.items:
            if file := self._downloaded.get(item.name):
                supplied = bool(cache and cache.distrust(item, file))
                if supplied or file.unchecked:
                    self._root.destination.workspace.area.remove(item.name)
                    del self._downloaded[item.name]
                dropped |= supplied
        if isinstance(fault, Mismatch) and self._reuses_unchecked:
            self._reuses_unchecked = False
            dropped |= self._took_unchecked
        return dropped

    def _fetch(self, missing: list[Item]) -> None:
        destination = self._root.destination
        if not self._unpacker and any(i.packed for i in self._root.items):
            from initializer.archives.unpacker import Unpacker

            self._unpacker = Unpacker(destination.workspace.area, destination.made, self._run.settings)
        if self._unpacker:
            self._unpacker.expect(missing, self._downloaded)
        self._engine.fetch(missing, self._arrived, self._unpacker.grown if self._unpacker else None)
        if len(missing) > _CROWD:
            from initializer.http.client import release_idle_connections

            release_idle_connections()

    def _offered(self, item: Item) -> Checksum | None:
        return self._run.retry(lambda: item.source.checksum(item.entry))

    def _list_again(self, selections: Sequence[SourceMapping]) -> bool:
        changed = [selection for selection in selections if selection.list_again(self._run.waiter)]
        for selection in changed:
            settling.settle(self._run, selection)
        return bool(changed)

    def _published_members(self, selection: SourceMapping) -> dict[str, StagedFile] | None:
        old = self._root.destination.old
        archives = [(i.entry, functools.partial(self._offered, i)) for i in selection.items if i.packed]
        if self._run.requirements.encrypted or not (old.exists and archives):
            return None
        members = old.members_of(fingerprints.source_record(self._run, selection).fingerprint, archives)
        return members if members and self._may_reuse(members.values()) else None

    def _published_copy(self, item: Item) -> StagedFile | None:
        old, offered = self._root.destination.old, functools.partial(self._offered, item)
        file = None if item.packed else old.copy_of(item.source.origin, item.entry, offered)
        return file if file and self._may_reuse([file]) else None

    def _may_reuse(self, published: Iterable[StagedFile]) -> bool:
        unchecked = any(file.unchecked for file in published)
        self._took_unchecked |= unchecked and self._reuses_unchecked
        return self._reuses_unchecked or not unchecked

    def _missing(self, members: list[dict[str, StagedFile] | None], *, again: bool = False) -> list[Item]:
        """An object with no version is fetched in each round, but not `again` within one."""
        destination = self._root.destination
        items = [item for item in self._root.items if not (item.packed and members[item.index] is not None)]
        mapping.refuse_clashes(items)
        destination.workspace.keep_only({item.name for item in items} - self._consumed)
        earlier, self._downloaded, self._reused, missing = self._downloaded, {}, {}, []
        while self._consumed:
            earlier.pop(self._consumed.pop(), None)
        for item in items:
            if item.name in earlier and (again or item.entry.version is not None):
                self._downloaded[item.name] = earlier[item.name]
            elif file := self._published_copy(item):
                file.source = item.index
                self._reused[item.name] = file
                self._engine.reused(item, file)
            else:
                missing.append(item)
        return missing

    def _arrived(self, item: Item, file: StagedFile) -> None:
        if item.entry.encoding == "plain" and not (item.packed or file.link):
            # Nothing needs its whole path again, and 100,000 of those take 11 MiB.
            file.location, file.holder = item.name, self._root.destination.workspace.area
        self._downloaded[item.name] = file
        self._run.fetched_bytes += file.size

    def _open(self, item: Item) -> BinaryIO:
        return (self._reused.get(item.name) or self._downloaded[item.name]).open()

    def _decoded(self) -> Mapping[str, StagedFile]:
        objects = ChainMap({}, self._downloaded, self._reused)
        for item in self._root.items:
            if item.entry.encoding == "gzip" and item.name in self._downloaded:
                from initializer.archives.extract import inflate

                objects[item.name] = inflate(
                    item, objects[item.name], self._root.destination.made, self._run.settings
                )
        return objects
