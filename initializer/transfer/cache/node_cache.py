"""Supplies objects from the cache, and adds downloads to it. A failing cache never fails the run."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence

from initializer.core.errors import BadConfig, NoSpace
from initializer.core.log import human_size, log
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.types import Checksum
from initializer.fs import limits
from initializer.fs.files import CacheEmptied, is_out_of_space, read_file, remove_file
from initializer.fs.staging import StagedFile
from initializer.sources.base import Item
from initializer.transfer.cache.download_lock import DownloadLock
from initializer.transfer.cache.store import CacheRecord, CacheStore, identity_of
from initializer.transfer.checksums import Digests
from initializer.transfer.progress import Progress

# Space in the destination for each file's last block, its resume log entry and its line in the manifest.
_OVERHEAD_BYTES_PER_FILE = 8 * 2**10
_OVERHEAD_BYTES = 256 * 2**10
# An archive needs this many times its size: for itself, and for what it unpacks to, which is unknown.
_ARCHIVE_SPACE_FACTOR = 3
# What a cache in memory leaves of the memory limit, for buffers and the pages of other volumes.
_WORKING_MEMORY_BYTES = 48 * 2**20


@contextlib.contextmanager
def open_cache(settings: Settings, retry: Retry, destinations: Sequence[str]) -> Iterator["NodeCache | None"]:
    """Open the cache for a run, or warn and yield None.

    If the run fails for lack of space that the cache holds, this empties the cache and raises CacheEmptied.
    """
    directory = os.path.realpath(settings.cache or "")
    if any(f"{directory}/".startswith(f"{destination}/") for destination in destinations):
        raise BadConfig(f"the cache {directory} is inside the destination", "mount it somewhere else.")
    try:
        store = CacheStore(directory, settings.cache_size)
    except OSError as error:
        log.warning("going on without the cache %s: %s", directory, error.strerror)
        yield None
        return
    shared = [path for path in destinations if os.stat(path).st_dev == store.device]
    volume = (usage := os.statvfs(shared[0])).f_blocks * usage.f_frsize if shared else 0
    in_memory = any(limits.free_memory(path) for path in destinations)
    with contextlib.closing(NodeCache(store, settings, retry, volume, in_memory=in_memory)) as cache:
        try:
            yield cache
        except (NoSpace, OSError) as error:
            if is_out_of_space(error) and cache.empty_for_model():
                raise CacheEmptied(
                    "the cache took space that the model needs, and was emptied", "run again."
                ) from None
            raise


class NodeCache:
    """One run's use of the cache: what it takes from there, what it adds, and what it evicts."""

    def __init__(
        self,
        store: CacheStore,
        settings: Settings,
        retry: Retry,
        shared_volume: int,
        *,
        in_memory: bool = False,
    ) -> None:
        """`shared_volume` is the size of the cache's volume if a destination is on it too, else 0.

        `in_memory` says that a destination's files count against the memory limit.
        """
        self._in_memory = in_memory
        self._store = store
        self._settings = settings
        self._retry = retry
        self._shared_volume = shared_volume
        # By item name: what this run may add. A model larger than the cache is cached in part.
        self._admitted: set[str] = set()
        # By item name: the size of each hit.
        self._supplied: dict[str, int] = {}
        # The names of the items that this run no longer takes from the cache.
        self._distrusted: set[str] = set()
        self._progress: Progress | None = None
        self._copied = 0
        self._warned = False
        self._download_lock = DownloadLock(
            retry, lambda: self._copied + (self._progress.done if self._progress else 0)
        )

    @property
    def hit_sizes(self) -> Collection[int]:
        """The size of each file that the cache has supplied."""
        return self._supplied.values()

    def prepare(self, items: Sequence[Item]) -> None:
        """Choose what to add, and evict for it. On a shared volume, the model's own space comes first."""
        sizes = [(item.entry.size or 0, item.packed) for item in items if not item.entry.link_to]
        model = sum(size for size, _ in sizes)
        if model > self._shared_volume:
            self._shared_volume = 0  # No eviction could make it fit.
        beside = model + _OVERHEAD_BYTES + _OVERHEAD_BYTES_PER_FILE * len(sizes) if self._shared_volume else 0
        with self._tolerating_failure():
            space, needed, present = self._store.limit, 0, set()
            if beside and (capacity := self._store.capacity()) is not None:
                unpacked = sum(size * (_ARCHIVE_SPACE_FACTOR - 1) for size, packed in sizes if packed)
                space = min(space, capacity - beside - unpacked)
            if memory := self._store.free_memory():
                # Evicting would free other containers' memory and not ours, so add only what fits.
                for_model = model * _ARCHIVE_SPACE_FACTOR if self._in_memory else 0
                space = min(space, memory.size - _WORKING_MEMORY_BYTES - for_model)
            for item in filter(_cacheable, items):
                if (size := item.entry.size or 0) <= space:
                    space -= size
                    self._admitted.add(item.name)
                    if record := self._find(item):
                        present.add(record.sha256)
                    else:
                        needed += size
            if needed or beside:
                self._store.evict(needed, beside=beside, spare=present)

    def obtain(
        self, item: Item, location: str, download: Callable[[], StagedFile], progress: Progress
    ) -> StagedFile:
        """Copy the item from the cache, or else call `download` and add the result."""
        if not _cacheable(item):
            return download()
        self._progress = progress
        if not (record := self._find(item)) and item.name in self._admitted:
            with self._download_lock.hold(self._store.mutex(_identity(item)), item.entry):
                if not (record := self._find(item)):
                    return self._add(item, download())
        # Copying needs no mutex, so the runs that have waited do it together.
        if record and (file := self._reuse(item, record, location)):
            self._supplied[item.name] = file.size
            progress.advance(file.size)
            return file
        return self._add(item, download())

    def distrust(self, item: Item, file: StagedFile) -> bool:
        """After the model has failed a check, drop this file if it may be to blame.

        Return whether the cache supplied it, which it will not do again. Anybody can forge a CRC.
        """
        if not (file.unchecked or (item.name in self._supplied and file.verified_by.startswith("crc"))):
            return False
        if record := self._find(item):
            with self._tolerating_failure():
                self._store.forget(record.identity)
        self._distrusted.add(item.name)
        return self._supplied.pop(item.name, None) is not None

    def empty_for_model(self) -> bool:
        """Empty a cache that shares a destination's volume. Return whether that freed anything."""
        with self._tolerating_failure():
            return bool(self._shared_volume) and self._store.evict(0, beside=self._shared_volume)
        return False

    def _find(self, item: Item) -> CacheRecord | None:
        record = (
            None if item.name in self._distrusted else self._store.find_for(item.source.origin, item.entry)
        )
        return record if record and record.size == item.entry.size else None

    def _reuse(self, item: Item, record: CacheRecord, location: str) -> StagedFile | None:
        """Copy a hit to `location` and verify it. Return None if the item must be downloaded after all."""
        expected = self._current_checksum(item)
        if expected is None and self._settings.require_checksum:
            return None
        digests = Digests(expected, record.size)

        def observe(chunk: memoryview) -> None:
            self._count(chunk)
            if digests.other:
                digests.other.update(chunk)

        if self._store.copy_out(record, location, executable=item.entry.executable, observe=observe):
            passed = expected
            if expected and not (digests.match() if digests.other else expected.value.hex() == record.sha256):
                passed = self._other_match(item, expected, location)
            if passed or not expected:
                label = passed.label if passed else "size-only"
                return StagedFile(location, record.size, record.sha256, label, version_id=record.version_id)
        log.warning("the cache's copy of %s is damaged or gone; fetching it", item.entry.key)
        remove_file(location)
        return None

    def _current_checksum(self, item: Item) -> Checksum | None:
        """The checksum that a copy must match. Raises if this run may list the object but not read it."""
        source, entry = item.source, item.entry
        checksum = self._retry(lambda: source.checksum(entry))
        # A store that gives more than its listing did has answered a request for the object.
        if checksum == entry.checksum or checksum is None or source.kind != "store":
            self._retry(lambda: source.probe(entry))
        return checksum if self._usable(checksum) else None

    def _other_match(self, item: Item, failed: Checksum, location: str) -> Checksum | None:
        """Another of the store's checksums that the copy does match, if there is one."""
        others = self._retry(lambda: list(item.source.other_checksums(item.entry, failed)))
        for checksum in filter(self._usable, others):
            digests = Digests(checksum, item.entry.size)
            for chunk in read_file(location):
                digests.update(chunk)
            if digests.match():
                return checksum
        return None

    def _usable(self, checksum: Checksum | None) -> bool:
        return checksum is not None and (self._settings.md5 or checksum.algorithm != "md5")

    def _add(self, item: Item, file: StagedFile) -> StagedFile:
        # A run that skips MD5 must not spread bytes that were damaged on the way.
        if item.name in self._admitted and (self._settings.md5 or not file.unchecked):
            with self._tolerating_failure():
                record = CacheRecord(
                    _identity(item), file.sha256, file.size, file.verified_by, file.version_id
                )
                self._store.insert(record, file.location, self._count)
        return file

    def _count(self, chunk: memoryview) -> None:
        self._copied += len(chunk)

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
        self._download_lock.close()
        if supplied := self.hit_sizes:
            log.info("the cache supplied %d files, %s", len(supplied), human_size(sum(supplied)))
        # Runs that fill the cache at the same moment each evict for themselves alone.
        with self._tolerating_failure():
            self._store.evict(0)
        self._store.close()


def _identity(item: Item) -> str:
    return identity_of(item.source.origin, item.entry)


def _cacheable(item: Item) -> bool:
    return bool(item.entry.version and item.entry.size and not item.entry.link_to)
