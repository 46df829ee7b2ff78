"""The cache's directory, a stored format. Anything in it may be damaged, forged or gone at any time.

v1/objects/SHA256    the bytes; the time of last use is the file's mtime
v1/index/IDENTITY    JSON that says which bytes one version of one key holds
v1/locks/IDENTITY    the mutex of the run that is downloading them
v1/incoming/         copies that are not yet complete
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from initializer.core.log import log
from initializer.core.types import Entry
from initializer.fs import limits
from initializer.fs.directory import DIRECTORY_MODE, FILE_MODE, Directory, current_umask
from initializer.fs.files import free_on_volume, make_directory, read_descriptor
from initializer.fs.mutex import Mutex
from initializer.fs.pagecache import PageFlusher
from initializer.fs.staging import create_file, write_at

_FICLONE = 0x40049409
_ABANDONED_AFTER_SECONDS = 600
_MAX_RECORD_BYTES = 4096
_SHA256 = re.compile("[0-9a-f]{64}")

Observer = Callable[[memoryview], None]


class CacheRecord(NamedTuple):
    """An entry of the index: which bytes one version of one key holds."""

    identity: str
    sha256: str
    size: int
    # Never trusted, as anybody may have written it. Releases 0.1 and 0.2 reject a record that lacks it.
    verified_by: str
    version_id: str | None


def identity_of(origin: str, entry: Entry) -> str:
    """The name of an object's record in the index."""
    dated = [] if entry.modified is None else [entry.modified]
    parts = [origin, entry.key, entry.version, entry.size, *dated]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class CacheStore:
    """Reads, adds and evicts the cache's files, without following any link."""

    def __init__(self, directory: str, limit: int) -> None:
        self.limit = limit
        self._damage_reported = False
        self._file_mode = _shared_mode(FILE_MODE)
        make_directory(directory, _shared_mode(DIRECTORY_MODE))
        with (
            contextlib.ExitStack() as stack,
            Directory.open(directory) as top,
            _subdirectory(top, "v1") as version,
        ):
            self._objects, self._index, self._mutexes, self._incoming = (
                stack.enter_context(_subdirectory(version, name))
                for name in ("objects", "index", "locks", "incoming")
            )
            self.device = os.fstat(self._objects.descriptor).st_dev
            self.close = stack.pop_all().close

    def mutex(self, identity: str) -> Mutex:
        return Mutex(identity, self._mutexes.descriptor)

    def find_for(self, origin: str, entry: Entry) -> CacheRecord | None:
        """The record for an object in a listing."""
        if (record := self.find(identity_of(origin, entry))) or entry.modified is None:
            return record
        # The first release kept no dates. An object that is older than its record was not overwritten since.
        undated = identity_of(origin, replace(entry, modified=None))
        with contextlib.suppress(OSError):
            if (status := self._index.status(undated)) and entry.modified <= status.st_mtime:
                return self.find(undated)
        return None

    def find(self, identity: str) -> CacheRecord | None:
        """The record of this name, if it is valid and its bytes are still there."""
        try:
            with open(self._index.open_file(identity), "rb") as file:
                record = CacheRecord(**json.loads(file.read(_MAX_RECORD_BYTES)))
            named = record.identity == identity and _SHA256.fullmatch(record.sha256)
            if named and isinstance(record.version_id, str | None):
                status = self._objects.status(record.sha256)
                return record if status and status.st_size == record.size else None
        except (FileNotFoundError, PermissionError):  # Another UID's umask may keep it private.
            return None
        except (OSError, ValueError, TypeError, RecursionError):
            pass
        if not self._damage_reported:
            self._damage_reported = True
            log.warning("the cache has a damaged record, so its object is fetched again")
        return None

    def forget(self, identity: str) -> None:
        self._index.remove(identity)

    def copy_out(
        self, record: CacheRecord, location: str, *, executable: bool, observe: Observer | None = None
    ) -> bool:
        """Copy the record's bytes to `location`, and return whether the copy has the right SHA-256.

        The copy is what is hashed and observed, as the cached file may change meanwhile.
        """
        digest = hashlib.sha256()

        def read(chunk: memoryview) -> None:
            digest.update(chunk)
            if observe:
                observe(chunk)

        try:
            with open(create_file(location, executable=executable), "wb", 0) as copy:
                _copy(self._objects.open_file(record.sha256), copy.fileno(), record.size, read, rereads=True)
                if os.fstat(copy.fileno()).st_size != record.size:
                    return False
        except OSError:
            return False  # If it is the destination that failed, the download will say so.
        with contextlib.suppress(OSError):
            if digest.hexdigest() == record.sha256:
                self._objects.touch(record.sha256)
            else:
                self._objects.remove(record.sha256)
        return digest.hexdigest() == record.sha256

    def insert(self, record: CacheRecord, location: str, observe: Observer) -> None:
        """Add a file. Nothing is synced: a copy that a power cut damages fails its hash, and is dropped."""
        # On SMB, a rename onto an object that another run is reading would fail, and delete it.
        present = self._objects.file_system.is_smb and self._objects.status(record.sha256)
        if not (present and present.st_size == record.size):
            with self._new_file(self._objects, record.sha256) as descriptor:
                original = os.open(location, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                _copy(original, descriptor, record.size, observe, rereads=False)
        with self._new_file(self._index, record.identity) as descriptor:
            write_at(descriptor, json.dumps(record._asdict()).encode(), 0)

    @contextlib.contextmanager
    def _new_file(self, directory: Directory, name: str) -> Iterator[int]:
        """Yield a descriptor to write to, and give the file its name only once it is complete."""
        descriptor = self._incoming.create_file(temporary := os.urandom(16).hex(), self._file_mode)
        try:
            # Closed first, as other nodes see a file on a network volume whole only from then on.
            with open(descriptor, "wb", 0):
                yield descriptor
            self._incoming.rename(temporary, directory, name)
        except BaseException:
            self._incoming.remove(temporary)
            raise

    def free_memory(self) -> limits.FreeMemory | None:
        return limits.free_memory(self._objects.descriptor)

    def capacity(self) -> int | None:
        """The volume's free space if the cache were empty."""
        free = free_on_volume(self._objects.descriptor)
        return None if free is None else free + sum(status.st_size for status, _ in _files(self._objects))

    def evict(self, needed: int, *, beside: int = 0, spare: Collection[str] = ()) -> bool:
        """Evict the least recently used until `needed` more bytes fit in the cache, and `beside` next to it.

        No object in `spare` goes. Return whether anything was evicted.
        """
        for status, name in _files(self._incoming):
            # NFS version 3 keeps the verifier of an exclusive create in the new file's mtime, for a moment.
            written = status.st_mtime if status.st_size else status.st_ctime
            if abs(time.time() - written) > _ABANDONED_AFTER_SECONDS:
                self._incoming.remove(name)
        objects = sorted(_files(self._objects), key=lambda found: found[0].st_mtime_ns)
        free = free_on_volume(self._objects.descriptor)
        excess = sum(status.st_size for status, _ in objects) + needed - self.limit
        excess = max(excess, 0 if free is None else needed + beside - free)
        evicted = False
        for status, name in objects:
            if excess > 0 and name not in spare:
                self._objects.remove(name)
                excess, evicted = excess - status.st_size, True
        for _, name in _files(self._index) if evicted else ():
            if self.find(name) is None:
                self._index.remove(name)
        return evicted


def _shared_mode(mode: int) -> int:
    """The mode, writable by all whom the umask lets read. Pods of many UIDs must add, touch and evict."""
    allowed = mode & ~current_umask()
    return allowed | (allowed & 0o444) >> 1


def _subdirectory(parent: Directory, name: str) -> Directory:
    if (status := parent.status(name)) and not stat.S_ISDIR(status.st_mode):
        log.warning("the cache's %s is a link or a file, so a new directory takes its place", name)
        os.unlink(name, dir_fd=parent.descriptor)
    parent.make(name, _shared_mode(DIRECTORY_MODE))
    return parent.child(name)


def _files(directory: Directory) -> Iterator[tuple[os.stat_result, str]]:
    for name, is_directory in directory.scan():
        if not is_directory and (status := directory.status(name)):
            yield status, name


def _copy(source: int, target: int, size: int, observe: Observer, *, rereads: bool) -> None:
    """Copy a file, as a reflink where possible. Never as a hard link, through which a pod could write.

    Closes `source`. `observe` sees the bytes of a reflink only if `rereads`.
    """
    with open(source, "rb", 0):
        try:
            fcntl.ioctl(target, _FICLONE, source)
        except OSError:
            pages, offset = PageFlusher(target), 0
            for chunk in read_descriptor(os.dup(source), size):
                observe(chunk)
                write_at(target, chunk, offset)
                pages.done_up_to(offset := offset + len(chunk))
            pages.finish()
        else:
            os.ftruncate(target, size)
            for chunk in read_descriptor(os.dup(target)) if rereads else ():
                observe(chunk)
