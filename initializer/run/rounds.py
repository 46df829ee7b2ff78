"""Fetches a root's objects in rounds, until a listing taken afterwards shows the same ones."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from initializer.core.errors import Corrupt, InitializerError, SourceChanged
from initializer.core.log import log
from initializer.run import fingerprints, placement
from initializer.run.selection import Selection
from initializer.run.setup import Root, Run
from initializer.sources.base import Item
from initializer.transfer.engine import Engine
from initializer.transfer.ledger import Ledger
from initializer.volume.files import remove_file
from initializer.volume.staged import StagedFile

_MOST_CHANGES = 4
_PAUSE_AFTER_CHANGE = 0.2


class Fetched(NamedTuple):
    # By item name: downloaded now, or published by an earlier run.
    objects: dict[str, StagedFile]
    # For each source, what its archives hold, if an earlier run has published that.
    members: list[dict[str, StagedFile] | None]


@contextlib.contextmanager
def open_rounds(run: Run, root: Root) -> Iterator["Rounds"]:
    workspace = root.destination.workspace
    with (
        contextlib.closing(Ledger(workspace.work)) as ledger,
        contextlib.closing(Engine(run.settings, run.retry, workspace.objects, ledger, run.cache)) as engine,
    ):
        try:
            yield Rounds(run, root, engine)
        except BaseException:
            run.retry.cancel()
            raise


class Rounds:
    def __init__(self, run: Run, root: Root, engine: Engine) -> None:
        self._run = run
        self._root = root
        self._engine = engine
        # By item name. Downloads are as stored, and last through every round and every wait.
        self._downloaded: dict[str, StagedFile] = {}
        self._reused: dict[str, StagedFile] = {}

    def fetch_until_steady(self) -> Fetched:
        selections, changes = self._root.selections, 0
        while True:
            members = [self._published_members(selection) for selection in selections]
            try:
                self._engine.fetch(self._missing(members), self._arrived)
                if not self._list_again([selection for selection in selections if not selection.is_fixed]):
                    return Fetched(self._decoded(), members)
                change = SourceChanged("the listing changed during the download")
            except SourceChanged as error:
                change = error
                self._run.retry.pause(_PAUSE_AFTER_CHANGE * changes)
                self._list_again(selections)
            changes += 1
            if changes > _MOST_CHANGES:
                if pin := selections[0].pin:
                    raise pin.mismatch([change.cause])
                raise SourceChanged(
                    f"{selections[0].source.uri} did not hold still for {changes} tries: {change.cause}",
                    "let the upload finish, or upload each version to a path of its own.",
                )
            log.warning("%s; fetching what differs", change.cause)

    def wait_for_change(self, fault: InitializerError) -> None:
        """Return once the listing has changed. Raise `fault` when --wait is used up, or waiting is no use."""
        try:
            if isinstance(fault, Corrupt):
                raise fault
            self._run.waiter.wait_out(fault)
            while not self._list_again(self._root.selections):
                self._run.waiter.wait_out(fault)
        except InitializerError:
            self._forget_unchecked()
            raise
        self._root.destination.workspace.clear_made()

    def _forget_unchecked(self) -> None:
        """With no checksum, the fault may lie in our copy, and keeping it would fail every rerun too."""
        for item in self._root.items:
            if (file := self._downloaded.get(item.name)) and file.unchecked:
                remove_file(f"{self._root.destination.workspace.objects}/{item.name}")
                if self._run.cache:
                    self._run.cache.forget(item)

    def _list_again(self, selections: Sequence[Selection]) -> bool:
        changed = [selection.list_again(self._run.waiter) for selection in selections]
        return any(changed)

    def _published_members(self, selection: Selection) -> dict[str, StagedFile] | None:
        old = self._root.destination.old
        if self._run.requirements.encrypted or not old.manifest or not any(i.packed for i in selection.items):
            return None
        return old.members_of(fingerprints.source_record(self._run, selection).fingerprint)

    def _missing(self, members: list[dict[str, StagedFile] | None], *, again: bool = False) -> list[Item]:
        """An object with no version is fetched in each round, but not `again` within one."""
        destination = self._root.destination
        items = [item for item in self._root.items if not (item.packed and members[item.index] is not None)]
        placement.refuse_clashes(items)
        destination.workspace.keep_only({item.name for item in items})
        earlier, self._downloaded, self._reused, missing = self._downloaded, {}, {}, []
        for item in items:
            if item.name in earlier and (again or item.entry.version is not None):
                self._downloaded[item.name] = earlier[item.name]
            elif not item.packed and (file := destination.old.copy_of(item.source.origin, item.entry)):
                file.source = item.index
                self._reused[item.name] = file
            else:
                missing.append(item)
        return missing

    def _arrived(self, item: Item, file: StagedFile) -> None:
        self._downloaded[item.name] = file
        self._run.fetched_bytes += file.size

    def _open(self, item: Item) -> BinaryIO:
        return open((self._reused.get(item.name) or self._downloaded[item.name]).location, "rb")

    def _decoded(self) -> dict[str, StagedFile]:
        objects = self._reused | self._downloaded
        for item in self._root.items:
            if item.entry.encoding == "gzip" and item.name in self._downloaded:
                from initializer.unpack.extract import inflate

                objects[item.name] = inflate(
                    item, objects[item.name], self._root.destination.made, self._run.settings
                )
        return objects
