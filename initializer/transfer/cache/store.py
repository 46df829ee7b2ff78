"""The cache's folder, a stored format. Anything in it may be damaged or vanish at any time.

v1/objects/SHA256    the bytes; the time of last use is the file's mtime
v1/index/IDENTITY    JSON that says which bytes one version of one key holds
v1/locks/IDENTITY    held by the run that is downloading them
v1/incoming/         copies that are not yet complete
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from initializer.core.types import Entry
from initializer.volume.files import free_space, make_folder, read_file, remove_file
from initializer.volume.mutex import Mutex
from initializer.volume.pages import PageFlusher
from initializer.volume.staged import create_file, write_at

# Pods run under many UIDs, and each must be able to add, touch and evict.
_FOLDER_MODE = 0o777
_FILE_MODE = 0o666
_FICLONE = 0x40049409
_ABANDONED_AFTER_SECONDS = 600
_LARGEST_RECORD = 4096


class Record(NamedTuple):
    identity: str
    sha256: str
    size: int
    verified_by: str
    version_id: str | None


def identity_of(origin: str, entry: Entry) -> str:
    return hashlib.sha256(json.dumps([origin, entry.key, entry.version, entry.size]).encode()).hexdigest()


class Store:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder = f"{os.path.abspath(folder)}/v1"
        self.limit = limit

    def create(self) -> None:
        for name in ("objects", "index", "locks", "incoming"):
            make_folder(f"{self._folder}/{name}", _FOLDER_MODE)

    def mutex(self, identity: str) -> Mutex:
        return Mutex(f"{self._folder}/locks/{identity}")

    def find(self, identity: str) -> Record | None:
        try:
            with open(os.open(f"{self._folder}/index/{identity}", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                record = Record(**json.loads(file.read(_LARGEST_RECORD)))
            sound = record.identity == identity and re.fullmatch("[0-9a-f]{64}", record.sha256)
            if sound and isinstance(record.verified_by, str) and isinstance(record.version_id, str | None):
                return record if os.lstat(self._object(record.sha256)).st_size == record.size else None
        except (OSError, ValueError, TypeError):
            pass
        return None

    def forget(self, identity: str) -> None:
        remove_file(f"{self._folder}/index/{identity}")

    def copy_out(self, record: Record, location: str, *, executable: bool) -> bool:
        """Whether `location` now holds the record's bytes. It is the copy that is hashed."""
        source, digest = self._object(record.sha256), hashlib.sha256()
        descriptor = create_file(location, executable=executable)
        try:
            _copy(source, location, descriptor, digest)
        except OSError:
            return False  # If it is the destination that failed, the download will say so.
        finally:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            if digest.hexdigest() == record.sha256:
                os.utime(source)
            else:
                remove_file(source)
        return digest.hexdigest() == record.sha256

    def insert(self, record: Record, location: str) -> None:
        """Nothing is synced: a copy that a power cut damages fails its hash, and is fetched again."""
        with self._incoming(self._object(record.sha256)) as (temporary, descriptor):
            _copy(location, temporary, descriptor, None)
        with self._incoming(f"{self._folder}/index/{record.identity}") as (_, descriptor):
            write_at(descriptor, json.dumps(record._asdict()).encode(), 0)

    @contextlib.contextmanager
    def _incoming(self, final: str) -> Iterator[tuple[str, int]]:
        temporary = f"{self._folder}/incoming/{os.urandom(16).hex()}"
        descriptor = create_file(temporary)
        try:
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, _FILE_MODE)
            yield temporary, descriptor
            os.rename(temporary, final)
        finally:
            os.close(descriptor)
            remove_file(temporary)

    def make_room(self, needed: int, spare: Collection[str] = ()) -> None:
        """Evict the least recently used, but no object in `spare`, until `needed` more bytes fit."""
        for status, location in self._scan("incoming"):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                remove_file(location)
        objects = sorted(self._scan("objects"), key=lambda found: found[0].st_mtime_ns)
        free = free_space(self._folder)
        excess = sum(status.st_size for status, _ in objects) + needed - self.limit
        excess = max(excess, 0 if free is None else needed - free)
        if excess <= 0:
            return
        for status, location in objects:
            if excess > 0 and os.path.basename(location) not in spare:
                remove_file(location)
                excess -= status.st_size
        for _, location in self._scan("index"):
            if self.find(os.path.basename(location)) is None:
                remove_file(location)

    def _scan(self, name: str) -> Iterator[tuple[os.stat_result, str]]:
        with os.scandir(f"{self._folder}/{name}") as found:
            for item in found:
                with contextlib.suppress(FileNotFoundError):
                    if not item.is_dir(follow_symlinks=False):
                        yield item.stat(follow_symlinks=False), item.path

    def _object(self, sha256: str) -> str:
        return f"{self._folder}/objects/{sha256}"


def _copy(source: str, target: str, descriptor: int, digest: "hashlib._Hash | None") -> None:
    """A reflink where the file system has them. Never a hard link, through which a pod could write."""
    cloned = False
    with (
        contextlib.suppress(OSError),
        open(os.open(source, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as original,
    ):
        fcntl.ioctl(descriptor, _FICLONE, original.fileno())
        cloned = True
    if cloned and digest is None:
        return
    pages, offset = PageFlusher(descriptor), 0
    for chunk in read_file(target if cloned else source):
        if digest:
            digest.update(chunk)
        if not cloned:
            write_at(descriptor, chunk, offset)
            offset += len(chunk)
            pages.done_up_to(offset)
    pages.finish()
