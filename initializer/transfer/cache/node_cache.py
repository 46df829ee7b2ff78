"""Supplies objects from the cache, and adds downloads to it. A failing cache never fails the run."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.text import human_size
from initializer.sources.base import Item
from initializer.transfer.cache.store import Record, Store, identity_of
from initializer.transfer.progress import Progress
from initializer.volume.files import remove_file
from initializer.volume.mutex import Mutex
from initializer.volume.staged import StagedFile

_SECONDS_BETWEEN_TRIES = 0.05
_SECONDS_BETWEEN_HEARTBEATS = 1.0
# A killed holder's mutex is freed at once. A frozen holder keeps it, and is ignored after this long.
_SILENT_SECONDS = 10.0


@contextlib.contextmanager
def open_cache(settings: Settings, retry: Retry, destinations: Sequence[str]) -> Iterator["NodeCache | None"]:
    folder = os.path.realpath(settings.cache or "")
    if any(f"{folder}/".startswith(f"{destination}/") for destination in destinations):
        raise BadConfig(f"the cache {folder} is inside the destination", "mount it somewhere else.")
    store = Store(folder, settings.cache_size)
    try:
        store.create()
    except OSError as error:
        log.warning("going on without the cache %s: %s", folder, error.strerror)
        yield None
        return
    with contextlib.closing(NodeCache(store, settings, retry)) as cache:
        yield cache


class NodeCache:
    def __init__(self, store: Store, settings: Settings, retry: Retry) -> None:
        self._store = store
        self._retry = retry
        self._md5_required = settings.md5
        # The identities that this run may add. A model larger than the cache is cached in part.
        self._admitted: set[str] = set()
        self._held: set[Mutex] = set()
        self._reused: list[int] = []
        self._warned = False
        self._closed = threading.Event()
        threading.Thread(target=self._show_signs_of_life, daemon=True).start()

    def prepare(self, items: Sequence[Item]) -> None:
        room, needed, present = self._store.limit, 0, set()
        for item in filter(_cacheable, items):
            identity, size = identity_of(item.source.origin, item.entry), item.entry.size or 0
            if size <= room:
                room -= size
                self._admitted.add(identity)
                if record := self._store.find(identity):
                    present.add(record.sha256)
                else:
                    needed += size
        if needed:
            with self._tolerating_failure():
                self._store.make_room(needed, spare=present)

    def obtain(
        self, item: Item, location: str, download: Callable[[], StagedFile], progress: Progress
    ) -> StagedFile:
        if not _cacheable(item):
            return download()
        identity = identity_of(item.source.origin, item.entry)
        file = self._reuse(item, identity, location)
        if file is None:
            if identity not in self._admitted:
                return download()
            with self._turn(identity):
                file = None if self._store.find(identity) else self._add(identity, download())
            if file:
                return file
            # Another run fetched it meanwhile. Copying needs no mutex, so the waiters do it together.
            file = self._reuse(item, identity, location)
        if file is None:
            return self._add(identity, download())
        progress.advance(file.size)
        return file

    def forget(self, item: Item) -> None:
        with self._tolerating_failure():
            self._store.forget(identity_of(item.source.origin, item.entry))

    def _reuse(self, item: Item, identity: str, location: str) -> StagedFile | None:
        record, entry = self._store.find(identity), item.entry
        if record is None or record.size != entry.size:
            return None
        listed = entry.checksum
        if listed and listed.label == "sha256" and listed.value.hex() != record.sha256:
            return None
        # The right to list is not the right to read, so the store is asked about each object.
        self._retry(lambda: item.source.probe(entry))
        if not self._store.copy_out(record, location, executable=entry.executable):
            log.warning("the cache's copy of %s is damaged or gone; fetching it", entry.key)
            remove_file(location)
            return None
        self._reused.append(record.size)
        return StagedFile(
            location, record.size, record.sha256, record.verified_by, version_id=record.version_id
        )

    def _add(self, identity: str, file: StagedFile) -> StagedFile:
        # A run that skips MD5 must not hand unchecked bytes to one that does not.
        if self._md5_required or not file.unchecked:
            with self._tolerating_failure():
                record = Record(identity, file.sha256, file.size, file.verified_by, file.version_id)
                self._store.insert(record, file.location)
        return file

    @contextlib.contextmanager
    def _turn(self, identity: str) -> Iterator[None]:
        mutex = self._store.mutex(identity)
        with self._tolerating_failure():
            heartbeat, heard_at = None, time.monotonic()
            while not mutex.try_acquire() and time.monotonic() - heard_at < _SILENT_SECONDS:
                self._retry.pause(_SECONDS_BETWEEN_TRIES)
                with contextlib.suppress(FileNotFoundError):
                    if (latest := os.stat(mutex.location).st_mtime_ns) != heartbeat:
                        heartbeat, heard_at = latest, time.monotonic()
        if mutex.held:
            self._held.add(mutex)
        try:
            yield
        finally:
            self._held.discard(mutex)
            mutex.release()

    def _show_signs_of_life(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_HEARTBEATS):
            for mutex in self._held.copy():
                with contextlib.suppress(OSError):
                    os.utime(mutex.location)

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    "the cache cannot be written (%s), so the next run will be slower", error.strerror
                )

    def close(self) -> None:
        self._closed.set()
        if self._reused:
            log.info("the cache supplied %d files, %s", len(self._reused), human_size(sum(self._reused)))
        # Runs that fill the cache at the same moment each make room for themselves alone.
        with self._tolerating_failure():
            self._store.make_room(0)


def _cacheable(item: Item) -> bool:
    return bool(item.entry.version and item.entry.size and not item.entry.link_to)
