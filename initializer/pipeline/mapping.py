"""One SRC DEST pair: what its source lists now, and where that lands."""

import bisect
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from initializer.core import paths
from initializer.core.compat import PROFILES
from initializer.core.errors import BadConfig, Denied, NotFound, SourceChanged, Transient, UnsafeContent
from initializer.core.filters import FIX_FILTERS, path_filter, unmatched_patterns
from initializer.core.log import log, printable
from initializer.core.paths import is_archive
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.text import abbreviate_list
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.fs.previous import PreviousModel
from initializer.pipeline import uploads
from initializer.pipeline.wait import Waiter
from initializer.sources import open_source, url_beside
from initializer.sources.base import Context, Item, Source
from initializer.sources.objectstore import ObjectStore
from initializer.transfer.remote_file import open_remote

# MERGED: Lists a source, and sees through a store node that lags behind the others.

# An empty listing from a bucket is asked for again after each of these, before it is believed.
_PAUSES_WHEN_EMPTY = (0.1, 0.3, 0.6, 1.0)
_MAX_PROBES = 8


def list_source(source: Source, retry: Retry, known: Callable[[], Iterable[Entry]]) -> Snapshot:
    """`known` gives what was there before. A listing that omits one that can still be read is wrong."""
    if not isinstance(source, ObjectStore):
        return retry(source.snapshot)

    def attempt() -> Snapshot:
        try:
            snapshot = source.snapshot()
        except NotFound:
            _refuse_omissions(source, list(known()))
            raise
        if not snapshot.single:
            # A set would take five times the memory, at the moment when a long listing needs the most.
            listed = sorted(entry.key for entry in snapshot.entries)
            _refuse_omissions(source, [e for e in known() if e.size != 0 and not _holds(listed, e.key)])
        return snapshot

    for pause in _PAUSES_WHEN_EMPTY:
        try:
            return retry(attempt)
        except NotFound:
            retry.pause(pause)
    return retry(attempt)


def _holds(ordered: list[str], key: str) -> bool:
    place = bisect.bisect_left(ordered, key)
    return ordered[place : place + 1] == [key]


def _refuse_omissions(source: Source, omitted: list[Entry]) -> None:
    for entry in itertools.islice(omitted, 0, None, max(1, len(omitted) // _MAX_PROBES)):
        try:
            source.probe(entry)
        except (SourceChanged, NotFound, Denied):
            continue
        raise Transient(
            f"the listing of {source.uri} omits {entry.key}, which exists",
            "look for a node of the store that is out of step with the others.",
        )


# MERGED: Decides where each listed object lands. Does no I/O.


def select(snapshot: Snapshot, source: Source, settings: Settings) -> list[Entry]:
    """The entries that belong to the model: not filtered out, and not anybody's bookkeeping."""
    if snapshot.single:
        return list(snapshot.entries)
    passes = path_filter(settings)

    def wanted(entry: Entry) -> bool:
        path = entry.path.lstrip("/")
        return entry.encoding in ("tar", "layer") or passes(path)

    if entries := [entry for entry in snapshot.entries if wanted(entry)]:
        return entries
    examples = ", ".join(entry.path for entry in snapshot.entries[:5])
    if settings.allow_patterns or settings.ignore_patterns:
        raise NotFound(
            f"the filters leave none of the files in {source.uri}, such as {examples}",
            FIX_FILTERS,
        )
    raise NotFound(f"{source.uri} holds no model, only {examples}", "check that the upload has finished.")


def name_unmatched_patterns(snapshot: Snapshot, source: Source, settings: Settings) -> None:
    """Warn of each pattern that selects nothing. An archive's or an image's files are not known yet."""
    if not (settings.allow_patterns or settings.ignore_patterns) or snapshot.single:
        return
    if all(entry.encoding in ("plain", "gzip") for entry in snapshot.entries):
        for pattern in unmatched_patterns(settings, [entry.path.lstrip("/") for entry in snapshot.entries]):
            hint = f"; {pattern[3:]} also matches at the top" if pattern.startswith("**/") else ""
            log.warning("the pattern %s matches no file in %s%s", pattern, source.uri, hint)


def place(
    index: int, source: Source, snapshot: Snapshot, entries: list[Entry], directory: str, settings: Settings
) -> list[Item]:
    if len(entries) > settings.max_files:
        raise paths.too_many_files(source.uri, settings.max_files)
    profile = PROFILES[source.compat if source.compat and settings.compat == "kserve" else settings.compat]
    unpack = source.kind in profile.unpacks if settings.unpack is None else settings.unpack
    items = []
    for entry in entries:
        name = entry.key if snapshot.single and source.kind in profile.keeps_whole_key else entry.path
        path = paths.clean_path(name, settings.max_depth)
        is_file = entry.encoding in ("plain", "gzip")
        archive_name = snapshot.archive_name or path.rpartition("/")[2]
        unpacked = unpack and is_file and len(entries) == 1 and is_archive(archive_name)
        if is_file and (not path or paths.is_reserved(path)):
            raise UnsafeContent(f"a model's file cannot be named {name!r}", "rename it at the source.")
        items.append(
            Item(
                index,
                source,
                entry,
                paths.join(directory, path),
                name_of(index, source, entry, entry.modified),
                archive_name if unpacked else None,
            )
        )
    return items


def name_of(index: int, source: Source, entry: Entry, modified: float | None) -> str:
    """Name an object's staged file, so that another version never reuses its bytes."""
    identity = f"{index}\0{source.origin}\0{entry.key}\0{entry.version}\0{entry.size}\0{entry.path}"
    identity += "" if modified is None else f"\0{modified}"
    return hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:32]


def refuse_clashes(items: Iterable[Item]) -> None:
    """Those that the listing already shows. Equal sizes are settled once the hashes are known."""
    files: dict[str, Item] = {}
    for item in items:
        if not item.packed:
            other = files.setdefault(item.path, item)
            if other.entry.size != item.entry.size and other.entry.encoding == item.entry.encoding:
                raise clash(item.path, other.entry.key, item.entry.key)
    paths.refuse_file_directory_clash(files)


def clash(path: str, one: str | None, other: str | None) -> UnsafeContent:
    return UnsafeContent(
        f"{one} and {other} differ, and both would land at {path}",
        "remove or rename one, or give the sources different destinations.",
    )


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
        return select(snapshot, self.source, self._context.settings)

    def _adopt(self, snapshot: Snapshot) -> None:
        entries, settings = self._wanted(snapshot), self._context.settings
        earlier, self._unnamed = self._unnamed, self.pin.unnamed(snapshot) if self.pin else []
        if self._unnamed and self._unnamed != earlier:
            log.info("leaving out what the lock does not name: %s", abbreviate_list(self._unnamed))
        self.items = place(self.index, self.source, snapshot, entries, self.directory, settings)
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
