"""One SRC DEST pair: what its source lists now, and where that lands."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from initializer.core import paths
from initializer.core.errors import BadConfig, Denied, NotFound, SourceChanged
from initializer.core.log import log, printable
from initializer.core.text import abbreviate_list
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.fs.previous import PreviousModel
from initializer.pipeline import placement, uploads
from initializer.pipeline.listing import list_source
from initializer.pipeline.wait import Waiter
from initializer.sources import open_source, url_beside
from initializer.sources.base import Context, Item, Source
from initializer.transfer.remote_file import open_remote

if TYPE_CHECKING:
    from initializer.policy.lockfile import Lockfile, Pin

Known = Callable[[], Iterable[Entry]]

_HEAD_BYTES = 256


class Located(NamedTuple):
    """Where a SRC is stored. `name` and `version` are set if a registry said so."""

    url: Url
    name: str | None = None
    version: str | None = None


class SourceMapping:
    snapshot: Snapshot
    # All that the filters or the lock select, including what --only-needed then skips.
    items: list[Item]

    def __init__(
        self, index: int, located: Located, directory: str, context: Context, admit: Callable[[Url], None]
    ) -> None:
        """`admit` raises for an address that the run may not fetch from."""
        self.index = index
        self.located = located
        self.directory = directory
        self.source = open_source(located.url, context)
        # The URI as a manifest or a lock stores it.
        self.uri = printable(self.source.uri)
        self.pin: Pin | None = None
        # Relative names that a single file refers to, and that are fetched from beside it.
        self.companions: tuple[str, ...] = ()
        # Weights of an earlier upload that would hide later ones, by their paths in the source.
        self.leftovers: frozenset[str] = frozenset()
        # Paths in the root that are left out, now or when the lock was written: those, and by --only-needed.
        self.skipped: frozenset[str] = frozenset()
        self.marker_date: float | None = None
        self._beside: dict[str, Source] = {}
        self._context = context
        self._admit = admit
        self._unnamed: list[str] = []

    def hold_to(self, lock: "Lockfile", position: int) -> None:
        from initializer.policy.lockfile import Pin

        locked = lock.sources[position]
        self.pin = Pin(lock, position, self.uri, functools.cache(self._can_read))
        self.companions = tuple(file.path for file in self.pin.files[1:]) if locked.single else ()
        self.skip(())
        if locked.revision:
            self.source.pin(locked.revision)

    def list_first(self, waiter: Waiter, old: PreviousModel | None) -> None:
        if old and not self.pin:
            records = (record for record in old.sources if record.uri == self.uri)
            self.companions = next((record.companions for record in records), ())

        def known() -> Iterable[Entry]:
            return old.entries_from(self.uri, self.source.origin) if old else ()

        self._adopt(waiter.until_complete(self.uri, lambda: self._list_with_marker(known)))

    def list_again(self, waiter: Waiter) -> bool:
        """Return whether the model has changed. Files that the filters leave out may come and go."""
        earlier = self.snapshot
        snapshot = waiter.until_complete(
            self.uri, lambda: self._list_with_marker(lambda: earlier.entries), earlier
        )
        changed = self._wanted(snapshot) != [item.entry for item in self.items]
        if changed:
            self._adopt(snapshot)
        self.snapshot = snapshot
        return changed

    def follow(self, names: Iterable[str], waiter: Waiter) -> bool:
        """Also take these files from beside the single one. Return whether that changes the items."""
        usable = tuple(
            sorted({name for name in names if paths.is_plain(name)} - {self.snapshot.entries[0].path})
        )
        if usable == self.companions:
            return False
        self.companions = usable
        self._adopt(waiter.until_found(lambda: self._list(tuple)))
        return True

    def skip(self, unneeded: Iterable[str]) -> None:
        always = self.pin.locked.skipped if self.pin else self.leftovers
        self.skipped = frozenset((*unneeded, *(paths.join(self.directory, path) for path in always)))

    def stored_files(self) -> Iterator[uploads.StoredFile]:
        """Yield each item of which the store tells when it was written."""
        for item in self.items:
            if (date := item.source.written_at(item.entry)) is not None:
                yield uploads.StoredFile(date, item.entry.path, item.entry.size or 0)

    @property
    def needed(self) -> list[Item]:
        return [item for item in self.items if item.path not in self.skipped] if self.skipped else self.items

    @property
    def is_fixed(self) -> bool:
        """Whether a second listing could tell nothing."""
        if self.pin or self.snapshot.revision:
            return True
        return self.snapshot.single and self.snapshot.entries[0].version is None

    def directories(self) -> Iterator[str]:
        for name in self.snapshot.directories:
            if paths.is_plain(name):
                yield paths.join(self.directory, name)

    def forget_listing(self) -> None:
        """Once nothing will be listed or fetched again. At 100,000 files, publishing needs the memory."""
        self.items, self.snapshot = [], replace(self.snapshot, entries=())
        self.source.forget_listing()

    def close(self) -> None:
        for source in (self.source, *self._beside.values()):
            source.close()

    def _can_read(self, past: Entry) -> bool:
        try:
            self._context.retry(lambda: self.source.probe(past))
        except (SourceChanged, NotFound, Denied, BadConfig) as error:
            log.warning("cannot read the locked version of %s (%s)", past.key, error.cause)
            return False
        return True

    def _list_with_marker(self, known: Known) -> Snapshot:
        snapshot, marker = self._list(known), self._context.settings.wait_marker
        if marker and snapshot.single:
            with contextlib.closing(
                open_source(url_beside(self.located.url, marker), self._context)
            ) as other:
                self.marker_date = other.written_at(self._context.retry(other.snapshot).entries[0])
        elif marker:
            if not (found := next((entry for entry in snapshot.entries if entry.path == marker), None)):
                raise NotFound(
                    f"the marker {marker} is missing from {self.uri}",
                    "upload it after the model's last file, and give STORAGE_WAIT long enough.",
                )
            self.marker_date = self.source.written_at(found)
        return snapshot

    def _list(self, known: Known) -> Snapshot:
        try:
            snapshot = list_source(self.source, self._context.retry, known)
        except NotFound:
            if not self.pin or self.pin.needs_listing:
                raise
            return self.pin.resolve(None)
        if snapshot.single and self.companions:
            found = list(filter(None, map(self._companion, self.companions)))
            for entry in () if self.pin else found:
                self._context.retry(
                    functools.partial(self.source.check_companion, snapshot.entries[0], entry)
                )
            snapshot = replace(snapshot, entries=(*snapshot.entries, *found))
        self._wanted(snapshot)  # Raises here if files are lacking, so that they can be waited for.
        return snapshot

    def _companion(self, name: str) -> Entry | None:
        """If it is absent, the layout check says what that means for the server."""
        if name not in self._beside:
            self._admit(url := url_beside(self.located.url, name))
            self._beside[name] = open_source(url, self._context)
        try:
            found = self._context.retry(self._beside[name].snapshot)
        except (NotFound, Denied, BadConfig) as error:
            log.warning("%s refers to %s, which cannot be fetched: %s", self.uri, name, error.cause)
            return None
        return found.entries[0].at(name) if found.single else None

    def _wanted(self, snapshot: Snapshot) -> list[Entry]:
        if self.pin:
            return list(self.pin.resolve(snapshot).entries)
        return placement.select(snapshot, self.source, self._context.settings)

    def _adopt(self, snapshot: Snapshot) -> None:
        entries, settings = self._wanted(snapshot), self._context.settings
        earlier, self._unnamed = self._unnamed, self.pin.unnamed(snapshot) if self.pin else []
        if self._unnamed and self._unnamed != earlier:
            log.info("leaving out what the lock does not name: %s", abbreviate_list(self._unnamed))
        self.items = placement.place(self.index, self.source, snapshot, entries, self.directory, settings)
        if snapshot.single and self._beside:
            self.items = [replace(i, source=self._beside.get(i.entry.path, i.source)) for i in self.items]
        self.snapshot = snapshot
        self.leftovers = frozenset() if self.pin else self._find_leftovers()
        self.skip(())

    def _find_leftovers(self) -> frozenset[str]:
        found = uploads.leftovers(list(self.stored_files()), self._head)
        if found and found != self.leftovers:
            log.info(
                "leaving out older weights, which would hide newer ones: %s", abbreviate_list(sorted(found))
            )
        return frozenset(found)

    def _head(self, path: str) -> bytes:
        item = next(item for item in self.items if item.entry.path == path)
        with (
            contextlib.suppress(SourceChanged),
            open_remote(item.source, item.entry, self._context.retry) as file,
        ):
            return file.read(_HEAD_BYTES)
        return b""
