"""One SRC DEST pair: lists its source, selects the model's objects, and decides where each one lands."""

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
from initializer.core.log import abbreviate_list, log, printable
from initializer.core.paths import FIX_FILTERS, path_filter, unmatched_patterns
from initializer.core.release import split_release_directory
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.fs.previous import PreviousModel
from initializer.pipeline.releases import LastSeen, Release, ReleaseFinder
from initializer.pipeline.wait import StoredFile, Waiter, find_stale_weights
from initializer.sources import open_source, url_beside
from initializer.sources.base import Context, Item, Source
from initializer.sources.objectstore import ObjectStore
from initializer.sources.registry import explaining_address
from initializer.transfer.remote_file import open_remote

if TYPE_CHECKING:
    from initializer.policy.lockfile import Lockfile, Pin

# Returns the entries that an earlier listing or run has seen.
_KnownEntries = Callable[[], Iterable[Entry]]

_HEAD_BYTES = 256
# A bucket's node may lag behind the others, so an empty listing is repeated after each of these pauses.
_EMPTY_LISTING_PAUSE_SECONDS = (0.1, 0.3, 0.6, 1.0)
_MAX_PROBES = 8


class Located(NamedTuple):
    """Where a SRC is stored. `name` and `version` are set if a model registry gave the location."""

    url: Url
    name: str | None = None
    version: str | None = None


class SourceMapping:
    """One SRC, its latest listing, and the paths of its objects in the target."""

    snapshot: Snapshot
    # All that the patterns or the lock file select, including what is then skipped.
    items: list[Item]

    def __init__(
        self, index: int, located: Located, directory: str, context: Context, last_seen: LastSeen
    ) -> None:
        # Its place among the target's mappings.
        self.index = index
        self.located = located
        # Its DEST, relative to the target.
        self.directory = directory
        # While the URI names a release, `source` is that release.
        self.source = self._store = open_source(located.url, context)
        self._releases = ReleaseFinder(self._store, context, last_seen)
        # The URI as a manifest or a lock file stores it.
        self.uri = printable(self.source.uri)
        # This source's part of the lock file.
        self.pin: Pin | None = None
        # If SRC is a single file: the relative names that it refers to, which are fetched from beside it.
        self.companions: tuple[str, ...] = ()
        # Weights of an earlier upload that would hide later ones, by their paths in the source.
        self.stale_weights: frozenset[str] = frozenset()
        # The paths in the target that are not fetched: stale weights, and what --only-needed leaves out.
        # Under a lock file, it also has what was left out when that was written.
        self.skipped: frozenset[str] = frozenset()
        # When the --wait-marker file was written.
        self.marker_date: float | None = None
        # The digest that KServe expects of this source.
        self.verification_digest: str | None = None
        # Known once the items are fetched and unpacked.
        self.source_digest: str | None = None
        self._companion_sources: dict[str, Source] = {}
        self._context = context
        self._not_in_lock: list[str] = []

    @property
    def needed(self) -> list[Item]:
        """The items that are fetched."""
        return [item for item in self.items if item.path not in self.skipped] if self.skipped else self.items

    @property
    def release(self) -> str | None:
        """The digest of the release that the URI names, if it names one."""
        return self.source.digest if isinstance(self.source, Release) else self._releases.unlocked_digest

    @property
    def name(self) -> str:
        """The name that the URI suggests for the model. A release has that of its prefix."""
        address = self._store.uri.partition("?")[0].rstrip("/")
        prefix, _ = split_release_directory(address) or (address, None)
        return paths.without_archive_suffix(prefix.rpartition("/")[2])

    @property
    def is_fixed(self) -> bool:
        """Whether a second listing is pointless: the files are pinned, or a change could not be seen."""
        if self.pin or self.snapshot.revision:
            return True
        return self.snapshot.single and self.snapshot.entries[0].version is None

    def apply_lock(self, lock: "Lockfile", position: int) -> None:
        """Take exactly the files that the lock file names for its source at `position`."""
        from initializer.policy.lockfile import Pin

        locked = lock.sources[position]
        self.pin = Pin(lock, position, self.uri, functools.cache(self._can_read))
        self.companions = tuple(file.path for file in self.pin.files[1:]) if locked.single else ()
        self.skip(())
        self._releases.locked = locked
        if locked.revision and not locked.release:
            self.source.pin(locked.revision)

    def list_first(self, waiter: Waiter, old: PreviousModel | None) -> None:
        """List the source. `old`, the model in DEST, names the companions and the objects to expect."""
        if old and not self.pin:
            records = (record for record in old.sources if record.uri == self.uri)
            self.companions = next((record.companions for record in records), ())
        if old and any((one.uri, one.origin) == (self.uri, self._store.origin) for one in old.sources):
            self._releases.expect_plain()  # A release has an origin of its own.

        def known() -> Iterable[Entry]:
            return old.entries_from(self.uri, self._store.origin) if old else ()

        with explaining_address(self.located.url):
            snapshot = waiter.until_complete(self.uri, lambda: self._list_with_marker(known))
        self._use(snapshot)

    def list_again(self, waiter: Waiter) -> bool:
        """List the source, and return whether the model has changed. Filtered files do not count."""
        earlier, release = self.snapshot, self.release
        known = earlier.entries if self.source is self._store else ()
        snapshot = waiter.until_complete(self.uri, lambda: self._list_with_marker(lambda: known), earlier)
        changed = self.release != release or self._select(snapshot) != [item.entry for item in self.items]
        if changed:
            self._use(snapshot)
        self.snapshot = snapshot
        return changed

    def set_companions(self, names: Iterable[str], waiter: Waiter) -> bool:
        """Also take these files from beside the single one. Return whether that changes the items."""
        usable = tuple(
            sorted({name for name in names if paths.is_plain(name)} - {self.snapshot.entries[0].path})
        )
        if usable == self.companions:
            return False
        self.companions = usable
        self._use(waiter.until_found(lambda: self._list(tuple)))
        return True

    def skip(self, unneeded: Iterable[str]) -> None:
        """Set `skipped` to these paths, and those that are always left out."""
        always = self.pin.locked.skipped if self.pin else self.stale_weights
        self.skipped = frozenset((*unneeded, *(paths.join(self.directory, path) for path in always)))

    def stored_files(self) -> Iterator[StoredFile]:
        """Yield each item for which the store gives a date. A release is whole, whenever it was written."""
        for item in self.items:
            is_released = item.entry.checksum and item.entry.checksum.from_lock
            if not is_released and (date := item.source.written_at(item.entry)) is not None:
                yield StoredFile(date, item.entry.path, item.entry.size or 0)

    def directories(self) -> Iterator[str]:
        """Yield the directories that the source declares, by their paths in the target."""
        for name in self.snapshot.directories:
            if paths.is_plain(name):
                yield paths.join(self.directory, name)

    def warn_of_unmatched_patterns(self) -> None:
        """Warn of each pattern that selects nothing, unless the files are inside an archive or an image."""
        settings, entries = self._context.settings, self.snapshot.entries
        if self.pin or self.snapshot.single or not (settings.allow_patterns or settings.ignore_patterns):
            return
        if all(entry.encoding in ("plain", "gzip") for entry in entries):
            for pattern in unmatched_patterns(settings, [entry.path.lstrip("/") for entry in entries]):
                hint = f"; {pattern[3:]} also matches at the top" if pattern.startswith("**/") else ""
                log.warning("the pattern %s matches no file in %s%s", pattern, self.source.uri, hint)

    def forget_listing(self) -> None:
        """Free the listing after the last fetch. At 100,000 files, publishing needs that memory."""
        self.items, self.snapshot = [], replace(self.snapshot, entries=())
        self.source = self._store
        self._store.forget_listing()
        self._releases.forget()

    def close(self) -> None:
        for source in (self._store, *self._companion_sources.values()):
            source.close()

    def _can_read(self, past: Entry) -> bool:
        try:
            self._context.retry(lambda: self._store.probe(past))
        except (SourceChanged, NotFound, Denied, BadConfig) as error:
            log.warning("cannot read the locked version of %s (%s)", past.key, error.cause)
            return False
        return True

    def _list_with_marker(self, known: _KnownEntries) -> Snapshot:
        """List the source, and raise NotFound if the upload's marker is expected and absent."""
        snapshot = self._list(known)
        marker = None if self.release else self._context.settings.wait_marker
        if marker and snapshot.single:
            url = url_beside(self.located.url, marker)
            with contextlib.closing(open_source(url, self._context)) as other:
                self.marker_date = other.written_at(self._context.retry(other.snapshot).entries[0])
        elif marker:
            if not (found := next((entry for entry in snapshot.entries if entry.path == marker), None)):
                raise NotFound(
                    f"the marker {marker} is missing from {self.uri}",
                    "upload it after the model's last file, and give STORAGE_WAIT long enough.",
                )
            self.marker_date = self.source.written_at(found)
        return snapshot

    def _list(self, known: _KnownEntries) -> Snapshot:
        try:
            snapshot = self._find_files(known)
        except NotFound:
            if not self.pin or self.pin.needs_listing:
                raise
            return self.pin.resolve(None)
        if snapshot.single and self.companions:
            found = list(filter(None, map(self._find_companion, self.companions)))
            for entry in () if self.pin else found:
                self._context.retry(
                    functools.partial(self.source.check_companion, snapshot.entries[0], entry)
                )
            snapshot = replace(snapshot, entries=(*snapshot.entries, *found))
        self._select(snapshot)  # If files are missing, raise here, where the caller can wait for them.
        return snapshot

    def _find_files(self, known: _KnownEntries) -> Snapshot:
        """Return the files of the release that the URI names, or else the store's listing."""
        list_store = functools.partial(_list_source, self._store, self._context.retry, known)
        # A lock file that names every stored version gets those, whatever the prefix holds by now.
        found = list_store() if self.pin and not self.pin.needs_listing else self._releases.find(list_store)
        self.source = found if isinstance(found, Release) else self._store
        return found.snapshot() if isinstance(found, Release) else found

    def _find_companion(self, name: str) -> Entry | None:
        """Return None if the file is absent. The layout check then says what that means for the server."""
        if name not in self._companion_sources:
            self._context.admit(url := url_beside(self.located.url, name))
            self._companion_sources[name] = open_source(url, self._context)
        try:
            found = self._context.retry(self._companion_sources[name].snapshot)
        except (NotFound, Denied, BadConfig) as error:
            log.warning("%s refers to %s, which cannot be fetched: %s", self.uri, name, error.cause)
            return None
        return found.entries[0].at(name) if found.single else None

    def _select(self, snapshot: Snapshot) -> list[Entry]:
        """Return the entries that belong to the model, by the lock file or else by the patterns."""
        if self.pin:
            return list(self.pin.resolve(snapshot).entries)
        if snapshot.single:
            return list(snapshot.entries)
        return _filter_entries(snapshot.entries, self.source.uri, self._context.settings)

    def _use(self, snapshot: Snapshot) -> None:
        """Make `snapshot` the current listing, and derive the items from it."""
        entries, self.source_digest = self._select(snapshot), None
        earlier, self._not_in_lock = self._not_in_lock, self.pin.unnamed(snapshot) if self.pin else []
        if self._not_in_lock and self._not_in_lock != earlier:
            log.info("leaving out what the lock does not name: %s", abbreviate_list(self._not_in_lock))
        self.items = self._place(snapshot, entries)
        if snapshot.single and (sources := self._companion_sources):
            self.items = [replace(i, source=sources.get(i.entry.path, i.source)) for i in self.items]
        self.snapshot = snapshot
        self.stale_weights = frozenset() if self.pin or self.release else self._find_stale_weights()
        self.skip(())

    def _place(self, snapshot: Snapshot, entries: list[Entry]) -> list[Item]:
        """Give each entry its path in the target, and decide whether a sole archive is unpacked."""
        source, settings = self.source, self._context.settings
        if len(entries) > settings.max_files:
            raise paths.too_many_files(source.uri, settings.max_files)
        profile = PROFILES[
            source.compat if source.compat and settings.compat == "kserve" else settings.compat
        ]
        # A release holds an archive only if it was pushed to stay one.
        by_default = source.kind in profile.unpacks and not self.release
        unpack = by_default if settings.unpack is None else settings.unpack
        items = []
        for entry in entries:
            name = entry.key if snapshot.single and source.kind in profile.keeps_whole_key else entry.path
            path = paths.clean_path(name, settings.max_depth)
            is_file = entry.encoding in ("plain", "gzip")
            archive_name = snapshot.archive_name or path.rpartition("/")[2]
            unpacked = unpack and is_file and len(entries) == 1 and paths.is_archive(archive_name)
            if is_file and (not path or paths.is_reserved(path)):
                raise UnsafeContent(f"a model's file cannot be named {name!r}", "rename it at the source.")
            items.append(
                Item(
                    self.index,
                    source,
                    entry,
                    paths.join(self.directory, path),
                    staged_name(self.index, source, entry, entry.modified),
                    archive_name if unpacked else None,
                )
            )
        return items

    def _find_stale_weights(self) -> frozenset[str]:
        found = find_stale_weights(list(self.stored_files()), self._read_head)
        if found and found != self.stale_weights:
            log.info(
                "leaving out older weights, which would hide newer ones: %s", abbreviate_list(sorted(found))
            )
        return frozenset(found)

    def _read_head(self, path: str) -> bytes:
        item = next(item for item in self.items if item.entry.path == path)
        with (
            contextlib.suppress(SourceChanged),
            open_remote(item.source, item.entry, self._context.retry) as file,
        ):
            return file.read(_HEAD_BYTES)
        return b""


def staged_name(index: int, source: Source, entry: Entry, modified: float | None) -> str:
    """Name an object's staged file, so that another version never reuses its bytes.

    Stored fingerprints and resume logs contain these names, so the recipe must not change.
    """
    identity = f"{index}\0{source.origin}\0{entry.key}\0{entry.version}\0{entry.size}\0{entry.path}"
    identity += "" if modified is None else f"\0{modified}"
    return hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:32]


def refuse_clashes(items: Iterable[Item]) -> None:
    """Raise if two items of different sizes have one path. Equal sizes are compared later, by hash."""
    files: dict[str, Item] = {}
    for item in items:
        if not item.packed:
            other = files.setdefault(item.path, item)
            if other.entry.size != item.entry.size and other.entry.encoding == item.entry.encoding:
                raise clash_error(item.path, other.entry.key, item.entry.key)
    paths.refuse_file_directory_clash(files)


def clash_error(path: str, one: str | None, other: str | None) -> UnsafeContent:
    return UnsafeContent(
        f"{one} and {other} differ, and both would land at {path}",
        "remove or rename one, or give the sources different destinations.",
    )


def _filter_entries(listed: tuple[Entry, ...], uri: str, settings: Settings) -> list[Entry]:
    """Return the entries that the patterns let through. Layers are filtered later, when they are unpacked."""
    passes = path_filter(settings)
    if entries := [e for e in listed if e.encoding in ("tar", "layer") or passes(e.path.lstrip("/"))]:
        return entries
    examples = ", ".join(entry.path for entry in listed[:5])
    if settings.allow_patterns or settings.ignore_patterns:
        raise NotFound(f"the filters leave none of the files in {uri}, such as {examples}", FIX_FILTERS)
    raise NotFound(f"{uri} holds no model, only {examples}", "check that the upload has finished.")


def _list_source(source: Source, retry: Retry, known: _KnownEntries) -> Snapshot:
    """List a source. An object store's listing is retried if it omits a known object that still exists."""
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
            _refuse_omissions(source, [e for e in known() if e.size != 0 and not _contains(listed, e.key)])
        return snapshot

    for pause in _EMPTY_LISTING_PAUSE_SECONDS:
        try:
            return retry(attempt)
        except NotFound:
            retry.pause(pause)
    return retry(attempt)


def _contains(ordered: list[str], key: str) -> bool:
    index = bisect.bisect_left(ordered, key)
    return ordered[index : index + 1] == [key]


def _refuse_omissions(source: Source, omitted: list[Entry]) -> None:
    """Probe a sample of the entries that a listing lacks, and raise Transient if one can be read."""
    for entry in itertools.islice(omitted, 0, None, max(1, len(omitted) // _MAX_PROBES)):
        try:
            source.probe(entry)
        except (SourceChanged, NotFound, Denied):
            continue
        raise Transient(
            f"the listing of {source.uri} omits {entry.key}, which exists",
            "look for a node of the store that is out of step with the others.",
        )
