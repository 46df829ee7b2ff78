"""One SRC DEST pair: what its source lists now, and where that lands."""

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from initializer.core import paths
from initializer.core.errors import BadConfig, Denied, NotFound, SourceChanged
from initializer.core.log import log
from initializer.core.text import some_of
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.run import placement
from initializer.run.listing import list_source
from initializer.run.waiting import Waiter
from initializer.sources import open_source
from initializer.sources.base import Context, Item
from initializer.volume.published import Published

if TYPE_CHECKING:
    from initializer.trust.lockfile import Lockfile, Pin


class Selection:
    snapshot: Snapshot
    items: list[Item]

    def __init__(self, index: int, url: Url, folder: str, context: Context) -> None:
        self.index = index
        self.folder = folder
        self.source = open_source(url, context)
        self.pin: Pin | None = None
        self._url = url
        self._context = context

    def hold_to(self, lock: "Lockfile", position: int) -> None:
        from initializer.trust.lockfile import Pin

        self.pin = Pin(lock, position, self.source.uri, functools.cache(self._can_read))
        if revision := lock.sources[position].revision:
            self.source.pin(revision)

    def _can_read(self, past: Entry) -> bool:
        try:
            self._context.retry(lambda: self.source.probe(past))
        except (SourceChanged, NotFound, Denied, BadConfig) as error:
            log.warning("cannot read the locked version of %s (%s)", past.key, error.cause)
            return False
        return True

    def list_first(self, waiter: Waiter, old: Published | None) -> None:
        earlier = list(old.entries_from(self.source.uri, self.source.origin)) if old else []
        self._adopt(waiter.until_complete(self._url, self.source.uri, lambda: self._list(earlier)))

    def list_again(self, waiter: Waiter) -> bool:
        """Whether the model has changed. Files that the filters leave out may come and go."""
        earlier = self.snapshot
        snapshot = waiter.until_complete(
            self._url, self.source.uri, lambda: self._list(earlier.entries), earlier
        )
        changed = self._wanted(snapshot) != [item.entry for item in self.items]
        if changed:
            self._adopt(snapshot)
        return changed

    @property
    def is_fixed(self) -> bool:
        """Whether a second listing could tell nothing."""
        if self.pin or self.snapshot.revision:
            return True
        return self.snapshot.single and self.snapshot.entries[0].version is None

    def folders(self) -> Iterator[str]:
        for name in self.snapshot.folders:
            if paths.is_plain(name):
                yield paths.join(self.folder, name)

    def _list(self, known: Iterable[Entry]) -> Snapshot:
        try:
            snapshot = list_source(self.source, self._context.retry, known)
        except NotFound:
            if not self.pin or self.pin.needs_listing:
                raise
            return self.pin.resolve(None)
        self._wanted(snapshot)  # Raises here if files are lacking, so that they can be waited for.
        return snapshot

    def _wanted(self, snapshot: Snapshot) -> list[Entry]:
        if self.pin:
            return list(self.pin.resolve(snapshot).entries)
        return placement.select(snapshot, self.source, self._context.settings)

    def _adopt(self, snapshot: Snapshot) -> None:
        entries, settings = self._wanted(snapshot), self._context.settings
        if self.pin and (added := self.pin.unnamed(snapshot)):
            log.info("leaving out what the lock does not name: %s", some_of(added))
        self.items = placement.place(self.index, self.source, snapshot, entries, self.folder, settings)
        self.snapshot = snapshot
